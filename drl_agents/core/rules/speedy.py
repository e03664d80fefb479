"""The speedy rule with one backup: equation (3.1), or (5.2) with a greedy policy."""

from collections.abc import Callable

import numpy as np

from drl_agents.core.rules.averaging import AveragingRule
from drl_agents.core.rules.base import Sweep
from drl_envs.arrays import Floats

# A discarded mean keeps this weight: it stays readable, and is negligible after the next sweep.
MIN_WEIGHT = 2.0**-200


class Speedy(AveragingRule):
    """Equation (3.1), with α_k = 1 / (k + 1) and T = Π_C T_k^π:

        η_{k+1} = η_k + α_k (T η_{k-1} - η_k) + (1 - α_k) (T η_k - T η_{k-1})

    By the proof of Lemma 4.3 that is the same as

        D_k = T D_{k-1},  from D_{-1} = η_0,        η_{k+1} = (D_0 + ... + D_k) / (k + 1)

    which needs one backup, not two, and cannot go negative. `table` is D, and `total` its sum.
    """

    def __init__(self, initial: Floats, burn_in: int | None) -> None:
        super().__init__(initial, burn_in)
        self.total = MIN_WEIGHT * initial
        self.weight += MIN_WEIGHT

    def update(self, sweep: Sweep) -> None:
        policy = sweep.policy(self.total, self.weight)
        self.apply_burn_in(sweep, policy)
        self.table = sweep.backup(self.table, policy, overwrite=True)
        self.total += self.table
        self.weight += 1

    def estimate(self) -> Floats:
        return self.total / self.weight[:, None]

    def modify_tables(self, modify: Callable[[Floats], None]) -> None:
        self.total /= self.weight[:, None]
        super().modify_tables(modify)
        self.total *= self.weight[:, None]

    def decay_weights(self, factor: float | Floats) -> None:
        factor = np.maximum(factor, MIN_WEIGHT / self.weight)
        self.total *= factor[:, None]
        super().decay_weights(factor)
