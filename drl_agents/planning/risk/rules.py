"""A policy as thresholds on the budget, and the solver's result that holds one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drl_envs.arrays import Floats, Ints

# Discounts are clipped to this, so that budgets stay finite.
MIN_DISCOUNT = 1e-150


class Segments(NamedTuple):
    """Row ``step * S + state`` takes ``actions[i]`` for the budgets in
    (``thresholds[i - 1]``, ``thresholds[i]``]. Sorted by row and threshold."""

    rows: Ints
    thresholds: Floats
    actions: Ints

    @staticmethod
    def from_actions(actions: Ints, thresholds: Floats, step: int) -> Segments:
        """Run-length encode `actions` (S, N), given the `thresholds` (S, N - 1) between them."""
        states, columns = (actions[:, :-1] != actions[:, 1:]).nonzero()
        all_states = np.arange(len(actions))
        return Segments(
            np.append(states, all_states) + step * len(actions),
            np.append(thresholds[states, columns], np.full(len(actions), np.inf)),
            np.append(actions[states, columns], actions[:, -1]),
        )


@dataclass(frozen=True)
class ActionTable:
    """The action by step, state and budget. The last of the L layers serves all later steps.

    `defaults` (L, S) are the actions for budgets above all thresholds of their row.
    """

    defaults: Ints
    segments: Segments = Segments(np.empty(0, np.intp), np.empty(0), np.empty(0, np.intp))  # noqa: RUF009

    @staticmethod
    def from_segments(defaults: Ints, parts: list[Segments]) -> ActionTable:
        """Sort and merge segments. One whose threshold is ∞ replaces the default of its row."""
        rows, thresholds, actions = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((thresholds, rows))
        rows, thresholds, actions = rows[order], thresholds[order], actions[order]
        defaults = defaults.astype(
            np.min_scalar_type(-1 - int(max(defaults.max(), actions.max(initial=0))))
        )
        is_default = thresholds == np.inf
        defaults.flat[rows[is_default]] = actions[is_default]
        is_last = np.diff(rows, append=-1) != 0
        is_kept = actions != np.where(is_last, defaults.flat[rows], np.roll(actions, -1))
        kept = Segments(rows[is_kept], thresholds[is_kept], actions[is_kept].astype(defaults.dtype))
        return ActionTable(defaults, kept)

    def get_actions(self, states: Ints, steps: Ints | int, budgets: Floats) -> Ints:
        layer_count, state_count = self.defaults.shape
        rows = np.minimum(steps, layer_count - 1) * state_count + states
        actions: Ints = self.defaults.take(rows).astype(np.intp)
        if self.segments.rows.size:
            indices = self._keys.searchsorted(encode_keys(rows, budgets))
            is_found = self.segments.rows.take(indices, mode="clip") == rows
            is_found &= indices < self._keys.size
            actions[is_found] = self.segments.actions[indices[is_found]]
        return actions

    def list_segments(self) -> tuple[Segments, Floats]:
        """Return all segments, the defaults included, and the lower end of each."""
        all_rows = np.arange(self.defaults.size)
        indices = self.segments.rows.searchsorted(all_rows, side="right")
        segments = Segments(
            np.insert(self.segments.rows, indices, all_rows),
            np.insert(self.segments.thresholds, indices, np.inf),
            np.insert(self.segments.actions, indices, self.defaults.ravel()),
        )
        is_first = np.diff(segments.rows, prepend=-1) != 0
        return segments, np.where(is_first, -np.inf, np.roll(segments.thresholds, 1))

    @cached_property
    def _keys(self) -> NDArray[np.complex128]:
        return encode_keys(self.segments.rows, self.segments.thresholds)


@dataclass(frozen=True)
class DecisionRules:
    """A policy with memory: a function of the origin, step, state and return so far.

    The origin is the initial state that the episode is optimised for, or S for the initial
    distribution. It selects one of the `tables`, and the initial budget, which is NaN if that table
    needs none. A budget within `slack` of a threshold, discounted to step 0, counts as equal to it.
    """

    tables: tuple[ActionTable, ...]
    table_indices: Ints
    initial_budgets: Floats
    gamma: float
    slack: float

    @staticmethod
    def from_table(
        table: ActionTable, gamma: float, budgets: Floats | None = None, slack: float = 0.0
    ) -> DecisionRules:
        indices = np.zeros(table.defaults.shape[1] + 1, dtype=np.intp)
        if budgets is None or not table.segments.rows.size:
            budgets = np.full(indices.size, np.nan)
        return DecisionRules((table,), indices, budgets, gamma, slack)

    @property
    def has_budget(self) -> bool:
        return any(table.segments.rows.size for table in self.tables)

    @property
    def layer_count(self) -> int:
        return max(len(table.defaults) for table in self.tables)

    def replace_start(self, other: DecisionRules) -> DecisionRules:
        """Return the rules in which episodes from the initial distribution follow `other`."""
        return replace(
            self,
            slack=max(self.slack, other.slack),
            tables=(*self.tables, other.tables[other.table_indices[-1]]),
            table_indices=np.append(self.table_indices[:-1], len(self.tables)),
            initial_budgets=np.append(self.initial_budgets[:-1], other.initial_budgets[-1]),
        )

    def reorder(self, states: Ints, actions: Ints) -> DecisionRules:
        """Return the rules whose state i is ``states[i]``, and whose action j is ``actions[j]``."""
        new_states, new_actions = np.argsort(states), np.argsort(actions)
        tables = []
        for table in self.tables:
            rows, thresholds, old_actions = table.list_segments()[0]
            new_rows = rows - rows % states.size + new_states[rows % states.size]
            segments = Segments(new_rows, thresholds, new_actions[old_actions])
            tables.append(ActionTable.from_segments(table.defaults, [segments]))
        origins = np.append(states, states.size)
        return replace(
            self,
            tables=tuple(tables),
            table_indices=self.table_indices[origins],
            initial_budgets=self.initial_budgets[origins],
        )

    def compute_budgets(self, origins: Ints | int, steps: Ints | int, returns: Floats) -> Floats:
        """Return (b₀ - return so far)/γᵗ, which is `update_budgets` applied at every step."""
        discounts = np.maximum(self.gamma**steps, MIN_DISCOUNT)
        budgets: Floats = (self.initial_budgets[origins] - returns) / discounts
        return budgets

    def get_actions(
        self, origins: Ints | int, steps: Ints | int, states: Ints, returns: Floats
    ) -> Ints:
        """Return the action for each of `states` (n,), given the discounted `returns` so far."""
        budgets = self.compute_budgets(origins, steps, returns + self.slack)
        return self.look_up(self.table_indices[origins], steps, states, budgets)

    def look_up(self, indices: Ints, steps: Ints | int, states: Ints, budgets: Floats) -> Ints:
        """Return the actions of the tables with these `indices`."""
        first, *others = np.unique(indices) if len(self.tables) > 1 else [0]
        actions = self.tables[first].get_actions(states, steps, budgets)
        for index in others:
            rows = indices == index
            row_steps = np.broadcast_to(steps, rows.shape)[rows]
            actions[rows] = self.tables[index].get_actions(states[rows], row_steps, budgets[rows])
        return actions


@dataclass(frozen=True)
class Plan:
    """`rules` score at least `lower` on the objective, and no policy scores above `upper`.

    `value` is their score, once it is known.
    """

    rules: DecisionRules
    lower: float
    upper: float
    value: float = math.nan

    def merge(self, other: Plan) -> Plan:
        """Return the plan that is sure of more, with the tighter of the two upper bounds."""
        better = other if other.lower > self.lower else self
        return replace(better, upper=min(self.upper, other.upper))

    @property
    def gap(self) -> float:
        return max(self.upper - self.lower, 0.0)


def encode_keys(indices: Ints, values: Floats) -> NDArray[np.complex128]:
    """Return complex numbers, which NumPy orders by index and then by value."""
    keys = np.empty(np.broadcast(indices, values).shape, dtype=np.complex128)
    keys.real, keys.imag = indices, values
    return keys
