"""A return distribution with proven bounds on its distance from the true one.

The bounds are on the shortfall function L(b) = E(b - Z)⁺. CVaR(α) is the maximum of b - L(b)/α,
and VaR(α) is where it is attained, so both inherit them.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from drl_agents.core.distribution import LEVEL_TOLERANCE, ReturnDistribution
from drl_agents.planning.models import format_setting
from drl_envs.arrays import Floats

ROUNDING = 2.0**-43
# An error below this fraction of the sd is reported as 0: a mass of 1e-14 one sd away causes it.
NEGLIGIBLE_ERROR = 1e-7


class ExactFacts(NamedTuple):
    """The true return's mean, variance and range. If `unit` is not 0, it divides every return."""

    mean: float
    variance: float
    low: float
    high: float
    unit: float

    @property
    def has_exact_lattice(self) -> bool:
        """Whether there is a `unit` whose multiples are exact in floating point."""
        return self.unit > 0 and self.unit % 2.0**-20 == 0


class Component(NamedTuple):
    """The computed returns of a subset of episodes: sorted `atoms`, and unconditional `masses`.

    The subset's true shortfall function is above the computed one by at most `excess`. It is below
    by at most `deficits` at the atoms, their linear interpolation between, and 0 outside.
    `squared_error` bounds the subset's contribution to the squared 2-Wasserstein distance.
    """

    atoms: Floats
    masses: Floats
    deficits: Floats
    excess: float
    squared_error: float

    @classmethod
    def from_moments(cls, mass: float, mean: float, variance: float) -> Component:
        """Return one atom at the subset's mean."""
        excess = mass * math.sqrt(variance) / 2
        return cls(np.array([mean]), np.array([mass], float), np.zeros(1), excess, mass * variance)


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """The exact `facts` of a return, and the `Component` of all its episodes."""

    facts: ExactFacts
    total: Component

    def __repr__(self) -> str:
        return f"Certificate({self.facts}, error={self.error:.3g})"

    @classmethod
    def combine(cls, facts: ExactFacts, components: list[Component]) -> Certificate:
        """Sum the components of a partition of the episodes."""
        components = [each for each in components if each.atoms.size]
        squared_error = sum(each.squared_error for each in components)
        excess = sum(each.excess for each in components)
        values = np.concatenate([each.atoms for each in components])
        deficits = np.sum([_interpolate_deficits(each, values) for each in components], axis=0)
        if facts.unit and squared_error <= NEGLIGIBLE_ERROR**2 * facts.variance:
            # Rounding has moved some atoms off the lattice, and some stand for negligible tails.
            rounded = np.rint(values / facts.unit) * facts.unit
            is_moved = np.abs(rounded - values) > ROUNDING * np.abs(values)
            if not facts.has_exact_lattice:
                rounded = np.where(is_moved, rounded, values)
            moves = np.abs(rounded - values) * is_moved
            slack = np.concatenate([each.masses for each in components]) @ moves
            values, excess, deficits = rounded, excess + slack, deficits + slack
        atoms, first_indices, inverse, _ = np.unique_all(values)
        masses = np.bincount(inverse, np.concatenate([each.masses for each in components]))
        return cls(facts, Component(atoms, masses, deficits[first_indices], excess, squared_error))

    @property
    def error(self) -> float:
        """A bound on the 2-Wasserstein distance between the computed and the true return."""
        is_exact = self.total.squared_error <= NEGLIGIBLE_ERROR**2 * self.facts.variance
        return 0.0 if is_exact else math.sqrt(self.total.squared_error)

    def negate(self) -> Certificate:
        """Return the certificate of -Z. Its shortfall function has the same errors, mirrored."""
        (mean, variance, low, high, unit), (atoms, masses, deficits, *errors) = (
            self.facts,
            self.total,
        )
        return Certificate(
            ExactFacts(0 - mean, variance, 0 - high, 0 - low, unit),
            Component(0 - atoms[::-1], masses[::-1], deficits[::-1], *errors),
        )

    def bound_objective(self, alpha: float) -> tuple[Floats, Floats, Floats]:
        """Return the atoms b less the mean, and lower and upper bounds on b - L(b)/α at them."""
        atoms, masses, deficits, excess, _ = self.total
        shortfalls = np.append(0, np.cumsum(masses.cumsum()[:-1] * np.diff(atoms)))
        centred = atoms - self.facts.mean
        objective = centred - shortfalls / alpha
        return centred, objective - excess / alpha, objective + deficits / alpha


def _interpolate_deficits(component: Component, points: Floats) -> Floats:
    return np.interp(points, component.atoms, component.deficits, left=0, right=0)


