"""Sweeps of adjusted control on extreme model shapes, each a variation of one baseline."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Comparison
from benchmarks.problems import build_sparse_mdp
from benchmarks.speed.sweeps import time_sweeps

BASELINE = {"n_states": 300, "n_actions": 4, "n_successors": 5, "n_rewards": 3, "gamma": 0.95}
SHAPES = {
    "300 states, 4 actions, 5 successors, 3 rewards, 51 atoms": {},
    "5 states": {"n_states": 5},
    "30 states": {"n_states": 30},
    "200,000 states, 2 actions": {"n_states": 200_000, "n_actions": 2},
    "100 actions": {"n_actions": 100},
    "1 successor": {"n_successors": 1},
    "3,000 successors": {"n_successors": 3000},
    "1 reward": {"n_rewards": 1},
    "all rewards distinct": {"n_rewards": None},
    "all rewards distinct, 3,000 successors": {"n_rewards": None, "n_successors": 3000},
    "all rewards distinct, 200,000 states": {
        "n_rewards": None,
        "n_states": 200_000,
        "n_actions": 2,
    },
    "2 atoms": {"n_atoms": 2},
    "5,000 atoms": {"n_atoms": 5000},
    "γ = 0": {"gamma": 0},
    "γ = 0.9999": {"gamma": 0.9999},
    "SCPE, uniform policy": {"policy": np.full((300, 4), 0.25)},
    "a callback at every sweep": {"callback": lambda locals_, globals_: True},
}


def run_benchmarks() -> Iterator[Comparison]:
    """Time each shape against the JAX scatter."""
    for job, overrides in SHAPES.items():
        mdp = build_sparse_mdp(
            **{name: overrides.get(name, value) for name, value in BASELINE.items()}
        )
        atoms = np.linspace(-1, 1, overrides.get("n_atoms", 51)) / (1 - mdp.gamma)
        policy, callback = overrides.get("policy"), overrides.get("callback")
        yield from time_sweeps(job, mdp, policy, atoms, {"JAX scatter": 1}, callback)
