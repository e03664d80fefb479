import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import drl_agents as drl


def parse_row(stdout, row):
    (line,) = (line for line in stdout.splitlines() if line.startswith(f"{row} "))
    return [float(each) for each in re.findall(r"-?\d[\d.e+-]*", line.removeprefix(row))]


def test_cliff_walking_bounds_match_known_values(run_cli):
    status, stdout, _ = run_cli("risk CliffWalkingSlippery-v1 --gamma 1 --alpha 0.05 0.25")
    assert status == 0
    assert parse_row(stdout, "mean") + parse_row(stdout, "sd") == [-64.7092, 24.4602]
    for row, expected in (("VaR 5%", -111), ("CVaR 5%", -129.98062), ("CVaR 25%", -98.3043)):
        assert parse_row(stdout, row) == pytest.approx([expected] * 3, abs=2e-3)


def test_zero_bound_is_printed_without_rounding_error(run_cli):
    assert parse_row(run_cli("risk FrozenLake-v1")[1], "CVaR 5%")[:2] == [0, 0]


def test_objective_adds_a_column_to_the_mean_optimal_policy(run_cli):
    _, stdout, _ = run_cli("risk Inventory-v0 --objective cvar:0.25 --plot new/risk")
    assert parse_row(stdout, "CVaR 25%")[::3] == pytest.approx([9.06461, 11.50965], abs=1e-4)
    assert imread("new/risk.png").std() > 0


def test_uniform_policy_is_evaluated_over_the_horizon(run_cli):
    _, stdout, _ = run_cli(
        "risk CombinationLock-v0 --env-args n_states=2 --policy uniform --horizon 2"
    )
    assert parse_row(stdout, "mean") == pytest.approx([15 / 2 + 0.999 * 15 / 4], rel=1e-5)


def test_saved_agent_discount_applies_when_the_env_has_none(run_cli):
    agent = drl.QLearning("FrozenLake-v1", gamma=0.95, seed=0).learn(20_000)
    agent.save("$_^$")
    _, stdout, _ = run_cli(
        "risk FrozenLake-v1 --policy $_^$ --alpha 0.9 --horizon inf --plot a.svg"
    )
    exact = drl.evaluate("FrozenLake-v1", agent, gamma=0.95, horizon=np.inf).start
    assert parse_row(stdout, "mean") == pytest.approx([exact.mean()], rel=1e-5)
    _, low, high = parse_row(stdout, "CVaR 90%")
    assert low <= exact.cvar_bounds(0.9)[0] <= exact.cvar_bounds(0.9)[1] <= high
    assert "$_^$" in Path("a.svg").read_text()
    assert "must have the agent's observation space" in run_cli("risk Taxi-v4 --policy $_^$")[2]


@pytest.mark.parametrize(
    ("flag", "gamma", "expected_gamma"), [("", None, 1), ("--gamma 0.9", 0.9, 0.9)]
)
def test_saved_agent_discount_is_resolved_as_in_evaluate(run_cli, flag, gamma, expected_gamma):
    agent = drl.QLearning("Inventory-v0", gamma=0.5, seed=0).learn(20_000)
    agent.save("agent")
    _, stdout, _ = run_cli(f"risk Inventory-v0 --policy agent {flag}")
    expected = drl.evaluate("Inventory-v0", agent, gamma).start.mean()
    assert f"at gamma = {expected_gamma}," in stdout
    assert parse_row(stdout, "mean") == pytest.approx([expected], rel=1e-5)
    assert expected != pytest.approx(drl.evaluate("Inventory-v0", agent, 0.5).start.mean(), rel=0.1)


def test_log_file_produces_report_policy_and_plot(run_cli):
    actions = np.tile(["=cheap()", "expensive"], 100)
    profits = (actions != "expensive") * 2.5 + np.tile([0, 0, 1, 1], 50)
    log = pd.DataFrame({"site": "a", "stock": 1, "action": actions, "profit": profits, "done": 1})
    log.to_csv("log.csv", sep=";", decimal=",", index=False)
    status, stdout, stderr = run_cli(
        "risk log.csv --log-args reward=profit state=site,stock --replicates 39 "
        "--policy-out policy.csv --plot risk.png"
    )
    assert (status, stderr) == (0, "")
    logged, low, high, improved, *_ = parse_row(stdout, "mean")
    assert low < logged == 1.75 < high < improved == 3
    assert pd.read_csv("policy.csv").iloc[0, :3].tolist() == ["a", 1, "'=cheap()"]
    assert imread("risk.png").std() > 0


def test_step_limit_is_the_default_horizon(run_cli):
    stdout = run_cli("risk FrozenLake-v1 --gamma 1")[1]
    assert "at most 100 steps" in stdout
    assert parse_row(stdout, "mean") == pytest.approx([0.74419], abs=1e-5)
    stdout = run_cli("risk FrozenLake-v1 --gamma 1 --horizon inf")[1]
    assert parse_row(stdout, "mean") == pytest.approx([14 / 17], abs=1e-5)
    assert "gamma = 1, with at most 7 steps" in run_cli("risk FrozenLake-v1 --horizon 7")[1]


def test_constrained_policy_is_saved_tabulated_plotted_and_reloaded(run_cli):
    status, stdout, stderr = run_cli(
        "risk Inventory-v0 --env-args periods=3 --constraint cvar:0.25,1 --frontier "
        "--action-at 0 0 0 --save-policy policy.npz --policy-table table.csv "
        "--policy-plot policy --frontier-plot frontier"
    )
    assert (status, stderr) == (0, "")
    policy = drl.load_policy("policy.npz")
    assert parse_row(stdout, "mean")[1] == pytest.approx(policy.value, rel=1e-5)
    assert parse_row(stdout, "CVaR 25%")[0] < 1 <= parse_row(stdout, "CVaR 25%")[3]
    assert f"action {policy.get_action(0)}." in stdout
    assert pd.read_csv("table.csv").equals(policy.to_frame())
    assert imread("policy.png").std() > 0 < imread("frontier.png").std()
    reloaded = run_cli("risk Inventory-v0 --env-args periods=3 --policy policy.npz")[1]
    assert parse_row(reloaded, "mean") == parse_row(stdout, "mean")[1:]


def test_initial_state_and_terminal_values_change_the_return(run_cli):
    command = "risk FrozenLake-v1 --horizon 1 --initial-state 14 --objective mean-cvar:0.5,0.1"
    assert parse_row(run_cli(command)[1], "mean") == pytest.approx([1 / 3] * 2, abs=1e-5)
    stdout = run_cli(f"{command} --terminal-values {'3 ' * 16}")[1]
    assert parse_row(stdout, "mean") == [3, 3]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--objective mean-cvar:0.5", "mean-cvar:0.25,0.5"),
        ("--constraint var:0.5,0", "cvar:ALPHA,MINIMUM"),
        ("--constraint cvar:0.5,2 --horizon 3", "no policy was found"),
        ("--policy uniform --policy-table -", "--policy-table needs an optimal or saved policy"),
        ("--horizon soon", "integer >= 1 or inf"),
        ("--initial-state 16", "--initial-state must be from 0 to 15"),
    ],
)
def test_invalid_planning_option_is_named(run_cli, arguments, cause):
    status, stdout, stderr = run_cli(f"risk FrozenLake-v1 {arguments}")
    assert (status != 0, stdout, cause in stderr) == (True, "", True)
