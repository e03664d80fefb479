"""Parsing a column's cells as categories, numbers or flags, with errors that locate a cell."""

from contextlib import suppress
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_bool_dtype, is_complex_dtype, is_numeric_dtype

from drl_agents.logs.reading import TEXT
from drl_agents.numerics.parallel import apply_in_chunks
from drl_envs.arrays import Bools, Floats, Ints

TRUE_WORDS = ("true", "t", "yes", "y", "1", "1.0", "1,0", "1.00", "1,00")
FALSE_WORDS = ("false", "f", "no", "n", "0", "0.0", "0,0", "0.00", "0,00")
# These may separate thousands, as may the mark that is not the decimal mark.
GROUP_MARKS = " '\u2019\u00a0\u202f"
CURRENCY_SIGNS = "$€£¥₹"
OTHER_MARK = {".": ",", ",": "."}
# Variances square a reward, and must still be finite.
MAX_MAGNITUDE = 1e100
RUN_SAMPLE_SIZE = 1000


class CellError(ValueError):
    """A cell is invalid. `index` is the position of its row in the table."""

    index: int


def raise_cell_error(cells: pd.Series, is_invalid: Bools, message: str) -> NoReturn:
    """Raise a `CellError` for the first invalid cell, whose value replaces ``{}`` in `message`."""
    index = int(is_invalid.argmax())
    value = repr(cells.iloc[index : index + 1].tolist()[0])
    other_count = int(is_invalid.sum()) - 1
    error = CellError(
        f"row {cells.index[index]}, column {cells.name!r}: "
        + message.replace("{}", value if len(value) <= 60 else f"{value[:60]}...")
        + (f" ({other_count:,} more with this error)" if other_count else "")
    )
    error.index = index
    raise error


def factorise_cells(cells: pd.Series) -> tuple[Ints, list[Any]]:
    """Return each cell's index among the distinct values (-1 if missing), and those values.

    Text from a file is stripped of surrounding whitespace.
    """
    if cells.dtype == TEXT:
        texts = pa.chunked_array(pa.array(cells))
        # In a sorted column, as a model's states are, hashing each run once halves the time.
        if len(texts) < RUN_SAMPLE_SIZE or _encode_runs(texts[:RUN_SAMPLE_SIZE])[1].mean() < 4:
            return _factorise_text(texts)
        firsts, lengths = _encode_runs(texts)
        codes, labels = _factorise_text(firsts)
        return codes.repeat(lengths), labels
    try:
        codes, values = pd.factorize(cells)
    except TypeError, NotImplementedError:
        # Parquet and JSON give tuples as arrays or lists, which are unhashable.
        codes, values = pd.factorize(pd.Series(list(map(_to_hashable, cells)), dtype=object))
    return codes, values.tolist()


def factorise_runs(cells: pd.Series) -> Ints:
    """Return the codes of `factorise_cells`, faster if equal cells are mostly adjacent."""
    if cells.dtype != TEXT:
        return factorise_cells(cells)[0]
    firsts, lengths = _encode_runs(pa.chunked_array(pa.array(cells)))
    encoded = pc.utf8_trim_whitespace(firsts).dictionary_encode().combine_chunks()
    codes = encoded.indices.to_numpy()
    codes = np.where(codes == pc.index(encoded.dictionary, "").as_py(), -1, codes)
    return np.asarray(codes.repeat(lengths))


def read_numbers(
    cells: pd.Series, role: str, separator: str | None = None, decimal: str | None = None
) -> Floats:
    """Return a column as finite numbers. `separator` is that of the file, if it is CSV."""
    if pa.array(cells).null_count if cells.dtype == TEXT else cells.hasnans:
        raise_cell_error(cells, cells.isna().to_numpy(), f"the {role} is missing")
    if is_numeric_dtype(cells) and not is_complex_dtype(cells):
        numbers = cells.to_numpy(np.float64)
    else:
        numbers = _parse_numbers(cells, role, "," if separator == ";" else ".", decimal)
    if not -MAX_MAGNITUDE <= numbers.min(initial=0) <= numbers.max(initial=0) <= MAX_MAGNITUDE:
        message = f"the {role} {{}} must be finite, within ±{MAX_MAGNITUDE:g}"
        raise_cell_error(cells, ~(np.abs(numbers) <= MAX_MAGNITUDE), message)
    return numbers


