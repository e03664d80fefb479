"""The examples of comparisons and of tabular agents, run with small arguments."""

import runpy
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, **kwargs: runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))["main"](
        **kwargs
    )


def test_scpe_has_lower_error_than_td_on_the_lock(run_example):
    errors = run_example("compare_agents", states=40, sweeps=400, seeds=2, jobs=1)[
        "cramer_distance"
    ]
    assert errors["SCPE"] < errors["SCPE, plain mean"] < errors.filter(like="TD").min() / 3
    assert imread("compare_agents.png").std() > 0


def test_reproduce_paper_writes_figures_and_ranks_adjusted_rule_first(run_example):
    errors = run_example("reproduce_paper", sweeps=200, seeds=2, states=30, size=4, jobs=1)
    lock_errors = errors.loc["lock"].xs("mean", axis=1, level=1)
    assert (
        lock_errors["mean_error"]["adjusted (5.2)"]
        < lock_errors["mean_error"].filter(like="Q-").min() / 3
    )
    assert lock_errors["negative_mass"]["adjusted (5.2)"] == 0
    assert pd.read_csv("results/paper/curves.csv")["sweeps"].max() == 200
    assert all(imread(f"results/paper/figure{number}.png").std() > 0 for number in (2, 3, 5))


def test_dqn_reaches_the_maximum_return_on_the_lock(run_example):
    pytest.importorskip("stable_baselines3")
    assert run_example("sb3_dqn", states=3, timesteps=1000) == pytest.approx(14.99)


def test_learned_distribution_matches_exact_one_on_custom_mdp(run_example):
    exact, learned = run_example("own_mdp", sweeps=5000)
    assert learned.mean() == pytest.approx(exact.mean(), rel=0.03)
    assert learned.cvar(0.05) == pytest.approx(exact.cvar(0.05), rel=0.1)


def test_loaded_agent_resumes_training(run_example):
    saved_agent, resumed_agent = run_example("callbacks_and_saving", timesteps=2000)
    assert (
        resumed_agent.num_timesteps
        == resumed_agent.visits.sum()
        == saved_agent.num_timesteps + 2000
    )


def test_iterate_averaging_reduces_td_error(run_example):
    errors = run_example("new_rule", sweeps=500, seeds=2)
    assert errors["averaged TD"] < errors["TD"] / 3
