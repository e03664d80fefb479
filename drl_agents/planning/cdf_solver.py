"""Categorical fixed points as linear systems in CDFs, on which the backup is substochastic."""

from functools import partial

import numpy as np
from scipy.sparse import coo_array

from drl_agents.numerics.linear import (
    MAX_KRYLOV_PRODUCTS,
    LinearMap,
    build_sparse_solver,
    solve_krylov,
)
from drl_agents.numerics.sparse import Sparse, multiply_matrix
from drl_envs.arrays import Floats, Ints, concatenate_ranges

# Iteration is faster than elimination with fill-in if episodes are short and the matrix is large.
SHORT_EPISODE_LENGTH, SMALL_MATRIX_ENTRIES = 200, 2**15


def build_cdf_matrix(
    starts: Floats,
    ends: Floats,
    first_rows: Ints,
    columns: Ints,
    weights: Floats,
    shape: tuple[int, int],
) -> Sparse:
    """Return the backup of CDFs, with one unknown per interval between adjacent atoms.

    With probability ``weights[i]``, the interval ``columns[i]`` is mapped onto the range from
    ``starts[i]`` to ``ends[i]``, in fractional atom indices, of the support whose first interval is
    ``first_rows[i]``. Projection averages a CDF over each interval, so an entry is the fraction of
    the row's interval that the range covers.
    """
    first_intervals = starts.astype(np.int32)
    counts = np.maximum(np.ceil(ends).astype(np.int32) - first_intervals, 0)
    rows = concatenate_ranges(first_intervals, counts)
    overlaps = np.minimum(ends.repeat(counts), rows + 1) - np.maximum(starts.repeat(counts), rows)
    overlaps *= weights.repeat(counts)
    rows += first_rows.repeat(counts)
    coordinates = rows.astype(np.int32), columns.astype(np.int32).repeat(counts)
    return coo_array((overlaps, coordinates), shape=shape).tocsr()


def build_cdf_solver(matrix: Sparse, tolerance: float, mean_length: float) -> LinearMap:
    """Return a solver of F = b + matrix @ F with a residual of at most `tolerance`.

    `mean_length` is the mean discounted episode length: iteration takes a few products per step.
    """
    allow_fill = mean_length > SHORT_EPISODE_LENGTH or matrix.nnz < SMALL_MATRIX_ENTRIES
    direct_solver = build_sparse_solver(matrix, allow_fill=allow_fill)
    return direct_solver or build_iterative_solver(partial(multiply_matrix, matrix), tolerance)


def build_iterative_solver(multiply: LinearMap, tolerance: float) -> LinearMap:
    """Return a solver of F = b + multiply(F) with a residual of at most `tolerance`."""

    def solve_system(b: Floats) -> Floats:
        cdfs = b
        while True:
            cdfs, converged = solve_krylov(multiply, b, cdfs, MAX_KRYLOV_PRODUCTS, tolerance)
            if converged:
                return cdfs
            # A Krylov method can stagnate; fixed-point iteration cannot.
            for _ in range(MAX_KRYLOV_PRODUCTS):
                cdfs = b + multiply(cdfs)

    return solve_system
