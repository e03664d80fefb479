"""A thread pool for cache-sized chunks of long arrays. Threads suffice: NumPy releases the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK_SIZE = 2**17


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return ``[function(item) for item in items]``, computed with one thread per core."""
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def split_range(length: int, size: int = CHUNK_SIZE) -> list[slice]:
    """Return consecutive slices of `size` indices that cover ``range(length)``."""
    return [slice(start, start + size) for start in range(0, length, size)]


def apply_in_chunks(function: Callable[..., NDArray[Any]], *arrays: NDArray[Any]) -> NDArray[Any]:
    """Return ``function(*arrays)`` for an elementwise function, without full-size temporaries."""
    if len(arrays[0]) <= CHUNK_SIZE:
        return function(*arrays)
    result = np.empty(len(arrays[0]), function(*(array[:1] for array in arrays)).dtype)

    def fill_chunk(chunk: slice) -> None:
        result[chunk] = function(*(array[chunk] for array in arrays))

    map_in_threads(fill_chunk, split_range(result.size))
    return result
