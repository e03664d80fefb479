"""Acting in one Gymnasium env. The loop is plain Python, because NumPy is slow on scalars."""

from bisect import bisect
from itertools import chain, islice
from math import isfinite
from typing import Any

import numpy as np

from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_agents.tabular.rollouts.base import StepResult
from drl_agents.tabular.rollouts.trajectory import TrajectoryCollector
from drl_envs.arrays import Bools, Floats, Ints


class SingleEnvCollector(TrajectoryCollector):
    n_envs = 1

    def _start_episodes(self, seed: int) -> None:
        decode_action = int if self._actions.is_identity else self._actions.decode_indices
        self._env_actions = [decode_action(index) for index in range(self._actions.size)]
        self.reload_learner()
        self._pending_steps: list[Any] = []  # Flattened (pair, next state, reward, terminated).
        self._episode_starts: list[tuple[int, int]] = []  # (timestep, state).
        self._episode_return = 0.0
        self._state = self._reset_env(seed)
        self._uniforms = chain.from_iterable(iter(lambda: self._rng.random(512).tolist(), None))

    def _take_steps(self, step_count: int) -> None:
        step_env, encode, env_actions = (
            self._env.step,
            self._observations.encode_element,
            self._env_actions,
        )
        uniform_cdfs, greedy_cdfs = self._uniform_cdfs.ravel().data, self._greedy_cdfs.ravel().data
        epsilon = 0 if self._behaviour.searching_count else self._behaviour.epsilon
        n_actions, horizon = len(env_actions), self._learner.task.horizon
        record_step, state, episode_return = (
            self._pending_steps.extend,
            self._state,
            self._episode_return,
        )
        for uniform in islice(self._uniforms, step_count):
            first = state * n_actions
            last = first + n_actions - 1
            if uniform < epsilon:
                pair = bisect(uniform_cdfs, uniform / epsilon, first, last)
            else:
                pair = bisect(greedy_cdfs, (uniform - epsilon) / (1 - epsilon), first, last)
            observation, reward, terminated, truncated, info = step_env(env_actions[pair - first])
            try:
                is_finite = isfinite(reward)
            except TypeError:
                is_finite = False
            if not is_finite:
                self._raise_invalid_reward(reward, pair)
            state = encode(observation)
            self.timesteps += 1
            if horizon:
                step = (self.timesteps - self._episode_start_timestep) % horizon
                state, truncated = state * horizon + step, truncated or not step
            record_step((pair, state, reward, terminated))
            episode_return += float(reward)
            if terminated or truncated:
                self._end_episode(episode_return, terminated)
                state, episode_return = self._reset_env(), 0.0
            elif "action_mask" in info:
                self._update_mask(state, info["action_mask"])
        self._state, self._episode_return = state, episode_return
        self._last_step = terminated, truncated, info

    def describe_last_step(self) -> StepResult:
        pair, next_state, reward, _ = self._pending_steps[-4:]
        (terminated, truncated, info), task = self._last_step, self._learner.task
        info = {**info, "TimeLimit.truncated": bool(truncated and not terminated)}
        if done := bool(terminated or truncated):
            info["terminal_observation"] = self._indexing.decode_states(task, next_state)
            info.setdefault("episode", self._describe_episode(*self._last_episode))
        return StepResult(
            self._actions.decode_indices(np.array([pair % self._actions.size])),
            self._indexing.decode_states(task, np.array([self._state])),
            np.array([reward], dtype=np.float64),
            np.array([done]),
            [info],
        )

    def get_pending_batch(self) -> TransitionBatch | None:
        if not self._pending_steps:
            return None
        columns = np.fromiter(self._pending_steps, float).reshape(-1, 4).T
        pairs, next_states, rewards, terminated = columns
        # An episode is counted after its first step.
        starts = [state for timestep, state in self._episode_starts if timestep < self.timesteps]
        return TransitionBatch(
            pairs.astype(np.intp),
            next_states.astype(np.intp),
            rewards,
            terminated != 0,
            np.array(starts, np.intp),
        )

    def reload_learner(self) -> None:
        self._mask_keys: dict[int, bytes | str] = {}
        # The CDFs of the actions in every state, for exploratory and for other steps.
        self._uniform_cdfs, self._greedy_cdfs = np.empty((2, *self._learner.task.shape))
        self._behaviour.resize_states()
        self._update_behaviour(np.arange(self._learner.task.n_states))

    def pause_episodes(self) -> None:
        self._paused_rng_state = self._env.np_random.bit_generator.state

    def can_resume_episodes(self) -> bool:
        # If the env's generator has advanced, other code has used the env.
        return str(self._env.np_random.bit_generator.state) == str(self._paused_rng_state)

    def _end_episode(self, episode_return: float, terminated: bool) -> None:
        length = self.timesteps - self._episode_start_timestep
        self._last_episode = episode_return, length
        if self._is_time_aware or length == self._learner.task.horizon:
            self._pending_steps[-1] = True
        elif not terminated:
            self._record_truncation(length)

    def _reset_env(self, seed: int | None = None) -> int:
        observation, info = self._env.reset(seed=seed)
        state = self._observations.encode_element(observation) * self._learner.task.n_steps
        self._episode_start_timestep = self.timesteps
        self._episode_starts.append((self.timesteps, state))
        if "action_mask" in info:
            self._update_mask(state, info["action_mask"])
        return state

    def _update_mask(self, state: int, mask: Any) -> None:
        key = mask.tobytes() if isinstance(mask, np.ndarray) else repr(mask)
        if key != self._mask_keys.get(state):
            states = np.array([state])
            self._behaviour.update_masks(states, [mask])
            self._mask_keys[state] = key
            self._update_behaviour(states)

    def _update_behaviour(self, states: Ints) -> None:
        is_allowed = self._behaviour.action_mask.take(states, axis=0)
        behaviour = self._behaviour
        compute_weights = (
            behaviour.compute_search_weights
            if behaviour.searching_count
            else behaviour.compute_greedy_weights
        )
        self._uniform_cdfs[states] = _compute_cdfs(is_allowed)
        self._greedy_cdfs[states] = _compute_cdfs(compute_weights(states, is_allowed))

    def _clear_pending(self) -> None:
        self._pending_steps.clear()
        self._episode_starts = [each for each in self._episode_starts if each[0] == self.timesteps]


def _compute_cdfs(weights: Floats | Bools) -> Floats:
    """Return the CDF of each row (n, A). It is exactly 1 from the last positive weight on."""
    sums = np.cumsum(weights, axis=1, dtype=np.float64)
    return sums / sums[:, -1:]
