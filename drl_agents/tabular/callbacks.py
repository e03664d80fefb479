"""Calling Stable-Baselines3's callbacks, and plain functions, without importing it."""

from collections.abc import Callable
from typing import Any


class CallbackList:
    """None, a callback, a function of (locals, globals), or a list of these."""

    def __init__(self, callback: Any) -> None:
        self._objects: list[Any] = []
        self._functions: list[Callable[[dict[str, Any], dict[str, Any]], Any]] = []
        for each in callback if isinstance(callback, list | tuple) else [callback]:
            is_object = hasattr(each, "on_step")
            if isinstance(each, type) or not (each is None or callable(each) or is_object):
                raise TypeError(
                    "callback must be a Stable-Baselines3 callback, a function of "
                    f"(locals, globals) or a list of these, not {each!r}"
                )
            if each is not None:
                (self._objects if is_object else self._functions).append(each)
        self._locals: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._objects or self._functions)

    def start_training(self, local_variables: dict[str, Any]) -> None:
        self._locals = local_variables
        for each in self._objects:
            each.init_callback(local_variables["self"])
        self.dispatch_event("on_training_start", local_variables, {})

    def dispatch_event(self, method_name: str, *arguments: Any) -> None:
        for each in self._objects:
            getattr(each, method_name)(*arguments)

    def dispatch_step(self, local_variables: dict[str, Any]) -> bool:
        """Call every callback, and return whether to continue. A result of None continues."""
        self._locals.update(local_variables)
        results = [function(self._locals, {}) for function in self._functions]
        for each in self._objects:
            each.update_locals(self._locals)
            results.append(each.on_step())
        return all(result is None or result for result in results)
