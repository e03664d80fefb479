"""One step of policy improvement on an objective, for an agent that was trained for the mean.

The agent carries a budget b, and takes the action that maximises E u(Z(s, a) - b). With exact
distributions that is no worse than the mean-optimal policy, whereas ranking by risk can be.
"""

import math

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import Objective, select_best_action
from drl_agents.deep.losses import Particles
from drl_agents.planning.expected_utility import Utility, find_utility
from drl_agents.planning.greedy_policy import select_greedy_actions
from drl_envs.arrays import Bools, Floats, Ints

# Beyond this, only some of the atoms are candidates for the first budget.
MAX_BUDGET_ATOM_PAIRS = 2**22


def rank_actions(distributions: Particles, objective: Objective, masks: Bools | None) -> Ints:
    """Return the allowed action whose distribution, in (B, A, M), has the best `objective`."""
    values, probabilities = distributions.to_arrays()
    actions = np.empty(len(values), np.int64)
    for row in range(len(values)):
        allowed = np.arange(values.shape[1]) if masks is None else np.flatnonzero(masks[row])
        candidates = [ReturnDistribution(values[row, a], probabilities[row, a]) for a in allowed]
        actions[row] = allowed[select_best_action(candidates, objective)]
    return actions


def select_budget(objective: Objective, distribution: ReturnDistribution) -> float:
    """Return the best budget for a given return, or NaN if `objective` has no utility."""
    if (utility := find_utility(objective)) is None:
        return math.nan
    if utility.threshold is not None:
        return math.nextafter(utility.threshold, math.inf)
    atoms, probabilities = distribution.atoms, distribution.probabilities
    stride = math.ceil(atoms.size**2 / MAX_BUDGET_ATOM_PAIRS)
    budgets = np.union1d(atoms[::stride], distribution.mean()) + utility.budget_offset
    utilities = utility.compute_utilities(atoms, budgets[:, None]) @ probabilities
    return float(utility.select_budgets(budgets, utilities))


def select_improved_actions(
    distributions: Particles, objective: Objective, budgets: Floats, masks: Bools | None
) -> Ints:
    """Return the best actions for `budgets` (B,). Where one is NaN, rank by the objective."""
    utility, is_unknown = find_utility(objective), np.isnan(budgets)
    if utility is None or is_unknown.all():
        return rank_actions(distributions, objective, masks)
    actions = _maximize_utility(distributions, utility, np.nan_to_num(budgets), masks)
    if is_unknown.any():
        actions[is_unknown] = rank_actions(distributions, objective, masks)[is_unknown]
    return actions


def _maximize_utility(
    distributions: Particles, utility: Utility, budgets: Floats, masks: Bools | None
) -> Ints:
    values, probabilities = distributions.to_arrays()
    # Further from the returns, rounding would hide the differences between actions.
    centre, margin = values.mean() + utility.budget_offset, 1e3 * np.abs(values).max()
    budgets = budgets.clip(centre - margin, centre + margin)[:, None, None]
    utilities = np.vecdot(utility.compute_utilities(values, budgets), probabilities)
    means = np.where(True if masks is None else masks, np.vecdot(values, probabilities), -np.inf)
    return select_greedy_actions(utilities[:, :, None], means)[:, 0]
