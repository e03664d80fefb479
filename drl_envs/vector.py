"""A Gymnasium vector environment that steps a finite MDP with array operations."""

from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_array_size, check_count, check_flags, check_indices
from drl_envs.env import FiniteMDPEnv, has_model_dynamics
from drl_envs.mdp import FiniteMDP

BYTES_PER_SUB_ENV = 128


class FiniteMDPVectorEnv(VectorEnv[Any, Any, Any]):
    """`num_envs` sub-environments of one finite MDP, stepped together with array operations.

    ``gym.make_vec("drl_envs:Name-v0", num_envs)`` returns this class. It matches Gymnasium's
    `SyncVectorEnv` in each `autoreset_mode`, except that all sub-environments share one random
    generator: a seed reproduces a run, but not the run of a `SyncVectorEnv` with that seed.

    Parameters
    ----------
    model : FiniteMDP or FiniteMDPEnv
        The model, or an unwrapped env whose model, step limit and render mode are used.
    num_envs : int, default 1
        The number of sub-environments.
    max_episode_steps : int, optional
        The step limit. It replaces the env's `step_limit`, and -1 disables truncation.
    autoreset_mode : AutoresetMode or {"NextStep", "SameStep", "Disabled"}, default "NextStep"
        When a sub-environment is reset after its episode ends. "NextStep": in the next `step`,
        which ignores its action and returns reward 0. "SameStep": in the same `step`, with the last
        state in ``info["final_obs"]``. "Disabled": by ``reset(options={"reset_mask": mask})``.

    Attributes
    ----------
    step_limit : int or None
        The number of steps after which an episode is truncated.

    Raises
    ------
    TypeError
        If `model` is neither a `FiniteMDP` nor an unwrapped `FiniteMDPEnv`, or overrides `step`
        or `reset`.
    ValueError
        If `num_envs`, `max_episode_steps` or `autoreset_mode` is out of range.

    Notes
    -----
    Observations and actions are integer arrays of shape (num_envs,), with the meaning that they
    have in `FiniteMDPEnv`. ``info["action_mask"]`` is an int8 array of shape (num_envs, A).

    Examples
    --------
    >>> import gymnasium as gym
    >>> envs = gym.make_vec("drl_envs:CombinationLock-v0", num_envs=3, n_states=2)
    >>> states, info = envs.reset(seed=0)
    >>> states, rewards, terminated, truncated, info = envs.step([1, 0, 1])
    >>> states.tolist(), rewards.tolist(), terminated.tolist()
    ([1, 0, 1], [15.0, 0.0, 15.0], [True, False, True])
    """

    def __init__(
        self,
        model: FiniteMDP | FiniteMDPEnv,
        num_envs: int = 1,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        self._single_env = FiniteMDPEnv(model) if isinstance(model, FiniteMDP) else model
        if not has_model_dynamics(self._single_env):
            raise TypeError(
                f"model must be a FiniteMDP, or an unwrapped FiniteMDPEnv that does not override "
                f"step or reset, not {model}; use FiniteMDP.from_env for other envs"
            )
        self.num_envs = check_count("num_envs", num_envs)
        itemsize = BYTES_PER_SUB_ENV + self.mdp.n_actions
        check_array_size("num_envs", self.num_envs, itemsize=itemsize)
        self.step_limit = self._single_env.step_limit
        if max_episode_steps == -1:
            self.step_limit = None
        elif max_episode_steps is not None:
            self.step_limit = check_count("max_episode_steps", max_episode_steps)
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            modes = [mode.value for mode in AutoresetMode]
            raise ValueError(
                f"autoreset_mode must be one of {modes}, not {autoreset_mode!r}"
            ) from None

        self.metadata = {**self._single_env.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = self._single_env.render_mode
        self.single_observation_space = self._single_env.observation_space
        self.single_action_space = self._single_env.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._states: Ints | None = None
        self._episode_steps = np.zeros(self.num_envs, np.int64)
        self._needs_reset = np.zeros(self.num_envs, np.bool_)

    @property
    def mdp(self) -> FiniteMDP:
        """The model of every sub-environment."""
        return self._single_env.mdp

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each action."""
        return self._single_env.action_names

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Ints, dict[str, Any]]:
        """Start new episodes.

        Parameters
        ----------
        seed : int or list of int, optional
            Seeds the shared generator. A list has one seed per sub-environment, and all of them
            are combined.
        options : dict, optional
            ``options["reset_mask"]``, bools of shape (num_envs,), selects the sub-environments to
            reset. By default all are reset.

        Returns
        -------
        states : ndarray of int64, shape (num_envs,)
        info : dict

        Raises
        ------
        gymnasium.error.ResetNeeded
            If the first reset is partial.
        """
        if options and "reset_mask" in options:
            reset_mask = check_flags("reset_mask", options["reset_mask"], (self.num_envs,))
        else:
            reset_mask = np.ones(self.num_envs, np.bool_)
        states = (
            np.zeros(self.num_envs, np.int64)
            if reset_mask.all()
            else self._get_states("a partial reset")
        )
        self._seed_generator(seed)
        self._reset_sub_envs(states, reset_mask.nonzero()[0])
        self._states = states
        self._needs_reset[reset_mask] = False
        return states.copy(), self._build_info(states, reset_mask)

    def step(self, actions: ArrayLike) -> tuple[Ints, Floats, Bools, Bools, dict[str, Any]]:
        """Take one step in every sub-environment.

        Parameters
        ----------
        actions : array_like of int, shape (num_envs,)
            One action per sub-environment.

        Returns
        -------
        states : ndarray of int64, shape (num_envs,)
        rewards : ndarray of float64, shape (num_envs,)
        terminated, truncated : ndarray of bool, shape (num_envs,)
        info : dict

        Raises
        ------
        TypeError, ValueError
            If `actions` has the wrong dtype, shape or range. The env is unchanged.
        gymnasium.error.ResetNeeded
            Before the first `reset`, or if an episode has ended and autoreset is disabled.
        """
        mdp, pairs = self.mdp, self._get_states("step()") * self.mdp.n_actions
        if np.shape(actions) != pairs.shape:
            raise ValueError(f"actions must have shape {pairs.shape}, not {np.shape(actions)}")
        pairs += check_indices("actions", actions, mdp.n_actions)
        reset_indices = self._needs_reset.nonzero()[0]
        if len(reset_indices) and self.autoreset_mode is AutoresetMode.DISABLED:
            raise ResetNeeded(
                f"the episode of sub-environment {reset_indices[0]} has ended: "
                "call reset(options={'reset_mask': ...}) first"
            )

        outcomes = mdp.sampler.draw(self.np_random, pairs)
        states = self._states = mdp.next_states.take(outcomes).astype(np.int64)
        rewards, terminated = mdp.rewards.take(outcomes), mdp.terminated.take(outcomes)
        self._episode_steps += 1
        if len(reset_indices):
            self._reset_sub_envs(states, reset_indices)
            rewards[reset_indices], terminated[reset_indices] = 0, False
        truncated = self._episode_steps >= (self.step_limit or np.iinfo(np.int64).max)
        done = terminated | truncated

        final_info: dict[str, Any] = {}
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._needs_reset = done
        elif done.any():
            final_info = self._build_final_info(states, done)
            self._reset_sub_envs(states, done.nonzero()[0])
        return states.copy(), rewards, terminated, truncated, self._build_info(states) | final_info

    def action_masks(self) -> Bools:
        """Return the allowed actions of each sub-environment: bools of shape (num_envs, A)."""
        return self.mdp.action_mask.take(self._get_states("action_masks()"), axis=0)

    def render(self) -> Any:
        """Return a tuple with one frame per sub-environment, or None without a `render_mode`."""
        if self.render_mode is None:
            return None
        states = self._get_states("render()").tolist()
        first_frame = self._single_env.render_state(states[0])
        shape = (len(first_frame),) if isinstance(first_frame, str) else first_frame.shape
        check_array_size("rendering all sub-environments", self.num_envs, *shape, itemsize=1)
        return (first_frame, *map(self._single_env.render_state, states[1:]))

    def _get_states(self, operation: str) -> Ints:
        if self._states is None:
            raise ResetNeeded(f"call reset() before {operation}")
        return self._states

    def _seed_generator(self, seed: int | list[int] | None) -> None:
        if isinstance(seed, list | tuple):
            if len(seed) != self.num_envs:
                raise ValueError(f"seed must contain {self.num_envs} seeds, not {len(seed)}")
            if seeds := [
                check_count("seed", entry, minimum=0) for entry in seed if entry is not None
            ]:
                self.np_random = np.random.default_rng(seeds)
        elif seed is not None:
            super().reset(seed=check_count("seed", seed, minimum=0))

    def _reset_sub_envs(self, states: Ints, indices: Ints) -> None:
        states[indices] = self.mdp.sample_starts(self.np_random, len(indices))
        self._episode_steps[indices] = 0

    def _build_info(self, states: Ints, has_info: Bools | None = None) -> dict[str, Any]:
        """Return a vector info dict; `has_info` marks the sub-environments that it covers."""
        masks = self.mdp.action_mask.take(states, axis=0).view(np.int8)
        has_info = np.ones(self.num_envs, np.bool_) if has_info is None else has_info.copy()
        return {"action_mask": masks, "_action_mask": has_info}

    def _build_final_info(self, states: Ints, done: Bools) -> dict[str, Any]:
        observations = np.empty(self.num_envs, object)
        observations[done] = states[done]
        return {
            "final_obs": observations,
            "_final_obs": done.copy(),
            "final_info": self._build_info(states, done),
            "_final_info": done.copy(),
        }
