"""A TD table in which each pair has its own atoms."""

import numpy as np

from drl_agents.core.compression import AtomRows, compress_rows
from drl_agents.core.outcome_batch import OutcomeBatch
from drl_envs.arrays import Floats, Ints

# Pairs are updated in chunks of about this many atoms, which fit the CPU cache.
CHUNK_ATOMS = 2**15


class AtomTable:
    """Equation (2.3) with `compress_rows` in place of the projection, from a point mass at 0."""

    state_names = ("atoms", "masses")

    def __init__(self, n_pairs: int, n_atoms: int, gamma: float) -> None:
        self._gamma = gamma
        self.atoms, self.masses = np.zeros((2, n_pairs, n_atoms))
        self.masses[:, 0] = 1

    def compute_rows(self, pairs: Ints) -> AtomRows:
        """Return the distributions of `pairs`."""
        return AtomRows(self.atoms[pairs], self.masses[pairs])

    def update_pairs(self, batch: OutcomeBatch, step_sizes: Floats) -> None:
        """η ← (1 - α) η + α T η for the pairs of `batch`, with all targets from the old table."""
        n_pairs, n_atoms = batch.pairs.size, self.atoms.shape[1]
        # Each pair mixes its own row, followed by one row per outcome.
        own_rows = batch.starts + np.arange(n_pairs)
        outcome_rows = np.arange(batch.owners.size) + batch.owners + 1
        sources, owners = np.empty((2, n_pairs + outcome_rows.size), np.intp)
        weights, shifts, scales = np.zeros((3, sources.size, 1))
        sources[own_rows], sources[outcome_rows] = batch.pairs, batch.next_pairs
        owners[own_rows], owners[outcome_rows] = np.arange(n_pairs), batch.owners
        weights[own_rows, 0], scales[own_rows] = 1 - step_sizes, 1
        weights[outcome_rows, 0] = step_sizes.take(batch.owners) * batch.fractions
        shifts[outcome_rows, 0], scales[outcome_rows] = batch.rewards, self._gamma

        results = AtomRows(*np.empty((2, n_pairs, n_atoms)))
        firsts = np.unique(owners[:: max(1, CHUNK_ATOMS // n_atoms)]).tolist()
        row_bounds = np.append(own_rows, sources.size)
        for first, last in zip(firsts, [*firsts[1:], n_pairs], strict=True):
            rows = slice(row_bounds[first], row_bounds[last])
            atoms, masses = self.atoms[sources[rows]], self.masses[sources[rows]]
            is_terminal = sources[rows] < 0
            atoms[is_terminal], masses[is_terminal] = 0, np.arange(n_atoms) == 0
            mixture = AtomRows(shifts[rows] + scales[rows] * atoms, weights[rows] * masses)
            results.atoms[first:last], results.masses[first:last] = compress_rows(
                mixture, n_atoms, owners[rows] - first
            )
        self.atoms[batch.pairs], self.masses[batch.pairs] = results
