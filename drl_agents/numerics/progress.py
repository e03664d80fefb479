"""Progress bars for long computations. They appear only on a terminal, and after a delay."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

lazy from tqdm import tqdm

DELAY_SECONDS = 2

type ProgressCallback = Callable[[int], object]


@contextmanager
def show_progress(
    description: str, total: int | None = None, unit: str = "step"
) -> Iterator[ProgressCallback]:
    """Yield a function that advances the bar by a number of units."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    with tqdm(desc=description, total=total, unit=unit, delay=DELAY_SECONDS, leave=False) as bar:
        yield bar.update


def track_progress[T](items: Sequence[T], description: str, unit: str = "step") -> Iterator[T]:
    """Yield `items`, and advance a bar after each."""
    with show_progress(description, len(items), unit) as advance:
        for item in items:
            yield item
            advance(1)
