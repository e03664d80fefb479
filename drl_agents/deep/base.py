"""`predict` and `wrap`: acting outside training, with the episode's memory."""

import warnings
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import PyTorchObs

from drl_agents.core.objectives import Objective, check_objective
from drl_agents.deep.budgeted import BudgetedAlgorithm
from drl_agents.deep.memory import (
    RewardInference,
    TrackMemory,
    add_rewards,
    build_memory,
    check_state,
    find_model,
    split_memory,
)
from drl_agents.deep.observations import convert_input, count_rows, select_rows
from drl_agents.planning.risk.memory import Memory, UnknownReward
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.mdp import export_model, restore_model

type RecurrentState = tuple[np.ndarray, ...] | None
type Prediction = tuple[Any, RecurrentState]

REMEDY = "run the env as agent.wrap(env), or pass each reward as predict(..., reward=reward)"


class DistributionalAlgorithm(BudgetedAlgorithm):
    """The base class of the deep control agents, for any action space."""

    # An agent with an objective is saved with its env's finite model, to infer rewards.
    _model_arrays: dict[str, np.ndarray] | None = None
    # Wrapped envs refer to these by index.
    _wrapped_objectives: tuple[Objective | None, ...] = (None,)

    def predict(
        self,
        observation: Any,
        state: RecurrentState = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        objective: Objective | None = None,
        *,
        reward: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
    ) -> Prediction:
        """Select an action for one observation or for each in a batch.

        Parameters
        ----------
        observation : array_like or dict
            One observation, or a batch of B. One from `wrap` contains the episode's memory, and
            needs no `state`, `episode_start`, `objective` or `reward`.
        state : tuple, optional
            The memory that the previous call returned. None starts an episode in every env.
        episode_start : array_like of bool, shape (B,), optional
            Whether each env starts an episode with this observation.
        deterministic : bool, default False
            Whether to disable ε-greedy exploration.
        objective : Objective, optional
            For a discrete agent trained for the mean: improve on its policy for this objective,
            without exploration. Where the rewards are unknown, actions are ranked as by
            `RiskRanked`.
        reward : float or array_like, shape (B,), optional
            The reward of the previous step. By default it is inferred from the training env's
            finite model, if there is one.
        action_masks : array_like of bool, shape (A,) or (B, A), optional
            The allowed actions. The default excludes those that training never allowed: in that
            observation if the space is `Discrete`, and else in any.

        Returns
        -------
        actions : numpy.int64 or ndarray
            The action, or one for each observation.
        state : tuple or None
            The memory to pass to the next call. Without an objective or a horizon, the argument.

        Raises
        ------
        UnknownReward
            If the agent was trained for an objective, and needs a reward that it cannot infer.
        ValueError, TypeError
            If an argument is invalid, or `objective` is not the one that the agent was trained for.
        """
        observation, memories = split_memory(observation, self.observation_space)
        observations, is_batch = convert_input(self.policy, observation)
        masks = self._find_masks(observations, action_masks)
        if memories is not None and objective is None:
            objective = self._wrapped_objectives[int(memories[0, 3])]
        is_greedy = deterministic or objective is not None
        objective = self._resolve_objective(objective)
        self.policy.set_training_mode(False)
        has_state = memories is None and (objective or self.horizon) is not None
        if has_state:
            memory = self._advance_memory(
                observations, state, episode_start, reward, objective, masks
            )
        elif memories is None:
            memory = build_memory(np.zeros(count_rows(observations)))
        else:
            budgets, steps, returns, _ = memories.T
            budgets = budgets if self.objective is None else np.full(steps.size, self.budget)
            memory = build_memory(budgets, steps.astype(np.intp), returns)
        actions = self._select_agreed_actions(observations, memory, objective, masks)
        actions = self._decode_actions(actions if is_greedy else self._explore(actions, masks))
        if has_state:
            state = (
                memory
                if self._inference is None
                else self._record_pairs(memory, observations, actions)
            )
        return actions if is_batch else actions[0], state

    def wrap(self, env: gym.Env[Any, Any], objective: Objective | None = None) -> TrackMemory:
        """Add the episode's memory to an env's observations, so that `predict` needs no rewards.

        Parameters
        ----------
        env : gymnasium.Env
            A single env. For a vector env, wrap each copy.
        objective : Objective, optional
            As in `predict`.

        Returns
        -------
        gymnasium.Wrapper
            An env with the observations ``{"state": ..., "memory": ...}``; a `Dict` observation
            gains the key "memory". ``info["budget"]`` is the current budget, or NaN.

        Raises
        ------
        TypeError
            If `env` is not a single Gymnasium env.
        ValueError
            If `objective` is not the one that the agent was trained for.
        """
        get_first_budget = partial(self._get_wrapped_budget, self._resolve_objective(objective))
        if objective not in self._wrapped_objectives:
            self._wrapped_objectives += (objective,)
        index = self._wrapped_objectives.index(objective)
        return TrackMemory(env, self._budgets, index, get_first_budget)

    def _resolve_objective(self, objective: Objective | None) -> Objective | None:
        """Return the objective to act on."""
        if objective is None or check_objective(objective) == self.objective:
            return self.objective
        if self.objective is not None or not isinstance(self.action_space, gym.spaces.Discrete):
            raise ValueError(
                f"the agent was trained for {self.objective or 'the mean'}, and cannot act on "
                f"{objective}; train a new {type(self).__name__} with that objective"
            )
        return objective

    def _select_first_budgets(
        self, observations: PyTorchObs, objective: Objective | None, masks: Bools | None
    ) -> Floats:
        """Return the budget of an episode that starts at each observation."""
        return np.full(count_rows(observations), self.budget)

    @torch.no_grad()
    def _select_budget_actions(
        self,
        observations: PyTorchObs,
        steps: Ints,
        budgets: Floats,
        objective: Objective | None,
        masks: Bools | None,
    ) -> np.ndarray:
        """Return the greedy actions for the current `budgets`."""
        context = self._build_context(steps, budgets, masks)
        return self._select_actions(observations, context).numpy(force=True)

    def _explore(self, actions: np.ndarray, masks: Bools | None) -> np.ndarray:
        """Hook for the exploration of `predict`."""
        return actions

    def _decode_actions(self, actions: np.ndarray) -> np.ndarray:
        if not isinstance(space := self.action_space, gym.spaces.Box):
            return actions
        unscaled = self.policy.unscale_action(actions.reshape(-1, *space.shape))
        return unscaled.clip(space.low, space.high)

    def _get_wrapped_budget(
        self, objective: Objective | None, observation: Any, info: dict[str, Any]
    ) -> float:
        observations, _ = convert_input(self.policy, observation)
        self.policy.set_training_mode(False)
        masks = self._find_masks(observations, info.get("action_mask"))
        return float(self._select_first_budgets(observations, objective, masks)[0])

    def _advance_memory(
        self,
        observations: Any,
        state: RecurrentState,
        episode_start: ArrayLike | None,
        reward: ArrayLike | None,
        objective: Objective | None,
        masks: Bools | None,
    ) -> Memory:
        """Return the memory after the step that led to `observations`."""
        memory, is_start = check_state(state, episode_start, count_rows(observations))
        if state is None and episode_start is None:
            self._warn_if_under_way(observations)
        if reward is not None:
            memory = add_rewards(memory, reward, self.gamma)
        elif objective is not None and not is_start.all():
            if self._inference is not None:
                states = observations.numpy(force=True)
                memory = self._inference.infer_returns(memory, states, is_start)
            elif self.objective is not None:
                raise UnknownReward(f"the budget depends on the previous reward; {REMEDY}")
            else:
                # A budget that is chosen anew at every step ranks the actions by the objective.
                memory = memory._replace(origins=np.full(is_start.size, np.nan))
        budgets = memory.origins.copy()
        if is_start.any():
            rows = np.flatnonzero(is_start)
            budgets[rows] = self._select_first_budgets(
                select_rows(observations, rows), objective, None if masks is None else masks[rows]
            )
        steps, returns = (memory.steps + 1) * ~is_start, memory.returns * ~is_start[memory.envs]
        return memory._replace(origins=budgets, steps=steps, returns=returns)

    def _select_agreed_actions(
        self, observations: PyTorchObs, memory: Memory, objective: Objective | None, masks: Any
    ) -> np.ndarray:
        """Return the action in each env that all of its possible returns so far lead to."""
        first_budgets, steps, _, returns, envs = memory
        budgets = self._budgets.compute_budgets(first_budgets[envs], steps[envs], returns)
        if envs.size == steps.size:
            return self._select_budget_actions(observations, steps, budgets, objective, masks)
        actions = self._select_budget_actions(
            select_rows(observations, envs),
            steps[envs],
            budgets,
            objective,
            None if masks is None else masks[envs],
        )
        agreed = actions[envs.searchsorted(np.arange(steps.size))]
        if (disputed := envs[agreed[envs] != actions]).size:
            if self.objective is not None:
                raise UnknownReward(
                    "the action depends on an earlier reward, which the observations do not "
                    f"determine; {REMEDY}"
                )
            for_mean = self._select_budget_actions(observations, steps, 0.0 * steps, None, masks)
            agreed[disputed] = for_mean[disputed]
        return agreed

    def _record_pairs(self, memory: Memory, observations: Any, actions: Ints) -> Memory:
        n_actions = self.action_space.n  # type: ignore[attr-defined]
        return memory._replace(pairs=observations.numpy(force=True) * n_actions + actions)

    def _warn_if_under_way(self, observations: Any) -> None:
        if self.objective is None or self._inference is None:
            return
        if not self._inference.mdp.initial_distribution[observations.numpy(force=True)].all():
            warnings.warn(
                "predict got no state, so it starts an episode in a state that is not initial; "
                "pass the state that the previous call returned, or use agent.wrap(env)",
                stacklevel=4,
            )

    @cached_property
    def _inference(self) -> RewardInference | None:
        """The finite model of the rewards, if there is one."""
        mdp = find_model(self.env)
        if self.env is None and self._model_arrays is not None:
            mdp = restore_model({"gamma": None, "labels": None}, self._model_arrays)
        return None if mdp is None else RewardInference(mdp, self.gamma)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        vars(self).pop("_inference", None)

    def save(self, *args: Any, **kwargs: Any) -> None:
        if self.objective is not None:
            self._model_arrays = export_model(self._inference.mdp) if self._inference else None
        super().save(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_inference", "_wrapped_objectives"]
