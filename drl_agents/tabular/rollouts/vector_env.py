"""Acting in Gymnasium's and Stable-Baselines3's vector envs.

They differ only in when a finished copy is reset, and in where its final observation is stored.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from drl_agents.planning.policies import sample_actions
from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_agents.tabular.rollouts.base import StepResult
from drl_agents.tabular.rollouts.trajectory import TrajectoryCollector
from drl_agents.tabular.rollouts.vector_api import (
    VectorInfos,
    convert_infos,
    find_action_masks,
    get_autoreset_mode,
    reset_finished_envs,
)
from drl_envs.arrays import Bools, Floats, Ints


class VectorStep(NamedTuple):
    """A step of every copy. `final_observations` holds, by copy, those that a reset replaced."""

    observations: Any
    rewards: Floats
    terminated: Bools
    dones: Bools
    infos: VectorInfos
    final_observations: dict[int, Any]


class VectorCollector(TrajectoryCollector):
    resets_in_same_step = True

    @abstractmethod
    def _reset_env(self, seed: int) -> Any:
        """Reset every copy, and return the observations."""

    @abstractmethod
    def _step_env(self, actions: Any) -> VectorStep: ...

    @abstractmethod
    def _find_action_masks(self) -> tuple[Ints, Any] | None:
        """Return the active copies whose current observation has a mask, and those masks."""

    def _start_episodes(self, seed: int) -> None:
        self.n_envs = self._env.num_envs
        self._pending_batches: list[TransitionBatch] = []
        n_steps = self._learner.task.n_steps
        self._states = self._observations.encode_batch(self._reset_env(seed)) * n_steps
        # Whether each copy's next step is a transition, not a reset; and its episode's first.
        self._is_active, self._is_first_step = np.ones((2, self.n_envs), dtype=np.bool_)
        self._episode_returns, self._episode_start_steps = np.zeros((2, self.n_envs))
        self._step_count = 0

    def _take_steps(self, step_count: int) -> None:
        for _ in range(step_count):
            states, is_active, is_first_step = self._states, self._is_active, self._is_first_step
            actions = self._select_actions()
            env_actions = self._actions.decode_indices(actions)
            step = self._step_env(env_actions)
            pairs = states * self._actions.size + actions
            if not (is_finite := np.isfinite(step.rewards)).all():
                self._raise_invalid_reward(step.rewards[~is_finite][0], pairs[~is_finite][0])
            self._states = self._observations.encode_batch(step.observations)
            next_states = self._states.copy()
            for index, observation in step.final_observations.items():
                next_states[index] = self._observations.encode_element(observation)
            if is_first_step.any():
                self._episode_returns[is_first_step] = 0
                self._episode_start_steps[is_first_step] = self._step_count
            self._episode_returns += step.rewards
            self._step_count += 1
            self._last_step = env_actions, step, next_states, is_active
            next_states, terminated = self._apply_limits(step, next_states)
            batch = TransitionBatch(
                pairs[is_active],
                next_states[is_active],
                step.rewards[is_active].astype(np.float64),
                terminated[is_active],
                states[is_first_step],
            )
            self._pending_batches.append(batch)
            self.timesteps += batch.pairs.size
            if self.resets_in_same_step:
                self._is_first_step = step.dones.copy()
            else:
                self._is_active, self._is_first_step = ~step.dones, ~is_active

    def describe_last_step(self) -> StepResult:
        actions, step, next_states, was_active = self._last_step
        final_observations = {
            index: self._observations.decode_indices(next_states[index])
            for index in np.flatnonzero(step.dones).tolist()
        }
        infos = convert_infos(step.infos, step.terminated, step.dones, final_observations)
        for index in final_observations:
            length = self._step_count - self._episode_start_steps[index]
            episode = self._describe_episode(self._episode_returns[index], length)
            infos[index].setdefault("episode", episode)
        for index in np.flatnonzero(~was_active).tolist():
            infos[index]["autoreset"] = True
        return StepResult(actions, step.observations, step.rewards, step.dones, infos)

    def get_pending_batch(self) -> TransitionBatch | None:
        if not any(batch.pairs.size for batch in self._pending_batches):
            return None
        return TransitionBatch(*map(np.concatenate, zip(*self._pending_batches, strict=True)))

    def _apply_limits(self, step: VectorStep, next_indices: Ints) -> tuple[Ints, Bools]:
        """Return the next states of a step, and whether each one ends the return.

        With a horizon, this also adds the step to `_states`. A copy that outlasts the horizon
        cannot be reset alone, so it continues from step 0.
        """
        terminated = step.dones if self._is_time_aware else step.terminated
        horizon, is_truncated = self._learner.task.horizon, step.dones & ~terminated
        if horizon is None and not is_truncated.any():
            return next_indices, terminated
        lengths = (self._step_count - self._episode_start_steps).astype(np.intp)
        if is_truncated.any():
            self._record_truncation(int(lengths[is_truncated].max()))
        if horizon is None:
            return next_indices, terminated
        steps = lengths % horizon
        self._states = self._states * horizon + steps * (self._is_active & ~step.dones)
        return next_indices * horizon + steps, terminated | (steps == 0)

    def _select_actions(self) -> Ints:
        is_allowed = self._behaviour.action_mask.take(self._states, axis=0)
        if (observed := self._find_action_masks()) is not None:
            env_indices, masks = observed
            is_allowed[env_indices] = self._behaviour.update_masks(self._states[env_indices], masks)
        is_exploratory = self._rng.random((self.n_envs, 1)) < self._behaviour.epsilon
        greedy_weights = self._behaviour.compute_greedy_weights(self._states, is_allowed)
        weights = np.where(is_exploratory, is_allowed, greedy_weights)
        copies = slice(self._behaviour.searching_count)
        weights[copies] = self._behaviour.compute_search_weights(
            self._states[copies], is_allowed[copies]
        )
        return sample_actions(weights, self._rng)

    def _clear_pending(self) -> None:
        self._pending_batches.clear()


class GymnasiumVectorCollector(VectorCollector):
    def _reset_env(self, seed: int) -> Any:
        self._mode = get_autoreset_mode(self._env)
        self.resets_in_same_step = self._mode != AutoresetMode.NEXT_STEP
        observations, infos = self._env.reset(seed=seed)
        # Each entry holds infos, and the copies whose current observation they belong to.
        self._current_infos: list[tuple[VectorInfos, bool | Bools]] = [(infos, True)]
        return observations

    def _step_env(self, actions: Any) -> VectorStep:
        observations, rewards, terminated, truncated, infos = self._env.step(actions)
        dones = np.logical_or(terminated, truncated)
        self._current_infos = [(infos, self._mode == AutoresetMode.SAME_STEP or ~dones)]
        final_observations: dict[int, Any] = {}
        if self.resets_in_same_step:
            observations, final_observations, reset_infos = reset_finished_envs(
                self._env, self._mode, observations, dones, infos
            )
            if reset_infos is not None:
                self._current_infos.append((reset_infos, dones))
        return VectorStep(observations, rewards, terminated, dones, infos, final_observations)

    def _find_action_masks(self) -> tuple[Ints, Any] | None:
        results = (find_action_masks(*entry, self.n_envs) for entry in self._current_infos)
        found = [result for result in results if result]
        if len(found) < 2:
            return found[0] if found else None
        env_indices, masks = zip(*found, strict=True)
        return np.concatenate(env_indices), np.concatenate(masks)


class SB3VectorCollector(VectorCollector):
    def _reset_env(self, seed: int) -> Any:
        # Wrappers forward this attribute from a VecNormalize at any depth.
        self._get_original_rewards = getattr(self._env, "get_original_reward", None)
        self._env.seed(seed)
        observations = self._env.reset()
        self._current_infos = self._env.unwrapped.reset_infos
        return observations

    def _step_env(self, actions: Any) -> VectorStep:
        observations, rewards, dones, infos = self._env.step(actions)
        self._wrapper_rewards = rewards
        if self._get_original_rewards is not None:
            rewards = self._get_original_rewards()
        terminated, final_observations, self._current_infos = dones.copy(), {}, list(infos)
        for index in np.flatnonzero(dones).tolist():
            terminated[index] = not infos[index].get("TimeLimit.truncated", False)
            final_observations[index] = infos[index]["terminal_observation"]
            self._current_infos[index] = self._env.unwrapped.reset_infos[index]
        return VectorStep(observations, rewards, terminated, dones, infos, final_observations)

    def describe_last_step(self) -> StepResult:
        # As with DQN, callbacks get the normalised rewards.
        return super().describe_last_step()._replace(rewards=self._wrapper_rewards)

    def _find_action_masks(self) -> tuple[Ints, Any] | None:
        return find_action_masks(self._current_infos, True, self.n_envs)
