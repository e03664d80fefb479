"""Maps of value, risk and policy on grid worlds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import CVaR, Objective, check_objective
from drl_agents.experiments.env_definition import make_registered_env
from drl_agents.experiments.plots.style import resolve_axes
from drl_agents.numerics.graphs import find_reachable
from drl_agents.planning.chain import Chain
from drl_agents.planning.models import resolve_mdp
from drl_agents.planning.policies import tabulate_policy
from drl_agents.planning.policy_labels import encode_policy
from drl_agents.tabular.agent import TabularAgent
from drl_envs import Index
from drl_envs.arrays import Bools, Floats

MAX_ANNOTATED_CELLS = 64
ARROW_UNITS: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "xy"}
ARROW_STYLE: dict[str, Any] = {
    "width": 0.07,
    "headlength": 3,
    "headaxislength": 2.7,
    "facecolor": "0.1",
    "edgecolor": "white",
    "linewidth": 0.4,
}


def plot_value_map(source: Any, env: Any, *, ax: Axes | None = None) -> Axes:
    """Plot a heatmap of each cell's expected return.

    Terminal and unreachable cells, and cells that an agent has not visited, are grey.

    Parameters
    ----------
    source : TabularAgent, Solution or Evaluation
        An agent, or a result of `solve` or `evaluate`.
    env : gymnasium.Env or str
        A grid world or its id: an env with a model, and with ``nrow`` and ``ncol`` or ``shape``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    TypeError
        If `source` has neither Q-values nor per-state distributions.
    ValueError
        If `env` is not a grid world, or `source` has no finite value for any cell.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from drl_agents import solve
    >>> ax = plot_value_map(solve("FrozenLake-v1"), "FrozenLake-v1", ax=Figure().subplots())
    >>> ax.collections[0].get_array().shape
    (4, 4)
    """
    layout = _GridLayout(env)
    states = layout.compute_state_mask(source)
    if hasattr(source, "q_values"):
        policy = layout.tabulate_policy(source)[states]
        values = (policy * np.where(policy > 0, source.q_values[states], 0)).sum(axis=1)
    else:
        values = [each.mean() for each in _iterate_distributions(source, states)]
    return layout.draw_values(states, values, "mean return", "viridis", ax)


def plot_risk_map(
    source: Any, env: Any, objective: Objective | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot a heatmap of a risk objective of each cell's return distribution.

    Terminal and unreachable cells, and cells that an agent has not visited, are grey.

    Parameters
    ----------
    source : TabularAgent or Evaluation
        A categorical agent, or a result of `evaluate`.
    env : gymnasium.Env or str
        A grid world or its id: an env with a model, and with ``nrow`` and ``ncol`` or ``shape``.
    objective : Objective, optional
        The objective to plot; by default ``CVaR(0.05)``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    TypeError
        If `source` has no per-state distributions, or `objective` is not an objective.
    ValueError
        If `env` is not a grid world, or `source` has no finite value for any cell.
    """
    layout, objective = (
        _GridLayout(env),
        check_objective(CVaR(0.05) if objective is None else objective),
    )
    states = layout.compute_state_mask(source)
    values = [objective(each) for each in _iterate_distributions(source, states)]
    return layout.draw_values(states, values, repr(objective), "rocket", ax)


def plot_policy_map(policy: Any, env: Any, *, ax: Axes | None = None) -> Axes:
    """Plot an arrow for each action, with a length proportional to its probability.

    The arrows are drawn over the map that `ax` already has, or else on an empty grid.

    Parameters
    ----------
    policy : dict, callable, DataFrame, array_like or object
        Any form that `evaluate` takes, if it depends only on the state.
    env : gymnasium.Env or str
        A grid world or its id: an env with a model, and with ``nrow`` and ``ncol`` or ``shape``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on; by default the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If `env` is not a grid world, or `policy` does not match its states and actions.
    """
    layout, ax = _GridLayout(env), resolve_axes(ax)
    states = layout.compute_state_mask(policy)
    if not ax.collections:
        blank = np.where(states, 1.0, np.nan).reshape(layout.shape)
        layout.draw_heatmap(blank, ax, cmap=["white"], cbar=False)
    for text in list(ax.texts):
        text.set_y(np.floor(text.get_position()[1]) + 0.84)
    table = layout.tabulate_policy(policy) * states[:, None]
    cells, actions = np.nonzero(table)
    rows, columns = np.divmod(cells, layout.shape[1])
    down, right = 0.42 * table[cells, actions] * layout.compute_directions()[:, actions]
    pivot = "middle" if table.max() == 1 else "tail"
    ax.quiver(columns + 0.5, rows + 0.5, right, down, pivot=pivot, **ARROW_UNITS, **ARROW_STYLE)
    return ax


