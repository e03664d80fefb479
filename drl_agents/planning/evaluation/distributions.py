"""The certified distribution of the return from one entry: exact where that is affordable."""

import math
from dataclasses import replace

import numpy as np

from drl_agents.numerics.lattice import find_lattice_unit
from drl_agents.numerics.progress import show_progress
from drl_agents.numerics.tolerances import BACKUP_ROUNDING
from drl_agents.planning.evaluation.certificate import Certificate, Component, ExactFacts
from drl_agents.planning.evaluation.enumeration import enumerate_returns
from drl_agents.planning.evaluation.fourier import Accuracy, AccuracyUnavailable, FourierSolver
from drl_agents.planning.evaluation.paths import Paths
from drl_agents.planning.evaluation.process import Entry, ReturnProcess
from drl_agents.planning.evaluation.scales import Summary, split_paths, summarise_paths
from drl_agents.planning.moments import compute_td_errors

# The 2-Wasserstein error, relative to the sd: by default, and the range that is aimed for.
DEFAULT_PRECISION, MIN_PRECISION, MAX_PRECISION = 0.01, 1e-100, 0.1
# A rare subset with less than this share of the variance is computed this many times coarser.
MINOR_SHARE, MINOR_FACTOR = 1 / 256, 3
MAX_LATTICE_STEPS = 2**36


class ToleranceTooSmall(ValueError):
    """A requested tolerance exceeds the size limit; the message names one that should not."""

    def __str__(self) -> str:
        tol, attainable_error = self.args
        return (
            f"tol={tol:g} exceeds the size limit; "
            f"use tol >= {2 * attainable_error:.2g} or monte_carlo"
        )


def compute_certificate(process: ReturnProcess, entry: Entry, tol: float | None) -> Certificate:
    """Return the distribution from `entry` with its bounds."""
    try:
        return _compute_certificate(process, entry, tol)
    except AccuracyUnavailable as limit:
        raise ToleranceTooSmall(tol, limit.factor * (tol or 0)) from None


def _compute_certificate(process: ReturnProcess, entry: Entry, tol: float | None) -> Certificate:
    facts = _compute_exact_facts(process, entry)
    if facts.variance == 0:
        if facts.has_exact_lattice:
            facts = facts._replace(mean=round(facts.mean / facts.unit) * facts.unit)
        return Certificate.combine(facts, [Component.from_moments(1, facts.mean, 0)])
    paths = Paths(process, entry)
    with show_progress("evaluate") as advance:
        component, step_count = enumerate_returns(paths, facts.variance, advance)
        components = [component]
        if step_count is not None:
            paths = replace(paths, min_length=step_count if component.atoms.size else 0)
            for subset in split_paths(paths):
                summary = summarise_paths(subset)
                if accuracy := _select_accuracy(subset, summary, facts, tol):
                    solver = FourierSolver(
                        subset, summary, component, facts.unit, accuracy, advance
                    )
                    components.append(solver.solve((facts.low, facts.high)))
                elif summary.mass:
                    components.append(Component.from_moments(*summary))
    return Certificate.combine(facts, components)


def _select_accuracy(
    paths: Paths, summary: Summary, facts: ExactFacts, tol: float | None
) -> Accuracy | None:
    """Return the accuracy that a subset needs, or None if one atom at its mean suffices.

    The subsets' mean squared distances from the overall mean sum to at most the variance, so a
    precision relative to those distances holds for the whole distribution.
    """
    mass, mean, variance = summary
    std, distance = math.sqrt(variance), math.hypot(math.sqrt(variance), mean - facts.mean)
    variance_share = mass * distance**2 / facts.variance
    if std <= BACKUP_ROUNDING * abs(mean) or variance_share <= 1e-20:
        return None
    precision = DEFAULT_PRECISION if tol is None else tol / math.sqrt(facts.variance)
    min_scale = max_scale = std
    if paths.min_exponent > -math.inf:
        min_scale, max_scale = max(std, distance / 16), distance
        precision *= MINOR_FACTOR if variance_share < MINOR_SHARE else 1
    precision = min(max(precision, MIN_PRECISION), MAX_PRECISION)
    return Accuracy(precision, min_scale, max_scale, tol is not None)


def _compute_exact_facts(process: ReturnProcess, entry: Entry) -> ExactFacts:
    chain, moments = entry.chain, process.get_moments(entry.step_count)
    td_errors = compute_td_errors(chain, moments.means, np.abs(moments.means))
    variances = td_errors**2 + chain.discounts**2 * moments.variances[chain.next_states]
    low, high = (
        chain.rewards + np.where(chain.terminated, 0, bound) * chain.gamma
        for bound in process.bounds
    )
    unit = None
    if process.gamma == 1:
        values = np.concatenate([chain.rewards, process.rewards, process.terminal_values])
        unit = find_lattice_unit(values, MAX_LATTICE_STEPS)
    return ExactFacts(
        mean=float(chain.back_up_values(moments.means)[0]),
        variance=float(chain.compute_expectations(variances)[0]),
        low=float(low.min()),
        high=float(high.max()),
        unit=unit or 0.0,
    )
