"""The mean, VaR and CVaR of a return, as functions of three expectations.

The expectations are E Z, P(Z ≤ threshold) for a threshold beside VaR, and E(VaR - Z)⁺. They are
linear in the distribution, so their sampling errors are simple to compute.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from drl_agents.core.distribution import LEVEL_TOLERANCE, ReturnDistribution
from drl_envs.arrays import Floats

STATISTICS = ("mean", "VaR", "CVaR")
# CVaR is computed for this many distortions of a distribution, and interpolated between them.
DISTORTION_COUNT = 33


class RiskStatistics:
    """The `STATISTICS` of `distribution` at the level `alpha`, and those of nearby distributions.

    `mean` replaces the distribution's own, if that is less exact.
    """

    def __init__(
        self, distribution: ReturnDistribution, alpha: float, mean: float | None = None
    ) -> None:
        self.distribution, self.alpha = distribution, alpha
        self.value_at_risk = distribution.value_at_risk(alpha)
        mean = distribution.mean() if mean is None else mean
        self.estimates = np.array([mean, self.value_at_risk, distribution.cvar(alpha)])
        self._atoms = distribution.atoms[distribution.probabilities > 0]
        # The CDF between adjacent atoms, on the probit scale.
        levels = np.asarray(distribution.cdf(self._atoms[:-1]))
        self._probits = ndtri(levels.clip(1e-15, 1 - 1e-15))
        self._alpha_probit = ndtri(min(alpha * (1 - LEVEL_TOLERANCE), 1 - 1e-9))
        self.threshold, self._threshold_probit = self.value_at_risk, 0.0
        if self._probits.size:
            gap = np.abs(self._probits - self._alpha_probit).argmin()
            self.threshold = float(self._atoms[gap : gap + 2].mean())
            self._threshold_probit = self._probits[gap]

    @property
    def local_spread(self) -> float:
        """The slope of the quantile function at `threshold`; for a normal return, its sd."""
        probits = self._threshold_probit + np.array([-0.25, 0.25])
        low, high = self._atoms[self._probits.searchsorted(probits)]
        return float(2 * (high - low))

    def evaluate_functions(self, returns: Floats) -> Floats:
        """Return the three functions g(z) whose expectations are tracked, (3, *returns.shape)."""
        shortfalls = np.maximum(self.value_at_risk - returns, 0)
        return np.stack((returns, returns <= self.threshold, shortfalls))

    def apply_changes(self, changes: Floats) -> Floats:
        """Return the `STATISTICS` (n, 3) after `changes` (n, 3) of the three expectations.

        The change of probability shifts the whole CDF on the probit scale, which is exact for a
        shifted normal return, and keeps VaR on an atom. CVaR follows that distortion to second
        order, and the shortfall to first order: CVaR = VaR - E(VaR - Z)⁺ / α.
        """
        statistics = self.estimates + changes[:, :1]
        if not self._probits.size:
            return statistics
        shifts = changes[:, 1] / _compute_normal_density(self._threshold_probit)
        statistics[:, 1] = self._atoms[self._probits.searchsorted(self._alpha_probit - shifts)]
        cvars = self.estimates[2] - changes[:, 2] / self.alpha + self._compute_curvature(shifts)
        statistics[:, 2] = cvars.clip(self._atoms[0], statistics[:, 1])
        return statistics

    def _compute_curvature(self, shifts: Floats) -> Floats:
        """Return the nonlinear part of the change of CVaR under each probit shift."""
        grid = np.union1d(np.linspace(shifts.min(), shifts.max(), DISTORTION_COUNT), 0)
        # CVaR = max z - ∫ min(F / α, 1) dz, where only the atoms up to the highest VaR vary.
        count = self._probits.searchsorted(self._alpha_probit - grid[0])
        probits, gaps = self._probits[:count], np.diff(self._atoms[: count + 1])
        cvars = -np.minimum(ndtr(probits + grid[:, None]) / self.alpha, 1) @ gaps
        slope = -(_compute_normal_density(probits) * (probits < self._alpha_probit)) @ gaps
        nonlinear_parts = cvars - cvars[grid == 0] - slope / self.alpha * grid
        return np.asarray(np.interp(shifts, grid, nonlinear_parts))


def _compute_normal_density(x: Floats | float) -> Floats:
    return np.asarray(np.exp(-np.square(x) / 2) / np.sqrt(2 * np.pi))
