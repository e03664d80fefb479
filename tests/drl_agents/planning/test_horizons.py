"""Step limits, default discounts, step-dependent policies and backward induction."""

import math
from itertools import product
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from drl_agents import evaluate, monte_carlo, solve
from drl_agents.planning.backward_induction import solve_horizon
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests import brute_force
from tests.models import build_random_mdp, build_random_policy, build_single_state_mdp

PAYS_ONE = build_single_state_mdp((1, 1, False))


def simulate(mdp, policy, **options):
    return monte_carlo(mdp, policy, 3, **options)


def compute_start(mdp, policy, **options):
    return evaluate(mdp, policy, **options).start


@pytest.mark.parametrize("compute", [compute_start, simulate])
@pytest.mark.parametrize(
    ("step_limit", "policy", "options", "gamma", "horizon"),
    [
        (None, [0], {}, 0.99, None),
        (7, [0], {}, 0.99, 7),
        (7, [0], {"horizon": math.inf}, 0.99, None),
        (7, [0], {"horizon": 9}, 1, 9),
        (7, [0], {"horizon": 9, "gamma": 0.5}, 0.5, 9),
        (7, [[[1.0]]] * 5, {}, 1, 5),
        (3, np.ones((5, 1, 1)), {}, 1, 3),
        (7, SimpleNamespace(policy_probabilities=np.ones((5, 1, 1)), gamma=0.9), {}, 0.9, 5),
    ],
)
def test_result_shows_the_resolved_setting(compute, step_limit, policy, options, gamma, horizon):
    result = compute(FiniteMDPEnv(PAYS_ONE, step_limit=step_limit), policy, **options)
    assert repr(result).endswith(f"gamma={gamma}, horizon={horizon})")
    assert result.mean() == pytest.approx((gamma ** np.arange(horizon or 5000)).sum())


def test_step_limit_belongs_to_the_env_and_not_to_its_model():
    env = gym.make("FrozenLake8x8-v1")
    policy = solve(env, gamma=1)
    limited = evaluate("FrozenLake8x8-v1", policy, gamma=1).start
    assert 0.5 < limited.mean() <= 0.9133
    assert limited.cvar_bounds(0.05) == pytest.approx((0, 0), abs=1e-12)
    assert evaluate(FiniteMDP.from_env(env), policy, gamma=1).start.mean() == pytest.approx(1)


@pytest.mark.parametrize("horizon", [0, 2.5, -math.inf, math.nan, "7", True])
def test_invalid_horizon_raises(horizon):
    with pytest.raises((ValueError, TypeError), match="horizon"):
        evaluate(PAYS_ONE, [0], horizon=horizon)


def test_invalid_step_policy_and_terminal_values_raise():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 1, False)], []]], action_mask=[[True, False]])
    with pytest.raises(ValueError, match="masked action in state 0 at step 1"):
        evaluate(mdp, [[[1, 0]], [[0, 1]]])
    with pytest.raises(ValueError, match=r"policy must have shape \(2, 1, 2\)"):
        evaluate(mdp, np.ones((2, 1, 1)))
    with pytest.raises(ValueError, match="terminal_values needs a finite horizon"):
        evaluate(mdp, [0], terminal_values=[1])
    with pytest.raises(ValueError, match=r"terminal_values must have shape \(1,\)"):
        solve_horizon(mdp, 1, 3, [1, 2])


@pytest.mark.parametrize("seed", range(6))
def test_backward_induction_matches_the_best_action_table(seed):
    mdp = build_random_mdp(seed, 2, 2, masked=seed % 2, random_start=True)
    gamma, terminal_values = (1, 0.7, 0)[seed % 3], np.random.default_rng(seed).normal(size=2)
    transitions, rewards = brute_force.build_transition_tensor(mdp), mdp.expected_rewards()
    best_values = np.full(2, -np.inf)
    for tables in product(brute_force.iterate_deterministic_policies(mdp), repeat=3):
        values = terminal_values
        for table in tables:
            values = (table * (rewards + gamma * transitions @ values)).sum(axis=1)
        best_values = np.maximum(best_values, values)
    solution = solve_horizon(mdp, gamma, 3, terminal_values)
    assert solution.values == pytest.approx(best_values)
    policy = SimpleNamespace(
        step_actions=solution.actions, horizon=3, terminal_values=terminal_values
    )
    assert evaluate(mdp, policy, gamma).start.mean() == pytest.approx(solution.value)


def test_simulation_of_a_step_dependent_policy_matches_evaluation():
    mdp = build_random_mdp(0, random_start=True)
    policy = np.array([build_random_policy(step, mdp) ** 4 for step in range(12)])
    policy /= policy.sum(axis=2, keepdims=True)
    options = {"gamma": 0.95, "terminal_values": [30, 0, -20, 5]}
    exact = evaluate(mdp, policy, **options).start
    simulated = monte_carlo(mdp, policy, 40_000, seed=0, **options)
    assert simulated.wasserstein_distance(exact) < 0.02 * exact.std()
