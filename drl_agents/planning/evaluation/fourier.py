"""Selection of the period, the frequencies and their tolerances for one subset of episodes."""

import math
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len

from drl_agents.numerics.parallel import split_range
from drl_agents.numerics.progress import ProgressCallback
from drl_agents.planning.evaluation.certificate import Component
from drl_agents.planning.evaluation.characteristic import (
    STEP_OVERHEAD,
    Samples,
    sample_characteristic_function,
)
from drl_agents.planning.evaluation.inversion import (
    FULL_DAMPING,
    Spectrum,
    Window,
    bound_truncation,
)
from drl_agents.planning.evaluation.paths import Paths
from drl_agents.planning.evaluation.scales import Summary
from drl_agents.planning.evaluation.sweep import FrequencySweep
from drl_agents.planning.evaluation.transfer import Frequencies
from drl_envs.arrays import Floats, Ints

# The first period, in standard deviations, and the number of frequencies that test a period.
INITIAL_PERIOD, PILOT_SIZE = 14, 64
MAX_DOUBLINGS, MAX_FREQUENCIES, MAX_LATTICE_SIZE = 16, 2**18, 2**22
# The squared error is the variance of the noise and of the grid, at most 7/6·σ², plus 8·W·excess.
NOISE_SHARE = 0.7
EXCESS_SHARE = (1 - 7 / 6 * NOISE_SHARE**2) / 8
# σ times the highest frequency, where the work limit prevents a finer resolution.
COARSE_CUTOFF = 4.0
# The work limit, in outcomes processed: a constant, plus a number of passes over all outcomes.
BASE_WORK, PASS_COUNT = 2**31, 2**12
# A required accuracy multiplies the limits by this.
REQUIRED_EFFORT = 16
# Exact inversion on a lattice is attempted up to this many lattice points times outcomes.
MAX_LATTICE_WORK = 2**27
LATTICE_TOLERANCE = 1e-14
# A forward pass takes about this many products per frequency and steps per unit of mean length, at
# best.
FORWARD_PRODUCTS, FORWARD_STEPS = 32, 32


class AccuracyUnavailable(Exception):
    """A required accuracy exceeds the size limit; an error `factor` times larger does not."""

    def __init__(self, factor: float) -> None:
        self.factor = factor


class Accuracy(NamedTuple):
    """The target of a 2-Wasserstein error of `precision` times a scale.

    The scale is `min_scale`, or up to `max_scale` if the tails are long. At the work limit the
    resolution is reduced, unless the target `is_required`.
    """

    precision: float
    min_scale: float
    max_scale: float
    is_required: bool


