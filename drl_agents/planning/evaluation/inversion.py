"""Certified inversion of a characteristic function that is sampled at multiples of 2π/W.

For |x| ≤ W, |x| = x²/W + W/6 - (W/π²) Σ cos(2πjx/W)/j², and beyond that the right side is larger.
So the samples and two moments give an upper bound G(b) on the shortfall L(b) = E(b - Z)⁺. On a
window [a, a + W] the excess G - L, which is aliasing, is at most G(a).

Normal noise of sd σ, added to Z, truncates the series. It can only increase L, and by at most σ²
times the density of the sum.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len
from scipy.optimize import isotonic_regression

from drl_agents.numerics.fourier import Complexes
from drl_agents.planning.evaluation.certificate import Component
from drl_agents.planning.evaluation.scales import Summary
from drl_envs.arrays import Floats

# With this multiple of σ² times the density subtracted, the lower bound on L also holds between
# grid points that are at most σ apart.
DENSITY_FACTOR = 4 / 3
# σ times the highest frequency at which the truncation error is below rounding error.
FULL_DAMPING = 8.0


class Window(NamedTuple):
    """A grid over one period, relative to the mean; G and the density on it; the error of G."""

    grid: Floats
    shortfalls: Floats
    densities: Floats
    error: float

    def find_support(self, mass: float, tolerance: float) -> tuple[float, float]:
        """Return an interval outside which each tail's shortfall is within error or `tolerance`."""
        threshold = max(self.shortfalls[0], 0) + max(self.error, tolerance)
        first = int(np.argmax(self.shortfalls > threshold))
        last = (
            self.grid.size
            - 1
            - int(np.argmax((self.shortfalls - mass * self.grid > threshold)[::-1]))
        )
        return float(self.grid[max(first - 1, 0)]), float(
            self.grid[min(last + 1, self.grid.size - 1)]
        )


@dataclass(frozen=True)
class Spectrum:
    """Samples of a subset's characteristic function at 2πj/`period` for j from 1, with errors."""

    summary: Summary
    period: float
    values: Complexes
    errors: Floats

    @property
    def frequencies(self) -> Floats:
        return np.arange(1, self.values.size + 1) * (2 * math.pi / self.period)

    @property
    def rounding_error(self) -> float:
        """The error of G that rounding causes, in the rewards' phases and in the sums."""
        return self.summary.mass * (2.0**-49 * abs(self.summary.mean) + 2.0**-46 * self.period)

    def find_window(self, noise: float) -> Window:
        """Return the window with the least aliasing, for Z plus normal noise with this sd."""
        (mass, mean, variance), period, frequencies = self.summary, self.period, self.frequencies
        size = next_fast_len(max(2 * frequencies.size + 2, math.ceil(period / noise)), real=True)
        damping = np.exp(-((noise * frequencies) ** 2) / 2)
        coefficients = (self.values * damping * np.exp(-1j * mean * frequencies)).conj()
        weights = 2 / (period * frequencies**2)
        series = np.fft.irfft(np.append(0, coefficients * weights), size) * (size / 2)
        densities = np.fft.irfft(np.append(mass, coefficients), size) * (size / period)
        indices = np.arange(-size, size + 1)
        grid = indices * (period / size)
        polynomial = period / 12 + (variance + noise**2 + grid**2) / (2 * period) + grid / 2
        shortfalls = mass * polynomial - series.take(indices, mode="wrap")
        start = int(shortfalls[: size + 1].argmin())
        span = slice(start, start + size + 1)
        error = (self.errors * damping) @ weights + self.rounding_error
        error += mass * bound_truncation(noise, noise * frequencies[-1])
        densities = densities.take(indices[span], mode="wrap")
        return Window(grid[span], shortfalls[span], densities, float(error))

    def find_coarse_window(self) -> Window:
        """Return the window for the least noise that makes truncation negligible."""
        return self.find_window(FULL_DAMPING / self.frequencies[-1])

    def invert(self, noise: float, bounds: tuple[float, float]) -> Component:
        """Return the distribution of Z plus normal noise, contracted to lie within `bounds`."""
        (mass, mean, variance), frequencies = self.summary, self.frequencies
        grid, shortfalls, densities, error = self.find_window(noise)
        aliasing = max(float(shortfalls[0]), 0)
        excess, cutoff = aliasing + error, noise * frequencies[-1]
        density_error = self.errors @ np.exp(-((noise * frequencies) ** 2) / 2) * 2 / self.period
        density_error += mass * math.exp(-(cutoff**2) / 2) / (math.pi * cutoff * noise)
        lower = shortfalls - DENSITY_FACTOR * noise**2 * (densities + density_error)
        lower -= error + excess

        # The greatest convex minorant is the shortfall function of a distribution.
        low, high = max(bounds[0] - mean, grid[0]), min(bounds[1] - mean, grid[-1])
        margin = (grid[1] - grid[0]) / 1000
        low, high = min(low, -margin), max(high, margin)
        is_inside = (low + margin < grid) & (grid < high - margin)
        atoms = np.concatenate([[low], grid[is_inside], [high]])
        values = np.maximum(shortfalls[is_inside] - aliasing, mass * grid[is_inside].clip(0))
        widths = np.diff(atoms)
        slopes = np.diff(values, prepend=0, append=mass * high) / widths
        cdf = isotonic_regression(slopes, weights=widths).x.clip(0, mass)
        masses = np.diff(cdf, prepend=0, append=mass)
        deficits = np.append(0, np.cumsum(cdf * widths)) - np.interp(atoms, grid, lower)
        squared_error = masses @ atoms**2 - mass * variance + 8 * self.period * excess
        return Component(mean + atoms, masses, deficits.clip(0), excess, max(squared_error, 0))

    def invert_lattice(self, unit: float, low: float, coarse: Window) -> Component:
        """Return the distribution on multiples of `unit`, from all its discrete Fourier samples.

        The period starts at `low` from the mean, and contains the support of `coarse`.
        """
        (mass, mean, _), size = self.summary, round(self.period / unit)
        multiples = math.ceil((mean + low) / unit) + np.arange(size)
        coefficients = np.append(mass, self.values[: size // 2].conj())
        masses = np.fft.irfft(coefficients, size).take(multiples, mode="wrap")
        # Rounding error must not pass for a return that can occur.
        is_possible = masses > max(-4 * masses.min(), 2.0**-54 * mass)
        atoms = multiples * unit
        image_count = 2 * (1 + np.ptp(coarse.grid) / self.period)
        slack = 2 * image_count * (abs(coarse.shortfalls[0]) + 2 * coarse.error)
        slack += abs(masses @ (atoms - mean))
        slack += self.period * (2 * np.abs(masses[~is_possible]).sum() + self.errors.max())
        atoms, masses = atoms[is_possible], masses[is_possible]
        return Component(atoms, masses, np.full(atoms.size, slack), slack, 0)


def bound_truncation(noise: float, cutoff: float) -> float:
    """Bound the terms of G above the frequency `cutoff` / `noise`, per unit of probability."""
    return noise * math.exp(-(cutoff**2) / 2) / (math.pi * cutoff**3)
