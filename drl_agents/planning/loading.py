"""Loading of the policies that `solve` returns."""

import os
from typing import Any

from drl_agents.core.objective_names import OBJECTIVES_BY_NAME
from drl_agents.core.objectives import CVaR, Objective
from drl_agents.planning.backward_induction import check_terminal_values
from drl_agents.planning.policy_files import POLICY_FORMAT
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.planning.risk.rules import ActionTable, DecisionRules, Segments, encode_keys
from drl_agents.planning.values import Solution
from drl_envs import FiniteMDP
from drl_envs.archives import Arrays
from drl_envs.checks import (
    check_count,
    check_finite,
    check_gamma,
    check_indices,
    check_number,
    check_numbers,
)
from drl_envs.label_encoding import restore_labels
from drl_envs.mdp import restore_model


def load_policy(path: str | os.PathLike[str]) -> RiskPolicy | Solution:
    """Load a policy that its `save` method wrote. It needs no model, and runs no code in the file.

    Parameters
    ----------
    path : str or path-like
        The saved file.

    Returns
    -------
    RiskPolicy or Solution
        The class that was saved, with the labels of its model.

    Raises
    ------
    ValueError
        If the file is damaged, is not a saved policy, or is from a newer release.
    OSError
        If the file cannot be read.
    """
    return POLICY_FORMAT.read_file(path, _build_policy)


def _build_policy(header: dict[str, Any], arrays: Arrays) -> RiskPolicy | Solution:
    build = _build_solution if header["class"] == "Solution" else _build_risk_policy
    return build(header, arrays)


def _build_solution(header: dict[str, Any], arrays: Arrays) -> Solution:
    n_states, n_actions = (q_values := check_numbers("q_values", arrays["q_values"])).shape
    actions = check_indices(
        "policy", check_numbers("policy", arrays["policy"], (n_states,)), n_actions
    )
    return Solution(
        actions,
        q_values,
        check_number("value", header["value"]),
        check_gamma(header["gamma"]),
        restore_labels(header.get("labels"), n_states, n_actions),
    )


def _build_risk_policy(header: dict[str, Any], arrays: Arrays) -> RiskPolicy:
    mdp = restore_model(header, arrays)
    n_states = mdp.n_states
    tables = tuple(_build_table(arrays, index, mdp) for index in range(header["table_count"]))
    indices, budgets = (
        check_numbers(name, arrays[name], (n_states + 1,))
        for name in ("table_indices", "initial_budgets")
    )
    rules = DecisionRules(
        tables,
        check_indices("table_indices", indices, len(tables)),
        budgets,
        check_gamma(header["gamma"]),
        check_number("slack", header["slack"], low=0),
    )
    constraint = header["constraint"] and (
        CVaR(header["constraint"][0]),
        float(header["constraint"][1]),
    )
    return RiskPolicy(
        mdp,
        rules,
        header["horizon"] and check_count("horizon", header["horizon"]),
        check_terminal_values(arrays["terminal_values"], n_states)
        if "terminal_values" in arrays
        else None,
        float(header["value"]),
        float(header["gap"]),
        header["objective"] and _build_objective(*header["objective"]),
        constraint,
    )


def _build_table(arrays: Arrays, index: int, mdp: FiniteMDP) -> ActionTable:
    defaults, rows, thresholds, actions = (
        arrays[f"{name}_{index}"] for name in ("defaults", *Segments._fields)
    )
    check_numbers("defaults", defaults, (max(len(defaults), 1), mdp.n_states))
    check_indices("defaults", defaults, mdp.n_actions)
    segments = Segments(
        check_indices("rows", check_numbers("rows", rows, (rows.size,)), defaults.size),
        check_finite("thresholds", check_numbers("thresholds", thresholds, rows.shape)),
        check_indices("actions", check_numbers("actions", actions, rows.shape), mdp.n_actions),
    )
    if ((keys := encode_keys(rows, thresholds))[1:] < keys[:-1]).any():
        raise ValueError("its thresholds are not sorted")
    return ActionTable(defaults, segments)


def _build_objective(name: str, parameters: list[float]) -> Objective:
    return {each.__name__: each for each in OBJECTIVES_BY_NAME.values()}[name](*parameters)
