"""Ranges that contain nearly all of the return, when any first action is followed by a policy."""

import math

import numpy as np

from drl_agents.numerics.iteration import iterate_until_converged
from drl_agents.numerics.tolerances import TIE_TOLERANCE
from drl_agents.planning.chain import Chain, restrict_to_finite_returns
from drl_agents.planning.moments import (
    back_up_ranges,
    compute_invariant_range,
    compute_means_and_td_errors,
    compute_variances_and_tail_radii,
)
from drl_agents.planning.values import solve_mean
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats

# Tightening the ranges is optional, so it stops after this many sweeps, or outcomes in all.
MAX_SWEEPS, MAX_SWEPT_OUTCOMES = 64, 2**22

type Bounds = tuple[Floats, Floats]


class ReturnRanges:
    """Bounds beyond which each state's return has at most `lost_variance` of its variance.

    `policy` (S, A) defaults to the mean-optimal ones. A detour is an allowed pair that the policy
    does not always take.
    """

    def __init__(
        self, mdp: FiniteMDP, policy: Floats | None, gamma: float, lost_variance: float
    ) -> None:
        is_allowed = mdp.action_mask if policy is None else mdp.action_mask | (policy > 0)
        policy = _mix_optimal_policies(mdp, gamma) if policy is None else policy
        self._initial, self._lost_variance = mdp.initial_distribution, lost_variance
        self._chain, is_divergent = restrict_to_finite_returns(
            Chain.from_policy(mdp, policy, gamma), self._initial > 0
        )
        self._is_finite, self._pairs = ~is_divergent, Chain.from_pairs(mdp, gamma)
        self._is_detour = (is_allowed & (policy < 1)).ravel()
        self._is_detour &= ~self._pairs.can_enter_states(is_divergent)
        self._means, td_errors = compute_means_and_td_errors(self._chain)
        self._variances, tail_radii = compute_variances_and_tail_radii(
            self._chain, td_errors, floor=1e-6
        )
        self._horizons = self._chain.compute_mean_lengths(gamma**2)
        self._invariant_range = compute_invariant_range(self._chain)
        radii = tail_radii / lost_variance ** (1 / 6)
        self._bounds = self._tighten_bounds(self._clip_bounds(radii, radii))

    def compute_start_sd(self) -> float:
        """Return the sd of the return from the initial distribution."""
        deviations = self._means - self._initial @ self._means
        return math.sqrt(self._initial @ (self._variances + deviations**2))

    def compute_start_horizon(self) -> float:
        """Return E Σ γ²ᵗ over an episode, by which a variance that is added per step multiplies."""
        return float(self._initial @ self._horizons)

    def compute_range(
        self, spacing: float = 0, includes_detours: bool = True
    ) -> tuple[float, float]:
        """Return the range of all pairs, with room for the noise of projecting onto `spacing`."""
        lows, highs = self._bounds
        if spacing:
            # The noise is a sum over the steps, so its tail is nearly Gaussian.
            noise = spacing * np.sqrt(-2 * math.log(self._lost_variance) * self._horizons / 6)
            # A coarse support must not grow without bound to hold its own noise.
            noise = np.minimum(noise, max((highs.max() - lows.min()) / 2, spacing))
            # Radii add in squares, but a sharp edge always leaks to the next atom.
            below, above = (
                np.maximum(np.hypot(radii, noise), radii + spacing)
                for radii in (self._means - lows, highs - self._means)
            )
            lows, highs = self._clip_bounds(below, above)
        pair_lows, pair_highs = back_up_ranges(self._pairs, lows, highs)
        is_included = self._is_detour & includes_detours
        low = pair_lows[is_included].min(initial=lows[self._is_finite].min())
        high = pair_highs[is_included].max(initial=highs[self._is_finite].max())
        # Once the support extends past the policy's own range, mass leaks there too.
        leak, (min_return, max_return) = self._chain.gamma * spacing, self._invariant_range
        return float(low - leak * (low < min_return)), float(high + leak * (high > max_return))

    def _clip_bounds(self, below: Floats, above: Floats) -> Bounds:
        lows, highs = np.clip([self._means - below, self._means + above], *self._invariant_range)
        return lows, highs

    def _tighten_bounds(self, initial: Bounds) -> Bounds:
        """Apply worst-case and best-case value iteration."""

        def apply_sweep(bounds: Bounds) -> Bounds:
            lows, highs = back_up_ranges(self._chain, *bounds)
            return np.maximum(bounds[0], lows), np.minimum(bounds[1], highs)

        def has_converged(previous: Bounds, current: Bounds) -> bool:
            change = max((current[0] - previous[0]).max(), (previous[1] - current[1]).max())
            return bool(change <= 1e-4 * (current[1].max() - current[0].min()))

        max_sweeps = min(MAX_SWEEPS, max(4, MAX_SWEPT_OUTCOMES // self._chain.rewards.size))
        return iterate_until_converged(apply_sweep, initial, max_sweeps, has_converged).value


def _mix_optimal_policies(mdp: FiniteMDP, gamma: float) -> Floats:
    """Take tied optimal actions uniformly, except at γ = 1, where that may not terminate."""
    solution = solve_mean(mdp, gamma)
    if gamma == 1:
        return solution.policy_probabilities
    values = solution.q_values.max(axis=1, keepdims=True)
    is_tied = solution.q_values >= values - TIE_TOLERANCE * np.abs(values)
    policy: Floats = is_tied / is_tied.sum(axis=1, keepdims=True)
    return policy
