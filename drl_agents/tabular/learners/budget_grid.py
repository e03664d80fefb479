"""The budgets at which an agent with an objective learns E u(Z - b)."""

import math
from dataclasses import replace

import numpy as np
lazy from scipy.optimize import brentq

from drl_agents.numerics.lattice import find_lattice_unit
from drl_agents.planning.chain import Chain
from drl_agents.planning.expected_utility import Utility
from drl_agents.planning.greedy_policy import RELATIVE_SLACK
from drl_agents.planning.values import solve_mean
from drl_agents.tabular.learners.statistics import VisitedModel
from drl_envs.arrays import Floats, Ints

# The budgets reach this many times √(episode length) × the largest TD error from their centre.
REACH_FACTOR = 3
# Without that reach to cover, they would be evenly spaced over this many spreads to either side.
CORE_SPREADS = 2
# The outermost spacing is at most about this many times the innermost.
MAX_STRETCH = 1e6


class BudgetGrid:
    """State s has the budgets ``centres[s] + offsets``, around its optimal mean return.

    The offsets follow sinh, so they are even near the centre, and geometric in the tails. If the
    return lies on a lattice, they are multiples of its `unit`, and the backup is exact near the
    centre; otherwise `unit` is 0.
    """

    state_names = ("centres", "offsets", "unit")

    def __init__(self, utility: Utility, gamma: float, n_states: int, n_budgets: int) -> None:
        self.utility, self.gamma = utility, gamma
        self.centres, self.offsets = np.zeros(n_states), np.linspace(-1, 1, n_budgets)
        self.unit = 0.0

    def fit_model(self, model: VisitedModel, gamma: float, bounds: list[float]) -> None:
        """Centre and scale the grid for an empirical model. It covers the returns in `bounds`."""
        solution = solve_mean(model.mdp, gamma)
        # A state with no finite optimum is one that no good policy enters.
        values = solution.q_values.max(axis=1)
        values = np.where(np.isfinite(values), values, solution.value)
        spread, reach = _measure_spread(model, gamma, values, solution.policy_probabilities)
        distance = self.utility.budget_offset
        if self.utility.threshold is not None:
            distance = abs(self.utility.threshold - solution.value)
        reach = max(reach, 2 * distance, *(abs(each - solution.value) for each in bounds))
        reach = reach or abs(solution.value) or 1.0
        side_count = max(1, (self.offsets.size - 1) // 2)
        width = max(CORE_SPREADS * spread or reach / REACH_FACTOR, distance, reach / MAX_STRETCH)
        spacing = min(width, reach) / side_count
        unit = find_lattice_unit(model.mdp.rewards, 2**30) if self.gamma == 1 else None
        # Exact backups are worth a coarser grid, and cost little with a few units per spacing.
        self.unit = unit if unit and 8 * unit > spacing else 0.0
        spacing = max(spacing, self.unit)
        indices = np.arange(self.offsets.size) - self.offsets.size // 2
        self.offsets = self._round(spacing * _stretch(indices, side_count, reach / spacing))
        self.centres = np.full(self.centres.size, solution.value)
        self.centres[model.states] = values
        self.centres = self._round(self.centres)

    def compute_initial_row(self) -> Floats:
        """Return the row (N,) of a pair with no samples: a certain return at its state's centre."""
        row: Floats = self.utility.compute_utilities(np.zeros(1), self.offsets)
        return row

    def compute_certain_rows(self, states: Ints, returns: Floats) -> Floats:
        """Return u(return - b), (n, N), for one certain return in each of `states`."""
        distances = (returns - self.centres.take(states))[:, None]
        # Rounding must not decide whether a return reaches an equal budget.
        slack = RELATIVE_SLACK * (np.abs(returns)[:, None] + self.offsets[-1])
        rows: Floats = self.utility.compute_utilities(distances + slack, self.offsets)
        return rows

    def _round(self, values: Floats) -> Floats:
        return np.floor(values / self.unit + 0.5) * self.unit if self.unit else values


def _measure_spread(
    model: VisitedModel, gamma: float, values: Floats, policy: Floats
) -> tuple[float, float]:
    """Return the spread of the optimal policy's return, and the reach of any policy's.

    The return less its mean is the discounted sum of the TD errors, so either is a TD error times
    the root of the episode length. Unlike the sd, the spread is not inflated by a rare loss.
    """
    mdp = model.mdp
    pairs, chain = Chain.from_pairs(mdp, gamma), Chain.from_policy(mdp, policy, gamma)
    errors = np.abs(pairs.compute_returns(values) - values[pairs.sources // mdp.n_actions])
    errors[errors < RELATIVE_SLACK * np.abs(values).max()] = 0
    errors *= mdp.action_mask.take(pairs.sources)
    largest_errors = np.maximum.reduceat(errors, pairs.offsets[: -1 : mdp.n_actions])
    mean_errors = np.vecdot(policy, pairs.compute_expectations(errors).reshape(policy.shape))
    # At γ = 1 the policy may rest for ever in a state that pays nothing.
    system = replace(chain, gamma=min(gamma, 1 - 1e-6)).get_linear_system()
    lengths = np.maximum(system.solve(1.0 * (largest_errors > 0)), 1)
    spread = mdp.initial_distribution @ (system.solve(mean_errors) / np.sqrt(lengths))
    return max(0, spread), REACH_FACTOR * largest_errors.max() * math.sqrt(lengths.max())


def _stretch(indices: Ints, side_count: int, reach: float) -> Floats:
    """Return sinh(k·indices)/k, with the least k ≥ 0 that maps `side_count` to `reach` or more."""
    if (ratio := reach / side_count) <= 1 + 1e-6:
        return indices.astype(np.float64)
    rate = brentq(lambda x: math.sinh(x) / x - ratio, 1e-6, 100) / side_count
    stretched: Floats = np.sinh(rate * indices) / rate
    return stretched
