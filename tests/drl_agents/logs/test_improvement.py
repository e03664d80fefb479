import csv
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.accuracy.log_scenarios import build_problems
from drl_agents import (
    SCPE,
    CVaR,
    SpeedyCategoricalControl,
    estimate_mdp,
    evaluate,
    simulate_log,
    solve,
)
from tests.drl_agents.logs.helpers import build_log

PROBLEMS = build_problems()


def build_bandit_log(**rewards):
    rows = [
        ("s", action, reward, True) for action, samples in rewards.items() for reward in samples
    ]
    return build_log("state action reward terminated", *rows)


def test_action_with_one_high_reward_is_masked_but_stays_in_the_logged_policy():
    log = build_bandit_log(modal=[1] * 49, outlier=[100])
    fit = estimate_mdp(log)
    assert fit.actions[solve(fit.mdp).policy[0]] == "modal"
    assert fit.recommend("s") == {"outlier": 0.02, "modal": 0.98}
    assert evaluate(fit.mdp, fit.logged_policy).start.mean() == pytest.approx(log.reward.mean())
    assert estimate_mdp(log, cautious=False).recommend("s") == {"outlier": 1}


def test_rare_action_requires_a_higher_lower_confidence_bound():
    modal = [-5, 5] * 100
    fit = estimate_mdp(build_bandit_log(modal=modal, rare=[-4, 6] * 6))
    assert fit.actions[solve(fit.mdp).policy[0]] == "modal"
    assert fit.keeps_logged
    fit = estimate_mdp(build_bandit_log(modal=modal, rare=[3, 13] * 6))
    assert fit.recommend("s") == {"rare": 1}


def test_action_with_a_share_of_the_modal_count_needs_no_min_visits():
    assert estimate_mdp(build_bandit_log(bad=[0] * 12, good=[1] * 8)).recommend("s") == {"good": 1}


def test_lower_mean_action_stays_available_to_risk_objectives():
    fit = estimate_mdp(build_bandit_log(risky=[0, 6] * 50, safe=[2] * 20))
    assert fit.actions[solve(fit.mdp).policy[0]] == "risky"
    assert solve(fit.mdp, objective=CVaR(0.25)).value == pytest.approx(2)


def test_terminating_action_is_not_masked_at_gamma_one():
    rows = [("s", "wait", -1, "s", False)] * 30 + [("s", "leave", -1, "s", True)]
    fit = estimate_mdp(build_log("state action reward next_state terminated", *rows), gamma=1)
    assert fit.recommend("s") == {"leave": 1}


def test_estimated_value_matches_true_value_with_fifty_cliff_episodes():
    cliff = PROBLEMS["slippery cliff, ε = 0.1"]
    fits = [cliff.fit_simulated_log(50, seed) for seed in range(20)]
    assert np.mean([solve(fit.mdp).value for fit in fits]) == pytest.approx(-46.7, abs=1)
    assert np.mean([cliff.compute_value(cliff.build_deployed_policy(fit)) for fit in fits]) > -46.6


@pytest.mark.parametrize("name", list(PROBLEMS)[:6])
def test_improved_policy_is_no_worse_than_logged_and_converges_to_optimal(name):
    problem = PROBLEMS[name]
    for episodes in (20, 200):
        gains = np.array(
            [problem.compute_gain(problem.fit_simulated_log(episodes, seed)) for seed in range(20)]
        )
        assert np.mean(gains >= 0) >= 0.95
    assert problem.compute_gain(problem.fit_simulated_log(2000, 0)) > 0.9


@pytest.mark.parametrize("name", ["inventory, orders of 1, ε = 0.3", "frozen lake, at random"])
def test_small_log_of_a_suboptimal_policy_often_keeps_the_logged_policy(name):
    problem = PROBLEMS[name]
    fits = [problem.fit_simulated_log(20, seed) for seed in range(40)]
    assert np.mean([problem.compute_gain(fit) >= 0 for fit in fits]) >= 0.95
    assert any(fit.keeps_logged for fit in fits)
    assert not all(fit.keeps_logged for fit in fits)


