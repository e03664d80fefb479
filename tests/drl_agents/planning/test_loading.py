"""Saved policies: round trips, the released format, and damaged files."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.risk_models import build_machine
from drl_agents import CVaR, EVaR, MeanCVaR, QLearning, evaluate, load_policy, solve
from tests.histories import build_two_step_mdp
from tests.labelled_models import build_labelled_machine

# solve(build_machine(), objective=CVaR(0.05), horizon=24).save(VERSION_1)
VERSION_1 = Path(__file__).parent / "saved" / "policy_version_1.npz"
# The same call on build_labelled_machine().
VERSION_2 = VERSION_1.with_name("policy_version_2.npz")


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 0.9},
        {"horizon": 5, "terminal_values": [0, -100, -200, -900]},
        {"horizon": 5, "objective": MeanCVaR(0.05, 0.9)},
        {"horizon": 5, "objective": EVaR(0.5)},
        {"horizon": 5, "constraint": (CVaR(0.05), -1e4)},
    ],
)
def test_loaded_policy_is_equal(options, tmp_path):
    policy = solve(build_machine(), **options)
    policy.save(tmp_path / "new" / "policy")
    loaded = load_policy(tmp_path / "new" / "policy")
    assert (repr(loaded), loaded.to_frame().equals(policy.to_frame())) == (repr(policy), True)
    for state in range(4):
        assert loaded.get_action(state, 2, -300, 3) == policy.get_action(state, 2, -300, 3)
    expected = evaluate(build_machine(), policy, horizon=5).start.mean()
    assert evaluate(build_machine(), loaded, horizon=5).start.mean() == expected


def test_version_1_loads_and_runs():
    policy = load_policy(VERSION_1)
    assert (policy.objective, policy.horizon, policy.gap) == (CVaR(0.05), 24, 0)
    assert evaluate(build_machine(), policy).start.cvar(0.05) == pytest.approx(-4193.8034)
    assert policy.predict(1, policy.predict(0)[1])[0] == policy.get_action(1, 1, -20)


def test_truncated_or_flipped_file_is_refused_or_unchanged(tmp_path):
    data, path, expected = (
        VERSION_1.read_bytes(),
        tmp_path / "policy",
        load_policy(VERSION_1).to_frame(),
    )
    for size in 0, 100, len(data) - 5:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"cannot load .* truncated, damaged"):
            load_policy(path)
    refused_count = 0
    for index in range(0, len(data), 97):
        path.write_bytes(data[:index] + bytes([data[index] ^ 4]) + data[index + 1 :])
        try:
            assert load_policy(path).to_frame().equals(expected)
        except ValueError as error:
            refused_count += "cannot load" in str(error)
    assert refused_count > len(data) / 97 / 2


@pytest.mark.parametrize(
    ("header_changes", "array_changes", "message"),
    [
        ({"version": 3}, {}, "format version 3.*upgrade"),
        ({"table_count": 2}, {}, "it lacks 'defaults_1'"),
        ({"objective": ["eval", ["1"]]}, {}, "it lacks 'eval'"),
        ({}, {"defaults_0": np.full((24, 4), 3)}, "defaults.* must be from 0 to 2"),
        ({}, {"rewards": np.array([print])}, "damaged"),
    ],
)
def test_invalid_contents_are_named(header_changes, array_changes, message, tmp_path):
    with np.load(VERSION_1) as archive:
        arrays = dict(archive)
    header = json.dumps(json.loads(arrays["header"].item()) | header_changes)
    np.savez(tmp_path / "policy.npz", **arrays | array_changes | {"header": header})
    with pytest.raises(ValueError, match=message):
        load_policy(tmp_path / "policy.npz")


def test_saved_agent_is_not_a_policy(tmp_path):
    QLearning(build_two_step_mdp()).save(tmp_path / "agent.zip")
    with pytest.raises(ValueError, match="not a saved policy"):
        load_policy(tmp_path / "agent.zip")


def test_version_2_loads_with_its_labels():
    policy, expected = load_policy(VERSION_2), load_policy(VERSION_1)
    assert policy.to_frame().columns.tolist() == ["step", "state", "min_cost", "max_cost", "action"]
    for total, action in (-700, "repair"), (-3700, "run"):
        assert policy.get_action("new", 20, total) == action
        assert policy.labels.actions[expected.get_action(0, 20, total)] == action
    assert evaluate(build_labelled_machine(), policy).start.cvar(0.05) == pytest.approx(-4193.8034)
