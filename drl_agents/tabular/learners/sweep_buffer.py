"""Sweeps that wait to be applied as one TD batch."""

from collections.abc import Callable

import numpy as np

from drl_agents.core.outcome_batch import OutcomeBatch
from drl_agents.numerics.runs import find_runs
from drl_envs import FiniteMDP
from drl_envs.arrays import Ints

MAX_SWEEPS, MAX_SAMPLES = 128, 2**18


class SweepBuffer:
    """Holds `count` rows of outcome indices.

    They stay here when `learn` returns, so the batches do not depend on how it is called.
    """

    state_names = ("outcomes", "count")

    def __init__(self, n_pairs: int) -> None:
        capacity = min(MAX_SWEEPS, MAX_SAMPLES // n_pairs + 1)
        self.outcomes, self.count = np.zeros((capacity, n_pairs), np.int32), 0

    def add_sweep(self, outcomes: Ints, batch_size: float) -> bool:
        """Add a sweep, and return whether another would exceed `batch_size` or the capacity."""
        self.outcomes[self.count] = outcomes
        self.count += 1
        return self.count + 1 > min(batch_size, len(self.outcomes))

    def discard_foreign_sweeps(self, mdp: FiniteMDP) -> None:
        """Empty the buffer unless it indexes outcomes of `mdp`."""
        outcomes = self.outcomes[: self.count]
        if not ((mdp.offsets[:-1] <= outcomes) & (outcomes < mdp.offsets[1:])).all():
            self.count = 0

    def pop_batch(
        self, mdp: FiniteMDP, pairs: Ints, select_next_pairs: Callable[[Ints], Ints]
    ) -> OutcomeBatch:
        """Empty the buffer, and return the samples of `pairs`."""
        sweep_count, self.count, n_actions = self.count, 0, mdp.n_actions
        outcomes = self.outcomes[:sweep_count].T[pairs].astype(np.intp, order="C")
        next_actions = select_next_pairs(mdp.next_states.take(outcomes.ravel())) % n_actions
        # Sorting each pair's samples by outcome and next action makes the equal ones adjacent.
        keys = outcomes * n_actions + next_actions.reshape(outcomes.shape)
        keys.sort(axis=1)
        firsts, counts = find_runs(keys.ravel())
        outcomes, next_actions = np.divmod(keys.take(firsts), n_actions)
        next_pairs = mdp.next_states.take(outcomes) * n_actions + next_actions
        next_pairs[mdp.terminated.take(outcomes)] = -1
        owners = pairs.take(firsts // sweep_count)
        return OutcomeBatch.from_counts(owners, next_pairs, mdp.rewards.take(outcomes), counts)
