"""The hyperparameters of the discrete agents that depend on the kind of observation."""

import inspect
from typing import Any

from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3.common.utils import LinearSchedule

from drl_agents.deep.buffers import TransitionBuffer
from drl_agents.deep.observations import list_image_shapes
from drl_agents.deep.policies import CnnPolicy

QRDQN_SIGNATURE = inspect.signature(QRDQN)
# For runs of some ten thousand steps, without images.
VECTOR_DEFAULTS = frozendict[str, Any](
    # The noise of the quantiles is proportional to the learning rate, so the rate decays.
    learning_rate=LinearSchedule(3e-3, 5e-5, end_fraction=1),
    batch_size=64,
    n_steps=3,
    target_update_interval=128,
    exploration_fraction=0.2,
    exploration_final_eps=0.05,
    double_q=False,
)
# QR-DQN's, which are those of the papers' runs on Atari.
IMAGE_DEFAULTS = frozendict[str, Any](
    {
        name: each.default
        for name, each in QRDQN_SIGNATURE.parameters.items()
        if name in VECTOR_DEFAULTS
    },
    double_q=False,
)
# With an objective. The later actions of a replayed sequence were chosen for another budget, and
# the best of noisy utilities is too high.
OBJECTIVE_DEFAULTS = frozendict[str, Any](n_steps=1, double_q=True)
KEYWORD_DEFAULTS = frozendict(objective=None, horizon=None, double_q=None, compile=False)
SIGNATURE = inspect.Signature(
    [
        each.replace(default=None) if name in {*VECTOR_DEFAULTS, "gamma"} else each
        for name, each in QRDQN_SIGNATURE.parameters.items()
    ]
    + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in KEYWORD_DEFAULTS.items()
    ]
)


def fill_defaults(
    arguments: dict[str, Any], policy_class: type, space: spaces.Space[Any] | None
) -> dict[str, Any]:
    """Return a constructor's `arguments` with a value for each hyperparameter that is None."""
    has_images = issubclass(policy_class, CnnPolicy) or (
        isinstance(space, spaces.Dict) and bool(list_image_shapes(space))
    )
    defaults = {"gamma": None, **(IMAGE_DEFAULTS if has_images else VECTOR_DEFAULTS)}
    if arguments.get("objective") is not None:
        defaults |= OBJECTIVE_DEFAULTS
    buffer_class = arguments.get("replay_buffer_class") or TransitionBuffer
    if arguments.get("optimize_memory_usage") or not issubclass(buffer_class, TransitionBuffer):
        defaults["n_steps"] = 1
    return arguments | {
        name: each for name, each in defaults.items() if arguments.get(name) is None
    }
