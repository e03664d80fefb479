import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from drl_agents import ReturnDistribution
from drl_agents.core.compression import AtomRows, compress_rows
from drl_agents.core.return_samples import ReturnSamples


@given(st.integers(0, 10**6), st.sampled_from([4, 8, 32]), st.sampled_from([1e-9, 1, 1e9]))
def test_compression_preserves_three_moments_and_the_range(seed, n_atoms, scale):
    rng = np.random.default_rng(seed)
    atoms = rng.standard_t(3, (6, 50)).round(seed % 3)
    masses = rng.random((6, 50)) ** 8 * (rng.random((6, 50)) < 0.8)
    targets = np.array([0, 0, 1, 2, 2, 2])
    result = compress_rows(AtomRows(scale * atoms, masses), n_atoms, targets)
    assert result.masses.min() >= 0
    for power in range(4):
        expected = np.bincount(targets, (masses * atoms**power).sum(axis=1))
        actual = (result.masses * (result.atoms / scale) ** power).sum(axis=1)
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)
    nodes = result.atoms[result.masses > 0] / scale
    assert atoms.min() - 1e-9 <= nodes.min() <= nodes.max() <= atoms.max() + 1e-9


def test_few_distinct_values_are_unchanged():
    atoms, masses = compress_rows(AtomRows(np.tile([0.1, 0.7, 0.3], (1, 30)), np.ones((1, 90))), 8)
    assert (atoms[masses > 0].tolist(), masses[masses > 0].tolist()) == ([0.1, 0.3, 0.7], [30] * 3)


def test_repeated_compression_does_not_blur_the_tail():
    rows = AtomRows(np.zeros((1, 1)), np.ones((1, 1)))
    for _ in range(400):
        sums = np.hstack([rows.atoms + 4, rows.atoms + 6]), np.tile(rows.masses / 2, 2)
        rows = compress_rows(AtomRows(*sums), 32)
    # The sum is nearly normal, with sd 20; CVaR at 5% is 2.063 sds below the mean.
    cvar = ReturnDistribution(rows.atoms[0], rows.masses[0]).cvar(0.05)
    assert cvar == pytest.approx(2000 - 2.063 * 20, abs=0.5)


def test_return_samples_match_the_histogram_of_their_recent_sweeps():
    returns = np.random.default_rng(0).exponential(size=(3000, 2))
    samples = ReturnSamples(n_pairs=3, n_atoms=64, epoch_growth=2)
    for sweep, row in enumerate(returns):
        pairs = np.array([0] if sweep < 2900 else [0, 2])
        samples.add_sweep(pairs, row[: pairs.size], is_burn_in=False)
    first_sweep = samples.get_first_sweep()
    assert 3000 / 8 <= first_sweep <= 3000 / 4
    for pair, kept in [(0, returns[first_sweep:, 0]), (2, returns[2900:, 1])]:
        actual = ReturnDistribution(*(each[0] for each in samples.compute_rows(np.array([pair]))))
        expected = ReturnDistribution(kept, np.full(kept.size, 1 / kept.size))
        assert (actual.mean(), actual.std()) == pytest.approx((expected.mean(), expected.std()))
        assert samples.compute_means()[pair] == pytest.approx(kept.mean())
        assert actual.wasserstein_distance(expected) < 0.02
