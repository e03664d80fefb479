"""Quantile temporal-difference learning (Bellemare, Dabney and Rowland 2023, section 6.4)."""

import numpy as np

from drl_agents.core.compression import AtomRows
from drl_agents.core.outcome_batch import OutcomeBatch
from drl_envs.arrays import Floats, Ints


class QuantileTable:
    """θᵢ ← θᵢ + α cᵢ (τᵢ - P(r + γθ' < θᵢ)), at the N levels τᵢ = (i + ½) / N.

    The textbook has cᵢ = 1, which suits one scale of rewards. Here cᵢ is in the return's units: the
    slope of the pair's quantile function, which makes the update a Newton step, plus its recent
    distance from its targets, which spreads a point mass. Neither moves the fixed point.
    """

    state_names = ("quantiles", "distances")

    def __init__(self, n_pairs: int, n_quantiles: int, gamma: float) -> None:
        self._gamma, self._levels = gamma, (np.arange(n_quantiles) + 0.5) / n_quantiles
        self.quantiles, self.distances = np.zeros((n_pairs, n_quantiles)), np.zeros(n_pairs)

    def compute_rows(self, pairs: Ints) -> AtomRows:
        """Return the distributions of `pairs`."""
        quantiles = self.quantiles[pairs]
        return AtomRows(quantiles, np.full(quantiles.shape, 1 / self._levels.size))

    def update_pairs(self, batch: OutcomeBatch, step_sizes: Floats, shifts: Floats) -> None:
        """Update the pairs of `batch` from the old table, after moving them by `shifts` (n,)."""
        discounts = self._gamma * (batch.next_pairs >= 0)[:, None]
        targets = batch.rewards[:, None] + discounts * self.quantiles.take(batch.next_pairs, axis=0)
        rows = self.quantiles.take(batch.pairs, axis=0) + shifts[:, None]
        own_rows = rows.take(batch.owners, axis=0)
        cdfs = _interpolate_cdfs(targets, own_rows)
        below = np.add.reduceat(batch.fractions[:, None] * cdfs, batch.starts)
        distances = self.distances.take(batch.pairs)
        new_distances = batch.average_outcomes(np.abs(targets - own_rows).mean(axis=1))
        # A scale that depended on this batch would bias the update, unless there is no other.
        scales = np.where(step_sizes < 1, distances, new_distances)[:, None]
        scales = scales + np.gradient(rows, axis=1) * rows.shape[1]
        updated = rows + step_sizes[:, None] * scales * (self._levels - below)
        # A quantile of a mixture lies between those of its components.
        lows = np.minimum(rows, np.minimum.reduceat(targets, batch.starts))
        highs = np.maximum(rows, np.maximum.reduceat(targets, batch.starts))
        self.quantiles[batch.pairs] = np.sort(updated.clip(lows, highs), axis=1)
        self.distances[batch.pairs] = distances + step_sizes * (new_distances - distances)


def _interpolate_cdfs(quantiles: Floats, thresholds: Floats) -> Floats:
    """Return the piecewise linear CDF of each row's `quantiles` at its `thresholds`; both sorted.

    With the step function, each backup rounds the levels the same way, and over a long episode the
    lowest quantiles drift to the worst possible return.
    """
    row_count, width = quantiles.shape
    # A stable sort merges the two runs, and puts a threshold before an equal quantile.
    order = np.hstack([thresholds, quantiles]).argsort(axis=1, kind="stable")
    counts = (order < width).nonzero()[1].reshape(-1, width) - np.arange(width)
    knots = np.pad(quantiles, ((0, 0), (1, 1)), mode="reflect", reflect_type="odd")
    indices = counts + (width + 2) * np.arange(row_count)[:, None]
    lows, highs = knots.take(indices), knots.take(indices + 1)
    fractions = np.where(counts > 0, np.inf, -np.inf)
    np.divide(thresholds - lows, highs - lows, out=fractions, where=highs > lows)
    levels: Floats = ((counts + fractions - 0.5) / width).clip(0, 1)
    return levels
