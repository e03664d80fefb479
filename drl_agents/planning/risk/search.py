"""From a problem and an objective to the best plan, with its value."""

import math
from dataclasses import replace

import numpy as np

from drl_agents.core.objectives import (
    CVaR,
    Entropic,
    EVaR,
    MeanCVaR,
    MeanVariance,
    Objective,
    ProbabilityAbove,
    VaR,
)
from drl_agents.planning.end_components import find_end_component_pairs
from drl_agents.planning.risk.budgets import DEFAULT_WORK, TOL_FACTOR, solve_exactly, solve_on_grids
from drl_agents.planning.risk.criteria import Criterion, Deviation, Exceedance, Quantile, Shortfall
from drl_agents.planning.risk.entropic import SMALL_MODEL_OUTCOMES, solve_entropic, solve_evar
from drl_agents.planning.risk.problem import RiskProblem
from drl_agents.planning.risk.rules import DecisionRules, Plan
from drl_agents.planning.risk.scoring import compute_returns, score_plan
from drl_agents.planning.risk.tradeoff import Point, maximise_mean

# Default gaps: as fractions of the return's sd, for VaR and the others; and that of a probability.
QUANTILE_GAP, DEFAULT_GAP, PROBABILITY_GAP = 0.04, 0.01, 0.01
# VaR trades its unused probability for mean in problems up to this many outcomes times steps.
MAX_TRADE_SIZE, TRADE_STEP_OVERHEAD = 2**17, 1000


def find_plan(problem: RiskProblem, objective: Objective, tol: float | None) -> Plan:
    """Return the best plan found. Its gap exceeds `tol` only at the size limit."""
    target, states = tol or get_default_gap(problem, objective), problem.states
    is_deterministic = max(problem.std, problem.max_std) <= problem.slack
    can_gain = (states.best > states.means + problem.slack).any()
    mean_plan = Plan(problem.build_fallback_rules(), problem.mean, problem.mean)
    match objective:
        case CVaR(1) | MeanCVaR(1, _) | MeanCVaR(_, 0) | MeanVariance(0) | Entropic(0) | EVaR(1):
            plan = mean_plan
        case CVaR() | MeanCVaR() | MeanVariance() | Entropic() | EVaR() if is_deterministic:
            plan = mean_plan
        case VaR() if is_deterministic and not can_gain:
            plan = mean_plan
        case Entropic(beta):
            plan = solve_entropic(problem, float(beta))
        case EVaR(alpha):
            plan = solve_evar(problem, float(alpha), target)
        case _:
            plan = _solve_criterion(problem, build_criterion(problem, objective), target, tol)
    if plan.gap <= (0 if isinstance(objective, ProbabilityAbove) else 10 * problem.slack):
        return replace(plan, upper=plan.lower, value=plan.lower)
    if isinstance(objective, Entropic | EVaR):
        return replace(plan, value=plan.lower)
    return score_plan(problem, objective, plan, plan.gap > target)


def get_default_gap(problem: RiskProblem, objective: Objective) -> float:
    match objective:
        case ProbabilityAbove():
            return PROBABILITY_GAP
        case VaR():
            return QUANTILE_GAP * problem.spread
        case MeanCVaR(_, weight):
            return DEFAULT_GAP * weight * problem.spread
        case EVaR() if problem.pairs.rewards.size <= 4 * SMALL_MODEL_OUTCOMES:
            return DEFAULT_GAP / 10 * problem.spread
    return DEFAULT_GAP * problem.spread


def get_acceptable_gap(problem: RiskProblem, objective: Objective) -> float:
    """Return the widest gap that needs no warning."""
    if isinstance(objective, ProbabilityAbove):
        return 2 * PROBABILITY_GAP
    return (1.25 * QUANTILE_GAP if isinstance(objective, VaR) else 2 * DEFAULT_GAP) * problem.spread


