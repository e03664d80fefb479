"""The policy of a discrete agent with an objective, as a table for the planners."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from drl_agents.deep.budgets import BUDGET_LIMIT, BudgetTracker
from drl_agents.planning.greedy_policy import build_greedy_policy
from drl_agents.planning.risk.policy import RiskPolicy
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints

# Changes of action are sought between this many budgets, which are densest near the returns.
BUDGET_COUNT = 256
ROWS_PER_CHUNK = 2048


@dataclass(frozen=True)
class NetworkScores:
    """`UtilityEstimates` from `compute_scores(states, steps, budgets)`, which gives (n, A)."""

    compute_scores: Callable[[Ints, Ints, Floats], Floats]
    budgets: Floats
    step_count: int

    def list_budgets(self, states: Ints) -> Floats:
        return np.tile(self.budgets, (states.size, 1))

    def compute_utilities(self, states: Ints, budgets: Floats) -> Floats:
        model_states, steps = np.divmod(states.repeat(budgets.shape[1]), self.step_count)
        chunks = [slice(i, i + ROWS_PER_CHUNK) for i in range(0, budgets.size, ROWS_PER_CHUNK)]
        flat = budgets.ravel()
        scores = [
            self.compute_scores(model_states[rows], steps[rows], flat[rows]) for rows in chunks
        ]
        return np.concatenate(scores).reshape(*budgets.shape, -1).swapaxes(1, 2)


def build_risk_policy(
    mdp: FiniteMDP,
    tracker: BudgetTracker,
    compute_scores: Callable[[Ints, Ints, Floats], Floats],
    masks: Bools,
) -> RiskPolicy:
    """Return the policy that maximises `compute_scores` over the actions of `masks` (S, A)."""
    assert tracker.objective is not None
    objective, horizon, step_count = tracker.objective, tracker.horizon, tracker.horizon or 1
    deviations = np.sinh(np.linspace(-1, 1, BUDGET_COUNT) * np.arcsinh(BUDGET_LIMIT))
    scores = NetworkScores(compute_scores, tracker.locate_budgets(deviations), step_count)
    states = np.arange(mdp.n_states * step_count)
    at_limit = scores.compute_utilities(states, np.full((states.size, 1), scores.budgets[-1]))
    preferences = np.where(masks.repeat(step_count, axis=0), at_limit[:, :, 0], -np.inf)
    policy = build_greedy_policy(mdp, objective, tracker.gamma, horizon, scores, preferences)
    rules, _ = policy.get_rules(mdp)
    # As in `predict`, every initial state has the same budget.
    budgets = np.where(np.isnan(rules.initial_budgets), np.nan, tracker.first_budget)
    rules = replace(rules, initial_budgets=budgets)
    return RiskPolicy(mdp, rules, horizon, None, np.nan, np.nan, objective)
