"""Models with long horizons, large means, rare losses or hard exploration."""

import gymnasium as gym
import numpy as np

from drl_envs import FiniteMDP, FiniteMDPEnv


def build_chain(length, rewards, probabilities=None, gamma=1):
    """Return `length` steps that each pay one of `rewards`, followed by termination."""
    probabilities = probabilities or [1 / len(rewards)] * len(rewards)
    outcomes = [
        [
            [
                (p, min(s + 1, length - 1), r, s == length - 1)
                for p, r in zip(probabilities, rewards, strict=True)
            ]
        ]
        for s in range(length)
    ]
    return FiniteMDP.from_outcomes(outcomes, gamma=gamma)


def build_cycle(n_states, rewards, gamma, n_actions=1):
    """Return a cycle of states whose steps pay one of `rewards`, and never terminate."""
    outcomes = [
        [[(1 / len(rewards), (s + 1) % n_states, r, False) for r in rewards]] * n_actions
        for s in range(n_states)
    ]
    return FiniteMDP.from_outcomes(outcomes, gamma=gamma)


def build_rare_loss(loss_probability, exit_probability, gamma):
    """Return one state that pays 1 a step until it terminates, or rarely loses a million."""
    outcomes = [
        (loss_probability, 0, -1e6, True),
        (exit_probability, 0, 1, True),
        (1 - loss_probability - exit_probability, 0, 1, False),
    ]
    return FiniteMDP.from_outcomes([[[each for each in outcomes if each[0]]]], gamma=gamma)


def build_river_swim(n_states):
    """Return RiverSwim: a small reward downstream, and a large one against the current."""
    last = n_states - 1
    upstream = [
        [(0.35, s + 1, 0, False), (0.6, s, 0, False), (0.05, s - 1, 0, False)]
        for s in range(n_states)
    ]
    upstream[0] = [(0.6, 1, 0, False), (0.4, 0, 0, False)]
    upstream[last] = [(0.6, last, 1, False), (0.4, last - 1, 0, False)]
    outcomes = [
        [[(1, max(s - 1, 0), 0.005 * (s == 0), False)], upstream[s]] for s in range(n_states)
    ]
    return FiniteMDP.from_outcomes(outcomes, gamma=0.99)


def build_deep_sea(size, seed=0):
    """Return DeepSea: only `size` costly steps to the right pay, and the actions are shuffled."""
    rng, outcomes = np.random.default_rng(seed), []
    for row, column in np.ndindex(size, size):
        is_last = row == size - 1
        first = 0 if is_last else (row + 1) * size
        reward = (is_last and column == size - 1) - 0.01 / size
        left = [(1, first + max(column - 1, 0), 0, is_last)]
        right = [(1, first + min(column + 1, size - 1), reward, is_last)]
        outcomes.append([left, right] if rng.random() < 0.5 else [right, left])
    return FiniteMDP.from_outcomes(outcomes, gamma=0.99)


def build_corridor():
    """Return a choice between -1 a step and a one-way corridor that pays -1.5 a step for ever."""
    outcomes = [[[(1, min(s + 1, 29), -1.5, False)]] * 2 for s in range(30)]
    outcomes[0] = [[(1, 0, -1, False)], [(1, 1, -1.5, False)]]
    return FiniteMDP.from_outcomes(outcomes, gamma=0.99)


def make_trajectory_env(mdp, step_limit=None):
    """Return an env of `mdp` that agents act in."""
    return gym.Wrapper(FiniteMDPEnv(mdp, step_limit=step_limit))
