"""Heads that take the level τ as an input: IQN's, and FQF's, which also learns the levels."""

import math
from collections.abc import Sequence

import torch
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

from drl_agents.deep.heads.base import (
    QuantileHead,
    compute_cumulative_softmax,
)
from drl_agents.deep.losses import Particles, gather_actions
from drl_envs.checks import check_count, check_number


class CosineEmbedding(nn.Module):
    """φⱼ(τ) = ReLU(Σᵢ cos(π i τ) wᵢⱼ + bⱼ), equation (4) of the IQN paper."""

    frequencies: Tensor

    def __init__(self, n_cosines: int, n_features: int) -> None:
        super().__init__()
        n_cosines = check_count("n_cosines", n_cosines)
        self.register_buffer("frequencies", math.pi * torch.arange(n_cosines), persistent=False)
        self.linear = nn.Linear(n_cosines, n_features)

    def forward(self, levels: Tensor) -> Tensor:
        """Embed the levels: (..., M) gives (..., M, F)."""
        return self.linear.forward((levels.unsqueeze(-1) * self.frequencies).cos_()).relu_()


class ImplicitHead(QuantileHead):
    """F⁻¹(τ) = f(ψ(s) ⊙ φ(τ)), where f is a multilayer perceptron (Dabney et al., 2018).

    By default f has one hidden layer of `n_features` units.
    """

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        hidden_sizes: Sequence[int] = (),
        *,
        n_quantiles: int = 32,
        n_cosines: int = 64,
        kappa: float = 0,
    ) -> None:
        super().__init__(n_quantiles, kappa)
        self.embedding = CosineEmbedding(n_cosines, n_features)
        self.output = nn.Sequential(
            *create_mlp(n_features, n_actions, [*hidden_sizes] or [n_features])
        )

    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        quantiles: Tensor = self.output(features.unsqueeze(1) * self.embedding(levels))
        return quantiles.transpose(1, 2)


class FractionHead(ImplicitHead):
    """A step function on fractions τ₀ < … < τ_N proposed per state (Yang et al., 2019).

    Each step's height is the implicit network's quantile at its midpoint τ̂. The fractions start
    uniform, and learn at `fraction_rate` times the learning rate.
    """

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        hidden_sizes: Sequence[int] = (),
        *,
        n_quantiles: int = 32,
        n_cosines: int = 64,
        kappa: float = 0,
        fraction_rate: float = 0.01,
    ) -> None:
        super().__init__(
            n_features,
            n_actions,
            hidden_sizes,
            n_quantiles=n_quantiles,
            n_cosines=n_cosines,
            kappa=kappa,
        )
        self.fraction_rate = check_number("fraction_rate", fraction_rate, low=0, brackets="(]")
        self.proposal = nn.Linear(n_features, self.n_quantiles)
        nn.init.zeros_(self.proposal.weight)
        nn.init.zeros_(self.proposal.bias)

    def propose_fractions(self, features: Tensor) -> Tensor:
        """Return τ₀ = 0 to τ_N = 1, shape (B, N + 1)."""
        # Adam normalises its updates, so scaling a layer's output scales its learning rate.
        return compute_cumulative_softmax(self.fraction_rate * self.proposal(features.detach()))

    def compute_distributions(self, features: Tensor) -> Particles:
        fractions = self.propose_fractions(features)
        heights = self.forward(features, _compute_midpoints(fractions))
        return Particles(heights, fractions.diff().unsqueeze(1).expand_as(heights))

    approximate_distributions = sample_distributions = compute_distributions

    def compute_losses(self, features: Tensor, actions: Tensor, target: Particles) -> Tensor:
        fractions = self.propose_fractions(features)
        interior, midpoints = fractions[:, 1:-1], _compute_midpoints(fractions.detach())
        heights = gather_actions(self(features, midpoints), actions)
        with torch.no_grad():
            # ∂W₁/∂τᵢ = 2 F⁻¹(τᵢ) - F⁻¹(τ̂ᵢ) - F⁻¹(τ̂ᵢ₋₁)
            quantiles = gather_actions(self(features, interior), actions)
            gradients = 2 * quantiles - heights[:, 1:] - heights[:, :-1]
        # A surrogate loss with value zero and that gradient.
        surrogate = (gradients * (interior - interior.detach())).sum(dim=1)
        proposal_loss = surrogate / self.fraction_rate
        return self.compute_quantile_loss(heights, midpoints, target) + proposal_loss


def _compute_midpoints(fractions: Tensor) -> Tensor:
    return (fractions[:, :-1] + fractions[:, 1:]) / 2
