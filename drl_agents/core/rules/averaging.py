"""The base of the speedy rules: a running mean over sweeps, with a burn-in."""

import numpy as np

from drl_agents.core.rules.base import Rule, Sweep
from drl_envs.arrays import Floats, Ints

# During the automatic burn-in, the past's weight also halves when the sweeps grow by this factor.
HALVING_GROWTH_FACTOR = 1.2


class AveragingRule(Rule):
    """A rule whose estimate is the mean of the sample updates D_0, ..., D_k.

    The first updates consist mostly of the initial table, and bias the tails of a plain mean.
    ``burn_in=n`` drops the first n, so 0 is the paper's algorithm. None tracks the initial table's
    share of D_k: whenever that has halved, the mean so far loses weight in proportion.
    """

    # The automatic burn-in ends when the initial table's share of a sample update is below this.
    negligible_share = 1e-3

    def __init__(self, initial: Floats, burn_in: int | None) -> None:
        super().__init__(initial)
        self.burn_in = burn_in
        self.weight = np.zeros(len(initial))
        self.initial_share = np.ones(len(initial))
        self.share_at_last_decay, self.next_halving_sweep = 1.0, 1

    def decay_weights(self, factor: float | Floats) -> None:
        self.weight *= factor

    def reset_burn_in(self) -> None:
        self.initial_share[:] = self.share_at_last_decay = 1.0

    def apply_burn_in(self, sweep: Sweep, policy: Ints) -> None:
        """Decay the weights as `burn_in` requires. Call this before D_k is added to the mean."""
        if self.burn_in is not None:
            if self.sweeps == self.burn_in:
                self.decay_weights(0)
        elif self.share_at_last_decay > self.negligible_share:
            # The share before this sweep, so that a sample's weight is independent of the sample.
            share = float(self.initial_share.max())
            if share <= self.share_at_last_decay / 2:
                self.decay_weights(share / self.share_at_last_decay)
                self.share_at_last_decay = share
            elif self.sweeps >= self.next_halving_sweep:
                # At γ = 1, one pair that never terminates keeps the maximum share at 1.
                self.decay_weights(1 / 2)
                self.next_halving_sweep = int(HALVING_GROWTH_FACTOR * self.sweeps) + 1
            self.initial_share = sweep.discount_successors(self.initial_share, policy)
