"""Planning results pickle and deep-copy after use, and the copies give equal results."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest

from drl_agents import CVaR, evaluate, solve
from drl_agents.planning.chain import Chain
from tests.models import build_random_mdp, build_random_policy

INVENTORY = "drl_envs:Inventory-v0"


@pytest.fixture(params=["pickle", "deepcopy"])
def make_copy(request):
    if request.param == "deepcopy":
        return copy.deepcopy
    return lambda original: pickle.loads(pickle.dumps(original))


def summarise_distribution(distribution):
    return (
        distribution.atoms.tolist(),
        distribution.probabilities.tolist(),
        (distribution.mean(), distribution.variance(), distribution.error),
        distribution.cvar_bounds(0.25),
        distribution.value_at_risk_bounds(0.25),
    )


def run_episode(policy, env, observation):
    steps, terminated = [], False
    while not terminated:
        observation, reward, terminated, _, _ = env.step(policy.predict(observation)[0])
        steps.append((observation["state"], observation["memory"].tolist(), reward))
    return steps


@pytest.mark.parametrize("n_states", [4, 500], ids=["dense LU", "sparse LU"])
def test_chain_is_copied_without_its_factorisations(make_copy, n_states):
    mdp = build_random_mdp(0, n_states, acyclic=True)
    chain = Chain.from_policy(mdp, build_random_policy(0, mdp), 0.9)
    system = chain.get_linear_system()
    expected = system.solve(chain.mean_rewards)
    copied = make_copy(chain)
    assert np.array_equal(copied.get_linear_system().solve(copied.mean_rewards), expected)
    assert chain.get_linear_system() is system


def test_copied_solution_is_equal(make_copy):
    solution = solve("FrozenLake-v1")
    expected_actions = solution.predict(np.arange(16))[0]
    copied = make_copy(solution)
    assert np.array_equal(copied.predict(np.arange(16))[0], expected_actions)
    assert np.array_equal(copied.q_values, solution.q_values)
    assert (copied.value, copied.gamma) == (solution.value, solution.gamma)


@pytest.mark.parametrize(("gamma", "horizon"), [(0.9, None), (1, None), (1, 10)])
def test_copied_evaluation_and_distribution_are_equal(make_copy, gamma, horizon):
    evaluation = evaluate("FrozenLake-v1", solve("FrozenLake-v1"), gamma, horizon)
    expected_start = summarise_distribution(evaluation.start)
    expected_pair = summarise_distribution(evaluation.distribution(4, 1))
    copied = make_copy(evaluation)
    assert summarise_distribution(copied.start) == expected_start
    assert summarise_distribution(copied.distribution(4, 1)) == expected_pair
    assert summarise_distribution(make_copy(evaluation.start)) == expected_start


@pytest.mark.parametrize(
    "options", [{"objective": CVaR(0.25)}, {"objective": CVaR(0.25), "horizon": 3}, {"horizon": 3}]
)
def test_copied_risk_policy_is_equal(make_copy, options):
    policy = solve(INVENTORY, **options)
    action, state = policy.predict(0)
    expected = summarise_distribution(evaluate(INVENTORY, policy).start)
    copied = make_copy(policy)
    assert (repr(copied), copied.horizon) == (repr(policy), policy.horizon)
    assert copied.predict(0)[0] == action
    assert copied.predict(7, state, reward=-3)[0] == policy.predict(7, state, reward=-3)[0]
    assert summarise_distribution(evaluate(INVENTORY, copied).start) == expected


def test_copied_wrapped_env_continues_the_episode(make_copy):
    policy = solve(INVENTORY, objective=CVaR(0.25))
    env = policy.wrap(gym.make(INVENTORY))
    observation, *_ = env.step(policy.predict(env.reset(seed=0)[0])[0])
    copied_policy, copied_env = make_copy((policy, env))
    expected_steps = run_episode(policy, env, observation)
    assert run_episode(copied_policy, copied_env, observation) == expected_steps
