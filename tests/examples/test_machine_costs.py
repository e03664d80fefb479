import runpy

import pytest

from drl_agents import load_policy
from tests.labelled_models import MACHINE_CSV


def test_example_saves_the_optimal_policy_and_prints_its_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(MACHINE_CSV.with_name("machine_costs.py"))
    assert load_policy("machine_policy.npz").value == pytest.approx(-4193.8034)
    assert capsys.readouterr().out.split()[5:10] == ["0", "new", "-inf", "inf", "run"]
