"""What an agent learns: the tables' dimensions, the discount, the horizon and the policy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drl_agents.numerics.sparse import expand_row_indices, gather_row_entries
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_model_size


@dataclass(frozen=True)
class Task:
    """Evaluation of `policy` (S, A), or control if that is None.

    With a `horizon` H, a state is ``observation index * H + step``, and step H - 1 terminates.
    """

    n_observations: int
    n_actions: int
    gamma: float
    policy: Floats | None
    horizon: int | None = None
    can_grow: bool = False  # Whether `n_observations` is a capacity that doubles when it is full.

    @property
    def n_steps(self) -> int:
        """The number of states of each observation."""
        return self.horizon or 1

    @property
    def n_states(self) -> int:
        return self.n_observations * self.n_steps

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_states, self.n_actions

    def drop_redundant_limit(self, limit: int | None) -> int | None:
        """Return a step limit, or None if `horizon` ends every episode by then."""
        return None if limit and self.horizon and limit >= self.horizon else limit

    def list_pairs(self, states: Ints) -> Ints:
        """Return the indices of all state-action pairs of `states`."""
        return (states[:, None] * self.n_actions + np.arange(self.n_actions)).ravel()

    def split_steps[Array: NDArray[Any]](self, table: Array) -> Array:
        """Return a view of `table` (S, ...) by step and observation, if there is a horizon."""
        by_step: Any = table.reshape(-1, self.n_steps, *table.shape[1:]).swapaxes(0, 1)
        return table if self.horizon is None else by_step

    def unroll_model(self, mdp: FiniteMDP) -> FiniteMDP:
        """Return the model on this task's states, given the one on observations."""
        if (horizon := self.horizon) is None:
            return mdp
        check_model_size(f"a model with horizon={horizon}", horizon * mdp.rewards.size)
        pairs = self.list_pairs(np.arange(mdp.n_states).repeat(horizon))
        outcomes, counts = gather_row_entries(mdp.offsets, pairs)
        new_pairs = expand_row_indices(np.append(0, counts.cumsum()))
        next_steps = (new_pairs // self.n_actions + 1) % horizon
        return FiniteMDP(
            *self.shape,
            new_pairs,
            mdp.probabilities[outcomes],
            mdp.next_states[outcomes].astype(np.intp) * horizon + next_steps,
            mdp.rewards[outcomes],
            mdp.terminated[outcomes] | (next_steps == 0),
            initial_distribution=np.kron(mdp.initial_distribution, np.arange(horizon) == 0),
            action_mask=mdp.action_mask.repeat(horizon, axis=0),
            policy_mask=mdp.policy_mask.repeat(horizon, axis=0),
            gamma=mdp.gamma,
        )
