"""The bounds of the Fourier method hold, and are narrow. benchmarks/ runs thousands of seeds."""

import math
import re

import numpy as np
import pytest
from scipy import stats

from drl_agents import ReturnDistribution, evaluate
from drl_agents.planning.evaluation import characteristic, fourier, transfer
from drl_agents.planning.evaluation.inversion import DENSITY_FACTOR
from drl_agents.planning.evaluation.paths import Paths
from drl_envs import FiniteMDP
from tests.certified_cases import (
    assert_certified,
    build_closed_form_case,
    build_enumerated_case,
    force_fourier_method,
)
from tests.models import build_random_mdp, build_single_state_mdp


@pytest.mark.parametrize("batch", range(3))
def test_bounds_contain_brute_force_values(batch):
    cases = [build_enumerated_case(seed) for seed in range(20 * batch, 20 * batch + 20)]
    for case in cases:
        assert_certified(*case)
    assert sum(case.actual.error > 0 for case in cases) >= 5


@pytest.mark.parametrize("seed", range(10, 22))
def test_bounds_contain_closed_forms(seed):
    case = build_closed_form_case(seed)
    assert_certified(*case)
    assert case.actual.error <= 0.01 * case.actual.std()


def test_lower_kernel_stays_below_the_hinge_between_grid_points():
    for spacing in (1, 0.5):
        below = np.linspace(-8, 0, 801)
        nodes = np.array([below, below + spacing])
        kernel = nodes * stats.norm.cdf(nodes) + (1 - DENSITY_FACTOR) * stats.norm.pdf(nodes)
        assert (kernel <= np.maximum(nodes, 0)).all()
        at_zero = kernel[0] - below / spacing * (kernel[1] - kernel[0])
        assert (at_zero[below >= -spacing] <= 0).all()


@pytest.mark.parametrize("termination_probability", [0, 0.1])
@pytest.mark.parametrize("has_many_rewards", [False, True])
def test_sweep_and_forward_pass_agree(monkeypatch, termination_probability, has_many_rewards):
    monkeypatch.setattr(transfer, "MANY_REWARDS", 1 if has_many_rewards else 10**6)
    mdp = build_random_mdp(1, 6, 1, 5, termination_probability=termination_probability)
    results = []
    for use_sweep in (False, True):
        with force_fourier_method(1, use_sweep):
            results.append(evaluate(mdp, [0] * 6, 0.8, tol=0.1).distribution(2, 0))
    for alpha in (0.001, 0.1, 0.7):
        lows, highs = zip(*(each.cvar_bounds(alpha) for each in results), strict=True)
        assert max(lows) <= min(highs)
        assert max(highs) - min(lows) < 0.05 * results[0].std()


@pytest.mark.parametrize(("max_dense_nodes", "has_low_fill"), [(96, True), (1, True), (1, False)])
def test_long_undiscounted_episodes_match_closed_form(monkeypatch, max_dense_nodes, has_low_fill):
    """Every state terminates with the same probability, so the length is geometric."""
    monkeypatch.setattr(characteristic, "MAX_DENSE_NODES", max_dense_nodes)
    monkeypatch.setattr(Paths, "has_low_fill", has_low_fill)
    steps = [[(0.999, (state + 1) % 3, math.pi, False)] for state in range(3)]
    mdp = FiniteMDP.from_outcomes([[[*step, (0.001, 0, 1, True)]] for step in steps])
    with force_fourier_method():
        actual = evaluate(mdp, [0] * 3, 1, tol=300).start
    lengths = np.arange(45_000)
    assert_certified(actual, ReturnDistribution(1 + math.pi * lengths, 0.001 * 0.999**lengths))


def test_integer_returns_are_exact_beyond_the_enumeration_limit():
    mdp = build_single_state_mdp((0.7, 1000, False), (0.3, 1003, False))
    with force_fourier_method():
        actual = evaluate(mdp, [0], horizon=300).start
    counts = np.arange(301)
    assert actual.error == 0
    assert actual.cdf(300_000 + 3 * counts) == pytest.approx(
        stats.binom.cdf(counts, 300, 0.3), abs=1e-12
    )
    assert actual.value_at_risk_bounds(0.01) == (300_000 + 3 * stats.binom.ppf(0.01, 300, 0.3),) * 2


