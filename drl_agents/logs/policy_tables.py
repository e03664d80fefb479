"""Tables of policies in the labels of a log or a model: reading, completing and building them."""

import os
from typing import Any

import numpy as np
import pandas as pd

from drl_agents.logs.cells import factorise_cells, read_numbers
from drl_agents.logs.reading import TableSource, read_table
from drl_agents.planning.policies import tabulate_policy
from drl_agents.planning.policy_choices import (
    COST_COLUMNS,
    RETURN_COLUMNS,
    find_label_columns,
    find_numeric_columns,
    is_labelled_form,
    read_choices,
)
from drl_agents.planning.policy_labels import encode_policy
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.labels import Labels, ModelLabels, format_labels


def read_policy_table(source: TableSource, labels: ModelLabels) -> pd.DataFrame:
    """Read a policy's table, as a DataFrame that `encode_policy` takes."""
    table = read_table(source, lambda header: bool(find_label_columns(header, labels.states)))
    numeric_names = {i: name for name, i in find_numeric_columns(table.header, labels).items()}
    columns: list[Any] = []
    for index, cells in enumerate(map(table.get_column, range(len(table.header)))):
        if (name := numeric_names.get(index)) is None:
            codes, values = factorise_cells(cells)
            columns.append(np.fromiter([*values, None], object).take(codes))
        elif name in (*RETURN_COLUMNS, *COST_COLUMNS):
            # A range is unbounded at one end, which a CSV file writes as inf or '-inf.
            texts = cells.astype(str).str.strip("' ")
            bounds = texts.map({"inf": np.inf, "-inf": -np.inf}).to_numpy(np.float64, copy=True)
            is_finite = np.isnan(bounds)
            bounds[is_finite] = read_numbers(cells[is_finite], name, table.separator)
            columns.append(bounds)
        else:
            columns.append(read_numbers(cells, name, table.separator))
    frame = pd.DataFrame(dict(enumerate(columns)), table.frame.index)
    return frame.set_axis(table.header, axis=1)


def read_candidate(
    policy: Any, mdp: FiniteMDP, visits: Floats, default: Floats
) -> tuple[Floats, list[str]]:
    """Return the probabilities (S, A) of any form of `policy`, and notes on what was assumed.

    A table or a mapping need not name every state: the others keep their rows of `default`.
    """
    labels, is_visited = mdp.labels, visits.any(axis=1)
    if isinstance(policy, str | os.PathLike):
        policy = read_policy_table(policy, labels)
    if not is_labelled_form(policy, labels):
        return tabulate_policy(encode_policy(policy, mdp), *labels.shape), []
    choices = read_choices(policy, labels, is_visited, "log")
    if choices.steps is not None or choices.returns is not None:
        raise ValueError("policy must depend only on the state, not on the step or the return")
    table = choices.tabulate(labels)
    is_omitted = ~table.any(axis=1)
    table[is_omitted] = default[is_omitted]
    if omitted := [labels.states[state] for state in np.flatnonzero(is_visited & is_omitted)]:
        return table, [
            f"The candidate follows the logged policy in the states that it omits, which have "
            f"{visits[is_omitted].sum() / visits.sum():.1%} of the rows: {format_labels(omitted)}."
        ]
    return table, []


def build_policy_frame(policy: Floats, labels: ModelLabels, visits: Floats) -> pd.DataFrame:
    """Return one row for each action that `policy` takes in a state with `visits` (S, A)."""
    counts = np.rint(visits).astype(np.int64)
    rows, columns = np.nonzero(policy * counts.any(axis=1, keepdims=True))
    numbers = {"action_visits": counts[rows, columns], "state_visits": counts.sum(axis=1)[rows]}
    if (policy[rows, columns] < 1).any():
        numbers = {"probability": policy[rows, columns], **numbers}
    frames = [
        _build_label_frame(labels.states, rows),
        _build_label_frame(labels.actions, columns),
        _build_label_frame(labels.actions, counts.argmax(axis=1)[rows]).add_prefix("most_logged_"),
        pd.DataFrame(numbers),
    ]
    return pd.concat(frames, axis=1)


def _build_label_frame(labels: Labels, indices: Ints) -> pd.DataFrame:
    """Return the labels at `indices`, with one column per component."""
    rows = [labels[index] if len(labels.columns) > 1 else (labels[index],) for index in indices]
    frame = pd.DataFrame(rows, columns=list(labels.columns), dtype=object)
    # Inferring a dtype for mixed types would change labels, such as 1 to 1.0.
    has_uniform_types = len({tuple(map(type, row)) for row in rows}) == 1
    return frame.infer_objects() if has_uniform_types else frame
