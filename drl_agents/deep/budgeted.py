"""Training for the mean or for an objective, with or without a horizon, in any action space."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs
from torch import Tensor

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import Objective
from drl_agents.deep.budgets import BudgetTracker
from drl_agents.deep.buffers import (
    Batch,
    Context,
    Observation,
    TransitionBuffer,
    convert_observations,
    convert_to_tensor,
)
from drl_agents.deep.losses import Particles
from drl_agents.deep.observations import count_rows
from drl_agents.deep.persistence import Archive
from drl_agents.deep.replay import ReplayAlgorithm
from drl_agents.planning.expected_utility import get_utility
from drl_agents.planning.models import resolve_discount
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_count

# The most updates between selections of the first budget, and the batch for the input scale.
BUDGET_INTERVAL, SCALE_SAMPLE_SIZE = 256, 256


class BudgetedAlgorithm(ReplayAlgorithm):
    """A `ReplayAlgorithm` that selects actions, for the mean or for a risk objective."""

    fixed_attributes: ClassVar[frozenset[str]] = frozenset({"objective", "horizon"})

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str | None,
        *args: Any,
        objective: Objective | None = None,
        horizon: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.objective = objective
        self.horizon = None if horizon in (None, math.inf) else check_count("horizon", horizon)
        super().__init__(policy, self._limit_steps(env), *args, **kwargs)
        has_model = self.env is not None and self.env.has_attr("mdp")
        mdp = self.env.get_attr("mdp", 0)[0] if self.env and has_model else None
        self.gamma = resolve_discount(self.gamma, mdp, horizon=self.horizon)
        self._budgets = BudgetTracker(objective, self.horizon, self.gamma)
        if self._budgets.input_count:
            self.policy_kwargs = self.policy_kwargs | {"context_size": self._budgets.input_count}

    @abstractmethod
    def _select_actions(self, observations: PyTorchObs, context: Context) -> Tensor:
        """Return the greedy actions, as the replay buffer stores them."""

    @abstractmethod
    def _compute_distributions(self, observations: PyTorchObs, context: Context) -> Particles:
        """Return Z(s, a) for each candidate action, broadcastable to (B, A, M). Deterministic."""

    def _approximate_distributions(self, observations: PyTorchObs, context: Context) -> Particles:
        """Return the same at the resolution at which actions are ranked."""
        return self._compute_distributions(observations, context)

    def _find_masks(self, observations: PyTorchObs, action_masks: ArrayLike | None) -> Any:
        """Return the allowed actions (B, A), or None if all are."""
        if action_masks is not None:
            raise ValueError("action_masks needs a Discrete action space")

    @property
    def budget(self) -> float:
        """The budget with which an episode starts; NaN if the agent has no objective."""
        return self._budgets.first_budget

    def start_distribution(self) -> ReturnDistribution:
        """Return the network's estimate of the distribution of an episode's return.

        It is the mixture over up to 128 distinct initial observations from training.

        Returns
        -------
        ReturnDistribution

        Raises
        ------
        ValueError
            If the agent has not been trained.
        """
        observations, weights = self._read_starts()
        distributions = self._evaluate_starts(
            observations, self.budget, self._compute_distributions
        )
        values, probabilities = distributions.to_arrays()
        return ReturnDistribution(values.ravel(), (probabilities * weights[:, None]).ravel())

    def _compute_scores(self, distributions: Particles, context: Context) -> Tensor:
        """Return what an action maximises, E Z or E u(Z - b): (B, ..., M) gives (B, ...)."""
        if context.budgets is None or context.tie_weights is None:
            return distributions.compute_mean()
        values, probabilities = distributions
        shape = (-1, *[1] * ((values if probabilities is None else probabilities).ndim - 1))
        utilities = get_utility(self.objective).compute_utilities(
            values, context.budgets.view(shape)
        )
        scores = utilities + context.tie_weights.view(shape) * values
        return Particles(scores, probabilities).compute_mean()

    def _select_best(self, distributions: Particles, context: Context) -> Tensor:
        """Return the index (B,) of the best allowed action in `distributions` (B, A, M)."""
        scores = self._compute_scores(distributions, context)
        if context.action_masks is not None:
            scores = scores.where(context.action_masks, -math.inf)
        return scores.argmax(dim=1)

    def _build_context(self, steps: Ints, budgets: Floats, masks: Any = None) -> Context:
        context = self._budgets.build_context(steps, budgets, self.device)
        if masks is None:
            return context
        return context._replace(action_masks=convert_to_tensor(masks, self.device))

    def _select_rollout_actions(self, masks: Any = None) -> np.ndarray:
        """Return the greedy action in each training env."""
        assert self._last_obs is not None
        tracker, budgets = self._budgets, self._budgets.returns
        if self.objective is not None:
            budgets = tracker.compute_budgets(self.budget, tracker.steps, tracker.returns)
        observations = convert_observations(self._last_obs, self.device)
        select = self._get_recording(self._select_without_gradients)
        context = self._build_context(tracker.steps, budgets, masks)
        actions: np.ndarray = select(observations, context)[0].cpu().numpy()
        return actions

    def _select_without_gradients(
        self, observations: PyTorchObs, context: Context
    ) -> tuple[Tensor]:
        with torch.no_grad():
            return (self._select_actions(observations, context),)

    def _limit_steps(self, env: Any) -> Any:
        """Truncate the episodes of a single env at the horizon."""
        if self.horizon is None or not isinstance(env, gym.Env | str):
            return env
        return gym.wrappers.TimeLimit(maybe_make_env(env, verbose=0), self.horizon)  # type: ignore[arg-type]

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(self._limit_steps(env), force_reset)

    @classmethod
    def load(cls, path: Archive, env: GymEnv | None = None, *args: Any, **kwargs: Any) -> Self:
        model = super().load(path, env, *args, **kwargs)
        if model.horizon is not None and env is not None:
            model.set_env(env, force_reset=False)
        return model

    def _setup_model(self) -> None:
        super()._setup_model()
        self._budgets.gamma = self.gamma
        if self._budgets.input_count and not isinstance(self.replay_buffer, TransitionBuffer):
            raise ValueError(
                "objective and horizon need the default replay buffer or PrioritizedReplayBuffer, "
                f"not {type(self.replay_buffer).__name__}, and optimize_memory_usage=False"
            )

    def _on_reset(self) -> None:
        super()._on_reset()
        normalizer = self._vec_normalize_env
        if self.objective is not None and normalizer is not None and normalizer.norm_reward:
            raise ValueError(
                "objective needs the env's own rewards; set VecNormalize(norm_reward=False)"
            )
        self._budgets.reset_episodes(self._get_original_observations(), self.n_envs)

    def _get_original_observations(self) -> Any:
        return self._last_obs if self._vec_normalize_env is None else self._last_original_obs

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        tracker, buffer = self._budgets, cast(TransitionBuffer, replay_buffer)
        if is_tracked := tracker.input_count:
            buffer.annotate("steps", tracker.steps)
            buffer.annotate("returns", tracker.returns)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if is_tracked:
            tracker.advance_episodes(buffer)
        if any(dones):
            tracker.record_starts(self._get_original_observations(), dones)

    def _add_contexts(self, batch: Batch, indices: Ints, last_indices: Ints) -> Batch:
        if not self._budgets.input_count:
            return batch
        buffer = cast(TransitionBuffer, self.replay_buffer)
        context, next_context = self._budgets.sample_contexts(buffer, indices, last_indices)
        return batch._replace(context=context, next_context=next_context)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        before = self._n_updates
        super().train(gradient_steps, batch_size)
        # The estimates change fastest at first, so the interval doubles up to its maximum.
        interval = min(1 << before.bit_length(), BUDGET_INTERVAL)
        is_due = before // interval < self._n_updates // interval
        if self.objective is not None and is_due:
            with torch.no_grad():
                batch, _ = self._sample_batch(SCALE_SAMPLE_SIZE)
                self._budgets.update_scale(self._compute_target(batch))
            self._update_first_budget()

    def _on_learn_end(self) -> None:
        super()._on_learn_end()
        if self.objective is not None and self._n_updates:
            self._update_first_budget()

    def _update_first_budget(self) -> None:
        observations, weights = self._read_starts()
        utility = get_utility(self.objective)

        def evaluate_starts(budget: float) -> tuple[Floats, Floats]:
            distributions = self._evaluate_starts(
                observations, budget, self._approximate_distributions
            )
            return distributions.to_arrays()

        def compute_utility(budget: float) -> float:
            values, probabilities = evaluate_starts(budget)
            return float(
                weights @ np.vecdot(utility.compute_utilities(values, budget), probabilities)
            )

        values, _ = evaluate_starts(self.budget)
        self._budgets.update_first_budget(
            values.min(), values.max(), np.vectorize(compute_utility, otypes="d")
        )
        self.logger.record("train/budget", self.budget)

    def _read_starts(self) -> tuple[PyTorchObs, Floats]:
        observations, weights = self._budgets.get_starts()
        if self._vec_normalize_env is not None:
            observations = self._vec_normalize_env.normalize_obs(observations)
        return convert_observations(observations, self.device), weights

    @torch.no_grad()
    def _evaluate_starts(
        self,
        observations: PyTorchObs,
        budget: float,
        compute_distributions: Callable[[PyTorchObs, Context], Particles],
    ) -> Particles:
        """Return the distribution (B, M) of the greedy action at the start of an episode."""
        self.policy.set_training_mode(False)
        steps = np.zeros(count_rows(observations), np.intp)
        context = self._build_context(steps, steps + budget, self._find_masks(observations, None))
        distributions = compute_distributions(observations, context)
        return distributions.gather_actions(self._select_best(distributions, context).unsqueeze(1))