@pytest.mark.parametrize(("difference", "keeps_logged"), [(0.22, True), (0.25, False)])
def test_gain_must_pass_a_one_sided_test_at_five_percent(difference, keeps_logged):
    """Two means of 100 rewards with a variance of 100/99 differ with a standard error of 0.142."""
    samples = np.tile([-1, 1], 50)
    fit = estimate_mdp(build_bandit_log(a=samples, b=samples + difference))
    assert fit.keeps_logged == keeps_logged


def test_suboptimal_behaviour_policy_is_improved_with_fewer_samples():
    problem = PROBLEMS["inventory, orders of 1, ε = 0.3"]
    assert (
        np.mean([problem.compute_gain(problem.fit_simulated_log(100, seed)) for seed in range(10)])
        > 0.15
    )


def test_policy_export_uses_log_labels_and_escapes_formulas(tmp_path):
    rows = [("=1+1", -3, "@go", 1, "+end", 0, True), ("-x", 2, "wait", 0, "+end", 0, True)] * 2
    log = build_log("=ward bed action reward a b terminated", *rows)
    fit = estimate_mdp(log, state=["=ward", "bed"], next_state=["a", "b"])
    assert fit.policy_frame().to_numpy().tolist() == [
        ["-x", 2, "wait", "wait", 2, 2],
        ["=1+1", -3, "@go", "@go", 2, 2],
    ]
    fit.write_policy(tmp_path / "policy.csv")
    with (tmp_path / "policy.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=ward", "bed", "action", "most_logged_action", "action_visits", "state_visits"],
            ["'-x", "2", "wait", "wait", "2", "2"],
            ["'=1+1", "-3", "'@go", "'@go", "2", "2"],
        ]
    with pytest.raises(ValueError, match="has no action in the state"):
        fit.recommend(("+end", 0))
    with pytest.raises(ValueError, match="has no state 'absent'"):
        fit.recommend("absent")


def test_policy_frame_has_one_row_per_action_of_a_stochastic_policy():
    fit = estimate_mdp(build_bandit_log(a=[0], b=[0] * 3))
    rows = fit.policy_frame(fit.logged_policy)
    assert dict(zip(rows.action, rows.probability, strict=True)) == {"a": 0.25, "b": 0.75}


def test_simulated_mean_return_matches_the_model():
    lake = PROBLEMS["frozen lake, ε = 0.3"]
    log = simulate_log(lake.mdp, lake.behaviour_policy, 5000, max_steps=1000, seed=0)
    returns = (log.reward * 0.99**log.step).groupby(log.episode).sum()
    assert returns.mean() == pytest.approx(
        lake.compute_value(lake.behaviour_policy), abs=4 * returns.sem()
    )


def test_loop_with_overestimated_rewards_is_not_selected():
    problem = replace(PROBLEMS["noisy grid, ε = 0.5"], epsilon=1)
    assert (
        np.mean(
            [problem.compute_gain(problem.fit_simulated_log(100, seed)) > 0 for seed in range(20)]
        )
        >= 0.95
    )


def test_loop_with_significantly_positive_rewards_is_selected():
    rows = [("s", "stay", reward, "s", False) for reward in (0, 2) * 30]
    rows += [("s", "leave", 10, "s", True)] * 60
    fit = estimate_mdp(build_log("s a r next_state terminated", *rows))
    assert fit.recommend("s") == {"stay": 1}


def test_agents_trained_on_the_estimated_model_match_the_planner():
    fit = PROBLEMS["inventory, ε = 0.3"].fit_simulated_log(50, 0)
    control = SpeedyCategoricalControl(fit.mdp, seed=0).learn(200_000)
    value = evaluate(fit.mdp, control).start.mean()
    assert value == pytest.approx(solve(fit.mdp).value, rel=0.02)
    logged = SCPE(fit.mdp, fit.logged_policy, seed=0).learn(200_000).distribution(0).mean()
    assert logged == pytest.approx(evaluate(fit.mdp, fit.logged_policy).start.mean(), rel=0.05)
