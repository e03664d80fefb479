"""Enumeration of a model that a transition table or a transition function defines by labels."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from struct import Struct
from struct import error as StructError
from typing import Any, NoReturn

import numpy as np

from drl_envs.arrays import Ints
from drl_envs.checks import MAX_OUTCOMES, check_count, check_model_size
from drl_envs.labels import Labels, ModelLabels, sort_integer_labels
from drl_envs.outcomes import OutcomeList, ParsedModel, add_terminal_states

type OutcomeFunction = Callable[[Any, Any], Iterable[Any]]
type Column = tuple[Any, ...]
type ActionFunction = Callable[[Any], Iterable[Any]]

# Outcomes are converted in batches of this size, which is below the garbage collector's threshold.
BATCH_SIZE = 500
# Scanning up to this many outcomes for new states costs less than converting them as a batch.
MAX_SCANNED_OUTCOMES = 100


def parse_table(table: Any, has_mask: bool) -> tuple[ParsedModel, int]:
    """Return the model of ``table[state][action]``, and the index of its default initial state.

    With `has_mask`, integer actions are column indices of that mask, even if some do not occur.
    """
    states = {
        state: _convert_to_mapping(f"P[{state!r}]", actions)
        for state, actions in _convert_to_mapping("P", table).items()
    }
    enumerator = _Enumerator(states, "P[{!r}][{!r}] must be", MAX_OUTCOMES, MAX_OUTCOMES)
    enumerator.explore(lambda state, action: states[state][action], lambda s: states.get(s, ()))
    if not enumerator.outcome_count:
        raise ValueError("P contains no outcome")
    is_numbered = states.keys() == set(range(len(states)))
    enumerator.check_next_states(len(states), allows_new_terminal_states=not is_numbered)
    model = enumerator.build_model(keeps_action_indices=has_mask)
    return model, 0 if is_numbered else model.labels.states.index(next(iter(states)))


def parse_function(
    get_outcomes: OutcomeFunction,
    initial_states: Iterable[Any],
    get_actions: ActionFunction | Iterable[Any],
    max_states: int,
    max_outcomes: int,
) -> ParsedModel:
    """Return the model of the states that are reachable from `initial_states`."""
    if not callable(get_outcomes):
        raise TypeError(f"get_outcomes must be a function, not {type(get_outcomes).__name__}")
    if not callable(get_actions):
        if isinstance(get_actions, str) or not isinstance(get_actions, Iterable):
            raise TypeError(f"get_actions must be a function or a list, not {get_actions!r}")
        actions = tuple(get_actions)
        get_actions = lambda state: actions  # noqa: E731
    enumerator = _Enumerator(
        initial_states,
        "get_outcomes({!r}, {!r}) must return",
        check_count("max_states", max_states),
        min(check_count("max_outcomes", max_outcomes), MAX_OUTCOMES),
    )
    enumerator.explore(get_outcomes, get_actions)
    if not enumerator.outcome_count:
        raise ValueError("initial_state has no outcome: get_actions or get_outcomes returned none")
    return enumerator.build_model()


class _Enumerator:
    """A breadth-first search that stores the outcomes as packed columns.

    The next state of an outcome that terminates or has probability 0 is not explored, because the
    user's functions need not be defined there.
    """

    def __init__(
        self, states: Iterable[Any], subject: str, max_states: int, max_outcomes: int
    ) -> None:
        self._subject, self._max_states, self._max_outcomes = subject, max_states, max_outcomes
        self._states = list(states)
        self._indices: dict[Any, int] = defaultdict(itertools.count().__next__)
        deque(map(self._indices.__getitem__, self._states), maxlen=0)
        # By pair: its action, and the number of outcomes up to its end. By state: likewise, pairs.
        self._pair_actions: list[Any] = []
        self._pair_ends: list[int] = []
        self._state_ends: list[int] = []
        self._probabilities, self._next_states, self._rewards = (bytearray() for _ in range(3))
        # The next state of each terminating outcome, by the outcome's index.
        self._final_states: dict[int, Any] = {}
        self.outcome_count = self._scanned_count = 0

    def explore(self, get_outcomes: OutcomeFunction, get_actions: ActionFunction) -> None:
        """Collect the outcomes of every state, and queue the next states that are new."""
        states, state_ends = self._states, self._state_ends
        pair_actions, pair_ends = self._pair_actions, self._pair_ends
        batch: list[Any] = []
        for state in states:
            actions = get_actions(state)
            if isinstance(actions, str) or not hasattr(actions, "__iter__"):
                raise TypeError(f"get_actions({state!r}) must return a list, not {actions!r:.200}")
            for action in actions:
                outcomes = get_outcomes(state, action)
                try:
                    batch.extend(outcomes)
                except TypeError:
                    if isinstance(outcomes, Iterable):  # The error is from the user's generator.
                        raise
                    self._raise_format_error(state, action, outcomes)
                pair_actions.append(action)
                pair_ends.append(self.outcome_count + len(batch))
                if len(batch) >= BATCH_SIZE:
                    self._store_batch(batch)
            state_ends.append(len(pair_ends))
            if len(state_ends) == len(states):
                self._refill_queue(batch)

    def check_next_states(self, state_count: int, allows_new_terminal_states: bool) -> None:
        """Raise a ValueError for a next state that is not among the first `state_count`."""
        next_states = np.frombuffer(self._next_states, np.intc)
        unknown = {
            index: self._states[next_states[index]]
            for index in np.flatnonzero(next_states >= state_count)[:1].tolist()
        }
        if not allows_new_terminal_states:
            final_states = self._final_states.items()
            unknown |= {index: each for index, each in final_states if each not in self._indices}
        for index, label in unknown.items():
            state, action = self._locate_outcome(index)
            exception = ", unless the outcome terminates" * allows_new_terminal_states
            raise ValueError(
                f"next_states of state {state!r}, action {action!r} must be states of P"
                f"{exception}, not {label!r}"
            )

    def build_model(self, keeps_action_indices: bool = False) -> ParsedModel:
        """Return the model, in which a state without actions is terminal."""
        next_states = np.frombuffer(self._next_states, np.intc)
        terminated = np.zeros(self.outcome_count, np.bool_)
        final_outcomes = np.fromiter(self._final_states, np.intp)
        next_states[final_outcomes] = _get_items(self._indices, list(self._final_states.values()))
        terminated[final_outcomes] = True

        states, state_indices = sort_integer_labels(list(self._indices))
        actions, pair_actions = self._encode_actions(keeps_action_indices)
        labels = ModelLabels(Labels("state", states), Labels("action", actions))
        check_model_size(
            f"a model of {len(states):,} × {len(actions):,} pairs", len(states) * len(actions)
        )
        action_counts = np.diff(self._state_ends, prepend=0)
        pairs = state_indices[: action_counts.size].repeat(action_counts) * len(actions)
        pairs += pair_actions
        outcome_list = OutcomeList(
            pairs.repeat(np.diff(self._pair_ends, prepend=0)),
            np.frombuffer(self._probabilities),
            state_indices.take(next_states),
            np.frombuffer(self._rewards),
            terminated,
        )
        return add_terminal_states(labels, outcome_list, pairs)

    def _encode_actions(self, keeps_indices: bool) -> tuple[Sequence[Any], Ints]:
        """Return the action labels, and the index of each pair's action."""
        try:
            actions, _ = sort_integer_labels(list(dict.fromkeys(self._pair_actions)))
        except TypeError as error:
            raise TypeError(f"get_actions must return hashable actions: {error}") from None
        if keeps_indices and all(isinstance(a, int | np.integer) and a >= 0 for a in actions):
            return range(actions[-1] + 1), np.array(self._pair_actions, np.intp)
        indices = {action: index for index, action in enumerate(actions)}
        return actions, np.array(_get_items(indices, self._pair_actions), np.intp)

    def _refill_queue(self, batch: list[Any]) -> None:
        """Queue the new next states of `batch`. Along a chain this runs after every state."""
        states, indices, state_count = self._states, self._indices, len(self._states)
        if len(batch) - self._scanned_count < MAX_SCANNED_OUTCOMES:
            try:
                for probability, next_state, _, terminated in batch[self._scanned_count :]:
                    if next_state not in indices and probability and not terminated:
                        indices[next_state]  # The lookup assigns the next index.
                        states.append(next_state)
            except TypeError, ValueError:
                self._check_outcomes(batch)
                raise
            self._scanned_count = len(batch)
        if batch and len(states) == state_count:
            self._store_batch(batch)

    def _store_batch(self, batch: list[Any]) -> None:
        """Move `batch` into the columns, and queue its new next states."""
        try:
            probabilities, next_states, rewards, flags = zip(*batch, strict=True)
            pack_floats = Struct(f"{len(batch)}d").pack
            self._probabilities += pack_floats(*probabilities)
            self._rewards += pack_floats(*rewards)
            if flags.count(False) < len(batch) or not all(probabilities):
                next_states = self._defer_final_states(probabilities, next_states, flags)
            indices = _get_items(self._indices, next_states)
        except TypeError, ValueError, StructError:
            self._check_outcomes(batch)
            raise
        self._next_states += Struct(f"{len(batch)}i").pack(*indices)
        self.outcome_count += len(batch)
        batch.clear()
        self._scanned_count = 0
        if new_count := len(self._indices) - len(self._states):
            self._states += [*itertools.islice(reversed(self._indices), new_count)][::-1]
        if len(self._states) > self._max_states or self.outcome_count > self._max_outcomes:
            self._raise_size_error()

    def _defer_final_states(
        self, probabilities: Column, next_states: Column, flags: Column
    ) -> Column:
        """Return `next_states`, with a known state for each one that is not to be explored."""
        if flags.count(False) + flags.count(True) < len(flags):
            raise ValueError("a flag is not a bool")
        explored = list(next_states)
        for index, probability in enumerate(probabilities):
            if flags[index] and probability > 0:
                hash(next_states[index])
                self._final_states[self.outcome_count + index] = next_states[index]
            if flags[index] or not probability:
                explored[index] = self._states[0]
        return tuple(explored)

    def _check_outcomes(self, batch: list[Any]) -> None:
        """Raise an error that locates the first malformed outcome of `batch`."""
        for index, outcome in enumerate(batch, self.outcome_count):
            try:
                probability, next_state, reward, terminated = outcome
            except TypeError, ValueError:
                self._raise_format_error(*self._locate_outcome(index), [outcome])
            try:
                Struct("2d").pack(probability, reward)
                hash(next_state)
            except TypeError, StructError:
                subject = self._subject.format(*self._locate_outcome(index))
                raise TypeError(
                    f"{subject} outcomes whose probability and reward are numbers and whose next "
                    f"state is hashable, not {outcome!r:.200}"
                ) from None
            if np.ndim(terminated) or terminated not in (False, True):
                state, action = self._locate_outcome(index)
                raise ValueError(
                    f"terminated of state {state!r}, action {action!r} must be True or False, "
                    f"not {terminated!r}"
                ) from None

    def _locate_outcome(self, index: int) -> tuple[Any, Any]:
        pair = np.searchsorted(self._pair_ends, index, "right")
        state = np.searchsorted(self._state_ends, pair, "right")
        return self._states[state], self._pair_actions[pair]

    def _raise_format_error(self, state: Any, action: Any, outcomes: Any) -> NoReturn:
        raise ValueError(
            f"{self._subject.format(state, action)} a list of (probability, next state, reward, "
            f"terminated), not {outcomes!r:.200}"
        ) from None

    def _raise_size_error(self) -> NoReturn:
        limit = f"max_outcomes={self._max_outcomes:,}"
        if len(self._states) > self._max_states:
            limit = f"max_states={self._max_states:,}"
        raise ValueError(
            f"the reachable states exceed the size limit, {limit}, and the latest is "
            f"{self._states[-1]!r:.200}: bound the states, or raise that limit"
        )


def _get_items(mapping: Mapping[Any, int], keys: Sequence[Any]) -> Sequence[int]:
    """Return the values of `keys`. `itemgetter` takes half the time of a comprehension."""
    return itemgetter(*keys)(mapping) if len(keys) > 1 else [mapping[key] for key in keys]


def _convert_to_mapping(name: str, entries: Any) -> Mapping[Any, Any]:
    if isinstance(entries, Mapping):
        return entries
    if isinstance(entries, Sequence | np.ndarray) and not isinstance(entries, str):
        return dict(enumerate(entries))
    raise TypeError(f"{name} must be a dict or a list, not {type(entries).__name__}")
