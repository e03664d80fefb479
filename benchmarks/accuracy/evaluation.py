"""`evaluate`: whether its bounds hold, how narrow they are, and its cost on large models.

Usage: python -m benchmarks.accuracy.evaluation [bounds] [widths] [scale]
"""

import math
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.harness import format_duration
from benchmarks.problems import build_gaussian_mdp, build_sparse_mdp
from drl_agents import evaluate, solve
from drl_envs import CombinationLockEnv, FiniteMDP, NoisyGridEnv
from tests.certified_cases import assert_certified, build_closed_form_case, build_enumerated_case

ENV_IDS = (
    "FrozenLake-v1",
    "FrozenLake8x8-v1",
    "CliffWalking-v1",
    "CliffWalkingSlippery-v1",
    "Taxi-v4",
    "drl_envs:Inventory-v0",
    "drl_envs:NoisyGrid-v0",
    "drl_envs:CombinationLock-v0",
)
LARGE_MODELS = {
    "random, 1,000 states": partial(build_sparse_mdp, 1000, 1, 10, None, 0.99),
    "random, 10,000 states": partial(build_sparse_mdp, 10_000, 1, 10, None, 0.99),
    "random, 100,000 states": partial(build_sparse_mdp, 100_000, 1, 10, None, 0.99),
    "random, 1% termination, 10,000 states": partial(build_gaussian_mdp, 10_000, 1, 10, 2.33),
    "random, 1% termination, 100,000 states": partial(build_gaussian_mdp, 100_000, 1, 10, 2.33),
    "grid, 350 × 350, γ = 0.99": lambda: NoisyGridEnv(350, gamma=0.99).mdp,
    "lock, γ = 0.999": lambda: CombinationLockEnv().mdp,
}


def build_uniform_policy(mdp):
    """Return the policy that takes each allowed action with equal probability."""
    return mdp.policy_mask / mdp.policy_mask.sum(axis=1, keepdims=True)


def report_bounds():
    """Check every bound on seeded models; the first that fails raises AssertionError."""
    for build_case, case_count in ((build_enumerated_case, 2000), (build_closed_form_case, 100)):
        inexact_count = 0
        for seed in range(case_count):
            with warnings.catch_warnings(action="ignore"):
                case = build_case(seed)
            assert_certified(*case)
            inexact_count += case.actual.error > 0
        print(f"{build_case.__name__}: {case_count} held, of which {inexact_count} are inexact")


def report_widths():
    """Print each env's worst time and CVaR intervals over policies and discounts."""
    print("| env | step limit | CPU time | CVaR 1% | CVaR 0.1% |\n" + "|---" * 5 + "|")
    for env_id in ENV_IDS:
        env, rows = gym.make(env_id), []
        mdp = FiniteMDP.from_env(env)
        for gamma in (mdp.gamma,) if mdp.gamma else (0.99, 1):
            for policy in (solve(env, gamma), build_uniform_policy(mdp)):
                start_time = time.process_time()
                start = evaluate(env, policy, gamma).start
                seconds = time.process_time() - start_time
                widths = [np.ptp(start.cvar_bounds(alpha)) for alpha in (0.01, 0.001)]
                rows.append([seconds, *np.divide(widths, start.std() or math.inf)])
        seconds, *widths = np.max(rows, axis=0)
        cells = [str(start.horizon), format_duration(seconds), *(f"{w:.3%}" for w in widths)]
        print(f"| {env_id} | {' | '.join(cells)} |", flush=True)


def measure_large_model(name):
    """Return the Markdown row of the uniform policy on the model `name`, without a horizon."""
    mdp, start_time = LARGE_MODELS[name](), time.process_time()
    start = evaluate(mdp, build_uniform_policy(mdp)).start
    seconds = time.process_time() - start_time
    gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"| {name} | {mdp.rewards.size:,} | {format_duration(seconds)} | {gibibytes:.2f} GiB "
        f"| {start.error / start.std():.2%} | {np.ptp(start.cvar_bounds(0.01)) / start.std():.3%} |"
    )


def report_scale():
    """Print the cost on each large model, measured in a process of its own."""
    print("| model | outcomes | CPU time | memory | `error` | CVaR 1% |\n" + "|---" * 6 + "|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for line in pool.map(measure_large_model, LARGE_MODELS):
            print(line, flush=True)


if __name__ == "__main__":
    REPORTS = {"bounds": report_bounds, "widths": report_widths, "scale": report_scale}
    for report_name in sys.argv[1:] or REPORTS:
        REPORTS[report_name]()