def build_criterion(problem: RiskProblem, objective: Objective) -> Criterion:
    slack, states, unit = problem.slack, problem.states, problem.unit
    match objective:
        case CVaR(alpha):
            return Shortfall(float(alpha))
        case MeanCVaR(alpha, weight):
            return Shortfall(float(alpha), float(weight))
        case MeanVariance(lam):
            return Deviation(float(lam))
        case VaR(1) if problem.start.best[0] == np.inf:
            raise ValueError(
                "objective=VaR(1) is the maximum return, which is unbounded in this model; "
                "use alpha < 1"
            )
        case VaR(alpha):
            return Quantile(float(alpha), slack)
        case ProbabilityAbove(z):
            # Far beyond all returns, the size of z would only cost precision.
            z = min(max(z, states.worst.min() - 1e9 * slack), states.best.max() + 1e9 * slack)
            z = unit * math.floor((z + slack) / unit) if unit else z
            # A budget and nodes just above the returns make the inequality strict.
            return Exceedance(1, slack, shift=4 * slack, budget=z + 4 * slack)
    raise TypeError(f"solve cannot optimise an objective of type {type(objective).__name__}")


def _solve_criterion(
    problem: RiskProblem, criterion: Criterion, target: float, tol: float | None
) -> Plan:
    if problem.is_stationary and not isinstance(criterion, Deviation):
        _check_cycles(problem)
    if (plan := solve_exactly(problem, criterion, TOL_FACTOR if tol == 0 else 1)) is None:
        return solve_on_grids(problem, criterion, target, DEFAULT_WORK * (TOL_FACTOR if tol else 1))
    step_size = problem.pairs.rewards.size + TRADE_STEP_OVERHEAD
    if type(criterion) is Quantile and step_size * problem.mean_length <= MAX_TRADE_SIZE:
        return _spend_allowance(problem, plan, criterion)
    return plan


def _check_cycles(problem: RiskProblem) -> None:
    """In a cycle of random rewards with mean 0, waiting reaches any budget."""
    is_free = problem.stages[0].regrets <= problem.slack
    if (problem.states.best == np.inf).any():
        pairs = replace(problem.pairs, rewards=np.zeros(problem.pairs.rewards.size))
        returns = problem.pairs.compute_returns(problem.states.means)
        errors = np.abs(returns - problem.states.means[problem.steps.sources])
        is_random = pairs.has_any_outcome(errors > 10 * problem.slack).reshape(is_free.shape)
        if (states := (find_end_component_pairs(pairs, is_free) & is_random).any(axis=1)).any():
            label = problem.mdp.state_labels.format_label(int(states.argmax()))
            raise ValueError(
                f"the return from {label} has no tail bound at gamma=1: a policy "
                "can stay in a cycle whose random rewards have mean 0; set gamma < 1 or horizon"
            )


def _spend_allowance(problem: RiskProblem, plan: Plan, criterion: Quantile) -> Plan:
    """Raise the mean while P(Z < VaR) stays below α. All such policies have the same VaR."""

    def score(rules: DecisionRules) -> Point[DecisionRules]:
        if (returns := compute_returns(problem, rules)) is None or returns.error:
            return Point(-math.inf, -math.inf, rules)
        failure = returns.distribution.cdf(plan.lower - problem.slack)
        return Point(returns.distribution.mean(), -failure, rules)

    def compute_point(price: float) -> Point[DecisionRules]:
        priced = Exceedance(1, problem.slack, regret_weight=price, budget=plan.lower)
        return score((solve_exactly(problem, priced, is_start_only=True) or plan).rules)

    if not -math.inf < (safe := score(plan.rules)).mean < problem.mean - problem.slack:
        return plan
    bold = score(problem.build_fallback_rules())
    best, _ = maximise_mean(safe, bold, -criterion.level, compute_point, 1e-4 * problem.spread)
    return plan if best is safe else replace(plan, rules=plan.rules.replace_start(best.policy))
