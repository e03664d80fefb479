"""Complex exponentials and polynomial interpolation, for characteristic functions."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drl_agents.numerics.parallel import split_range
from drl_envs.arrays import Floats, Ints

type Complexes = NDArray[np.complex128]

TABLE_SIZE, CHUNK_SIZE = 2**12, 2**13
# Below this many angles, the overhead of the table's operations exceeds its saving.
MIN_TABLE_ANGLES = 2**8


class Stencils(NamedTuple):
    """Lagrange interpolation: each point's node `indices` and `weights`, (points, order).

    The error at a point is at most its `remainders` times the largest derivative of that order,
    divided by the order's factorial.
    """

    indices: Ints
    weights: Floats
    remainders: Floats


@lru_cache(maxsize=4)
def get_roots_of_unity(count: int) -> Complexes:
    """Return exp(2πi·k/count) for k from 0 to count - 1. The array is shared."""
    return np.exp(np.fft.fftfreq(count) * (2j * np.pi))


def compute_phases(angles: Floats) -> Complexes:
    """Return exp(i·angles) as a root of unity times a Taylor polynomial; faster than `np.exp`."""
    if angles.size < MIN_TABLE_ANGLES:
        return np.exp(1j * angles)
    flat_angles, phases = angles.ravel(), np.empty(angles.size, np.complex128)
    for chunk in split_range(angles.size, CHUNK_SIZE):
        residuals = flat_angles[chunk] * (TABLE_SIZE / (2 * np.pi))
        # The clip only affects angles whose rounding error exceeds 2π.
        multiples = np.rint(residuals.clip(-(2.0**62), 2.0**62, out=residuals))
        residuals -= multiples
        residuals *= 2 * np.pi / TABLE_SIZE
        squares, result = residuals * residuals, phases[chunk]
        result.real = 1 + squares * (squares * (1 / 24) - 1 / 2)
        result.imag = residuals * (1 - squares * (1 / 6))
        result *= get_roots_of_unity(TABLE_SIZE).take(multiples.astype(np.int64) & (TABLE_SIZE - 1))
    return phases.reshape(angles.shape)


def build_stencils(nodes: Floats, points: Floats, order: int) -> Stencils:
    """Return the stencils that interpolate at `points` from the `order` sorted `nodes` around."""
    starts = (nodes.searchsorted(points) - order // 2).clip(0, nodes.size - order)
    indices = starts[:, None] + np.arange(order)
    offsets = points[:, None] - nodes[indices]
    weights = np.ones(indices.shape)
    for k in range(order):
        gaps = offsets[:, k, None] - offsets
        weights *= np.divide(offsets[:, k, None], gaps, out=np.ones_like(gaps), where=gaps != 0)
    return Stencils(indices, weights, np.abs(offsets).prod(axis=1))
