"""Interval arithmetic for C51's adaptive support, and the return ranges of a replay buffer."""

import math
from typing import NamedTuple, Self

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from drl_envs.arrays import Bools, Floats

# The margin beyond each bound, as a fraction of the width.
PADDING_FRACTION = 0.1
# The minimum margin relative to the bounds' magnitude, so that float32 atoms stay distinct.
MIN_RELATIVE_PADDING = 0.01


class ValueRange(NamedTuple):
    """A closed interval, empty by default. ``|`` is the convex hull, ``&`` the intersection."""

    low: float = math.inf
    high: float = -math.inf

    @property
    def width(self) -> float:
        return self.high - self.low

    def __or__(self, other: ValueRange) -> ValueRange:
        return ValueRange(min(self.low, other.low), max(self.high, other.high))

    def __and__(self, other: ValueRange) -> ValueRange:
        return ValueRange(max(self.low, other.low), min(self.high, other.high))

    def add_margin(self, margin: float) -> ValueRange:
        """Return the range extended by `margin` on both sides."""
        return ValueRange(self.low - margin, self.high + margin)

    def add_padding(self) -> ValueRange:
        """Return the range extended by the default margin of a support."""
        magnitude = max(-self.low, self.high)
        return self.add_margin(max(PADDING_FRACTION * self.width, MIN_RELATIVE_PADDING * magnitude))

    def bound_sums(self) -> ValueRange:
        """Return the range of all sums of these values: unbounded on each side of 0 they reach."""
        return ValueRange(-math.inf if self.low < 0 else 0, math.inf if self.high > 0 else 0)

    def apply_fixed_bounds(self, v_min: float | None, v_max: float | None) -> ValueRange:
        """Substitute the bounds that are not None, and keep a free bound beyond a fixed one."""
        low, high = self
        if v_min is not None and v_max is not None:
            return ValueRange(v_min, v_max)
        if v_min is not None:
            return ValueRange(v_min, high if high > v_min else v_min + max(self.width, abs(v_min)))
        if v_max is not None:
            return ValueRange(low if low < v_max else v_max - max(self.width, abs(v_max)), v_max)
        return self


class ReplayRewards(NamedTuple):
    """The rewards and episode ends in a replay buffer, newest first, each (steps, envs)."""

    rewards: Floats
    dones: Bools  # Terminated or truncated.
    truncated: Bools

    @classmethod
    def from_buffer(cls, buffer: ReplayBuffer, normalizer: VecNormalize | None) -> Self:
        """Read `buffer`, with the rewards normalised as in training."""
        order = (buffer.pos - 1 - np.arange(buffer.size())) % buffer.buffer_size
        rewards = buffer.rewards[order]
        if normalizer is not None:
            rewards = normalizer.normalize_reward(rewards)
        return cls(rewards.astype(float), buffer.dones[order] > 0, buffer.timeouts[order] > 0)

    def compute_observed_range(self, gamma: float) -> ValueRange:
        """Return the range of the discounted returns from every step.

        A truncated episode is assumed to continue at the mean reward. An unfinished episode is
        excluded, unless its env has finished none.
        """
        bootstrap_value = float(self.rewards.mean()) / (1 - gamma) if gamma < 1 else 0.0
        returns = []
        for env_index, newest_done in enumerate(self.dones.argmax(axis=0)):
            value = bootstrap_value
            steps = zip(*(array[newest_done:, env_index].tolist() for array in self), strict=True)
            for reward, done, truncated in steps:
                value = reward + gamma * (bootstrap_value if truncated else 0 if done else value)
                returns.append(value)
        return ValueRange(min(returns), max(returns))

    def compute_invariant_range(self, gamma: float) -> ValueRange:
        """Return the smallest range that every backup of these steps maps into itself (γ < 1)."""
        terminated = self.dones & ~self.truncated
        fixed_points = np.where(terminated, self.rewards, self.rewards / (1 - gamma))
        return ValueRange(fixed_points.min(), fixed_points.max())
