"""Certainty-equivalent learning: the tables are the exact solution of the empirical model."""

import math

import numpy as np

from drl_agents.core.distribution import ReturnDistribution, mix_distributions
from drl_agents.core.projection import project
from drl_agents.planning.bellman import BellmanOperator
from drl_agents.planning.chain import Chain
from drl_agents.planning.values import Solution, compute_q_values, solve_mean
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_agents.tabular.learners.support import call_with_finite_return
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
lazy from drl_agents.planning.evaluation.evaluate import Evaluation, evaluate
lazy from drl_agents.planning.fixed_point import compute_fixed_point

# The behaviour policy continues one value iteration across rounds. Unlike an exact solution of each
# partial model, that takes time in proportion to the model.
SWEEPS_PER_ROUND = 50


class ModelBasedLearner(Learner):
    """Counts outcomes. It solves the model when a table is read."""

    def initialise_tables(self) -> None:
        """Build none: the tables are computed on demand."""
        self.is_exact = not self.settings.has_support

    def count_backups(self) -> Floats:
        return np.where(self.get_estimated_mask(), np.inf, 0)

    def mix_pairs(self, pairs: Ints, weights: Floats) -> ReturnDistribution:
        if not self.is_exact:
            return super().mix_pairs(pairs, weights)
        states, actions = np.divmod(pairs, self.task.n_actions)
        rows, evaluation = (
            self.get_visited_model().states.searchsorted(states),
            self._evaluate(None),
        )
        components = list(
            map(evaluation.distribution, rows.tolist(), actions.tolist(), strict=True)
        )
        return mix_distributions(components, weights)

    def compute_limited_return(self, limit: int | None) -> ReturnDistribution:
        Z = self._evaluate(limit).start
        # A certificate would bound only the numerical error, not the sampling error.
        return ReturnDistribution(Z.atoms, Z.probabilities)

    def get_atoms(self) -> Floats:
        assert self.support is not None
        sample_count = self.statistics.sample_count
        if not self.is_generative and self.support.samples_at_last_fit < sample_count:
            model = self.get_sampled_model()
            self.support.fit_empirical_model(model, sample_count)
        return self.support.atoms

    def compute_table(self, pairs: Ints | None = None) -> Floats:
        table = self.get_cached("table", self._solve_distributions)
        return table.copy() if pairs is None else table[pairs]

    def compute_q_values(self) -> Floats:
        return self.get_cached("q_values", self._solve_q_values)

    def get_estimated_mask(self) -> Bools:
        return self.statistics.visits > 0

    def flush_updates(self) -> None:
        super().flush_updates()
        assert self.support is not None
        if self.support.has_user_bound:
            self.get_atoms()  # Checks for clipping now, so that `learn` can warn.

    def _needs_outcome_counts(self) -> bool:
        return True

    def _update_from_sweeps(self, mdp: FiniteMDP, outcomes: Ints) -> None:
        self.statistics.count_outcomes(mdp, outcomes)
        self.statistics.add_sweeps(len(outcomes))

    def _update_from_batch(self, batch: TransitionBatch) -> Ints:
        if self.task.policy is not None:
            self.is_learned.put(batch.pairs, True)
            return batch.pairs // self.task.n_actions
        if not self._is_round_due():
            return batch.pairs[:0]
        states, mdp, *_ = self.get_visited_model()
        bellman = BellmanOperator(Chain.from_pairs(mdp, self.task.gamma), mdp.action_mask)
        q_values = np.where(mdp.action_mask, self.behaviour_values[states], -np.inf).T
        for _ in range(SWEEPS_PER_ROUND):
            q_values = bellman.compute_q_values(q_values.max(axis=0))
        self.behaviour_values[states] = np.where(mdp.action_mask, q_values.T, 0)
        self.is_learned[states] = self.statistics.visits[states] > 0
        self.samples_at_last_round = self.statistics.sample_count
        return states

    def _compute_greedy_actions(self) -> Ints:
        actions: Ints = self.statistics.action_mask.argmax(axis=1)
        actions[self.get_visited_model().states] = self._solve_control().policy
        return actions

    def _evaluate(self, limit: int | None) -> Evaluation:
        _, mdp, policy, _ = self.get_sampled_model()
        assert policy is not None
        return self.get_cached(
            ("evaluation", limit), lambda: evaluate(mdp, policy, horizon=limit or math.inf)
        )

    def _get_target_policy(self) -> Floats:
        policy = self.get_sampled_model().policy
        assert policy is not None
        return policy

    def _solve_control(self) -> Solution:
        """Solve the visited model for the mean, starting from the previous round's policy."""
        states, mdp, *_ = self.get_visited_model()
        previous = np.where(mdp.action_mask, self.behaviour_values[states], -np.inf).argmax(axis=1)
        return call_with_finite_return(
            lambda gamma: solve_mean(mdp, gamma, initial_policy=previous), self.task.gamma
        )[0]

    def _solve_q_values(self) -> Floats:
        (states, mdp, *_), q_values = self.get_visited_model(), np.zeros(self.task.shape)
        solved = compute_q_values(mdp, self._get_target_policy(), self.task.gamma)
        q_values[states] = np.where(mdp.action_mask, solved, 0)
        return q_values

    def _solve_distributions(self) -> Floats:
        (states, mdp, *_), atoms = self.get_visited_model(), self.get_atoms()
        table = np.tile(project([0], [1], atoms), (*self.task.shape, 1))
        table[states] = compute_fixed_point(mdp, self._get_target_policy(), atoms)
        return table.reshape(-1, atoms.size)
