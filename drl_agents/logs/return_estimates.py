"""Evaluating a policy from the returns of episodes: as observed, or by importance sampling."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.estimation.bootstrap import Replicates
from drl_agents.estimation.statistics import RiskStatistics
from drl_agents.logs.episode_returns import EpisodeReturns, differentiate_completions
from drl_agents.logs.model import LogModel
from drl_agents.logs.policy_estimate import MAX_UNSUPPORTED, Method, PolicyEstimate
from drl_agents.logs.resampling import LogResampler
from drl_envs.arrays import Floats

# Importance sampling needs this effective number of episodes.
MIN_EFFECTIVE_EPISODES = 50
# The scale of a tail is the mean excess of this many extreme returns.
EXTREME_COUNT = 5


def estimate_logged_policy(
    model: LogModel, sample: EpisodeReturns, resampler: LogResampler, is_model_valid: bool
) -> PolicyEstimate:
    """Evaluate the behaviour policy from the observed returns."""
    weights = np.ones(sample.means.size)
    estimate = _estimate_from_returns(
        "observed returns", sample, weights, weights.size, resampler, model
    )
    if not is_model_valid and depends_on_completions(sample, weights):
        return estimate.remove_intervals(
            "no intervals, because the rejected model completes its truncated episodes, at a mean "
            f"discount of {sample.discounts.mean():.2g}. Its figures may be wrong. Pass "
            'last_row="ending" to count only the logged steps.'
        )
    if not model.counts.unknown_weight or model.given_return is not None:
        return estimate
    unknown_weight, (low, high) = model.counts.unknown_weight, model.unknown_range
    if unknown_weight > MAX_UNSUPPORTED:
        return estimate.remove_intervals(
            f"no intervals, because unknown_return has a weight of {unknown_weight:.2g} in it."
        )
    upper = estimate.replicates.upper + unknown_weight * (high - low)
    return replace(estimate, replicates=estimate.replicates._replace(upper=upper))


def estimate_by_importance_sampling(
    model: LogModel, policy: Floats, sample: EpisodeReturns, resampler: LogResampler
) -> PolicyEstimate:
    """Evaluate `policy` (S, A) from the returns, weighted by their episodes' likelihood ratios."""
    log_ratios = compute_log_ratios(model, policy)[model.log.is_last]
    weights = np.exp(log_ratios - np.nan_to_num(log_ratios.max(), neginf=0))
    count = min(count_effective_episodes(weights), _predict_effective_episodes(model, policy))
    if count < MIN_EFFECTIVE_EPISODES:
        reason = (
            f"the episodes that follow it are an effective sample of {count:.0f}, and importance "
            f"sampling needs {MIN_EFFECTIVE_EPISODES}"
        )
    elif depends_on_completions(sample, weights):
        reason = "importance sampling cannot complete the truncated episodes"
    else:
        return _estimate_from_returns("importance sampling", sample, weights, count, resampler)
    return PolicyEstimate.build_unknown(len(resampler.weights), f"unknown, because {reason}.")


def compute_log_ratios(model: LogModel, policy: Floats) -> Floats:
    """Return log Π π(a | s) / π_logged(a | s) over each row and the earlier rows of its episode."""
    log = model.log
    ratios = policy.take(log.pairs) / model.logged_policy.take(log.pairs)
    # The zeros are counted separately, because a cumulative sum cannot subtract -inf.
    terms = np.stack((np.log(np.where(ratios > 0, ratios, 1)), ratios == 0))
    sums = np.cumsum(terms, axis=1)
    sums -= (sums - terms)[:, log.is_first][:, log.episodes]
    return np.asarray(np.where(sums[1] > 0, -np.inf, sums[0]))


def count_effective_episodes(weights: Floats) -> float:
    """Return Kish's effective sample size, (Σ w)² / Σ w²."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def _predict_effective_episodes(model: LogModel, policy: Floats) -> float:
    """Return n / E w², with each step's factor averaged over its actions.

    The observed weights overstate the effective sample if the largest ones did not occur.
    """
    log, logged = model.log, model.logged_policy
    factors = (policy**2 / np.where(logged > 0, logged, np.inf)).sum(axis=1)
    log_squares = np.bincount(log.episodes, np.log(np.maximum(factors, 1))[log.states])
    return float(np.exp(2 * np.log(log_squares.size) - logsumexp(log_squares)))


def depends_on_completions(sample: EpisodeReturns, weights: Floats) -> bool:
    """Return whether an error of one sd in the completions is a fifth of the standard error."""
    share = np.average(sample.discounts, weights=weights)
    return bool(share * np.sqrt(count_effective_episodes(weights)) > 0.2)


def _estimate_from_returns(
    method: Method,
    sample: EpisodeReturns,
    weights: Floats,
    count: float,
    resampler: LogResampler,
    completing_model: LogModel | None = None,
) -> PolicyEstimate:
    """Bootstrap the episodes, which have the given `weights` and effective `count`.

    A sample understates both tails. So each limit comes from the sample with one more return,
    beyond that end. For VaR, this is the usual interval of order statistics.
    """
    alpha, weights = resampler.config.alpha, weights / weights.sum()
    model_changes: Floats | None = None

    def resample_with(extra_return: float, extra_mass: float) -> tuple[RiskStatistics, Floats]:
        nonlocal model_changes
        masses = np.append((1 - extra_mass) * weights, extra_mass)
        returns = np.append(sample.returns, extra_return)
        probabilities = np.append(masses[sample.episodes] * sample.shares, extra_mass)
        distribution = ReturnDistribution(
            *(each[probabilities > 0] for each in (returns, probabilities))
        )
        means = np.append(sample.means, extra_return)
        statistics = RiskStatistics(distribution, alpha, float(masses @ means))
        values = statistics.evaluate_functions(returns)
        averages = np.column_stack((sample.average_by_episode(values[:, :-1]), values[:, -1]))
        averages[0] = means
        influences = masses * (averages - (averages @ masses)[:, None])
        changes = resampler.resample_episodes(influences[:, :-1])
        changes += (resampler.rng.standard_exponential((len(changes), 1)) - 1) * influences[:, -1]
        if completing_model is not None and sample.discounts.any() and model_changes is None:
            derivatives = differentiate_completions(completing_model, sample, values[:, :-1])
            model_changes = resampler.resample_outcomes(completing_model, derivatives)
        if model_changes is not None:
            changes += model_changes
        return statistics, statistics.apply_changes(changes)

    statistics, samples = resample_with(0, 0)
    observed = np.sort(sample.returns[: weights.size][weights > 0])
    lower = resample_with(_extrapolate_extreme(observed), 1 / (count + 1))[1]
    upper = resample_with(_extrapolate_extreme(observed[::-1]), 1 / (count + 1))[1]
    errors = np.zeros((3, 2))
    errors[1:] = np.nan if sample.discounts.any() else 0
    replicates = Replicates(statistics.estimates, lower, upper)
    estimate = PolicyEstimate(method, replicates, statistics.distribution, errors, samples[:, 0])
    return estimate.require_tail_episodes(alpha, count)


def _extrapolate_extreme(ordered: Floats) -> float:
    """Return the mean of an exponential tail beyond the first of the `ordered` returns."""
    extremes = ordered[: EXTREME_COUNT + 1]
    return float(extremes[0] + (extremes - extremes[-1]).sum() / max(extremes.size - 1, 1))
