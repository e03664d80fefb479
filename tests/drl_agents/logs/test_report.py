import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.accuracy.log_scenarios import build_irregular_problems, build_problems
from benchmarks.accuracy.logs import score_reports, summarise_intervals
from drl_agents import ReturnDistribution, estimate_mdp, evaluate, solve
from drl_agents.planning.chain import NoFiniteReturn
from tests.drl_agents.logs.helpers import build_log

PROBLEMS = build_problems() | build_irregular_problems()


def compute_statistics(distribution, alpha):
    return [distribution.mean(), distribution.value_at_risk(alpha), distribution.cvar(alpha)]


def assert_covers(rows, expected):
    assert (rows.low <= expected).all()
    assert (expected <= rows.high).all()


def get_interval_width(report, policy="logged", figure="mean"):
    row = report.table.loc[policy, figure]
    return row.high - row.low


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("inventory, ε = 0.3", "model"),
        ("12 steps each", "model with the step"),
        ("hidden sizes", "importance sampling"),
        ("confounded actions", "none"),
    ],
)
def test_logged_figures_are_observed_and_the_candidate_uses_a_valid_method(name, method):
    problem = PROBLEMS[name]
    log = problem.simulate(2000, 0)
    fit = estimate_mdp(log.assign(region="north"), gamma=1)
    report = fit.report(0.05, policy=problem.get_candidate_actions, confidence=0.99)
    returns = log.groupby("episode").reward.sum()
    observed = ReturnDistribution(returns, np.full(2000, 1 / 2000))
    assert report.distributions["logged"].wasserstein_distance(observed) < 1e-9
    assert report.table.estimate["logged"].tolist() == pytest.approx(
        compute_statistics(observed, 0.05)
    )
    assert report.methods["candidate"] == method
    assert ("'region'" in " ".join(report.notes)) == (not method.startswith("model"))
    if method == "none":
        assert report.table.loc[["candidate", "candidate_gain"]].isna().all(axis=None)
        assert fit.keeps_logged
        assert "confounded" in str(report)
    else:
        expected = problem.compute_statistics(problem.candidate_policy, 0.05)
        assert_covers(report.table.loc["candidate"], expected)
        assert report.doubly_robust.estimate["candidate"] == pytest.approx(
            expected[0], abs=0.1 * observed.std()
        )


def test_assume_markov_skips_the_tests():
    log = PROBLEMS["confounded actions"].simulate(500, 0)
    assert not estimate_mdp(log, gamma=0.5).report().is_model_valid
    assert estimate_mdp(log, gamma=0.5, assume_markov=True).report().methods["improved"] == "model"


def test_fixed_length_log_is_improved():
    fit = PROBLEMS["12 steps each"].fit_simulated_log(500, 0)
    assert fit.report().is_improvement
    assert PROBLEMS["12 steps each"].compute_gain(fit) > 0.8


def test_rejected_model_gives_no_interval_for_truncated_episodes():
    report = PROBLEMS["censored, hidden sizes"].fit_simulated_log(3000, 0).report()
    assert report.table.low["logged"].isna().all()
    assert not report.is_improvement
    assert "last_row" in str(report)


def test_candidate_estimates_match_evaluation_and_bounds_lie_inside_the_intervals():
    fit = PROBLEMS["machine repair, late repairs, ε = 0.2"].fit_simulated_log(20, 0)
    policy = [0, 0, 0, 1, 1, 1]
    report = fit.report(0.25, policy=dict(enumerate(policy)))
    exact, rows = evaluate(fit.mdp, policy).start, report.table.loc["candidate"]
    assert rows.estimate.tolist() == pytest.approx(compute_statistics(exact, 0.25))
    assert rows.loc["CVaR", ["grid_low", "grid_high"]].tolist() == pytest.approx(
        exact.cvar_bounds(0.25)
    )
    assert (rows.low < rows.grid_low).all()
    assert (rows.grid_high < rows.high).all()
    estimates = report.table.estimate
    for name, gain in (("improved", "gain"), ("candidate", "candidate_gain")):
        assert estimates[gain].tolist() == (estimates[name] - estimates["logged"]).tolist()
    assert estimates["improved", "mean"] + report.optimism == pytest.approx(solve(fit.mdp).value)
    assert "CVaR 25%" in str(report)
    assert "supports the improved policy" in str(report)


@pytest.mark.parametrize("name", ["inventory, ε = 0.3", "censored machines"])
def test_interval_coverage_is_near_the_confidence_level(name):
    summary = summarise_intervals(score_reports(PROBLEMS[name], 200, range(20)))
    assert summary.coverage.min() >= 0.75
    assert summary.coverage.mean() >= 0.85
    assert summary.width.xs("mean", level="figure").median() < 2


def test_improved_mean_allows_for_the_unlogged_states_of_a_small_log():
    taxi, covered = PROBLEMS["taxi, ε = 0.3"], []
    for seed in range(5):
        fit = taxi.fit_simulated_log(20, seed)
        row = fit.report(replicates=99).table.loc["improved"].loc["mean"]
        covered.append(row.low <= taxi.compute_value(taxi.build_deployed_policy(fit)) <= row.high)
    assert sum(covered) >= 4


