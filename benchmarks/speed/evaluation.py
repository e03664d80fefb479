"""`evaluate` against release 0.1.0 and against Monte Carlo."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Comparison, measure_best_times
from benchmarks.peers.released_evaluate import time_released_evaluate
from benchmarks.problems import build_gaussian_mdp, build_inventory_mdp
from drl_agents import evaluate, monte_carlo, solve
from drl_envs import FiniteMDP

EPISODES = 100_000


def run_benchmarks() -> Iterator[Comparison]:
    """Time the distribution from the initial distribution, at the default tolerance."""
    taxi, lake, cliff = map(
        FiniteMDP.from_env, ("Taxi-v4", "FrozenLake8x8-v1", "CliffWalkingSlippery-v1")
    )
    inventory = build_inventory_mdp()
    for name, mdp, is_uniform, gamma, horizon in (
        ("Taxi", taxi, True, 0.99, None),
        ("inventory of 100", inventory, False, 0.99, None),
        ("inventory of 100", inventory, False, 0.95, None),
        ("inventory of 50", build_inventory_mdp(50), False, 0.95, None),
        ("inventory of 100", inventory, False, 1, 52),
        ("Taxi", taxi, False, 0.99, 200),
        ("Taxi", taxi, True, 1, 50),
        ("FrozenLake8x8", lake, False, 0.99, 200),
        ("slippery cliff", cliff, True, 0.99, 200),
        ("random, 5 states", build_gaussian_mdp(5, 1, 5), False, 0.99, 100),
        ("random, 5 states", build_gaussian_mdp(5, 1, 5), False, 1, 10),
        ("random, 100 states", build_gaussian_mdp(100, 1, 5), False, 1, 10),
    ):
        policy = solve(mdp, 0.99).policy_probabilities
        if is_uniform:
            policy = np.full_like(policy, 1 / mdp.n_actions)
        job = f"{name}, {'uniform' if is_uniform else 'optimal'}, γ = {gamma:g}"
        setting = mdp, policy, gamma, horizon
        (ours,) = measure_best_times(lambda setting=setting: evaluate(*setting).start, repeats=5)
        yield Comparison(
            f"{job}, {horizon} steps" if horizon else job,
            ours,
            "release 0.1.0",
            time_released_evaluate(*setting),
            1 if horizon else 20,
        )
    yield _compare_monte_carlo("inventory of 100, optimal, γ = 1, 52 steps", inventory, 1, 52)
    yield _compare_monte_carlo("inventory of 100, optimal, γ = 0.99", inventory, 0.99, None)
    yield _compare_monte_carlo("slippery cliff, optimal, γ = 0.99", cliff, 0.99, None)


def _compare_monte_carlo(job: str, mdp: FiniteMDP, gamma: float, horizon: int | None) -> Comparison:
    """Simulate every episode, until the horizon or a discount of 1e-3."""
    policy = solve(mdp, 0.99).policy
    step_count = horizon or round(np.log(1e-3) / np.log(gamma))
    ours, peer = measure_best_times(
        lambda: evaluate(mdp, policy, gamma, horizon).start,
        lambda: monte_carlo(mdp, policy, EPISODES, gamma, horizon=step_count),
        repeats=7,
    )
    return Comparison(job, ours, f"{EPISODES:,} episodes", peer, 1)
