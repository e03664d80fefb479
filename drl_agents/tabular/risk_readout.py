"""The policy with which an agent acts on a risk objective, and that policy's return."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import Objective, select_best_action
from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.planning.chain import Chain
from drl_agents.planning.end_components import END_COMPONENT_GAMMA, find_end_component_pairs
from drl_agents.planning.expected_utility import find_utility
from drl_agents.planning.greedy_policy import ImprovedPolicy, build_greedy_policy
from drl_agents.planning.risk.memory import REMEDY, UnknownReward
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.planning.risk.rules import ActionTable, DecisionRules
from drl_agents.tabular.distribution_estimates import DistributionEstimates
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.learners.budgets import BudgetLearner
from drl_agents.tabular.learners.model_based import ModelBasedLearner
from drl_envs import FiniteMDP, Index
from drl_envs.arrays import Floats
lazy from drl_agents.planning.evaluation.evaluate import evaluate
lazy from drl_agents.planning.solve import solve


@dataclass(frozen=True)
class RiskReadout:
    """Works on observation indices. Its results are cached until the learner has new samples.

    `swept_model` is that of a generative agent's env, and `limit` an episode's step limit.
    """

    learner: Learner
    swept_model: FiniteMDP | None
    limit: int | None

    @property
    def can_infer_rewards(self) -> bool:
        return self.learner.statistics.counts is not None or self.swept_model is not None

    def check_memory(self, state: Any) -> Any:
        """Return `predict`'s state, if rewards can be inferred; else None, which ranks actions."""
        if self.can_infer_rewards:
            return state
        if state is not None and self.learner.task.horizon is not None:
            raise UnknownReward(
                f"the agent has no model of the rewards: pass env to load, {REMEDY}"
            )
        return None

    def get_policy(self, objective: Objective) -> RiskPolicy:
        """Return the agent's best policy for `objective`."""
        if isinstance(self.learner, BudgetLearner) and objective != self.learner.settings.objective:
            raise ValueError(
                f"the agent has learned {self.learner.settings.objective}, not {objective}"
            )
        key = "policy", objective, self._get_horizon(), self.can_infer_rewards
        return self.learner.get_cached(key, lambda: self._build_policy(objective))

    def compute_distribution(
        self, objective: Objective, state: int | None, action: int | None
    ) -> ReturnDistribution:
        """Return the policy's return in the empirical model, from `state` or from the start.

        The learned values are maxima over noisy estimates, and would flatter the policy.
        """
        horizon, gamma = self._get_horizon() or math.inf, self.learner.task.gamma
        evaluation = self.learner.get_cached(
            ("risk_evaluation", objective, horizon),
            lambda: evaluate(self._get_model(), self.get_policy(objective), gamma, horizon=horizon),
        )
        first_action = None if action is None else Index(action)
        Z = (
            evaluation.start
            if state is None
            else evaluation.distribution(Index(state), first_action)
        )
        # A certificate would bound only the numerical error, not the sampling error.
        return ReturnDistribution(Z.atoms, Z.probabilities)

    def _get_horizon(self) -> int | None:
        return min(filter(None, (self.limit, self.learner.task.horizon)), default=None)

    def _get_model(self) -> FiniteMDP:
        """Return the empirical model, else the swept one, else one that has only the starts."""
        learner, task = self.learner, self.learner.task
        if learner.statistics.counts is not None:
            return learner.get_cached(
                "pooled_model",
                lambda: learner.statistics.pool_steps().build_empirical_mdp(
                    learner.get_visited_model().unknown_return
                ),
            )
        counts = CountedModel(task.n_observations, task.n_actions)
        counts.starts = learner.statistics.starts[:: task.n_steps]
        return self.swept_model or counts.to_mdp()

    def _build_policy(self, objective: Objective) -> RiskPolicy:
        learner, task, mdp = self.learner, self.learner.task, self._get_model()
        if isinstance(learner, ModelBasedLearner):
            return solve(mdp, objective=objective, horizon=self._get_horizon())
        setting, preferences = (mdp, objective, task.gamma, task.horizon), self._rank_actions(mdp)
        if isinstance(learner, BudgetLearner):
            return build_greedy_policy(
                *setting, learner.estimate_utilities(preferences), preferences
            )
        if task.gamma > END_COMPONENT_GAMMA and task.horizon is None:
            # Postponing the greedy action is as good as taking it, but noise would repeat that.
            is_idle = find_end_component_pairs(Chain.from_pairs(mdp, task.gamma), mdp.action_mask)
            preferences[is_idle & (preferences < np.inf)] = -np.inf
        if (utility := find_utility(objective)) is not None:
            estimates = DistributionEstimates(learner, utility)
            return build_greedy_policy(*setting, estimates, preferences, ImprovedPolicy)
        rules = DecisionRules.from_table(self._rank_by_risk(objective, preferences), task.gamma)
        return ImprovedPolicy(mdp, rules, task.horizon, None, math.nan, math.nan, objective)

    def _rank_actions(self, mdp: FiniteMDP) -> Floats:
        """Return the means (S, A), with ∞ for the greedy action and -∞ for those with none."""
        learner, is_allowed = self.learner, self.learner.statistics.action_mask
        is_candidate = is_allowed & learner.get_estimated_mask()
        preferences = np.where(is_candidate, learner.compute_q_values(), -np.inf)
        # With a horizon, an unvisited state takes an action that was tried at another step.
        was_tried = mdp.action_mask.repeat(learner.task.n_steps, axis=0) & is_allowed
        fallbacks = (1 * was_tried + is_allowed).argmax(axis=1)
        actions = np.where(is_candidate.any(axis=1), learner.get_greedy_actions(), fallbacks)
        np.put_along_axis(preferences, actions[:, None], np.inf, axis=1)
        return preferences

    def _rank_by_risk(self, objective: Objective, preferences: Floats) -> ActionTable:
        """Return the actions whose distributions maximise an objective that has no budget."""
        learner, actions = self.learner, preferences.argmax(axis=1)
        for state, is_candidate in enumerate(preferences > -np.inf):
            if (candidates := np.flatnonzero(is_candidate)).size > 1:
                pairs = state * learner.task.n_actions + candidates[:, None]
                distributions = [learner.mix_pairs(pair, np.ones(1)) for pair in pairs]
                actions[state] = candidates[select_best_action(distributions, objective)]
        return ActionTable(actions.reshape(-1, learner.task.n_steps).T.copy())


class _CurrentTracker:
    """Stands for the tracker of whichever policy the agent has when it is used."""

    def __init__(self, get_policy: Callable[[], RiskPolicy]) -> None:
        self._get_policy = get_policy

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling looks up names before `_get_policy` is set.
            raise AttributeError(name)
        return getattr(self._get_policy()._tracker, name)


def wrap_env(env: gym.Env[Any, Any], get_policy: Callable[[], RiskPolicy]) -> gym.Env[Any, Any]:
    """Return `RiskPolicy.wrap` of an env, for a policy that changes while its agent learns."""
    policy: Any = copy.copy(get_policy())
    policy._tracker = _CurrentTracker(get_policy)
    wrapped: gym.Env[Any, Any] = policy.wrap(env)
    return wrapped
