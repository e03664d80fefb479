"""Deep agents against a known bimodal return: `python -m benchmarks.accuracy.two_peaks`.

Each cell is the 1-Wasserstein distance from the start state's learnt distribution to the true
one, as a fraction of the true standard deviation. The target is 15%.
"""

import argparse

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.deep import factories, return_distribution
from drl_envs import FiniteMDP, FiniteMDPEnv

AGENTS = ["c51", "iqn", "fqf", "ncqrdqn", "ndqfn", "spldqn", "qrdqn"]
OPTIMAL_POLICY = [1, 0, 1, 0]


def build_problem(scale=1.0, gamma=0.9):
    """Return the env, and the exact distribution of the optimal policy's return.

    State 0 terminates with reward 2, or moves to state 1 with reward 0 or 1. State 1 terminates
    with reward 3, or moves at random to state 2 (rewards 6 and 8) or state 3 (rewards 0 and -2).
    All rewards are multiplied by `scale`.
    """

    def build_terminal_outcomes(reward):
        return [(1, 0, reward * scale, True)]

    outcomes = [
        [build_terminal_outcomes(2), [(0.5, 1, 0, False), (0.5, 1, scale, False)]],
        [[(0.6, 2, 0, False), (0.4, 3, 0, False)], build_terminal_outcomes(3)],
        [build_terminal_outcomes(6), build_terminal_outcomes(8)],
        [build_terminal_outcomes(0), build_terminal_outcomes(-2)],
    ]
    discounted_reward = 8 * gamma**2
    exact = ReturnDistribution(
        scale * np.array([0, 1, discounted_reward, discounted_reward + 1]), [0.2, 0.2, 0.3, 0.3]
    )
    return FiniteMDPEnv(FiniteMDP.from_outcomes(outcomes, gamma=gamma)), exact


def score_model(agent, exact):
    """Return whether the policy is optimal in every state, and the distance to `exact` in sds."""
    policy, _ = agent.predict(np.arange(4), deterministic=True)
    distance = return_distribution(agent, 0).wasserstein_distance(exact)
    return policy.tolist() == OPTIMAL_POLICY, distance / exact.std()


def main():
    """Print one Markdown row per agent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print("| agent | optimal policy | distance / sd, mean | worst |\n|---|---|---|---|")
    for name in args.agents:
        runs = []
        for seed in range(args.seeds):
            env, exact = build_problem()
            agent = getattr(factories, name)(env, seed=seed).learn(args.steps)
            runs.append(score_model(agent, exact))
        optimal, distances = np.transpose(runs)
        print(
            f"| {type(agent).__name__} | {optimal.sum():.0f} of {args.seeds} "
            f"| {distances.mean():.1%} | {distances.max():.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
