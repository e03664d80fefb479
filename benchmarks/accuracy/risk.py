"""The default optimality gap and the CPU time of `solve`, and a check of its value by simulation.

python -m benchmarks.accuracy.risk [--public DIRECTORY | --large]
"""

import argparse
import resource
import time
import warnings
from pathlib import Path

import gymnasium as gym

from benchmarks.problems import build_sparse_mdp
from benchmarks.risk_models import (
    build_safe_or_risky,
    build_weekly_inventory,
    read_public_models,
    simulate_returns,
)
from drl_agents import CVaR, EVaR, MeanVariance, ProbabilityAbove, VaR, evaluate, solve
from drl_envs import FiniteMDP

# (env id, env_kwargs, gamma)
PROBLEMS = (
    ("Inventory-v0", {}, 1),
    ("Inventory-v0", {}, 0.95),
    ("CliffWalkingSlippery-v1", {}, 1),
    ("CliffWalkingSlippery-v1", {}, 0.99),
    ("Taxi-v4", {"is_rainy": True}, 1),
    ("NoisyGrid-v0", {}, 0.9),
)
EPISODE_COUNT = 20_000


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def report_envs() -> None:
    """Print the gap of four objectives on Gymnasium envs, with no horizon."""
    print_header(
        "env", "γ", "sd", "CVaR(0.1)", "VaR(0.1)", "MeanVariance(1/sd)", "ProbabilityAbove(mean)"
    )
    for env_id, env_kwargs, gamma in PROBLEMS:
        mdp = FiniteMDP.from_env(gym.make(env_id, **env_kwargs))
        neutral, cells = evaluate(mdp, solve(mdp, gamma), gamma).start, []
        for objective in (
            CVaR(0.1),
            VaR(0.1),
            MeanVariance(1 / neutral.std()),
            ProbabilityAbove(neutral.mean()),
        ):
            start = time.process_time()
            gap = solve(mdp, gamma, objective=objective).gap
            cells.append(f"{f'{gap:.2g}' if gap else 'exact'}, {time.process_time() - start:.1f} s")
        print_row(env_id + " (rainy)" * bool(env_kwargs), gamma, f"{neutral.std():.3g}", *cells)


def report_public_models(directory: Path) -> None:
    """Print each value, its gap as a share of the sd, and the score of a simulation."""
    objectives = CVaR(0.1), VaR(0.25), EVaR(0.1)
    print_header("model", "steps", "sd", "CVaR(0.1)", "VaR(0.25)", "EVaR(0.1)")
    for name, mdp in read_public_models(directory):
        for horizon in 100, None:
            sd, cells = evaluate(mdp, solve(mdp, horizon=horizon)).start.std(), []
            for objective in objectives:
                start = time.process_time()
                policy = solve(mdp, objective=objective, horizon=horizon)
                seconds = time.process_time() - start
                simulated = objective(simulate_returns(mdp, policy, EPISODE_COUNT, 100))
                cells.append(
                    f"{policy.value:.5g} ({simulated:.5g}), {policy.gap / sd:.1%}, {seconds:.1f} s"
                )
            print_row(name, horizon or "∞", f"{sd:.3g}", *cells)


def report_large_models() -> None:
    """Print the value, the gap and the peak memory so far, on models that reach the size limit."""
    print_header("model", "outcomes", "objective", "value", "gap", "CPU time", "peak memory")
    for name, mdp, objective, horizon in (
        ("safe or risky, 100 states", build_safe_or_risky(100), VaR(0.05), None),
        ("safe or risky, 1,000 states", build_safe_or_risky(1000), CVaR(0.05), None),
        (
            "random, 1,000 states, γ = 0.95",
            build_sparse_mdp(1000, 10, 10, None, 0.95),
            CVaR(0.05),
            None,
        ),
        ("weekly inventory with delay, 707 states", build_weekly_inventory(True), CVaR(0.05), 52),
    ):
        start = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            policy = solve(mdp, objective=objective, horizon=horizon)
        seconds, peak = (
            time.process_time() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        figures = (
            f"{policy.value:.6g}",
            f"{policy.gap:.2g}",
            f"{seconds:.0f} s",
            f"{peak / 2**20:.2f} GiB",
        )
        print_row(name, f"{mdp.rewards.size:,}", objective, *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--public", type=Path, metavar="DIRECTORY", help="the public models' CSV files"
    )
    parser.add_argument("--large", action="store_true", help="models that reach the size limit")
    options = parser.parse_args()
    if options.public:
        report_public_models(options.public)
    elif options.large:
        report_large_models()
    else:
        report_envs()


if __name__ == "__main__":
    main()
