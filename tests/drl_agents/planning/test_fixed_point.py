import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drl_agents import solve
from drl_agents.planning import fixed_point
from drl_agents.planning.chain import NoFiniteReturn
from drl_agents.planning.fixed_point import categorical_fixed_point, compute_fixed_point
from drl_agents.planning.models import resolve_mdp
from drl_agents.planning.values import compute_q_values
from drl_envs import FiniteMDP
from tests.models import build_random_mdp, build_random_policy, list_outcomes


def compute_operator_limit(mdp, policy, atoms, gamma):
    """Build the projected operator as a matrix over (pair, atom), and square it 22 times."""
    shape = (mdp.n_states, mdp.n_actions, atoms.size)
    operator, terminal_masses = np.zeros(shape + shape), np.zeros(shape)
    hat_functions = np.eye(atoms.size)
    for state, action in np.ndindex(shape[:2]):
        for probability, next_state, reward, terminated in list_outcomes(mdp, state, action):
            if terminated:
                terminal_masses[state, action] += [
                    probability * np.interp(reward, atoms, hat) for hat in hat_functions
                ]
            else:
                projection = np.array(
                    [np.interp(reward + gamma * atoms, atoms, hat) for hat in hat_functions]
                )
                weights = probability * policy[next_state, :, None]
                operator[state, action, :, next_state] += projection[:, None, :] * weights
    matrix, offset = operator.reshape(terminal_masses.size, -1), terminal_masses.ravel()
    for _ in range(22):
        matrix, offset = matrix @ matrix, offset + matrix @ offset
    result = (matrix @ np.full(terminal_masses.size, 1 / atoms.size) + offset).reshape(shape)
    return result / result.sum(axis=-1, keepdims=True)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.5, 0.99, 0.9999]), st.booleans(), st.booleans())
def test_fixed_point_equals_limit_of_iterated_operator(seed, gamma, non_uniform, acyclic):
    rng = np.random.default_rng(seed)
    mdp = build_random_mdp(
        seed, 4, 2, 1 + seed % 3, termination_probability=0.1 * (seed % 2), acyclic=acyclic
    )
    policy, n_atoms = build_random_policy(seed, mdp), 2 + seed % 9
    atoms = np.sort(rng.uniform(-5, 5, n_atoms)) if non_uniform else np.linspace(-4, 3, n_atoms)
    actual = compute_fixed_point(mdp, policy, atoms, gamma)
    assert actual.min() >= 0
    assert actual.sum(axis=-1) == pytest.approx(1, abs=1e-14)
    assert actual == pytest.approx(compute_operator_limit(mdp, policy, atoms, gamma), abs=1e-10)


@pytest.mark.parametrize(
    "limits", [(), ("MAX_EXPLICIT_SIZE",), ("MAX_EXPLICIT_SIZE", "MAX_PREPARED_SIZE", "BATCH_SIZE")]
)
@pytest.mark.parametrize("gamma", [0.999, 1])
def test_large_model_code_paths_match_iterated_operator(monkeypatch, limits, gamma):
    for name in limits:
        monkeypatch.setattr(fixed_point, name, 1)
    mdp = resolve_mdp(gym.make("CombinationLock-v0", n_states=7))
    policy, atoms = np.full((7, 2), 0.5), np.linspace(-10, 15, 21)
    actual = compute_fixed_point(mdp, policy, atoms, gamma)
    assert actual == pytest.approx(compute_operator_limit(mdp, policy, atoms, gamma), abs=1e-10)


def test_paper_support_on_combination_lock_preserves_mean_and_adds_variance():
    atoms = np.linspace(-10, 15, 51)
    start = categorical_fixed_point("CombinationLock-v0", np.ones(500), atoms)[0, 1]
    assert start @ atoms == pytest.approx(5.18983811)
    assert np.sqrt(start @ (atoms - 5.18983811) ** 2) == pytest.approx(1.69, abs=0.005)


def test_means_are_preserved_under_slowly_mixing_policy():
    mdp, policy = resolve_mdp("CombinationLock-v0"), np.full((500, 2), 0.5)
    atoms = np.linspace(-10, 15, 51)
    means = compute_fixed_point(mdp, policy, atoms) @ atoms
    assert means == pytest.approx(compute_q_values(mdp, policy, 0.999), abs=1e-8)


def test_support_that_clips_the_returns_warns():
    policy = solve("CliffWalkingSlippery-v1")
    with pytest.warns(UserWarning, match=r"the support \[-10, 10\] clips .* use v_min=-\d+"):
        table = categorical_fixed_point("CliffWalkingSlippery-v1", policy, np.linspace(-10, 10, 51))
    assert table[36, policy.policy[36], 0] > 0.99


def test_undiscounted_cycle_needs_zero_rewards():
    zero_reward_cycle = FiniteMDP.from_outcomes([[[(1, 1, 1, False)]], [[(1, 1, 0, False)]]])
    assert categorical_fixed_point(zero_reward_cycle, [0, 0], [-1, 0, 1], 1)[:, 0].tolist() == [
        [0, 0, 1],
        [0, 1, 0],
    ]
    with pytest.raises(NoFiniteReturn, match=r"reaches state \d+, .* never terminates"):
        categorical_fixed_point("Taxi-v4", np.zeros(500), [-1, 0, 1], 1)


def test_invalid_atoms_and_oversized_result_raise():
    with pytest.raises(ValueError, match="atoms must increase"):
        categorical_fixed_point("FrozenLake-v1", np.zeros(16), [1, 1])
    with pytest.raises(ValueError, match="500 × 6 × 100,000"):
        categorical_fixed_point("Taxi-v4", np.zeros(500), np.arange(100_000))
