"""Policy iteration, accelerated by value iteration sweeps and shortest-path updates.

A stopped state has a fixed value, as in optimal stopping. At γ = 1 stopping represents staying in
a zero-reward end component.
"""

from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drl_agents.numerics.graphs import find_ancestors, find_closed_components
from drl_agents.numerics.iteration import iterate_until_converged
from drl_agents.numerics.linear import factorise_dense
from drl_agents.numerics.tolerances import SOLVER_ROUNDING, TIE_TOLERANCE
from drl_agents.planning.bellman import (
    BellmanOperator,
    ValueIterate,
    build_dense_transitions,
    is_small_model,
)
from drl_agents.planning.chain import Chain
from drl_agents.planning.reachability import find_shortest_path_policy
from drl_envs.arrays import Bools, Floats, Ints

# Up to this many states, sweeps are faster than a shortest-path update.
SHORT_CHAIN_STATES = 200
PARTIAL_EVALUATION_STEPS, MAX_DENSE_ITERATIONS = 8, 16
# Policy iteration stops after this many iterations whose gains are only rounding error.
MAX_STALLED_ITERATIONS = 3


class PositiveRewardCycle(Exception):
    """A policy has an unbounded return, on positive-reward cycles through `states` (S,)."""

    def __init__(self, states: Bools) -> None:
        self.states = states


def solve_discounted(pairs: Chain, action_mask: Bools, policy: Ints | None) -> tuple[Ints, Floats]:
    """Return an optimal policy (S,) and its Q-values (A, S) for γ < 1, starting from `policy`."""
    if is_small_model(pairs, len(action_mask)):
        policy, optimal_q_values = _try_dense_policy_iteration(pairs, action_mask, policy)
        if optimal_q_values is not None:
            return policy, optimal_q_values
    bellman = BellmanOperator(pairs, action_mask)
    values: Floats = np.zeros(bellman.states.size)
    if policy is None and bellman.is_large_and_stochastic:
        policy, values = _try_modified_policy_iteration(bellman)
    if policy is None:
        iterate = bellman.rewards, np.maximum.reduce(bellman.rewards)
        (q_values, values), converged = _run_sweeps(bellman, iterate, bellman.sweep_count)
        policy = q_values.argmax(axis=0)
        if converged:
            return policy, q_values
    return run_policy_iteration(bellman, policy, np.zeros(values.size, dtype=bool), values)


def try_undiscounted_value_iteration(bellman: BellmanOperator) -> tuple[Ints, Floats] | None:
    """Return an optimal policy and its Q-values at γ = 1, or None unless a few sweeps converge.

    The imaginary parts count steps, which breaks ties because NumPy orders complex numbers
    lexicographically. They converge only if the greedy policy terminates.
    """
    rewards: NDArray[Any] = bellman.rewards - 1j
    transitions: Any = bellman.transitions.astype(complex)

    def apply_sweep(iterate: ValueIterate) -> ValueIterate:
        q_values = rewards + transitions.dot(iterate[1]).reshape(-1, bellman.n_actions).T
        return q_values, np.maximum.reduce(q_values)

    (q_values, _), _, converged = iterate_until_converged(
        apply_sweep, (rewards, np.maximum.reduce(rewards)), bellman.sweep_count, _has_equal_values
    )
    return (q_values.argmax(axis=0), q_values.real) if converged else None


