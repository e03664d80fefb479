"""The policy with memory that `solve` returns for a risk objective or a horizon."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from drl_agents.core.objectives import CVaR, Objective
from drl_agents.planning.models import Model, format_setting, resolve_mdp
from drl_agents.planning.policy_files import POLICY_FORMAT
from drl_agents.planning.risk.frames import tabulate_rules
from drl_agents.planning.risk.memory import Memory, Tracker
from drl_agents.planning.risk.product import build_product
from drl_agents.planning.risk.rules import DecisionRules
from drl_agents.planning.risk.wrapper import TrackBudget
from drl_agents.planning.values import check_state_batch
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import (
    check_count,
    check_finite,
    check_flags,
    check_gamma,
    check_index,
    check_indices,
)
from drl_envs.label_encoding import export_labels
from drl_envs.mdp import export_model


class RiskPolicy:
    """A deterministic policy that is optimal for a risk objective, a constraint or a horizon.

    `solve` creates it. Its action depends on the state, the step and the return so far, through a
    budget b: the return that the rest of the episode has to reach. A reward r makes it (b - r)/γ.

    Attributes
    ----------
    value : float
        The objective of the policy's return from the initial distribution; a numerical estimate
        where `gap` is not 0 and the possible returns are too many to enumerate.
    gap : float
        0 if the solution is exact. Otherwise the policy's true objective and the optimum are within
        `gap` of each other and of `value`.
    budget : float
        The initial budget, or NaN if the policy needs none.
    objective : Objective or None
        The objective that was maximised; None for the mean.
    constraint : tuple of CVaR and float, or None
        The measure and its minimum, under which the mean was maximised.
    gamma : float
        The discount, which `evaluate` and `monte_carlo` use by default.
    horizon : int or None
        The maximum number of steps per episode; None if there is no maximum.
    terminal_values : ndarray of shape (S,), or None
        The value of each state for an episode that reaches the horizon.
    labels : ModelLabels
        The model's `states` and `actions`, which `get_action` and `to_frame` use, and `has_costs`.

    Examples
    --------
    After a first reward of 0 or 4, action 0 pays 2, and action 1 pays 0 or 6.

    >>> from drl_agents import CVaR, solve
    >>> first = [(1 / 8, 1, 0.0, False), (7 / 8, 1, 4.0, False)]
    >>> second = [[(1.0, 1, 2.0, True)], [(0.5, 1, 0.0, True), (0.5, 1, 6.0, True)]]
    >>> mdp = FiniteMDP.from_outcomes([[first, first], second], gamma=1)
    >>> policy = solve(mdp, objective=CVaR(0.25))
    >>> policy.value, policy.gap
    (4.5, 0.0)
    >>> [int(policy.get_action(1, step=1, accumulated_return=reward)) for reward in (0, 4)]
    [1, 0]
    """

    tracker_class = Tracker

    def __init__(
        self,
        mdp: FiniteMDP,
        rules: DecisionRules,
        horizon: int | None,
        terminal_values: Floats | None,
        value: float,
        gap: float,
        objective: Objective | None = None,
        constraint: tuple[CVaR, float] | None = None,
    ) -> None:
        self._mdp, self._rules, self._tracker = mdp, rules, self.tracker_class(mdp, rules)
        self._encode: Callable[[Any], Any] | None = None
        self._decode: Callable[[Any], Any] = np.intp
        self.objective, self.constraint, self.labels = objective, constraint, mdp.labels
        self.gamma, self.horizon, self.terminal_values = rules.gamma, horizon, terminal_values
        self.budget, self.value, self.gap = (
            float(rules.initial_budgets[-1]),
            float(value),
            float(gap),
        )

    def __repr__(self) -> str:
        goal = f"constraint={self.constraint}" if self.constraint else f"objective={self.objective}"
        setting = format_setting(self.gamma, self.horizon)
        return f"RiskPolicy({goal}, value={self.value:.8g}, gap={self.gap:.3g}, {setting})"

    @property
    def step_actions(self) -> Ints | None:
        """The actions (H, S), if the policy has a horizon and depends on nothing but the step."""
        (table, *others), rules = self._rules.tables, self._rules
        return (
            None
            if others or rules.has_budget or rules.layer_count != self.horizon
            else table.defaults
        )

    def get_action(
        self,
        state: Any,
        step: int = 0,
        accumulated_return: ArrayLike = 0.0,
        initial_state: Any = None,
    ) -> Any:
        """Return the action at any point of an episode, with no hidden state.

        Parameters
        ----------
        state : hashable, or list or array of shape (n,)
            The label of the current state, which is its index if the model has no labels.
        step : int, default 0
            The number of steps taken so far.
        accumulated_return : float or array_like, shape (n,), default 0
            The sum of the rewards so far, discounted to step 0. Costs are negative.
        initial_state : hashable, optional
            The state in which the episode began, to act optimally for that state alone. By default
            the episode began in the initial distribution; or in `state`, if `step` and
            `accumulated_return` are 0.

        Returns
        -------
        hashable, or ndarray of shape (n,)
            The label of the action.

        Raises
        ------
        TypeError, ValueError
            If an argument is out of range, or `step` is not below the horizon.
        """
        if (step := check_count("step", step, minimum=0)) >= (self.horizon or np.inf):
            raise ValueError(f"step must be below horizon={self.horizon}, not {step}")
        states, returns = (
            self._encode_labels("state", state),
            check_finite("accumulated_return", accumulated_return),
        )
        if returns.ndim > 1 or (returns.ndim and states.ndim and returns.size != states.size):
            raise ValueError(
                "accumulated_return must be one number, or one for each state, "
                f"not shape {returns.shape}"
            )
        states, returns = np.broadcast_arrays(states, returns)
        is_start = (returns == 0) & (step == 0 and initial_state is None)
        origins = np.where(is_start, self._tracker.origins[states], self._get_origin(initial_state))
        actions = self._rules.get_actions(origins.ravel(), step, states.ravel(), returns.ravel())
        return self.labels.actions.decode(self._decode(actions.reshape(states.shape)[()]))

    def predict(
        self,
        observation: ArrayLike | Mapping[str, ArrayLike],
        state: tuple[Any, ...] | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        *,
        reward: ArrayLike | None = None,
    ) -> tuple[Any, tuple[Any, ...] | None]:
        """Return the action, with the signature of Stable-Baselines3's `predict`.

        Parameters
        ----------
        observation : int, array_like of int with shape (n,) or (n, 1), or dict
            One state index, a batch of them, or an observation from `wrap`. The last contains the
            memory, and needs none of the other arguments.
        state : tuple, optional
            The memory that the previous call returned. None starts an episode in every env.
        episode_start : array_like of bool, shape (n,), optional
            Whether each env starts an episode with this observation.
        deterministic : bool, default False
            Ignored: the policy is deterministic.
        reward : float or array_like, shape (n,), optional
            The reward of the previous step. By default it is inferred from the model.

        Returns
        -------
        action : int or ndarray of int, shape (n,)
            The action for each observation.
        state : tuple or None
            The memory to pass to the next call.

        Raises
        ------
        UnknownReward
            If the action depends on a reward that was not passed and cannot be inferred.
        ValueError
            If an argument is out of range or has another shape.
        TypeError
            If `observation` is not an integer or an integer array.

        Warns
        -----
        UserWarning
            If a reward must be inferred for a transition that the model lacks, or if `state` and
            `episode_start` are None in a non-initial state whose action depends on the history.
        """
        if self.is_wrapped(observation):
            assert isinstance(observation, Mapping)
            return self._predict_wrapped(observation["state"], observation["memory"]), state
        states = self._encode_states("observation", observation)
        if state is None:
            if episode_start is None:
                self._warn_if_under_way(states.ravel())
            memory = self._tracker.start(states.ravel())
        else:
            memory = self._advance(state, states.ravel(), episode_start, reward)
        return self._decode((memory.pairs % self._mdp.n_actions).reshape(states.shape)[()]), memory

    def wrap(
        self, env: gym.Env[Any, Any], state_index: Callable[[Any], int] | None = None
    ) -> TrackBudget:
        """Add the policy's memory to an env's observations, so that `predict` needs no rewards.

        Parameters
        ----------
        env : gymnasium.Env
            A single env. For a vector env, wrap each copy.
        state_index : callable, optional
            Maps an observation to its state index. Required unless the observation space is
            ``Discrete(S)``.

        Returns
        -------
        gymnasium.Wrapper
            An env with the observations ``{"state": ..., "memory": ...}``. ``info["budget"]`` is
            the current budget, or NaN if the policy needs none.

        Raises
        ------
        TypeError
            If `env` is not a single Gymnasium env.
        ValueError
            If `state_index` is required and missing.
        """
        return TrackBudget(env, self._tracker, state_index or self._encode)

    def with_spaces(
        self, encode_observations: Callable[[Any], Any], decode_actions: Callable[[Any], Any]
    ) -> RiskPolicy:
        """Return a copy that takes an env's own observations, and returns its own actions.

        Parameters
        ----------
        encode_observations : callable
            Maps one observation to its state index, and a batch to indices of shape (n,).
        decode_actions : callable
            Maps one action index, or indices of shape (n,), to the env's actions.

        Returns
        -------
        RiskPolicy
        """
        policy = copy.copy(self)
        policy._encode, policy._decode = encode_observations, decode_actions
        return policy

    def to_frame(self, initial_state: Any = None) -> pd.DataFrame:
        """Return the policy as a table, in the labels of its model.

        Parameters
        ----------
        initial_state : hashable, optional
            The state in which episodes begin; by default, the initial distribution.

        Returns
        -------
        pandas.DataFrame
            In each "state" at each "step", the policy takes "action" if the return so far is at
            least "min_return" and below "max_return". Columns that do not matter are omitted.
            With costs, the cost so far is above "min_cost" and at most "max_cost".
        """
        origin = self._mdp.n_states
        if initial_state is not None:
            origin = self.labels.states.encode("initial_state", initial_state)
        # A learned policy has no value, and its model may lack rewards.
        rewards = None if np.isnan(self.value) else self._mdp.rewards
        return tabulate_rules(self._rules, origin, self.horizon, self.labels, rewards)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy atomically, without pickle, for `load_policy`.

        Parameters
        ----------
        path : str or path-like
            The file, which is a NumPy ``.npz`` archive. `with_spaces`'s functions are not saved.

        Raises
        ------
        TypeError
            If a label cannot be saved, as in `FiniteMDP.save`.
        """
        rules, objective, constraint = self._rules, self.objective, self.constraint
        header = {name: getattr(self, name) for name in ("value", "gap", "gamma", "horizon")} | {
            "class": "RiskPolicy",
            "objective": objective
            and [type(objective).__name__, list(map(float, astuple(objective)))],  # type: ignore[call-overload]
            "constraint": constraint and [float(constraint[0].alpha), constraint[1]],
            "table_count": len(rules.tables),
            "slack": rules.slack,
            "labels": export_labels(self.labels),
        }
        arrays = export_model(self._mdp)  # From which the policy infers rewards.
        arrays |= {"table_indices": rules.table_indices, "initial_budgets": rules.initial_budgets}
        for index, table in enumerate(rules.tables):
            members = {"defaults": table.defaults, **table.segments._asdict()}
            arrays |= {f"{name}_{index}": array for name, array in members.items()}
        if self.terminal_values is not None:
            arrays["terminal_values"] = self.terminal_values
        POLICY_FORMAT.write_file(path, header, arrays)

    @staticmethod
    def is_wrapped(observation: object) -> bool:
        """Return whether an observation comes from `wrap`.

        Parameters
        ----------
        observation : object
            One observation, or a batch.

        Returns
        -------
        bool
            True for a mapping with exactly the keys "state" and "memory".
        """
        return isinstance(observation, Mapping) and observation.keys() == {"state", "memory"}

    def memory_model(self, mdp: Model, gamma: float | None = None) -> tuple[FiniteMDP, Ints, Ints]:
        """Build the product of a model and the policy's memory, in which the policy is Markov.

        It is exact up to 2 million outcomes. Beyond that the budgets are rounded.

        Parameters
        ----------
        mdp : FiniteMDP, gymnasium.Env or str
            A model with the states and actions of the one that was solved.
        gamma : float, optional
            The discount of the product model. Defaults to the policy's.

        Returns
        -------
        model : FiniteMDP
            The model whose M states are the memories that are reachable in `mdp`.
        actions : ndarray of int, shape (M,)
            The policy's action for each memory.
        entry_states : ndarray of int, shape (S,)
            The initial memory of an episode that starts in each state of `mdp`.

        Raises
        ------
        ValueError
            If the numbers of states or actions differ, or the policy takes a masked action.
        """
        gamma = self.gamma if gamma is None else check_gamma(gamma)
        model = resolve_mdp(mdp)
        return build_product(model, *self.get_rules(model), gamma)

    def get_rules(self, mdp: FiniteMDP) -> tuple[DecisionRules, Ints]:
        """Return what `evaluate` and `monte_carlo` run in place of `predict`.

        Parameters
        ----------
        mdp : FiniteMDP
            A model with the states and actions of the one that was solved.

        Returns
        -------
        rules : DecisionRules
            The vectorised policy, on indices.
        origins : ndarray of int, shape (S,)
            The origin of an episode that starts in each state.
        """
        if mdp.action_mask.shape != (own := self._mdp).action_mask.shape:
            raise ValueError(
                f"policy is for {own.n_states} states and {own.n_actions} actions, "
                f"but the model has {mdp.n_states} and {mdp.n_actions}"
            )
        return self._rules, self._tracker.origins

    def _encode_states(self, name: str, observations: Any) -> Ints:
        states = observations if self._encode is None else self._encode(observations)
        return check_state_batch(name, states, self._mdp.n_states)

    def _encode_labels(self, name: str, states: Any) -> Ints:
        if self.labels.states.is_default:
            return self._encode_states(name, states)
        return self.labels.states.encode_batch(name, states)

    def _get_origin(self, initial_state: Any) -> int:
        if initial_state is None:
            return self._mdp.n_states
        return check_index(
            "initial_state", self._encode_labels("initial_state", initial_state), self._mdp.n_states
        )

    def _predict_wrapped(self, state: ArrayLike, memory: ArrayLike) -> Any:
        states, memory = (
            check_state_batch("state", state, self._mdp.n_states),
            check_finite("memory", memory),
        )
        if (
            memory.size != 3 * states.size
            or memory.shape[-1:] != (3,)
            or (memory[..., :2] < 0).any()
        ):
            raise ValueError("observation['memory'] must be as the env of policy.wrap returns it")
        indices, steps, returns = memory.reshape(-1, 3).T
        origins = check_indices("memory", indices.astype(np.intp), self._mdp.n_states + 1)
        actions = self._rules.get_actions(origins, steps.astype(np.intp), states.ravel(), returns)
        return self._decode(actions.reshape(states.shape)[()])

    def _advance(
        self,
        memory: object,
        states: Ints,
        episode_start: ArrayLike | None,
        reward: ArrayLike | None,
    ) -> Memory:
        if not isinstance(memory, Memory) or memory.steps.size != states.size:
            raise ValueError(
                f"state must be None, or the state that predict returned for {states.size} "
                "observation(s)"
            )
        is_start = np.zeros(states.size, dtype=bool)
        if episode_start is not None:
            is_start = check_flags("episode_start", np.ravel(episode_start), states.shape)
        rewards = None if reward is None else check_finite("reward", reward).ravel()
        if rewards is not None and rewards.size != states.size:
            raise ValueError(f"reward must have {states.size} entries, not {rewards.size}")
        return self._tracker.advance(memory, states, is_start, rewards)

    def _warn_if_under_way(self, states: Ints) -> None:
        """A caller that drops `state` would restart the policy at every step, and not know it."""
        strays = states[self._mdp.initial_distribution[states] == 0]
        if strays.size and (doubtful := strays[self._tracker.needs_memory[strays]]).size:
            warnings.warn(
                f"state=None, but observation {doubtful[0]} is not an initial state and its action "
                "depends on the history; assuming that an episode starts there. Pass the state "
                "that predict returned, or episode_start, or run the env as policy.wrap(env)",
                stacklevel=3,
            )
