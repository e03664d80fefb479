"""The distribution of a policy's return, by propagating particles (state, return so far).

The policy's memory is the return so far, so a particle determines its own action. Equal particles
are merged, which is exact. If too many remain, those in each bin are replaced by their mean or, if
bins are wide, by the two that keep the bin's first three moments: its Gauss quadrature.
"""

import math
from itertools import count
from typing import NamedTuple

import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.numerics.lattice import find_lattice_unit
from drl_agents.numerics.progress import show_progress
from drl_agents.numerics.sparse import gather_row_entries
from drl_agents.numerics.tolerances import ACCUMULATED_ROUNDING
from drl_agents.planning.chain import Chain
from drl_agents.planning.moments import compute_central_moments, compute_means_and_td_errors
from drl_agents.planning.risk.rules import DecisionRules
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints

# The most outcomes per step, and the fewest particles per state.
MAX_OUTCOMES, MIN_PARTICLES_PER_STATE = 2**22, 16
# With fewer particles per state than this, bins end this many sds from the mean.
COARSE_PARTICLES_PER_STATE, TAIL_RADIUS = 64, 3
# A lattice may take this many outcomes per step, divided by the square of the number of steps.
LATTICE_WORK = 2**34
# The mass that may be dropped: of one particle, and of all that remain once bins are inexact.
NEGLIGIBLE_MASS, FINAL_MASS = 1e-18, 1e-8
# Without a horizon, the remaining return is replaced by its mean once its discount is this.
FINAL_DISCOUNT = 2e-3
# After this many times the work allowed, that holds for every particle; and with wide bins, sooner.
OVERRUN_FACTOR, COARSE_DISCOUNT = 16, 0.03
# At γ = 1 with no horizon, the outcomes in all; a step costs as much as this many more.
MAX_UNBOUNDED_WORK, STEP_OVERHEAD = 2**27, 5000
# The fraction of the variance that merging to means may lose.
MAX_LOST_VARIANCE = 4e-4
MAX_ATOMS = 2**18


class Particles(NamedTuple):
    """A node is ``index of the origin * (S + 1) + state``, and state S stands for termination."""

    nodes: Ints
    returns: Floats
    masses: Floats

    def select(self, mask: Bools) -> Particles:
        return Particles(self.nodes[mask], self.returns[mask], self.masses[mask])


class Start(NamedTuple):
    """Initial states with their probabilities and origins, and optionally the first action."""

    states: Ints
    masses: Floats
    origins: Ints
    action: int | None = None


class PropagatedReturns(NamedTuple):
    """A distribution that merging took `lost_variance` from, and gave `restored_variance` back.

    Both are the variances of noise with mean 0, so their roots bound the 2-Wasserstein error.
    """

    distribution: ReturnDistribution
    lost_variance: float
    restored_variance: float

    @property
    def error(self) -> float:
        return math.sqrt(self.lost_variance) + math.sqrt(self.restored_variance)


