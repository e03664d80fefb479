"""A learner's state in the format of Stable-Baselines3's `get_parameters`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drl_agents.core.objective_names import format_objective
from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.learners.rule import RuleLearner
from drl_agents.tabular.serialization import (
    STEP_SIZE_COMPONENTS,
    Arrays,
    FileOrPath,
    export_learner,
    iterate_state,
    read_archive,
    restore_learner,
)
from drl_agents.tabular.settings import Settings
from drl_agents.tabular.task import Task
from drl_envs.arrays import Floats

type ParameterSource = FileOrPath | Mapping[str, Mapping[str, ArrayLike]]


def nest_parameters(arrays: Arrays) -> dict[str, Arrays]:
    """Return copies of `arrays`, by component and name."""
    parameters: dict[str, Arrays] = {}
    for key, array in arrays.items():
        component, name = key.split("/")
        parameters.setdefault(component, {})[name] = array.copy()
    return parameters


def read_parameters(source: ParameterSource, learner: Learner, checks_policy: bool) -> Arrays:
    """Return the learned arrays of a dict, or of a file that was saved for the same task."""
    if isinstance(source, Mapping):
        return {
            f"{component}/{name}": np.array(values)
            for component, entries in source.items()
            for name, values in dict(entries).items()
        }
    header, arrays = read_archive(source)
    task, objective = learner.task, learner.settings.objective
    settings: dict[str, Any] = {"gamma": task.gamma, "horizon": task.horizon}
    if learner.table_kind == "budgets":
        settings["objective"] = format_objective(objective)
    for name, expected in settings.items():
        if (saved := header["settings"].get(name)) != expected:
            raise ValueError(f"it was learned with {name}={saved}, not {expected}")
    saved_policy, policy = (
        () if each is None else each for each in (arrays.get("policy"), task.policy)
    )
    if checks_policy and not np.array_equal(saved_policy, policy):
        raise ValueError("it was learned for a different policy")
    excluded = ("pending/", "diagnosis/")
    return {key: arrays[key] for key in arrays if "/" in key and not key.startswith(excluded)}


def fill_learner(restored: Learner, current: Learner, arrays: Arrays, exact_match: bool) -> None:
    """Set the state of a new learner from `arrays`, and from `current` where they are missing."""
    if (restored.table_kind, restored.task.shape) == (current.table_kind, current.task.shape):
        defaults = export_learner(current)
    else:
        restored.initialise_tables()
        defaults, exact_match = export_learner(restored), True
    # Agents with other step sizes, and scalar agents of format version 1, have fewer components.
    optional = STEP_SIZE_COMPONENTS + ("counts/",) * (restored.table_kind == "scalar")
    unknown = {
        key for key in arrays.keys() - defaults.keys() if not key.startswith(STEP_SIZE_COMPONENTS)
    }
    missing = defaults.keys() - arrays.keys()
    required = {key for key in missing if exact_match and not key.startswith(optional)}
    if unknown or required:
        defect = f"{min(unknown)!r} is unknown" if unknown else f"{min(required)!r} is missing"
        raise ValueError(f"{defect}; the agents must have the same rule, support and sampling")
    restore_learner(restored, arrays if exact_match else defaults | arrays)
    restored.clear_cache()
    if restored.support is not None:
        _check_support(restored.support.atoms, current.settings)
    if isinstance(restored, RuleLearner) and "learner/behaviour_values" in missing:
        restored.behaviour_values = restored.compute_q_values().copy()
    if current.mdp is not None:
        restored.set_model(current.mdp)


def replace_learner(learner: Learner, other: Learner) -> None:
    """Turn `learner` into `other`, in place, because a running collector refers to it."""
    learner.__class__, learner.__dict__ = type(other), vars(other)


def resize_task(task: Task, n_observations: int) -> Task:
    """Return `task` with room for `n_observations`, where the policy is uniform in new states."""
    resized = replace(task, n_observations=n_observations)
    if task.policy is None:
        return resized
    return replace(
        resized, policy=_overlay(np.full(resized.shape, 1 / task.n_actions), task.policy)
    )


def resize_learner(learner: Learner, n_observations: int) -> None:
    """Append untrained states to every table of `learner`."""
    task = resize_task(learner.task, n_observations)
    resized = type(learner)(
        task, learner.settings, learner.table_kind, learner.make_rule, learner.rng
    )
    resized.support = learner.support
    resized.initialise_tables()
    for _, owner, name, value in [
        (*new, getattr(*old[1:]))
        for new, old in zip(iterate_state(resized), iterate_state(learner), strict=True)
    ]:
        setattr(owner, name, _overlay(getattr(owner, name), value) if np.ndim(value) else value)
    assert learner.statistics.counts is not None
    counts = learner.statistics.counts.export_arrays() | {"starts": resized.statistics.starts}
    resized.statistics.counts = CountedModel.from_arrays(*task.shape, counts)
    replace_learner(learner, resized)


def _overlay(array: Any, corner: Any) -> Any:
    """Return `array` with its first entries along each axis replaced by those of `corner`."""
    overlap = tuple(map(slice, np.minimum(array.shape, corner.shape)))
    array[overlap] = corner[overlap]
    return array


def _check_support(atoms: Floats, settings: Settings) -> None:
    for name, actual in (("n_atoms", atoms.size), ("v_min", atoms[0]), ("v_max", atoms[-1])):
        if (expected := getattr(settings, name)) not in (None, actual):
            raise ValueError(f"its support has {name}={actual:g}, but this agent's is {expected:g}")
