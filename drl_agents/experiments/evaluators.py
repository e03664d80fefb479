"""Factories of the policy-evaluation agents, which accept a policy by name or by path."""

from typing import Any

import numpy as np

from drl_agents.experiments.env_definition import find_model
from drl_agents.planning.models import resolve_mdp
from drl_agents.planning.solve import solve
from drl_agents.tabular.agent import TabularAgent
from drl_agents.tabular.agents import SCPE, CategoricalTD, QuantileTD
from drl_agents.tabular.environment import EnvAdapter


def resolve_policy(
    policy: Any, env: Any, gamma: float | None = None, horizon: int | None = None
) -> Any:
    """Resolve "optimal", "uniform" or a saved tabular agent's path; return a non-str unchanged."""
    if not isinstance(policy, str):
        return policy
    if policy == "optimal":
        try:
            mdp = resolve_mdp(env)
        except (TypeError, ValueError) as error:
            raise ValueError(f"policy='optimal' requires the env's model: {error}") from error
        return solve(mdp, gamma, horizon=horizon)
    if policy == "uniform":
        adapter, model = EnvAdapter(env), find_model(env)
        shape = adapter.observations.size, adapter.actions.size
        action_mask = np.ones(shape) if model is None else model.action_mask
        return action_mask / action_mask.sum(axis=1, keepdims=True)
    try:
        return TabularAgent.load(policy, env)
    except FileNotFoundError:
        raise ValueError(
            f"policy must be optimal, uniform or a saved agent's path; there is no file {policy!r}"
        ) from None


def build_scpe(env: Any, policy: Any = "optimal", **settings: Any) -> SCPE:
    """Build the agent registered as ``scpe``."""
    return SCPE(env, resolve_policy(policy, env, settings.get("gamma")), **settings)


def build_categorical_td(env: Any, policy: Any = "optimal", **settings: Any) -> CategoricalTD:
    """Build the agent registered as ``categorical-td``."""
    return CategoricalTD(env, resolve_policy(policy, env, settings.get("gamma")), **settings)


def build_quantile_td(env: Any, policy: Any = "optimal", **settings: Any) -> QuantileTD:
    """Build the agent registered as ``quantile-td``."""
    return QuantileTD(env, resolve_policy(policy, env, settings.get("gamma")), **settings)
