"""The choice of budgets for a criterion: a lattice or a tree where exact, else ever finer grids."""

import math
from dataclasses import replace

import numpy as np

from drl_agents.planning.risk.criteria import Criterion, Deviation, Exceedance, Quantile, Shortfall
from drl_agents.planning.risk.problem import RiskProblem
from drl_agents.planning.risk.rules import Plan
from drl_agents.planning.risk.table import Table
from drl_agents.planning.risk.tree import solve_tree
from drl_envs.arrays import Floats

# Work counts the table entries that are read, at 1 to 2 ns each. Up to the first figure a solver is
# worth a trial. The second is the limit of one table, and a `tol` multiplies the limits.
SMALL_WORK, DEFAULT_WORK, TOL_FACTOR, STEP_OVERHEAD = 2**28, 2**34, 16, 2**19
# The entries of one table, which takes 64 MiB; and the fewest budgets of a state.
MAX_SIZE, MIN_BUDGET_COUNT = 2**23, 32
# Windows start this many sds wide on each side.
SHORTFALL_EXTENT, GRID_EXTENT, LATTICE_EXTENT, MAX_EXTENT = 3.0, 4.0, 4.5, 2**10
# The first grid has this many nodes to an sd, and each later one at most this many times more.
DENSITY = 64
# About this many tables find the best offset of a `Deviation` from a lattice.
OFFSET_TRIALS = 16


def solve_exactly(
    problem: RiskProblem, criterion: Criterion, work_factor: float = 1, is_start_only: bool = False
) -> Plan | None:
    """Return a plan that is optimal for the initial distribution, or None if that is too large."""
    is_quadratic = isinstance(criterion, Deviation)
    if not is_quadratic and (plan := _solve_lattice(problem, criterion, SMALL_WORK)):
        return plan
    plan = solve_tree(problem, criterion, problem.starts, work_factor * SMALL_WORK)
    if plan and (is_start_only or problem.starts.size == problem.end):
        return plan
    if plan and (everywhere := solve_tree(problem, criterion, np.arange(problem.end), SMALL_WORK)):
        return everywhere
    lattice_plan = _solve_lattice(problem, criterion, 2 * work_factor * DEFAULT_WORK)
    # A `Deviation` has another offset for each initial state, which matters on a coarse lattice.
    needs_offsets = is_quadratic and (problem.unit or 0) > problem.spread / 8
    if (lattice_plan and not needs_offsets) or not (plan := plan or lattice_plan):
        return lattice_plan
    others = solve_on_grids(problem, criterion, math.inf, DEFAULT_WORK)
    return replace(plan, rules=others.rules.replace_start(plan.rules))


def solve_on_grids(
    problem: RiskProblem, criterion: Criterion, target: float, max_work: float
) -> Plan:
    """Refine a grid until the gap is within `target`, or the next grid exceeds `max_work`."""

    def fit_table(spacing: float, extent: float, limit: float, count: float = math.inf) -> Table:
        """Widen `spacing` until the table is within the limits, or its `count` stops falling."""
        if problem.unit and spacing < problem.unit:
            spacing = problem.unit / (problem.unit // spacing)
        table = Table(problem, criterion, spacing, extent, max_work)
        excess = max(table.work / limit, table.size / MAX_SIZE)
        factor = min(1.05 * excess, table.grid.count / MIN_BUDGET_COUNT)
        if factor <= 1.05 or table.grid.count >= count:
            return table
        return fit_table(spacing * factor, extent, limit, table.grid.count)

    extent = SHORTFALL_EXTENT if isinstance(criterion, Shortfall) else GRID_EXTENT
    table = fit_table(problem.spread / DENSITY, extent, min(SMALL_WORK, max_work))
    if table.work + STEP_OVERHEAD * table.step_count * (not problem.is_stationary) > 8 * max_work:
        raise ValueError(
            f"a model of {problem.pairs.rewards.size:,} outcomes with {table.step_count:,} "
            "steps exceeds the size limit of solve; reduce gamma or horizon"
        )
    plan = table.find_plan()
    while plan.gap > target and table.spacing > 1e3 * problem.slack:
        factor = 1.2 * (plan.gap / target) ** (0.6 if table.is_linear else 1)
        spacing, work, gap = table.spacing / min(max(factor, 1.5), DENSITY), table.work, plan.gap
        table = fit_table(spacing, extent, max_work)
        if table.spacing > spacing and table.work < 1.5 * work:
            break
        # The upper bound alone may prove that a guaranteed return is good enough.
        is_safe = plan.lower == problem.start.guaranteed[0] and not problem.is_stationary
        if is_safe and table.upper - plan.lower <= max(target, gap / 4):
            plan = replace(plan, upper=table.upper)
            continue
        plan = table.find_plan().merge(plan)
        # A gap that refinement does not narrow is due to the windows.
        extent *= 2 if plan.gap >= 0.8 * gap else 1
    return plan


def _solve_lattice(problem: RiskProblem, criterion: Criterion, max_work: float) -> Plan | None:
    """On the lattice of the returns, the only error is that of the windows."""
    is_probability, extent = isinstance(criterion, Exceedance), LATTICE_EXTENT
    scale, slack = (1, 0) if is_probability else (problem.spread, problem.slack)
    max_work /= OFFSET_TRIALS if (is_quadratic := isinstance(criterion, Deviation)) else 1
    while problem.unit and extent <= MAX_EXTENT:
        table = Table(problem, criterion, problem.unit, extent, 16 * max_work)
        if not is_quadratic:
            complete = Table(problem, criterion, problem.unit, math.inf, 16 * max_work)
            table = complete if complete.work <= 1.5 * table.work else table
        if table.work > max_work or table.size > MAX_SIZE:
            break
        plan = _search_offsets(table, max_work) if is_quadratic else table.find_plan()
        if plan.gap <= 1e-9 * scale + slack:
            # Rounding removes the weight that broke ties, which a VaR does not include.
            value = round(plan.upper, 11 - math.ceil(math.log10(scale))) + 0.0
            value = plan.upper if type(criterion) is Quantile else value
            return Plan(plan.rules, value, value)
        extent = 2 * table.extent
    return None


def _search_offsets(table: Table, max_work: float) -> Plan:
    """One table scores all initial budgets that are one offset from the lattice."""
    problem, criterion, means = table.problem, table.criterion, table.problem.start.means
    assert isinstance(criterion, Deviation)

    def build_table(budgets: Floats) -> Table:
        shifted = replace(criterion, shift=budgets[0])
        return Table(problem, shifted, table.spacing, table.extent, 16 * max_work)

    found = criterion.search_budgets(problem, lambda each: build_table(each).bound_scores(), means)
    budgets, scores = found or (means, means)
    upper = max(scores.max(), problem.mean - table.extent * problem.std)
    return replace(build_table(budgets).find_plan(), upper=upper)
