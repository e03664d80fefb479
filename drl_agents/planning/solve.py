"""The optimal policy of a model, for the mean return or for a risk objective."""

import math
from typing import overload

from numpy.typing import ArrayLike

from drl_agents.core.objectives import CVaR, Objective, check_objective
from drl_agents.planning.backward_induction import solve_horizon
from drl_agents.planning.frontier import solve_constrained
from drl_agents.planning.models import Model
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.planning.risk.problem import get_binding_horizon
from drl_agents.planning.risk.request import Request
from drl_agents.planning.risk.rules import ActionTable, DecisionRules
from drl_agents.planning.risk.search import find_plan
from drl_agents.planning.values import Solution, solve_mean
from drl_envs.checks import check_number


@overload
def solve(mdp: Model, gamma: float | None = None, *, tol: float | None = None) -> Solution: ...
@overload
def solve(
    mdp: Model,
    gamma: float | None = None,
    *,
    objective: Objective,
    horizon: float | None = None,
    terminal_values: ArrayLike | None = None,
    tol: float | None = None,
) -> RiskPolicy: ...
@overload
def solve(
    mdp: Model,
    gamma: float | None = None,
    *,
    objective: Objective | None = None,
    constraint: tuple[CVaR, float] | None = None,
    horizon: float | None = None,
    terminal_values: ArrayLike | None = None,
    tol: float | None = None,
) -> Solution | RiskPolicy: ...
def solve(
    mdp: Model,
    gamma: float | None = None,
    *,
    objective: Objective | None = None,
    constraint: tuple[CVaR, float] | None = None,
    horizon: float | None = None,
    terminal_values: ArrayLike | None = None,
    tol: float | None = None,
) -> Solution | RiskPolicy:
    """Compute the policy that maximises the mean return, or a risk objective.

    Parameters
    ----------
    mdp : FiniteMDP, gymnasium.Env or str
        The model, an env that exposes one, or that env's id.
    gamma : float, optional
        The discount, in [0, 1]. Defaults to the model's, else 1 if `horizon` is given and finite,
        else 0.99.
    objective : Objective, optional
        `CVaR`, `MeanCVaR`, `VaR`, `EVaR`, `Entropic`, `MeanVariance` or `ProbabilityAbove`, of the
        return from the initial distribution. Defaults to the mean.
    constraint : tuple of CVaR and float, optional
        ``(CVaR(alpha), minimum)``: maximise the mean, with a CVaR of at least `minimum`. The result
        is the best policy on `compute_frontier`'s frontier; its gap covers all others.
    horizon : int or math.inf, optional
        The maximum number of steps per episode. With an `objective` or a `constraint` it defaults
        to the env's step limit, which ``math.inf`` ignores. For the mean the default is no maximum.
    terminal_values : array_like, shape (S,), or dict by label, optional
        The value of each state for an episode that reaches the horizon. Defaults to 0.
    tol : float, optional
        The maximum optimality gap, in the objective's units, where the budgets are too many to
        enumerate; 0 requires an exact solution. The default targets 1% of the mean-optimal return's
        standard deviation, 4% for VaR, and 0.01 for a probability.

    Returns
    -------
    Solution or RiskPolicy
        A `Solution` for the mean with no horizon. Otherwise the optimal policy needs memory, and
        is a `RiskPolicy`.

    Raises
    ------
    NoFiniteReturn
        If ``gamma=1`` and the optimal return from the initial distribution is not finite.
    ValueError
        If an argument is invalid, if no policy satisfies `constraint`, if the model, `horizon` or
        `tol` exceeds the size limit, or if at ``gamma=1`` the objective needs a bound on the return
        and the model has none.
    TypeError
        If `mdp`, `objective` or `constraint` has an unsupported type.

    Warns
    -----
    UserWarning
        If there is no `tol`, and the size limit leaves a gap over 2% of the standard deviation, 5%
        for VaR, or 0.02 for a probability.

    Examples
    --------
    >>> from drl_agents import CVaR
    >>> round(solve("drl_envs:Inventory-v0").value, 2)
    22.42
    >>> policy = solve("drl_envs:Inventory-v0", objective=CVaR(0.25))
    >>> round(policy.value, 2), policy.gap
    (11.51, 0.0)
    """
    if objective is None and constraint is None:
        horizon = math.inf if horizon is None else horizon
        return _solve_mean(Request.resolve(mdp, gamma, horizon, terminal_values, tol))
    if objective is not None and constraint is not None:
        raise ValueError("constraint maximises the mean, so objective must be None")
    request = Request.resolve(mdp, gamma, horizon, terminal_values, tol)
    match constraint:
        case None:
            objective = check_objective(objective)
            return request.build_policy(
                find_plan(request.problem, objective, request.tol), objective
            )
        case (CVaR() as measure, minimum):
            return solve_constrained(
                request, measure, check_number("constraint's minimum", minimum)
            )
    raise TypeError(f"constraint must be (CVaR(alpha), minimum), not {constraint!r}")


def _solve_mean(request: Request) -> Solution | RiskPolicy:
    mdp, gamma = request.mdp, request.gamma
    if horizon := get_binding_horizon(gamma, request.horizon):
        actions, _, value = solve_horizon(mdp, gamma, horizon, request.terminal_values)
    else:
        solution = solve_mean(mdp, gamma)
        if request.horizon is None:
            return solution
        actions, value = solution.policy[None], solution.value
    rules = DecisionRules.from_table(ActionTable(actions), gamma)
    return RiskPolicy(mdp, rules, request.horizon, request.terminal_values, value, 0)
