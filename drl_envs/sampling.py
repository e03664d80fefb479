"""Walker's alias method for ragged rows: each draw takes constant time and one uniform variate."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drl_envs.arrays import Floats, Ints

# Slots are built in batches of about this many entries, which fit in the CPU cache.
BUILD_BATCH_SIZE = 2**15
# Larger temporaries return to the OS when freed, and their page faults triple the cost of a draw.
DRAW_BLOCK_SIZE = 2**13


class AliasSlots(NamedTuple):
    """The arrays of an alias table, with one slot per entry.

    In a row of n entries, x = n * uniform selects slot floor(x). The draw is the entry of that
    slot if x < its cutoff, and otherwise its alias, at ``slot + alias_offset``.
    """

    cutoffs: Floats
    alias_offsets: Ints


class RowSelection(NamedTuple):
    """The rows of one draw: their first flat indices, and the subset with several entries."""

    starts: Ints
    stochastic_indices: Ints
    stochastic_starts: Ints
    stochastic_sizes: Floats


class AliasTable:
    """Samples discrete distributions; row i is ``probabilities[offsets[i]:offsets[i + 1]]``.

    Every row needs a positive sum; entries may be zero. The table is built on the first draw that
    needs it. A draw consumes one uniform variate, or none if the row has a single entry.
    """

    def __init__(self, offsets: ArrayLike, probabilities: ArrayLike) -> None:
        self.offsets = np.asarray(offsets, np.intp)
        self.probabilities = np.asarray(probabilities, np.float64)

    def draw(self, rng: np.random.Generator, rows: ArrayLike) -> Ints:
        """Draw an entry of each of `rows`; return flat indices, shaped like `rows`."""
        rows = np.asarray(rows, np.intp)
        return self.draw_sweeps(rng, rows.ravel()).reshape(rows.shape)

    def draw_sweeps(
        self, rng: np.random.Generator, rows: Ints | None = None, sweeps: int = 1
    ) -> Ints:
        """Draw `sweeps` times from each of `rows` (default: all): flat indices, (sweeps, rows)."""
        selection = self._all_rows if rows is None else self._select_rows(rows)
        n_rows, n_stochastic = len(selection.starts), len(selection.stochastic_indices)
        block_sweeps = max(1, min(sweeps, DRAW_BLOCK_SIZE // max(1, n_stochastic)))
        if n_stochastic == n_rows and block_sweeps == sweeps:
            return self._draw_stochastic(rng, selection, sweeps)
        indices = np.empty((sweeps, n_rows), np.intp)
        indices[:] = selection.starts
        if n_stochastic:
            flat_indices = (
                n_rows * np.arange(block_sweeps)[:, None] + selection.stochastic_indices
            ).ravel()
            for first in range(0, sweeps, block_sweeps):
                block = self._draw_stochastic(
                    rng, selection, min(block_sweeps, sweeps - first)
                ).ravel()
                indices[first:].ravel()[flat_indices[: len(block)]] = block
        return indices

    def draw_one(self, row: int, draw_uniform: Callable[[], float]) -> int:
        """Draw from one row as `draw` does, but with Python scalars, which is faster."""
        offsets, cutoffs, alias_offsets = self._memoryviews
        index: int = offsets[row]
        size = offsets[row + 1] - index
        if size > 1:
            point = draw_uniform() * size
            index += int(point)
            if cutoffs is not None and point >= cutoffs[index]:
                index += alias_offsets[index]
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return AliasTable, (self.offsets, self.probabilities)

    @cached_property
    def _memoryviews(self) -> tuple[Any, Any, Any]:
        if self._is_uniform:
            return self.offsets.data, None, None
        return self.offsets.data, self.slots.cutoffs.data, self.slots.alias_offsets.data

    @cached_property
    def slots(self) -> AliasSlots:
        """The slots of all rows."""
        size = len(self.probabilities)
        slots = AliasSlots(np.empty(size), np.empty(size, np.int32))
        batch_boundaries = np.searchsorted(self.offsets, [*range(0, size, BUILD_BATCH_SIZE), size])
        for first, last in pairwise(sorted(set(batch_boundaries.tolist()))):
            offsets = self.offsets[first : last + 1]
            batch = slice(offsets[0], offsets[-1])
            slots.cutoffs[batch], slots.alias_offsets[batch] = build_slots(
                offsets - offsets[0], self.probabilities[batch]
            )
        return slots

    @cached_property
    def _row_sizes(self) -> Floats:
        return np.diff(self.offsets).astype(np.float64)

    @cached_property
    def _all_rows(self) -> RowSelection:
        return self._select_rows(np.arange(len(self._row_sizes)))

    @cached_property
    def _is_uniform(self) -> bool:
        """Whether every row is a uniform distribution, so that no alias is needed."""
        changes = self.probabilities[1:] != self.probabilities[:-1]
        changes[self.offsets[1:-1] - 1] = False
        return not changes.any()

    def _select_rows(self, rows: Ints) -> RowSelection:
        starts, sizes = self.offsets.take(rows), self._row_sizes.take(rows)
        stochastic = (sizes > 1).nonzero()[0]
        if len(stochastic) == len(rows):
            return RowSelection(starts, stochastic, starts, sizes)
        return RowSelection(starts, stochastic, starts.take(stochastic), sizes.take(stochastic))

    def _draw_stochastic(self, rng: np.random.Generator, rows: RowSelection, sweeps: int) -> Ints:
        points = rng.random((sweeps, len(rows.stochastic_indices)))
        points *= rows.stochastic_sizes
        indices = points.astype(np.intp)
        indices += rows.stochastic_starts
        if not self._is_uniform:
            alias_offsets = self.slots.alias_offsets.take(indices)
            alias_offsets *= points >= self.slots.cutoffs.take(indices)
            indices += alias_offsets
        return indices


def build_slots(offsets: Ints, probabilities: Floats) -> AliasSlots:
    """Build the slots of all rows in one vectorised pass.

    Every slot has the same capacity. Take the cumulative deficits of the underfull entries and the
    cumulative surpluses of the overfull ones. The alias of an underfull entry is the overfull entry
    whose surplus interval contains the start of its deficit interval. An overfull entry that
    thereby donates more than its surplus has the next overfull entry as its alias. In integer
    arithmetic the two sums are equal at the end of every row, so no mass moves between rows.
    """
    starts, sizes = offsets[:-1], np.diff(offsets)
    capacity = 1 << (62 - len(probabilities).bit_length())
    scales = sizes * float(capacity) / np.add.reduceat(probabilities, starts)
    surplus = np.rint(probabilities * np.repeat(scales, sizes)).astype(np.int64) - capacity
    # The largest entry of each row absorbs its rounding error.
    largest = np.flatnonzero(surplus == np.repeat(np.maximum.reduceat(surplus, starts), sizes))
    surplus[largest[np.searchsorted(largest, starts)]] -= np.add.reduceat(surplus, starts)

    underfull, overfull = np.flatnonzero(surplus < 0), np.flatnonzero(surplus > 0)
    deficits = -surplus[underfull]
    cumulative_deficit, cumulative_surplus = np.cumsum(deficits), np.cumsum(surplus[overfull])
    alias_offsets = np.zeros(len(surplus), np.int32)
    donors = np.searchsorted(cumulative_surplus, cumulative_deficit - deficits, side="right")
    alias_offsets[underfull] = overfull[donors] - underfull
    surplus[overfull] = (
        cumulative_surplus
        - cumulative_deficit[np.searchsorted(cumulative_deficit, cumulative_surplus)]
    )
    alias_offsets[overfull[:-1]] = np.diff(overfull) * (surplus[overfull[:-1]] < 0)
    slot_ends = np.arange(1, len(surplus) + 1) - np.repeat(starts, sizes)
    return AliasSlots(slot_ends + surplus / capacity, alias_offsets)
