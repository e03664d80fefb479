"""The trade-off between the mean and CVaR: its efficient frontier, and the best mean at a limit."""

import math
from dataclasses import dataclass

from numpy.typing import ArrayLike
lazy import pandas as pd

from drl_agents.core.objectives import CVaR, MeanCVaR
from drl_agents.planning.models import Model
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.planning.risk.request import Request
from drl_agents.planning.risk.rules import Plan
from drl_agents.planning.risk.scoring import compute_returns
from drl_agents.planning.risk.search import find_plan
from drl_agents.planning.risk.tradeoff import Point, maximise_mean, trace_frontier

# Points within this fraction of the sd of a chord are not sought.
FRONTIER_TOLERANCE = 1e-3
# At this price of the mean, CVaR only breaks its ties.
MAX_PRICE = 1e6


def compute_frontier(
    mdp: Model,
    objective: CVaR,
    horizon: float | None = None,
    *,
    gamma: float | None = None,
    terminal_values: ArrayLike | None = None,
    tol: float | None = None,
) -> pd.DataFrame:
    """Compute the policies that no other policy beats in both mean and CVaR.

    Each maximises `MeanCVaR` for some weight, so the points are corners of the frontier's concave
    envelope. There are at most 40.

    Parameters
    ----------
    mdp : FiniteMDP, gymnasium.Env or str
        The model, an env that exposes one, or that env's id.
    objective : CVaR
        The measure of risk.
    horizon, gamma, terminal_values, tol : optional
        As in `solve`.

    Returns
    -------
    pandas.DataFrame
        The columns "mean", "risk" (the CVaR) and "policy" (a `RiskPolicy`), from the best mean to
        the best CVaR. Its ``attrs`` hold the "objective", "gamma" and "horizon".

    Raises
    ------
    TypeError, ValueError
        If `objective` is not a `CVaR`, or as in `solve`.

    Examples
    --------
    >>> from drl_envs import FiniteMDP
    >>> safe, risky = [(1, 0, 2, True)], [(0.5, 0, 0, True), (0.5, 0, 6, True)]
    >>> frontier = compute_frontier(FiniteMDP.from_outcomes([[safe, risky]]), CVaR(0.25))
    >>> frontier[["mean", "risk"]].values.tolist()
    [[3.0, 0.0], [2.0, 2.0]]
    """
    if not isinstance(objective, CVaR):
        raise TypeError(f"objective must be CVaR(alpha), not {objective!r}")
    request = Request.resolve(mdp, gamma, horizon, terminal_values, tol)
    tradeoff = _Tradeoff(request, objective.alpha, is_certified=False)
    safe, bold = tradeoff.compute_point(0), tradeoff.compute_point(MAX_PRICE)
    points = trace_frontier(safe, bold, tradeoff.compute_point, tradeoff.tolerance)
    frame = pd.DataFrame(
        [(mean, risk, request.build_policy(*solved)) for mean, risk, solved, _ in points],
        columns=["mean", "risk", "policy"],
    )
    frame.attrs = {"objective": objective, "gamma": request.gamma, "horizon": request.horizon}
    return frame


def solve_constrained(request: Request, measure: CVaR, minimum: float) -> RiskPolicy:
    """Return the frontier's best mean with a `measure` of at least `minimum`."""
    tradeoff, problem = _Tradeoff(request, measure.alpha, is_certified=True), request.problem
    limit = minimum - 10 * problem.slack
    if (bold := tradeoff.compute_point(MAX_PRICE)).risk > limit:
        best, upper = bold, problem.mean
    elif (safe := tradeoff.compute_point(0)).risk > limit:
        tolerance = tradeoff.tolerance if safe.gap > 10 * problem.slack else 10 * problem.slack
        best, upper = maximise_mean(safe, bold, limit, tradeoff.compute_point, tolerance)
    else:
        raise ValueError(
            f"no policy was found to satisfy constraint=({measure}, {minimum:g}): the best "
            f"{measure} is {safe.risk:.8g}" + f", or at most {safe.gap:.2g} more" * (safe.gap > 0)
        )
    gap = upper - best.mean if upper - best.mean > 1e-9 * (abs(upper) + problem.spread) else 0.0
    rules = best.policy[0].rules
    return RiskPolicy(
        request.mdp,
        rules,
        request.horizon,
        request.terminal_values,
        best.mean,
        gap,
        None,
        (measure, minimum),
    )


@dataclass(frozen=True)
class _Tradeoff:
    """If `is_certified`, a point's risk is a lower bound on its CVaR, and else an estimate."""

    request: Request
    alpha: float
    is_certified: bool

    @property
    def tolerance(self) -> float:
        return FRONTIER_TOLERANCE * self.request.problem.spread

    def compute_point(self, price: float) -> Point[tuple[Plan, MeanCVaR]]:
        problem, objective = self.request.problem, MeanCVaR(self.alpha, 1 / (1 + price))
        plan = find_plan(problem, objective, self.request.tol)
        if (returns := compute_returns(problem, plan.rules)) is None:
            raise ValueError("episodes are too long at gamma=1; set gamma < 1 or horizon")
        mean, risk = returns.distribution.mean(), returns.distribution.cvar(self.alpha)
        if self.is_certified and returns.error:
            from_table = plan.lower / objective.weight - price * mean
            risk = min(risk, max(risk - returns.error / math.sqrt(self.alpha), from_table))
        gap = (
            plan.upper / objective.weight - price * mean - risk if plan.gap or returns.error else 0
        )
        return Point(mean, risk, (plan, objective), max(gap, 0))
