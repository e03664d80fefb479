"""The best policies for entropic risk and EVaR. They depend on the step, and need no budget.

Entropic risk obeys a Bellman equation in returns that are discounted to step 0. EVaR(α) is its
maximum, over the risk tolerance z = 1/β, after adding z·log α. A table has one column for each z.
"""

import math
from dataclasses import replace

import numpy as np

from drl_agents.core.distribution import compute_entropic_risks
from drl_agents.numerics.progress import track_progress
from drl_agents.planning.chain import Chain, NoFiniteReturn
from drl_agents.planning.risk.problem import RiskProblem, select_actions
from drl_agents.planning.risk.rules import ActionTable, DecisionRules, Plan
from drl_envs.arrays import Bools, Floats, Ints

# Work counts outcomes times steps, at about 20 ns a column. A step costs this many more outcomes.
MAX_WORK, STEP_OVERHEAD, MAX_ENTRIES = 2**27, 2000, 2**22
# At γ = 1 a risk counts as infinite from this many times 1/β + sd below the mean. Iteration starts
# as many times 1/β lower still, since e^-40 is negligible. Arithmetic needs a finite stand-in.
DEPTH, INFINITE_RISK = 40, -1e150
SWEEPS_PER_EVALUATION = 8
# The search for EVaR splits intervals of z in this many parts, and this many a round.
PART_COUNT, INTERVAL_COUNT, MIN_ROUNDS, MAX_ROUNDS = 6, 3, 4, 16
# Up to this size the search also locates each maximum far more closely than the gap requires.
SMALL_MODEL_OUTCOMES = 1000


def solve_entropic(problem: RiskProblem, beta: float) -> Plan:
    lower, upper, (table,) = _induce_backwards(problem, np.array([beta]), problem.slack, True)
    if lower[-1, 0] < INFINITE_RISK / 2:
        raise NoFiniteReturn(
            f"no policy has a finite entropic risk at gamma=1 with beta={beta:g}; "
            "reduce beta, or set gamma < 1 or horizon"
        )
    rules = DecisionRules.from_table(table, problem.gamma)
    return Plan(rules, float(lower[-1, 0]), min(float(upper[-1, 0]), problem.mean))


def solve_evar(problem: RiskProblem, alpha: float, target: float) -> Plan:
    """Branch and bound on z. Entropic risk increases with z, which bounds each interval."""
    is_small = sum(each.rewards.size for each in problem.half_steps) <= SMALL_MODEL_OUTCOMES
    cost, precision = (
        -math.log(alpha),
        min(target / 8, 1e-6 * problem.spread if is_small else math.inf),
    )
    # The best z of a normal return is sd/√(2·cost). Near z = 0 the worst case is optimised.
    new = problem.spread / math.sqrt(2 * cost) * 2.0 ** np.append(-40, np.arange(-8, 5, 0.5))
    points, lowers, uppers = np.empty(0), np.empty((problem.end + 1, 0)), np.empty(0)
    for round_index in range(MAX_ROUNDS):
        lower, upper, _ = _induce_backwards(problem, 1 / new, precision, False)
        points, order = np.unique(np.append(points, new), return_index=True)
        lowers, uppers = np.hstack([lowers, lower])[:, order], np.append(uppers, upper[-1])[order]
        scores = lowers - cost * points
        best = scores.argmax(axis=1)
        ceilings = np.minimum.accumulate(np.append(uppers, problem.mean)[::-1])[::-1]
        ends = np.concatenate([[0], points, [4 * points[-1]]])
        excesses = ceilings - cost * ends[:-1] - scores[-1].max()
        intervals = np.argsort(-excesses)[:INTERVAL_COUNT]
        intervals = intervals[excesses[intervals] > target]
        if is_small and round_index < MIN_ROUNDS:
            # Locate the maximum of the initial distribution, and once those of all states.
            peaks = best[(best > 0) & ((round_index == 0) | (best == best[-1]))]
            intervals = np.concatenate([intervals, peaks, peaks + 1])
        if not (intervals := np.unique(intervals)).size:
            break
        new = np.linspace(ends[intervals], ends[intervals + 1], PART_COUNT + 1)[1:-1].ravel()
    columns, indices = np.unique(best, return_inverse=True)
    *_, tables = _induce_backwards(problem, 1 / points[columns], precision, True)
    rules = DecisionRules(tuple(tables), indices, np.full(indices.size, np.nan), problem.gamma, 0)
    return Plan(
        rules, value := float(scores[-1].max()), min(value + float(excesses.max()), problem.mean)
    )


def _induce_backwards(
    problem: RiskProblem, betas: Floats, precision: float, needs_actions: bool
) -> tuple[Floats, Floats, list[ActionTable]]:
    """Return bounds (S + 1, K) on the optimum from below and above, with the initial distribution
    in the last row, and the policies that attain the lower ones."""
    size = sum(each.rewards.size for each in problem.half_steps)
    if betas.size > 1 and size * betas.size > MAX_ENTRIES:
        parts = [
            _induce_backwards(problem, each, precision, needs_actions)
            for each in np.array_split(betas, 2)
        ]
        lowers, uppers, tables = zip(*parts, strict=True)
        return np.hstack(lowers), np.hstack(uppers), tables[0] + tables[1]
    max_steps = MAX_WORK // (size + STEP_OVERHEAD) + 1
    if problem.is_stationary:
        values, upper, layers = _iterate_values(
            problem, betas, max_steps // betas.size + problem.end
        )
    else:
        values, upper, layers = _solve_steps(problem, betas, precision, max_steps, needs_actions)
    for each in values, upper:
        each[-1] = _back_up(problem.start_chain, each, betas, 0)[0]
    if not needs_actions:
        return values, upper, []
    defaults = problem.get_fallback_actions(len(layers) + (not problem.is_stationary))
    actions = np.repeat(defaults.astype(layers[0].dtype)[None], betas.size, axis=0)
    actions[:, : len(layers)] = np.array(layers)[:, :-1].transpose(2, 0, 1)
    return values, upper, list(map(ActionTable, actions))


