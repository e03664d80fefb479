"""Brute-force enumeration of history-dependent policies, in plain Python."""

from collections import Counter
from functools import cache
from itertools import product

import numpy as np

from drl_agents import ReturnDistribution
from drl_envs import FiniteMDP
from tests.models import list_outcomes


def enumerate_policy_distributions(mdp, gamma, horizon=None):
    """Return the return distribution of every deterministic history-dependent policy.

    The model must be acyclic, unless there is a horizon.
    """

    def enumerate_mixtures(branches):
        """Choose independently in each branch (probability, reward, discount, distributions)."""
        mixtures = set()
        for choices in product(*(branch[-1] for branch in branches)):
            masses = Counter()
            for (probability, reward, discount, _), choice in zip(branches, choices, strict=True):
                for value, mass in choice:
                    masses[reward + discount * value] += probability * mass
            mixtures.add(tuple(sorted(masses.items())))
        return mixtures

    @cache
    def enumerate_suffixes(state, step):
        if state is None or step == horizon:
            return {((0.0, 1.0),)}
        distributions = set()
        for action in np.flatnonzero(mdp.action_mask[state]):
            # Outcomes that a policy cannot distinguish form one branch.
            merged = Counter()
            for probability, next_state, reward, terminated in list_outcomes(mdp, state, action):
                merged[None if terminated else next_state, reward] += probability
            distributions |= enumerate_mixtures(
                [(p, r, gamma, enumerate_suffixes(s, step + 1)) for (s, r), p in merged.items()]
            )
        return distributions

    starts = [
        (p, 0, 1, enumerate_suffixes(s, 0)) for s, p in enumerate(mdp.initial_distribution) if p
    ]
    return [ReturnDistribution(*zip(*items, strict=True)) for items in enumerate_mixtures(starts)]


def compute_policy_distribution(policy, mdp, gamma, horizon=None):
    """Return a policy's return distribution, by calling `predict` along every history."""
    masses = Counter()

    def expand_history(state, memory, last_reward, history_probability, partial_return, step):
        action, memory = policy.predict(state, memory, memory is None, reward=last_reward)
        assert mdp.action_mask[state, action]
        for probability, next_state, reward, terminated in list_outcomes(mdp, state, action):
            total, mass = partial_return + gamma**step * reward, history_probability * probability
            if terminated or step + 1 == horizon:
                masses[total] += mass
            else:
                expand_history(next_state, memory, reward, mass, total, step + 1)

    for state in np.flatnonzero(mdp.initial_distribution):
        expand_history(state, None, None, mdp.initial_distribution[state], 0.0, 0)
    return ReturnDistribution(list(masses), list(masses.values()))


def build_two_step_mdp(scale=1.0):
    """Return a model whose risk-averse optimal policy needs memory.

    State 0 pays 0 with probability 1/8, else 4. In state 1, action 0 pays 2, and action 1 pays 0 or
    6 with equal probability. The risk-averse optimum takes action 1 only after the reward 0.
    """
    first = [(1 / 8, 1, 0.0, False), (7 / 8, 1, 4 * scale, False)]
    second = [[(1, 1, 2 * scale, True)], [(0.5, 1, 0.0, True), (0.5, 1, 6 * scale, True)]]
    return FiniteMDP.from_outcomes([[first, first], second], gamma=1)


def replace_start(mdp, initial_distribution):
    pairs = np.arange(mdp.action_mask.size).repeat(np.diff(mdp.offsets))
    outcomes = mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminated
    options = {"initial_distribution": initial_distribution, "action_mask": mdp.action_mask}
    return FiniteMDP(*mdp.action_mask.shape, pairs, *outcomes, gamma=mdp.gamma, **options)
