"""The step counter that `predict` carries in its state, for agents with a horizon."""

from typing import Any

import numpy as np

from drl_envs.arrays import Ints
from drl_envs.checks import check_flags


def advance_steps(
    state: Any, episode_start: Any, env_count: int, horizon: int
) -> tuple[Ints, tuple[Ints]]:
    """Return the current step of each env, (env_count,), and the state for the next call.

    An episode that outlasts the horizon continues from step 0, as it does during `learn`.
    """
    steps = np.zeros(env_count, np.intp)
    if state is not None:
        if np.shape(state) != (1, env_count):
            raise ValueError(
                f"state must be the one that predict returned for these {env_count} "
                f"observations, not {state!r}"
            )
        steps[:] = state[0]
    if episode_start is not None:
        steps *= ~check_flags("episode_start", np.ravel(episode_start), (env_count,))
    steps %= horizon
    return steps, (steps + 1,)
