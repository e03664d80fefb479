"""Exact moments of the return, and bounds on its range."""

import math

import numpy as np

from drl_agents.numerics.sparse import multiply_matrix
from drl_agents.numerics.tolerances import BACKUP_ROUNDING
from drl_agents.planning.chain import Chain
from drl_envs.arrays import Floats


def compute_means_and_td_errors(chain: Chain) -> tuple[Floats, Floats]:
    """Return each state's mean return, and each outcome's TD error."""
    rewards, system = chain.mean_rewards, chain.get_linear_system()
    means = system.solve(rewards)
    return means, compute_td_errors(chain, means, system.compute_error_scales(rewards, means))


def compute_td_errors(chain: Chain, means: Floats, error_scales: Floats) -> Floats:
    """Return r + γV(s') minus its expectation over the row, for each outcome.

    TD errors within the rounding error of `means`, which is proportional to `error_scales` (S,),
    become 0, so that a deterministic return has a variance of exactly 0.
    """
    returns = chain.compute_returns(means)
    td_errors = returns - chain.compute_expectations(returns).repeat(chain.counts)
    scales = np.abs(chain.rewards) + chain.discounts * error_scales[chain.next_states]
    td_errors[np.abs(td_errors) <= BACKUP_ROUNDING * scales] = 0
    return td_errors


def back_up_moments(chain: Chain, means: Floats, variances: Floats) -> tuple[Floats, Floats]:
    """Return each state's mean and variance, given those (S,) of the return one step later.

    A step's variance within the rounding error of its returns becomes 0.
    """
    next_moments = multiply_matrix(chain.graph, np.column_stack([means, means**2, variances]))
    next_means, next_squares, next_variances = (next_moments * chain.gamma ** np.array([1, 2, 2])).T
    new_means = chain.mean_rewards + next_means
    # In place, because a long horizon spends its time here.
    deviations = np.append(chain.gamma * means, 0).take(chain.next_indices)
    deviations += chain.rewards
    deviations -= new_means.repeat(chain.counts)
    deviations *= deviations
    deviations *= chain.probabilities
    step_variances = np.add.reduceat(deviations, chain.offsets[:-1])
    step_variances[step_variances <= BACKUP_ROUNDING**2 * (new_means**2 + next_squares)] = 0
    return new_means, step_variances + next_variances


def compute_central_moments(chain: Chain, td_errors: Floats, order: int) -> list[Floats]:
    """Return E(Z - E Z)^k of every state, for k from 2 to `order`.

    Z - E Z is the first TD error plus γ(Z' - E Z'). By the binomial theorem, each moment satisfies
    a Bellman equation with discount γ^k, whose rewards depend on the lower moments.
    """
    moments: list[Floats] = []
    next_moments: list[Floats | float] = [1.0, 0.0]
    for k in range(2, order + 1):
        if not td_errors.any():
            moments.append(np.zeros(chain.n_rows))
            continue
        rewards = np.zeros_like(td_errors)
        for j, next_moment in enumerate(next_moments):
            rewards += math.comb(k, j) * next_moment
            rewards *= td_errors
        moment = chain.get_linear_system(k).solve(chain.compute_expectations(rewards))
        moments.append(moment if k % 2 else np.maximum(moment, 0))
        if k < order:
            next_moments.append(chain.discounts**k * moment[chain.next_states])
    return moments


def compute_variances_and_tail_radii(
    chain: Chain, td_errors: Floats, floor: float
) -> tuple[Floats, Floats]:
    """Return each state's variance and tail radius.

    At most a fraction ε of the variance lies farther than radius / ε^(1/6) from the mean, since
    (y² - R²)⁺ ≤ (27/256) y⁸/R⁶. In that fraction, a variance counts as at least `floor` times the
    largest variance.
    """
    scale = np.abs(td_errors).max() or 1.0
    variances, *_, eighth_moments = compute_central_moments(chain, td_errors / scale, 8)
    floored_variances = np.maximum(variances, max(floor * variances.max(), 1e-300))
    # Jensen's inequality bounds from below an eighth moment that rounding has made too small.
    ratios = np.maximum(eighth_moments, variances**4) / floored_variances
    return variances * scale**2, scale * (27 / 256 * ratios) ** (1 / 6)


def compute_invariant_range(chain: Chain) -> tuple[float, float]:
    """Return the narrowest interval that every backup maps into itself; at γ = 1 maybe infinite."""
    terminal_rewards = chain.rewards[chain.terminated]
    step_rewards = chain.rewards[~chain.terminated]
    low = float(terminal_rewards.min(initial=np.inf))
    high = float(terminal_rewards.max(initial=-np.inf))
    if step_rewards.size and chain.gamma < 1:
        low = min(low, float(step_rewards.min() / (1 - chain.gamma)))
        high = max(high, float(step_rewards.max() / (1 - chain.gamma)))
    elif step_rewards.size:
        low = -math.inf if step_rewards.min() < 0 else low if terminal_rewards.size else 0.0
        high = math.inf if step_rewards.max() > 0 else high if terminal_rewards.size else 0.0
    return low, high


def back_up_ranges(chain: Chain, lows: Floats, highs: Floats) -> tuple[Floats, Floats]:
    """Return each row's minimum and maximum return, given those (S,) of the next states."""
    starts = chain.offsets[:-1]
    return (
        np.minimum.reduceat(chain.compute_returns(lows), starts),
        np.maximum.reduceat(chain.compute_returns(highs), starts),
    )
