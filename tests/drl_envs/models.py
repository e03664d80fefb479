"""Model builders and statistical assertions shared by the tests of drl_envs."""

import copy
import pickle
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import binom

from drl_envs import FiniteMDP

SMALL_ENV_KWARGS = {
    "CombinationLock-v0": {"n_states": 6},
    "NoisyGrid-v0": {"size": 3},
    "Inventory-v0": {"periods": 2, "capacity": 2},
}
COPY_FUNCTIONS = [
    pytest.param(copy.deepcopy, id="deepcopy"),
    pytest.param(lambda instance: pickle.loads(pickle.dumps(instance)), id="pickle"),
]


def make_small_env(env_id, **env_kwargs):
    return gym.make(env_id, **SMALL_ENV_KWARGS[env_id], **env_kwargs)


def build_random_table(seed, n_states=4, n_actions=3):
    """Return a toy-text table with 1 to 5 outcomes per pair; next states and rewards repeat."""
    rng = np.random.default_rng(seed)

    def sample_outcomes():
        return [
            (float(p), int(rng.integers(n_states)), float(rng.integers(-2, 3)), rng.random() < 0.2)
            for p in rng.dirichlet(np.ones(rng.integers(1, 6)))
        ]

    return {s: {a: sample_outcomes() for a in range(n_actions)} for s in range(n_states)}


def build_random_mdp(seed):
    return FiniteMDP.from_outcomes(build_random_table(seed), [0.5, 0, 0.2, 0.3])


def merge_outcomes(entries):
    """Map each (next state, reward, terminated) to its total probability."""
    probabilities = Counter()
    for probability, *outcome in entries:
        probabilities[tuple(outcome)] += probability
    return dict(probabilities)


def assert_sampled_from(samples, probabilities):
    """Assert that each count is in its binomial interval of coverage 1 - 1e-6."""
    counts = Counter(samples)
    assert counts
    assert counts.keys() <= probabilities.keys()
    lower, upper = binom.interval(
        1 - 1e-6, counts.total(), np.minimum(list(probabilities.values()), 1)
    )
    observed = np.array([counts[outcome] for outcome in probabilities])
    assert ((lower <= observed) & (observed <= upper)).all(), (counts, probabilities)
