"""Decision rules as a table with ranges of the return so far, and the rules of such a table."""

import numpy as np
lazy import pandas as pd

from drl_agents.planning.policy_choices import COST_COLUMNS, RETURN_COLUMNS
from drl_agents.planning.risk.rules import MIN_DISCOUNT, ActionTable, DecisionRules, Segments
from drl_envs.arrays import Floats, Ints
from drl_envs.labels import ModelLabels

# A return this close to a table's threshold, relative to the largest one, counts as equal to it.
RELATIVE_SLACK = 1e-10


def tabulate_rules(
    rules: DecisionRules,
    origin: int,
    horizon: int | None,
    labels: ModelLabels,
    rewards: Floats | None,
) -> pd.DataFrame:
    """Return the table of `RiskPolicy.to_frame`, for the episodes with this `origin`.

    With a `horizon`, it omits the ranges that no sum of the model's `rewards` reaches.
    """
    table = rules.tables[rules.table_indices[origin]]
    (rows, highs, actions), lows = table.list_segments()
    steps, states = np.divmod(rows, len(labels.states))
    columns = {"step": steps} if horizon or len(table.defaults) > 1 else {}
    columns["state"] = labels.states.decode(states)
    order = np.lexsort((highs if labels.has_costs else -highs, rows))
    if table.segments.rows.size:
        returns = rules.initial_budgets[origin] - rules.gamma**steps * np.stack([highs, lows])
        # The tolerance of the lookup is rounded away, so that lattice values print as such.
        returns = returns.round(-int(np.ceil(np.log10(10 * rules.slack)))) + 0.0
        if rewards is not None and horizon == len(table.defaults):
            returns = _clip_ranges(returns, steps, rules.gamma, rewards)
            order = order[returns[0, order] < returns[1, order]]
        if labels.has_costs:
            columns |= zip(COST_COLUMNS, 0 - returns[::-1], strict=True)
        else:
            columns |= zip(RETURN_COLUMNS, returns, strict=True)
    frame = pd.DataFrame(columns | {"action": labels.actions.decode(actions.astype(np.intp))})
    frame = frame.take(order).reset_index(drop=True)
    # Read back, a table ends the episode after its last step, which here may serve all later ones.
    is_complete = "step" not in columns or horizon == len(table.defaults)
    frame.attrs = {"gamma": rules.gamma, "is_complete": is_complete}
    return frame


def _clip_ranges(returns: Floats, steps: Ints, gamma: float, rewards: Floats) -> Floats:
    """Make infinite the ends (2, n) that no return so far can cross, which empties some ranges."""
    weights = np.append(0, np.cumsum(gamma ** np.arange(steps.max())))[steps]
    margin = RELATIVE_SLACK * np.abs(rewards).max()
    lowest, highest = weights * (rewards.min() - margin), weights * (rewards.max() + margin)
    return np.where(returns <= lowest, -np.inf, np.where(returns > highest, np.inf, returns))


def build_rules(
    defaults: Ints, rows: Ints, returns: Floats, actions: Ints, gamma: float, labels: ModelLabels
) -> DecisionRules:
    """Return the rules in which the row ``step * S + state`` takes an action in a range of returns.

    `returns` (2, n) holds both ends of each range. `defaults` (L, S) serve the rows with none.
    """
    order = np.lexsort((*returns[::-1], rows))
    rows, (lows, highs), actions = rows[order], returns[:, order], actions[order]
    steps, states = np.divmod(rows, len(labels.states))
    is_first, is_last = np.diff(rows, prepend=-1) != 0, np.diff(rows, append=-1) != 0
    is_invalid = (lows != np.where(is_first, -np.inf, np.roll(highs, 1))) | ~(lows <= highs)
    for index in np.flatnonzero(is_invalid | (is_last & (highs != np.inf)))[:1]:
        raise ValueError(
            f"the ranges of policy in {labels.states.format_label(states[index])} at step "
            f"{steps[index]} must run from -inf to inf, with no gap or overlap"
        )
    thresholds = -lows / np.maximum(gamma**steps, MIN_DISCOUNT)
    table = ActionTable.from_segments(defaults, [Segments(rows, thresholds, actions)])
    slack = RELATIVE_SLACK * (np.abs(lows[np.isfinite(lows)]).max(initial=0) or 1)
    return DecisionRules.from_table(table, gamma, np.zeros(len(labels.states) + 1), slack)
