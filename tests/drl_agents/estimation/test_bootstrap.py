import numpy as np
import pytest

from benchmarks.accuracy.intervals import sample_empirical_model, score_intervals
from drl_agents import ReturnDistribution, evaluate
from drl_agents.estimation import bootstrap, tail_sensitivity
from drl_agents.estimation.bootstrap import BootstrapConfig, bootstrap_counts
from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.estimation.sensitivity import PolicyModel
from drl_agents.estimation.statistics import RiskStatistics
from drl_agents.numerics.sparse import expand_row_indices
from drl_envs import FiniteMDP
from tests.models import build_random_mdp, build_random_policy


def compute_statistics(distribution, alpha):
    return np.array(
        [distribution.mean(), distribution.value_at_risk(alpha), distribution.cvar(alpha)]
    )


def perturb_model(mdp, weights):
    pairs = expand_row_indices(mdp.offsets)
    probabilities = mdp.probabilities * weights
    probabilities /= np.bincount(pairs, probabilities)[pairs]
    outcomes = pairs, probabilities, mdp.next_states, mdp.rewards, mdp.terminated
    return FiniteMDP(
        *mdp.action_mask.shape, *outcomes, initial_distribution=mdp.initial_distribution
    )


@pytest.mark.parametrize(
    ("mdp_options", "gamma", "max_outcome_steps"),
    [
        ({}, 0.9, 2**20),
        ({"integer": True}, 1, 2**20),
        ({"acyclic": True, "n_outcomes": 20}, 1, 2**20),
        pytest.param({"termination_probability": 0}, 0.98, 1, id="normal_remainder"),
    ],
)
def test_derivatives_match_finite_differences(monkeypatch, mdp_options, gamma, max_outcome_steps):
    monkeypatch.setattr(tail_sensitivity, "MAX_OUTCOME_STEPS", max_outcome_steps)
    mdp = build_random_mdp(1, random_start=True, **mdp_options)
    policy = build_random_policy(0, mdp)
    model = PolicyModel.from_mdp(mdp, policy, gamma)
    statistics = RiskStatistics(evaluate(mdp, policy, gamma).start, 0.1)
    direction = np.random.default_rng(0).choice([-0.05, 0.05], mdp.rewards.size)
    up, down = (
        evaluate(perturb_model(mdp, 1 + sign * direction), policy, gamma).start for sign in (1, -1)
    )
    expected = sum(
        sign * statistics.evaluate_functions(each.atoms) @ each.probabilities / 2
        for sign, each in ((1, up), (-1, down))
    )

    derivatives = tail_sensitivity.differentiate_statistics(model, statistics).outcomes
    influences = model.centre_by_pair(derivatives) * model.outcome_weights
    errors = (influences @ direction - expected) / (0.05 * np.linalg.norm(influences, axis=1))
    # The kernel changes the step function of the CDF more than it changes the shortfall.
    assert (np.abs(errors) < [0.01, 0.4, 0.1]).all()


def test_changes_of_a_shifted_normal_return_shift_every_statistic():
    atoms = np.linspace(-8, 8, 8001)
    masses = np.exp(-(atoms**2) / 2) / np.exp(-(atoms**2) / 2).sum()
    statistics = RiskStatistics(ReturnDistribution(atoms, masses), 0.05)
    # The derivatives of the three expectations with respect to a shift.
    slopes = np.array([1, -0.10314, -0.05])
    shifts = np.array([[-1.0], [0.3], [2.0]])
    expected = statistics.estimates + shifts
    assert statistics.apply_changes(shifts * slopes) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("options", [{}, {"horizon": 2}, {"state": 1, "action": 0, "horizon": 3}])
def test_width_is_that_of_the_sampling_distribution(options):
    mdp = build_random_mdp(3, n_outcomes=6, random_start=True, acyclic=True)
    policy, start = build_random_policy(0, mdp), [options.get(key) for key in ("state", "action")]
    estimates = []
    for seed in range(60):
        model = sample_empirical_model(mdp, 4000, seed)
        evaluation = evaluate(model.to_mdp(), policy, 0.9, options.get("horizon"))
        distribution = evaluation.distribution(*start) if any(start) else evaluation.start
        estimates.append(compute_statistics(distribution, 0.25))
    intervals = bootstrap_counts(model, policy, gamma=0.9, config=BootstrapConfig(0.25), **options)
    actual, lows, highs = np.transpose(list(intervals.values()))
    assert actual == pytest.approx(estimates[-1])
    assert (highs - lows)[::2] == pytest.approx(3.29 * np.std(estimates, axis=0)[::2], rel=0.25)


def test_single_pair_interval_matches_the_binomial_interval():
    model = CountedModel(1, 2)
    model.add([0, 1, 1], [0, 0, 0], [5, 0, 1], [True] * 3, counts=[9, 700, 300])
    actual = bootstrap_counts(model, [0], state=0, action=1)
    half_width = 1.645 * (0.3 * 0.7 / 1000) ** 0.5
    assert actual["mean"] == pytest.approx(
        (0.3, 0.3 - half_width, 0.3 + half_width), abs=0.1 * half_width
    )
    assert actual["CVaR"] == (0, 0, 0)


@pytest.mark.parametrize("start_count", [1, 400])
def test_initial_states_are_resampled_unless_they_are_probabilities(start_count):
    model = CountedModel(2, 1)
    model.add([0, 1], [0, 0], [0, 1], [True, True], counts=[50, 50])
    model.starts += start_count / 2
    _, low, high = bootstrap_counts(model, [0, 0])["mean"]
    assert high - low == pytest.approx(0 if start_count == 1 else 3.29 * 0.5 / 20, rel=0.1)


@pytest.mark.parametrize("horizon", [None, 3])
def test_intervals_cover_the_true_return_of_a_policy_selected_among_tied_actions(horizon):
    state_count = 12
    coin = [
        [[(0.5, (state + 1) % state_count, reward, state == state_count - 1) for reward in (0, 1)]]
        * 4
        for state in range(state_count)
    ]
    coverage, widths = score_intervals(FiniteMDP.from_outcomes(coin), 1, horizon, 4800, range(30))
    assert coverage.min() >= 0.8
    assert widths[0] < 2


def test_dominant_actions_have_no_selection_bias():
    model = CountedModel(1, 2)
    model.add([0, 0, 1, 1], [0] * 4, [0, 1, 10, 11], [True] * 4, counts=[50] * 4)
    assert bootstrap_counts(model, [1], is_selected=True) == bootstrap_counts(model, [1])


def test_model_that_evaluate_refuses_is_simulated(monkeypatch):
    mdp = build_random_mdp(3, integer=True)
    model, policy = sample_empirical_model(mdp, 4000, 0), build_random_policy(0, mdp)
    options = {"gamma": 0.5, "state": 1, "action": 0, "config": BootstrapConfig(0.25)}
    expected = bootstrap_counts(model, policy, **options)

    def refuse(*arguments):
        raise ValueError("the model exceeds the size limit")

    monkeypatch.setattr(bootstrap, "evaluate", refuse)
    actual = bootstrap_counts(model, policy, **options)
    assert np.array(list(actual.values())) == pytest.approx(np.array([*expected.values()]), abs=0.1)
