"""The env of a comparison, in a form that workers can receive and instantiate for each run."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from uuid import UUID, uuid4

import gymnasium as gym

from drl_envs import FiniteMDP


@dataclass(frozen=True)
class EnvDefinition:
    """An env factory, and the env's model if it has one.

    Equality and hashing use only `uuid`, so the copies that a worker receives share cache entries.
    """

    make_env: Callable[[], Any] = field(compare=False)
    mdp: FiniteMDP | None = field(compare=False)
    uuid: UUID = field(default_factory=uuid4)

    @classmethod
    def from_env(cls, env: Any, env_kwargs: Mapping[str, Any] | None = None) -> Self:
        """Accept an id or an env factory with `env_kwargs`, an env instance or a `FiniteMDP`."""
        make_env: Callable[[], Any] | None = None
        if isinstance(env, str):
            env = make_registered_env(env, env_kwargs or {})
            # A worker's registry lacks the ids registered in this process, so it gets the spec.
            make_env = partial(gym.make, env.spec)
        elif callable(env):
            make_env = partial(env, **(env_kwargs or {}))
            env = make_env()
        elif env_kwargs:
            raise ValueError(
                "env_kwargs requires env to be an id or an env factory, "
                f"not an instance of {type(env).__name__}"
            )
        if not (isinstance(env, FiniteMDP) or hasattr(env, "step")):
            raise TypeError(
                "env must be an id, a FiniteMDP, an env or an env factory, "
                f"not {type(env).__name__}"
            )
        mdp = find_model(env)
        # With a model, every run copies this instance: a new one might sample a different map.
        if make_env is None or mdp is not None:
            return cls(partial(copy.deepcopy, env), mdp)
        env.close()
        return cls(make_env, None)

    @contextmanager
    def open_env(self) -> Iterator[Any]:
        """Yield a new env, and close it on exit."""
        env = self.make_env()
        try:
            yield env
        finally:
            if hasattr(env, "close"):
                env.close()


def make_registered_env(env_id: str, env_kwargs: Mapping[str, Any]) -> gym.Env[Any, Any]:
    """Call `gym.make`, and convert any error from an invalid id or argument to ValueError."""
    try:
        return gym.make(env_id, **env_kwargs)
    except Exception as error:
        arguments = f" with {dict(env_kwargs)}" if env_kwargs else ""
        cause = str(error).partition(" was raised from the environment creator")[0]
        if isinstance(error, KeyError) or not cause:
            cause = repr(error)
        raise ValueError(f"cannot make the env {env_id!r}{arguments}: {cause}") from error


def find_model(env: Any) -> FiniteMDP | None:
    """Return the env's model, or None if `FiniteMDP.from_env` rejects the env."""
    try:
        return env if isinstance(env, FiniteMDP) else FiniteMDP.from_env(env)
    except TypeError, ValueError:
        return None