class CertifiedDistribution(ReturnDistribution):
    """A `ReturnDistribution` with an exact mean and variance, and bounds on its risk measures.

    `evaluate` creates it. The bounds cover numerical error, not error in the model.

    Parameters
    ----------
    certificate : Certificate
        The atoms and their probabilities, the exact moments, and the error bounds.
    gamma : float
        The discount of the return.
    horizon : int or None
        The maximum number of steps per episode.

    Attributes
    ----------
    atoms, probabilities : ndarray, shape (N,)
        The sorted support, which is not uniform, and the probability of each atom.
    error : float
        An upper bound on the 2-Wasserstein distance to the true distribution.
    certificate : Certificate
        The terms from which the bounds are computed.
    gamma : float
    horizon : int or None

    Examples
    --------
    The return of fair coin flips at ``gamma=0.5`` is uniform on [0, 2].

    >>> from drl_agents import evaluate
    >>> from drl_envs import FiniteMDP
    >>> coin = FiniteMDP.from_outcomes([[[(0.5, 0, 0.0, False), (0.5, 0, 1.0, False)]]])
    >>> returns = evaluate(coin, [0], gamma=0.5).start
    >>> low, high = returns.cvar_bounds(0.25)
    >>> low <= 0.25 <= high, high - low < 0.01
    (True, True)
    """

    def __init__(self, certificate: Certificate, gamma: float, horizon: int | None) -> None:
        atoms, masses, *_ = certificate.total
        super().__init__(atoms[masses > 0], masses[masses > 0])
        self.certificate, self.gamma, self.horizon = certificate, gamma, horizon

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, {format_setting(self.gamma, self.horizon)})"

    def __neg__(self) -> Self:
        result = super().__neg__()
        result.certificate = self.certificate.negate()
        return result

    @property
    def error(self) -> float:
        """A bound on the 2-Wasserstein distance to the true distribution; 0 if exact."""
        return self.certificate.error

    def mean(self) -> float:
        """Return the exact E Z, not the mean of the discretised distribution."""
        return self.certificate.facts.mean

    def variance(self) -> float:
        """Return the exact Var Z, not the variance of the discretised distribution."""
        return self.certificate.facts.variance

    def cvar_bounds(
        self, alpha: float, tail: Literal["lower", "upper"] = "lower"
    ) -> tuple[float, float]:
        """Return an interval that is guaranteed to contain the true CVaR.

        Parameters
        ----------
        alpha : float
            The probability of the tail, in (0, 1].
        tail : {"lower", "upper"}, default "lower"
            Whether to average the lowest or the highest returns.

        Returns
        -------
        low, high : float
            The bounds, in units of return.

        Raises
        ------
        ValueError
            If `alpha` or `tail` is invalid.
        """
        estimate, sign = self.cvar(alpha, tail), 1 if tail == "lower" else -1
        # The upper tail of Z is the lower tail of -Z.
        certificate = self.certificate if sign > 0 else self.certificate.negate()
        _, lower, upper = certificate.bound_objective(alpha)
        mean, _, minimum, *_ = certificate.facts
        low = max(mean + max(lower.max(), -self.std() * math.sqrt(1 / alpha - 1)), minimum)
        return self._widen(sign * low, sign * (mean + min(upper.max(), 0)), estimate)

    def value_at_risk_bounds(self, alpha: float) -> tuple[float, float]:
        """Return an interval that is guaranteed to contain the true VaR.

        Parameters
        ----------
        alpha : float
            The quantile level, in (0, 1].

        Returns
        -------
        low, high : float
            The bounds, in units of return.

        Raises
        ------
        ValueError
            If `alpha` is outside (0, 1].
        """
        estimate = self.value_at_risk(alpha)
        mean, _, minimum, maximum, unit = self.certificate.facts
        low = high = estimate
        if self.certificate.total.excess or self.certificate.total.deficits.any():
            low, high = self._bound_maximiser(alpha * (1 - LEVEL_TOLERANCE))
            low, high = max(mean + low, minimum), min(mean + high, maximum)
            high = maximum if alpha == 1 else high
        low, high = self._widen(low, high, estimate)
        if self.certificate.facts.has_exact_lattice and self.error == 0:
            return float(np.ceil(low / unit) * unit), float(np.floor(high / unit) * unit)
        return low, high

    def _bound_maximiser(self, alpha: float) -> tuple[float, float]:
        """Return the range of b, less the mean, where b - L(b)/α may attain its maximum."""
        points, lower, upper = self.certificate.bound_objective(alpha)
        best = lower.argmax()
        level = lower[best] - 2.0**-48 * (abs(lower[best]) + abs(points[best]) + self.std())
        first, last = np.flatnonzero(upper >= level)[[0, -1]]
        # Beyond the atoms, L(b) ≥ 0 and L(b) ≥ b - E Z.
        low, high = level, -level * alpha / (1 - alpha)
        if first > 0:
            low = np.interp(level, upper[[first - 1, first]], points[[first - 1, first]])
        if last + 1 < points.size:
            high = np.interp(level, upper[[last + 1, last]], points[[last + 1, last]])
        odds = math.sqrt(1 / alpha - 1)  # Cantelli's inequality
        return max(low, -self.std() * odds), min(high, self.std() / odds)

    def _widen(self, *values: float) -> tuple[float, float]:
        """Return the interval around `values`, with a margin for rounding error."""
        margin = ROUNDING * (abs(self.mean()) + abs(values[-1]) + self.std())
        return float(min(values) - margin), float(max(values) + margin)
