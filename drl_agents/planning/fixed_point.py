"""The fixed point η_C of the projected Bellman operator, to which categorical agents converge."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drl_agents.core.backup import PreparedBackup, compute_backup
from drl_agents.core.projection import compute_positions, project
from drl_agents.core.support import check_atoms
from drl_agents.numerics.graphs import iterate_stages
from drl_agents.numerics.linear import LinearMap
from drl_agents.numerics.sparse import Sparse, build_csr, multiply_matrix, split_rows
from drl_agents.planning.cdf_solver import (
    build_cdf_matrix,
    build_cdf_solver,
    build_iterative_solver,
)
from drl_agents.planning.chain import Chain, restrict_to_finite_returns
from drl_agents.planning.models import Model, resolve_discount, resolve_mdp
from drl_agents.planning.policies import tabulate_model_policy
from drl_agents.planning.policy_labels import encode_policy
from drl_agents.planning.support_selection import describe_clipping
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_array_size

# Sizes in outcomes × atoms: of one batch of backups, of an operator that is built as an explicit
# matrix, and of one that is prepared for repeated products.
BATCH_SIZE, MAX_EXPLICIT_SIZE, MAX_PREPARED_SIZE = 2**20, 2**21, 2**25
RESIDUAL_TOLERANCE = 1e-13


def categorical_fixed_point(
    mdp: Model, policy: Any, atoms: ArrayLike, gamma: float | None = None
) -> Floats:
    """Compute the fixed point η_C = Π_C T^π η_C of a policy on a given support.

    This is the limit of categorical policy evaluation. Projection preserves the means if no return
    is clipped, but adds variance: use `evaluate` for risk measures. An env's step limit is
    ignored, as it is by the agents' tables.

    Parameters
    ----------
    mdp : FiniteMDP, gymnasium.Env or str
        The model, an env that exposes one, or that env's id.
    policy : dict, callable, DataFrame, array_like or object
        Any form that `evaluate` takes, if it depends only on the state.
    atoms : array_like, shape (N,)
        The support: strictly increasing, and not necessarily uniform.
    gamma : float, optional
        The discount, in [0, 1]. Defaults to the model's, else the policy's, else 0.99.

    Returns
    -------
    ndarray, shape (S, A, N)
        The probability of each atom for each state-action pair. At ``gamma=1``, an unreachable
        state without a finite return has all its mass on the lowest atom.

    Raises
    ------
    NoFiniteReturn
        If ``gamma=1`` and the return from the initial distribution is not finite.
    ValueError
        If an argument is invalid, or S × A × N exceeds 2²⁸.
    TypeError
        If `mdp` or `policy` has an unsupported type, or the policy has memory.

    Warns
    -----
    UserWarning
        If `atoms` clip the returns. The message names a range that does not.

    Examples
    --------
    >>> from drl_envs import FiniteMDP
    >>> mdp = FiniteMDP.from_outcomes([[[(1.0, 0, 0.25, True)]]])
    >>> categorical_fixed_point(mdp, [0], atoms=[0, 1]).tolist()
    [[[0.75, 0.25]]]
    """
    model, support = resolve_mdp(mdp), check_atoms(atoms)
    gamma = resolve_discount(gamma, model, policy)
    table = tabulate_model_policy(encode_policy(policy, model), model)
    fixed_point = compute_fixed_point(model, table, support, gamma)
    if message := describe_clipping(model, table, gamma, support):
        warnings.warn(message, stacklevel=2)
    return fixed_point


def compute_fixed_point(
    mdp: Model, policy: Any, atoms: ArrayLike, gamma: float | None = None
) -> Floats:
    """Return `categorical_fixed_point`, without testing whether the support clips the returns."""
    model, support = resolve_mdp(mdp), check_atoms(atoms)
    gamma = resolve_discount(gamma, model, policy)
    shape = model.n_states, model.n_actions, support.size
    check_array_size("The fixed point", *shape)
    policy = tabulate_model_policy(policy, model)
    chain, is_divergent = restrict_to_finite_returns(
        Chain.from_policy(model, policy, gamma), model.initial_distribution > 0
    )
    distributions = _solve_state_distributions(
        chain.terminate_states(is_divergent, support[0]), support
    )

    pairs = Chain.from_pairs(model, gamma)
    if pairs.rewards.size > 2 * pairs.n_rows:
        distinct, inverse = model.distinct_outcomes()
        if distinct.rewards.size <= max(pairs.n_rows, MAX_PREPARED_SIZE // support.size):
            next_states, rewards, terminated = distinct
            backups = compute_backup(
                distributions, next_states, rewards, terminated, gamma, support
            )
            weights = _build_mixture_matrix(pairs, inverse, rewards.size)
            return multiply_matrix(weights, backups).reshape(shape)
    return _compute_expected_backup(pairs, support, distributions).reshape(shape)


def _solve_state_distributions(chain: Chain, atoms: Floats) -> Floats:
    """Return the fixed point over states, (S, N), solved in reverse topological order."""
    distributions = np.zeros((chain.n_rows, atoms.size))
    stage_indices = np.full(chain.n_rows, -1)
    means, mean_length = None, 0.0
    for states, has_cycles in iterate_stages(chain.graph):
        stage = chain.select_rows(states)
        if not has_cycles:
            distributions[states] = _compute_expected_backup(stage, atoms, distributions)
            continue
        if means is None:
            means = chain.get_linear_system().solve(chain.mean_rewards)
            mean_length = chain.compute_mean_lengths(chain.gamma).max()
        # With exact means in the initial guess, only the higher moments have to converge.
        distributions[states] = guess = project(means[states, None], 1.0, atoms)
        stage_indices[states] = np.arange(states.size)
        internal = replace(stage, next_states=stage_indices[stage.next_states])
        stage_indices[states] = -1
        backup = _compute_expected_backup(stage, atoms, distributions)
        residual = np.cumsum(backup - guess, axis=1)[:, :-1]
        if np.abs(residual).max() > RESIDUAL_TOLERANCE / 100:
            internal = internal.filter_outcomes((internal.next_states >= 0) & ~stage.terminated)
            correction = _solve_cdf_correction(internal, atoms, residual, mean_length)
            masses = np.maximum(guess + _to_mass_differences(correction), 0)
            distributions[states] = masses / masses.sum(axis=1, keepdims=True)
    return distributions


def _solve_cdf_correction(
    chain: Chain, atoms: Floats, residual: Floats, mean_length: float
) -> Floats:
    """Solve F = residual + KF, where K backs up CDFs (n, N - 1) through the chain's outcomes."""
    if chain.rewards.size * atoms.size <= MAX_EXPLICIT_SIZE:
        solver = build_cdf_solver(_build_cdf_backup(chain, atoms), RESIDUAL_TOLERANCE, mean_length)
    else:
        back_up_masses = _prepare_expected_backup(chain, atoms)

        def back_up_cdfs(cdfs: Floats) -> Floats:
            masses = back_up_masses(_to_mass_differences(cdfs.reshape(residual.shape)))
            return masses[:, :-1].cumsum(axis=1).ravel()

        solver = build_iterative_solver(back_up_cdfs, RESIDUAL_TOLERANCE)
    return solver(residual.ravel()).reshape(residual.shape)


