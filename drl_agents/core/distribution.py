"""A return distribution with finite support, and its risk measures."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.optimize import minimize_scalar

from drl_agents.core.distances import cramer_distance, wasserstein_distance
from drl_envs.arrays import Floats, Ints, Seed
from drl_envs.checks import check_count, check_finite, check_number, check_probabilities

# The relative tolerance of the comparison F(z) ≥ α: in floating point, 0.1 + 0.7 < 0.8.
LEVEL_TOLERANCE = 1e-10


class ReturnDistribution:
    """The distribution of a return Z with finite support.

    Parameters
    ----------
    atoms : array_like, shape (M,)
        The possible returns, in any order. Duplicates are merged.
    probabilities : array_like, shape (M,)
        The probability of each return.
    is_cost : bool, default False
        Whether the atoms are costs, as those of ``-Z`` are. The worst tail, which plots mark and
        objectives measure, is then the upper one. No method depends on it.

    Attributes
    ----------
    atoms : ndarray, shape (N,)
        The distinct returns in increasing order. Read-only.
    probabilities : ndarray, shape (N,)
        The probability of each atom. Read-only.
    is_cost : bool

    Raises
    ------
    ValueError
        If an entry is not finite, the shapes differ, or `probabilities` has a negative entry or
        does not sum to 1.

    Examples
    --------
    >>> returns = ReturnDistribution([10, -4, 2], [0.5, 0.25, 0.25])
    >>> returns.mean(), returns.value_at_risk(0.5), returns.cvar(0.5)
    (4.5, 2.0, -1.0)
    >>> returns.cdf(0)
    0.25
    >>> (-returns).cvar(0.5, tail="upper")
    1.0
    """

    is_cost = False

    def __init__(
        self, atoms: ArrayLike, probabilities: ArrayLike, *, is_cost: bool = False
    ) -> None:
        self.is_cost = bool(is_cost)
        values = check_finite("atoms", atoms)
        mass = check_probabilities("probabilities", probabilities)
        if values.ndim != 1 or values.shape != mass.shape:
            raise ValueError(
                "atoms and probabilities must both have shape (N,), "
                f"not {values.shape} and {mass.shape}"
            )
        distinct_values, indices = np.unique(values, return_inverse=True)
        self.atoms: Floats = distinct_values
        self.probabilities: Floats = np.bincount(indices, weights=mass).astype(np.float64)
        self.atoms.flags.writeable = self.probabilities.flags.writeable = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Copied and unpickled arrays are writeable.
        self.atoms.flags.writeable = self.probabilities.flags.writeable = False

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(mean={self.mean():.6g}, std={self.std():.6g}, "
            f"n_atoms={self.atoms.size}{', is_cost=True' * self.is_cost})"
        )

    def __neg__(self) -> Self:
        """Return the distribution of the cost -Z; or that of the return, if this is of a cost."""
        result = copy.copy(self)
        atoms, probabilities = 0 - self.atoms[::-1], self.probabilities[::-1].copy()
        result.__setstate__(
            {"atoms": atoms, "probabilities": probabilities, "is_cost": not self.is_cost}
        )
        return result

    def mean(self) -> float:
        """Return the mean, E Z = Σᵢ pᵢ zᵢ."""
        return float(self.probabilities @ self.atoms)

    def variance(self) -> float:
        """Return the variance, Var Z = Σᵢ pᵢ (zᵢ - E Z)²."""
        return float(self.probabilities @ (self.atoms - self.mean()) ** 2)

    def std(self) -> float:
        """Return the standard deviation, √Var Z."""
        return math.sqrt(self.variance())

    def mean_variance(self, lam: float) -> float:
        """Compute the mean-variance criterion, E Z - λ Var Z.

        Parameters
        ----------
        lam : float
            The weight λ of the variance.

        Returns
        -------
        float

        Raises
        ------
        ValueError
            If `lam` is not finite.
        """
        return self.mean() - check_number("lam", lam) * self.variance()

    @overload
    def cdf(self, z: float) -> float: ...
    @overload
    def cdf(self, z: ArrayLike) -> Floats | float: ...
    def cdf(self, z: ArrayLike) -> Floats | float:
        """Evaluate the cumulative distribution function, P(Z ≤ z).

        Parameters
        ----------
        z : float or array_like
            The thresholds, which may be infinite.

        Returns
        -------
        float or ndarray
            The probabilities, in the shape of `z`.

        Raises
        ------
        ValueError
            If `z` contains NaN.
        """
        points = np.asarray(z, dtype=np.float64)
        if np.isnan(points).any():
            raise ValueError("z must not be NaN")
        levels = np.append(0, self._compute_cdf_levels())[
            np.searchsorted(self.atoms, points, side="right")
        ]
        return levels if points.ndim else float(levels)

    def value_at_risk(self, alpha: float) -> float:
        """Compute the value at risk, the α-quantile min {z : P(Z ≤ z) ≥ α}.

        Parameters
        ----------
        alpha : float
            The level α, in (0, 1].

        Returns
        -------
        float

        Raises
        ------
        ValueError
            If `alpha` is not in (0, 1].
        """
        alpha = check_number("alpha", alpha, 0, 1, "(]")
        if alpha == 1:
            return float(self.atoms[self.probabilities > 0][-1])
        return float(
            self.atoms[np.searchsorted(self._compute_cdf_levels(), alpha * (1 - LEVEL_TOLERANCE))]
        )

    def cvar(self, alpha: float, tail: Literal["lower", "upper"] = "lower") -> float:
        """Compute the conditional value at risk, the mean of a tail of probability α.

        For the lower tail this is (1 / α) ∫₀^α F⁻¹(τ) dτ. The atom on the boundary is split, so
        that the tail's probability is exactly α.

        Parameters
        ----------
        alpha : float
            The probability α of the tail, in (0, 1].
        tail : {"lower", "upper"}, default "lower"
            Whether to average the lowest or the highest returns.

        Returns
        -------
        float

        Raises
        ------
        ValueError
            If `alpha` is not in (0, 1], or `tail` is neither option.
        """
        alpha = check_number("alpha", alpha, 0, 1, "(]")
        if tail not in ("lower", "upper"):
            raise ValueError(f'tail must be "lower" or "upper", not {tail!r}')
        order = slice(None, None, 1 if tail == "lower" else -1)
        tail_mass = np.diff(np.minimum(np.cumsum(self.probabilities[order]), alpha), prepend=0)
        return float(tail_mass / tail_mass.sum() @ self.atoms[order])

    def entropic_risk(self, beta: float) -> float:
        """Compute the entropic risk, -log(E exp(-βZ))/β: the certainty equivalent of Z.

        Parameters
        ----------
        beta : float
            The risk aversion β ≥ 0, per unit of return. 0 gives the mean.

        Returns
        -------
        float

        Raises
        ------
        ValueError
            If `beta` is negative or not finite.
        """
        if check_number("beta", beta, low=0) == 0:
            return self.mean()
        is_possible = self.probabilities > 0
        atoms, masses = self.atoms[is_possible, None], self.probabilities[is_possible]
        return compute_entropic_risks(atoms, masses, np.array([0, masses.size]), beta).item()

    def evar(self, alpha: float) -> float:
        """Compute the entropic value at risk, the supremum over β of entropic risk + log(α)/β.

        It is the tightest bound on VaR that Chernoff's inequality gives, and is at most CVaR.

        Parameters
        ----------
        alpha : float
            The level α, in (0, 1]. 1 gives the mean.

        Returns
        -------
        float

        Raises
        ------
        ValueError
            If `alpha` is not in (0, 1].
        """
        alpha = check_number("alpha", alpha, 0, 1, "(]")
        lowest = np.flatnonzero(self.probabilities)[0]
        width = self.probabilities @ (self.atoms - self.atoms[lowest])
        if alpha == 1:
            return self.mean()
        if self.probabilities[lowest] >= alpha or width == 0:
            return float(self.atoms[lowest])
        # In z = 1/β the function is concave, and beyond this limit it is below the lowest atom.
        limit = -width / math.log(alpha)
        result = minimize_scalar(
            lambda z: -self.entropic_risk(1 / z) - z * math.log(alpha),
            bounds=(0, limit),
            method="bounded",
            options={"xatol": 1e-13 * limit},
        )
        return max(-float(result.fun), float(self.atoms[lowest]))

    def sample(self, n: int, rng: Seed = None) -> Floats:
        """Draw independent returns.

        Parameters
        ----------
        n : int
            The number of samples.
        rng : int or numpy.random.Generator, optional
            A seed or a generator. By default the samples are not reproducible.

        Returns
        -------
        ndarray, shape (n,)

        Raises
        ------
        ValueError
            If `n` is negative.
        """
        size = check_count("n", n, minimum=0)
        return np.random.default_rng(rng).choice(self.atoms, size, p=self.probabilities)

    def cramer_distance(self, other: ReturnDistribution) -> float:
        """Compute the Cramér distance √∫ (F(z) - F_other(z))² dz.

        Parameters
        ----------
        other : ReturnDistribution
            A distribution on any support.

        Returns
        -------
        float

        Raises
        ------
        TypeError
            If `other` is not a `ReturnDistribution`.
        """
        return float(cramer_distance(*self._align_supports(other)))

    def wasserstein_distance(self, other: ReturnDistribution) -> float:
        """Compute the 1-Wasserstein distance ``∫ |F(z) - F_other(z)| dz``.

        Parameters
        ----------
        other : ReturnDistribution
            A distribution on any support.

        Returns
        -------
        float

        Raises
        ------
        TypeError
            If `other` is not a `ReturnDistribution`.
        """
        return float(wasserstein_distance(*self._align_supports(other)))

    def _compute_cdf_levels(self) -> Floats:
        """Return the CDF at each atom, shape (N,), normalised to end at exactly 1."""
        levels = np.cumsum(self.probabilities)
        normalised: Floats = levels / levels[-1]
        return normalised

    def _align_supports(self, other: ReturnDistribution) -> tuple[Floats, Floats, Floats]:
        """Return both probability vectors on the union of the supports, and that union."""
        if not isinstance(other, ReturnDistribution):
            raise TypeError(f"other must be a ReturnDistribution, not {type(other).__name__}")
        atoms = np.union1d(self.atoms, other.atoms)
        p, q = np.zeros((2, atoms.size))
        p[np.searchsorted(atoms, self.atoms)] = self.probabilities
        q[np.searchsorted(atoms, other.atoms)] = other.probabilities
        return p, q, atoms


def mix_distributions(
    components: Sequence[ReturnDistribution], weights: Floats
) -> ReturnDistribution:
    """Return the mixture of `components`, with `weights` that sum to 1."""
    return ReturnDistribution(
        np.concatenate([Z.atoms for Z in components]),
        np.concatenate([w * Z.probabilities for w, Z in zip(weights, components, strict=True)]),
    )


def compute_entropic_risks(
    returns: Floats, probabilities: Floats, offsets: Ints, betas: Floats | float
) -> Floats:
    """Return -log(E exp(-βZ))/β for the rows ``offsets[i]:offsets[i + 1]`` of `returns` (n, K).

    `probabilities` (n,) are positive, and `betas` (K,) has one entry per column.
    """
    starts, weights = offsets[:-1], probabilities[:, None]
    minima = np.minimum.reduceat(returns, starts)
    exponents = betas * (minima.repeat(np.diff(offsets), axis=0) - returns)
    logs = np.log(np.add.reduceat(weights * np.exp(exponents), starts))
    if (is_small := (exponents > -1e-3).all(axis=0)).any():
        # A small β would amplify the rounding error of exponentials near 1.
        sums = np.add.reduceat(weights * np.expm1(exponents[:, is_small]), starts)
        logs[:, is_small] = np.log1p(sums)
    risks: Floats = minima - logs / betas
    return risks
