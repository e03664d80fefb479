"""What a policy remembers between calls, and how it learns the rewards that update that."""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drl_agents.numerics.sparse import gather_row_entries
from drl_agents.planning.risk.forward import group_particles
from drl_agents.planning.risk.rules import DecisionRules
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints

REMEDY = "run the env as policy.wrap(env), or pass each reward as predict(..., reward=reward)"
# Twice the relative error of a reward that has been through float32.
FLOAT32_ROUNDING = 2.0**-23
# Of more possible returns than this in one env, an evenly spaced sample is tracked.
MAX_CANDIDATES = 1024


class UnknownReward(ValueError):
    """The action depends on an earlier reward that the observations do not determine.

    `RiskPolicy.predict` raises it. Run the env as ``policy.wrap(env)``, or pass each reward as
    ``predict(..., reward=reward)``.
    """


class Memory(NamedTuple):
    """The origin, step and last state-action pair of n envs; and every return so far that is
    consistent with the observations, with its env, in order of env."""

    origins: Ints
    steps: Ints
    pairs: Ints
    returns: Floats
    envs: Ints


class Tracker:
    """Advances memories. `origins` (S,) are those of the episodes that start in each state."""

    def __init__(self, mdp: FiniteMDP, rules: DecisionRules) -> None:
        self.mdp, self.rules = mdp, rules
        self.origins = np.where(mdp.initial_distribution > 0, mdp.n_states, np.arange(mdp.n_states))

    def start(self, states: Ints) -> Memory:
        zeros = np.zeros(states.size, np.intp)
        return self._act(
            Memory(self.origins[states], zeros, zeros, 0.0 * zeros, np.arange(states.size)), states
        )

    def advance(
        self, memory: Memory, states: Ints, is_start: Bools, rewards: Floats | None
    ) -> Memory:
        origins, steps, pairs, returns, envs = memory
        if rewards is not None:
            returns = self.add_rewards(returns, steps[envs], rewards[envs])
        elif self.rules.has_budget:
            returns, envs = self._infer_returns(memory, states, is_start)
        origins, steps = np.where(is_start, self.origins[states], origins), (steps + 1) * ~is_start
        return self._act(Memory(origins, steps, pairs, returns * ~is_start[envs], envs), states)

    def add_rewards(self, returns: Floats, steps: Ints, rewards: Floats) -> Floats:
        """Add discounted rewards, undoing float32's rounding of those that the model pays."""
        known = self._known_rewards
        above = known.searchsorted(rewards)
        higher, lower = known.take(above, mode="clip"), known.take(above - 1, mode="clip")
        nearest = np.where(higher - rewards <= rewards - lower, higher, lower)
        is_known = np.abs(nearest - rewards) <= FLOAT32_ROUNDING * np.abs(nearest)
        return returns + self.rules.gamma**steps * np.where(is_known, nearest, rewards)

    @cached_property
    def needs_memory(self) -> Bools:
        """The states (S,) whose action varies in an episode from the initial distribution."""
        table = self.rules.tables[self.rules.table_indices[-1]]
        varies: Bools = (table.defaults != table.defaults[0]).any(axis=0)
        varies[table.segments.rows % self.mdp.n_states] = True
        return varies

    @cached_property
    def _known_rewards(self) -> Floats:
        return np.unique(self.mdp.rewards)

    def _act(self, memory: Memory, states: Ints) -> Memory:
        origins, steps, pairs, returns, envs = memory
        actions = self.rules.get_actions(origins[envs], steps[envs], states[envs], returns)
        agreed = np.empty_like(pairs)
        agreed[envs] = actions
        if (disputed := envs[agreed[envs] != actions]).size:
            agreed[disputed] = self._resolve_disputes(
                origins[disputed], steps[disputed], states[disputed]
            )
        return memory._replace(pairs=states * self.mdp.n_actions + agreed)

    def _resolve_disputes(self, origins: Ints, steps: Ints, states: Ints) -> Ints:
        """Return the actions where the possible returns so far lead to different ones."""
        raise UnknownReward(
            f"the action in state {states[0]} depends on an earlier "
            f"reward, which the observations do not determine; {REMEDY}"
        )

    def _impute_rewards(self, pairs: Ints, states: Ints, is_start: Bools, means: Floats) -> Floats:
        """Return the rewards of transitions that the model lacks, given their pairs' `means`."""
        for index in np.flatnonzero(~is_start)[:1]:
            state, action = divmod(pairs[index], self.mdp.n_actions)
            warnings.warn(
                f"the model has no non-terminal transition from state {state} to state "
                f"{states[index]} under action {action}; assuming the mean reward "
                f"{means[index]:g}. If a new episode began, pass episode_start; otherwise {REMEDY}",
                stacklevel=5,
            )
        return means

    def _infer_returns(self, memory: Memory, states: Ints, is_start: Bools) -> tuple[Floats, Ints]:
        """Add each reward that the model pays for the observed transition."""
        mdp, (_, steps, pairs, returns, envs) = self.mdp, memory
        outcomes, counts = gather_row_entries(mdp.offsets, pairs[envs])
        sources = np.arange(envs.size).repeat(counts)
        is_match = (mdp.next_states[outcomes] == states[envs[sources]]) & ~mdp.terminated[outcomes]
        missing = np.flatnonzero(np.bincount(sources, is_match) == 0)
        means = np.bincount(sources, mdp.probabilities[outcomes] * mdp.rewards[outcomes])[missing]
        owners = envs[missing]
        means = self._impute_rewards(pairs[owners], states[owners], is_start[owners], means)
        sources, rewards = (
            np.append(sources[is_match], missing),
            np.append(mdp.rewards[outcomes[is_match]], means),
        )
        envs = envs[sources]
        returns = (returns[sources] + self.rules.gamma ** steps[envs] * rewards) * ~is_start[envs]
        is_crowded = np.bincount(envs).max() > MAX_CANDIDATES
        envs, indices = group_particles(
            envs, returns, np.ptp(returns) / MAX_CANDIDATES * is_crowded or self.rules.slack
        )
        distinct = np.empty(envs.size)
        distinct[indices] = returns
        return distinct, envs


class FallbackTracker(Tracker):
    """Takes the action of an unlimited budget wherever the action depends on an unknown reward."""

    def _resolve_disputes(self, origins: Ints, steps: Ints, states: Ints) -> Ints:
        return self.rules.get_actions(origins, steps, states, np.full(states.size, -np.inf))

    def _impute_rewards(self, pairs: Ints, states: Ints, is_start: Bools, means: Floats) -> Floats:
        return means
