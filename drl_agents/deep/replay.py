"""The training loop of the deep agents: a replay buffer, and updates towards a Bellman target."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from drl_agents.deep.acceleration import Outputs, RecordedFunction
from drl_agents.deep.buffers import (
    Batch,
    Observation,
    TransitionBuffer,
    convert_to_tensor,
)
from drl_agents.deep.losses import Particles
from drl_agents.deep.observations import check_observation_space
from drl_agents.deep.persistence import PersistentAlgorithm
from drl_agents.deep.updates import (
    ADAM_VARIANTS,
    AdamStep,
    GradientStep,
    LossTerm,
    build_gradient_step,
)
from drl_envs.arrays import Ints
from drl_envs.checks import check_finite

# `TransitionBuffer` replaces these. Models saved by 0.1.0 name them.
SB3_BUFFER_CLASSES = (None, ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
# These refer to the current tensors and device, so they are neither saved nor copied.
RECORDING_ATTRIBUTES = "_gradient_steps", "_recordings"


class ReplayAlgorithm(PersistentAlgorithm, OffPolicyAlgorithm):
    """An off-policy algorithm that fits a return distribution to r + γⁿ Z(s', a').

    A subclass implements the abstract methods, and SB3's `_sample_action`. With `compile`, the
    former are traced, so they must not read a tensor's values or change Python state.
    """

    replay_buffer: ReplayBuffer
    max_grad_norm: float | None = None

    def __init__(self, *args: Any, compile: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(compile, bool):
            raise TypeError(f"compile must be True or False, not {compile!r}")
        self.compile = compile

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if hasattr(env, "observation_space"):
            check_observation_space(env.observation_space)
        return OffPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    @abstractmethod
    def _compute_next_distribution(self, batch: Batch) -> Particles:
        """Return the target network's Z(s', a') for the greedy a', broadcastable to (B, M)."""

    @abstractmethod
    def _get_loss_terms(self) -> list[LossTerm]:
        """Return the steps of an update. The first is the return distribution's."""

    def _update_targets(self) -> None:
        """Hook, called after each update."""

    def _on_update(self, batch: Batch, target: Particles) -> None:
        """Hook, called after each update and outside any graph."""

    def _add_contexts(self, batch: Batch, indices: Ints, last_indices: Ints) -> Batch:
        """Hook that completes a batch, given the buffer's indices of its first and last steps."""
        return batch

    def _on_reset(self) -> None:
        """Hook, called when `learn` has reset the envs."""
        if isinstance(self.replay_buffer, TransitionBuffer):
            self.replay_buffer.end_episodes()

    def _on_learn_start(self) -> None:
        """Hook, called when `learn` starts."""

    def _on_learn_end(self) -> None:
        """Hook, called when `learn` has finished."""

    def _setup_model(self) -> None:
        if self.replay_buffer_class in SB3_BUFFER_CLASSES and not self.optimize_memory_usage:
            self.replay_buffer_class = TransitionBuffer
        n_steps = self.n_steps
        if issubclass(self.replay_buffer_class or ReplayBuffer, TransitionBuffer):
            self.replay_buffer = self._build_buffer(self.observation_space)
            # SB3 warns that any buffer class but its own ignores `n_steps`.
            self.n_steps = 1
        super()._setup_model()
        self.n_steps = n_steps

    def _build_buffer(self, observation_space: spaces.Space[Any], **kwargs: Any) -> ReplayBuffer:
        """Return a `TransitionBuffer` of the class `replay_buffer_class`."""
        assert self.replay_buffer_class is not None
        kwargs |= {"n_steps": self.n_steps, "gamma": self.gamma} | self.replay_buffer_kwargs
        return self.replay_buffer_class(
            self.buffer_size,
            observation_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **kwargs,
        )

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        is_reset = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if is_reset:
            self._on_reset()
        return result

    @cached_property
    def _gradient_steps(self) -> list[GradientStep]:
        return [build_gradient_step(term.optimizer) for term in self._get_loss_terms()]

    @cached_property
    def _recordings(self) -> dict[str, Callable[..., Outputs]]:
        return {}

    def _get_recording(self, method: Callable[..., Outputs]) -> Callable[..., Any]:
        """Return `method`, in compiled form if `compile` is set."""
        if not self.compile:
            return method
        if (name := method.__name__) not in self._recordings:
            if not all(isinstance(step, AdamStep) for step in self._gradient_steps):
                raise ValueError(f"compile=True needs Adam, without any of {ADAM_VARIANTS}")
            self._recordings[name] = RecordedFunction(method)
        return self._recordings[name]

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)
        for name in RECORDING_ATTRIBUTES:
            vars(self).pop(name, None)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *RECORDING_ATTRIBUTES]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in RECORDING_ATTRIBUTES:
            state["attributes"].pop(name, None)
        return state

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        # One NaN in the buffer would propagate to every weight.
        check_finite("the env's reward", reward)
        for component in new_obs.values() if isinstance(new_obs, dict) else [new_obs]:
            if component.dtype.kind == "f":
                check_finite("the env's observation", component)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Update the networks on batches from the replay buffer. `learn` calls this.

        Parameters
        ----------
        gradient_steps : int
            The number of updates.
        batch_size : int, default 100
            The number of transitions per update.
        """
        buffer, terms = self.replay_buffer, self._get_loss_terms()
        update = self._get_recording(self._update)
        self.policy.set_training_mode(True)
        learning_rate = self.lr_schedule(self._current_progress_remaining)
        for term, step in zip(terms, self._gradient_steps, strict=True):
            step.set_learning_rate(term.rate_factor * learning_rate)
        if isinstance(buffer, TransitionBuffer):
            buffer.progress_remaining = self._current_progress_remaining
        mean_losses = []
        for _ in range(gradient_steps):
            batch, indices = self._sample_batch(batch_size)
            values, probabilities, losses, *mean_losses = update(batch)
            if indices is not None:
                assert isinstance(buffer, TransitionBuffer)
                buffer.update_priorities(indices, losses)
            self._on_update(batch, Particles(values, probabilities))
        self._n_updates += gradient_steps
        self.logger.record("train/learning_rate", learning_rate)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for term, loss in zip(terms, mean_losses, strict=False):
            self.logger.record(f"train/{term.name}", loss.item())

    def _sample_batch(self, batch_size: int) -> tuple[Batch, Ints | None]:
        """Return a batch, and its indices if the buffer is a `TransitionBuffer`."""
        buffer, normalizer = self.replay_buffer, self._vec_normalize_env
        if not isinstance(buffer, TransitionBuffer):
            samples = buffer.sample(batch_size, env=normalizer)
            discounts = self.gamma if samples.discounts is None else samples.discounts
            return Batch(*samples[:3], samples.rewards, (1 - samples.dones) * discounts), None
        indices, weights = buffer.sample_indices(batch_size)
        batch, last_indices = buffer.gather_batch(indices, normalizer)
        batch = self._add_contexts(batch, indices, last_indices)
        if weights is not None:
            batch = batch._replace(weights=convert_to_tensor(weights, self.device))
        return batch, indices

    def _compute_target(self, batch: Batch) -> Particles:
        """Return r + γⁿ Z(s', a')."""
        values, probabilities = self._compute_next_distribution(batch)
        return Particles(batch.rewards + batch.discounts * values, probabilities)

    def _update(self, batch: Batch) -> Outputs:
        """Take each term's step; return the target, the first's losses, and all mean losses."""
        with torch.no_grad():
            target = self._compute_target(batch)
        all_losses, mean_losses = list[Tensor](), list[Tensor]()
        for term, step in zip(self._get_loss_terms(), self._gradient_steps, strict=True):
            losses = term.compute_losses(batch, target)
            weights = None if all_losses else batch.weights
            loss = (losses if weights is None else losses * weights).mean()
            step.minimize_loss(loss, self.max_grad_norm)
            all_losses.append(losses.detach())
            mean_losses.append(loss.detach())
        with torch.no_grad():
            self._update_targets()
        return *target, all_losses[0], *mean_losses

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Collect transitions and train on them.

        Parameters
        ----------
        total_timesteps : int
            The number of env steps.
        callback : BaseCallback, list of BaseCallback or callable, optional
            Called at every step.
        log_interval : int, default 4
            The number of episodes between log entries.
        tb_log_name : str, optional
            The name of the TensorBoard run. The default is the class name.
        reset_num_timesteps : bool, default True
            Whether to reset the env, the step counter and the schedules.
        progress_bar : bool, default False
            Whether to show a progress bar.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the env returns a reward or an observation that is not finite.
        """
        self._on_learn_start()
        run_name = tb_log_name or type(self).__name__
        super().learn(
            total_timesteps, callback, log_interval, run_name, reset_num_timesteps, progress_bar
        )
        self._on_learn_end()
        return self
