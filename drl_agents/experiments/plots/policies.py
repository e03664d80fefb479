"""Plots of the policies that `solve` returns, and of the frontier between mean and CVaR."""

import os
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from drl_agents.experiments.plots.style import (
    PALETTE,
    add_legend,
    assign_colours,
    open_figure,
    resolve_axes,
)
from drl_agents.planning.policy_choices import COST_COLUMNS, RETURN_COLUMNS
from drl_envs.arrays import Floats
from drl_envs.labels import Labels, format_labels, sort_integer_labels

MAX_PANELS, MAX_LEGEND_ENTRIES = 4, 12
# The columns that a policy's action can depend on. A range is named by its lower end.
AXIS_LABELS: dict[str | None, str] = {
    "step": "step",
    "state": "state",
    "min_return": "return so far",
    "min_cost": "cost so far",
}
RANGE_ENDS: dict[str | None, tuple[str, str]] = {
    ends[0]: ends for ends in (RETURN_COLUMNS, COST_COLUMNS)
}


def plot_frontier(frontier: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot the mean against the CVaR of each policy on a frontier.

    Parameters
    ----------
    frontier : pandas.DataFrame
        The result of `compute_frontier`.
    ax : matplotlib.axes.Axes, optional
        Defaults to the current axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(frontier, pd.DataFrame) or not {"mean", "risk"} <= set(frontier):
        raise TypeError("frontier must be a DataFrame with the columns mean and risk")
    ax, objective = resolve_axes(ax), frontier.attrs.get("objective")
    has_costs = any(each.labels.has_costs for each in frontier.get("policy", ()))
    points = frontier[["risk", "mean"]].to_numpy().T * (-1 if has_costs else 1)
    ax.plot(*points, marker="o", markersize=4, color=PALETTE[0])
    label = f"CVaR: mean of the worst {100 * objective.alpha:g}%" if objective else "risk"
    ax.set(xlabel=label, ylabel="mean cost" if has_costs else "mean return")
    return ax


def plot_policy(policy: Any, state: Any = None, ax: Axes | None = None) -> Axes:
    """Plot a policy's table, with one colour for each action, in its model's labels.

    The axes are those of the step, the state and the return so far that the action depends on. If
    it depends on all three, the plot is of one state.

    Parameters
    ----------
    policy : RiskPolicy, Solution or pandas.DataFrame
        A result of `solve`, or of its `to_frame`.
    state : hashable, optional
        The state to plot; by default, if one is needed, the one with the most rows in the table.
    ax : matplotlib.axes.Axes, optional
        Defaults to the current axes.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    TypeError, ValueError
        If `policy` has no table, or `state` is not in it.
    """
    if not isinstance(policy, pd.DataFrame) and not hasattr(policy, "to_frame"):
        raise TypeError(f"policy must be a result of solve, not {type(policy).__name__}")
    frame, ax = policy if isinstance(policy, pd.DataFrame) else policy.to_frame(), resolve_axes(ax)
    colours = assign_colours(sort_integer_labels(frame["action"].unique().tolist())[0])
    state_codes, distinct_states = pd.factorize(frame["state"])
    states = Labels("state", distinct_states.tolist())
    frame = frame.assign(state=state_codes)
    names, rows = [name for name in AXIS_LABELS if name in frame], np.arange(len(frame))
    if state is not None or len(names) == 3:
        index = _list_states(frame)[0] if state is None else states.find(state)
        if index is None:
            raise ValueError(f"state must be one of {format_labels(states)}, not {state!r}")
        rows = rows[state_codes == index]
        names = [name for name in names if name != "state" or len(names) < 3]
        ax.set_title(f"state {states[index]}", parse_math=False)
    # The whole table sets the range of the return so far, so that all states' plots share it.
    edges = np.array([_get_edges(frame, name) for name in (*names, None)[:2]])
    (left, right), (bottom, top) = edges[..., rows]
    corners = np.array([[left, bottom], [right, bottom], [right, top], [left, top]])
    polygons = list(corners.transpose(2, 0, 1))
    faces = [colours[action] for action in frame["action"].take(rows)]
    ax.add_collection(PolyCollection(polygons, facecolors=faces, edgecolors="face", linewidths=0.2))
    ax.set(xlim=(left.min(), right.max()), ylim=(bottom.min(), top.max()))
    ax.grid(visible=False)
    for axis, name in zip((ax.xaxis, ax.yaxis), (*names, None), strict=False):
        axis.set_label_text(AXIS_LABELS.get(name, ""))
        if name not in RANGE_ENDS:
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        if name == "state":
            axis.set_major_formatter(lambda position, _: _format_tick(states, position))
    ax.yaxis.set_visible(len(names) > 1)
    shown = list(colours)[:: len(colours) // MAX_LEGEND_ENTRIES + 1]
    entries = {action: Patch(color=colours[action]) for action in shown}
    add_legend(ax, entries, title="action", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def save_policy_figure(path: str | os.PathLike[str], title: str, policy: Any) -> None:
    """Save `plot_policy`; if it needs a state, for the states with the most rows."""
    frame = policy.to_frame()
    states: list[Any] = [None]
    if len(AXIS_LABELS.keys() & set(frame)) == 3:
        shown = set(_list_states(frame)[:MAX_PANELS])
        states = [state for state in frame["state"].unique().tolist() if state in shown]
    with open_figure(path, len(states), title) as axes:
        for ax, state in zip(axes, states, strict=True):
            if (legend := plot_policy(frame, state, ax).get_legend()) and ax is not axes[-1]:
                legend.remove()


def save_frontier_figure(path: str | os.PathLike[str], title: str, frontier: pd.DataFrame) -> None:
    with open_figure(path, 1, title) as (ax,):
        plot_frontier(frontier, ax)


def _list_states(frame: pd.DataFrame) -> list[Any]:
    return frame["state"].value_counts().index.tolist()


def _format_tick(states: Labels, position: float) -> str:
    """Return the label at a tick. Matplotlib would typeset the text between two dollar signs."""
    is_state = position % 1 == 0 and 0 <= position < len(states)
    return str(states[int(position)]).replace("$", r"\$") if is_state else ""


def _get_edges(frame: pd.DataFrame, name: str | None) -> tuple[Floats, Floats]:
    """Return both ends of each row's rectangle. Unbounded ranges end just past the thresholds."""
    if name not in RANGE_ENDS:
        centres = frame[name].to_numpy(float) if name else np.zeros(len(frame))
        return centres - 0.5, centres + 0.5
    edges = frame[list(RANGE_ENDS[name])].to_numpy().T
    finite = edges[np.isfinite(edges)] if np.isfinite(edges).any() else np.zeros(1)
    margin = np.ptp(finite) / 10 or 1
    lows, highs = edges.clip(finite.min() - margin, finite.max() + margin)
    return lows, highs
