"""From an agent's class and keywords to its settings, its task and the kind of its table."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from drl_agents.planning.models import resolve_discount
from drl_agents.tabular.indexing import Indexing
from drl_agents.tabular.learners.base import TableKind
from drl_agents.tabular.observed_space import ObservedSpace
from drl_agents.tabular.readout import PACKAGE_PREFIXES
from drl_agents.tabular.settings import Settings, list_keywords
from drl_agents.tabular.task import Task
from drl_envs.checks import check_array_size


def parse_keywords(
    class_name: str, keywords: dict[str, Any], unused: Collection[str], is_categorical: bool
) -> Settings:
    """Return the validated settings, in which the `unused` ones are None."""
    if unknown := keywords.keys() - list_keywords(unused=()):
        raise TypeError(
            f"{class_name} has no keyword {min(unknown)!r}; "
            f"it takes {', '.join(list_keywords(unused))}"
        )
    ignored = [name for name in unused if keywords.get(name) is not None]
    if "objective" in ignored:
        raise TypeError(
            f"{class_name} cannot learn an objective; use SpeedyCategoricalControl, "
            "CategoricalQLearning or ModelBasedCategorical"
        )
    # One dict of keywords may serve several agents, so another agent's keyword is no error.
    for name in ignored:
        warnings.warn(f"{class_name} ignores {name}", skip_file_prefixes=PACKAGE_PREFIXES)
    settings = Settings(**keywords).clear_keywords(ignored)
    if settings.objective and (settings.rule == "unadjusted" or settings.initial is not None):
        raise ValueError('objective cannot be combined with initial or rule="unadjusted"')
    if is_categorical and isinstance(settings.initial, np.ndarray):
        if settings.v_min is None or settings.v_max is None or not settings.initial.ndim:
            raise ValueError(
                "initial must hold probabilities of shape (S, A, N) or (N,), "
                "and v_min and v_max must give their support"
            )
        settings.n_atoms = settings.n_atoms or settings.initial.shape[-1]
    return settings


def choose_table_kind(
    settings: Settings, kinds: Collection[TableKind], is_categorical: bool
) -> TableKind:
    """Choose among `kinds`. Each pair has its own atoms, unless the paper's algorithm is meant."""
    if not is_categorical:
        return "scalar"
    if settings.objective is not None and "budgets" in kinds:
        return "budgets"
    is_paper = settings.has_support or settings.rule == "unadjusted"
    is_paper |= settings.initial is not None or settings.burn_in is not None
    return "shared" if "pairwise" not in kinds or (is_paper and "shared" in kinds) else "pairwise"


def build_task(indexing: Indexing, settings: Settings) -> Task:
    """Return the control task on these spaces."""
    observations, n_actions = indexing.observations, indexing.actions.size
    gamma, can_grow = resolve_discount(settings.gamma), isinstance(observations, ObservedSpace)
    task = Task(observations.size, n_actions, gamma, None, settings.horizon, can_grow)
    check_array_size("this agent's table (states × actions)", *task.shape)
    return task
