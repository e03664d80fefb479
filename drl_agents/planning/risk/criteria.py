"""Each objective as the maximum, over initial budgets b, of a score of E u(Z - b) - weight·R.

R is a policy's regret: the optimal mean less its own. A criterion has closed forms for what a table
does not cover: `bound_above` holds for any policy, and `bound_below` for the mean-optimal one.
`bound_budgets` is the range of each row's best initial budget, and `bound_optimum` extends upper
bounds on the scores at the start's nodes to all budgets; `margin` is their distance off a lattice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drl_agents.core.distribution import LEVEL_TOLERANCE
from drl_agents.planning.risk.problem import RiskProblem, Summary
from drl_agents.planning.risk.utilities import (
    compute_quadratic_utility,
    compute_shortfall_utility,
    compute_threshold_utility,
)
from drl_envs.arrays import Floats, Ints

MAX_SEARCH_ROUNDS = 64
# The weight of the mean that breaks ties, relative to the objective: where exact, and on a grid.
EXACT_TIE_WEIGHT, GRID_TIE_WEIGHT = 1e-12, 1e-5


@dataclass(frozen=True)
class Grid:
    """Row i has the budgets ``origins[i] + spacing * arange(count)``. They and the `summary` of
    the remaining return are discounted to step 0, and `max_regrets` bound any policy's regret."""

    origins: Floats
    spacing: float
    count: int
    summary: Summary
    max_regrets: Floats

    @cached_property
    def budgets(self) -> Floats:
        return self.origins[:, None] + self.spacing * np.arange(self.count)

    def select_rows(self, rows: Ints) -> Grid:
        summary = Summary(*(each[rows] for each in self.summary))
        return Grid(self.origins[rows], self.spacing, self.count, summary, self.max_regrets[rows])


@dataclass(frozen=True)
class Shortfall:
    """(1 - weight)·mean + weight·CVaR(alpha), after Rockafellar and Uryasev."""

    alpha: float
    weight: float = 1.0
    shift = 0.0
    compute_utilities = staticmethod(compute_shortfall_utility)

    @property
    def regret_weight(self) -> float:
        return self.alpha * (1 - self.weight) / self.weight

    def compute_scores(self, budgets: Floats, utilities: Floats, means: Floats) -> Floats:
        return (1 - self.weight) * means + self.weight * (budgets + utilities / self.alpha)

    def bound_above(self, grid: Grid, budgets: Floats) -> Floats:
        """Jensen's inequality."""
        return np.minimum(grid.summary.means[:, None] - budgets, 0)

    def bound_below(self, grid: Grid, budgets: Floats) -> Floats:
        """Scarf's inequality."""
        margins = grid.summary.means[:, None] - budgets
        return np.asarray((margins - np.sqrt(margins**2 + grid.summary.variances[:, None])) / 2)

    def bound_budgets(self, summary: Summary) -> tuple[Floats, Floats]:
        """The best budget is a VaR, and mean ≥ α·CVaR + (1 - α)·VaR."""
        lows, highs = Quantile(self.alpha, 0).bound_budgets(summary)
        return lows, np.minimum(highs, lows + (summary.means - lows) / (1 - self.alpha))

    def bound_optimum(self, grid: Grid, scores: Floats, margin: float) -> float:
        """No utility is above 0, though the chords around a kink may be."""
        budgets, means = grid.budgets, grid.summary.means
        caps = self.compute_scores(budgets, np.zeros(1), means)[0]
        excesses = scores[0] - caps
        (cells,) = ((excesses[:-1] > 0) & (excesses[1:] < 0)).nonzero()
        shares = excesses[cells] / (excesses[cells] - excesses[cells + 1])
        crossings = caps[cells] + shares * self.weight * grid.spacing
        ends = self.compute_scores(budgets, self.bound_above(grid, budgets), means)[0, [0, -1]]
        return float(min(max(np.minimum(scores, caps).max() + margin, *crossings, *ends), *means))


@dataclass(frozen=True)
class Quantile:
    """VaR(alpha). A return within `slack` of a budget reaches it."""

    alpha: float
    slack: float
    regret_weight: float = 0.0
    shift: float = 0.0

    @property
    def level(self) -> float:
        """The bound on P(Z < b), with the tolerance of `ReturnDistribution.value_at_risk`."""
        return self.alpha * (1 - LEVEL_TOLERANCE)

    def compute_utilities(self, returns: Floats, budgets: Floats) -> Floats:
        return compute_threshold_utility(returns + self.slack, budgets)

    def compute_scores(self, budgets: Floats, utilities: Floats, means: Floats) -> Floats:
        return np.where(-utilities < self.level, budgets, -np.inf)

    def bound_above(self, grid: Grid, budgets: Floats) -> Floats:
        return self.compute_utilities(grid.summary.best[:, None], budgets)

    def bound_below(self, grid: Grid, budgets: Floats) -> Floats:
        """Cantelli's inequality, above the worst return."""
        means, variances, worst = (each[:, None] for each in grid.summary[:3])
        failures = (variances + 1e-300) / (variances + 1e-300 + np.maximum(means - budgets, 0) ** 2)
        return np.asarray(failures * self.compute_utilities(worst, budgets))

    def bound_budgets(self, summary: Summary) -> tuple[Floats, Floats]:
        """VaR ≥ CVaR ≥ mean - sd·√(1/α - 1)."""
        lows = summary.means - np.sqrt(summary.variances * (1 / self.alpha - 1))
        return np.maximum(lows, summary.worst), summary.best

    def bound_optimum(self, grid: Grid, scores: Floats, margin: float) -> float:
        is_bounded = scores[0, -1] == -math.inf and self.alpha < 1
        upper = max(scores.max() + margin, *grid.origins) if is_bounded else math.inf
        return float(min(upper, *grid.summary.best))


