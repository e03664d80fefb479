"""Gymnasium's conventions for vector envs, and their conversion to Stable-Baselines3's."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from drl_envs.arrays import Bools, Ints

# A dict of arrays with a "_key" mask for each key, or one dict per copy.
type VectorInfos = Any


def get_autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute has priority: envs of one class may share, and so overwrite, their metadata.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def find_env_attribute(env: Any, name: str) -> Sequence[Any] | None:
    """Return the attribute of each copy of an unwrapped Gymnasium env, or None if it has none."""
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        # A failed `get_attr` would shut the workers of an AsyncVectorEnv down.
        return env.get_attr(name) if all(env.call("has_wrapper_attr", name)) else None
    return [getattr(env, name)] * getattr(env, "num_envs", 1) if hasattr(env, name) else None


def reset_finished_envs(
    env: Any, mode: AutoresetMode, observations: Any, dones: Bools, infos: VectorInfos
) -> tuple[Any, dict[int, Any], VectorInfos | None]:
    """Reset the copies that a step finished, unless the env has done so.

    Return the current observations, the final one of each such copy, and the reset's infos.
    """
    finished = np.flatnonzero(dones).tolist()
    if mode == AutoresetMode.SAME_STEP or not finished:
        is_dict = isinstance(infos, dict)
        final = {i: infos["final_obs"][i] if is_dict else infos[i]["final_obs"] for i in finished}
        return observations, final, None
    copies = list(iterate(env.observation_space, observations))
    # The reset may overwrite the env's observation buffer.
    final = {i: deepcopy(copies[i]) for i in finished}
    observations, reset_infos = env.reset(options={"reset_mask": dones.copy()})
    return observations, final, reset_infos


def find_action_masks(
    infos: VectorInfos, is_selected: bool | Bools, n_envs: int
) -> tuple[Ints, Any] | None:
    """Return the indices of the selected copies that have an action mask, and those masks."""
    if not isinstance(infos, dict):
        has_mask = np.array(["action_mask" in info for info in infos])
        env_indices = np.flatnonzero(has_mask & is_selected)
        masks: Any = [infos[index]["action_mask"] for index in env_indices]
    elif "action_mask" in infos:
        has_mask = infos.get("_action_mask", np.ones(n_envs, dtype=np.bool_))
        env_indices = np.flatnonzero(has_mask & is_selected)
        array = np.asarray(infos["action_mask"])[env_indices]
        masks = array.tolist() if array.dtype == object else array
    else:
        return None
    return (env_indices, masks) if env_indices.size else None


def convert_infos(
    infos: VectorInfos, terminated: Bools, dones: Bools, final_observations: Mapping[int, Any]
) -> list[dict[str, Any]]:
    """Return a new dict for each copy, with Stable-Baselines3's keys for the end of an episode."""
    copies = _split_infos(infos, dones.size) if isinstance(infos, dict) else map(dict, infos)
    converted = list(copies)
    for info, is_truncated in zip(converted, (dones & ~terminated).tolist(), strict=True):
        info["TimeLimit.truncated"] = is_truncated
    for index, observation in final_observations.items():
        info = converted[index]
        info.pop("final_obs", None)
        info |= info.pop("final_info", {}) | {"terminal_observation": observation}
    return converted


def _split_infos(infos: dict[str, Any], n_envs: int) -> list[dict[str, Any]]:
    """Convert a nested dict of arrays to one dict per copy."""
    copies: list[dict[str, Any]] = [{} for _ in range(n_envs)]
    for key, values in infos.items():
        if key.startswith("_") and key[1:] in infos:
            continue
        entries = _split_infos(values, n_envs) if isinstance(values, dict) else values
        is_batched = isinstance(entries, list | tuple) or np.ndim(entries) > 0
        for index in np.flatnonzero(infos.get(f"_{key}", np.ones(n_envs))).tolist():
            copies[index][key] = entries[index] if is_batched else entries
    return copies
