"""The Markov chain that a policy induces at each step of an episode."""

from functools import cached_property
from typing import Any

import numpy as np

from drl_agents.planning.chain import Chain
from drl_agents.planning.policies import (
    encode_one_hot,
    has_memory,
    sample_actions,
    tabulate_model_policy,
    tabulate_step_policy,
)
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints

MAX_CACHED_OUTCOMES = 2**22


class PolicyChains:
    """A policy that depends only on the state of `mdp` and on the step.

    For a policy with memory, `mdp` is the policy's product model, and `entry_states` maps each
    state of the original model to the product state in which an episode from it starts. `horizon`
    is at most the number of steps that the policy defines.
    """

    def __init__(self, mdp: FiniteMDP, policy: Any, gamma: float, horizon: int | None) -> None:
        self.entry_states: Ints = np.arange(mdp.n_states)
        tables = tabulate_step_policy(policy, mdp)
        if tables is None and has_memory(policy):
            mdp, policy, self.entry_states = policy.memory_model(mdp, gamma)
        if tables is None:
            tables = tabulate_model_policy(policy, mdp)[None]
        else:
            tables = tables[:horizon]
            horizon = len(tables)
        self.mdp, self.gamma, self.horizon, self._tables = mdp, gamma, horizon, tables
        changes = (tables[1:] != tables[:-1]).any(axis=tuple(range(1, tables.ndim)))
        self.is_stationary = not changes.any()
        self._run_starts = np.maximum.accumulate(np.append(0, changes) * np.arange(len(tables)))
        self._chains: dict[int, Chain] = {}

    def get_run_start(self, step: int) -> int:
        """Return the first of the consecutive steps at which the policy is the one of `step`."""
        return 0 if self.is_stationary else int(self._run_starts[step])

    def get_chain(self, step: int) -> Chain:
        """Return the chain of `step`, counted from 0."""
        step = self.get_run_start(step)
        if step not in self._chains:
            if sum(each.rewards.size for each in self._chains.values()) > MAX_CACHED_OUTCOMES:
                self._chains.clear()
            self._chains[step] = Chain.from_policy(self.mdp, self._get_table(step), self.gamma)
        return self._chains[step]

    @cached_property
    def union_chain(self) -> Chain:
        """A chain that has the outcomes of every step's chain, and no others."""
        if self.is_stationary:
            return self.get_chain(0)
        steps = np.unique(self._run_starts)
        total = sum(map(self._get_table, steps), np.zeros(self.mdp.action_mask.shape))
        return Chain.from_policy(self.mdp, total / steps.size, self.gamma)

    def sample_actions(self, states: Ints, step: int, rng: np.random.Generator) -> Ints:
        """Sample the action of `step` in each of `states`."""
        rows = self._tables[self.get_run_start(step)][states]
        return rows if rows.ndim == 1 else sample_actions(rows, rng)

    def _get_table(self, step: int) -> Floats:
        table = self._tables[step]
        return table if table.ndim == 2 else encode_one_hot(table, self.mdp.n_actions)
