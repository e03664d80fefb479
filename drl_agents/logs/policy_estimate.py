"""The result of evaluating one policy on a log."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.estimation.bootstrap import Replicates
from drl_agents.estimation.statistics import STATISTICS
from drl_envs.arrays import Floats

type Method = Literal[
    "observed returns", "model", "model with the step", "importance sampling", "none"
]

# A policy has no intervals if it leaves the log with a higher discounted probability.
MAX_UNSUPPORTED = 0.1
# The intervals of VaR and CVaR need this many episodes in the tail.
MIN_TAIL_EPISODES = 5


@dataclass(frozen=True)
class PolicyEstimate:
    """The `replicates` of a policy's mean, VaR and CVaR.

    Attributes
    ----------
    distribution : ReturnDistribution or None
        The return, without any correction for selection bias; None if the `method` is "none".
    numerical_errors : ndarray, shape (3, 2)
        Certified bounds on each statistic, minus its estimate; NaN if there are none.
    mean_samples : ndarray, shape (replicates,), optional
        Replicates of the mean that assume nothing unobserved, for a paired comparison.
    selection_bias : float
        What was subtracted from the mean.
    notes : tuple of str
        Why figures or intervals are absent.
    """

    method: Method
    replicates: Replicates
    distribution: ReturnDistribution | None
    numerical_errors: Floats
    mean_samples: Floats | None = None
    selection_bias: float = 0.0
    notes: tuple[str, ...] = ()

    @classmethod
    def build_unknown(cls, replicate_count: int, note: str) -> PolicyEstimate:
        """Return an estimate without figures."""
        samples = np.full((replicate_count, len(STATISTICS)), np.nan)
        replicates = Replicates(samples[0], samples, samples)
        return cls("none", replicates, None, np.full((len(STATISTICS), 2), np.nan), notes=(note,))

    def remove_intervals(self, note: str, *, keeps_mean: bool = False) -> PolicyEstimate:
        """Return this estimate without its intervals, and with the reason as a `note`."""
        estimates, lower, upper = self.replicates
        if np.isnan(lower[0, int(keeps_mean) :]).all():
            return self
        factors = np.array([1 if keeps_mean else np.nan, np.nan, np.nan])
        replicates = Replicates(estimates, lower * factors, upper * factors)
        samples = self.mean_samples if keeps_mean else None
        return replace(self, replicates=replicates, mean_samples=samples, notes=(*self.notes, note))

    def require_tail_episodes(self, alpha: float, episode_count: float) -> PolicyEstimate:
        """Remove the intervals of VaR and CVaR if too few episodes lie in the tail."""
        if alpha * episode_count >= MIN_TAIL_EPISODES * (1 - 1e-9):
            return self
        min_count = MIN_TAIL_EPISODES / alpha
        note = f"no intervals for VaR and CVaR, which need {min_count:,.0f} effective episodes."
        return self.remove_intervals(note, keeps_mean=True)

    def subtract_bias(self, bias: float) -> PolicyEstimate:
        """Lower the estimates and lower limits by a selection bias that is known for the mean."""
        estimates, lower, upper = self.replicates
        replicates = Replicates(estimates - bias, lower - bias, upper)
        return replace(self, replicates=replicates, selection_bias=bias)

    def compute_gain(self, baseline: PolicyEstimate) -> Replicates:
        """Return the replicates of this estimate minus `baseline`."""
        estimates, lower, upper = baseline.replicates
        if baseline.mean_samples is not None:
            lower, upper = (np.c_[baseline.mean_samples, each[:, 1:]] for each in (lower, upper))
        if self.selection_bias:
            # The error of a tail's correction is unpaired, and large beside the paired one.
            lower, upper = (np.c_[each[:, 0], each[::-1, 1:]] for each in (lower, upper))
        return self.replicates.subtract(Replicates(estimates, lower, upper))
