"""The speedy rule on two tables: equation (5.1), or (2.8) on scalar tables."""

import numpy as np

from drl_agents.core.rules.averaging import AveragingRule
from drl_agents.core.rules.base import Sweep
from drl_envs.arrays import Bools, Floats

# Beyond this negative mass, rounding error exceeds the means. The greedy policy is then arbitrary,
# and overflow follows.
MAX_NEGATIVE_MASS = 1e12


class DivergenceError(OverflowError):
    """The unadjusted speedy rule diverged. The agent keeps its last finite tables."""


class TwoTableSpeedy(AveragingRule):
    """Lines 10 and 12 of Algorithm 3.1, with each table under its own greedy policy:

        D_k = k T^{π_k} η_k - (k - 1) T^{π_{k-1}} η_{k-1}
        η_{k+1} = (1 - α_k) η_k + α_k D_k

    Where the two policies differ, D_k is a signed measure, and the rule may diverge.
    """

    def __init__(self, initial: Floats, burn_in: int | None) -> None:
        super().__init__(initial, burn_in)
        self.previous = initial.copy()
        # 1 / α_{k-1}, which is k until the weights are first decayed.
        self.k = np.zeros(len(initial))
        self.is_new: Bools = np.zeros(len(initial), dtype=np.bool_)

    def update(self, sweep: Sweep) -> None:
        policy = sweep.policy(self.table)
        if (is_new := self.is_new).any():
            self.table[is_new] = self.previous[is_new] = sweep.backup(self.table, policy)[is_new]
            is_new[:] = False
        self.apply_burn_in(sweep, policy)
        previous_backup = sweep.backup(self.previous, sweep.policy(self.previous))
        updated = sweep.backup(self.table, policy)
        _extrapolate_rows(previous_backup, updated, self.k)
        _extrapolate_rows(self.table, updated, 1 / (self.weight + 1))
        if updated.shape[1] > 1 and updated.min() < -MAX_NEGATIVE_MASS:
            raise DivergenceError(
                f"the unadjusted rule diverged: its table overflows in sweep {self.sweeps + 1}, "
                f"with negative mass above {MAX_NEGATIVE_MASS:g}. The agent keeps its last finite "
                'tables; rule="adjusted" is the stable rule'
            )
        self.previous, self.table = self.table, updated
        self.weight += 1
        self.k = self.weight.copy()

    def decay_weights(self, factor: float | Floats) -> None:
        # The differences cancel only within one model, and if all pairs share one step size. So a
        # pair with factor 0 restarts from its next backup, at the weight of the others.
        if np.ndim(factor):
            self.is_new = np.asarray(factor) == 0
            self.previous = self.table.copy()
        self.k[:] = self.k.max()
        self.weight[:] = self.weight.max() * np.max(factor)


def _extrapolate_rows(start: Floats, end: Floats, factor: Floats) -> None:
    """end = start + factor * (end - start), row by row and in place."""
    end -= start
    end *= factor[:, None]
    end += start
