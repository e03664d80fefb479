"""A model's Bellman operators for the mean return."""

from functools import cached_property

import numpy as np

from drl_agents.numerics.linear import SMALL_SYSTEM_SIZE, LinearSystem, solve_by_deflated_iteration
from drl_agents.numerics.sparse import Sparse, build_csr
from drl_agents.planning.chain import Chain
from drl_envs.arrays import Bools, Floats, Ints

# An iterate of value iteration: Q-values (A, S) and their maxima (S,).
type ValueIterate = tuple[Floats, Floats]

# Up to this size a dense product costs less than the overhead of a sparse one.
MAX_DENSE_ENTRIES = 2**15
# From this many actions, NumPy takes a maximum faster along contiguous memory than across it.
MANY_ACTIONS = 32


class BellmanOperator:
    """The expected rewards and transitions of the state-action `pairs` in `action_mask` (S, A).

    Q-values have shape (A, S). With many actions, they are stored state by state.
    """

    def __init__(self, pairs: Chain, action_mask: Bools) -> None:
        self.pairs, self.action_mask = pairs, action_mask
        n_states, self.n_actions = action_mask.shape
        self.states = np.arange(n_states)
        rewards = np.where(action_mask, pairs.mean_rewards.reshape(action_mask.shape), -np.inf)
        self.rewards: Floats = self._arrange(rewards)
        self._is_small = is_small_model(pairs, n_states)
        self._successors = None if self._is_small else self._find_successors()
        # The number of sweeps that cost about as much as one exact policy evaluation.
        self.sweep_count = min(32, max(1, 1500 * (n_states + 64) // (pairs.rewards.size + 4000)))
        if self._successors is not None and self.sweep_count == 32:
            self.sweep_count = 64
        # Whether iteration is expected to evaluate a policy faster than elimination.
        self.mixes_fast = False

    @property
    def is_large_and_stochastic(self) -> bool:
        """Whether the transitions are neither a small dense matrix nor one successor per pair."""
        return not self._is_small and self._successors is None

    @cached_property
    def transitions(self) -> Sparse | Floats:
        """P(s', not terminated | s, a), (S * A, S)."""
        pairs, n_states = self.pairs, self.states.size
        weights, entry_count = pairs.probabilities, pairs.n_rows * n_states
        if pairs.terminated.any():
            weights = weights * ~pairs.terminated
        if weights.size == entry_count and (pairs.counts == n_states).all():
            all_states = np.arange(n_states, dtype=pairs.next_states.dtype)
            if (pairs.next_states.reshape(-1, n_states) == all_states).all():
                return weights.reshape(-1, n_states)
        if self._is_small or entry_count <= 2 * weights.size:
            return build_dense_transitions(pairs, n_states)
        return build_csr(pairs.offsets, pairs.next_states, weights, n_states)

    def compute_q_values(self, values: Floats) -> Floats:
        """Return r + γPV, (A, S), with -∞ for masked actions."""
        if self._successors is not None:
            discounted = np.zeros(values.size + 1)
            np.multiply(values, self.pairs.gamma, out=discounted[:-1])
            next_values: Floats = discounted[self._successors]
            if next_values.shape != self.rewards.shape:
                return self.rewards + next_values
            next_values += self.rewards
            return next_values
        next_values = self.transitions.dot(self.pairs.gamma * values).reshape(-1, self.n_actions)
        q_values = np.empty_like(self.rewards)
        np.add(self.rewards, next_values.T, out=q_values)
        return q_values

    def apply_sweep(self, iterate: ValueIterate) -> ValueIterate:
        """Return the next iterate of value iteration."""
        q_values = self.compute_q_values(iterate[1])
        return q_values, np.maximum.reduce(q_values)

    def select_policy(self, policy: Ints) -> tuple[Sparse | Floats, Floats]:
        """Return γP (S, S) and the expected rewards (S,) of the actions `policy` (S,)."""
        rows = self.states * self.n_actions + policy
        if self._successors is None:
            matrix = self.transitions[rows]
            matrix *= self.pairs.gamma
        else:
            successors = np.broadcast_to(self._successors, self.rewards.shape)[policy, self.states]
            weights = self.pairs.gamma * (successors >= 0)
            matrix = build_csr(np.arange(rows.size + 1), successors, weights, rows.size)
        return matrix, self.pairs.mean_rewards[rows]

    def evaluate_policy(
        self, policy: Ints, is_stopped: Bools, initial_values: Floats
    ) -> tuple[Floats, Floats]:
        """Return the values (S,) of the actions `policy` (S,), and their rounding error scales.

        Stopped states keep their `initial_values`; for the others these are the solver's guess.
        """
        matrix, rewards = self.select_policy(policy)
        if is_stopped.any():
            rewards[is_stopped] = initial_values[is_stopped]
            if isinstance(matrix, np.ndarray):
                matrix[is_stopped] = 0
            else:
                matrix.data[is_stopped.repeat(np.diff(matrix.indptr))] = 0
                matrix.eliminate_zeros()
        if self.mixes_fast:
            values, error_scales = solve_by_deflated_iteration(matrix, rewards, initial_values)
            if error_scales is not None:
                return values, error_scales
            self.mixes_fast = False
        system = LinearSystem(matrix)
        values = system.solve(rewards, initial_values)
        return values, system.compute_error_scales(rewards, values)

    def _arrange[T: (Floats, Ints)](self, by_pair: T) -> T:
        """Return the entries of each pair with the shape and the memory order of Q-values."""
        by_action = by_pair.reshape(-1, self.n_actions).T
        return by_action if self.n_actions >= MANY_ACTIONS else by_action.copy()

    def _find_successors(self) -> Ints | None:
        """Return each pair's next state, or -1 for termination; None if some pair has several.

        The shape is (A, S), or (A, 1) if the action alone decides, as in a savings problem.
        """
        pairs, mask = self.pairs, self.action_mask
        if pairs.rewards.size > 4 * pairs.n_rows:
            return None
        successors = np.where(pairs.terminated, -1, pairs.next_states)
        if pairs.rewards.size > pairs.n_rows:
            by_outcome, successors = successors, successors[pairs.offsets[:-1]]
            if (successors.repeat(pairs.counts) != by_outcome).any():
                return None
        successors = successors.reshape(mask.shape)
        if self.n_actions >= MANY_ACTIONS:
            by_action = successors[mask.argmax(axis=0), np.arange(self.n_actions)]
            if not ((successors != by_action) & mask).any():
                return by_action[:, None].astype(np.intp)
        return self._arrange(successors.astype(np.intp))


def is_small_model(pairs: Chain, n_states: int) -> bool:
    """Return whether dense transitions (S * A, S) and dense elimination are the fastest."""
    max_entries = max(MAX_DENSE_ENTRIES, 4 * pairs.rewards.size)
    return n_states <= SMALL_SYSTEM_SIZE and pairs.n_rows * n_states <= max_entries


def build_dense_transitions(pairs: Chain, n_states: int) -> Floats:
    """Return P(s', not terminated | s, a), (S * A, S)."""
    size = pairs.n_rows * n_states
    entries = np.arange(0, size, n_states).repeat(pairs.counts)
    entries += pairs.next_states
    weights = pairs.probabilities
    if np.count_nonzero(pairs.terminated):
        weights = np.where(pairs.terminated, 0, weights)
    return np.bincount(entries, weights, size).astype(float, copy=False).reshape(-1, n_states)
