"""The distribution of each pair's recent sample returns, in bounded memory."""

import numpy as np

from drl_agents.core.compression import AtomRows, compress_rows
from drl_envs.arrays import Floats, Ints

# The estimate is over the current epoch and the ones before it, this many in all.
EPOCH_COUNT = 3
BURN_IN_GROWTH = 1.1
# Pairs are compressed in chunks of about this many samples, which fit the CPU cache.
CHUNK_SAMPLES = 2**14


class ReturnSamples:
    """A suffix average of the speedy rule's sample updates D_k, without the projection.

    From a point mass, each unprojected D_k(s, a) = r + γ D_{k-1}(s', a') is a point mass too: one
    sampled return. So the rule can run on scalars, and its mean of the D_k is their histogram.

    Sweeps fall into epochs whose ends grow by `epoch_growth`, and old epochs are dropped. That
    removes every trace of the initial table and of an earlier greedy policy, which would otherwise
    inflate the sd by their distance from the mean. Epochs are short until none of them overlaps the
    rule's burn-in.
    """

    state_names = (
        *("atoms", "masses", "totals", "counts", "buffer"),
        *("buffered_count", "sweep_count", "epoch_end", "burn_in_end"),
    )

    def __init__(self, n_pairs: int, n_atoms: int, epoch_growth: float) -> None:
        self._epoch_growth = epoch_growth
        # Epoch 0 is the current one. Its totals and counts include the buffer.
        self.atoms, self.masses = np.zeros((2, EPOCH_COUNT, n_pairs, n_atoms))
        self.totals, self.counts = np.zeros((2, EPOCH_COUNT, n_pairs))
        self.buffer = np.zeros((2 * n_atoms, n_pairs))
        self.buffered_count, self.sweep_count, self.epoch_end = 0, 0, 1
        self.burn_in_end = 0

    def add_sweep(self, pairs: Ints | slice, returns: Floats, is_burn_in: bool) -> None:
        """Add one return for each of `pairs`, which must include those of the previous call."""
        if is_burn_in:
            self.burn_in_end = self.sweep_count
            self.epoch_end = min(self.epoch_end, int(BURN_IN_GROWTH * self.sweep_count) + 1)
        if self.sweep_count == self.epoch_end:
            self._compress_buffer()
            for array in (self.atoms, self.masses, self.totals, self.counts):
                array[1:], array[0] = array[:-1], 0
            is_clean = self.get_first_sweep() > self.burn_in_end
            growth = self._epoch_growth if is_clean else BURN_IN_GROWTH
            self.epoch_end = int(growth * self.sweep_count) + 1
        elif self.buffered_count == len(self.buffer):
            self._compress_buffer()
        self.buffer[self.buffered_count, pairs] = returns
        self.totals[0, pairs] += returns
        self.counts[0, pairs] += 1
        self.buffered_count += 1
        self.sweep_count += 1

    def get_first_sweep(self) -> int:
        """Return the index of the oldest sweep that is included."""
        return self.sweep_count - int(self.counts.sum(axis=0).max())

    def compute_means(self) -> Floats:
        """Return each pair's mean, (S*A,); 0 if it has no sample."""
        means: Floats = self.totals.sum(axis=0) / np.maximum(self.counts.sum(axis=0), 1)
        return means

    def compute_rows(self, pairs: Ints) -> AtomRows:
        """Return the distributions of `pairs`. One with no sample is a point mass at 0."""
        buffered = self._sort_buffer(pairs)
        atoms = np.hstack([*self.atoms[:, pairs], buffered.atoms])
        masses = np.hstack([*self.masses[:, pairs], buffered.masses])
        masses[:, 0] += ~masses.any(axis=1)
        return AtomRows(atoms, masses / masses.sum(axis=1, keepdims=True))

    def _sort_buffer(self, pairs: Ints) -> AtomRows:
        returns = self.buffer[: self.buffered_count].T[pairs]
        # A pair that was first added since the last compression has only the last columns.
        counts = np.rint(self.counts[0, pairs] - self.masses[0, pairs].sum(axis=1))
        is_sample = np.arange(self.buffered_count, 0, -1) <= counts[:, None]
        returns[~is_sample] = np.finfo(float).min
        returns.sort(axis=1)
        return AtomRows(returns * is_sample, is_sample.astype(np.float64))

    def _compress_buffer(self) -> None:
        sampled_pairs, chunk_size = (
            np.flatnonzero(self.counts[0]),
            CHUNK_SAMPLES // len(self.buffer),
        )
        for start in range(0, sampled_pairs.size, chunk_size):
            pairs = sampled_pairs[start : start + chunk_size]
            buffered = self._sort_buffer(pairs)
            rows = AtomRows(
                np.hstack([self.atoms[0, pairs], buffered.atoms]),
                np.hstack([self.masses[0, pairs], buffered.masses]),
            )
            self.atoms[0, pairs], self.masses[0, pairs] = compress_rows(rows, self.atoms.shape[2])
        self.buffered_count = 0