@dataclass(frozen=True)
class Exceedance(Quantile):
    """P(Z ≥ budget), for one fixed initial budget. Nodes are `shift` above the returns."""

    budget: float = 0.0

    def compute_scores(self, budgets: Floats, utilities: Floats, means: Floats) -> Floats:
        return 1 + utilities

    def bound_budgets(self, summary: Summary) -> tuple[Floats, Floats]:
        return (budgets := np.full(summary.means.size, self.budget)), budgets

    def bound_optimum(self, grid: Grid, scores: Floats, margin: float) -> float:
        return min(float(scores.max()), 1)


@dataclass(frozen=True)
class Deviation:
    """E Z - λ Var Z, which is the maximum of E Z - λ E(Z - b)², at b = E Z.

    A table holds E u + x², where x is the budget's excess over the optimal mean. Each policy is
    then a line in x that does not increase, and the optimum is convex.
    """

    lam: float
    shift: float = 0.0
    alpha = 1.0
    compute_utilities = staticmethod(compute_quadratic_utility)

    @property
    def regret_weight(self) -> float:
        return 1 / self.lam

    def compute_scores(self, budgets: Floats, utilities: Floats, means: Floats) -> Floats:
        return means + self.lam * utilities

    def bound_above(self, grid: Grid, budgets: Floats) -> Floats:
        """At best, a policy lowers its mean towards the budget, and has no variance."""
        surpluses = np.maximum(grid.summary.means[:, None] - budgets - self.regret_weight / 2, 0)
        regrets: Floats = np.minimum(surpluses, grid.max_regrets[:, None])
        return regrets * (2 * surpluses - regrets)

    def bound_below(self, grid: Grid, budgets: Floats) -> Floats:
        return np.zeros(budgets.shape) - grid.summary.variances[:, None]

    def bound_budgets(self, summary: Summary) -> tuple[Floats, Floats]:
        return summary.means - self.lam * summary.variances, summary.means

    def bound_optimum(self, grid: Grid, scores: Floats, margin: float) -> float:
        peak = self._bound_intervals(grid.budgets[0], scores)[1].max()
        return float(min(max(peak, *grid.origins), *grid.summary.means))

    def search_budgets(
        self, problem: RiskProblem, evaluate: Callable[[Floats], tuple[Floats, Floats]], new: Floats
    ) -> tuple[Floats, Floats] | None:
        """Return each row's best budget and score, by branch and bound from the budgets `new`.

        `evaluate` returns budgets (K,) that include those it is given, and their scores (n, K).
        """
        (budgets, scores), tolerance = evaluate(new), 1e-11 * problem.spread + problem.slack / 1000
        for _ in range(MAX_SEARCH_ROUNDS * bool(np.isfinite(scores).all())):
            budgets, indices = np.unique(budgets, return_index=True)
            scores, best = scores[:, indices], scores.max(axis=1, keepdims=True)
            locations, peaks = self._bound_intervals(budgets, scores)
            is_open = peaks > np.maximum(scores[:, :-1], scores[:, 1:]) + tolerance
            is_open &= peaks >= best - tolerance
            if not (rows := is_open.any(axis=1)).any():
                # Of tied budgets, the highest is that of the best mean.
                return np.where(scores >= best - tolerance, budgets, -np.inf).max(axis=1), best
            intervals = np.where(is_open, peaks, -np.inf)[rows].argmax(axis=1)
            new, new_scores = evaluate(np.unique(locations[rows, intervals]))
            budgets, scores = np.append(budgets, new), np.hstack([scores, new_scores])
        return None

    def _bound_intervals(self, budgets: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Return where each row's score can be highest between two budgets, and that score. The
        score plus λb² is convex, so its chords bound it."""
        bulges, rises = self.lam * np.diff(budgets) ** 2 + 1e-300, np.diff(scores)
        shares = 0.5 + rises.clip(-bulges, bulges) / (2 * bulges)
        peaks = scores[:, :-1] + shares * (rises + bulges * (1 - shares))
        return budgets[:-1] + shares * np.diff(budgets), peaks


type Criterion = Shortfall | Quantile | Deviation


def add_tie_weight(problem: RiskProblem, criterion: Criterion, is_exact: bool) -> float:
    """Return the weight of the regret, plus a little that breaks ties by the mean."""
    unit = max(problem.spread, problem.max_regret) if isinstance(criterion, Quantile) else 1
    weight = (EXACT_TIE_WEIGHT if is_exact else GRID_TIE_WEIGHT) * criterion.alpha / unit
    return criterion.regret_weight + weight * (not isinstance(criterion, Deviation))


def weigh_regret(problem: RiskProblem, criterion: Criterion, step: int, step_count: int) -> float:
    """Return the discount, unless that would pay for postponing a gamble indefinitely."""
    if isinstance(criterion, Quantile) and not problem.horizon and problem.has_cycles:
        return 1 + step / step_count
    return problem.gamma**step
