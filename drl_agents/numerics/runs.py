"""Runs of equal entries in a sorted array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from drl_envs.arrays import Ints


def find_runs(keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """Return the start and the length of each run of equal `keys`."""
    is_boundary = np.ones(keys.size + 1, np.bool_)
    np.not_equal(keys[1:], keys[:-1], out=is_boundary[1:-1])
    boundaries = is_boundary.nonzero()[0]
    return boundaries[:-1], boundaries[1:] - boundaries[:-1]
