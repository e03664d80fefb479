"""Array type aliases, and helpers for ragged rows in CSR layout. Both packages use them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]
type Seed = int | np.random.Generator | None


def make_read_only[ArrayT: NDArray[Any]](array: ArrayT) -> ArrayT:
    """Clear the writeable flag of `array` in place, and return it."""
    array.flags.writeable = False
    return array


def compute_offsets(counts: Ints) -> Ints:
    """Return the CSR offsets, (n + 1,), of rows with lengths `counts`, (n,)."""
    offsets = np.zeros(len(counts) + 1, np.intp)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: Ints, counts: Ints) -> Ints:
    """Return the concatenation of ``arange(start, start + count)`` over all rows."""
    offsets = compute_offsets(counts)
    indices: Ints = np.repeat(starts - offsets[:-1], counts)
    indices += np.arange(offsets[-1])
    return indices
