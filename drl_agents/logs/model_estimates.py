"""Evaluating a policy on the empirical model of a log."""

from dataclasses import replace

import numpy as np

from drl_agents.estimation.bootstrap import (
    compute_distribution,
    compute_replicates,
    sample_residuals,
)
from drl_agents.estimation.selection_bias import estimate_selection_bias
from drl_agents.estimation.sensitivity import PolicyModel
from drl_agents.estimation.statistics import STATISTICS, RiskStatistics
from drl_agents.estimation.tail_sensitivity import differentiate_statistics
from drl_agents.logs.model import LogModel
from drl_agents.logs.policy_estimate import MAX_UNSUPPORTED, Method, PolicyEstimate
from drl_agents.logs.resampling import LogResampler
from drl_agents.planning.evaluation.certificate import CertifiedDistribution
from drl_envs.arrays import Bools, Floats

# Below this discounted probability, the return that is assumed for unlogged pairs has no effect.
NEGLIGIBLE_UNSUPPORTED = 1e-4
# Selection favours the pairs whose few samples lack their worst outcomes. So for a selected
# policy, the error that resampling omits is multiplied by this, the bound's typical z-score.
SELECTED_RESIDUAL_FACTOR = 3


def estimate_from_model(
    model: LogModel,
    policy: Floats,
    method: Method,
    resampler: LogResampler,
    *,
    selected: tuple[PolicyModel, Floats] | None = None,
    is_logged_policy: bool = False,
) -> PolicyEstimate:
    """Evaluate `policy` (S, A), with a pessimistic return for the pairs that the log lacks.

    The upper limits assume an optimistic return. `selected` is the model of the policy that was
    selected on these counts, and its scores (S, A). The logged policy is resampled with its counts.
    """

    def estimate_with(unknown_return: float) -> PolicyEstimate:
        mdp = model.build_mdp(None, unknown_return)
        target = PolicyModel.from_mdp(mdp, policy, model.gamma)
        distribution = compute_distribution(target, mdp, policy)
        statistics = RiskStatistics(distribution, resampler.config.alpha, target.mean)
        candidates = None if selected is None else np.isfinite(selected[1])
        derivatives = differentiate_statistics(target, statistics, candidates)
        centre = target.centre_by_state if is_logged_policy else target.centre_by_pair
        influences = centre(derivatives.outcomes) * target.outcome_weights
        starts, rng = model.log.initial_states, resampler.rng
        changes = resampler.resample_outcomes(model, influences)
        changes += resampler.resample_episodes(derivatives.starts[:, starts] / starts.size)
        residuals = sample_residuals(target, model.visits, derivatives, len(changes), rng)
        changes += residuals * (1 if selected is None else SELECTED_RESIDUAL_FACTOR)
        biases = np.zeros((len(STATISTICS), 0))
        if selected is not None:
            n_jobs = resampler.config.n_jobs
            biases = estimate_selection_bias(
                *selected, model.visits, derivatives, rng, n_jobs=n_jobs
            )
        replicates = compute_replicates(statistics, changes, biases, rng)
        errors = _compute_numerical_errors(statistics)
        bias = float(target.mean - replicates.estimates[0])
        estimate = PolicyEstimate(method, replicates, distribution, errors, selection_bias=bias)
        # A long episode holds the information of several returns.
        count = max(starts.size, model.log.pairs.size * (1 - model.gamma))
        return estimate.require_tail_episodes(statistics.alpha, count)

    low, high = model.unknown_range
    estimate = estimate_with(low)
    unsupported = compute_reach_probability(model, policy, model.visits == 0)
    if low == high or unsupported < NEGLIGIBLE_UNSUPPORTED:
        return estimate
    if unsupported > MAX_UNSUPPORTED:
        return estimate.remove_intervals(
            f"no intervals, because with a probability of {unsupported:.0%} it takes an action "
            f"that the log lacks in that state. Its figures assume a return of {low:.4g} there."
        )
    upper = estimate_with(high).replicates.upper
    return replace(estimate, replicates=estimate.replicates._replace(upper=upper))


def compute_reach_probability(model: LogModel, policy: Floats, pair_mask: Bools) -> float:
    """Return E γ^t for the first step t at which `policy` takes a pair in `pair_mask` (S, A)."""
    if not policy[pair_mask].any():
        return 0.0
    pairs = model.logged.limit_discount().pairs.terminate_states(pair_mask.ravel())
    occupancy = PolicyModel(pairs, policy, model.mdp.initial_distribution).occupancy
    return float(np.clip(occupancy @ (policy * pair_mask).sum(axis=1), 0, 1))


def _compute_numerical_errors(statistics: RiskStatistics) -> Floats:
    distribution, alpha = statistics.distribution, statistics.alpha
    errors = np.array([[0, 0], [np.nan, np.nan], [np.nan, np.nan]])
    if isinstance(distribution, CertifiedDistribution):
        bounds = distribution.value_at_risk_bounds(alpha), distribution.cvar_bounds(alpha)
        errors[1:] = bounds - statistics.estimates[1:, None]
    return errors
