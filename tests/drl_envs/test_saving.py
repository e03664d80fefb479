"""Saved models: round trips, the committed format, and invalid files."""

import json
import pickle
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from drl_agents import solve
from drl_envs import FiniteMDP
from tests.labelled_models import build_labelled_machine, list_outcomes

# build_labelled_machine(gamma=0.9).save(VERSION_1)
VERSION_1 = Path(__file__).parent / "saved" / "model_version_1.npz"
LABELS = [
    *("1", 1, 2.5, None, -np.inf, b"\xff", (0, ("é", None)), frozenset([1, 2]), 2**70),
    *(date(2024, 3, 1), datetime(2024, 3, 1, 9, 30), Decimal("0.10"), Fraction(1, 3)),
    *(pd.Interval(-np.inf, 2.0), pd.Timestamp("2025-01-02", tz="UTC")),
]


def build_ring(labels, **keywords):
    transitions = np.roll(np.eye(len(labels)), 1, axis=1)
    rewards = np.arange(len(labels)) / 7
    return FiniteMDP.from_arrays([transitions] * 2, rewards, state_labels=labels, **keywords)


def test_round_trip_keeps_every_field_and_label_type(tmp_path):
    mask = np.tile([True, False], (len(LABELS), 1))
    mdp = build_ring(LABELS, initial_state=2.5, action_mask=mask, policy_mask=~mask, costs=True)
    mdp.save(tmp_path / "new" / "model")
    for copy in FiniteMDP.load(tmp_path / "new" / "model"), pickle.loads(pickle.dumps(mdp)):
        np.testing.assert_equal(copy.__getstate__(), mdp.__getstate__())
        assert list(map(type, copy.state_labels)) == list(map(type, LABELS))


def test_version_1_loads():
    mdp = FiniteMDP.load(VERSION_1)
    assert list_outcomes(mdp) == list_outcomes(build_labelled_machine())
    assert (mdp.gamma, mdp.has_costs) == (0.9, True)


def test_label_that_needs_pickle_is_refused_before_writing(tmp_path):
    (path := tmp_path / "model.npz").write_text("earlier")
    with pytest.raises(TypeError, match="cannot save the label <class 'int'>"):
        build_ring([("a", int)]).save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


@pytest.mark.parametrize(
    ("header_changes", "label_changes", "array_changes", "message"),
    [
        ({"version": 2}, {}, {}, "format version 2.*upgrade drl-envs"),
        ({}, {"state_labels": [{"class": "os.getcwd", "arguments": []}]}, {}, "unknown class"),
        ({}, {"action_labels": ["run"]}, {}, "action_labels must have 3 entries"),
        ({}, {}, {"probabilities": np.ones(23)}, "sum to 3"),
        ({}, {}, {"rewards": np.array([print])}, "damaged"),
    ],
)
def test_invalid_contents_are_named(
    header_changes, label_changes, array_changes, message, tmp_path
):
    with np.load(VERSION_1) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].item()) | header_changes
    header["labels"] |= label_changes
    np.savez(tmp_path / "model.npz", **arrays | array_changes | {"header": json.dumps(header)})
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        FiniteMDP.load(tmp_path / "model.npz")


def test_saved_policy_is_not_a_model(tmp_path):
    solve(build_labelled_machine()).save(tmp_path / "policy.npz")
    with pytest.raises(ValueError, match="not a saved model"):
        FiniteMDP.load(tmp_path / "policy.npz")
