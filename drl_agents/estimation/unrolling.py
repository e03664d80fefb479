"""A model in which the step is part of the state, for a horizon or a fixed first action."""

from dataclasses import dataclass

import numpy as np

from drl_agents.estimation.sensitivity import PolicyModel, Sensitivities
from drl_agents.planning.chain import Chain
from drl_envs.arrays import Floats, compute_offsets
from drl_envs.checks import check_model_size

# A horizon is ignored if the discounted probability of reaching it is below this.
NEGLIGIBLE_WEIGHT = 1e-6


@dataclass(frozen=True)
class UnrolledModel:
    """`model` consists of `layer_count` copies of a model's states, ordered by step."""

    model: PolicyModel
    layer_count: int

    def sum_layers(self, sensitivities: Sensitivities, first_layer: int = 0) -> Sensitivities:
        """Return derivatives with respect to the original model, from `first_layer` onwards."""
        outcomes, rewards, starts = (
            each.reshape(len(each), self.layer_count, -1) for each in sensitivities
        )
        return Sensitivities(
            outcomes[:, first_layer:].sum(axis=1),
            rewards[:, first_layer:].sum(axis=1),
            starts[:, 0],
        )


def unroll_model(
    pairs: Chain, policies: Floats, initial_distribution: Floats, *, terminates: bool
) -> UnrolledModel:
    """Return the model with one layer for each of `policies` (layers, S, A).

    The last layer `terminates`, or else it continues in itself.
    """
    layer_count, n_states, n_actions = policies.shape
    check_model_size(f"a model with {layer_count:,} steps", layer_count * pairs.rewards.size)
    next_layers = np.arange(1, layer_count + 1).clip(max=layer_count - 1)[:, None]
    terminated = np.tile(pairs.terminated, (layer_count, 1))
    terminated[-1] |= terminates
    unrolled_pairs = Chain(
        compute_offsets(np.tile(pairs.counts, layer_count)),
        np.tile(pairs.probabilities, layer_count),
        (next_layers * n_states + pairs.next_states).ravel(),
        np.tile(pairs.rewards, layer_count),
        terminated.ravel(),
        pairs.gamma,
    )
    initial = np.pad(initial_distribution, (0, (layer_count - 1) * n_states))
    model = PolicyModel(unrolled_pairs, policies.reshape(-1, n_actions), initial)
    return UnrolledModel(model, layer_count)


def can_reach_horizon(chain: Chain, initial_distribution: Floats, horizon: int) -> bool:
    """Return whether the rewards of `chain` from step `horizon` onwards have any weight."""
    weights, transitions = initial_distribution, chain.graph.T * chain.gamma
    for _ in range(horizon):
        weights = np.asarray(transitions @ weights)
        if weights.sum() < NEGLIGIBLE_WEIGHT:
            return False
    return True
