"""Exclusive access to an agent, which other threads may read or save while it learns."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate


def hold_lock[**Parameters, Result](
    method: Callable[Concatenate[Any, Parameters], Result],
) -> Callable[Concatenate[Any, Parameters], Result]:
    """Make a method hold the reentrant lock ``self._lock``."""

    @wraps(method)
    def call_locked(self: Any, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with self._lock:
            return method(self, *args, **kwargs)

    return call_locked
