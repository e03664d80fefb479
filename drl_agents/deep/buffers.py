"""The replay buffer of the deep agents, and the batches that an update takes."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import PyTorchObs, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from drl_agents.deep.device_storage import DeviceArray
from drl_envs.arrays import Ints
from drl_envs.checks import check_count

type Observation = np.ndarray | dict[str, np.ndarray]


class Context(NamedTuple):
    """What an action depends on beside the observation. An unused field is None."""

    inputs: Tensor | None = None  # (B, K): the scaled budget and step.
    budgets: Tensor | None = None  # (B, 1)
    tie_weights: Tensor | None = None  # (B, 1): the weight of the mean beside the utility.
    action_masks: Tensor | None = None  # (B, A)

    def append_to(self, features: Tensor) -> Tensor:
        """Return a network's input: (B, F) gives (B, F + K)."""
        return features if self.inputs is None else torch.cat([features, self.inputs], dim=1)


class Batch(NamedTuple):
    """B transitions of up to n steps each."""

    observations: PyTorchObs
    actions: Tensor
    next_observations: PyTorchObs
    rewards: Tensor  # (B, 1), or (B, D) for vector rewards: the discounted sum.
    discounts: Tensor  # (B, 1): γⁿ, or 0 after termination.
    context: Context = Context()
    next_context: Context = Context()
    weights: Tensor | None = None  # (B,): importance weights.