def _iterate_distributions(source: Any, states: Bools) -> Iterator[ReturnDistribution]:
    if not hasattr(source, "distribution"):
        raise TypeError(
            "source must be a categorical agent or a result of evaluate, "
            f"not {type(source).__name__}"
        )
    return (source.distribution(Index(state)) for state in np.flatnonzero(states))


class _GridLayout:
    """The model and shape of an env whose state is ``row * columns + column``."""

    def __init__(self, env: Any) -> None:
        env = make_registered_env(env, {}) if isinstance(env, str) else env
        self.mdp, base = resolve_mdp(env), getattr(env, "unwrapped", env)
        shape = (base.nrow, base.ncol) if hasattr(base, "nrow") else getattr(base, "shape", ())
        if len(shape) != 2 or np.prod(shape) != self.mdp.n_states:
            raise ValueError(
                "env must be a grid world, with nrow and ncol or a shape, and one state per cell, "
                f"not {type(base).__name__}"
            )
        self.shape: tuple[int, ...] = tuple(shape)

    def tabulate_policy(self, policy: Any) -> Floats:
        return tabulate_policy(encode_policy(policy, self.mdp), *self.mdp.labels.shape)

    def compute_state_mask(self, source: Any) -> Bools:
        """Return the reachable non-terminal states (S,); for an agent, only the visited ones.

        A state counts as visited if the agent has sampled every action that its policy takes there.
        """
        mdp = self.mdp
        uniform_policy = mdp.action_mask / mdp.action_mask.sum(axis=1, keepdims=True)
        state_mask = find_reachable(
            Chain.from_policy(mdp, uniform_policy, 1).graph, mdp.initial_distribution > 0
        )
        if isinstance(source, TabularAgent):
            state_mask &= ~((self.tabulate_policy(source) > 0) & (source.visits == 0)).any(axis=1)
        return state_mask

    def compute_directions(self) -> Floats:
        """Return each action's dominant move to an adjacent cell as (down, right), shape (2, A)."""
        mdp = self.mdp
        states, actions = np.divmod(Chain.from_pairs(mdp, 1).sources, mdp.n_actions)
        width = self.shape[1]
        moves = np.subtract(np.divmod(mdp.next_states, width), np.divmod(states, width))
        weights = mdp.probabilities * (np.abs(moves).sum(axis=0) == 1)
        drift = np.stack([np.bincount(actions, weights * move, mdp.n_actions) for move in moves])
        directions: Floats = np.sign(drift) * (np.abs(drift) == np.abs(drift).max(axis=0))
        return directions

    def draw_values(
        self, states: Bools, values: Any, label: str, cmap: str, ax: Axes | None
    ) -> Axes:
        cells = np.full(self.mdp.n_states, np.nan)
        cells[states] = values
        cells[np.isinf(cells)] = np.nan
        if np.isnan(cells).all():
            raise ValueError("source has no finite value for any cell: call learn first")
        return self.draw_heatmap(
            cells.reshape(self.shape),
            resolve_axes(ax),
            cmap=cmap,
            annot=cells.size <= MAX_ANNOTATED_CELLS,
            fmt=".2f" if np.nanmax(np.abs(cells)) < 10 else ".0f",
            annot_kws={"size": 7},
            cbar_kws={"label": label, "shrink": min(1, 1.3 * self.shape[0] / self.shape[1])},
        )

    def draw_heatmap(self, cells: Floats, ax: Axes, **style: Any) -> Axes:
        line_width = 0.5 if max(self.shape) <= 30 else 0
        sns.heatmap(cells, square=True, linewidths=line_width, linecolor="0.85", ax=ax, **style)
        ax.set(xticks=[], yticks=[], facecolor="0.75")
        return ax
