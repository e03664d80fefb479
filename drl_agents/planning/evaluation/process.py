"""The steps of an episode under a policy, and the exact moments of the return that remains."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from drl_agents.numerics.progress import track_progress
from drl_agents.planning.chain import Chain, restrict_to_finite_returns
from drl_agents.planning.moments import (
    back_up_moments,
    compute_central_moments,
    compute_invariant_range,
    compute_means_and_td_errors,
)
from drl_agents.planning.policy_chains import PolicyChains
from drl_envs.arrays import Bools, Floats

# Without a horizon, a characteristic function near frequency 0 is expanded to this order.
TAYLOR_ORDER = 12
# The limit on horizon × outcomes, where NumPy's overhead per step counts as STEP_OVERHEAD outcomes.
MAX_HORIZON_WORK, STEP_OVERHEAD = 2**34, 2**13
# A horizon is ignored if the discounted probability of reaching it is below this.
NEGLIGIBLE_WEIGHT = 1e-25


@dataclass
class Moments:
    """The mean and the variance, (S,) each, of the return that remains from each state."""

    means: Floats
    variances: Floats

    @cached_property
    def taylor_terms(self) -> tuple[float, Floats]:
        """A scale, and E[((Z - E Z) / scale)ᵏ] / k! for k from 0 to an even n, (n + 1, S)."""
        return 1.0, np.stack([np.ones_like(self.means), 0 * self.means, self.variances / 2])


@dataclass
class StationaryMoments(Moments):
    """Moments without a horizon, where each higher one costs a linear solve."""

    chain: Chain
    td_errors: Floats

    @cached_property
    def taylor_terms(self) -> tuple[float, Floats]:
        scale = float(np.abs(self.td_errors).max()) or 1.0
        moments = compute_central_moments(self.chain, self.td_errors / scale, TAYLOR_ORDER)
        # The last term bounds the remainder, so rounding and underflow must not reduce it.
        system = self.chain.get_linear_system()
        moments[-1] += 1e-300 + system.estimate_absolute_error(moments[-1])
        terms = np.stack([np.ones_like(self.means), 0 * self.means, *moments])
        return scale, terms / np.cumprod(np.append(1.0, np.arange(1, len(terms))))[:, None]


class Step(NamedTuple):
    """One step of an episode, whose rewards count with `discount`.

    Steps with equal `key` have equal chains. A pass tests whether it can stop only at
    checkpoints, where `moments` may give the return from the next states, which counts with
    `next_discount`. The last step has `moments` with no variance.
    """

    chain: Chain
    key: Hashable
    discount: float
    next_discount: float
    is_checkpoint: bool
    moments: Moments | None
    is_last: bool


class Entry(NamedTuple):
    """The one-row `chain` that begins an episode, and the number of steps that it takes.

    Drawing the initial state takes 0 steps. A given first action takes 1.
    """

    chain: Chain
    step_count: int


class ReturnProcess:
    """A policy's returns, until the horizon or without one.

    `chain` has every outcome that can occur. `is_divergent` marks the states without a finite
    return. Returns lie within `bounds`.
    """

    def __init__(self, chains: PolicyChains, starts: Bools, terminal_values: Floats) -> None:
        self.gamma, self.horizon, self.chain = chains.gamma, chains.horizon, chains.union_chain
        self.is_stationary, self.terminal_values = chains.is_stationary, terminal_values
        self._chains, self.is_divergent = chains, np.zeros_like(starts)
        if self.horizon and self.is_stationary and not _is_binding(self.chain, self.horizon):
            self.horizon = None
        self.rewards = self.chain.rewards
        if self.horizon is None:
            chain, self.is_divergent = restrict_to_finite_returns(self.chain, starts)
            self._stationary_moments = moments = _solve_moments(chain)
            self.bounds = compute_invariant_range(chain)
            self.chain = chain.terminate_states(moments.variances == 0, moments.means)
        else:
            self._checkpoint_moments = _compute_checkpoint_moments(
                chains, self.horizon, terminal_values
            )
            self.bounds = _compute_horizon_bounds(self.chain, self.horizon, terminal_values)

    def get_moments(self, step: int) -> Moments:
        """Return the moments of the return that remains at the checkpoint `step`."""
        return self._stationary_moments if self.horizon is None else self._checkpoint_moments[step]

    def iterate_steps(self, entry: Entry) -> Iterator[Step]:
        """Yield `entry` and the following steps; infinitely many if there is no horizon."""
        chain, key, discount = entry.chain, -1, 1.0
        for step in count(entry.step_count):
            is_last, next_discount = step == self.horizon, self.gamma**step
            is_checkpoint = is_last or _is_checkpoint(step)
            moments = self.get_moments(step) if is_checkpoint else None
            yield Step(chain, key, discount, next_discount, is_checkpoint, moments, is_last)
            if is_last:
                return
            key, discount = self._chains.get_run_start(step), next_discount
            chain = self.chain if self.is_stationary else self._chains.get_chain(step)

    @cached_property
    def mean_lengths(self) -> Floats:
        """The discounted episode length from each state: its mean, or else the horizon."""
        if self.horizon is None:
            return self.chain.compute_mean_lengths(self.gamma)
        return np.full(self.chain.n_rows, float(self.horizon))


def _is_checkpoint(step: int) -> bool:
    """Return whether `step` has at most 4 significant bits: 8 steps per doubling."""
    return step % (1 << max(0, step.bit_length() - 4)) == 0


def _is_binding(chain: Chain, horizon: int) -> bool:
    """Return False if the steps after `horizon` provably have negligible weight."""
    log_weight = math.log(NEGLIGIBLE_WEIGHT)
    if horizon < -log_weight:
        return True
    # With this mean length, the weight after t steps is at most length·(1 - 1/length)ᵗ.
    length = chain.compute_mean_lengths(chain.gamma * (1 - 1 / min(horizon, 10**12))).max()
    return not horizon > length * (math.log(length) - log_weight)


def _solve_moments(chain: Chain) -> StationaryMoments:
    means, td_errors = compute_means_and_td_errors(chain)
    (variances,) = compute_central_moments(chain, td_errors, 2)
    return StationaryMoments(means, variances, chain, td_errors)


def _compute_checkpoint_moments(
    chains: PolicyChains, horizon: int, terminal_values: Floats
) -> dict[int, Moments]:
    """Return the moments at each checkpoint, by backward induction."""
    step_work = chains.get_chain(0).rewards.size + STEP_OVERHEAD
    if horizon * step_work > MAX_HORIZON_WORK:
        raise ValueError(
            f"horizon={horizon} exceeds the size limit by a factor of "
            f"{horizon * step_work / MAX_HORIZON_WORK:,.1f}; "
            f"use horizon <= {MAX_HORIZON_WORK // step_work} or math.inf"
        )
    moments, has_converged = Moments(terminal_values, np.zeros_like(terminal_values)), False
    checkpoints = {horizon: moments}
    for step in track_progress(range(horizon)[::-1], "moments"):
        if not has_converged:
            later = moments
            moments = Moments(
                *back_up_moments(chains.get_chain(step), later.means, later.variances)
            )
            has_converged = (
                chains.is_stationary
                and moments.means.tobytes() == later.means.tobytes()
                and moments.variances.tobytes() == later.variances.tobytes()
            )
        if _is_checkpoint(step):
            checkpoints[step] = moments
    return checkpoints


def _compute_horizon_bounds(
    chain: Chain, horizon: int, terminal_values: Floats
) -> tuple[float, float]:
    """Return an interval that contains every return of at most `horizon` steps."""
    low, high = compute_invariant_range(chain)
    rewards, final_values = np.append(chain.rewards, 0), np.append(terminal_values, 0)
    return (
        max(min(low, terminal_values.min()), horizon * rewards.min() + final_values.min()),
        min(max(high, terminal_values.max()), horizon * rewards.max() + final_values.max()),
    )
