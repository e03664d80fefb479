"""Mean `solve` and `categorical_fixed_point`, each against its peers."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.harness import Comparison, measure_best_times
from benchmarks.peers import planning as peers
from benchmarks.problems import build_gaussian_mdp, build_growth_mdp, build_inventory_mdp
from drl_agents import categorical_fixed_point, solve
from drl_agents.planning.chain import Chain
from drl_envs import FiniteMDP

VALUE_TOLERANCE = 1e-8
PEERS = {
    "bettermdptools": peers.build_bettermdptools_solvers,
    "mdptoolbox": peers.build_pymdptoolbox_solvers,
    "quantecon": peers.build_quantecon_solvers,
}
# Only QuantEcon is run on larger models: the others take dense arrays or Python lists.
MAX_DENSE_ENTRIES = 2**23


def run_benchmarks() -> Iterator[Comparison]:
    """Time the fixed point and, if all its peers are installed, `solve`."""
    lake, cliff = _load_model("FrozenLake8x8-v1"), _load_model("CliffWalkingSlippery-v1")
    taxi, lock, grid = (
        _load_model("Taxi-v4"),
        _load_model("CombinationLock-v0"),
        _load_model("NoisyGrid-v0"),
    )
    if all(map(importlib.util.find_spec, PEERS)):
        for name, mdp, gamma in (
            ("FrozenLake", _load_model("FrozenLake-v1"), 0.99),
            ("FrozenLake8x8", lake, 0.99),
            ("FrozenLake8x8", lake, 1),
            ("slippery cliff", cliff, 0.99),
            ("Taxi", taxi, 0.99),
            ("Taxi", taxi, 1),
            ("lock", lock, 0.999),
            ("grid", grid, 0.9),
            ("random, 5 states", build_gaussian_mdp(5, 2, 3), 0.9),
            ("random, 1,000 states", build_gaussian_mdp(1000, 4, 5), 0.99),
            ("random, 100 actions", build_gaussian_mdp(100, 100, 3), 0.99),
            ("random, 300 successors", build_gaussian_mdp(300, 3, 300), 0.95),
            ("inventory of 100", build_inventory_mdp(), 0.99),
            ("random, 50,000 × 8 × 5", build_gaussian_mdp(50_000, 8, 5), 0.95),
            ("growth, 1,500 states and actions", build_growth_mdp(1500), 0.95),
        ):
            yield _compare_solve(name, mdp, gamma)
    yield _compare_fixed_point(lock)


def _load_model(env_id: str, **env_kwargs: object) -> FiniteMDP:
    return FiniteMDP.from_env(gym.make(env_id, **env_kwargs))


def _compare_solve(name: str, mdp: FiniteMDP, gamma: float) -> Comparison:
    """Time `solve` against the fastest peer, at its largest threshold that meets the tolerance."""
    expected = solve(mdp, gamma).q_values.max(axis=1)
    scale, accurate_solvers = np.abs(expected).max(), {}
    is_large = mdp.action_mask.size * mdp.n_states > MAX_DENSE_ENTRIES
    for build_solvers in [PEERS["quantecon"]] if is_large else PEERS.values():
        for peer_name, solver in build_solvers(mdp, gamma):
            for threshold in VALUE_TOLERANCE * scale * np.array([1, 0.1, 0.01, 0.001]):
                if np.abs(solver(threshold) - expected).max() <= VALUE_TOLERANCE * scale:
                    accurate_solvers[peer_name] = partial(solver, threshold)
                    break
    fastest = list(accurate_solvers)[
        np.argmin(measure_best_times(*accurate_solvers.values(), repeats=2))
    ]
    repeats = 30 if mdp.n_states <= 100 else 5
    ours, peer = measure_best_times(
        partial(solve, mdp, gamma), accurate_solvers[fastest], repeats=repeats
    )
    return Comparison(f"solve: {name}, γ = {gamma:g}", ours, fastest, peer, 2)


def _compare_fixed_point(lock: FiniteMDP) -> Comparison:
    """Time the fixed point against iteration, which stops at 1e-8: 100 times our error."""
    uniform, atoms = np.full((lock.n_states, 2), 0.5), np.linspace(-10, 15, 51)
    job = partial(categorical_fixed_point, lock, uniform, atoms)
    chain, expected = Chain.from_policy(lock, uniform, 0.999), job().mean(axis=1)
    (ours,) = measure_best_times(job)
    (peer,) = measure_best_times(
        partial(peers.iterate_fixed_point, chain, atoms, 1e-8, expected), repeats=1
    )
    return Comparison("fixed point: lock, uniform policy", ours, "plain iteration", peer, 10)
