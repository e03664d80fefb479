"""Sampled outcomes grouped by state-action pair, which TD applies in one update."""

from typing import NamedTuple, Self

import numpy as np

from drl_agents.numerics.runs import find_runs
from drl_envs.arrays import Floats, Ints


class OutcomeBatch(NamedTuple):
    """The distinct outcomes of each of n distinct `pairs`, which were sampled `visits` times.

    The other fields have one entry per outcome, and those of a pair begin at its entry of `starts`.
    `fractions` sum to 1 over a pair. An outcome that does not continue has the next pair -1.
    """

    pairs: Ints
    visits: Ints
    starts: Ints
    owners: Ints  # The index into `pairs`.
    fractions: Floats
    next_pairs: Ints
    rewards: Floats

    @classmethod
    def from_samples(cls, pairs: Ints, next_pairs: Ints, rewards: Floats, n_pairs: int) -> Self:
        """Group samples that are in any order."""
        # NumPy orders complex numbers lexicographically, so one sort finds the distinct outcomes.
        keys = np.sort(pairs * (n_pairs + 1) + next_pairs + 1 + 1j * rewards)
        firsts, counts = find_runs(keys)
        keys = keys.take(firsts)
        pairs, shifted_next_pairs = np.divmod(keys.real.astype(np.intp), n_pairs + 1)
        return cls.from_counts(pairs, shifted_next_pairs - 1, keys.imag.copy(), counts)

    @classmethod
    def from_counts(cls, pairs: Ints, next_pairs: Ints, rewards: Floats, counts: Ints) -> Self:
        """Group outcomes that are sorted by pair, and were each sampled `counts` times."""
        starts, sizes = find_runs(pairs)
        owners = np.arange(starts.size).repeat(sizes)
        visits = np.bincount(owners, counts).astype(np.intp)
        fractions = counts / visits.take(owners)
        return cls(pairs.take(starts), visits, starts, owners, fractions, next_pairs, rewards)

    def average_outcomes(self, values: Floats) -> Floats:
        """Return each pair's mean of `values`, which has one entry per outcome."""
        return np.asarray(np.bincount(self.owners, self.fractions * values), dtype=np.float64)

    def average_successors(self, values: Floats) -> Floats:
        """Return each pair's mean of `values` (S*A,) at its next pairs, or of 0 for none."""
        return self.average_outcomes(values.take(self.next_pairs) * (self.next_pairs >= 0))
