"""Ordering the rows of each episode by a column of steps or dates."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from drl_agents.estimation.reward_histogram import argsort_stable
from drl_agents.logs.cells import raise_cell_error
from drl_agents.logs.dates import has_dates, rank_dates
from drl_agents.logs.table import LogTable
from drl_envs.arrays import Bools, Floats, Ints

# A permutation of a table's rows. The identity is ``slice(None)``, which avoids copies.
type RowOrder = Ints | slice

# An unused column of dates with such a name may be the time of its row.
TIME_NAME_PATTERN = re.compile(r"date|time|day|week|month|(?<![a-z])at$", re.IGNORECASE)


class Steps(NamedTuple):
    """Sortable `values` for the column `cells`. Unlike step numbers, dates may repeat."""

    cells: pd.Series
    values: Floats | Ints
    are_dates: bool


def read_steps(table: LogTable) -> Steps | None:
    """Return the column that orders the rows, if there is one."""
    role = "step" if "step" in table else "date"
    if role not in table:
        return None
    cells, *time_columns = table.get_columns(role)
    if not has_dates(cells):
        return Steps(cells, table.read_numbers(cells, role), role == "date")
    ranks = rank_dates(cells, table.dayfirst)
    for times in filter(has_dates, time_columns):
        ranks = ranks * len(cells) + rank_dates(times, table.dayfirst)
    return Steps(cells, ranks, True)


def check_unused_dates(table: LogTable, row_order: RowOrder, is_last: Bools) -> None:
    """Reject an order of rows that contradicts every unused column of dates."""
    names = []
    for cells in table.get_unused_columns():
        if not (is_datetime64_any_dtype(cells) or TIME_NAME_PATTERN.search(str(cells.name))):
            continue
        if has_dates(cells) and not cells.hasnans:
            changes = np.diff(rank_dates(cells, table.dayfirst)[row_order])[~is_last[:-1]]
            if (changes < 0).any():
                names.append(cells.name)
            elif changes.any():
                return
    if names:
        raise ValueError(
            f"the rows of an episode are not in the order of the dates in {names[0]!r}: pass "
            f"step={names[0]!r} to order them by it, or step=False to keep the table order"
        )


def sort_by_step(
    steps: Steps, row_order: RowOrder, is_last: Bools, is_flagged: Bools
) -> tuple[RowOrder, Bools]:
    """Sort the rows of each id by step or, if its steps repeat, split it where they restart.

    `is_last` marks each id's last row in `row_order`, and `is_flagged` the ends of episodes.
    """
    values = steps.values[row_order]
    continues = ~is_last[:-1]
    advances, recedes = values[1:] > values[:-1], values[1:] < values[:-1]
    if advances[continues].all():
        return row_order, is_last
    ids: Ints = np.cumsum(is_last) - is_last
    rows = np.arange(values.size)[row_order]
    if steps.are_dates:
        if recedes[continues].any() and not advances[continues].any():
            # The newest row is first, and so it is among the rows of one date.
            return rows[::-1][argsort_stable(ids[::-1])], is_last
        if not recedes[continues & ~is_flagged[:-1]].any():
            return row_order, is_last
    step_order = np.argsort(values)
    step_order = step_order[argsort_stable(ids[step_order])]
    if np.diff(values[step_order])[continues].all():
        return rows[step_order], is_last
    # A restart above the id's first step indicates a duplicate or out-of-order row.
    precedes_restart = np.append(continues & ~advances, False)
    first_steps = values[step_order][np.roll(is_last, 1)][ids]
    if (is_out_of_order := np.roll(precedes_restart, 1) & (values > first_steps)).any():
        is_invalid = np.zeros(values.size, np.bool_)
        is_invalid[rows[is_out_of_order]] = True
        message = (
            "step {} repeats or decreases within its episode: remove the row if it is a duplicate, "
            "pass the episode's columns as episode=, or pass step=False to keep the table order"
        )
        raise_cell_error(steps.cells, is_invalid, message)
    return row_order, is_last | precedes_restart