def test_page_is_self_contained_and_escapes_labels(tmp_path):
    attack = "<script>alert(1)</script>"
    log = pd.DataFrame({attack: ["a", attack] * 100, "action": [0, 0, 1, 1] * 50, "done": True})
    fit = estimate_mdp(log.assign(reward=log.action + np.arange(200) % 3), state=attack)
    report = fit.report(policy={"a": 1})
    report.save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 2
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/png;"]
    assert f"{report.table.estimate['candidate', 'mean']:.4g} [" in page


def test_gain_due_to_selection_bias_is_not_reported_as_an_improvement():
    is_improvement = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        states, actions = rng.integers(20, size=600), rng.integers(4, size=600)
        log = pd.DataFrame({"s": states, "a": actions, "r": rng.normal(size=600), "done": True})
        report = estimate_mdp(log).report(replicates=99)
        assert report.table.estimate["gain", "mean"] + report.optimism > 0.1
        is_improvement.append(report.is_improvement)
    assert sum(is_improvement) <= 1


def test_report_keeps_the_logged_policy_without_a_significant_gain():
    log = pd.DataFrame({"s": 0, "a": [0, 0, 1, 1] * 10, "r": [0, 5, 5, 0.1] * 10, "done": True})
    fit = estimate_mdp(log)
    report = fit.report(replicates=19)
    assert fit.policy_frame().probability.tolist() == [0.5, 0.5]
    assert not report.table.loc["gain", ["estimate", "low", "high"]].to_numpy().any()
    assert "keep the logged policy" in str(report)


@pytest.mark.parametrize("episodes", [200, 40_000])
def test_whole_episodes_are_resampled(episodes):
    """Each episode repeats its reward five times, so its rows are one independent sample."""
    rewards = np.random.default_rng(0).normal(size=episodes)
    log = pd.DataFrame({"s": np.tile(range(5), episodes), "a": 0, "r": rewards.repeat(5)})
    report = estimate_mdp(log.assign(done=log.s == 4), gamma=1).report()
    assert get_interval_width(report) == pytest.approx(
        2 * 1.645 * 5 * rewards.std() / episodes**0.5, rel=0.15
    )


def test_single_long_episode_is_resampled_in_blocks():
    rewards = np.random.default_rng(0).integers(10, size=2000)
    report = estimate_mdp(pd.DataFrame({"s": 0, "a": 0, "r": rewards}), gamma=0.5).report()
    assert get_interval_width(report) == pytest.approx(
        2 * 1.645 * 2 * rewards.std() / 2000**0.5, rel=0.25
    )


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
def test_single_row_log_reports_its_reward(gamma):
    log = pd.DataFrame({"s": ["x"], "a": "go", "r": 3, "done": True})
    report = estimate_mdp(log, gamma=gamma).report(replicates=19)
    assert (report.table.estimate["logged"] == 3).all()
    assert not report.is_improvement


def test_result_is_independent_of_the_worker_count():
    fit = PROBLEMS["inventory, ε = 0.3"].fit_simulated_log(200, 0)
    serial_table = fit.report(replicates=19).table
    pd.testing.assert_frame_equal(fit.report(replicates=19, n_jobs=2).table, serial_table)
    assert not fit.report(replicates=19, seed=1).table.equals(serial_table)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"alpha": 0}, "alpha"), ({"confidence": 90}, "confidence"), ({"replicates": 5}, "least 19")],
)
def test_invalid_option_raises_with_its_name(options, message):
    with pytest.raises(ValueError, match=message):
        PROBLEMS["inventory, ε = 0.3"].fit_simulated_log(5, 0).report(**options)


small_integers = st.integers(0, 3)
transitions = st.tuples(
    small_integers,
    small_integers,
    small_integers,
    st.sampled_from([-7, 0, 0.3, 1]),
    small_integers,
    st.booleans(),
)


@settings(max_examples=30)
@given(
    st.lists(transitions, min_size=1, max_size=25),
    st.sets(st.sampled_from(["episode", "next_state", "terminated"])),
    st.sampled_from([0, 0.9, 1]),
)
def test_any_log_with_a_finite_return_gives_a_consistent_report(rows, dropped_columns, gamma):
    log = build_log("episode state action reward next_state terminated", *rows)
    options = {
        "gamma": gamma,
        "last_row": "cut-off",
        "episode": None if "episode" not in dropped_columns else False,
    }
    try:
        fit = estimate_mdp(log.drop(columns=list(dropped_columns)), **options)
        report = fit.report(policy=lambda state: fit.actions[0], confidence=0.5, replicates=3)
    except NoFiniteReturn:
        assert gamma == 1
    except ValueError as error:
        if not re.search("do not form episodes|newest rows", str(error)):
            raise
    else:
        table = report.table
        assert not ((table.low > table.estimate) | (table.estimate > table.high)).any()
        assert table.estimate["logged"].abs().max(skipna=False) < 1e5
        assert 0 <= report.support["candidate"] <= 1
        assert "candidate gain" in str(report)
