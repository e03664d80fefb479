"""Accuracy of the tabular agents with default settings: median and worst of ten seeds.

python -m benchmarks.accuracy.tabular [control] [blackjack] [risk] [walk] [lock]
"""

import math
import sys
from functools import cache, partial

import gymnasium as gym
import numpy as np

import drl_agents as drl
from benchmarks.peers.q_learning import train_table_rl
from drl_envs import CombinationLockEnv, FiniteMDP, FiniteMDPVectorEnv

SEEDS = range(10)
ENVS = {
    "FrozenLake8x8": partial(gym.make, "FrozenLake8x8-v1"),
    "slippery cliff": partial(gym.make, "CliffWalkingSlippery-v1"),
    "rainy Taxi": partial(gym.make, "Taxi-v4", is_rainy=True),
}
CONTROL_AGENTS = (drl.SpeedyCategoricalControl, drl.ModelBasedCategorical, drl.CategoricalQLearning)
EVALUATION_AGENTS = (drl.ModelBasedCategorical, drl.CategoricalTD, drl.SCPE)


def print_header(*cells):
    """Print the header of a Markdown table."""
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def print_row(*cells):
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def format_summary(values, select_worst, format_spec):
    """Format `values` as "median (worst)"; `select_worst` is `min` or `max`."""
    return f"{np.median(values):{format_spec}} ({select_worst(values):{format_spec}})"


def benchmark_control():
    """Print the exact value of the greedy policy after 300,000 steps."""

    def train_on_single_env(agent, make_env, seed):
        return agent(make_env(), seed=seed).learn(300_000)

    def train_on_vector_env(agent, make_env, seed):
        step_limit = make_env().spec.max_episode_steps
        env = FiniteMDPVectorEnv(FiniteMDP.from_env(make_env()), 1024, max_episode_steps=step_limit)
        return agent(env, seed=seed).learn(1_000_000)

    learners = {agent.__name__: partial(train_on_single_env, agent) for agent in CONTROL_AGENTS}
    for step_size in (0.05, 0.1):
        learners[f"table-rl, step size {step_size}"] = lambda make_env, seed, step_size=step_size: (
            train_table_rl(make_env(), 300_000, seed, step_size)
        )
    for agent in CONTROL_AGENTS:
        learners[f"{agent.__name__}, 1,024 copies, 1,000,000 steps"] = partial(
            train_on_vector_env, agent
        )
    print_header("agent", *ENVS)
    print_row("optimum", *(f"{drl.solve(make_env()).value:.3f}" for make_env in ENVS.values()))
    for name, learn in learners.items():
        values = [
            [compute_exact_value(make_env(), learn(make_env, seed)) for seed in SEEDS]
            for make_env in ENVS.values()
        ]
        print_row(name, *(format_summary(by_seed, min, ".3f") for by_seed in values))


def compute_exact_value(env, policy):
    """Return the expected return of `policy`, which is exact at any `tol`."""
    return drl.evaluate(env, policy, horizon=math.inf, tol=1e6).start.mean()


def benchmark_blackjack():
    """Print the exact value of the optimal policy, and of the greedy one after 300,000 steps."""
    print_header("agent", "Blackjack")
    print_row("optimum", f"{compute_blackjack_value(None):.4f}")
    for agent in CONTROL_AGENTS:
        agents = (agent("Blackjack-v1", seed=seed).learn(300_000) for seed in SEEDS)
        print_row(
            agent.__name__,
            format_summary([compute_blackjack_value(trained) for trained in agents], min, ".4f"),
        )


