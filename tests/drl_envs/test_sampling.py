import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drl_envs.sampling import BUILD_BATCH_SIZE, DRAW_BLOCK_SIZE, AliasTable
from tests.drl_envs.models import assert_sampled_from

weights = st.one_of(st.sampled_from([0, 1e-30, 1e-9, 1, 1, 2, 3]), st.floats(1e-6, 1))
ragged_rows = st.lists(
    st.lists(weights, min_size=1, max_size=9).filter(any), min_size=1, max_size=9
)


def build_alias_table(rows):
    return AliasTable(np.cumsum([0, *map(len, rows)]), np.concatenate(rows))


def assert_slots_match(rows, tolerance):
    """Assert that the probabilities that the slots encode equal the normalised `rows`."""
    table = build_alias_table(rows)
    cutoffs, alias_offsets = table.slots
    for start, row in zip(table.offsets, rows, strict=False):
        indices = np.arange(len(row))
        own_fractions = cutoffs[start + indices] - indices
        aliases = indices + alias_offsets[start + indices]
        assert (
            (own_fractions >= 0) & (own_fractions <= 1) & (aliases >= 0) & (aliases < len(row))
        ).all()
        probabilities = (own_fractions + np.bincount(aliases, 1 - own_fractions, len(row))) / len(
            row
        )
        assert np.abs(probabilities - np.divide(row, np.sum(row))).max() < tolerance
        assert not probabilities[np.equal(row, 0)].any()


@given(ragged_rows)
def test_slots_encode_probabilities_within_rounding_error(rows):
    assert_slots_match(rows, 2e-15)


def test_slots_are_exact_across_batches_and_for_rows_longer_than_a_batch():
    rng = np.random.default_rng(0)
    sizes = [*rng.integers(1, 300, 500), 3 * BUILD_BATCH_SIZE, 1, 2]
    assert_slots_match([rng.random(size) ** 8 for size in sizes], 1e-13)


@pytest.mark.parametrize("rows", [[[0.1, 0, 0.9], [1], [0.2, 0.3, 0.5]], [[1, 1], [1], [2, 2, 2]]])
def test_sample_frequencies_match_row_probabilities(rows):
    table = build_alias_table(rows)
    samples = table.draw(np.random.default_rng(0), np.tile([2, 0, 1], (20_000, 1)))
    for column, row in enumerate([2, 0, 1]):
        probabilities = {i: weight / sum(rows[row]) for i, weight in enumerate(rows[row]) if weight}
        assert_sampled_from((samples[:, column] - table.offsets[row]).tolist(), probabilities)


@given(ragged_rows)
def test_all_draw_methods_agree_for_the_same_seed(rows):
    table, row_indices = build_alias_table(rows), np.tile(np.arange(len(rows)), 20)
    rng = np.random.default_rng(1)
    expected = [table.draw_one(row, rng.random) for row in row_indices]
    assert table.draw(np.random.default_rng(1), row_indices).tolist() == expected
    assert table.draw_sweeps(np.random.default_rng(1), sweeps=20).ravel().tolist() == expected


def test_single_entry_row_consumes_no_random_variate():
    rng = np.random.default_rng(0)
    assert build_alias_table([[1], [0.3, 0.7], [1]]).draw(rng, [[2, 0]]).tolist() == [[3, 0]]
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("uniform", [0, np.nextafter(1, 0)])
def test_extreme_variates_select_positive_entries_of_their_row(uniform):
    table = build_alias_table([[0, *[1] * size, 0] for size in range(1, 60)])
    for row in range(59):
        assert (
            table.offsets[row] < table.draw_one(row, lambda: uniform) < table.offsets[row + 1] - 1
        )


@pytest.mark.parametrize("rows", [[[1, 2], [1], [3, 1, 1]], [[1, 2], [3, 1, 1]]])
def test_blocked_sweeps_equal_one_unblocked_draw(rows):
    table, sweeps = build_alias_table(rows), DRAW_BLOCK_SIZE + 3
    expected = table.draw(np.random.default_rng(0), np.tile(range(len(rows)), (sweeps, 1)))
    np.testing.assert_array_equal(
        table.draw_sweeps(np.random.default_rng(0), sweeps=sweeps), expected
    )
