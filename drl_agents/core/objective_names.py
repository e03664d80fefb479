"""Objectives as text, such as ``cvar:0.25``, for the command line and for saved agents."""

from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any

from drl_agents.core.objectives import (
    CVaR,
    Entropic,
    EVaR,
    MeanCVaR,
    MeanVariance,
    Objective,
    ProbabilityAbove,
    VaR,
)

OBJECTIVES_BY_NAME: Mapping[str, Callable[..., Objective]] = frozendict(
    {
        "cvar": CVaR,
        "mean-cvar": MeanCVaR,
        "var": VaR,
        "evar": EVaR,
        "entropic": Entropic,
        "mean-variance": MeanVariance,
        "probability-above": ProbabilityAbove,
    }
)


def split_objective(text: str) -> tuple[str, list[float]]:
    """Return the name and the numbers of ``name:number,number``; no numbers if one is malformed."""
    name, _, numbers = text.lower().replace("=", ":").replace("_", "-", 1).partition(":")
    try:
        return name, list(map(float, numbers.split(",")))
    except ValueError:
        return name, []


def parse_objective(text: str, argument_name: str = "objective") -> Objective:
    """Return the objective that `text` names, or raise a ValueError about `argument_name`."""
    name, parameters = split_objective(text)
    try:
        return OBJECTIVES_BY_NAME[name](*parameters)
    except KeyError, TypeError:
        raise ValueError(
            f"{argument_name} must be one of {', '.join(OBJECTIVES_BY_NAME)} followed by its "
            f"parameters, as in cvar:0.25 or mean-cvar:0.25,0.5, not {text!r}"
        ) from None


def format_objective(objective: Any) -> str:
    """Return the text from which `parse_objective` rebuilds `objective` exactly."""
    name = next(name for name, each in OBJECTIVES_BY_NAME.items() if each is type(objective))
    return f"{name}:{','.join(repr(float(each)) for each in astuple(objective))}"
