"""One step of a chain as a linear map on probabilities, and on their Fourier transforms."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from drl_agents.numerics.fourier import Complexes, compute_phases, get_roots_of_unity
from drl_agents.numerics.sparse import gather_row_entries
from drl_agents.planning.chain import Chain
from drl_envs.arrays import Bools, Floats, Ints

# A batch of frequencies has about this many entries, to stay in the cache; but a minimum width, to
# amortise each step's set-up, within a limit on memory.
BATCH_ENTRIES, MIN_BATCH_WIDTH, MAX_BATCH_ENTRIES = 2**16, 64, 2**23
# From this many distinct rewards, one sparse product per frequency is faster than a block product.
MANY_REWARDS = 2**12
# A dense matrix product is faster than a sparse one from about this density.
MIN_DENSITY = 1 / 3


class Frequencies(NamedTuple):
    """The frequencies 2π·`indices` / `period`. If `unit` is not 0, it divides every return."""

    period: float
    indices: Ints
    unit: float

    @property
    def values(self) -> Floats:
        return self.indices * (2 * math.pi / self.period)

    def select(self, columns: slice | Bools) -> Frequencies:
        return Frequencies(self.period, self.indices[columns], self.unit)

    def compute_phases(self, returns: Floats) -> Complexes:
        """Return exp(i·t·z) for each return z and each frequency t, (returns, frequencies)."""
        if self.unit:
            # Integer arithmetic keeps the angles exact.
            size = round(self.period / self.unit)
            products = np.outer(np.rint(returns / self.unit).astype(np.int64) % size, self.indices)
            products -= products // size * size  # Faster than the remainder operator.
            return get_roots_of_unity(size).take(products)
        angles, offsets = returns * (2 * math.pi / self.period), self.indices - self.indices[0]
        if offsets.size < 16 or offsets[-1] > 2 * offsets.size or angles.size < 4:
            return compute_phases(np.outer(angles, self.indices))
        # One product per entry, from the phases of each block's start and within a block.
        width = math.isqrt(offsets.size)
        starts = self.indices[0] + np.arange(0, offsets[-1] + 1, width)
        factors = compute_phases(np.outer(angles, np.append(np.arange(width), starts)))
        phases = (factors[:, width:, None] * factors[:, None, :width]).reshape(angles.size, -1)
        return (
            phases[:, : offsets.size]
            if offsets[-1] < offsets.size
            else phases.take(offsets, axis=1)
        )


class Transfer:
    """The outcomes of the active `nodes` of a chain, which lead to `targets` or terminate.

    Each outcome has a `source`, which indexes `nodes`, and a `target`, which indexes `targets`.
    Termination is one more target, the last. By default `targets` has only the nodes entered.
    """

    def __init__(self, chain: Chain, nodes: Ints, is_active: Bools, targets: Ints | None) -> None:
        self.outcomes, counts = gather_row_entries(chain.offsets, nodes[is_active])
        next_nodes, terminated = chain.next_states[self.outcomes], chain.terminated[self.outcomes]
        self.targets = np.unique(next_nodes[~terminated]) if targets is None else targets
        self.source = np.flatnonzero(is_active).repeat(counts)
        self.target = np.where(terminated, self.targets.size, self.targets.searchsorted(next_nodes))
        self.probabilities = chain.probabilities[self.outcomes]
        self.rewards = chain.rewards[self.outcomes]
        self.shape = self.targets.size + 1, nodes.size
        self.size = self.outcomes.size + nodes.size
        self.is_closed = bool(is_active.all()) and np.array_equal(nodes, self.targets)
        self._phases: tuple[Frequencies, float, Complexes] | None = None

    @property
    def batch_width(self) -> int:
        """The number of frequencies to process at once."""
        rows = max(*self.shape, 0 if self._groups is None else self._groups[2].size)
        return max(1, BATCH_ENTRIES // rows, min(MIN_BATCH_WIDTH, MAX_BATCH_ENTRIES // rows))

    def sum_by_target(self, values: Floats) -> Floats:
        """Return the sum of `values`, one per outcome, for each target."""
        return np.bincount(self.target, values, self.shape[0]).astype(np.float64, copy=False)

    def move_masses(self, masses: Floats) -> Floats:
        """Return the probability of each target, given that of each node."""
        return self.sum_by_target(self.probabilities * masses[self.source])

    def move_transforms(
        self, transforms: Complexes, discount: float, frequencies: Frequencies
    ) -> Complexes:
        """Map E[exp(i·t·(return so far)); node], (nodes, frequencies), to that of the targets."""
        if self._groups is None:
            return self._move_columns(transforms, discount, frequencies)
        gather, rewards, reward_indices, scatter = self._groups
        # At γ = 1 the phases are the same at every step.
        if (
            self._phases is None
            or self._phases[0] is not frequencies
            or self._phases[1] != discount
        ):
            phases = frequencies.compute_phases(discount * rewards).take(reward_indices, axis=0)
            self._phases = frequencies, discount, phases
        terms = _multiply(gather, transforms)
        terms *= self._phases[2]
        return _multiply(scatter, terms)

    def release_phases(self) -> None:
        """Free the phases that `move_transforms` keeps for the next step."""
        self._phases = None

    def back_up_transforms(self, transforms: Complexes, frequencies: Floats) -> Complexes:
        """Map φ(γt) of the targets, (targets, frequencies), to φ(t) of the nodes."""
        operand = np.ones((self.shape[0], frequencies.size), np.complex128)
        operand[:-1] = transforms
        if self._groups is None:
            matrix, probabilities, rewards = self._outcome_matrix
            columns = []
            for frequency, column in zip(frequencies, operand.T, strict=True):
                np.multiply(compute_phases(frequency * rewards), probabilities, out=matrix.data)
                columns.append(matrix.T @ column)
            return np.array(columns, np.complex128).reshape(-1, self.shape[1]).T
        _, rewards, reward_indices, _ = self._groups
        gather, scatter = self._transposed_groups
        terms = _multiply(scatter, operand)
        terms *= compute_phases(rewards[:, None] * frequencies).take(reward_indices, axis=0)
        return _multiply(gather, terms)

    def _move_columns(
        self, transforms: Complexes, discount: float, frequencies: Frequencies
    ) -> Complexes:
        """Apply one complex matrix per frequency, whose entries are updated by a recurrence."""
        matrix, probabilities, rewards = self._outcome_matrix
        rewards, previous_gap, matrix.data[:] = discount * rewards, 0, probabilities
        result = np.empty((self.shape[0], frequencies.indices.size), np.complex128, order="F")
        for column, gap in enumerate(np.diff(frequencies.indices, prepend=0)):
            if gap != previous_gap:
                factors = frequencies._replace(indices=np.array([gap])).compute_phases(rewards)
                previous_gap = gap
            matrix.data *= factors[:, 0]
            result[:, column] = matrix @ transforms[:, column]
        return result

    @cached_property
    def _outcome_matrix(self) -> tuple[Any, Floats, Floats]:
        """A work matrix with one entry per outcome, and each one's probability and reward."""
        order = self.target.argsort(kind="stable")
        offsets = self.target[order].searchsorted(np.arange(self.shape[0] + 1))
        indices = self.source[order].astype(np.int32), offsets.astype(np.int32)
        matrix = csr_array((np.zeros(order.size, np.complex128), *indices), self.shape)
        return matrix, self.probabilities[order], self.rewards[order]

    @cached_property
    def _transposed_groups(self) -> tuple[Any, Any]:
        assert self._groups is not None
        gather, _, _, scatter = self._groups
        return gather.T, scatter.T

    @cached_property
    def _groups(self) -> tuple[Any, Floats, Ints, Any] | None:
        """The factors of the map ``scatter @ diag(phases[reward_indices]) @ gather``.

        Outcomes that share a reward and a source, or a reward and a target, share a row of
        `gather`. None means that there are too many distinct rewards for grouping to pay.
        """
        rewards, reward_indices = np.unique_inverse(self.rewards)
        if rewards.size >= max(MANY_REWARDS, self.rewards.size / 4):
            return None
        by_source = np.unique_inverse(self.source * rewards.size + reward_indices)
        by_target = np.unique_inverse(self.target * rewards.size + reward_indices)
        is_by_source = by_source.values.size <= by_target.values.size
        keys, groups = by_source if is_by_source else by_target
        ends, reward_indices = np.divmod(keys, max(1, rewards.size))
        ones, rows = np.ones(keys.size), np.arange(keys.size)
        gather_shape, scatter_shape = (keys.size, self.shape[1]), (self.shape[0], keys.size)
        if is_by_source:
            gather = _build_matrix(ones, rows, ends, gather_shape)
            scatter = _build_matrix(self.probabilities, self.target, groups, scatter_shape)
        else:
            gather = _build_matrix(self.probabilities, groups, self.source, gather_shape)
            scatter = _build_matrix(ones, ends, rows, scatter_shape)
        return gather, rewards, reward_indices, scatter


def _build_matrix(values: Floats, rows: Ints, columns: Ints, shape: tuple[int, int]) -> Any:
    if (size := math.prod(shape)) <= max(2**8, values.size / MIN_DENSITY):
        return np.bincount(rows * shape[1] + columns, values, size).astype(float).reshape(shape)
    return csr_array((values, (rows, columns)), shape)


def _multiply(matrix: Any, operand: Complexes) -> Complexes:
    """Multiply by a real `matrix`, treating each complex column as two real ones."""
    product: Complexes = (matrix @ np.ascontiguousarray(operand).view(np.float64)).view(complex)
    return product
