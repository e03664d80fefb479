"""Time and memory on the largest models, each in a process capped at 6 GiB of address space."""

import resource
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import drl_agents as drl
from benchmarks.harness import format_duration
from benchmarks.problems import build_sparse_mdp
from drl_envs import CombinationLockEnv, NoisyGridEnv

MEMORY_LIMIT_BYTES, SWEEPS = 6 * 2**30, 20


def build_lock(n_states):
    """Return a lock whose goal has a positive return at every benchmarked size."""
    return CombinationLockEnv(n_states, goal_reward=150, gamma=0.9999).mdp


def build_grid(size):
    """Return the noisy grid's model."""
    return NoisyGridEnv(size, gamma=0.99).mdp


MODELS = {
    "lock, 1,581 states": partial(build_lock, 1581),
    "lock, 5,000 states": partial(build_lock, 5000),
    "grid, 79 × 79": partial(build_grid, 79),
    "grid, 250 × 250": partial(build_grid, 250),
    "random, 100,000 pairs": partial(build_sparse_mdp, 25_000, 4, 3, 10, 0.95),
    "random, 1,000,000 pairs": partial(build_sparse_mdp, 250_000, 4, 3, 10, 0.95),
}


def measure_model(name):
    """Return the Markdown row of the model `name`. It caps the memory of the calling process."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    cells = []

    def time_job(job, repeats=1):
        start = time.perf_counter()
        result = job()
        cells.append(format_duration((time.perf_counter() - start) / repeats))
        return result

    mdp = time_job(MODELS[name])
    time_job(lambda: drl.solve(mdp))
    agent = time_job(lambda: drl.SpeedyCategoricalControl(mdp, seed=0).learn(1))
    time_job(lambda: agent.learn(SWEEPS * agent.samples_per_sweep), SWEEPS)
    n_atoms = agent.atoms.size
    agent = None

    tracemalloc.start()
    traced_agent = drl.SpeedyCategoricalControl(mdp, seed=0)
    tracemalloc.reset_peak()
    traced_agent.learn(3 * traced_agent.samples_per_sweep)
    peak_table_count = tracemalloc.get_traced_memory()[1] / (8 * mdp.action_mask.size * n_atoms)
    cells += [str(n_atoms), f"{peak_table_count:.1f}"]
    return f"| {name} | {mdp.rewards.size:,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print(
        "| model | outcomes | build | `solve` | first sweep | a sweep | atoms | tables of memory |"
    )
    print("|---" * 8 + "|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for line in pool.map(measure_model, MODELS):
            print(line, flush=True)
