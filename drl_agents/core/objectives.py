"""Risk objectives. Each maps a return distribution to a scalar that is maximised."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.numerics.tolerances import TIE_TOLERANCE
from drl_envs.checks import check_number


class Objective:
    """A scalar function of a return distribution, to be maximised."""

    def __call__(self, distribution: ReturnDistribution) -> float:
        """Return the objective; for a distribution of costs, the same figure as a cost."""
        if distribution.is_cost:
            return 0 - self._score_returns(-distribution)
        return self._score_returns(distribution)

    def _score_returns(self, distribution: ReturnDistribution) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


@dataclass(frozen=True, init=False)
class TailObjective(Objective):
    """An objective of the worst episodes, which have the probability `alpha`."""

    alpha: float

    def __init__(self, alpha: float | None = None, *, confidence: float | None = None) -> None:
        if (alpha is None) == (confidence is None):
            raise TypeError(f"{type(self).__name__} takes either alpha or confidence")
        if confidence is not None:
            # In decimal, because 1 - 0.95 is not 0.05 in binary.
            alpha = float(1 - Decimal(str(check_number("confidence", confidence, 0, 1, "[)"))))
        check_number("alpha", alpha, 0, 1, "(]")
        object.__setattr__(self, "alpha", alpha)


class CVaR(TailObjective):
    """Conditional value at risk, (1 / α) ∫₀^α F⁻¹(τ) dτ: the mean of the lower tail.

    Calling it with a `ReturnDistribution` returns the objective's value.

    Parameters
    ----------
    alpha : float
        The probability α of the tail, in (0, 1]. ``CVaR(1)`` is the mean.
    confidence : float, optional
        1 - α, in place of `alpha`: ``confidence=0.95`` is ``alpha=0.05``.

    Raises
    ------
    ValueError
        If `alpha` is not in (0, 1].

    Examples
    --------
    >>> CVaR(0.5)(ReturnDistribution([-4, 2, 10], [0.25, 0.25, 0.5]))
    -1.0
    >>> CVaR(confidence=0.95)
    CVaR(alpha=0.05)
    """

    def _score_returns(self, distribution: ReturnDistribution) -> float:
        return distribution.cvar(self.alpha)


class VaR(TailObjective):
    """Value at risk, min {z : P(Z ≤ z) ≥ α}: the α-quantile of the return.

    Calling it with a `ReturnDistribution` returns the objective's value.

    Parameters
    ----------
    alpha : float
        The level α, in (0, 1].
    confidence : float, optional
        1 - α, in place of `alpha`: ``confidence=0.95`` is ``alpha=0.05``.

    Raises
    ------
    ValueError
        If `alpha` is not in (0, 1].

    Examples
    --------
    >>> VaR(0.5)(ReturnDistribution([-4, 2, 10], [0.25, 0.25, 0.5]))
    2.0
    """

    def _score_returns(self, distribution: ReturnDistribution) -> float:
        return distribution.value_at_risk(self.alpha)


@dataclass(frozen=True)
class MeanVariance(Objective):
    """The mean-variance criterion, E Z - λ Var Z.

    Calling it with a `ReturnDistribution` returns the objective's value.

    Parameters
    ----------
    lam : float
        The weight λ ≥ 0 of the variance.

    Raises
    ------
    ValueError
        If `lam` is negative or not finite.

    Examples
    --------
    >>> MeanVariance(0.5)(ReturnDistribution([-4, 2, 10], [0.25, 0.25, 0.5]))
    -12.875
    """

    lam: float

    def __post_init__(self) -> None:
        check_number("lam", self.lam, low=0)

    def _score_returns(self, distribution: ReturnDistribution) -> float:
        return distribution.mean_variance(self.lam)


@dataclass(frozen=True)
class ProbabilityAbove(Objective):
    """The probability P(Z > z) that the return strictly exceeds a threshold.

    Calling it with a `ReturnDistribution` returns the objective's value.

    Parameters
    ----------
    z : float
        The threshold.

    Raises
    ------
    ValueError
        If `z` is not finite.

    Examples
    --------
    >>> ProbabilityAbove(2)(ReturnDistribution([-4, 2, 10], [0.25, 0.25, 0.5]))
    0.5
    """

    z: float

    def __post_init__(self) -> None:
        check_number("z", self.z)

    def __call__(self, distribution: ReturnDistribution) -> float:
        return 1 - distribution.cdf(self.z)


@dataclass(frozen=True)
class MeanCVaR(Objective):
    """A blend of the mean and CVaR, (1 - weight)·E Z + weight·CVaR(α).

    Calling it with a `ReturnDistribution` returns the objective's value.

    Parameters
    ----------
    alpha : float
        The probability α of the tail, in (0, 1].
    weight : float
        The weight of CVaR, in [0, 1].

    Raises
    ------
    ValueError
        If `alpha` or `weight` is out of range.

    Examples
    --------
    >>> MeanCVaR(0.5, 0.5)(ReturnDistribution([-4, 2, 10], [0.25, 0.25, 0.5]))
    1.75
    """

    alpha: float
    weight: float

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, 0, 1, "(]")
        check_number("weight", self.weight, 0, 1)

    def _score_returns(self, distribution: ReturnDistribution) -> float:
        mean, cvar = distribution.mean(), distribution.cvar(self.alpha)
        return (1 - self.weight) * mean + self.weight * cvar


@dataclass(frozen=True)
class Entropic(Objective):
    """Entropic risk, -log(E exp(-βZ))/β: the certainty equivalent under exponential utility.

    Calling it with a `ReturnDistribution` returns the objective's value.

    Parameters
    ----------
    beta : float
        The risk aversion β ≥ 0, per unit of return. ``Entropic(0)`` is the mean.

    Raises
    ------
    ValueError
        If `beta` is negative or not finite.

    Examples
    --------
    >>> round(Entropic(0.5)(ReturnDistribution([-4, 2, 10], [0.25, 0.25, 0.5])), 3)
    -1.328
    """

    beta: float

    def __post_init__(self) -> None:
        check_number("beta", self.beta, low=0)

    def _score_returns(self, distribution: ReturnDistribution) -> float:
        return distribution.entropic_risk(self.beta)


class EVaR(TailObjective):
    """Entropic value at risk, the supremum over β > 0 of ``Entropic(β)`` + log(α)/β.

    Calling it with a `ReturnDistribution` returns the objective's value.

    Parameters
    ----------
    alpha : float
        The level α, in (0, 1]. ``EVaR(1)`` is the mean.
    confidence : float, optional
        1 - α, in place of `alpha`: ``confidence=0.95`` is ``alpha=0.05``.

    Raises
    ------
    ValueError
        If `alpha` is not in (0, 1].

    Examples
    --------
    >>> round(EVaR(0.5)(ReturnDistribution([-4, 2, 10], [0.25, 0.25, 0.5])), 3)
    -2.225
    """

    def _score_returns(self, distribution: ReturnDistribution) -> float:
        return distribution.evar(self.alpha)


def check_objective(objective: object) -> Objective:
    """Return `objective`, or raise `TypeError` if it is not an `Objective`."""
    if not isinstance(objective, Objective):
        raise TypeError(
            "objective must be CVaR(alpha), MeanCVaR(alpha, weight), VaR(alpha), EVaR(alpha), "
            f"Entropic(beta), MeanVariance(lam) or ProbabilityAbove(z), not {objective!r}"
        )
    return objective


def describe_tail(alpha: float, is_cost: bool) -> str:
    """Return a sentence that says which tail VaR and CVaR at the level `alpha` are of."""
    level, tail = f"{100 * alpha:g}%", "highest costs" if is_cost else "lowest returns"
    return (
        f"The CVaR {level} is the mean of the worst {level}, the {tail}; "
        f"the VaR {level} is the best of those."
    )


def select_best_action(distributions: Sequence[ReturnDistribution], objective: Objective) -> int:
    """Return the index that maximises `objective`; ties are broken by the higher mean.

    As a per-step policy this is a heuristic: it does not optimise the episode's objective.
    """
    scores = np.array([check_objective(objective)(each) for each in distributions])
    tied_indices = np.flatnonzero(np.isclose(scores, scores.max(), rtol=TIE_TOLERANCE, atol=0))
    return int(max(tied_indices.tolist(), key=lambda index: distributions[index].mean()))
