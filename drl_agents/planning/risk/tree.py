"""The exact optimum for any rewards and discount, where the possible returns are few.

A row of the table is a step, a state and a return so far, and a column is an initial budget.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drl_agents.numerics.sparse import Sparse, build_csr, gather_row_entries, multiply_matrix
from drl_agents.planning.risk.criteria import (
    Criterion,
    Deviation,
    Quantile,
    add_tie_weight,
    weigh_regret,
)
from drl_agents.planning.risk.forward import group_particles
from drl_agents.planning.risk.problem import RiskProblem, Summary, select_actions
from drl_agents.planning.risk.rules import ActionTable, DecisionRules, Plan, Segments
from drl_envs.arrays import Floats, Ints, compute_offsets

# The overhead of one layer, in outcomes; and the entries of the largest array.
LAYER_OVERHEAD, MAX_ENTRIES = 200, 2**22


class Layer(NamedTuple):
    """The rows of one step. The mean-optimal policy attains the utility of the return `finals`
    from all but the `active` rows, whose pairs have `transitions` to the next layer's rows."""

    states: Ints
    returns: Floats
    finals: Floats
    active: Ints
    transitions: Sparse | None


def solve_tree(
    problem: RiskProblem, criterion: Criterion, roots: Ints, max_work: float
) -> Plan | None:
    """Return the optimal plan for the initial distribution and for each of the sorted `roots`, or
    None if that takes more than `max_work`."""
    summary = Summary(*np.hstack([np.array(problem.states)[:, roots], problem.start]))
    lows, highs = criterion.bound_budgets(summary)
    low, high = lows.min(), highs.max()
    max_outcomes = max_work / (2**8 if low == high else 2**11)
    if (layers := _build_layers(problem, criterion, roots, low, high, max_outcomes)) is None:
        return None
    sizes, weight = [each.states.size for each in layers], add_tie_weight(problem, criterion, True)

    def compute_scores(budgets: Floats, regret_weight: float = weight) -> Floats:
        tables, chunk_size = [], MAX_ENTRIES // (max(sizes) * problem.mdp.n_actions) + 1
        for chunk in np.array_split(budgets, -(-budgets.size // chunk_size)):
            steps = _induce_backwards(problem, criterion, layers, chunk, regret_weight)
            ((_, _, table),) = deque(steps, maxlen=1)
            tables.append(np.vstack([table, problem.mdp.initial_distribution[roots] @ table]))
        return criterion.compute_scores(budgets, np.hstack(tables), summary.means[:, None])

    if isinstance(criterion, Deviation):
        budgets = np.append(lows, highs)
        found = criterion.search_budgets(problem, lambda b: (b, compute_scores(b)), budgets)
        if found is None:
            return None
        best, _ = found
    else:
        # The best budget is a return that can occur.
        budgets = np.concatenate([np.delete(each.finals, each.active) for each in layers])
        budgets = np.sort(np.append(budgets.clip(low, high), low))
        budgets = budgets[np.diff(budgets, prepend=-np.inf) > problem.slack / 16]
        outcome_count = sum(each.transitions.nnz for each in layers if each.transitions is not None)
        if outcome_count * budgets.size > max_work:
            return None
        best = budgets[compute_scores(budgets).argmax(axis=1)]
    if sum(sizes) * (columns := np.unique(best)).size > MAX_ENTRIES:
        return None
    initial_budgets = np.full(problem.end + 1, best[-1])
    initial_budgets[roots] = best[:-1]
    table = _build_action_table(problem, criterion, layers, columns, weight)
    rules = DecisionRules.from_table(table, problem.gamma, initial_budgets, problem.slack)
    value = float(compute_scores(best[-1:], criterion.regret_weight)[-1, 0])
    is_maximum = criterion == Quantile(1, problem.slack)
    return Plan(rules, value, float(problem.start.best[0]) if is_maximum else value)


def _build_layers(
    problem: RiskProblem,
    criterion: Criterion,
    roots: Ints,
    low: float,
    high: float,
    max_outcomes: float,
) -> list[Layer] | None:
    pairs, action_count, slack = problem.pairs, problem.mdp.n_actions, problem.slack
    states, returns, layers = roots, np.zeros(roots.size), list[Layer]()
    while True:
        weight, summary = problem.gamma ** len(layers), problem.get_summary(len(layers))
        means, worst, best = (returns + weight * each[states] for each in summary[::2])
        is_active = (best - worst > slack) & (worst + slack < high) & (best + slack >= low)
        if isinstance(criterion, Deviation):
            is_active = (states != problem.end) & (len(layers) != problem.horizon)
        finals, (active,) = worst if isinstance(criterion, Quantile) else means, is_active.nonzero()
        if not active.size:
            return [*layers, Layer(states, returns, finals, active, None)]
        max_outcomes -= problem.steps.counts[states[active]].sum() + LAYER_OVERHEAD
        if max_outcomes < 0:
            return None
        rows = states[active, None] * action_count + np.arange(action_count)
        outcomes, counts = gather_row_entries(pairs.offsets, rows.ravel())
        next_returns = returns[active].repeat(action_count).repeat(counts)
        next_returns += weight * pairs.rewards[outcomes]
        next_states, indices = group_particles(
            pairs.next_states[outcomes], next_returns, slack / 16
        )
        probabilities = pairs.probabilities[outcomes]
        transitions = build_csr(compute_offsets(counts), indices, probabilities, next_states.size)
        layers.append(Layer(states, returns, finals, active, transitions))
        states, returns = next_states, np.empty(next_states.size)
        returns[indices] = next_returns


def _induce_backwards(
    problem: RiskProblem,
    criterion: Criterion,
    layers: list[Layer],
    budgets: Floats,
    regret_weight: float,
) -> Iterator[tuple[int, Floats, Floats]]:
    """Yield each step from the last, the Q-values of its active rows, and its table."""
    table, shape = np.empty((0, 0)), (-1, problem.mdp.n_actions, budgets.size)
    for step, (states, _, finals, active, transitions) in reversed(list(enumerate(layers))):
        q_values = table if transitions is None else multiply_matrix(transitions, table)
        weight = regret_weight * weigh_regret(problem, criterion, step, len(layers))
        q_values = q_values.reshape(shape) - problem.penalise(step, weight)[states[active], :, None]
        table = criterion.compute_utilities(finals[:, None], budgets)
        table[active] = q_values.max(axis=1)
        yield step, q_values, table


def _build_action_table(
    problem: RiskProblem,
    criterion: Criterion,
    layers: list[Layer],
    budgets: Floats,
    regret_weight: float,
) -> ActionTable:
    parts = []
    for step, q_values, table in _induce_backwards(
        problem, criterion, layers, budgets, regret_weight
    ):
        stage, (states, returns, _, active, _) = problem.get_stage(step), layers[step]
        states, thresholds = states[active], budgets - returns[active, None]
        thresholds /= problem.gamma**step or 1
        actions = select_actions(q_values, table[active], stage.keys[states])
        if not isinstance(criterion, Deviation):
            # The mean-optimal policy takes over where it is sure to meet the budget.
            thresholds = np.column_stack([thresholds, stage.states.worst[states]])
            actions = np.column_stack([actions, stage.fallback[states]])
        rows = states + problem.end * step * (not problem.is_stationary)
        is_finite = np.isfinite(thresholds)
        parts.append(
            Segments(rows[is_finite.nonzero()[0]], thresholds[is_finite], actions[is_finite])
        )
    defaults = problem.get_fallback_actions(1 if problem.is_stationary else len(layers))
    return ActionTable.from_segments(defaults, parts)
