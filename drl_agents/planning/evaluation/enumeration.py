"""Exact return distributions, by enumerating the pairs (state, return so far) step by step."""

import math
from typing import NamedTuple

import numpy as np

from drl_agents.numerics.progress import ProgressCallback
from drl_agents.numerics.sparse import gather_row_entries
from drl_agents.numerics.tolerances import BACKUP_ROUNDING
from drl_agents.planning.evaluation.certificate import Component
from drl_agents.planning.evaluation.paths import Paths
from drl_envs.arrays import Floats, Ints

# Beyond two branches per outcome of the chain, the limits for one step and for all steps.
MAX_STEP_BRANCHES, MAX_TOTAL_BRANCHES = 2**15, 2**22
MAX_STEPS = 2**15
# An enumeration that cannot finish keeps the episodes of up to this many steps.
MAX_PARTIAL_STEPS = 64
# Returns are never merged across more than this fraction of the standard deviation.
MAX_MERGE_DISTANCE = 1e-9
# A node is replaced by its mean once its share of the return's variance is below this.
NEGLIGIBLE_VARIANCE = 1e-17


class Nodes(NamedTuple):
    """Distinct pairs of a state and a discounted return so far, with their probabilities."""

    states: Ints
    returns: Floats
    masses: Floats


class Enumeration(NamedTuple):
    """The `component` of the episodes that end within `step_count` steps; None means all."""

    component: Component
    step_count: int | None


def enumerate_returns(paths: Paths, variance: float, advance: ProgressCallback) -> Enumeration:
    """Enumerate the returns of `paths`, whose variance is given, up to the size limits."""
    states, returns, masses = Nodes(np.zeros(1, np.intp), np.zeros(1), np.ones(1))
    max_distance, max_steps = MAX_MERGE_DISTANCE * math.sqrt(variance), MAX_STEPS
    # Episodes that are longer than there are states have cycles, and so geometric tails.
    max_length = max(paths.reachable_states.size, MAX_STEPS / -math.log(NEGLIGIBLE_VARIANCE))
    if paths.process.horizon is None and paths.mean_length > max_length:
        max_steps = min(max_steps, MAX_PARTIAL_STEPS)
    finished: list[tuple[Floats, Floats]] = []
    free_branches, total_branches = 2 * paths.process.chain.rewards.size, 0
    exact_step_count, excess, squared_error = None, 0.0, 0.0
    for index, step in enumerate(paths.iterate_steps()):
        chain = step.chain
        extra_branches = max(0, int(chain.counts[states].sum()) - free_branches)
        total_branches += extra_branches
        is_too_large = extra_branches > MAX_STEP_BRANCHES or total_branches > MAX_TOTAL_BRANCHES
        if index and (is_too_large or index > max_steps):
            step_count = index if exact_step_count is None else exact_step_count
            step_count = min(step_count, MAX_PARTIAL_STEPS)
            return Enumeration(
                _collect_atoms(finished[:step_count], max_distance, 0, 0), step_count
            )
        outcomes, counts = gather_row_entries(chain.offsets, states)
        states, returns, masses = _merge_nodes(
            chain.next_indices[outcomes],
            returns.repeat(counts) + step.discount * chain.rewards[outcomes],
            masses.repeat(counts) * chain.probabilities[outcomes],
            max_distance,
        )
        first_live = states.searchsorted(0)
        finished.append((returns[:first_live].copy(), masses[:first_live].copy()))
        states, returns, masses = states[first_live:], returns[first_live:], masses[first_live:]
        if step.moments is not None:
            variances = step.next_discount**2 * step.moments.variances[states]
            if (is_done := masses * variances <= NEGLIGIBLE_VARIANCE * variance).any():
                exact_step_count = index if exact_step_count is None else exact_step_count
                means = returns + step.next_discount * step.moments.means[states]
                finished.append((means[is_done], masses[is_done]))
                # Jensen's gap of a hinge function is at most half the standard deviation.
                excess += float(masses[is_done] @ np.sqrt(variances[is_done])) / 2
                squared_error += float(masses[is_done] @ variances[is_done])
                states, returns, masses = states[~is_done], returns[~is_done], masses[~is_done]
        if not states.size:
            break
        advance(1)
    return Enumeration(_collect_atoms(finished, max_distance, excess, squared_error), None)


def _merge_nodes(states: Ints, returns: Floats, masses: Floats, max_distance: float) -> Nodes:
    """Sort the nodes, and merge those whose returns differ only by rounding."""
    order = np.lexsort((returns, states))
    states, returns, masses = states[order], returns[order], masses[order]
    magnitudes = np.abs(returns)
    tolerances = np.minimum(BACKUP_ROUNDING * (magnitudes[1:] + masses @ magnitudes), max_distance)
    is_first = np.empty(states.size, dtype=bool)
    is_first[:1] = True
    is_first[1:] = (states[1:] != states[:-1]) | (returns[1:] - returns[:-1] > tolerances)
    starts = is_first.nonzero()[0]
    return Nodes(states[starts], returns[starts], np.add.reduceat(masses, starts))


def _collect_atoms(
    finished: list[tuple[Floats, Floats]], max_distance: float, excess: float, squared_error: float
) -> Component:
    atoms, masses = np.concatenate([np.empty((2, 0)), *finished], axis=1)
    _, atoms, masses = _merge_nodes(np.zeros(atoms.size, np.intp), atoms, masses, max_distance)
    return Component(atoms, masses, np.zeros_like(atoms), excess, squared_error)
