"""The statistics of the samples that an agent has seen, and its empirical model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.estimation.unknown_return import estimate_unknown_return
from drl_agents.planning.chain import Chain
from drl_agents.planning.policies import encode_one_hot, restrict_policy
from drl_agents.tabular.task import Task
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints


class TransitionBatch(NamedTuple):
    """Transitions, and the initial states of the episodes that began among them."""

    pairs: Ints
    next_states: Ints
    rewards: Floats
    terminated: Bools
    starts: Ints


class VisitedModel(NamedTuple):
    """The empirical model of the seen `states`, reindexed from 0, and the policy on it.

    A state in which the agent has not acted terminates with the reward `unknown_return`.
    """

    states: Ints
    mdp: FiniteMDP
    policy: Floats | None
    unknown_return: float = 0.0


class SampleStatistics:
    """Visit counts, observed action masks, initial states and, optionally, outcome counts.

    `truncation_step` is the length of the longest truncated episode, or 0 if there was none.
    """

    state_names = ("sample_count", "visits", "action_mask", "starts", "truncation_step")

    def __init__(self, task: Task, counts_outcomes: bool, is_generative: bool) -> None:
        self.task = task
        self.sample_count = self.truncation_step = 0
        self.visits = np.zeros(task.shape, dtype=np.int64)
        self.action_mask = np.ones(task.shape, dtype=np.bool_)
        self.starts = np.zeros(task.n_states)
        self.counts = CountedModel(*task.shape, exact=is_generative) if counts_outcomes else None

    def set_model(self, mdp: FiniteMDP) -> None:
        """Copy the action mask and the initial distribution of a model that will be swept."""
        self.action_mask, self.starts = mdp.action_mask.copy(), mdp.initial_distribution.copy()

    def compute_sweep_mask(self) -> Bools:
        """Return the pairs that a sweep samples, (S, A)."""
        policy = self.task.policy
        return self.action_mask if policy is None else self.action_mask | (policy > 0)

    def add_sweeps(self, sweep_count: int) -> None:
        is_swept = self.compute_sweep_mask()
        self.visits += sweep_count * is_swept
        self.sample_count += sweep_count * int(np.count_nonzero(is_swept))

    def count_outcomes(self, mdp: FiniteMDP, outcomes: Ints) -> None:
        """Add the outcome indices (sweeps, S*A) of `mdp` to `counts`."""
        assert self.counts is not None
        pairs = np.flatnonzero(self.compute_sweep_mask())
        outcomes = outcomes.take(pairs, axis=1)
        self.counts.add(
            np.broadcast_to(pairs, outcomes.shape),
            mdp.next_states.take(outcomes),
            mdp.rewards.take(outcomes),
            mdp.terminated.take(outcomes),
        )

    def add_batch(self, batch: TransitionBatch) -> None:
        assert self.counts is not None
        self.counts.add(batch.pairs, batch.next_states, batch.rewards, batch.terminated)
        np.add.at(self.visits.ravel(), batch.pairs, 1)
        np.add.at(self.starts, batch.starts, 1.0)
        self.sample_count += batch.pairs.size

    def pool_steps(self) -> SampleStatistics:
        """Return the statistics by observation, summed over the steps of the task's horizon."""
        if (horizon := self.task.horizon) is None:
            return self
        assert self.counts is not None
        task = replace(self.task, horizon=None, policy=None)
        pooled = SampleStatistics(task, counts_outcomes=True, is_generative=True)
        assert pooled.counts is not None
        pooled.starts[:] = self.task.split_steps(self.starts).sum(axis=0)
        pairs, next_states, rewards, terminated, counts = self.counts.get_outcomes()
        states, actions = np.divmod(pairs, task.n_actions)
        pairs, is_last = states // horizon * task.n_actions + actions, (states + 1) % horizon == 0
        # The last step always terminates, so it describes only the pairs that have no other.
        is_kept = ~(is_last & np.isin(pairs, pairs[~is_last]))
        pooled.counts.add(pairs, next_states // horizon, rewards, terminated, counts * is_kept)
        return pooled

    def build_empirical_mdp(self, unknown_return: float, states: Ints | None = None) -> FiniteMDP:
        """Return the empirical model over `states`, or over all."""
        assert self.counts is not None
        self.counts.starts = self.starts
        return self.counts.to_mdp(
            gamma=self.task.gamma,
            action_mask=self.action_mask if self.task.policy is None else None,
            unknown_return=unknown_return,
            states=states,
        )

    def build_visited_model(self, q_values: Floats) -> VisitedModel:
        """Return the empirical model without the unseen states, which would only add work.

        The unknown return is that of the evaluated policy, or of the greedy one in `q_values`.
        """
        assert self.counts is not None
        self.counts.starts = self.starts
        states = self.counts.list_seen_states()
        mdp, policy = self.build_empirical_mdp(0.0, states), self.task.policy
        if policy is not None:
            policy = restrict_policy(policy[states], mdp.action_mask)
        state_counts = self.counts.visits[states].sum(axis=1)
        # Without a negative reward no state has a negative value.
        if state_counts.all() or mdp.rewards.min() >= 0:
            return VisitedModel(states, mdp, policy)
        actions = np.where(mdp.action_mask, q_values[states], -np.inf).argmax(axis=1)
        rows = encode_one_hot(actions, mdp.n_actions) if policy is None else policy
        chain = Chain.from_policy(mdp, rows, self.task.gamma)
        # A policy that never terminates must have a finite value too.
        discount = min(self.task.gamma, self.sample_count / (self.sample_count + 1))
        unknown_return, _ = estimate_unknown_return(
            chain.graph * discount, chain.mean_rewards, 1.0 * (state_counts == 0), state_counts
        )
        mdp = self.build_empirical_mdp(unknown_return, states)
        return VisitedModel(states, mdp, policy, unknown_return)
