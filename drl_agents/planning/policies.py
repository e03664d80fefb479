"""The policy protocol, and the conversion of every form of policy to a table."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeIs

import numpy as np
from numpy.typing import ArrayLike

from drl_agents.core.objectives import Objective
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_indices, check_numbers, check_probabilities, format_first_index
from drl_envs.labels import ModelLabels


class Policy(Protocol):
    """Stable-Baselines3's `predict`, which all agents, solutions and risk policies implement.

    A policy may also have `gamma`, `horizon`, and a table that is read instead of `predict`:
    `policy_probabilities` (S, A) or (H, S, A), or `step_actions` (H, S). An agent with an
    `objective` has ``to_risk_policy(mdp)``.
    """

    def predict(self, observation: Any, /, *, deterministic: bool = False) -> tuple[Any, Any]: ...


class MemoryPolicy(Policy, Protocol):
    """A policy whose action depends on the episode's history."""

    def memory_model(self, mdp: FiniteMDP, gamma: float) -> tuple[FiniteMDP, Ints, Ints]: ...


# A `Policy`; a function or a dict of the observation; a table; actions (S,); or probabilities
# (S, A) or (H, S, A).
type PolicyLike = Policy | Callable[[Any], Any] | Mapping[Any, Any] | ArrayLike


def tabulate_policy(
    policy: PolicyLike,
    n_states: int,
    n_actions: int,
    *,
    action_mask: Bools | None = None,
    decode_state: Callable[[int], Any] = int,
    encode_action: Callable[[Any], int] | None = None,
) -> Floats:
    """Return π(a | s), (S, A).

    A function or a `Policy` is called with ``decode_state(state)`` for each state. It returns an
    action index or probabilities (A,), or else an action that `encode_action` maps to its index.
    """
    if has_memory(policy):
        raise TypeError(
            "policy has memory, so it cannot be tabulated by state; "
            "only evaluate and monte_carlo accept such a policy"
        )
    values: Any = getattr(policy, "policy_probabilities", None)
    if values is None:
        if hasattr(policy, "predict") or callable(policy):
            observations = map(decode_state, range(n_states))
            values = [
                _query_policy(policy, each, n_actions, encode_action) for each in observations
            ]
        elif isinstance(policy, list | tuple | range) or hasattr(policy, "__array__"):
            values = policy
        else:
            raise TypeError(
                f"policy must be actions ({n_states},), probabilities ({n_states}, {n_actions}), "
                f"a function or an object with predict, not {type(policy).__name__}"
            )
    array = check_numbers("policy", values, (n_states,), (n_states, n_actions))
    if array.ndim == 2:
        table = check_probabilities("policy", array)
    else:
        table = encode_one_hot(_check_actions("policy", array, n_actions), n_actions)
    if action_mask is not None:
        check_policy_mask(table, action_mask, ModelLabels.from_shape(n_states, n_actions))
    return table


def tabulate_model_policy(policy: PolicyLike, mdp: FiniteMDP) -> Floats:
    """Return π(a | s), (S, A), of a policy on the indices of `mdp` that takes no masked action."""
    table = tabulate_policy(policy, mdp.n_states, mdp.n_actions)
    check_policy_mask(table, mdp.policy_mask, mdp.labels)
    return table


def check_policy_mask(table: Floats, action_mask: Bools, labels: ModelLabels) -> None:
    """Raise a ValueError if the probabilities (S, A) or (H, S, A) include a masked action."""
    if (is_forbidden := (table > 0) & ~action_mask).any():
        *step, state, action = np.argwhere(is_forbidden)[0]
        raise ValueError(
            f"policy takes {labels.actions.format_label(action)} in "
            f"{format_position(labels, state, *step)}, where it is masked"
        )


def format_position(labels: ModelLabels, state: Any, step: Any = None) -> str:
    """Return, for example, "state 'worn' at step 3", for a message."""
    return labels.states.format_label(state) + ("" if step is None else f" at step {step}")


