"""Temporal differences: equation (2.3), or (2.5) and (2.6) with a greedy policy."""

import numpy as np
lazy from scipy.special import boxcox

from drl_agents.core.rules.base import Rule, Sweep
from drl_envs.arrays import Floats, Ints


class TemporalDifference(Rule):
    """η_{k+1} = (1 - α_k) η_k + α_k Π_C T_k η_k, with α_k = scale / (k + 1)^ω."""

    def __init__(self, initial: Floats, omega: float, scale: float = 1.0) -> None:
        super().__init__(initial)
        self.omega, self.scale = omega, scale

    def update(self, sweep: Sweep) -> None:
        targets = sweep.backup(self.table, sweep.policy(self.table))
        move_towards(self.table, targets, self._compute_step_size(self.sweeps))

    def combine_step_sizes(self, past_visits: Ints, new_visits: Ints) -> Floats:
        """Return step sizes that move pairs as far as `new_visits` single updates each would."""
        offsets = np.cumsum(new_visits) - new_visits
        visit_indices = np.arange(new_visits.sum()) + np.repeat(past_visits - offsets, new_visits)
        retained: Floats = np.multiply.reduceat(1 - self._compute_step_size(visit_indices), offsets)
        return 1 - retained

    def sum_step_sizes(self, visits: Ints) -> Floats:
        """Approximate the sum of the first `visits` step sizes by its integral."""
        sums = self.scale * (1 + boxcox(np.maximum(visits, 1), 1 - self.omega))
        return np.asarray(sums * (visits > 0), dtype=np.float64)

    def _compute_step_size(self, k: int | Ints) -> float | Floats:
        step_size: float | Floats = self.scale / (k + 1) ** self.omega
        return step_size


def move_towards(table: Floats, targets: Floats, step_size: float | Floats) -> None:
    """table += step_size * (targets - table), in place. `targets` is overwritten."""
    targets -= table
    targets *= step_size
    table += targets