def test_rare_loss_does_not_blur_a_noisy_bulk():
    """The bulk is binomial with sd 3.5, and the loss inflates the sd to 7,000."""
    p, step = 1e-6, math.pi / 3
    mdp = build_single_state_mdp(
        ((1 - p) / 2, 0, False), ((1 - p) / 2, step, False), (p, -1e6, True)
    )
    with force_fourier_method():
        actual = evaluate(mdp, [0], horizon=50).start
    loss_probability = 1 - (1 - p) ** 50
    assert actual.cdf(-1000) == pytest.approx(loss_probability, rel=1e-6)
    for alpha in (0.001, 0.05):
        low, high = actual.value_at_risk_bounds(alpha)
        level = (alpha - loss_probability) / (1 - loss_probability)
        assert low <= step * stats.binom.ppf(level, 50, 0.5) <= high < low + 0.5
        assert np.ptp(actual.cvar_bounds(alpha)) < 0.2


def test_early_termination_stays_an_exact_atom():
    noise = [(0.25, 1, reward, False) for reward in (1, math.e, math.pi, 5)]
    mdp = FiniteMDP.from_outcomes([[[(0.3, 0, 0, True), (0.7, 1, 0, False)]], [noise]])
    actual = evaluate(mdp, [0, 0], 0.9).start
    assert actual.error > 0
    assert (actual.value_at_risk(0.1), actual.cdf(0)) == (0, pytest.approx(0.3, abs=1e-12))


@pytest.mark.parametrize("horizon", [None, 200])
def test_tail_bounds_of_a_toy_text_env_are_narrow(horizon):
    actual = evaluate("CliffWalking-v1", np.full((48, 4), 0.25), horizon=horizon).start
    assert np.ptp(actual.cvar_bounds(0.01)) < 0.002 * actual.std()
    assert np.ptp(actual.cvar_bounds(0.001)) < 0.01 * actual.std()


def test_negated_distribution_keeps_its_bounds():
    actual, expected, _ = build_closed_form_case(10)
    assert_certified(-actual, ReturnDistribution(-expected.atoms, expected.probabilities))


@pytest.mark.parametrize("horizon", [None, 30])
def test_tol_over_size_limit_raises_with_feasible_tol(monkeypatch, horizon):
    monkeypatch.setattr(fourier, "MAX_FREQUENCIES", 1000)
    mdp, policy = build_random_mdp(0, termination_probability=0), [0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"tol=1e-09 exceeds the size limit") as exception_info:
        evaluate(mdp, policy, 0.9, horizon, tol=1e-9)
    suggested_tol = float(re.search(r"use tol >= (\S+)", str(exception_info.value))[1])
    error = evaluate(mdp, policy, 0.9, horizon, tol=suggested_tol).start.error
    assert suggested_tol / 4 < error <= suggested_tol


@pytest.mark.parametrize(
    ("module", "limits"),
    [(fourier, {"BASE_WORK": 0, "PASS_COUNT": 0}), (characteristic, {"MAX_STEPS": 8})],
)
def test_default_over_size_limit_warns_and_widens_bounds(monkeypatch, module, limits):
    mdp, policy = build_random_mdp(0, termination_probability=0), [0, 1, 0, 1]
    fine = evaluate(mdp, policy, 0.9).start
    for name, value in limits.items():
        monkeypatch.setattr(module, name, value)
    with force_fourier_method(), pytest.warns(UserWarning, match=r"using tol=\S+, with wider"):
        coarse = evaluate(mdp, policy, 0.9).start
    low, high = coarse.cvar_bounds(0.1)
    assert (coarse.mean(), coarse.std()) == (fine.mean(), fine.std())
    assert coarse.error > 0.01 * coarse.std()
    assert low < fine.cvar(0.1) < high
