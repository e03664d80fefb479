"""CSV output that is safe from formula injection in spreadsheet programs."""

import os
import re

lazy import pandas as pd

from drl_envs.files import open_atomically

FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `table` atomically, without its index. Formula-like text gets a leading apostrophe."""
    escaped = table.apply(
        lambda column: column if column.dtype.kind in "biuf" else column.map(_escape_formula)
    )
    with open_atomically(path) as file:
        # The writer quotes only the line breaks in `lineterminator`, so it must contain both.
        escaped.rename(columns=_escape_formula).to_csv(file, index=False, lineterminator="\r\n")


def _escape_formula(cell: object) -> object:
    text = str(cell)
    is_formula = FORMULA_PATTERN.match(text) and not NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else cell
