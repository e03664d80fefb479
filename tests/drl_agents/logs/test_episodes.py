import numpy as np
import pandas as pd
import pytest

from drl_agents import estimate_mdp, evaluate, simulate_log, solve
from tests.drl_agents.logs.helpers import (
    build_log,
    get_initial_distribution,
    get_outcomes,
    summarise_fit,
)
from tests.models import build_random_mdp, build_random_policy

MDP = build_random_mdp(0, 5, 2, integer=True, random_start=True)
LOG = simulate_log(MDP, build_random_policy(0, MDP), 60, max_steps=4, seed=0)
FLAG_COLUMNS = ["terminated", "truncated"]


def test_model_has_the_empirical_frequencies_of_the_log():
    fit = estimate_mdp(LOG)
    for (state, action), rows in LOG.groupby(["state", "action"]):
        observed = [
            (None if row.terminated else row.next_state, row.reward) for row in rows.itertuples()
        ]
        expected = {outcome: observed.count(outcome) / len(observed) for outcome in observed}
        assert get_outcomes(fit, state, action) == pytest.approx(expected)
    assert fit.logged_policy == pytest.approx(
        pd.crosstab(LOG.state, LOG.action, normalize="index").to_numpy()
    )
    first_states = LOG.state[LOG.step == 0].value_counts(normalize=True)
    assert get_initial_distribution(fit) == pytest.approx(first_states.to_dict())
    assert (fit.coverage.episodes, fit.coverage.cut_offs) == (60, LOG.truncated.sum())
    assert fit.mdp.gamma == 0.99


def interleave_episodes(log):
    return log.sort_values("step", kind="stable")


TRANSFORMS = {
    "no step": lambda log: log.drop(columns="step"),
    "no episode": lambda log: log.drop(columns="episode"),
    "flags only": lambda log: log.drop(columns=["episode", "step"]),
    "no truncated": lambda log: log.drop(columns="truncated"),
    "interleaved": lambda log: interleave_episodes(log).drop(columns="step"),
    "shuffled": lambda log: log.sample(frac=1, random_state=0),
    "reused ids": lambda log: log.assign(episode=log.episode % 7),
    "reused ids, no step": lambda log: log.assign(episode=log.episode % 7).drop(columns="step"),
    "done": lambda log: log.assign(done=log.terminated | log.truncated).drop(columns="terminated"),
    "dates": lambda log: log.assign(step=[f"2024-01-{9 + day:02}" for day in log.step])[::-1],
    "timestamps": lambda log: log.assign(step=pd.to_datetime(log.step))[::-1],
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("dropped_columns", [[], ["next_state"]])
def test_equivalent_episode_encodings_give_the_same_model(transform, dropped_columns):
    log = LOG.drop(columns=dropped_columns)
    assert summarise_fit(estimate_mdp(transform(log))) == summarise_fit(estimate_mdp(log))


def test_episode_id_may_span_several_columns():
    log = interleave_episodes(LOG).assign(run=LOG.episode // 7, episode=LOG.episode % 7)
    assert summarise_fit(estimate_mdp(log, episode=["run", "episode"])) == summarise_fit(
        estimate_mdp(LOG)
    )


def test_duplicate_row_raises_with_its_index():
    log = pd.concat([LOG[:3], LOG[2:]], ignore_index=True)
    assert log.step[3] == 2
    with pytest.raises(ValueError, match=r"row 3, column 'step'.*repeats"):
        estimate_mdp(log)


@pytest.mark.parametrize("dropped_columns", [[], ["next_state"]])
def test_log_without_flags_requires_last_row(dropped_columns):
    log = LOG[~LOG.groupby("episode").truncated.transform("any")].drop(columns=dropped_columns)
    unflagged = log.drop(columns=FLAG_COLUMNS)
    with pytest.raises(ValueError, match="last_row="):
        estimate_mdp(unflagged)
    fit = estimate_mdp(unflagged, last_row="ending")
    assert summarise_fit(fit) == summarise_fit(estimate_mdp(log))
    assert estimate_mdp(unflagged, gamma=0.001).coverage.cut_offs == fit.coverage.episodes


def test_unflagged_episodes_that_end_in_a_visited_state_require_last_row():
    rows = [(0, "go", -1, 1), (1, "go", 100, 2)] * 30
    rows += [(0, "go", -1, 2), (2, "go", -1, 1), (1, "go", 100, 3)] * 3
    log = build_log("s a r sp", *rows)
    with pytest.raises(ValueError, match="last_row="):
        estimate_mdp(log, gamma=1)
    report = estimate_mdp(log, gamma=1, last_row="ending").report()
    assert report.table.estimate["logged", "mean"] == pytest.approx(99 - 3 / 33)


DAYS = pd.Timestamp("2024-03-10") + pd.to_timedelta(LOG.step + LOG.episode % 5, "D")


@pytest.mark.parametrize(
    "date_format",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d/%m/%y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%m/%d/%Y %I:%M %p",
        "%Y%m%d",
    ],
)
@pytest.mark.parametrize("name", ["Date", "timestamp"])
def test_dates_order_the_rows(tmp_path, name, date_format):
    log = LOG.drop(columns=["step", "next_state"])
    dated = log.assign(**{name: DAYS.dt.strftime(date_format)})
    shuffled = dated[::-1] if name == "Date" else dated.sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "log.csv", index=False)
    assert summarise_fit(estimate_mdp(tmp_path / "log.csv")) == summarise_fit(estimate_mdp(log))


