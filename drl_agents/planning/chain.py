"""The Markov reward process that a fixed policy induces on a model."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from drl_agents.numerics.graphs import find_ancestors, find_closed_components, find_reachable
from drl_agents.numerics.linear import LinearSystem
from drl_agents.numerics.sparse import Sparse, build_csr, expand_row_indices, gather_row_entries
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints, compute_offsets
from drl_envs.labels import Labels

# Values lose one significant digit to rounding for each digit of the mean episode length.
MAX_MEAN_LENGTH = 1e11


class NoFiniteReturn(ValueError):
    """The undiscounted return is not finite.

    Raised at ``gamma=1`` if an episode can continue indefinitely with nonzero rewards, or if its
    expected length exceeds 1e11 steps. The message names a state in which this happens. Set
    ``gamma < 1``, or a `horizon` where the function takes one.
    """


@dataclass(frozen=True)
class Chain:
    """A Markov reward process in which row i has the outcomes ``offsets[i]:offsets[i + 1]``.

    Rows are states, except in the results of `select_rows` and `from_pairs`.
    """

    offsets: Ints
    probabilities: Floats
    next_states: Ints
    rewards: Floats
    terminated: Bools
    gamma: float
    state_labels: Labels | None = None  # For error messages.

    @classmethod
    def from_pairs(cls, mdp: FiniteMDP, gamma: float) -> Chain:
        """Return one row per state-action pair. At γ = 0 every outcome is terminal."""
        terminated = mdp.terminated if gamma else np.ones_like(mdp.terminated)
        outcomes = mdp.probabilities, mdp.next_states, mdp.rewards, terminated
        return cls(mdp.offsets, *outcomes, gamma, mdp.state_labels)

    @classmethod
    def from_policy(cls, mdp: FiniteMDP, policy: Floats, gamma: float) -> Chain:
        """Return one row per state, under the action probabilities `policy` (S, A)."""
        pairs = np.flatnonzero(policy)
        chain = cls.from_pairs(mdp, gamma).select_rows(pairs)
        if pairs.size == mdp.n_states:
            return chain
        return replace(
            chain,
            offsets=chain.offsets[compute_offsets(np.count_nonzero(policy, axis=1))],
            probabilities=chain.probabilities * policy.ravel()[pairs].repeat(chain.counts),
        )

    def __getstate__(self) -> dict[str, Any]:
        # Omit the caches: factorisations hold closures and SuperLU objects, which do not pickle.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def format_state(self, state: int | np.integer) -> str:
        """Return, for example, "state 'worn'", for a message."""
        return self.state_labels.format_label(state) if self.state_labels else f"state {state}"

    def select_rows(self, rows: Ints) -> Chain:
        """Return the given rows. Next states are not renumbered."""
        return self._take_outcomes(*gather_row_entries(self.offsets, rows))

    def filter_outcomes(self, mask: Bools) -> Chain:
        """Return the outcomes in `mask`. Rows no longer sum to 1, and may be empty."""
        return self._take_outcomes(mask, np.bincount(self.sources[mask], minlength=self.n_rows))

    def _take_outcomes(self, index: Ints | Bools, counts: Ints) -> Chain:
        outcomes = self.next_states[index], self.rewards[index], self.terminated[index]
        offsets = compute_offsets(counts)
        return Chain(offsets, self.probabilities[index], *outcomes, self.gamma, self.state_labels)

    def append_rows(self, other: Chain) -> Chain:
        """Return the rows of this chain, followed by those of `other`."""
        return Chain(
            np.append(self.offsets, self.offsets[-1] + other.offsets[1:]),
            np.append(self.probabilities, other.probabilities),
            np.append(self.next_states, other.next_states),
            np.append(self.rewards, other.rewards),
            np.append(self.terminated, other.terminated),
            self.gamma,
        )

    def terminate_states(self, states: Bools, rewards: Floats | float = 0.0) -> Chain:
        """Return a chain in which `states` terminate the episode with the given `rewards`."""
        if not states.any():
            return self
        is_terminal = states[self.sources]
        terminal_rewards = np.broadcast_to(rewards, states.shape)[self.sources]
        return replace(
            self,
            rewards=np.where(is_terminal, terminal_rewards, self.rewards),
            terminated=self.terminated | is_terminal,
        )

    @property
    def n_rows(self) -> int:
        return self.offsets.size - 1

    @cached_property
    def counts(self) -> Ints:
        """The number of outcomes in each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def sources(self) -> Ints:
        """The row of each outcome."""
        return expand_row_indices(self.offsets)

    @cached_property
    def next_indices(self) -> Ints:
        """The next state of each outcome, or -1 on termination."""
        indices = self.next_states.astype(np.intp)
        indices[self.terminated] = -1
        return indices

    @cached_property
    def discounts(self) -> Floats:
        """The discount of each outcome's next state: γ, or 0 on termination."""
        return np.where(self.terminated, 0.0, self.gamma)

    @cached_property
    def mean_rewards(self) -> Floats:
        """The expected reward of each row."""
        is_deterministic = self.rewards.size == self.n_rows
        return self.rewards if is_deterministic else self.compute_expectations(self.rewards)

    @cached_property
    def graph(self) -> Sparse:
        """P(s', not terminated | s), (S, S)."""
        weights = self.probabilities * ~self.terminated
        graph = build_csr(self.offsets, self.next_states, weights, self.n_rows).copy()
        graph.sum_duplicates()
        return graph

    def compute_expectations(self, values: Floats) -> Floats:
        """Return each row's expectation of `values`, which has one entry per outcome."""
        if values.size >= 32 * self.n_rows and (self.counts == self.counts[0]).all():
            shape = self.n_rows, -1
            means: Floats = np.vecdot(self.probabilities.reshape(shape), values.reshape(shape))
            return means
        return np.add.reduceat(self.probabilities * values, self.offsets[:-1])

    def has_any_outcome(self, mask: Bools) -> Bools:
        """Return whether each row has an outcome in `mask`."""
        return np.logical_or.reduceat(mask, self.offsets[:-1])

    def compute_returns(self, next_values: Floats) -> Floats:
        """Return r + γ next_values[s'] for each outcome."""
        return self.rewards + self.discounts * next_values[self.next_states]

    def back_up_values(self, next_values: Floats) -> Floats:
        """Return E[r + γ next_values[s']] for each row."""
        # Separate sums keep small values precise where the rewards cancel.
        return self.mean_rewards + self.compute_expectations(
            self.discounts * next_values[self.next_states]
        )

    def can_enter_states(self, states: Bools) -> Bools:
        """Return whether each row has a non-terminal outcome into one of `states`."""
        return self.has_any_outcome(states[self.next_states] & ~self.terminated)

    def compute_mean_lengths(self, discount: float) -> Floats:
        """Return E Σ discount^t over the steps of an episode, from each state."""
        return self._get_cached_system(discount).solve(np.ones(self.n_rows))

    def get_linear_system(self, power: int = 1) -> LinearSystem:
        """Return the system x = b + γ^power Px."""
        if power > 2 and self.gamma < 1:
            # Higher moments are solved once, and their factorisations would only take memory.
            return LinearSystem(self.graph * self.gamma**power)
        return self._get_cached_system(self.gamma**power)

    def _get_cached_system(self, discount: float) -> LinearSystem:
        if discount not in self._systems:
            self._systems[discount] = LinearSystem(self.graph * discount)
        return self._systems[discount]

    @cached_property
    def _systems(self) -> dict[float, LinearSystem]:
        return {}


