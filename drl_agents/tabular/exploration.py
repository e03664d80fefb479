"""The behaviour policy along trajectories."""

import math
import warnings
from typing import Any

import numpy as np

from drl_agents.numerics.tolerances import TIE_TOLERANCE
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.search import plan_search
from drl_envs.arrays import Bools, Floats, Ints

# One env alternates between searching and ε-greedy in cycles of phases, each of which lasts until
# the samples have grown by a factor. So a phase outlasts any path in the end.
PHASES_PER_CYCLE, PHASE_GROWTH_FACTOR = 4, 1.06
# The number of a cycle's phases that search: if a new pair was found in the last cycle, and if not.
DISCOVERY_PHASES, REVISIT_PHASES = 3, 1
# The next plan waits for one env step per this many outcomes of the empirical model, which pays for
# the last one. Plans become stale sooner while pairs are being found.
DISCOVERY_OUTCOMES_PER_STEP, REVISIT_OUTCOMES_PER_STEP = 8, 1


class Behaviour:
    """Searches for the least visited pairs in some steps, and is ε-greedy in the others.

    ε-greedy splits ties uniformly and takes unvisited actions first. For an evaluation agent, the
    evaluated policy replaces the greedy one. Every rule is off-policy, so searching biases none.

    The first `searching_count` env copies search.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.epsilon, self.searching_count = 1.0, 0
        # A user's initial table already gives the values of the unvisited actions.
        self._prefers_unvisited = not isinstance(learner.settings.initial, np.ndarray)
        self._has_warned = False
        self._search_weights = np.ones(learner.task.shape)
        self.seen_states: Ints = np.empty(0, np.intp)  # Those of the last plan.
        self._visited_count = self._samples_at_discovery = self._samples_at_next_plan = 0

    @property
    def action_mask(self) -> Bools:
        """The last observed mask of each state, (S, A)."""
        return self._learner.statistics.action_mask

    def resize_states(self) -> bool:
        """Follow the size of the learner's tables, and return whether that has changed."""
        if self._search_weights.shape == self._learner.task.shape:
            return False
        self._search_weights, self._samples_at_next_plan = np.ones(self._learner.task.shape), 0
        return True

    def begin_rollout(self, epsilon: float, n_envs: int) -> bool:
        """Choose the copies that search, and return whether the policy has changed everywhere."""
        self.epsilon, previous_count = epsilon, self.searching_count
        if not self._learner.settings.is_exploration_directed:
            return False
        sample_count = self._learner.statistics.sample_count
        phase_count = DISCOVERY_PHASES if self._is_discovering() else REVISIT_PHASES
        if n_envs > 1:
            self.searching_count = max(1, n_envs * phase_count // PHASES_PER_CYCLE)
        else:
            phase = int(math.log(sample_count + 1, PHASE_GROWTH_FACTOR))
            self.searching_count = int(phase % PHASES_PER_CYCLE < phase_count)
        has_changed = self.searching_count != previous_count
        if has_changed or (self.searching_count and sample_count >= self._samples_at_next_plan):
            self._update_plan()
            return True
        return False

    def compute_search_weights(self, states: Ints, is_allowed: Bools) -> Floats:
        """Return the weights (n, A) of the actions in a step of the search."""
        weights: Floats = self._search_weights.take(states, axis=0)
        # The plan's actions may have been masked since.
        weights += 1e-12
        weights *= is_allowed
        return weights

    def compute_greedy_weights(self, states: Ints, is_allowed: Bools) -> Floats:
        """Return the weights (n, A) of the actions in a step that is not exploratory."""
        learner, policy = self._learner, self._learner.task.policy
        if policy is not None:
            weights = policy.take(states, axis=0)
        else:
            values = learner.behaviour_values.take(states, axis=0)
            # Transposed, because NumPy is slow to reduce over a short last axis.
            values = np.where(is_allowed, values, -np.inf).T.copy()
            best, support = values.max(axis=0), learner.support
            # A categorical mean is a sum over atoms, so its rounding error scales with their range.
            scale = np.abs(best if support is None else support.atoms[-1] - support.atoms[0])
            weights = (values >= best - TIE_TOLERANCE * scale).T.astype(np.float64)
        if not self._prefers_unvisited:
            return weights
        if not (is_unvisited := is_allowed & ~learner.is_learned.take(states, axis=0)).any():
            return weights
        if policy is not None:
            on_policy = is_unvisited & (weights > 0)
            is_unvisited = np.where(on_policy.any(axis=1, keepdims=True), on_policy, is_unvisited)
        return np.where(is_unvisited.any(axis=1, keepdims=True), is_unvisited, weights)

    def update_masks(self, states: Ints, observed_masks: Any) -> Bools:
        """Check, store and return the masks (n, A) of `states`, from ``info["action_mask"]``."""
        n_actions, policy = self.action_mask.shape[1], self._learner.task.policy
        try:
            masks = np.asarray(observed_masks, dtype=np.bool_).reshape(states.size, n_actions)
        except TypeError, ValueError:
            raise ValueError(
                f'info["action_mask"] must have one flag for each of the {n_actions} actions, '
                f"not be {observed_masks[0]!r}"
            ) from None
        if np.array_equal(masks, self.action_mask.take(states, axis=0)):
            return masks
        if (is_empty := ~masks.any(axis=1)).any():
            raise ValueError(f'info["action_mask"] allows no action in state {states[is_empty][0]}')
        if policy is not None and not self._has_warned and policy[states][~masks].any():
            row, action = np.argwhere((policy[states] > 0) & ~masks)[0]
            self._has_warned = True
            warnings.warn(
                f"policy takes action {action} in state {states[row]}, which the env masks. "
                "The policy is evaluated as given; only exploration respects the masks",
                stacklevel=2,
            )
        self.action_mask[states] = masks
        return masks

    def _is_discovering(self) -> bool:
        cycle_growth = PHASE_GROWTH_FACTOR**PHASES_PER_CYCLE
        return self._learner.statistics.sample_count <= cycle_growth * self._samples_at_discovery

    def _update_plan(self) -> None:
        statistics = self._learner.statistics
        assert statistics.counts is not None
        if (visited_count := np.count_nonzero(statistics.visits)) > self._visited_count:
            self._visited_count = int(visited_count)
            self._samples_at_discovery = statistics.sample_count
        outcomes = statistics.counts.get_outcomes()
        if outcomes.pairs.size:
            self.seen_states = states = statistics.counts.list_seen_states()
            self._search_weights[states] = plan_search(
                outcomes, states, statistics.visits[states], self.action_mask[states]
            )
        rate = DISCOVERY_OUTCOMES_PER_STEP if self._is_discovering() else REVISIT_OUTCOMES_PER_STEP
        step_count = (outcomes.pairs.size + statistics.visits.size / 16) / rate
        self._samples_at_next_plan = statistics.sample_count + int(step_count)