class FourierSolver:
    """Computes the distribution of `paths`, whose moments are in `summary`.

    `short_episodes` are those that its `min_length` excludes. If `unit` is not 0 it divides every
    return, and the result is exact where that is affordable.
    """

    def __init__(
        self,
        paths: Paths,
        summary: Summary,
        short_episodes: Component,
        unit: float,
        accuracy: Accuracy,
        advance: ProgressCallback,
    ) -> None:
        self._paths, self._summary, self._short_episodes = paths, summary, short_episodes
        self._unit, self._accuracy, self._advance = unit, accuracy, advance
        effort = REQUIRED_EFFORT if accuracy.is_required else 1
        self._remaining_work = effort * (BASE_WORK + PASS_COUNT * paths.outcome_count)
        self._max_lattice_size = min(
            MAX_LATTICE_SIZE, effort * MAX_LATTICE_WORK / (paths.outcome_count + 1)
        )
        noise = 0 if unit else accuracy.precision * accuracy.min_scale
        self._period = INITIAL_PERIOD * math.sqrt(summary.variance + noise**2)
        if unit:
            self._period = unit * math.ceil(max(2 * self._period / unit, 16))
        # The error is NaN for a frequency that has not been sampled.
        self._samples = Samples(np.zeros(0, np.complex128), np.zeros(0), np.zeros(0))
        self._sweep = self._select_sweep()

    def solve(self, bounds: tuple[float, float]) -> Component:
        """Return the distribution, which lies within `bounds`."""
        if not self._unit:
            self._check_count(self._count_frequencies(), MAX_FREQUENCIES)
        coarse = self._select_period()
        mass = self._summary.mass
        low, high = coarse.find_support(mass, 0 if self._unit else mass * self._excess_target / 16)
        if self._unit:
            size = next_fast_len(math.ceil((high - low) / self._unit) + 2, real=True)
            self._period, self._samples.errors[:] = size * self._unit, np.nan
            spectrum = self._sample_within_limit(0, size // 2)
            if spectrum.values.size == size // 2:
                return spectrum.invert_lattice(self._unit, low, coarse)
            return spectrum.invert(COARSE_CUTOFF / spectrum.frequencies[-1], bounds)
        count = PILOT_SIZE
        if high - low + 10 * self._error_target < self._period / 2:
            self._period, count = self._period / 2, count // 2
            self._samples = Samples._make(each[1::2] for each in self._samples)
        noise, required = NOISE_SHARE * self._error_target, self._count_frequencies()
        self._check_count(required, MAX_FREQUENCIES)
        spectrum = self._sample_within_limit(count, min(required, MAX_FREQUENCIES))
        if spectrum.values.size < required:
            noise = COARSE_CUTOFF / spectrum.frequencies[-1]
        return spectrum.invert(noise, bounds)

    def _sample_within_limit(self, count: int, required: int) -> Spectrum:
        """Extend the first `count` samples to `required`, or as far as the work limit allows."""
        spectrum, last_count = self._sample(count), count or PILOT_SIZE
        while count < required:
            # Higher frequencies decay faster, so the last ones overestimate the work of the next.
            work = self._samples.work[last_count * 3 // 4 : last_count].mean()
            affordable = max(int(self._remaining_work / work), PILOT_SIZE - count)
            if count > PILOT_SIZE and not self._unit and required > 4 * (count + affordable):
                self._check_count(required, count + affordable)
            if affordable < min(count / 8, required - count):
                break
            size = max(7 * count, PILOT_SIZE, 2**23 // (self._paths.outcome_count + 1))
            last_count = count = min(count + min(size, affordable), required)
            spectrum = self._sample(count)
        return spectrum

    @property
    def _error_target(self) -> float:
        scale = min(self._period / INITIAL_PERIOD, self._accuracy.max_scale)
        return self._accuracy.precision * max(scale, self._accuracy.min_scale)

    @property
    def _excess_target(self) -> float:
        """The error of the shortfall that is allowed, per unit of probability.

        Half is for aliasing, a quarter for the samples' errors, and an eighth for truncation.
        """
        target = self._error_target
        return EXCESS_SHARE * target * min(target, self._period / 1000) / self._period

    def _select_sweep(self) -> FrequencySweep | None:
        """Return a sweep if one applies, and should cost less than forward passes."""
        paths, process = self._paths, self._paths.process
        is_whole = (paths.min_exponent, paths.max_exponent) == (-math.inf, math.inf)
        if process.horizon or not 0 < process.gamma < 1 or not is_whole:
            return None
        if self._get_tolerance(0) < 2 * LATTICE_TOLERANCE:
            return None
        sweep = FrequencySweep(paths, self._get_tolerance)
        frequency = COARSE_CUTOFF / (NOISE_SHARE * self._error_target)
        product_count, step_count = sweep.estimate_cost(frequency)
        product_count -= FORWARD_PRODUCTS * frequency * self._period / (2 * math.pi)
        step_count -= FORWARD_STEPS * paths.mean_length
        return (
            sweep if product_count * paths.outcome_count + step_count * STEP_OVERHEAD < 0 else None
        )

    def _get_tolerance(self, frequency: float) -> float:
        index = max(1, frequency * self._period / (2 * math.pi))
        return min(float(self._compute_tolerances(np.array([index]))[0]), 0.01)

    def _select_period(self) -> Window:
        """Double the period until aliasing is negligible; return the coarse window."""
        for remaining in reversed(range(MAX_DOUBLINGS + 1)):
            if self._unit and self._period / self._unit > self._max_lattice_size:
                self._unit = 0
            window = self._sample(PILOT_SIZE).find_coarse_window()
            allowed = 0 if self._unit else self._summary.mass * self._excess_target / 2
            if window.shortfalls[0] <= max(allowed, window.error):
                break
            if not remaining or self._remaining_work <= 0:
                self._unit = 0
                break
            self._period *= 2
            gaps = np.full(self._samples.errors.size, np.nan)
            self._samples = Samples(
                *(np.column_stack([gaps, each]).ravel() for each in self._samples)
            )
        return window

    def _check_count(self, required: int, available: int) -> None:
        if self._accuracy.is_required and required > available:
            raise AccuracyUnavailable(required / available)

    def _count_frequencies(self) -> int:
        """Return the number of frequencies after which truncation is negligible."""
        noise, cutoff = NOISE_SHARE * self._error_target, math.pi
        while cutoff < FULL_DAMPING and bound_truncation(noise, cutoff) > self._excess_target / 8:
            cutoff += 0.1
        return math.ceil(cutoff / noise * self._period / (2 * math.pi))

    def _compute_tolerances(self, indices: Ints | Floats) -> Floats:
        """Divide the error budget among frequencies; low ones cost more, so they get more."""
        if self._unit:
            return np.full(indices.size, self._summary.mass * LATTICE_TOLERANCE)
        noise, frequencies = NOISE_SHARE * self._error_target, indices * (2 * np.pi / self._period)
        weights = 2 / (self._period * frequencies**2)
        weights *= np.exp(-(np.minimum(noise * frequencies, 4) ** 2) / 2)
        shares = 1 / ((indices + 8) * math.log(2 + self._period / noise / 4))
        tolerances: Floats = self._summary.mass * self._excess_target / 4 * shares / weights
        return np.maximum(tolerances, self._summary.mass * LATTICE_TOLERANCE)

    def _sample(self, count: int) -> Spectrum:
        """Return the first `count` samples, computing those that are missing."""
        padding = np.full(max(0, count - self._samples.errors.size), np.nan)
        self._samples = Samples(*(np.append(each, padding) for each in self._samples))
        values, errors, work = self._samples
        if (missing := np.flatnonzero(np.isnan(errors[:count]))).size:
            samples = self._compute_samples(Frequencies(self._period, missing + 1, self._unit))
            values[missing], errors[missing], work[missing] = samples
            self._remaining_work -= int(samples.work.sum())
        return Spectrum(self._summary, self._period, values[:count], errors[:count])

    def _compute_samples(self, frequencies: Frequencies) -> Samples:
        if self._sweep is None:
            tolerances = self._compute_tolerances(frequencies.indices)
            return sample_characteristic_function(
                self._paths, frequencies, tolerances, self._advance
            )
        samples = self._sweep.sample(frequencies.values, self._advance)
        atoms, masses, *_ = self._short_episodes
        for chunk in split_range(atoms.size, max(1, 2**18 // frequencies.indices.size)):
            samples.values[:] -= masses[chunk] @ frequencies.compute_phases(atoms[chunk])
        return samples