def test_rows_of_one_date_keep_their_relative_order():
    log = LOG.drop(columns=["step", "next_state"])
    dated = log.assign(date=pd.to_datetime(LOG.step // 2, unit="D"))
    for table in (dated, dated[::-1]):
        assert summarise_fit(estimate_mdp(table)) == summarise_fit(estimate_mdp(log))


def test_ambiguous_dates_require_dayfirst():
    rows = [(0, "01/02/2024", "A", 0, 0), (0, "02/01/2024", "B", 0, 0)]
    log = build_log("episode date s a r", *rows)
    with pytest.raises(ValueError, match=r"row 0.*'01/02/2024' is ambiguous.*dayfirst"):
        estimate_mdp(log, last_row="ending")
    for dayfirst, first_state in ((True, "B"), (False, "A")):
        fit = estimate_mdp(log, last_row="ending", dayfirst=dayfirst)
        assert get_initial_distribution(fit) == {first_state: 1}


def test_rows_in_reverse_order_raise_without_a_step_column():
    log = LOG.drop(columns=["step", "next_state"])
    with pytest.raises(ValueError, match="step='created_at'"):
        estimate_mdp(log.assign(created_at=DAYS)[::-1])
    with pytest.raises(ValueError, match="newest rows may be first"):
        estimate_mdp(log[::-1])


@pytest.mark.parametrize("name", ["customer_id", "machine"])
@pytest.mark.parametrize(
    "dropped_columns", [[], ["next_state"], ["next_state", "date"], ["next_state", *FLAG_COLUMNS]]
)
def test_interleaved_rows_raise_with_the_likely_id_column(name, dropped_columns):
    log = LOG.rename(columns={"episode": name}).assign(date=DAYS, weather=LOG.index % 3)
    log = log.drop(columns=["step", *dropped_columns])
    with pytest.raises(ValueError, match=f"and '{name}' may identify them: pass episode="):
        estimate_mdp(log.loc[DAYS.sort_values(kind="stable").index])


def test_unused_id_column_that_agrees_with_the_flags_is_accepted():
    log = LOG.rename(columns={"episode": "customer_id"}).assign(weather=LOG.index % 3)
    assert summarise_fit(estimate_mdp(log)) == summarise_fit(estimate_mdp(LOG))


def test_shuffled_transitions_raise_unless_episodes_are_disabled():
    log = LOG.drop(columns=["episode", "step"]).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=r"do not form episodes.*episode=False"):
        estimate_mdp(log)
    assert summarise_fit(estimate_mdp(log, episode=False))[0] == summarise_fit(estimate_mdp(LOG))[0]


def test_state_discontinuity_starts_a_new_episode():
    log = build_log("s a r next_state", ("A", 0, 0, "B"), ("B", 0, 1, "end"), ("B", 0, 1, "end"))
    fit = estimate_mdp(log)
    assert get_initial_distribution(fit) == {"A": 0.5, "B": 0.5}
    assert get_outcomes(fit, "B", 0) == {(None, 1): 1}


@pytest.mark.parametrize("dropped_columns", [FLAG_COLUMNS, [*FLAG_COLUMNS, "next_state"]])
@pytest.mark.parametrize("done", [False, True])
def test_time_limit_requires_last_row(dropped_columns, done):
    cliff = "CliffWalkingSlippery-v1"
    log = simulate_log(cliff, solve(cliff), 300, max_steps=60, seed=0)
    unflagged = log.assign(done=log.terminated | log.truncated) if done else log
    unflagged = unflagged.drop(columns=dropped_columns)
    with pytest.raises(ValueError, match='last_row="time-limit"'):
        estimate_mdp(unflagged)
    fit = estimate_mdp(unflagged, last_row="time-limit")
    # With no next state, a termination at the limit looks like a truncation.
    is_truncated = log.step == 59 if "next_state" in dropped_columns else log.truncated
    assert fit.coverage.cut_offs == is_truncated.sum() > 100
    assert solve(fit.mdp).value == pytest.approx(-46.35, abs=1.5)


def test_return_continues_after_truncation():
    log = build_log("s a r next_state truncated", *[(0, 0, 1, 0, True)] * 3)
    assert solve(estimate_mdp(log, gamma=0.5).mdp).value == pytest.approx(2)
    single_episode = log[["s", "a", "r"]]
    assert solve(
        estimate_mdp(single_episode, gamma=0.5, last_row="cut-off").mdp
    ).value == pytest.approx(2)
    episodes = single_episode.assign(episode=[0, 0, 1])
    assert solve(estimate_mdp(episodes, gamma=0.5, last_row="cut-off").mdp).value == pytest.approx(
        2
    )


def test_truncated_row_keeps_its_reward_and_its_next_state_is_imputed():
    log = build_log(
        "episode s a r terminated",
        *[(0, "A", 0, -1, False), (0, "B", 0, 0, True)],
        *[(1, "A", 0, -1, False), (1, "C", 0, 0, True)],
        *[(2, "A", 0, -90, False), (2, "A", 0, 5, True)],
        *[(3, "A", 0, -1, False), (4, "A", 0, -100, False)],
    )
    counts = {("B", -1): 1.5, ("C", -1): 1.5, ("A", -90): 1, ("A", -100): 1, (None, 5): 1}
    expected = {key: count / 6 for key, count in counts.items()}
    assert get_outcomes(estimate_mdp(log), "A", 0) == pytest.approx(expected)


@pytest.mark.parametrize("dropped_columns", [[], ["next_state"]])
@pytest.mark.parametrize("gamma", [0.99, 1])
def test_state_observed_only_at_truncation_gets_unknown_return(dropped_columns, gamma):
    rows = [("A", "finish", -5, "end", True, False), ("A", "detour", -1, "X", False, True)] * 30
    log = build_log("s a r next_state terminated truncated", *rows).drop(columns=dropped_columns)
    fit = estimate_mdp(log, gamma=gamma)
    assert fit.recommend("A") == {"finish": 1}
    assert fit.coverage.unknown_states == ([] if dropped_columns else ["X"])
    assert fit.coverage.unknown_weight == pytest.approx(gamma / 2)
    overridden = estimate_mdp(log, gamma=gamma, unknown_return=-2)
    assert solve(overridden.mdp).value == pytest.approx(-1 - 2 * gamma)


def test_loop_left_only_by_truncation_has_a_finite_return_at_gamma_one():
    rows = [(episode, "A", 0, -1, "end", True) for episode in range(9)]
    rows += [(9, "A", 0, -1, "B", False), (9, "B", 0, -1, "B", False)]
    fit = estimate_mdp(build_log("episode s a r next_state terminated", *rows), gamma=1)
    assert -np.inf < evaluate(fit.mdp, fit.logged_policy).start.mean() < -1.1
