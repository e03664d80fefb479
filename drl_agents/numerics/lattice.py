"""The greatest common divisor of floats: the unit of the lattice that contains them."""

import math
from fractions import Fraction

import numpy as np

from drl_envs.arrays import Floats

# A ratio this close to an integer, relatively, is that integer: 0.3 / 0.1 is not exactly 3.
RATIO_TOLERANCE = 1e-14
# Sums of multiples of DYADIC_RESOLUTION are exact in float64, with 3 bits to spare, up to
# MAX_DYADIC_STEPS multiples.
DYADIC_RESOLUTION, MAX_DYADIC_STEPS = 1 / 64, 2**50


def find_lattice_unit(values: Floats, max_steps: int) -> float | None:
    """Return the largest number of which every value is an integer multiple, up to rounding.

    Return None if all values are 0, or if some value would exceed `max_steps` units.
    """
    magnitudes = np.abs(values[values != 0])
    if not magnitudes.size:
        return None
    smallest, divisor = float(magnitudes.min()), 1
    max_ratio = float(magnitudes.max()) / smallest
    while divisor * max_ratio <= max_steps:
        multiples = magnitudes / smallest * divisor
        is_fractional = np.abs(multiples - multiples.round()) > RATIO_TOLERANCE * multiples
        if not is_fractional.any():
            return smallest / divisor
        ratio = Fraction(float(magnitudes[is_fractional].min())) / Fraction(smallest) * divisor
        if ratio.denominator * divisor * max_ratio > max_steps:
            # Recover the ratio of decimals such as 0.03 and 2.99 from their rounded values. With
            # a larger denominator, irrational ratios would pass RATIO_TOLERANCE too.
            ratio = ratio.limit_denominator(32 * math.isqrt(max_steps))
        divisor *= max(2, ratio.denominator)
    return None


def find_dyadic_lattice_unit(values: Floats) -> float | None:
    """Return the lattice unit if it is a multiple of 1/64 and divides every value exactly.

    Sums of such values have no rounding error. If all values are 0 the unit is 1.
    """
    if not values.any():
        return 1.0
    if np.abs(values).max() > MAX_DYADIC_STEPS * DYADIC_RESOLUTION:
        return None
    unit = find_lattice_unit(values, MAX_DYADIC_STEPS)
    if unit is None or unit % DYADIC_RESOLUTION or np.fmod(values, unit).any():
        return None
    return unit