def read_flags(cells: pd.Series) -> Bools:
    """Return a column as bools. Blanks are False in a column that marks only what is true."""
    if is_bool_dtype(cells) and not cells.hasnans:
        return cells.to_numpy(np.bool_)
    codes, values = factorise_cells(cells)
    words = [str(value).strip().casefold() for value in values]
    # A missing cell has the code -1, which indexes the extra last entry.
    is_true = np.append(np.isin(words, TRUE_WORDS), False)
    is_false = np.append(np.isin(words, FALSE_WORDS), False)
    is_blank = np.array([*(not word for word in words), True])
    if (is_invalid := ~(is_true | is_false | is_blank)).any():
        message = "{} is not a boolean: use true or false, yes or no, 1 or 0"
        raise_cell_error(cells, is_invalid[codes], message)
    if is_false.any() and (is_blank[:-1].any() or codes.min() < 0):
        raise_cell_error(cells, is_blank[codes], "the boolean flag is missing")
    return apply_in_chunks(is_true.take, codes)


def _encode_runs(texts: pa.ChunkedArray) -> tuple[pa.ChunkedArray, Ints]:
    """Return the text and the length of each run of equal cells. A missing cell's text is ""."""
    texts = pc.fill_null(texts, "") if texts.null_count else texts
    is_first = np.append(True, pc.not_equal(texts[1:], texts[:-1]))
    return texts.filter(is_first), np.diff(np.flatnonzero(is_first), append=len(texts))


def _factorise_text(texts: pa.ChunkedArray) -> tuple[Ints, list[Any]]:
    encoded = texts.dictionary_encode(null_encoding="encode").combine_chunks()
    distinct_texts = encoded.dictionary.to_numpy(zero_copy_only=False).tolist()
    # An accent may be stored as part of its letter or separately, and looks the same.
    values = [normalize("NFC", text or "").strip() or None for text in distinct_texts]
    codes = encoded.indices.to_numpy()
    if values == distinct_texts and not encoded.dictionary.null_count:
        return codes, values
    merged_codes, distinct_values = pd.factorize(np.array(values, object))
    if distinct_values.size < len(values):
        codes = merged_codes.astype(np.int32)[codes]
    return codes, distinct_values.tolist()


def _to_hashable(cell: Any) -> Any:
    if isinstance(cell, dict):
        cell = list(cell.items())
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    return tuple(map(_to_hashable, cell)) if isinstance(cell, list | tuple) else cell


def _parse_numbers(cells: pd.Series, role: str, usual_mark: str, decimal: str | None) -> Floats:
    texts = cells if cells.dtype == TEXT else cells.astype(object).astype(str).astype(TEXT)
    # Plain numbers need none of the regular expressions below, which are ten times slower.
    with suppress(pa.ArrowInvalid):
        if (decimal or usual_mark) == ".":
            return _cast_to_floats(texts)
        if not texts.str.contains(".", regex=False).any():
            return _cast_to_floats(texts.str.replace(",", "."))
    # A column may have one currency's sign.
    signs = [sign for sign in CURRENCY_SIGNS if texts.str.contains(sign, regex=False).any()]
    texts = texts.str.replace(signs[0], "") if signs else texts
    texts = texts.str.strip().str.replace("\u2212", "-")
    # Accountants write a negative number as (1.5) or 1.5-.
    texts = texts.str.replace(r"^\((.+)\)$|^(.+)-$", r"-\1\2", regex=True)
    mark = decimal or _infer_decimal_mark(cells, texts, usual_mark)
    if (is_invalid := ~_match_numbers(texts, mark)).any():
        message = f"the {role} {{}} is not a number with the decimal mark {mark!r}"
        raise_cell_error(cells, is_invalid, message)
    digits = texts.str.replace(f"[{OTHER_MARK[mark]}{GROUP_MARKS}]", "", regex=True)
    return _cast_to_floats(digits.str.replace(mark, "."))


def _cast_to_floats(texts: pd.Series) -> Floats:
    return np.asarray(pa.array(texts).cast(pa.float64()))


def _infer_decimal_mark(cells: pd.Series, texts: pd.Series, usual_mark: str) -> str:
    """Return the mark under which more `texts` are numbers, or `usual_mark` if both fit all.

    A cell such as 1.234 fits both. Unless its mark is the usual one, it is ambiguous.
    """
    other_mark = OTHER_MARK[usual_mark]
    fits_usual, fits_other = _match_numbers(texts, usual_mark), _match_numbers(texts, other_mark)
    if (fits_usual != fits_other).any():
        return usual_mark if fits_usual.sum() >= fits_other.sum() else other_mark
    is_ambiguous = fits_usual & texts.str.contains(other_mark, regex=False).to_numpy(bool)
    if is_ambiguous.any():
        message = (
            f"{{}} is ambiguous: pass decimal={other_mark!r} if {other_mark!r} is the decimal "
            f"mark, or decimal={usual_mark!r} if it separates thousands"
        )
        raise_cell_error(cells, is_ambiguous, message)
    return usual_mark


def _match_numbers(texts: pd.Series, mark: str) -> Bools:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[mark]}{GROUP_MARKS}][0-9]{{3}})+"
    number = f"(?:(?:{grouped}|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return texts.str.contains(f"^[+-]?{number}(?:[eE][+-]?[0-9]+)?$").to_numpy(bool)
