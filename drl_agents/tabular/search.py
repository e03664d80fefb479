"""Directed exploration: shortest paths in the empirical model to the least visited pairs.

The plan uses no rewards, so it works at any reward scale and discount, and for evaluation too.
"""

import numpy as np
from scipy.sparse import csr_array

from drl_agents.estimation.empirical_model import CountedOutcomes
from drl_agents.numerics.graphs import compute_distances
from drl_agents.numerics.runs import find_runs
from drl_agents.numerics.sparse import group_by_key
from drl_envs.arrays import Bools, Floats, Ints


def plan_search(
    outcomes: CountedOutcomes, states: Ints, visits: Ints, action_mask: Bools
) -> Floats:
    """Return action weights (n, A) for the n seen `states`, given their `visits` and `action_mask`.

    The search minimises the steps to a pair plus n · log₂ of its visits, rounded up. A shortest
    path has fewer than n steps, so a pair with half the visits is preferred at any distance, unless
    it lies behind improbable transitions: one with probability p counts as 1 / p steps.
    A termination on the way counts as n steps.
    """
    n_states, n_actions = visits.shape
    sources, actions = np.divmod(outcomes.pairs, n_actions)
    pairs = states.searchsorted(sources) * n_actions + actions
    # Termination loses the path so far, which has fewer than n steps.
    terminations = np.bincount(pairs, outcomes.counts * outcomes.terminated, visits.size)
    is_edge = ~outcomes.terminated & action_mask.take(pairs)
    keys = (pairs * n_states + states.searchsorted(outcomes.next_states))[is_edge]
    starts, _ = find_runs(keys)
    counts = np.add.reduceat(outcomes.counts[is_edge], starts)
    pairs, heads = np.divmod(keys.take(starts), n_states)
    edge_costs = (visits.take(pairs) + n_states * terminations.take(pairs)) / counts

    # A state that is entered only at a truncation can never be tried, so its entries count too.
    entries = np.bincount(heads, counts, n_states)
    attempts = visits + (~visits.any(axis=1) * np.maximum(entries - 1, 0))[:, None]
    trial_costs = np.where(action_mask, 1 + n_states * np.frexp(attempts)[1], np.inf)
    least_trial_costs = trial_costs.min(axis=1)

    # The reversed graph, with one extra node for trying a pair.
    order, offsets = group_by_key(heads, n_states)
    tails = np.append(pairs.take(order) // n_actions, np.arange(n_states)).astype(np.int32)
    costs = np.append(edge_costs.take(order), least_trial_costs)
    graph = csr_array(
        (costs, tails, np.append(offsets, tails.size).astype(np.int32)), shape=(n_states + 1,) * 2
    )
    distances = compute_distances(graph, np.arange(n_states + 1) == n_states)[:-1]

    path_costs = np.full(visits.shape, np.inf)
    np.minimum.at(path_costs.ravel(), pairs, edge_costs + distances.take(heads))
    weights = _split_ties(path_costs, action_mask)
    # The plan outlives a trial, so half of a target's steps move on to the next target.
    is_target = least_trial_costs <= distances
    weights[is_target] += _split_ties(trial_costs[is_target], action_mask[is_target])
    return weights


def _split_ties(costs: Floats, action_mask: Bools) -> Floats:
    """Return the uniform distribution over the allowed actions of least cost, (n, A)."""
    is_best = (costs == costs.min(axis=1, keepdims=True)) & action_mask
    weights: Floats = is_best / is_best.sum(axis=1, keepdims=True)
    return weights
