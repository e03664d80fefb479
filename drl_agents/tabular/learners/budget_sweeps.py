"""Sampled sweeps whose greedy action depends on the budget."""

from collections.abc import Callable

import numpy as np

from drl_agents.core.rules.base import Rule
from drl_agents.core.tables import ScalarRepresentation
from drl_agents.planning.end_components import ZeroRewardEndComponents
from drl_agents.planning.greedy_policy import select_greedy_actions
from drl_agents.tabular.learners.budget_backup import BudgetBackup
from drl_agents.tabular.learners.budget_grid import BudgetGrid
from drl_agents.tabular.learners.sweeps import Sweeper
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints

# The budgets' greedy actions are chosen 2⁴ times while the sweeps double. Choosing them costs as
# much as a backup, and the estimates barely change in between.
IMPROVEMENT_BITS = 4


class BudgetSweeper(Sweeper):
    """A row holds the pair's mean, followed by E u(Z - b) at each budget of its state.

    `states` index the grid, for each state of `mdp`. `actions` (S, N) are the greedy ones so far,
    and are updated in place; -1 stands for none.
    """

    def __init__(
        self,
        mdp: FiniteMDP,
        grid: BudgetGrid,
        states: Ints,
        actions: Ints,
        end_components: ZeroRewardEndComponents | None,
    ) -> None:
        super().__init__(mdp, ScalarRepresentation(grid.gamma), None, end_components)
        self._grid, self._states, self._actions = grid, states, actions
        self._owners = states.repeat(mdp.n_actions)
        self._backup = BudgetBackup(grid, states.size, self._distinct_outcomes.rewards)
        self._entries = self._locate_entries()

    def run_sweeps(
        self,
        rule: Rule,
        outcomes: Ints,
        rng: np.random.Generator,
        record_sweep: Callable[[Rule], None] | None = None,
    ) -> None:
        self._rule = rule
        super().run_sweeps(rule, outcomes, rng, record_sweep)

    def policy(self, table: Floats, weight: Floats | None = None) -> Ints:
        mean_pairs = super().policy(table, weight)
        count = self._rule.sweeps + 1
        period = 1 << max(0, count.bit_length() - 1 - IMPROVEMENT_BITS)
        if count % period == 0 or self._actions[0, 0] < 0:
            estimates = table if weight is None else table / weight[:, None]
            estimates = estimates.reshape(*self._mdp.action_mask.shape, -1)
            preferences = np.where(self._mdp.action_mask, estimates[:, :, 0], -np.inf)
            preferences.put(mean_pairs, np.inf)
            self._actions[:] = select_budget_actions(
                self._grid, self._states, estimates[:, :, 1:], preferences, self.end_components
            )
            self._entries = self._locate_entries()
        return mean_pairs

    def backup(self, table: Floats, policy: Ints, overwrite: bool = False) -> Floats:
        outcomes, sampled = self._distinct_outcomes, self._sampled
        next_states = outcomes.next_states.take(sampled)
        targets = self._backup.back_up_outcomes(
            table.take(self._entries),
            next_states,
            self._owners,
            self._states.take(next_states),
            outcomes.rewards.take(sampled),
            outcomes.terminated.take(sampled),
        )
        targets[:, :1] = super().backup(table[:, 0].copy(), policy)
        return targets

    def _locate_entries(self) -> Ints:
        """Return the flat table indices of the greedy actions, padded to (S, N + 2)."""
        width = self._actions.shape[1] + 1
        entries = (self._first_pairs[:, None] + self._actions) * width + np.arange(1, width)
        return np.hstack([entries[:, :1], entries, entries[:, -1:]])


def select_budget_actions(
    grid: BudgetGrid,
    states: Ints,
    utilities: Floats,
    preferences: Floats,
    end_components: ZeroRewardEndComponents | None,
) -> Ints:
    """Return the greedy actions (S, N). They exit an end component where that beats staying."""
    actions = select_greedy_actions(utilities, preferences)
    if end_components:
        # The states of a component have one optimal mean, so their columns have one budget.
        gains = utilities - grid.compute_certain_rows(states, np.zeros(states.size))[:, None]
        gains[preferences == -np.inf] = -np.inf
        for column in range(actions.shape[1]):
            end_components.redirect_actions(gains[:, :, column], actions[:, column])
    return actions
