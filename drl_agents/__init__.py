"""Distributional reinforcement learning: learn, compute and optimise the return's distribution.

Every public name is imported on first use, so importing the package loads no other library.
"""

lazy from drl_agents.core.distances import cramer_distance, wasserstein_distance
lazy from drl_agents.core.distribution import ReturnDistribution
lazy from drl_agents.core.objectives import (
    CVaR,
    Entropic,
    EVaR,
    MeanCVaR,
    MeanVariance,
    ProbabilityAbove,
    VaR,
)
lazy from drl_agents.core.pac_bounds import pac_bound, scalar_pac_bound, sweeps_needed
lazy from drl_agents.core.projection import project
lazy from drl_agents.core.rules.base import Rule, Sweep
lazy from drl_agents.core.rules.two_table import DivergenceError
lazy from drl_agents.experiments.comparison import compare, summarise
lazy from drl_agents.experiments.plots.curves import plot_curves
lazy from drl_agents.experiments.plots.distributions import plot_distributions
lazy from drl_agents.experiments.plots.maps import plot_policy_map, plot_risk_map, plot_value_map
lazy from drl_agents.experiments.plots.policies import plot_frontier, plot_policy
lazy from drl_agents.logs.estimate import EstimatedMDP, estimate_mdp
lazy from drl_agents.logs.model_table import read_mdp
lazy from drl_agents.logs.report import RiskReport
lazy from drl_agents.logs.simulation import simulate_log
lazy from drl_agents.planning.chain import NoFiniteReturn
lazy from drl_agents.planning.evaluation.certificate import CertifiedDistribution
lazy from drl_agents.planning.evaluation.evaluate import Evaluation, evaluate
lazy from drl_agents.planning.fixed_point import categorical_fixed_point
lazy from drl_agents.planning.frontier import compute_frontier
lazy from drl_agents.planning.loading import load_policy
lazy from drl_agents.planning.monte_carlo import monte_carlo
lazy from drl_agents.planning.risk.memory import UnknownReward
lazy from drl_agents.planning.risk.policy import RiskPolicy
lazy from drl_agents.planning.solve import solve
lazy from drl_agents.planning.values import Solution
lazy from drl_agents.tabular.agent import TabularAgent
lazy from drl_agents.tabular.agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    QLearning,
    QuantileQLearning,
    QuantileTD,
    SpeedyCategoricalControl,
    SpeedyQLearning,
)
lazy from drl_agents.tabular.convergence import ConvergenceWarning
lazy from drl_agents.tabular.model_based import ModelBasedCategorical

__version__ = "0.1.0"

__all__ = [
    "SCPE",
    "CVaR",
    "CategoricalQLearning",
    "CategoricalTD",
    "CertifiedDistribution",
    "ConvergenceWarning",
    "DivergenceError",
    "EVaR",
    "Entropic",
    "EstimatedMDP",
    "Evaluation",
    "MeanCVaR",
    "MeanVariance",
    "ModelBasedCategorical",
    "NoFiniteReturn",
    "ProbabilityAbove",
    "QLearning",
    "QuantileQLearning",
    "QuantileTD",
    "ReturnDistribution",
    "RiskPolicy",
    "RiskReport",
    "Rule",
    "Solution",
    "SpeedyCategoricalControl",
    "SpeedyQLearning",
    "Sweep",
    "TabularAgent",
    "UnknownReward",
    "VaR",
    "categorical_fixed_point",
    "compare",
    "compute_frontier",
    "cramer_distance",
    "estimate_mdp",
    "evaluate",
    "load_policy",
    "monte_carlo",
    "pac_bound",
    "plot_curves",
    "plot_distributions",
    "plot_frontier",
    "plot_policy",
    "plot_policy_map",
    "plot_risk_map",
    "plot_value_map",
    "project",
    "read_mdp",
    "scalar_pac_bound",
    "simulate_log",
    "solve",
    "summarise",
    "sweeps_needed",
    "wasserstein_distance",
]
