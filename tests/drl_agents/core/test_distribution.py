import copy
import pickle
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from drl_agents import (
    CVaR,
    EVaR,
    MeanVariance,
    ProbabilityAbove,
    ReturnDistribution,
    VaR,
    cramer_distance,
    wasserstein_distance,
)
from drl_agents.core.objectives import select_best_action

samples = st.lists(st.integers(-20, 20), min_size=1, max_size=30).map(np.array)


def build_empirical_distribution(values):
    return ReturnDistribution(values, np.full(len(values), 1 / len(values)))


@given(samples, st.data())
def test_risk_measures_match_order_statistics(values, data):
    distribution, sorted_values = build_empirical_distribution(values), np.sort(values)
    tail_size = data.draw(st.integers(1, len(values)))
    alpha = tail_size / len(values)
    assert distribution.mean() == pytest.approx(values.mean(), abs=1e-12)
    assert distribution.std() == pytest.approx(values.std(), abs=1e-9)
    assert distribution.mean_variance(0.3) == pytest.approx(
        values.mean() - 0.3 * values.var(), abs=1e-9
    )
    assert distribution.value_at_risk(alpha) == sorted_values[tail_size - 1]
    assert distribution.cvar(alpha) == pytest.approx(sorted_values[:tail_size].mean(), abs=1e-9)
    assert distribution.cvar(alpha, tail="upper") == pytest.approx(
        sorted_values[-tail_size:].mean(), abs=1e-9
    )
    assert distribution.cdf(sorted_values[tail_size - 1]) == pytest.approx(
        np.mean(values <= sorted_values[tail_size - 1])
    )


def test_cvar_splits_boundary_atom():
    assert build_empirical_distribution([-4, -3, -2, -1, 0]).cvar(0.25) == pytest.approx(-3.8)


def test_cdf_accepts_arrays_and_infinities():
    assert build_empirical_distribution([0, 1]).cdf([-np.inf, 0, 0.5, np.inf]).tolist() == [
        0,
        0.5,
        0.5,
        1,
    ]


@given(samples, samples)
def test_distances_on_different_supports_match_scipy(first, second):
    distribution, other = (
        build_empirical_distribution(first),
        build_empirical_distribution(second / 3),
    )
    expected = stats.wasserstein_distance(first, second / 3)
    assert distribution.wasserstein_distance(other) == pytest.approx(expected, abs=1e-9)
    expected = stats.energy_distance(first, second / 3) / np.sqrt(2)
    assert distribution.cramer_distance(other) == pytest.approx(expected, abs=1e-9)


def test_distances_reduce_last_axis():
    point_masses, atoms = np.eye(3), [0, 1, 5]
    assert wasserstein_distance(point_masses, point_masses[0], atoms).tolist() == [0, 1, 5]
    assert cramer_distance(point_masses, point_masses[1], atoms).tolist() == [1, 0, 2]
    with pytest.raises(ValueError, match=r"q must have shape \(..., 3\)"):
        cramer_distance(point_masses, [1, 0], atoms)


def test_sample_frequencies_match_probabilities():
    sampled_returns = ReturnDistribution([1, 5], [0.2, 0.8]).sample(
        10_000, np.random.default_rng(0)
    )
    assert stats.binomtest(int((sampled_returns == 1).sum()), 10_000, 0.2).pvalue > 0.01


def test_best_action_maximises_objective_and_breaks_ties_by_mean():
    distributions = [
        build_empirical_distribution([2, 2]),
        build_empirical_distribution([0, 6]),
        build_empirical_distribution([2, 3]),
    ]
    assert select_best_action(distributions, CVaR(1)) == 1
    assert (
        select_best_action(distributions, CVaR(0.5))
        == select_best_action(distributions, VaR(0.5))
        == 2
    )
    assert select_best_action(distributions, MeanVariance(10)) == 0
    assert select_best_action(distributions, ProbabilityAbove(3)) == 1


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda value: pickle.loads(pickle.dumps(value, protocol=4)),
        lambda value: pickle.loads(pickle.dumps(value, protocol=5)),
    ],
    ids=["deepcopy", "pickle-4", "pickle-5"],
)
def test_copy_has_equal_read_only_arrays(duplicate):
    copied = duplicate(ReturnDistribution([5, 1], [0.75, 0.25]))
    assert (copied.atoms.tolist(), copied.probabilities.tolist()) == ([1, 5], [0.25, 0.75])
    assert not copied.atoms.flags.writeable
    assert not copied.probabilities.flags.writeable


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReturnDistribution([0, 1], [0.5, 0.6]), "probabilities sums to 1.1"),
        (lambda: ReturnDistribution([0, 1], [1.5, -0.5]), r"probabilities\[1\] is negative"),
        (lambda: ReturnDistribution([0, np.nan], [0.5, 0.5]), r"atoms\[1\] is nan"),
        (lambda: ReturnDistribution([0, 1, 2], [0.5, 0.5]), "must both have shape"),
        (lambda: build_empirical_distribution([0]).cvar(0), r"alpha must be in \(0, 1\]"),
        (lambda: build_empirical_distribution([0]).cvar(0.5, tail="left"), "tail must be"),
        (lambda: build_empirical_distribution([0]).value_at_risk(np.nan), "alpha must be finite"),
        (lambda: MeanVariance(-1), "lam must be in"),
    ],
)
def test_invalid_argument_error_names_parameter(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("beta", [1e-14, 0.3, 1e3])
def test_entropic_risk_matches_its_definition_at_any_offset(beta):
    returns = ReturnDistribution(1e6 + np.array([-4, 2, 10, -50]), [0.25, 0.25, 0.5, 0])
    with localcontext(prec=60):
        moment = sum(
            Decimal(p) * (Decimal(-beta) * z).exp() for z, p in ((-4, 0.25), (2, 0.25), (10, 0.5))
        )
        expected = float(-moment.ln() / Decimal(beta))
    assert returns.entropic_risk(beta) - 1e6 == pytest.approx(expected, abs=1e-8)


def test_evar_matches_normal_closed_form_and_lowest_atom():
    atoms = np.linspace(-12, 12, 2001)
    returns = ReturnDistribution(
        5 + 2 * atoms, np.exp(-(atoms**2) / 2) / np.exp(-(atoms**2) / 2).sum()
    )
    assert returns.evar(0.05) == pytest.approx(5 - 2 * np.sqrt(-2 * np.log(0.05)))
    assert returns.evar(1) == pytest.approx(5)
    assert ReturnDistribution([0, 6], [0.5, 0.5]).evar(0.25) == 0


@pytest.mark.parametrize("objective_class", [CVaR, VaR, EVaR])
def test_confidence_is_one_minus_alpha(objective_class):
    assert objective_class(confidence=0.95) == objective_class(0.05) != objective_class(0.95)
    with pytest.raises(TypeError, match="either alpha or confidence"):
        objective_class(0.05, confidence=0.95)
    with pytest.raises(ValueError, match="confidence must be in"):
        objective_class(confidence=95)


def test_objectives_measure_the_highest_costs():
    costs = -ReturnDistribution([-100, -10, 0], [0.04, 0.16, 0.8])
    assert (costs.atoms.tolist(), costs.cdf(0)) == ([0, 10, 100], pytest.approx(0.8))
    assert CVaR(confidence=0.95)(costs) == pytest.approx(82) == costs.cvar(0.05, tail="upper")
    assert VaR(confidence=0.95)(costs) == costs.value_at_risk(0.95) == 10
    assert CVaR(confidence=0.95)(-costs) == pytest.approx(-82)
