"""Validation of observation spaces and of observations, and their conversion to tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs

from drl_agents.deep.buffers import Observation
from drl_envs.checks import check_finite

ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
# The smallest height and width that the three convolutions of SB3's NatureCNN accept.
MIN_IMAGE_SIZE = 36


def check_observation_space(space: spaces.Space[Any]) -> None:
    """Raise `ValueError`, naming the wrappers that help, if a network cannot take `space`."""
    components = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    unsupported = [key for key, each in components.items() if not isinstance(each, ARRAY_SPACES)]
    if not unsupported:
        return
    problem, env = f"the observation space {space}", "env"
    if isinstance(space, spaces.Dict):
        problem = f"the observation's keys {unsupported}"
        if kept := [key for key in components if key not in unsupported]:
            env = f"FilterObservation(env, {kept})"
    example = " For MiniGrid, ImgObsWrapper can replace the filter." * ("mission" in unsupported)
    raise ValueError(
        f"a network cannot take {problem}. Use MlpPolicy on FlattenObservation({env}), "
        f"from gymnasium.wrappers.{example}"
    )


def check_image_sizes(space: spaces.Space[Any]) -> None:
    """Raise `ValueError` if a channels-first image in `space` is too small for NatureCNN."""
    for shape in list_image_shapes(space):
        if min(shape[1:]) < MIN_IMAGE_SIZE:
            raise ValueError(
                f"an image of {shape[1]} × {shape[2]} pixels is too small for NatureCNN, which "
                f"needs {MIN_IMAGE_SIZE} × {MIN_IMAGE_SIZE}. Use MlpPolicy on "
                "gymnasium.wrappers.FlattenObservation(env), or set features_extractor_class"
            )


def list_image_shapes(space: spaces.Space[Any]) -> list[Any]:
    """Return the shapes of the images in `space`."""
    components = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return [each.shape for each in components if is_image_space(each)]


def convert_input(policy: BaseModel, obs: Any) -> tuple[PyTorchObs, bool]:
    """Return a caller's `obs` as a batch on the policy's device, and whether it was a batch."""
    return policy.obs_to_tensor(_check_observation("obs", obs, policy.observation_space))


def count_rows(observations: Any) -> int:
    """Return the size of a batch of observations."""
    return len(
        next(iter(observations.values())) if isinstance(observations, dict) else observations
    )


def select_rows(observations: Any, rows: Any) -> Any:
    """Index the first axis of a batch of observations, which are arrays or tensors."""
    if isinstance(observations, dict):
        return {key: each[rows] for key, each in observations.items()}
    return observations[rows]


def stack_observations(observations: Sequence[Any]) -> Observation:
    """Return a batch of single observations."""
    if isinstance(observations[0], dict):
        return {key: np.stack([each[key] for each in observations]) for key in observations[0]}
    return np.stack(observations)


def _check_observation(name: str, obs: Any, space: spaces.Space[Any]) -> Any:
    """Return `obs` as arrays. SB3 checks their shapes afterwards."""
    if isinstance(space, spaces.Dict):
        if not isinstance(obs, dict) or obs.keys() != space.spaces.keys():
            raise ValueError(f"{name} must be a dict with the keys {list(space.spaces)}")
        return {key: _check_observation(f"{name}[{key!r}]", obs[key], space[key]) for key in obs}
    array = check_finite(name, obs)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        has_valid_shape = array.shape[array.ndim - np.ndim(sizes) :] == np.shape(sizes)
        if not has_valid_shape or ((array % 1 != 0) | (array < 0) | (array >= sizes)).any():
            raise ValueError(f"{name} must be in {space}, not {obs}")
        return array.astype(np.int64)
    return array.astype(np.float32)
