"""The score that a plan's policy really gets, where its bounds leave a gap."""

import math
from dataclasses import replace

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import MeanVariance, Objective, ProbabilityAbove, VaR
from drl_agents.planning.risk.criteria import Deviation, Quantile
from drl_agents.planning.risk.forward import PropagatedReturns, Start, propagate_returns
from drl_agents.planning.risk.problem import RiskProblem
from drl_agents.planning.risk.rules import DecisionRules, Plan
from drl_agents.planning.risk.simulation import simulate_budgets

# The outcomes that a forward pass may propagate: for a distribution, and for a score in a gap.
FORWARD_WORK, SCORE_WORK = 2**22, 2**20
# A pass is as good as exact if merging has moved the returns by this fraction of the sd.
NEGLIGIBLE_ERROR = 1e-3
# A simulation has at most this many episodes, and steps in all. After this many mean episode
# lengths, the remaining return is replaced by its mean.
MAX_EPISODES, MAX_STEPS, EPISODE_LENGTHS = 2**17, 2**25, 7


def compute_returns(
    problem: RiskProblem, rules: DecisionRules, max_work: float = FORWARD_WORK
) -> PropagatedReturns | None:
    """Return the distribution from the initial distribution; None if episodes are too long."""
    origins = np.full(problem.starts.size, problem.end)
    start = Start(problem.starts, problem.start_chain.probabilities, origins)
    return propagate_returns(
        problem.mdp, rules, start, problem.horizon, problem.terminal_values, max_work
    )


def score_plan(problem: RiskProblem, objective: Objective, plan: Plan, is_wide: bool) -> Plan:
    """Set `value`. If the gap `is_wide`, the mean-optimal policy may be the best found."""
    score = _compute_score(problem, objective, plan, is_wide)
    if is_wide:
        rules = problem.build_fallback_rules()
        other = _compute_score(problem, objective, replace(plan, rules=rules), is_wide)
        if other > score + plan.gap / 100:
            lower = 0.0
            if isinstance(objective, MeanVariance):
                lower = Deviation(objective.lam).bound_budgets(problem.start)[0][0]
            elif alpha := getattr(objective, "alpha", None):
                lower = Quantile(alpha, 0).bound_budgets(problem.start)[0][0]
            plan, score = Plan(plan.rules.replace_start(rules), float(lower), plan.upper), other
    # Where the bound is attained, as by a guaranteed return, it is the more precise figure.
    margin = 1e-3 * min(plan.gap, problem.spread / 100)
    value = min(score, plan.upper) if score > plan.lower + margin else plan.lower
    return replace(plan, value=value)


def _compute_score(problem: RiskProblem, objective: Objective, plan: Plan, is_wide: bool) -> float:
    """Merging close returns changes a smooth score to second order, but a quantile to first order,
    and more in a wide gap. There a simulation is more accurate."""
    returns = compute_returns(problem, plan.rules, SCORE_WORK)
    score = objective(returns.distribution) if returns else -math.inf
    if returns and returns.error <= NEGLIGIBLE_ERROR * problem.spread:
        return score
    if returns and not (is_wide or isinstance(objective, VaR | ProbabilityAbove)):
        if not plan.lower <= score <= plan.upper:
            returns = compute_returns(problem, plan.rules, 8 * SCORE_WORK) or returns
        return objective(returns.distribution)
    step_count = math.ceil(EPISODE_LENGTHS * problem.mean_length)
    step_count = min(step_count, problem.horizon or step_count)
    if (episodes := min(MAX_EPISODES, MAX_STEPS // step_count)) < MAX_EPISODES // 16:
        return score
    origins, means = np.full(problem.end, problem.end), problem.get_summary(step_count).means
    rng = np.random.default_rng(0)
    samples = simulate_budgets(
        problem.mdp, plan.rules, origins, episodes, problem.gamma, step_count, means, rng
    )
    return objective(ReturnDistribution(samples, np.full(episodes, 1 / episodes)))
