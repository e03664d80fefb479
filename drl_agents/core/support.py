"""The support z₁ < … < z_N of a categorical distribution."""

import numpy as np
from numpy.typing import ArrayLike

from drl_envs.arrays import Floats
from drl_envs.checks import check_array_size, check_count, check_finite, check_number


def check_atoms(atoms: ArrayLike, minimum: int = 2) -> Floats:
    """Return `atoms` as a finite, strictly increasing array of shape (N,), with N ≥ `minimum`."""
    support = check_finite("atoms", atoms)
    if support.ndim != 1 or support.size < minimum:
        raise ValueError(f"atoms must have shape (N,) with N ≥ {minimum}, not {support.shape}")
    if (non_increasing := np.flatnonzero(np.diff(support) <= 0)).size:
        index = non_increasing[0]
        raise ValueError(
            f"atoms must increase strictly, but atoms[{index + 1}] = {support[index + 1]:g} "
            f"follows atoms[{index}] = {support[index]:g}"
        )
    return support


def build_uniform_support(v_min: float, v_max: float, n_atoms: int) -> Floats:
    """Return zᵢ = v_min + i (v_max - v_min) / (N - 1) for i < N = `n_atoms`, shape (N,)."""
    v_min, v_max = check_number("v_min", v_min), check_number("v_max", v_max)
    if v_min >= v_max:
        raise ValueError(f"v_min must be below v_max, but v_min={v_min:g} and v_max={v_max:g}")
    n_atoms = check_count("n_atoms", n_atoms, minimum=2)
    check_array_size("n_atoms", n_atoms)
    return check_atoms(np.linspace(v_min, v_max, n_atoms))


def is_uniform_support(atoms: Floats) -> bool:
    """Return whether `atoms` (N,) are uniformly spaced, up to their rounding error."""
    error = np.abs(atoms - np.linspace(atoms[0], atoms[-1], atoms.size)).max()
    return bool(error <= 4 * np.spacing(max(-atoms[0], atoms[-1])))
