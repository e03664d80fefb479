"""The public `solve`: known answers, and its arguments."""

import math

import gymnasium as gym
import numpy as np
import pytest

from drl_agents import (
    CVaR,
    MeanVariance,
    ProbabilityAbove,
    VaR,
    categorical_fixed_point,
    evaluate,
    monte_carlo,
    solve,
)
from drl_agents.core.objectives import Objective
from drl_envs import FiniteMDP
from tests.histories import build_two_step_mdp

CLIFF = "CliffWalkingSlippery-v1"


def test_default_objective_is_the_mean():
    solution = solve(build_two_step_mdp())
    assert (solution.value, solution.policy[1]) == (6.5, 1)


@pytest.mark.parametrize(
    ("objective", "optimum"),
    [
        (CVaR(0.25), 4.5),
        (MeanVariance(0.2), 5.203125),
        (VaR(0.1), 6),
        (ProbabilityAbove(5), 15 / 16),
    ],
)
def test_risky_action_is_taken_only_after_low_reward(objective, optimum):
    mdp = build_two_step_mdp()
    policy = solve(mdp, objective=objective)
    assert policy.value == pytest.approx(optimum, abs=1e-12)
    assert policy.gap == 0
    assert objective(evaluate(mdp, policy).start) == pytest.approx(optimum, abs=1e-12)
    _, state = policy.predict(0)
    assert [policy.predict(1, state, reward=reward)[0] for reward in (0, 4)] == [1, 0]


def test_inventory_cvar_optimum_has_lower_mean():
    policy = solve("Inventory-v0", objective=CVaR(0.25))
    returns = evaluate("Inventory-v0", policy).start
    assert policy.value == pytest.approx(11.509650, abs=1e-6)
    assert returns.cvar(0.25) == pytest.approx(policy.value, abs=1e-9)
    assert 11.5 < returns.mean() < 22.416667


@pytest.mark.parametrize("objective", [CVaR(1), MeanVariance(0), MeanVariance(1e-14)])
def test_risk_neutral_objective_gives_mean_optimum(objective):
    assert solve("Inventory-v0", objective=objective).value == pytest.approx(22.416667, abs=1e-6)


@pytest.mark.parametrize(
    ("env", "objective"),
    [
        (CLIFF, CVaR(0.05)),
        (CLIFF, VaR(0.75)),
        (CLIFF, ProbabilityAbove(-50.5)),
        ("FrozenLake-v1", CVaR(0.25)),
        ("FrozenLake-v1", MeanVariance(50)),
        ("FrozenLake8x8-v1", ProbabilityAbove(0)),
        ("Taxi-v4", MeanVariance(1)),
        ("Taxi-v4", VaR(0.3)),
    ],
)
def test_undiscounted_toy_text_solution_is_exact_and_terminates(env, objective):
    policy = solve(env, 1, objective=objective, horizon=math.inf)
    assert policy.gap == 0
    returns, mean_optimal = (
        evaluate(env, each, 1, math.inf).start for each in (policy, solve(env, 1))
    )
    assert objective(returns) == pytest.approx(policy.value, abs=1e-7)
    assert policy.value >= objective(mean_optimal) - 1e-7
    wrapped_env = policy.wrap(gym.make(env, max_episode_steps=5000))
    for seed in range(10):
        observation, terminated = wrapped_env.reset(seed=seed)[0], False
        while not terminated:
            observation, _, terminated, truncated, _ = wrapped_env.step(
                policy.predict(observation)[0]
            )
            assert not truncated


def test_discounted_cliff_solution_is_exact():
    policy = solve(CLIFF, 0.99, objective=CVaR(0.25))
    assert (policy.value, policy.gap) == (pytest.approx(-62.112, abs=1e-3), 0)


