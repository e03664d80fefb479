import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread

import drl_agents as drl
from drl_agents.experiments.factories import load_factory

FAST_OPTIONS = "--seeds 2 --checkpoints 3 -j 1 -q"


def test_compare_writes_the_api_result_and_a_figure(run_cli):
    command = "compare FrozenLake-v1 --env-args is_slippery=false map_name=4x4 --timesteps 2e3"
    status, stdout, stderr = run_cli(f"{command} --gamma 0.9 {FAST_OPTIONS}")
    assert (status, stderr) == (0, "")
    written = pd.read_csv("results/FrozenLake-v1/compare.csv").drop(columns="seconds")
    agents = {name: f"{name}:gamma=0.9" for name in written["agent"]}
    expected = drl.compare(
        agents, "FrozenLake-v1", 2000, 2, checkpoints=3, env_kwargs={"is_slippery": False}
    )
    pd.testing.assert_frame_equal(written, expected.drop(columns="seconds"))
    assert all(name in stdout for name in agents)
    assert imread("results/FrozenLake-v1/compare.png").std() > 0


@pytest.mark.parametrize(
    ("command", "measure", "samples"),
    [
        ("Blackjack-v1 --agents scpe:policy=uniform --timesteps 300", "episode_return", 300),
        ("drl_envs:CombinationLock-v0 --env-args n_states=3 --agents scpe", "mean_error", 6000),
    ],
)
def test_compare_supports_model_free_and_generative_envs(run_cli, command, measure, samples):
    assert run_cli(f"compare {command} -o out {FAST_OPTIONS}")[0] == 0
    written = pd.read_csv("out/compare.csv")
    assert written[measure].notna().all()
    assert written["samples"].max() == samples


def test_seed_in_agent_settings_raises():
    with pytest.raises(ValueError, match="cannot set a seed"):
        load_factory("q-learning:seed=7")


def test_third_party_entry_point_registers_an_agent(run_cli, tmp_path, monkeypatch):
    (info := tmp_path / "other-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    entries = "[drl_agents.agents]\n@$x^$ = other_agents:make\nmissing = no_such_module:make\n"
    (info / "entry_points.txt").write_text(entries)
    (tmp_path / "other_agents.py").write_text(
        "from drl_agents import QLearning\ndef make(env, seed): return QLearning(env, seed=seed)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "other_agents:make" in run_cli("agents")[1]
    assert (
        run_cli(f"compare FrozenLake-v1 --agents @$x^$ --timesteps 90 -o out {FAST_OPTIONS}")[0]
        == 0
    )
    assert set(pd.read_csv("out/compare.csv")["agent"]) == {"'@$x^$"}
    assert "'missing' cannot be loaded" in run_cli("compare FrozenLake-v1 --agents missing")[2]


def test_settings_are_parsed_as_literals_or_strings():
    factory = load_factory("q-learning:a=[1, 2],b=x.zip,c=TRUE,d={'e':1,'f':None}", a=0, g=1)
    expected = {"a": [1, 2], "b": "x.zip", "c": True, "d": {"e": 1, "f": None}, "g": 1}
    assert factory.keywords == expected


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_killed_comparison_preserves_finished_runs(run_cli, signal_number, status):
    command = "compare FrozenLake-v1 --agents q-learning --timesteps 20000 --seeds 8 -j 1 -q -o out"
    with subprocess.Popen([sys.executable, "-m", "drl_agents.cli", *command.split()]) as process:
        while process.poll() is None and len(list(Path().glob("out/runs/*.json"))) < 2:
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode == status
    finished = {path: path.read_bytes() for path in Path().glob("out/runs/*.json")}
    assert run_cli(command)[0] == 0
    assert len(list(Path().glob("out/runs/*.json"))) == 8 > len(finished)
    assert all(path.read_bytes() == contents for path, contents in finished.items())
