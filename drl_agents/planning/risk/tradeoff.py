"""The trade-off between mean and risk, by the dichotomic search of Aneja and Nair (1979).

`compute_point(price)` maximises risk + price·mean, where more `risk` is better. At the price that
ties two known points, it finds a point above their chord, or proves that there is none.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

MAX_POINTS = 40


class Point[T](NamedTuple):
    """A policy's scores. No policy's risk + price·mean exceeds this one's by more than `gap`."""

    mean: float
    risk: float
    policy: T
    gap: float = 0.0


def maximise_mean[T](
    safe: Point[T],
    bold: Point[T],
    minimum: float,
    compute_point: Callable[[float], Point[T]],
    tolerance: float,
) -> tuple[Point[T], float]:
    """Return the point with the best mean whose risk exceeds `minimum`, and a bound on the mean of
    every such policy, random ones included. `safe` is feasible, and `bold` has the best mean."""
    upper = bold.mean
    if bold.risk > minimum:
        return bold, upper
    for _ in range(MAX_POINTS):
        if upper - safe.mean <= tolerance or bold.mean <= safe.mean:
            break
        price, point, excess = _split_chord(safe, bold, compute_point)
        upper = min(upper, point.mean + (point.risk + point.gap - minimum) / price)
        if excess <= price * tolerance:
            return point if point.risk > minimum and point.mean > safe.mean else safe, upper
        safe, bold = (point, bold) if point.risk > minimum else (safe, point)
    return safe, upper


def trace_frontier[T](
    safe: Point[T], bold: Point[T], compute_point: Callable[[float], Point[T]], tolerance: float
) -> list[Point[T]]:
    """Return undominated points by increasing risk, splitting the longest chord first."""
    points, chords = [bold, safe], [(safe, bold)]
    while chords and len(points) < MAX_POINTS:
        chords.sort(key=lambda ends: (ends[0].risk - ends[1].risk) * (ends[1].mean - ends[0].mean))
        safe, bold = chords.pop()
        if min(safe.risk - bold.risk, bold.mean - safe.mean) > tolerance:
            price, point, excess = _split_chord(safe, bold, compute_point)
            if excess > tolerance * math.hypot(1, price):
                points.append(point)
                chords += [(safe, point), (point, bold)]
    frontier: list[Point[T]] = []
    for point in sorted(points, key=lambda point: (-point.mean, -point.risk)):
        if not frontier or point.risk > frontier[-1].risk + 1e-9 * tolerance:
            frontier.append(point)
    return frontier


def _split_chord[T](
    safe: Point[T], bold: Point[T], compute_point: Callable[[float], Point[T]]
) -> tuple[float, Point[T], float]:
    """Return the chord's price, the best point at that price, and its height above the chord."""
    price = (safe.risk - bold.risk) / (bold.mean - safe.mean)
    point = compute_point(price)
    return price, point, point.risk - safe.risk + price * (point.mean - safe.mean)
