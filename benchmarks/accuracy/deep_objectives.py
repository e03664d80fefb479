"""Deep agents that learn a risk objective: `python -m benchmarks.accuracy.deep_objectives`.

Each agent has its default settings. Its policy is scored exactly on the true model, beside its own
estimate of that score, the optimum, and the score of the mean-optimal policy.
"""

import argparse

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.accuracy.deep_runs import add_run_arguments, map_runs
from drl_agents import deep, evaluate, solve
from drl_agents.core.objective_names import parse_objective
from drl_envs import FiniteMDP, FiniteMDPEnv


def build_two_step_model():
    """Return the model that pays 0 or 4, and then a safe 2, or a risky 0 or 6."""
    first = [(1 / 8, 1, 0.0, False), (7 / 8, 1, 4.0, False)]
    second = [[(1.0, 1, 2.0, True)], [(0.5, 1, 0.0, True), (0.5, 1, 6.0, True)]]
    return FiniteMDP.from_outcomes([[first, first], second], gamma=1)


# Each problem's env and number of steps.
PROBLEMS = {
    "two-steps": (lambda: FiniteMDPEnv(build_two_step_model()), 5000),
    "inventory": (lambda: gym.make("drl_envs:Inventory-v0"), 200_000),
    "discounted": (lambda: gym.make("drl_envs:Inventory-v0", gamma=0.9), 200_000),
    "large-inventory": (lambda: gym.make("drl_envs:Inventory-v0", periods=5, capacity=8), 200_000),
}


def train_and_score(name, seed, args):
    """Return the exact score of an agent after training, and its own estimate."""
    build_env, steps = PROBLEMS[args.problem]
    objective = parse_objective(args.objective)
    agent = getattr(deep, name)(
        "MlpPolicy",
        make_vec_env(build_env, args.envs),
        objective=objective,
        seed=seed,
        device=args.device,
        compile=args.compile,
    )
    agent.learn(args.steps or steps)
    return objective(evaluate(build_env(), agent).start), objective(agent.start_distribution())


def main():
    """Print one Markdown row per agent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problem", choices=PROBLEMS, default="inventory")
    parser.add_argument("--objective", default="cvar:0.25")
    parser.add_argument("--envs", type=int, default=1, help="the number of training envs")
    add_run_arguments(parser, steps=None)
    args = parser.parse_args()
    env, objective = PROBLEMS[args.problem][0](), parse_objective(args.objective)
    optimum, neutral = (
        solve(env, objective=objective).value,
        objective(evaluate(env, solve(env)).start),
    )
    print(
        f"{args.problem}, {objective}: optimum {optimum:.4g}, mean-optimal policy {neutral:.4g}\n"
    )
    print("| agent | median | by seed | own estimate, by seed |\n|---|---|---|---|")
    for name, runs in map_runs(train_and_score, args):
        scores, estimates = (
            ", ".join(f"{value:.4g}" for value in each) for each in zip(*runs, strict=True)
        )
        print(f"| {name} | {np.median(runs, axis=0)[0]:.4g} | {scores} | {estimates} |", flush=True)


if __name__ == "__main__":
    main()
