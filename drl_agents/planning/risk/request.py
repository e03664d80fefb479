"""The checked arguments of a planner, and the policy that answers them."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from numpy.typing import ArrayLike

from drl_agents.core.objectives import Objective
from drl_agents.planning.models import (
    Model,
    encode_terminal_values,
    resolve_setting,
    resolve_terminal_values,
)
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.planning.risk.problem import RiskProblem
from drl_agents.planning.risk.rules import Plan
from drl_agents.planning.risk.search import get_acceptable_gap
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats
from drl_envs.checks import check_number


@dataclass(frozen=True)
class Request:
    mdp: FiniteMDP
    gamma: float
    horizon: int | None
    terminal_values: Floats | None
    tol: float | None

    @staticmethod
    def resolve(
        model: Model,
        gamma: float | None,
        horizon: float | None,
        terminal_values: ArrayLike | None,
        tol: float | None,
    ) -> Request:
        tol = None if tol is None else check_number("tol", tol, low=0)
        mdp, gamma, horizon = resolve_setting(model, gamma, horizon)
        terminal_values = encode_terminal_values(terminal_values, mdp)
        values = resolve_terminal_values(terminal_values, mdp.n_states, horizon, None)
        return Request(mdp, gamma, horizon, None if terminal_values is None else values, tol)

    @cached_property
    def problem(self) -> RiskProblem:
        return RiskProblem(self.mdp, self.gamma, self.horizon, self.terminal_values)

    def build_policy(self, plan: Plan, objective: Objective) -> RiskPolicy:
        """Raise if the gap exceeds `tol`, and warn if it is wide by default."""
        if self.tol is not None and plan.gap > self.tol:
            need = "requires an exact solution, which " * (self.tol == 0)
            raise ValueError(
                f"tol={self.tol:g} {need}exceeds the size limit; "
                f"use tol >= {1.05 * plan.gap:.2g} or omit tol"
            )
        if self.tol is None and plan.gap > get_acceptable_gap(self.problem, objective):
            warnings.warn(
                f"the policy for {objective} is the best found within the size limit, with "
                f"value={plan.value:.6g}; the optimum is at most {plan.upper:.6g}, and "
                f"gap={plan.gap:.3g}. A smaller tol raises the limit",
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
            )
        return RiskPolicy(
            self.mdp,
            plan.rules,
            self.horizon,
            self.terminal_values,
            plan.value,
            plan.gap,
            objective,
        )
