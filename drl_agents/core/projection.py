"""The categorical projection Π_C, which splits each value's mass between its adjacent atoms."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from drl_agents.core.support import check_atoms, is_uniform_support
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_array_size, check_finite

# The approximate number of entries in a chunk, so that its temporary arrays stay in the cache.
CHUNK_ENTRIES = 20_000


def project(values: ArrayLike, probabilities: ArrayLike, atoms: ArrayLike) -> Floats:
    """Project discrete distributions onto a support, equation (4.4) of the paper.

    For a value y with zᵢ ≤ y ≤ zᵢ₊₁::

        Π_C δ_y = ((zᵢ₊₁ - y) δ_zᵢ + (y - zᵢ) δ_zᵢ₊₁) / (zᵢ₊₁ - zᵢ)

    Values outside [z₁, z_N] are clipped; inside, the mean is preserved. The map is linear, so it
    also applies to signed measures. The cost is O(M + N) per distribution.

    Parameters
    ----------
    values : array_like, broadcastable to (..., M)
        The locations of the point masses, in any order.
    probabilities : array_like, broadcastable to (..., M)
        The mass of each value. It need not sum to 1.
    atoms : array_like, shape (N,)
        The support: at least two strictly increasing atoms, with any spacing.

    Returns
    -------
    ndarray, shape (..., N)
        The mass of each atom.

    Raises
    ------
    ValueError
        If an entry is not finite, `atoms` is not a valid support, the shapes do not broadcast, or
        the result exceeds the array size limit.
    TypeError
        If an argument is not an array of numbers.

    References
    ----------
    Böck and Heitzinger, "Speedy Categorical Distributional Reinforcement Learning and
    Complexity Analysis", 2022.

    Examples
    --------
    >>> project([0.25, 7], [0.5, 0.5], atoms=[0, 1, 2]).tolist()
    [0.375, 0.125, 0.5]
    """
    atoms = check_atoms(atoms)
    values, mass = check_finite("values", values), check_finite("probabilities", probabilities)
    try:
        *batch_shape, width = shape = np.broadcast_shapes(values.shape, mass.shape, (1,))
    except ValueError:
        raise ValueError(
            f"values of shape {values.shape} do not match probabilities of shape {mass.shape}"
        ) from None
    check_array_size("The projection", *batch_shape, atoms.size)
    projected = np.empty((*batch_shape, atoms.size))
    rows = projected.reshape(-1, atoms.size)
    positions = np.broadcast_to(compute_positions(values, atoms), shape).reshape(len(rows), width)
    mass = np.broadcast_to(mass, shape).reshape(len(rows), width)
    buffer = ProjectionBuffer(len(rows), width, atoms.size)
    for chunk in buffer.iterate_chunks():
        buffer.positions[:], buffer.mass[:] = positions[chunk], mass[chunk]
        buffer(rows[chunk])
    return projected


def compute_positions(values: Floats, atoms: Floats) -> Floats:
    """Return the fractional atom index i + (y - zᵢ) / (zᵢ₊₁ - zᵢ) of each value y.

    The result has the shape of `values`, and is clipped to [0, N - 1].
    """
    last_index = atoms.size - 1
    if is_uniform_support(atoms):
        scaled: Floats = (values - atoms[0]) * (last_index / (atoms[-1] - atoms[0]))
        return scaled.clip(0, last_index)
    # `interp` tries the previous interval first, so sorted values cost O(1) each.
    return np.interp(values, atoms, np.arange(atoms.size))


def locate_values(values: Floats, atoms: Floats) -> tuple[Ints, Floats]:
    """Return each value's lower atom index i ≤ N - 2, and its projection weight on atom i + 1."""
    positions = compute_positions(values, atoms)
    lower_indices = np.minimum(positions.astype(np.intp), atoms.size - 2)
    return lower_indices, positions - lower_indices


class ProjectionBuffer:
    """Reusable buffers that project `n_rows` rows of `width` point masses onto `n_atoms` atoms.

    For each slice of `iterate_chunks`, fill `positions` (fractional atom indices) and `mass`, both
    of shape (chunk rows, width). Then call the object with the output rows of that chunk.
    """

    def __init__(self, n_rows: int, width: int, n_atoms: int) -> None:
        n_chunks = n_rows * max(width, n_atoms) // CHUNK_ENTRIES + 1
        self.n_rows, self._chunk_size = n_rows, max(1, math.ceil(n_rows / n_chunks))
        self.positions, self.mass, self._lower_indices = np.empty((3, self._chunk_size, width))
        self._upper_sums = np.empty((self._chunk_size, n_atoms))
        # Densifying a CSR matrix sums duplicate columns: the fastest scatter-add available.
        row_starts = np.arange(self._chunk_size + 1, dtype=np.int32) * width
        csr_arrays = self.mass.ravel(), np.zeros(self.mass.size, dtype=np.int32), row_starts
        self._matrix = csr_array(csr_arrays, shape=self._upper_sums.shape)

    def iterate_chunks(self) -> Iterator[slice]:
        """Yield row slices of equal length; the last may overlap the previous one."""
        for end in range(self._chunk_size, self.n_rows + self._chunk_size, self._chunk_size):
            yield slice(min(end, self.n_rows) - self._chunk_size, min(end, self.n_rows))

    def __call__(self, out: Floats) -> None:
        """Project the buffers into `out` (chunk rows, N). This overwrites the buffers."""
        matrix, upper_mass = self._matrix, self.positions
        matrix.indices[:] = np.floor(self.positions, out=self._lower_indices).ravel()
        upper_mass -= self._lower_indices
        upper_mass *= self.mass
        self.mass -= upper_mass
        for mass, sums in ((self.mass, out), (upper_mass, self._upper_sums)):
            matrix.data = mass.ravel()
            matrix.toarray(out=sums)
        # The upper mass at a row's last atom is zero, so the shift adds nothing to the next row.
        out.ravel()[1:] += self._upper_sums.ravel()[:-1]