def run_policy_iteration(
    bellman: BellmanOperator, policy: Ints, is_stopped: Bools, values: Floats
) -> tuple[Ints, Floats]:
    """Improve `policy` (S,) until it is optimal; return it and its Q-values (A, S).

    Stopped states keep their `values` until an action is better, and are then cleared from
    `is_stopped` in place. At γ = 1 the initial policy must terminate or stop almost surely. Only
    strict gains change an action, so every later policy does too, or else `PositiveRewardCycle` is
    raised.
    """
    is_undiscounted = bellman.pairs.gamma == 1
    # At γ = 1 the margin is wider, because a spurious gain can close a non-terminating cycle.
    tolerance = TIE_TOLERANCE if is_undiscounted else SOLVER_ROUNDING
    improve_policy = _improve_by_strict_sweeps if is_undiscounted else _improve_by_sweeps
    values, error_scales = bellman.evaluate_policy(policy, is_stopped, values)
    change_count, next_path_update, stalled_count = policy.size, 1, 0
    for iteration in count():
        margins = tolerance * error_scales
        q_values = bellman.compute_q_values(values)
        policy_values = np.where(is_stopped, values, q_values[policy, bellman.states])
        maxima = np.maximum.reduce(q_values)
        can_improve = (maxima > policy_values + margins).any()
        if not can_improve or stalled_count == MAX_STALLED_ITERATIONS:
            break
        new_policy, lower_bounds = improve_policy(
            bellman, policy, policy_values, (q_values, maxima), margins
        )
        is_changed = new_policy != policy
        previous_change_count, change_count = change_count, int(np.count_nonzero(is_changed))
        # A small change count that does not decay means that an improvement is propagating along a
        # chain, a few states per iteration.
        is_propagating = 0.9 * previous_change_count < change_count <= policy.size / 4
        if is_propagating and iteration >= next_path_update and policy.size > SHORT_CHAIN_STATES:
            next_path_update = 2 * iteration
            apply_shortest_path_update(bellman, new_policy, lower_bounds, is_changed, margins)
        stays_stopped = is_stopped & (lower_bounds == policy_values)
        if is_undiscounted:
            _revert_improper_actions(bellman, new_policy, stays_stopped, policy, is_stopped)
        new_values, error_scales = bellman.evaluate_policy(new_policy, stays_stopped, lower_bounds)
        # In exact arithmetic some value increases and none decreases. The rest is rounding error.
        gains = new_values - values
        max_gain = gains[gains > margins].max(initial=0)
        max_loss = -gains[gains < -margins].min(initial=0)
        if not np.isfinite(gains).all() or max_loss > 1e-6 * np.abs(values).max():
            break
        stalled_count += bool(max_gain <= 4 * max_loss)
        policy, values, is_stopped[:] = new_policy, new_values, stays_stopped
    return policy, q_values


def apply_shortest_path_update(
    bellman: BellmanOperator, policy: Ints, values: Floats, targets: Bools, margins: Floats
) -> None:
    """Switch `policy` and `values`, in place, to shortest paths to `targets` where that gains."""
    actions, can_reach = find_shortest_path_policy(
        bellman.pairs, bellman.action_mask, targets, include_termination=False
    )
    is_stopped = targets | ~can_reach
    path_values, error_scales = bellman.evaluate_policy(actions, is_stopped, values)
    is_better = ~is_stopped & (path_values > values + margins + TIE_TOLERANCE * error_scales)
    policy[is_better], values[is_better] = actions[is_better], path_values[is_better]


