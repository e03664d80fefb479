"""Tests of the Markov assumptions against a log.

If the model is right, a row's TD error cannot be predicted from the earlier rows of its episode,
and the observed returns have the model's distribution. Each test is of the correlation between such
an error, or its size, and the step or the sum of the earlier errors or sizes. For example, errors
that are correlated with their own past give the observed returns another variance than the model's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drl_agents.estimation.sensitivity import PolicyModel
from drl_agents.logs.model import LogModel
from drl_agents.logs.resampling import split_segments
from drl_envs.arrays import Bools, Floats, Ints

# The 20 two-sided tests of a policy reject a correct model with a probability of about 1%.
MAX_Z_SCORE = 3.5
# A segment's errors are fitted, not predicted, if it has a larger share of a group's rows.
MAX_SEGMENT_SHARE = 0.2
# TD errors below this fraction of the largest value are rounding errors.
ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class ModelChecks:
    """The tests of one `model`. Each returns whether the log is consistent with it."""

    model: LogModel

    @property
    def testable_fraction(self) -> float:
        """The fraction of the rows that `fits_logged_policy` can test."""
        return float(self._is_state_testable.mean())

    def fits_logged_policy(self) -> bool:
        """Test the errors of the behaviour policy, which include its choice of action."""
        errors, states = self._logged_errors, self.model.log.states
        return self._is_unpredictable(errors, errors, states, self._is_state_testable)

    def fits_policy(self, target: PolicyModel) -> bool:
        """Test the errors of `target`, in the rows whose actions it takes.

        This detects subjects that differ only in how they respond to an action.
        """
        pairs = self.model.log.pairs
        is_testable = self._flag_testable_rows(pairs)
        errors = self._standardise_errors(target, pairs, is_testable)
        errors = [each * target.policy.take(pairs) for each in errors]
        return self._is_unpredictable(errors, errors, pairs, is_testable)

    def has_markov_actions(self, policy: Floats, *, may_use_step: bool) -> bool:
        """Test whether the behaviour policy's choices depend only on the state.

        Otherwise the actions reveal something about their episode that the state does not.
        """
        log, is_testable = self.model.log, self._is_state_testable
        groups = log.states
        if may_use_step:
            groups = np.unique(log.steps * len(policy) + groups, return_inverse=True)[1]
            is_testable = self._flag_testable_rows(groups)
        # A preference for one action cancels out if `policy` takes it only in some states.
        is_most_frequent = log.pairs % policy.shape[1] == self.model.visits.sum(axis=0).argmax()
        choices = policy.take(log.pairs), is_most_frequent.astype(np.float64)
        return all(
            self._is_unpredictable([each, *self._logged_errors], [each], groups, is_testable)
            for each in (_centre_groups(choice, groups, is_testable) for choice in choices)
        )

    @cached_property
    def _segments(self) -> Ints:
        return split_segments(self.model.log, self.model.gamma)

    @cached_property
    def _is_state_testable(self) -> Bools:
        return self._flag_testable_rows(self.model.log.states)

    @cached_property
    def _logged_errors(self) -> list[Floats]:
        states = self.model.log.states
        return self._standardise_errors(self.model.logged, states, self._is_state_testable)

    def _flag_testable_rows(self, groups: Ints) -> Bools:
        log, keys = self.model.log, self._segments * (int(groups.max()) + 1) + groups
        _, indices, own_counts = np.unique(keys, return_inverse=True, return_counts=True)
        is_testable = own_counts[indices] <= MAX_SEGMENT_SHARE * np.bincount(groups)[groups]
        if (is_incomplete := log.next_states < 0).any():
            # At a time limit, only the rows that terminate are complete.
            is_testable &= ~is_incomplete & (log.steps < log.steps.max())
        return np.asarray(is_testable)

    def _standardise_errors(
        self, policy_model: PolicyModel, groups: Ints, is_testable: Bools
    ) -> list[Floats]:
        """Return the bounded TD errors and their sizes, each with a mean of 0 in every group."""
        values = policy_model.values
        errors = _centre_groups(self.model.compute_td_errors(values), groups, is_testable)
        scale = np.sqrt(np.square(errors).sum() / max(int(is_testable.sum()), 1))
        if scale <= ROUNDING_TOLERANCE * np.abs(values).max():
            return []
        # Bounding the errors keeps the tests valid under heavy tails.
        errors = np.tanh(errors / scale)
        return [_centre_groups(each, groups, is_testable) for each in (errors, np.abs(errors))]

    def _is_unpredictable(
        self,
        histories: Sequence[Floats],
        targets: Sequence[Floats],
        groups: Ints,
        is_testable: Bools,
    ) -> bool:
        """Test each of `targets` against the step, and against the sum of each history so far."""
        is_first = self.model.log.is_first | (np.diff(self._segments, prepend=-1) > 0)
        first_rows = np.flatnonzero(is_first)
        lengths = np.diff(first_rows, append=is_first.size)
        for history in (np.ones(is_first.size), *histories):
            sums = np.cumsum(history) - history
            sums = _centre_groups(sums - sums[first_rows].repeat(lengths), groups, is_testable)
            for target in targets:
                # Under the null hypothesis, these products are martingale differences.
                products = sums * target
                if abs(products.sum()) > MAX_Z_SCORE * np.linalg.norm(products) + 1e-6:
                    return False
        return True


def _centre_groups(values: Floats, groups: Ints, mask: Bools) -> Floats:
    """Subtract each group's mean over `mask`; return 0 outside `mask`."""
    means = np.bincount(groups, values * mask) / np.maximum(np.bincount(groups, mask), 1)
    centred: Floats = (values - means[groups]) * mask
    return centred
