"""Tabular agents that learn a risk objective or quantiles, scored exactly on the true model.

python -m benchmarks.accuracy.objectives [inventory] [objectives] [models] [quantiles]
"""

import math
import sys
import warnings

import numpy as np

import drl_agents as drl
from benchmarks.accuracy.tabular import SEEDS, format_summary, print_header, print_row
from benchmarks.risk_models import build_machine
from drl_envs import FiniteMDP, FiniteMDPVectorEnv, InventoryEnv

LEARNERS = drl.SpeedyCategoricalControl, drl.CategoricalQLearning
INVENTORY, TAIL = InventoryEnv().mdp, drl.CVaR(0.25)


def train_on_sweeps(agent_class, mdp, sweep_count, **keywords):
    """Yield one trained agent per seed."""
    for seed in SEEDS:
        agent = agent_class(mdp, seed=seed, **keywords)
        yield agent.learn(sweep_count * agent.samples_per_sweep)


def compute_score(mdp, policy, objective, horizon=None):
    return objective(drl.evaluate(mdp, policy, horizon=horizon).start)


def benchmark_inventory():
    """Print the true CVaR, and by how much the agent's own estimate exceeds it."""

    def print_agents(name, samples, agents):
        scores = [(compute_score(INVENTORY, a, TAIL), TAIL(a.start_distribution())) for a in agents]
        true, claimed = np.transpose(scores)
        cells = format_summary(true, min, ".2f"), format_summary(claimed - true, max, ".2f")
        print_row(name, samples, *cells)

    print_header("agent", "samples", "CVaR 25%", "own estimate less that")
    for agent_class in (*LEARNERS, drl.ModelBasedCategorical):
        name = agent_class.__name__
        for sweep_count in (100, 1000, 5000):
            agents = train_on_sweeps(agent_class, INVENTORY, sweep_count, objective=TAIL)
            print_agents(name, f"{sweep_count:,} sweeps", agents)
        keywords = {"objective": TAIL, "sampling": "trajectory"}
        agents = (agent_class("Inventory-v0", seed=s, **keywords).learn(10**6) for s in SEEDS)
        print_agents(name, "10⁶ steps", agents)


def print_scores(name, mdp, objectives, sweep_count, horizon=None):
    """Print the optimum, the mean-optimal policy, both learners, and a mean agent's improvement."""
    mean_agents = list(train_on_sweeps(drl.CategoricalQLearning, mdp, sweep_count, horizon=horizon))
    for objective in objectives:
        solutions = (drl.solve(mdp, objective=each, horizon=horizon) for each in (objective, None))
        cells = [f"{compute_score(mdp, each, objective, horizon):.4g}" for each in solutions]
        groups = [
            train_on_sweeps(each, mdp, sweep_count, objective=objective, horizon=horizon)
            for each in LEARNERS
        ]
        for policies in (*groups, (agent.risk_policy(objective) for agent in mean_agents)):
            scores = [compute_score(mdp, policy, objective, horizon) for policy in policies]
            cells.append(format_summary(scores, min, ".4g"))
        print_row(name, str(objective), *cells)


def print_score_header():
    names = (each.__name__ for each in LEARNERS)
    print_header("model", "objective", "optimum", "mean-optimal", *names, "mean agent, budget")


def benchmark_objectives():
    print_score_header()
    others = drl.MeanCVaR(0.25, 0.5), drl.VaR(0.25), drl.ProbabilityAbove(15), drl.MeanVariance(0.1)
    print_scores("Inventory", INVENTORY, others, 2000)


def benchmark_models():
    print_score_header()
    print_scores("Inventory, γ = 0.9", InventoryEnv(gamma=0.9).mdp, [TAIL], 2000)
    print_scores("machine, 24 steps", build_machine(), [drl.CVaR(0.05)], 2000, horizon=24)


def benchmark_quantiles():
    """Print the 1-Wasserstein distance from the optimal policy's return, in its sds."""
    mdp = FiniteMDP.from_env("CliffWalkingSlippery-v1")
    expected = drl.evaluate(mdp, solution := drl.solve(mdp)).start
    print_header("agent", "10,000 sweeps", "300,000 steps")
    for agent_class, keywords in (
        (drl.QuantileTD, {"policy": solution}),
        (drl.QuantileQLearning, {}),
    ):
        on_steps = (
            agent_class(FiniteMDPVectorEnv(mdp, 16), seed=seed, **keywords).learn(300_000)
            for seed in SEEDS
        )
        cells = []
        for agents in train_on_sweeps(agent_class, mdp, 10_000, **keywords), on_steps:
            learned = (agent.start_distribution(math.inf) for agent in agents)
            errors = [Z.wasserstein_distance(expected) / expected.std() for Z in learned]
            cells.append(format_summary(errors, max, ".1%"))
        print_row(agent_class.__name__, *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore", drl.ConvergenceWarning)
    parts = {
        "inventory": benchmark_inventory,
        "objectives": benchmark_objectives,
        "models": benchmark_models,
        "quantiles": benchmark_quantiles,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
