"""The training step that D4PG and SDPG share: a deterministic policy gradient through Z(s, a)."""

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, Schedule
from stable_baselines3.common.utils import LinearSchedule
from torch import Tensor

from drl_agents.core.objectives import Objective
from drl_agents.deep.actor_critic_policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from drl_agents.deep.base import DistributionalAlgorithm
from drl_agents.deep.buffers import Batch, Context
from drl_agents.deep.heads.base import Head
from drl_agents.deep.losses import Particles
from drl_agents.deep.updates import LossTerm
from drl_envs.checks import check_number

# The noise of a learnt distribution is proportional to the learning rate, so the rate decays.
DEFAULT_LEARNING_RATE = LinearSchedule(1e-3, 5e-5, end_fraction=1)


class DistributionalActorCritic(DistributionalAlgorithm):
    """The base class of `D4PG` and `SDPG`. A subclass sets `head_class`, the critic's output.

    The critic fits Z(s, a) to r + γⁿ Z'(s', π'(s')), where primes mark the target networks. The
    actor π ascends the mean of Z(s, π(s)), or its expected utility under `objective`.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be a bounded `Box` of floats.
    learning_rate : float or callable, default from 1e-3 to 5e-5 over a call of `learn`
        Adam's rate for both networks, or a function of the remaining progress.
    buffer_size, learning_starts, batch_size, tau, train_freq, gradient_steps
        As in SB3's `TD3`. By default there is one update for each transition of any env.
    gamma : float, optional
        The discount. The default is 1 with a `horizon`, and otherwise 0.99.
    action_noise : ActionNoise, optional
        SB3's exploration noise, which replaces that of `exploration_std`.
    replay_buffer_class, replay_buffer_kwargs : optional
        As in SB3; for example, `PrioritizedReplayBuffer` and its options.
    n_steps : int, default 1
        The number n of rewards in a target. More propagate values faster, but the distributions
        then include the exploration noise and the older policies of n - 1 replayed actions.
    exploration_std : float, default 0.2
        The sd of the Gaussian noise on actions in training, in half-widths of the action space.
    objective : CVaR, MeanCVaR, VaR, ProbabilityAbove or MeanVariance, optional
        The objective of the whole episode's return. The default is the mean.
    horizon : int, optional
        The number of steps of the return. The networks then take the step as an input.
    max_grad_norm : float, optional
        The bound on the norm of each network's gradient.
    compile : bool, default False
        Whether to use `torch.compile`.
    stats_window_size, tensorboard_log, policy_kwargs, verbose, seed, device
        As in SB3. `policy_kwargs` takes `net_arch`, by default ``[128, 128]``.
    **head_options
        The keyword-only parameters of `head_class`, which may also be in `policy_kwargs`.

    Raises
    ------
    ValueError
        If an argument is out of range, or the action space is not a bounded `Box` of floats.
    TypeError
        If a keyword is unknown, or an argument has the wrong type.
    """

    __signature__: ClassVar[inspect.Signature | None]
    head_class: ClassVar[type[Head]]
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    policy: MlpPolicy

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make `help` and `inspect.signature` show the head's options."""
        super().__init_subclass__(**kwargs)
        cls.__signature__ = None
        if cls.__init__ is DistributionalActorCritic.__init__ and hasattr(cls, "head_class"):
            _, *parameters, _ = inspect.signature(cls.__init__).parameters.values()
            options = cls.head_class.get_options().values()
            cls.__signature__ = inspect.Signature([*parameters, *options])

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = DEFAULT_LEARNING_RATE,
        buffer_size: int = 1_000_000,
        learning_starts: int = 500,
        batch_size: int = 128,
        tau: float = 0.01,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = -1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        *,
        n_steps: int = 1,
        exploration_std: float = 0.2,
        objective: Objective | None = None,
        horizon: int | None = None,
        max_grad_norm: float | None = None,
        compile: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **head_options: Any,
    ) -> None:
        for name in head_options.keys() - self.head_class.get_options().keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        if (env := maybe_make_env(env, verbose)) is not None:
            _check_action_space(type(self).__name__, env.action_space)
        super().__init__(
            policy,
            env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            check_number("tau", tau, 0, 1, "(]"),
            gamma,
            train_freq,
            gradient_steps,
            action_noise,
            replay_buffer_class,
            replay_buffer_kwargs,
            n_steps=n_steps,
            objective=objective,
            horizon=horizon,
            compile=compile,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=(policy_kwargs or {}) | head_options | {"head_class": self.head_class},
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        self.exploration_std = check_number("exploration_std", exploration_std, low=0)
        self.max_grad_norm = max_grad_norm
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        if self.policy_kwargs.get("head_class") is not self.head_class:
            raise ValueError(f"the model was not saved by {type(self).__name__}")
        super()._setup_model()

    def _get_loss_terms(self) -> list[LossTerm]:
        return [
            LossTerm("critic_loss", self._compute_critic_losses, self.policy.critic.optimizer),
            LossTerm("actor_loss", self._compute_actor_losses, self.policy.actor.optimizer),
        ]

    def _compute_next_distribution(self, batch: Batch) -> Particles:
        observations, context = batch.next_observations, batch.next_context
        actions = self.policy.actor_target.forward(observations, context)
        critic = self.policy.critic_target
        features = critic.forward(observations, context, actions)
        return _drop_action_axis(critic.head.sample_distributions(features))

    def _compute_critic_losses(self, batch: Batch, target: Particles) -> Tensor:
        critic = self.policy.critic
        features = critic.forward(batch.observations, batch.context, batch.actions)
        output_indices = features.new_zeros(len(features), 1, dtype=torch.long)
        return critic.head.compute_losses(features, output_indices, target)

    def _compute_actor_losses(self, batch: Batch, target: Particles) -> Tensor:
        critic = self.policy.critic
        actions = self.policy.actor.forward(batch.observations, batch.context)
        features = critic.forward(batch.observations, batch.context, actions)
        distributions = _drop_action_axis(critic.head.sample_distributions(features))
        return -self._compute_actor_scores(distributions, batch.context)

    def _compute_actor_scores(self, distributions: Particles, context: Context) -> Tensor:
        """Return what the actor ascends: (B, M) gives (B,)."""
        return self._compute_scores(distributions, context)

    def _update_targets(self) -> None:
        self.policy.update_targets(self.tau)

    def _select_actions(self, observations: PyTorchObs, context: Context) -> Tensor:
        return self.policy.actor.forward(observations, context)

    def _compute_distributions(self, observations: PyTorchObs, context: Context) -> Particles:
        critic = self.policy.critic
        actions = self._select_actions(observations, context)
        return critic.head.compute_distributions(critic.forward(observations, context, actions))

    def _compute_action_distribution(
        self, observations: PyTorchObs, context: Context, actions: Tensor
    ) -> Particles:
        """Return Z(s, a), broadcastable to (B, M), for `actions` in [-1, 1]."""
        critic = self.policy.critic
        features = critic.forward(observations, context, actions)
        return _drop_action_axis(critic.head.compute_distributions(features))

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions for the envs, and the same in [-1, 1] for the replay buffer."""
        space = self.action_space
        assert isinstance(space, spaces.Box)
        shape = (n_envs, *space.shape)
        # SB3 seeds the global generator.
        if self.num_timesteps < learning_starts:
            actions = np.random.uniform(-1, 1, shape)  # noqa: NPY002
        elif action_noise is None:
            greedy_actions = self._select_rollout_actions().reshape(shape)
            actions = np.random.normal(greedy_actions, self.exploration_std)  # noqa: NPY002
        else:
            actions = self._select_rollout_actions().reshape(shape) + action_noise()
        actions = actions.clip(-1, 1)
        env_actions = self.policy.unscale_action(actions).astype(space.dtype)
        return env_actions.clip(space.low, space.high), actions

    @classmethod
    def _get_policy_options(cls) -> Iterable[str]:
        return cls.head_class.get_options()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.actor.optimizer", "policy.critic.optimizer"], []


def _drop_action_axis(distributions: Particles) -> Particles:
    """Return a head's only output: (B, 1, M) gives (B, M). A shared support (M,) is unchanged."""
    values, probabilities = distributions
    if probabilities is None:
        return Particles(values.squeeze(1))
    return Particles(values, probabilities.squeeze(1))


def _check_action_space(agent_name: str, space: spaces.Space[Any]) -> None:
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise ValueError(
            f"{agent_name} needs a Box of floats as its action space, not {space}; "
            "C51 and the quantile agents take Discrete actions"
        )
    if not space.is_bounded():
        raise ValueError(f"{agent_name} needs finite bounds on the action space, not {space}")
