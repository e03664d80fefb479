"""TD's default step sizes, which follow each pair's horizon."""

import numpy as np

from drl_agents.core.outcome_batch import OutcomeBatch
from drl_envs.arrays import Bools, Floats, Ints

# The initial table's share of a value is negligible below this, at any ratio of mean to sd.
NEGLIGIBLE_SHARE = 1e-9
# Between the plain mean's 0 and the on-policy 1. It was chosen on Gymnasium's toy-text envs.
OFF_POLICY_EXPONENT = 0.75


class HorizonStepSizes:
    """α = L / (L + k) at a pair's k-th counted visit: the rescaled linear rule (Wainwright 2019).

    L is the pair's expected discounted episode length, 1 / (1 - γ) if nothing terminates. It is
    learned by TD on a reward of 1. Steps only need to shrink to average out noise, so:

    - A visit is not counted while the initial table's share of the value exceeds the TD error. That
      share is learned by TD on a reward of 0. It would otherwise decay only as 1 / k, which is too
      slow where the mean is large beside the sd.
    - α is 1 while all of a pair's samples have had the same outcome.
    - No target bootstraps from a pair that the policy does not take, so its lag does not compound
      over the horizon. It uses a lower power of L, and is less noisy.
    """

    state_names = (
        "lengths",
        "shares",
        "counts",
        "first_successors",
        "first_rewards",
        "is_random",
    )

    def __init__(self, n_pairs: int, gamma: float) -> None:
        self._gamma = gamma
        self.lengths, self.shares = np.ones((2, n_pairs))
        self.counts, self.first_rewards = np.zeros((2, n_pairs))
        # -1 stands for termination, and -2 for no sample.
        self.first_successors = np.full(n_pairs, -2)
        self.is_random = np.zeros(n_pairs, np.bool_)

    def resume_visits(self, visits: Ints) -> None:
        """Continue a table that was learned with other step sizes, from `visits` (S*A,)."""
        self.counts[:] = visits
        self.is_random[:], self.shares[:] = visits > 0, visits == 0
        self.lengths[:] = np.sqrt(np.maximum(visits, 1))

    def advance(
        self,
        batch: OutcomeBatch,
        successor_stride: int,
        values: Floats,
        td_errors: Floats,
        is_on_policy: Bools,
    ) -> Floats:
        """Count a batch, and return the step size (n,) that applies all visits of each pair.

        Next pairs with the same quotient by `successor_stride` count as the same successor.
        `values`, `td_errors` and `is_on_policy` have one entry per pair of the batch.
        """
        pairs, visits = batch.pairs, batch.visits
        is_random = self._detect_randomness(batch, successor_stride)
        lengths, shares = self.lengths.take(pairs), self.shares.take(pairs)
        counts = self.counts.take(pairs)
        weights = np.where(is_on_policy, lengths, lengths**OFF_POLICY_EXPONENT) * visits
        step_sizes = np.where(is_random, weights / (weights + counts), 1.0)
        # The target may be far larger than the value, if it comes from an unvisited pair.
        magnitudes = np.maximum(np.abs(values), np.abs(values + td_errors))
        is_counted = (shares < NEGLIGIBLE_SHARE) | (shares * magnitudes < np.abs(td_errors))
        next_shares = self._gamma * batch.average_successors(self.shares)
        next_lengths = 1 + self._gamma * batch.average_successors(self.lengths)
        self.counts[pairs] = counts + visits * (is_counted | (next_shares == 0))
        self.shares[pairs] = shares + step_sizes * (next_shares - shares)
        self.lengths[pairs] = lengths + step_sizes * (next_lengths - lengths)
        return step_sizes

    def _detect_randomness(self, batch: OutcomeBatch, successor_stride: int) -> Bools:
        """Return whether each pair has had two different outcomes, this batch included."""
        is_random = self.is_random.take(batch.pairs)
        if is_random.all():
            return is_random
        successors = batch.next_pairs // successor_stride
        if (is_new := self.first_successors.take(batch.pairs) == -2).any():
            new_pairs, firsts = batch.pairs[is_new], batch.starts[is_new]
            self.first_successors[new_pairs] = successors[firsts]
            self.first_rewards[new_pairs] = batch.rewards[firsts]
        owners = batch.pairs.take(batch.owners)
        differs = successors != self.first_successors.take(owners)
        differs |= batch.rewards != self.first_rewards.take(owners)
        self.is_random[owners[differs]] = True
        return self.is_random.take(batch.pairs)
