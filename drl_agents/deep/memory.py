"""What a deep agent remembers within an episode, and the two ways in which it learns rewards."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from drl_agents.deep.budgets import BudgetTracker
from drl_agents.planning.risk.memory import Memory, Tracker
from drl_agents.planning.risk.rules import ActionTable, DecisionRules
from drl_agents.planning.risk.wrapper import LARGEST_ENTRY, TrackReturn
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_finite, check_flags

# Inferred returns that differ by this fraction of the largest reward count as one.
RELATIVE_SLACK = 1e-9


class RewardInference(Tracker):
    """Lists the returns so far that a finite model allows, given the observed transitions."""

    def __init__(self, mdp: FiniteMDP, gamma: float) -> None:
        slack = RELATIVE_SLACK * (np.abs(mdp.rewards).max() or 1)
        table = ActionTable(np.zeros((1, mdp.n_states), np.intp))
        super().__init__(mdp, DecisionRules.from_table(table, gamma, slack=slack))

    def infer_returns(self, memory: Memory, states: Ints, is_start: Bools) -> Memory:
        returns, envs = self._infer_returns(memory, states, is_start)
        return memory._replace(returns=returns, envs=envs)


class TrackMemory(TrackReturn):
    """Adds ``"memory": [first budget, step, return so far, objective index]`` to observations.

    An observation that is not a dict gets the key "state". The objective's index is 0 for the
    agent's own, and else counts the objectives that `wrap` was given.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        tracker: BudgetTracker,
        objective_index: int,
        get_first_budget: Callable[[Any, dict[str, Any]], float],
    ) -> None:
        super().__init__(env)
        space = env.observation_space
        components = dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {"state": space}
        if "memory" in components:
            raise ValueError('the observations of env already have the key "memory"')
        memories = gym.spaces.Box(-LARGEST_ENTRY, LARGEST_ENTRY, (4,), np.float64)
        self.observation_space = gym.spaces.Dict(components | {"memory": memories})
        self._tracker, self._objective_index = tracker, objective_index
        self._get_first_budget = get_first_budget

    def _add_reward(self, reward: Floats) -> Floats:
        return self._return + self._tracker.gamma**self._step * reward

    def _observe(self, observation: Any, info: dict[str, Any]) -> tuple[Any, float]:
        if self._step == 0:
            self._first_budget = self._get_first_budget(observation, info)
        memory = [np.nan_to_num(self._first_budget), self._step, self._return]
        components = observation if isinstance(observation, dict) else {"state": observation}
        budget = self._tracker.compute_budgets(self._first_budget, self._step, self._return)
        return components | {"memory": np.array([*memory, self._objective_index])}, budget


def split_memory(observation: Any, space: gym.Space[Any]) -> tuple[Any, Floats | None]:
    """Return the env's own observation, and the memories (n, 4) if `TrackMemory` added them."""
    keys = space.spaces.keys() if isinstance(space, gym.spaces.Dict) else {"state"}
    if not isinstance(observation, Mapping) or observation.keys() - keys != {"memory"}:
        return observation, None
    components = dict(observation)
    memories = check_finite('observation["memory"]', components.pop("memory")).reshape(-1, 4)
    return components if isinstance(space, gym.spaces.Dict) else components["state"], memories


def build_memory(first_budgets: Floats, steps: Any = 0, returns: Any = 0.0) -> Memory:
    """Return the memory of n envs with known returns. Its `origins` are the first budgets."""
    zeros = np.zeros(first_budgets.size, np.intp)
    origins: Any = first_budgets
    return Memory(origins, zeros + steps, zeros, zeros + returns, np.arange(zeros.size))


def add_rewards(memory: Memory, reward: ArrayLike, gamma: float) -> Memory:
    """Add the `reward` of `predict` to the returns so far."""
    rewards, env_count = check_finite("reward", reward).ravel(), memory.steps.size
    if rewards.size not in (1, env_count):
        raise ValueError(f"reward must be one number or {env_count}, not {rewards.size}")
    return memory._replace(returns=memory.returns + (gamma**memory.steps * rewards)[memory.envs])


def check_state(
    state: Any, episode_start: ArrayLike | None, row_count: int
) -> tuple[Memory, Bools]:
    """Return the `state` of `predict` as a memory, and which of the envs start an episode."""
    if state is None:
        return build_memory(np.zeros(row_count)), np.ones(row_count, np.bool_)
    if not isinstance(state, tuple) or len(state) != len(Memory._fields):
        raise TypeError("state must be None, or the state that predict returned")
    if (memory := Memory(*state)).steps.size != row_count:
        raise ValueError(f"state is that of {memory.steps.size} envs, not of {row_count}")
    flags = np.zeros(row_count, np.bool_) if episode_start is None else np.ravel(episode_start)
    return memory, check_flags("episode_start", flags, (row_count,))


def find_model(env: VecEnv | None) -> FiniteMDP | None:
    """Return the finite model of the training env, if it has one that no wrapper may change."""
    while isinstance(env, VecMonitor):
        env = env.venv
    if isinstance(env, DummyVecEnv) and isinstance(env.observation_space, gym.spaces.Discrete):
        with suppress(ValueError):
            return FiniteMDP.from_env(env.envs[0])
    return None
