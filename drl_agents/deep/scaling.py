"""An output layer for returns of any magnitude."""

import torch
from torch import Tensor, nn

# The weight of a batch in the moving moments, once 1 / MOMENTUM batches have been seen.
MOMENTUM = 0.01
# The minimum scale relative to the mean, for returns that are constant.
MIN_RELATIVE_SCALE = 1e-3


class PopArtLinear(nn.Linear):
    """A linear layer in units of its targets' moving mean and sd (van Hasselt et al. 2016).

    Its outputs are 0 until it has seen a nonzero target.
    """

    shift: Tensor
    scale: Tensor
    batch_count: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("shift", torch.zeros(out_features))
        self.register_buffer("scale", torch.zeros(out_features))
        self.register_buffer("batch_count", torch.zeros(()))

    @property
    def divisor(self) -> Tensor:
        """The scale, or 1 while that is 0."""
        return torch.where(self.scale > 0, self.scale, 1)

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, super().forward(features), self.scale)

    def standardize(self, values: Tensor) -> Tensor:
        """Return `values` (..., D) in the layer's units."""
        return (values - self.shift) / self.divisor

    def update_moments(self, targets: Tensor) -> None:
        """Move the mean and the sd towards those of `targets` (n, D), keeping the outputs."""
        step_size = self.batch_count.add_(1).reciprocal().clamp(min=MOMENTUM)
        mean = targets.mean(dim=0)
        shift = self.shift.lerp(mean, step_size)
        variance = torch.lerp(
            self.scale.square() + (self.shift - shift).square(),
            (targets - shift).square().mean(dim=0),
            step_size,
        )
        self.set_moments(shift, variance.sqrt().maximum(MIN_RELATIVE_SCALE * shift.abs()))

    def set_moments(self, shift: Tensor, scale: Tensor) -> None:
        """Change the units, and compensate in the weights unless these are still the initial."""
        is_trained = self.scale * scale > 0
        ratio = torch.where(is_trained, self.scale / scale, 1)
        self.weight.mul_(ratio.unsqueeze(1))
        self.bias.mul_(ratio).add_(torch.where(is_trained, (self.shift - shift) / scale, 0))
        self.shift.copy_(shift)
        self.scale.copy_(scale)
