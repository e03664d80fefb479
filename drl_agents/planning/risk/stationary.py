"""The fixed point of a table at γ = 1 with no horizon.

Only a strict gain changes an action, starting from the mean-optimal policy, so the result
terminates, or stays in a cycle of zero rewards only where the mean-optimal policy does.
"""

from dataclasses import replace

import numpy as np

from drl_agents.numerics.progress import track_progress
from drl_agents.numerics.tolerances import SOLVER_ROUNDING
from drl_agents.planning.bellman import BellmanOperator
from drl_agents.planning.policy_iteration import run_policy_iteration
from drl_agents.planning.risk.backup import Backup, Batches, Bound
from drl_agents.planning.risk.criteria import Deviation, Grid, Shortfall
from drl_agents.planning.risk.problem import RiskProblem
from drl_envs.arrays import Floats, Ints

# Policy iteration lists every outcome of every entry, each at the cost of this many reads.
MAX_LISTED_OUTCOMES, LISTING_COST = 2**22, 100
# Up to this many entries, a factorisation is fast whatever its fill-in.
MAX_UNORDERED_ENTRIES = 2**11
# The fixed cost of one backup, in reads.
BACKUP_OVERHEAD = 100_000
# Iteration starts this many times the scale of the values below them.
INITIAL_DEPTH = 1e3


def estimate_sweep_count(problem: RiskProblem, grid: Grid) -> float:
    """Return the number of sweeps that cost as much as `find_fixed_point`."""
    if _suits_policy_iteration(problem, grid):
        return LISTING_COST
    return 16 * problem.mean_length if problem.has_cycles else 1


def _suits_policy_iteration(problem: RiskProblem, grid: Grid) -> bool:
    """Whether sweeps may be many, and the linear systems are small, or block triangular because
    budgets move one way. If every step is a loss, each sweep makes one more budget exact."""
    if not problem.has_cycles or grid.spacing != problem.unit:
        return False
    rewards = problem.pairs.rewards[~problem.pairs.terminated]
    is_ordered = rewards.min() >= 0 or rewards.max() <= 0
    is_small = grid.origins.size * grid.count <= MAX_UNORDERED_ENTRIES
    is_listable = problem.pairs.rewards.size * grid.count <= MAX_LISTED_OUTCOMES
    has_few_sweeps = rewards.max() < 0 and grid.count <= LISTING_COST
    return bool(is_ordered or is_small) and is_listable and not has_few_sweeps


def find_fixed_point(
    problem: RiskProblem,
    grid: Grid,
    bound: Bound,
    regret_weight: float,
    max_work: float,
    lower: Floats | None,
) -> tuple[Floats, Ints, bool]:
    """Return the values, their actions, and whether they have converged within `max_work`. They
    rise from the table `lower`."""
    penalties, width = problem.penalise(0, regret_weight), grid.spacing * grid.count
    scale = {Shortfall: width, Deviation: width**2}.get(type(bound.criterion), 1)
    stage, action_count = problem.stages[0], problem.mdp.n_actions
    actions = stage.fallback[:, None].repeat(grid.count, axis=1)
    is_resting = (stage.states.means == 0) & (stage.states.variances == 0)
    if lower is None:
        lower = bound.criterion.bound_below(grid, grid.budgets)
        lower[~is_resting] -= INITIAL_DEPTH * scale
    if _suits_policy_iteration(problem, grid):
        backup = Backup(Batches(problem.pairs, action_count), 1, grid, grid, bound, penalties)
        bellman = BellmanOperator(backup.to_chain(), problem.allowed.repeat(grid.count, axis=0))
        is_stopped, values = is_resting.repeat(grid.count), lower.ravel()
        actions, q_values = run_policy_iteration(bellman, actions.ravel(), is_stopped, values)
        values = np.where(is_stopped, values, q_values.max(axis=0))
        return values.reshape(lower.shape), actions.reshape(lower.shape), True
    table, tolerance = lower.copy(), SOLVER_ROUNDING * bound.criterion.alpha * scale / 100
    for states, has_cycles in problem.components:
        pairs = (states[:, None] * action_count + np.arange(action_count)).ravel()
        chain = problem.pairs.select_rows(pairs)
        sources, next_states = np.unique(chain.next_states, return_inverse=True)
        batches = Batches(replace(chain, next_states=next_states), action_count)
        grids = grid.select_rows(sources), grid.select_rows(states)
        backup = Backup(batches, 1, *grids, bound, penalties[states])
        values, chosen = table[states], actions[states]
        sweep_work = (chain.rewards.size * grid.count + BACKUP_OVERHEAD) * has_cycles
        sweep_count = int(max(max_work, 0) // sweep_work) + 1 if has_cycles else 1
        for _ in track_progress(range(sweep_count), "solve"):
            best, greedy = backup.maximise(table[sources], stage.keys[states])
            is_better = best - values > SOLVER_ROUNDING / 4 * np.abs(values) + tolerance
            if not is_better.any():
                break
            np.copyto(chosen, greedy, where=is_better)
            np.copyto(values, best, where=is_better)
            table[states], max_work = values, max_work - sweep_work
        actions[states] = chosen
    return table, actions, max_work >= 0