def compute_blackjack_value(agent):
    """Return the exact value in Blackjack-v1 of `agent`, or of the optimal policy if it is None.

    The recursion is over hands: (total with aces counted as 1, whether the hand has an ace).
    """
    cards = [*range(1, 10), 10, 10, 10, 10]

    def compute_hand_score(total, has_ace):
        return total + 10 if has_ace and total <= 11 else total

    @cache
    def compute_stick_value(player_score, total, has_ace):
        if (dealer_score := compute_hand_score(total, has_ace)) < 17:
            return np.mean(
                [
                    compute_stick_value(player_score, total + card, has_ace or card == 1)
                    for card in cards
                ]
            )
        return 1 if dealer_score > 21 else np.sign(player_score - dealer_score)

    @cache
    def compute_hand_value(total, has_ace, dealer_card, natural=False):
        if (player_score := compute_hand_score(total, has_ace)) > 21:
            return -1
        stick = np.mean(
            [
                {dealer_card, card} != {1, 10}
                if natural
                else compute_stick_value(player_score, dealer_card + card, 1 in (dealer_card, card))
                for card in cards
            ]
        )
        hit = np.mean(
            [compute_hand_value(total + card, has_ace or card == 1, dealer_card) for card in cards]
        )
        if agent is None:
            return max(stick, hit)
        action, _ = agent.predict((player_score, dealer_card, int(player_score != total)))
        return hit if action else stick

    return np.mean(
        [
            compute_hand_value(
                first + second, 1 in (first, second), dealer_card, {first, second} == {1, 10}
            )
            for first in cards
            for second in cards
            for dealer_card in cards
        ]
    )


def benchmark_risk():
    """Print the errors of sd and of CVaR at 25% under the optimal policy, in true sds."""
    print_header(
        "agent", *(f"{name}: {statistic}" for name in ENVS for statistic in ("sd", "CVaR"))
    )
    runs = [(agent, None) for agent in EVALUATION_AGENTS]
    for agent, sweeps in [*runs, (drl.ModelBasedCategorical, 5000), (drl.SCPE, 50_000)]:
        cells = []
        for make_env in ENVS.values():
            policy, errors = drl.solve(make_env()).policy, []
            exact = drl.evaluate(make_env(), policy, horizon=math.inf).start
            for seed in SEEDS:
                learner = agent(make_env(), policy, seed=seed, sampling=sweeps and "generative")
                learner.learn(sweeps * learner.samples_per_sweep if sweeps else 1_000_000)
                Z = learner.start_distribution(math.inf)
                errors.append([Z.std() - exact.std(), Z.cvar(0.25) - exact.cvar(0.25)])
            cells += [
                format_summary(by_seed, max, ".1%") for by_seed in np.abs(errors).T / exact.std()
            ]
        print_row(
            f"{agent.__name__}, {f'{sweeps:,} sweeps' if sweeps else '1,000,000 steps'}", *cells
        )


def benchmark_walk():
    """Print the maximum value error on the five-state walk, after 1,000,000 steps."""
    outcomes = [
        [[(0.5, max(s - 1, 0), 0, s == 0), (0.5, min(s + 1, 4), int(s == 4), s == 4)]]
        for s in range(5)
    ]
    mdp = FiniteMDP.from_outcomes(outcomes, np.eye(5)[2], gamma=0.95)
    print_header("agent", "five-state walk")
    for agent in EVALUATION_AGENTS:
        agents = (agent(mdp, [0] * 5, sampling="trajectory", seed=seed) for seed in SEEDS)
        errors = [
            abs(learner.learn(10**6).q_values - drl.solve(mdp).q_values).max() for learner in agents
        ]
        print_row(agent.__name__, format_summary(errors, max, ".4f"))


def benchmark_lock():
    """Print the maximum Cramér distance to the fixed point of "right", on the paper's support."""
    mdp, right = CombinationLockEnv().mdp, np.ones(500, dtype=int)
    support, atoms = {"v_min": -10, "v_max": 15, "n_atoms": 51}, np.linspace(-10, 15, 51)
    exact = drl.categorical_fixed_point(mdp, right, atoms)
    print_header("agent", "250 sweeps", "5,000 sweeps")
    for name, make_agent in {
        "SCPE as in the paper": partial(drl.SCPE, initial="random", burn_in=0),
        "SCPE": drl.SCPE,
        "ModelBasedCategorical": drl.ModelBasedCategorical,
    }.items():
        errors = [
            [
                drl.cramer_distance(agent.probabilities, exact, atoms).max()
                for _ in agent.learn_in_stages([250_000, 5_000_000])
            ]
            for agent in (make_agent(mdp, right, seed=seed, **support) for seed in SEEDS)
        ]
        print_row(name, *(format_summary(by_seed, max, ".4f") for by_seed in np.transpose(errors)))


if __name__ == "__main__":
    parts = {
        "control": benchmark_control,
        "blackjack": benchmark_blackjack,
        "risk": benchmark_risk,
        "walk": benchmark_walk,
        "lock": benchmark_lock,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
