"""Learning a risk objective: the same rules, on a table of W(s, a, b) = E u(Z(s, a) - b)."""

import copy
import math
from typing import Any

import numpy as np

from drl_agents.core.outcome_batch import OutcomeBatch
from drl_agents.core.rules.base import Rule
from drl_agents.planning.end_components import ZeroRewardEndComponents
from drl_agents.planning.expected_utility import ThresholdUtility, get_utility
from drl_agents.planning.greedy_policy import UtilityEstimates
from drl_agents.planning.support_selection import limit_atom_count
from drl_agents.tabular.learners.base import ROUND_GROWTH_FACTOR
from drl_agents.tabular.learners.budget_backup import BudgetBackup, interpolate_rows
from drl_agents.tabular.learners.budget_grid import BudgetGrid
from drl_agents.tabular.learners.budget_sweeps import BudgetSweeper, select_budget_actions
from drl_agents.tabular.learners.rule import NO_STATES, RuleLearner
from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_agents.tabular.learners.support import call_with_finite_return
from drl_agents.tabular.learners.td import TDLearner
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_array_size

DEFAULT_BUDGET_COUNT = 201
# Whenever the sweeps double, the past keeps this share of its weight: it followed a worse policy.
PAST_WEIGHT = 0.5
# In standard errors of a probability.
VAR_MARGIN = 3
# A sweep's time per entry, relative to a categorical table's.
ENTRY_COST = 3


