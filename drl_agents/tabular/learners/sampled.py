"""The speedy rule without a support: each sweep samples one return of every pair."""

from collections.abc import Callable
from typing import Any

import numpy as np

from drl_agents.core.compression import AtomRows
from drl_agents.core.return_samples import ReturnSamples
from drl_agents.core.rules.averaging import AveragingRule
from drl_agents.core.rules.base import Rule
from drl_agents.tabular.learners.pairwise import PairwiseLearner
from drl_envs.arrays import Floats, Ints

ATOMS_PER_EPOCH = 64
# The burn-in lasts until the initial table is negligible even where the mean is 10,000 sds.
NEGLIGIBLE_SHARE = 1e-6
# Sweeps of the true model are all alike, so the estimate keeps at least 3/4 of them. The empirical
# model improves, so along trajectories it keeps about the last half.
GENERATIVE_EPOCH_GROWTH, TRAJECTORY_EPOCH_GROWTH = 2.0, 1.3
# Recording a sweep takes about as long as backing up this many table entries per pair, and in all.
ENTRIES_PER_SAMPLE, OVERHEAD_ENTRIES = 40, 12_000


class SampledLearner(PairwiseLearner):
    """Records the sample updates of the speedy rule, which runs on a scalar table."""

    def initialise_tables(self) -> None:
        growth = GENERATIVE_EPOCH_GROWTH if self.is_generative else TRAJECTORY_EPOCH_GROWTH
        n_atoms = self._limit_atoms(ATOMS_PER_EPOCH)
        self.samples = ReturnSamples(self.is_learned.size, n_atoms, growth)
        super().initialise_tables()
        assert isinstance(self.rule, AveragingRule)
        self.rule.negligible_share = NEGLIGIBLE_SHARE

    def count_backups(self) -> Floats:
        return (self.samples.get_first_sweep() + 1.0) * self.is_learned

    def compute_rows(self, pairs: Ints) -> AtomRows:
        return self.samples.compute_rows(pairs)

    def compute_q_values(self) -> Floats:
        return self.samples.compute_means().reshape(self.task.shape)

    def get_components(self) -> dict[str, Any]:
        return {**super().get_components(), "samples": self.samples}

    def _count_sweep_entries(self, rule: Rule) -> int:
        return ENTRIES_PER_SAMPLE * rule.table.size + OVERHEAD_ENTRIES

    def _make_recorder(self, pairs: Ints | None) -> Callable[[Rule], None]:
        # An unvisited pair of the empirical model samples a placeholder outcome.
        rows = slice(None) if pairs is None else np.flatnonzero(self.statistics.visits.take(pairs))
        targets = slice(None) if pairs is None else pairs[rows]

        def record_sweep(rule: Any) -> None:
            is_burn_in = rule.share_at_last_decay > NEGLIGIBLE_SHARE
            self.samples.add_sweep(targets, rule.table.ravel()[rows], is_burn_in)

        return record_sweep
