"""The conversion of a policy from a model's labels to its indices."""

import math
from typing import Any

import numpy as np

from drl_agents.planning.policies import check_policy_mask, format_position, resolve_acting_policy
from drl_agents.planning.policy_choices import (
    Choices,
    is_labelled_form,
    read_choices,
)
from drl_agents.planning.risk.frames import build_rules
from drl_agents.planning.risk.policy import RiskPolicy
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Ints
from drl_envs.labels import Labels, ModelLabels, format_labels
from drl_envs.mdp import replace_fields


def encode_policy(policy: Any, mdp: FiniteMDP, gamma: float | None = None) -> Any:
    """Return any form of `policy` as one on the indices of `mdp`.

    A dict, a Series, a DataFrame, a function and a list of text are in labels, and become arrays.
    A solution or an agent with the same labels in another order is reordered. Anything else is on
    indices already. With `gamma`, a table with ranges of the return so far becomes a `RiskPolicy`.
    """
    labels = mdp.labels
    if _is_text_list(policy):
        if len(policy) != mdp.n_states:
            raise ValueError(f"policy must have {mdp.n_states} actions, not {len(policy)}")
        policy = dict(zip(labels.states, policy, strict=True))
    if not is_labelled_form(policy, labels):
        return _match_labels(resolve_acting_policy(policy, mdp), mdp)
    is_optional, is_relevant = _classify_states(mdp)
    choices = read_choices(policy, labels, is_relevant, "model")
    default_actions = mdp.action_mask.argmax(axis=1)
    if choices.returns is not None:
        return _build_risk_policy(choices, mdp, gamma, is_optional)
    table = choices.tabulate(labels)
    is_omitted = ~table.any(axis=-1)
    check_omitted_states(is_omitted & ~is_optional, choices, labels)
    *steps, states = np.nonzero(is_omitted)
    table[*steps, states, default_actions[states]] = 1
    check_policy_mask(table, mdp.policy_mask, labels)
    return table


def _is_text_list(policy: Any) -> bool:
    is_list = isinstance(policy, list | tuple) or (isinstance(policy, np.ndarray) and policy.ndim)
    return bool(is_list) and isinstance(next(iter(policy), None), str)


def _classify_states(mdp: FiniteMDP) -> tuple[Bools, Bools]:
    """Return the states that a policy may omit, and those for which it is read.

    It may omit those with one action, and those where every action terminates with one reward.
    With labels it is not read in a terminal state, as a function may not be defined for "sold".
    """
    starts = mdp.offsets[: -1 : mdp.n_actions]

    def find_constant(values: Any) -> Any:
        return np.minimum.reduceat(values, starts) == np.maximum.reduceat(values, starts)

    is_final = np.logical_and.reduceat(mdp.terminated, starts) & find_constant(mdp.rewards)
    has_one_action = mdp.policy_mask.sum(axis=1) == 1
    is_loop = find_constant(mdp.next_states) & (mdp.next_states[starts] == np.arange(mdp.n_states))
    return is_final | has_one_action, ~(is_final & has_one_action & is_loop) | mdp.labels.is_default


def check_omitted_states(is_omitted: Bools, choices: Choices, labels: ModelLabels) -> None:
    """Raise a ValueError for the first state that `is_omitted`, (S,) or (H, S), marks."""
    for *step, state in np.argwhere(is_omitted)[:1]:
        unknown = choices.unknown_states
        raise ValueError(
            f"policy has no action for {format_position(labels, state, *step)}"
            + f"; it names {format_labels(unknown)}, which the model lacks" * bool(unknown)
        )


def _build_risk_policy(
    choices: Choices, mdp: FiniteMDP, gamma: float | None, is_optional: Bools
) -> RiskPolicy:
    states, actions, probabilities, steps, returns, _ = choices
    assert returns is not None
    if gamma is None:
        raise TypeError(
            "policy depends on the return so far, so it cannot be tabulated by state; "
            "only evaluate and monte_carlo accept such a policy"
        )
    if (probabilities != 1).any() or (steps is None and gamma < 1):
        raise ValueError(
            "a table with ranges of the return so far must be deterministic, and have a step "
            "column unless gamma=1; pass the policy itself, or load_policy of its file"
        )
    horizon = None if steps is None else int(steps.max()) + 1
    rows = states if steps is None else steps * mdp.n_states + states
    is_omitted = np.tile(~is_optional, (horizon or 1, 1))
    is_omitted.flat[rows] = False
    check_omitted_states(is_omitted, choices, mdp.labels)
    defaults = np.tile(mdp.action_mask.argmax(axis=1), (horizon or 1, 1))
    rules = build_rules(defaults, rows, returns, actions, gamma, mdp.labels)
    return RiskPolicy(mdp, rules, horizon, None, math.nan, math.nan)


def _match_labels(policy: Any, mdp: FiniteMDP) -> Any:
    """Return a solution or an agent on the indices of `mdp`, if its own labels have others."""
    own, labels = getattr(policy, "labels", mdp.labels), mdp.labels
    has_labels = isinstance(own, ModelLabels) and not (own.is_default or labels.is_default)
    if not has_labels or own[:2] == labels[:2]:
        return policy
    states, actions = (
        _find_order(own.states, labels.states),
        _find_order(own.actions, labels.actions),
    )
    if not isinstance(policy, RiskPolicy):
        return policy.policy_probabilities[..., states[:, None], actions]
    rules, origins = policy.get_rules(mdp)
    is_initial = origins[states] == mdp.n_states
    return RiskPolicy(
        replace_fields(mdp, initial_distribution=is_initial / is_initial.sum()),
        rules.reorder(states, actions),
        policy.horizon,
        None if policy.terminal_values is None else policy.terminal_values[states],
        policy.value,
        policy.gap,
    )


def _find_order(own: Labels, labels: Labels) -> Ints:
    """Return the index in a policy's `own` labels of each of the model's `labels`."""
    indices = list(map(own.find, labels))
    if len(own) != len(labels) or set(indices) != set(range(len(own))):
        raise ValueError(
            f"policy is for the {len(own):,} {own.kind}s {format_labels(own)}, but the model has "
            f"the {len(labels):,} {own.kind}s {format_labels(labels)}"
        )
    return np.array(indices)
