"""Dynamic programming on the dense table of state and budget, for one spacing of the budgets."""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from drl_agents.numerics.progress import track_progress
from drl_agents.planning.risk.backup import LOWER, UPPER, Backup, Batches, Bound
from drl_agents.planning.risk.criteria import (
    Criterion,
    Deviation,
    Exceedance,
    Grid,
    Quantile,
    Shortfall,
    add_tie_weight,
    weigh_regret,
)
from drl_agents.planning.risk.problem import RiskProblem, Summary
from drl_agents.planning.risk.rules import ActionTable, DecisionRules, Plan, Segments
from drl_agents.planning.risk.stationary import estimate_sweep_count, find_fixed_point
from drl_envs.arrays import Floats, Ints

# Interpolation spreads a kink, so a grid has this many more nodes on each side. Rounding moves a
# budget at every step, so a `Quantile` has this many more of the first step's spacings.
KINK_MARGIN, DRIFT_MARGIN = 4, 48


class Table:
    """Budgets are `spacing` apart, and within `extent` sds of their state's mean. On a lattice,
    an infinite `extent` covers all that matter, and then one table is both bounds."""

    def __init__(
        self,
        problem: RiskProblem,
        criterion: Criterion,
        spacing: float,
        extent: float,
        max_work: float,
    ) -> None:
        self.problem, self.criterion, self.spacing = problem, criterion, spacing
        self.extent, self._max_work, self._is_lattice = extent, max_work, spacing == problem.unit
        self._is_quadratic = isinstance(criterion, Deviation)
        is_rounded = self._is_lattice or problem.is_stationary or isinstance(criterion, Quantile)
        self.is_linear = not is_rounded
        self._lower: Floats | None = None
        means, pairs = problem.states.means, problem.stages[0].pairs
        std = max(problem.max_std, problem.std * self._is_quadratic)
        self._below = self._above = extent * std if extent < math.inf else 2.0**60 * spacing
        if isinstance(criterion, Quantile) and extent < math.inf:
            # A riskier action may reach a budget that the mean-optimal policy does not.
            highs = np.minimum(pairs.means + extent * np.sqrt(pairs.variances), pairs.best)
            self._above = max(self._above, (highs - means[:, None])[problem.allowed].max())
        if isinstance(criterion, Exceedance):
            self._above += max(criterion.budget - means[problem.starts].min() - self._above / 2, 0)
        # Where no step has a positive reward, no budget falls below the lowest initial one.
        self._floor = -math.inf
        if (problem.pairs.rewards[~problem.pairs.terminated] <= 0).all():
            self._floor = criterion.bound_budgets(problem.states)[0].min()
        self.grid = self._build_grid(problem.states, 0)
        self._start = self._build_grid(problem.start, 0, min(extent, 2.0**60) * problem.std)
        if isinstance(criterion, Exceedance):
            self._start = replace(self._start, origins=np.array([criterion.budget]), count=1)

    @property
    def step_count(self) -> int:
        """The steps with a table. After them the remaining return is well within the spacing, or
        few episodes remain, and the mean-optimal policy acts."""
        problem, width = self.problem, self._above
        count = problem.horizon or 3 * self.extent * problem.mean_length
        if 0 < problem.gamma < 1 and not self._is_lattice:
            if not isinstance(self.criterion, Shortfall):
                width = max(width, float(np.max(problem.states.best - problem.states.means)) / 4)
            ratio = min(KINK_MARGIN * self.spacing / (width or self.spacing), 0.5)
            order = 2 if self._is_quadratic else 1.25 if self.is_linear else 1
            count = min(count, order * math.log(ratio, problem.gamma))
        return max(1, math.ceil(count))

    @property
    def size(self) -> int:
        """The number of entries in the largest array, without its padding."""
        problem = self.problem
        row_count = problem.pairs.n_rows if self._is_quadratic else problem.end + 1
        return max(row_count * self.grid.count, self._start.count)

    @property
    def work(self) -> float:
        """About the number of entries that the bounds read."""
        problem, decay = self.problem, 1 if self._is_quadratic else math.sqrt(self.problem.gamma)
        if problem.is_stationary:
            chains, sweep_count = [problem.pairs], estimate_sweep_count(problem, self.grid)
        else:
            chains, sweep_count = problem.half_steps, min(self.step_count, 1 / (1 - decay + 1e-300))
        entry_count = sum(each.rewards.size + each.n_rows for each in chains) + 12 * problem.end
        channel_count = (3 if self.is_linear else 1) * (1 if self.extent == math.inf else 2)
        return channel_count * entry_count * self.grid.count * sweep_count

    def find_plan(self) -> Plan:
        """Return the greedy policy of the lower bound, with both bounds on its objective."""
        problem, criterion, is_complete = self.problem, self.criterion, self.extent == math.inf
        bound, segments = self._get_bound(UPPER if is_complete else LOWER), list[Segments]()
        weight = add_tie_weight(problem, criterion, self._is_lattice)
        self._lower, start_scores, is_converged = self._solve(bound, weight, segments)
        scores = self._compute_scores(self.grid, self._lower)[:-1]
        # The initial distribution takes the index of the end state.
        origins = np.append(self.grid.origins[:-1], self._start.origins)
        budgets = origins + self.spacing * np.append(scores.argmax(axis=1), start_scores.argmax())
        if isinstance(criterion, Exceedance):
            budgets[:] = criterion.budget
        defaults = problem.get_fallback_actions(len(segments) + (not problem.is_stationary))
        actions = ActionTable.from_segments(defaults, segments)
        rules = DecisionRules.from_table(actions, problem.gamma, budgets, problem.slack)
        lower = float(start_scores.max())
        if is_complete:
            return Plan(rules, lower, lower if is_converged else math.inf)
        plan = Plan(rules, lower, self.upper)
        if self._is_lattice or criterion.regret_weight:
            return plan
        return _add_safe_policy(problem, criterion, plan, np.append(scores.max(axis=1), [lower]))

    @cached_property
    def upper(self) -> float:
        """A score that no policy exceeds."""
        margin = 0 if self._is_lattice or self.is_linear else self.spacing
        return self.criterion.bound_optimum(self._start, self.bound_scores()[1], margin)

    def bound_scores(self) -> tuple[Floats, Floats]:
        """Return the initial budgets (K,), and scores (1, K) that no policy exceeds with them."""
        _, scores, is_converged = self._solve(self._get_bound(UPPER), self.criterion.regret_weight)
        return self._start.budgets[0], scores if is_converged else np.full(scores.shape, 1e150)

    def _get_bound(self, side: int) -> Bound:
        # Rounding a `Deviation` down could turn a loss into a cycle that gains for ever.
        is_convex = self._is_quadratic and side == UPPER
        # Single precision is faster, and its error is far below that of a rounded `Quantile`.
        is_single = not (self.is_linear or self._is_lattice or self.problem.is_stationary)
        dtype = np.float32 if is_single else np.float64
        return Bound(self.criterion, side, self.is_linear or is_convex, self.problem.slack, dtype)

    def _solve(
        self, bound: Bound, regret_weight: float, segments: list[Segments] | None = None
    ) -> tuple[Floats, Floats, bool]:
        """Return the table of step 0, the start's scores, and whether they have converged. Append
        the actions of each step to `segments`."""
        problem, grid, is_converged = self.problem, self.grid, True
        if problem.is_stationary:
            table, actions, is_converged = find_fixed_point(
                problem, grid, bound, regret_weight, self._max_work, self._lower
            )
            if segments is not None:
                segments.append(self._encode(actions, grid, 0))
        else:
            table, grid = self._induce_backwards(bound, regret_weight, segments)
        start, _ = Backup(Batches(problem.start_chain), 1, grid, self._start, bound).maximise(table)
        if bound.dtype is np.float32:
            # No entry is positive, so rounding errors are relative.
            operation_count = (
                self.step_count * (problem.pairs.counts.max() + 8) + problem.starts.size
            )
            start = start.astype(np.float64) * (1 - bound.side * operation_count * 2.0**-23)
        return table, self._compute_scores(self._start, start), is_converged

    def _induce_backwards(
        self, bound: Bound, regret_weight: float, segments: list[Segments] | None
    ) -> tuple[Floats, Grid]:
        problem, step_count = self.problem, self.step_count
        choices = Batches(problem.half_steps[0], problem.mdp.n_actions)
        transitions = [Batches(chain) for chain in problem.half_steps[1:]]
        # Without a regret, the optimal utility of a guaranteed return is that of the padding.
        build_grid = partial(self._build_grid, skips_guaranteed=not regret_weight)
        grid = build_grid(problem.get_summary(step_count), step_count)
        table = bound.compute_closed_form(grid)
        for step in track_progress(range(step_count - 1, -1, -1), "solve"):
            stage, weight = problem.get_stage(step), problem.gamma**step
            while grid.spacing < self._get_spacing(step):
                grid = replace(grid, spacing=2 * grid.spacing, count=grid.count // 2 + 1)
                table = bound.regularise(bound.coarsen(table), grid)
            if stage.afterstates is not None:
                source, grid = grid, build_grid(stage.afterstates, step)
                table, _ = Backup(transitions[0], weight, source, grid, bound).maximise(table)
            source, grid = grid, build_grid(stage.states, step)
            discount = weigh_regret(problem, self.criterion, step, step_count)
            penalties = problem.penalise(step, regret_weight * discount)
            backup = Backup(choices, weight, source, grid, bound, penalties)
            table, actions = backup.maximise(table, None if segments is None else stage.keys)
            if segments is not None:
                segments.append(self._encode(actions, grid, step))
        return table, grid

    def _get_spacing(self, step: int) -> float:
        """Errors add up, and step t has γᵗ/spacing nodes: γ^(t/2) is the best spacing."""
        if self._is_quadratic or self._is_lattice:
            return self.spacing
        return math.ldexp(self.spacing, -int(step * -math.log2(self.problem.gamma or 1) / 2))

    def _build_grid(
        self, summary: Summary, step: int, minimum_width: float = 0, skips_guaranteed: bool = False
    ) -> Grid:
        """Cover each row's window. Its guaranteed return is a node, so safe actions are exact."""
        problem, spacing = self.problem, self._get_spacing(step)
        is_states, weight = summary is problem.get_summary(step), problem.gamma**step
        if weight != 1:
            summary = Summary(*np.array(summary) * weight ** np.array([[1], [2], [1], [1], [1]]))
        means, _, worst, guaranteed, best = summary
        below, above = max(self._below, minimum_width), max(self._above, minimum_width)
        margin, max_regrets = 0 if self._is_lattice else KINK_MARGIN, np.zeros(means.size)
        if self._is_quadratic:
            lows, highs = means - below, means + above
            length = min((problem.horizon or math.inf) - step, 1 / (1 - problem.gamma + 1e-300))
            max_regrets[: -1 if is_states else None] = weight * length * problem.max_regret
        else:
            drift = DRIFT_MARGIN * self.spacing * (margin and isinstance(self.criterion, Quantile))
            floor = self._floor - (0 if is_states else max(problem.pairs.rewards.max(), 0))
            highs = np.minimum(means + (weight * above + drift), best)
            lows = np.maximum(means - (weight * below + drift), np.maximum(worst, floor))
            lows = np.minimum(np.maximum(lows, guaranteed) if skips_guaranteed else lows, highs)
        anchors = np.where(guaranteed > -np.inf, guaranteed, 0) + self.criterion.shift
        # Every second node, the first and the last included, is a node of twice the spacing.
        origins = anchors + spacing * (2 * np.floor((lows - anchors) / (2 * spacing)) - margin)
        count = int((highs - origins).max() / spacing + 1e-6) + 2 + margin | 1
        return Grid(origins, spacing, count, summary, max_regrets)

    def _compute_scores(self, grid: Grid, table: Floats) -> Floats:
        budgets, means = grid.budgets, grid.summary.means[:, None]
        utilities = table - (budgets - means) ** 2 if self._is_quadratic else table
        return self.criterion.compute_scores(budgets, utilities, means)

    def _encode(self, actions: Ints, grid: Grid, step: int) -> Segments:
        """Run-length encode `actions`, with the action above each window that `Bound` assumes."""
        fallback = self.problem.get_stage(step).fallback[:, None]
        if self.problem.is_stationary and self.extent == math.inf:
            # A tied action could circle among the budgets that the padding counts as reached.
            is_sure = grid.budgets <= grid.summary.worst[:, None] + self.problem.slack
            actions = np.where(is_sure, fallback, actions)
        if not isinstance(self.criterion, Shortfall):
            actions = np.hstack([actions, fallback])
        flat, count = actions[:-1].ravel(), actions.shape[1]
        is_last = np.append(flat[:-1] != flat[1:], True)
        is_last[count - 1 :: count] = True
        states, columns = np.divmod(indices := is_last.nonzero()[0], count)
        thresholds = (grid.origins[states] + grid.spacing * columns) / self.problem.gamma**step
        thresholds[columns == count - 1] = np.inf
        return Segments(states + step * self.problem.end, thresholds, flat[indices])


def _add_safe_policy(
    problem: RiskProblem, criterion: Criterion, plan: Plan, scores: Floats
) -> Plan:
    """A grid blurs a guaranteed return. Where that exceeds an origin's score, take the action with
    the least regret among those that meet the budget for sure."""
    budgets = safe_scores = np.append(problem.states.guaranteed[:-1], problem.start.guaranteed)
    if isinstance(criterion, Exceedance):
        safe_scores = np.where(budgets >= criterion.budget, 1, -np.inf)
        budgets, scores[:-1] = np.full(budgets.size, criterion.budget), 0
    if not (is_safe := safe_scores > scores).any():
        return plan
    parts = []
    for step, stage in enumerate(problem.stages):
        order = np.argsort(~stage.keys[:-1])
        guarantees = np.where(problem.allowed, stage.pairs.guaranteed, -np.inf)[:-1]
        thresholds = np.maximum.accumulate(np.take_along_axis(guarantees, order, 1), axis=1)
        states, ranks = np.isfinite(thresholds).nonzero()
        rows, actions = states + step * problem.end, order[states, ranks]
        parts.append(Segments(rows, thresholds[states, ranks], actions))
    safe = ActionTable.from_segments(problem.get_fallback_actions(1), parts)
    budgets = np.where(is_safe, budgets, plan.rules.initial_budgets)
    tables, indices = (*plan.rules.tables, safe), is_safe.astype(np.intp)
    rules = DecisionRules(tables, indices, budgets, problem.gamma, problem.slack)
    return Plan(rules, max(plan.lower, float(safe_scores[-1])), plan.upper)
