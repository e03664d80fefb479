"""A model as the risk solver sees it, with the statistics of each step that need no budget."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drl_agents.numerics.graphs import find_ancestors, iterate_stages, label_components
from drl_agents.numerics.lattice import find_lattice_unit
from drl_agents.numerics.progress import track_progress
from drl_agents.numerics.tolerances import ACCUMULATED_ROUNDING, SOLVER_ROUNDING
from drl_agents.planning.backward_induction import check_terminal_values
from drl_agents.planning.chain import Chain, restrict_to_finite_returns
from drl_agents.planning.moments import compute_central_moments, compute_td_errors
from drl_agents.planning.risk.afterstates import split_at_afterstates
from drl_agents.planning.risk.rules import ActionTable, DecisionRules
from drl_agents.planning.values import solve_mean
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_array_size

MAX_LATTICE_STEPS = 10**12
# Value iteration for an extreme return takes this many sweeps more than there are states, up to
# the maximum. The remainder is bounded.
EXTRA_SWEEPS, MAX_SWEEPS = 300, 1000
# A horizon is planned as none if the discount of its last step is smaller.
NEGLIGIBLE_DISCOUNT = 1e-25


class Summary(NamedTuple):
    """The return from each row: the `means`, `variances` and minimum (`worst`) of the mean-optimal
    policy, and the highest returns that any policy can have for sure (`guaranteed`) or at all."""

    means: Floats
    variances: Floats
    worst: Floats
    guaranteed: Floats
    best: Floats

    def back_up(self, chain: Chain) -> Summary:
        """Return the summary of each row of `chain`, whose next states are the rows of `self`."""
        starts, ahead = chain.offsets[:-1], np.array(self).take(chain.next_states, axis=1)
        returns = chain.rewards + chain.gamma * ahead
        means = np.add.reduceat(chain.probabilities * returns[0], starts)
        squares = (returns[0] - means.repeat(chain.counts)) ** 2 + chain.gamma**2 * ahead[1]
        variances = np.add.reduceat(chain.probabilities * squares, starts)
        worst, guaranteed = np.minimum.reduceat(returns[2:4], starts, axis=1)
        return Summary(means, variances, worst, guaranteed, np.maximum.reduceat(returns[4], starts))


@dataclass(frozen=True)
class Stage:
    """One step. `fallback` (S + 1,) is the mean-optimal policy. `regrets` (S + 1, A) are the means
    that the actions lose against it, and ∞ if masked. `pairs` has that shape too."""

    states: Summary
    afterstates: Summary | None
    pairs: Summary
    fallback: Ints
    regrets: Floats

    @cached_property
    def keys(self) -> Ints:
        """Each pair's action in the low half of the bits, and in the high half a rank that is
        greater for less regret."""
        actions = np.arange(self.regrets.shape[1])
        ranks = ((actions == self.fallback[:, None]) - self.regrets).argsort().argsort()
        dtype = np.min_scalar_type(actions.size**2 - 1)
        return (ranks << 4 * dtype.itemsize | actions).astype(dtype)


def select_actions(q_values: Floats, best: Floats, keys: Ints) -> Ints:
    """Return the actions whose `q_values` (n, A, N) are `best` (n, N); of tied ones, that with the
    greatest of `keys` (n, A). This is several times faster than `argmax` over the middle axis."""
    is_tied = q_values >= (best - 4 * np.finfo(best.dtype).eps * np.abs(best))[:, None]
    return np.maximum.reduce(is_tied * keys[..., None], 1) & (1 << 4 * keys.itemsize) - 1


class RiskProblem:
    """A model in which every termination leads to one more state, the absorbing `end`.

    `stages` has an entry for each step of the horizon, or else one. `final` summarises the states
    after the last stage. `start` summarises the initial distribution, the one row of `start_chain`.
    """

    def __init__(
        self, mdp: FiniteMDP, gamma: float, horizon: int | None, terminal_values: Floats | None
    ) -> None:
        self.mdp, self.gamma, self.end = mdp, gamma, mdp.n_states
        self.horizon = 1 if gamma == 0 else get_binding_horizon(gamma, horizon)
        # Whether the optimal action is independent of the step, given the return so far.
        self.is_stationary = gamma == 1 and self.horizon is None
        self.terminal_values = np.append(check_terminal_values(terminal_values, self.end), 0)
        if self.horizon is None:
            self._summarise_stationary_policy()
        else:
            self._summarise_steps(self.horizon)
        self.starts: Ints = np.flatnonzero(mdp.initial_distribution)
        weights, zeros = mdp.initial_distribution[self.starts], np.zeros(self.starts.size)
        self.start_chain = Chain(
            np.array([0, zeros.size]), weights, self.starts, zeros, zeros > 0, 1
        )
        self.states, pairs = self.stages[0].states, self.stages[0].pairs
        self.start = self.states.back_up(self.start_chain)
        self.mean, self.std = float(self.start.means[0]), math.sqrt(self.start.variances[0])
        self.max_std = math.sqrt(self.states.variances.max())
        size = float(np.abs(self.states.means).max()) + self.max_std
        # Returns that differ by less count as equal.
        self.slack = ACCUMULATED_ROUNDING * float(size or np.abs(self.pairs.rewards).max() or 1)
        # The unit of tolerances: the mean-optimal return's sd, or else that of any first action.
        self.spread = self.std
        if self.std <= self.slack:
            self.spread = max(math.sqrt(pairs.variances.max()), self.slack)

    def get_stage(self, step: int) -> Stage:
        return self.stages[min(step, len(self.stages) - 1)]

    def get_summary(self, step: int) -> Summary:
        return self.final if step == self.horizon else self.get_stage(step).states

    def get_fallback_actions(self, layer_count: int) -> Ints:
        """Return the mean-optimal actions for the horizon, or else for `layer_count` steps."""
        steps = range(self.horizon or layer_count)
        return np.array([self.get_stage(step).fallback[:-1] for step in steps])

    def penalise(self, step: int, weight: float) -> Floats:
        """Return the regrets (S + 1, A) times `weight`; ∞ if masked, even for a `weight` of 0."""
        regrets = self.get_stage(step).regrets
        return regrets * weight if weight else np.where(self.allowed, 0, np.inf)

    def build_fallback_rules(self) -> DecisionRules:
        return DecisionRules.from_table(ActionTable(self.get_fallback_actions(1)), self.gamma)

    @cached_property
    def half_steps(self) -> list[Chain]:
        return split_at_afterstates(self.pairs)

    @cached_property
    def steps(self) -> Chain:
        """All outcomes of each state, whatever the action."""
        return replace(self.pairs, offsets=self.pairs.offsets[:: self.mdp.n_actions])

    @cached_property
    def components(self) -> list[tuple[Ints, bool]]:
        """Sets of states in reverse topological order, and whether each has cycles."""
        return list(iterate_stages(self.steps.graph))

    @cached_property
    def has_cycles(self) -> bool:
        return any(has_cycles for _, has_cycles in self.components)

    @cached_property
    def unit(self) -> float | None:
        """The largest number of which every return is an integer multiple, if there is one."""
        values = np.append(self.pairs.rewards, self.gamma * self.terminal_values)
        is_undiscounted = self.gamma == 1 or self.horizon == 1
        return find_lattice_unit(values, MAX_LATTICE_STEPS) if is_undiscounted else None

    @cached_property
    def mean_length(self) -> float:
        """The largest E Σ γᵗ of a mean-optimal episode; with a horizon, a bound on it."""
        if self.horizon is None:
            return float(self._fallback_chain.compute_mean_lengths(self.gamma).max())
        return float(np.sum(self.gamma ** np.arange(self.horizon)))

    @cached_property
    def max_regret(self) -> float:
        return max(float(stage.regrets[self.allowed].max()) for stage in self.stages)

    def _summarise_steps(self, horizon: int) -> None:
        mask, values = self.mdp.action_mask, self.terminal_values
        check_array_size(f"horizon={horizon:,}", horizon, mask.size + 32, itemsize=64)
        self._set_pairs(mask)
        summary = self.final = Summary(values, np.zeros(values.size), values, values, values)
        self.stages: list[Stage] = []
        for _ in track_progress(range(horizon), "solve"):
            self.stages.append(stage := self._build_stage(summary))
            if b"".join(map(bytes, stage.states)) == b"".join(map(bytes, summary)):
                break
            summary = stage.states
        self.stages = [stage] * (horizon - len(self.stages)) + self.stages[::-1]

    def _summarise_stationary_policy(self) -> None:
        solution = solve_mean(self.mdp, self.gamma)
        self._set_pairs(np.isfinite(solution.q_values))
        fallback = np.append(solution.policy, 0)
        rows = np.arange(fallback.size) * self.mdp.n_actions + fallback
        self.allowed.flat[rows] = True
        means = np.nan_to_num(np.append(solution.q_values.flat[rows[:-1]], 0), neginf=0)
        chain = self.pairs.select_rows(rows)
        self._fallback_chain, _ = restrict_to_finite_returns(chain, np.zeros(rows.size, dtype=bool))
        td_errors = compute_td_errors(self._fallback_chain, means, np.abs(means))
        # At γ = 1 a policy can keep a guarantee by never terminating, so cycles give none.
        guaranteed = np.append(np.full(self.end, -np.inf), 0)
        if self.gamma < 1 or not self.has_cycles:
            guaranteed = _bound_extreme_returns(self.pairs, self.allowed, means, -1)
        # At γ = 1 there is no worst return in a cycle that has losses and no gains.
        worst, graph = means, self._fallback_chain.graph
        if self.gamma == 1 and self.has_cycles:
            labels = label_components(graph)[1]
            is_inner = (tails := labels[chain.sources]) == labels[chain.next_states]
            has_loss, has_gain = (
                np.bincount(tails, is_inner & (sign * chain.rewards > 0)) > 0 for sign in (-1, 1)
            )
            worst = np.where((has_loss & ~has_gain)[labels], -np.inf, means)
        self.final = Summary(
            means,
            compute_central_moments(self._fallback_chain, td_errors, 2)[0],
            _bound_extreme_returns(chain, np.ones((rows.size, 1), dtype=bool), worst, -1),
            guaranteed,
            _bound_extreme_returns(self.pairs, self.allowed, means, 1),
        )
        self.stages = [replace(self._build_stage(self.final, fallback), states=self.final)]

    def _build_stage(self, next_states: Summary, fallback: Ints | None = None) -> Stage:
        first, *second = [self.pairs] if self.is_stationary else self.half_steps
        afterstates = next_states.back_up(*second) if second else None
        pairs = np.array((afterstates or next_states).back_up(first))
        pairs = pairs.reshape(-1, *self.allowed.shape)
        masked = np.where(self.allowed, pairs, -np.inf)
        fallback = masked[0].argmax(axis=1) if fallback is None else fallback
        own = masked[:3, np.arange(fallback.size), fallback]
        regrets = own[0, :, None] - masked[0]
        regrets[regrets <= SOLVER_ROUNDING * np.abs(own[0, :, None])] = 0
        states = Summary(*own, *np.maximum.reduce(masked[3:], 2))
        return Stage(states, afterstates, Summary(*pairs), fallback, regrets)

    def _set_pairs(self, mask: Bools) -> None:
        """Keep the outcomes of the pairs in `mask`. Every other pair terminates with reward 0."""
        self.allowed = np.vstack([mask, np.zeros_like(mask[0])])
        chain, one = Chain.from_pairs(self.mdp, self.gamma), np.ones(1)
        stop = Chain(np.arange(2), one, np.array([self.end]), 0 * one, one > 0, self.gamma)
        rows = np.where(self.allowed.ravel(), np.arange(self.allowed.size), mask.size)
        chain = chain.append_rows(stop).select_rows(rows)
        next_states = np.where(chain.terminated, self.end, chain.next_states)
        self.pairs = replace(chain, next_states=next_states)
        self.allowed[self.end, 0] = True


def get_binding_horizon(gamma: float, horizon: int | None) -> int | None:
    """Return `horizon`, or None if the discount leaves nothing of the steps after it."""
    return horizon if horizon and gamma ** min(horizon, 2**63) >= NEGLIGIBLE_DISCOUNT else None


def _bound_extreme_returns(pairs: Chain, allowed: Bools, means: Floats, sign: int) -> Floats:
    """Bound the best action's highest return from above (`sign` 1), or its lowest from below (-1).

    Value iteration from the optimal `means` is monotone, so its last change bounds the remainder.
    """
    extreme, gamma = (np.maximum if sign > 0 else np.minimum), pairs.gamma
    rewards = np.where(allowed.ravel()[pairs.sources], pairs.rewards, -np.inf)
    values, firsts = means, np.arange(0, allowed.size, allowed.shape[1])
    for _ in range(min(MAX_SWEEPS, means.size + (EXTRA_SWEEPS if gamma < 1 else 1))):
        returns = extreme.reduceat(rewards + gamma * values[pairs.next_states], pairs.offsets[:-1])
        previous, values = values, extreme(np.maximum.reduceat(returns, firsts), values)
        tolerance = SOLVER_ROUNDING * np.abs(previous)
        if not (is_changing := sign * values > sign * previous + tolerance).any():
            return values
    graph = replace(pairs, offsets=pairs.offsets[:: allowed.shape[1]]).graph
    remainder = np.abs(values - previous).max() * gamma / (1 - gamma) if gamma < 1 else np.inf
    return np.where(find_ancestors(graph, is_changing), values + sign * remainder, values)
