"""Solvers of x = b + Px for a substochastic P, selected by the structure of P's graph."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Literal

import numpy as np
from scipy.linalg.lapack import dgetrf, dgetrs
from scipy.sparse import eye_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, gcrotmk, splu
from threadpoolctl import ThreadpoolController

from drl_agents.numerics.graphs import label_components
from drl_agents.numerics.sparse import Sparse, build_csr, expand_row_indices, multiply_matrix
from drl_envs.arrays import Floats

type LinearMap = Callable[[Floats], Floats]

# Systems of up to SMALL_SYSTEM_SIZE unknowns are always dense; those over MAX_DENSE_SIZE never are.
SMALL_SYSTEM_SIZE, MAX_DENSE_SIZE = 192, 8192
MAX_KRYLOV_PRODUCTS = 20_000
MAX_KRYLOV_BASIS_ENTRIES = 2**26
PRODUCTS_PER_KRYLOV_STEP = 7
# The relative residual that rounding error alone can cause.
RESIDUAL_ROUNDING = 2.0**-48


class LinearSystem:
    """The system x = b + Px for a `matrix` P (n, n), to be solved for any number of vectors b.

    Gaussian elimination without pivoting subtracts nothing off the diagonal, so every entry of x,
    however small, has full relative precision. Where elimination would cause much fill-in, as on
    random graphs, a Krylov method is used; such graphs mix fast, so their values have similar
    magnitudes.
    """

    def __init__(self, matrix: Sparse | Floats) -> None:
        n = matrix.shape[0]
        self._direct_solver: LinearMap | None = None
        if not isinstance(matrix, np.ndarray):
            if n > SMALL_SYSTEM_SIZE:
                self._direct_solver = build_sparse_solver(matrix)
            if n <= SMALL_SYSTEM_SIZE or (n <= MAX_DENSE_SIZE and matrix.nnz > n * n // 4):
                matrix = matrix.toarray()
        self._matrix = matrix
        if isinstance(matrix, np.ndarray) and n <= SMALL_SYSTEM_SIZE:
            self._direct_solver = factorise_dense(matrix)

    def solve(self, b: Floats, guess: Floats | None = None) -> Floats:
        """Return x (n,). If I - P is numerically singular, x is non-finite or meaningless."""
        if self._direct_solver is None:
            matrix, n, guess = self._matrix, b.size, b if guess is None else guess
            if isinstance(matrix, np.ndarray):
                x, error_scales = solve_by_deflated_iteration(matrix, b, guess)
                converged = error_scales is not None
            else:
                # Cap the products at the cost of a dense factorisation.
                max_products = (
                    MAX_KRYLOV_PRODUCTS if n > MAX_DENSE_SIZE else n**3 // (45 * matrix.nnz + 2**19)
                )
                x, converged = (
                    solve_krylov(partial(multiply_matrix, matrix), b, guess, max_products)
                    if max_products > 80
                    else (b, False)
                )
            if converged:
                return x
            if isinstance(matrix, np.ndarray):
                self._direct_solver = factorise_dense(matrix)
            elif n <= MAX_DENSE_SIZE:
                self._direct_solver = factorise_dense(matrix.toarray())
            else:
                self._direct_solver = _factorise_sparse(matrix, "COLAMD")
        return self._direct_solver(b)

    def compute_error_scales(self, b: Floats, x: Floats) -> Floats:
        """Return the magnitude (n,) to which each entry's rounding error in x is proportional."""
        if self._direct_solver is None:
            return np.full(x.size, np.abs(x).max())
        return np.abs(x) if b.min() >= 0 or b.max() <= 0 else self._direct_solver(np.abs(b))

    def estimate_absolute_error(self, x: Floats) -> float:
        """Return the error of a solution `x` that is not proportional to each of its entries."""
        return 0 if self._direct_solver else 1e3 * RESIDUAL_ROUNDING * float(np.abs(x).max())


def build_sparse_solver(matrix: Sparse, *, allow_fill: bool = True) -> LinearMap | None:
    """Return a direct solver of x = b + Px, or None if elimination would cause much fill-in.

    Without `allow_fill`, fill-in within a band counts as too much.
    """
    n = matrix.shape[0]
    if np.diff(matrix.indptr).max() <= 1:
        return partial(_solve_by_pointer_jumping, matrix)
    if matrix.nnz > n * n // 16:
        return None
    _, labels = label_components(matrix)
    if np.square(np.bincount(labels), dtype=float).sum() <= 4 * matrix.nnz + n:
        # SciPy labels the components in topological order. In that order the matrix is block
        # triangular, with one small block per component.
        order = labels.argsort(kind="stable")
        solve_permuted = _factorise_sparse(matrix[order][:, order], "NATURAL")
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(n)
        return lambda b: solve_permuted(b[order])[inverse_order]
    if not allow_fill:
        return None
    bandwidth = _compute_bandwidth(matrix)
    if bandwidth**3 <= 3000 * matrix.nnz and n * bandwidth <= 200 * matrix.nnz:
        return _factorise_sparse(matrix, "COLAMD")
    return None


