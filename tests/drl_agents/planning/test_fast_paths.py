"""The fast paths change no result, so these tests count operations instead."""

from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
from scipy.sparse import csr_array

from drl_agents import SCPE, evaluate, solve
from drl_agents.numerics import linear
from drl_agents.planning.bellman import BellmanOperator
from drl_agents.planning.evaluation.transfer import Transfer
from drl_agents.planning.values import compute_q_values
from drl_envs import FiniteMDP
from tests.models import build_random_mdp


def patch_with_spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def build_ring(n_states):
    next_states = (np.arange(n_states)[:, None] + [-1, 1]).ravel() % n_states
    rewards = np.random.default_rng(0).normal(size=next_states.size)
    pairs, probabilities = np.arange(n_states).repeat(2), np.full(next_states.size, 0.5)
    return FiniteMDP(n_states, 1, pairs, probabilities, next_states, rewards, np.zeros_like(pairs))


@pytest.mark.parametrize("n_states", [500, 900])
def test_policy_evaluation_count_does_not_grow_with_chain_length(n_states):
    env = gym.make("drl_envs:CombinationLock-v0", n_states=n_states)
    with patch_with_spy(BellmanOperator, "evaluate_policy") as evaluate_policy:
        assert solve(env).policy[:-1].all()
    assert evaluate_policy.call_count <= 6


@pytest.mark.parametrize("env_id", ["Inventory-v0", "CliffWalking-v1"])
def test_small_undiscounted_model_needs_no_policy_evaluation(env_id):
    with patch_with_spy(BellmanOperator, "evaluate_policy") as evaluate_policy:
        solve(env_id, gamma=1)
    assert evaluate_policy.call_count == 0


@pytest.mark.parametrize(
    ("mdp", "expected_solver"),
    [(build_random_mdp(0, 5000, 1), "gcrotmk"), (build_ring(5000), "splu")],
)
def test_linear_solver_follows_the_graph_structure(mdp, expected_solver):
    with patch_with_spy(linear, "gcrotmk") as gcrotmk, patch_with_spy(linear, "splu") as splu:
        compute_q_values(mdp, np.ones((5000, 1)), gamma=0.999)
    call_counts = {"gcrotmk": gcrotmk.call_count, "splu": splu.call_count}
    assert 1 <= call_counts.pop(expected_solver) <= 3
    assert list(call_counts.values()) == [0]


def test_random_model_needs_few_sweeps_and_no_general_linear_solver():
    with (
        patch_with_spy(BellmanOperator, "compute_q_values") as sweep,
        patch_with_spy(linear.LinearSystem, "solve") as solve_system,
    ):
        solve(build_random_mdp(0, 2000, 4, 5, termination_probability=0), gamma=0.99)
    assert (sweep.call_count <= 8, solve_system.call_count) == (True, 0)


def test_smooth_discounted_return_needs_one_product_per_low_frequency():
    mdp = build_random_mdp(0, 300, 1, 10, termination_probability=0)
    with patch_with_spy(Transfer, "back_up_transforms") as back_up:
        assert evaluate(mdp, [0] * 300, 0.99).start.error > 0
    calls = [call for call in back_up.call_args_list if call.args[0].size > 300]
    assert 100 < sum(call.args[2].size for call in calls) < 600


def test_sweep_of_the_lock_applies_each_projection_matrix_to_a_tile_of_states():
    agent = SCPE("CombinationLock-v0", np.ones(500), v_min=-10, v_max=20, n_atoms=51, seed=0)
    with patch_with_spy(csr_array, "__matmul__") as matmul:
        agent.learn(agent.samples_per_sweep)
    assert [call.args[1].shape[1:] for call in matmul.call_args_list] == [(50,)]
