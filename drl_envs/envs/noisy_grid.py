"""The gridworld with noisy rewards of Böck and Heitzinger (2022)."""

from typing import Literal

import numpy as np

from drl_envs.arrays import Ints
from drl_envs.checks import check_count, check_gamma, check_model_size
from drl_envs.env import FiniteMDPEnv, ModelSpec, resolve_step_limit
from drl_envs.mdp import FiniteMDP
from drl_envs.rendering import CellLayout

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


class NoisyGridEnv(FiniteMDPEnv):
    """A square gridworld whose rewards have zero mean, except at the goal.

    Create it with ``gym.make("drl_envs:NoisyGrid-v0")``.

    Observation space
        ``Discrete(size**2)``: ``row * size + column``. The goal is the bottom right cell.
    Action space
        ``Discrete(4)``: 0 up, 1 down, 2 left, 3 right, by one cell. A move across the boundary
        leaves the state unchanged.
    Rewards
        ``±(|size - 1 - row - column| + 1)`` at the next cell, each sign with probability 1/2.
        Reaching the goal always gives +size.
    Initial state
        0, the top left cell.
    Episode end
        Termination at the goal; truncation after `step_limit` steps.
    Info
        ``info["action_mask"]`` allows all actions in every state.

    Parameters
    ----------
    size : int, default 25
        The number of rows and of columns, from 2 to 4,096.
    gamma : float, default 0.9
        The discount, stored as ``mdp.gamma``. It does not affect `step`.
    step_limit : int, "auto" or None, default "auto"
        The number of steps after which an episode is truncated. "auto" is ten steps per state,
        and at least 100. None disables truncation.
    render_mode : {None, "ansi", "rgb_array"}, default None
        The format that `render` returns.

    Attributes
    ----------
    nrow, ncol : int
        Both equal `size`; the names are FrozenLake's.

    Raises
    ------
    TypeError, ValueError
        If an argument has the wrong type or is out of range.

    References
    ----------
    Böck and Heitzinger (2022), "Speedy Categorical Distributional Reinforcement Learning and
    Complexity Analysis".

    Examples
    --------
    >>> import gymnasium as gym
    >>> env = gym.make("drl_envs:NoisyGrid-v0", size=3, render_mode="ansi")
    >>> state, info = env.reset(seed=0)
    >>> state, reward, terminated, truncated, info = env.step(1)
    >>> print(env.render(), end="")
    row 1, column 0
    ...
    @..
    ..G
    >>> env.unwrapped.P[0][1]
    [(0.5, 3, 2.0, False), (0.5, 3, -2.0, False)]
    """

    def __init__(
        self,
        size: int = 25,
        *,
        gamma: float = 0.9,
        step_limit: int | Literal["auto"] | None = "auto",
        render_mode: str | None = None,
    ) -> None:
        self.nrow = self.ncol = size = check_count("size", size, minimum=2)
        super().__init__(
            ModelSpec(build_grid, (size, check_gamma(gamma))),
            step_limit=resolve_step_limit(step_limit, size**2),
            render_mode=render_mode,
        )

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each action."""
        return tuple(MOVES)

    def describe_state(self, state: int) -> str:
        """Return the row and column of a state.

        Parameters
        ----------
        state : int
            The state index.
        """
        row, column = divmod(state, self.ncol)
        return f"row {row}, column {column}"

    def build_layout(self) -> CellLayout:
        """Return the grid, with darker cells for noisier rewards."""
        size = self.ncol
        return CellLayout(
            size**2, size, n_terminal=1, shades=(compute_noise_amplitudes(size) - 1) / (size - 1)
        )


def compute_noise_amplitudes(size: int) -> Ints:
    """Return the absolute value of the reward at each cell, (S,)."""
    rows, columns = np.divmod(np.arange(size**2), size)
    amplitudes: Ints = np.abs(size - 1 - rows - columns) + 1
    return amplitudes


def build_grid(size: int, gamma: float) -> FiniteMDP:
    """Return the model of `NoisyGridEnv`."""
    n_states, goal = size**2, size**2 - 1
    check_model_size(f"a grid of {size:,} × {size:,}", 2 * len(MOVES) * n_states)
    rows, columns = np.divmod(np.arange(n_states, dtype=np.int32)[:, None], size)
    row_steps, column_steps = np.array(list(MOVES.values()), np.int32).T
    successors = (rows + row_steps).clip(0, size - 1) * size + (columns + column_steps).clip(
        0, size - 1
    )
    successors[goal] = goal

    counts = np.where(successors == goal, 1, 2).ravel()
    pairs = np.repeat(np.arange(successors.size, dtype=np.int32), counts)
    next_states = successors.take(pairs)
    terminated = next_states == goal
    rewards = compute_noise_amplitudes(size).astype(np.float64).take(next_states)
    # The second outcome of a pair has the negative reward.
    rewards[1:][pairs[1:] == pairs[:-1]] *= -1
    rewards[-len(MOVES) :] = 0
    probabilities = np.where(terminated, 1.0, 0.5)
    return FiniteMDP(
        n_states, len(MOVES), pairs, probabilities, next_states, rewards, terminated, gamma=gamma
    )
