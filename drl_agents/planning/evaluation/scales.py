"""Separation of the episodes with rare, large jumps from the bulk, and each subset's moments."""

import math
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from drl_agents.planning.evaluation.paths import Paths
from drl_envs.arrays import Floats

# The expected number of jumps per episode that may count as rare.
RARE_JUMP_COUNT = 0.25
# Jumps are counted in this many powers of 2 below the largest.
EXPONENT_RANGE = 48
# A subset spans at least this many powers of 2, and there are at most this many rare subsets.
MIN_BAND_WIDTH, MAX_BANDS = 5, 4
# A subset's steps are iterated until its episodes end, which takes too long above this mean length.
MAX_MEAN_LENGTH = 2**13


class Summary(NamedTuple):
    """The probability of a subset of episodes, and the conditional moments of its return."""

    mass: float
    mean: float
    variance: float


def split_paths(paths: Paths) -> list[Paths]:
    """Partition `paths` by their largest jump, the bulk first, if rare jumps dominate their spread.

    Any partition gives valid bounds. This one only decides how narrow they are.
    """
    if paths.mean_length > MAX_MEAN_LENGTH:
        return [paths]
    counts, top_exponent = _count_jumps(paths)
    sizes, bulk_scale = 0.5 ** np.arange(counts.size), _estimate_bulk_scale(counts)
    shares = counts * (sizes / bulk_scale) ** 2
    # One support suffices if the rare jumps neither quadruple the sd nor lie 64 sd away.
    if shares.sum() <= 4**2 and shares[sizes > 64 * bulk_scale].sum() <= 1e-9:
        return [paths]
    bulk_exponent = top_exponent + math.ceil(math.log2(4 * bulk_scale))
    width = max(MIN_BAND_WIDTH, math.ceil((top_exponent - bulk_exponent) / MAX_BANDS))
    # A band without jumps joins the next one up.
    upper_edges = [
        edge
        for edge in range(bulk_exponent + width, top_exponent, width)
        if counts[top_exponent - edge :][:width].any()
    ]
    edges = [-math.inf, bulk_exponent, *upper_edges, math.inf]
    return [replace(paths, min_exponent=low, max_exponent=high) for low, high in pairwise(edges)]


def summarise_paths(paths: Paths) -> Summary:
    """Compute the moments of a subset, by propagating each node's mean and sum of squares."""
    means, squares = np.zeros(1), np.zeros(1)
    parts, finished_mass = [np.zeros((3, 1))], 0.0
    for index, (step, transfer, occupancy) in enumerate(paths.iterate_stages()):
        flows = transfer.probabilities * occupancy[transfer.source]
        returns = means[transfer.source] + step.discount * transfer.rewards
        masses = transfer.sum_by_target(flows)
        means = transfer.sum_by_target(flows * returns) / np.maximum(masses, 1e-300)
        squares = transfer.sum_by_target(
            transfer.probabilities * squares[transfer.source]
            + flows * (returns - means[transfer.target]) ** 2
        )
        if index >= paths.min_length and masses[-1]:
            parts.append(np.array([masses[-1:], means[-1:], squares[-1:]]))
            finished_mass += masses[-1]
        masses, means, squares = masses[:-1], means[:-1], squares[:-1]
        if step.moments is not None:
            states = transfer.targets[transfer.targets < step.moments.means.size]
            masses, means, squares = (each[: states.size] for each in (masses, means, squares))
            means = means + step.next_discount * step.moments.means[states]
            squares = squares + masses * step.next_discount**2 * step.moments.variances[states]
            parts.append(np.array([masses, means, squares]))
            break
        if step.is_checkpoint and masses.sum() <= max(1e-18 * finished_mass, 1e-30):
            break
    masses, means, squares = np.concatenate(parts, axis=1)
    if not (mass := float(masses.sum())):
        return Summary(0, 0, 0)
    mean = float(masses @ means) / mass
    return Summary(mass, mean, float(squares.sum() + masses @ (means - mean) ** 2) / mass)


def _count_jumps(paths: Paths) -> tuple[Floats, int]:
    """Return the expected number of jumps of size 2^(top - i) for each i, and the top exponent."""
    counts, first_steps = np.zeros(EXPONENT_RANGE + 1), islice(paths.iterate_steps(), 2)
    top_exponent = max(int(paths.get_jump_exponents(step).max()) for step in first_steps)
    for index, (step, transfer, occupancy) in enumerate(paths.iterate_stages()):
        shift = round(math.log2(max(step.discount, 1e-300)))
        classes = top_exponent - shift - paths.get_jump_exponents(step)[transfer.outcomes]
        flows = transfer.probabilities * occupancy[transfer.source]
        counts += np.bincount(classes.clip(0, EXPONENT_RANGE), flows, counts.size)
        if index and step.is_checkpoint:
            scale = _estimate_bulk_scale(counts)
            if step.discount <= 4 * scale or occupancy.sum() <= 1e-9:
                break
    return counts, top_exponent


def _estimate_bulk_scale(counts: Floats) -> float:
    """Return the root sum of squares of the jumps that are not rare, relative to the largest."""
    is_common = counts.cumsum() > RARE_JUMP_COUNT
    squares = 0.25 ** np.arange(counts.size)
    return math.sqrt(max(counts[is_common] @ squares[is_common], squares[-1]))
