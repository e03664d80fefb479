"""One backup of a dense table of state and budget, as a bound on the exact backup.

Budgets are discounted to step 0 and evenly spaced, so a reward shifts a whole row of the table. A
backup copies one slice per outcome, and sums the slices of each row with their probabilities.

Between nodes, a table is piecewise linear or piecewise constant. The first adds the largest
distance of each kink from its chord, and its error is of second order in the spacing. The second
is a bound because a table does not increase with the budget, and its error is of first order.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from drl_agents.numerics.sparse import gather_row_entries
from drl_agents.planning.chain import Chain
from drl_agents.planning.risk.criteria import Criterion, Deviation, Grid, Quantile, Shortfall
from drl_agents.planning.risk.problem import select_actions
from drl_envs.arrays import Floats, Ints, compute_offsets

UPPER, LOWER = 1, -1
# The entries gathered at a time, so that they stay in the cache; but no shorter slices.
BLOCK_SIZE, MIN_COLUMNS = 2**17, 256


@dataclass
class Bound:
    """The `side` of the truth that a table is on. A lower bound holds for the greedy policy, in
    which each node's action serves the budgets down to the previous node."""

    criterion: Criterion
    side: int
    is_linear: bool
    slack: float
    dtype: type[np.floating] = np.float64
    # How far interpolation has taken a `Deviation` below the mean-optimal policy's value.
    deficit: float = 0.0

    @property
    def needs_corrections(self) -> bool:
        """Whether chords can be on the wrong side. Those of a convex optimum are above it."""
        return self.is_linear and not (self.side == UPPER and isinstance(self.criterion, Deviation))

    def compute_closed_form(self, grid: Grid) -> Floats:
        if self.side == LOWER:
            return self.criterion.bound_below(grid, grid.budgets)
        table = self.criterion.bound_above(grid, grid.budgets)
        if self.needs_corrections:
            # Jensen's bound has a kink at the mean.
            distances = np.abs(grid.budgets - grid.summary.means[:, None])
            table += np.maximum(distances - distances**2 / grid.spacing, 0)
        return table

    def pad(self, table: Floats, grid: Grid, padded: Floats, left: int) -> None:
        """Continue `table` beyond its windows, in `padded` from column `left`.

        The policy keeps the actions of the edges, except that above a window the mean-optimal
        policy acts, unless the criterion is a `Shortfall`.
        """
        criterion, stop, last = self.criterion, left + grid.count, table[:, -1:]
        padded[:, left:stop] = table
        if self.side == LOWER:
            padded[:, :left] = table[:, :1]
        elif isinstance(criterion, Deviation):
            budgets = grid.origins[:, None] + grid.spacing * np.arange(-left, 0)
            padded[:, :left] = criterion.bound_above(grid, budgets)
        else:
            padded[:, :left] = 0
        edges = grid.origins[:, None] + grid.spacing * (grid.count - 1)
        match criterion:
            case Shortfall():
                last = last if self.side == LOWER else grid.summary.means[:, None] - edges
                padded[:, stop:] = last - grid.spacing * np.arange(1, padded.shape[1] - stop + 1)
            case Quantile():
                can_reach = edges <= grid.summary.best[:, None] + self.slack
                padded[:, stop:] = np.where(can_reach & (self.side == UPPER), last, -1)
            case Deviation():
                floors = -grid.summary.variances[:, None] - self.deficit
                padded[:, stop:] = last if self.side == UPPER else floors

    def regularise(self, table: Floats, grid: Grid) -> Floats:
        """Give a piecewise linear bound the properties of the truth that its padding assumes."""
        if not self.needs_corrections:
            return table
        if self.side == UPPER:
            ceiling = self.compute_closed_form(grid)
            # Lowering a node beside a crossing would cut the corner between the two bounds.
            is_above = table >= ceiling
            is_inner = is_above[:, :-2] & is_above[:, 1:-1] & is_above[:, 2:]
            np.copyto(table[:, 1:-1], ceiling[:, 1:-1], where=is_inner)
            table[:, 0] = np.maximum(table[:, 0], 0)
            table[:, -1] = np.maximum(table[:, -1], ceiling[:, -1])
            return table
        table = np.minimum.accumulate(table, axis=1)
        if isinstance(self.criterion, Shortfall):
            # No slope is below -1.
            sums = table + grid.spacing * np.arange(grid.count)
            return table - (sums - np.minimum.accumulate(sums[:, ::-1], axis=1)[:, ::-1])
        self.deficit = max(self.deficit, -(table[:, -1] + grid.summary.variances).min())
        table[:, -1] = -grid.summary.variances - self.deficit
        return table

    def coarsen(self, table: Floats) -> Floats:
        """Return the bound on every second node."""
        coarse = table[:, ::2].copy()
        if self.is_linear:
            kinks = np.maximum(-self.side * np.diff(table, 2)[:, ::2] / 2, 0)
            kinks = np.hstack([kinks[:, :1], kinks, kinks[:, -1:]])
            coarse += self.side * np.maximum(kinks[:, :-1], kinks[:, 1:])
        return coarse


