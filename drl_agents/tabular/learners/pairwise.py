"""Reading a table whose pairs have their own atoms as one on a shared support."""

from abc import ABC

import numpy as np

from drl_agents.core.projection import project
from drl_agents.core.support import build_uniform_support
from drl_agents.planning.support_selection import (
    MAX_TABLE_ENTRIES,
    MIN_ATOMS,
    limit_atom_count,
    widen_range,
)
from drl_agents.tabular.learners.rule import RuleLearner
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_array_size

PROJECTED_ATOMS, MIN_PAIR_ATOMS = 201, 12
# The shared support omits atoms with less mass, which move no mean beyond its rounding error.
NEGLIGIBLE_MASS = 1e-15
PAIRS_PER_CHUNK = 512


class PairwiseLearner(RuleLearner, ABC):
    """The rule runs on a scalar table, and a subclass learns `compute_rows` beside it."""

    def get_atoms(self) -> Floats:
        return self.get_cached("atoms", self._select_atoms)

    def compute_table(self, pairs: Ints | None = None) -> Floats:
        atoms = self.get_atoms()
        pairs = np.arange(self.is_learned.size) if pairs is None else pairs
        table = np.tile(project([0], [1], atoms), (pairs.size, 1))
        for rows in split_chunks(np.flatnonzero(self.is_learned.take(pairs))):
            table[rows] = project(*self.compute_rows(pairs[rows]), atoms)
        return table

    def _limit_atoms(self, n_atoms: int) -> int:
        """Return at most `n_atoms` atoms per pair, and fewer if the table would be too large."""
        check_array_size(
            "this agent's table (states × actions × atoms)", *self.task.shape, MIN_ATOMS
        )
        # Tables that grow keep their width.
        limit = (
            n_atoms if self.task.can_grow else MAX_TABLE_ENTRIES // self.is_learned.size // 4 * 2
        )
        return max(MIN_PAIR_ATOMS, min(n_atoms, limit))

    def _select_atoms(self) -> Floats:
        chunks = map(self.compute_rows, split_chunks(np.flatnonzero(self.is_learned)))
        values = (atoms[masses > NEGLIGIBLE_MASS] for atoms, masses in chunks)
        bounds = [*(float(each.min()), float(each.max())) for each in values] or [0.0]
        n_atoms = limit_atom_count(PROJECTED_ATOMS, self.is_learned.size)
        return build_uniform_support(*widen_range(min(bounds), max(bounds)), n_atoms)


def split_chunks(indices: Ints) -> list[Ints]:
    return [indices[i : i + PAIRS_PER_CHUNK] for i in range(0, indices.size, PAIRS_PER_CHUNK)]
