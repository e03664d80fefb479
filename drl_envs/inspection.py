"""Extraction of the model and the step limit of a Gymnasium env.

The envs are built on `FiniteMDP`, so this module imports neither. It receives the model's
constructor as an argument, and identifies env classes by name, as it does Gymnasium's.
"""

from collections.abc import Iterator
from typing import Any, cast

import gymnasium as gym

from drl_envs.model_arrays import ModelArrays
from drl_envs.probing import probe_model
from drl_envs.toy_text import TableReader
from drl_envs.wrappers import (
    check_wrapper,
    find_base_class,
    find_overridden_method,
    format_class_name,
    iterate_layers,
)

MODEL_ENV_CLASS = "drl_envs.FiniteMDPEnv"
MODEL_VECTOR_ENV_CLASS = "drl_envs.FiniteMDPVectorEnv"
# The `step` of these classes samples from their table P, so they need no probing.
TABLE_DRIVEN_CLASSES = (
    MODEL_ENV_CLASS,
    "gymnasium.FrozenLakeEnv",
    "gymnasium.TaxiEnv",
    "gymnasium.CliffWalkingEnv",
)


def make_env(env_id: str) -> gym.Env[Any, Any]:
    """Return ``gym.make(env_id)``; raise ValueError if that fails."""
    try:
        return gym.make(env_id)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"cannot make the env {env_id!r}: {error}") from error


def get_step_limit(env: object) -> int | None:
    """Return the least step limit of a single or vector env, or None if it has none.

    The limits are those of `TimeLimit` wrappers and the `step_limit` of this package's envs.
    """
    if isinstance(env, gym.vector.VectorEnv):
        return min(filter(None, _iterate_vector_limits(env.unwrapped)), default=None)
    *wrappers, unwrapped = iterate_layers(env)
    limits = [
        each._max_episode_steps for each in wrappers if isinstance(each, gym.wrappers.TimeLimit)
    ]
    if find_base_class(unwrapped, (MODEL_ENV_CLASS,)):
        limits.append(unwrapped.step_limit)
    return min(filter(None, limits), default=None)


def _iterate_vector_limits(envs: Any) -> Iterator[int | None]:
    if isinstance(envs, gym.vector.SyncVectorEnv):
        yield from map(get_step_limit, envs.envs)
    elif isinstance(envs, gym.vector.AsyncVectorEnv):
        # The sub-envs are in other processes, so inspect local copies.
        for make_copy in set(envs.env_fns):
            with make_copy() as copy:
                yield get_step_limit(copy)
    elif find_base_class(envs, (MODEL_VECTOR_ENV_CLASS,)):
        yield envs.step_limit
    else:
        yield getattr(envs, "max_episode_steps", None)


def extract_model[ModelT: ModelArrays](env: Any, read_table: TableReader[ModelT]) -> ModelT:
    """Return the `mdp` of an env of this package, or `read_table` of another env's table P."""
    if isinstance(env, str):
        with make_env(env) as instance:
            return extract_model(instance, read_table)
    if format_class_name(type(env)) == MODEL_VECTOR_ENV_CLASS:
        return cast(ModelT, env.mdp)
    if not isinstance(env, gym.Env):
        raise TypeError(f"env must be a single Gymnasium env or an id, not {type(env).__name__}")

    *wrappers, unwrapped = iterate_layers(env)
    if not hasattr(unwrapped, "P"):
        raise ValueError(f"{type(unwrapped).__name__} has no transition table P")
    for wrapper in wrappers:
        check_wrapper(wrapper)
    base_class = find_base_class(unwrapped, TABLE_DRIVEN_CLASSES)
    if method := find_overridden_method(unwrapped, base_class or type(unwrapped)):
        raise ValueError(
            f"{type(unwrapped).__name__} overrides {method}, so its dynamics may differ from its "
            "transition table P; FiniteMDP.from_outcomes reads P without this check"
        )
    if base_class is None:
        return probe_model(unwrapped, read_table)
    if getattr(unwrapped, "fickle_passenger", False):
        raise ValueError(
            "with fickle_passenger=True, Taxi's dynamics differ from its transition table P, "
            "which omits the passenger's change of destination"
        )
    if format_class_name(base_class) == MODEL_ENV_CLASS:
        return cast(ModelT, unwrapped.mdp)
    return read_table(unwrapped.P, unwrapped.initial_state_distrib)
