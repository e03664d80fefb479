"""Reduction of discrete distributions to a few atoms, without adding or removing variance.

The categorical projection adds variance at every backup, and merging adjacent atoms into their
mean removes some. Either error grows with the horizon. Here each group of adjacent atoms is
replaced by its two-point Gauss quadrature, which has the group's mass, mean, variance and third
moment. A group of one or two values is unchanged, so a certain return stays certain, and a rare
loss stays apart from the other returns. The lowest and the highest atom are kept too, because they
are often point masses, such as the return 0 of a failed episode.
"""

from typing import NamedTuple

import numpy as np

from drl_agents.numerics.runs import find_runs
from drl_envs.arrays import Floats, Ints

# A mass below this fraction of its distribution is dropped, before it can underflow.
MIN_MASS = 1e-30


class AtomRows(NamedTuple):
    """Distributions that each have their own atoms. Both arrays have shape (rows, N)."""

    atoms: Floats
    masses: Floats


def compress_rows(rows: AtomRows, n_atoms: int, targets: Ints | None = None) -> AtomRows:
    """Return distributions with at most `n_atoms` atoms, and the same first three moments.

    Parameters
    ----------
    rows : AtomRows
        The atoms in any order, with non-negative masses that need not sum to 1.
    n_atoms : int
        An even number N ≥ 4.
    targets : ndarray of int, shape (rows,), optional
        The non-decreasing index of the result that each row is added to. By default its own.

    Returns
    -------
    AtomRows
        Of shape (results, N). The atoms with positive mass increase along each row.

    Examples
    --------
    >>> rows = AtomRows(np.array([[-5.0, 0, 1, 2, 9]]), np.array([[1.0, 1, 4, 1, 1]]))
    >>> atoms, masses = compress_rows(rows, 4)
    >>> atoms.round(4).tolist(), masses.round(4).tolist()
    ([[-5.0, 0.4226, 1.5774, 9.0]], [[1.0, 3.0, 3.0, 1.0]])
    """
    targets = np.arange(len(rows.atoms)) if targets is None else targets
    # The first and the last group hold one atom each, so their second slots are dropped.
    n_groups = n_atoms // 2 + 1
    result = np.zeros((2, int(targets[-1]) + 1, 2 * n_groups))
    indices, values, masses = _sort_distinct_atoms(rows, targets)
    if indices.size:
        groups = indices * n_groups + _assign_groups(indices, masses, n_groups)
        starts, sizes = find_runs(groups)
        slots = 2 * groups[starts]
        for array, (lower, upper) in zip(
            result, _compute_quadratures(values, masses, starts, sizes), strict=True
        ):
            array.ravel()[slots], array.ravel()[slots + 1] = lower, upper
    result[:, :, 1] = result[:, :, 0]
    return AtomRows(*result[:, :, 1:-1])


def _sort_distinct_atoms(rows: AtomRows, targets: Ints) -> tuple[Ints, Floats, Floats]:
    """Return the result index, value and mass of each distinct atom, sorted by the first two."""
    entries = np.flatnonzero(rows.masses > MIN_MASS)
    # NumPy orders complex numbers lexicographically, and its stable sort merges sorted runs.
    keys = np.empty(entries.size, np.complex128)
    keys.real, keys.imag = targets.take(entries // rows.atoms.shape[1]), rows.atoms.take(entries)
    order = keys.argsort(kind="stable")
    keys, masses = keys.take(order), rows.masses.take(entries.take(order))
    starts, _ = find_runs(keys)
    if starts.size < keys.size:
        keys, masses = keys.take(starts), np.add.reduceat(masses, starts)
    return keys.real.astype(np.intp), keys.imag.copy(), masses


def _assign_groups(indices: Ints, masses: Floats, n_groups: int) -> Ints:
    """Group inner atoms by their quantile level τ, evenly in √τ from each end, for finer tails."""
    starts, sizes = find_runs(indices)
    ends, inner_count = starts + sizes - 1, n_groups - 2
    fractions = masses.copy()
    fractions[starts] = fractions[ends] = 0
    fractions /= np.maximum(np.add.reduceat(fractions, starts), MIN_MASS).repeat(sizes)
    # This leaves τ - 1/2 at the middle of each atom's mass.
    levels = fractions.cumsum()
    levels -= (levels[starts] + 0.5).repeat(sizes) + fractions / 2
    depths = np.sqrt(np.maximum(0.25 - np.abs(levels) / 2, 0))
    groups = (1 + inner_count * (0.5 + np.copysign(0.5 - depths, levels))).astype(np.intp)
    np.minimum(groups, inner_count, out=groups)
    groups[ends], groups[starts] = n_groups - 1, 0
    return groups


def _compute_quadratures(
    values: Floats, masses: Floats, starts: Ints, sizes: Ints
) -> tuple[tuple[Floats, Floats], tuple[Floats, Floats]]:
    """Return the lower and upper nodes of each group, and their masses."""
    ends = starts + sizes - 1
    lower, upper = values.take(starts), values.take(ends)
    lower_masses, upper_masses = masses.take(starts), masses.take(ends) * (sizes > 1)
    if (large := np.flatnonzero(sizes > 2)).size:
        groups = np.arange(starts.size).repeat(sizes)
        # In units of the group's width, so that no power overflows or underflows.
        widths = np.where(sizes > 1, upper - lower, 1)
        offsets = (values - lower.repeat(sizes)) / widths.repeat(sizes)
        totals = np.bincount(groups, masses)
        means = np.bincount(groups, masses * offsets) / totals
        offsets -= means.repeat(sizes)
        squares = masses * offsets * offsets
        second = np.bincount(groups, squares).take(large)
        third = np.bincount(groups, squares * offsets).take(large)
        totals, means, widths = totals.take(large), means.take(large), widths.take(large)
        # The nodes are the roots of x² - (third / second) x - variance; the far one is stable.
        variances, half_sums = second / totals, third / (2 * second)
        far = half_sums + np.copysign(np.sqrt(half_sums**2 + variances), half_sums)
        near = -variances / far
        below, above = np.minimum(far, near), np.maximum(far, near)
        upper[large] = lower[large] + widths * (means + above)
        lower[large] += widths * (means + below)
        totals /= above - below
        lower_masses[large], upper_masses[large] = totals * above, -totals * below
    return (lower, upper), (lower_masses, upper_masses)
