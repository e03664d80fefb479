"""The combination lock of Böck and Heitzinger (2022)."""

import math
from typing import Literal

import numpy as np

from drl_envs.arrays import compute_offsets
from drl_envs.checks import check_count, check_gamma, check_model_size, check_number
from drl_envs.env import FiniteMDPEnv, ModelSpec, resolve_step_limit
from drl_envs.mdp import FiniteMDP
from drl_envs.rendering import CellLayout

LEFT, RIGHT = 0, 1


class CombinationLockEnv(FiniteMDPEnv):
    """A chain whose goal is its last state, and where a wrong action returns to an earlier state.

    Create it with ``gym.make("drl_envs:CombinationLock-v0")``.

    Observation space
        ``Discrete(n_states)``: the index i in the chain. The goal is ``n_states - 1``.
    Action space
        ``Discrete(2)``. 0 (left) moves to a state k < i with probability proportional to
        1 / (i - k), or stays in state 0. 1 (right) moves to i + 1.
    Rewards
        0 for left. `step_reward` for right, or `goal_reward` if the step reaches the goal.
    Initial state
        0.
    Episode end
        Termination at the goal; truncation after `step_limit` steps.
    Info
        ``info["action_mask"]`` allows both actions in every state.

    Parameters
    ----------
    n_states : int, default 500
        The length of the chain, from 2 to 16,384.
    goal_reward : float, default 15.0
        The reward for reaching the goal.
    step_reward : float, default -0.01
        The reward for any other step to the right.
    gamma : float, default 0.999
        The discount, stored as ``mdp.gamma``. It does not affect `step`.
    step_limit : int, "auto" or None, default "auto"
        The number of steps after which an episode is truncated. "auto" is ten steps per state,
        and at least 100. None disables truncation.
    render_mode : {None, "ansi", "rgb_array"}, default None
        The format that `render` returns.

    Raises
    ------
    TypeError, ValueError
        If an argument has the wrong type or is out of range.

    Notes
    -----
    With the default rewards and `gamma`, reaching the goal has a negative discounted return from
    918 states on. Increase `goal_reward` and `gamma` with `n_states`.

    References
    ----------
    Böck and Heitzinger (2022), "Speedy Categorical Distributional Reinforcement Learning and
    Complexity Analysis".

    Examples
    --------
    >>> import gymnasium as gym
    >>> env = gym.make("drl_envs:CombinationLock-v0", n_states=3)
    >>> state, info = env.reset(seed=0)
    >>> env.step(1)[:3]
    (1, -0.01, False)
    >>> env.step(1)[:3]
    (2, 15.0, True)
    """

    def __init__(
        self,
        n_states: int = 500,
        *,
        goal_reward: float = 15.0,
        step_reward: float = -0.01,
        gamma: float = 0.999,
        step_limit: int | Literal["auto"] | None = "auto",
        render_mode: str | None = None,
    ) -> None:
        n_states = check_count("n_states", n_states, minimum=2)
        arguments = (
            n_states,
            check_number("goal_reward", goal_reward),
            check_number("step_reward", step_reward),
            check_gamma(gamma),
        )
        super().__init__(
            ModelSpec(build_lock, arguments),
            step_limit=resolve_step_limit(step_limit, n_states),
            render_mode=render_mode,
        )

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each action."""
        return ("left", "right")

    def build_layout(self) -> CellLayout:
        """Return the chain wrapped into rows, with darker cells nearer the goal."""
        n_states = self.mdp.n_states
        n_columns = min(n_states, max(50, math.isqrt(n_states)))
        return CellLayout(n_states, n_columns, n_terminal=1, shades=np.linspace(0, 1, n_states))


def build_lock(n_states: int, goal_reward: float, step_reward: float, gamma: float) -> FiniteMDP:
    """Return the model of `CombinationLockEnv`."""
    goal = n_states - 1
    check_model_size(f"a lock of {n_states:,} states", goal * (goal - 1) // 2 + n_states + 2)
    counts = np.ones((n_states, 2), np.intp)
    counts[1:goal, LEFT] = np.arange(1, goal)
    offsets = compute_offsets(counts.ravel())
    left_offsets, right_offsets = offsets[LEFT:-1:2], offsets[RIGHT::2]

    probabilities = np.ones(offsets[-1])
    next_states = np.zeros(offsets[-1], np.int32)
    states = np.arange(n_states, dtype=np.int32)
    weights = 1 / np.arange(goal, 0, -1)
    for state in range(1, goal):
        left_outcomes = slice(left_offsets[state], right_offsets[state])
        probabilities[left_outcomes] = weights[-state:] / weights[-state:].sum()
        next_states[left_outcomes] = states[:state]
    next_states[right_offsets[:goal]] = states[1:]
    next_states[left_offsets[goal] :] = goal

    rewards = np.zeros(offsets[-1])
    rewards[right_offsets[:goal]] = step_reward
    rewards[right_offsets[goal - 1]] = goal_reward
    pairs = np.repeat(np.arange(counts.size, dtype=np.int32), counts.ravel())
    terminated = next_states == goal
    return FiniteMDP(
        n_states, 2, pairs, probabilities, next_states, rewards, terminated, gamma=gamma
    )
