import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drl_agents import ReturnDistribution
from drl_agents.planning.evaluation.evaluate import evaluate
from drl_agents.planning.fixed_point import categorical_fixed_point
from drl_agents.planning.models import resolve_mdp
from drl_agents.planning.support_selection import describe_clipping, select_support
from drl_agents.planning.values import compute_q_values, solve_mean
from tests.models import build_random_mdp, build_random_policy, build_single_state_mdp

SINGLE_ACTION_POLICY = np.ones((1, 1))


def compute_start_distribution(atoms, mdp, policy, gamma):
    probabilities = categorical_fixed_point(mdp, policy, atoms, gamma)
    weights = mdp.initial_distribution[:, None] * policy
    return ReturnDistribution(atoms, np.einsum("sa,san->n", weights, probabilities))


@pytest.mark.parametrize(
    ("env", "gamma"),
    [
        ("CliffWalkingSlippery-v1", 0.99),
        ("CliffWalkingSlippery-v1", 1),
        ("FrozenLake8x8-v1", 0.99),
        ("Taxi-v4", 0.99),
        ("NoisyGrid-v0", 0.9),
        ("Inventory-v0", 1),
    ],
)
def test_default_support_gives_accurate_risk_measures(env, gamma):
    mdp = resolve_mdp(env)
    policy, atoms = solve_mean(mdp, gamma).policy_probabilities, select_support(mdp, None, gamma)
    expected, actual = (
        evaluate(mdp, policy, gamma).start,
        compute_start_distribution(atoms, mdp, policy, gamma),
    )
    assert 51 <= atoms.size <= 400
    assert actual.std() == pytest.approx(expected.std(), rel=0.03)
    assert actual.cvar(0.25) == pytest.approx(expected.cvar(0.25), abs=0.04 * expected.std())
    assert describe_clipping(mdp, None, gamma, atoms) is None


def test_cliff_support_spans_returns_of_optimal_policy():
    atoms = select_support(resolve_mdp("CliffWalkingSlippery-v1"), None, 0.99)
    assert atoms[[0, -1]] == pytest.approx([-199, -1], abs=2)


def test_deterministic_return_has_small_projection_error():
    lock, always_right = resolve_mdp("CombinationLock-v0"), np.tile([0.0, 1.0], (500, 1))
    atoms = select_support(lock, always_right, 0.999)
    assert atoms.size == 1001  # No spacing meets a budget that is relative to an sd of 0.
    assert compute_start_distribution(atoms, lock, always_right, 0.999).cvar(0.05) == pytest.approx(
        5.19, rel=0.05
    )


@given(st.integers(0, 10**6), st.sampled_from([0, 0.5, 0.99]), st.sampled_from([None, 51]))
def test_support_preserves_mean_of_every_pair(seed, gamma, n_atoms):
    mdp = build_random_mdp(seed, 5, 3, 1 + seed % 3, termination_probability=0.1 * (seed % 2))
    policy = build_random_policy(seed, mdp) if seed % 5 else np.eye(3)[[0, 1, 2, 0, 1]]
    atoms = select_support(mdp, policy, gamma, n_atoms=n_atoms)
    means = categorical_fixed_point(mdp, policy, atoms, gamma) @ atoms
    assert means == pytest.approx(compute_q_values(mdp, policy, gamma), abs=1e-4 * np.ptp(atoms))


@pytest.mark.parametrize(
    ("mdp", "gamma"),
    [
        (build_single_state_mdp((1 - 1e-4, 1, False), (1e-4, -1000, False)), 0.9),
        (build_single_state_mdp((1 - 1e-4, 1, True), (1e-4, -1000, True)), 1),
        (build_single_state_mdp((0.99, -1.3, False), (0.01, 0, True)), 1),
        (build_single_state_mdp((0.5, 1e-9, False), (0.5, -1e-9, False)), 0.9),
        (build_single_state_mdp((0.5, 1e9, False), (0.5, -1e9, False)), 0.9),
        (build_single_state_mdp((0.5, 999, False), (0.5, 1001, False)), 0.99),
    ],
)
def test_support_handles_rare_unbounded_and_extreme_scale_returns(mdp, gamma):
    expected = evaluate(mdp, [0], gamma).start
    actual = compute_start_distribution(
        select_support(mdp, SINGLE_ACTION_POLICY, gamma), mdp, SINGLE_ACTION_POLICY, gamma
    )
    assert actual.mean() == pytest.approx(expected.mean(), abs=1e-3 * expected.std())
    assert actual.std() == pytest.approx(expected.std(), rel=0.03, abs=0)


@pytest.mark.parametrize("reward", [0, -1, 1e-9, 1e9])
@pytest.mark.parametrize("explicit_bounds", [{}, {"v_min": -20}, {"v_max": 1e11}])
def test_constant_return_lies_within_increasing_support(reward, explicit_bounds):
    atoms = select_support(
        build_single_state_mdp((1, reward, False)), SINGLE_ACTION_POLICY, 0.9, **explicit_bounds
    )
    assert atoms[0] <= reward / (1 - 0.9) <= atoms[-1]
    assert (np.diff(atoms) > 0).all()


@pytest.mark.parametrize("n_atoms", [None, 51, 100])
def test_integer_returns_coincide_with_atoms(n_atoms):
    atoms = select_support(resolve_mdp("Taxi-v4"), None, 1, n_atoms=n_atoms)
    assert np.isin(np.arange(-7, 21), atoms.round(9)).all()
    assert n_atoms in (None, atoms.size)


def test_explicit_arguments_are_respected():
    lake = resolve_mdp("FrozenLake-v1")
    assert select_support(lake, None, 0.9, v_min=-1)[[0, -1]].tolist() == [-1, 1]
    assert select_support(lake, None, 1, v_max=0.7, n_atoms=3).tolist() == [0, 0.35, 0.7]
    assert select_support(lake, None, 0.9, v_min=5)[0] == 5
    assert select_support(resolve_mdp("CombinationLock-v0"), None, 0.999, max_atoms=80).size == 80
    with pytest.raises(ValueError, match="v_min must be below v_max"):
        select_support(lake, None, 0.9, v_min=1, v_max=1)


@pytest.mark.parametrize(
    ("mdp", "gamma", "bounds", "min_return"),
    [
        (build_single_state_mdp((1, -1, False)), 0.9, (-1, 0), -10),
        ("CliffWalkingSlippery-v1", 0.99, (-100, 0), -199),
    ],
)
def test_clipping_message_names_sufficient_range(mdp, gamma, bounds, min_return):
    message = describe_clipping(resolve_mdp(mdp), None, gamma, np.linspace(*bounds, 51))
    low, high = map(float, re.search(r"v_min=(\S+), v_max=(\S+) ", message).groups())
    assert 1.2 * min_return <= low <= min_return
    assert describe_clipping(resolve_mdp(mdp), None, gamma, np.linspace(low, high, 51)) is None


@pytest.mark.parametrize(
    ("env", "gamma", "bounds"),
    [
        ("CombinationLock-v0", 0.999, (-10, 15)),
        ("NoisyGrid-v0", 0.9, (-250, 250)),
        ("NoisyGrid-v0", 0.9, (-150, 150)),
        ("CliffWalkingSlippery-v1", 0.99, (-200, 0)),
    ],
)
def test_sufficient_support_has_no_clipping_message(env, gamma, bounds):
    assert describe_clipping(resolve_mdp(env), None, gamma, np.linspace(*bounds, 51)) is None
