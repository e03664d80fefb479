"""The empirical model of a log, on which any policy can be evaluated."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from drl_agents.estimation.sensitivity import PolicyModel
from drl_agents.logs.transitions import LoggedTransitions
from drl_agents.logs.truncation import CountedLog, count_log
from drl_agents.numerics.sparse import expand_row_indices
from drl_agents.planning.chain import NoFiniteReturn
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class LogModel:
    """A `log` and its `counts`.

    Attributes
    ----------
    given_return : float or None
        The `unknown_return` that the user passed.
    user_states : ndarray of int, shape (S,)
        The user's state for each state of `log`, which may also contain the step.
    """

    log: LoggedTransitions
    counts: CountedLog
    gamma: float
    given_return: float | None
    user_states: Ints

    @classmethod
    def fit(cls, log: LoggedTransitions, gamma: float, unknown_return: float | None) -> LogModel:
        counts = count_log(log, gamma, unknown_return)
        return cls(log, counts, gamma, unknown_return, np.arange(len(log.state_labels)))

    @property
    def visits(self) -> Floats:
        return self.counts.model.visits

    @cached_property
    def logged_policy(self) -> Floats:
        """The action frequencies, (S, A).

        An unknown state takes the most frequent action overall, and a terminal state action 0.
        """
        counts = self.visits.copy()
        counts[self.counts.is_unknown, counts.sum(axis=0).argmax()] = 1
        counts[~counts.any(axis=1), 0] = 1
        frequencies: Floats = counts / counts.sum(axis=1, keepdims=True)
        return frequencies

    @cached_property
    def mdp(self) -> FiniteMDP:
        """The model in which the logged actions are allowed."""
        counts = self.counts
        # A state that occurs only after termination has the return 0.
        returns = np.where(counts.is_unknown | self.visits.any(axis=1), counts.unknown_return, 0.0)
        mask = self.logged_policy > 0
        return counts.model.to_mdp(gamma=self.gamma, action_mask=mask, unknown_return=returns)

    @cached_property
    def logged(self) -> PolicyModel:
        """`mdp` under `logged_policy`."""
        can_end = self.gamma < 1 or self.log.terminated.any() or self.counts.unknown_weight
        if not can_end and self.log.rewards.any():
            raise NoFiniteReturn(
                "no episode of the log terminates, so at gamma=1 its rewards have no finite "
                'sum; set gamma < 1, or last_row="ending" to count only the logged steps'
            )
        return PolicyModel.from_mdp(self.mdp, self.logged_policy, self.gamma)

    @cached_property
    def unknown_range(self) -> tuple[float, float]:
        """A pessimistic and an optimistic return for a pair that is not in the log."""
        if self.given_return is not None:
            return self.given_return, self.given_return
        lowest_value = self.logged.values[self.visits.any(axis=1)].min(initial=0)
        highest_value = self.logged.q_values[self.visits > 0].max(initial=0)
        return float(min(lowest_value, self.counts.unknown_return)), float(highest_value)

    def build_mdp(
        self, action_mask: Bools | None, unknown_return: float | None = None
    ) -> FiniteMDP:
        """Return `mdp` with another mask and, optionally, another return for unlogged pairs."""
        mdp, pairs = self.mdp, expand_row_indices(self.mdp.offsets)
        rewards = mdp.rewards
        if unknown_return is not None:
            rewards = np.where(self.visits.ravel()[pairs] > 0, rewards, unknown_return)
        return FiniteMDP(
            mdp.n_states,
            mdp.n_actions,
            pairs,
            mdp.probabilities,
            mdp.next_states,
            rewards,
            mdp.terminated,
            initial_distribution=mdp.initial_distribution,
            action_mask=action_mask,
            policy_mask=self.visits > 0,
            gamma=self.gamma,
        )

    def compute_td_errors(self, values: Floats) -> Floats:
        """Return r + γV(s') - V(s) for each row; 0 where the next state is unobserved."""
        log = self.log
        next_values = np.where(log.terminated, 0, self.gamma * values[log.next_states])
        errors: Floats = (log.rewards + next_values - values[log.states]) * (log.next_states >= 0)
        return errors

    def add_step_to_states(self) -> LogModel:
        """Return the model whose states are the (step, state) that occur, ordered by step."""
        log, n_states = self.log, len(self.user_states)
        keys = log.steps * n_states + log.states
        continues = ~log.terminated & (log.next_states >= 0)
        next_keys = np.where(continues, (log.steps + 1) * n_states + log.next_states, keys)
        distinct_keys, codes = np.unique(np.append(keys, next_keys), return_inverse=True)
        states, next_states = np.split(codes, 2)
        n_actions = len(log.action_labels)
        step_log = replace(
            log,
            state_labels=distinct_keys.tolist(),
            pairs=states * n_actions + log.pairs % n_actions,
            next_states=np.where(log.next_states < 0, -1, next_states),
        )
        model = LogModel.fit(step_log, self.gamma, self.given_return)
        return replace(model, user_states=distinct_keys % n_states)
