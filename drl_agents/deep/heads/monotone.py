"""Heads whose quantiles cannot cross: a step function, a piecewise linear one and a spline.

Non-negative outputs use softplus. A ReLU can reach zero gradient permanently, which collapses the
distribution to a point mass.
"""

import math

import torch
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn
from torch.nn.functional import softplus

from drl_agents.deep.heads.base import (
    QuantileHead,
    build_midpoint_levels,
    compute_cumulative_softmax,
)
from drl_agents.deep.heads.implicit import CosineEmbedding
from drl_agents.deep.losses import Particles, gather_actions
from drl_envs.checks import check_count

# The lower bound on the spline's slopes, and on its bin sizes relative to uniform bins.
SPLINE_EPSILON = 1e-3


class NonCrossingHead(QuantileHead):
    """qᵢ = α ψᵢ + β, where ψ is a cumulative softmax and α ≥ 0 (Zhou, Wang and Feng, 2020).

    The levels are QR-DQN's fixed ones.
    """

    def __init__(
        self, n_features: int, n_actions: int, *, n_quantiles: int = 200, kappa: float = 0
    ) -> None:
        super().__init__(n_quantiles, kappa)
        self.n_actions = n_actions
        self.output = nn.Linear(n_features, n_actions * (self.n_quantiles + 2))

    def compute_quantiles(self, features: Tensor) -> Tensor:
        """Return the quantiles at the fixed levels, shape (B, A, N)."""
        outputs: Tensor = self.output(features).view(len(features), self.n_actions, -1)
        logits, scale, shift = torch.split(outputs, [self.n_quantiles, 1, 1], dim=2)
        return softplus(scale) * logits.softmax(dim=2).cumsum(dim=2) + shift

    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        indices = (levels * self.n_quantiles).long().clamp(max=self.n_quantiles - 1)
        return self.compute_quantiles(features).take_along_dim(indices.unsqueeze(1), dim=2)

    def compute_distributions(self, features: Tensor) -> Particles:
        return Particles(self.compute_quantiles(features))

    approximate_distributions = sample_distributions = compute_distributions

    def compute_losses(self, features: Tensor, actions: Tensor, target: Particles) -> Tensor:
        levels = build_midpoint_levels(self.n_quantiles, features.device)
        quantiles = gather_actions(self.compute_quantiles(features), actions)
        return self.compute_quantile_loss(quantiles, levels, target)


class PiecewiseLinearHead(QuantileHead):
    """A baseline plus increments Δᵢ ≥ 0 at fixed levels pᵢ, interpolated (Zhou et al., 2021).

    Δ₀ = f(ψ(s)) and Δᵢ = g(ψ(s) ⊙ φ(pᵢ), φ(pᵢ) - φ(pᵢ₋₁)), with `n_quantiles` increments.
    """

    knots: Tensor

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        *,
        n_quantiles: int = 32,
        n_cosines: int = 64,
        kappa: float = 0,
    ) -> None:
        super().__init__(n_quantiles, kappa)
        margin = min(0.001, 0.5 / (self.n_quantiles + 1))
        knots = torch.linspace(0, 1, self.n_quantiles + 1).clamp(margin, 1 - margin)
        self.register_buffer("knots", knots, persistent=False)
        self.embedding = CosineEmbedding(n_cosines, n_features)
        self.baseline = nn.Sequential(*create_mlp(n_features, n_actions, [n_features]))
        # g's first layer is split in two, because the whole batch shares its second input.
        self.from_product = nn.Linear(n_features, n_features)
        self.from_gap = nn.Linear(n_features, n_features, bias=False)
        self.increment = nn.Linear(n_features, n_actions)
        # The increments start small, and sum to about 1 for any `n_quantiles`.
        self.increment_offset = -math.log(self.n_quantiles)

    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        embedded = self.embedding(self.knots)
        product = features.unsqueeze(1) * embedded[1:]
        hidden = (self.from_product(product) + self.from_gap(embedded.diff(dim=0))).relu()
        increments = softplus(self.increment(hidden) + self.increment_offset).transpose(1, 2)
        baseline = self.baseline(features).unsqueeze(2)
        heights = torch.cat([baseline, increments], dim=2).cumsum(dim=2)

        bins = (levels * self.n_quantiles).long().clamp(max=self.n_quantiles - 1)
        weights = ((levels - self.knots[bins]) / self.knots.diff()[bins]).clamp(0, 1)
        return torch.lerp(*_gather_endpoints(heights, bins.unsqueeze(1)), weights.unsqueeze(1))


class SplineHead(QuantileHead):
    """α S(τ) + β, where S is a monotone rational-quadratic spline (Luo et al., 2022).

    The network gives the widths and heights of `n_bins` bins, and the slopes at their ends.
    """

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        *,
        n_quantiles: int = 32,
        n_bins: int = 16,
        kappa: float = 0,
    ) -> None:
        super().__init__(n_quantiles, kappa)
        n_bins = check_count("n_bins", n_bins)
        self.n_actions = n_actions
        self.output_sizes = [n_bins, n_bins, n_bins + 1, 1, 1]
        self.output = nn.Linear(n_features, n_actions * sum(self.output_sizes))

    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        outputs: Tensor = self.output(features).view(len(features), self.n_actions, -1)
        widths, heights, slopes, scale, shift = torch.split(outputs, self.output_sizes, dim=2)
        uniform_knots = torch.linspace(0, 1, slopes.shape[2], device=features.device)
        spline = evaluate_rational_quadratic_spline(
            levels.unsqueeze(1).expand(*outputs.shape[:2], -1).contiguous(),
            compute_cumulative_softmax(widths).lerp(uniform_knots, SPLINE_EPSILON),
            compute_cumulative_softmax(heights).lerp(uniform_knots, SPLINE_EPSILON),
            softplus(slopes) + SPLINE_EPSILON,
        )
        return softplus(scale) * spline + shift


def evaluate_rational_quadratic_spline(
    points: Tensor, x: Tensor, y: Tensor, slopes: Tensor
) -> Tensor:
    """Evaluate Gregory and Delbourgo's spline at `points` (..., M), giving (..., M).

    It passes through the knots (`x`, `y`) with derivatives `slopes`, each of shape (..., K).
    """
    bins = (torch.searchsorted(x, points) - 1).clamp(0, x.shape[-1] - 2)
    x0, x1 = _gather_endpoints(x, bins)
    y0, y1 = _gather_endpoints(y, bins)
    d0, d1 = _gather_endpoints(slopes, bins)
    width, height = x1 - x0, y1 - y0
    t = ((points - x0) / width).clamp(0, 1)
    secant, complement = height / width, 1 - t
    left_term = t * (secant * t + d0 * complement)
    right_term = complement * (secant * complement + d1 * t)
    return y0 + height * (left_term / (left_term + right_term))


def _gather_endpoints(knot_values: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values at the left and right knots of `bins`, on the last axis."""
    bins = bins.expand(*knot_values.shape[:-1], -1)
    return knot_values.gather(-1, bins), knot_values.gather(-1, bins + 1)
