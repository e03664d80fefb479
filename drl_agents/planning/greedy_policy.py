"""The policy that is greedy in estimates of E u(Z(s, a) - b), for each budget b."""

import math
from typing import Protocol

import numpy as np

from drl_agents.core.objectives import Objective
from drl_agents.planning.expected_utility import Utility, get_utility
from drl_agents.planning.risk.memory import FallbackTracker
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.planning.risk.rules import ActionTable, DecisionRules, Segments
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints

# Relative to the largest of their kind, budgets or utilities that are this close count as equal.
RELATIVE_SLACK = 1e-11
# A change of action is located within 2⁻¹² of the distance between two listed budgets.
BISECTION_COUNT = 12
PAIRS_PER_CHUNK, MAX_START_BUDGETS = 256, 512


class UtilityEstimates(Protocol):
    """An agent's estimates. With a horizon H, a state is ``model state * H + step``."""

    def list_budgets(self, states: Ints) -> Floats:
        """Return non-decreasing budgets (n, K) that resolve every change of the best action."""

    def compute_utilities(self, states: Ints, budgets: Floats) -> Floats:
        """Return E u(Z(s, a) - b), (n, A, K), for each state's row of `budgets` (n, K)."""


class ImprovedPolicy(RiskPolicy):
    """One step of policy improvement on the mean-optimal policy, which it takes when in doubt."""

    tracker_class = FallbackTracker

    def _warn_if_under_way(self, states: Ints) -> None:
        """Do not: restarting at every step ranks the actions by the objective."""


def build_greedy_policy(
    mdp: FiniteMDP,
    objective: Objective,
    gamma: float,
    horizon: int | None,
    estimates: UtilityEstimates,
    preferences: Floats,
    policy_class: type[RiskPolicy] = RiskPolicy,
) -> RiskPolicy:
    """Return the greedy policy, with a `value` and a `gap` of NaN.

    `preferences` (S·H, A) break ties, and are -∞ for the actions to exclude. The preferred action
    is also taken beyond the listed budgets. `mdp` gives the initial distribution and the rewards.
    """
    utility, step_count = get_utility(objective), horizon or 1
    states = np.arange(len(preferences))
    rows = states % step_count * mdp.n_states + states // step_count
    segments, budget_scale = list[Segments](), 0.0
    initial_budgets = np.empty(states.size)
    for chunk in _split_states(states, mdp.n_actions):
        budgets = estimates.list_budgets(chunk)
        actions, best = _query_greedy(estimates, preferences, chunk, budgets)
        initial_budgets[chunk] = utility.select_budgets(budgets, best)
        changes = _locate_changes(estimates, preferences, chunk, budgets, actions)
        segments.append(changes._replace(rows=rows[changes.rows]))
        budget_scale = max(budget_scale, float(np.abs(budgets).max()))
    start_budget = _select_start_budget(utility, estimates, preferences, mdp)
    initial_budgets = np.append(initial_budgets[::step_count], start_budget)
    slack = RELATIVE_SLACK * (budget_scale or 1)
    if utility.threshold is not None:
        initial_budgets += 2 * slack
    defaults = preferences.argmax(axis=1).reshape(-1, step_count).T.copy()
    table = ActionTable.from_segments(defaults, segments)
    rules = DecisionRules.from_table(table, gamma, initial_budgets, slack)
    return policy_class(mdp, rules, horizon, None, math.nan, math.nan, objective)


def select_greedy_actions(utilities: Floats, preferences: Floats) -> Ints:
    """Return the best actions (n, K) in `utilities` (n, A, K); `preferences` (n, A) break ties."""
    order = np.argsort(preferences, axis=1, kind="stable")
    ranks = order.argsort(axis=1).astype(np.min_scalar_type(order.shape[1]))
    is_allowed = (preferences > -np.inf)[:, :, None]
    best = utilities.max(axis=1, keepdims=True, where=is_allowed, initial=-np.inf)
    best -= RELATIVE_SLACK * np.abs(best).max(axis=2, keepdims=True)
    # NumPy finds a maximum over a middle axis many times faster than its index.
    best_ranks = ((utilities >= best) * (ranks[:, :, None] * is_allowed)).max(axis=1)
    actions: Ints = order.take(best_ranks + np.arange(0, order.size, order.shape[1])[:, None])
    return actions


def _query_greedy(
    estimates: UtilityEstimates, preferences: Floats, states: Ints, budgets: Floats
) -> tuple[Ints, Floats]:
    """Return the greedy actions (n, K) of `states` at `budgets`, and their utilities."""
    utilities = estimates.compute_utilities(states, budgets)
    actions = select_greedy_actions(utilities, preferences[states])
    return actions, np.take_along_axis(utilities, actions[:, None], axis=1)[:, 0]


def _locate_changes(
    estimates: UtilityEstimates, preferences: Floats, states: Ints, budgets: Floats, actions: Ints
) -> Segments:
    """Return the ranges of budgets that have one action, with their states as the rows."""
    rows, columns = (actions[:, :-1] != actions[:, 1:]).nonzero()
    owners, lower_actions = states[rows], actions[rows, columns]
    lows, highs = budgets[rows, columns], budgets[rows, columns + 1]
    for _ in range(BISECTION_COUNT if rows.size else 0):
        middles = (lows + highs) / 2
        middle_actions, _ = _query_greedy(estimates, preferences, owners, middles[:, None])
        is_below = middle_actions[:, 0] == lower_actions
        lows, highs = np.where(is_below, middles, lows), np.where(is_below, highs, middles)
    return Segments(
        np.concatenate([states, owners, states]),
        np.concatenate([np.nextafter(budgets[:, 0], -np.inf), lows, budgets[:, -1]]),
        np.concatenate([preferences[states].argmax(axis=1), lower_actions, actions[:, -1]]),
    )


def _select_start_budget(
    utility: Utility, estimates: UtilityEstimates, preferences: Floats, mdp: FiniteMDP
) -> float:
    """Return the best budget for the initial distribution, which all of its states share."""
    step_count = len(preferences) // mdp.n_states
    chunks = _split_states(np.flatnonzero(mdp.initial_distribution) * step_count, mdp.n_actions)
    budgets = np.unique(np.concatenate(list(map(estimates.list_budgets, chunks)), axis=None))
    budgets = budgets[:: math.ceil(budgets.size / MAX_START_BUDGETS)]
    total = np.zeros(budgets.size)
    for states in chunks:
        _, best = _query_greedy(estimates, preferences, states, np.tile(budgets, (states.size, 1)))
        total += mdp.initial_distribution[states // step_count] @ best
    return float(utility.select_budgets(budgets, total))


def _split_states(states: Ints, n_actions: int) -> list[Ints]:
    return np.array_split(states, min(states.size, states.size * n_actions // PAIRS_PER_CHUNK + 1))
