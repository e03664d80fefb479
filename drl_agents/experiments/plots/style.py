"""Shared plotting helpers: colours, legends, and figures that are written to files."""

import io
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from drl_envs.files import open_atomically

PANEL_SIZE_INCHES = 4.3, 3.6
# Colour-blind safe, most unique_names first; grey is reserved for the reference distribution.
PALETTE = [sns.color_palette("colorblind")[index] for index in (0, 1, 2, 4, 3, 9, 5, 8, 6)]


def resolve_axes(ax: Axes | None) -> Axes:
    return plt.gca() if ax is None else ax


def assign_colours(names: Iterable[Any]) -> dict[Any, Any]:
    unique_names = list(dict.fromkeys(names))
    palette = PALETTE if len(unique_names) <= len(PALETTE) else sns.husl_palette(len(unique_names))
    return dict(zip(unique_names, palette, strict=False))


def add_legend(
    parent: Axes | Figure | SubFigure, entries: Mapping[Any, Artist], **placement: Any
) -> None:
    """Add a legend with verbatim labels: Matplotlib hides ``_x`` and typesets ``$x$``."""
    legend = parent.legend(list(entries.values()), ["?"] * len(entries), frameon=False, **placement)
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=str(label), parse_math=False, usetex=False)


@contextmanager
def open_figure(path: str | os.PathLike[str], panel_count: int, title: str) -> Iterator[list[Axes]]:
    """Yield a row of axes, and write the figure to `path` on exit. No display is required."""
    width, height = PANEL_SIZE_INCHES
    with sns.axes_style("whitegrid", {"grid.color": ".92"}):
        figure = Figure((width * max(panel_count, 1.5), height), dpi=110, layout="constrained")
        wrapped_title = textwrap.fill(title, int(8 * figure.get_figwidth()), max_lines=2)
        figure.suptitle(wrapped_title, parse_math=False, fontweight="bold")
        yield list(figure.subplots(1, panel_count, squeeze=False)[0])
        sns.despine(figure)
        figure.savefig(buffer := io.BytesIO(), format=Path(path).suffix[1:] or "png")
    with open_atomically(path) as file:
        file.write(buffer.getbuffer())
