"""`read_mdp`: a known model from a table with one outcome per row."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from drl_agents.logs.cells import CellError, raise_cell_error, read_flags
from drl_agents.logs.columns import ColumnSelector, format_names
from drl_agents.logs.labels import encode_labels
from drl_agents.logs.reading import TableSource
from drl_agents.logs.table import LogTable, read_log_table
from drl_agents.numerics.parallel import map_in_threads
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import ROUNDING_TOLERANCE, SUM_TOLERANCE, check_model_size
from drl_envs.labels import Labels, ModelLabels, format_labels
from drl_envs.mdp import ModelKeywords, build_model
from drl_envs.outcomes import OutcomeList, PairSumError, add_terminal_states


def read_mdp(
    table_or_path: TableSource,
    initial_state: Any = None,
    gamma: float | None = None,
    *,
    terminal_states: Iterable[Hashable] = (),
    state: ColumnSelector = None,
    action: ColumnSelector = None,
    next_state: ColumnSelector = None,
    probability: ColumnSelector = None,
    reward: ColumnSelector = None,
    cost: ColumnSelector = None,
    terminated: ColumnSelector = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
) -> FiniteMDP:
    """Read a model from a table with one outcome per row.

    The actions that have no row in a state are masked there. Integer labels are indexed in
    ascending order, and the others in order of appearance.

    Parameters
    ----------
    table_or_path : DataFrame or path
        The table, in any format that `estimate_mdp` reads.
    initial_state : hashable or dict, optional
        The state in which episodes start, or ``{state: probability}``; by default, that of the
        first row.
    gamma : float, optional
        The discount in [0, 1] that agents and solvers use by default.
    terminal_states : iterable of hashable, optional
        The states in which an episode terminates. They need no rows.
    state, action, next_state, probability : column name, optional
        Required columns. By default they are detected by name. For the first three, a list of names
        gives labels that are tuples.
    reward, cost : column name, optional
        One of these is required. With `cost`, the model's rewards are the negated costs, and
        reports, tables and plots show costs.
    terminated : column name or False, optional
        An optional column of flags. A terminating row's next state may be blank, or have no rows.
    decimal, encoding, skip_rows : optional
        As in `estimate_mdp`.

    Returns
    -------
    FiniteMDP
        The model, with the table's labels.

    Raises
    ------
    ValueError
        If a column is missing or ambiguous, a cell is invalid, a next state has no rows, or the
        probabilities of a state and action do not sum to 1. The message names the row and its
        labels.
    TypeError
        If `table_or_path` is neither a DataFrame nor a path.
    FileNotFoundError
        If the path does not exist.

    Examples
    --------
    >>> import pandas as pd
    >>> rows = [
    ...     ("new", "run", "new", 0.9, 20),
    ...     ("new", "run", "worn", 0.1, 20),
    ...     ("worn", "replace", "new", 1.0, 900),
    ... ]
    >>> columns = ["state", "action", "next state", "probability", "cost"]
    >>> mdp = read_mdp(pd.DataFrame(rows, columns=columns))
    >>> mdp, mdp.state_labels
    (<FiniteMDP: 2 states, 2 actions, 6 outcomes, gamma=None, costs>, ['new', 'worn'])
    """
    selectors = {
        "state": state,
        "action": action,
        "next_state": next_state,
        "probability": probability,
        "reward": reward,
        "cost": cost,
        "terminated": terminated,
        "episode": False,
        "step": False,
    }
    table = read_log_table(
        table_or_path, selectors, decimal=decimal, encoding=encoding, skip_rows=skip_rows
    )
    _check_roles(table)
    try:
        labels, outcome_list = _read_outcomes(table, terminal_states)
    except CellError as error:
        raise ValueError(f"{error}{_format_labels(table, error.index)}") from None
    if initial_state is None:
        initial_state = labels.states[outcome_list.pairs[0] // len(labels.actions)]
    keywords: ModelKeywords = {"gamma": gamma, "costs": labels.has_costs}
    model = add_terminal_states(labels, outcome_list, outcome_list.pairs)
    try:
        return build_model(FiniteMDP, model, None, keywords).with_initial_state(initial_state)
    except PairSumError as error:
        rows = table.cells.frame.index[outcome_list.pairs == error.pair].tolist()
        raise ValueError(f"row{'s' * (len(rows) > 1)} {format_labels(rows)}: {error}") from None


def _check_roles(table: LogTable) -> None:
    for role in "probability", "next_state":
        if role not in table:
            raise ValueError(
                f"found no {role} column among {format_names(table.cells.header)}: pass its name, "
                f"as in {role}='my column', or read logged transitions with estimate_mdp"
            )
    if "reward" in table and "cost" in table:
        raise ValueError(
            "the table has a reward and a cost column: select one with reward= or cost="
        )


def _read_outcomes(
    table: LogTable, terminal_states: Iterable[Hashable]
) -> tuple[ModelLabels, OutcomeList]:
    """Return the labels and one outcome per row. With costs, its `rewards` are the costs."""
    role = table.reward_role
    parsers: list[Callable[[], Any]] = [
        lambda: encode_labels(table, None, "state", "next_state", is_model=True),
        lambda: encode_labels(table, None, "action", is_model=True),
        lambda: _read_probabilities(table),
        lambda: table.read_numbers(table.get_columns(role)[0], role),
    ]
    ((states, next_states), state_labels), ((actions,), action_labels), probabilities, rewards = (
        map_in_threads(operator.call, parsers)
    )
    labels = ModelLabels(
        Labels("state", state_labels, table.get_column_names("state")),
        Labels("action", action_labels, table.get_column_names("action")),
        role == "cost",
    )
    n_states, n_actions = labels.shape
    check_model_size(f"a model of {n_states:,} × {n_actions:,} pairs", n_states * n_actions)

    terminated = np.zeros(states.size, np.bool_)
    if flag_role := next((each for each in ("terminated", "done") if each in table), None):
        terminated = read_flags(table.get_columns(flag_role)[0])
    if isinstance(terminal_states, str) or not isinstance(terminal_states, Iterable):
        terminal_states = [terminal_states]
    if indices := [labels.states.encode("terminal_states", each) for each in terminal_states]:
        terminated = terminated | np.isin(next_states, indices)
    _check_next_states(table, states, next_states, ~terminated & (probabilities > 0))
    if next_states.min() < 0:
        next_states = np.where(next_states < 0, states, next_states)
    pairs = states * np.int32(n_actions) + actions
    return labels, OutcomeList(pairs, probabilities, next_states, rewards, terminated)


def _read_probabilities(table: LogTable) -> Floats:
    (cells,) = table.get_columns("probability")
    try:
        probabilities = table.read_numbers(cells, "probability")
    except CellError:
        # A spreadsheet exports a cell that is formatted as a percentage with its sign.
        texts = cells.astype("string").str.strip()
        probabilities = table.read_numbers(texts.str.removesuffix("%"), "probability")
        probabilities = probabilities / np.where(texts.str.endswith("%"), 100, 1)
    is_invalid = (probabilities < -ROUNDING_TOLERANCE) | (probabilities > 1 + SUM_TOLERANCE)
    if is_invalid.any():
        raise_cell_error(cells, is_invalid, "the probability {} must be from 0 to 1")
    return probabilities


def _check_next_states(table: LogTable, states: Ints, next_states: Ints, continues: Bools) -> None:
    """Reject a row that `continues` to a blank state, or to one without rows, as a typo does."""
    # A missing cell has the index -1, which selects the extra last entry.
    has_rows = np.zeros(max(states.max(), next_states.max()) + 2, np.bool_)
    has_rows[states] = True
    if has_rows[:-1].all() and next_states.min() >= 0:
        return
    if (is_invalid := continues & ~has_rows.take(next_states)).any():
        message = (
            "the next state {} has no rows; if episodes end there, add a terminated column, or "
            "list it in terminal_states="
        )
        if next_states[is_invalid.argmax()] < 0:
            message = "the next state is missing, but the row does not terminate"
        raise_cell_error(table.get_columns("next_state")[0], is_invalid, message)


def _format_labels(table: LogTable, index: int) -> str:
    """Return the state and action cells of a row, for a message; nothing if one is missing."""
    texts = []
    for role in "state", "action":
        cells = table.cells.frame[table.columns[role]].iloc[index]
        if cells.hasnans:
            return ""
        texts.append(f"{role} {tuple(cells) if len(cells) > 1 else cells.tolist()[0]!r}")
    return f", in {', '.join(texts)}"