def restrict_to_finite_returns(chain: Chain, starts: Bools) -> tuple[Chain, Bools]:
    """Return a chain with a unique Bellman solution, and the states with no finite return.

    Only γ = 1 needs changes. A closed component with zero rewards becomes terminal. If it has a
    nonzero reward, none of its ancestors has a finite return: `NoFiniteReturn` is raised if one of
    the `starts` is among them, and otherwise they become terminal too.
    """
    if chain.gamma < 1:
        return chain, np.zeros(chain.n_rows, dtype=bool)
    labels, is_closed = find_closed_components(chain.graph, chain.has_any_outcome(chain.terminated))
    in_reward_cycle = np.isin(labels, labels[is_closed & chain.has_any_outcome(chain.rewards != 0)])
    is_divergent = find_ancestors(chain.graph, in_reward_cycle)
    if (is_divergent & starts).any():
        state = (in_reward_cycle & find_reachable(chain.graph, starts)).argmax()
        raise NoFiniteReturn(
            f"policy has no finite return at gamma=1: it reaches {chain.format_state(state)}, from "
            "which the episode never terminates and has nonzero rewards; set gamma < 1 or horizon"
        )
    chain = chain.terminate_states(is_closed | is_divergent)
    lengths = chain.compute_mean_lengths(1)
    # A numerically singular system gives NaN or negative lengths.
    exceeds_limit = ~((lengths > 0.5) & (lengths < MAX_MEAN_LENGTH))
    is_ill_conditioned = find_ancestors(chain.graph, exceeds_limit)
    if (is_ill_conditioned & starts).any():
        state = (exceeds_limit & find_reachable(chain.graph, starts)).argmax()
        limit = f"{MAX_MEAN_LENGTH:.0e}".replace("+", "")
        raise NoFiniteReturn(
            f"expected episode length from {chain.format_state(state)} exceeds {limit} at "
            "gamma=1; set gamma < 1 or horizon"
        )
    return chain.terminate_states(is_ill_conditioned), is_divergent | is_ill_conditioned
