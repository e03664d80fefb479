"""Afterstates: the pairs whose outcomes are equal up to a constant reward share one backup.

In an inventory, all pairs that lead to the same stock after ordering are one afterstate.
"""

from dataclasses import replace

import numpy as np

from drl_agents.planning.chain import Chain

# Rewards and probabilities that agree in this many bits count as equal.
SIGNIFICANT_BITS = 44


def split_at_afterstates(pairs: Chain) -> list[Chain]:
    """Return the chains from pairs to afterstates and from those to states; or ``[pairs]``, if
    that does not halve the number of outcomes."""
    if pairs.rewards.size <= 2 * pairs.n_rows:
        return [pairs]
    offsets = np.maximum.reduceat(pairs.rewards, pairs.offsets[:-1])
    remainders = pairs.rewards - offsets.repeat(pairs.counts)
    resolution = 2.0**-SIGNIFICANT_BITS * (np.abs(pairs.rewards).max() or 1)
    hashes = np.zeros(remainders.size, dtype=np.uint64)
    for field in (
        pairs.next_states,
        np.rint(remainders / resolution).astype(np.int64),
        (pairs.probabilities.view(np.int64) + 2 ** (51 - SIGNIFICANT_BITS))
        >> 52 - SIGNIFICANT_BITS,
    ):
        hashes = (hashes + field.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> 29
    _, representatives, afterstates = np.unique(
        np.add.reduceat(hashes, pairs.offsets[:-1]), return_index=True, return_inverse=True
    )
    if 2 * (pairs.counts[representatives].sum() + pairs.n_rows) > remainders.size:
        return [pairs]
    ones = np.ones(pairs.n_rows)
    choices = Chain(np.arange(pairs.n_rows + 1), ones, afterstates, offsets, ones == 0, 1.0)
    return [choices, replace(pairs, rewards=remainders).select_rows(representatives)]
