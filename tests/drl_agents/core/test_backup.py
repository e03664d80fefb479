import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from drl_agents.core.backup import PreparedBackup, compute_backup
from tests.literal import compute_literal_backup


def compute_prepared_backup(table, sources, rewards, terminated, gamma, atoms):
    return PreparedBackup(atoms, gamma, sources, rewards, terminated)(table)


parametrize_backups = pytest.mark.parametrize(
    "backup_function", [compute_backup, compute_prepared_backup]
)


@parametrize_backups
@pytest.mark.parametrize(
    ("atoms", "probabilities", "reward", "gamma", "terminated", "expected"),
    [
        ([0, 1, 2], [0, 0, 1], 5, 0.5, False, [0, 0, 1]),
        ([-2, -1, 0, 1, 2], [0.2] * 5, 0, 0.5, False, [0, 0.3, 0.4, 0.3, 0]),
        ([-1, 0, 1], [0, 1, 0], 0, 0.5, False, [0, 1, 0]),
        ([0, 1, 2], [0.1, 0.2, 0.7], 0.25, 0.9, True, [0.75, 0.25, 0]),
        (np.linspace(0, 1, 50), [0.02] * 50, 1, 0.9, True, [0] * 49 + [1]),
    ],
)
def test_backup_matches_known_results(
    backup_function, atoms, probabilities, reward, gamma, terminated, expected
):
    table, support = np.array([probabilities], dtype=float), np.array(atoms, dtype=float)
    outcome = np.array([0]), np.array([float(reward)]), np.array([terminated])
    assert_allclose(backup_function(table, *outcome, gamma, support), [expected], atol=1e-13)


@parametrize_backups
@given(
    seed=st.integers(0, 2**32),
    n_atoms=st.integers(2, 12),
    gamma=st.sampled_from([0, 0.3, 0.99, 1]),
    is_uniform=st.booleans(),
)
def test_backup_matches_reference_implementation(backup_function, seed, n_atoms, gamma, is_uniform):
    rng = np.random.default_rng(seed)
    atoms = np.linspace(-2, 3, n_atoms) if is_uniform else np.sort(rng.uniform(-2, 3, n_atoms))
    table = rng.dirichlet(np.ones(n_atoms), 6)
    sources, rewards, terminated = rng.integers(6, size=9), rng.normal(0, 2, 9), rng.random(9) < 0.3
    expected = [
        compute_literal_backup(table[source], reward, 0 if is_terminal else gamma, atoms)
        for source, reward, is_terminal in zip(sources, rewards, terminated, strict=True)
    ]
    result = backup_function(table, sources, rewards, terminated, gamma, atoms)
    assert_allclose(result, expected, atol=1e-12)
    assert result.min() >= 0


def test_prepared_backup_matches_direct_backup_across_tiles_and_chunks():
    rng = np.random.default_rng(0)
    atoms, table = np.linspace(-3, 3, 31), rng.dirichlet(np.ones(31), 1000)
    rows = rng.permutation(1000)[:700]
    sources, rewards = np.tile(np.arange(700), 2), np.repeat([0.4, -1.0], 700)
    terminated, outcome_indices = np.arange(1400) % 300 == 0, rng.integers(1400, size=2000)
    assert_allclose(
        PreparedBackup(atoms, 0.9, sources, rewards, terminated)(
            table, source_rows=rows, outcome_indices=outcome_indices
        ),
        compute_backup(
            table[rows],
            sources[outcome_indices],
            rewards[outcome_indices],
            terminated[outcome_indices],
            0.9,
            atoms,
        ),
        atol=1e-13,
    )
