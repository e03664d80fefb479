"""Ragged rows in flat arrays, and CSR arrays built from them.

Row i occupies the entries ``offsets[i]:offsets[i + 1]``.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from drl_envs.arrays import Floats, Ints, compute_offsets, concatenate_ranges

type Sparse = csr_array[np.float64, tuple[int, int]]


def gather_row_entries(offsets: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Return the flat indices of the entries of `rows`, and each row's entry count."""
    starts = offsets[rows]
    counts = offsets[rows + 1] - starts
    return concatenate_ranges(starts, counts), counts


def split_rows(offsets: Ints, batch_size: int) -> Iterable[tuple[int, int]]:
    """Return (start, stop) row ranges of about `batch_size` entries each."""
    if offsets[-1] <= batch_size:
        return [(0, offsets.size - 1)]
    boundaries = offsets.searchsorted([*range(0, offsets[-1], batch_size), offsets[-1]])
    return pairwise(np.unique(boundaries).tolist())


def expand_row_indices(offsets: Ints) -> Ints:
    """Return the row index of each flat entry."""
    return np.arange(offsets.size - 1).repeat(offsets[1:] - offsets[:-1])


def build_csr(offsets: Ints, columns: Ints, weights: Floats, n_columns: int) -> Sparse:
    """Return a CSR array of the nonzero `weights`. It may share memory with the arguments."""
    if not (is_nonzero := weights != 0).all():
        offsets = offsets - np.flatnonzero(~is_nonzero).searchsorted(offsets)
        columns, weights = columns[is_nonzero], weights[is_nonzero]
    indices = columns.astype(np.int32, copy=False), offsets.astype(np.int32)
    return csr_array((weights, *indices), shape=(offsets.size - 1, n_columns))


def multiply_matrix(matrix: Sparse | Floats, operand: Floats) -> Floats:
    """Return ``matrix @ operand`` as a dense array."""
    return np.asarray(matrix @ operand)


def group_by_key(keys: Ints, n_keys: int) -> tuple[Ints, Ints]:
    """Return the indices that sort `keys`, and the offsets (n_keys + 1,) of each key's group."""
    return keys.argsort(kind="stable"), compute_offsets(np.bincount(keys, minlength=n_keys))
