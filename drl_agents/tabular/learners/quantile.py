"""TD batches applied to a table of quantiles."""

from typing import Any

from drl_agents.core.compression import AtomRows
from drl_agents.core.outcome_batch import OutcomeBatch
from drl_agents.core.quantile_table import QuantileTable
from drl_agents.tabular.learners.pairwise import PairwiseLearner
from drl_agents.tabular.learners.td import TDLearner
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_array_size

DEFAULT_QUANTILE_COUNT = 128


class QuantileLearner(TDLearner, PairwiseLearner):
    """The quantiles move with their pair's mean, so they have only its shape left to learn."""

    def initialise_tables(self) -> None:
        count = self.settings.n_atoms or self._limit_atoms(DEFAULT_QUANTILE_COUNT)
        check_array_size("this agent's table (states × actions × atoms)", *self.task.shape, count)
        self.quantile_table = QuantileTable(self.is_learned.size, count, self.task.gamma)
        super().initialise_tables()

    def compute_rows(self, pairs: Ints) -> AtomRows:
        return self.quantile_table.compute_rows(pairs)

    def get_components(self) -> dict[str, Any]:
        return {**super().get_components(), "distributions": self.quantile_table}

    def _assign_return(self, pairs: Ints, value: float) -> None:
        super()._assign_return(pairs, value)
        self.quantile_table.quantiles[pairs] = value

    def _apply_batch(self, batch: OutcomeBatch, past_visits: Ints) -> Floats:
        old_means = self.rule.table.take(batch.pairs)
        step_sizes = super()._apply_batch(batch, past_visits)
        shifts = self.rule.table.take(batch.pairs) - old_means
        self.quantile_table.update_pairs(batch, step_sizes, shifts)
        return step_sizes
