"""VDGL against Monte Carlo on finite MDPs: `python -m benchmarks.accuracy.joint_returns`.

Distances are 1-Wasserstein distances between the start state's marginals, in sds of the true
marginal. The targets are 20% for each marginal, and 0.15 for the correlation.
"""

import argparse

import numpy as np
from scipy.stats import wasserstein_distance

from benchmarks.continuous_problems import VectorRewardEnv
from drl_agents.deep import VDGL

SAMPLE_COUNT = 20_000
# (the arguments of VectorRewardEnv, gamma)
PROBLEMS = {
    "short": ({"model_seed": 0, "correlation": 0.6, "termination": 0.5}, 1.0),
    "discounted": ({"model_seed": 1, "correlation": -0.8, "termination": 0.0}, 0.9),
    "long": ({"model_seed": 2, "correlation": 0.7, "termination": 0, "scales": (100, 0.01)}, 0.99),
}


def score_problem(name, steps, **settings):
    """Return the two marginals' distances, the learnt correlation and the true one."""
    arguments, gamma = PROBLEMS[name]
    env = VectorRewardEnv(**arguments)
    agent = VDGL(env, env.policy, gamma=gamma, **settings).learn(steps)
    learnt = agent.sample_returns(0, SAMPLE_COUNT, rng=0).T
    true = env.simulate_returns(gamma, SAMPLE_COUNT, np.random.default_rng(0)).T
    distances = [wasserstein_distance(x, y) / y.std() for x, y in zip(learnt, true, strict=True)]
    return *distances, np.corrcoef(learnt)[0, 1], np.corrcoef(true)[0, 1]


def main():
    """Print one Markdown row per problem and seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    print("| problem | seed | first | second | correlation | true |\n|---|---|---|---|---|---|")
    for name in args.problems:
        for seed in args.seeds:
            scores = score_problem(name, args.steps, seed=seed, device=args.device)
            print("| {} | {} | {:.1%} | {:.1%} | {:.2f} | {:.2f} |".format(name, seed, *scores))


if __name__ == "__main__":
    main()
