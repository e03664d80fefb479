"""The overhead of `compare` over training alone, and the start-up time of the command line.

The target speed-up of 0.91 corresponds to an overhead of 10%.
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import drl_agents as drl
from benchmarks.harness import Comparison, measure_best_times

SEEDS = 3
SCPE_FACTORY = partial(drl.SCPE, policy=np.ones(500), n_atoms=51, v_min=-10, v_max=15)
JOBS = [
    ("SCPE", SCPE_FACTORY, "CombinationLock-v0", 5_000_000),
    ("Q-learning", drl.QLearning, "CombinationLock-v0", 5_000_000),
    ("speedy control", drl.SpeedyCategoricalControl, "NoisyGrid-v0", 12_500_000),
    ("categorical Q-learning", drl.CategoricalQLearning, "FrozenLake-v1", 100_000),
    ("speedy control", drl.SpeedyCategoricalControl, "Taxi-v4", 100_000),
    ("model-based", drl.ModelBasedCategorical, "FrozenLake-v1", 100_000),
    ("model-based", drl.ModelBasedCategorical, "CliffWalkingSlippery-v1", 100_000),
]


def train_agents(factory: Any, env_id: str, timesteps: int) -> list[Any]:
    """Train one agent per seed, and read its table: the model-based agent computes it lazily."""
    agents = (factory(gym.make(env_id), seed=seed).learn(timesteps) for seed in range(SEEDS))
    return [agent.probabilities if agent.is_categorical else agent.q_values for agent in agents]


def run_python(*arguments: str) -> None:
    """Run the interpreter with `arguments` in a subprocess."""
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def run_benchmarks() -> Iterator[Comparison]:
    """Time `compare` against `learn`, and then the start-up."""
    for name, factory, env_id, timesteps in JOBS:
        compare_seconds, learn_seconds = measure_best_times(
            partial(drl.compare, {name: factory}, env_id, timesteps, SEEDS, progress_bar=False),
            partial(train_agents, factory, env_id, timesteps),
            repeats=2,
        )
        job = f"compare, {name} on {env_id}, {timesteps:,} steps"
        yield Comparison(
            job, compare_seconds / SEEDS, "learn alone", learn_seconds / SEEDS, target=0.91
        )

    help_seconds, import_seconds, numpy_seconds = measure_best_times(
        partial(run_python, "-m", "drl_agents.cli", "--help"),
        partial(run_python, "-c", "import drl_agents"),
        partial(run_python, "-c", "import numpy"),
    )
    yield Comparison("drl-agents --help", help_seconds, "half a second", 0.5, target=1)
    yield Comparison("import drl_agents", import_seconds, "import numpy", numpy_seconds)
