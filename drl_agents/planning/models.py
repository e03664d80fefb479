"""Resolution of the `mdp`, `gamma` and `horizon` arguments that the planners share."""

import math
from typing import Any, NamedTuple

import gymnasium as gym
from numpy.typing import ArrayLike

from drl_agents.planning.backward_induction import check_terminal_values
from drl_agents.planning.policies import get_policy_horizon, has_memory
from drl_agents.planning.policy_choices import is_frame, read_table_setting
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats
from drl_envs.checks import check_count, check_gamma
from drl_envs.inspection import get_step_limit, make_env

DEFAULT_GAMMA = 0.99

type Model = FiniteMDP | gym.Env[Any, Any] | str


class Setting(NamedTuple):
    """A model with the discount and the horizon of its returns."""

    mdp: FiniteMDP
    gamma: float
    horizon: int | None


def resolve_setting(
    model: Model, gamma: float | None, horizon: float | None, policy: object = None
) -> Setting:
    """Resolve a planner's arguments together, making an env from its id only once."""
    if isinstance(model, str):
        with make_env(model) as env:
            return resolve_setting(env, gamma, horizon, policy)
    mdp = resolve_mdp(model)
    if is_frame(policy):
        policy = read_table_setting(policy, mdp.labels)
    resolved_horizon = resolve_horizon(horizon, model, policy)
    return Setting(mdp, resolve_discount(gamma, mdp, policy, horizon), resolved_horizon)


def format_setting(gamma: float, horizon: int | None) -> str:
    """Format the discount and the horizon for the repr of a result."""
    return f"gamma={gamma:.12g}, horizon={horizon}"


def resolve_mdp(model: Model) -> FiniteMDP:
    """Return the model of an env or an env id; a `FiniteMDP` is returned unchanged."""
    if isinstance(model, FiniteMDP):
        return model
    if not isinstance(model, gym.Env | str):
        raise TypeError(
            f"mdp must be a FiniteMDP, a Gymnasium env or its id, not {type(model).__name__}"
        )
    return FiniteMDP.from_env(model)


def resolve_discount(
    gamma: float | None,
    mdp: FiniteMDP | None = None,
    policy: object = None,
    horizon: float | None = None,
) -> float:
    """Return the first discount that is defined: `gamma`, the model's, the policy's, or a default.

    The default is 1 if the caller's `horizon` or the policy's is finite, and otherwise 0.99.
    A policy with memory takes precedence over the model, because its budgets use its own discount.
    """
    owners = (policy, mdp) if has_memory(policy) else (mdp, policy)
    candidates = (gamma, *(getattr(owner, "gamma", None) for owner in owners))
    if (first := next((each for each in candidates if each is not None), None)) is not None:
        return check_gamma(first)
    return DEFAULT_GAMMA if resolve_horizon(horizon, policy=policy) is None else 1.0


def encode_terminal_values(terminal_values: Any, mdp: FiniteMDP) -> ArrayLike | None:
    """Return `terminal_values` by index. A dict or a Series is by label, and omits zeros."""
    if terminal_values is None:
        return None
    return mdp.state_labels.tabulate_values("terminal_values", terminal_values)


def resolve_terminal_values(
    terminal_values: ArrayLike | None, n_states: int, horizon: int | None, policy: object
) -> Floats:
    """Return the value (S,) of reaching `horizon`: as given, else the policy's, else 0.

    The policy's values apply only at the policy's own horizon.
    """
    if terminal_values is not None and horizon is None:
        raise ValueError("terminal_values needs a finite horizon; set horizon")
    if terminal_values is None and horizon == get_policy_horizon(policy):
        terminal_values = getattr(policy, "terminal_values", None)
    return check_terminal_values(terminal_values, n_states)


def resolve_horizon(horizon: float | None, env: object = None, policy: object = None) -> int | None:
    """Return the maximum number of steps per episode, or None if there is no maximum.

    `horizon` defaults to the step limit of `env`, which may be an id, and ``math.inf`` ignores that
    limit. A `FiniteMDP` has none. The result never exceeds the policy's own horizon.
    """
    if horizon is None and isinstance(env, str):
        with make_env(env) as instance:
            return resolve_horizon(None, instance, policy)
    limits = get_step_limit(env) if horizon is None else horizon, get_policy_horizon(policy)
    finite_limits = (each for each in limits if each is not None and each != math.inf)
    return min((check_count("horizon", each) for each in finite_limits), default=None)