def propagate_returns(
    mdp: FiniteMDP,
    rules: DecisionRules,
    start: Start,
    horizon: int | None,
    terminal_values: Floats,
    max_work: float,
) -> PropagatedReturns | None:
    """Return the distribution, from about `max_work` outcomes; None if episodes are too long."""
    gamma, end = rules.gamma, mdp.n_states
    origins, groups = np.unique(start.origins, return_inverse=True)
    particles = Particles(groups * (end + 1) + start.states, np.zeros(groups.size), start.masses)
    next_states = np.where(mdp.terminated | (gamma == 0), end, mdp.next_states)
    step_count = min(horizon or math.inf, 6 / (1 - gamma + 1e-300), 2**8 + rules.layer_count)
    merger = _Merger(mdp, rules, max_work, step_count)
    tail = _Tail(mdp, rules) if 0 < gamma < 1 and horizon is None else None
    finished, idle_count, work = [], 0, 0
    with show_progress("evaluate", horizon) as advance:
        for step in range(horizon) if horizon else count():
            weight, (groups, states) = gamma**step, np.divmod(particles.nodes, end + 1)
            actions = rules.get_actions(origins[groups], step, states, particles.returns)
            if step == 0 and start.action is not None:
                actions[:] = start.action
            outcomes, counts = gather_row_entries(mdp.offsets, check_pairs(mdp, states, actions))
            rewards, nodes = mdp.rewards.take(outcomes), next_states.take(outcomes)
            if origins.size > 1:
                nodes = nodes + (groups * (end + 1)).repeat(counts)
            masses = particles.masses.repeat(counts) * mdp.probabilities.take(outcomes)
            particles = merger.merge(
                Particles(nodes, particles.returns.repeat(counts) + weight * rewards, masses)
            )
            is_finished = particles.nodes % (end + 1) == end
            finished.append(particles.select(is_finished))
            particles = particles.select(~is_finished)
            work += outcomes.size + STEP_OVERHEAD
            is_late = work > OVERRUN_FACTOR * max_work
            final_discount = (
                COARSE_DISCOUNT if is_late and merger.restored_variance else FINAL_DISCOUNT
            )
            if tail is not None and weight <= final_discount:
                particles, summarised, variance = tail.summarise(
                    particles, origins, step + 1, is_late
                )
                finished.append(summarised)
                merger.lost_variance += variance
            if gamma == 1 and horizon is None:
                # An episode may stay for ever in a cycle of zero rewards.
                idle_count = 0 if rewards.any() or is_finished.any() else idle_count + 1
                if merger.lost_variance and particles.masses.sum() < FINAL_MASS:
                    break
                if work > MAX_UNBOUNDED_WORK:
                    return None
            advance(1)
            if not particles.nodes.size or idle_count > end + rules.layer_count:
                break
    bonuses = gamma ** (horizon or 0) * terminal_values[particles.nodes % (end + 1)]
    particles = particles._replace(returns=particles.returns + bonuses)
    _, returns, masses = map(np.concatenate, zip(*finished, particles, strict=True))
    _, returns, masses = merger.merge(
        Particles(np.zeros(returns.size, np.intp), returns, masses), MAX_ATOMS
    )
    return PropagatedReturns(
        ReturnDistribution(returns, masses), merger.lost_variance, merger.restored_variance
    )


def check_pairs(mdp: FiniteMDP, states: Ints, actions: Ints) -> Ints:
    """Return the pair indices of a policy's actions, none of which may be masked."""
    if not (is_allowed := mdp.policy_mask[states, actions]).all():
        action = mdp.action_labels.format_label(int(actions[index := is_allowed.argmin()]))
        state = mdp.state_labels.format_label(int(states[index]))
        raise ValueError(f"policy takes {action} in {state}, where it is masked")
    pairs: Ints = states * mdp.n_actions + actions
    return pairs


def group_particles(nodes: Ints, returns: Floats, width: float) -> tuple[Ints, Ints]:
    """Group by node and by the nearest multiple of `width`; return each group's node, and each
    particle's group."""
    lowest, node_count = returns.min(), int(nodes.max()) + 1
    width = max(width, (returns.max() - lowest) * node_count / 2**62)
    bins = np.rint((returns - width * np.rint(lowest / width)) / width).astype(np.int64)
    bins -= bins.min()
    bin_count = int(bins.max()) + 1
    keys = nodes.astype(np.int64) * bin_count + bins
    if node_count * bin_count > 16 * keys.size:
        distinct_keys, indices = np.unique(keys, return_inverse=True)
        return distinct_keys // bin_count, indices
    is_used = np.zeros(node_count * bin_count, dtype=bool)
    is_used[keys] = True
    return np.flatnonzero(is_used) // bin_count, (is_used.cumsum() - 1).take(keys)


