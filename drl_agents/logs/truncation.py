"""The empirical model of a log with truncated episodes.

Truncation is not termination: unobserved next states are imputed where possible, and otherwise the
episode continues with the return `unknown_return`.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from drl_agents.estimation.empirical_model import (
    CountedModel,
    CountedOutcomes,
    decode_outcomes,
    encode_outcomes,
)
from drl_agents.estimation.reward_histogram import (
    RewardHistogram,
    argsort_stable,
    build_histograms,
    find_nearest_entries,
    find_run_starts,
    merge_histograms,
)
from drl_agents.estimation.sensitivity import MAX_DISCOUNT
from drl_agents.estimation.unknown_return import estimate_unknown_return
from drl_agents.logs.transitions import LoggedTransitions
from drl_agents.numerics.graphs import find_closed_components
from drl_agents.numerics.parallel import apply_in_chunks
from drl_agents.numerics.sparse import Sparse, gather_row_entries
from drl_agents.planning.chain import NoFiniteReturn
from drl_envs.arrays import Bools, Floats, Ints


class CountedLog(NamedTuple):
    """The outcome counts of a log, and its assumptions about unobserved continuations.

    Attributes
    ----------
    model : CountedModel
        The outcome counts.
    is_unknown : ndarray of bool, shape (S,)
        The non-terminal states that are reached, but in which no action is logged.
    unknown_return : float
        The assumed return of an unobserved continuation.
    unknown_weight : float
        The discounted probability that the behaviour policy reaches such a continuation.
    """

    model: CountedModel
    is_unknown: Bools
    unknown_return: float
    unknown_weight: float


def count_log(log: LoggedTransitions, gamma: float, unknown_return: float | None) -> CountedLog:
    """Count every row of `log`, including the last rows of truncated episodes.

    `unknown_return` defaults to the minimum of 0 and the behaviour policy's lowest state value.
    """
    model = CountedModel(len(log.state_labels), len(log.action_labels))
    model.add_starts(log.initial_states)
    is_incomplete = log.next_states < 0
    _count_rows(model, log, ~is_incomplete if is_incomplete.any() else slice(None))
    # The transitions, keyed by pair, whose continuation is unobserved.
    censored = impute_next_states(model, log.pairs[is_incomplete], log.rewards[is_incomplete])

    outcomes = model.get_outcomes()
    if gamma == 1 and outcomes.terminated.any():
        censored = merge_histograms([censored, _build_loop_exits(model, outcomes, censored)])
    censored_counts = _sum_by_state(model, censored.keys, censored.counts)
    state_counts = model.visits.sum(axis=1) + censored_counts
    is_unknown = np.zeros(model.n_states, np.bool_)
    is_unknown[outcomes.next_states[~outcomes.terminated]] = True
    is_unknown &= state_counts == 0
    if not (censored.keys.size or is_unknown.any()):
        return CountedLog(model, is_unknown, unknown_return or 0.0, 0.0)

    discount = min(gamma, MAX_DISCOUNT)
    inverse_counts = 1 / np.where(state_counts > 0, state_counts, 1)
    reward_sums = _sum_by_state(model, outcomes.pairs, outcomes.counts * outcomes.rewards)
    reward_sums += _sum_by_state(model, censored.keys, censored.counts * censored.rewards)
    default_return, unknown_weights = estimate_unknown_return(
        _build_transition_matrix(model, outcomes, discount * inverse_counts),
        reward_sums * inverse_counts,
        discount * censored_counts * inverse_counts + is_unknown,
        state_counts,
    )
    if unknown_return is None:
        unknown_return = default_return
        if gamma == 1 and unknown_return < 0 and not outcomes.terminated.any():
            raise NoFiniteReturn(
                "no episode of the log terminates, so at gamma=1 the negative rewards after a "
                'truncation have no finite sum; set gamma < 1, last_row="ending" or unknown_return'
            )
    model.add(
        censored.keys,
        censored.keys // model.n_actions,
        censored.rewards + gamma * unknown_return,
        np.ones(censored.keys.size, np.bool_),
        censored.counts,
    )
    unknown_weight = float(model.starts @ unknown_weights / model.starts.sum())
    return CountedLog(model, is_unknown, unknown_return, unknown_weight)


def _count_rows(model: CountedModel, log: LoggedTransitions, rows: Bools | slice) -> None:
    """Add `rows` to `model`. They are aggregated first, so that it validates far fewer entries."""
    dtype = np.int32 if 2 * model.n_states * model.visits.size < 2**31 else np.int64
    columns = log.pairs, log.next_states, log.terminated
    keys = apply_in_chunks(
        lambda *chunks: encode_outcomes(model.n_states, *chunks).astype(dtype), *columns
    )
    for histogram in build_histograms(keys[rows], log.rewards[rows]):
        pairs, next_states, terminated = decode_outcomes(model.n_states, histogram.keys)
        model.add(pairs, next_states, histogram.rewards, terminated, histogram.counts)


def impute_next_states(model: CountedModel, pairs: Ints, rewards: Floats) -> RewardHistogram:
    """Add rows without a next state to `model`; return those that have no donor, keyed by pair.

    A row keeps its reward. Its count is divided among the next states of its donors: the
    non-terminal outcomes of the same pair with the nearest reward.
    """
    incomplete = merge_histograms([RewardHistogram(pairs, rewards, np.ones(pairs.size))])
    if not pairs.size:
        return incomplete
    outcomes = model.get_outcomes()
    donors = np.flatnonzero(~outcomes.terminated)
    donors = donors[np.argsort(outcomes.rewards[donors])]
    donors = donors[argsort_stable(outcomes.pairs[donors])]
    group_starts = find_run_starts(outcomes.pairs[donors], outcomes.rewards[donors])
    donor_groups = RewardHistogram(
        outcomes.pairs[donors[group_starts]],
        outcomes.rewards[donors[group_starts]],
        np.add.reduceat(outcomes.counts[donors], group_starts),
    )

    nearest_groups = find_nearest_entries(donor_groups, incomplete.keys, incomplete.rewards)
    has_donor = nearest_groups >= 0
    groups = nearest_groups[has_donor]
    entries, group_sizes = gather_row_entries(np.append(group_starts, donors.size), groups)
    matched_donors = donors[entries]
    count_ratios = incomplete.counts[has_donor] / donor_groups.counts[groups]
    model.add(
        outcomes.pairs[matched_donors],
        outcomes.next_states[matched_donors],
        incomplete.rewards[has_donor].repeat(group_sizes),
        outcomes.terminated[matched_donors],
        outcomes.counts[matched_donors] * count_ratios.repeat(group_sizes),
    )
    return RewardHistogram._make(column[~has_donor] for column in incomplete)


def _build_loop_exits(
    model: CountedModel, outcomes: CountedOutcomes, censored: RewardHistogram
) -> RewardHistogram:
    """Return one censored transition per visited pair of a closed class with non-zero rewards.

    The log leaves such a class only by truncation, so at γ = 1 its return would be infinite.
    """
    exit_counts = _sum_by_state(model, outcomes.pairs, outcomes.terminated)
    exit_counts += _sum_by_state(model, censored.keys, censored.counts)
    graph = _build_transition_matrix(model, outcomes, np.ones(model.n_states))
    components, is_closed = find_closed_components(graph, exit_counts > 0)
    has_reward = _sum_by_state(model, outcomes.pairs, outcomes.rewards != 0) > 0
    is_divergent = np.isin(components, components[is_closed & has_reward])
    pairs = np.flatnonzero((model.visits > 0) & is_divergent[:, None])
    return RewardHistogram(pairs, np.zeros(pairs.size), np.ones(pairs.size))


def _build_transition_matrix(
    model: CountedModel, outcomes: CountedOutcomes, row_scales: Floats
) -> Sparse:
    """Return the non-terminal transition counts, (S, S), with row s times ``row_scales[s]``."""
    continues = ~outcomes.terminated & (row_scales[outcomes.pairs // model.n_actions] > 0)
    states = outcomes.pairs[continues] // model.n_actions
    indices = states.astype(np.int32), outcomes.next_states[continues].astype(np.int32)
    shape = (model.n_states, model.n_states)
    return csr_array((outcomes.counts[continues] * row_scales[states], indices), shape=shape)


def _sum_by_state(model: CountedModel, pairs: Ints, values: Floats | Bools) -> Floats:
    return np.bincount(pairs // model.n_actions, values, model.n_states).astype(np.float64)
