import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.drl_envs.models import (
    assert_sampled_from,
    build_random_mdp,
    build_random_table,
    merge_outcomes,
)

seeds = st.integers(0, 10_000)
SELF_LOOP = [(1.0, 0, 0.0, False)]


def get_table(mdp):
    return FiniteMDPEnv(mdp).P


def get_arrays(mdp):
    return [value for value in vars(mdp).values() if isinstance(value, np.ndarray)]


@given(seeds)
def test_matrices_match_reference_loop_over_the_table(seed):
    table = build_random_table(seed)
    tensor, rewards = np.zeros((4, 3, 4)), np.zeros((4, 3))
    for state, action in np.ndindex(4, 3):
        for probability, next_state, reward, _ in table[state][action]:
            tensor[state, action, next_state] += probability
            rewards[state, action] += probability * reward
    mdp = FiniteMDP.from_outcomes(table)
    assert get_table(mdp) == table
    np.testing.assert_allclose(mdp.transition_tensor(), tensor)
    np.testing.assert_allclose(mdp.transition_matrix().toarray(), tensor.reshape(12, 4))
    np.testing.assert_allclose(mdp.expected_rewards(), rewards, atol=1e-15)
    assert mdp.initial_distribution.tolist() == [1, 0, 0, 0]
    assert mdp.gamma is None


@given(seeds)
def test_constructor_accepts_outcomes_in_any_order(seed):
    table = build_random_table(seed)
    rows = [(s * 3 + a, *entry) for s, a in np.ndindex(4, 3) for entry in table[s][a]]
    view = get_table(FiniteMDP(4, 3, *np.random.default_rng(seed).permutation(rows).T))
    assert all(sorted(view[s][a]) == sorted(table[s][a]) for s, a in np.ndindex(4, 3))


@pytest.mark.parametrize("n_pairs", [12, 400])
@given(seed=seeds, n_rewards=st.sampled_from([1, 3, 10**6]))
def test_distinct_outcomes_are_the_sorted_set_of_triples(n_pairs, seed, n_rewards):
    rng = np.random.default_rng(seed)
    states, rewards = rng.integers(n_pairs, size=n_pairs), rng.integers(n_rewards, size=n_pairs) / 7
    terminated = rng.random(n_pairs) < 0.5
    mdp = FiniteMDP(n_pairs, 1, np.arange(n_pairs), np.ones(n_pairs), states, rewards, terminated)
    distinct, index = mdp.distinct_outcomes()
    triples = list(zip(distinct.rewards, distinct.next_states, distinct.terminated, strict=True))
    expected_triples = list(zip(rewards, states, terminated, strict=True))
    assert triples == sorted(set(expected_triples))
    assert [triples[i] for i in index] == expected_triples


def test_sample_frequencies_match_the_table():
    table, rng = build_random_table(0), np.random.default_rng(0)
    sample = np.stack(build_random_mdp(0).sample(rng, 5000), axis=-1)
    assert sample.shape == (5000, 4, 3, 3)
    for state, action in np.ndindex(4, 3):
        samples = map(tuple, sample[:, state, action].tolist())
        assert_sampled_from(samples, merge_outcomes(table[state][action]))
    assert_sampled_from(
        build_random_mdp(0).sample_starts(rng, 5000).tolist(), {0: 0.5, 2: 0.2, 3: 0.3}
    )


@pytest.mark.parametrize("pairs", [None, [7, 0, 7, 3], []])
def test_batched_sweeps_equal_single_sweeps(pairs):
    mdp, rng = build_random_mdp(1), np.random.default_rng(0)
    single_sweeps = np.concatenate([mdp.sample_outcomes(rng, pairs) for _ in range(9)])
    np.testing.assert_array_equal(
        mdp.sample_outcomes(np.random.default_rng(0), pairs, 9), single_sweeps
    )
    sampled_pairs = np.searchsorted(mdp.offsets, single_sweeps, side="right") - 1
    assert sampled_pairs.tolist() == 9 * [list(range(12)) if pairs is None else pairs]


@pytest.mark.parametrize(
    "sparse_class", [None, sparse.csr_array, sparse.coo_matrix, sparse.lil_array]
)
def test_from_arrays_reads_dense_and_sparse_formats(sparse_class):
    rng = np.random.default_rng(0)
    tensor, rewards = rng.dirichlet(np.ones(3), (3, 2)), rng.normal(size=(3, 2, 3))
    tensor[0, 0] = [0, 1, 0]
    inputs = [
        array if sparse_class is None else sparse_class(array.reshape(6, 3))
        for array in (tensor, rewards)
    ]
    mdp = FiniteMDP.from_arrays(*inputs, terminal=[False, True, False], gamma=0.5)
    np.testing.assert_allclose(mdp.transition_tensor(), tensor)
    np.testing.assert_allclose(mdp.expected_rewards(), (tensor * rewards).sum(axis=2))
    assert (mdp.terminated == (mdp.next_states == 1)).all()
    assert (mdp.probabilities > 0).all()
    assert mdp.gamma == 0.5
    pair_reward_mdp = FiniteMDP.from_arrays(inputs[0], rewards[..., 0])
    np.testing.assert_allclose(pair_reward_mdp.expected_rewards(), rewards[..., 0])


