"""A report as one HTML page, with no script and no external resource."""

import base64
import io
import os
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drl_agents.core.distribution import ReturnDistribution
from drl_envs.files import open_atomically

COLOURS = {"logged": "#0173b2", "improved": "#de8f05", "candidate": "#029e73"}
# The plotted quantile levels. They omit the extreme tails, which would compress the rest.
LEVELS = np.linspace(0.002, 0.998, 499)
PAGE_TEMPLATE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Risk report</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 68em; margin: 2em auto; padding: 0 1em }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 0.9em }}
th, td {{ padding: 0.3em 0.7em; text-align: right; border-bottom: 1px solid #ddd }}
img {{ max-width: 100%; margin-top: 1.5em }}
</style>
</head>
<body>
<h1>Risk report</h1>
{conclusions}
<h2>{heading}</h2>
{table}
<img alt="The distributions and confidence intervals" src="data:image/png;base64,{image}">
<h2>Assumptions</h2>
<ul>
{assumptions}
</ul>
</body>
</html>
"""


def write_page(
    path: str | os.PathLike[str],
    *,
    conclusions: Sequence[str],
    heading: str,
    cells: pd.DataFrame,
    assumptions: Sequence[str],
    distributions: Mapping[str, ReturnDistribution],
    intervals: pd.DataFrame,
) -> None:
    """Write the page. All text is escaped. `intervals` is indexed by policy and figure."""
    figure = Figure((10, 3.6), dpi=150, layout="constrained")
    distribution_axes, interval_axes = figure.subplots(1, 2)
    _draw_distributions(distribution_axes, distributions)
    _draw_intervals(interval_axes, intervals)
    quantity = "cost" if distributions["logged"].is_cost else "return"
    distribution_axes.set(title=f"{quantity.capitalize()} distribution", xlabel=quantity)
    interval_axes.set_xlabel(quantity)
    figure.legend(loc="outside lower center", ncols=len(distributions), frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png")
    page = PAGE_TEMPLATE.format(
        conclusions="\n".join(f"<p><b>{escape(text)}</b></p>" for text in conclusions),
        heading=escape(heading),
        table=cells.to_html(border=0, justify="right"),
        image=base64.b64encode(buffer.getvalue()).decode(),
        assumptions="\n".join(f"<li>{escape(text)}</li>" for text in assumptions),
    )
    with open_atomically(path) as file:
        file.write(page.encode())


def _draw_distributions(ax: Axes, distributions: Mapping[str, ReturnDistribution]) -> None:
    for name, distribution in distributions.items():
        quantiles = distribution.atoms[distribution.probabilities.cumsum().searchsorted(LEVELS)]
        ax.step(quantiles, LEVELS, where="post", color=COLOURS[name], label=name)
    ax.set_ylabel("cumulative probability")
    ax.spines[["top", "right"]].set_visible(False)


def _draw_intervals(ax: Axes, intervals: pd.DataFrame) -> None:
    names, figures = intervals.index.unique(0), intervals.index.unique(1)
    for index, name in enumerate(names):
        rows = intervals.loc[name]
        positions = np.arange(len(figures)) + 0.2 * (index - (len(names) - 1) / 2)
        ax.hlines(positions, rows["low"], rows["high"], color=COLOURS[name])
        ax.plot(rows["estimate"], positions, "o", color=COLOURS[name])
    ax.set_yticks(range(len(figures)), figures)
    ax.set(title="Estimates and intervals", ylim=(len(figures) - 0.5, -0.5))
    ax.spines[["top", "right"]].set_visible(False)
