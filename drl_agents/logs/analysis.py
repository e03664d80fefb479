"""Choosing the method by which a log evaluates each policy, and the policy to recommend."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drl_agents.estimation.bootstrap import BootstrapConfig, Replicates
from drl_agents.estimation.selection_bias import RELATIVE_ERROR, estimate_selection_bias
from drl_agents.estimation.sensitivity import MAX_DISCOUNT, PolicyModel
from drl_agents.logs.doubly_robust import estimate_doubly_robust_mean
from drl_agents.logs.episode_returns import EpisodeReturns, complete_returns
from drl_agents.logs.improvement import ActionSelection, is_gain_significant, select_actions
from drl_agents.logs.model import LogModel
from drl_agents.logs.model_checks import ModelChecks
from drl_agents.logs.model_estimates import compute_reach_probability, estimate_from_model
from drl_agents.logs.policy_estimate import MAX_UNSUPPORTED, Method, PolicyEstimate
from drl_agents.logs.resampling import LogResampler, count_segments_by_state, is_few_long_runs
from drl_agents.logs.return_estimates import estimate_by_importance_sampling, estimate_logged_policy
from drl_agents.logs.termination import NEGLIGIBLE_DISCOUNT
from drl_agents.planning.chain import NoFiniteReturn
from drl_agents.planning.values import solve_mean
from drl_envs.arrays import Bools, Floats

# The model with the step is accepted only if this fraction of its rows could be tested.
MIN_TESTABLE_FRACTION = 0.5
# Importance sampling omits the episodes that leave the log, so they must be this rare.
MAX_IMPORTANCE_UNSUPPORTED = 0.01


class Proposal(NamedTuple):
    """The `policy` (S, A) that was selected on the counts of `model`, by `scores` (S, A)."""

    model: LogModel
    policy: Floats
    scores: Floats


@dataclass(frozen=True, eq=False)
class LogAnalysis:
    """The `model` of the user's states, its action `selection`, and all that is derived lazily.

    `min_visits` is None if the improvement is not cautious. `assume_markov` skips all tests.
    """

    model: LogModel
    selection: ActionSelection
    min_visits: int | None
    assume_markov: bool
    _test_results: dict[bytes, bool] = field(default_factory=dict)

    @cached_property
    def valid_model(self) -> LogModel | None:
        """`model` or else the model with the step, if it fits the behaviour policy's rows."""
        if self.assume_markov or ModelChecks(self.model).fits_logged_policy():
            return self.model
        log = self.model.log
        # With few episodes, each state of the model with the step has too few rows to be tested.
        if is_few_long_runs(log, self.model.gamma) or not log.terminated.any():
            return None
        model = self.model.add_step_to_states()
        checks = ModelChecks(model)
        is_complete = model.counts.unknown_weight < NEGLIGIBLE_DISCOUNT
        if is_complete and checks.testable_fraction >= MIN_TESTABLE_FRACTION:
            return model if checks.fits_logged_policy() else None
        return None

    @cached_property
    def proposal(self) -> Proposal:
        """The policy that the lower confidence bounds select. It never depends on the step."""
        model, selection, gamma = self.model, self.selection, self.model.gamma
        if (valid := self.valid_model) is not None and valid is not model:
            # By the performance difference lemma, a policy's gain is its sum of these TD errors.
            rewards = valid.compute_td_errors(valid.logged.values)
            gamma = min(gamma, MAX_DISCOUNT)
            model = LogModel.fit(replace(model.log, rewards=rewards), gamma, None)
            selection = select_actions(
                model.mdp, gamma, model.visits, model.logged_policy, self.min_visits
            )
        policy = solve_mean(model.build_mdp(selection.action_mask), gamma).policy_probabilities
        return Proposal(model, policy, selection.lower_bounds)

    @cached_property
    def improved_policy(self) -> Floats:
        """The proposed policy if its gain is significant, and otherwise the behaviour policy."""
        policy = self.proposal.policy
        if self.min_visits is None:
            return policy
        if model := self._find_model(policy):
            is_significant = is_gain_significant(
                model.logged, policy[model.user_states], model.visits
            )
        else:
            resampler = LogResampler.from_model(self.model, BootstrapConfig())
            gain = self.estimate_proposal(resampler).compute_gain(self.estimate_logged(resampler))
            is_significant = gain.compute_intervals(resampler.config.confidence)[0].low > 0
        return policy if is_significant else self.model.logged_policy

    def can_use_model(self, policy: Floats) -> bool:
        """Return whether `valid_model` also passes the tests that depend on `policy` (S, A)."""
        model = self.valid_model
        if model is None or self.assume_markov:
            return model is not None
        if (key := policy.tobytes()) not in self._test_results:
            checks, target = ModelChecks(model), self._build_target(model, policy)
            is_unconfounded = checks.has_markov_actions(target.policy, may_use_step=True)
            self._test_results[key] = is_unconfounded and checks.fits_policy(target)
        return self._test_results[key]

    def estimate_logged(self, resampler: LogResampler) -> PolicyEstimate:
        """Evaluate the behaviour policy."""
        model = self.valid_model
        if model and is_few_long_runs(model.log, model.gamma):
            return estimate_from_model(
                model, model.logged_policy, "model", resampler, is_logged_policy=True
            )
        return estimate_logged_policy(model or self.model, self._returns, resampler, bool(model))

    def estimate_proposal(self, resampler: LogResampler) -> PolicyEstimate:
        """Evaluate the proposed policy on new episodes, without its selection bias."""
        model, policy, scores = self.proposal
        selected = PolicyModel.from_mdp(model.mdp, policy, model.gamma).limit_discount()
        if self._find_model(policy) is model:
            # New episodes reach unlogged states, where the behaviour policy continues, about as
            # often as logged ones reach states that no other episode did (Good and Turing).
            is_novel = self._flag_novel_pairs(model)
            policy = np.where(is_novel, model.logged_policy, policy)
            scores = np.where(is_novel, -np.inf, scores)
            return estimate_from_model(
                model, policy, "model", resampler, selected=(selected, scores)
            )
        arguments = selected, scores, model.visits, selected.differentiate_mean(), resampler.rng
        biases = estimate_selection_bias(*arguments, n_jobs=resampler.config.n_jobs)
        bias = max(0.0, float((1 + RELATIVE_ERROR) * biases.sum()))
        return self.estimate_policy(policy, resampler).subtract_bias(bias)

    def estimate_policy(self, policy: Floats, resampler: LogResampler) -> PolicyEstimate:
        """Evaluate a `policy` (S, A) that was chosen without the log."""
        if model := self._find_model(policy):
            method: Method = "model" if model is self.model else "model with the step"
            policy = policy[model.user_states]
            try:
                estimate = estimate_from_model(model, policy, method, resampler)
            except NoFiniteReturn:
                note = "unknown, because at gamma=1 it enters a loop that no logged row leaves."
                return PolicyEstimate.build_unknown(len(resampler.weights), note)
            novelty = compute_reach_probability(model, policy, self._flag_novel_pairs(model))
            if novelty > MAX_UNSUPPORTED:
                return estimate.remove_intervals(
                    f"no intervals, because with a probability of {novelty:.0%} it reaches a state "
                    "that only one episode visited, so it would often reach unlogged states."
                )
            return estimate
        if not ModelChecks(self.model).has_markov_actions(policy, may_use_step=False):
            reason = "the logged actions depend on more than the state, so they may be confounded"
        elif self.compute_support(policy) < 1 - MAX_IMPORTANCE_UNSUPPORTED:
            reason = "it takes actions that the log lacks"
        else:
            return estimate_by_importance_sampling(self.model, policy, self._returns, resampler)
        return PolicyEstimate.build_unknown(len(resampler.weights), f"unknown, because {reason}.")

    def estimate_doubly_robust(self, policy: Floats, resampler: LogResampler) -> Replicates:
        """Return the doubly robust mean of `policy` (S, A)."""
        model = self.valid_model or self.model
        return estimate_doubly_robust_mean(model, self._build_target(model, policy), resampler)

    def compute_support(self, policy: Floats) -> float:
        """Return 1 minus the discounted probability that `policy` takes an unlogged pair."""
        model = self.valid_model or self.model
        return 1 - compute_reach_probability(model, policy[model.user_states], model.visits == 0)

    @cached_property
    def _returns(self) -> EpisodeReturns:
        return complete_returns(self.valid_model or self.model)

    def _find_model(self, policy: Floats) -> LogModel | None:
        return self.valid_model if self.can_use_model(policy) else None

    @staticmethod
    def _build_target(model: LogModel, policy: Floats) -> PolicyModel:
        mdp = model.build_mdp(None, model.unknown_range[0])
        return PolicyModel.from_mdp(mdp, policy[model.user_states], model.gamma).limit_discount()

    @staticmethod
    def _flag_novel_pairs(model: LogModel) -> Bools:
        """Flag the pairs, (S, A), of the states that only one episode visited."""
        return np.broadcast_to((count_segments_by_state(model) == 1)[:, None], model.visits.shape)
