import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from drl_agents.planning.end_components import ZeroRewardEndComponents
from drl_envs import FiniteMDP


@given(st.integers(0, 2**32))
def test_redirection_makes_termination_reachable_and_keeps_proper_policies(seed):
    rng, n_states = np.random.default_rng(seed), 6
    pairs = np.arange(n_states * 3).repeat(2)
    next_states = (pairs // 3 + rng.integers(-1, 2, pairs.size)) % n_states
    terminated = rng.random(pairs.size) < 0.08
    mdp = FiniteMDP(
        n_states, 3, pairs, np.full(pairs.size, 0.5), next_states, 1.0 * terminated, terminated
    )
    q_values = rng.uniform(0.1, 1, (n_states, 3))
    greedy_actions = q_values.argmax(axis=1)
    ZeroRewardEndComponents(mdp, 1).redirect_actions(q_values, actions := greedy_actions.copy())

    def can_terminate(outcome_mask):
        """Return the states that reach termination through `outcome_mask`, by brute force."""
        reaches_terminal = np.zeros(n_states, dtype=bool)
        for _ in range(n_states):
            reaches_terminal[
                (pairs // 3)[outcome_mask & (terminated | reaches_terminal[next_states])]
            ] = True
        return reaches_terminal

    if can_terminate(np.ones(pairs.size, dtype=bool)).all():
        assert can_terminate(pairs % 3 == actions[pairs // 3]).all()
    if can_terminate(pairs % 3 == greedy_actions[pairs // 3]).all():
        assert actions.tolist() == greedy_actions.tolist()


def test_action_is_redirected_only_if_its_value_is_positive():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 0, False)], [(1, 0, -1, True)]]])
    for q_value, expected in [(0.0, 0), (0.5, 1)]:
        ZeroRewardEndComponents(mdp, 1).redirect_actions(
            np.array([[q_value, -1]]), actions := np.array([0])
        )
        assert actions.tolist() == [expected]
