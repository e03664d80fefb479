"""`from_outcomes` with labels, and `from_function`."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drl_envs import FiniteMDP, FiniteMDPEnv, Index
from tests.labelled_models import list_outcomes

LABELS = ["new", ("north", 2), 7, -1, 2.5, frozenset("ab"), b"x", "7"]


def build_labelled_table(seed):
    rng = np.random.default_rng(seed)
    states = [LABELS[index] for index in rng.permutation(len(LABELS))[: rng.integers(1, 9)]]

    def draw_outcomes():
        return [
            (p, states[rng.integers(len(states))], float(rng.integers(9)), rng.random() < 0.3)
            for p in [[1.0], [0.25, 0.75]][rng.integers(2)]
        ]

    return {
        state: {LABELS[index]: draw_outcomes() for index in rng.integers(8, size=3)}
        for state in states
    }


def flatten_table(table):
    return {
        (state, action): set(table[state][action]) for state in table for action in table[state]
    }


@settings(max_examples=30)
@given(st.integers(0, 10_000))
def test_table_with_any_labels_keeps_its_outcomes_and_first_state(seed):
    table = build_labelled_table(seed)
    mdp = FiniteMDP.from_outcomes(table)
    assert {pair: set(rows) for pair, rows in list_outcomes(mdp).items()} == flatten_table(table)
    assert mdp.state_labels[mdp.initial_distribution.argmax()] == next(iter(table))


@settings(max_examples=30)
@given(st.integers(0, 10_000))
def test_function_is_called_once_for_exactly_the_reachable_pairs(seed):
    table, calls = build_labelled_table(seed), []
    reachable = {first := next(iter(table))}
    for _ in table:
        rows = [*rows for state in reachable for rows in table[state].values()]
        reachable |= {next_state for _, next_state, _, terminated in rows if not terminated}

    def generate_outcomes(state, action):
        calls.append((state, action))
        yield from table[state][action]

    outcomes = list_outcomes(FiniteMDP.from_function(generate_outcomes, first, table.get))
    expected = flatten_table({state: table[state] for state in reachable})
    assert (len(calls), set(calls)) == (len(expected), set(expected))
    assert {pair: set(outcomes[pair]) for pair in expected} == expected


def test_integer_states_are_their_own_indices_across_batches():
    def get_outcomes(state, action):
        return [(0.125, (7 * state + action + k) % 300, k, False) for k in range(8)]

    mdp = FiniteMDP.from_function(get_outcomes, {17: 0.25, 3: 0.75}, [20, 10])
    assert (mdp.state_labels, mdp.action_labels) == (range(300), [10, 20])
    assert mdp.initial_distribution[[3, 17]].tolist() == [0.75, 0.25]
    table = FiniteMDPEnv(mdp).P
    assert all(table[state][1] == get_outcomes(state, 20) for state in range(300))


def test_impossible_and_final_states_are_not_explored():
    def get_outcomes(stock, action):
        return [(0, stock - 1, 0, False), (0.5, "sold", 9, True), (0.5, 1, 2, False)]

    mdp = FiniteMDP.from_function(get_outcomes, 0, lambda stock: ["wait"] * (stock < 1), costs=True)
    assert list_outcomes(mdp) == {
        (0, "wait"): [(0.5, "sold", -9, True), (0.5, 1, -2, True)],
        (1, "wait"): [(1, 1, 0, True)],
        ("sold", "wait"): [(1, "sold", 0, True)],
    }


def test_missing_actions_are_masked_and_a_given_mask_fixes_the_indices():
    loop = [(1, 0, 0, False)]
    assert FiniteMDP.from_outcomes([[loop, loop], [loop]]).action_mask.tolist() == [[1, 1], [1, 0]]
    assert FiniteMDP.from_outcomes({0: {0: loop, 2: loop}}).action_labels == [0, 2]
    assert FiniteMDP.from_outcomes({0: {0: loop, 2: loop}}, action_mask=[[1, 0, 1]]).n_actions == 3
    assert FiniteMDP.from_outcomes({1: [loop], 0: [loop]}).initial_distribution.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("get_actions", "limit"),
    [([0], {"max_states": 50}), (lambda state: itertools.count(), {"max_outcomes": 2000})],
)
def test_unbounded_function_stops_at_the_limit(get_actions, limit):
    with pytest.raises(ValueError, match=f"exceed the size limit, {next(iter(limit))}="):
        FiniteMDP.from_function(lambda s, a: [(1, s + 1, 0, False)], 0, get_actions, **limit)


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([(0.9, 0, 0, False)], "state 1234, action 'go' sum to 0.9"),
        ([(1, 0, np.nan, False)], "rewards of state 1234, action 'go' must be finite"),
        ([(0.25, 0, 0)] * 4, r"get_outcomes\(1234, 'go'\) must return a list of"),
        (None, r"get_outcomes\(1234, 'go'\) must return a list of"),
        ([(1, [0], 0, True)], r"get_outcomes\(1234, 'go'\) .* hashable"),
        ([(1, 0, 0, "False")], "terminated of state 1234, action 'go'"),
    ],
)
def test_invalid_outcome_is_located_by_its_labels(outcomes, message):
    def get_outcomes(state, action):
        return outcomes if state == 1234 else [(0.5, (state + k) % 1500, 0, False) for k in (1, 2)]

    with pytest.raises((TypeError, ValueError), match=message):
        FiniteMDP.from_function(get_outcomes, 0, ["go"])


def test_number_is_a_label_if_any_label_is_a_number():
    def find_start(labels, state):
        arrays = np.eye(3)[:, None], np.zeros(3)
        mdp = FiniteMDP.from_arrays(*arrays, state_labels=labels).with_initial_state(state)
        return mdp.initial_distribution.argmax()

    assert [find_start([1, 2, 3], state) for state in (1, np.int8(3), Index(1))] == [0, 2, 1]
    assert [find_start("abc", state) for state in ("b", 2)] == [1, 2]
    with pytest.raises(ValueError, match="initial_state must be one of the states 1, 2, 3, not 0"):
        find_start([1, 2, 3], 0)
    with pytest.raises(ValueError, match="state_labels has 'a' more than once"):
        find_start("aba", 0)
