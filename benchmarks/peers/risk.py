"""The best CVaR from a plain dense NumPy table, which is given its evenly spaced budgets.

It has no certificate, does not break ties by the mean, and its policy need not terminate.
"""

from itertools import count

import numpy as np
from scipy.sparse import csr_array

from drl_envs import FiniteMDP
from drl_envs.arrays import Floats


def solve_dense_cvar(
    mdp: FiniteMDP,
    alpha: float,
    budgets: Floats,
    horizon: int | None,
    gamma: float = 1,
    drift: float = 0,
) -> float:
    """Iterate W(s, b) = min E(b - Z)⁺: one gather per distinct outcome, and one sparse product.

    At gamma = 1, `drift` is subtracted from each reward, so that the budgets follow the mean.
    """
    outcomes, index = mdp.distinct_outcomes()
    weights = gamma * csr_array((mdp.probabilities, index, mdp.offsets))
    next_budgets = (budgets + drift - outcomes.rewards[:, None]) / gamma
    # Each unit of budget above the range adds one unit of shortfall.
    excess = np.maximum(next_budgets - np.where(outcomes.terminated, 0, budgets[-1])[:, None], 0)
    positions = (next_budgets.clip(budgets[0], budgets[-1]) - budgets[0]) / (
        budgets[1] - budgets[0]
    )
    shares = positions % 1
    indices = outcomes.next_states[:, None] * budgets.size + positions.astype(int)
    indices[outcomes.terminated] = -2
    constants = weights @ excess + np.where(mdp.action_mask, 0, np.inf).reshape(-1, 1)
    # With no horizon, a high initial value keeps a cycle from having no shortfall.
    first = budgets.clip(0) if horizon else np.full(budgets.size, 2 * np.ptp(budgets) + 2)
    shortfalls, is_lattice = np.append(np.tile(first, mdp.n_states), [0, 0]), not shares.any()
    for _ in range(horizon) if horizon else count():
        values = shortfalls.take(indices)
        if not is_lattice:
            values += shares * np.diff(shortfalls, append=0).take(indices)
        q_values = (weights @ values + constants).reshape(*mdp.action_mask.shape, -1)
        table = q_values.min(axis=1)
        if not horizon and np.abs(table.ravel() - shortfalls[:-2]).max() < 1e-9:
            break
        if horizon:
            q_values.argmin(axis=1)
        shortfalls[:-2] = table.ravel()
    q_values.argmin(axis=1)
    return float((budgets - mdp.initial_distribution @ table / alpha).max()) + drift * (
        horizon or 0
    )
