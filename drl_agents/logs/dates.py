"""Parsing a column of dates or times into its chronological order."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype, is_timedelta64_dtype

from drl_agents.logs.cells import factorise_cells, raise_cell_error
from drl_envs.arrays import Bools, Ints

# A date whose day and month could be in either order, such as 03/04/2024.
NUMERIC_DATE = r"^(\d{1,2})([./-])\d{1,2}[./-]\d{2,4}\b"
# That, a date that starts with its year, a time, or a date with the name of its month.
DATE_PATTERN = re.compile(
    rf"{NUMERIC_DATE}|^\d{{4}}[./-]\d\d?[./-]\d|^\d{{4}}-\d\d$|\d:\d\d|"
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b.*\d\d",
    re.IGNORECASE,
)


def has_dates(cells: pd.Series) -> bool:
    """Return whether the column's dtype, or its first cell, is that of a date or time."""
    if is_datetime64_any_dtype(cells) or is_timedelta64_dtype(cells):
        return True
    return not is_numeric_dtype(cells) and bool(DATE_PATTERN.search(str(cells.iloc[0]).strip()))


def rank_dates(cells: pd.Series, dayfirst: bool | None) -> Ints:
    """Return integers that are in the order of the dates, and equal for equal dates.

    One order of day and month applies to the whole column. If both are possible and the ranks
    depend on it, `dayfirst` is required.
    """
    if cells.hasnans:
        raise_cell_error(cells, cells.isna().to_numpy(), "the date is missing")
    if is_datetime64_any_dtype(cells) or is_timedelta64_dtype(cells):
        return pd.factorize(cells, sort=True)[0]
    codes, values = factorise_cells(cells)
    texts = pd.Series(list(map(str, values)), dtype="str").str.strip()
    parts = texts.str.extract(NUMERIC_DATE)
    orders = [dayfirst] if dayfirst is not None else [True, False]
    if parts[0].isna().all():
        orders = [False]
    elif dayfirst is None and (parts[1] == ".").all():
        # No locale writes the month first with points.
        orders = [True]

    def parse_dates(is_day_first: bool) -> tuple[Ints, Bools]:
        times = pd.to_datetime(
            texts, format="mixed", dayfirst=is_day_first, utc=True, errors="coerce"
        )
        # pandas swaps the day and month of a date that is invalid in the requested order.
        first_numbers = times.dt.day if is_day_first else times.dt.month
        is_swapped = parts[0].notna() & (parts[0].astype(float) != first_numbers)
        return pd.factorize(times, sort=True)[0], (times.isna() | is_swapped).to_numpy()

    readings = sorted(map(parse_dates, orders), key=lambda reading: reading[1].sum())
    (ranks, is_invalid), (other_ranks, is_otherwise_invalid) = readings[0], readings[-1]
    if is_invalid.any() or codes.min() < 0:
        message = "{} is not a date in the format of the other rows"
        raise_cell_error(cells, np.append(is_invalid, True)[codes], message)
    if not is_otherwise_invalid.any() and (ranks != other_ranks).any():
        message = "{} is ambiguous: pass dayfirst=True or dayfirst=False"
        raise_cell_error(cells, (ranks != other_ranks)[codes], message)
    return ranks[codes]
