import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.accuracy import theorem
from drl_agents import pac_bound, scalar_pac_bound, sweeps_needed

# V_max = 4, β = 4/3, β̄ = 2, and δ makes the logarithm 8.
PARAMETERS = {"gamma": 0.25, "r_max": 3, "n_pairs": 5, "n_atoms": 10, "delta": 100 / math.e**8}


def test_bounds_match_closed_form_values():
    assert pac_bound(100, **PARAMETERS) == pytest.approx(math.sqrt(8) * 2 * (0.005 + 0.4))
    assert sweeps_needed(0.5, **PARAMETERS) == math.ceil(6.53 * 4 * 4 * 8 / 0.25)
    scalar_bound = scalar_pac_bound(100, gamma=0.25, r_max=3, n_pairs=5, delta=10 / math.e**8)
    assert scalar_bound == pytest.approx(2 * 4 * 4 / 3 * (0.0025 + 0.4))


@given(
    fraction=st.floats(1e-4, 1),
    gamma=st.floats(0, 0.9999),
    r_max=st.floats(1e-3, 1e3),
    n_pairs=st.integers(1, 10**6),
    n_atoms=st.integers(2, 5000),
    delta=st.floats(1e-9, 0.999),
)
def test_bound_at_sweeps_needed_is_between_half_epsilon_and_epsilon(fraction, **parameters):
    epsilon = fraction * math.sqrt(parameters["r_max"] / (1 - parameters["gamma"]))
    assert epsilon / 2 < pac_bound(sweeps_needed(epsilon, **parameters), **parameters) <= epsilon


def test_measured_errors_are_below_non_vacuous_bounds():
    runs = theorem.measure_errors([1000], [51], seeds=5)
    bound = pac_bound(1000, n_atoms=51, **theorem.BOUND_KWARGS)
    assert 0 < runs["cramer_distance"].max() < bound < math.sqrt(2 * theorem.V_MAX)
    scalar_error = runs["mean_error"][runs["agent"] == "scalar"].max()
    assert 0 < scalar_error < scalar_pac_bound(1000, **theorem.BOUND_KWARGS) < 2 * theorem.V_MAX


def test_error_does_not_grow_with_atom_count():
    runs = theorem.measure_errors([500], [101, 1001], seeds=4)
    coarse, fine = runs.groupby("agent", sort=False)["cramer_distance"].mean()[[101, 1001]]
    assert fine == pytest.approx(coarse, rel=0.1)


def test_bound_is_vacuous_on_combination_lock():
    assert pac_bound(5000, **theorem.PAPER_BOUND_KWARGS) > math.sqrt(2 * 15 / 0.001)


@pytest.mark.parametrize(
    ("name", "value"),
    [("gamma", 1), ("r_max", 0), ("n_pairs", 0), ("n_atoms", 1), ("delta", 0), ("delta", np.nan)],
)
def test_invalid_argument_error_names_parameter(name, value):
    for function in (pac_bound, sweeps_needed):
        with pytest.raises(ValueError, match=name):
            function(1, **PARAMETERS | {name: value})


@pytest.mark.parametrize("epsilon", [0, 2.01, 1e-200])
def test_out_of_range_epsilon_is_rejected(epsilon):
    with pytest.raises(ValueError, match="epsilon"):
        sweeps_needed(epsilon, **PARAMETERS)
