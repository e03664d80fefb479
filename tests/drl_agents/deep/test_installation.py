"""The agents without their extra, and within RL Zoo."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ZOO_SCRIPT = Path(__file__).parents[3] / "examples" / "train_with_zoo.py"


def test_import_error_names_missing_extra():
    code = "import sys; sys.modules['torch'] = None; import drl_agents.deep"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sb3]"' in result.stderr.splitlines()[-1]


def test_rl_zoo_trains_and_saves_c51(tmp_path, monkeypatch):
    pytest.importorskip("rl_zoo3")
    from drl_agents.deep import C51

    flags = ["--algo", "c51", "--env", "CartPole-v1", "-n", "1024", "-f", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", [str(ZOO_SCRIPT), *flags])
    runpy.run_path(str(ZOO_SCRIPT), run_name="__main__")
    agent = C51.load(tmp_path / "c51" / "CartPole-v1_1" / "CartPole-v1.zip")
    assert (agent.num_timesteps, agent.n_steps) == (1024, 3)
