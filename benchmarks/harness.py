"""Interleaved timing of implementations of one job, and formatting of the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """The time of this library and of a peer for one unit of a job, and the target speed-up."""

    job: str
    our_seconds: float
    peer_name: str
    peer_seconds: float
    target: float | None = None

    HEADER = "| job | ours | peer | peer's time | speed-up | target |\n|---|---|---|---|---|---|"

    def __str__(self) -> str:
        speedup = self.peer_seconds / self.our_seconds
        target = "" if self.target is None else f"{self.target:g}×"
        status = " (missed)" if speedup < (self.target or 0) else ""
        return (
            f"| {self.job} | {format_duration(self.our_seconds)} | {self.peer_name} "
            f"| {format_duration(self.peer_seconds)} | {format_significant(speedup)}× "
            f"| {target}{status} |"
        )


def measure_best_times(
    *jobs: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Return each job's minimum time. Jobs are interleaved, so load affects them equally."""
    best_seconds = [float("inf")] * len(jobs)
    for _ in range(repeats):
        for index, job in enumerate(jobs):
            start = clock()
            job()
            best_seconds[index] = min(best_seconds[index], clock() - start)
    return best_seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, ms, µs or ns."""
    for unit, unit_seconds in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * unit_seconds:
            return f"{format_significant(seconds / unit_seconds)} {unit}"
    return f"{format_significant(seconds * 1e9)} ns"


def format_significant(number: float) -> str:
    """Format `number` with three significant digits."""
    return f"{float(f'{number:.3g}'):,g}"
