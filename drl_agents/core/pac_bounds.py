"""The finite-time guarantees of Böck and Heitzinger (2022).

They hold for the paper's algorithms (``burn_in=0``) on a support from -V_max to V_max, where
V_max = `r_max` / (1 - γ) and `r_max` bounds the absolute rewards.
"""

import math

from drl_envs.checks import check_count, check_number

COROLLARY_CONSTANT = 6.53


def pac_bound(
    sweeps: int, *, gamma: float, r_max: float, n_pairs: int, n_atoms: int, delta: float
) -> float:
    """Bound the Cramér error of SCPE with ``burn_in=0``, Theorem 3.1 of the paper.

    With probability at least 1 - δ, after T sweeps every state-action pair has::

        ℓ₂(η_C, η_T) ≤ √(2 V_max) β̄ (√γ / T + √(2 log(2nN / δ) / T)),    β̄ = 1 / (1 - √γ)

    Parameters
    ----------
    sweeps : int
        The number T ≥ 1 of sweeps.
    gamma : float
        The discount γ, in [0, 1).
    r_max : float
        A positive bound on the absolute rewards. V_max = `r_max` / (1 - γ).
    n_pairs : int
        The number n of state-action pairs.
    n_atoms : int
        The number N ≥ 2 of atoms, from -V_max to V_max.
    delta : float
        The failure probability δ, in (0, 1).

    Returns
    -------
    float
        The bound. It is vacuous above √(2 V_max), the largest distance on this support.

    Raises
    ------
    ValueError
        If an argument is outside its range.

    References
    ----------
    Böck and Heitzinger, "Speedy Categorical Distributional Reinforcement Learning and
    Complexity Analysis", 2022.

    Examples
    --------
    >>> round(pac_bound(1000, gamma=0.5, r_max=1, n_pairs=10, n_atoms=51, delta=0.05), 3)
    0.967
    """
    sweeps, v_max = check_count("sweeps", sweeps), _compute_v_max(gamma, r_max)
    log_term = _compute_log_term(n_pairs, check_count("n_atoms", n_atoms, minimum=2), delta)
    decay = math.sqrt(gamma) / sweeps + math.sqrt(2 * log_term / sweeps)
    return math.sqrt(2 * v_max) * _compute_beta_bar(gamma) * decay


def sweeps_needed(
    epsilon: float, *, gamma: float, r_max: float, n_pairs: int, n_atoms: int, delta: float
) -> int:
    """Compute the number of SCPE sweeps that guarantees an error ε, Corollary 3.2 of the paper::

        T = ⌈6.53 β̄² V_max log(2nN / δ) / ε²⌉,    β̄ = 1 / (1 - √γ)

    Parameters
    ----------
    epsilon : float
        The Cramér distance ε, in (0, √V_max].
    gamma : float
        The discount γ, in [0, 1).
    r_max : float
        A positive bound on the absolute rewards. V_max = `r_max` / (1 - γ).
    n_pairs : int
        The number n of state-action pairs.
    n_atoms : int
        The number N ≥ 2 of atoms, from -V_max to V_max.
    delta : float
        The failure probability δ, in (0, 1).

    Returns
    -------
    int
        A number of sweeps T at which `pac_bound` is at most `epsilon`.

    Raises
    ------
    ValueError
        If an argument is outside its range, or T overflows a float.

    References
    ----------
    Böck and Heitzinger, "Speedy Categorical Distributional Reinforcement Learning and
    Complexity Analysis", 2022.

    Examples
    --------
    >>> sweeps_needed(1, gamma=0.5, r_max=1, n_pairs=10, n_atoms=51, delta=0.05)
    1511
    """
    v_max = _compute_v_max(gamma, r_max)
    epsilon = check_number("epsilon", epsilon, 0, math.sqrt(v_max), "(]")
    log_term = _compute_log_term(n_pairs, check_count("n_atoms", n_atoms, minimum=2), delta)
    sweeps = (
        COROLLARY_CONSTANT * _compute_beta_bar(gamma) ** 2 * v_max * log_term / epsilon / epsilon
    )
    if math.isinf(sweeps):
        raise ValueError(f"epsilon={epsilon:g} is too small: the number of sweeps overflows")
    return math.ceil(sweeps)


def scalar_pac_bound(
    sweeps: int, *, gamma: float, r_max: float, n_pairs: int, delta: float
) -> float:
    """Bound the error of speedy Q-learning with ``burn_in=0``, inequality (2.9) of the paper.

    With probability at least 1 - δ, after T sweeps::

        ‖Q* - Q_T‖_∞ ≤ 2 V_max β (γ / T + √(2 log(2n / δ) / T)),    β = 1 / (1 - γ)

    Parameters
    ----------
    sweeps : int
        The number T ≥ 1 of sweeps.
    gamma : float
        The discount γ, in [0, 1).
    r_max : float
        A positive bound on the absolute rewards. V_max = `r_max` / (1 - γ).
    n_pairs : int
        The number n of state-action pairs.
    delta : float
        The failure probability δ, in (0, 1).

    Returns
    -------
    float
        The bound on the largest error of an action value.

    Raises
    ------
    ValueError
        If an argument is outside its range.

    References
    ----------
    Böck and Heitzinger, "Speedy Categorical Distributional Reinforcement Learning and
    Complexity Analysis", 2022.

    Examples
    --------
    >>> round(scalar_pac_bound(1000, gamma=0.5, r_max=1, n_pairs=10, delta=0.05), 2)
    0.88
    """
    sweeps, v_max = check_count("sweeps", sweeps), _compute_v_max(gamma, r_max)
    decay = gamma / sweeps + math.sqrt(2 * _compute_log_term(n_pairs, 1, delta) / sweeps)
    return 2 * v_max / (1 - gamma) * decay


def _compute_v_max(gamma: float, r_max: float) -> float:
    """Return V_max = R_max / (1 - γ)."""
    r_max = check_number("r_max", r_max, low=0, brackets="()")
    return r_max / (1 - check_number("gamma", gamma, 0, 1, "[)"))


def _compute_beta_bar(gamma: float) -> float:
    """Return β̄ = 1 / (1 - √γ), in a form that avoids cancellation as γ approaches 1."""
    return (1 + math.sqrt(gamma)) / (1 - gamma)


def _compute_log_term(n_pairs: int, n_atoms: int, delta: float) -> float:
    """Return log(2nN / δ), the term of the union bound."""
    event_count = 2 * check_count("n_pairs", n_pairs) * n_atoms
    return math.log(event_count) - math.log(check_number("delta", delta, 0, 1, "()"))
