"""Flat outcome arrays: validation, grouping by state-action pair, and deduplication."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drl_envs.arrays import Bools, Floats, Ints, compute_offsets, concatenate_ranges, make_read_only
from drl_envs.checks import (
    ROUNDING_TOLERANCE,
    SUM_TOLERANCE,
    check_flags,
    check_model_size,
    check_numbers,
)
from drl_envs.labels import ModelLabels


class PairSumError(ValueError):
    """The probabilities of the pair with the index `pair` do not sum to 1."""

    pair: int


class Outcomes(NamedTuple):
    """Next states, rewards and termination flags, as three arrays of one shape.

    Parameters
    ----------
    next_states : ndarray of int
        The state after each transition.
    rewards : ndarray of float
        The reward of each transition.
    terminated : ndarray of bool
        Whether each transition terminates the episode.

    See Also
    --------
    FiniteMDP.sample, FiniteMDP.distinct_outcomes : The methods that return this named tuple.
    """

    next_states: Ints
    rewards: Floats
    terminated: Bools


class OutcomeList(NamedTuple):
    """A model in coordinate format: one entry per outcome, in any order; pair = s * A + a."""

    pairs: NDArray[Any]
    probabilities: NDArray[Any]
    next_states: NDArray[Any]
    rewards: NDArray[Any]
    terminated: NDArray[Any]

    def select_outcomes(self, index: Ints | Bools) -> OutcomeList:
        """Index every column with `index`."""
        return OutcomeList(*(column[index] for column in self))


class ParsedModel(NamedTuple):
    """What a parser reads from any format. `action_mask` (S, A) marks the available actions."""

    labels: ModelLabels
    outcome_list: OutcomeList
    action_mask: Bools


def add_terminal_states(labels: ModelLabels, outcome_list: OutcomeList, pairs: Ints) -> ParsedModel:
    """Return the model in which only `pairs` are available, and a state with none is terminal."""
    mask = np.zeros(labels.shape, np.bool_)
    mask.ravel()[pairs] = True
    if (is_terminal := ~mask.any(axis=1)).any():
        mask[is_terminal, 0] = True
        terminated = outcome_list.terminated | is_terminal[outcome_list.next_states]
        outcome_list = add_terminal_loops(
            outcome_list._replace(terminated=terminated),
            np.flatnonzero(is_terminal) * mask.shape[1],
            mask.shape[1],
        )
    return ParsedModel(labels, outcome_list, mask)


def add_terminal_loops(outcome_list: OutcomeList, pairs: Ints, n_actions: int) -> OutcomeList:
    """Append a terminating self-loop with reward 0 for each of `pairs`."""
    if not pairs.size:
        return outcome_list
    loops = np.broadcast_arrays(pairs, 1.0, pairs // n_actions, 0.0, True)
    return OutcomeList(*map(np.concatenate, zip(outcome_list, loops, strict=True)))


def check_outcome_list(labels: ModelLabels, pairs: ArrayLike, *columns: ArrayLike) -> OutcomeList:
    """Validate the columns, and return the outcomes of positive probability, sorted by pair.

    The result may share memory with the arguments.
    """
    (n_states, n_actions), pairs = labels.shape, check_numbers("pairs", pairs)
    if pairs.ndim != 1:
        raise ValueError(f"pairs must be a flat array, not one of shape {pairs.shape}")
    check_model_size("this model", len(pairs))
    named_columns = zip(OutcomeList._fields[1:], columns, strict=True)
    outcome_list = OutcomeList(
        pairs, *(check_numbers(name, column, pairs.shape) for name, column in named_columns)
    )
    if (invalid := _find_invalid_indices(pairs, n_states * n_actions)).any():
        raise ValueError(
            f"pairs[{invalid.argmax()}] must be an integer from 0 to {n_states * n_actions - 1}, "
            f"not {pairs[invalid][0]}"
        )

    def reject_invalid(invalid: Bools, name: str, requirement: str) -> None:
        if invalid.any():
            first_index = invalid.argmax()
            pair = labels.format_pair(outcome_list.pairs[first_index])
            value = getattr(outcome_list, name)[first_index]
            raise ValueError(f"{name} of {pair} must be {requirement}, not {value:.15g}")

    if not (outcome_list.probabilities > 0).all():
        is_invalid = ~(outcome_list.probabilities >= -ROUNDING_TOLERANCE)
        reject_invalid(is_invalid, "probabilities", "from 0 to 1")
        outcome_list = outcome_list.select_outcomes(outcome_list.probabilities > 0)
    reject_invalid(
        _find_invalid_indices(outcome_list.next_states, n_states),
        "next_states",
        f"integers from 0 to {n_states - 1}",
    )
    reject_invalid(~np.isfinite(outcome_list.rewards), "rewards", "finite")
    if outcome_list.terminated.dtype != np.bool_:
        reject_invalid(
            _find_invalid_indices(outcome_list.terminated, 2), "terminated", "True or False"
        )
    if (outcome_list.pairs[1:] < outcome_list.pairs[:-1]).any():
        outcome_list = outcome_list.select_outcomes(np.argsort(outcome_list.pairs, kind="stable"))
    return outcome_list


def check_action_mask(action_mask: ArrayLike | None, labels: ModelLabels) -> Bools:
    """Return `action_mask` as a new (S, A) bool array. Every state must allow an action."""
    if action_mask is None:
        return np.ones(labels.shape, np.bool_)
    mask = check_flags("action_mask", action_mask, labels.shape)
    if not (has_action := mask.any(axis=1)).all():
        state = labels.states.format_label(np.argmin(has_action))
        raise ValueError(f"action_mask allows no action in {state}")
    return mask


def group_by_pair(
    outcome_list: OutcomeList, mask: Bools, required: Bools, labels: ModelLabels
) -> tuple[Ints, Floats, Outcomes]:
    """Return the CSR offsets, probabilities and outcomes of a sorted list, as new arrays.

    A pair without outcomes is an error if `required`, (S, A), marks it. Otherwise it copies the
    outcomes of the first action that `mask`, (S, A), allows in its state.
    """
    n_actions = mask.shape[1]
    offsets: Ints = np.searchsorted(outcome_list.pairs, np.arange(mask.size + 1, dtype=np.int32))
    counts = np.diff(offsets)
    if not counts.all():
        if (missing := (counts == 0) & required.ravel()).any():
            advice = ": add an outcome, or mask the action"
            raise _build_sum_error(labels, missing.argmax(), 0, advice)
        first_allowed = np.arange(0, mask.size, n_actions) + mask.argmax(axis=1)
        source_pairs = np.where(
            counts > 0, np.arange(mask.size), np.repeat(first_allowed, n_actions)
        )
        counts = counts[source_pairs]
        check_model_size("this model, with its masked actions,", int(counts.sum()))
        outcome_list = outcome_list.select_outcomes(
            concatenate_ranges(offsets[source_pairs], counts)
        )
        offsets = compute_offsets(counts)

    probabilities = outcome_list.probabilities.astype(np.float64)
    totals = np.add.reduceat(probabilities, offsets[:-1])
    errors = np.abs(totals - 1)
    if (invalid := errors > SUM_TOLERANCE).any():
        pair = outcome_list.pairs[offsets[invalid.argmax()]]
        raise _build_sum_error(labels, pair, totals[invalid][0])
    # Rows within rounding error of 1 are not rescaled, so that a round trip is bit-exact.
    if (needs_rescaling := errors > 2e-15).any():
        probabilities /= np.repeat(np.where(needs_rescaling, totals, 1), counts)
    outcomes = Outcomes(
        outcome_list.next_states.astype(np.int32),
        outcome_list.rewards.astype(np.float64),
        outcome_list.terminated.astype(np.bool_),
    )
    return offsets, probabilities, outcomes


def find_distinct_outcomes(outcomes: Outcomes, n_states: int) -> tuple[Outcomes, Ints]:
    """Return the distinct outcomes, sorted by reward, and each outcome's index among them."""
    next_states, rewards, terminated = outcomes
    # Adjacent outcomes often have equal rewards, so only the first of each run is sorted.
    run_starts = np.flatnonzero(np.concatenate(([True], rewards[1:] != rewards[:-1])))
    unique_rewards, ranks = np.unique(rewards[run_starts], return_inverse=True)
    keys = np.repeat(ranks * n_states, np.diff(run_starts, append=len(rewards)))
    keys += next_states
    keys *= 2
    keys += terminated
    unique_keys, index = _factorise_keys(keys, 2 * n_states * len(unique_rewards))
    ranks, states = np.divmod(unique_keys >> 1, n_states)
    distinct_outcomes = Outcomes(
        make_read_only(states.astype(np.int32)),
        make_read_only(unique_rewards[ranks]),
        make_read_only(unique_keys & 1 == 1),
    )
    return distinct_outcomes, make_read_only(index)


def _factorise_keys(keys: Ints, bound: int) -> tuple[Ints, Ints]:
    """``np.unique(keys, return_inverse=True)``, without sorting if the key `bound` is small."""
    if bound > 8 * len(keys):
        unique_keys, index = np.unique(keys, return_inverse=True)
        return unique_keys, index.astype(np.int32)
    present = np.zeros(bound, np.bool_)
    present[keys] = True
    unique_keys = np.flatnonzero(present)
    codes = np.empty(bound, np.int32)
    codes[unique_keys] = np.arange(len(unique_keys))
    return unique_keys, codes.take(keys)


def _find_invalid_indices(values: NDArray[Any], size: int) -> Bools:
    """Return a mask of the `values` that are not integers in [0, size)."""
    invalid: Bools = (values < 0) | (values >= size)
    if values.dtype.kind == "f":
        invalid |= values != np.floor(values)
    return invalid


def _build_sum_error(
    labels: ModelLabels, pair: Any, total: float, advice: str = ""
) -> PairSumError:
    error = PairSumError(
        f"the probabilities of {labels.format_pair(pair)} sum to {total:g}, not to 1{advice}"
    )
    error.pair = int(pair)
    return error
