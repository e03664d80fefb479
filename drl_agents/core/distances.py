"""Distances between categorical distributions on a common support, over the last axis."""

import numpy as np
from numpy.typing import ArrayLike

from drl_agents.core.support import check_atoms
from drl_envs.arrays import Floats
from drl_envs.checks import check_finite


def cramer_distance(p: ArrayLike, q: ArrayLike, atoms: ArrayLike) -> Floats:
    """Compute the Cramér distance ℓ₂(p, q) = √∫ (F_p(z) - F_q(z))² dz.

    Parameters
    ----------
    p, q : array_like, shape (..., N)
        The mass of each atom, which may be negative. The leading axes broadcast.
    atoms : array_like, shape (N,)
        The common support, strictly increasing.

    Returns
    -------
    ndarray, shape (...)
        One distance per pair of distributions.

    Raises
    ------
    ValueError
        If an entry is not finite, `atoms` does not increase strictly, or the shapes do not match.

    Examples
    --------
    >>> float(cramer_distance([1, 0], [0, 1], atoms=[0, 4]))
    2.0
    """
    differences, spacings = _compute_cdf_differences(p, q, atoms)
    distance: Floats = np.sqrt(np.einsum("...i,...i,i->...", differences, differences, spacings))
    return distance


def wasserstein_distance(p: ArrayLike, q: ArrayLike, atoms: ArrayLike) -> Floats:
    """Compute the 1-Wasserstein distance ``W₁(p, q) = ∫ |F_p(z) - F_q(z)| dz``.

    Parameters
    ----------
    p, q : array_like, shape (..., N)
        The mass of each atom. The leading axes broadcast.
    atoms : array_like, shape (N,)
        The common support, strictly increasing.

    Returns
    -------
    ndarray, shape (...)
        One distance per pair of distributions.

    Raises
    ------
    ValueError
        If an entry is not finite, `atoms` does not increase strictly, or the shapes do not match.

    Examples
    --------
    >>> wasserstein_distance([[1, 0], [0.5, 0.5]], [0, 1], atoms=[0, 4]).tolist()
    [4.0, 2.0]
    """
    differences, spacings = _compute_cdf_differences(p, q, atoms)
    distance: Floats = np.einsum("...i,i->...", np.abs(differences), spacings)
    return distance


def _compute_cdf_differences(p: ArrayLike, q: ArrayLike, atoms: ArrayLike) -> tuple[Floats, Floats]:
    """Return F_p - F_q on each interval [zᵢ, zᵢ₊₁), shape (..., N - 1), and their lengths."""
    atoms = check_atoms(atoms, minimum=1)
    p, q = check_finite("p", p), check_finite("q", q)
    for name, shape in (("p", p.shape), ("q", q.shape)):
        if shape[-1:] != atoms.shape:
            raise ValueError(f"{name} must have shape (..., {atoms.size}) like atoms, not {shape}")
    try:
        difference = p - q
    except ValueError:
        raise ValueError(f"p of shape {p.shape} does not match q of shape {q.shape}") from None
    return np.cumsum(difference, axis=-1, out=difference)[..., :-1], np.diff(atoms)
