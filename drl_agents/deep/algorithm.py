"""The base class of the agents for discrete actions: ε-greedy Q-learning with masks."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib import QRDQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs
from stable_baselines3.common.utils import get_parameters_by_name
from torch import Tensor

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import Objective
from drl_agents.deep.base import DistributionalAlgorithm
from drl_agents.deep.buffers import (
    Batch,
    Context,
    Observation,
    TransitionBuffer,
    convert_to_tensor,
    take_rows,
)
from drl_agents.deep.defaults import SIGNATURE, fill_defaults
from drl_agents.deep.heads.base import Head
from drl_agents.deep.heads.implicit import ImplicitHead
from drl_agents.deep.improvement import rank_actions, select_budget, select_improved_actions
from drl_agents.deep.losses import Particles
from drl_agents.deep.masks import MaskTracker, check_masks, sample_allowed_actions
from drl_agents.deep.observations import count_rows
from drl_agents.deep.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from drl_agents.deep.tables import build_risk_policy
from drl_agents.deep.updates import LossTerm
from drl_agents.planning.models import Model, resolve_mdp
from drl_agents.planning.risk.policy import RiskPolicy
from drl_envs.arrays import Bools, Floats, Ints


class DistributionalDQN(DistributionalAlgorithm, QRDQN):
    """The base class of the deep agents: sb3-contrib's QR-DQN with an exchangeable head.

    A subclass sets `head_class`. The head's keyword-only parameters become keywords of the agent,
    and appear in its signature.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be `Discrete` and start at 0.
    *args, **kwargs
        The other arguments of `sb3_contrib.QRDQN`, and the head's options. An option may also be
        given in `policy_kwargs`; the keyword takes precedence. A default of None depends on
        whether the policy takes images; see `drl_agents.deep.defaults`.
    objective : CVaR, MeanCVaR, VaR, ProbabilityAbove or MeanVariance, optional
        The objective of an episode's return to maximise. The default is the mean.
    horizon : int, optional
        The number of steps after which an episode's return ends.
    double_q : bool, optional
        Whether the online network selects the target's action. The default is True with an
        `objective`.
    compile : bool, default False
        Whether to compile the update and the choice of actions, which needs a C++ compiler.

    Attributes
    ----------
    head_class : type of Head
        The output layers, which define the distribution's parameterisation and the loss.

    Raises
    ------
    ValueError
        If `gamma` or an option is out of range, or the action space does not start at 0.
    TypeError
        If a keyword is unknown, or an option has the wrong type.

    Notes
    -----
    `pickle` and `copy.deepcopy` include the replay buffer and the env, but not the logger. An env
    that cannot be pickled is omitted with a warning; call `set_env` on the copy.

    Examples
    --------
    >>> from drl_agents.deep.heads.base import QuantileHead
    >>> class UniformHead(QuantileHead):
    ...     def __init__(self, n_features, n_actions, *, n_quantiles=8):
    ...         super().__init__(n_quantiles, kappa=0)
    ...         self.output = torch.nn.Linear(n_features, 2 * n_actions)
    ...
    ...     def forward(self, features, levels):
    ...         low, width = self.output(features).unsqueeze(2).chunk(2, dim=1)
    ...         return low + width.exp() * levels.unsqueeze(1)
    >>> class UniformDQN(DistributionalDQN):
    ...     head_class = UniformHead
    >>> UniformDQN("MlpPolicy", "CartPole-v1", n_quantiles=4, seed=0).learn(120).n_quantiles
    4
    """

    __signature__: ClassVar[inspect.Signature | None]
    head_class: ClassVar[type[Head]]
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    policy: MlpPolicy
    adjustable_options = frozenset({"kappa"})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make `help` and `inspect.signature` show QR-DQN's parameters and the head's options."""
        super().__init_subclass__(**kwargs)
        cls.__signature__ = None
        if cls.__init__ is DistributionalDQN.__init__ and hasattr(cls, "head_class"):
            parameters = SIGNATURE.parameters | cls.head_class.get_options()
            cls.__signature__ = inspect.Signature(list(parameters.values()))

    def __init__(
        self, policy: str | type[MlpPolicy], env: GymEnv | str, *args: Any, **kwargs: Any
    ) -> None:
        head_options = self.head_class.pop_options(kwargs)
        try:
            arguments = SIGNATURE.bind(policy, env, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        policy_kwargs = (arguments.get("policy_kwargs") or {}) | head_options
        setup_model = arguments.get("_init_setup_model", True)
        policy_class = self._get_policy_from_name(policy) if isinstance(policy, str) else policy
        arguments["env"] = env = maybe_make_env(env, arguments.get("verbose", 0))
        arguments = fill_defaults(arguments, policy_class, getattr(env, "observation_space", None))
        self.double_q = arguments.pop("double_q")
        arguments.update(policy_kwargs=dict(policy_kwargs), _init_setup_model=False)
        super().__init__(**arguments)
        if "optimizer_class" not in policy_kwargs:
            # QR-DQN's Adam. SB3's constructor discards the caller's `optimizer_kwargs`.
            self.policy_kwargs["optimizer_kwargs"] |= policy_kwargs.get("optimizer_kwargs") or {}
        self.policy_kwargs["head_class"] = self.head_class
        extractor = policy_kwargs.get("features_extractor_class") or getattr(
            policy_class, "default_extractor", None
        )
        if extractor is NatureCNN and issubclass(self.head_class, ImplicitHead):
            self.policy_kwargs.setdefault("embeds_in_convolutions", True)
        if setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        if (head_class := self.policy_kwargs.get("head_class")) is not self.head_class:
            raise ValueError(
                f"the model was not saved by {type(self).__name__}: its head_class is "
                f"{getattr(head_class, '__name__', None)}, not {self.head_class.__name__}"
            )
        if not isinstance(self.double_q, bool):
            raise TypeError(f"double_q must be True or False, not {self.double_q!r}")
        super()._setup_model()
        if not hasattr(self, "_masks"):
            self._masks = MaskTracker(self.observation_space, int(self.policy.action_space.n))
        if self.env and self.env.has_attr("mdp") and self._inference is not None:
            self._masks.model_masks = self._inference.mdp.action_mask

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self.n_quantiles = getattr(self.policy.quantile_net.head, "n_quantiles", 0)

    @classmethod
    def _get_policy_options(cls) -> Iterable[str]:
        return cls.head_class.get_options()

    def _select_actions(self, observations: PyTorchObs, context: Context) -> Tensor:
        return self._select_best(self._approximate_distributions(observations, context), context)

    def _approximate_distributions(self, observations: PyTorchObs, context: Context) -> Particles:
        network = self.policy.quantile_net
        return network.head.approximate_distributions(network.forward(observations, context))

    def _compute_distributions(self, observations: PyTorchObs, context: Context) -> Particles:
        network = self.policy.quantile_net
        return network.head.compute_distributions(network.forward(observations, context))

    def _compute_next_distribution(self, batch: Batch) -> Particles:
        network, context = self.policy.quantile_net_target, batch.next_context
        features = network.forward(batch.next_observations, context)
        distributions = network.head.sample_distributions(features)
        if self.double_q:
            actions = self._select_actions(batch.next_observations, context)
        else:
            actions = self._select_best(distributions, context)
        return distributions.gather_actions(actions.unsqueeze(1))

    def _get_loss_terms(self) -> list[LossTerm]:
        return [LossTerm("loss", self._compute_losses, self.policy.optimizer)]

    def _compute_losses(self, batch: Batch, target: Particles) -> Tensor:
        network = self.policy.quantile_net
        features = network.forward(batch.observations, batch.context)
        return network.head.compute_losses(features, batch.actions.long(), target)

    def _find_masks(self, observations: PyTorchObs, action_masks: ArrayLike | None) -> Bools | None:
        if action_masks is None:
            return self._masks.look_up(observations)
        row_count = count_rows(observations)
        return check_masks("action_masks", action_masks, row_count, self._masks.n_actions)

    def _explore(self, actions: np.ndarray, masks: Bools | None) -> np.ndarray:
        is_random = np.random.random(actions.size) < self.exploration_rate  # noqa: NPY002
        sampled = sample_allowed_actions(masks, actions.size, self._masks.n_actions)
        return np.where(is_random, sampled, actions)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = self._masks.current
        rate = 1 if self.num_timesteps < learning_starts else self.exploration_rate
        is_random = np.random.random(n_envs) < rate  # noqa: NPY002
        if random_count := np.count_nonzero(is_random):
            actions = sample_allowed_actions(masks, n_envs, self._masks.n_actions)
            if random_count < n_envs:
                actions = np.where(is_random, actions, self._select_rollout_actions(masks))
        else:
            actions = self._select_rollout_actions(masks)
        if isinstance(buffer := self.replay_buffer, TransitionBuffer) and buffer.n_steps > 1:
            buffer.annotate("is_random", is_random)
        return actions, actions

    def _on_reset(self) -> None:
        super()._on_reset()
        assert self.env is not None
        self._masks.reset_episodes(self.env, self._last_obs)
        masks = self._masks.current
        if masks is not None and not isinstance(self.replay_buffer, TransitionBuffer):
            warnings.warn(
                f"{type(self.replay_buffer).__name__} stores no action masks, so the Bellman "
                "targets ignore them; omit replay_buffer_class and optimize_memory_usage",
                stacklevel=6,
            )

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        assert self.env is not None
        masks = self._masks.advance_episodes(self.env, new_obs, dones, infos)
        if isinstance(replay_buffer, TransitionBuffer):
            if masks is not None:
                replay_buffer.annotate("next_masks", masks, default=True)
            elif "next_masks" in replay_buffer.columns:
                replay_buffer.annotate("next_masks", np.True_)  # type: ignore[arg-type]
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _add_contexts(self, batch: Batch, indices: Ints, last_indices: Ints) -> Batch:
        batch = super()._add_contexts(batch, indices, last_indices)
        assert isinstance(self.replay_buffer, TransitionBuffer)
        if (column := self.replay_buffer.columns.get("next_masks")) is None:
            return batch
        masks = convert_to_tensor(take_rows(column, last_indices), self.device)
        return batch._replace(next_context=batch.next_context._replace(action_masks=masks))

    @torch.no_grad()
    def _select_first_budgets(
        self, observations: PyTorchObs, objective: Objective | None, masks: Bools | None
    ) -> Floats:
        if objective is None or self.objective is not None:
            return super()._select_first_budgets(observations, objective, masks)
        zeros = np.zeros(count_rows(observations), np.intp)
        context = self._build_context(zeros, 0.0 * zeros)
        distributions = self._compute_distributions(observations, context)
        best = np.arange(zeros.size), rank_actions(distributions, objective, masks)
        values, probabilities = (each[best] for each in distributions.to_arrays())
        returns = map(ReturnDistribution, values, probabilities, strict=True)
        budgets = np.array([select_budget(objective, each) for each in returns])
        if (
            self._inference
            and np.count_nonzero(initial := self._inference.mdp.initial_distribution) > 1
        ):
            # The objective of the whole return needs one budget for all initial states.
            is_initial = initial[np.ravel(observations.cpu())] > 0  # type: ignore[union-attr]
            if self._budgets.has_starts and is_initial.any():
                budgets[is_initial] = select_budget(objective, self.start_distribution())
        return budgets

    @torch.no_grad()
    def _select_budget_actions(
        self,
        observations: PyTorchObs,
        steps: Ints,
        budgets: Floats,
        objective: Objective | None,
        masks: Bools | None,
    ) -> np.ndarray:
        if objective is None or self.objective is not None:
            return super()._select_budget_actions(observations, steps, budgets, objective, masks)
        context = self._build_context(steps, budgets)
        distributions = self._compute_distributions(observations, context)
        return select_improved_actions(distributions, objective, budgets, masks)

    def to_risk_policy(self, mdp: Model) -> RiskPolicy:
        """Tabulate the greedy policy of an agent with an objective. `evaluate` calls this.

        Parameters
        ----------
        mdp : FiniteMDP, gymnasium.Env or str
            A model whose states are the agent's observations.

        Returns
        -------
        RiskPolicy
            Its `value` and `gap` are NaN.

        Raises
        ------
        ValueError
            If the agent has no objective, or the model has other states or actions.
        """
        model = resolve_mdp(mdp)
        if self.objective is None:
            raise ValueError("to_risk_policy needs an agent that was created with an objective")
        expected = spaces.Discrete(model.n_states), spaces.Discrete(model.n_actions)
        if (actual := (self.observation_space, self.action_space)) != expected:
            raise ValueError(f"mdp has the spaces {expected}, but the agent has {actual}")
        known = self._masks.look_up(np.arange(model.n_states))
        masks = np.ones_like(model.action_mask) if known is None else known
        return build_risk_policy(model, self._budgets, self._score_states, masks)

    @property
    def step_actions(self) -> Ints | None:
        """The greedy actions (H, S), with a horizon, no objective and `Discrete` observations."""
        space = self.observation_space
        if self.horizon is None or self.objective or not isinstance(space, spaces.Discrete):
            return None
        states = np.arange(space.n)
        masks, budgets = self._masks.look_up(states), np.zeros(states.size)
        scores = np.array(
            [
                self._score_states(states, np.full_like(states, step), budgets)
                for step in range(self.horizon)
            ]
        )
        return np.where(True if masks is None else masks, scores, -np.inf).argmax(axis=2)

    @torch.no_grad()
    def _score_states(self, states: Ints, steps: Ints, budgets: Floats) -> Floats:
        """Return the score (n, A) of each action in `Discrete` observations."""
        self.policy.set_training_mode(False)
        context = self._build_context(steps, budgets)
        observations = convert_to_tensor(states, self.device)
        distributions = self._approximate_distributions(observations, context)
        return self._compute_scores(distributions, context).numpy(force=True).astype(float)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "policy"):
            # These lists alias the networks' buffers, and pickle does not keep shared storage.
            self.batch_norm_stats, self.batch_norm_stats_target = (
                get_parameters_by_name(network, ["running_"])
                for network in (self.quantile_net, self.quantile_net_target)
            )
