"""The objectives that an agent can learn: those that maximise E u(Z - b) for the best budget b.

Every utility u is homogeneous, so E u(r + γZ' - b) = γ^degree · E u(Z' - (b - r)/γ). That is a
Bellman equation on the state and the budget (Bäuerle and Ott 2011; Pires et al. 2025).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from drl_agents.core.distribution import LEVEL_TOLERANCE
from drl_agents.core.objectives import (
    CVaR,
    MeanCVaR,
    MeanVariance,
    ProbabilityAbove,
    VaR,
    check_objective,
)
from drl_agents.planning.risk.utilities import (
    compute_quadratic_utility,
    compute_shortfall_utility,
    compute_threshold_utility,
)
from drl_envs.arrays import Floats


class Utility(ABC):
    """The inner problem of an objective, and the choice of its initial budget."""

    degree: ClassVar[int]
    # u(x) + curvature·x² is linear in x wherever it is smooth.
    curvature = 0.0
    # The best initial budget exceeds the returns by this much.
    budget_offset = 0.0
    # The initial budget, if the objective fixes it. The return must strictly exceed it.
    threshold: float | None = None

    @abstractmethod
    def compute_utilities(self, returns: Any, budgets: Any) -> Any:
        """Return u(returns - budgets), for NumPy arrays or torch tensors."""

    def compute_scores(self, budgets: Floats, utilities: Floats) -> Floats:
        """Return the objective, up to a constant, that each budget attains with its E u."""
        return budgets + utilities

    def select_budgets(self, budgets: Floats, utilities: Floats) -> Floats:
        """Return the best of each row of increasing `budgets` (..., K), given their E u."""
        budgets = np.broadcast_to(budgets, utilities.shape)
        if self.threshold is not None:
            return np.full(budgets.shape[:-1], self.threshold)
        best = self.compute_scores(budgets, utilities).argmax(axis=-1, keepdims=True)
        return np.take_along_axis(budgets, best, axis=-1)[..., 0]


@dataclass(frozen=True)
class ShortfallUtility(Utility):
    """u(x) = (1 - weight)·x - (weight / alpha)·(-x)⁺, for CVaR and its blend with the mean."""

    alpha: float
    weight: float
    degree = 1

    def compute_utilities(self, returns: Any, budgets: Any) -> Any:
        shortfalls = self.weight / self.alpha * compute_shortfall_utility(returns, budgets)
        if self.weight == 1:
            return shortfalls
        return shortfalls + (1 - self.weight) * (returns - budgets)


@dataclass(frozen=True)
class ThresholdUtility(Utility):
    """u(x) = -1 if x < 0: for VaR(alpha), or else for the probability of exceeding `threshold`."""

    alpha: float = 1.0
    threshold: float | None = None
    degree = 0

    def compute_utilities(self, returns: Any, budgets: Any) -> Any:
        return compute_threshold_utility(returns, budgets)

    def compute_scores(self, budgets: Floats, utilities: Floats) -> Floats:
        return np.where(-utilities < self.alpha * (1 - LEVEL_TOLERANCE), budgets, -np.inf)


@dataclass(frozen=True)
class QuadraticUtility(Utility):
    """u(x) = -λx², for E Z - λ Var Z. `curvature` is λ, and `budget_offset` is 1 / (2λ)."""

    curvature: float
    budget_offset: float
    degree = 2

    def compute_utilities(self, returns: Any, budgets: Any) -> Any:
        return self.curvature * compute_quadratic_utility(returns, budgets)


def find_utility(objective: object) -> Utility | None:
    """Return the utility of an objective, or None if it has none. Raise if it is no objective."""
    match check_objective(objective):
        case CVaR(alpha):
            return ShortfallUtility(alpha, 1.0)
        case MeanCVaR(alpha, weight):
            return ShortfallUtility(alpha, weight)
        case VaR(alpha):
            return ThresholdUtility(alpha)
        case ProbabilityAbove(z):
            return ThresholdUtility(threshold=z)
        case MeanVariance(lam):
            return QuadraticUtility(lam, 1 / (2 * lam)) if lam else ShortfallUtility(1.0, 0.0)
    return None


def get_utility(objective: object) -> Utility:
    """Return the utility of an objective, or raise `TypeError` if it cannot be learned."""
    if (utility := find_utility(objective)) is None:
        raise TypeError(
            "objective must be CVaR, MeanCVaR, VaR, ProbabilityAbove or MeanVariance for an agent "
            f"that learns it, not {objective!r}; solve and ModelBasedCategorical take the others"
        )
    return utility
