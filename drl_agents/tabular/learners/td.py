"""Temporal differences in batches, where each sample updates its own pair."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from drl_agents.core.atom_table import AtomTable
from drl_agents.core.compression import AtomRows
from drl_agents.core.outcome_batch import OutcomeBatch
from drl_agents.core.rules.step_sizes import HorizonStepSizes
from drl_agents.core.rules.td import TemporalDifference, move_towards
from drl_agents.planning.policies import sample_actions
from drl_agents.tabular.learners.base import BATCH_FRACTION
from drl_agents.tabular.learners.pairwise import PairwiseLearner
from drl_agents.tabular.learners.rule import RuleLearner
from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_agents.tabular.learners.sweep_buffer import SweepBuffer
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints

ATOMS_PER_PAIR = 32
# A batch is one backup, so it must not move a value much further than this.
MAX_BATCH_STEP = 0.25
# The unknown return is estimated again when the samples grow by this factor.
MODEL_GROWTH_FACTOR = 1.5


class TDLearner(RuleLearner):
    """Computes all targets of a batch from the table before it. A batch of one is rule (2.3).

    With the default step sizes, sweeps are batched too once their steps are small.
    """

    rule: TemporalDifference
    state_names = (*RuleLearner.state_names, "unknown_return", "samples_at_last_model")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.step_sizes = None
        if self.settings.omega is None and self.settings.learning_rate is None:
            self.step_sizes = HorizonStepSizes(self.is_learned.size, self.task.gamma)
        self.unknown_return, self.samples_at_last_model = 0.0, 0
        self._buffer = SweepBuffer(self.is_learned.size) if self.is_generative else None

    def set_model(self, mdp: FiniteMDP) -> None:
        assert self._buffer is not None
        if self.mdp is not None and self._buffer.count:
            self._apply_buffer(self._buffer, self.mdp)
        self._buffer.discard_foreign_sweeps(mdp)
        super().set_model(mdp)

    def count_backups(self) -> Floats:
        visits = self.statistics.visits
        if self._has_own_rule():
            return super().count_backups()
        if self.step_sizes is None:
            return self.rule.sum_step_sizes(visits)
        # The initial table's share is known here: either it dominates, as if unvisited, or not.
        return np.where(self.step_sizes.shares > 0.5, 0, np.inf).reshape(visits.shape)

    def get_components(self) -> dict[str, Any]:
        components = super().get_components()
        if self.step_sizes is None:
            return components
        components["steps"] = self.step_sizes
        return components if self._buffer is None else components | {"buffer": self._buffer}

    def _find_end_components(self, mdp: FiniteMDP) -> None:
        """Return none for the paper's rule: its small steps average out an overestimate."""

    def _has_own_rule(self) -> bool:
        """Return whether a subclass of the agent has replaced the rule."""
        return not isinstance(self.rule, TemporalDifference)

    def _update_from_sweeps(self, mdp: FiniteMDP, outcomes: Ints) -> None:
        if self._has_own_rule() or (self.step_sizes is None and self.table_kind != "pairwise"):
            super()._update_from_sweeps(mdp, outcomes)
            return
        assert self._buffer is not None
        for sweep in outcomes:
            fraction = 0.0
            if self.step_sizes is not None:
                fraction = min(BATCH_FRACTION, MAX_BATCH_STEP / self.step_sizes.lengths.max())
            if self._buffer.add_sweep(sweep, fraction * self.rule.sweeps):
                self._apply_buffer(self._buffer, mdp)
        self.statistics.add_sweeps(len(outcomes))

    def _apply_buffer(self, buffer: SweepBuffer, mdp: FiniteMDP) -> None:
        is_swept, sweep_count = self.statistics.compute_sweep_mask(), buffer.count
        pairs = np.flatnonzero(is_swept)
        batch = buffer.pop_batch(
            mdp, pairs, lambda states: self._select_next_pairs(states, is_swept)
        )
        self._apply_batch(batch, np.full(pairs.size, self.rule.sweeps))
        self.rule.sweeps += sweep_count

    def _update_from_batch(self, batch: TransitionBatch) -> Ints:
        self.samples_at_last_round = self.statistics.sample_count
        projected_states, visits = self._adapt_support(batch), self.statistics.visits
        next_pairs = self._select_next_pairs(batch.next_states, visits)
        next_pairs[batch.terminated] = -1
        is_unknown = (visits.take(next_pairs) == 0) & ~batch.terminated
        # A user's initial table gives the values of the unvisited pairs.
        if self.settings.initial is None and is_unknown.any():
            self._assign_return(next_pairs[is_unknown], self._estimate_unknown_return())
        grouped = OutcomeBatch.from_samples(batch.pairs, next_pairs, batch.rewards, visits.size)
        self._apply_batch(grouped, visits.take(grouped.pairs) - grouped.visits)
        return projected_states if projected_states.size else grouped.pairs // self.task.n_actions

    def _estimate_unknown_return(self) -> float:
        if self.statistics.sample_count >= MODEL_GROWTH_FACTOR * self.samples_at_last_model:
            self.samples_at_last_model = self.statistics.sample_count
            self.unknown_return = self.get_visited_model().unknown_return
        return self.unknown_return

    def _assign_return(self, pairs: Ints, value: float) -> None:
        """Make the return of unvisited `pairs` certain."""
        self.rule.table[pairs] = self.representation.build_point_mass(value)
        self.behaviour_values.put(pairs, value)

    def _apply_batch(self, batch: OutcomeBatch, past_visits: Ints) -> Floats:
        """Update the rule's table, and return the step size of each pair."""
        table, representation = self.rule.table, self.representation
        targets = self._back_up_batch(batch)
        if targets.shape[1] == 1:
            targets = batch.average_outcomes(targets[:, 0])[:, None]
        elif batch.owners.size > batch.pairs.size:
            offsets = np.append(batch.starts, batch.owners.size)
            averaging = csr_array((batch.fractions, np.arange(batch.owners.size), offsets))
            targets = np.asarray(averaging @ targets, dtype=np.float64)
        if self.step_sizes is None:
            step_sizes = self.rule.combine_step_sizes(past_visits, batch.visits)
        else:
            values = self.behaviour_values.take(batch.pairs)
            # The greedy action is no source of noise, but a sampled one is.
            stride = self.task.n_actions if self.task.policy is None else 1
            td_errors = representation.compute_means(targets) - values
            step_sizes = self.step_sizes.advance(
                batch, stride, values, td_errors, self._is_on_policy(batch.pairs)
            )
        rows = table.take(batch.pairs, axis=0)
        move_towards(rows, targets, step_sizes[:, None])
        table[batch.pairs] = rows
        self.behaviour_values.put(batch.pairs, representation.compute_means(rows))
        self.is_learned.put(batch.pairs, True)
        return step_sizes

    def _back_up_batch(self, batch: OutcomeBatch) -> Floats:
        """Return the target row of each outcome."""
        return self.representation.back_up_outcomes(
            self.rule.table, batch.next_pairs, batch.rewards, batch.next_pairs < 0
        )

    def _is_on_policy(self, pairs: Ints) -> Bools:
        """Return whether targets bootstrap from each of `pairs`."""
        if self.task.policy is not None:
            return self.task.policy.take(pairs) > 0
        return self._select_next_pairs(pairs // self.task.n_actions, self.is_learned) == pairs

    def _select_next_pairs(self, states: Ints, visits: Any) -> Ints:
        """Return each state's pair with its best action that has `visits`, or with the policy's."""
        n_states, n_actions = self.task.shape
        if self.task.policy is not None:
            actions = sample_actions(self.task.policy.take(states, axis=0), self.rng)
        elif states.size >= n_states:
            actions = self._select_best_actions(np.arange(n_states), visits).take(states)
        else:
            actions = self._select_best_actions(states, visits)
        pairs: Ints = states * np.intp(n_actions) + actions
        return pairs

    def _select_best_actions(self, states: Ints, visits: Any) -> Ints:
        is_candidate = self.statistics.action_mask.take(states, axis=0)
        if self.settings.initial is None:
            is_candidate &= visits.take(states, axis=0) > 0
        values = np.where(is_candidate, self.behaviour_values.take(states, axis=0), -np.inf)
        actions: Ints = values.argmax(axis=1)
        return actions


class PairwiseTDLearner(TDLearner, PairwiseLearner):
    """Applies each batch to an `AtomTable` too, with the same step sizes and next actions."""

    def initialise_tables(self) -> None:
        n_atoms = self._limit_atoms(ATOMS_PER_PAIR)
        self.atom_table = AtomTable(self.is_learned.size, n_atoms, self.task.gamma)
        super().initialise_tables()

    def compute_rows(self, pairs: Ints) -> AtomRows:
        return self.atom_table.compute_rows(pairs)

    def get_components(self) -> dict[str, Any]:
        return {**super().get_components(), "distributions": self.atom_table}

    def _assign_return(self, pairs: Ints, value: float) -> None:
        super()._assign_return(pairs, value)
        self.atom_table.atoms[pairs, 0] = value

    def _apply_batch(self, batch: OutcomeBatch, past_visits: Ints) -> Floats:
        step_sizes = super()._apply_batch(batch, past_visits)
        self.atom_table.update_pairs(batch, step_sizes)
        return step_sizes
