"""Deep agents with their default settings: `python -m benchmarks.accuracy.cartpole`.

A run's score is the mean return of its final greedy policy over 20 new episodes. There is no
checkpoint selection. On CartPole-v1 the maximum is 500; `--env Acrobot-v1` is solved at -100.
"""

import argparse

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.accuracy.deep_runs import add_run_arguments, map_runs
from drl_agents import deep

EVALUATION_EPISODES = 20


def train_and_score(name, seed, args):
    """Train the agent class `name`, and return its score."""
    agent = getattr(deep, name)(
        "MlpPolicy", args.env, seed=seed, device=args.device, compile=args.compile
    )
    agent.learn(args.steps)
    envs = make_vec_env(args.env, EVALUATION_EPISODES, seed=1000)
    return evaluate_policy(agent, envs, EVALUATION_EPISODES, deterministic=True)[0]


def main():
    """Print each agent's scores as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    add_run_arguments(parser, steps=50_000)
    print("| agent | mean | by seed |\n|---|---|---|")
    for name, scores in map_runs(train_and_score, parser.parse_args()):
        by_seed = ", ".join(f"{value:.1f}" for value in scores)
        print(f"| {name} | {np.mean(scores):.1f} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
