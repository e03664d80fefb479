"""Reading a table from a DataFrame, or from a CSV, workbook, JSON Lines or Parquet file.

This module knows no column's meaning. The caller says how to recognise the header.
"""

import csv
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_string_dtype
from pandas.io.common import get_handle  # type: ignore[import-not-found]
lazy import pyarrow.dataset

type TableSource = pd.DataFrame | str | os.PathLike[str] | Table
type HeaderTest = Callable[[Sequence[str]], bool]

# Unlike `object` this creates no Python strings, and unlike "category" it never reads 01 as 1.
TEXT = pd.ArrowDtype(pa.string())
SEPARATORS = ",;\t|"
# The header is among this many lines, after `skip_rows`.
MAX_HEADER_LINES = 50
LARGE_FILE_BYTES = 2**24
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}


@dataclass(frozen=True)
class Table:
    """The unparsed cells of a table.

    Attributes
    ----------
    frame : DataFrame
        The cells. Its column labels are indices into `header`. Its row labels are the user's: a
        file's rows are numbered as a spreadsheet shows them.
    header : list
        The user's column names.
    is_text : bool
        Whether the format has no types, so that every cell has the dtype `TEXT`.
    separator : str or None
        The delimiter of a CSV file.
    """

    frame: pd.DataFrame
    header: list[Any]
    is_text: bool = False
    separator: str | None = None

    def get_column(self, index: int) -> pd.Series:
        """Return a column under the user's name."""
        return pd.Series(self.frame[index], name=self.header[index], copy=False)


