"""Parsing of transition matrices and reward arrays, in the layouts of the common toolboxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.sparse import coo_array, vstack

from drl_envs.arrays import Bools, Ints
from drl_envs.checks import check_flags, check_indices, check_model_size, check_numbers
from drl_envs.labels import ModelLabels
from drl_envs.outcomes import OutcomeList, ParsedModel, add_terminal_loops

type Layout = Literal["state-action", "action-state"]

LAYOUT_SHAPES = frozendict(
    {"state-action": "(S, A, S) or (S*A, S)", "action-state": "(A, S, S) or (A*S, S)"}
)


@dataclass(frozen=True)
class _Rows:
    """The pair index of each row of the transition matrix, and the layout that gave them."""

    pairs: Ints
    n_states: int
    n_actions: int
    layout: Layout | None  # None if the user listed the pairs.


def parse_matrices(
    transitions: Any,
    rewards: Any,
    terminal: ArrayLike | None,
    layout: Layout | None,
    pair_indices: tuple[ArrayLike | None, ArrayLike | None],
    forbidden_value: float,
) -> ParsedModel:
    """Return the model of the arguments of `FiniteMDP.from_arrays`.

    A pair is masked if it has no row, or if its reward can be `forbidden_value`.
    """
    if layout is not None and layout not in LAYOUT_SHAPES:
        raise ValueError(f'layout must be "state-action" or "action-state", not {layout!r}')
    if layout is None:
        is_by_action = _is_array_list(transitions, 2) and len(set(np.shape(transitions[0]))) == 1
        layout = "action-state" if is_by_action else "state-action"
    matrix = _stack_arrays("transitions", transitions)
    if all(indices is None for indices in pair_indices):
        rows = _find_rows(matrix.shape, layout)
    else:
        rows = _read_rows(matrix.shape, *pair_indices)
    shape = rows.n_states, rows.n_actions
    entry_rows, next_states, probabilities = _find_nonzero_entries(matrix)
    outcome_rewards, is_forbidden = _gather_rewards(
        rewards, rows, entry_rows, next_states, forbidden_value
    )
    is_terminal = np.zeros(rows.n_states, np.bool_)
    if terminal is not None:
        is_terminal = check_flags("terminal", terminal, is_terminal.shape)
    outcome_list = OutcomeList(
        rows.pairs.take(entry_rows),
        probabilities,
        next_states,
        outcome_rewards,
        is_terminal[next_states],
    )
    if is_forbidden.any():
        outcome_list = outcome_list.select_outcomes(~is_forbidden[entry_rows])
    mask = np.zeros(shape, np.bool_)
    mask.ravel()[rows.pairs[~is_forbidden]] = True
    mask[is_terminal & ~mask.any(axis=1)] = True
    if not (has_action := mask.any(axis=1)).all():
        raise ValueError(
            f"state {has_action.argmin()} has no action with a finite reward: "
            "give it one, or mark it in terminal"
        )
    is_empty = (mask & is_terminal[:, None]).ravel()
    is_empty[outcome_list.pairs] = False
    outcome_list = add_terminal_loops(outcome_list, np.flatnonzero(is_empty), rows.n_actions)
    return ParsedModel(ModelLabels.from_shape(*shape), outcome_list, mask)


def _is_array_list(values: Any, ndim: int) -> bool:
    """Return whether `values` is a list, tuple or object array of arrays with `ndim` axes."""
    is_list = isinstance(values, Sequence) or (
        isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    )
    return is_list and len(values) > 0 and all(getattr(each, "ndim", 0) == ndim for each in values)


def _stack_arrays(name: str, values: Any) -> Any:
    """Return `values` as one dense or sparse array. A list of matrices has three axes."""
    if hasattr(values, "tocoo"):
        return values
    if not _is_array_list(values, 2):
        return check_numbers(name, values)
    if len(shapes := {each.shape for each in values}) > 1:
        raise ValueError(
            f"the matrices in {name} must have one shape in any layout, not {sorted(shapes)}"
        )
    if any(hasattr(each, "tocoo") for each in values):
        stacked: Any = vstack(list(map(coo_array, values)))
        return stacked.reshape((len(values), *shapes.pop()))
    return check_numbers(name, list(values))


def _find_rows(shape: tuple[int, ...], layout: Layout) -> _Rows:
    """Return the rows of transitions of this `shape`, in which every pair has one."""
    is_by_action = layout == "action-state"
    match shape:
        case (first, second, n_states) if n_states == (second if is_by_action else first):
            n_actions = first if is_by_action else second
        case (row_count, n_states) if n_states and row_count % n_states == 0:
            n_actions = row_count // n_states
        case _:
            n_states = n_actions = 0
    if not n_states * n_actions:
        other = next(each for each in LAYOUT_SHAPES if each != layout)
        raise ValueError(
            f"transitions must have shape {LAYOUT_SHAPES[layout]} with layout={layout!r}, not "
            f"{shape}; layout={other!r} takes {LAYOUT_SHAPES[other]}"
        )
    check_model_size("transitions", n_states * n_actions)
    pairs = np.arange(n_states * n_actions).reshape(n_states, n_actions)
    return _Rows((pairs.T if is_by_action else pairs).ravel(), n_states, n_actions, layout)


def _read_rows(shape: tuple[int, ...], states: Any, actions: Any) -> _Rows:
    """Return the rows of transitions of this `shape`, given the state and action of each."""
    if states is None or actions is None:
        raise ValueError("state_indices and action_indices must be given together")
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"with state_indices, transitions must have shape (L, S) in any layout, not {shape}"
        )
    states = check_numbers("state_indices", states, shape[:1])
    actions = check_numbers("action_indices", actions, shape[:1])
    n_states, n_actions = shape[1], int(max(actions.max(), 0)) + 1
    check_model_size(f"a model of {n_states:,} × {n_actions:,} pairs", n_states * n_actions)
    pairs = check_indices("state_indices", states, n_states) * n_actions
    pairs += check_indices("action_indices", actions, n_actions)
    return _Rows(pairs, n_states, n_actions, None)


def _find_nonzero_entries(matrix: Any) -> tuple[Ints, Ints, NDArray[Any]]:
    """Return the rows, columns and values of the non-zero entries; leading axes are merged."""
    if hasattr(matrix, "tocoo"):
        entries = _merge_leading_axes(matrix).tocoo()
        nonzero = slice(None) if entries.data.all() else entries.data != 0
        return entries.row[nonzero], entries.col[nonzero], entries.data[nonzero]
    is_nonzero = matrix != 0
    check_model_size("transitions", int(np.count_nonzero(is_nonzero)))
    rows, columns = np.divmod(np.flatnonzero(is_nonzero), matrix.shape[-1])
    return rows, columns, matrix[is_nonzero]


def _merge_leading_axes(array: Any) -> Any:
    return array if array.ndim == 2 else array.reshape((-1, array.shape[-1]))


def _gather_rewards(
    rewards: Any, rows: _Rows, entry_rows: Ints, next_states: Ints, forbidden_value: float
) -> tuple[NDArray[Any], Bools]:
    """Return the reward of each transition, and whether each row has the `forbidden_value`."""
    n_states, n_actions, row_count = rows.n_states, rows.n_actions, rows.pairs.size
    if rows.layout == "action-state" and _is_array_list(rewards, 1):
        rewards = check_numbers("rewards", list(rewards)).T
    table = _stack_arrays("rewards", rewards)
    tensor_shape = (n_states, n_actions, n_states)
    if rows.layout == "action-state":
        tensor_shape = (n_actions, n_states, n_states)
    by_state = [(n_states, n_actions), (n_states,), tensor_shape] if rows.layout else []
    shapes = [*by_state, (row_count,), (row_count, n_states)]
    if table.shape not in shapes:
        setting = f"layout={rows.layout!r}" if rows.layout else "state_indices, in any layout"
        raise ValueError(
            f"rewards must have shape {' or '.join(map(str, dict.fromkeys(shapes)))} with "
            f"{setting}, not {table.shape}"
        )
    if table.shape in by_state[:2] or table.ndim == 1:
        table = table.toarray() if hasattr(table, "toarray") else table
        if table.shape in by_state:
            table = table[np.divmod(rows.pairs, n_actions)[: table.ndim]]
        return table.take(entry_rows), table == forbidden_value
    if hasattr(table, "tocoo"):
        table = _merge_leading_axes(table).tocsr()
        is_forbidden = np.zeros(row_count, np.bool_)
    else:
        table = _merge_leading_axes(table)
        is_forbidden = (table == forbidden_value).all(axis=1)
    outcome_rewards = np.asarray(table[entry_rows, next_states]).ravel()
    is_forbidden[entry_rows[outcome_rewards == forbidden_value]] = True
    return outcome_rewards, is_forbidden
