"""The multi-panel figures that the command line saves."""

import os
from collections.abc import Mapping

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.experiments.plots.curves import list_defined_measures, plot_curves
from drl_agents.experiments.plots.distributions import plot_distributions
from drl_agents.experiments.plots.style import add_legend, assign_colours, open_figure

# Each panel shows the first of its measures that is defined.
PANEL_TITLES = (
    {
        "regret": "Regret",
        "greedy_objective": "Greedy policy objective",
        "greedy_mean": "Greedy policy return",
        "episode_return": "Episode return",
    },
    {
        "start_distance": "Distribution error",
        "mean_error": "Q-value error",
        "policy_changes": "Policy changes",
    },
)


def save_comparison_figure(
    path: str | os.PathLike[str],
    title: str,
    runs: pd.DataFrame,
    start_distributions: Mapping[str, ReturnDistribution],
    reference: ReturnDistribution | None,
) -> None:
    """Save the defined learning curves and the agents' final start distributions."""
    defined, colours = list_defined_measures(runs), assign_colours(runs["agent"])
    candidates = ([each for each in panel.items() if each[0] in defined] for panel in PANEL_TITLES)
    panels = [matches[0] for matches in candidates if matches] or [("seconds", "Training time")]
    with open_figure(path, len(panels) + bool(start_distributions), title) as axes:
        for ax, (measure, panel_title) in zip(axes, panels, strict=False):
            plot_curves(runs, measure, colours=colours, ax=ax).set_title(panel_title)
        if start_distributions:
            plot_distributions(start_distributions, reference, colours=colours, ax=axes[-1])
            axes[-1].set_title(f"Learned {axes[-1].get_xlabel()} distribution (seed 0)")
        _merge_legends(axes)


def save_risk_figure(
    path: str | os.PathLike[str],
    title: str,
    distributions: Mapping[str, ReturnDistribution],
    alpha: float,
) -> None:
    """Save the histograms and CDFs of `distributions`, with VaR and CVaR marked at `alpha`."""
    with open_figure(path, 2, title) as axes:
        for ax, cumulative in zip(axes, (False, True), strict=True):
            plot_distributions(distributions, cumulative=cumulative, alpha=alpha, ax=ax)
        _merge_legends(axes)


def _merge_legends(axes: list[Axes]) -> None:
    """Replace the panels' legends with one below the panels, where it covers no curve."""
    entries: dict[str, Artist] = {}
    for ax in axes:
        if legend := ax.get_legend():
            labels = (text.get_text() for text in legend.get_texts())
            entries |= dict(zip(labels, legend.get_lines(), strict=True))
            legend.remove()
    column_count = max(1, 48 * len(axes) // (max(map(len, entries), default=0) + 6))
    add_legend(axes[0].figure, entries, loc="outside lower center", ncols=column_count)
