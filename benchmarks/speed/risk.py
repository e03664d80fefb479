"""The best CVaR, against a plain dense NumPy table that is handed its range of budgets.

Set RISK_MODELS to the directory of the public models (see `read_public_models`) to include two.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.harness import Comparison, measure_best_times
from benchmarks.peers.risk import solve_dense_cvar
from benchmarks.risk_models import build_machine, build_weekly_inventory, read_public_models
from drl_agents import CVaR, solve
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats

# (env id, env_kwargs, min_budget, max_budget)
ENV_JOBS = (
    ("Inventory-v0", {}, -40, 80),
    ("Inventory-v0", {"periods": 20, "capacity": 10}, -80, 400),
    ("CliffWalkingSlippery-v1", {}, -200, 0),
    ("Taxi-v4", {"is_rainy": True}, -50, 20),
    ("FrozenLake-v1", {}, 0, 1),
)
# The mean reward of a step, where it lets the peer use fewer budgets.
DRIFTS = {"weekly inventory, 52 steps": -84}
# The budgets at which the peer's value comes within our gap of our value.
PUBLIC_BUDGETS = {"inventory1": np.linspace(0, 330, 331), "inventory2": np.linspace(0, 2400, 241)}


def list_jobs() -> Iterator[tuple[str, FiniteMDP, float, float, int | None, Floats]]:
    """Yield a label, the model, gamma, alpha, the horizon and the peer's budgets."""
    yield (
        "weekly inventory, 52 steps",
        build_weekly_inventory(),
        1,
        0.05,
        52,
        np.arange(-1000.0, 600),
    )
    yield "machine, 24 steps", build_machine(), 1, 0.05, 24, np.arange(-6000.0, 1, 10)
    if directory := os.environ.get("RISK_MODELS"):
        for name, mdp in read_public_models(Path(directory)):
            if name in PUBLIC_BUDGETS:
                yield f"{name}, 100 steps", mdp, 0.9, 0.1, 100, PUBLIC_BUDGETS[name]
    for env_id, env_kwargs, low, high in ENV_JOBS:
        label = ", ".join([env_id, *(f"{key}={value}" for key, value in env_kwargs.items())])
        mdp = FiniteMDP.from_env(gym.make(env_id, **env_kwargs))
        yield label, mdp, 1, 0.25, None, np.arange(low, high + 1.0)


def run_benchmarks() -> Iterator[Comparison]:
    """Check that the peer finds the same value as `solve`, and time both."""
    for label, mdp, gamma, alpha, horizon, budgets in list_jobs():
        ours = partial(solve, mdp, gamma, objective=CVaR(alpha), horizon=horizon)
        peer = partial(solve_dense_cvar, mdp, alpha, budgets, horizon, gamma, DRIFTS.get(label, 0))
        policy = ours()
        np.testing.assert_allclose(policy.value, peer(), atol=policy.gap + 1e-5)
        our_time, peer_time = measure_best_times(ours, peer, repeats=3)
        yield Comparison(f"best CVaR, {label}", our_time, "a dense NumPy table", peer_time, 2)
