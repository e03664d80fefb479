"""Argument validation for both packages. Each error names the argument and the invalid index."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drl_envs.arrays import Bools, Floats

# Admits the rounding error of probabilities that were normalised in float32.
SUM_TOLERANCE = 1e-5
# A probability computed as 1 - sum(others) can round to this far below zero.
ROUNDING_TOLERANCE = 1e-7
MAX_OUTCOMES = 2**27
BYTES_PER_OUTCOME = 21
MAX_ARRAY_BYTES = 2**31


def check_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, brackets: str = "[]"
) -> float:
    """Return `value` as a finite float between `low` and `high`.

    `brackets` says which bounds are inclusive: "[]", "(]", "[)" or "()".
    """
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")
    satisfies_low = number >= low if brackets[0] == "[" else number > low
    satisfies_high = number <= high if brackets[1] == "]" else number < high
    if not (satisfies_low and satisfies_high):
        raise ValueError(
            f"{name} must be in {brackets[0]}{low:g}, {high:g}{brackets[1]}, not {number:g}"
        )
    return number


def check_gamma(gamma: object) -> float:
    """Return the discount `gamma` as a float in [0, 1]."""
    return check_number("gamma", gamma, 0, 1)


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`. Integral floats such as 1e6 are accepted."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 != 0:
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if (count := int(math.floor(value))) < minimum:  # noqa: RUF046 (a Real floors to an Integral)
        raise ValueError(f"{name} must be at least {minimum}, not {count}")
    return count


def check_index(name: str, value: object, size: int) -> int:
    """Return a Python, NumPy or 0-d array integer as an int in [0, size)."""
    if isinstance(value, np.ndarray):
        if value.ndim:
            raise ValueError(f"{name} must be one integer, not an array of shape {value.shape}")
        value = value.item()
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer from 0 to {size - 1}, not {value!r}")
    if not 0 <= int(value) < size:
        raise ValueError(f"{name} must be from 0 to {size - 1}, not {value}")
    return int(value)


def check_indices(name: str, values: ArrayLike, size: int) -> NDArray[np.intp]:
    """Return `values` as an intp array with entries in [0, size)."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    indices = array.astype(np.intp, copy=False)
    # Viewed as unsigned, a negative index exceeds `size`, so one pass checks both bounds.
    if indices.size and indices.view(np.uintp).max() >= size:
        invalid = (array < 0) | (array >= size)
        raise ValueError(
            f"{format_first_index(name, invalid)} must be from 0 to {size - 1}, "
            f"not {array[invalid][0]}"
        )
    return indices


def check_numbers(name: str, values: ArrayLike, *shapes: tuple[int, ...]) -> NDArray[Any]:
    """Return `values` as a real array, keeping its dtype. Its shape must be in `shapes`, if any."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a regular array of numbers: {error}") from None
    if array.dtype.kind == "O" and all(isinstance(entry, Real) for entry in array.flat):
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype.name} values")
    if shapes and array.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, not {array.shape}"
        )
    return array


def check_flags(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Bools:
    """Return a new bool array of the given `shape`, from bools or from zeros and ones."""
    array = check_numbers(name, values, shape)
    flags = array.astype(np.bool_)
    if array.dtype != np.bool_ and (invalid := flags != array).any():
        raise ValueError(
            f"{format_first_index(name, invalid)} must be True or False, not {array[invalid][0]}"
        )
    return flags


def check_finite(name: str, values: ArrayLike) -> Floats:
    """Return `values` as a float64 array with no NaN or infinity."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None
    if not (finite := np.isfinite(array)).all():
        raise ValueError(
            f"{format_first_index(name, ~finite)} is {array[~finite][0]}, but must be finite"
        )
    return array


def check_probabilities(name: str, values: ArrayLike) -> Floats:
    """Return probability vectors along the last axis, clipped at 0 and renormalised."""
    array = check_finite(name, values)
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array of probabilities, not a single number")
    if (negative := array < -SUM_TOLERANCE).any():
        raise ValueError(
            f"{format_first_index(name, negative)} is negative: {array[negative][0]:g}"
        )
    array = np.maximum(array, 0)
    totals = array.sum(axis=-1)
    if (invalid := np.abs(totals - 1) > SUM_TOLERANCE).any():
        raise ValueError(
            f"{format_first_index(name, invalid)} sums to {totals[invalid].flat[0]:g}, not to 1"
        )
    array /= totals[..., None]
    return array


def check_model_size(description: str, outcomes: int) -> None:
    """Raise ValueError if `outcomes` exceeds MAX_OUTCOMES. Call before allocating."""
    if outcomes > MAX_OUTCOMES:
        raise ValueError(
            f"{description} needs {outcomes:,} outcomes "
            f"({outcomes * BYTES_PER_OUTCOME / 2**30:,.1f} GiB), "
            f"above the limit of {MAX_OUTCOMES:,}"
        )


def check_array_size(description: str, *shape: int, itemsize: int = 8) -> None:
    """Raise ValueError if an array of `shape` exceeds MAX_ARRAY_BYTES. Call before allocating."""
    if (byte_count := math.prod(shape) * itemsize) > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{description} needs {' × '.join(f'{size:,}' for size in shape)} entries "
            f"({byte_count / 2**30:,.1f} GiB), above the limit of {MAX_ARRAY_BYTES / 2**30:g} GiB"
        )


def format_first_index(name: str, faulty: Bools) -> str:
    """Format the index of the first true entry of `faulty` as ``name[i, j]``."""
    if faulty.ndim == 0:
        return name
    return f"{name}[{', '.join(map(str, np.unravel_index(faulty.argmax(), faulty.shape)))}]"
