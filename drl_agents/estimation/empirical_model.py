"""The empirical model: outcome counts for every state-action pair."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drl_agents.estimation.reward_histogram import (
    RewardHistogram,
    bin_samples,
    coarsen_histogram,
    count_samples,
    has_continuous_rewards,
    merge_histograms,
)
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import (
    check_count,
    check_finite,
    check_flags,
    check_indices,
    check_model_size,
    check_numbers,
    format_first_index,
)
from drl_envs.mdp import FiniteMDP

# Samples are buffered up to `BUFFER_SIZE`, and sorted in chunks that fit the CPU cache.
BUFFER_SIZE = 2**16
CHUNK_SIZE = 2**19


class CountedOutcomes(NamedTuple):
    """The distinct observed outcomes, sorted by pair, next state, terminated and reward.

    The field names are keys of the saved format of tabular agents.
    """

    pairs: Ints
    next_states: Ints
    rewards: Floats
    terminated: Bools
    counts: Floats


class CountedModel:
    """Counts of (next state, reward, terminated) for every pair, ``state * n_actions + action``.

    Rewards are stored exactly while there are at most 1,024 distinct rewards or at most 32,768
    distinct outcomes. Beyond both limits, adjacent rewards of one (pair, next state, terminated)
    are merged into their mean, in 48 to 256 bins. Means stay exact and memory stays bounded.

    Parameters
    ----------
    n_states, n_actions : int
        The numbers of states S and actions A.
    exact : bool, default False
        Never merge rewards. This suits samples from a finite model.

    Attributes
    ----------
    starts : ndarray, shape (S,)
        The number of episodes that started in each state.
    visits : ndarray, shape (S, A)
        The number of transitions from each pair.

    Examples
    --------
    >>> model = CountedModel(n_states=1, n_actions=1)
    >>> model.add([0, 0], [0, 0], [1.0, 5.0], [True, True], counts=[3, 1])
    >>> model.to_mdp().probabilities.tolist()
    [0.75, 0.25]
    """

    def __init__(self, n_states: int, n_actions: int, exact: bool = False) -> None:
        self._is_exact = exact
        self.n_states = check_count("n_states", n_states)
        self.n_actions = check_count("n_actions", n_actions)
        check_model_size(f"a model of {n_states:,} × {n_actions:,} pairs", n_states * n_actions)
        self.starts: Floats = np.zeros(self.n_states)
        self._visits: Floats = np.zeros(self.n_states * self.n_actions)
        self._histogram = RewardHistogram(np.empty(0, np.int64), np.empty(0), np.empty(0))
        self._buffered_samples: list[tuple[Ints, Floats]] = []
        self._buffered_histograms: list[RewardHistogram] = []
        self._buffered_count = 0
        self._is_continuous = False

    def add(
        self,
        pairs: ArrayLike,
        next_states: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        counts: ArrayLike | None = None,
    ) -> None:
        """Count a batch of transitions.

        Parameters
        ----------
        pairs, next_states, rewards, terminated : array_like
            One entry per transition, all of the same shape.
        counts : array_like, optional
            The non-negative weight of each transition; 1 by default.

        Raises
        ------
        ValueError
            If a shape or a value is invalid. The model is then unchanged.
        """
        pairs = check_indices("pairs", pairs, self._visits.size)
        next_states = check_numbers("next_states", next_states, pairs.shape)
        keys = encode_outcomes(
            self.n_states,
            pairs,
            check_indices("next_states", next_states, self.n_states),
            check_flags("terminated", terminated, pairs.shape),
        ).ravel()
        rewards = check_finite("rewards", check_numbers("rewards", rewards, pairs.shape)).ravel()
        if counts is not None:
            weights = _check_counts("counts", counts, pairs.shape).ravel()
            nonzero = weights > 0
            np.add.at(self._visits, pairs.ravel(), weights)
            self._add_histogram(RewardHistogram(keys[nonzero], rewards[nonzero], weights[nonzero]))
            return
        np.add.at(self._visits, pairs.ravel(), 1.0)
        start, chunk_size = 0, BUFFER_SIZE
        while start < keys.size:
            if self._is_continuous and keys.size - start >= CHUNK_SIZE:
                self._add_histogram(bin_samples(keys[start:], rewards[start:]))
                self._flush_buffers()
                return
            chunk = slice(start, start + chunk_size)
            self._buffered_samples.append((keys[chunk], rewards[chunk].copy()))
            self._record_buffered_entries(keys[chunk].size)
            start, chunk_size = chunk.stop, CHUNK_SIZE

    def add_starts(self, states: ArrayLike) -> None:
        """Count the initial `states` of episodes."""
        np.add.at(self.starts, check_indices("states", states, self.n_states), 1.0)

    @property
    def visits(self) -> Floats:
        """The count of each pair, (S, A): a read-only view that reflects later updates."""
        view = self._visits.reshape(self.n_states, self.n_actions)
        view.flags.writeable = False
        return view

    def get_outcomes(self) -> CountedOutcomes:
        """Return a copy of the distinct outcomes and their counts."""
        self._flush_buffers()
        keys, rewards, counts = self._histogram
        pairs, next_states, terminated = decode_outcomes(self.n_states, keys)
        return CountedOutcomes(pairs, next_states, rewards.copy(), terminated, counts.copy())

    def list_seen_states(self) -> Ints:
        """Return the states that have a visit, start an episode or continue one; else state 0."""
        self._flush_buffers()
        pairs, next_states, terminated = decode_outcomes(self.n_states, self._histogram.keys)
        is_seen = self.starts > 0
        is_seen[pairs // self.n_actions] = is_seen[next_states[~terminated]] = True
        return np.flatnonzero(is_seen) if is_seen.any() else np.zeros(1, np.intp)

    def to_mdp(
        self,
        *,
        gamma: float | None = None,
        action_mask: ArrayLike | None = None,
        unknown_return: ArrayLike = 0.0,
        states: Ints | None = None,
    ) -> FiniteMDP:
        """Return the MDP whose probabilities are the empirical frequencies.

        Parameters
        ----------
        gamma : float, optional
            The discount of the MDP.
        action_mask : array_like of bool, shape (S, A), optional
            A pair is allowed if it was visited and this mask allows it. An unvisited pair is
            allowed only in a state with no other allowed action. A fixed policy may take any
            visited pair.
        unknown_return : float or array_like of shape (S,), default 0.0
            The reward of an unvisited pair, which terminates the episode.
        states : ndarray of int, optional
            The result of `list_seen_states`, to model only those, reindexed from 0.

        Returns
        -------
        FiniteMDP
            Its initial distribution is that of `starts`, or state 0 if no start was counted.
        """
        shape = (self.n_states, self.n_actions)
        requested_mask = np.ones(shape, np.bool_)
        if action_mask is not None:
            requested_mask = check_flags("action_mask", action_mask, shape)
        unknown_returns = check_numbers("unknown_return", unknown_return, (), shape[:1])
        unknown_returns = np.broadcast_to(
            check_finite("unknown_return", unknown_returns), shape[:1]
        )
        pairs, next_states, rewards, terminated, counts = self.get_outcomes()
        probabilities = counts / self._visits[pairs]
        rows = slice(None) if states is None else states
        if states is not None:
            sources, actions = np.divmod(pairs, self.n_actions)
            pairs = states.searchsorted(sources) * self.n_actions + actions
            next_states = states.searchsorted(next_states) * ~terminated
        is_visited, requested_mask, starts = (
            self.visits[rows] > 0,
            requested_mask[rows],
            self.starts[rows],
        )
        allowed = requested_mask & is_visited
        has_no_action = ~allowed.any(axis=1)
        allowed[has_no_action] = requested_mask[has_no_action]

        unvisited = np.flatnonzero(~is_visited)
        owners = unvisited // self.n_actions
        return FiniteMDP(
            *allowed.shape,
            np.concatenate((pairs, unvisited)),
            np.concatenate((probabilities, np.ones(owners.size))),
            np.concatenate((next_states, owners)),
            np.concatenate((rewards, unknown_returns[rows][owners])),
            np.concatenate((terminated, np.ones(owners.size, np.bool_))),
            initial_distribution=starts / starts.sum() if starts.any() else None,
            action_mask=allowed,
            policy_mask=is_visited,
            gamma=gamma,
        )

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the fields of `CountedOutcomes` and `starts`, for `from_arrays`."""
        return {**self.get_outcomes()._asdict(), "starts": self.starts.copy()}

    @classmethod
    def from_arrays(
        cls, n_states: int, n_actions: int, state: Mapping[str, ArrayLike], exact: bool = False
    ) -> CountedModel:
        """Rebuild a model from `state`, the result of `export_arrays`.

        Raises
        ------
        ValueError
            If an array is missing or invalid.
        """
        if missing := [name for name in (*CountedOutcomes._fields, "starts") if name not in state]:
            raise ValueError(f"the empirical model's state is missing the arrays {missing}")
        model = cls(n_states, n_actions, exact)
        model.add(*(state[name] for name in CountedOutcomes._fields))
        model.starts += _check_counts("starts", state["starts"], model.starts.shape)
        return model

    def _add_histogram(self, histogram: RewardHistogram) -> None:
        self._buffered_histograms.append(histogram)
        self._record_buffered_entries(histogram.keys.size)

    def _record_buffered_entries(self, entry_count: int) -> None:
        self._buffered_count += entry_count
        # A flush sorts the whole histogram too, so the threshold grows with its size.
        if self._buffered_count >= max(BUFFER_SIZE, 3 * self._histogram.keys.size):
            self._flush_buffers()

    def _flush_buffers(self) -> None:
        histograms = [self._histogram, *self._buffered_histograms]
        if self._buffered_samples:
            keys, rewards = map(np.concatenate, zip(*self._buffered_samples, strict=True))
            histograms.append(count_samples(keys, rewards))
        if len(histograms) > 1:
            merged = merge_histograms(histograms)
            if not (self._is_continuous or self._is_exact):
                self._is_continuous = has_continuous_rewards(merged)
            self._histogram = coarsen_histogram(merged) if self._is_continuous else merged
        self._buffered_samples, self._buffered_histograms, self._buffered_count = [], [], 0


def encode_outcomes(n_states: int, pairs: Ints, next_states: Ints, terminated: Bools) -> Ints:
    """Return an integer key for each (pair, next state, terminated), in lexicographic order."""
    keys = pairs.astype(np.int64)
    keys *= n_states
    keys += next_states
    keys *= 2
    keys += terminated
    return keys


def decode_outcomes(n_states: int, keys: Ints) -> tuple[Ints, Ints, Bools]:
    """Return the pairs, next states and termination flags of keys from `encode_outcomes`."""
    pairs, next_states = np.divmod(keys >> 1, n_states)
    return pairs, next_states, keys & 1 == 1


def _check_counts(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Floats:
    counts = check_finite(name, check_numbers(name, values, shape))
    if (negative := counts < 0).any():
        raise ValueError(
            f"{format_first_index(name, negative)} is negative: {counts[negative][0]:g}"
        )
    return counts
