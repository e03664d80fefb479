"""Directed exploration, and the value of states in which an agent has not acted."""

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.accuracy.hard_models import (
    build_corridor,
    build_deep_sea,
    build_river_swim,
    make_trajectory_env,
)
from drl_agents import SCPE, CategoricalTD, ModelBasedCategorical, QLearning, solve
from drl_agents.planning.values import compute_q_values
from drl_envs import CombinationLockEnv, FiniteMDPVectorEnv
from tests.drl_agents.tabular.envs import CONTROL_AGENTS, build_trajectory_env

LOCK = CombinationLockEnv(25, gamma=0.95).mdp
HARD_MODELS = {"lock": LOCK, "RiverSwim": build_river_swim(10), "DeepSea": build_deep_sea(14)}


def compute_value_fraction(mdp, agent):
    policy = agent.policy_probabilities
    return policy[0] @ compute_q_values(mdp, policy, mdp.gamma)[0] / solve(mdp).value


@pytest.mark.parametrize("agent_class", CONTROL_AGENTS)
def test_every_control_agent_opens_the_lock(agent_class):
    agent = agent_class(make_trajectory_env(LOCK, 250), seed=0).learn(15_000)
    assert compute_value_fraction(LOCK, agent) == pytest.approx(1)


@pytest.mark.parametrize("mdp", HARD_MODELS.values(), ids=HARD_MODELS)
@pytest.mark.parametrize("n_envs", [1, 8])
def test_hard_exploration_is_solved_in_single_and_vector_envs(mdp, n_envs):
    vector_env = FiniteMDPVectorEnv(mdp, n_envs, max_episode_steps=200)
    env = make_trajectory_env(mdp, 200) if n_envs == 1 else vector_env
    agent = ModelBasedCategorical(env, seed=0).learn(10_000)
    assert compute_value_fraction(mdp, agent) > 0.95


def test_exploration_keyword_selects_epsilon_greedy():
    agent = QLearning(make_trajectory_env(LOCK, 250), exploration_final_eps=0.3, seed=0)
    assert not agent.learn(15_000).visits[23].any()
    assert agent.exploration_rate == 0.3


@pytest.mark.parametrize("agent_class", [CategoricalTD, SCPE])
def test_evaluation_reaches_states_that_its_policy_avoids(agent_class):
    agent = agent_class(make_trajectory_env(LOCK, 250), np.zeros(25), seed=0).learn(5000)
    assert agent.visits[:24].all()


@pytest.mark.parametrize("agent_class", CONTROL_AGENTS)
def test_state_beyond_the_step_limit_is_not_a_free_exit(agent_class):
    corridor = build_corridor()
    agent = agent_class(make_trajectory_env(corridor, 5), gamma=0.9, seed=0).learn(6000)
    # Entering costs 6.1 up to the limit and 15 in all, and staying costs 10.
    assert agent.predict(0)[0] == 0
    assert agent.q_values[0, 0] == pytest.approx(-10, rel=0.01)
    assert agent.q_values[0, 1] < -10.5


def test_unknown_return_is_never_positive():
    outcomes = [[[(1, min(s + 1, 2), 1, False)]] for s in range(3)]
    agent = ModelBasedCategorical(build_trajectory_env(outcomes, 2), gamma=0.5).learn(10)
    assert agent.q_values[0, 0] == 1.5


def test_time_aware_observation_works_on_our_envs_and_ends_the_return():
    lock = gym.make("drl_envs:CombinationLock-v0", n_states=3, step_limit=1)
    costly = gym.wrappers.TransformReward(lock, lambda reward: reward - 1)
    agent = ModelBasedCategorical(gym.wrappers.TimeAwareObservation(costly, flatten=False)).learn(
        50
    )
    assert agent.start_distribution().mean() == -1
