import math

import numpy as np
import pytest

from drl_agents.numerics.fourier import build_stencils, compute_phases


def test_phases_equal_the_complex_exponential():
    angles = np.random.default_rng(0).uniform(-10, 10, (100, 100))
    assert np.abs(compute_phases(angles) - np.exp(1j * angles)).max() < 4e-15


@pytest.mark.parametrize("order", [2, 6, 12])
def test_interpolation_error_is_within_the_remainder(order):
    nodes, points = np.geomspace(1, 20, 60), np.append(np.linspace(1, 20, 200), 1)
    indices, weights, remainders = build_stencils(nodes, points, order)
    errors = np.abs((np.exp(1j * nodes)[indices] * weights).sum(axis=1) - np.exp(1j * points))
    bounds = remainders / math.factorial(order)
    assert (errors <= bounds + 1e-13).all()
    assert errors.max() > bounds.max() / 3
