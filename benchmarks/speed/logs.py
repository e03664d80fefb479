"""`estimate_mdp` on ten million rows of CSV, against `pandas.read_csv` alone, and a report."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.accuracy.intervals import build_random_model
from benchmarks.harness import Comparison, measure_best_times
from drl_agents import estimate_mdp, simulate_log

ROW_COUNT = 10_000_000


def build_random_log(rows: int, n_states: int, length: int, continuous: bool) -> pd.DataFrame:
    """Return a random walk on a ring of states, with four actions and episodes of `length` rows."""
    rng = np.random.default_rng(0)
    actions = rng.integers(4, size=rows)
    states = np.cumsum(np.append(0, actions + rng.integers(-2, 3, rows))) % n_states
    rewards = rng.normal(states[1:] % 7 - actions, 2)
    return pd.DataFrame(
        {
            "episode": np.arange(rows) // length,
            "state": states[:-1],
            "action": actions,
            "reward": rewards if continuous else np.sign(rewards).astype(int),
            "next_state": states[1:],
            "terminated": np.arange(rows) % length == length - 1,
        }
    )


def generate_logs(rows: int) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield (label, log) for each benchmarked kind of log."""
    yield "500 states, rewards of ±1", build_random_log(rows, 500, 50, continuous=False)
    yield "500 states, continuous rewards", build_random_log(rows, 500, 50, continuous=True)
    log = build_random_log(rows, 20, 200, continuous=True)[["episode", "state", "action", "reward"]]
    names = pd.Categorical.from_codes(log["state"], [f"ward {number}" for number in range(20)])
    yield "text labels, no next state, continuous rewards", log.assign(state=names)


def run_benchmarks() -> Iterator[Comparison]:
    """Time `estimate_mdp` on each log, written as a CSV file, and a report on a large model."""
    log = simulate_log(
        build_random_model(0, 1000, 4, False), np.full((1000, 4), 0.25), 20_000, seed=0
    )
    (seconds,) = measure_best_times(lambda: estimate_mdp(log).report())
    job = f"estimate_mdp and report, {len(log):,} rows and 1,000 states"
    yield Comparison(job, seconds, "a tenth of the 37 s of release 0.1.0", 3.7, target=1)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "log.csv"
        for name, log in generate_logs(ROW_COUNT):
            options = pyarrow.csv.WriteOptions(quoting_style="none")
            pyarrow.csv.write_csv(pa.table(log), path, options)
            ours, peer = measure_best_times(
                partial(estimate_mdp, path, last_row="ending"),
                partial(pd.read_csv, path),
                repeats=4,
            )
            job = f"estimate_mdp, {ROW_COUNT:,} rows: {name}"
            yield Comparison(job, ours, "pandas.read_csv alone", peer, target=0.5)
