"""Reading actions and return distributions from a learner's tables."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.planning.policies import encode_one_hot
from drl_agents.tabular.convergence import (
    MAX_LIMIT_EFFECT,
    ConvergenceWarning,
    Diagnosis,
    bound_limit_effect,
    diagnose_tables,
    is_limit_binding,
)
from drl_agents.tabular.indexing import Indexing
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.serialization import Arrays, name_component, select_component
from drl_envs.arrays import Floats, Ints

# The start distribution omits initial pairs that are unvisited, up to this total probability.
MAX_UNVISITED_START_MASS = 0.01
# Warnings are attributed to the first caller outside this directory.
PACKAGE_PREFIXES = (str(Path(__file__).parent),)


@dataclass
class Readout:
    """Works on the learner's state and action indices.

    An agent that was saved after sweeps has no model until it gets an env. It then uses the saved
    `diagnosis`, and `harmless_limit`: a step limit that does not change its return, or 0.
    """

    learner: Learner
    indexing: Indexing
    diagnosis: Diagnosis | None = None
    harmless_limit: int = 0

    def get_policy_rows(self, states: Ints) -> Floats:
        """Return the action probabilities (n, A) of the evaluated or the greedy policy."""
        task = self.learner.task
        if task.policy is None:
            return encode_one_hot(self.learner.get_greedy_actions()[states], task.n_actions)
        return task.policy[states]

    def compute_distribution(self, state: int, action: int | None) -> ReturnDistribution:
        """Return the distribution after `action`, or after the policy's action if that is None."""
        pairs, weights = self.weigh_pairs(state, action)
        return self.diagnose_distribution(pairs, weights, self.learner.mix_pairs(pairs, weights))

    def compute_start_distribution(self, limit: int | None) -> ReturnDistribution:
        """Return the distribution of an episode that is truncated after `limit` steps."""
        pairs, weights = self.weigh_start_pairs()
        limit = self.learner.task.drop_redundant_limit(limit)
        if self.learner.is_exact or (limit and self._is_limit_binding(limit)):
            if (Z := self.learner.compute_limited_return(limit)) is not None:
                return Z if limit else self.diagnose_distribution(pairs, weights, Z)
            raise ValueError(
                f"the table has no step limit, but one of {limit} steps "
                f"{'moves' if self.learner.has_model else 'may move'} the return's mean or tail by "
                f"over {MAX_LIMIT_EFFECT:g} sd. Train with horizon={limit} for that episode, "
                "or call start_distribution(horizon=math.inf) for the table's own"
            )
        return self.diagnose_distribution(pairs, weights, self.learner.mix_pairs(pairs, weights))

    def weigh_pairs(self, state: int, action: int | None) -> tuple[Ints, Floats]:
        """Return the pairs that start from `state`, and their probabilities."""
        states, n_actions = np.array([state]), self.learner.task.n_actions
        if action is None:
            return self._check_visited(states, self.get_policy_rows(states))
        return self._check_visited(states, encode_one_hot(np.array([action]), n_actions))

    def weigh_start_pairs(self) -> tuple[Ints, Floats]:
        """Return the pairs that start an episode, and their probabilities."""
        start_weights = self.learner.statistics.starts
        if not start_weights.any():
            raise ValueError("the agent has not started an episode: call learn first")
        states = np.flatnonzero(start_weights)
        weights = self.get_policy_rows(states) * start_weights[states, None]
        visited_weights = weights * self.learner.get_estimated_mask()[states]
        if visited_weights.sum() >= (1 - MAX_UNVISITED_START_MASS) * weights.sum():
            weights = visited_weights
        return self._check_visited(states, weights / weights.sum())

    def restore_diagnosis(self, arrays: Arrays) -> None:
        """Set what `export_diagnosis` wrote, if anything."""
        if saved := select_component(arrays, "diagnosis"):
            shape = self.learner.is_learned.size
            self.diagnosis = Diagnosis(*(saved[name].reshape(shape) for name in Diagnosis._fields))
            self.harmless_limit = int(saved["harmless_limit"])

    def export_diagnosis(self, limit: int | None) -> Arrays:
        """Return `diagnosis` and `harmless_limit`, if a loaded agent could not compute them."""
        learner = self.learner
        if learner.statistics.counts is None and learner.has_model and learner.is_learned.any():
            self.diagnosis = self._get_diagnosis()
            effect = limit and bound_limit_effect(
                learner.get_sampled_model(), learner.task.gamma, limit
            )
            self.harmless_limit = limit if limit and effect is False else 0
        if self.diagnosis is None:
            return {}
        saved = self.diagnosis._asdict() | {"harmless_limit": self.harmless_limit}
        return name_component(saved, "diagnosis")

    def _is_limit_binding(self, limit: int) -> bool:
        learner = self.learner
        if not learner.has_model:
            return not 0 < self.harmless_limit <= limit
        return learner.get_cached(
            ("is_binding", limit),
            lambda: is_limit_binding(learner.get_sampled_model(), learner.task.gamma, limit),
        )

    def _get_diagnosis(self) -> Diagnosis | None:
        if not (learner := self.learner).has_model:
            return self.diagnosis
        return learner.get_cached(
            "diagnosis",
            lambda: diagnose_tables(
                learner.get_sampled_model(),
                learner.task.gamma,
                learner.compute_q_values(),
                learner.count_backups(),
            ),
        )

    def diagnose_distribution(
        self, pairs: Ints, weights: Floats, Z: ReturnDistribution
    ) -> ReturnDistribution:
        """Return the mixture `Z` of `pairs`, with a warning if it has not converged."""
        support = self.learner.support
        # A support that clips has had its own warning, and more samples would not help.
        diagnosis = None if support and support.warning else self._get_diagnosis()
        if diagnosis and (reason := diagnosis.describe_error(pairs, weights, Z)):
            warnings.warn(
                f"this distribution has not converged: {reason}",
                ConvergenceWarning,
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
        return Z

    def _check_visited(self, states: Ints, weights: Floats) -> tuple[Ints, Floats]:
        """Return the pairs of `states` that have positive `weights` (n, A), and those weights."""
        learner, has_weight = self.learner, weights > 0
        if (is_unvisited := has_weight & ~learner.get_estimated_mask()[states]).any():
            row, action = np.argwhere(is_unvisited)[0]
            reason = (
                "" if learner.statistics.action_mask[states[row], action] else " (it is masked)"
            )
            raise ValueError(
                f"{self.indexing.format_action(action)} is unvisited at "
                f"{self.indexing.format_state(learner.task, states[row])}{reason}, so its return "
                "is unknown"
            )
        return learner.task.list_pairs(states)[has_weight.ravel()], weights[has_weight]
