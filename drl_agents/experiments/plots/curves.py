"""Learning curves with confidence bands."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from drl_agents.experiments.measures import MEASURE_LABELS
from drl_agents.experiments.plots.style import add_legend, assign_colours, resolve_axes

ERROR_MEASURES = ("cramer_distance", "mean_error", "start_distance")
# The log axis's range, as factors of the maximum error among rows with negative_mass <= 1.
LOG_RANGE_ABOVE, LOG_RANGE_BELOW = 1e3, 1e6


def plot_curves(
    runs: pd.DataFrame,
    measure: str | None = None,
    *,
    x: str = "timesteps",
    log: bool | None = None,
    colours: Mapping[Any, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each agent's mean over seeds, with a 95% bootstrap confidence band.

    A point is omitted if any seed's value is infinite. The legend counts the diverged runs.

    Parameters
    ----------
    runs : pandas.DataFrame
        The result of `compare`.
    measure : str, optional
        The column on the y-axis; by default the first measure with a finite value.
    x : str, default "timesteps"
        The column on the x-axis.
    log : bool, optional
        Whether the y-axis is logarithmic; by default it is for distances and ``mean_error``.
    colours : mapping, optional
        A Matplotlib colour for each agent name.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If a column is missing, or `measure` is NaN in every row.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from drl_agents import compare
    >>> runs = compare(["q-learning"], "FrozenLake-v1", 200, seeds=2, progress_bar=False)
    >>> plot_curves(runs, "regret", ax=Figure().subplots()).get_ylabel()
    'regret of the greedy policy'
    """
    measure = measure or next(iter(list_defined_measures(runs)), "seconds")
    if missing := [name for name in ("agent", "seed", x, measure) if name not in runs]:
        raise ValueError(f"runs has no column {missing[0]!r}; it has {', '.join(runs.columns)}")
    points = runs[runs[measure].notna()]
    if points.empty:
        raise ValueError(
            f"{measure} is not defined for any of these runs; "
            f"defined measures: {', '.join(list_defined_measures(runs))}"
        )
    points = points[np.isfinite(points.groupby(["agent", x])[measure].transform("mean"))]
    ax, colours, entries = resolve_axes(ax), colours or assign_colours(runs["agent"]), {}
    # Seaborn would average the logarithms if the axis were logarithmic already.
    ax.set_yscale("linear")
    for name, agent_rows in points.groupby("agent", sort=False):
        marker = "o" if agent_rows[x].nunique() == 1 else None
        sns.lineplot(
            agent_rows,
            x=x,
            y=measure,
            color=colours[name],
            marker=marker,
            n_boot=300,
            seed=0,
            ax=ax,
        )
        entries[_format_legend_label(name, runs)] = Line2D([], [], color=colours[name], linewidth=2)

    if measure in ERROR_MEASURES if log is None else log:
        _set_log_scale(ax, points, measure)
    ax.set(xlabel=x, ylabel=MEASURE_LABELS.get(measure, measure))
    if x in ("timesteps", "samples"):
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(ax, entries)
    return ax


def list_defined_measures(runs: pd.DataFrame) -> list[str]:
    """Return the measures that have at least one finite value."""
    return [name for name in MEASURE_LABELS if name in runs and np.isfinite(runs[name]).any()]


def _set_log_scale(ax: Axes, points: pd.DataFrame, measure: str) -> None:
    """Limit the axis so that near-zero errors and diverging runs do not compress other curves."""
    values = points[measure]
    stable_values = (
        values[points["negative_mass"].fillna(0) <= 1] if "negative_mass" in points else values
    )
    stable_maximum = stable_values.max() if stable_values.size else values.min()
    if not stable_maximum > 0:
        return
    if values.min() < stable_maximum / LOG_RANGE_BELOW:
        ax.set_yscale(
            "symlog", linthresh=10 ** np.floor(np.log10(stable_maximum / LOG_RANGE_BELOW))
        )
        ax.set_ylim(bottom=min(values.min(), 0))
    else:
        ax.set_yscale("log")
    if values.max() > LOG_RANGE_ABOVE * stable_maximum:
        ax.set_ylim(values.min() / 2, LOG_RANGE_ABOVE * stable_maximum)
    elif values.max() < 500 * values.min():
        subs = (1, 2, 5) if values.max() > 10 * values.min() else range(1, 10)
        ax.yaxis.set_major_locator(LogLocator(subs=subs))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_locator(NullLocator())


def _format_legend_label(name: Any, runs: pd.DataFrame) -> str:
    agent_rows = runs[runs["agent"] == name]
    diverged_count = (
        agent_rows["seed"][agent_rows["diverged"]].nunique() if "diverged" in agent_rows else 0
    )
    if not diverged_count:
        return str(name)
    return f"{name} ({diverged_count} of {agent_rows['seed'].nunique()} diverged)"
