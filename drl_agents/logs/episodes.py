"""Finding the episodes of a log, and rejecting rows that do not form episodes."""

import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drl_agents.estimation.reward_histogram import argsort_stable
from drl_agents.logs.cells import factorise_runs
from drl_agents.logs.ordering import RowOrder, Steps, check_unused_dates, sort_by_step
from drl_agents.logs.table import LogTable
from drl_envs.arrays import Bools, Ints

# Rows do not form episodes if more than this fraction do not lead to the row that follows.
MAX_DISCONTINUITY_RATE = 1 / 3
ID_NAME_PATTERN = re.compile(r"(?<![a-z])id$|[a-z](ID|Id)$|(?<![A-Za-z])ID$")


class Episodes(NamedTuple):
    """`row_order` sorts the table by episode and step; `is_last` is in that order."""

    row_order: RowOrder
    is_last: Bools


@dataclass(frozen=True)
class EpisodeEvidence:
    """The parsed columns that delimit episodes, in table order. `is_flagged` is any end flag."""

    states: Ints
    next_states: Ints | None
    is_flagged: Bools
    steps: Steps | None

    def group_rows(self, ids: Ints) -> Episodes:
        """Order the rows by `ids` and by step."""
        row_order: RowOrder = slice(None)
        if (ids[1:] < ids[:-1]).any():
            row_order = argsort_stable(ids)
            ids = ids[row_order]
        is_last = np.append(ids[1:] != ids[:-1], True)
        if self.steps is None:
            return Episodes(row_order, is_last)
        return Episodes(*sort_by_step(self.steps, row_order, is_last, self.is_flagged[row_order]))

    def find_discontinuities(self, row_order: RowOrder, is_last: Bools) -> Bools:
        """Flag the rows within episodes whose next state is not the following row's state."""
        if self.next_states is None:
            return np.zeros_like(is_last)
        differs = self.next_states[row_order][:-1] != self.states[row_order][1:]
        return np.append(differs, False) & ~is_last


def split_episodes(
    table: LogTable, ids: Ints | None, evidence: EpisodeEvidence, notes: list[str]
) -> Episodes:
    """Find the episodes from the available ids, steps, flags and next states.

    Assumptions are appended to `notes`.
    """
    is_checked = "episode" not in table.disabled_roles
    if ids is None and is_checked:
        _check_unused_ids(table, evidence)
    row_order, is_last = evidence.group_rows(
        np.zeros(evidence.states.size, np.int8) if ids is None else ids
    )
    id_count, is_flagged = np.count_nonzero(is_last), evidence.is_flagged[row_order]
    if evidence.steps is None:
        if "step" not in table.disabled_roles:
            check_unused_dates(table, row_order, is_last | is_flagged & (ids is None))
        if id_count > 1 and (is_flagged & ~is_last).any():
            _check_flag_positions(is_flagged, is_last)
        if not isinstance(row_order, slice):
            notes.append("Episodes are interleaved: the rows of each are used in table order.")
    is_last |= is_flagged

    is_discontinuous = evidence.find_discontinuities(row_order, is_last)
    if count := np.count_nonzero(is_discontinuous):
        is_boundary = is_discontinuous
        if ids is not None:
            # An id is reused if it reappears later in the table, in a different state.
            precedes_gap = np.diff(np.arange(is_last.size)[row_order], append=0) != 1
            is_boundary = is_discontinuous & precedes_gap & (evidence.steps is None)
        summary = f"{count:,} rows have a next state that differs from the following row's state"
        # Without ids and flags, discontinuities are the only ends that episodes can have.
        has_ends = ids is not None or is_flagged.any()
        if is_checked and has_ends and count > max(1, MAX_DISCONTINUITY_RATE * (~is_last).sum()):
            unused_names = [cells.name for cells in table.get_unused_columns()]
            raise ValueError(
                f"the rows do not form episodes: {summary}. Pass the column that identifies an "
                f"episode as episode=, and the one that orders it as step= (unused columns: "
                f"{unused_names}); or pass episode=False to truncate an episode at each such row"
            )
        notes.append(f"{summary}; {is_boundary.sum():,} of them end an episode.")
        is_last |= is_boundary
    if ids is not None and (reuse_count := np.count_nonzero(is_last) - id_count):
        notes.append(
            f"Episode ids are reused {reuse_count:,} times after the end of an episode: each "
            "reuse starts a new episode."
        )
    return Episodes(row_order, is_last)


def _check_flag_positions(is_flagged: Bools, is_last: Bools) -> None:
    """Reject flags that are all on the first rows of their ids."""
    if not (is_flagged & ~np.roll(is_last, 1)).any():
        raise ValueError(
            "every episode's end flag is on its first row, so the newest rows may be first: "
            "reverse the table, or pass the column that orders each episode as step="
        )


def _check_unused_ids(table: LogTable, evidence: EpisodeEvidence) -> None:
    """Reject a log without episode ids if an unused column would divide its rows differently."""
    names = []
    for cells in table.get_unused_columns():
        ids = factorise_runs(cells)
        if ids.min() < 0 or not 0 < ids.max() < len(ids) / 1.5:
            continue
        # `group_rows` raises if the steps contradict these ids.
        with suppress(ValueError):
            if _separates_episodes(cells.name, ids, evidence) and not _is_redundant(ids, evidence):
                names.append(cells.name)
    if names:
        raise ValueError(
            f"the rows do not form episodes in table order, and {' or '.join(map(repr, names))} "
            f"may identify them: pass episode={names[0]!r}, or episode=False to use no such column"
        )


def _separates_episodes(name: Hashable, ids: Ints, evidence: EpisodeEvidence) -> bool:
    """Return whether `ids` agree with all the `evidence`, and it or their name supports them."""
    row_order, is_last = evidence.group_rows(ids)
    is_flagged, steps = evidence.is_flagged[row_order], evidence.steps
    if (is_flagged & ~is_last).any() or evidence.find_discontinuities(row_order, is_last).any():
        return False
    # Rows with the same step or date belong to different episodes.
    has_ties = steps is not None and np.unique(steps.values).size < ids.size
    if has_ties and steps and np.diff(steps.values[row_order])[~is_last[:-1]].all():
        return True
    has_support = evidence.next_states is not None or is_flagged.sum() > 2
    return bool(has_support or ID_NAME_PATTERN.search(str(name)))


def _is_redundant(ids: Ints, evidence: EpisodeEvidence) -> bool:
    """Return whether each id is one run of rows, which ends an episode even without `ids`."""
    with suppress(ValueError):
        row_order, is_last = evidence.group_rows(np.zeros(ids.size, np.int8))
        is_last |= evidence.is_flagged[row_order]
        is_last |= evidence.find_discontinuities(row_order, is_last)
        is_changed = np.diff(ids[row_order]) != 0
        return bool(is_changed.sum() == ids.max() and is_last[:-1][is_changed].all())
    return False
