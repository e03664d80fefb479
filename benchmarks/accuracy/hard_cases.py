"""Default agents on large means, long horizons, rare losses and hard exploration.

python -m benchmarks.accuracy.hard_cases [sweeps] [steps] [one-env] [exploration] [scaling]
"""

import math
import sys
import time
import warnings

import numpy as np

import drl_agents as drl
from benchmarks.accuracy import hard_models as models
from benchmarks.accuracy.tabular import SEEDS, format_summary, print_header, print_row
from drl_envs import CombinationLockEnv, FiniteMDP, FiniteMDPVectorEnv

EVALUATION_AGENTS = (drl.ModelBasedCategorical, drl.SCPE, drl.CategoricalTD)
# The model that is learned, and the one that gives the expected figures if that differs.
DISTRIBUTION_CASES = {
    "200 steps of 5 ± 0.35": (models.build_chain(200, [4.65, 5.35]), None),
    "60 steps of -40, or -47 with 0.1": (models.build_chain(60, [-40, -47], [0.9, 0.1]), None),
    "a cycle of 300 ± 2, γ = 0.97": (models.build_cycle(7, [298, 302], 0.97), None),
    "a loss of 10⁶ with 10⁻⁹": (
        models.build_rare_loss(1e-9, 0.05, 0.99),
        models.build_rare_loss(0, 0.05, 0.99),
    ),
}


def benchmark_distributions(train_agent):
    """Print the errors of the sd and of CVaR at 5%, in true sds: the largest over three states."""
    print_header(
        "model", *(f"{a.__name__}: {x}" for a in EVALUATION_AGENTS for x in ("sd", "CVaR"))
    )
    for name, (mdp, reference) in DISTRIBUTION_CASES.items():
        policy, states = np.zeros(mdp.n_states), {0, mdp.n_states * 9 // 10, mdp.n_states - 1}
        expected = {s: drl.evaluate(reference or mdp, policy).distribution(s) for s in states}
        cells = []
        for agent_class in EVALUATION_AGENTS:
            agents = (train_agent(agent_class, mdp, policy, seed) for seed in SEEDS)
            errors = [
                np.max([compute_errors(agent.distribution(s), Z) for s, Z in expected.items()], 0)
                for agent in agents
            ]
            cells += [format_summary(by_seed, max, ".1%") for by_seed in np.transpose(errors)]
        print_row(name, *cells)


def compute_errors(actual, expected):
    differences = actual.std() - expected.std(), actual.cvar(0.05) - expected.cvar(0.05)
    return np.abs(differences) / expected.std()


def train_on_sweeps(agent_class, mdp, policy, seed):
    return agent_class(mdp, policy, seed=seed).learn(10_000 * mdp.n_states)


def train_on_steps(agent_class, mdp, policy, seed):
    return agent_class(FiniteMDPVectorEnv(mdp, 128), policy, seed=seed).learn(1_000_000)


def train_on_one_env(agent_class, mdp, policy, seed):
    return agent_class(models.make_trajectory_env(mdp), policy, seed=seed).learn(1_000_000)


def benchmark_exploration():
    """Print the greedy policy's exact value after 200,000 steps, as a fraction of the optimum."""
    planners = drl.ModelBasedCategorical, drl.SpeedyCategoricalControl
    agents = *planners, drl.CategoricalQLearning
    print_header("env", *(agent.__name__ for agent in agents))
    for name, (mdp, step_limit) in {
        "lock, 500 states": (CombinationLockEnv().mdp, 5000),
        "lock, 50 states": (CombinationLockEnv(50).mdp, 500),
        "RiverSwim(20)": (models.build_river_swim(20), 200),
        "DeepSea(20)": (models.build_deep_sea(20), None),
    }.items():
        cells, optimum = [], drl.solve(mdp).value
        for agent_class in agents:
            env = models.make_trajectory_env(mdp, step_limit)
            trained = (agent_class(env, seed=seed).learn(200_000) for seed in SEEDS)
            fractions = [
                drl.evaluate(mdp, agent, tol=1e6).start.mean() / optimum for agent in trained
            ]
            cells.append(format_summary(fractions, min, ".0%"))
        print_row(name, *cells)


def benchmark_scaling():
    """Print the model-based agent's CPU time to learn and report, with 50 samples per pair."""
    print_header("states", "sweeps", "steps")
    for n_states in (100, 1000, 10_000):
        rng, n_outcomes = np.random.default_rng(0), n_states * 4 * 5
        outcomes = rng.integers(n_states, size=n_outcomes), rng.normal(size=n_outcomes).round(1)
        pairs, probabilities = np.arange(n_outcomes) // 5, np.full(n_outcomes, 0.2)
        mdp = FiniteMDP(
            n_states, 4, pairs, probabilities, *outcomes, np.zeros(n_outcomes, bool), gamma=0.95
        )
        cells = []
        for env in (mdp, models.make_trajectory_env(mdp)):
            start = time.process_time()
            drl.ModelBasedCategorical(env, seed=0).learn(200 * n_states).start_distribution(
                math.inf
            )
            cells.append(f"{time.process_time() - start:.2f} s")
        print_row(f"{n_states:,}", *cells)


if __name__ == "__main__":
    warnings.simplefilter("always", drl.ConvergenceWarning)
    parts = {
        "sweeps": lambda: benchmark_distributions(train_on_sweeps),
        "steps": lambda: benchmark_distributions(train_on_steps),
        "one-env": lambda: benchmark_distributions(train_on_one_env),
        "exploration": benchmark_exploration,
        "scaling": benchmark_scaling,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
