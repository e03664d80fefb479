"""Random MDPs of a given size."""

import math

import numpy as np
from scipy import stats

from drl_envs import FiniteMDP


def build_sparse_mdp(
    n_states: int, n_actions: int, n_successors: int, n_rewards: int | None, gamma: float
) -> FiniteMDP:
    """Return an MDP with `n_rewards` distinct rewards in [-1, 1], or one per outcome if None."""
    rng = np.random.default_rng(0)
    n_pairs = n_states * n_actions
    n_outcomes = n_pairs * n_successors
    rewards = rng.uniform(-1, 1, n_rewards or n_outcomes)
    return FiniteMDP(
        n_states,
        n_actions,
        np.arange(n_pairs).repeat(n_successors),
        rng.dirichlet(np.ones(n_successors), n_pairs).ravel(),
        rng.integers(n_states, size=n_outcomes),
        rng.choice(rewards, n_outcomes) if n_rewards else rewards,
        np.zeros(n_outcomes, dtype=bool),
        gamma=gamma,
    )


def build_gaussian_mdp(
    n_states: int, n_actions: int, n_successors: int, termination_threshold: float = math.inf
) -> FiniteMDP:
    """Return an MDP with normal rewards; one above `termination_threshold` ends the episode."""
    rng, n_pairs = np.random.default_rng(0), n_states * n_actions
    pairs = np.arange(n_pairs).repeat(n_successors)
    probabilities = rng.dirichlet(np.ones(n_successors), n_pairs).ravel()
    next_states, rewards = rng.integers(n_states, size=pairs.size), rng.normal(size=pairs.size)
    terminated = rewards > termination_threshold
    return FiniteMDP(n_states, n_actions, pairs, probabilities, next_states, rewards, terminated)


def build_inventory_mdp(capacity: int = 100, gamma: float = 1) -> FiniteMDP:
    """Return an inventory with Poisson demand, and orders of 0, 10, ..., 60% of `capacity`.

    Costs: 50 per order, 2 per unit ordered, 1 per unit left and 10 per unit short.
    """
    demands = np.arange(capacity * 45 // 100 + 1)
    weights = stats.poisson.pmf(demands, capacity / 5)
    stock, action, demand = np.indices((capacity + 1, 7, demands.size)).reshape(3, -1)
    order = np.minimum(action * capacity // 10, capacity - stock)
    left, short = np.maximum(stock + order - demand, 0), np.maximum(demand - stock - order, 0)
    costs = 50 * (order > 0) + 2 * order + left + 10 * short
    probabilities, terminated = (weights / weights.sum())[demand], np.zeros(left.size, dtype=bool)
    return FiniteMDP(
        capacity + 1, 7, 7 * stock + action, probabilities, left, -costs, terminated, gamma=gamma
    )


def build_growth_mdp(n_states: int, gamma: float = 0.95) -> FiniteMDP:
    """Return the deterministic growth model: the action is the next capital, on a grid up to 2.

    Output is capital^0.65, and the reward is the logarithm of what is consumed.
    """
    capital = np.linspace(1e-6, 2, n_states)
    consumption = capital[:, None] ** 0.65 - capital
    mask = consumption > 0
    pairs = np.flatnonzero(mask)
    outcomes = np.ones(pairs.size), pairs % n_states, np.log(consumption[mask]), 0 * pairs
    return FiniteMDP(n_states, n_states, pairs, *outcomes, action_mask=mask, gamma=gamma)
