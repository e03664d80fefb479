"""SDPG's head: a generator that turns Gaussian noise into samples of the return."""

import math

import torch
from torch import Tensor, nn

from drl_agents.deep.heads.base import QuantileHead
from drl_agents.deep.losses import Particles
from drl_agents.deep.scaling import PopArtLinear
from drl_envs.checks import check_count

# The width of the one layer that is evaluated for each sample, which dominates the cost.
N_NOISE_UNITS = 64
# Keeps the noise finite at the levels 0 and 1.
MAX_CENTRED_LEVEL = 1 - 1e-6


class GeneratorHead(QuantileHead):
    """G(features, ε) for scalar ε ~ N(0, 1). The sorted samples are fitted as quantiles."""

    def __init__(
        self, n_features: int, n_actions: int, *, n_samples: int = 32, kappa: float = 0
    ) -> None:
        super().__init__(check_count("n_samples", n_samples, minimum=2), kappa)
        self.hidden = nn.Linear(n_features, N_NOISE_UNITS)
        bound = n_features**-0.5
        self.noise_weights = nn.Parameter(torch.empty(N_NOISE_UNITS).uniform_(-bound, bound))
        self.output = PopArtLinear(N_NOISE_UNITS, n_actions)

    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        """Return the sorted samples (B, A, M) for ε = Φ⁻¹(τ), given increasing levels τ."""
        noise = math.sqrt(2) * torch.erfinv(MAX_CENTRED_LEVEL * (2 * levels - 1))
        hidden = self.hidden(features).unsqueeze(1)
        units = torch.addcmul(hidden, noise.unsqueeze(2), self.noise_weights).relu_()
        return self.output.forward(units).transpose(1, 2).sort(dim=2).values

    def compute_losses(self, features: Tensor, actions: Tensor, target: Particles) -> Tensor:
        return super().compute_losses(features, actions, target) / self.output.divisor.mean()