class Batches:
    """A chain with A rows for each of n states, in groups of states with about as many outcomes.
    A group's `outcomes` (n, A, width) are padded with probability 0, for one batched product."""

    def __init__(self, chain: Chain, action_count: int = 1) -> None:
        self.chain, self.groups = chain, list[tuple[Ints, Ints, Floats]]()
        starts, counts = (
            each.reshape(-1, action_count, 1) for each in (chain.offsets[:-1], chain.counts)
        )
        self.shape, widths = counts.shape[:2], counts.max(axis=(1, 2))
        # A small chain is one group, since a second would cost more than the padding.
        classes = np.ceil(np.log(widths) / math.log(1.5)) * (counts.size * widths.max() > 2**8)
        for each in set(classes.tolist()):
            states = np.flatnonzero(classes == each)
            columns = np.arange(widths[states].max())
            outcomes = (starts[states] + columns) * (is_real := columns < counts[states])
            self.groups.append((states, outcomes, chain.probabilities[outcomes] * is_real))


class Backup:
    """E table[s', b - weight·r] - `penalties` (n, A), for a chain with A rows for each of the n
    rows of `target`. `source` is the grid of the table."""

    def __init__(
        self,
        batches: Batches,
        weight: float,
        source: Grid,
        target: Grid,
        bound: Bound,
        penalties: Floats | float = 0,
    ) -> None:
        chain, spacing, count = batches.chain, source.spacing, target.count
        self._source, self._target, self._bound, self._chain = source, target, bound, chain
        self._shape = *batches.shape, count
        owners, rewards = chain.sources // self._shape[1], weight * chain.rewards
        budgets = target.origins[owners] - rewards
        shifts = (budgets - source.origins[chain.next_states]) / spacing
        tolerance = min(bound.slack / spacing, 1e-3)
        starts = np.floor(shifts + tolerance)
        fractions = shifts - starts
        is_between, terms = fractions > tolerance, None
        if bound.is_linear and is_between.any():
            fractions *= is_between
            terms = np.array([1 - fractions, fractions, bound.side * (1 - fractions) * fractions])
            terms = terms[: 2 + bound.needs_corrections].T
        elif bound.side == LOWER:
            starts += is_between
        # A slice far outside the window is clipped, and offset by what the padding would add.
        clipped = np.minimum(np.maximum(starts, -count - 2), source.count + 1)
        self._offsets = np.zeros((*batches.shape, 1)) - np.asarray(penalties)[..., None]
        if isinstance(bound.criterion, Shortfall):
            self._add_expectations(spacing * np.minimum(clipped - starts, 0))
        elif isinstance(bound.criterion, Deviation):
            # With δ = r + V(s') - V(s), the next excess is x - δ, and x² - (x - δ)² = 2xδ - δ².
            means = target.summary.means
            errors = rewards + source.summary.means[chain.next_states] - means[owners]
            drifts = chain.compute_expectations(errors).reshape(len(means), -1, 1)
            drifts[drifts > -bound.slack] = 0
            self._add_expectations(-(errors**2))
            if bound.side == UPPER and (is_far := starts < clipped).any():
                rows = source.select_rows(chain.next_states)
                gains = bound.criterion.bound_above(rows, budgets[:, None] - spacing)
                self._add_expectations(is_far * gains[:, 0])
            self._offsets = self._offsets + 2 * drifts * (target.budgets - means[:, None])[:, None]
        self._left = 1 - min(int(clipped.min()), 0)
        self._width = self._left + max(int(clipped.max()) + count, source.count) + 2
        self._starts = chain.next_states * self._width + (clipped.astype(np.intp) + self._left)
        self._size = source.origins.size * self._width
        self._offsets = self._offsets.astype(bound.dtype)
        self._has_kinks = terms is not None and bound.needs_corrections
        self._blocks = list(self._split_blocks(batches, terms))

    def _split_blocks(
        self, batches: Batches, terms: Floats | None
    ) -> Iterator[tuple[Ints, slice, Ints, Floats]]:
        """Yield each block's states and columns, and the starts and weights of its slices."""
        count = self._shape[2]
        # Interpolation adds the slice from the next node, and that of the kinks after the table.
        channels = np.array([0, 1, self._size])[: 1 if terms is None else terms.shape[1]]
        for states, outcomes, weights in batches.groups:
            weights = weights if terms is None else weights[..., None] * terms[outcomes]
            weights = weights.reshape(*outcomes.shape[:2], 1, -1).astype(self._bound.dtype)
            column_count = max(BLOCK_SIZE // weights[0].size, MIN_COLUMNS)
            starts = (self._starts[outcomes, None] + channels).reshape(*outcomes.shape[:2], -1)
            row_count = column_count // count + 1
            tops, lefts = range(0, states.size, row_count), range(0, count, column_count)
            for top, left in product(tops, lefts):
                # Blocks overlap by a column, since a node depends on the next one's action.
                rows, columns = slice(top, top + row_count), slice(left, left + column_count + 1)
                yield states[rows], columns, starts[rows], weights[rows]

    def maximise(self, table: Floats, keys: Ints | None = None) -> tuple[Floats, Ints]:
        """Return the best values (n, count); and their actions, given the `keys` of a `Stage`."""
        flat, (state_count, _, count) = self._extend(table), self._shape
        shape = flat.size - count + 1, count
        windows: Floats = np.ndarray(shape, flat.dtype, flat, strides=flat.strides * 2)
        values, offsets = np.empty((state_count, count), flat.dtype), self._offsets
        actions = np.empty(values.shape, np.uint8 if keys is None else keys.dtype)
        for states, columns, starts, weights in self._blocks:
            slices = windows[starts, columns]
            q_values = (slices if weights.shape[3] == 1 else weights @ slices)[:, :, 0]
            q_values += offsets[states, :, columns] if offsets.shape[2] > 1 else offsets[states]
            best = np.maximum.reduce(q_values, 1)
            if keys is not None:
                actions[states, columns] = chosen = select_actions(q_values, best, keys[states])
                if self._bound.is_linear and self._bound.side == LOWER:
                    # An action serves the budgets down to the previous node, so it sets that too.
                    rows, nodes = (chosen[:, 1:] != chosen[:, :-1]).nonzero()
                    best[rows, nodes] = q_values[rows, chosen[rows, nodes + 1], nodes]
            values[states, columns] = best
        return self._bound.regularise(values, self._target), actions

    def to_chain(self) -> Chain:
        """Return a piecewise constant backup with one row for each table entry and action."""
        chain, shape = self._chain, (self._source.origins.size, self._source.count)
        # Padding is a constant, plus at most one entry of the table.
        constants = self._extend(np.zeros(shape))
        entries = self._extend(np.arange(1.0, math.prod(shape) + 1).reshape(shape)) - constants
        states, columns, actions = np.indices((*shape, self._shape[1])).reshape(3, -1)
        outcomes, counts = gather_row_entries(chain.offsets, states * self._shape[1] + actions)
        indices = self._starts[outcomes] + columns.repeat(counts)
        offsets = np.broadcast_to(np.nan_to_num(self._offsets, neginf=0), self._shape)
        rewards = constants[indices] + offsets[states, actions, columns].repeat(counts)
        targets = np.rint(entries).astype(np.int32)[indices] - 1
        probabilities = chain.probabilities[outcomes]
        return Chain(
            compute_offsets(counts), probabilities, targets.clip(0), rewards, targets < 0, 1
        )

    def _add_expectations(self, values: Floats) -> None:
        means = self._chain.compute_expectations(values)
        self._offsets = self._offsets + means.reshape(*self._shape[:2], 1)

    def _extend(self, table: Floats) -> Floats:
        """Return the flat padded table and, where they are needed, the kinks of its cells."""
        flat = np.empty(self._size * (1 + self._has_kinks), self._bound.dtype)
        padded = flat[: self._size]
        self._bound.pad(table, self._source, padded.reshape(len(table), -1), self._left)
        if self._has_kinks:
            kinks = np.maximum(self._bound.side * (2 * padded[1:-1] - padded[:-2] - padded[2:]), 0)
            np.maximum(kinks[:-1], kinks[1:], out=flat[self._size + 1 : -2])
        return flat
