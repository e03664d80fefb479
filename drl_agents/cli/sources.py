"""What the argument ENV|FILE names: an env, a model or a log."""

import inspect
import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drl_agents.experiments.factories import parse_settings
from drl_envs import FiniteMDP
lazy from drl_agents.logs.columns import MULTI_COLUMN_ROLES, ROLE_ALIASES, has_probabilities
lazy from drl_agents.logs.model_table import read_mdp
lazy from drl_agents.logs.reading import Table
lazy from drl_agents.logs.table import read_cells


def is_file(source: str) -> bool:
    """Return whether `source` is meant as a path, and not as an env's id."""
    # A directory of Parquet parts is a table, but not any directory that has an env's name.
    return bool(
        Path(source).is_file()
        or any(Path(source).rglob("*.parquet"))
        or re.search(r"\.[A-Za-z]+$", source)
    )


def read_file(path: str, options: Namespace) -> FiniteMDP | Table:
    """Return the model in a saved file or in a table with probabilities, or else a log's cells."""
    arguments = _parse_table_arguments(options)
    if Path(path).suffix.lower() == ".npz":
        if arguments:
            raise ValueError(f"--table-args is for a table, but {path} is a saved model")
        return FiniteMDP.load(path)
    selectors = {role: arguments[role] for role in arguments.keys() & ROLE_ALIASES}
    with _explain_keywords():
        cells = read_cells(
            path, selectors, arguments.get("encoding", "utf-8"), arguments.get("skip_rows", 0)
        )
    if not has_probabilities(cells.header, selectors):
        return cells
    try:
        return call_with_table_arguments(read_mdp, cells, options)
    except ValueError as error:
        if {"episode", "step"} & {str(name).casefold() for name in cells.header}:
            error.add_note("if the file is a log, pass --table-args probability=False")
        raise


def call_with_table_arguments[T](
    reader: Callable[..., T], cells: Table, options: Namespace, **overrides: Any
) -> T:
    """Call `read_mdp` or `estimate_mdp` with the arguments of --table-args."""
    arguments = _parse_table_arguments(options)
    _, *parameters = inspect.signature(reader).parameters
    for name in arguments.keys() - parameters:
        raise ValueError(f"--table-args has no {name!r}; choose from {', '.join(parameters)}")
    with _explain_keywords():
        return reader(cells, **arguments | overrides)


def apply_initial_state(mdp: FiniteMDP, options: Namespace) -> FiniteMDP:
    """Return `mdp` with the state of --initial-state, if that is given."""
    if options.initial_state is None:
        return mdp
    states = mdp.state_labels
    return mdp.with_initial_state(states[states.encode("--initial-state", options.initial_state)])


def _parse_table_arguments(options: Namespace) -> dict[str, Any]:
    return {
        name: value.split(",")
        if isinstance(value, str) and name in (*MULTI_COLUMN_ROLES, "terminal_states")
        else value
        for name, value in parse_settings(options.table_args).items()
    }


@contextmanager
def _explain_keywords() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if re.search(r"\w=", str(error)):
            error.add_note("pass NAME=VALUE arguments after --table-args or --log-args")
        raise
