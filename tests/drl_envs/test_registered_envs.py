"""The three registered envs, against reference implementations that list each outcome."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest

from drl_envs import FiniteMDP
from tests.drl_envs.models import merge_outcomes


def list_lock_outcomes(state, action, n_states, goal_reward=15, step_reward=-0.01):
    goal = n_states - 1
    if state == goal:
        return [(1, goal, 0, True)]
    if action == 1:
        reaches_goal = state + 1 == goal
        return [(1, state + 1, goal_reward if reaches_goal else step_reward, reaches_goal)]
    total = sum(1 / (state - k) for k in range(state))
    return [(1 / (state - k) / total, k, 0, False) for k in range(state)] or [(1, 0, 0, False)]


def list_grid_outcomes(state, action, size):
    goal = size * size - 1
    if state == goal:
        return [(1, goal, 0, True)]
    row, column = divmod(state, size)
    next_cell = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)][action]
    if all(0 <= coordinate < size for coordinate in next_cell):
        row, column = next_cell
    if row * size + column == goal:
        return [(1, goal, size, True)]
    noise = abs(size - 1 - row - column) + 1
    return [(0.5, row * size + column, reward, False) for reward in (noise, -noise)]


def list_inventory_outcomes(state, action, periods, capacity):
    period, stock = divmod(state, capacity + 1)
    if period == periods:
        return [(1, state, 0, True)]
    ordered, outcomes = min(action, capacity - stock), []
    for demand in range(capacity + 1):
        sold = min(demand, stock + ordered)
        next_stock = stock + ordered - sold
        next_state, reward = (
            (period + 1) * (capacity + 1) + next_stock,
            4 * sold - 2 * ordered - next_stock,
        )
        outcomes.append((1 / (capacity + 1), next_state, reward, period + 1 == periods))
    return outcomes


@pytest.mark.parametrize(
    ("env_id", "list_outcomes", "env_kwargs"),
    [
        *[("CombinationLock-v0", list_lock_outcomes, {"n_states": n}) for n in (2, 3, 20)],
        (
            "CombinationLock-v0",
            list_lock_outcomes,
            {"n_states": 4, "goal_reward": 99, "step_reward": -2},
        ),
        *[("NoisyGrid-v0", list_grid_outcomes, {"size": size}) for size in (2, 3, 6)],
        ("Inventory-v0", list_inventory_outcomes, {"periods": 1, "capacity": 1}),
        ("Inventory-v0", list_inventory_outcomes, {"periods": 3, "capacity": 4}),
    ],
)
def test_model_matches_reference_implementation(env_id, list_outcomes, env_kwargs):
    env = gym.make(env_id, **env_kwargs).unwrapped
    assert len(env.action_names) == env.action_space.n
    assert env.reset()[0] == 0
    for state, action in np.ndindex(env.observation_space.n, env.action_space.n):
        expected = merge_outcomes(list_outcomes(state, action, **env_kwargs))
        assert merge_outcomes(env.P[state][action]) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize(
    ("env_id", "iterations", "expected_value"),
    [
        ("CombinationLock-v0", 500, 5.18983811),
        ("NoisyGrid-v0", 50, 25 * 0.9**47),
        ("Inventory-v0", 8, 22.416667),
    ],
)
def test_default_envs_have_known_optimal_values(env_id, iterations, expected_value):
    mdp = FiniteMDP.from_env(env_id)
    matrix, rewards = mdp.transition_matrix(), mdp.expected_rewards()
    values = np.zeros(mdp.n_states)
    for _ in range(iterations):
        values = (rewards + mdp.gamma * (matrix @ values).reshape(rewards.shape)).max(axis=1)
    assert values[0] == pytest.approx(expected_value, rel=1e-7)


def test_inventory_masks_orders_above_free_capacity():
    env = gym.make("Inventory-v0")
    state, info = env.reset(seed=0)
    stocks = set()
    for _ in range(8):
        stocks.add(stock := state % 6)
        assert info["action_mask"].tolist() == [stock + order <= 5 for order in range(6)]
        assert env.unwrapped.action_masks().tolist() == info["action_mask"].tolist()
        assert env.action_space.sample(info["action_mask"]) <= 5 - stock
        state, _, terminated, _, info = env.step(5)
    assert terminated
    assert len(stocks) > 2


def test_grid_exposes_its_shape_and_discount():
    env = gym.make("NoisyGrid-v0", size=7, gamma=0.99).unwrapped
    assert (env.nrow, env.ncol, env.mdp.gamma) == (7, 7, 0.99)


@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [
        ("CombinationLock-v0", {"n_states": 1500}),
        ("NoisyGrid-v0", {"size": 250}),
        ("Inventory-v0", {"periods": 30, "capacity": 30}),
    ],
)
def test_peak_memory_is_linear_in_outcome_count(env_id, env_kwargs):
    tracemalloc.start()
    try:
        mdp = gym.make(env_id, **env_kwargs).unwrapped.mdp
        mdp.sample(np.random.default_rng(0))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 * len(mdp.rewards)


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "message"),
    [
        ("CombinationLock-v0", {"n_states": 1}, "n_states must be at least 2"),
        ("CombinationLock-v0", {"n_states": 2.5}, "n_states must be a whole number"),
        ("CombinationLock-v0", {"n_states": "5"}, "n_states must be a whole number"),
        ("CombinationLock-v0", {"goal_reward": np.nan}, "goal_reward must be finite"),
        ("CombinationLock-v0", {"step_limit": 0}, "step_limit must be at least 1"),
        ("CombinationLock-v0", {"n_states": 10**6}, "needs 499,999,500,003 outcomes"),
        ("NoisyGrid-v0", {"size": True}, "size must be a whole number"),
        ("NoisyGrid-v0", {"gamma": -1}, "gamma must be in"),
        ("NoisyGrid-v0", {"size": 10**5}, "needs 80,000,000,000 outcomes"),
        ("Inventory-v0", {"periods": 0}, "periods must be at least 1"),
        ("Inventory-v0", {"capacity": 10**4}, "GiB"),
    ],
)
def test_invalid_argument_error_names_the_parameter(env_id, env_kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gym.make(env_id, **env_kwargs)
