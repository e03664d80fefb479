"""The interface between an update rule and the sweeps that it learns from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, Self

import numpy as np

from drl_envs.arrays import Floats, Ints


class Sweep(Protocol):
    """One sampled outcome of every state-action pair: the paper's random operator Π_C T_k.

    A table has shape (S*A, N): one row per pair, with N = 1 for agents that learn only means.
    """

    def policy(self, table: Floats, weight: Floats | None = None) -> Ints:
        """Return the next actions: the evaluated policy's, or the greedy ones.

        Parameters
        ----------
        table : ndarray of shape (S*A, N)
            The table in which a control agent is greedy.
        weight : ndarray of shape (S*A,), optional
            A divisor for each row of `table`, if the rows are unnormalised sums.

        Returns
        -------
        ndarray of int
            The `policy` argument of `backup` and `discount_successors`.
        """

    def backup(self, table: Floats, policy: Ints, overwrite: bool = False) -> Floats:
        """Return Π_C T_k^π `table`.

        Parameters
        ----------
        table : ndarray of shape (S*A, N)
            The table to back up.
        policy : ndarray of int
            The next actions, from `policy`.
        overwrite : bool, default False
            Whether the result may reuse the memory of `table`.

        Returns
        -------
        ndarray of shape (S*A, N)
        """

    def discount_successors(self, values: Floats, policy: Ints) -> Floats:
        """Return γ times the value of each pair's successor, or 0 on termination.

        Parameters
        ----------
        values : ndarray of shape (S*A,)
            One number per pair.
        policy : ndarray of int
            The next actions, from `policy`.

        Returns
        -------
        ndarray of shape (S*A,)
        """


class Rule(ABC):
    """The base class of update rules, which learn a table from sweeps.

    Keep all state in attributes that are numbers, or arrays with one row per pair. The agent then
    saves the rule, and projects its two-dimensional arrays whenever the support changes.

    Parameters
    ----------
    initial : ndarray of shape (S*A, N)
        The initial table. The rule owns it, and may overwrite it.

    Attributes
    ----------
    table : ndarray of shape (S*A, N)
        The current table.
    sweeps : int
        The number of completed updates. The agent increments it.
    """

    table: Floats

    def __init__(self, initial: Floats) -> None:
        self.table = initial
        self.sweeps = 0

    @abstractmethod
    def update(self, sweep: Sweep) -> None:
        """Update the table from sweep k = `sweeps`.

        Parameters
        ----------
        sweep : Sweep
            The sampled Bellman operator.
        """

    def estimate(self) -> Floats:
        """Return the table η_k that the agent reports, (S*A, N)."""
        return self.table

    def decay_weights(self, factor: float | Floats) -> None:  # noqa: B027
        """Reduce the weight of past sweeps, which sampled an older empirical model.

        Parameters
        ----------
        factor : float or ndarray of shape (S*A,)
            The fraction of its weight that the past keeps.
        """

    def reset_burn_in(self) -> None:  # noqa: B027
        """Treat the current table as an initial one, after a large change of the model."""

    def modify_tables(self, modify: Callable[[Floats], None]) -> None:
        """Apply a function to every table of the rule, as when an objective's budgets move.

        Parameters
        ----------
        modify : callable
            Changes one table (S*A, N) in place. A rule that keeps sums must pass their means.
        """
        for name in self.state_names:
            if np.ndim(table := getattr(self, name)) == 2:
                modify(table)

    @property
    def state_names(self) -> list[str]:
        """The names of the attributes that hold the rule's state."""
        state_types = (np.ndarray, int, float)
        return [name for name, value in vars(self).items() if isinstance(value, state_types)]

    def select_pairs(self, pairs: Ints) -> Self:
        """Return a copy of the rule that is restricted to some pairs.

        Parameters
        ----------
        pairs : ndarray of int
            The row indices to keep.
        """
        subset = copy.copy(self)
        for name in self.state_names:
            if np.ndim(value := getattr(self, name)):
                setattr(subset, name, value[pairs])
        return subset

    def assign_pairs(self, pairs: Ints, subset: Self) -> None:
        """Write a restricted copy back.

        Parameters
        ----------
        pairs : ndarray of int
            The row indices that were given to `select_pairs`.
        subset : Rule
            The copy that it returned.
        """
        for name in subset.state_names:
            if np.ndim(value := getattr(subset, name)):
                getattr(self, name)[pairs] = value
            else:
                setattr(self, name, value)
