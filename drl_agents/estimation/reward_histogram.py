"""Histograms of rewards, one for each integer key, in bounded memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drl_agents.numerics.parallel import apply_in_chunks, map_in_threads, split_range
from drl_envs.arrays import Floats, Ints

# A histogram is exact while either its entries or its distinct rewards are within these limits.
MAX_EXACT_ENTRIES = 2**15
MAX_EXACT_REWARDS = 1024
# Beyond both, the range of the number of bins per key: the fewer keys, the more bins.
MIN_BINS, MAX_BINS = 48, 256
SORT_CHUNK_SIZE = 2**20
# `bin_samples` fits its bins to a subsample, for the keys that occur often enough in it.
SUBSAMPLE_STRIDE, MIN_SUBSAMPLE_COUNT = 13, 8
# Its bins extend 2^OCTAVE_COUNT - 1 mean absolute deviations from the mean.
OCTAVE_COUNT = 5


class RewardHistogram(NamedTuple):
    """Three arrays of shape (entries,). `merge_histograms` sorts them and merges duplicates."""

    keys: Ints
    rewards: Floats
    counts: Floats


def build_histograms(keys: Ints, rewards: Floats) -> list[RewardHistogram]:
    """Count samples in parallel, into partial histograms. Only continuous rewards are binned."""
    head = slice(2 * MAX_EXACT_ENTRIES)
    if keys.size > SORT_CHUNK_SIZE and has_continuous_rewards(
        merge_histograms([count_samples(keys[head], rewards[head])])
    ):
        histogram = bin_samples(keys, rewards)
        if histogram.keys.size > MAX_EXACT_ENTRIES:
            return [histogram]
        # Too few entries remain for the caller to detect continuous rewards and coarsen them.
        return [coarsen_histogram(merge_histograms([histogram]))]
    chunks = split_range(keys.size, SORT_CHUNK_SIZE)
    return map_in_threads(lambda rows: count_samples(keys[rows], rewards[rows]), chunks)


def count_samples(keys: Ints, rewards: Floats) -> RewardHistogram:
    """Count samples of weight 1. Duplicates are merged if there are few distinct rewards."""
    distinct_rewards = np.unique(rewards)
    n_codes = (int(keys.max()) + 1) * distinct_rewards.size
    if distinct_rewards.size > MAX_EXACT_REWARDS or n_codes > 2**62:
        return RewardHistogram(keys, rewards, np.ones(keys.size))
    # int32 sorts twice as fast as int64.
    codes: Ints = keys.astype(np.int32 if n_codes < 2**31 else np.int64)
    codes *= distinct_rewards.size
    codes += distinct_rewards.searchsorted(rewards)
    codes.sort()
    run_starts = find_run_starts(codes)
    keys, reward_indices = np.divmod(codes[run_starts].astype(np.int64), distinct_rewards.size)
    counts = np.diff(run_starts, append=codes.size).astype(np.float64)
    return RewardHistogram(keys, distinct_rewards[reward_indices], counts)


def merge_histograms(histograms: list[RewardHistogram]) -> RewardHistogram:
    """Return the sum of `histograms`, sorted by key and then reward, without duplicates."""
    keys, rewards, counts = (np.concatenate(arrays) for arrays in zip(*histograms, strict=True))
    if not keys.size:
        return histograms[0]
    reward_order = np.argsort(rewards)
    order = reward_order[argsort_stable(keys[reward_order])]
    keys, rewards = keys[order], rewards[order]
    run_starts = find_run_starts(keys, rewards)
    # Adding zero turns -0.0 into 0.0, so that the result is independent of the sample order.
    return RewardHistogram(
        keys[run_starts], rewards[run_starts] + 0.0, np.add.reduceat(counts[order], run_starts)
    )


def has_continuous_rewards(histogram: RewardHistogram) -> bool:
    """Return whether `histogram` exceeds both limits on exact storage."""
    return (
        histogram.keys.size > MAX_EXACT_ENTRIES
        and np.unique(histogram.rewards).size > MAX_EXACT_REWARDS
    )


def coarsen_histogram(histogram: RewardHistogram) -> RewardHistogram:
    """Merge adjacent rewards into their mean, for each key with more entries than bins.

    Two thirds of the bins are spaced by density^(1/3), which minimises the loss of variance
    (Panter and Dite) and isolates outliers. The others are spaced by quantile, most finely in the
    tails, so that an extreme outlier cannot take all the bins. `histogram` must be sorted.
    """
    keys, rewards, counts = histogram
    key_starts = find_run_starts(keys)
    key_sizes = np.diff(key_starts, append=keys.size)
    n_bins = np.clip(MAX_EXACT_ENTRIES // key_starts.size, MIN_BINS, MAX_BINS)
    if key_sizes.max() <= n_bins:
        return histogram

    def normalise_by_key(values: Floats) -> Floats:
        totals = np.maximum(np.add.reduceat(values, key_starts), np.finfo(np.float64).tiny)
        fractions: Floats = values / np.repeat(totals, key_sizes)
        return fractions

    def accumulate_by_key(values: Floats) -> Floats:
        sums = np.cumsum(values)
        return sums - np.repeat(sums[key_starts] - values[key_starts], key_sizes)

    masses = normalise_by_key(counts)
    gaps = np.cbrt(np.diff(rewards, prepend=0)) ** 2 * np.cbrt(masses + np.roll(masses, 1))
    gaps[key_starts] = 0
    # A gap holds at most one bin edge, so the excess weight of a wide gap is redistributed.
    gaps = normalise_by_key(np.minimum(normalise_by_key(gaps), 2 / n_bins))
    quantiles = np.arccos(np.clip(1 + masses - 2 * accumulate_by_key(masses), -1, 1)) / np.pi
    bins = ((2 * accumulate_by_key(gaps) + quantiles) * (n_bins / 3)).astype(np.intp)
    bins = np.where(np.repeat(key_sizes > n_bins, key_sizes), bins, np.arange(keys.size))

    bin_starts = find_run_starts(keys, bins)
    bin_counts = np.add.reduceat(counts, bin_starts)
    # Offsets from the bin's first reward keep a bin with a single reward bit-exact.
    offsets = rewards - np.repeat(rewards[bin_starts], np.diff(bin_starts, append=keys.size))
    means = rewards[bin_starts] + np.add.reduceat(counts * offsets, bin_starts) / bin_counts
    return RewardHistogram(keys[bin_starts], means, bin_counts)


def bin_samples(keys: Ints, rewards: Floats) -> RewardHistogram:
    """Merge continuous rewards into fine bins without sorting, before `coarsen_histogram`.

    Bins are measured from their key's mean in mean absolute deviations, and widen with the
    distance like floating-point numbers. A sample is not merged if its key is rare, if it is
    outside the bins, or if its bin holds more than an eighth of its key's samples.
    """
    if (n_keys := int(keys.max()) + 1) > 4 * keys.size:
        return RewardHistogram(keys, rewards, np.broadcast_to(1.0, keys.shape))
    subsample_keys = keys[::SUBSAMPLE_STRIDE].copy()
    subsample_rewards = rewards[::SUBSAMPLE_STRIDE].copy()
    distinct_keys, key_counts = np.unique(subsample_keys, return_counts=True)
    # Each frequent key is a group, numbered from 1. All rare keys share group 0.
    group_keys = np.concatenate(([-1], distinct_keys[key_counts >= MIN_SUBSAMPLE_COUNT]))
    key_to_group = np.zeros(n_keys, np.int32)
    key_to_group[group_keys[1:]] = np.arange(1, group_keys.size)
    subsample_groups = key_to_group.take(subsample_keys).astype(np.intp)
    group_sizes = np.maximum(np.bincount(subsample_groups), 1)
    means = np.bincount(subsample_groups, subsample_rewards) / group_sizes
    absolute_deviations = np.abs(subsample_rewards - means.take(subsample_groups))
    scales = np.bincount(subsample_groups, absolute_deviations) / group_sizes
    scales[scales == 0] = 1
    mantissa_bits = 4 if group_keys.size * MIN_BINS > MAX_EXACT_ENTRIES else 7
    overflow_bin = OCTAVE_COUNT << mantissa_bits
    bins_per_group = 2 * (overflow_bin + 1)

    def compute_bin_indices(keys: Ints, rewards: Floats) -> Ints:
        groups = key_to_group.take(keys).astype(np.intp)
        deviations = rewards - means.take(groups)
        distances = np.abs(deviations)
        with np.errstate(over="ignore"):
            distances /= scales.take(groups)
        distances += 1
        # The exponent and the leading mantissa bits of a float >= 1 are its bin index.
        bins = distances.view(np.int64)
        bins -= np.float64(1).view(np.int64)
        bins >>= 52 - mantissa_bits
        np.minimum(bins, overflow_bin, out=bins)
        bins *= 2
        bins += deviations < 0
        groups *= bins_per_group
        bins += groups
        return bins

    bins = apply_in_chunks(compute_bin_indices, keys, rewards)
    counts, sums = map_in_threads(
        lambda weights: np.bincount(bins, weights, group_keys.size * bins_per_group),
        [None, rewards],
    )
    group_counts = counts.reshape(group_keys.size, bins_per_group)
    is_unmerged = group_counts > group_counts.sum(axis=1, keepdims=True) // 8
    is_unmerged[0] = is_unmerged[:, -2:] = True
    merged_bins = np.flatnonzero(~is_unmerged & (group_counts > 0))
    unmerged_samples = np.flatnonzero(apply_in_chunks(is_unmerged.take, bins))
    return RewardHistogram(
        np.append(group_keys[merged_bins // bins_per_group], keys[unmerged_samples]),
        np.append(sums[merged_bins] / counts[merged_bins], rewards[unmerged_samples]),
        np.append(counts[merged_bins], np.ones(unmerged_samples.size)),
    )


def find_run_starts(*columns: NDArray[Any]) -> Ints:
    """Return index 0 and each index at which any column differs from its previous entry."""
    is_start = np.zeros(len(columns[0]), np.bool_)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(is_start)


def argsort_stable(keys: Ints) -> Ints:
    """Return the stable argsort of non-negative integers, by NumPy's much faster value sort."""
    index_bits = keys.size.bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys.astype(np.int64) << index_bits
    packed |= np.arange(keys.size)
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed


def find_nearest_entries(histogram: RewardHistogram, keys: Ints, rewards: Floats) -> Ints:
    """Return the index of the entry with each sample's key and the nearest reward.

    The index is -1 if the key does not occur. `histogram` must be sorted.
    """
    if not histogram.keys.size:
        return np.full(keys.size, -1)
    # NumPy orders complex numbers by their real and then their imaginary part.
    upper = np.searchsorted(histogram.keys + 1j * histogram.rewards, keys + 1j * rewards)
    neighbours = np.stack((upper - 1, upper)).clip(0, histogram.keys.size - 1)
    distances = np.where(
        histogram.keys[neighbours] == keys, np.abs(histogram.rewards[neighbours] - rewards), np.inf
    )
    nearest: Ints = np.where(distances[0] < distances[1], *neighbours)
    nearest[distances.min(axis=0) == np.inf] = -1
    return nearest
