"""The mean-optimal policy for a finite horizon, by backward induction."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drl_agents.numerics.progress import track_progress
from drl_agents.planning.bellman import BellmanOperator
from drl_agents.planning.chain import Chain
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_array_size, check_finite, check_numbers


class HorizonSolution(NamedTuple):
    """The optimal `actions` (H, S) by step, and the `values` (S,) and `value` at step 0."""

    actions: Ints
    values: Floats
    value: float


def solve_horizon(
    mdp: FiniteMDP, gamma: float, horizon: int, terminal_values: ArrayLike | None = None
) -> HorizonSolution:
    """Maximise E[Σ_{t<H} γᵗ r_t + γᴴ terminal_values[s_H]] from every state.

    An episode that terminates receives no terminal value. The actions have the smallest signed
    integer dtype that holds them.
    """
    dtype = np.min_scalar_type(-mdp.n_actions)
    check_array_size(f"horizon={horizon}", horizon, mdp.n_states, itemsize=dtype.itemsize)
    bellman = BellmanOperator(Chain.from_pairs(mdp, gamma), mdp.action_mask)
    actions = np.empty((horizon, mdp.n_states), dtype)
    values = check_terminal_values(terminal_values, mdp.n_states)
    for step in track_progress(range(horizon)[::-1], "solve"):
        q_values, next_values = bellman.compute_q_values(values), values
        actions[step] = q_values.argmax(axis=0)
        values = q_values.max(axis=0)
        if np.array_equal(values, next_values):
            actions[:step] = actions[step]
            break
    return HorizonSolution(actions, values, float(mdp.initial_distribution @ values))


def check_terminal_values(terminal_values: ArrayLike | None, n_states: int) -> Floats:
    """Return `terminal_values` as finite floats (S,); zeros by default."""
    if terminal_values is None:
        return np.zeros(n_states)
    name = "terminal_values"
    return check_finite(name, check_numbers(name, terminal_values, (n_states,))).copy()
