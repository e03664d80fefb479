"""`risk FILE` and `compare FILE` on a model."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from drl_agents import CVaR, evaluate, load_policy, solve
from tests.drl_agents.cli.test_risk import parse_row
from tests.labelled_models import MACHINE_CSV, build_labelled_machine


@pytest.fixture(autouse=True)
def copy_machine(run_cli):
    shutil.copy(MACHINE_CSV, "machine.csv")


def test_costs_are_reported_and_the_policys_table_reads_back(run_cli):
    status, stdout, stderr = run_cli(
        "risk machine.csv --horizon 24 --objective cvar:confidence=0.95 --action-at new 20 700 "
        "--save-policy policy.npz --policy-table table.csv"
    )
    assert (status, stderr) == (0, "")
    assert parse_row(stdout, "mean")[0] == 1908.59
    assert parse_row(stdout, "CVaR 5%")[3:] == [4193.8] * 3
    action = load_policy("policy.npz").get_action("new", 20, -700)
    assert action != load_policy("policy.npz").get_action("new", 20, -3700)
    for text in "cost from state 'new'", "mean of the worst 5%", f"cost of 700: action {action}":
        assert text in stdout
    stdout = run_cli("risk machine.csv --policy table.csv")[1]
    assert parse_row(stdout, "CVaR 5%") == [4193.8] * 3


def test_saved_model_takes_labels_and_costs_in_its_options(run_cli):
    (mdp := build_labelled_machine()).save("model.npz")
    stdout = run_cli(
        "risk model.npz --horizon 3 --initial-state worn --terminal-values worn=500 "
        "--constraint cvar:0.05,1800"
    )[1]
    start = mdp.with_initial_state("worn")
    options = {"horizon": 3, "terminal_values": [0, 0, -500, 0]}
    policy = solve(start, constraint=(CVaR(0.05), -1800), **options)
    expected = -evaluate(start, policy).start.mean()
    assert parse_row(stdout, "mean")[1] == pytest.approx(expected, rel=1e-5)
    stdout = run_cli("risk model.npz --horizon 1 --objective probability-below:21")[1]
    assert "attains 0.998," in stdout


def test_compare_starts_in_the_given_state(run_cli):
    Path("bet.csv").write_text("s,a,sp,p,cost,done\nx,go,,1,0,1\ny,go,,0.5,0,1\ny,go,,0.5,8,1\n")
    command = "compare bet.csv --agents model-based --timesteps 50 --checkpoints 1 --seeds 1 -j 1"
    assert run_cli(f"{command} --initial-state y -o results -q")[0] == 0
    assert pd.read_csv("results/compare.csv")["start_distance"].item() > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("risk machine.csv --initial-state old", "--initial-state must be one of the states 'new'"),
        ("risk machine.csv --html a.html", "--html is for a log, but machine.csv is a model"),
        ("risk machine.csv --policy-table machine.csv", "would be overwritten"),
        ("risk machine.csv --objective probability-above:9", "probability-below:COST"),
        ("risk machine.csv --table-args bins=3", "--table-args has no 'bins'"),
        ("compare machine.csv --table-args probability=False", "compare needs a model"),
        ("compare FrozenLake-v1 --initial-state 3", "--initial-state is for a model's file"),
    ],
)
def test_invalid_option_is_named(run_cli, arguments, cause):
    status, stdout, stderr = run_cli(arguments)
    assert (status, stdout) == (1, "")
    assert cause in stderr
