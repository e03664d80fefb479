"""The variance of each pair's samples, for pairs that may have only a few."""

from typing import NamedTuple

import numpy as np

from drl_agents.planning.chain import Chain
from drl_envs.arrays import Floats

# The pooled variance counts as this many degrees of freedom in the variance of a pair. Beyond
# `FEW_SAMPLES` they decrease, because pairs can differ in variance by orders of magnitude.
PRIOR_DEGREES, FEW_SAMPLES = 4, 5


class PairVariances(NamedTuple):
    """The `means` (S, A) and variances of a quantity, over each pair's `visits` (S, A).

    Attributes
    ----------
    sums_of_squares : ndarray, shape (S, A)
        The sum of the squared deviations from the pair's mean.
    pooled : ndarray, shape (S, A)
        The mean sample variance of the pairs of the same state or, if that is larger, of the same
        action. In a state, the mean of all pairs counts as one more pair.
    """

    means: Floats
    visits: Floats
    sums_of_squares: Floats
    pooled: Floats

    @property
    def standard_errors(self) -> Floats:
        """The standard error of each mean, with a variance that is shrunk to the pooled one."""
        counts = np.maximum(self.visits, 1)
        degrees = PRIOR_DEGREES * np.minimum(FEW_SAMPLES / counts, 1) ** 2
        sums = self.sums_of_squares + degrees * self.pooled
        errors: Floats = np.sqrt(sums / (counts - 1 + degrees) / counts) * (self.visits > 0)
        return errors

    @property
    def residual_errors(self) -> Floats:
        """The part of `standard_errors` that resampling, with its variance SS / n², omits."""
        resampled_variances = self.sums_of_squares / np.maximum(self.visits, 1) ** 2
        return np.sqrt(np.maximum(self.standard_errors**2 - resampled_variances, 0))

    @property
    def cautious_errors(self) -> Floats:
        """The standard errors with the pooled variance as a floor, since a maximum over pairs
        would select those whose samples happen to agree."""
        return np.maximum(self.standard_errors, np.sqrt(self.pooled / np.maximum(self.visits, 1)))


def estimate_pair_variances(pairs: Chain, values: Floats, visits: Floats) -> PairVariances:
    """Summarise `values` (outcomes,) for each row of `pairs`."""
    means = pairs.compute_expectations(values)
    mean_squares = pairs.compute_expectations((values - means.repeat(pairs.counts)) ** 2)
    sums_of_squares = mean_squares.reshape(visits.shape) * visits
    has_variance = visits >= 2
    variances = has_variance * sums_of_squares / np.maximum(visits - 1, 1)
    overall_variance = variances.sum() / max(int(has_variance.sum()), 1)
    pooled = (variances.sum(axis=1) + overall_variance) / (has_variance.sum(axis=1) + 1)
    pooled = np.maximum(pooled[:, None], variances.sum(0) / np.maximum(has_variance.sum(0), 1))
    return PairVariances(means.reshape(visits.shape), visits, sums_of_squares, pooled)