def _to_mass_differences(cdf_differences: Floats) -> Floats:
    """Convert differences of CDFs (n, N - 1) to differences of probabilities (n, N)."""
    masses = np.zeros((len(cdf_differences), cdf_differences.shape[1] + 1))
    masses[:, :-1] = cdf_differences
    masses[:, 1:] -= cdf_differences
    return masses


def _build_cdf_backup(chain: Chain, atoms: Floats) -> Sparse:
    n_intervals = atoms.size - 1
    positions = compute_positions(chain.rewards[:, None] + chain.gamma * atoms, atoms)
    return build_cdf_matrix(
        starts=positions[:, :-1].ravel(),
        ends=positions[:, 1:].ravel(),
        first_rows=(chain.sources * n_intervals).repeat(n_intervals),
        columns=(chain.next_states[:, None] * n_intervals + np.arange(n_intervals)).ravel(),
        weights=chain.probabilities.repeat(n_intervals),
        shape=(chain.n_rows * n_intervals, chain.n_rows * n_intervals),
    )


def _prepare_expected_backup(chain: Chain, atoms: Floats) -> LinearMap:
    """Return `_compute_expected_backup` for repeated use, with one backup per distinct outcome."""
    distinct, inverse = np.unique(chain.rewards + 1j * chain.next_states, return_inverse=True)
    if distinct.size * atoms.size > MAX_PREPARED_SIZE:
        return partial(_compute_expected_backup, chain, atoms)
    next_states, terminated = distinct.imag.astype(np.intp), np.zeros(distinct.size, dtype=bool)
    backup = PreparedBackup(atoms, chain.gamma, next_states, distinct.real, terminated)
    weights = _build_mixture_matrix(chain, inverse, distinct.size)
    return lambda distributions: multiply_matrix(weights, backup(distributions))


def _build_mixture_matrix(chain: Chain, inverse: Ints, n_distinct: int) -> Sparse | Floats:
    """Return each row's probability of each distinct outcome; dense where BLAS is faster."""
    matrix = build_csr(chain.offsets, inverse, chain.probabilities, n_distinct)
    return matrix.toarray() if chain.n_rows * n_distinct <= 8 * inverse.size else matrix


def _compute_expected_backup(chain: Chain, atoms: Floats, distributions: Floats) -> Floats:
    """Return Π_C T of the state `distributions` (S, N) for each row of the chain, (rows, N)."""

    def back_up_outcomes(batch: slice) -> Floats:
        outcomes = chain.next_states[batch], chain.rewards[batch], chain.terminated[batch]
        return compute_backup(distributions, *outcomes, chain.gamma, atoms)

    if chain.n_rows == 1:
        return multiply_matrix(chain.probabilities[None], back_up_outcomes(slice(None)))
    result = np.zeros((chain.n_rows, atoms.size))
    for start, stop in split_rows(chain.offsets, BATCH_SIZE // atoms.size + 1):
        offsets = chain.offsets[start : stop + 1]
        batch, size = slice(offsets[0], offsets[-1]), int(offsets[-1] - offsets[0])
        weights = build_csr(offsets - offsets[0], np.arange(size), chain.probabilities[batch], size)
        result[start:stop] = multiply_matrix(weights, back_up_outcomes(batch))
    return result
