"""The representations of a pair's return: a categorical distribution, or only its mean.

A table has one row per pair, ``(S*A, N)``, so the rules are independent of the representation.
"""

from dataclasses import dataclass

import numpy as np

from drl_agents.core.backup import PreparedBackup, compute_backup
from drl_agents.core.projection import ProjectionBuffer, project
from drl_envs.arrays import Bools, Floats, Ints

# A prepared backup may take the memory of this many tables, or of this many floats if more.
PREPARED_TABLES, PREPARED_ENTRIES = 3, 2**18


@dataclass
class CategoricalRepresentation:
    """Rows are probabilities of `atoms`."""

    gamma: float
    atoms: Floats
    _buffer: ProjectionBuffer | None = None

    def compute_means(self, table: Floats) -> Floats:
        # Unlike a matrix product, this rounds the same with any number of threads.
        means: Floats = np.vecdot(table, self.atoms)
        return means

    def build_point_mass(self, value: float) -> Floats:
        """Return the row (N,) of a deterministic return."""
        return project([value], [1], self.atoms)

    def back_up_outcomes(
        self, table: Floats, sources: Ints, rewards: Floats, terminated: Bools
    ) -> Floats:
        # Every sweep has as many outcomes as the previous one, so the buffers are reused.
        if self._buffer is None or self._buffer.n_rows != sources.size:
            self._buffer = ProjectionBuffer(sources.size, self.atoms.size, self.atoms.size)
        return compute_backup(
            table, sources, rewards, terminated, self.gamma, self.atoms, self._buffer
        )

    def prepare_backup(
        self, sources: Ints, rewards: Floats, terminated: Bools, n_pairs: int
    ) -> PreparedBackup | None:
        """Prepare the backup of all these outcomes, unless it would take too much memory."""
        max_entries = max(PREPARED_TABLES * n_pairs * self.atoms.size, PREPARED_ENTRIES)
        if PreparedBackup.estimate_entry_count(sources, rewards, self.atoms.size) > max_entries:
            return None
        return PreparedBackup(self.atoms, self.gamma, sources, rewards, terminated)


@dataclass(frozen=True)
class ScalarRepresentation:
    """Rows hold one number, the mean."""

    gamma: float

    def compute_means(self, table: Floats) -> Floats:
        return table[:, 0]

    def build_point_mass(self, value: float) -> Floats:
        return np.array([value], dtype=np.float64)

    def back_up_outcomes(
        self, table: Floats, sources: Ints, rewards: Floats, terminated: Bools
    ) -> Floats:
        return (rewards + np.where(terminated, 0, self.gamma) * table.take(sources))[:, None]


type Representation = CategoricalRepresentation | ScalarRepresentation