def test_empty_rows_of_terminal_state_become_self_loops():
    mdp = FiniteMDP.from_arrays([[[0, 1]], [[0, 0]]], [[3], [9]], terminal=[False, True])
    assert get_table(mdp) == {0: {0: [(1, 1, 3, True)]}, 1: {0: [(1, 1, 0, True)]}}


def test_masked_pair_keeps_its_outcomes_or_copies_first_allowed_action():
    allowed, masked = [(0.5, 0, 1, False), (0.5, 0, 2, True)], [(1, 0, 7, False)]
    table, mask = [[[], masked, allowed, SELF_LOOP]], [[0, 0, 1, 1]]
    mdp = FiniteMDP.from_outcomes(table, action_mask=mask)
    assert get_table(mdp) == {0: {0: allowed, 1: masked, 2: allowed, 3: SELF_LOOP}}
    assert mdp.policy_mask.tolist() == mdp.action_mask.tolist() == mask
    extended_mdp = FiniteMDP.from_outcomes(table, action_mask=mask, policy_mask=[[0, 1, 0, 0]])
    assert extended_mdp.policy_mask.tolist() == [[0, 1, 1, 1]]
    with pytest.raises(ValueError, match="state 0, action 0"):
        FiniteMDP.from_outcomes(table, action_mask=mask, policy_mask=[[1, 0, 0, 0]])


def test_float32_probabilities_are_accepted_and_renormalised():
    tensor = np.random.default_rng(0).random((200, 2, 200), np.float32)
    tensor /= tensor.sum(axis=2, keepdims=True)
    mdp = FiniteMDP.from_arrays(tensor, np.zeros((200, 2)), initial_distribution=tensor[0, 0])
    assert np.abs(mdp.transition_tensor().sum(axis=2) - 1).max() < 1e-14
    assert abs(mdp.initial_distribution.sum() - 1) < 1e-14


def test_model_is_immutable():
    rewards = np.array([1.0])
    mdp = FiniteMDP(1, 1, [0], [1], [0], rewards, [False])
    rewards[0] = 2
    mdp.transition_matrix().data[:] = 0
    assert get_table(mdp) == {0: {0: [(1, 0, 1, False)]}}
    with pytest.raises(AttributeError, match="immutable"):
        mdp.gamma = 0.5


