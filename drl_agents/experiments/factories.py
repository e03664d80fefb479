"""Agent factories: the calling convention, and lookup by registered name."""

import ast
import inspect
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from drl_agents.core.objective_names import parse_objective

ENTRY_POINT_GROUP = "drl_agents.agents"
# Matches a comma before the next setting, but not one inside a value such as [64, 64].
SETTING_SEPARATOR = re.compile(r",(?=\s*\w+\s*=)")

type Factory = Callable[..., Any]


def build_agent(factory: Factory, env: Any, seed: int) -> Any:
    """Call ``factory(env, seed=seed)``, or ``factory(env, seed)`` if it has no such keyword."""
    # `signature` rejects a partial with an unknown keyword, for which the agent has a better error.
    function = factory.func if isinstance(factory, partial) else factory
    parameters = inspect.signature(function).parameters
    accepts_seed_keyword = "seed" in parameters or any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    agent = factory(env, seed=seed) if accepts_seed_keyword else factory(env, seed)
    if not (hasattr(agent, "learn") and hasattr(agent, "num_timesteps")):
        raise TypeError(
            "a factory must return an agent, with learn, predict and num_timesteps, "
            f"not {type(agent).__name__}"
        )
    return agent


def list_registered_agents() -> dict[str, EntryPoint]:
    """Return the entry points of `ENTRY_POINT_GROUP`, sorted by name."""
    return {entry.name: entry for entry in sorted(entry_points(group=ENTRY_POINT_GROUP))}


def load_factory(specification: str, **defaults: Any) -> Factory:
    """Return the factory for ``name`` or ``name:setting=value,setting=value``."""
    name, _, settings_text = specification.partition(":")
    registered = list_registered_agents()
    if name not in registered:
        raise ValueError(f"there is no agent named {name!r}; choose from {', '.join(registered)}")
    try:
        factory = registered[name].load()
    except (ImportError, AttributeError) as error:
        raise ImportError(f"the agent {name!r} cannot be loaded: {error}") from error
    settings = parse_settings(SETTING_SEPARATOR.split(settings_text) if settings_text else None)
    if "seed" in settings:
        raise ValueError(
            f"{specification!r} cannot set a seed: each run gets one of the comparison's seeds"
        )
    return partial(factory, **defaults | settings)


def parse_settings(texts: list[str] | None) -> dict[str, Any]:
    """Parse ``name=value`` strings. A value is a Python literal, true or false, or else a str.

    That of ``objective`` names one, as in ``cvar:0.25``.
    """
    return dict(map(_parse_setting, texts or ()))


def _parse_setting(text: str) -> tuple[str, Any]:
    name, separator, value = (part.strip() for part in text.partition("="))
    if not (separator and name.isidentifier()):
        raise ValueError(f"a setting must have the form name=value, not {text!r}")
    if name == "objective" and ":" in value:
        return name, parse_objective(value)
    if value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    try:
        return name, ast.literal_eval(value)
    except SyntaxError, TypeError, ValueError:
        return name, value
