"""The return distributions of a deep agent, and action selection by a risk objective."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib import QRDQN
from stable_baselines3.common.type_aliases import PyTorchObs

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import Objective, check_objective
from drl_agents.deep.base import DistributionalAlgorithm, Prediction, RecurrentState
from drl_agents.deep.buffers import Context
from drl_agents.deep.improvement import rank_actions
from drl_agents.deep.losses import Particles
from drl_agents.deep.masks import check_masks
from drl_agents.deep.memory import split_memory
from drl_agents.deep.observations import convert_input, count_rows
from drl_envs.checks import check_count, check_finite

type DeepAgent = DistributionalAlgorithm | QRDQN


@torch.no_grad()
def return_distribution(
    model: DeepAgent, obs: Any, action: ArrayLike | None = None
) -> ReturnDistribution:
    """Return a deep agent's estimate of the return distribution Z(obs, action).

    It draws no random numbers, so calling it from a callback does not change a seeded run.

    Parameters
    ----------
    model : object
        A control agent of `drl_agents.deep`, or sb3-contrib's `QRDQN`.
    obs : array_like or dict
        One observation as `predict` accepts it, or a batch of size 1. With an objective or a
        horizon it is taken as the start of an episode, unless it comes from ``model.wrap(env)``.
    action : int or array_like, optional
        The first action. The default is the greedy one.

    Returns
    -------
    ReturnDistribution
        Continuous quantile functions (IQN, NDQFN, SPLDQN) are discretised at 512 levels.

    Raises
    ------
    ValueError
        If `obs` is not one valid observation, or `action` is out of range.
    TypeError
        If `model` is of another class, `obs` is not numeric, or `action` is not an integer.

    Examples
    --------
    >>> from drl_agents.deep import C51
    >>> model = C51("MlpPolicy", "FrozenLake-v1", n_atoms=3, v_min=0, v_max=1, seed=0)
    >>> return_distribution(model, obs=0, action=2).atoms.tolist()
    [0.0, 0.5, 1.0]
    """
    observations, context, _ = _read_inputs(_check_model(model), obs, None)
    if (row_count := count_rows(observations)) != 1:
        raise ValueError(f"obs must be one observation, not a batch of {row_count}")
    if isinstance(space := model.action_space, spaces.Box):
        distributions, index = _compute_box_distribution(model, observations, context, action), 0
    else:
        distributions = _compute_distributions(model, observations, context)
        if action is not None:
            index = check_count("action", np.asarray(action).squeeze().tolist(), minimum=0)
        elif isinstance(model, DistributionalAlgorithm):
            index = int(model._select_actions(observations, context))
        else:
            index = int(model.policy(observations))
        if index >= (n_actions := space.n):  # type: ignore[attr-defined]
            raise ValueError(f"action must be from 0 to {n_actions - 1}, not {index}")
    return ReturnDistribution(
        *(each.reshape(-1, each.shape[-1])[index] for each in distributions.to_arrays())
    )


@dataclass(frozen=True)
class RiskRanked:
    """The policy that selects the action whose return distribution maximises `objective`.

    The distributions assume that later actions maximise the mean, so this is a heuristic: it does
    not optimise the objective of the whole episode. Ties are broken by the higher mean.

    Parameters
    ----------
    model : QRDQN
        An agent of `drl_agents.deep`, or sb3-contrib's `QRDQN`.
    objective : CVaR, VaR, MeanVariance or ProbabilityAbove
        The ranking criterion.

    Raises
    ------
    TypeError
        If `model` or `objective` is of another class.

    Examples
    --------
    >>> from drl_agents import CVaR
    >>> policy = RiskRanked(QRDQN("MlpPolicy", "CartPole-v1", seed=0), CVaR(0.25))
    >>> actions, _ = policy.predict(np.zeros((3, 4)))
    >>> actions.shape
    (3,)
    """

    model: QRDQN
    objective: Objective

    def __post_init__(self) -> None:
        if not isinstance(_check_model(self.model).action_space, spaces.Discrete):
            raise TypeError("model must have Discrete actions")
        check_objective(self.objective)

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: ArrayLike | None = None,
    ) -> Prediction:
        """Select an action for one observation or for each in a batch, without exploration.

        Parameters
        ----------
        observation : array_like or dict
            One observation, or a batch of B.
        state, episode_start, deterministic : optional
            Unused; part of SB3's interface.
        action_masks : array_like of bool, shape (A,) or (B, A), optional
            The allowed actions, as in the agent's `predict`.

        Returns
        -------
        actions : numpy.int64, or ndarray of shape (B,)
        state
            The argument `state`.

        Raises
        ------
        ValueError
            If `observation` is not finite or does not match the observation space.
        """
        observations, context, is_batch = _read_inputs(self.model, observation, action_masks)
        distributions = _compute_distributions(self.model, observations, context)
        masks = None if context.action_masks is None else context.action_masks.numpy(force=True)
        actions = rank_actions(distributions, self.objective, masks)
        return actions if is_batch else actions[0], state


def _read_inputs(
    model: DeepAgent, obs: Any, action_masks: ArrayLike | None
) -> tuple[PyTorchObs, Context, bool]:
    """Return the network's inputs, and whether `obs` is a batch."""
    obs, memories = split_memory(obs, model.observation_space)
    observations, is_batch = convert_input(model.policy, obs)
    model.policy.set_training_mode(False)
    row_count = count_rows(observations)
    if isinstance(model, DistributionalAlgorithm):
        _, steps, returns, _ = np.zeros((4, row_count)) if memories is None else memories.T
        budgets = model._budgets.compute_budgets(model.budget, steps, returns)
        masks = model._find_masks(observations, action_masks)
        return observations, model._build_context(steps, budgets, masks), is_batch
    if action_masks is None:
        return observations, Context(), is_batch
    masks = check_masks("action_masks", action_masks, row_count, int(model.policy.action_space.n))  # type: ignore[attr-defined]
    return observations, Context(action_masks=torch.from_numpy(masks)), is_batch


def _compute_distributions(
    model: DeepAgent, observations: PyTorchObs, context: Context
) -> Particles:
    if isinstance(model, DistributionalAlgorithm):
        return model._compute_distributions(observations, context)
    return Particles(model.policy.quantile_net(observations).transpose(1, 2))


def _compute_box_distribution(
    model: Any, observations: PyTorchObs, context: Context, action: ArrayLike | None
) -> Particles:
    if action is None:
        return _compute_distributions(model, observations, context)
    space, array = model.action_space, check_finite("action", action)
    if array.size != space.low.size or array.reshape(space.shape).astype(space.dtype) not in space:
        raise ValueError(f"action must be in {space}, not {action}")
    scaled = model.policy.scale_action(array.reshape(space.shape)).reshape(1, -1)
    actions = torch.tensor(scaled, dtype=torch.float32, device=model.device)
    return model._compute_action_distribution(observations, context, actions)  # type: ignore[no-any-return]


def _check_model(model: object) -> DeepAgent:
    if not isinstance(model, DistributionalAlgorithm | QRDQN):
        raise TypeError(
            "model must be a control agent of drl_agents.deep or sb3-contrib's QRDQN, "
            f"not {type(model).__name__}"
        )
    return model
