"""The backup of sampled outcomes on a grid of budgets, in O(N) each."""

import math

import numpy as np

from drl_agents.planning.risk.utilities import update_budgets
from drl_agents.tabular.learners.budget_grid import BudgetGrid
from drl_envs.arrays import Bools, Floats, Ints


class Interpolator:
    """Evaluates `factor` × one of `row_count` rows of W, up to `extent` from its centre.

    Beyond the grid, a row continues like the utility of a certain return at its centre. The rows
    lie end to end on one axis, so that one call of `np.interp` serves them all.
    """

    def __init__(self, grid: BudgetGrid, row_count: int, extent: float, factor: float = 1) -> None:
        utility, self._factor = grid.utility, factor
        far = 2.0 ** math.ceil(math.log2(max(extent, np.abs(grid.offsets).max())) + 0.1)
        knots = np.concatenate([[-far], grid.offsets, [far]])
        self._origins = 4 * far * np.arange(row_count)
        self._knots = (self._origins[:, None] + knots).ravel()
        # Without its parabola, the mean-variance utility is linear and interpolates exactly.
        self._curvature, self._parabola = factor * utility.curvature, utility.curvature * knots**2
        self._certain = utility.compute_utilities(np.zeros(1), knots) + self._parabola
        self._is_pinned = utility.degree == 0

    def interpolate(self, rows: Floats, indices: Ints, shifts: Floats, offsets: Floats) -> Floats:
        """Return ``rows[indices[k]]`` at ``shifts[k] + offsets``, (n, K).

        `rows` (row_count, N + 2) are overwritten. Their first and last columns are padding.
        """
        certain = self._certain
        if self._curvature:
            rows += self._parabola
        if self._is_pinned:
            # No discount contracts a probability's backup, so only its boundary determines it.
            rows[:, 1], rows[:, -2] = certain[1], certain[-2]
        rows[:, 0] = rows[:, 1] + (certain[0] - certain[1])
        rows[:, -1] = rows[:, -2] + (certain[-1] - certain[-2])
        if self._factor != 1:
            rows *= self._factor
        positions = (self._origins.take(indices) + shifts)[:, None] + offsets
        result: Floats = np.interp(positions, self._knots, rows.ravel())
        if self._curvature:
            result -= self._curvature * np.square(shifts[:, None] + offsets)
        return result


def interpolate_rows(grid: BudgetGrid, rows: Floats, shifts: Floats, offsets: Floats) -> Floats:
    """Return each of `rows` (n, N) at its entry of `shifts` plus `offsets`, (K,) or (n, K)."""
    extent = np.abs(shifts).max(initial=0) + np.abs(offsets).max(initial=0)
    return Interpolator(grid, len(rows) or 1, extent).interpolate(
        np.pad(rows, ((0, not len(rows)), (1, 1))), np.arange(len(rows)), shifts, offsets
    )


class BudgetBackup:
    """γ^degree · W(s', (b - r)/γ), or u(r - b) on termination, for any of `rewards`."""

    def __init__(self, grid: BudgetGrid, row_count: int, rewards: Floats) -> None:
        self._grid, self._gamma = grid, grid.gamma or 1.0
        # The results have a leading column for the caller's mean, which saves it a copy.
        self._offsets = np.append(grid.offsets[0], grid.offsets) / self._gamma
        low, high = grid.centres.min(), grid.centres.max()
        corners = update_budgets(
            np.array([low, high]), np.array([rewards.max(), rewards.min()]), self._gamma
        )
        extent = np.abs(corners - [high, low]).max() + np.abs(self._offsets).max()
        factor = self._gamma**grid.utility.degree
        self._interpolator = Interpolator(grid, row_count, extent, factor)

    def back_up_outcomes(
        self,
        rows: Floats,
        indices: Ints,
        states: Ints,
        next_states: Ints,
        rewards: Floats,
        terminated: Bools,
    ) -> Floats:
        """Return the targets of n outcomes from `states`, in the last N columns of (n, 1 + N).

        W(``next_states[k]``, ·) is ``rows[indices[k]]``, padded as `Interpolator` requires.
        """
        grid = self._grid
        shifts = update_budgets(grid.centres.take(states), rewards, self._gamma)
        shifts -= grid.centres.take(next_states)
        targets = self._interpolator.interpolate(rows, indices, shifts, self._offsets)
        if (last := np.flatnonzero(terminated | (grid.gamma == 0))).size:
            targets[last, 1:] = grid.compute_certain_rows(states.take(last), rewards.take(last))
        return targets
