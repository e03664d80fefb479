"""The characteristic function of a discounted return without a horizon, by one sweep.

φ_s(t) = Σ p·exp(i·t·r)·φ_s'(γt). On frequencies in geometric progression with ratio γ^(-1/m), each
is therefore one sparse product with the one m before it, for all states at once. The sweep starts
from Taylor polynomials near 0, and doubles m by interpolation whenever the spacing gets too wide.
A product never increases the largest error over states, and interpolation's error is bounded by a
central moment.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from drl_agents.numerics.fourier import Complexes, build_stencils, compute_phases
from drl_agents.numerics.progress import ProgressCallback
from drl_agents.planning.evaluation.characteristic import Samples
from drl_agents.planning.evaluation.paths import Paths
from drl_agents.planning.evaluation.process import TAYLOR_ORDER as ORDER
from drl_agents.planning.evaluation.transfer import Transfer
from drl_envs.arrays import Floats

# The largest step in log t, and for it, bounds on Lagrange interpolation in the central interval:
# on the sum of the weights' magnitudes, and on the node polynomial relative to spacing^ORDER.
MAX_LOG_STEP, MAX_WEIGHT_SUM = 0.02, 2.0
MAX_NODE_POLYNOMIAL = 1.2 * math.prod(k + 0.5 for k in range(ORDER // 2)) ** 2
# The share of a frequency's tolerance that one expansion or interpolation may use.
ERROR_SHARE = 1 / 16
MAX_ENTRIES = 2**24


class FrequencySweep:
    """Samples φ of all episodes from the entry of `paths`, in increasing order of frequency.

    `get_tolerance` maps a frequency to the error that is allowed at it, and does not decrease.
    """

    def __init__(self, paths: Paths, get_tolerance: Callable[[float], float]) -> None:
        process, states, entry = paths.process, paths.reachable_states, paths.entry.chain
        moments, self._get_tolerance = process.get_moments(1), get_tolerance
        self._scale, terms = moments.taylor_terms
        self._terms, self._means = terms[:, states], moments.means[states]
        self._transfer = paths.full_transfer
        self._entry = Transfer(entry, np.zeros(1, np.intp), np.ones(1, dtype=bool), states)
        self._entry_gamma, self._log_ratio = entry.gamma, -math.log(process.gamma)
        self._can_terminate = any(
            (each.target == states.size).any() for each in (self._transfer, self._entry)
        )
        # E|Z - E Z|^ORDER / ORDER! is at most radius^ORDER; for the entry, by Minkowski.
        radii = self._scale * terms[-1] ** (1 / ORDER)
        returns = entry.compute_returns(moments.means)
        self._entry_mean = float(entry.probabilities @ returns)
        spreads = np.abs(returns - self._entry_mean) / math.factorial(ORDER) ** (1 / ORDER)
        spreads = (spreads + entry.discounts * radii[entry.next_states]) / self._scale
        entry_radius = self._scale * (entry.probabilities @ spreads**ORDER) ** (1 / ORDER)
        self._radius = max(float(radii[states].max()), float(entry_radius) / entry.gamma)

        # The state: the last m + ORDER frequencies, φ at them (states, frequencies), and its error.
        self._stride = math.ceil(self._log_ratio / MAX_LOG_STEP)
        self._first_frequency = (ERROR_SHARE * get_tolerance(0)) ** (1 / ORDER) / self._radius
        self._frequencies, self._table = np.zeros(0), np.zeros((states.size, 0), np.complex128)
        self._error = (self._first_frequency * self._radius) ** ORDER
        self._nodes: list[tuple[Floats, Complexes, Floats]] = []
        self._tail_bound: float | None = None

    def estimate_cost(self, frequency: float) -> tuple[float, float]:
        """Return the products and the steps up to `frequency`; ∞ if the table would be too big."""
        spacing = self._compute_max_spacing(frequency)
        step_count = max(0, math.log(frequency / self._first_frequency)) / self._log_ratio
        if 2 * self._log_ratio * frequency / spacing * self._means.size > MAX_ENTRIES:
            return math.inf, math.inf
        return step_count * self._stride + 2 * frequency / spacing, step_count

    def sample(self, frequencies: Floats, advance: ProgressCallback) -> Samples:
        """Return φ at the increasing `frequencies`."""
        points, product_count = frequencies * self._entry_gamma, 0
        if not self._nodes:
            exponents = np.arange(1 - self._stride - ORDER, 1) * self._log_step
            self._frequencies = self._first_frequency * np.exp(exponents)
            self._table = self._expand_moments(self._frequencies)
            self._record_nodes(self._frequencies.size)
        while self._tail_bound is None and self._frequencies[-1] < points[-1] * math.exp(
            ORDER * self._log_step
        ):
            product_count += self._extend_table()
            advance(1)
        nodes, node_values, node_errors = map(np.concatenate, zip(*self._nodes, strict=True))
        values, errors = np.zeros(points.size, np.complex128), np.zeros(points.size)
        is_low, is_high = points <= nodes[ORDER // 2], points > nodes[-ORDER // 2]
        is_inner = ~is_low & ~is_high
        values[is_low] = self._mix_entry(self._expand_moments(points[is_low]), points[is_low])
        errors[is_low], errors[is_high] = (points[is_low] * self._radius) ** ORDER, self._tail_bound
        radius = self._radius
        indices, weights, remainders = build_stencils(
            nodes * radius, points[is_inner] * radius, ORDER
        )
        values[is_inner] = (node_values[indices] * weights).sum(axis=1)
        errors[is_inner] = (node_errors[indices] * np.abs(weights)).sum(axis=1) + remainders
        work = np.full(points.size, (1 + product_count * self._transfer.size) / points.size)
        return Samples(values * compute_phases(frequencies * self._entry_mean), errors, work)

    @property
    def _log_step(self) -> float:
        return self._log_ratio / self._stride

    def _compute_max_spacing(self, frequency: float) -> float:
        error = ERROR_SHARE * self._get_tolerance(frequency / self._entry_gamma)
        return float((error / MAX_NODE_POLYNOMIAL) ** (1 / ORDER) / self._radius)

    def _expand_moments(self, frequencies: Floats) -> Complexes:
        powers = np.vander(1j * self._scale * frequencies, ORDER, increasing=True)
        values: Complexes = self._terms[:-1].T @ powers.T
        return values * compute_phases(np.outer(self._means, frequencies))

    def _mix_entry(self, table: Complexes, frequencies: Floats) -> Complexes:
        """Return φ of the entry's return less its mean, from the states' φ at `frequencies`."""
        frequencies = frequencies / self._entry_gamma
        values = self._entry.back_up_transforms(table, frequencies)[0]
        return np.asarray(values * compute_phases(-self._entry_mean * frequencies))

    def _record_nodes(self, count: int) -> None:
        frequencies = self._frequencies[-count:]
        values = self._mix_entry(self._table[:, -count:], frequencies)
        self._nodes.append((frequencies, values, np.full(count, self._error)))

    def _extend_table(self) -> int:
        """Compute the next frequencies; return their number."""
        top = float(self._frequencies[-1])
        if top * self._log_step > self._compute_max_spacing(top) and self._has_full_table:
            self._halve_spacing()
        # The spacing grows by at most a fifth before it is tested again.
        stride, count = self._stride, min(max(self._stride, 2 * ORDER), int(0.2 / self._log_step))
        size = self._frequencies.size
        exponents = np.arange(1, count + 1) * self._log_step
        frequencies = np.append(self._frequencies, self._frequencies[-1] * np.exp(exponents))
        table = np.empty((self._means.size, size + count), np.complex128, order="F")
        table[:, :size] = self._table
        width = min(stride, self._transfer.batch_width)
        for first in range(size, size + count, width):
            last = min(first + width, size + count)
            table[:, first:last] = self._transfer.back_up_transforms(
                table[:, first - stride : last - stride], frequencies[first:last]
            )
        self._frequencies, self._table = frequencies, table
        self._record_nodes(count)
        self._frequencies, self._table = frequencies[-stride - ORDER :], table[:, -stride - ORDER :]
        if not self._can_terminate and self._has_full_table:
            self._test_tail()
        return count

    @property
    def _has_full_table(self) -> bool:
        return self._frequencies.size == self._stride + ORDER

    def _halve_spacing(self) -> None:
        """Interpolate between the table's frequencies, except the outer ones, which are dropped."""
        old, margin, radius = self._frequencies, ORDER // 2 - 1, self._radius
        self._stride *= 2
        new = old[margin] * np.exp(np.arange(self._stride + 3) * self._log_step)
        indices, weights, remainders = build_stencils(old * radius, new * radius, ORDER)
        matrix = csr_array(
            (weights.ravel(), indices.ravel(), np.arange(new.size + 1) * ORDER),
            (new.size, old.size),
        )
        centred = self._table * compute_phases(np.outer(-self._means, old))
        self._table = np.asarray(matrix @ centred.T).T * compute_phases(np.outer(self._means, new))
        self._frequencies = new
        self._error = self._error * np.abs(weights).sum(axis=1).max() + remainders.max()
        nodes, values, errors = map(np.concatenate, zip(*self._nodes, strict=True))
        self._nodes = [(nodes[:-margin], values[:-margin], errors[:-margin])]

    def _test_tail(self) -> None:
        """Stop if |φ| is small over a whole period: without termination it then stays small."""
        top = float(self._frequencies[-1])
        bound = MAX_WEIGHT_SUM * (np.abs(self._table).max() + self._error)
        bound += MAX_NODE_POLYNOMIAL * (top * self._log_step * self._radius) ** ORDER
        if bound <= self._get_tolerance(top / self._entry_gamma):
            self._tail_bound = float(bound)
