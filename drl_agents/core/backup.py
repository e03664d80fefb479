"""The projected Bellman backup of sampled outcomes, Π_C(r + γZ'), equation (2.4).

An outcome is a reward r, a termination flag, and a source: the index of the table row that holds
the successor's return distribution Z'. Equation numbers refer to Böck and Heitzinger (2022).
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from drl_agents.core.projection import ProjectionBuffer, compute_positions, locate_values, project
from drl_agents.core.support import is_uniform_support
from drl_envs.arrays import Bools, Floats, Ints

MIN_TILE_WIDTH, MAX_TILE_WIDTH = 16, 50
# Tiles are used only if their unused rows multiply the work by at most this factor.
MAX_TILE_OVERHEAD = 1.3
# The memory of one stencil, in table rows.
STENCIL_ROWS = 3.5
# The approximate output size of one matrix, so that its temporary arrays stay in the cache.
MATRIX_OUTPUT_ENTRIES = 2**16


def compute_backup(
    table: Floats,
    sources: Ints,
    rewards: Floats,
    terminated: Bools,
    gamma: float,
    atoms: Floats,
    buffer: ProjectionBuffer | None = None,
) -> Floats:
    """Back up n outcomes, in O(nN) time and memory::

        result[k] = Π_C Σⱼ table[sources[k], j] δ(rewards[k] + γ (1 - terminated[k]) zⱼ)

    Parameters
    ----------
    table : ndarray, shape (rows, N)
        One distribution on `atoms` per row.
    sources, rewards, terminated : ndarray, shape (n,)
        The outcomes. The source of a terminated outcome is ignored.
    gamma : float
        The discount γ.
    atoms : ndarray, shape (N,)
        The support z.
    buffer : ProjectionBuffer, optional
        A ``ProjectionBuffer(n, N, N)`` whose buffers are reused, which speeds up repeated calls.

    Returns
    -------
    ndarray, shape (n, N)

    Examples
    --------
    >>> table, atoms = np.array([[0.0, 0.0, 1.0]]), np.array([0.0, 1.0, 2.0])
    >>> sources, rewards, terminated = np.array([0]), np.array([0.5]), np.array([False])
    >>> compute_backup(table, sources, rewards, terminated, 0.5, atoms).tolist()
    [[0.0, 0.5, 0.5]]
    """
    n_atoms = atoms.size
    # Outcome k maps the atoms to coefficients[k] @ basis: NumPy's fastest batch of affine maps.
    coefficients, basis = np.empty((sources.size, 2)), np.ones((2, n_atoms))
    coefficients[:, 1] = discounts = np.where(terminated, 0, gamma)
    if is_uniform := is_uniform_support(atoms):
        spacing = (atoms[-1] - atoms[0]) / (n_atoms - 1)
        coefficients[:, 0] = (rewards + (discounts - 1) * atoms[0]) / spacing
        basis[1] = np.arange(n_atoms)
    else:
        coefficients[:, 0], basis[1] = rewards, atoms
    result = np.empty((sources.size, n_atoms))
    buffer = buffer or ProjectionBuffer(sources.size, n_atoms, n_atoms)
    for chunk in buffer.iterate_chunks():
        positions = np.matmul(coefficients[chunk], basis, out=buffer.positions)
        if is_uniform:
            positions.clip(0.0, n_atoms - 1.0, out=positions)
        else:
            positions[:] = compute_positions(positions, atoms)
        table.take(sources[chunk], axis=0, out=buffer.mass, mode="clip")
        if (chunk_terminated := terminated[chunk]).any():
            buffer.mass[chunk_terminated] = np.eye(1, n_atoms)
        buffer(result[chunk])
    return result


class PreparedBackup:
    """`compute_backup` for a fixed list of outcomes, precomputed as sparse matrices.

    Each distinct reward has a stencil, the (N, N) matrix of its backup. Sources are grouped into
    tiles, and a stencil is applied to a whole tile at once, which SciPy does twice as fast as
    source by source. If adjacent sources share too few rewards, each tile is one source.
    """

    def __init__(
        self, atoms: Floats, gamma: float, sources: Ints, rewards: Floats, terminated: Bools
    ) -> None:
        n_atoms, continuing = atoms.size, ~terminated
        tiling = _Tiling.from_outcomes(sources[continuing], rewards[continuing])
        self._tile_width, self._sources = tiling.width, tiling.sources
        stencils = _Stencils.from_targets(tiling.rewards[:, None] + gamma * atoms, atoms)

        # The backup of a terminated outcome is constant; those rows come last.
        terminal_rewards, terminal_indices = np.unique(rewards[terminated], return_inverse=True)
        n_continuing_rows = tiling.block_tiles.size * tiling.width
        self._results = np.empty((n_continuing_rows + terminal_rewards.size, n_atoms))
        self._results[n_continuing_rows:] = project(terminal_rewards[:, None], 1, atoms)
        self._result_rows = np.empty(sources.size, dtype=np.intp)
        self._result_rows[continuing] = tiling.result_rows
        self._result_rows[terminated] = n_continuing_rows + terminal_indices

        self._chunks: list[tuple[slice, Any, slice]] = []
        blocks_per_chunk = MATRIX_OUTPUT_ENTRIES // (tiling.width * n_atoms) + 1
        for start in range(0, tiling.block_tiles.size, blocks_per_chunk):
            blocks = slice(start, start + blocks_per_chunk)
            tiles = tiling.block_tiles[blocks]
            matrix = stencils.build_matrix(tiling.block_rewards[blocks], tiles - tiles[0])
            inputs = slice(tiles[0] * tiling.width, (tiles[-1] + 1) * tiling.width)
            outputs = slice(start * tiling.width, (start + tiles.size) * tiling.width)
            self._chunks.append((inputs, matrix, outputs))

    def __call__(
        self,
        table: Floats,
        *,
        source_rows: Ints | None = None,
        outcome_indices: Ints | None = None,
        out: Floats | None = None,
    ) -> Floats:
        """Back up the outcomes at `outcome_indices` (default: all), giving shape (n, N).

        Sources index ``table[source_rows]`` if that is given, else `table`. `out` may be `table`.
        """
        sources = self._sources if source_rows is None else source_rows.take(self._sources)
        n_atoms, width = table.shape[1], self._tile_width
        for inputs, matrix, outputs in self._chunks:
            mass, results = table.take(sources[inputs], axis=0), self._results[outputs]
            if width == 1:
                results.ravel()[:] = matrix @ mass.ravel()
            else:
                transposed = mass.reshape(-1, width, n_atoms).mT.copy().reshape(-1, width)
                results.reshape(-1, width, n_atoms)[:] = (
                    (matrix @ transposed).reshape(-1, n_atoms, width).mT
                )
        requested_rows = (
            self._result_rows
            if outcome_indices is None
            else self._result_rows.take(outcome_indices)
        )
        # In its default mode, `take` would copy through a buffer.
        return self._results.take(requested_rows, axis=0, out=out, mode="clip")

    @staticmethod
    def estimate_entry_count(sources: Ints, rewards: Floats, n_atoms: int) -> float:
        """Estimate the memory of the prepared backup of these outcomes, in float64 entries."""
        tiling = _Tiling.from_outcomes(sources, rewards)
        return (tiling.width + STENCIL_ROWS) * tiling.block_tiles.size * n_atoms


class _Tiling(NamedTuple):
    """Outcomes grouped into blocks. A block applies one reward to one tile of `width` sources."""

    width: int
    sources: Ints  # The distinct sources, padded to whole tiles.
    rewards: Floats  # The distinct rewards.
    block_tiles: Ints  # The tile index of each block.
    block_rewards: Ints  # The reward index of each block.
    result_rows: Ints  # For each outcome, block index * width + index within the tile.

    @classmethod
    def from_outcomes(cls, sources: Ints, rewards: Floats) -> Self:
        sources, source_indices = np.unique(sources, return_inverse=True)
        rewards, reward_indices = np.unique(rewards, return_inverse=True)
        n_tiles = max(1, math.ceil(sources.size / MAX_TILE_WIDTH))
        for width in (max(MIN_TILE_WIDTH, math.ceil(sources.size / n_tiles)), 1):
            keys = source_indices // width * rewards.size + reward_indices
            blocks, block_indices = np.unique(keys, return_inverse=True)
            if blocks.size * width <= MAX_TILE_OVERHEAD * keys.size:
                break
        padded_sources = np.resize(sources, -(-sources.size // width) * width)
        result_rows = block_indices * width + source_indices % width
        block_tiles, block_rewards = np.divmod(blocks, rewards.size)
        return cls(width, padded_sources, rewards, block_tiles, block_rewards, result_rows)


class _Stencils(NamedTuple):
    """For each of R rewards, the (N, N) matrix that projects r + γz: 2N entries in CSR order."""

    weights: Floats  # (R, 2N)
    columns: Ints  # (R, 2N)
    row_lengths: Ints  # (R, N)

    @classmethod
    def from_targets(cls, targets: Floats, atoms: Floats) -> Self:
        """Build the stencils from the target values r + γz, shape (R, N)."""
        lower_indices, upper_weights = locate_values(targets, atoms)
        rows = np.hstack([lower_indices, lower_indices + 1])
        order = np.argsort(rows, axis=1, kind="stable")
        weights = np.take_along_axis(np.hstack([1 - upper_weights, upper_weights]), order, axis=1)
        flat_rows = rows + atoms.size * np.arange(len(targets))[:, None]
        row_lengths = np.bincount(flat_rows.ravel(), minlength=targets.size).reshape(targets.shape)
        return cls(weights, order % atoms.size, row_lengths)

    def build_matrix(self, stencils: Ints, tiles: Ints) -> Any:
        """Return the matrix with stencil ``stencils[i]`` at block position (i, ``tiles[i]``)."""
        n_atoms = self.row_lengths.shape[1]
        columns = (self.columns[stencils] + n_atoms * tiles[:, None]).astype(np.int32)
        row_ends = np.append(0, self.row_lengths[stencils].cumsum()).astype(np.int32)
        shape = (stencils.size * n_atoms, (int(tiles[-1]) + 1) * n_atoms)
        return csr_array((self.weights[stencils].ravel(), columns.ravel(), row_ends), shape=shape)
