"""Policies, evaluations and tables in a model's labels and costs, against the numbered model."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.risk_models import build_machine
from drl_agents import (
    CVaR,
    NoFiniteReturn,
    categorical_fixed_point,
    evaluate,
    monte_carlo,
    simulate_log,
    solve,
)
from drl_envs import FiniteMDP, Index
from tests.labelled_models import ACTION_INDICES, CHOICES, build_labelled_machine

MACHINE, NUMBERED = build_labelled_machine(), build_machine()
FRAME = pd.DataFrame(CHOICES.items(), columns=["State", "Action"])


@pytest.fixture(scope="module")
def cvar_policy():
    return solve(MACHINE, objective=CVaR(confidence=0.95), horizon=10)


def compute_figures(mdp, policy, **options):
    returns = evaluate(mdp, policy, **options).start
    return [returns.mean(), returns.std(), returns.cvar(0.05)]


@pytest.mark.parametrize(
    "policy",
    [
        CHOICES,
        CHOICES.get,
        pd.Series(CHOICES),
        list(CHOICES.values()),
        FRAME[::-1],
        FRAME.set_index("State"),
        pd.get_dummies(pd.Series(CHOICES), dtype=float),
        pd.concat([FRAME, FRAME]).assign(probability=0.5),
        lambda state: {CHOICES[state]: 1, "scrap": 0},
        lambda state: np.eye(3)[MACHINE.action_labels.index(CHOICES[state])],
    ],
)
def test_every_form_is_the_numbered_policy(policy):
    expected = evaluate(NUMBERED, ACTION_INDICES, horizon=5)
    actual = evaluate(MACHINE, policy, horizon=5)
    assert actual.distribution("bad", "run").mean() == pytest.approx(
        expected.distribution(3, 0).mean()
    )


def test_simulations_and_the_fixed_point_take_labels():
    options = {"episodes": 50, "seed": 0, "horizon": 9}
    expected = monte_carlo(MACHINE, ACTION_INDICES, terminal_values=[0, -7, 0, 0], **options)
    actual = monte_carlo(MACHINE, CHOICES, terminal_values={"good": -7}, **options)
    assert actual.atoms.tolist() == expected.atoms.tolist()
    atoms = np.linspace(-7000, 0, 9)
    np.testing.assert_allclose(
        categorical_fixed_point(MACHINE, FRAME, atoms, 0.5),
        categorical_fixed_point(NUMBERED, ACTION_INDICES, atoms, 0.5),
        atol=1e-12,
    )
    log = simulate_log(MACHINE, CHOICES, 5, seed=0)
    assert log["state"].map(CHOICES).tolist() == log["action"].tolist()
    assert log["cost"].min() == 20


def test_get_action_takes_labels_and_predict_takes_indices(cvar_policy):
    numbered = solve(NUMBERED, objective=CVaR(0.05), horizon=10)
    for policy, expected in (cvar_policy, numbered), (solve(MACHINE, 0.9), solve(NUMBERED, 0.9)):
        for step, total in (2, -40), (9, -3200):
            actions = [MACHINE.action_labels[a] for a in expected.get_action(range(4), step, total)]
            assert policy.get_action(list(CHOICES), step, total).tolist() == actions
            assert policy.get_action("worn", step, total) == actions[2]
        assert policy.predict(0)[0] == expected.predict(0)[0]


def test_cost_table_gives_the_policys_action_at_each_end_of_its_ranges(cvar_policy):
    frame = cvar_policy.to_frame()
    assert (frame["max_cost"] < np.inf).any()
    for step, state, low, high, action in frame.itertuples(index=False):
        for cost in max(low + 1, 20 * step), min(high, 3000 * step):
            assert cvar_policy.get_action(state, step, -cost, "new") == action


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 0.9},
        {"horizon": 6, "terminal_values": {"good": -500}},
        {"horizon": 10, "objective": CVaR(0.05)},
        {"horizon": 4, "objective": CVaR(0.05), "gamma": 0.5},
    ],
)
def test_policy_and_its_table_run_on_a_model_with_another_order(options):
    policy, reordered = solve(MACHINE, **options), build_labelled_machine(is_reversed=True)
    expected = pytest.approx(compute_figures(MACHINE, policy))
    assert compute_figures(reordered, policy) == expected
    values = options.get("terminal_values")
    assert compute_figures(reordered, policy.to_frame(), terminal_values=values) == expected


def test_numeric_labels_are_not_indices():
    table = {state: {10: [(1, state, state, True)], 20: [(1, 1, 5, True)]} for state in (1, 2, 9)}
    mdp = FiniteMDP.from_outcomes(table)
    evaluation = evaluate(mdp, lambda state: 10 if state > 1 else 20)
    assert [evaluation.distribution(each).mean() for each in (1, 2, Index(2))] == [5, 2, 9]
    assert solve(mdp).to_frame().to_numpy().tolist() == [[1, 20], [2, 20], [9, 10]]
    with pytest.raises(ValueError, match="state must be one of the states 1, 2, 9, not 0"):
        evaluation.distribution(0)


def test_policy_need_not_cover_states_without_a_choice():
    actions = {"a": [(1, (1, 0), 1, False)], "b": [(1, None, 3, True)]}
    mdp = FiniteMDP.from_outcomes({(0, 0): actions, (1, 0): {"b": actions["b"]}}, gamma=1)
    for policy in {(0, 0): "a"}, lambda cell: "ab"[cell[0]]:
        assert evaluate(mdp, policy).distribution((0, 0)).mean() == 4
    with pytest.raises(ValueError, match=r"action 'a' in state \(1, 0\), where it is masked"):
        evaluate(mdp, lambda cell: "a")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({**CHOICES, "bad": "scrap"}, "'scrap' in the state 'bad', but the model's actions are"),
        ({"new": "run", "God": "run"}, "no action for state 'good'; it names 'God'"),
        ({**CHOICES, "bad": {"run": 0.5}}, "in state 'bad' sum to 0.5"),
        (solve(MACHINE, 0.5, horizon=1000).to_frame(), "does not list every step"),
        (FRAME.assign(step=1), "no action for state 'new' at step 0"),
        (FRAME.assign(step=0, min_cost=0, max_cost=np.inf), "'new' at step 0 must run from -inf"),
        (
            solve(FiniteMDP.from_outcomes({"on": {"run": [(1, "on", 0, True)]}})),
            "the 1 states 'on'",
        ),
    ],
)
def test_invalid_policy_error_has_labels(policy, message):
    with pytest.raises(ValueError, match=message):
        evaluate(MACHINE, policy)


def test_infinite_return_error_has_labels():
    with pytest.raises(NoFiniteReturn, match="from state 'new'"):
        solve(MACHINE, gamma=1)
    with pytest.raises(NoFiniteReturn, match="reaches state 'new'"):
        evaluate(MACHINE, CHOICES, gamma=1)


def test_costs_keep_their_bounds():
    """At gamma=0.5 the cost of fair coin flips is uniform on [0, 2]."""
    coin = FiniteMDP.from_outcomes([[[(0.5, 0, 0, False), (0.5, 0, 1, False)]]], costs=True)
    costs = -evaluate(coin, [0], gamma=0.5).start
    for (low, high), expected in (
        (costs.cvar_bounds(0.1, tail="upper"), 1.9),
        (costs.value_at_risk_bounds(0.9), 1.8),
    ):
        assert low <= expected <= high < low + 0.05
    assert (costs.mean(), costs.gamma, costs.is_cost) == (pytest.approx(1), 0.5, True)
    assert (-monte_carlo(coin, [0], 10, horizon=3)).horizon == 3
