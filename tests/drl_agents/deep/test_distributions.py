"""Learnt distributions against exact ones, and action selection by a risk objective."""

import functools
import pickle

import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("sb3_contrib")

import torch
from sb3_contrib import QRDQN
from stable_baselines3 import DQN

from benchmarks.accuracy.two_peaks import build_problem, score_model
from drl_agents.core.objectives import CVaR
from drl_agents.deep import C51, IQN, RiskRanked, factories, return_distribution
from tests.drl_agents.deep.helpers import (
    ALGORITHMS,
    RandomObservationEnv,
    build_small_agent,
    train_on_vector_env,
)

FACTORY_NAMES = [algorithm.__name__.lower() for algorithm in ALGORITHMS]


@functools.cache
def train_two_peaks_agent(name):
    """Train once per agent. In state 0, action 0 pays 2; action 1 has mean 4.4 and CVaR 0.2."""
    if name in ("ncqrdqn", "spldqn"):
        # A shape that is normalised by a softmax takes twice as many updates.
        return getattr(factories, name)(build_problem()[0], seed=0).learn(6000)
    settings = {
        "batch_size": 64,
        "target_update_interval": 96,
        "policy_kwargs": {"net_arch": [32, 32]},
    }
    return train_on_vector_env(name, lambda: build_problem()[0], 6000, env_count=8, **settings)


@pytest.mark.parametrize("name", FACTORY_NAMES)
def test_bimodal_distribution_is_learnt(name):
    optimal, distance = score_model(train_two_peaks_agent(name), build_problem()[1])
    assert optimal
    assert distance < 0.15


@pytest.mark.parametrize("name", [*FACTORY_NAMES, "qrdqn"])
def test_cvar_selects_low_risk_action_over_higher_mean(name):
    agent = train_two_peaks_agent(name)
    assert agent.predict(0, deterministic=True)[0] == 1
    risk_averse_policy = RiskRanked(agent, CVaR(0.25))
    assert risk_averse_policy.predict(0)[0].tolist() == 0
    assert risk_averse_policy.predict(np.zeros(3, int))[0].tolist() == [0, 0, 0]
    assert RiskRanked(agent, CVaR(1)).predict(0)[0] == 1
    if name != "qrdqn":
        agent.exploration_rate = 1
        assert not any(agent.predict(0, objective=CVaR(0.25))[0] for _ in range(20))


def test_qrdqn_distribution_is_uniform_on_its_quantiles():
    agent, obs = build_small_agent(QRDQN, policy_kwargs={"n_quantiles": 5}), np.ones(4, np.float32)
    quantiles = agent.quantile_net(torch.tensor(obs[None])).detach()[0]
    distribution = return_distribution(agent, obs, 1)
    np.testing.assert_allclose(distribution.atoms, np.sort(quantiles[:, 1]))
    np.testing.assert_allclose(distribution.probabilities, 0.2)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, QRDQN])
def test_distributions_and_greedy_actions_draw_no_random_numbers(algorithm):
    def get_random_state():
        return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state())  # noqa: NPY002

    agent, obs = build_small_agent(algorithm), np.ones(4)
    before = get_random_state()
    return_distribution(agent, obs)
    agent.predict(obs, deterministic=True)
    RiskRanked(agent, CVaR(0.5)).predict(obs)
    assert get_random_state() == before


def test_batched_observation_and_action_of_size_one_are_accepted():
    agent = build_small_agent(C51)
    obs = agent.get_env().reset()
    action, _ = agent.predict(obs, deterministic=True)
    assert return_distribution(agent, obs, action).mean() == (
        return_distribution(agent, obs[0].tolist()).mean()
    )


@pytest.mark.parametrize(
    ("space", "obs", "action", "error", "message"),
    [
        (spaces.Discrete(4), 4, 0, ValueError, r"obs must be in Discrete\(4\)"),
        (spaces.Discrete(4), -1, 0, ValueError, "obs must be in"),
        (spaces.Discrete(4), 0.5, 0, ValueError, "obs must be in"),
        (spaces.Discrete(4), (0, {}), 0, TypeError, "obs must be an array"),
        (spaces.Discrete(4), [0, 1], 0, ValueError, "not a batch of 2"),
        (spaces.Discrete(4), 0, 3, ValueError, "action must be from 0 to 2"),
        (spaces.Discrete(4), 0, -1, ValueError, "action must be at least 0"),
        (spaces.Discrete(4), 0, "left", TypeError, "action must be a whole number"),
        (spaces.MultiDiscrete([2, 3]), [1, 1, 1], 0, ValueError, "obs must be in"),
        (spaces.Box(0, 1, (2,)), [0, np.nan], 0, ValueError, r"obs\[1\] is nan"),
        (spaces.Box(0, 1, (2,)), [0, 0, 0], 0, ValueError, "observation shape"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, 0, ValueError, r"keys \['a'\]"),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 2}, 0, ValueError, r"obs\['a'\] must be in"),
    ],
)
def test_invalid_observation_or_action_error_names_parameter(space, obs, action, error, message):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    with pytest.raises(error, match=message):
        return_distribution(
            build_small_agent(IQN, RandomObservationEnv(space), policy), obs, action
        )


def test_unsupported_model_or_objective_is_rejected():
    with pytest.raises(TypeError, match="not DQN"):
        return_distribution(build_small_agent(DQN), np.zeros(4))
    with pytest.raises(TypeError, match="objective must be"):
        build_small_agent(C51).predict(np.zeros(4), objective="cvar")
