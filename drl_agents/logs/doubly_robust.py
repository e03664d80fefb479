"""The weighted doubly robust estimate of a policy's mean return."""

import numpy as np

from drl_agents.estimation.bootstrap import Replicates
from drl_agents.estimation.sensitivity import PolicyModel
from drl_agents.logs.model import LogModel
from drl_agents.logs.resampling import LogResampler
from drl_agents.logs.return_estimates import MIN_EFFECTIVE_EPISODES, compute_log_ratios
from drl_agents.logs.termination import NEGLIGIBLE_DISCOUNT

# Log ratios are clipped to this, which keeps the squares of the ratios finite.
MAX_LOG_RATIO = 300


def estimate_doubly_robust_mean(
    model: LogModel, target: PolicyModel, resampler: LogResampler
) -> Replicates:
    """Correct the model's mean by the TD errors of the log, weighted by importance:

        E V(s₀) + Σ_t γ^t Σ_episodes w_t (r + γV(s') - Q(s, a)),

    where the cumulative ratios w_t sum to 1 at each step. The sum stops at the first step with too
    few effective episodes. If much of the return lies beyond it, there is no interval.
    """
    log, gamma, steps = model.log, model.gamma, model.log.steps
    ratios = np.exp(np.minimum(compute_log_ratios(model, target.policy), MAX_LOG_RATIO))
    # An episode that has terminated keeps its last ratio.
    totals, squares = (
        np.bincount(steps, each)
        + np.append(0, np.bincount(steps, each * log.terminated).cumsum()[:-1])
        for each in (ratios, ratios**2)
    )
    is_sampled = np.logical_and.accumulate(totals**2 > MIN_EFFECTIVE_EPISODES * squares)
    weights = np.divide(ratios, totals[steps], out=np.zeros(steps.size), where=is_sampled[steps])
    advantages = target.q_values.take(log.pairs) - target.values[log.states]
    errors = model.compute_td_errors(target.values) - advantages * (log.next_states >= 0)
    starts = log.initial_states
    terms = np.bincount(log.episodes, gamma**steps * weights * errors)
    terms += target.values[starts] / starts.size
    estimate = np.array([terms.sum()])
    samples = estimate + resampler.resample_episodes(terms[None] - terms.mean())
    is_handover = ~log.terminated & (log.is_last | ~np.append(is_sampled, False)[steps + 1])
    model_weight = (gamma ** (steps + 1.0) * weights) @ is_handover if is_sampled[0] else 1
    if model_weight > NEGLIGIBLE_DISCOUNT:
        samples *= np.nan
    return Replicates(estimate, samples, samples)
