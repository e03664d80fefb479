"""The networks and the three policies of D4PG and SDPG; only the critic's head differs.

Saved models store the import paths of the policies and the names of the submodules, so these are
part of the file format.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
    get_actor_critic_arch,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from drl_agents.deep.buffers import Context
from drl_agents.deep.heads.base import Head

DEFAULT_NET_ARCH = (128, 128)
# Actions beyond this magnitude are saturated. Their gradient is scaled by the slope.
SATURATION_THRESHOLD, SATURATED_SLOPE = 0.995, 0.1


class NonSaturatingTanh(torch.autograd.Function):
    """tanh, whose gradient moves a saturated output towards 0 instead of vanishing."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(outputs := inputs.tanh())
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (outputs,), (gradient,) = ctx.saved_tensors, gradients
        return torch.where(
            outputs.abs() > SATURATION_THRESHOLD,
            SATURATED_SLOPE * gradient.abs() * outputs,
            gradient * (1 - outputs.square()),
        )


class Network(BaseModel):
    """A features extractor, and hidden layers that take `extra_size` more inputs."""

    features_extractor: BaseFeaturesExtractor
    optimizer: torch.optim.Optimizer

    def __init__(self, policy: MlpPolicy, hidden_sizes: list[int], extra_size: int) -> None:
        super().__init__(
            policy.observation_space,
            policy.action_space,
            features_extractor=policy.make_features_extractor(),
            normalize_images=policy.normalize_images,
        )
        sizes = [self.features_extractor.features_dim + extra_size, *hidden_sizes]
        self.layers = nn.Sequential(*create_mlp(sizes[0], -1, sizes[1:], policy.activation_fn))
        self.output_size = sizes[-1]

    def extract_inputs(self, obs: PyTorchObs, context: Context) -> Tensor:
        return context.append_to(self.extract_features(obs, self.features_extractor))


class Actor(Network):
    """The deterministic policy."""

    def __init__(self, policy: MlpPolicy, hidden_sizes: list[int]) -> None:
        super().__init__(policy, hidden_sizes, policy.context_size)
        self.output = nn.Linear(self.output_size, get_action_dim(policy.action_space))

    def forward(self, obs: PyTorchObs, context: Context) -> Tensor:
        """Return flat actions in [-1, 1]."""
        outputs = self.output(self.layers(self.extract_inputs(obs, context)))
        actions: Tensor = NonSaturatingTanh.apply(outputs)
        return actions


class Critic(Network):
    """Z(s, a): hidden layers, and a head with one output distribution, which `forward` omits."""

    def __init__(self, policy: MlpPolicy, hidden_sizes: list[int]) -> None:
        action_size = get_action_dim(policy.action_space)
        super().__init__(policy, hidden_sizes, policy.context_size + action_size)
        self.head = policy.head_class(self.output_size, 1, **policy.head_options)

    def forward(self, obs: PyTorchObs, context: Context, actions: Tensor) -> Tensor:
        """Return the head's input, shape (B, F)."""
        inputs = torch.cat([self.extract_inputs(obs, context), actions.flatten(1)], dim=1)
        features: Tensor = self.layers(inputs)
        return features


class MlpPolicy(BasePolicy):
    """An actor and a critic, with a target copy of each.

    It takes the options of `head_class`, and those of SB3's `BasePolicy`. `net_arch` is a list of
    layer sizes, or a dict with one list for the actor, "pi", and one for the critic, "qf".
    """

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Box,
        lr_schedule: Schedule,
        head_class: type[Head],
        net_arch: Sequence[int] | dict[str, list[int]] = DEFAULT_NET_ARCH,
        activation_fn: type[nn.Module] = nn.ReLU,
        context_size: int = 0,
        **kwargs: Any,
    ) -> None:
        head_options = head_class.pop_options(kwargs)
        kwargs.setdefault("features_extractor_class", self.default_extractor)
        if "optimizer_class" not in kwargs:
            kwargs.setdefault("optimizer_kwargs", {"fused": True})
        super().__init__(observation_space, action_space, squash_output=True, **kwargs)
        self.head_class, self.head_options = head_class, head_options
        self.net_arch = net_arch if isinstance(net_arch, dict) else list(net_arch)
        self.activation_fn, self.context_size = activation_fn, context_size

        actor_sizes, critic_sizes = get_actor_critic_arch(self.net_arch)
        self.actor, self.critic = Actor(self, actor_sizes), Critic(self, critic_sizes)
        self.actor_target = copy.deepcopy(self.actor).eval()
        self.critic_target = copy.deepcopy(self.critic).eval()
        options: dict[str, Any] = {"lr": lr_schedule(1)} | self.optimizer_kwargs
        for network in (self.actor, self.critic):
            network.optimizer = self.optimizer_class(network.parameters(), **options)
        self._online_parameters: list[Tensor] = [
            *self.actor.parameters(),
            *self.critic.parameters(),
        ]
        self._target_parameters: list[Tensor] = [
            *self.actor_target.parameters(),
            *self.critic_target.parameters(),
        ]

    def set_training_mode(self, mode: bool) -> None:
        # Only an extractor can depend on the mode, and this is called twice for each step.
        self.actor.features_extractor.train(mode)
        self.critic.features_extractor.train(mode)
        self.training = mode

    def update_targets(self, tau: float) -> None:
        """Move the target networks the fraction `tau` of the way to the online ones."""
        torch._foreach_lerp_(self._target_parameters, self._online_parameters, tau)
        for online, target in (self.actor, self.actor_target), (self.critic, self.critic_target):
            statistics = online.features_extractor.buffers(), target.features_extractor.buffers()
            for source, destination in zip(*statistics, strict=True):
                destination.copy_(source)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self.actor.forward(observation, Context())

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            *("head_class", "net_arch", "activation_fn", "context_size"),
            *("features_extractor_class", "features_extractor_kwargs"),
            *("optimizer_class", "optimizer_kwargs"),
        )
        return (
            super()._get_constructor_parameters()
            | {name: getattr(self, name) for name in names}
            | self.head_options
            | {"lr_schedule": self._dummy_schedule}
        )


class CnnPolicy(MlpPolicy):
    """The policy for image observations."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """The policy for `Dict` observations."""

    default_extractor = CombinedExtractor
