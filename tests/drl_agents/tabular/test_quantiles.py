"""The quantile agents, against exact return distributions."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from drl_agents import QuantileQLearning, QuantileTD, TabularAgent, evaluate, solve
from drl_envs import FiniteMDP
from tests.models import build_random_mdp, build_random_policy


def build_walk(scale, offset):
    """A certain first step, then one that repeats with probability 0.9."""
    repeats = [(0.45, 1, offset + scale * sign, False) for sign in (-1, 1)]
    first = [(1, 1, offset, False)]
    return FiniteMDP.from_outcomes([[first], [[*repeats, (0.1, 1, 10 * offset, True)]]], gamma=0.9)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1e6, 0), (1, 1e4)])
def test_default_step_sizes_suit_any_reward_scale(scale, offset):
    mdp = build_walk(scale, offset)
    expected = evaluate(mdp, [0, 0]).start
    learned = QuantileTD(mdp, [0, 0], seed=0).learn(2 * 6000).start_distribution()
    assert learned.wasserstein_distance(expected) < 0.1 * expected.std()


@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
def test_agents_learn_the_distribution_of_their_target_policy(sampling):
    mdp = build_random_mdp(3, gamma=0.7)
    policy, keywords = build_random_policy(0, mdp), {"sampling": sampling, "n_atoms": 64, "seed": 0}
    for agent, target in [
        (QuantileTD(mdp, policy, **keywords), policy),
        (QuantileQLearning(mdp, **keywords), solve(mdp)),
    ]:
        learned, expected = agent.learn(25_000).start_distribution(), evaluate(mdp, target).start
        assert agent.distribution(0, 0).atoms.size == 64
        assert learned.wasserstein_distance(expected) < 0.1 * expected.std()


def test_quantiles_of_a_terminal_reward_are_at_the_midpoint_levels():
    rewards = np.arange(100.0) ** 2
    mdp = FiniteMDP.from_outcomes([[[(0.01, 0, each, True) for each in rewards]]])
    agent = QuantileTD(mdp, [0], n_atoms=4, seed=0).learn(10_000)
    assert np.sqrt(agent.distribution(0).atoms) == pytest.approx([12, 37, 62, 87], abs=2)


def test_certain_return_stays_certain():
    learned = QuantileQLearning("CliffWalking-v1", gamma=1, sampling="generative", seed=0)
    assert learned.learn(40 * 192).distribution(36).atoms.tolist() == [-13]


def test_loaded_agent_resumes_like_the_original():
    mdp = build_walk(1, 0)
    agent = QuantileQLearning(mdp, n_atoms=8, seed=0).learn(500)
    agent.save(file := io.BytesIO())
    loaded = TabularAgent.load(file, mdp)
    assert_array_equal(loaded.learn(500).probabilities, agent.learn(500).probabilities)
