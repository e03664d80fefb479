"""Derivatives of a return's tail with respect to a model's outcome probabilities.

A function g is expanded in a Fourier series, so E g(Z) is a weighted sum of the characteristic
function φ. With TD errors δ, the centred return of a state satisfies

    φ_j(s, t) = Σ p exp(i t γ^j δ) φ_{j+1}(s', t)

at step j. One backward pass gives φ, and one forward pass gives the derivative with respect to
every outcome. After the last step of the passes, the remaining return is taken to be normal.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from drl_agents.estimation.sensitivity import PolicyModel, Sensitivities
from drl_agents.estimation.statistics import RiskStatistics
from drl_envs.arrays import Bools, Floats, Ints

# The passes stop when this fraction of the variance remains, or at the limit on work.
RESIDUAL_VARIANCE_FRACTION = 0.01
# The limit on steps × outcomes, and the cost of a step's NumPy calls in outcomes.
MAX_OUTCOME_STEPS, STEP_OVERHEAD = 2**19, 2**8
# Beyond the minimum, frequencies are added while steps × outcomes × frequencies is in the limit.
MIN_FREQUENCIES, MAX_FREQUENCIES, MAX_OPERATIONS = 24, 2**12, 2**21
# g is smoothed by a normal kernel. Its target width is this fraction of the local spread, and the
# series ends at this multiple of 1 / width.
KERNEL_FRACTION, FREQUENCY_CUTOFF = 1 / 16, 3.0
# The probability that may lie beyond each end of the series' period.
ALIASED_MASS = 1e-6

type Complexes = NDArray[np.complex64]


class _Step(NamedTuple):
    """The `outcomes` of a range of states, and the matrices that sum them by state.

    `sources` and `successors` count from the start of their ranges; -1 is termination.
    """

    outcomes: Ints
    sources: Ints
    successors: Ints
    backward_matrix: Any
    forward_matrix: Any
    next_range: tuple[int, int]


def differentiate_statistics(
    model: PolicyModel, statistics: RiskStatistics, candidates: Bools | None = None
) -> Sensitivities:
    """Return the derivatives of the three expectations of `statistics`.

    Those of the tail are computed for the policy's pairs and the `candidates` (S, A).
    """
    mean = model.differentiate_mean()
    if not statistics.local_spread:
        return Sensitivities(*(np.vstack((each, 0 * each, 0 * each)) for each in mean))
    is_needed = model.policy > 0 if candidates is None else (model.policy > 0) | candidates
    tail = _differentiate_tail(model, statistics, is_needed)
    return Sensitivities(*(np.vstack(both) for both in zip(mean, tail, strict=True)))


def _differentiate_tail(
    model: PolicyModel, statistics: RiskStatistics, is_needed: Bools
) -> Sensitivities:
    starts = np.flatnonzero(model.initial_distribution)
    first_states = slice(int(starts[0]), int(starts[-1]) + 1)
    steps = _plan_steps(model, is_needed, first_states)
    work = sum(step.outcomes.size for step in steps)
    frequencies, coefficients = _expand_functions(statistics, model.mean, MAX_OPERATIONS // work)
    slopes = coefficients * 1j * frequencies[:, None]
    # Scaling keeps the coefficients within the range of single precision.
    scales = np.array([1, 1 / frequencies[0]])
    unit_coefficients = (coefficients / scales).astype(np.complex64)
    gamma, n_states = model.pairs.gamma, len(model.policy)

    def compute_phases(step_index: int) -> Complexes:
        td_errors = model.td_errors[steps[step_index].outcomes]
        return _exponentiate(gamma**step_index * td_errors, frequencies)

    last_states, last_discount = slice(*steps[-1].next_range), gamma ** len(steps)
    remaining_variances = last_discount**2 * model.variances[last_states]
    normal = np.exp(-np.outer(remaining_variances, frequencies**2) / 2).astype(np.complex64)
    # Each table has one more row, of ones, for termination.
    ones = np.ones((1, frequencies.size), np.complex64)
    tables = [np.vstack((normal, ones))]
    for index, step in reversed(list(enumerate(steps))):
        terms = compute_phases(index) * tables[-1][step.successors]
        tables.append(np.vstack((_sum_rows(step.backward_matrix, terms), ones)))
    tables.reverse()

    outcomes, (rewards, initial) = np.zeros((2, model.td_errors.size)), np.zeros((2, 2, n_states))
    forward = _exponentiate(model.values[first_states] - model.mean, frequencies)
    initial[:, first_states] = ((forward * tables[0][:-1]) @ coefficients).real.T
    forward *= model.initial_distribution[first_states, None].astype(np.float32)
    states = first_states
    for index, step in enumerate(steps):
        rewards[:, states] += gamma**index * ((forward * tables[index][:-1]) @ slopes).real.T
        terms = forward[step.sources] * compute_phases(index)
        forward, states = _sum_rows(step.forward_matrix, terms), slice(*step.next_range)
        terms *= tables[index + 1][step.successors]
        outcomes[:, step.outcomes] += (terms @ unit_coefficients).real.T * scales[:, None]

    mean_weights, variance_weights = np.zeros((2, 2, n_states))
    curvatures = -coefficients * frequencies[:, None] ** 2 / 2
    mean_weights[:, last_states] = last_discount * ((forward * normal) @ slopes).real.T
    variance_weights[:, last_states] = last_discount**2 * ((forward * normal) @ curvatures).real.T
    later_outcomes, later_rewards = model.differentiate_moments(mean_weights, variance_weights)
    initial -= (initial @ model.initial_distribution)[:, None]
    return Sensitivities(outcomes + later_outcomes, rewards + later_rewards, initial)


def _plan_steps(model: PolicyModel, is_needed: Bools, first_states: slice) -> list[_Step]:
    """Return the steps of the passes. Each covers only the range of states that it can be in."""
    pairs = model.pairs
    needed = np.flatnonzero(is_needed.ravel()[pairs.sources])
    needed_states = model.outcome_states[needed]

    @cache
    def build_step(start: int, stop: int) -> _Step:
        outcomes = needed[slice(*needed_states.searchsorted([start, stop]))]
        continues, next_states = ~pairs.terminated[outcomes], pairs.next_states[outcomes]
        reached = next_states[continues] if continues.any() else next_states[:1]
        low, high = int(reached.min()), int(reached.max()) + 1
        sources = model.outcome_states[outcomes] - start
        successors = np.where(continues, next_states - low, -1)
        weights = model.outcome_weights[outcomes].astype(np.float32)
        columns = np.arange(outcomes.size)
        backward = csr_array((weights, (sources, columns)), shape=(stop - start, columns.size))
        forward = csr_array(
            (weights * continues, (successors.clip(0), columns)), shape=(high - low, columns.size)
        )
        return _Step(outcomes, sources, successors, backward, forward, (low, high))

    steps, state_range, work = [], (int(first_states.start), int(first_states.stop)), 0
    weights = model.initial_distribution
    while work < MAX_OUTCOME_STEPS:
        steps.append(build_step(*state_range))
        state_range = steps[-1].next_range
        work += steps[-1].outcomes.size + STEP_OVERHEAD
        # `weights` is the distribution of the state, times γ^2j.
        previous, weights = weights, np.zeros(weights.size)
        start = model.outcome_states[steps[-1].outcomes[0]]
        flows = previous[start + steps[-1].sources] * pairs.gamma**2
        weights[slice(*state_range)] = steps[-1].forward_matrix @ flows
        remaining = weights[slice(*state_range)] @ model.variances[slice(*state_range)]
        if remaining <= RESIDUAL_VARIANCE_FRACTION * model.variance:
            break
    return steps


def _expand_functions(
    statistics: RiskStatistics, mean: float, max_frequencies: int
) -> tuple[Floats, NDArray[np.complex128]]:
    """Return t (K,) and c (K, 2) with g(mean + x) ≈ constant + Re Σ c exp(i t x)."""
    distribution = statistics.distribution
    low, high = map(distribution.value_at_risk, (ALIASED_MASS, 1 - ALIASED_MASS))
    spread = statistics.local_spread
    low, high = min(low, statistics.threshold - spread), max(high, statistics.threshold + spread)
    # A margin of four kernel widths at each end separates the returns from the wrap-around.
    widths_per_frequency = 2 * np.pi / FREQUENCY_CUTOFF
    target_count = ((high - low) / (KERNEL_FRACTION * spread) + 8) / widths_per_frequency
    count = max(MIN_FREQUENCIES, int(min(target_count, max_frequencies, MAX_FREQUENCIES)))
    width = (high - low) / (count * widths_per_frequency - 8)
    period, point_count = high - low + 8 * width, 32 * count
    points = low - 4 * width + period * (np.arange(point_count) + 0.5) / point_count
    frequencies = 2 * np.pi / period * np.arange(1, count + 1)
    spectrum = np.fft.rfft(statistics.evaluate_functions(points)[1:])[:, 1 : count + 1]
    spectrum *= np.exp(-1j * frequencies * (points[0] - mean) - (frequencies * width) ** 2 / 2)
    return frequencies, 2 / point_count * spectrum.T


def _exponentiate(values: Floats, frequencies: Floats) -> Complexes:
    """Return exp(i · value · frequency). The frequencies are the multiples of the first."""
    phases = np.empty((frequencies.size, values.size), np.complex64)
    phases[0] = np.exp(1j * frequencies[0] * values)
    # Products cost far less than exponentials, and each pass doubles the number of known powers.
    count = 1
    while count < len(phases):
        powers = phases[count : 2 * count]
        np.multiply(phases[: len(powers)], phases[count - 1], out=powers)
        count *= 2
    return np.ascontiguousarray(phases.T)


def _sum_rows(matrix: Any, terms: Complexes) -> Complexes:
    """Return ``matrix @ terms`` for a real sparse `matrix`, without complex multiplications."""
    return np.asarray(matrix @ terms.view(np.float32)).view(np.complex64)
