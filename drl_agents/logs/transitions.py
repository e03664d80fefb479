"""A log as arrays of integer-encoded transitions, ordered by episode and step."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from drl_agents.logs.bins import Bins
from drl_agents.logs.cells import raise_cell_error, read_flags
from drl_agents.logs.episodes import EpisodeEvidence, split_episodes
from drl_agents.logs.labels import encode_episodes, encode_labels, note_similar_labels
from drl_agents.logs.ordering import RowOrder, read_steps
from drl_agents.logs.table import LogTable
from drl_agents.logs.termination import LastRow, resolve_terminations
from drl_agents.numerics.parallel import apply_in_chunks, map_in_threads
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_model_size


@dataclass(frozen=True)
class LoggedTransitions:
    """The validated rows of a log. Each array has shape (rows,).

    A pair is ``state * len(action_labels) + action``. A next state of -1 is unobserved, because
    the episode was truncated. `notes` lists the assumptions made in reading the log.
    """

    state_labels: list[Any]
    action_labels: list[Any]
    pairs: Ints
    rewards: Floats
    next_states: Ints
    terminated: Bools
    is_last: Bools
    notes: list[str]

    @property
    def is_first(self) -> Bools:
        """Whether each row is the first of its episode."""
        return np.roll(self.is_last, 1)

    @property
    def truncated(self) -> Bools:
        """Whether each row is the last of an episode that did not terminate."""
        return self.is_last & ~self.terminated

    @property
    def episodes(self) -> Ints:
        """The index of each row's episode."""
        return np.cumsum(self.is_first) - 1

    @property
    def states(self) -> Ints:
        """The state of each row."""
        return self.pairs // len(self.action_labels)

    @property
    def steps(self) -> Ints:
        """The number of earlier rows in each row's episode."""
        first_rows = np.flatnonzero(self.is_first)
        lengths = np.diff(first_rows, append=self.pairs.size)
        return np.arange(self.pairs.size) - first_rows.repeat(lengths)

    @property
    def initial_states(self) -> Ints:
        """The first state of each episode."""
        return self.pairs[self.is_first] // len(self.action_labels)


def read_transitions(
    table: LogTable, last_row: LastRow, gamma: float, bins: Bins
) -> LoggedTransitions:
    """Validate and encode the cells of `table`, and split its rows into episodes."""
    if last_row not in (None, "ending", "cut-off", "time-limit"):
        raise ValueError(f'last_row must be "ending", "cut-off" or "time-limit", not {last_row!r}')
    flag_roles = [role for role in ("terminated", "truncated", "done") if role in table]
    parsers: list[Callable[[], Any]] = [
        lambda: table.read_numbers(table.get_columns(table.reward_role)[0], table.reward_role),
        lambda: encode_labels(table, bins, "state", "next_state"),
        lambda: encode_labels(table, bins, "action"),
        lambda: encode_episodes(table),
        lambda: read_steps(table),
        lambda: {role: read_flags(table.get_columns(role)[0]) for role in flag_roles},
    ]
    rewards, (state_codes, state_labels), ((actions,), action_labels), ids, steps, flags = (
        map_in_threads(operator.call, parsers)
    )
    states, next_states = state_codes[0], state_codes[1] if "next_state" in table else None
    n_states, n_actions = len(state_labels), len(action_labels)
    check_model_size(
        f"a log of {n_states:,} states and {n_actions:,} actions", n_states * n_actions
    )

    notes: list[str] = []
    note_similar_labels(state_labels, notes)
    note_similar_labels(action_labels, notes)
    is_flagged = reduce(operator.or_, flags.values(), np.zeros(states.size, np.bool_))
    evidence = EpisodeEvidence(states, next_states, is_flagged, steps)
    row_order, is_last = split_episodes(table, ids, evidence, notes)
    if next_states is not None:
        _check_next_states(table, next_states, row_order, is_last)
        next_states = next_states[row_order]
    states = states[row_order]
    pairs = apply_in_chunks(
        lambda state, action: state * np.int32(n_actions) + action, states, actions[row_order]
    )
    flags = {role: flag[row_order] for role, flag in flags.items()}
    terminated = resolve_terminations(
        flags, is_last, pairs, states, next_states, last_row, gamma, notes
    )

    last_rows = np.flatnonzero(is_last)
    if next_states is None:
        next_states = np.roll(states, -1)
        next_states[last_rows] = -1
    # The next state of a terminal row is irrelevant, so a missing one is set to the row's state.
    unset_rows = last_rows[terminated[last_rows] & (next_states[last_rows] < 0)]
    next_states[unset_rows] = states[unset_rows]
    rewards = rewards[row_order] if table.reward_role == "reward" else 0 - rewards[row_order]
    return LoggedTransitions(
        state_labels, action_labels, pairs, rewards, next_states, terminated, is_last, notes
    )


def _check_next_states(
    table: LogTable, next_states: Ints, row_order: RowOrder, is_last: Bools
) -> None:
    """Reject a missing next state before an episode's last row. `next_states` is in table order."""
    is_invalid = next_states < 0
    if not is_invalid.any():
        return
    is_invalid[row_order] &= ~is_last
    if is_invalid.any():
        columns = table.get_columns("next_state")
        cells = next((each for each in columns if each[is_invalid].hasnans), columns[0])
        raise_cell_error(cells, is_invalid, "the next state is missing, but the episode continues")
