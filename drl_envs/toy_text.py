"""A lazy view of a model as a toy-text transition table, ``P[state][action]``."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from drl_envs.model_arrays import ModelArrays

# (probability, next state, reward, terminated)
type TableEntry = tuple[float, int, float, bool]
# Builds a model from (P, initial_distribution), as `FiniteMDP.from_outcomes` does.
type TableReader[ModelT] = Callable[[Any, Any], ModelT]


class RangeMapping[ValueT](Mapping[int, ValueT]):
    """A read-only mapping with the keys 0 to size - 1."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._size))

    def _check_key(self, key: object) -> int:
        if isinstance(key, int | np.integer) and 0 <= key < self._size:
            return int(key)
        raise KeyError(key)


class StateView(RangeMapping[list[TableEntry]]):
    """``P[state]``: maps an action to [(probability, next state, reward, terminated), ...]."""

    def __init__(self, mdp: ModelArrays, state: int) -> None:
        super().__init__(mdp.n_actions)
        self._mdp, self._state = mdp, state

    def __getitem__(self, action: int) -> list[TableEntry]:
        mdp = self._mdp
        pair = self._state * mdp.n_actions + self._check_key(action)
        outcomes = slice(*mdp.offsets[pair : pair + 2])
        columns = (mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminated)
        return list(zip(*(column[outcomes].tolist() for column in columns), strict=True))

    def __repr__(self) -> str:
        return repr(dict(self))


class TransitionTableView(RangeMapping[StateView]):
    """``P``: maps a state to its `StateView`. Outcome lists are built on access."""

    def __init__(self, mdp: ModelArrays) -> None:
        super().__init__(mdp.n_states)
        self._mdp = mdp

    def __getitem__(self, state: int) -> StateView:
        return StateView(self._mdp, self._check_key(state))

    def __repr__(self) -> str:
        return f"<P[state][action] of {self._mdp!r}>"
