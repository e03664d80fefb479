"""Registration of the env ids for `gym.make` and `gym.make_vec`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from drl_envs.env import FiniteMDPEnv
from drl_envs.envs.combination_lock import CombinationLockEnv
from drl_envs.envs.inventory import InventoryEnv
from drl_envs.envs.noisy_grid import NoisyGridEnv
from drl_envs.vector import FiniteMDPVectorEnv


def make_vector_env(
    make_env: Callable[..., FiniteMDPEnv],
    num_envs: int = 1,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    **env_kwargs: Any,
) -> FiniteMDPVectorEnv:
    """Vectorise ``make_env(**env_kwargs)``; this is the entry point of `gym.make_vec`."""
    return FiniteMDPVectorEnv(
        make_env(**env_kwargs),
        num_envs,
        max_episode_steps=max_episode_steps,
        autoreset_mode=autoreset_mode,
    )


# Entry points are import paths, so that an env's spec is JSON-serialisable.
CombinationLockVectorEnv = partial(make_vector_env, CombinationLockEnv)
NoisyGridVectorEnv = partial(make_vector_env, NoisyGridEnv)
InventoryVectorEnv = partial(make_vector_env, InventoryEnv)


def register_envs() -> None:
    """Add the three env ids to Gymnasium's registry."""
    for name in ("CombinationLock", "NoisyGrid", "Inventory"):
        # The envs validate actions and call order themselves, which is faster than wrappers.
        gym.register(
            f"{name}-v0",
            entry_point=f"drl_envs:{name}Env",
            vector_entry_point=f"{__name__}:{name}VectorEnv",
            order_enforce=False,
            disable_env_checker=True,
        )
