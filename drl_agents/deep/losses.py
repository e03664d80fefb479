"""Discrete distributions as tensors, and the losses between them. Each loss is per sample."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drl_envs.arrays import Floats


class Particles(NamedTuple):
    """Discrete distributions over the last axis; uniform if `probabilities` is None.

    The two tensors need only be broadcastable to each other.
    """

    values: Tensor
    probabilities: Tensor | None = None

    def compute_mean(self) -> Tensor:
        """Return the means: (..., M) gives (...)."""
        if self.probabilities is None:
            return self.values.mean(dim=-1)
        return (self.values * self.probabilities).sum(dim=-1)

    def gather_actions(self, actions: Tensor) -> Particles:
        """Return the distributions of `actions` (B, 1). A shared support (M,) stays as it is."""
        values, probabilities = self
        return Particles(
            values if values.ndim == 1 else gather_actions(values, actions),
            None if probabilities is None else gather_actions(probabilities, actions),
        )

    def to_arrays(self) -> tuple[Floats, Floats]:
        """Return the values and the probabilities as arrays of one shape."""
        values = self.values.numpy(force=True).astype(float)
        if self.probabilities is None:
            return values, np.full(values.shape, 1 / values.shape[-1])
        weights = self.probabilities.numpy(force=True).astype(float)
        values, weights = np.broadcast_arrays(values, weights)
        return values, weights / weights.sum(axis=-1, keepdims=True)


def gather_actions(values: Tensor, actions: Tensor) -> Tensor:
    """Return ``values[b, actions[b]]``: shapes (B, A, M) and (B, 1) give (B, M)."""
    return values.gather(1, actions.unsqueeze(2).expand(-1, 1, values.shape[2])).squeeze(1)


def compute_categorical_loss(logits: Tensor, atoms: Tensor, target: Particles) -> Tensor:
    """Return the cross-entropy -Σᵢ (Π_C target)ᵢ log pᵢ of `logits` (B, N), shape (B,)."""
    assert target.probabilities is not None
    projected = project_batch(target.values, target.probabilities, atoms)
    return -(projected * logits.log_softmax(dim=1)).sum(dim=1)


def project_batch(values: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Project particles (B, M) onto uniform `atoms` (N,) on their device, giving (B, N)."""
    last_index = len(atoms) - 1
    low = atoms[0]
    positions = (values - low).div_((atoms[last_index] - low) / last_index).clamp_(0, last_index)
    lower_positions = positions.floor().clamp_(max=last_index - 1)
    upper_mass = positions.sub_(lower_positions).mul_(probabilities)
    lower_indices = lower_positions.long()
    projected = values.new_zeros(len(values), last_index + 1)
    projected.scatter_add_(1, lower_indices, probabilities - upper_mass)
    return projected.scatter_add_(1, lower_indices + 1, upper_mass)


def compute_quantile_loss(
    quantiles: Tensor,
    levels: Tensor,
    targets: Tensor,
    kappa: float,
    probabilities: Tensor | None = None,
) -> Tensor:
    """Return Σᵢ Σⱼ pⱼ |τᵢ - 1{δᵢⱼ < 0}| Huber_κ(δᵢⱼ) / κ, shape (B,). At κ = 0 the last is |δᵢⱼ|.

    δᵢⱼ is target j (B, M) minus quantile i (B, N), whose level τᵢ is in `levels`, (B, N) or
    (1, N). The targets have the `probabilities` p (B, M), by default 1 / M.
    """
    if kappa == 0:
        return _compute_pinball_loss(quantiles, levels, Particles(targets, probabilities))
    errors = targets.unsqueeze(1) - quantiles.unsqueeze(2)
    clipped = errors.abs().clamp(max=kappa)
    huber = clipped * (errors.abs() - clipped / 2) / kappa
    losses = ((levels.unsqueeze(2) - (errors < 0).float()).abs() * huber).sum(dim=1)
    return Particles(losses, probabilities).compute_mean()


def _compute_pinball_loss(quantiles: Tensor, levels: Tensor, target: Particles) -> Tensor:
    """Return Σᵢ τᵢ E(T - qᵢ) + E(qᵢ - T)⁺, from partial sums instead of all N × M pairs.

    With T centred, this is Σᵢ qᵢ (P(T < qᵢ) - τᵢ) - E[T; T < qᵢ].
    """
    centre = target.compute_mean().unsqueeze(1)
    quantiles = quantiles - centre
    values, order = (target.values - centre).sort(dim=1)
    counts = torch.searchsorted(values, quantiles.detach())
    if target.probabilities is None:
        mass_below, moments = counts / values.shape[1], values / values.shape[1]
    else:
        masses = target.probabilities.gather(1, order)
        mass_below, moments = _sum_first(masses, counts), values * masses
    return (quantiles * (mass_below - levels) - _sum_first(moments, counts)).sum(dim=1)


def _sum_first(terms: Tensor, counts: Tensor) -> Tensor:
    """Return the sums of the first `counts` (B, N) entries of each row of `terms` (B, M)."""
    return torch.nn.functional.pad(terms.cumsum(dim=1), (1, 0)).gather(1, counts)
