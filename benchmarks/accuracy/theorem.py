"""SCPE's measured errors against Theorem 3.1: `python -m benchmarks.accuracy.theorem`."""

from functools import partial

import numpy as np
import pandas as pd

from drl_agents import SCPE, SpeedyQLearning, compare, pac_bound, scalar_pac_bound, sweeps_needed
from drl_envs import FiniteMDP

N_STATES, N_ACTIONS, GAMMA, R_MAX, DELTA = 5, 2, 0.5, 1.0, 0.05
N_PAIRS, V_MAX = N_STATES * N_ACTIONS, R_MAX / (1 - GAMMA)
BOUND_KWARGS = {"gamma": GAMMA, "r_max": R_MAX, "n_pairs": N_PAIRS, "delta": DELTA}
PAPER_BOUND_KWARGS = {"gamma": 0.999, "r_max": 15, "n_pairs": 1000, "n_atoms": 51, "delta": DELTA}


def build_small_mdp() -> FiniteMDP:
    """Return an MDP with dense transitions and rewards in [-1, 1]."""
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(N_STATES), (N_STATES, N_ACTIONS))
    rewards = rng.uniform(-R_MAX, R_MAX, transitions.shape)
    return FiniteMDP.from_arrays(transitions, rewards, gamma=GAMMA)


def measure_errors(sweeps: list[int], atom_counts: list[int], seeds: int) -> pd.DataFrame:
    """Return `compare`'s runs under the theorem's assumptions. Agents are named by `n_atoms`."""
    paper_settings = {"burn_in": 0, "v_min": -V_MAX, "v_max": V_MAX}
    uniform = np.full((N_STATES, N_ACTIONS), 1 / N_ACTIONS)
    agents = {
        n_atoms: partial(SCPE, policy=uniform, n_atoms=n_atoms, **paper_settings)
        for n_atoms in atom_counts
    }
    agents["scalar"] = partial(SpeedyQLearning, **paper_settings)
    checkpoints = [N_PAIRS * sweep_count for sweep_count in sweeps]
    runs = compare(
        agents,
        build_small_mdp(),
        checkpoints[-1],
        seeds,
        checkpoints=checkpoints,
        progress_bar=False,
    )
    return runs.assign(sweeps=runs["samples"] // N_PAIRS)


def main() -> None:
    """Print the measured errors and the bounds, by sweep count and by atom count."""
    runs = measure_errors([100, 1000, 10_000], [51], seeds=20)
    print("| sweeps | SCPE, worst of 20 seeds | Theorem 3.1 | speedy Q-learning, worst | (2.9) |")
    print("|---|---|---|---|---|")
    for sweeps, checkpoint_runs in runs.groupby("sweeps"):
        scalar_error = checkpoint_runs["mean_error"][checkpoint_runs["agent"] == "scalar"].max()
        print(
            f"| {sweeps:,} | {checkpoint_runs['cramer_distance'].max():.3g} "
            f"| {pac_bound(sweeps, n_atoms=51, **BOUND_KWARGS):.3g} "
            f"| {scalar_error:.3g} | {scalar_pac_bound(sweeps, **BOUND_KWARGS):.3g} |"
        )

    atom_counts = [11, 51, 201, 1001, 5001]
    errors = measure_errors([1000], atom_counts, seeds=20).groupby("agent", sort=False)[
        "cramer_distance"
    ]
    print("\n| atoms | error after 1,000 sweeps, mean of 20 seeds (sd) | Theorem 3.1 |")
    print("|---|---|---|")
    for n_atoms in atom_counts:
        bound = pac_bound(1000, n_atoms=n_atoms, **BOUND_KWARGS)
        print(
            f"| {n_atoms:,} | {errors.mean()[n_atoms]:.4f} ({errors.std()[n_atoms]:.4f}) "
            f"| {bound:.3g} |"
        )

    print(
        f"\nOn the paper's lock the bound is {pac_bound(5000, **PAPER_BOUND_KWARGS):,.0f} "
        "after 5,000 sweeps,"
    )
    print(
        f"and an error of 0.156 is promised after {sweeps_needed(0.156, **PAPER_BOUND_KWARGS):.2g}."
    )


if __name__ == "__main__":
    main()
