"""Redirection of a greedy policy out of zero-reward end components.

With γ near 1, an action within such a component has the same Q-value as the exit that it
postpones, although staying indefinitely returns 0. An overestimate there is never corrected either.
"""

import numpy as np
from scipy.sparse import csr_array

from drl_agents.numerics.graphs import compute_distances, label_components
from drl_agents.numerics.sparse import build_csr, group_by_key
from drl_agents.planning.chain import Chain
from drl_agents.planning.reachability import has_any_action
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints, compute_offsets

# Up to this discount, values in a zero-reward cycle decay fast enough without redirection.
END_COMPONENT_GAMMA = 0.99
# Each step costs this fraction of the largest Q-value, so that the nearest of tied exits wins.
RELATIVE_STEP_COST = 1e-9


class ZeroRewardEndComponents:
    """The state-action pairs of a model that can be repeated indefinitely with zero reward.

    An instance is false if there are none, or if `gamma` is at most `END_COMPONENT_GAMMA`.
    """

    def __init__(self, mdp: FiniteMDP, gamma: float) -> None:
        self._states: Ints = np.empty(0, dtype=np.intp)
        if gamma <= END_COMPONENT_GAMMA:
            return
        pairs = Chain.from_pairs(mdp, gamma)
        is_internal = find_end_component_pairs(pairs, mdp.action_mask)
        self._states = np.flatnonzero(has_any_action(is_internal))
        self._is_internal = is_internal[self._states]
        self._internal_pairs = pairs.select_rows(np.flatnonzero(is_internal))
        # The reversed graph on these states, renumbered, with one extra node for the exit.
        state_count = self._states.size
        self._heads = self._states.searchsorted(self._internal_pairs.next_states)
        tails = self._is_internal.nonzero()[0][self._internal_pairs.sources]
        tails = np.append(tails, np.arange(state_count))
        heads = np.append(self._heads, np.full(state_count, state_count))
        self._edge_order, offsets = group_by_key(heads, state_count + 1)
        indices = tails[self._edge_order].astype(np.int32), offsets.astype(np.int32)
        self._graph = csr_array((np.ones(tails.size), *indices), shape=(state_count + 1,) * 2)

    def __bool__(self) -> bool:
        return bool(self._states.size)

    def redirect_actions(self, q_values: Floats, actions: Ints) -> None:
        """Change the greedy `actions` (S,) in place, to exit each component of positive value.

        The change minimises the loss in `q_values` (S, A), which is -∞ for actions to avoid.
        """
        if not self:
            return
        rows, greedy_actions = np.arange(self._states.size), actions[self._states]
        q_values = q_values[self._states]
        values = q_values[rows, greedy_actions]
        is_positive = values > 0
        if not (self._is_internal[rows, greedy_actions] & is_positive).any():
            return
        losses = np.where(is_positive[:, None], np.maximum(values, 0)[:, None] - q_values, 0)
        losses = losses + RELATIVE_STEP_COST * values.max()
        exit_costs = np.where(self._is_internal & is_positive[:, None], np.inf, losses).min(axis=1)
        edge_costs = np.append(losses[self._is_internal][self._internal_pairs.sources], exit_costs)
        self._graph.data[:] = edge_costs[self._edge_order]
        distances = compute_distances(self._graph, np.arange(rows.size + 1) == rows.size)
        losses[self._is_internal] += np.minimum.reduceat(
            distances[self._heads], self._internal_pairs.offsets[:-1]
        )
        can_exit = is_positive & np.isfinite(distances[:-1])
        actions[self._states[can_exit]] = losses[can_exit].argmin(axis=1)


def find_end_component_pairs(pairs: Chain, action_mask: Bools) -> Bools:
    """Return the pairs (S, A) that belong to a zero-reward end component."""
    n_states, n_actions = action_mask.shape
    is_candidate = action_mask.ravel() & ~pairs.has_any_outcome(
        (pairs.rewards != 0) | pairs.terminated
    )
    # A cheap filter: a cycle's highest-numbered state is entered from itself or a lower state.
    max_successors = np.maximum.reduceat(pairs.next_states, pairs.offsets[:-1])
    is_ascending = is_candidate & (max_successors >= np.arange(is_candidate.size) // n_actions)
    max_cycle_state = max_successors[is_ascending].max(initial=-1)
    rows = np.flatnonzero(is_candidate & (max_successors <= max_cycle_state))
    while rows.size:
        candidates = pairs.select_rows(rows)
        tails, heads = (rows // n_actions)[candidates.sources], candidates.next_states
        offsets = compute_offsets(np.bincount(tails, minlength=n_states))
        graph = build_csr(offsets, heads, candidates.probabilities, n_states).copy()
        graph.sum_duplicates()
        _, labels = label_components(graph)
        leaves_component = candidates.has_any_outcome(labels[tails] != labels[heads])
        if not leaves_component.any():
            break
        rows = rows[~leaves_component]
    return np.isin(np.arange(is_candidate.size), rows).reshape(action_mask.shape)
