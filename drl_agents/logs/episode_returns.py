"""The returns of a log's episodes. The model completes those that were truncated."""

from dataclasses import dataclass

import numpy as np

from drl_agents.estimation.reward_histogram import RewardHistogram, find_nearest_entries
from drl_agents.logs.model import LogModel
from drl_envs.arrays import Floats, Ints

# The truncated episodes are completed about this many times in total, and each at least once.
COMPLETION_COUNT = 10_000


@dataclass(frozen=True)
class EpisodeReturns:
    """Samples of each episode's return: one if it terminated, and otherwise several.

    Attributes
    ----------
    returns, episodes, shares : ndarray, shape (samples,)
        Each sample, its episode, and its probability in that episode. The first samples are one
        for each episode, in order.
    means : ndarray, shape (episodes,)
        The exact mean of each episode's samples.
    discounts, states : ndarray, shape (episodes,)
        The discount and the state at which the model continues; the discount is 0 if it does not.
    """

    returns: Floats
    episodes: Ints
    shares: Floats
    means: Floats
    discounts: Floats
    states: Ints

    def average_by_episode(self, values: Floats) -> Floats:
        """Return each episode's mean, (k, episodes), of `values` (k, samples)."""
        return np.array([np.bincount(self.episodes, each * self.shares) for each in values])


def complete_returns(model: LogModel) -> EpisodeReturns:
    """Sum each episode's discounted rewards, and simulate the logged policy after truncations."""
    log, gamma, steps = model.log, model.gamma, model.log.steps
    rng, last_rows = np.random.default_rng(0), np.flatnonzero(log.is_last)
    sums = np.add.reduceat(gamma**steps * log.rewards, np.flatnonzero(log.is_first))
    discounts = gamma ** (steps[last_rows] + 1.0) * ~log.terminated[last_rows]
    states, episodes = log.next_states[last_rows].astype(np.intp), np.arange(sums.size)
    if (is_missing := states < 0).any():
        states[is_missing] = _impute_states(model, last_rows[is_missing], rng)
        sums += np.where(states < 0, discounts * model.counts.unknown_return, 0)
        discounts, states = discounts * (states >= 0), states.clip(0)
    truncated = np.flatnonzero(discounts)
    if not truncated.size:
        return EpisodeReturns(sums, episodes, np.ones(sums.size), sums, discounts, states)
    episodes = np.append(episodes, truncated.repeat(COMPLETION_COUNT // truncated.size))
    completions = model.logged.sample_returns(states[episodes], discounts[episodes], rng)
    shares, means = (
        1 / np.bincount(episodes)[episodes],
        sums + discounts * model.logged.values[states],
    )
    return EpisodeReturns(sums[episodes] + completions, episodes, shares, means, discounts, states)


def differentiate_completions(model: LogModel, sample: EpisodeReturns, values: Floats) -> Floats:
    """Return the derivatives (3, outcomes), by log probability, of the means of `values`.

    `values` (3, samples) are functions of the returns, of which the first is the return itself.
    The others are regressed on the first two powers of the completion, whose means are known.
    """
    logged, episodes = model.logged, sample.episodes
    n_states, stds = len(logged.policy), np.sqrt(logged.variances)
    scales = (sample.discounts * stds[sample.states])[episodes]
    is_random = scales > 1e-9 * np.abs(sample.returns)
    deviations = (sample.returns - sample.means[episodes])[is_random] / scales[is_random]
    # The episode's own mean of a function would absorb the slopes if it has few samples.
    targets = values[1:, is_random] - values[1:, is_random].sum(axis=1, keepdims=True) / max(
        deviations.size, 1
    )
    powers = np.column_stack((deviations, deviations**2 - 1))
    linear, quadratic = np.linalg.lstsq(powers, targets.T, rcond=1e-6)[0]

    def sum_by_state(weights: Floats) -> Floats:
        return np.bincount(sample.states, weights, n_states) / sample.means.size

    masses = sum_by_state(is_random[: sample.means.size] * 1.0)
    inverse_stds = np.divide(1, stds, out=np.zeros(n_states), where=masses > 0)
    mean_weights = np.vstack(
        (sum_by_state(sample.discounts), np.outer(linear, masses * inverse_stds))
    )
    variance_weights = np.outer([0, *quadratic], masses * inverse_stds**2)
    outcomes, _ = logged.differentiate_moments(mean_weights, variance_weights)
    influences: Floats = outcomes * logged.outcome_weights
    return influences


def _impute_states(model: LogModel, rows: Ints, rng: np.random.Generator) -> Ints:
    """Draw next states for `rows`, from their pairs' outcomes with the nearest reward; else -1."""
    pairs = model.logged.pairs
    donors = np.flatnonzero(~pairs.terminated)
    if not donors.size:
        return np.full(rows.size, -1)
    keys = pairs.sources[donors] + 1j * pairs.rewards[donors]
    order = np.argsort(keys)
    donors, keys = donors[order], keys[order]
    histogram = RewardHistogram(pairs.sources[donors], keys.imag, pairs.probabilities[donors])
    nearest = find_nearest_entries(histogram, model.log.pairs[rows], model.log.rewards[rows])
    levels = np.append(0, np.cumsum(histogram.counts))
    starts, stops = (keys.searchsorted(keys[nearest], side) for side in ("left", "right"))
    drawn = levels.searchsorted(rng.uniform(levels[starts], levels[stops]), "right") - 1
    states: Ints = pairs.next_states[donors[np.minimum(drawn, stops - 1)]]
    return np.where(nearest < 0, -1, states)
