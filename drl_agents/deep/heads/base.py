"""The interface between the training step and a head, and the base class of quantile heads."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from drl_agents.deep.losses import Particles, compute_quantile_loss, gather_actions
from drl_envs.checks import check_count, check_number

# The number of levels at which a continuous quantile function is discretised.
N_EVALUATION_LEVELS = 512


class Head(nn.Module, ABC):
    """The output layers, built as ``Head(n_features, n_actions, **options)``.

    The options are the constructor's keyword-only parameters. `features` has shape (B, F).
    """

    @classmethod
    def get_options(cls) -> dict[str, inspect.Parameter]:
        """Return the constructor's keyword-only parameters by name."""
        parameters = inspect.signature(cls.__init__).parameters.values()
        return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}

    @classmethod
    def pop_options(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """Remove this head's options from `keywords`, and return them."""
        return {name: keywords.pop(name) for name in cls.get_options() if name in keywords}

    @abstractmethod
    def compute_distributions(self, features: Tensor) -> Particles:
        """Return Z(s, a) for every action, broadcastable to (B, A, M). Deterministic."""

    def approximate_distributions(self, features: Tensor) -> Particles:
        """Return Z(s, a) at the resolution at which actions are ranked. Deterministic."""
        return self.compute_distributions(features)

    def sample_distributions(self, features: Tensor) -> Particles:
        """Return an unbiased estimate of Z(s, a) for every action, for the Bellman target."""
        return self.compute_distributions(features)

    @abstractmethod
    def compute_losses(self, features: Tensor, actions: Tensor, target: Particles) -> Tensor:
        """Return the losses (B,) between the distributions of `actions` (B, 1) and `target`."""


class QuantileHead(Head):
    """A quantile function F⁻¹(τ), fitted by quantile regression at random levels τ.

    A subclass takes ``(n_features, n_actions)`` and keyword-only options, and implements `forward`.
    `DistributionalDQN` has an example.

    Parameters
    ----------
    n_quantiles : int
        The number N of levels for the prediction, for the target, and for the mean.
    kappa : float
        The Huber threshold κ ≥ 0, below which errors are squared. The papers use 1, which biases
        quantiles towards the mean unless the returns' spread is much larger; 0 is unbiased.

    Raises
    ------
    ValueError
        If `n_quantiles` is below 1, or `kappa` is negative.
    """

    def __init__(self, n_quantiles: int, kappa: float) -> None:
        super().__init__()
        self.n_quantiles = check_count("n_quantiles", n_quantiles)
        self.kappa = check_number("kappa", kappa, low=0)

    @abstractmethod
    def forward(self, features: Tensor, levels: Tensor) -> Tensor:
        """Evaluate the quantile function of every action.

        Parameters
        ----------
        features : Tensor, shape (B, F)
            The state features.
        levels : Tensor, shape (B, M) or (1, M)
            The levels τ, in [0, 1].

        Returns
        -------
        Tensor, shape (B, A, M)
            The quantiles F⁻¹(τ).
        """

    def sample_levels(self, features: Tensor) -> Tensor:
        """Draw one uniform τ from each of N equal strata of [0, 1], shape (B, N)."""
        n, device = self.n_quantiles, features.device
        return (torch.arange(n, device=device) + torch.rand(len(features), n, device=device)) / n

    def compute_distributions(self, features: Tensor) -> Particles:
        return Particles(
            self(features, build_midpoint_levels(N_EVALUATION_LEVELS, features.device))
        )

    def approximate_distributions(self, features: Tensor) -> Particles:
        return Particles(
            self.forward(features, build_midpoint_levels(self.n_quantiles, features.device))
        )

    def sample_distributions(self, features: Tensor) -> Particles:
        return Particles(self.forward(features, self.sample_levels(features)))

    def compute_losses(self, features: Tensor, actions: Tensor, target: Particles) -> Tensor:
        levels = self.sample_levels(features)
        quantiles = gather_actions(self.forward(features, levels), actions)
        return self.compute_quantile_loss(quantiles, levels, target)

    def compute_quantile_loss(self, quantiles: Tensor, levels: Tensor, target: Particles) -> Tensor:
        """Return the losses (B,) of `quantiles` (B, N) at this head's κ."""
        values, probabilities = target
        return compute_quantile_loss(quantiles, levels, values, self.kappa, probabilities)


def build_midpoint_levels(n_levels: int, device: torch.device) -> Tensor:
    """Return τᵢ = (i + 0.5) / N for i < N = `n_levels`, shape (1, N)."""
    return torch.linspace(0.5 / n_levels, 1 - 0.5 / n_levels, n_levels, device=device).unsqueeze(0)


def compute_cumulative_softmax(logits: Tensor) -> Tensor:
    """Return the partial sums of the softmax, from 0 to 1: (..., N) gives (..., N + 1)."""
    return nn.functional.pad(logits.softmax(dim=-1).cumsum(dim=-1), (1, 0))