def solve_krylov(
    multiply: LinearMap, b: Floats, guess: Floats, max_products: int, tolerance: float = 0
) -> tuple[Floats, bool]:
    """Solve x = b + multiply(x) by GCROT.

    Return x, and whether its residual is within `tolerance` or rounding error. Each GCROT step
    applies `PRODUCTS_PER_KRYLOV_STEP` products, because a sparse product costs far less than the
    step's orthogonalisation.
    """

    def apply_matrix_power(x: Floats) -> Floats:
        for _ in range(PRODUCTS_PER_KRYLOV_STEP):
            x = multiply(x)
        return x

    operator = LinearOperator(
        (b.size, b.size), matvec=lambda x: x - apply_matrix_power(x), dtype=np.float64
    )
    basis_size = min(20, max(4, MAX_KRYLOV_BASIS_ENTRIES // (4 * b.size)))
    max_restarts = max(1, max_products // (2 * basis_size * PRODUCTS_PER_KRYLOV_STEP))
    x, previous_norm = guess, np.inf
    while True:
        residual = b + multiply(x) - x
        norm = np.abs(residual).max()
        target_norm = max(
            tolerance, RESIDUAL_ROUNDING * np.abs(x).max(), RESIDUAL_ROUNDING * np.abs(b).max()
        )
        if norm <= target_norm or not norm < previous_norm / 100:
            return x, bool(norm <= 100 * target_norm)
        # Iterative refinement: solving for a correction keeps rtol above GCROT's rounding error.
        right_side = residual = residual / norm
        for _ in range(PRODUCTS_PER_KRYLOV_STEP - 1):
            right_side = residual + multiply(right_side)
        rtol = max(1e-9, target_norm / norm / 2)
        # NumPy and SciPy each have a BLAS thread pool, and alternating calls make them contend.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            correction, _ = gcrotmk(
                operator, right_side, rtol=rtol, maxiter=max_restarts, m=basis_size
            )
        x, previous_norm = x + norm * correction, norm


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def solve_by_deflated_iteration(
    matrix: Sparse | Floats, b: Floats, guess: Floats
) -> tuple[Floats, Floats | None]:
    """Iterate while each pass halves the residual; return x and, if it converged, error scales.

    A chain that mixes fast makes the error nearly constant across states. Each pass solves for that
    constant, after one product if the matrix is dense, and otherwise several.
    """
    row_sums = matrix.dot(np.ones(b.size))
    extra_products = 0 if isinstance(matrix, np.ndarray) else PRODUCTS_PER_KRYLOV_STEP - 2
    exit_mass, x, previous_norm = b.size - row_sums.sum(), guess, np.inf
    while exit_mass > RESIDUAL_ROUNDING * b.size:
        residual = b + matrix.dot(x) - x
        norm = np.abs(residual).max()
        if not RESIDUAL_ROUNDING * np.abs(x).min() < norm < previous_norm / 2:
            error_scales = np.abs(b) + matrix.dot(np.abs(x))
            has_converged = (np.abs(residual) <= RESIDUAL_ROUNDING * error_scales).all()
            return x, error_scales if has_converged else None
        for _ in range(extra_products):
            x = x + residual
            residual = matrix @ residual
        x, previous_norm = x + residual + residual.sum() / exit_mass * row_sums, norm
    return x, None


def _solve_by_pointer_jumping(matrix: Sparse, b: Floats) -> Floats:
    """Solve a system with at most one entry per row. Each pass doubles the path length summed."""
    has_successor = np.diff(matrix.indptr) > 0
    weights, successors = np.zeros(b.size), np.arange(b.size)
    weights[has_successor], successors[has_successor] = matrix.data, matrix.indices
    x = b.copy()
    for _ in range(64):
        x += weights * x[successors]
        weights *= weights[successors]
        if not weights.any():
            break
        successors = successors[successors]
    return x


def factorise_dense(matrix: Floats) -> LinearMap:
    """Return a solver of x = b + Px by dense elimination. b may have several columns."""
    # The transpose of I - P is column diagonally dominant, so LAPACK swaps no rows.
    system = -matrix
    system.flat[:: len(system) + 1] += 1
    factors, pivots, _ = dgetrf(system.T, overwrite_a=True)
    return lambda b: dgetrs(factors, pivots, b, trans=1)[0]


def _factorise_sparse(matrix: Sparse, ordering: Literal["NATURAL", "COLAMD"]) -> LinearMap:
    system = (eye_array(matrix.shape[0], format="csr") - matrix).tocsc()
    with suppress(RuntimeError):  # SuperLU raises it for a singular matrix.
        options = {"SymmetricMode": True}
        return splu(system, ordering, diag_pivot_thresh=0, panel_size=2, options=options).solve
    return lambda b: np.full(b.size, np.nan)


def _compute_bandwidth(matrix: Sparse) -> int:
    """Return the bandwidth in reverse Cuthill-McKee order.

    A hub (a node of high in-degree, such as a reset state) is eliminated last and adds only 1.
    """
    n = matrix.shape[0]
    is_hub = np.bincount(matrix.indices, minlength=n) > 32 + 16 * matrix.nnz // n
    graph = build_csr(matrix.indptr, matrix.indices, matrix.data * ~is_hub[matrix.indices], n)
    ranks = reverse_cuthill_mckee(graph).argsort()
    edge_spans = np.abs(ranks[expand_row_indices(graph.indptr)] - ranks[graph.indices])
    return int(edge_spans.max(initial=0) + is_hub.sum())
