"""Expected utilities of the return distributions that an agent has learned for the mean."""

import numpy as np

from drl_agents.core.compression import compress_rows
from drl_agents.planning.expected_utility import Utility
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.learners.pairwise import split_chunks
from drl_envs.arrays import Floats, Ints

# A distribution is read as this many atoms, and a state's actions compared at this many budgets.
ATOM_COUNT, MAX_BUDGET_COUNT = 64, 128


class DistributionEstimates:
    """The `UtilityEstimates` of a learner's `compute_rows`."""

    def __init__(self, learner: Learner, utility: Utility) -> None:
        self._utility, shape = utility, (*learner.task.shape, ATOM_COUNT)
        self._atoms, self._masses = np.zeros((2, *shape))
        for pairs in split_chunks(np.flatnonzero(learner.get_estimated_mask())):
            atoms, masses = compress_rows(learner.compute_checked_rows(pairs), ATOM_COUNT)
            indices = np.unravel_index(pairs, learner.task.shape)
            self._atoms[indices], self._masses[indices] = atoms, masses

    def list_budgets(self, states: Ints) -> Floats:
        """Return each state's atoms, at which the utilities have their kinks and jumps."""
        atoms, masses = self._atoms[states], self._masses[states]
        if offset := self._utility.budget_offset:
            means = np.vecdot(atoms, masses)[:, :, None]
            atoms = np.concatenate([atoms, atoms + offset, means + offset], axis=2)
            masses = np.concatenate([masses, masses, masses.sum(axis=2, keepdims=True)], axis=2)
        budgets = np.sort(np.where(masses > 0, atoms, np.inf).reshape(states.size, -1))
        budgets[:, 1:][budgets[:, 1:] == budgets[:, :-1]] = np.inf
        budgets.sort()
        counts = np.isfinite(budgets).sum(axis=1).clip(min=1)
        columns = np.linspace(0, counts - 1, min(int(counts.max()), MAX_BUDGET_COUNT), axis=1)
        selected = np.take_along_axis(budgets, columns.round().astype(np.intp), axis=1)
        return np.nan_to_num(selected, posinf=0)

    def compute_utilities(self, states: Ints, budgets: Floats) -> Floats:
        utilities = self._utility.compute_utilities(
            self._atoms[states][:, :, None], budgets[:, None, :, None]
        )
        expectations: Floats = np.matvec(utilities, self._masses[states])
        return expectations
