"""Selection of one support for all pairs, from one error budget.

`ERROR_BUDGET` ε is in sds of the return. It bounds each of the three errors of a support:

- **Clipping** displaces the return by ε in root mean square, so it loses ε² of the variance.
- **One projection** onto a spacing Δ displaces it by Δ / 3 on average, so Δ ≤ 3ε.
- **Repeated projection** adds a variance of Δ² / 6 per step, and in all at most ε.
"""

import math

import numpy as np

from drl_agents.core.support import build_uniform_support
from drl_agents.numerics.lattice import find_dyadic_lattice_unit
from drl_agents.planning.chain import Chain
from drl_agents.planning.moments import compute_invariant_range
from drl_agents.planning.return_ranges import ReturnRanges
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats
from drl_envs.checks import check_count, check_number

ERROR_BUDGET = 0.03
MIN_ATOMS, MAX_ATOMS = 51, 1001
# A table on a default support has at most this many entries, unless `MIN_ATOMS` exceeds that.
MAX_TABLE_ENTRIES = 2**24


def limit_atom_count(n_atoms: int, n_pairs: int) -> int:
    """Return `n_atoms`, or fewer if a table of `n_pairs` rows would be too large."""
    return min(n_atoms, max(MIN_ATOMS, MAX_TABLE_ENTRIES // n_pairs))


def select_support(
    mdp: FiniteMDP,
    policy: Floats | None,
    gamma: float,
    *,
    n_atoms: int | None = None,
    v_min: float | None = None,
    v_max: float | None = None,
    max_atoms: int = MAX_ATOMS,
) -> Floats:
    """Return atoms for all allowed pairs under `policy` (S, A), or under the mean-optimal ones.

    `n_atoms`, `v_min` and `v_max` are kept if given. The atoms are evenly spaced, unless actions
    that the policy avoids have returns so distant that its own would exceed the error budget.
    """
    n_atoms = None if n_atoms is None else check_count("n_atoms", n_atoms, minimum=2)
    v_min = None if v_min is None else check_number("v_min", v_min)
    v_max = None if v_max is None else check_number("v_max", v_max)
    if v_min is not None and v_max is not None:
        explicit_atoms = build_uniform_support(v_min, v_max, n_atoms or 2)
        if n_atoms is not None:
            return explicit_atoms
    atom_limit = n_atoms or limit_atom_count(max_atoms, mdp.action_mask.size)
    ranges = ReturnRanges(mdp, policy, gamma, ERROR_BUDGET**2)

    if gamma == 1 and (unit := find_dyadic_lattice_unit(mdp.rewards)):
        bounds = widen_range(*ranges.compute_range(), v_min, v_max)
        atoms = _build_lattice(*bounds, unit, n_atoms, atom_limit)
        if atoms is not None and v_min in (None, atoms[0]) and v_max in (None, atoms[-1]):
            return atoms

    sd, step_count = ranges.compute_start_sd(), ranges.compute_start_horizon()
    max_spacing = sd * min(3 * ERROR_BUDGET, math.sqrt(6 * ERROR_BUDGET / step_count))

    def fit_range(includes_detours: bool, atom_limit: int) -> tuple[float, float, int]:
        """Return bounds and an atom count, which depend on each other through the noise."""
        spacing = 0.0
        for _ in range(3):
            low, high = widen_range(*ranges.compute_range(spacing, includes_detours), v_min, v_max)
            required = math.ceil((high - low) / max(max_spacing, (high - low) / atom_limit)) + 1
            count = atom_limit if n_atoms else min(atom_limit, max(MIN_ATOMS, required))
            spacing = (high - low) / (count - 1)
        return low, high, count

    low, high, count = fit_range(True, atom_limit)
    spacing = (high - low) / (count - 1)
    if spacing > max_spacing and count >= MIN_ATOMS and (v_min, v_max) == (None, None):
        own_low, own_high, own_count = fit_range(False, atom_limit)
        own_spacing = (own_high - own_low) / (own_count - 1)
        # Uneven atoms make a backup slower, so they must at least halve the spacing.
        if 2 * max(own_spacing, max_spacing) < spacing:
            below, above = (
                _build_wing(own_spacing, reach, atom_limit // 4)
                for reach in (own_low - low, high - own_high)
            )
            own_count = min(own_count, atom_limit - below.size - above.size)
            own_atoms = build_uniform_support(own_low, own_high, own_count)
            return np.concatenate([own_low - below[::-1], own_atoms, own_high + above])
    return build_uniform_support(low, high, count)


def describe_clipping(
    mdp: FiniteMDP, policy: Floats | None, gamma: float, atoms: Floats
) -> str | None:
    """Return a warning that names a sufficient range, if `atoms` cut the sd by over the budget."""
    tolerance = 1e-6 * (atoms[-1] - atoms[0])

    def contains_range(low: float, high: float) -> bool:
        return bool(atoms[0] - tolerance <= low and high <= atoms[-1] + tolerance)

    if contains_range(*compute_invariant_range(Chain.from_pairs(mdp, gamma))) or contains_range(
        *ReturnRanges(mdp, policy, gamma, 2 * ERROR_BUDGET).compute_range()
    ):
        return None
    low, high = widen_range(*ReturnRanges(mdp, policy, gamma, ERROR_BUDGET**2).compute_range())
    step = 10.0 ** (math.floor(math.log10(high - low)) - 1)
    low, high = math.floor(low / step + 1e-6) * step, math.ceil(high / step - 1e-6) * step
    return (
        f"the support [{atoms[0]:.12g}, {atoms[-1]:.12g}] clips the return distribution, which "
        f"biases means and risk measures; use v_min={low:.14g}, v_max={high:.14g} or omit both "
        "to select the range automatically"
    )


def widen_range(
    low: float, high: float, v_min: float | None = None, v_max: float | None = None
) -> tuple[float, float]:
    """Substitute `v_min` and `v_max` if given, and widen a range that is then empty or a point."""
    original_width = high - low
    low, high = low if v_min is None else v_min, high if v_max is None else v_max
    magnitude = max(abs(low), abs(high))
    if high - low > 1e-11 * magnitude or (v_min is not None and v_max is not None):
        return low, high
    margin = max(original_width, magnitude / 10) or 1.0
    if v_min is not None:
        return low, low + margin
    return (high - margin, high) if v_max is not None else (low - margin, high + margin)


def _build_wing(spacing: float, reach: float, max_count: int) -> Floats:
    """Return distances from `spacing` to `reach` that double, which keep the means of detours."""
    if reach <= spacing:
        return np.empty(0)
    return np.geomspace(spacing, reach, min(max_count, math.ceil(math.log2(reach / spacing)) + 1))


def _build_lattice(
    low: float, high: float, unit: float, n_atoms: int | None, atom_limit: int
) -> Floats | None:
    """Return atoms that include every multiple of `unit` in the range, if `atom_limit` allows."""
    first, last = math.floor(low / unit + 1e-9), math.ceil(high / unit - 1e-9)
    unit_count = max(1, last - first)
    if unit_count >= atom_limit:
        return None
    if n_atoms is None:
        min_atoms = min(MIN_ATOMS, atom_limit // 2 + 1)
        atoms_per_unit = 2 ** max(0, math.ceil(math.log2((min_atoms - 1) / unit_count)))
        n_atoms = unit_count * atoms_per_unit + 1
    else:
        atoms_per_unit = (n_atoms - 1) // unit_count
    return build_uniform_support(
        first * unit, (first + (n_atoms - 1) / atoms_per_unit) * unit, n_atoms
    )
