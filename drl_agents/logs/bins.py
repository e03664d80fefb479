"""Cutting continuous columns of states or actions into intervals."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from drl_agents.logs.columns import resolve_selector
from drl_agents.logs.table import LogTable
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_count, check_finite

# For some columns, a number of quantile bins or their edges; or one number for all continuous ones.
type Bins = Mapping[Hashable, int | Sequence[float]] | int | None

# A column with fewer distinct values may be discrete, however short the log is.
MIN_CONTINUOUS_VALUES = 20


def resolve_bins(table: LogTable, bins: Bins) -> dict[int, Any]:
    """Return the entries of a mapping `bins` by column index."""
    if bins is None or isinstance(bins, Integral):
        return {}
    if not isinstance(bins, Mapping):
        raise TypeError(f"bins must be a count or a dict such as {{'lactate': 4}}, not {bins!r}")
    by_index = {resolve_selector(table.cells.header, "bins", name)[0]: bins[name] for name in bins}
    for index in by_index.keys() - {*table.columns["state"], *table.columns["action"]}:
        raise ValueError(
            f"bins names {table.cells.header[index]!r}, which is not a state or action column: "
            "add it to state="
        )
    return by_index


def is_continuous(table: LogTable, cells: pd.Series, distinct_values: list[Any]) -> bool:
    """Return whether `cells` are fractional numbers, most of which are distinct."""
    if len(distinct_values) < max(MIN_CONTINUOUS_VALUES, len(cells) / 2):
        return False
    try:
        return bool((table.read_numbers(cells, "label") % 1).any())
    except ValueError:
        return False


def cut_columns(
    table: LogTable, columns: Sequence[pd.Series], bins: Any
) -> tuple[list[Ints], list[Any]]:
    """Return each column's codes (-1 if missing), and the `pandas.Interval` of each code.

    `bins` is a number of quantiles of the first column, or a sequence of edges. The intervals are
    closed on the right, and the outer ones are unbounded. Empty intervals are omitted.
    """
    numbers = [np.full(len(cells), np.nan) for cells in columns]
    for cells, values in zip(columns, numbers, strict=True):
        values[cells.notna()] = table.read_numbers(cells.dropna(), "value")
    edges = _compute_edges(f"bins[{columns[0].name!r}]", numbers[0], bins)
    codes = [np.where(np.isnan(values), -1, edges.searchsorted(values)) for values in numbers]
    is_used = np.bincount(np.concatenate(codes) + 1, minlength=edges.size + 2)[1:] > 0
    new_codes = np.append(np.cumsum(is_used) - 1, -1).astype(np.int32)
    intervals = pd.IntervalIndex.from_breaks([-np.inf, *edges, np.inf])[is_used]
    return [new_codes[each] for each in codes], intervals.tolist()


def _compute_edges(name: str, values: Floats, bins: Any) -> Floats:
    if np.ndim(bins) == 0:
        count = min(check_count(name, bins), values.size)
        quantiles = np.unique(np.quantile(values, np.arange(1, count) / count))
        # Rounding to a thousandth of the smallest gap keeps the labels short.
        gaps = np.diff(np.unique([values.min(), *quantiles, values.max()]))
        decimals = 3 - int(np.floor(np.log10(gaps.min()))) if gaps.size else 3
        return np.array([round(float(quantile), decimals) for quantile in quantiles])
    edges = np.asarray(bins, np.float64)
    edges = check_finite(name, edges[~np.isinf(edges)] if edges.ndim == 1 else edges)
    if edges.ndim != 1 or (np.diff(edges) <= 0).any():
        raise ValueError(f"{name} must be a count or increasing edges, not {bins!r}")
    # Edges that span the data include the lowest value in their first interval.
    spans_values = edges.size > 2 and edges[0] == values.min() and edges[-1] >= values.max()
    return edges[1:] if spans_values else edges
