"""Learning by an update rule, on sweeps of the true model or of the empirical one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from drl_agents.core.projection import project
from drl_agents.core.rules.base import Rule
from drl_agents.core.tables import CategoricalRepresentation, Representation, ScalarRepresentation
from drl_agents.planning.end_components import END_COMPONENT_GAMMA, ZeroRewardEndComponents
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.learners.statistics import TransitionBatch, VisitedModel
from drl_agents.tabular.learners.sweeps import Sweeper, compute_block_size
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_probabilities

NO_STATES = np.empty(0, dtype=np.intp)

# The replay budget along trajectories: each env step pays for this many table entries of sweeping.
# A sweep costs its table's entries plus an overhead, up to a maximum number of steps.
ENTRIES_PER_STEP, SWEEP_OVERHEAD_ENTRIES, MAX_STEPS_PER_SWEEP = 6000, 12_000, 256
# Steps of a vector env with more copies than this are cheaper, and pay proportionally less.
MAX_FULL_BUDGET_ENVS = 96
# The empirical model improves, so a sweep's weight grows with this power of the sample count.
RECENCY_EXPONENT = 2
# The burn-in restarts when the number of visited pairs grows by this factor in one round.
BURN_IN_RESET_FACTOR = 1.05


class RuleLearner(Learner):
    """Runs a rule on sweeps.

    Along trajectories the empirical model serves as the generative model: each round runs ordinary
    sweeps over the visited states. The paper's rules are synchronous, and updating only the last
    visited pair would bias them permanently.
    """

    # A step's cost grows with the atoms, and sampling error would hide the gain of more.
    max_trajectory_atoms = 201
    state_names = (*Learner.state_names, "exit_actions")
    _sweeper: Sweeper | None

    def set_model(self, mdp: FiniteMDP) -> None:
        old_atoms = self.get_atoms() if self.support and hasattr(self, "rule") else None
        super().set_model(mdp)
        self._sweeper = None
        if old_atoms is not None:
            self._project_tables(old_atoms)

    def initialise_tables(self) -> None:
        self.representation: Representation = (
            ScalarRepresentation(self.task.gamma)
            if self.support is None
            else CategoricalRepresentation(self.task.gamma, self.get_atoms())
        )
        self.rule = self.make_rule(self._build_initial_table(), self.settings)
        self._sweeper = None
        # Where the greedy action stays in a zero-reward end component, the one that exits; else -1.
        self.exit_actions = np.full(self.task.n_states, -1)
        self.behaviour_values = self.compute_q_values().copy()

    def count_backups(self) -> Floats:
        # The mean over the sweeps is, on average, half of them old.
        return (self.rule.sweeps + 1) / 2 * self.is_learned

    def prepare_export(self) -> None:
        if self.task.policy is None:
            self.get_greedy_actions()  # Updates `exit_actions`.

    def compute_table(self, pairs: Ints | None = None) -> Floats:
        if pairs is not None:
            return self.rule.select_pairs(pairs).estimate()
        estimate = self.rule.estimate()
        return estimate.copy() if estimate is self.rule.table else estimate

    def compute_q_values(self) -> Floats:
        return self.representation.compute_means(self.rule.estimate()).reshape(self.task.shape)

    def get_components(self) -> dict[str, Any]:
        return {**super().get_components(), "rule": self.rule}

    def flush_updates(self) -> None:
        if not self.is_generative and self.statistics.sample_count > self.samples_at_last_round:
            self._run_round()
        super().flush_updates()

    def _build_initial_table(self) -> Floats:
        """Return the table (S*A, N) that `settings.initial` describes."""
        settings, is_scalar = self.settings, self.support is None
        initial, zero_row = settings.initial, self.representation.build_point_mass(0)
        table = np.empty((*self.task.shape, zero_row.size))
        if initial is None:
            table[:] = zero_row
        elif isinstance(initial, str) and is_scalar:
            max_reward = 1 if self.mdp is None else np.abs(self.mdp.rewards).max()
            low = -max_reward if settings.v_min is None else settings.v_min
            high = max_reward if settings.v_max is None else settings.v_max
            table = self.rng.uniform(low, high, table.shape)
        elif isinstance(initial, str):
            self.rng.random(out=table)
            table /= table.sum(axis=-1, keepdims=True)
        else:
            shapes = (self.task.shape, ()) if is_scalar else (table.shape, zero_row.shape)
            if initial.shape not in shapes:
                raise ValueError(
                    f"initial must have shape {shapes[0]} or {shapes[1]}, not {initial.shape}"
                )
            table[:] = initial[..., None] if is_scalar else check_probabilities("initial", initial)
        return table.reshape(-1, zero_row.size)

    def _compute_greedy_actions(self) -> Ints:
        is_allowed, gamma = self.statistics.action_mask, self.task.gamma
        is_candidate = is_allowed & self.is_learned
        means = np.where(is_candidate, self.compute_q_values(), -np.inf)
        actions = np.where(
            is_candidate.any(axis=1), means.argmax(axis=1), is_allowed.argmax(axis=1)
        )
        # A loaded agent may have no model. It then keeps the saved exit actions.
        if gamma > END_COMPONENT_GAMMA and (self.mdp or self.statistics.counts):
            mdp, redirected = self.mdp or self.statistics.build_empirical_mdp(0), actions.copy()
            ZeroRewardEndComponents(mdp, gamma).redirect_actions(means, redirected)
            self.exit_actions = np.where(redirected == actions, -1, redirected)
        return np.where(self.exit_actions < 0, actions, self.exit_actions)

    def _find_end_components(self, mdp: FiniteMDP) -> ZeroRewardEndComponents | None:
        """Return those that the rule's greedy policy must exit: none in the paper's algorithm."""
        if self.task.policy is not None or self.settings.burn_in == 0:
            return None
        return ZeroRewardEndComponents(mdp, self.task.gamma)

    def _create_sweeper(self, mdp: FiniteMDP, policy: Floats | None, states: Ints) -> Sweeper:
        """Return the sweeper of a model whose states are the task's `states`."""
        return Sweeper(mdp, self.representation, policy, self._find_end_components(mdp))

    def _update_from_sweeps(self, mdp: FiniteMDP, outcomes: Ints) -> None:
        if self._sweeper is None:
            self._sweeper = self._create_sweeper(mdp, self.task.policy, np.arange(mdp.n_states))
        sweeps_before = self.rule.sweeps
        try:
            self._sweeper.run_sweeps(self.rule, outcomes, self.rng, self._make_recorder(None))
        finally:
            self.statistics.add_sweeps(self.rule.sweeps - sweeps_before)

    def _update_from_batch(self, batch: TransitionBatch) -> Ints:
        projected_states = self._adapt_support(batch)
        return self._run_round() if self._is_round_due() else projected_states

    def _run_round(self) -> Ints:
        """Sweep the visited model, and return its states."""
        model, sample_count = self.get_visited_model(), self.statistics.sample_count
        states, pairs = model.states, self.task.list_pairs(model.states)
        rule = self.rule.select_pairs(pairs)
        was_learned, is_visited = self.is_learned[states], self.statistics.visits[states] > 0
        factor = 1.0
        if self.settings.burn_in is None:
            factor = (self.samples_at_last_round / sample_count) ** RECENCY_EXPONENT
        # A newly visited pair discards its past, which sampled a placeholder outcome.
        rule.decay_weights(np.where(was_learned.ravel(), factor, 0.0))
        if np.count_nonzero(is_visited) > BURN_IN_RESET_FACTOR * np.count_nonzero(was_learned):
            rule.reset_burn_in()

        new_samples = sample_count - self.samples_at_last_round
        self._replay_model(rule, model, new_samples * min(1, MAX_FULL_BUDGET_ENVS / self.n_envs))
        self.rule.assign_pairs(pairs, rule)
        means = self.representation.compute_means(rule.estimate())
        self.behaviour_values[states] = means.reshape(-1, self.task.n_actions)
        self.is_learned[states] = is_visited
        self.samples_at_last_round = sample_count
        return states

    def _replay_model(self, rule: Rule, model: VisitedModel, step_budget: float) -> None:
        """Run as many sweeps of the empirical model as `step_budget` env steps pay for."""
        sweeper = self._create_sweeper(model.mdp, model.policy, model.states)
        overhead = SWEEP_OVERHEAD_ENTRIES * (6 if sweeper.end_components else 1)
        entry_count = self._count_sweep_entries(rule) + overhead
        steps_per_sweep = min(entry_count / ENTRIES_PER_STEP, MAX_STEPS_PER_SWEEP)
        record_sweep = self._make_recorder(self.task.list_pairs(model.states))
        sweep_count = int(step_budget / steps_per_sweep) + 1
        block_size = compute_block_size(model.mdp)
        for remaining in range(sweep_count, 0, -block_size):
            outcomes = model.mdp.sample_outcomes(self.rng, sweeps=min(block_size, remaining))
            sweeper.run_sweeps(rule, outcomes, self.rng, record_sweep)

    def _count_sweep_entries(self, rule: Rule) -> int:
        """Return the cost of a sweep, in table entries."""
        return rule.table.size

    def _make_recorder(self, pairs: Ints | None) -> Callable[[Rule], None] | None:
        """Return a function to call after each sweep of the rule over `pairs`, or over all."""
        return None

    def _adapt_support(self, batch: TransitionBatch) -> Ints:
        """Refit the support if it is stale, and return the states whose rows were projected."""

        def estimate_returns() -> Floats:
            next_values: Floats = self.behaviour_values[batch.next_states].max(axis=1)
            return batch.rewards + self.task.gamma * (next_values * ~batch.terminated)

        support, sample_count = self.support, self.statistics.sample_count
        if support is None or not support.is_stale(sample_count, batch.rewards, estimate_returns):
            return NO_STATES
        old_atoms, model = support.atoms, self.get_visited_model()
        support.fit_empirical_model(model, sample_count)
        return model.states if self._project_tables(old_atoms) else NO_STATES

    def _project_tables(self, old_atoms: Floats) -> bool:
        """Project the learned rows onto the current support; return whether that has changed."""
        if np.array_equal(old_atoms, self.get_atoms()):
            return False
        pairs = np.flatnonzero(self.is_learned)
        learned = self.rule.select_pairs(pairs)
        for name in learned.state_names:
            if np.ndim(table := getattr(learned, name)) == 2:
                setattr(learned, name, project(old_atoms, table, self.get_atoms()))
        self.initialise_tables()
        self.rule.assign_pairs(pairs, learned)
        self.behaviour_values.put(pairs, self.representation.compute_means(learned.estimate()))
        return True
