"""Action masks: reading them from envs and callers, and sampling allowed actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from drl_agents.deep.observations import count_rows, select_rows, stack_observations
from drl_envs.arrays import Bools, Ints
from drl_envs.checks import check_flags, check_numbers


class MaskTracker:
    """Follows the masks of the training envs. Saved models store it by path and attributes."""

    def __init__(self, observation_space: spaces.Space[Any], n_actions: int) -> None:
        self.n_actions = n_actions
        is_discrete = isinstance(observation_space, spaces.Discrete)
        self._row_count = int(observation_space.n) if is_discrete else 1  # type: ignore[attr-defined]
        # The actions that have been allowed in each observation; one row unless it is discrete.
        self._known: Bools | None = None
        # The masks (S, A) of the env's model, for the observations that have not occurred.
        self.model_masks: Bools | None = None
        self._has_method = False
        # The masks of the current observations, or None if the envs give none.
        self.current: Bools | None = None

    def look_up(self, observations: Any) -> Bools | None:
        """Return the actions (n, A) that are not known to be masked, or None if none is."""
        if self._known is None and self.model_masks is None:
            return None
        rows = self._get_rows(observations)
        prior = True if self.model_masks is None else self.model_masks[rows]
        known = np.zeros((1, 1), np.bool_) if self._known is None else self._known[rows]
        return np.where(known.any(axis=1, keepdims=True), known, prior)

    def _record_masks(self, observations: Any, masks: Bools) -> None:
        """Add the actions (n, A) that are allowed in a batch of observations."""
        if self._known is None:
            self._known = np.zeros((self._row_count, self.n_actions), np.bool_)
        np.logical_or.at(self._known, self._get_rows(observations), masks)

    def reset_episodes(self, env: VecEnv, observations: Any) -> None:
        """Read the masks after a reset of all envs."""
        self._has_method = is_masking_supported(env)
        self._set_current(env, observations, env.unwrapped.reset_infos)

    def advance_episodes(
        self, env: VecEnv, observations: Any, dones: Bools, infos: list[dict[str, Any]]
    ) -> Bools | None:
        """Read the masks after a step, and return those of the transitions' next observations."""
        if not any(dones):
            self._set_current(env, observations, infos)
            return self.current
        # The env has been reset, so `action_masks` no longer knows the final observation.
        reset_infos = env.unwrapped.reset_infos
        self._set_current(
            env,
            observations,
            [reset_infos[i] if done else infos[i] for i, done in enumerate(dones)],
        )
        final = read_info_masks(infos, self.n_actions)
        if self.current is None:
            return final
        masks = self.current.copy()
        for index in np.flatnonzero(dones):
            observation = infos[index].get("terminal_observation", select_rows(observations, index))
            masks[index] = self.look_up(stack_observations([observation]))
        if final is not None:
            # Neither source is complete: if they share no action, `info` is the certain one.
            masks = np.where((masks & final).any(axis=1, keepdims=True), masks & final, final)
        return masks

    def _set_current(self, env: VecEnv, observations: Any, infos: Sequence[dict[str, Any]]) -> None:
        masks = read_info_masks(infos, self.n_actions)
        if self._has_method:
            given = check_masks("action_masks()", get_action_masks(env), len(infos), self.n_actions)
            masks = given if masks is None else given & masks
        if masks is not None:
            if not masks.any(axis=1).all():
                raise ValueError("the env's action mask allows no action in a non-terminal state")
            self._record_masks(observations, masks)
        self.current = masks

    def _get_rows(self, observations: Any) -> Ints:
        if self._row_count == 1:
            return np.zeros(count_rows(observations), np.intp)
        return np.ravel(observations.cpu() if isinstance(observations, Tensor) else observations)


def read_info_masks(infos: Sequence[dict[str, Any]], n_actions: int) -> Bools | None:
    """Return each ``info["action_mask"]``, shape (n, A), or None if no env gives one."""
    masks = [info.get("action_mask") for info in infos]
    if all(mask is None for mask in masks):
        return None
    masks = [np.ones(n_actions, np.bool_) if mask is None else mask for mask in masks]
    return check_flags('info["action_mask"]', np.array(masks), (len(infos), n_actions))


def check_masks(name: str, masks: ArrayLike, row_count: int, n_actions: int) -> Bools:
    """Return one mask or a batch as an array (n, A) that allows an action in every row."""
    array = check_numbers(name, masks, (n_actions,), (row_count, n_actions))
    flags = check_flags(name, array, array.shape)
    if not flags.any(axis=-1).all():
        raise ValueError(f"{name} must allow at least one action")
    return flags if flags.ndim == 2 else np.tile(flags, (row_count, 1))


def sample_allowed_actions(masks: Bools | None, row_count: int, n_actions: int) -> Ints:
    """Draw actions uniformly from those allowed, with the global generator that SB3 seeds."""
    keys = np.random.random((row_count, n_actions))  # noqa: NPY002
    actions: Ints = (keys if masks is None else keys + masks).argmax(axis=1)
    return actions
