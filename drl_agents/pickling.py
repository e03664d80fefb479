"""Pickling of the envs and schedules that agents hold, which the standard pickler rejects."""

import inspect
import io
import sys
import warnings
from typing import Any

import cloudpickle


def serialize_object(value: object) -> bytes:
    """Pickle `value` with its lambdas and vector env wrappers. `pickle.loads` restores it."""
    buffer = io.BytesIO()
    _VecEnvPickler(buffer).dump(value)
    return buffer.getvalue()


def serialize_env(env: object) -> bytes:
    """Pickle `env`, or warn and pickle None if it holds processes or open files."""
    try:
        return serialize_object(env)
    # An env's own __reduce__ or __getstate__ may raise any exception.
    except Exception as error:
        warnings.warn(
            f"the agent's env cannot be pickled ({error}); call set_env on the copy before learn",
            stacklevel=2,
        )
        return serialize_object(None)


class _VecEnvPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        vec_env_module = sys.modules.get("stable_baselines3.common.vec_env")
        if vec_env_module is None or not isinstance(value, vec_env_module.VecEnvWrapper):
            return super().reducer_override(value)
        # `class_attributes` cannot be pickled, and VecNormalize's own state omits the wrapped env.
        state = {name: item for name, item in vars(value).items() if name != "class_attributes"}
        return object.__new__, (type(value),), state, None, None, _restore_wrapper


def _restore_wrapper(wrapper: object, state: dict[str, Any]) -> None:
    vars(wrapper).update(state, class_attributes=dict(inspect.getmembers(type(wrapper))))
