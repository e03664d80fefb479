"""A Gymnasium wrapper that keeps a policy's memory, since it sees the rewards."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from drl_agents.planning.risk.memory import Tracker
from drl_envs.arrays import Floats
from drl_envs.checks import check_finite, check_index

type Observation = dict[str, Any]

LARGEST_ENTRY = np.finfo(np.float64).max / 4


class TrackReturn(gym.Wrapper[Observation, Any, Any, Any], ABC):
    """Counts an episode's steps and sums its rewards, for a subclass that observes them."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"env must be one Gymnasium env, not {type(env).__name__}. Wrap each copy of a "
                "vector env, as make_vec_env(..., wrapper_class=policy.wrap) does"
            )
        super().__init__(env)
        self._step, self._return = 0, np.zeros(())

    @abstractmethod
    def _add_reward(self, reward: Floats) -> Floats:
        """Return the discounted return after the current step's `reward`."""

    @abstractmethod
    def _observe(self, observation: Any, info: dict[str, Any]) -> tuple[Observation, SupportsFloat]:
        """Return the observation with the memory, and the current budget."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._step, self._return = 0, np.zeros(())
        observation, budget = self._observe(observation, info)
        return observation, {**info, "budget": float(budget)}

    def step(self, action: Any) -> tuple[Observation, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._return = self._add_reward(check_finite("reward", float(reward)))
        self._step += 1
        observation, budget = self._observe(observation, info)
        return observation, reward, terminated, truncated, {**info, "budget": float(budget)}


class TrackBudget(TrackReturn):
    """Observes ``{"state": the state's index, "memory": [origin, step, return so far]}``.

    ``info["budget"]`` is what the episode has yet to earn, and NaN if the policy has no budget.
    """

    def __init__(
        self, env: gym.Env[Any, Any], tracker: Tracker, state_index: Callable[[Any], int] | None
    ) -> None:
        super().__init__(env)
        states = gym.spaces.Discrete(tracker.mdp.n_states)
        if state_index is None and env.observation_space != states:
            raise ValueError(
                f"env.observation_space must be {states}, not {env.observation_space}; "
                "pass state_index, a function from an observation to its state index"
            )
        largest = LARGEST_ENTRY
        memories = gym.spaces.Box(
            np.array([0, 0, -largest]), np.array([states.n, largest, largest]), dtype=np.float64
        )
        both: gym.Space[Any] = gym.spaces.Dict({"state": states, "memory": memories})
        self.observation_space = both
        self._tracker, self._state_index = tracker, state_index
        self._origin = 0

    def _add_reward(self, reward: Floats) -> Floats:
        return self._tracker.add_rewards(self._return, np.array(self._step), reward)

    def _observe(self, observation: Any, info: dict[str, Any]) -> tuple[Observation, SupportsFloat]:
        state = observation if self._state_index is None else self._state_index(observation)
        state = check_index("observation", state, self._tracker.mdp.n_states)
        if self._step == 0:
            self._origin = self._tracker.origins[state]
        budget = self._tracker.rules.compute_budgets(self._origin, self._step, self._return)
        memory = np.array([self._origin, self._step, self._return], dtype=np.float64)
        return {"state": np.int64(state), "memory": memory}, budget
