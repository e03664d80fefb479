"""Reachability in an MDP, independent of rewards. `pairs` is the model's `Chain.from_pairs`."""

import numpy as np

from drl_agents.numerics.graphs import compute_distances
from drl_agents.numerics.sparse import build_csr, gather_row_entries, group_by_key
from drl_agents.planning.chain import Chain
from drl_envs.arrays import Bools, Ints

# An edge's length is its expected number of attempts, 1 / probability, up to this limit.
MAX_EDGE_LENGTH = 1e6


def has_any_action(action_mask: Bools) -> Bools:
    """Return whether each state has an action in `action_mask` (S, A)."""
    return np.asarray(action_mask.any(axis=1))


def find_shortest_path_policy(
    pairs: Chain, action_mask: Bools, targets: Bools, *, include_termination: bool
) -> tuple[Ints, Bools]:
    """Return actions (S,) along shortest paths to `targets`, and the states that can reach one.

    Only actions in `action_mask` (S, A) are used. `include_termination` makes termination a target.
    """
    n_states, n_actions = action_mask.shape
    heads = np.where(pairs.terminated, n_states, pairs.next_states)
    edge_lengths = np.minimum(1 / pairs.probabilities, MAX_EDGE_LENGTH)
    if not action_mask.all():
        edge_lengths *= action_mask.ravel().repeat(pairs.counts)
    offsets = np.append(pairs.offsets[::n_actions], heads.size)
    graph = build_csr(offsets, heads, edge_lengths, n_states + 1)
    distances = compute_distances(graph.T.tocsr(), np.append(targets, include_termination))
    can_reach = np.isfinite(distances)
    distances[~can_reach] = 2 * distances[can_reach].max(initial=0) + 1
    next_distances = distances[heads]
    min_distances = np.minimum.reduceat(next_distances, pairs.offsets[:-1])
    mean_distances = pairs.compute_expectations(next_distances).reshape(action_mask.shape)
    # A positive probability of progress guarantees arrival; the least mean distance speeds it up.
    can_progress = action_mask & (min_distances.reshape(action_mask.shape) < distances[:-1, None])
    return np.where(can_progress, mean_distances, np.inf).argmin(axis=1), can_reach[:-1]


def find_invariant_pairs(pairs: Chain, action_mask: Bools) -> Bools:
    """Return the largest subset of `action_mask` (S, A) that a policy never has to leave."""
    n_states, n_actions = action_mask.shape
    has_action = has_any_action(action_mask)
    invariant = action_mask & ~pairs.can_enter_states(~has_action).reshape(action_mask.shape)
    removed_states = np.flatnonzero(has_action & ~has_any_action(invariant))
    if removed_states.size:
        outcomes = np.flatnonzero(invariant.ravel()[pairs.sources] & ~pairs.terminated)
        order, offsets = group_by_key(pairs.next_states[outcomes], n_states)
        incoming_pairs = pairs.sources[outcomes[order]]
        while removed_states.size:
            removed_pairs = incoming_pairs[gather_row_entries(offsets, removed_states)[0]]
            removed_pairs = removed_pairs[invariant.flat[removed_pairs]]
            invariant.flat[removed_pairs] = False
            states = np.unique(removed_pairs // n_actions)
            removed_states = states[~has_any_action(invariant[states])]
    return invariant


def find_almost_sure_policy(pairs: Chain, action_mask: Bools, targets: Bools) -> tuple[Ints, Bools]:
    """Return actions (S,) that terminate or reach `targets` with probability 1.

    Also return the pairs (S, A) in `action_mask` after which that remains possible.
    """
    while True:
        actions, can_reach = find_shortest_path_policy(
            pairs, action_mask, targets, include_termination=True
        )
        if can_reach.all():
            return actions, action_mask
        safe_mask = find_invariant_pairs(pairs, action_mask & can_reach[:, None])
        if np.array_equal(safe_mask[can_reach], action_mask[can_reach]):
            return actions, safe_mask
        action_mask = safe_mask
