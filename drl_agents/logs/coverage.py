"""The coverage of the state and action spaces by a log."""

import textwrap
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drl_agents.logs.transitions import LoggedTransitions
from drl_envs.arrays import Floats
from drl_envs.labels import format_labels


@dataclass(frozen=True, eq=False, repr=False)
class Coverage:
    """What a log contains, and what was assumed in reading it. Print it for a summary.

    Attributes
    ----------
    rows, episodes : int
        The numbers of rows and of episodes.
    cut_offs : int
        The number of truncated episodes.
    visits : ndarray, shape (S, A)
        The number of rows of each state-action pair.
    min_visits : int
        The argument of `estimate_mdp`.
    novelty : float
        The fraction of episodes that visit a state which has only one row.
    unknown_states : list
        The labels of the states that occur only as the next state of a truncated episode.
    unknown_return : float
        The assumed return of a continuation that the log does not contain.
    unknown_weight : float
        The coefficient of `unknown_return` in the mean return of the behaviour policy.
    columns : dict of str to list
        The column names of each role, such as ``{"state": ["ward", "stage"], ...}``.
    unused_columns : list
        The names of the other columns.
    notes : list of str
        The assumptions made in reading the log.
    """

    rows: int
    episodes: int
    cut_offs: int
    visits: Floats
    min_visits: int
    novelty: float
    unknown_states: list[Any]
    unknown_return: float
    unknown_weight: float
    columns: dict[str, list[Hashable]]
    unused_columns: list[Hashable]
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = self.list_statements()
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)

    @property
    def has_costs(self) -> bool:
        """Whether the log has a cost column in place of a reward column."""
        return "cost" in self.columns

    def list_statements(self) -> list[str]:
        """Return the summary as sentences."""
        visits = self.visits[self.visits.any(axis=1)]
        visited_count = np.count_nonzero(visits)
        rare_count = np.count_nonzero((visits > 0) & (np.rint(visits) < self.min_visits))
        columns = ", ".join(
            role if names == [role] else f"{' + '.join(map(repr, names))} as {role}"
            for role, names in self.columns.items()
        )
        lines = [
            f"{self.rows:,} rows in {self.episodes:,} episodes, {self.cut_offs:,} truncated.",
            f"Columns: {columns}."
            + (f" Unused: {format_labels(self.unused_columns)}." if self.unused_columns else ""),
            f"Of {len(visits):,} × {visits.shape[1]:,} state-action pairs, {visited_count:,} were "
            f"visited, {rare_count:,} of them fewer than {self.min_visits} times.",
        ]
        if self.novelty >= 0.01:
            lines.append(
                f"{self.novelty:.0%} of the episodes visit a state that occurs only once: expect "
                "about that fraction of new episodes to visit a state that is not in the log."
            )
        if self.unknown_states:
            lines.append(
                f"States observed only at a truncation: {format_labels(self.unknown_states)}."
            )
        if self.unknown_weight:
            lines.append(
                f"Unobserved continuations are assigned unknown_return={self.unknown_return:.4g}, "
                f"which has a weight of {self.unknown_weight:.2g} in the logged policy's mean."
            )
        return lines + self.notes


def estimate_novelty(log: LoggedTransitions, visits: Floats) -> float:
    """Return the Good-Turing estimate of the probability that an episode visits a new state."""
    is_singleton = (np.rint(visits.sum(axis=1)) == 1).repeat(visits.shape[1])
    if not is_singleton.any():
        return 0.0
    last_rows = np.flatnonzero(log.is_last)
    episodes = last_rows.searchsorted(np.flatnonzero(is_singleton[log.pairs]))
    return np.unique(episodes).size / last_rows.size