def _solve_steps(
    problem: RiskProblem, betas: Floats, precision: float, max_steps: int, needs_actions: bool
) -> tuple[Floats, Floats, list[Ints]]:
    """After the last step the mean-optimal policy acts, and Hoeffding's lemma bounds its risk."""
    gamma, states = problem.gamma, problem.states
    step_count = problem.horizon or min(max_steps, math.ceil(DEPTH * problem.mean_length))
    if 0 < gamma < 1:
        width = max((states.best - states.worst).max(), precision)
        discount = max(precision / width, math.sqrt(8 * precision / betas.max()) / width)
        step_count = min(step_count, max(1, math.ceil(math.log(discount) / math.log(gamma))))
    means, _, worst, _, best = (
        gamma**step_count * each[:, None] for each in problem.get_summary(step_count)
    )
    values, layers = np.maximum(worst, means - betas * (best - worst) ** 2 / 8), []
    # A backup does not widen a bound's distance, so a narrow one needs no table of its own.
    distances = (means - values).max(axis=0)
    is_truncated = bool(distances.max() > 2 * precision)
    if is_truncated:
        values, betas = np.hstack([values, means.repeat(betas.size, axis=1)]), np.tile(betas, 2)
    for step in track_progress(range(step_count - 1, -1, -1), "solve"):
        q_values = _compute_q_values(problem, values, betas, gamma**step)
        values = q_values.max(axis=1)
        if needs_actions:
            actions = select_actions(q_values, values, problem.get_stage(step).keys)
            layers.append(actions[:, : betas.size // (1 + is_truncated)])
    lower, upper = np.hsplit(values, 2) if is_truncated else (values, values + distances)
    return lower, upper, layers[::-1]


def _iterate_values(
    problem: RiskProblem, betas: Floats, max_steps: int
) -> tuple[Floats, Floats, list[Ints]]:
    """Iterate from below, changing an action only for a strict gain, so that it terminates."""
    stage, (means, _, worst, *_) = problem.stages[0], problem.states
    floors = means[:, None] - DEPTH * (1 / betas + problem.max_std)
    values = initial = np.where(worst[:, None] > -np.inf, worst[:, None], floors - DEPTH / betas)
    actions = stage.fallback[:, None].repeat(betas.size, axis=1)
    for step in track_progress(range(1, max_steps + 1), "solve"):
        best = (q_values := _compute_q_values(problem, values, betas, 1)).max(axis=1)
        is_better = best > values + problem.slack / 100
        actions = np.where(is_better, select_actions(q_values, best, stage.keys), actions)
        values = np.where(is_better, best, values)
        if not (is_open := is_better.any(axis=0)).any():
            break
        for k in np.flatnonzero(
            is_open & (problem.has_cycles and not step % SWEEPS_PER_EVALUATION)
        ):
            is_active = values[:, k] > initial[:, k]
            values[:, k] += _compute_gains(
                problem, actions[:, k], values[:, k], is_active, betas[k]
            )
    is_infinite = (worst[:, None] == -np.inf) & (values < floors)
    upper = np.where(is_open, means[:, None], values)
    return np.where(is_infinite, INFINITE_RISK, values), upper, [actions]


def _compute_gains(
    problem: RiskProblem, actions: Ints, values: Floats, is_active: Bools, beta: float
) -> Floats:
    """Return nearly what the active states gain in any number of backups with `actions`, none of
    which loses. 1 - exp(-β·gain) solves a linear system, and is reduced by more than its error."""
    chain = problem.pairs.select_rows(np.arange(actions.size) * problem.mdp.n_actions + actions)
    is_active = is_active[chain.sources]
    exponents = beta * (values[chain.sources] - chain.compute_returns(values)) * is_active
    tilted = replace(chain, probabilities=chain.probabilities * np.exp(exponents) * is_active)
    shares = tilted.get_linear_system().solve(-chain.compute_expectations(np.expm1(exponents)))
    return np.asarray(-np.log1p(-np.nan_to_num(shares).clip(0, 1) * (1 - 1e-8)) / beta)


def _compute_q_values(problem: RiskProblem, values: Floats, betas: Floats, weight: float) -> Floats:
    for chain in reversed(problem.half_steps):
        values = _back_up(chain, values, betas, weight)
    q_values = values.reshape(*problem.allowed.shape, -1)
    q_values[~problem.allowed] = -np.inf
    return q_values


def _back_up(chain: Chain, values: Floats, betas: Floats, weight: float) -> Floats:
    returns = weight * chain.rewards[:, None] + values[chain.next_states]
    if chain.rewards.size == chain.n_rows:
        return returns
    return compute_entropic_risks(returns, chain.probabilities, chain.offsets, betas)
