"""The characteristic function φ(t) = E exp(i·t·Z) of a subset of episodes, with error bounds.

The vector u(node) = E[exp(i·t·(return so far)); node] is propagated forwards, and φ collects what
terminates. The rest of φ is Σ u(s)·φ_s(γᵏt). A frequency is finished once that sum is known to
its tolerance: it is at most Σ|u|, and near γᵏt = 0 the moments give φ_s by Taylor's theorem.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csc_array, eye_array
from scipy.sparse.linalg import gcrotmk, splu

from drl_agents.numerics.fourier import Complexes
from drl_agents.numerics.parallel import split_range
from drl_agents.numerics.progress import ProgressCallback
from drl_agents.planning.evaluation.paths import Paths
from drl_agents.planning.evaluation.process import Moments
from drl_agents.planning.evaluation.transfer import Frequencies
from drl_envs.arrays import Floats, Ints

MAX_STEPS = 2**18
# The overhead of a step equals the work of this many outcomes.
STEP_OVERHEAD = 2**14
MAX_DENSE_NODES = 96


class Samples(NamedTuple):
    """Estimates of φ, bounds on their errors, and the number of outcomes that each processed."""

    values: Complexes
    errors: Floats
    work: Floats


def sample_characteristic_function(
    paths: Paths, frequencies: Frequencies, tolerances: Floats, advance: ProgressCallback
) -> Samples:
    """Return φ at `frequencies`, each within its tolerance unless that takes over MAX_STEPS."""
    batches = [
        _sample_batch(paths, frequencies.select(batch), tolerances[batch], advance)
        for batch in split_range(tolerances.size, paths.full_transfer.batch_width)
    ]
    return Samples(*map(np.concatenate, zip(*batches, strict=True)))


def _sample_batch(
    paths: Paths, frequencies: Frequencies, tolerances: Floats, advance: ProgressCallback
) -> Samples:
    size, process = tolerances.size, paths.process
    values, errors, work = np.zeros(size, np.complex128), np.zeros(size), np.zeros(size)
    columns, transforms, total_work = np.arange(size), np.ones((1, size), np.complex128), 0
    can_solve = process.gamma == 1 and process.horizon is None
    for index, (step, transfer, _) in enumerate(paths.iterate_stages()):
        transforms = transfer.move_transforms(transforms, step.discount, frequencies)
        if index >= paths.min_length:
            values[columns] += transforms[-1]
        transforms, nodes = transforms[:-1], transfer.targets
        total_work += transfer.size
        advance(1)
        if not step.is_checkpoint or (index < paths.min_length and not step.is_last):
            continue
        # Switch to a linear solve once the steps have cost a fraction of it.
        step_work = total_work + index * STEP_OVERHEAD / columns.size
        if can_solve and step.moments is not None and 4 * step_work > _estimate_solve_work(paths):
            rest = _solve_remainders(paths, nodes, transforms, frequencies, advance)
            values[columns] += rest.values
            errors[columns], work[columns] = rest.errors, total_work + rest.work
            return Samples(values, errors, work)

        magnitudes = np.abs(transforms)
        bounds = magnitudes.sum(axis=0)
        is_capped = index >= MAX_STEPS and process.horizon is None
        if step.moments is not None:
            states = nodes[nodes < step.moments.means.size]
            scaled = frequencies.values * step.next_discount
            remainders = _bound_remainders(step.moments, states, magnitudes[: states.size], scaled)
            is_expanded = (remainders <= np.minimum(bounds, tolerances)) | is_capped
            if is_expanded.any():
                estimates = _expand_moments(step.moments, states, scaled[is_expanded])
                if is_capped:
                    estimates = _approximate_as_normal(step.moments, states, scaled)
                    remainders = 2 * bounds
                # Only at the horizon are the means on the lattice.
                selected = frequencies.select(is_expanded)
                selected = selected if step.is_last else selected._replace(unit=0)
                estimates *= selected.compute_phases(
                    step.next_discount * step.moments.means[states]
                )
                estimates *= transforms[: states.size, is_expanded]
                values[columns[is_expanded]] += estimates.sum(axis=0)
                bounds[is_expanded] = remainders[is_expanded]
        is_live = (bounds > tolerances) & (not is_capped)
        errors[columns], work[columns] = bounds, total_work
        if not is_live.any():
            return Samples(values, errors, work)
        if not is_live.all():
            columns, tolerances = columns[is_live], tolerances[is_live]
            transforms = transforms.compress(is_live, axis=1)
            frequencies = frequencies.select(is_live)
    errors[columns], work[columns] = 0, total_work
    return Samples(values, errors, work)


def _bound_remainders(
    moments: Moments, states: Ints, magnitudes: Floats, frequencies: Floats
) -> Floats:
    """Bound Σ |u(s)|·|φ_s(t) - its Taylor polynomial of order n - 1| by the nth moments."""
    scale, terms = moments.taylor_terms
    powers = np.minimum(scale * frequencies, 1e24) ** (len(terms) - 1)
    bounds: Floats = terms[-1, states] @ magnitudes * powers
    return np.where(scale * frequencies < 1e24, bounds, np.inf) if len(terms) > 3 else bounds


def _expand_moments(moments: Moments, states: Ints, frequencies: Floats) -> Complexes:
    """Return the Taylor polynomials of E exp(i·t·(Z - E Z)), (states, frequencies)."""
    scale, terms = moments.taylor_terms
    powers = np.vander(1j * scale * frequencies, len(terms) - 1, increasing=True)
    polynomials: Complexes = terms[:-1, states].T @ powers.T
    return polynomials


def _approximate_as_normal(moments: Moments, states: Ints, frequencies: Floats) -> Complexes:
    return np.exp(-np.outer(moments.variances[states], frequencies**2) / 2).astype(np.complex128)


def _solve_remainders(
    paths: Paths,
    nodes: Ints,
    transforms: Complexes,
    frequencies: Frequencies,
    advance: ProgressCallback,
) -> Samples:
    """Sum all later steps at γ = 1, as x = u + Mx. The residual is the u that remains."""
    chain, states = paths.process.chain, paths.reachable_states
    n, size = states.size, frequencies.indices.size
    transfer = paths.full_transfer
    sources = np.zeros((n, size), np.complex128)
    sources[states.searchsorted(nodes[nodes < chain.n_rows])] = transforms[nodes < chain.n_rows]
    is_inner = transfer.target < n
    rows, columns = transfer.target[is_inner], transfer.source[is_inner]
    probabilities, rewards = transfer.probabilities[is_inner], transfer.rewards[is_inner]
    solve: Any = _solve_dense
    if n > MAX_DENSE_NODES:
        solve = partial(_solve_sparse, use_elimination=paths.has_low_fill)
    sums = np.empty_like(sources)
    for chunk in split_range(size, max(1, 2**18 // (n * n + rows.size))):
        entries = probabilities[:, None] * frequencies.select(chunk).compute_phases(rewards)
        sums[:, chunk] = solve(entries, rows, columns, sources[:, chunk])
        advance(1)
    moved = transfer.move_transforms(sums, 1, frequencies)
    errors = np.abs(sources + moved[:-1] - sums).sum(axis=0)
    return Samples(moved[-1], errors, np.full(size, _estimate_solve_work(paths)))


def _estimate_solve_work(paths: Paths) -> float:
    """Return the work of one linear solve, in outcomes processed."""
    n = paths.reachable_states.size
    if n <= MAX_DENSE_NODES:
        return 20 * n * n + n**3 / 8
    return 2.0**17 + paths.outcome_count * (2**7 if paths.has_low_fill else 2**10)


def _solve_dense(entries: Complexes, rows: Ints, columns: Ints, sources: Complexes) -> Complexes:
    n, size = sources.shape
    systems = np.zeros((size, n, n), np.complex128) + np.eye(n)
    np.subtract.at(systems, (slice(None), rows, columns), entries.T)
    return np.linalg.solve(systems, sources.T[..., None])[..., 0].T.astype(np.complex128)


def _solve_sparse(
    entries: Complexes, rows: Ints, columns: Ints, sources: Complexes, use_elimination: bool
) -> Complexes:
    n, solutions = len(sources), []
    identity = eye_array(n, format="csc")
    for values, source in zip(entries.T, sources.T, strict=True):
        system: Any = identity - csc_array((values, (rows, columns)), (n, n))
        if use_elimination:
            solutions.append(splu(system).solve(source))
        else:
            # GCROT divides by 0 where it converges exactly. The caller measures the residual.
            with np.errstate(invalid="ignore", divide="ignore"):
                solution, _ = gcrotmk(system, source, rtol=1e-12 / math.sqrt(n), maxiter=20)
            solutions.append(np.nan_to_num(solution))
    return np.array(solutions).T