def read_table(
    source: TableSource, is_header: HeaderTest, encoding: str = "utf-8", skip_rows: int = 0
) -> Table:
    """Read `source`, whose format is given by its suffix; CSV for any other suffix.

    The header of a CSV file or workbook is the first row that passes `is_header`, after
    `skip_rows`. If none does, it is the first row with the most cells.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        return _wrap_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "table must be a pandas DataFrame or the path of a CSV, workbook, JSON Lines or "
            f"Parquet file, not {type(source).__name__}"
        )
    # An absolute path is never mistaken for a URL.
    path = Path(source).expanduser().absolute()
    path.stat()
    suffix = re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", path.name.lower())
    suffix = Path(suffix).suffix
    if suffix in (".parquet", ".pq") or path.is_dir():
        with _explain_errors(path, "Parquet"):
            return _wrap_frame(_read_parquet(path))
    # This codec also reads UTF-8 without a byte-order mark.
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    if suffix in (".jsonl", ".ndjson", ".json"):
        with _explain_errors(path, "JSON"):
            return _wrap_frame(_read_json(path, encoding, suffix != ".json"))
    if suffix in WORKBOOK_SUFFIXES:
        with _explain_errors(path, "a workbook"):
            return _read_workbook(path, is_header, skip_rows)
    with _explain_errors(path, "CSV"):
        return _read_csv(path, is_header, encoding, skip_rows)


def _wrap_frame(frame: pd.DataFrame) -> Table:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    return Table(frame.set_axis(range(frame.shape[1]), axis=1), list(frame.columns))


def _read_parquet(path: Path) -> pd.DataFrame:
    """Read a file, or the parts in a directory in numeric order: part 2 precedes part 10."""

    def split_digits(part: Path) -> list[str | int]:
        pieces = re.split(r"([0-9]+)", str(part))
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    # Arrow's discovery omits files such as _SUCCESS.
    parts = sorted(pyarrow.dataset.dataset(path).files, key=split_digits)
    options = {"partitioning": "hive", "partition_base_dir": str(path)} if path.is_dir() else {}
    frame: pd.DataFrame = pyarrow.dataset.dataset(parts, **options).to_table().to_pandas()
    return frame


def _read_json(path: Path, encoding: str, has_lines: bool) -> pd.DataFrame:
    frame = pd.read_json(
        path,
        lines=has_lines,
        encoding=encoding,
        dtype=False,
        precise_float=True,
    )
    frame = frame.astype({name: TEXT for name in frame if is_string_dtype(frame[name].dropna())})
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_workbook(path: Path, is_header: HeaderTest, skip_rows: int) -> Table:
    """Read the sheet that has the header. Its cells are text, as they would be in a CSV file."""
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine"
    )
    rows = {
        (name, index): row
        for name, sheet in sheets.items()
        for index, *row in sheet[skip_rows : skip_rows + MAX_HEADER_LINES].itertuples()
    }
    name, index = _find_header(rows, is_header)
    others = {other for (other, _), row in rows.items() if other != name and is_header(row)}
    if others:
        raise ValueError(
            f"the sheets {name!r} and {others.pop()!r} both have the columns: pass one of them as "
            "pandas.read_excel(path, sheet_name=...)"
        )
    cells = sheets[name][index:].astype(TEXT)
    return _split_header(cells.mask(cells == ""), index, None)


def _read_csv(path: Path, is_header: HeaderTest, encoding: str, skip_rows: int) -> Table:
    with get_handle(path, "r", encoding=encoding, compression="infer") as handles:
        lines = list(islice(handles.handle, skip_rows + MAX_HEADER_LINES))
        # The rest of a large file is not searched.
        blocks = iter(partial(handles.handle.read, 2**16), "")
        is_small = path.stat().st_size < LARGE_FILE_BYTES
        has_quotes = is_small and any('"' in text for text in chain(lines, blocks))
    if any("\0" in line for line in lines):
        raise ValueError("it contains NUL bytes, so it is binary or requires encoding='utf-16'")
    lines = [line[: csv.field_size_limit() // MAX_HEADER_LINES] for line in lines]
    rows: dict[tuple[int, str], list[str]] = {}
    for separator in SEPARATORS:
        # Like pandas, this counts a quoted line break as part of its row.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows |= {(index, separator): row for index, row in enumerate(reader) if index >= skip_rows}
    index, separator = _find_header(dict(sorted(rows.items())), is_header)
    # Skipping spaces doubles pandas's time, and only a quote after a space needs it.
    may_have_spaces = has_quotes or f"{separator} " in "".join(lines)
    # With the header read as a row, a longer row is an error instead of an index.
    cells = pd.read_csv(
        path,
        sep=separator,
        header=None,
        skiprows=index,
        dtype=TEXT,
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=may_have_spaces,
        skip_blank_lines=False,
        encoding=encoding,
    )
    return _split_header(cells, index, separator)


def _find_header[Key](rows: dict[Key, list[str]], is_header: HeaderTest) -> Key:
    sizes = {key: sum(bool(cell.strip()) for cell in row) for key, row in rows.items()}
    if not any(sizes.values()):
        raise ValueError(f"it is empty: there is no header in its first {MAX_HEADER_LINES} rows")
    widest = max(sizes, key=lambda key: sizes[key])
    return next((key for key, row in rows.items() if is_header(row)), widest)


def _split_header(cells: pd.DataFrame, skipped_count: int, separator: str | None) -> Table:
    """Return the table whose header is the first row of `cells`, without its blank rows."""
    header = cells.iloc[0].fillna("").str.strip().tolist()
    cells = cells.iloc[1:].set_axis(pd.RangeIndex(len(cells) - 1) + skipped_count + 2)
    # Even a row that consists of whitespace lacks its later cells, so few rows are examined.
    candidates = cells
    null_counts = {column: pa.array(cells[column]).null_count for column in cells.columns[1:]}
    if null_counts:
        column = min(null_counts, key=lambda each: null_counts[each])
        candidates = cells[cells[column].isna()] if null_counts[column] else cells.iloc[:0]
    is_blank = np.ones(len(candidates), np.bool_)
    for column in cells.columns:
        is_blank &= (candidates[column].fillna("").str.strip() == "").to_numpy(bool)
    frame = cells.drop(index=candidates.index[is_blank]) if is_blank.any() else cells
    return Table(frame, header, is_text=True, separator=separator)


@contextmanager
def _explain_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the exceptions of parsers and decompressors to a ValueError that names the file."""
    try:
        yield
    except MemoryError, PermissionError:
        raise
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not text in the expected encoding ({error}): save it as UTF-8, "
            "or pass its encoding, such as encoding='cp1252' or encoding='utf-16'"
        ) from None
    except Exception as error:
        reason = str(error).replace("Error tokenizing data. C error: ", "").strip()
        if "fields in line" in reason:
            reason += ": the row is longer than the header; quote cells that contain the separator"
        raise ValueError(f"{path.name} cannot be read as {format_name}: {reason}") from error
