"""Brute-force reference implementations for small models, to test the planners against."""

from collections import defaultdict
from itertools import product

import numpy as np

from tests.models import list_outcomes


def enumerate_returns(mdp, policy, gamma, horizon):
    """Return {return: probability} over `horizon` steps, for each state and for each pair.

    `policy` has shape (S, A) or (H, S, A).
    """
    states, actions = range(mdp.n_states), range(mdp.n_actions)
    state_returns = [{0.0: 1.0} for _ in states]
    for table in np.broadcast_to(policy, (horizon, mdp.n_states, mdp.n_actions))[::-1]:
        pair_returns = {pair: defaultdict(float) for pair in product(states, actions)}
        for (state, action), returns in pair_returns.items():
            for probability, next_state, reward, terminated in list_outcomes(mdp, state, action):
                next_returns = {0.0: 1.0} if terminated else state_returns[next_state]
                for value, mass in next_returns.items():
                    returns[reward + gamma * value] += probability * mass
        state_returns = [
            mix_distributions((table[s, a], pair_returns[s, a]) for a in actions) for s in states
        ]
    return state_returns, pair_returns


def mix_distributions(components):
    """Return the mixture of (weight, {return: probability}) components."""
    mixture = defaultdict(float)
    for weight, returns in components:
        for value, mass in returns.items() if weight else ():
            mixture[value] += weight * mass
    return mixture


def build_transition_tensor(mdp):
    """Return P(s', not terminated | s, a), (S, A, S)."""
    tensor = np.zeros((mdp.n_states, mdp.n_actions, mdp.n_states))
    for state, action in np.ndindex(mdp.n_states, mdp.n_actions):
        for probability, next_state, _, terminated in list_outcomes(mdp, state, action):
            tensor[state, action, next_state] += probability * (not terminated)
    return tensor


def compute_q_values(mdp, policy, gamma):
    """Return Q^π (S, A) by a dense linear solve."""
    transitions, rewards = build_transition_tensor(mdp), mdp.expected_rewards()
    system = np.eye(mdp.n_states) - gamma * np.einsum("sa,sat->st", policy, transitions)
    return rewards + gamma * transitions @ np.linalg.solve(system, (policy * rewards).sum(axis=1))


def iterate_deterministic_policies(mdp):
    """Yield every deterministic Markov policy as probabilities (S, A)."""
    for actions in product(*(np.flatnonzero(row) for row in mdp.action_mask)):
        yield np.eye(mdp.n_actions)[list(actions)]


def compute_wasserstein_2(first, second):
    """Return the 2-Wasserstein distance of two `ReturnDistribution`s, from their quantiles."""
    cdfs = [np.cumsum(distribution.probabilities) for distribution in (first, second)]
    levels = np.union1d(*cdfs)
    widths = np.diff(levels, prepend=0)
    quantiles = [
        distribution.atoms[np.minimum(cdf.searchsorted(levels - widths / 2), cdf.size - 1)]
        for distribution, cdf in zip((first, second), cdfs, strict=True)
    ]
    return np.sqrt(widths @ (quantiles[0] - quantiles[1]) ** 2)
