"""Encoding the user's labels of states, actions and episodes as integers."""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from drl_agents.logs.bins import Bins, cut_columns, is_continuous, resolve_bins
from drl_agents.logs.cells import factorise_cells, factorise_runs, raise_cell_error
from drl_agents.logs.table import LogTable
from drl_agents.numerics.parallel import apply_in_chunks, map_in_threads
from drl_envs.arrays import Ints
from drl_envs.labels import sort_integer_labels


class EncodedLabels(NamedTuple):
    """One array of `codes` per role: each row's index into `labels`, or -1 if it is missing."""

    codes: list[Ints]
    labels: list[Any]


def encode_labels(
    table: LogTable, bins: Bins, *roles: str, is_model: bool = False
) -> EncodedLabels:
    """Encode the labels of those `roles` that `table` has, with one shared, sorted encoding.

    A label that spans several columns is a tuple. Labels of the first role must not be missing.
    A model's labels are never continuous, and only its integers are sorted, as in `from_outcomes`.
    """
    groups = zip(*(table.get_columns(role) for role in roles if role in table), strict=True)
    bins_by_index, components = resolve_bins(table, bins), []
    for index, columns in zip(table.columns[roles[0]], groups, strict=True):
        factorised = map_in_threads(factorise_cells, columns)
        _check_no_missing_labels(table, columns[0], factorised[0][0], roles[0])
        if index in bins_by_index:
            components.append(EncodedLabels(*cut_columns(table, columns, bins_by_index[index])))
        elif is_model or not is_continuous(table, columns[0], factorised[0][1]):
            components.append(_encode_component(columns, factorised, table.cells.is_text, is_model))
        elif isinstance(bins, Integral):
            components.append(EncodedLabels(*cut_columns(table, columns, bins)))
        else:
            name = columns[0].name
            raise ValueError(
                f"the {roles[0]} column {name!r} is continuous: it has {len(factorised[0][1]):,} "
                f"distinct values in {len(columns[0]):,} rows. Pass bins={{{name!r}: 4}} to cut it "
                "at quantiles, or a list of edges in place of the count"
            )
    return _combine_components(components)


def encode_episodes(table: LogTable) -> Ints | None:
    """Encode any episode ids, so that the codes are non-decreasing if episodes are contiguous."""
    ids = None
    for cells in table.get_columns("episode") if "episode" in table else ():
        codes = factorise_runs(cells)
        _check_no_missing_labels(table, cells, codes, "episode")
        ids = codes if ids is None else pd.factorize(ids.astype(np.int64) * len(cells) + codes)[0]
    return ids


def note_similar_labels(labels: list[Any], notes: list[str]) -> None:
    """Append a note on the first two `labels` that may be spellings of the same label."""
    components = (*(label if isinstance(label, tuple) else [label]) for label in labels)
    spellings: dict[str, str] = {}
    for text in dict.fromkeys(value for value in components if isinstance(value, str)):
        normalised = normalize("NFKC", text).casefold().strip().removesuffix(".0").rstrip(".")
        if (first_spelling := spellings.setdefault(normalised, text)) != text:
            notes.append(f"{first_spelling!r} and {text!r} are similar, but are distinct labels.")
            return


def _check_no_missing_labels(table: LogTable, cells: pd.Series, codes: Ints, role: str) -> None:
    if codes.min() < 0:
        hint = "; pandas reads the labels None and NA as missing unless keep_default_na=False"
        message = f"the {role} is missing{'' if table.cells.is_text else hint}"
        raise_cell_error(cells, codes < 0, message)


def _encode_component(
    columns: Sequence[pd.Series],
    factorised: list[tuple[Ints, list[Any]]],
    is_text: bool,
    is_model: bool,
) -> EncodedLabels:
    """Encode a column and its next-state column, if there is one, with a shared encoding."""
    column_values = [values for _, values in factorised]
    if is_text:
        with suppress(ValueError):
            column_values = [_parse_numeric_labels(texts) for texts in column_values]
    if len(columns) == 2:
        _check_next_state_format(columns[1], factorised[1][0], *column_values)
    labels = list(dict.fromkeys([*values for values in column_values]))
    labels = sort_integer_labels(labels)[0] if is_model else _sort_labels(labels)
    label_indices = dict(zip(labels, range(len(labels)), strict=True))
    # The narrowest dtype with some headroom: allocation costs more than the arithmetic.
    dtype = np.min_scalar_type(-2 * len(labels) - 2)
    # A missing cell has the code -1, which indexes the last entry of its lookup table.
    lookups = [
        np.array([*map(label_indices.__getitem__, values), -1], dtype) for values in column_values
    ]
    codes = [
        apply_in_chunks(lookup.take, column_codes)
        for lookup, (column_codes, _) in zip(lookups, factorised, strict=True)
    ]
    return EncodedLabels(codes, labels)


def _parse_numeric_labels(texts: list[str]) -> list[int] | list[float]:
    """Parse `texts` as numbers; raise ValueError unless each one round-trips through `str`."""
    with suppress(ValueError):
        integers = list(map(int, texts))
        if list(map(str, integers)) == texts:
            return integers
    floats = [float(text) for text in texts]
    if list(map(str, floats)) != texts or not np.isfinite(floats).all() or "-0.0" in texts:
        raise ValueError("the labels do not round-trip as numbers")
    return floats


def _check_next_state_format(
    cells: pd.Series, codes: Ints, states: list[Any], next_states: list[Any]
) -> None:
    """Reject a next state such as "1" or "1.0" if the state column has the label 1 instead."""
    # One label in common shows that both columns use the same format.
    if not set(states).isdisjoint(next_states):
        return
    spellings = {str(state).removesuffix(".0"): state for state in states}
    for index, label in enumerate(next_states):
        if (spelling := str(label).removesuffix(".0")) in spellings:
            message = (
                f"{{}} differs from the state {spellings[spelling]!r} only in type or format: "
                "use the same format in both columns"
            )
            raise_cell_error(cells, codes == index, message)


def _sort_labels(labels: list[Any]) -> list[Any]:
    """Sort `labels`. With mixed types, numbers come first and the rest are ordered by `repr`."""
    with suppress(TypeError):
        return sorted(labels)
    return sorted(
        labels, key=lambda label: (0, label, "") if isinstance(label, Real) else (1, 0, repr(label))
    )


def _combine_components(components: Sequence[EncodedLabels]) -> EncodedLabels:
    """Encode the observed combinations as tuples. A tuple is missing if any component is."""
    if len(components) == 1:
        return components[0]
    columns = [np.concatenate(component.codes) for component in components]
    is_present = np.logical_and.reduce([column >= 0 for column in columns])
    tuple_codes: Ints = np.zeros(int(is_present.sum()), np.int64)
    labels: list[tuple[Any, ...]] = [()]
    for component, column in zip(components, columns, strict=True):
        size = len(component.labels)
        tuple_codes, keys = pd.factorize(tuple_codes * size + column[is_present], sort=True)
        labels = [(*labels[key // size], component.labels[key % size]) for key in keys.tolist()]
    codes = np.full(is_present.size, -1, np.int32)
    codes[is_present] = tuple_codes
    return EncodedLabels(np.split(codes, len(components[0].codes)), labels)
