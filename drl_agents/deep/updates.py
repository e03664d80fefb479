"""One gradient step on a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer
from torch.optim.adam import adam

from drl_agents.deep.acceleration import is_tracing
from drl_agents.deep.buffers import Batch
from drl_agents.deep.losses import Particles

ADAM_VARIANTS = "amsgrad", "maximize", "weight_decay"


class LossTerm(NamedTuple):
    """A loss per sample (B,) of a batch and its Bellman target, and the optimiser for it."""

    name: str
    compute_losses: Callable[[Batch, Particles], Tensor]
    optimizer: Optimizer
    rate_factor: float = 1  # Multiplies the learning rate.


class GradientStep:
    """Differentiates a loss for the parameters of one optimiser, and takes its step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        groups = optimizer.param_groups
        self.parameters = [
            each for group in groups for each in group["params"] if each.requires_grad
        ]

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def minimize_loss(self, loss: Tensor, max_grad_norm: float | None) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.parameters, max_grad_norm)
        self._apply_gradients()

    def _apply_gradients(self) -> None:
        self.optimizer.step()


class AdamStep(GradientStep):
    """Adam's step on the optimiser's own state, in a form that can be recorded."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        device = self.parameters[0].device
        self._learning_rate = torch.zeros((), device=device)
        states = [optimizer.state[each] for each in self.parameters]
        for parameter, state in zip(self.parameters, states, strict=True):
            state["step"] = state.get("step", torch.zeros(())).to(device)
            for name in ("exp_avg", "exp_avg_sq"):
                state.setdefault(name, torch.zeros_like(parameter))
        self._means, self._squares, self._steps = (
            [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")
        )

    def set_learning_rate(self, learning_rate: float) -> None:
        super().set_learning_rate(learning_rate)
        self._learning_rate.fill_(learning_rate)

    @torch.no_grad()
    def _apply_gradients(self) -> None:
        group = self.optimizer.param_groups[0]
        (beta1, beta2), eps, rate = group["betas"], group["eps"], self._learning_rate
        gradients: Any = [each.grad for each in self.parameters]
        tensors = self.parameters, gradients, self._means, self._squares
        if not is_tracing():
            options: Any = {name: group[name] for name in ADAM_VARIANTS}
            adam(
                *tensors,
                [],
                self._steps,
                fused=True,
                beta1=beta1,
                beta2=beta2,
                lr=rate,
                eps=eps,
                **options,
            )
            return
        # The compiler cannot merge the fused kernel with those that compute the gradients.
        count = self._steps[0] + 1
        step_size, correction = rate / (1 - beta1**count), (1 - beta2**count).rsqrt()
        for parameter, gradient, mean, square, step in zip(*tensors, self._steps, strict=True):
            step.copy_(count)
            mean.lerp_(gradient, 1 - beta1)
            square.lerp_(gradient * gradient, 1 - beta2)
            parameter.sub_(step_size * mean / (square.sqrt() * correction + eps))


def build_gradient_step(optimizer: Optimizer) -> GradientStep:
    """Return an `AdamStep` for plain Adam with one parameter group, else a `GradientStep`."""
    group, *others = optimizer.param_groups
    is_plain = type(optimizer) is Adam and not (others or any(map(group.get, ADAM_VARIANTS)))
    return AdamStep(optimizer) if is_plain else GradientStep(optimizer)
