"""Derivatives of a policy's mean and variance with respect to a model's outcome probabilities.

They are computed by the adjoint method: one transposed linear solve gives the derivative with
respect to every outcome.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from drl_agents.numerics.linear import LinearSystem
from drl_agents.planning.chain import Chain, restrict_to_finite_returns
from drl_agents.planning.moments import compute_central_moments, compute_means_and_td_errors
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints, compute_offsets
from drl_envs.sampling import AliasTable

# The steps that a simulated return omits hold the square of this fraction of its variance.
MIN_SAMPLED_DISCOUNT = 0.05
# Replaces γ = 1 wherever a policy that never terminates must have a finite value.
MAX_DISCOUNT = 1 - 1e-7


class Sensitivities(NamedTuple):
    """The derivatives of k expectations E g(Z).

    Attributes
    ----------
    outcomes : ndarray, shape (k, outcomes)
        With respect to each outcome's probability, divided by the probability of its action. It
        is therefore also defined for actions that the policy does not take.
    rewards : ndarray, shape (k, S)
        With respect to a constant that is added to the rewards of a state.
    starts : ndarray, shape (k, S)
        With respect to the initial probability of a state.
    """

    outcomes: Floats
    rewards: Floats
    starts: Floats


@dataclass(frozen=True)
class PolicyModel:
    """A model with one row of `pairs` per state-action pair, a `policy` (S, A) and a start (S,)."""

    pairs: Chain
    policy: Floats
    initial_distribution: Floats

    @classmethod
    def from_mdp(cls, mdp: FiniteMDP, policy: Floats, gamma: float) -> PolicyModel:
        return cls(Chain.from_pairs(mdp, gamma), policy, mdp.initial_distribution)

    def __reduce__(self) -> tuple[Any, ...]:
        # Omit the caches: factorisations do not pickle.
        return PolicyModel, (self.pairs, self.policy, self.initial_distribution)

    def limit_discount(self) -> PolicyModel:
        """Return this model with a discount at which every policy has a finite return."""
        return replace(self, pairs=replace(self.pairs, gamma=min(self.pairs.gamma, MAX_DISCOUNT)))

    @cached_property
    def outcome_states(self) -> Ints:
        """The state of each outcome of `pairs`."""
        return self.pairs.sources // int(self.policy.shape[1])

    @cached_property
    def outcome_weights(self) -> Floats:
        """The probability of each outcome of `pairs`, given its state."""
        weights: Floats = self.policy.ravel()[self.pairs.sources] * self.pairs.probabilities
        return weights

    @cached_property
    def chain(self) -> Chain:
        """The policy's chain. Its states without a finite return are terminal."""
        is_taken = self.outcome_weights > 0
        chain = replace(
            self.pairs.filter_outcomes(is_taken),
            offsets=compute_offsets(np.bincount(self.outcome_states[is_taken])),
            probabilities=self.outcome_weights[is_taken],
        )
        return restrict_to_finite_returns(chain, self.initial_distribution > 0)[0]

    @property
    def values(self) -> Floats:
        """The mean return of each state."""
        return self._means_and_td_errors[0]

    @cached_property
    def variances(self) -> Floats:
        """The variance of the return from each state."""
        return compute_central_moments(self.chain, self._means_and_td_errors[1], 2)[0]

    @cached_property
    def q_values(self) -> Floats:
        """The mean return of each pair, (S, A)."""
        return self.pairs.back_up_values(self.values).reshape(self.policy.shape)

    @cached_property
    def td_errors(self) -> Floats:
        """r + γV(s') - V(s) for each outcome of `pairs`."""
        return self.pairs.compute_returns(self.values) - self.values[self.outcome_states]

    @cached_property
    def occupancy(self) -> Floats:
        """The expected discounted number of visits to each state."""
        return self._mean_adjoint.solve(self.initial_distribution)

    @property
    def mean(self) -> float:
        return float(self.initial_distribution @ self.values)

    @property
    def variance(self) -> float:
        return float(self.initial_distribution @ (self.variances + (self.values - self.mean) ** 2))

    def sample_returns(self, states: Ints, discounts: Floats, rng: np.random.Generator) -> Floats:
        """Return a sample of discount × Z(state) for each of `states` and `discounts`.

        Once the discount is below `MIN_SAMPLED_DISCOUNT`, the rest of a return is its mean.
        """
        chain, returns = self.chain, np.zeros(states.size)
        sampler, active = AliasTable(chain.offsets, chain.probabilities), np.arange(states.size)
        sums = np.zeros(states.size)
        while active.size:
            if (is_finished := discounts < MIN_SAMPLED_DISCOUNT).any():
                returns[active[is_finished]] = (sums + discounts * self.values[states])[is_finished]
                active, states = active[~is_finished], states[~is_finished]
                discounts, sums = discounts[~is_finished], sums[~is_finished]
            outcomes = sampler.draw(rng, states)
            sums += discounts * chain.rewards.take(outcomes)
            states = chain.next_states.take(outcomes)
            discounts = discounts * chain.discounts.take(outcomes)
        return returns

    def centre_by_pair(self, values: Floats) -> Floats:
        """Subtract each pair's expectation from `values` (k, outcomes)."""
        means = np.add.reduceat(values * self.pairs.probabilities, self.pairs.offsets[:-1], axis=1)
        centred: Floats = values - means[:, self.pairs.sources]
        return centred

    def centre_by_state(self, values: Floats) -> Floats:
        """Subtract each state's expectation under the policy from `values` (k, outcomes)."""
        starts = self.pairs.offsets[: -1 : self.policy.shape[1]]
        means = np.add.reduceat(values * self.outcome_weights, starts, axis=1)
        centred: Floats = values - means[:, self.outcome_states]
        return centred

    def differentiate_mean(self) -> Sensitivities:
        """Return the derivatives of the mean return, with k = 1."""
        outcomes = self.occupancy[self.outcome_states] * self.td_errors
        return Sensitivities(outcomes[None], self.occupancy[None], self.values[None] - self.mean)

    def differentiate_moments(
        self, mean_weights: Floats, variance_weights: Floats
    ) -> tuple[Floats, Floats]:
        """Differentiate Σ_s mean_weights V(s) + variance_weights Var(s), for weights (k, S).

        Return the `outcomes` and `rewards` of `Sensitivities`.
        """
        pairs, states, n_states = self.pairs, self.outcome_states, len(self.policy)
        second_moments = self.td_errors**2 + pairs.discounts**2 * self.variances[pairs.next_states]
        second_moments -= self.variances[states]
        outcomes, rewards = [], []
        for mean_sources, variance_sources in zip(mean_weights, variance_weights, strict=True):
            variance_occupancy = self._variance_adjoint.solve(variance_sources)[states]
            # A state's variance also depends on the values of its next states.
            slopes = 2 * variance_occupancy * self.outcome_weights * pairs.discounts
            value_sources = np.bincount(pairs.next_states, slopes * self.td_errors, n_states)
            rewards.append(self._mean_adjoint.solve(mean_sources + value_sources))
            outcomes.append(
                rewards[-1][states] * self.td_errors + variance_occupancy * second_moments
            )
        return np.array(outcomes), np.array(rewards)

    @cached_property
    def _means_and_td_errors(self) -> tuple[Floats, Floats]:
        return compute_means_and_td_errors(self.chain)

    @cached_property
    def _mean_adjoint(self) -> LinearSystem:
        return LinearSystem((self.chain.graph.T * self.chain.gamma).tocsr())

    @cached_property
    def _variance_adjoint(self) -> LinearSystem:
        return LinearSystem((self.chain.graph.T * self.chain.gamma**2).tocsr())
