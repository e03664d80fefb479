"""The interface of a collector to the learn loop."""

import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_envs.arrays import Bools, Floats


class StepResult(NamedTuple):
    """One step of every env copy, with the names and the format of Stable-Baselines3's locals."""

    actions: Any
    new_obs: Any
    rewards: Floats
    dones: Bools
    infos: list[dict[str, Any]]


class Collector(ABC):
    """Feeds a learner with samples. A step adds up to `n_envs` to `timesteps`."""

    n_envs: int
    timesteps = 0

    @abstractmethod
    def begin_rollout(self, epsilon: float) -> int:
        """Return the number of steps until the next `end_rollout`."""

    @abstractmethod
    def collect_steps(self, step_count: int) -> None: ...

    @abstractmethod
    def describe_last_step(self) -> StepResult:
        """Return the last step, after ``collect_steps(1)``."""

    def end_rollout(self) -> None:  # noqa: B027
        """Pass the pending transitions to the learner."""

    def get_pending_batch(self) -> TransitionBatch | None:
        """Return the transitions that the learner has not received yet."""
        return None

    def reload_learner(self) -> None:  # noqa: B027
        """Discard what was derived from the learner's state, which has been replaced."""

    def pause_episodes(self) -> None:  # noqa: B027
        """Record the env's state when `learn` returns, for `can_resume_episodes`."""

    def can_resume_episodes(self) -> bool:
        """Return whether the next `learn` may continue the current episodes."""
        return False


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer Ctrl-C until the block ends, so that no table is left partly updated."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferred_signals: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: deferred_signals.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred_signals:
            handler(*deferred_signals[0])