def _try_dense_policy_iteration(
    pairs: Chain, action_mask: Bools, policy: Ints | None
) -> tuple[Ints, Floats | None]:
    """Return a policy and, if it is optimal, its Q-values (A, S), with few calls of NumPy.

    On a small model the time goes to those calls' overhead, not to arithmetic.
    """
    n_states, n_actions = action_mask.shape
    rows = np.arange(n_states * n_actions).reshape(n_states, n_actions).T.ravel()
    transitions = build_dense_transitions(pairs, n_states).take(rows, axis=0)
    transitions *= pairs.gamma
    rewards = np.where(action_mask.ravel(), pairs.mean_rewards, -np.inf)[rows]
    # The values of |rewards| are the scales of the values' rounding errors.
    right_sides, states = np.array([rewards, np.abs(rewards)]).T, np.arange(n_states)
    q_values = rewards.reshape(n_actions, n_states)
    values = np.maximum.reduce(q_values)
    for iteration in range(MAX_DENSE_ITERATIONS):
        if policy is None or iteration:
            for _ in range(2 + n_states // 8):
                q_values = (transitions.dot(values) + rewards).reshape(n_actions, n_states)
                values = np.maximum.reduce(q_values)
            policy = q_values.argmax(axis=0)
        rows = policy * n_states + states
        solution = factorise_dense(transitions.take(rows, axis=0))(right_sides.take(rows, axis=0))
        q_values = (transitions.dot(solution[:, 0]) + rewards).reshape(n_actions, n_states)
        values = np.maximum.reduce(q_values)
        if not np.count_nonzero(values - q_values.take(rows) > SOLVER_ROUNDING * solution[:, 1]):
            return policy, q_values
    return q_values.argmax(axis=0), None


def _try_modified_policy_iteration(bellman: BellmanOperator) -> tuple[Ints | None, Floats]:
    """Alternate greedy steps with partial evaluations, while the number of changed actions halves.

    Return a policy that has almost stopped changing, or else None, and the last values.
    """
    policy, values = bellman.rewards.argmax(axis=0), np.maximum.reduce(bellman.rewards)
    change_counts = [2 * policy.size]
    while True:
        matrix, rewards = bellman.select_policy(policy)
        for _ in range(2 if isinstance(matrix, np.ndarray) else PARTIAL_EVALUATION_STEPS):
            values = matrix @ values
            values += rewards
        q_values = bellman.compute_q_values(values)
        previous_values, values = q_values[policy, bellman.states], np.maximum.reduce(q_values)
        changed = (values > previous_values).nonzero()[0]
        if 2 * changed.size > change_counts[-1]:
            return None, values
        policy[changed] = q_values[:, changed].argmax(axis=0)
        change_counts.append(changed.size)
        if changed.size <= change_counts[1] // 2**8:
            bellman.mixes_fast, bellman.sweep_count = True, 1
            return policy, values


def _has_equal_values(previous: ValueIterate, current: ValueIterate) -> bool:
    # On small arrays, comparing bytes is several times faster than comparing elements.
    return previous[1].tobytes() == current[1].tobytes()


def _run_sweeps(
    bellman: BellmanOperator, iterate: ValueIterate, max_sweeps: int
) -> tuple[ValueIterate, bool]:
    """Run value iteration from `iterate`; return the last one, and whether it converged."""
    iterate, _, converged = iterate_until_converged(
        bellman.apply_sweep, iterate, max_sweeps, _has_equal_values
    )
    return iterate, converged


def _improve_by_sweeps(
    bellman: BellmanOperator, policy: Ints, values: Floats, iterate: ValueIterate, margins: Floats
) -> tuple[Ints, Floats]:
    """Increase the values by value iteration; return the greedy policy and the new values."""
    (q_values, values), _ = _run_sweeps(bellman, iterate, bellman.sweep_count - 1)
    is_suboptimal = q_values[policy, bellman.states] + margins < values
    return np.where(is_suboptimal, q_values.argmax(axis=0), policy), values


def _improve_by_strict_sweeps(
    bellman: BellmanOperator, policy: Ints, values: Floats, iterate: ValueIterate, margins: Floats
) -> tuple[Ints, Floats]:
    """Like `_improve_by_sweeps`, but keep the action that last increased each value.

    An action that ties with it later may close a cycle.
    """
    policy, values = policy.copy(), values.copy()

    def apply_gains(q_values: Floats) -> int:
        """Update `policy` and `values` in place; return the number of values that increased."""
        maxima = np.maximum.reduce(q_values)
        improved = (maxima > values + margins).nonzero()[0]
        if improved.size:
            values[improved] = new_values = maxima[improved]
            is_suboptimal = q_values[policy[improved], improved] + margins[improved] < new_values
            switched = improved[is_suboptimal]
            policy[switched] = q_values[:, switched].argmax(axis=0)
        return improved.size

    iterate_until_converged(
        lambda _: apply_gains(bellman.compute_q_values(values)),
        apply_gains(iterate[0]),
        bellman.sweep_count - 1,
        lambda _, improved_count: improved_count == 0,
    )
    return policy, values


def _revert_improper_actions(
    bellman: BellmanOperator, policy: Ints, is_stopped: Bools, old_policy: Ints, was_stopped: Bools
) -> None:
    """Restore, in place, the previous decision of each state that cannot terminate or stop."""
    rows = bellman.states * bellman.n_actions + policy
    chain = bellman.pairs.select_rows(rows).terminate_states(is_stopped)
    exits = chain.has_any_outcome(chain.terminated)
    is_improper = ~find_ancestors(chain.graph, exits)
    if not is_improper.any():
        return
    # A closed component's gain is the expected reward between two visits to its first state.
    labels, is_closed = find_closed_components(chain.graph, exits)
    is_first = np.zeros_like(is_closed)
    is_first[np.unique(labels, return_index=True)[1]] = True
    is_first &= is_closed
    passage_rewards, error_scales = bellman.evaluate_policy(
        policy, is_first | ~is_closed, np.zeros(policy.size)
    )
    scales = chain.compute_expectations(np.abs(chain.rewards) + error_scales[chain.next_states])
    has_positive_gain = is_first & (chain.back_up_values(passage_rewards) > 1e-9 * scales)
    if has_positive_gain.any():
        raise PositiveRewardCycle(has_positive_gain)
    policy[is_improper], is_stopped[is_improper] = old_policy[is_improper], was_stopped[is_improper]