class BudgetLearner(RuleLearner):
    """Column 0 of the table is the mean-optimal Q-value, and the others are W at the budgets.

    The mean guides exploration and breaks ties. The grid follows the empirical model.
    """

    state_names = (*RuleLearner.state_names, "budget_actions", "fitted_counts", "fitted_rewards")

    def initialise_tables(self) -> None:
        task, settings = self.task, self.settings
        n_pairs = 1 if task.can_grow else self.is_learned.size
        n_budgets = settings.n_atoms or limit_atom_count(DEFAULT_BUDGET_COUNT, n_pairs)
        check_array_size("this agent's table (states × actions × budgets)", *task.shape, n_budgets)
        utility = get_utility(settings.objective)
        self.grid = BudgetGrid(utility, task.gamma, task.n_states, n_budgets)
        self.budget_actions = np.full((task.n_states * self.is_generative, n_budgets), -1, np.int32)
        # The samples and the visited pairs, and the range of the rewards, at the grid's last fit.
        self.fitted_counts, self.fitted_rewards = np.zeros(2, np.int64), np.zeros(2)
        super().initialise_tables()

    def get_components(self) -> dict[str, Any]:
        return {**super().get_components(), "budgets": self.grid}

    def estimate_utilities(self, preferences: Floats) -> UtilityEstimates:
        """Return the learned W. `preferences` (S, A) are -∞ for the actions that have none."""
        mdp = self.statistics.build_empirical_mdp(0)
        states, table = np.arange(self.task.n_states), self.rule.estimate()
        utilities = table[:, 1:].reshape(*self.task.shape, -1)
        if end_components := ZeroRewardEndComponents(mdp, self.task.gamma):
            # An action that exits must win, although staying has the same value.
            actions = select_budget_actions(
                self.grid, states, utilities, preferences, end_components
            )
            chosen = np.take_along_axis(utilities, actions[:, None], axis=1)
            utilities = np.minimum(utilities, chosen - 1e-6 * np.ptp(utilities))
            np.put_along_axis(utilities, actions[:, None], chosen, axis=1)
        if isinstance(utility := self.grid.utility, ThresholdUtility):
            # VaR may collapse if P(Z < b) exceeds α, so it must be below by its sampling error.
            visits = self.statistics.visits[self.statistics.starts > 0]
            count = min(visits.max(initial=0), self.rule.sweeps or math.inf) + 1
            utilities = utilities * (1 + VAR_MARGIN * math.sqrt((1 / utility.alpha - 1) / count))
        return TableEstimates(copy.copy(self.grid), utilities)

    def _needs_outcome_counts(self) -> bool:
        return True

    def _build_initial_table(self) -> Floats:
        return np.tile(np.append(0, self.grid.compute_initial_row()), (self.is_learned.size, 1))

    def _create_sweeper(self, mdp: FiniteMDP, policy: Floats | None, states: Ints) -> BudgetSweeper:
        actions = self.budget_actions
        if not self.is_generative:
            actions = np.full((states.size, actions.shape[1]), -1)
        return BudgetSweeper(mdp, self.grid, states, actions, self._find_end_components(mdp))

    def _count_sweep_entries(self, rule: Rule) -> int:
        return ENTRY_COST * rule.table.size

    def _update_from_sweeps(self, mdp: FiniteMDP, outcomes: Ints) -> None:
        """Fit the grid before sweeps 1, 2, 4, ..., however `learn` splits them into blocks."""
        while len(outcomes):
            sweep_count = int(self.statistics.visits.max())
            remaining = (1 << sweep_count.bit_length()) - 1 - sweep_count
            block, outcomes = np.split(outcomes, [max(1, remaining)])
            self.statistics.count_outcomes(mdp, block)
            if not remaining:
                self._fit_grid(self.statistics.visits > 0)
                self.clear_cache()  # The next block outdates the empirical model.
                self.rule.decay_weights(PAST_WEIGHT if self.settings.burn_in is None else 1)
            super()._update_from_sweeps(mdp, block)

    def _adapt_support(self, batch: TransitionBatch) -> Ints:
        statistics, (sample_count, pair_count) = self.statistics, self.fitted_counts
        low, high = self.fitted_rewards
        margin = (high - low) / 2
        if (
            statistics.sample_count >= 2 * sample_count
            or not low - margin <= batch.rewards.min() <= batch.rewards.max() <= high + margin
            or (
                statistics.sample_count >= ROUND_GROWTH_FACTOR * sample_count
                and np.count_nonzero(statistics.visits) > pair_count
            )
        ):
            self._fit_grid(self.is_learned)
            rewards = self.get_visited_model().mdp.rewards
            self.fitted_counts[:] = statistics.sample_count, np.count_nonzero(statistics.visits)
            self.fitted_rewards[:] = rewards.min(), rewards.max()
        return NO_STATES

    def _fit_grid(self, is_learned: Bools) -> None:
        """Move the grid, and interpolate the learned rows at its new budgets."""
        grid, old_grid, model = self.grid, copy.copy(self.grid), self.get_visited_model()
        bounds = [each for each in (self.settings.v_min, self.settings.v_max) if each is not None]
        call_with_finite_return(lambda gamma: grid.fit_model(model, gamma, bounds), grid.gamma)
        self._sweeper = None
        pairs = np.flatnonzero(is_learned)
        shifts = (grid.centres - old_grid.centres).take(pairs // self.task.n_actions)

        def move_rows(table: Floats) -> None:
            rows = table[pairs, 1:]
            table[:, 1:] = grid.compute_initial_row()
            table[pairs, 1:] = interpolate_rows(old_grid, rows, shifts, grid.offsets)

        self.rule.modify_tables(move_rows)


class BudgetTDLearner(BudgetLearner, TDLearner):
    """Bootstraps each budget from its own best action."""

    state_names = tuple(dict.fromkeys(TDLearner.state_names + BudgetLearner.state_names))

    def _assign_return(self, pairs: Ints, value: float) -> None:
        self.rule.table[pairs, 0] = value
        self.rule.table[pairs, 1:] = self.grid.compute_certain_rows(
            pairs // self.task.n_actions, np.full(pairs.size, value)
        )
        self.behaviour_values.put(pairs, value)

    def _back_up_batch(self, batch: OutcomeBatch) -> Floats:
        table, n_actions = self.rule.table, self.task.n_actions
        next_states, terminated = np.maximum(batch.next_pairs, 0) // n_actions, batch.next_pairs < 0
        states, sources = np.unique(next_states, return_inverse=True)
        is_candidate = (self.is_learned & self.statistics.action_mask).take(states, axis=0)
        is_candidate[sources, batch.next_pairs % n_actions] |= ~terminated
        is_candidate[~is_candidate.any(axis=1), 0] = True
        rows = table.reshape(*self.task.shape, -1).take(states, axis=0)
        rows[~is_candidate] = -np.inf
        # The column of the means serves as the padding before the budgets.
        targets = BudgetBackup(self.grid, states.size, batch.rewards).back_up_outcomes(
            np.hstack([rows.max(axis=1), np.zeros((states.size, 1))]),
            sources,
            batch.pairs.take(batch.owners) // n_actions,
            next_states,
            batch.rewards,
            terminated,
        )
        targets[:, :1] = self.representation.back_up_outcomes(
            table[:, 0], batch.next_pairs, batch.rewards, terminated
        )
        return targets


class TableEstimates:
    """The `UtilityEstimates` of a learned table of `utilities` (S, A, N)."""

    def __init__(self, grid: BudgetGrid, utilities: Floats) -> None:
        self._grid, self._utilities = grid, utilities

    def list_budgets(self, states: Ints) -> Floats:
        budgets: Floats = self._grid.centres[states, None] + self._grid.offsets
        return budgets

    def compute_utilities(self, states: Ints, budgets: Floats) -> Floats:
        grid, (_, n_actions, n_budgets) = self._grid, self._utilities.shape
        offsets = budgets - grid.centres[states, None]
        if grid.unit and grid.utility.degree == 0:
            # P(Z < b) is constant between two points of the lattice.
            offsets = np.ceil(offsets / grid.unit - 1e-6) * grid.unit
        values = self._utilities[states].reshape(-1, n_budgets)
        result = interpolate_rows(grid, values, np.zeros(len(values)), offsets.repeat(n_actions, 0))
        return result.reshape(states.size, n_actions, -1)
