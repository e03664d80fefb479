"""One generative sweep through `agent.learn`, sampling included, in float64."""

from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.harness import Comparison, measure_best_times
from benchmarks.peers.sweeps import build_jax_scatter_peer, build_numpy_peer, build_rlax_peer
from benchmarks.problems import build_sparse_mdp
from drl_agents import SCPE, SpeedyCategoricalControl

PEERS = {
    "rlax": build_rlax_peer,
    "JAX scatter": build_jax_scatter_peer,
    "plain NumPy": build_numpy_peer,
}
# A timed run covers about this many table entries.
ENTRIES_PER_RUN = 4e7


def build_lower_bound(mdp, policy, atoms):
    """Return a lower bound on a sweep: it writes the table once and adds it to the mean."""
    source, latest, total = np.ones((3, mdp.n_states * mdp.n_actions, atoms.size))

    def run_sweeps(sweeps):
        for _ in range(sweeps):
            np.copyto(latest, source)
            np.add(total, latest, out=total)

    return run_sweeps


def time_sweeps(job, mdp, policy, atoms, targets, callback=None) -> Iterator[Comparison]:
    """Time one sweep against each peer in `targets`, which maps peer names to target speed-ups.

    The agent is SCPE for a given `policy`, and adjusted control for None.
    """
    support = {"v_min": atoms[0], "v_max": atoms[-1], "n_atoms": atoms.size}
    make_agent = SpeedyCategoricalControl if policy is None else partial(SCPE, policy=policy)
    agent = make_agent(mdp, initial="random", burn_in=0, seed=0, **support)
    sweeps = int(np.clip(ENTRIES_PER_RUN / (agent.samples_per_sweep * atoms.size), 3, 5000))
    runs = [(lambda count: agent.learn(count * agent.samples_per_sweep, callback), sweeps)]
    for name in targets:
        # rlax's projection is quadratic in the atoms.
        fraction = 10 / atoms.size if name == "rlax" else 1
        runs.append(
            (PEERS.get(name, build_lower_bound)(mdp, policy, atoms), int(sweeps * fraction) + 1)
        )
    # The first repeat includes JIT compilation, so it is never the minimum.
    times = measure_best_times(*(partial(run, count) for run, count in runs), repeats=4)
    ours, *peer_times = (seconds / count for seconds, (_, count) in zip(times, runs, strict=True))
    for (name, target), seconds in zip(targets.items(), peer_times, strict=True):
        yield Comparison(job, ours, name, seconds, target)


def run_benchmarks() -> Iterator[Comparison]:
    """Time evaluation and control on the paper's envs, and on a model with distinct rewards."""
    for name, env_id, support_bounds in [
        ("lock", "CombinationLock-v0", (-10, 15)),
        ("grid", "NoisyGrid-v0", (-250, 250)),
    ]:
        mdp = gym.make(f"drl_envs:{env_id}").unwrapped.mdp
        for n_atoms, rlax_target in [(51, 10), (501, 100)]:
            targets = {
                "rlax": rlax_target,
                "JAX scatter": 3,
                "plain NumPy": 6,
                "copy and add": None,
            }
            for rule, policy in [("SCPE", np.ones(mdp.n_states, int)), ("control", None)]:
                job = f"{name}, {n_atoms} atoms, {rule}"
                yield from time_sweeps(
                    job, mdp, policy, np.linspace(*support_bounds, n_atoms), targets
                )
    mdp = build_sparse_mdp(500, 4, 10, None, 0.9)
    targets = {"JAX scatter": 1, "plain NumPy": 2}
    for rule, policy in [("SCPE", np.ones(500, int)), ("control", None)]:
        job = f"all rewards distinct, 51 atoms, {rule}"
        yield from time_sweeps(job, mdp, policy, np.linspace(-10, 10, 51), targets)
