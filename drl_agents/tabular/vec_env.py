"""Gymnasium envs as Stable-Baselines3 `VecEnv`s. Importing this module imports torch."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from drl_agents.tabular.rollouts.vector_api import (
    convert_infos,
    find_env_attribute,
    get_autoreset_mode,
    reset_finished_envs,
)


def build_vec_env(env: gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any]) -> VecEnv:
    """Return `env` as a `VecEnv` that records episode statistics."""
    if isinstance(env, gym.vector.VectorEnv):
        return VecMonitor(GymnasiumVecEnv(env))
    return DummyVecEnv([lambda: env if is_wrapped(env, Monitor) else Monitor(env)])


class GymnasiumVecEnv(VecEnv):
    """A Gymnasium vector env, in any autoreset mode, that resets a copy in its last step."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any]) -> None:
        self.vector_env = env
        self._mode = get_autoreset_mode(env)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        observations, _ = self.vector_env.reset(
            seed=self._seeds[0], options=self._options[0] or None
        )
        self.reset_infos = [{} for _ in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        env = self.vector_env
        observations, rewards, terminated, truncated, infos = env.step(self._actions)
        dones = np.logical_or(terminated, truncated)
        observations, final_observations, _ = reset_finished_envs(
            env, self._mode, observations, dones, infos
        )
        sb3_infos = convert_infos(infos, terminated, dones, final_observations)
        return observations, rewards, dones, sb3_infos

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[Any]:
        return self.vector_env.render() or [None] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if (values := find_env_attribute(self.vector_env.unwrapped, attr_name)) is None:
            raise AttributeError(f"the envs have no attribute {attr_name!r}")
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise TypeError("a Gymnasium vector env has no set_attr by index: use vector_env.set_attr")

    def env_method(self, method_name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        raise TypeError("a Gymnasium vector env has no env_method by index: use vector_env.call")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
