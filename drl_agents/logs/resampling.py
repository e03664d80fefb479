"""The resampling units of a log, and their bootstrap weights."""

from dataclasses import dataclass

import numpy as np

from drl_agents.estimation.bootstrap import MAX_UNITS, BootstrapConfig, resample_counts
from drl_agents.estimation.empirical_model import encode_outcomes
from drl_agents.estimation.reward_histogram import RewardHistogram, find_nearest_entries
from drl_agents.logs.model import LogModel
from drl_agents.logs.termination import NEGLIGIBLE_DISCOUNT
from drl_agents.logs.transitions import LoggedTransitions
from drl_agents.numerics.parallel import apply_in_chunks
from drl_agents.numerics.sparse import expand_row_indices
from drl_envs.arrays import Bools, Floats, Ints

# Fewer units give a poor estimate of their variance, and so no interval.
MIN_UNITS = 10
BLOCK_COUNT = 50


def is_few_long_runs(log: LoggedTransitions, gamma: float) -> bool:
    """Return whether the log has few episodes, whose returns omit much of what it observed."""
    lengths = np.diff(np.flatnonzero(log.is_last), prepend=-1)
    is_long = log.truncated.any() or gamma ** lengths.mean() < NEGLIGIBLE_DISCOUNT
    return bool(lengths.size < MIN_UNITS and is_long and log.pairs.size > lengths.size)


def split_segments(log: LoggedTransitions, gamma: float) -> Ints:
    """Return each row's independent segment: its episode, or its block of a few long runs."""
    if not is_few_long_runs(log, gamma):
        return log.episodes
    row_count = log.pairs.size
    return np.arange(row_count) * min(BLOCK_COUNT, row_count) // row_count


def count_segments_by_state(model: LogModel) -> Ints:
    """Return the number of segments that have a row in each state, (S,)."""
    n_states = len(model.visits)
    keys = np.unique(split_segments(model.log, model.gamma) * n_states + model.log.states)
    return np.bincount(keys % n_states, minlength=n_states)


@dataclass(frozen=True)
class LogResampler:
    """The `weights` (replicates, units), minus 1, that all the policies of one report share.

    Segments are assigned to the units round-robin.
    """

    row_units: Ints
    episode_units: Ints
    weights: Floats
    config: BootstrapConfig
    rng: np.random.Generator

    @classmethod
    def from_model(cls, model: LogModel, config: BootstrapConfig) -> LogResampler:
        rng = np.random.default_rng(config.seed)
        row_units = split_segments(model.log, model.gamma) % MAX_UNITS
        weights = rng.standard_exponential((config.replicate_count, row_units.max() + 1)) - 1
        return cls(row_units, row_units[model.log.is_first], weights, config, rng)

    @property
    def unit_count(self) -> int:
        return int(self.weights.shape[1])

    def resample_episodes(self, influences: Floats) -> Floats:
        """Return changes (replicates, k) from the `influences` (k, episodes) of the weights."""
        return self._resample_units(self.episode_units, influences)

    def resample_outcomes(self, model: LogModel, influences: Floats) -> Floats:
        """Return changes (replicates, k), given derivatives (k, outcomes) by log probability."""
        mdp, log = model.mdp, model.log
        outcome_pairs = expand_row_indices(mdp.offsets)
        keys = encode_outcomes(mdp.n_states, outcome_pairs, mdp.next_states, mdp.terminated)
        histogram = RewardHistogram(keys, mdp.rewards, mdp.probabilities)

        def find_outcomes(pairs: Ints, states: Ints, terminated: Bools, rewards: Floats) -> Ints:
            row_keys = encode_outcomes(mdp.n_states, pairs, states, terminated)
            return find_nearest_entries(histogram, row_keys, rewards)

        # An imputed next state is not an observation, so its row takes the weights of its donors.
        is_observed = log.next_states >= 0
        columns = log.pairs, log.next_states, log.terminated, log.rewards
        outcomes = apply_in_chunks(find_outcomes, *columns)[is_observed]
        row_counts = np.bincount(outcomes, minlength=keys.size)
        row_influences = (influences / np.maximum(row_counts, 1))[:, outcomes]
        changes = self._resample_units(self.row_units[is_observed], row_influences)
        other_counts = mdp.probabilities * model.visits.ravel()[outcome_pairs] * (row_counts == 0)
        return changes + resample_counts(influences, other_counts, len(changes), self.rng)

    def _resample_units(self, units: Ints, influences: Floats) -> Floats:
        sums = np.array([np.bincount(units, each, self.unit_count) for each in influences])
        return np.asarray(self.weights @ sums.T)