class _Merger:
    """Merges particles in bins that widen as needed, and sums the variance within the bins."""

    def __init__(
        self, mdp: FiniteMDP, rules: DecisionRules, max_work: float, step_count: float
    ) -> None:
        unit = find_lattice_unit(mdp.rewards, 10**12) if rules.gamma == 1 else None
        scale = np.abs(mdp.rewards).max() or 1.0
        self._width = self._exact_width = rules.slack / 16 or ACCUMULATED_ROUNDING * scale / 16
        self._unit, self._step_count = unit or 0.0, step_count
        self.lost_variance = self.restored_variance = 0.0
        outcomes_per_pair = np.diff(mdp.offsets)[mdp.action_mask.ravel()].mean()
        max_count = min(max_work / step_count, MAX_OUTCOMES) / outcomes_per_pair
        self._max_count: float = max(max_count, MIN_PARTICLES_PER_STATE * mdp.n_states)
        self._is_coarse = self._max_count < COARSE_PARTICLES_PER_STATE * mdp.n_states and not unit
        # A lattice stays exact at a higher cost.
        lattice_count = min(LATTICE_WORK / step_count**2, MAX_OUTCOMES) / outcomes_per_pair
        self._max_exact_count: float = max(self._max_count, lattice_count * bool(unit))

    def merge(self, particles: Particles, max_count: float | None = None) -> Particles:
        """Keep the bins' width between steps; with `max_count`, start from exact bins."""
        if max_count is not None:
            self._width, self._unit = self._exact_width, 0.0
        while True:
            particles = self._merge_bins(particles)
            particles = particles.select(particles.masses > NEGLIGIBLE_MASS)
            limit = max_count or (self._max_count if self.lost_variance else self._max_exact_count)
            if particles.nodes.size <= max(
                limit, 4 * int(np.count_nonzero(np.diff(particles.nodes)))
            ):
                return particles
            self._width = max(1.5 * self._width, 3 * self._unit, np.ptp(particles.returns) / limit)

    def _merge_bins(self, particles: Particles) -> Particles:
        nodes, returns, masses = particles
        # Inexact bins are staggered by node, so that their errors in the total cancel.
        phases = 0 if self._width == self._exact_width else self._width * (nodes * 0.618034 % 1)
        positions = returns
        if self._is_coarse and self._width > self._exact_width:
            # With few bins, remote tails share the outer ones.
            centre = np.average(returns, weights=masses)
            radius = TAIL_RADIUS * math.sqrt(np.average((returns - centre) ** 2, weights=masses))
            positions = returns.clip(centre - radius, centre + radius)
        nodes, indices = group_particles(nodes, positions + phases, max(self._width, self._unit))
        totals, centres = np.bincount(indices, masses), np.empty(nodes.size)
        centres[indices] = returns
        if self._width == self._exact_width:
            return Particles(nodes, centres, totals)
        deviations, divisors = returns - centres.take(indices), totals + 1e-300
        first = np.bincount(indices, weights := masses * deviations) / divisors
        second = np.bincount(indices, weights := weights * deviations) / divisors
        variances, means = (second - first**2).clip(0), centres + first
        self.lost_variance += (loss := float(totals @ variances))
        spread = totals @ (means - totals @ means / divisors.sum()) ** 2
        if loss * self._step_count <= MAX_LOST_VARIANCE * spread:
            return Particles(nodes, means, totals)
        self.restored_variance += loss
        third = np.bincount(indices, weights * deviations) / divisors
        is_spread = variances > (1e-6 * self._width) ** 2
        variances = np.where(is_spread, variances, 1)
        skews = (third - 3 * first * second + 2 * first**3) / (2 * variances)
        radii = np.sqrt(variances + skews**2)
        shares = np.where(is_spread, (1 + skews / radii) / 2, 1)
        offsets = is_spread[:, None] * np.column_stack([skews - radii, skews + radii])
        return Particles(
            nodes.repeat(2),
            (means[:, None] + offsets).ravel(),
            np.column_stack([totals * shares, totals * (1 - shares)]).ravel(),
        )


class _Tail:
    """The remaining return under the last layer's default actions, for γ < 1."""

    def __init__(self, mdp: FiniteMDP, rules: DecisionRules) -> None:
        self._rules, self._end = rules, mdp.n_states
        self._first_step = rules.layer_count - 1
        rows = np.arange(mdp.n_states) * mdp.n_actions + rules.tables[0].defaults[-1]
        chain = Chain.from_pairs(mdp, rules.gamma).select_rows(rows)
        self._means, td_errors = compute_means_and_td_errors(chain)
        self._variances = compute_central_moments(chain, td_errors, 2)[0]
        thresholds = np.concatenate(
            [
                each.segments.thresholds[each.segments.rows >= each.defaults.size - self._end]
                for each in rules.tables
            ]
        )
        # A budget beyond all thresholds and all returns only moves further away.
        limits = np.concatenate([mdp.rewards / (1 - rules.gamma), [0], thresholds])
        self._range = (limits.min(), limits.max()) if thresholds.size else (np.inf, -np.inf)

    def summarise(
        self, particles: Particles, origins: Ints, step: int, is_forced: bool
    ) -> tuple[Particles, Particles, float]:
        """Return the particles whose actions may yet depend on the budget; the final returns of
        the others, as their means; and the variance that this loses."""
        groups, states = np.divmod(particles.nodes, self._end + 1)
        budgets = self._rules.compute_budgets(origins[groups], step, particles.returns)
        weight = self._rules.gamma**step
        is_active = (budgets >= self._range[0]) & (budgets <= self._range[1])
        is_active = (is_active | (step < self._first_step)) & (weight > 2**-50 and not is_forced)
        (nodes, returns, masses), states = particles.select(~is_active), states[~is_active]
        summarised = Particles(nodes, returns + weight * self._means[states], masses)
        return (
            particles.select(is_active),
            summarised,
            weight**2 * float(masses @ self._variances[states]),
        )
