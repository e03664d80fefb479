from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from drl_agents.planning.models import resolve_discount, resolve_mdp
from drl_agents.planning.policies import tabulate_policy
from tests.models import build_random_mdp

ONE_HOT = [[0, 1], [1, 0], [0, 1]]


class Predictor:
    def predict(self, observation, deterministic=False):
        assert deterministic
        return np.array(1 - observation % 2), None


@pytest.mark.parametrize(
    "policy",
    [
        [1, 0, 1],
        np.array([1.0, 0.0, 1.0]),
        np.array([True, False, True]),
        np.array(ONE_HOT, dtype=np.float32),
        lambda state: 1 - state % 2,
        lambda state: ONE_HOT[state],
        Predictor(),
        SimpleNamespace(policy_probabilities=np.array(ONE_HOT)),
    ],
)
def test_every_policy_form_gives_the_same_table(policy):
    assert tabulate_policy(policy, 3, 2).tolist() == ONE_HOT


def test_function_receives_decoded_states():
    table = tabulate_policy({"a": 1, "b": 0}.get, 2, 2, decode_state="ab".__getitem__)
    assert table.tolist() == ONE_HOT[:2]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 2, 0], r"policy\[1\].* 2"),
        ([0, 0, -1], r"policy\[2\].* -1"),
        ([0, 0.5, 1], r"policy\[1\].* 0.5"),
        ([0, np.nan, 1], r"policy\[1\].* nan"),
        ([0, 1], r"shape \(3,\) or \(3, 2\)"),
        ([[1, 0], [0.5, 0.6], [1, 0]], r"policy\[1\] sums to 1.1"),
        ([[1, 0], [2, -1], [1, 0]], r"policy\[1, 1\] is negative"),
        (lambda state: state, r"policy\(2\).* 2"),
        (lambda state: None, r"policy\(0\)"),
        ("right", "policy must be"),
        (None, "policy must be"),
        (SimpleNamespace(memory_model=print), "memory"),
    ],
)
def test_invalid_policy_error_names_the_index(policy, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tabulate_policy(policy, 3, 2)


def test_masked_action_raises():
    with pytest.raises(ValueError, match="action 1 in state 1"):
        tabulate_policy([1, 1, 1], 3, 2, action_mask=np.array(ONE_HOT, dtype=bool))


def test_resolve_mdp_and_default_discount():
    lock = resolve_mdp("CombinationLock-v0")
    assert resolve_mdp(lock) is lock
    assert (resolve_discount(None, lock), resolve_discount(0, lock)) == (0.999, 0)
    assert resolve_discount(None, resolve_mdp(gym.make("FrozenLake-v1"))) == 0.99
    with pytest.raises(ValueError, match="gamma"):
        resolve_discount(1.5)
    with pytest.raises(TypeError, match="mdp must be"):
        resolve_mdp({})


@pytest.mark.parametrize(
    ("gamma", "model_gamma", "policy", "expected"),
    [
        (0.1, 0.2, SimpleNamespace(gamma=0.3, memory_model=print), 0.1),
        (None, 0.2, SimpleNamespace(gamma=0.3, memory_model=print), 0.3),
        (None, 0.2, SimpleNamespace(gamma=0.3), 0.2),
        (None, None, SimpleNamespace(gamma=0), 0),
        (None, None, [0], 0.99),
    ],
)
def test_discount_precedence(gamma, model_gamma, policy, expected):
    assert resolve_discount(gamma, build_random_mdp(0, gamma=model_gamma), policy) == expected
