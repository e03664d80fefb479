"""Small models for tests."""

import numpy as np

from drl_envs import FiniteMDP


def build_random_mdp(
    seed,
    n_states=4,
    n_actions=2,
    n_outcomes=3,
    *,
    termination_probability=0.2,
    integer=False,
    acyclic=False,
    masked=False,
    random_start=False,
    gamma=None,
):
    """Return a model with `n_outcomes` outcomes per pair, each of which may terminate.

    Rewards are standard normal or, with `integer`, integers from -3 to 3. An `acyclic` model moves
    only to higher-numbered states, and terminates in the last. `masked` masks random actions, and
    `random_start` draws a random initial distribution.
    """
    rng = np.random.default_rng(seed)
    pairs = np.arange(n_states * n_actions).repeat(n_outcomes)
    states = pairs // n_actions
    min_next_states = np.minimum(states + 1, n_states - 1) if acyclic else 0
    mask = rng.random((n_states, n_actions)) < (0.6 if masked else 1)
    mask[np.arange(n_states), rng.integers(n_actions, size=n_states)] = True
    return FiniteMDP(
        n_states,
        n_actions,
        pairs,
        rng.dirichlet(np.ones(n_outcomes), n_states * n_actions).ravel(),
        rng.integers(min_next_states, n_states, pairs.size),
        rng.integers(-3, 4, pairs.size) if integer else rng.normal(size=pairs.size),
        (rng.random(pairs.size) < termination_probability) | (acyclic & (states == n_states - 1)),
        initial_distribution=rng.dirichlet(np.ones(n_states)) if random_start else None,
        action_mask=mask,
        gamma=gamma,
    )


def build_random_policy(seed, mdp):
    """Return random action probabilities (S, A), positive for every allowed action."""
    weights = np.random.default_rng(seed).uniform(0.1, 1, mdp.action_mask.shape) * mdp.action_mask
    return weights / weights.sum(axis=1, keepdims=True)


def build_single_state_mdp(*outcomes):
    """Return a model with one state, one action and these (probability, reward, terminated)."""
    return FiniteMDP.from_outcomes([[[(p, 0, r, terminated) for p, r, terminated in outcomes]]])


def list_outcomes(mdp, state, action):
    """Return a pair's (probability, next state, reward, terminated) tuples, as Python values."""
    pair = state * mdp.n_actions + action
    span = slice(mdp.offsets[pair], mdp.offsets[pair + 1])
    columns = mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminated
    return list(zip(*(column[span].tolist() for column in columns), strict=True))


SAFE, RISKY = 0, 1


def build_gamble():
    """The first state pays 0 or 4. The second offers a safe 2, or a risky 0 or 6."""
    first = [(1 / 8, 1, 0, False), (7 / 8, 1, 4, False)]
    second = [[(1, 1, 2, True)], [(0.5, 1, 0, True), (0.5, 1, 6, True)]]
    return FiniteMDP.from_outcomes([[first, first], second], gamma=1)
