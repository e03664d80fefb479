"""Diagnosis of what an agent's tables cannot be trusted for.

It compares them with the model that they were sampled from: the true one for sweeps, and otherwise
the empirical one. Only warnings and errors depend on it, never a reported value.
"""

import math
from typing import NamedTuple

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.planning.chain import Chain, restrict_to_finite_returns
from drl_agents.planning.moments import compute_central_moments, compute_means_and_td_errors
from drl_agents.tabular.learners.statistics import VisitedModel
from drl_envs.arrays import Bools, Floats, Ints
lazy from drl_agents.planning.evaluation.evaluate import evaluate

# In sds of the return: the tolerated error of a mean, and the tolerated effect of a step limit.
MAX_RESIDUAL, MAX_LIMIT_EFFECT = 0.5, 0.1
# The same for a certain return, relative to its magnitude.
RELATIVE_TOLERANCE = 1e-4
TAIL_LEVEL = 0.05
# The delay of a pair with no samples, which makes a return that is half unknown unconverged.
UNVISITED_DELAY = 2.0
INFINITE_DELAY = 1e300


class ConvergenceWarning(UserWarning):
    """A distribution was read from a table that needs more samples.

    Either the initial table, or the assumed return of unvisited states, still dominates it, or its
    Bellman residual is large beside its standard deviation.
    """


class Diagnosis(NamedTuple):
    """The convergence of each pair, (S*A,).

    Attributes
    ----------
    residuals : ndarray
        The Bellman residual of the means, summed along the episode.
    delays : ndarray
        The discounted sum of 1 / (backups so far) along the episode. It is the fraction of the
        training that a reward needs to propagate back, so above 1 the initial table dominates.
    """

    residuals: Floats
    delays: Floats

    def describe_error(self, pairs: Ints, weights: Floats, Z: ReturnDistribution) -> str | None:
        """Return why the mixture `Z` of `pairs` is unconverged, or None."""
        delay, residual = weights @ self.delays[pairs], abs(weights @ self.residuals[pairs])
        if self.delays[pairs].max() == INFINITE_DELAY:
            return "the policy's return is infinite at gamma=1; set gamma < 1 or horizon"
        if delay > 1 + 1e-9:
            return "the initial table or unvisited states still dominate it; learn for longer"
        if residual > max(MAX_RESIDUAL * Z.std(), RELATIVE_TOLERANCE * abs(Z.mean())) + 1e-12:
            return (
                f"its accumulated Bellman residual is {residual:.3g}, beside an sd of "
                f"{Z.std():.3g}; learn for longer"
            )
        return None


def diagnose_tables(
    model: VisitedModel, gamma: float, q_values: Floats, backups: Floats
) -> Diagnosis:
    """Compare `q_values` (S, A), which amount to `backups` (S, A), with `model` and its policy."""
    assert model.policy is not None
    chain, is_divergent = _build_chain(model, gamma)
    pairs, system = Chain.from_pairs(model.mdp, chain.gamma), chain.get_linear_system()
    backups = backups[model.states]
    step_delays = np.divide(
        1, backups, out=np.full(backups.shape, UNVISITED_DELAY), where=backups > 0
    )
    state_delays = system.solve(np.vecdot(model.policy, step_delays))
    future_delays = pairs.compute_expectations(pairs.discounts * state_delays[pairs.next_states])
    future_delays[pairs.can_enter_states(is_divergent)] = INFINITE_DELAY
    expected = pairs.back_up_values(system.solve(chain.mean_rewards)).reshape(backups.shape)
    residuals, delays = np.zeros((2, *q_values.shape))
    residuals[model.states] = np.nan_to_num(expected - q_values[model.states])
    delays[model.states] = step_delays + future_delays.reshape(backups.shape)
    return Diagnosis(residuals.ravel(), delays.ravel())


def bound_limit_effect(model: VisitedModel, gamma: float, limit: int) -> bool | None:
    """Return whether a step limit moves the mean or the tail, or None if moments cannot tell.

    The limit removes D = γ^H Z(s_H) from the return. That moves the mean by E D, and CVaR by at
    most E|D| / α.
    """
    chain, is_divergent = _build_chain(model, gamma)
    weights = model.mdp.initial_distribution
    if weights[is_divergent].any():
        return True
    means, td_errors = compute_means_and_td_errors(chain)
    (variances,) = compute_central_moments(chain, td_errors, 2)
    mean = weights @ means
    sd = math.sqrt(weights @ (variances + (means - mean) ** 2))
    tolerance = max(MAX_LIMIT_EFFECT * sd, RELATIVE_TOLERANCE * abs(mean))
    magnitudes = np.sqrt(variances + means**2) / TAIL_LEVEL
    transitions, max_magnitude = (chain.graph.T * chain.gamma).tocsr(), magnitudes.max()
    for _ in range(limit):
        if weights.sum() * max_magnitude <= tolerance:
            return False
        weights = transitions @ weights
    if weights @ magnitudes <= tolerance:
        return False
    return True if abs(weights @ means) > tolerance else None


def is_limit_binding(model: VisitedModel, gamma: float, limit: int) -> bool:
    """Return whether a step limit moves the mean or the tail by over `MAX_LIMIT_EFFECT` sds."""
    if (is_binding := bound_limit_effect(model, gamma, limit)) is not None:
        return is_binding
    assert model.policy is not None
    limited, whole = (
        evaluate(model.mdp, model.policy, gamma, horizon=h).start for h in (limit, math.inf)
    )
    return abs(limited.cvar(TAIL_LEVEL) - whole.cvar(TAIL_LEVEL)) > MAX_LIMIT_EFFECT * whole.std()


def _build_chain(model: VisitedModel, gamma: float) -> tuple[Chain, Bools]:
    assert model.policy is not None
    chain = Chain.from_policy(model.mdp, model.policy, gamma)
    return restrict_to_finite_returns(chain, np.zeros(chain.n_rows, np.bool_))
