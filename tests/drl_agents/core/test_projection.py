import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from drl_agents import project
from tests.literal import compute_literal_projection

irregular_supports = st.lists(st.integers(-400, 400), min_size=2, max_size=9, unique=True).map(
    lambda steps: np.sort(steps) / 8
)
uniform_supports = st.integers(2, 60).map(lambda n: np.linspace(-7, 11, n))
point_masses = st.lists(st.tuples(st.floats(-60, 60), st.floats(0, 1)), min_size=1, max_size=12)


@given(irregular_supports | uniform_supports, point_masses)
def test_projection_matches_reference_implementation(atoms, points):
    values, mass = np.transpose(points)
    projected = project(values, mass, atoms)
    assert_allclose(projected, compute_literal_projection(values, mass, atoms), atol=1e-11)
    assert projected.min() >= 0


@given(irregular_supports | uniform_supports, point_masses)
def test_projection_preserves_mean_of_clipped_values(atoms, points):
    values, mass = np.transpose(points)
    clipped = values.clip(atoms[0], atoms[-1])
    assert project(values, mass, atoms) @ atoms == pytest.approx(mass @ clipped, abs=1e-10)


def test_batches_broadcast_across_chunks():
    rng = np.random.default_rng(0)
    atoms, values = np.linspace(-1, 1, 40), rng.normal(size=(300, 1, 5))
    mass = rng.dirichlet(np.ones(5), 3)
    expected = [[compute_literal_projection(row[0], p, atoms) for p in mass] for row in values]
    assert_allclose(project(values, mass, atoms), expected, atol=1e-13)


def test_projection_does_not_modify_arguments():
    values, mass = np.array([0.5, 2.0]), np.array([0.5, 0.5])
    project(values, mass, [0, 1, 2])
    assert (values.tolist(), mass.tolist()) == ([0.5, 2.0], [0.5, 0.5])


@pytest.mark.parametrize(
    ("values", "mass", "atoms", "message"),
    [
        ([0, np.nan], [0.5, 0.5], [0, 1], r"values\[1\] is nan"),
        ([0, 1], [[1, 0], [0, np.inf]], [0, 1], r"probabilities\[1, 1\] is inf"),
        ([0, 1, 2], [0.5, 0.5], [0, 1], "do not match"),
        ([0], [1], [0, 1, 1], r"atoms\[2\] = 1 follows atoms\[1\] = 1"),
        ([0], [1], [0], "N ≥ 2"),
    ],
)
def test_invalid_argument_error_names_parameter(values, mass, atoms, message):
    with pytest.raises(ValueError, match=message):
        project(values, mass, atoms)
