"""VDGL's two networks, and the losses of the GAN between Z(s, a) and r + γⁿ Z(s', a').

Shapes: B transitions, K samples for each, and D components of the reward. Saved models store the
import path of `BellmanGAN` and the names of its submodules, so these are part of the file format.
"""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import (
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from drl_agents.deep.buffers import Batch, Context
from drl_agents.deep.losses import Particles
from drl_agents.deep.observations import list_image_shapes
from drl_agents.deep.scaling import PopArtLinear

# Momentum makes the two networks of a GAN oscillate.
ADAM_BETAS = 0.5, 0.99
# Two samples are the fewest that give an unbiased gradient of the mean's squared error.
SAMPLES_PER_TRANSITION = 2


class ConditionalNetwork(nn.Module):
    """A function of vectors (B, K, D), conditional on B observations and encoded actions."""

    optimizer: torch.optim.Optimizer

    def __init__(self, gan: BellmanGAN, output_class: type[nn.Linear], output_size: int) -> None:
        super().__init__()
        self.extractor = gan.make_features_extractor()
        self.observation_space, self.normalize_images = gan.observation_space, gan.normalize_images
        input_size = self.extractor.features_dim + spaces.flatdim(gan.action_space)
        sizes = [input_size + gan.reward_size, *gan.net_arch]
        self.layers = nn.Sequential(*create_mlp(sizes[0], -1, sizes[1:], gan.activation_fn))
        self.output = output_class(sizes[-1], output_size)

    def forward(self, obs: PyTorchObs, context: Context, vectors: Tensor) -> Tensor:
        features = self.extractor(
            preprocess_obs(obs, self.observation_space, self.normalize_images)
        )
        # One observation may serve all rows.
        conditions = context.append_to(features.expand(len(vectors), -1))
        conditions = conditions.unsqueeze(1).expand(-1, vectors.shape[1], -1)
        return self.output.forward(self.layers(torch.cat([conditions, vectors], dim=2)))


class BellmanGAN(BaseModel):
    """The generator G(z | s, a) of returns from Gaussian noise z, and the critic f(x | s, a)."""

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        reward_size: int,
        net_arch: Sequence[int] = (64, 64),
        activation_fn: type[nn.Module] = nn.ReLU,
        **kwargs: Any,
    ) -> None:
        extractor: type[nn.Module] = CombinedExtractor
        if not isinstance(observation_space, spaces.Dict):
            extractor = NatureCNN if list_image_shapes(observation_space) else FlattenExtractor
        kwargs.setdefault("features_extractor_class", extractor)
        if "optimizer_class" not in kwargs:
            kwargs.setdefault("optimizer_kwargs", {"betas": ADAM_BETAS, "fused": True})
        super().__init__(observation_space, action_space, **kwargs)
        self.reward_size, self.net_arch, self.activation_fn = reward_size, net_arch, activation_fn
        self.generator = ConditionalNetwork(self, PopArtLinear, reward_size)
        self.critic = ConditionalNetwork(self, nn.Linear, 1)
        options: dict[str, Any] = {"lr": lr_schedule(1)} | self.optimizer_kwargs
        for network in (self.generator, self.critic):
            network.optimizer = self.optimizer_class(network.parameters(), **options)

    @property
    def units(self) -> PopArtLinear:
        """The layer whose moving mean and sd are the units of both losses."""
        assert isinstance(self.generator.output, PopArtLinear)
        return self.generator.output

    def encode_actions(self, actions: Tensor) -> Context:
        """Return a batch of actions as network inputs: one-hot, or scaled to [-1, 1]."""
        space = self.action_space
        inputs = preprocess_obs(actions, space, normalize_images=False)
        assert isinstance(inputs, Tensor)
        inputs = inputs.reshape(len(actions), -1)
        if isinstance(space, spaces.Box):
            low, high = (inputs.new_tensor(each.ravel()) for each in (space.low, space.high))
            inputs = (2 * inputs - low - high) / torch.where(high > low, high - low, 1)
        return Context(inputs)

    def generate_returns(self, obs: PyTorchObs, context: Context) -> Tensor:
        """Return samples (B, K, D) of Z(s, a), from torch's global generator."""
        assert context.inputs is not None
        shape = len(context.inputs), SAMPLES_PER_TRANSITION, self.reward_size
        return self.generator.forward(
            obs, context, torch.randn(shape, device=context.inputs.device)
        )

    def compute_critic_losses(self, batch: Batch, target: Particles) -> Tensor:
        """Return f(x) - f(x') + ½‖∇f(x̃)‖², for x = G(z | s, a), a target x', and x̃ between."""
        with torch.no_grad():
            samples = self.units.standardize(
                self.generate_returns(batch.observations, batch.context)
            )
            targets = self.units.standardize(target.values)
            between = samples.lerp(targets, torch.rand_like(samples[..., :1]))
        inputs = batch.observations, batch.context
        scores = self.critic.forward(*inputs, torch.cat([samples, targets], dim=1))
        sample_scores, target_scores = scores.squeeze(2).chunk(2, dim=1)
        total = self.critic.forward(*inputs, between.requires_grad_()).sum()
        (slopes,) = torch.autograd.grad(total, between, create_graph=True)
        return (sample_scores - target_scores + slopes.square().sum(dim=2) / 2).mean(dim=1)

    def compute_generator_losses(self, batch: Batch, target: Particles) -> Tensor:
        """Return -f(x), plus an estimate of ‖E x - x'‖², which damps the mean's oscillation."""
        samples = self.units.standardize(self.generate_returns(batch.observations, batch.context))
        scores = self.critic.forward(batch.observations, batch.context, samples)
        errors = samples - self.units.standardize(target.values).mean(dim=1, keepdim=True)
        first_errors, second_errors = errors.unbind(dim=1)
        losses = (first_errors * second_errors).sum(dim=1) / 2 - scores.mean(dim=(1, 2))
        return losses if batch.weights is None else losses * batch.weights
