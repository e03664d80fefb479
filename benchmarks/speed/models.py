"""Building a model of a million outcomes, against only producing or reading those outcomes."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import poisson

from benchmarks.harness import Comparison, measure_best_times
from drl_agents import read_mdp
from drl_envs import FiniteMDP

DEMANDS = list(enumerate((poisson.pmf(range(50), 20) / poisson.cdf(49, 20)).tolist()))
CAPACITY, GRID_SIZE, RING_SIZE, QUEUE_CAPACITY = 1999, 250, 2000, 249_999
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}

measure_cpu_times = partial(measure_best_times, repeats=5, clock=time.process_time)


def get_inventory_outcomes(stock: int, order: int) -> list[Any]:
    available, outcomes = min(stock + order, CAPACITY), []
    for demand, probability in DEMANDS:
        left, short = max(available - demand, 0), max(demand - available, 0)
        outcomes.append((probability, left, -(2 * order + left + 10 * short), False))
    return outcomes


def get_grid_outcomes(cell: tuple[int, int], action: str) -> list[Any]:
    outcomes = []
    for move, (down, right) in MOVES.items():
        row = min(max(cell[0] + down, 0), GRID_SIZE - 1)
        column = min(max(cell[1] + right, 0), GRID_SIZE - 1)
        outcomes.append((0.7 if move == action else 0.1, (row, column), -1.0, False))
    return outcomes


def get_ring_outcomes(state: int, action: int) -> list[Any]:
    """Do nearly the least that a function can do for each outcome."""
    return [(p, (state + action + step) % RING_SIZE, -step, False) for step, p in DEMANDS]


def get_queue_outcomes(length: int, speed: int) -> list[Any]:
    """Reveal one new state per state, so that the search has one state in its queue."""
    cost, service = length + 5 * speed, 0.3 + 0.2 * speed
    longer, shorter = min(length + 1, QUEUE_CAPACITY), max(length - 1, 0)
    return [(service, shorter, -cost, False), (1 - service, longer, -cost, False)]


def call_function(get_outcomes: Callable[..., Any], states: list[Any], actions: list[Any]) -> None:
    for state in states:
        for action in actions:
            get_outcomes(state, action)


def build_table(state_labels: Iterable[Any]) -> pd.DataFrame:
    """Return a random model of a million rows, 10 for each state and action."""
    labels, rng = np.array(list(state_labels)), np.random.default_rng(0)
    states, actions, _ = np.indices((labels.size, 100_000 // labels.size, 10)).reshape(3, -1)
    return pd.DataFrame(
        {
            "state": labels[states],
            "action": actions,
            "next_state": rng.choice(labels, states.size),
            "probability": rng.dirichlet(np.ones(10), states.size // 10).ravel(),
            "reward": rng.normal(size=states.size).round(2),
        }
    )


def run_benchmarks() -> Iterator[Comparison]:
    """Time `from_function` and `read_mdp`, in CPU time summed over threads."""
    for name, get_outcomes, initial_state, actions in (
        ("an inventory, 50 outcomes a call", get_inventory_outcomes, 0, list(range(0, 100, 10))),
        ("a grid of tuples, 4 outcomes a call", get_grid_outcomes, (0, 0), list(MOVES)),
        ("one short comprehension a call", get_ring_outcomes, 0, list(range(10))),
        ("a chain of states, 2 outcomes a call", get_queue_outcomes, 0, [0, 1]),
    ):
        build = partial(FiniteMDP.from_function, get_outcomes, initial_state, actions)
        states = list((mdp := build()).state_labels)
        ours, peer = measure_cpu_times(build, partial(call_function, get_outcomes, states, actions))
        job = f"from_function, {mdp.rewards.size:,} outcomes: {name}"
        yield Comparison(job, ours, "the function alone", peer, target=0.5)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.csv"
        for name, labels in (
            ("1,000 integer states", range(1000)),
            ("25,000 integer states", range(25_000)),
            ("25,000 text states", map("site {}".format, range(25_000))),
        ):
            build_table(labels).to_csv(path, index=False)
            ours, peer = measure_cpu_times(partial(read_mdp, path), partial(pd.read_csv, path))
            job = f"read_mdp, 1,000,000 rows: {name}"
            yield Comparison(job, ours, "pandas.read_csv alone", peer, target=0.5)
