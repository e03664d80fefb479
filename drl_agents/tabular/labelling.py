"""The labels of an agent's model, and the conversion of a policy that is written in labels."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from drl_agents.planning.policy_choices import is_labelled_form, read_choices
from drl_agents.planning.policy_labels import check_omitted_states, encode_policy
from drl_agents.tabular.environment import EnvAdapter
from drl_agents.tabular.readout import PACKAGE_PREFIXES
from drl_agents.tabular.spaces import FiniteSpace
from drl_envs import FiniteMDP
from drl_envs.label_encoding import export_labels
from drl_envs.labels import Labels, ModelLabels


def resolve_labels(adapter: EnvAdapter, current: ModelLabels | None) -> ModelLabels | None:
    """Return the labels of the env's model, else the `current` ones, which they must not change."""
    mdp = _find_indexed_model(adapter)
    if mdp is None or (mdp.labels.is_default and not mdp.has_costs):
        return current
    if current is not None and not current.is_default and current[:2] != mdp.labels[:2]:
        raise ValueError("env must have the agent's state and action labels, in the same order")
    return mdp.labels


def encode_env_policy(policy: Any, adapter: EnvAdapter) -> Any:
    """Return `encode_policy` for any env. Without a model, its observations are the labels."""
    mdp, spaces = _find_indexed_model(adapter), (adapter.observations, adapter.actions)
    if mdp is None and hasattr(policy, "items"):
        with suppress(TypeError, ValueError):
            mdp = FiniteMDP.from_env(adapter.env)
        if mdp is None and isinstance(spaces[0], FiniteSpace):
            labels = ModelLabels(
                _list_elements("state", spaces[0]), _list_elements("action", spaces[1])
            )
            if is_labelled_form(policy, labels):
                choices = read_choices(policy, labels, np.ones(spaces[0].size, np.bool_), "env")
                policy = choices.tabulate(labels)
                check_omitted_states(~policy.any(axis=-1), choices, labels)
    return policy if mdp is None else encode_policy(policy, mdp)


def export_agent_labels(labels: ModelLabels | None) -> dict[str, Any] | None:
    """Return `export_labels`; with a warning None, because an agent is useful without them."""
    try:
        return None if labels is None else export_labels(labels)
    except TypeError as error:
        warnings.warn(
            f"{error}. The agent is saved without labels: pass its env to load to restore them",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
        return None


def _find_indexed_model(adapter: EnvAdapter) -> FiniteMDP | None:
    """Return the innermost env's model, if the observations and actions are its indices."""
    if (mdp := adapter.find_base_model()) is None:
        return None
    spaces = adapter.observation_space, adapter.action_space
    return mdp if spaces == tuple(map(Discrete, mdp.labels.shape)) else None


def _list_elements(kind: str, space: FiniteSpace) -> Labels:
    return Labels(kind, map(_convert_to_label, map(space.decode_indices, range(space.size))))


def _convert_to_label(element: Any) -> Any:
    """Return an element of a space as an int, or as nested tuples of them."""
    if isinstance(element, dict):
        raise TypeError("with a Dict space, policy must be a function or have predict")
    return tuple(map(_convert_to_label, element)) if np.iterable(element) else int(element)