def tabulate_step_policy(policy: Any, mdp: FiniteMDP) -> Floats | Ints | None:
    """Return a step-dependent policy's actions (H, S) or probabilities (H, S, A), or else None."""
    action_mask, (n_states, n_actions) = mdp.policy_mask, mdp.labels.shape
    tables: Any
    if (actions := getattr(policy, "step_actions", None)) is not None:
        tables = check_numbers("policy.step_actions", actions, (len(actions), n_states))
        if tables.max() >= n_actions:
            raise ValueError(f"policy takes action {tables.max()}, of only {n_actions} actions")
        is_forbidden = ~action_mask[np.arange(n_states), tables]
    elif has_memory(policy):
        return None
    elif _has_three_axes(values := getattr(policy, "policy_probabilities", policy)):
        array = check_numbers("policy", values, (len(values), n_states, n_actions))
        tables = check_probabilities("policy", array)
        is_forbidden = ((tables > 0) & ~action_mask).any(axis=2)
    else:
        return None
    if is_forbidden.any():
        step, state = np.argwhere(is_forbidden)[0]
        raise ValueError(
            f"policy takes a masked action in {format_position(mdp.labels, state, step)}"
        )
    return np.asarray(tables)


def call_policy(policy: Any, observation: Any) -> Any:
    """Return the output of a function, or the deterministic action of a `Policy`."""
    if not hasattr(policy, "predict"):
        return policy(observation)
    output = policy.predict(observation, deterministic=True)
    return output[0] if isinstance(output, tuple) else output


def get_policy_horizon(policy: Any) -> float | None:
    """Return the policy's `horizon`, or the length H of probabilities (H, S, A)."""
    return len(policy) if _has_three_axes(policy) else getattr(policy, "horizon", None)


def get_objective(agent: Any) -> Objective | None:
    """Return the objective that an agent learns, or None for the mean and for other policies."""
    return agent.objective if hasattr(agent, "to_risk_policy") else None


def resolve_acting_policy(policy: Any, mdp: FiniteMDP) -> Any:
    """Return the `RiskPolicy` that an agent with an objective follows in `mdp`, else `policy`."""
    return policy.to_risk_policy(mdp) if get_objective(policy) else policy


def has_memory(policy: object) -> TypeIs[MemoryPolicy]:
    """Return whether the policy's action depends on more than the state."""
    return getattr(policy, "memory_model", None) is not None or bool(get_objective(policy))


def encode_one_hot(actions: Ints, n_actions: int) -> Floats:
    """Return the probabilities (..., A) of deterministic `actions`."""
    return np.asarray(np.arange(n_actions) == actions[..., None], dtype=np.float64)


def sample_actions(weights: Floats, rng: np.random.Generator) -> Ints:
    """Sample an action for each row of `weights` (n, A), in proportion to its weight."""
    sums = np.cumsum(weights, axis=1)
    actions: Ints = (sums > (rng.random(len(sums)) * sums[:, -1])[:, None]).argmax(axis=1)
    return actions


def restrict_policy(policy: Floats, is_available: Bools) -> Floats:
    """Renormalise `policy` (S, A) over the available actions; uniformly where it takes none."""
    weights = policy * is_available
    weights = np.where(weights.any(axis=1, keepdims=True), weights, is_available)
    restricted: Floats = weights / weights.sum(axis=1, keepdims=True)
    return restricted


def _has_three_axes(values: Any) -> bool:
    for _ in range(3):
        is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        if not (is_sequence and len(values)):
            return False
        values = next(iter(values))
    return True


def _query_policy(
    policy: Any, observation: Any, n_actions: int, encode_action: Callable[[Any], int] | None
) -> Floats:
    """Return the action probabilities (A,) of a function or a `Policy` for one observation."""
    output = call_policy(policy, observation)
    if encode_action is not None:
        output = encode_action(output)
    name = f"policy({observation!r})"
    array = check_numbers(name, output, (), (1,), (n_actions,))
    if array.size > 1 or (array.shape == (n_actions,) and array[0] != 0):
        return check_probabilities(name, array)
    return encode_one_hot(_check_actions(name, array.reshape(()), n_actions), n_actions)


def _check_actions(name: str, actions: Any, n_actions: int) -> Ints:
    """Return action indices. Integral floats are accepted, as ``np.ones(n_states)`` gives them."""
    if actions.dtype.kind in "iu":
        return check_indices(name, actions, n_actions)
    if (is_invalid := ~np.isin(actions, np.arange(n_actions))).any():
        raise ValueError(
            f"{format_first_index(name, is_invalid)} must be an action from 0 to {n_actions - 1}, "
            f"not {actions[is_invalid][0]}"
        )
    indices: Ints = actions.astype(np.intp)
    return indices
