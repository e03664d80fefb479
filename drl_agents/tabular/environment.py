"""One interface to every kind of env that an agent accepts."""

import copy
import inspect
import pickle
import sys
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
lazy from stable_baselines3.common.vec_env import VecEnv

from drl_agents.pickling import serialize_env
from drl_agents.tabular.indexing import Indexing
from drl_agents.tabular.layouts import describe_space
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.rollouts.base import Collector
from drl_agents.tabular.rollouts.generative import GenerativeCollector
from drl_agents.tabular.rollouts.single_env import SingleEnvCollector
from drl_agents.tabular.rollouts.trajectory import TrajectoryCollector
from drl_agents.tabular.rollouts.vector_api import find_env_attribute
from drl_agents.tabular.rollouts.vector_env import GymnasiumVectorCollector, SB3VectorCollector
from drl_agents.tabular.settings import Sampling
from drl_agents.tabular.spaces import FiniteSpace, index_observations
from drl_agents.tabular.task import Task
from drl_envs import FiniteMDP, FiniteMDPEnv, is_plain
from drl_envs.inspection import get_step_limit, make_env
lazy from drl_agents.tabular.vec_env import build_vec_env

type EnvLike = str | FiniteMDP | gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any] | VecEnv


def is_sb3_imported() -> bool:
    """Stable-Baselines3 imports torch, so it is used only after the user has imported it."""
    return "stable_baselines3" in sys.modules


class EnvAdapter:
    """An id, a `FiniteMDP`, a Gymnasium env or vector env, or a Stable-Baselines3 `VecEnv`."""

    def __init__(self, env: Any) -> None:
        self._is_model = isinstance(env, FiniteMDP)
        if isinstance(env, str):
            env = make_env(env)
        elif self._is_model:
            # A model need not terminate, so its trajectories need a step limit.
            env = FiniteMDPEnv(env, step_limit=max(1000, 10 * env.n_states))
        self.env = env
        self._collector_class: type[TrajectoryCollector]
        self._vec_env: Any = None
        self._sweep_views: dict[int, Any] = {}
        if isinstance(env, gym.vector.VectorEnv):
            self._collector_class, self.n_envs = GymnasiumVectorCollector, env.num_envs
            spaces = env.single_observation_space, env.single_action_space
        elif isinstance(env, gym.Env):
            self._collector_class, self.n_envs = SingleEnvCollector, 1
            spaces = env.observation_space, env.action_space
        elif hasattr(env, "step_wait"):
            self._collector_class, self.n_envs = SB3VectorCollector, env.num_envs
            spaces, self._vec_env = (env.observation_space, env.action_space), env
        else:
            raise TypeError(
                "env must be an id, a FiniteMDP, a Gymnasium env or vector env, or a "
                f"Stable-Baselines3 VecEnv, not {type(env).__name__}"
            )
        self.observation_space, self.action_space = spaces
        self.observations = index_observations(
            describe_space(self.observation_space, "observation")
        )
        self.actions = FiniteSpace(describe_space(self.action_space, "action"), "action")
        self.default_sampling: Sampling = "generative" if is_plain(env) else "trajectory"
        self._unrolled_models: dict[int | None, FiniteMDP] = {}
        self.record_resets()

    @cached_property
    def step_limit(self) -> int | None:
        """The step limit that the env declares; 0 if its truncations are not part of the task."""
        if self._is_model or self.is_time_aware:
            return 0
        if self._collector_class is not SB3VectorCollector:
            return get_step_limit(self.env)
        spec: EnvSpec | None = self._get_attribute("spec")
        return None if spec is None else spec.max_episode_steps

    @cached_property
    def is_time_aware(self) -> bool:
        """Whether the env has Gymnasium's `TimeAwareObservation` wrapper."""
        return self._get_attribute("normalize_time") is not None

    def get_swept_model(self, task: Task) -> FiniteMDP:
        """Return `mdp` on the states of `task`."""
        if task.horizon not in self._unrolled_models:
            self._unrolled_models[task.horizon] = task.unroll_model(self.mdp)
        return self._unrolled_models[task.horizon]

    @cached_property
    def mdp(self) -> FiniteMDP:
        """The model to sweep."""
        try:
            return FiniteMDP.from_env(self.env)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"generative sampling needs the env's model: {error}. "
                'Use sampling="trajectory", which needs none'
            ) from None

    def find_base_model(self) -> FiniteMDP | None:
        """Return the model of the innermost env, if it has one. Only its discount is valid."""
        mdp = self._get_attribute("mdp")
        return mdp if isinstance(mdp, FiniteMDP) else None

    def create_collector(
        self, learner: Learner, indexing: Indexing, rng: np.random.Generator
    ) -> Collector:
        if learner.is_generative:
            return GenerativeCollector(self.get_swept_model(learner.task), learner, rng)
        return self._collector_class(self.env, indexing, learner, rng, self.is_time_aware)

    def get_vec_env(self, n_envs: int) -> Any:
        """Return the env as Stable-Baselines3's tools expect it, with `n_envs` as `num_envs`."""
        if self._vec_env is None and is_sb3_imported():
            self._vec_env = build_vec_env(self.env)
            self._sweep_views.clear()
            self.record_resets()
        vec_env = self._vec_env
        if vec_env is None:
            is_single = self._collector_class is SingleEnvCollector
            vec_env = SimpleNamespace(num_envs=1, envs=[self.env]) if is_single else self.env
        if n_envs == self.n_envs:
            return vec_env
        # Callbacks read `training_env` at every sweep.
        if n_envs not in self._sweep_views:
            self._sweep_views[n_envs] = _build_sweep_view(vec_env, n_envs)
        return self._sweep_views[n_envs]

    def record_resets(self) -> None:
        """Record the `VecEnv`'s latest resets, for `was_reset`."""
        self._reset_infos = [] if self._vec_env is None else [*self._vec_env.unwrapped.reset_infos]

    def was_reset(self) -> bool:
        """Return whether the `VecEnv` was reset since then, as `evaluate_policy` does."""
        current = [] if self._vec_env is None else self._vec_env.unwrapped.reset_infos
        return any(new is not old for new, old in zip(current, self._reset_infos, strict=True))

    def _get_attribute(self, name: str) -> Any:
        """Return an attribute of the first env copy or of one of its wrappers, or None."""
        if isinstance(self.env, gym.Env):
            return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None
        base = self.env.unwrapped
        if self._collector_class is SB3VectorCollector:
            return base.get_attr(name, 0)[0] if base.has_attr(name) else None
        return (find_env_attribute(base, name) or [None])[0]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.default_sampling == "generative":
            # Outside the nested pickle, the env and the learner keep sharing one model.
            return EnvAdapter, (self.env,), {"_is_model": self._is_model}
        return _unpickle_adapter, (serialize_env(self.env),)


def _build_sweep_view(vec_env: Any, n_envs: int) -> Any:
    """Return a view that reports `n_envs` copies, and whose methods act on `vec_env`."""
    # SB3 compares the types of envs, so this is a copy rather than a proxy.
    view = copy.copy(vec_env)
    methods = inspect.getmembers(type(vec_env), inspect.isfunction)
    vars(view).update({name: getattr(vec_env, name) for name, _ in methods}, num_envs=n_envs)
    return view


def _unpickle_adapter(pickled_env: bytes) -> EnvAdapter | None:
    env = pickle.loads(pickled_env)
    return None if env is None else EnvAdapter(env)
