"""The base of the collectors that act in an env."""

import time
from abc import abstractmethod
from typing import Any, NoReturn

import numpy as np

from drl_agents.tabular.exploration import Behaviour
from drl_agents.tabular.indexing import Indexing
from drl_agents.tabular.learners.base import BATCH_FRACTION, Learner
from drl_agents.tabular.rollouts.base import Collector
from drl_envs.arrays import Ints

# A default batch is `BATCH_FRACTION` of the samples so far, within these bounds. Early batches are
# small because the tables change fast, and later ones large because each has a fixed cost.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 8, 512


class TrajectoryCollector(Collector):
    """Follows the behaviour policy in `env`, and passes the transitions on in batches.

    If the env `is_time_aware`, its observations contain the step, so truncation ends the return.
    """

    def __init__(
        self,
        env: Any,
        indexing: Indexing,
        learner: Learner,
        rng: np.random.Generator,
        is_time_aware: bool,
    ) -> None:
        self._env, self._indexing, self._is_time_aware = env, indexing, is_time_aware
        self._observations, self._actions = indexing.observations, indexing.actions
        indexing.reserve_states(learner, getattr(env, "num_envs", 1))
        self._learner, self._rng, self._behaviour = learner, rng, Behaviour(learner)
        self._start_time = time.perf_counter()
        self._start_episodes(int(rng.integers(2**31)))

    @abstractmethod
    def _start_episodes(self, seed: int) -> None:
        """Set `n_envs` and the buffers, and reset the env."""

    @abstractmethod
    def _clear_pending(self) -> None: ...

    def can_resume_episodes(self) -> bool:
        return True

    def begin_rollout(self, epsilon: float) -> int:
        self._learner.n_envs = self.n_envs
        if self._behaviour.begin_rollout(epsilon, self.n_envs):
            self._update_behaviour(self._behaviour.seen_states)
        if (train_freq := self._learner.settings.train_freq) is not None:
            return train_freq
        batch_size = int(BATCH_FRACTION * self._learner.statistics.sample_count)
        return -(-min(max(batch_size, MIN_BATCH_SIZE), MAX_BATCH_SIZE) // self.n_envs)

    def end_rollout(self) -> None:
        if (batch := self.get_pending_batch()) is not None:
            self._clear_pending()
            self._update_behaviour(self._learner.learn_batch(batch))

    def collect_steps(self, step_count: int) -> None:
        # A step that ends an episode has two observations.
        self._indexing.reserve_states(self._learner, 2 * step_count * self.n_envs)
        if self._behaviour.resize_states():
            self.reload_learner()
        try:
            self._take_steps(step_count)
        finally:
            self._indexing.extend_policy(self._learner.task)

    @abstractmethod
    def _take_steps(self, step_count: int) -> None: ...

    def _record_truncation(self, length: int) -> None:
        statistics = self._learner.statistics
        statistics.truncation_step = max(statistics.truncation_step, length)

    def _update_behaviour(self, states: Ints) -> None:
        """Update anything that is cached of the behaviour policy in `states`."""

    def _describe_episode(self, episode_return: float, length: int) -> dict[str, float]:
        """Return ``info["episode"]`` as Stable-Baselines3's `Monitor` writes it."""
        elapsed = time.perf_counter() - self._start_time
        return {"r": float(episode_return), "l": int(length), "t": elapsed}

    def _raise_invalid_reward(self, reward: object, pair: int) -> NoReturn:
        state, action = divmod(pair, self._actions.size)
        raise ValueError(
            f"the env returned a reward of {reward} for action "
            f"{self._actions.format_element(action)} at "
            f"{self._indexing.format_state(self._learner.task, state)}; "
            "a reward must be one finite number"
        )
