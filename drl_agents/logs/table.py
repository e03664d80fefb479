"""The columns of a log, or of a model's table, by role."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import pandas as pd

from drl_agents.logs.cells import read_numbers
from drl_agents.logs.columns import ColumnIndices, ColumnSelector, find_columns, has_columns
from drl_agents.logs.reading import Table, TableSource, read_table
from drl_envs.arrays import Floats
from drl_envs.checks import check_count


@dataclass(frozen=True)
class LogTable:
    """A table and the roles of its columns. ``role in table`` tests whether a role has one.

    Attributes
    ----------
    cells : Table
        The unparsed cells.
    columns : dict of str to list of int
        The column indices of each role.
    disabled_roles : set of str
        The roles for which the user passed False.
    decimal, dayfirst
        The arguments of `estimate_mdp`.
    """

    cells: Table
    columns: ColumnIndices
    disabled_roles: set[str]
    decimal: str | None = None
    dayfirst: bool | None = None

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    @property
    def reward_role(self) -> str:
        """The role that gives the rewards: "reward" if it has a column, and otherwise "cost"."""
        return "reward" if "reward" in self.columns else "cost"

    def get_columns(self, role: str) -> list[pd.Series]:
        """Return the columns of `role`, under the user's names."""
        return [self.cells.get_column(index) for index in self.columns[role]]

    def get_column_names(self, role: str) -> list[Hashable]:
        """Return the user's names for the columns of `role`."""
        return [self.cells.header[index] for index in self.columns[role]]

    def get_unused_columns(self) -> list[pd.Series]:
        """Return the columns that have no role."""
        used = {*indices for indices in self.columns.values()}
        indices = range(len(self.cells.header))
        return [self.cells.get_column(index) for index in indices if index not in used]

    def read_numbers(self, cells: pd.Series, role: str) -> Floats:
        """Return one of the columns as finite numbers."""
        return read_numbers(cells, role, self.cells.separator, self.decimal)


def read_cells(
    source: TableSource, selectors: Mapping[str, ColumnSelector], encoding: str, skip_rows: int
) -> Table:
    """Read `source`, whose header is the first row that has the required and the named columns."""
    skip_rows = check_count("skip_rows", skip_rows, 0)
    return read_table(source, lambda names: has_columns(names, selectors), encoding, skip_rows)


def read_log_table(
    source: TableSource,
    selectors: Mapping[str, ColumnSelector],
    *,
    decimal: str | None,
    encoding: str,
    skip_rows: int,
    dayfirst: bool | None = None,
) -> LogTable:
    """Read `source`, and find the columns that `selectors` name or that have a role's name."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    if dayfirst not in (None, True, False):
        raise ValueError(f"dayfirst must be True or False, not {dayfirst!r}")
    cells = read_cells(source, selectors, encoding, skip_rows)
    columns = find_columns(cells.header, selectors)
    if cells.frame.empty:
        raise ValueError("the table is empty: it has a header but no rows")
    disabled_roles = {role for role, selector in selectors.items() if selector is False}
    return LogTable(cells, columns, disabled_roles, decimal, dayfirst)
