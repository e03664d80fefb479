"""The fixed-point iteration loop."""

from collections.abc import Callable
from typing import NamedTuple


class IterationResult[T](NamedTuple):
    """The last two iterates, and whether they passed the convergence test."""

    value: T
    previous: T
    converged: bool


def iterate_until_converged[T](
    step: Callable[[T], T],
    initial: T,
    max_iterations: int,
    has_converged: Callable[[T, T], bool],
) -> IterationResult[T]:
    """Apply `step` until ``has_converged(previous, value)``, at most `max_iterations` times.

    `step` must not modify its argument. With ``max_iterations=0`` the result is `initial`, not
    converged.
    """
    previous = value = initial
    for _ in range(max_iterations):
        previous, value = value, step(value)
        if has_converged(previous, value):
            return IterationResult(value, previous, True)
    return IterationResult(value, previous, False)
