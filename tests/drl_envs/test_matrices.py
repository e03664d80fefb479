"""`from_arrays` on the layouts of other toolboxes."""

import numpy as np
import pytest
from scipy import sparse

from drl_agents import solve
from drl_envs import FiniteMDP

RNG = np.random.default_rng(0)
# By action, with as many states as actions, so that a wrong layout has the right shape.
TRANSITIONS, REWARDS = RNG.dirichlet(np.ones(3), (3, 3)), RNG.normal(size=(3, 3, 3))
TRANSITIONS[0, 1] = [0, 1, 0]


def get_values(mdp, gamma):
    return solve(mdp, gamma).q_values.max(axis=1)


def to_sparse_list(array):
    return list(map(sparse.csr_matrix, array))


def test_layout_decides_a_square_model():
    arrays = [[[0.3, 0.7], [0.9, 0.1]], [[0.6, 0.4], [0.2, 0.8]]], [[1, 4], [3, 0]]
    by_action = FiniteMDP.from_arrays(*arrays, layout="action-state")
    assert get_values(by_action, 0.9) == pytest.approx([37.1654, 36.3780], abs=1e-4)
    by_state = FiniteMDP.from_arrays(*arrays)
    assert get_values(by_state, 0.9) == pytest.approx([38.7671, 37.3973], abs=1e-4)


@pytest.mark.parametrize(
    ("convert", "layout"),
    [
        (np.array, "action-state"),
        (np.vstack, "action-state"),
        (lambda array: sparse.csr_array(np.vstack(array)), "action-state"),
        (list, None),
        (to_sparse_list, None),
        (lambda array: np.fromiter(to_sparse_list(array), object), None),
        (lambda array: (array[0], *to_sparse_list(array[1:])), None),
        (lambda array: list(array.swapaxes(0, 1)), "state-action"),
    ],
)
def test_every_form_gives_the_same_model(convert, layout):
    by_pair = REWARDS[0]
    for rewards, expected in (
        (convert(REWARDS), (TRANSITIONS * REWARDS).sum(axis=2).T),
        (by_pair, by_pair),
        (sparse.csr_array(by_pair), by_pair),
        (by_pair[0], by_pair[0][:, None].repeat(3, axis=1)),
    ):
        mdp = FiniteMDP.from_arrays(convert(TRANSITIONS), rewards, layout=layout)
        np.testing.assert_allclose(mdp.transition_tensor(), TRANSITIONS.swapaxes(0, 1))
        np.testing.assert_allclose(mdp.expected_rewards(), expected)


def test_list_of_reward_vectors_is_by_action():
    mdp = FiniteMDP.from_arrays(tuple(TRANSITIONS), tuple(REWARDS[0]))
    np.testing.assert_allclose(mdp.expected_rewards(), REWARDS[0].T)


@pytest.mark.parametrize("costs", [False, True])
def test_infinite_reward_masks_a_pair_in_both_formulations(costs):
    """State 1 pays -1 for ever, and state 0 solves v = 5 + γ(v - 20)/2."""
    sign, rows = -1 if costs else 1, [(0.5, 0.5), (0, 1), (0, 1)]
    rewards = sign * np.array([[5, 10], [-1, -np.inf]])
    transitions = np.reshape([*rows, (0, 0)], (2, 2, 2))
    indices = {"state_indices": [1, 0, 0], "action_indices": [0, 1, 0]}
    for mdp in (
        FiniteMDP.from_arrays(transitions, rewards, costs=costs),
        FiniteMDP.from_arrays(transitions, rewards[..., None].repeat(2, axis=2), costs=costs),
        FiniteMDP.from_arrays(transitions, rewards, costs=costs, action_mask=np.ones((2, 2))),
        FiniteMDP.from_arrays(rows[::-1], rewards.flat[2::-1], costs=costs, **indices),
    ):
        assert mdp.action_mask.tolist() == [[1, 1], [1, 0]]
        assert get_values(mdp, 0.95) == pytest.approx([-4.5 / 0.525, -20])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layout": None}, r"not \(2, 3, 3\); layout='action-state' takes \(A, S, S\)"),
        ({"layout": "by action"}, "layout must be"),
        ({"rewards": np.zeros((2, 3))}, r"shape \(3, 2\) .* layout='action-state', not \(2, 3\)"),
        ({"transitions": [np.eye(3), np.eye(2)]}, "one shape in any layout"),
        ({"rewards": [0, -np.inf, 0]}, "state 1 has no action with a finite reward"),
        ({"rewards": [0, np.inf, 0], "state_labels": "abc"}, "rewards of state 'b', action 0"),
        ({"state_indices": [0]}, "must be given together"),
        ({"costs": np.zeros(3)}, "costs must be True or False"),
    ],
)
def test_invalid_arrays_are_explained(overrides, message):
    arguments = {"transitions": TRANSITIONS[:2], "rewards": np.zeros(3), "layout": "action-state"}
    with pytest.raises((TypeError, ValueError), match=message):
        FiniteMDP.from_arrays(**arguments | overrides)