def test_copies_are_equal_and_read_only_and_pickle_omits_caches():
    mdp = build_random_mdp(0)
    serialised = pickle.dumps(mdp)
    FiniteMDPEnv(mdp).reset()
    mdp.sample(np.random.default_rng(0))
    distinct, index = mdp.distinct_outcomes()
    assert pickle.dumps(mdp) == serialised
    for duplicate in (pickle.loads(serialised), copy.deepcopy(mdp), copy.copy(mdp)):
        assert get_table(duplicate) == get_table(mdp)
        assert not any(
            array.flags.writeable for array in (*get_arrays(duplicate), *distinct, index)
        )


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([(0.5, 0, 0, False), (0.575, 1, 0, False)], "state 1, action 0 sum to 1.075"),
        ([], "state 1, action 0 sum to 0"),
        ([(1.5, 0, 0, False), (-0.5, 1, 0, False)], "probabilities of state 1, action 0 .* -0.5"),
        ([(np.nan, 0, 0, False)], "probabilities of state 1, action 0 .* nan"),
        ([(np.inf, 0, 0, False)], "state 1, action 0 sum to inf"),
        ([(1, 2, 0, False)], "next_states of state 1, action 0 .* not 2$"),
        ([(1, -1, 0, False)], "next_states of state 1, action 0"),
        ([(1, 0.5, 0, False)], "next_states of state 1, action 0"),
        ([(1, np.nan, 0, False)], "next_states of state 1, action 0"),
        ([(1, 0, np.inf, False)], "rewards of state 1, action 0 must be finite"),
        ([(1, 0, 0, 2)], "terminated of state 1, action 0"),
        ([(1, 0, 0)], r"P\[1\]\[0\] must be a list of"),
        ((1, 0, 0, False), r"P\[1\]\[0\] must be a list of"),
        ([(1, "goal", 0, True)], "next_states of state 1, action 0 .* not 'goal'"),
        ([(1, [0, 1], 0, False)], r"P\[1\]\[0\] .* next state is hashable"),
        ([(1, 0, None, False)], r"P\[1\]\[0\] .* reward are numbers"),
        ([("1", 0, 0, False)], r"P\[1\]\[0\] .* reward are numbers"),
        (None, r"P\[1\]\[0\] must be a list of"),
    ],
)
def test_invalid_outcome_error_names_state_and_action(entries, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FiniteMDP.from_outcomes([[SELF_LOOP, SELF_LOOP], [entries, SELF_LOOP]])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "P contains no outcome"),
        (None, "P must be a dict or a list"),
        ({1: [SELF_LOOP]}, "states of P, unless the outcome terminates, not 0"),
        ({"a": "left"}, r"P\['a'\] must be a dict or a list"),
    ],
)
def test_malformed_table_raises(table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FiniteMDP.from_outcomes(table)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transitions": np.ones((3, 2, 2)) / 2}, r"transitions must have shape \(S, A, S\)"),
        ({"transitions": sparse.eye_array(5, 2)}, r"or \(S\*A, S\) with layout="),
        ({"transitions": [[[1], [1, 0]]]}, "transitions must be a regular array"),
        ({"rewards": np.zeros((3, 2))}, r"rewards must have shape \(2, 3\) or .* layout="),
        ({"rewards": sparse.eye_array(2)}, r"or \(6, 2\) with layout="),
        ({"rewards": np.zeros((2, 3), complex)}, "rewards must hold real numbers"),
        ({"terminal": [1]}, r"terminal must have shape \(2,\)"),
        ({"terminal": [0, 2]}, r"terminal\[1\] must be True or False"),
        ({"initial_distribution": [0.5, 0.6]}, "initial_distribution sums to 1.1"),
        ({"initial_distribution": [1, np.nan]}, r"initial_distribution\[1\] is nan"),
        ({"initial_distribution": 1}, "initial_distribution must have shape"),
        ({"action_mask": [[1, 1, 1], [0, 0, 0]]}, "no action in state 1"),
        ({"policy_mask": [1, 1, 1]}, "policy_mask must have shape"),
        ({"gamma": 1.01}, r"gamma must be in \[0, 1\]"),
        ({"gamma": np.nan}, "gamma must be finite"),
        ({"gamma": "0.9"}, "gamma must be a number"),
    ],
)
def test_invalid_array_error_names_the_parameter(overrides, message):
    valid_arguments = {"transitions": np.full((2, 3, 2), 0.5), "rewards": np.zeros((2, 3))}
    with pytest.raises((ValueError, TypeError), match=message):
        FiniteMDP.from_arrays(**valid_arguments | overrides)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp, rng: mdp.sample(0), "rng must be a Generator"),
        (lambda mdp, rng: mdp.sample(rng, -1), "sweeps must be at least 0"),
        (lambda mdp, rng: mdp.sample(rng, 1.5), "sweeps must be a whole number"),
        (lambda mdp, rng: mdp.sample(rng, 10**9), "1,000,000,000 × 12 entries"),
        (lambda mdp, rng: mdp.sample_outcomes(rng, [0, -1]), r"pairs\[1\] must be from 0 to 11"),
        (lambda mdp, rng: FiniteMDP(1, 1, [1], [1], [0], [0], [0]), r"pairs\[0\] must be"),
        (lambda mdp, rng: FiniteMDP(1, 1, [0], [1], [0], [0, 0], [0]), "rewards must have shape"),
        (lambda mdp, rng: FiniteMDP(10**9, 4, [], [], [], [], []), "4,000,000,000 outcomes"),
    ],
)
def test_invalid_argument_error_names_the_parameter(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(build_random_mdp(0), np.random.default_rng(0))


def test_million_pair_model_samples_but_rejects_dense_tensor():
    n_states, pairs = 250_000, np.arange(10**6)
    ring = sparse.csr_array((np.ones(10**6), (pairs, (pairs // 4 + 1) % n_states)))
    mdp = FiniteMDP.from_arrays(ring, np.zeros((n_states, 4)))
    next_states = mdp.sample(np.random.default_rng(0)).next_states
    np.testing.assert_array_equal(next_states[0, :, 3], np.roll(np.arange(n_states), -1))
    with pytest.raises(ValueError, match=r"250,000 × 4 × 250,000 entries \(1,862.6 GiB\)"):
        mdp.transition_tensor()


def test_making_and_stepping_an_env_does_not_import_scipy_or_pandas():
    script = (
        "import sys, gymnasium; env = gymnasium.make('drl_envs:NoisyGrid-v0'); env.reset();"
        "env.step(0); print(*{'scipy', 'pandas', 'matplotlib', 'drl_agents'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", script], timeout=60).strip()


def test_transition_matrix_imports_scipy_on_first_use():
    script = (
        "import sys, drl_envs; mdp = drl_envs.FiniteMDP.from_env('drl_envs:Inventory-v0');"
        "print('scipy' in sys.modules, mdp.transition_matrix().format, 'scipy' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output.split() == ["False", "csr", "True"]
