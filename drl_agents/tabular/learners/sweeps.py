"""Sampled sweeps of a model, as the `Sweep` operator that the rules take."""

from collections.abc import Callable, Iterator

import numpy as np

from drl_agents.core.backup import PreparedBackup
from drl_agents.core.rules.base import Rule
from drl_agents.core.tables import CategoricalRepresentation, Representation
from drl_agents.planning.end_components import ZeroRewardEndComponents
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.sampling import AliasTable

# Outcomes are sampled in blocks of about this many, to amortise the overhead of NumPy's calls.
SAMPLES_PER_BLOCK = 2**15
# Per row, a prepared backup is about this many times faster than `compute_backup`.
PREPARED_SPEEDUP = 3


def compute_block_size(mdp: FiniteMDP) -> int:
    """Return the number of sweeps to sample in one call."""
    return min(SAMPLES_PER_BLOCK // (mdp.n_states * mdp.n_actions) + 1, 256)


class Sweeper:
    """Runs a rule on sampled outcomes, for a fixed `policy` (S, A) or else the greedy one.

    The greedy policy exits `end_components`, if they are given.

    The sweeper implements `Sweep` itself. It encodes a policy as row indices of the table: the next
    pair of each state or, if the next action is sampled, the next pair of each pair.
    """

    def __init__(
        self,
        mdp: FiniteMDP,
        representation: Representation,
        policy: Floats | None,
        end_components: ZeroRewardEndComponents | None,
    ) -> None:
        self._mdp, self._representation = mdp, representation
        self.end_components = end_components or None
        n_states, n_actions = mdp.action_mask.shape
        self._distinct_outcomes, self._distinct_indices = mdp.distinct_outcomes()
        self._first_pairs = np.arange(n_states) * n_actions
        self._masked_pairs = np.flatnonzero(~mdp.action_mask)
        self._sampled: Ints  # The current sweep's index into `_distinct_outcomes`, per pair.
        self._policy: Ints | None = None
        self._action_sampler = None
        if policy is not None and np.count_nonzero(policy) == n_states:
            self._policy = np.flatnonzero(policy)
        elif policy is not None:
            self._action_sampler = AliasTable(np.arange(n_states + 1) * n_actions, policy.ravel())
        self._prepared_backup = self._prepare_backup()

    def run_sweeps(
        self,
        rule: Rule,
        outcomes: Ints,
        rng: np.random.Generator,
        record_sweep: Callable[[Rule], None] | None = None,
    ) -> None:
        """Update `rule` with each row of `outcomes`. `rng` samples the next actions."""
        for _ in self._iterate_sweeps(outcomes, rng):
            rule.update(self)
            rule.sweeps += 1
            if record_sweep:
                record_sweep(rule)

    def policy(self, table: Floats, weight: Floats | None = None) -> Ints:
        if self._policy is not None:
            return self._policy
        means = self._representation.compute_means(table) / (1 if weight is None else weight)
        means[self._masked_pairs] = -np.inf
        means = means.reshape(self._mdp.action_mask.shape)
        actions: Ints = means.argmax(axis=1)
        if self.end_components is not None:
            self.end_components.redirect_actions(means, actions)
        actions += self._first_pairs
        return actions

    def backup(self, table: Floats, policy: Ints, overwrite: bool = False) -> Floats:
        sampled = self._sampled
        if self._prepared_backup is None:
            _, rewards, terminated = self._distinct_outcomes
            return self._representation.back_up_outcomes(
                table, self._get_next_pairs(policy), rewards.take(sampled), terminated.take(sampled)
            )
        out = table if overwrite else None
        if self._action_sampler is None:
            return self._prepared_backup(
                table, source_rows=policy, outcome_indices=sampled, out=out
            )
        n_actions = self._mdp.n_actions
        return self._prepared_backup(
            table, outcome_indices=sampled * n_actions + policy % n_actions, out=out
        )

    def discount_successors(self, values: Floats, policy: Ints) -> Floats:
        discounted = values.take(self._get_next_pairs(policy)) * self._representation.gamma
        discounted[self._distinct_outcomes.terminated.take(self._sampled)] = 0
        return discounted

    def _prepare_backup(self) -> PreparedBackup | None:
        """Prepare the backup of all distinct outcomes, if they are few relative to the pairs."""
        next_states, rewards, terminated = self._distinct_outcomes
        n_pairs = self._mdp.action_mask.size
        # With a sampled next action, each outcome is listed once per action.
        repeats = 1 if self._action_sampler is None else self._mdp.n_actions
        if (
            not isinstance(self._representation, CategoricalRepresentation)
            or next_states.size * repeats > PREPARED_SPEEDUP * n_pairs
        ):
            return None
        rows = (next_states[:, None] * repeats + np.arange(repeats)).ravel()
        return self._representation.prepare_backup(
            rows, rewards.repeat(repeats), terminated.repeat(repeats), n_pairs
        )

    def _iterate_sweeps(self, outcomes: Ints, rng: np.random.Generator) -> Iterator[None]:
        """Make each row of `outcomes` the current sweep in turn."""
        sampled = self._distinct_indices.take(outcomes)
        if self._action_sampler is None:
            for self._sampled in sampled:
                yield
        else:
            next_states = self._distinct_outcomes.next_states.take(sampled)
            policies = self._action_sampler.draw(rng, next_states)
            for self._sampled, self._policy in zip(sampled, policies, strict=True):
                yield

    def _get_next_pairs(self, policy: Ints) -> Ints:
        if self._action_sampler is not None:
            return policy
        return policy.take(self._distinct_outcomes.next_states.take(self._sampled))