class TransitionBuffer(ReplayBuffer):
    """SB3's replay buffer, with n-step returns for every observation space and extra columns.

    Arrays have SB3's names and shapes, (steps, envs, ...). The index of a transition is
    ``position * n_envs + env_index``. A subclass changes the sampling distribution by overriding
    `sample_indices` and `update_priorities`.

    Parameters
    ----------
    buffer_size, observation_space, action_space, device, n_envs, handle_timeout_termination
        As in SB3's `ReplayBuffer`.
    optimize_memory_usage : bool, default False
        Must be False.
    n_steps : int, default 1
        The maximum number of steps in a sampled transition.
    gamma : float, default 0.99
        The discount of their rewards.
    reward_size : int, default 1
        The number D of components of a reward.
    store_on_device : bool, default False
        Whether to keep a copy of the observations on `device`, so that each is uploaded once. It is
        not used under `VecNormalize`.
    """

    observations: Any
    next_observations: Any
    # The fraction of the current `learn` call that remains. The agent sets it.
    progress_remaining = 1.0

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        reward_size: int = 1,
        store_on_device: bool = False,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(f"{type(self).__name__} does not support optimize_memory_usage=True")
        row_count = max(check_count("buffer_size", buffer_size) // n_envs, 1)
        BaseBuffer.__init__(self, row_count, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = check_count("n_steps", n_steps), gamma
        self.observations = self._allocate_observations()
        self.next_observations = self._allocate_observations()
        self.actions = self._allocate(self._maybe_cast_dtype(action_space.dtype), self.action_dim)
        self.rewards = self._allocate(np.float32, *(reward_size,) * (reward_size > 1))
        self.dones, self.timeouts = self._allocate(np.float32), self._allocate(np.float32)
        self.columns: dict[str, np.ndarray] = {}
        self._added_count, self._store_on_device = 0, store_on_device

    def annotate(self, name: str, values: np.ndarray, default: float = 0) -> None:
        """Store `values` (n_envs, ...) in a column, for the transitions that are added next.

        Parameters
        ----------
        name : str
            The key in `columns`.
        values : ndarray
            One entry for each env.
        default : float, default 0
            The entry of earlier transitions, if the column is new.
        """
        if name not in self.columns:
            self.columns[name] = self._allocate(values.dtype, *values.shape[1:])
            self.columns[name][: self.size()] = default
        self.columns[name][self.pos] = values

    def add(
        self,
        obs: Observation,
        next_obs: Observation,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        position = self.pos
        _write_row(self.observations, position, obs)
        _write_row(self.next_observations, position, next_obs)
        _write_row(self.actions, position, action)
        _write_row(self.rewards, position, reward)
        self.dones[position] = done
        if self.handle_timeout_termination:
            self.timeouts[position] = [info.get("TimeLimit.truncated", False) for info in infos]
        self.pos = (position + 1) % self.buffer_size
        self.full |= self.pos == 0
        self._added_count += 1

    def reset(self) -> None:
        super().reset()
        self._added_count = 0
        vars(self).pop("_device_arrays", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_device_arrays"}

    def sample_indices(self, batch_size: int) -> tuple[Ints, NDArray[np.float32] | None]:
        """Draw transitions uniformly, from the global generator that SB3 seeds.

        Parameters
        ----------
        batch_size : int
            The number B of transitions.

        Returns
        -------
        indices : ndarray of int, shape (B,)
        weights : ndarray of float32, shape (B,), or None
            The importance weights; None if they are all 1.
        """
        uniforms = np.random.random(batch_size)  # noqa: NPY002
        return (uniforms * (self.size() * self.n_envs)).astype(np.intp), None

    def update_priorities(self, indices: Ints, losses: Tensor) -> None:
        """Receive the losses of an update. Uniform sampling ignores them.

        Parameters
        ----------
        indices : ndarray of int, shape (B,)
            The transitions, from `sample_indices`.
        losses : Tensor, shape (B,)
            Their losses, before the importance weights.
        """

    def gather_batch(self, indices: Ints, env: VecNormalize | None = None) -> tuple[Batch, Ints]:
        """Return the transitions that start at `indices`, and the indices of their last steps.

        Parameters
        ----------
        indices : ndarray of int, shape (B,)
            The first steps.
        env : VecNormalize, optional
            Normalises the observations and rewards.
        """
        last_indices, rewards, discounts = self.sum_rewards(indices, env)
        is_live = 1 - self.dones.take(last_indices) * (1 - self.timeouts.take(last_indices))
        batch = Batch(
            self._gather_observations(self.observations, indices, env),
            self.to_torch(take_rows(self.actions, indices)),
            self._gather_observations(self.next_observations, last_indices, env),
            self.to_torch(rewards.reshape(indices.size, -1)),
            self.to_torch((discounts * is_live)[:, None]),
        )
        return batch, last_indices

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        batch, last_indices = self.gather_batch(self.sample_indices(batch_size)[0], env)
        dones = self.dones.take(last_indices) * (1 - self.timeouts.take(last_indices))
        fields: Any = (*batch[:3], self.to_torch(dones[:, None]), batch.rewards, batch.discounts)
        return ReplayBufferSamples(*fields)

    def to_torch(self, array: np.ndarray, copy: bool = True) -> Tensor:
        # Every caller passes a new array.
        return convert_to_tensor(array, self.device)

    def end_episodes(self) -> None:
        """Truncate the latest transitions, because the envs are reset before the next ones."""
        if self.size():
            self.timeouts[self.pos - 1, self.dones[self.pos - 1] == 0] = 1
            self.dones[self.pos - 1] = 1

    def sum_rewards(self, indices: Ints, env: VecNormalize | None = None) -> tuple[Ints, Any, Any]:
        """Return the last index, the discounted reward and γⁿ of each n-step transition.

        One ends with its episode, at the newest step, and before an action that the column
        "is_random" marks, so that its return is the greedy policy's (Watkins 1989).

        Parameters
        ----------
        indices : ndarray of int, shape (B,)
            The first steps.
        env : VecNormalize, optional
            Normalises the rewards.
        """
        if self.n_steps == 1:
            return (
                indices,
                self._normalize_reward(take_rows(self.rewards, indices), env),
                self.gamma,
            )
        offsets = np.arange(self.n_steps)
        steps = (indices + self.n_envs * offsets[:, None]) % self.dones.size
        is_newest = steps // self.n_envs == (self.pos - 1) % self.buffer_size
        is_last = (self.dones.take(steps) > 0) | is_newest
        if (is_random := self.columns.get("is_random")) is not None:
            is_last[:-1] |= is_random.take(steps[1:])
        is_last[-1] = True
        last_offsets = is_last.argmax(axis=0)
        powers = (self.gamma**offsets).astype(np.float32)
        rewards = self._normalize_reward(take_rows(self.rewards, steps), env)
        weights = powers[:, None] * (offsets[:, None] <= last_offsets)
        return (
            (indices + self.n_envs * last_offsets) % self.dones.size,
            np.einsum("nb,nb...->b...", weights, rewards),
            powers[last_offsets] * self.gamma,
        )

    def _allocate(self, dtype: Any, *shape: int) -> np.ndarray:
        return np.zeros((self.buffer_size, self.n_envs, *shape), dtype)

    def _allocate_observations(self) -> Observation:
        space, shape = self.observation_space, self.obs_shape
        if isinstance(space, spaces.Dict):
            assert isinstance(shape, dict)
            return {key: self._allocate(space[key].dtype, *shape[key]) for key in shape}
        return self._allocate(space.dtype, *shape)

    @cached_property
    def _device_arrays(self) -> dict[int, DeviceArray]:
        """The copies of the observations on the device, by the id of their array."""
        return {}

    def _gather_observations(
        self, source: Observation, indices: Ints, env: VecNormalize | None
    ) -> PyTorchObs:
        if env is None:
            if isinstance(source, dict):
                return {key: self._gather_rows(array, indices) for key, array in source.items()}
            return self._gather_rows(source, indices)
        rows: Observation = (
            {key: take_rows(array, indices) for key, array in source.items()}
            if isinstance(source, dict)
            else take_rows(source, indices)
        )
        return convert_observations(env.normalize_obs(rows), self.device)

    def _gather_rows(self, array: np.ndarray, indices: Ints) -> Tensor:
        if not self._store_on_device:
            return self.to_torch(take_rows(array, indices))
        if id(array) not in self._device_arrays:
            self._device_arrays[id(array)] = DeviceArray(array, self.device)
        return self._device_arrays[id(array)].take_rows(self.to_torch(indices), self._added_count)


def take_rows(column: np.ndarray, indices: Ints) -> np.ndarray:
    """Return the entries of the transitions `indices` in an array (steps, envs, ...)."""
    rows: np.ndarray = column.reshape(-1, *column.shape[2:]).take(indices, axis=0)
    return rows


def convert_to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`. On the CPU the two share memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=device.type == "cuda")


def convert_observations(observations: Observation, device: torch.device) -> PyTorchObs:
    """Return a batch of observations on `device`."""
    if isinstance(observations, dict):
        return {key: convert_to_tensor(array, device) for key, array in observations.items()}
    return convert_to_tensor(observations, device)


def _write_row(column: Any, position: int, values: Any) -> None:
    if isinstance(column, dict):
        for key, array in column.items():
            _write_row(array, position, values[key])
    else:
        column[position] = np.asarray(values).reshape(column.shape[1:])
