import numpy as np
import pandas as pd
import pytest

from drl_agents import estimate_mdp

RNG = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "ward": RNG.choice(["=A", "01"], 800),
        "bed": RNG.choice([1, 2], 800),
        "action": RNG.choice(["+drug", "wait"], 800),
        "terminated": True,
    }
).assign(reward=lambda log: (log.action == "+drug") * log.bed + RNG.integers(4, size=800))
FIT = estimate_mdp(LOG, state=["ward", "bed"])
CHOICES = {
    ("=A", 1): "+drug",
    ("=A", 2): {"+drug": 0.25, "wait": 0.75},
    ("01", 1): "wait",
    ("01", 2): "wait",
}


def write_choices(path):
    FIT.write_policy(path, CHOICES)
    return path


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda path: CHOICES, id="dict"),
        pytest.param(lambda path: CHOICES.get, id="function"),
        pytest.param(lambda path: pd.Series(CHOICES), id="Series"),
        pytest.param(lambda path: FIT.policy_frame(CHOICES), id="DataFrame"),
        pytest.param(write_choices, id="CSV"),
        pytest.param(lambda path: [[0, 1], [0, 1], [1, 0], [0.25, 0.75]], id="array"),
    ],
)
def test_every_form_of_policy_gives_the_stratified_mean(tmp_path, convert):
    means = LOG.groupby(["ward", "bed", "action"]).reward.mean()
    shares = LOG.value_counts(["ward", "bed"], normalize=True)
    expected = sum(
        shares[state] * probability * means[*state, action]
        for state, choice in CHOICES.items()
        for action, probability in (choice if isinstance(choice, dict) else {choice: 1}).items()
    )
    report = FIT.report(policy=convert(tmp_path / "policy.csv"))
    assert report.table.estimate["candidate", "mean"] == pytest.approx(expected)
    assert report.doubly_robust.estimate["candidate"] == pytest.approx(expected)
    assert report.support["candidate"] == 1
    assert "candidate's mean is lower" in str(report)


def test_saved_improved_policy_keeps_its_correction(tmp_path):
    FIT.write_policy(tmp_path / "policy.csv")
    table = FIT.report(policy=tmp_path / "policy.csv").table
    pd.testing.assert_frame_equal(table.loc["candidate"], table.loc["improved"])


def test_omitted_states_follow_the_logged_policy():
    report = FIT.report(policy={("=A", 2): "wait", ("absent", 0): "wait"})
    rows = LOG[(LOG.ward == "=A") & (LOG.bed == 2)]
    change = (rows.reward[rows.action == "wait"].mean() - rows.reward.mean()) * len(rows) / len(LOG)
    assert report.table.estimate["candidate_gain", "mean"] == pytest.approx(change)
    assert "states that it omits" in str(report)


@pytest.mark.parametrize(("rare_count", "has_interval"), [(20, True), (200, False)])
def test_unsupported_actions_widen_or_remove_the_intervals(rare_count, has_interval):
    rows = [("common", action, 10) for action in "ab" * 200] + [("rare", "a", 10)] * rare_count
    fit = estimate_mdp(pd.DataFrame(rows, columns=["s", "a", "r"]).assign(terminated=True))
    report = fit.report(policy=lambda state: "b")
    estimate, low, high, *_ = report.table.loc["candidate"].loc["mean"]
    assert report.support["candidate"] == pytest.approx(400 / len(rows))
    assert estimate == pytest.approx(10 * 400 / len(rows))
    assert (low < estimate < 10 - 1e-9 < high) == has_interval == np.isfinite(low)


def test_candidate_that_never_terminates_has_no_figures():
    rows = [("s", "wait", -1, "s", False), ("s", "leave", -1, "end", True)] * 6
    log = pd.DataFrame(rows, columns=["s", "a", "r", "next_state", "terminated"])
    report = estimate_mdp(log, gamma=1, assume_markov=True).report(policy={"s": "wait"})
    assert report.table.loc["candidate"].isna().all(axis=None)
    assert report.table.estimate["logged", "mean"] == pytest.approx(-2)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({("=A", 1): "durg"}, "'durg'.*the log's actions are '\\+drug', 'wait'"),
        ({"A": "wait"}, "names none of the log's states"),
        ({("=A", 1): {"wait": 0.5}}, "sum to 0.5"),
        ({("=A", 1): {"wait": -1, "+drug": 2}}, "probability -1"),
        (pd.DataFrame({"ward": ["01"], "action": "wait"}), "'bed' is not among the columns"),
        (pd.DataFrame({"ward": "01", "bed": [1, 1], "action": "wait"}), "sum to 2"),
    ],
)
def test_invalid_policy_raises_with_the_cause(policy, message):
    with pytest.raises(ValueError, match=message):
        FIT.report(policy=policy)
