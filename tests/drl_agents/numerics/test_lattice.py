import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from drl_agents.numerics.lattice import find_dyadic_lattice_unit, find_lattice_unit


def build_integer_lists(limit):
    return st.lists(st.integers(-limit, limit), min_size=1, max_size=6).filter(any)


@settings(max_examples=300)
@given(build_integer_lists(2**40), st.sampled_from([1, 6, 0.5, 1 / 64]))
@example([1, -(10**9)], 1)
@example([1_000_003, 2_000_000], 1)
@example([2**40 - 1, 2**40], 1)
def test_dyadic_unit_equals_gcd(integers, scale):
    values = scale * np.array(integers, dtype=float)
    assert find_dyadic_lattice_unit(values) == scale * math.gcd(*integers)


@settings(max_examples=300)
@given(build_integer_lists(10**4), st.sampled_from([1, 0.01, 0.3, 1 / 3, np.pi, 1e-30, 1e12]))
def test_unit_of_rounded_multiples_equals_scaled_gcd(integers, scale):
    unit = find_lattice_unit(scale * np.array(integers, dtype=float), 10**7)
    assert unit == pytest.approx(scale * math.gcd(*integers), rel=1e-14, abs=0)


@pytest.mark.parametrize("values", [[0, 0], [1, np.pi], [1, 2**0.5], [1e-300, 1e300]])
def test_zero_or_incommensurable_values_have_no_unit(values):
    assert find_lattice_unit(np.array(values, dtype=float), 10**7) is None


@pytest.mark.parametrize(("max_steps", "expected"), [(100, None), (101, 1)])
def test_max_steps_limits_the_largest_multiple(max_steps, expected):
    assert find_lattice_unit(np.array([2.0, -101]), max_steps) == expected


@pytest.mark.parametrize("values", [[0.1, 0.3], [1 / 128], [1, 2 + 2**-50], [2.0**45]])
def test_dyadic_unit_requires_exactly_summable_values(values):
    assert find_dyadic_lattice_unit(np.array(values, dtype=float)) is None


def test_dyadic_unit_of_zeros_is_one():
    assert find_dyadic_lattice_unit(np.zeros(3)) == 1
