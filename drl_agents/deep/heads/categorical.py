"""C51's head: probabilities on a uniform support (Bellemare, Dabney and Munos, 2017)."""

import numpy as np
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor, nn

from drl_agents.core.projection import project
from drl_agents.core.support import build_uniform_support
from drl_agents.deep.heads.base import Head
from drl_agents.deep.losses import Particles, compute_categorical_loss, gather_actions
from drl_agents.deep.ranges import ValueRange
from drl_envs.arrays import Floats
from drl_envs.checks import check_number

# The probability of an atom that gets no mass when the support moves, so that its logit can grow.
EMPTY_ATOM_PROBABILITY = 1e-5
# The ridge penalty, relative to the mean squared norm of the input columns.
RIDGE_PENALTY = 1e-4
# The initial logit of the atom nearest to 0, relative to distant atoms.
INITIAL_PEAK_LOGIT = 6


class CategoricalHead(Head):
    """A softmax over `n_atoms` atoms from `v_min` to `v_max`. A bound of None is adaptive."""

    atoms: Tensor
    placed: Tensor  # Whether the support is initialised.

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        *,
        n_atoms: int = 51,
        v_min: float | None = None,
        v_max: float | None = None,
    ) -> None:
        super().__init__()
        self.fixed_bounds = (
            None if v_min is None else check_number("v_min", v_min),
            None if v_max is None else check_number("v_max", v_max),
        )
        bounds = ValueRange(-1, 1).apply_fixed_bounds(*self.fixed_bounds)
        atoms = build_uniform_support(*bounds, n_atoms).astype(np.float32)
        if not (np.diff(atoms) > 0).all():
            raise ValueError(
                f"n_atoms={n_atoms} atoms from v_min={v_min} to v_max={v_max} "
                "are not distinct in float32"
            )
        self.logits_shape = (n_actions, atoms.size)
        self.logits = nn.Linear(n_features, n_actions * atoms.size)
        # The weights are valid only for their support, so it is saved with them.
        self.register_buffer("atoms", torch.tensor(atoms))
        self.register_buffer("placed", torch.tensor(None not in self.fixed_bounds))

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits, shape (B, A, N)."""
        return self.logits.forward(features).view(-1, *self.logits_shape)

    def compute_distributions(self, features: Tensor) -> Particles:
        return Particles(self.atoms, self.forward(features).softmax(dim=2))

    def compute_losses(self, features: Tensor, actions: Tensor, target: Particles) -> Tensor:
        logits = gather_actions(self.forward(features), actions)
        return compute_categorical_loss(logits, self.atoms, target)

    @torch.no_grad()
    def initialise_support(self, bounds: ValueRange) -> None:
        """Set the support to `bounds`, and reset the weights to returns near 0, as in DQN."""
        self.atoms.copy_(torch.linspace(*bounds, len(self.atoms)))
        self.placed.fill_(True)
        indices = torch.arange(len(self.atoms)).to(self.atoms)
        distances = (self.atoms.abs().argmin() - indices).abs()
        self.logits.reset_parameters()
        self.logits.bias.view(self.logits_shape).copy_(-distances.clamp(max=INITIAL_PEAK_LOGIT))

    @torch.no_grad()
    def move_support(self, bounds: ValueRange, features: Tensor) -> None:
        """Set the support to `bounds`, and refit the weights to keep the learnt distributions.

        Each new atom takes the weights of the nearest old one. A ridge regression on `features`
        then corrects them towards the logits of the old distributions' projection.
        """
        old_atoms = _to_numpy(self.atoms)
        self.atoms.copy_(torch.linspace(*bounds, len(self.atoms)))
        atoms = _to_numpy(self.atoms)
        inputs = _to_numpy(nn.functional.pad(features, (0, 1), value=1))
        weights = _to_numpy(torch.column_stack([self.logits.weight, self.logits.bias]))

        logits = (inputs @ weights.T).reshape(-1, *self.logits_shape)
        projected = project(old_atoms, softmax(logits, axis=2), atoms)
        target_logits = np.log(np.where(projected > 0, projected, EMPTY_ATOM_PROBABILITY))
        target_logits += logsumexp(logits, axis=2, keepdims=True)

        nearest = np.interp(atoms, old_atoms, np.arange(atoms.size)).round().astype(int)
        weights = weights.reshape(*self.logits_shape, -1)[:, nearest].reshape(weights.shape)
        residuals = target_logits.reshape(len(inputs), -1) - inputs @ weights.T
        weights += _solve_ridge_regression(inputs, residuals).T
        self.logits.weight.copy_(torch.from_numpy(weights[:, :-1]))
        self.logits.bias.copy_(torch.from_numpy(weights[:, -1]))


def _solve_ridge_regression(x: Floats, y: Floats) -> Floats:
    """Return (XᵀX + λI)⁻¹ Xᵀ Y, using the smaller of XᵀX and XXᵀ."""
    n_rows, n_columns = x.shape
    ridge = RIDGE_PENALTY * np.vdot(x, x) / n_columns * np.eye(min(n_rows, n_columns))
    if n_columns > n_rows:
        coefficients: Floats = x.T @ np.linalg.solve(x @ x.T + ridge, y)
        return coefficients
    return np.linalg.solve(x.T @ x + ridge, x.T @ y).astype(np.float64)


def _to_numpy(tensor: Tensor) -> Floats:
    return tensor.numpy(force=True).astype(np.float64)
