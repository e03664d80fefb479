"""Prioritised replay: a sum tree, and the buffer that samples from it."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from stable_baselines3.common.type_aliases import ReplayBufferSamples, Schedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from drl_agents.deep.buffers import TransitionBuffer
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_finite, check_indices, check_number

# Each level costs a fixed number of NumPy calls, so a wide tree is faster than a binary one.
FAN_OUT = 16
LARGEST_BELOW_ONE = np.nextafter(1, 0)


class SumTree:
    """Non-negative leaves and their partial sums. Each operation takes a batch of leaves."""

    def __init__(self, leaf_count: int) -> None:
        # From the leaves up. Entry i of a level, in flat order, is the sum of row i of the last.
        self._levels = [np.zeros((-(-leaf_count // FAN_OUT), FAN_OUT))]
        while (row_count := len(self._levels[-1])) > 1:
            self._levels.append(np.zeros((-(-row_count // FAN_OUT), FAN_OUT)))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def get_leaves(self, indices: Ints) -> Floats:
        return self._levels[0].take(indices)

    def set_leaves(self, indices: Ints, values: Floats | float) -> None:
        """Set the leaves. Their ancestors are summed anew, so rounding errors do not accumulate."""
        for level in self._levels:
            level.put(indices, values)
            indices = indices // FAN_OUT
            values = level.take(indices, axis=0).sum(axis=1)

    def find_leaves(self, fractions: Floats) -> Ints:
        """Return the positive leaf at each fraction, in [0, 1], of the cumulative sum."""
        rows, nodes = np.arange(fractions.size), np.zeros(fractions.size, np.intp)
        for level in reversed(self._levels):
            children = level.take(nodes, axis=0)
            ends = children.cumsum(axis=1)
            offsets = fractions.clip(0, LARGEST_BELOW_ONE) * ends[:, -1]
            columns = (ends > offsets[:, None]).argmax(axis=1)
            fractions = 1 - (ends[rows, columns] - offsets) / children[rows, columns]
            nodes = nodes * FAN_OUT + columns
        return nodes


class PrioritizedReplayBuffer(TransitionBuffer):
    """A replay buffer that samples transitions with a high loss more often.

    Pass the class as `replay_buffer_class` to any agent of `drl_agents.deep`, and its options as
    `replay_buffer_kwargs`. Of N transitions, the one whose latest loss was ℓᵢ has the probability

        P(i) = (1 - ε) ℓᵢ^α / Σⱼ ℓⱼ^α + ε / N,

    and its loss is weighted by (N P(i))^-β. A new transition gets the highest loss of the latest
    batch. No constant is in units of the loss, so the scale of the rewards does not matter.

    Parameters
    ----------
    *args, **kwargs
        The arguments of SB3's `ReplayBuffer`, `n_steps` and `gamma`. The agent passes them.
    alpha : float, default 0.6
        The exponent α ≥ 0 of the losses; 0 is uniform sampling.
    beta : float or callable, default 1
        The exponent β of the importance weights, in [0, 1], or a function of the remaining
        progress, as for `learning_rate`. Below 1, rare outcomes are learnt as too probable.
    uniform_fraction : float, default 0.1
        The fraction ε, in (0, 1], of uniform draws. No weight exceeds 1 / ε.

    Raises
    ------
    ValueError
        If an option is out of range.

    References
    ----------
    Schaul, Quan, Antonoglou and Silver, 2016.

    Examples
    --------
    >>> from drl_agents.deep import C51
    >>> options = {"replay_buffer_class": PrioritizedReplayBuffer, "learning_starts": 100}
    >>> model = C51("MlpPolicy", "CartPole-v1", replay_buffer_kwargs={"alpha": 0.5}, **options)
    >>> indices, weights = model.learn(10).replay_buffer.sample_indices(3)
    >>> weights.tolist()
    [1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        *args: Any,
        alpha: float = 0.6,
        beta: float | Schedule = 1.0,
        uniform_fraction: float = 0.1,
        **kwargs: Any,
    ) -> None:
        self.alpha = check_number("alpha", alpha, low=0)
        self.beta = beta
        self.uniform_fraction = check_number("uniform_fraction", uniform_fraction, 0, 1, "(]")
        self._compute_beta()
        super().__init__(*args, **kwargs)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._tree = SumTree(self.buffer_size * self.n_envs)
        # None until the first update shows the scale of the losses.
        self._new_priority: float | None = None

    def add(self, *args: Any, **kwargs: Any) -> None:
        indices = self.pos * self.n_envs + np.arange(self.n_envs)
        super().add(*args, **kwargs)
        if self._new_priority is not None:
            self._tree.set_leaves(indices, self._new_priority)

    def sample_indices(self, batch_size: int) -> tuple[Ints, NDArray[np.float32]]:
        """Draw one transition from each of `batch_size` strata of equal probability.

        Parameters
        ----------
        batch_size : int
            The number B of transitions.

        Returns
        -------
        indices : ndarray of int, shape (B,)
        weights : ndarray of float32, shape (B,)
            The importance weights.
        """
        indices, _ = super().sample_indices(batch_size)
        if (total := self._tree.total) == 0:
            return indices, np.ones(batch_size, np.float32)
        priority_mass = 1 - self.uniform_fraction
        levels = (np.arange(batch_size) + np.random.random(batch_size)) / batch_size  # noqa: NPY002
        levels = levels[levels < priority_mass]
        indices[: levels.size] = self._tree.find_leaves(levels / priority_mass)
        shares = self._tree.get_leaves(indices) / total
        ratios = priority_mass * self.size() * self.n_envs * shares + self.uniform_fraction
        return indices, (ratios ** -self._compute_beta()).astype(np.float32)

    def update_priorities(self, indices: ArrayLike, losses: Tensor | ArrayLike) -> None:
        """Record the latest losses of some transitions. The agents call this after each update.

        Parameters
        ----------
        indices : array_like of int, shape (B,)
            The transitions, from `sample_indices`.
        losses : Tensor or array_like, shape (B,)
            Their losses, before the importance weights. The sign is ignored.

        Raises
        ------
        ValueError
            If an index is not stored, a loss is not finite, or the shapes differ.
        """
        stored_count = self.size() * self.n_envs
        leaves = check_indices("indices", indices, stored_count)
        values = check_finite("losses", torch.as_tensor(losses).numpy(force=True))
        if leaves.ndim != 1 or values.shape != leaves.shape:
            raise ValueError(
                f"indices and losses must both have shape (B,), not {leaves.shape} and "
                f"{values.shape}"
            )
        priorities = np.abs(values) ** self.alpha
        if self._new_priority is None:
            self._tree.set_leaves(np.arange(stored_count), priorities.max())
        self._new_priority = float(priorities.max())
        self._tree.set_leaves(leaves, priorities)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        if self._new_priority is None:
            warnings.warn(
                "PrioritizedReplayBuffer samples uniformly until update_priorities is called. "
                "The agents of drl_agents.deep call it; SB3's own algorithms do not",
                stacklevel=2,
            )
        return super().sample(batch_size, env)

    def _compute_beta(self) -> float:
        beta = self.beta(self.progress_remaining) if callable(self.beta) else self.beta
        return check_number("beta", beta, 0, 1)
