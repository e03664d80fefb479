"""The network and the three policies of all deep agents; only the head differs.

Saved models store the import paths of the policies and the names of the network's submodules, so
these are part of the file format.
"""

from typing import Any, cast

import torch
from gymnasium import spaces
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from drl_agents.deep.buffers import Context
from drl_agents.deep.heads.base import Head
from drl_agents.deep.heads.implicit import ImplicitHead
from drl_agents.deep.observations import check_image_sizes

EMPTY_CONTEXT = Context()
MODE_INDEPENDENT_LAYERS = (nn.Sequential, nn.Linear, nn.Conv2d, nn.Flatten, nn.ReLU, nn.Tanh)
MODE_INDEPENDENT_EXTRACTORS = (FlattenExtractor, NatureCNN, CombinedExtractor)


class ReturnNetwork(BaseModel):
    """A features extractor, the layers of `net_arch`, and a head, which `forward` omits."""

    features_extractor: BaseFeaturesExtractor

    def __init__(self, policy: MlpPolicy) -> None:
        extractor = policy.make_features_extractor()
        super().__init__(
            policy.observation_space,
            policy.action_space,
            features_extractor=extractor,
            normalize_images=policy.normalize_images,
        )
        n_actions, options = int(policy.action_space.n), policy.head_options
        sizes = [extractor.features_dim + policy.context_size, *policy.net_arch]
        if policy.embeds_in_convolutions:
            # The extractor's dense layer moves into the head, behind the product with φ(τ).
            assert isinstance(extractor, NatureCNN)
            assert issubclass(policy.head_class, ImplicitHead)
            n_features = cast(nn.Linear, extractor.linear[0]).in_features + policy.context_size
            extractor.linear, self.layers = nn.Sequential(), nn.Sequential()
            hidden_sizes = [extractor.features_dim, *policy.net_arch]
            self.head: Head = policy.head_class(n_features, n_actions, hidden_sizes, **options)
        else:
            self.layers = nn.Sequential(*create_mlp(sizes[0], -1, sizes[1:], policy.activation_fn))
            self.head = policy.head_class(sizes[-1], n_actions, **options)

    def forward(self, obs: PyTorchObs, context: Context = EMPTY_CONTEXT) -> Tensor:
        """Return the head's input, shape (B, F)."""
        features = self.extract_features(obs, self.features_extractor)
        return self.layers.forward(context.append_to(features))  # type: ignore[no-any-return, no-untyped-call]


class MlpPolicy(QRDQNPolicy):
    """sb3-contrib's QR-DQN policy with the head `head_class`. It also takes the head's options.

    The network has `context_size` inputs beside the features. With `embeds_in_convolutions`, an
    implicit head takes the output of NatureCNN's convolutions; models saved by 0.1.0 lack that.
    """

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor
    action_space: spaces.Discrete
    quantile_net: ReturnNetwork  # type: ignore[assignment]
    quantile_net_target: ReturnNetwork  # type: ignore[assignment]

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        head_class: type[Head],
        context_size: int = 0,
        embeds_in_convolutions: bool = False,
        **kwargs: Any,
    ) -> None:
        if action_space.start != 0:
            raise ValueError(f"action_space must start at 0, but it is {action_space}")
        if "n_quantiles" in kwargs.keys() - head_class.get_options().keys():
            raise TypeError(f"n_quantiles is not an option of {head_class.__name__}")
        self.head_class, self.context_size = head_class, context_size
        self.embeds_in_convolutions = embeds_in_convolutions
        self.head_options = head_class.pop_options(kwargs)
        extractor_class = kwargs.setdefault("features_extractor_class", self.default_extractor)
        if extractor_class in (NatureCNN, CombinedExtractor):
            check_image_sizes(observation_space)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self._depends_on_mode = not all(map(_is_mode_independent, self.quantile_net.modules()))

    def make_quantile_net(self) -> ReturnNetwork:  # type: ignore[override]
        return ReturnNetwork(self)

    # SB3 calls the next two for every action. Its own versions traverse all modules, which on a
    # small network costs as much as the forward pass.
    @property
    def device(self) -> torch.device:
        return self.optimizer.param_groups[0]["params"][0].device  # type: ignore[no-any-return]

    def set_training_mode(self, mode: bool) -> None:
        if self._depends_on_mode:
            self.quantile_net.set_training_mode(mode)
        self.training = mode

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> Tensor:
        if self.context_size:
            raise ValueError("this policy needs a budget or a step; call the agent's predict")
        network = self.quantile_net
        distributions = network.head.approximate_distributions(network.forward(obs))
        return distributions.compute_mean().argmax(dim=1)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        parameters = super()._get_constructor_parameters()
        del parameters["n_quantiles"]
        names = "head_class", "context_size", "embeds_in_convolutions"
        return parameters | self.head_options | {name: getattr(self, name) for name in names}


class CnnPolicy(MlpPolicy):
    """The policy for image observations."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """The policy for `Dict` observations."""

    default_extractor = CombinedExtractor


def _is_mode_independent(module: nn.Module) -> bool:
    """Return whether `module` is known to ignore the training mode, unlike dropout."""
    module_class = type(module)
    return (
        module_class in MODE_INDEPENDENT_LAYERS + MODE_INDEPENDENT_EXTRACTORS
        or module_class.__module__.startswith("drl_agents.deep.")
    )