@pytest.mark.parametrize("objective", [CVaR(0.05), VaR(0.05), MeanVariance(1)])
def test_deterministic_return_needs_no_budget(objective):
    policy = solve("CombinationLock-v0", objective=objective, horizon=math.inf)
    assert (policy.value, policy.gap) == (pytest.approx(5.18983811), 0)
    assert np.isnan(policy.budget)


def test_horizon_without_objective_matches_backward_induction():
    mdp = FiniteMDP.from_env("FrozenLake-v1")
    transitions = mdp.transition_tensor()
    values = np.zeros(16)
    for _ in range(20):
        values = (mdp.expected_rewards() + transitions @ values).max(axis=1)
    policy = solve(mdp, 1, horizon=20)
    assert policy.value == pytest.approx(values[0])
    assert evaluate(mdp, policy, 1).start.mean() == pytest.approx(values[0])


def test_step_limit_is_the_default_horizon_of_risk_only():
    limited, unlimited = (
        solve("FrozenLake-v1", 1, objective=CVaR(0.5), horizon=each) for each in (None, math.inf)
    )
    assert (limited.horizon, unlimited.horizon) == (100, None)
    assert limited.value == pytest.approx(2 * solve("FrozenLake-v1", horizon=100).value - 1)
    assert unlimited.value == pytest.approx(2 * 14 / 17 - 1)
    assert "gamma=1, horizon=100" in repr(limited)
    assert solve("FrozenLake-v1", constraint=(CVaR(0.5), 0)).horizon == 100
    assert solve("FrozenLake-v1", objective=CVaR(1)).gamma == 0.99


class Median(Objective):
    def __call__(self, distribution):
        return distribution.value_at_risk(0.5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"objective": "cvar"}, TypeError, "objective must be CVaR"),
        ({"objective": CVaR}, TypeError, "objective must be CVaR"),
        ({"objective": Median()}, TypeError, "of type Median"),
        ({"objective": CVaR(0.5), "tol": -1}, ValueError, "tol must be in"),
        ({"objective": CVaR(0.5), "gamma": 2}, ValueError, "gamma must be in"),
        ({"horizon": 0}, ValueError, "horizon must be at least 1"),
        ({"horizon": 10**10}, ValueError, "horizon=10000000000 needs"),
        ({"horizon": 10**9, "objective": CVaR(0.5)}, ValueError, "horizon=1,000,000,000 needs"),
        ({"terminal_values": [0, 1]}, ValueError, "terminal_values needs a finite horizon"),
        ({"constraint": (VaR(0.5), 1)}, TypeError, "constraint must be"),
        ({"constraint": (CVaR(0.5), "1")}, TypeError, "minimum must be a number"),
        ({"constraint": (CVaR(0.25), 5)}, ValueError, "no policy .* the best CVaR.* is 4.5"),
        (
            {"constraint": (CVaR(0.5), 1), "objective": VaR(0.5)},
            ValueError,
            "objective must be None",
        ),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, error, message):
    with pytest.raises(error, match=message):
        solve(build_two_step_mdp(), **arguments)


def test_horizon_with_negligible_discount_weight_is_not_unrolled():
    with_horizon, without_horizon = (
        solve("FrozenLake-v1", 0.99, horizon=10**9),
        solve("FrozenLake-v1"),
    )
    assert (with_horizon.horizon, with_horizon.value) == (10**9, without_horizon.value)


def test_solution_discount_applies_if_model_has_none():
    env_id, atoms = "FrozenLake-v1", np.linspace(0, 1, 11)
    solution = solve(env_id, gamma=0.9)
    assert evaluate(env_id, solution, horizon=math.inf).start.mean() == pytest.approx(
        solution.value
    )
    assert monte_carlo(env_id, solution, 2000, seed=0).mean() == pytest.approx(
        solution.value, abs=0.01
    )
    assert categorical_fixed_point(env_id, solution, atoms) @ atoms == pytest.approx(
        solution.q_values
    )
    assert evaluate("Inventory-v0", solve("Inventory-v0", gamma=0.9)).gamma == 1
