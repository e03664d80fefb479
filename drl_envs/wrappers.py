"""Inspection of Gymnasium wrapper stacks, and of overridden `step` and `reset` methods."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym

type AnyWrapper = gym.Wrapper[Any, Any, Any, Any]

# Classes are identified as "package.ClassName", so that none has to be imported.
# These are the wrappers that `gym.make` may add, innermost first.
MAKE_WRAPPERS = (
    "gymnasium.PassiveEnvChecker",
    "gymnasium.OrderEnforcing",
    "gymnasium.TimeLimit",
    "gymnasium.HumanRendering",
    "gymnasium.RenderCollection",
)
MODEL_PRESERVING_WRAPPERS = (
    *MAKE_WRAPPERS,
    "gymnasium.Wrapper",
    "gymnasium.RecordEpisodeStatistics",
    "gymnasium.RecordVideo",
    "stable_baselines3.Monitor",
)
WRAPPER_EFFECTS = (
    (gym.RewardWrapper, "changes the rewards"),
    (gym.ObservationWrapper, "changes the observations"),
    (gym.ActionWrapper, "changes the actions"),
)


def iterate_layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of `env`, outermost first, and then the unwrapped env."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def is_make_stack(wrappers: Sequence[AnyWrapper]) -> bool:
    """Return whether `gym.make` could have added these `wrappers`, given outermost first."""
    # `in` consumes the iterator, so the wrappers must be in gym.make's order, each at most once.
    remaining = iter(MAKE_WRAPPERS)
    return all(
        format_class_name(type(wrapper)) in remaining
        and find_overridden_method(wrapper, type(wrapper)) is None
        for wrapper in reversed(wrappers)
    )


def check_wrapper(wrapper: AnyWrapper) -> None:
    """Raise ValueError if `wrapper` may change the dynamics or the spaces of the env it wraps."""
    base_class = find_base_class(wrapper, MODEL_PRESERVING_WRAPPERS) or gym.Wrapper
    if method := find_overridden_method(wrapper, base_class):
        effects = (effect for cls, effect in WRAPPER_EFFECTS if isinstance(wrapper, cls))
        reason = next(effects, f"overrides {method}")
    elif wrapper.observation_space != wrapper.env.observation_space:
        reason = "changes the observation space"
    elif wrapper.action_space != wrapper.env.action_space:
        reason = "changes the action space"
    else:
        return
    raise ValueError(
        f"the wrapper {type(wrapper).__name__} {reason}, so the transition table P may not "
        "describe the wrapped env; pass env.unwrapped for the model without the wrapper"
    )


def find_overridden_method(env: object, base_class: type) -> str | None:
    """Return "step" or "reset" if a subclass or an assignment overrides that of `base_class`."""
    for name in ("step", "reset"):
        if getattr(getattr(env, name), "__func__", None) is not getattr(base_class, name):
            return name
    return None


def find_base_class(instance: object, class_names: tuple[str, ...]) -> type | None:
    """Return the first class in the MRO of `instance` that `class_names` contains."""
    mro = type(instance).__mro__
    return next((cls for cls in mro if format_class_name(cls) in class_names), None)


def format_class_name(cls: type) -> str:
    """Return "package.ClassName", where the package is the top-level one."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
