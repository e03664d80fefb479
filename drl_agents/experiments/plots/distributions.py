"""Plots of return distributions, with a reference distribution and VaR and CVaR markers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import CVaR, VaR
from drl_agents.core.projection import project
from drl_agents.experiments.plots.style import add_legend, assign_colours, resolve_axes
from drl_envs.arrays import Floats
from drl_envs.labels import ModelLabels
lazy from drl_agents.tabular.agent import TabularAgent

BIN_COUNT = 50
# The probability mass that may lie outside each limit of the x-axis.
MAX_TAIL_MASS = 1e-3
REFERENCE_COLOUR = "0.78"


def plot_distributions(
    distributions: Mapping[Any, Any] | ReturnDistribution,
    truth: Any = None,
    *,
    cumulative: bool = True,
    alpha: float | None = None,
    colours: Mapping[Any, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot return distributions as CDFs, or as histograms with shared bins.

    Parameters
    ----------
    distributions : mapping or ReturnDistribution
        Legend labels and their distributions, or one distribution. For a categorical agent or a
        result of `evaluate`, the start distribution is plotted, as costs if the model has costs.
        If one distribution is of costs, as ``-Z`` is, all are plotted as costs.
    truth : ReturnDistribution, agent or Evaluation, optional
        A reference distribution, drawn in grey behind the others.
    cumulative : bool, default True
        Whether to plot CDFs instead of histograms.
    alpha : float, optional
        The level at which to mark each distribution's VaR and CVaR, in its worst tail.
    colours : mapping, optional
        A Matplotlib colour for each label.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    TypeError
        If a value in `distributions`, or `truth`, has no return distribution.
    ValueError
        If `distributions` is empty and `truth` is None.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> coin = ReturnDistribution([0, 1], [0.5, 0.5])
    >>> ax = plot_distributions({"coin": coin}, alpha=0.25, ax=Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['coin', 'VaR 25%', 'CVaR 25%']
    """
    sources = distributions if isinstance(distributions, Mapping) else {"return": distributions}
    by_name = {
        name: _resolve_distribution(f"distributions[{name!r}]", each)
        for name, each in sources.items()
    }
    colours = colours or assign_colours(by_name)
    layers = [(name, each, {"color": colours[name]}) for name, each in by_name.items()]
    if truth is not None:
        layers.insert(
            0,
            (
                "truth",
                _resolve_distribution("truth", truth),
                {"color": REFERENCE_COLOUR, "linewidth": 5},
            ),
        )
    if not layers:
        raise ValueError("distributions is empty: at least one distribution is required")
    if is_cost := any(each.is_cost for _, each, _ in layers):
        layers = [(name, each if each.is_cost else -each, style) for name, each, style in layers]
        by_name = {name: each if each.is_cost else -each for name, each in by_name.items()}
    centres = _compute_bin_centres([each for _, each, _ in layers], alpha)
    half_width = (centres[1] - centres[0]) / 2
    edges = [*(centres - half_width), centres[-1] + half_width]

    ax = resolve_axes(ax)
    entries: dict[Any, Artist] = {}
    for name, distribution, style in layers:
        if cumulative:
            steps = np.concatenate(
                [[min(edges[0], distribution.atoms[0])], distribution.atoms, edges[-1:]]
            )
            levels = np.concatenate([[0], distribution.probabilities.cumsum(), [1]])
            steps = np.maximum.accumulate(steps)
            sns.lineplot(
                x=steps,
                y=levels,
                estimator=None,
                sort=False,
                drawstyle="steps-post",
                ax=ax,
                **style,
            )
        else:
            # Projection avoids the aliasing caused by unequal numbers of atoms per bin.
            atoms = distribution.atoms
            mass = project(
                atoms, distribution.probabilities * _compute_range_mask(atoms, edges), centres
            )
            colour = style["color"]
            sns.histplot(
                x=centres, weights=mass, bins=edges, element="step", color=colour, alpha=0.3, ax=ax
            )
        entries[name] = Line2D([], [], **{"linewidth": 2, **style})
    if alpha is not None:
        entries |= _draw_risk_markers(ax, by_name, colours, alpha)
    label = "cumulative probability" if cumulative else "probability"
    ax.set(xlabel="cost" if is_cost else "return", ylabel=label, xlim=(edges[0], edges[-1]))
    add_legend(ax, entries)
    return ax


def _resolve_distribution(name: str, source: Any) -> ReturnDistribution:
    has_costs = (
        isinstance(labels := getattr(source, "labels", None), ModelLabels) and labels.has_costs
    )
    if isinstance(source, TabularAgent):
        source = source.start_distribution(math.inf)
    elif hasattr(source, "start_distribution"):
        source = source.start_distribution()
    if not isinstance(distribution := getattr(source, "start", source), ReturnDistribution):
        raise TypeError(
            f"{name} must be a ReturnDistribution, a categorical agent or a result of evaluate, "
            f"not {type(source).__name__}"
        )
    return -distribution if has_costs else distribution


def _compute_bin_centres(distributions: list[ReturnDistribution], alpha: float | None) -> Floats:
    """Return evenly spaced centres that cover the distributions; integers if all atoms are."""
    low = min(each.value_at_risk(MAX_TAIL_MASS) for each in distributions)
    high = max(each.value_at_risk(1 - MAX_TAIL_MASS) for each in distributions)
    if alpha is not None:
        markers = list(map(CVaR(alpha), distributions))
        low, high = min(low, *markers), max(high, *markers)
    if all((each.atoms % 1 == 0).all() for each in distributions) and high - low >= BIN_COUNT / 10:
        width = max(1, round((high - low) / BIN_COUNT))
        return np.arange(np.floor(low) - width, high + 2 * width, width, dtype=np.float64)
    step = (high - low if high - low > 1e-9 * abs(low) else max(abs(low), 1)) / BIN_COUNT
    return (low + high) / 2 + step * np.arange(
        -BIN_COUNT // 2 - 1, BIN_COUNT // 2 + 2, dtype=np.float64
    )


def _compute_range_mask(atoms: Floats, edges: list[float]) -> Floats:
    return ((atoms >= edges[0]) & (atoms <= edges[-1])).astype(np.float64)


def _draw_risk_markers(
    ax: Axes, by_name: Mapping[Any, ReturnDistribution], colours: Mapping[Any, Any], alpha: float
) -> dict[str, Artist]:
    for name, each in by_name.items():
        ax.axvline(VaR(alpha)(each), color=colours[name], linestyle=":")
        ax.axvline(CVaR(alpha)(each), color=colours[name], linestyle="--")
    return {
        f"VaR {100 * alpha:g}%": Line2D([], [], color="0.3", linestyle=":"),
        f"CVaR {100 * alpha:g}%": Line2D([], [], color="0.3", linestyle="--"),
    }
