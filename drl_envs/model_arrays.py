"""The arrays of a finite Markov decision process: their matrix forms, and sampling from them."""

from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

# Importing the package and stepping an env do not load SciPy.
lazy from scipy.sparse import csr_array

from drl_envs.arrays import Bools, Floats, Ints, make_read_only
from drl_envs.checks import check_array_size, check_count, check_indices
from drl_envs.labels import ModelLabels
from drl_envs.outcomes import Outcomes, find_distinct_outcomes
from drl_envs.sampling import AliasTable


class ModelArrays:
    """The immutable fields of a `FiniteMDP`, which documents and validates them."""

    n_states: int
    n_actions: int
    offsets: Ints
    probabilities: Floats
    next_states: Ints
    rewards: Floats
    terminated: Bools
    initial_distribution: Floats
    action_mask: Bools
    policy_mask: Bools
    gamma: float | None
    labels: ModelLabels

    def transition_matrix(self) -> csr_array[np.float64]:
        """Return the transition probabilities P(s' | s, a) in sparse form.

        Returns
        -------
        scipy.sparse.csr_array, shape (S * A, S)
            A new array. It includes the outcomes that terminate the episode.
        """
        matrix: csr_array[Any] = csr_array(
            (self.probabilities.copy(), self.next_states.copy(), self.offsets.astype(np.int32)),
            shape=(self.n_states * self.n_actions, self.n_states),
        )
        matrix.sum_duplicates()
        return matrix

    def transition_tensor(self) -> Floats:
        """Return the transition probabilities P(s' | s, a) in dense form.

        Returns
        -------
        ndarray of float, shape (S, A, S)

        Raises
        ------
        ValueError
            If the array would exceed 2 GiB.
        """
        shape = (self.n_states, self.n_actions, self.n_states)
        check_array_size("the dense tensor (transition_matrix() is the sparse form)", *shape)
        return self.transition_matrix().toarray().reshape(shape)

    def expected_rewards(self) -> Floats:
        """Return the expected reward of every state-action pair.

        Returns
        -------
        ndarray of float, shape (S, A)
        """
        means = np.add.reduceat(self.probabilities * self.rewards, self.offsets[:-1])
        return means.reshape(self.n_states, self.n_actions)

    def sample(self, rng: np.random.Generator, sweeps: int = 1) -> Outcomes:
        """Sample one outcome of every state-action pair per sweep.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        sweeps : int, default 1
            The number of independent samples per pair.

        Returns
        -------
        Outcomes
            `next_states`, `rewards` and `terminated`, each of shape (sweeps, S, A).

        Raises
        ------
        TypeError, ValueError
            If `rng` is not a Generator, `sweeps` is invalid, or the sample would exceed 2 GiB.

        Examples
        --------
        >>> from drl_envs import FiniteMDP
        >>> mdp = FiniteMDP.from_env("FrozenLake-v1")
        >>> mdp.sample(np.random.default_rng(0), sweeps=10).rewards.shape
        (10, 16, 4)
        """
        indices = self.sample_outcomes(rng, sweeps=sweeps).reshape(
            -1, self.n_states, self.n_actions
        )
        return Outcomes(
            self.next_states.take(indices),
            self.rewards.take(indices),
            self.terminated.take(indices),
        )

    def sample_outcomes(
        self, rng: np.random.Generator, pairs: ArrayLike | None = None, sweeps: int = 1
    ) -> Ints:
        """Sample outcomes, and return their indices in the flat outcome arrays.

        One call with ``sweeps=n`` consumes `rng` exactly as n calls with ``sweeps=1`` do.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        pairs : array_like of int, shape (n_pairs,), optional
            The pair indices to sample; by default, all S * A.
        sweeps : int, default 1
            The number of independent samples per pair.

        Returns
        -------
        ndarray of int, shape (sweeps, n_pairs)
            Indices into `next_states`, `rewards` and `terminated`.

        Raises
        ------
        TypeError, ValueError
            If `rng` is not a Generator, `pairs` or `sweeps` is invalid, or the sample would
            exceed 2 GiB.
        """
        if not isinstance(rng, np.random.Generator):
            raise TypeError(
                f"rng must be a Generator, such as np.random.default_rng(0), not {rng!r}"
            )
        if type(sweeps) is not int or sweeps < 0:
            sweeps = check_count("sweeps", sweeps, minimum=0)
        n_pairs = self.n_states * self.n_actions
        rows = None if pairs is None else check_indices("pairs", pairs, n_pairs).ravel()
        check_array_size("this sample", sweeps, n_pairs if rows is None else len(rows))
        return self.sampler.draw_sweeps(rng, rows, sweeps)

    def sample_starts(self, rng: np.random.Generator, count: int) -> Ints:
        """Sample states from `initial_distribution`.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        count : int
            The number of samples.

        Returns
        -------
        ndarray of int, shape (count,)
        """
        states, sampler = self.initial_state_sampler
        return states.take(sampler.draw_sweeps(rng, sweeps=count)[:, 0])

    def distinct_outcomes(self) -> tuple[Outcomes, Ints]:
        """Return the distinct (next state, reward, terminated) triples. The result is cached.

        Returns
        -------
        distinct : Outcomes
            Read-only arrays of shape (n_distinct,), sorted by reward.
        index : ndarray of int, shape (n_outcomes,)
            The index in `distinct` of each outcome of the model.
        """
        return self._distinct_outcomes

    @cached_property
    def sampler(self) -> AliasTable:
        """The alias table, with one row per pair, that every step and sample draws from."""
        return AliasTable(self.offsets, self.probabilities)

    @cached_property
    def initial_state_sampler(self) -> tuple[Ints, AliasTable]:
        """The states of positive initial probability, and a one-row alias table over them."""
        states = make_read_only(np.flatnonzero(self.initial_distribution))
        return states, AliasTable([0, len(states)], self.initial_distribution[states])

    @cached_property
    def _distinct_outcomes(self) -> tuple[Outcomes, Ints]:
        outcomes = Outcomes(self.next_states, self.rewards, self.terminated)
        return find_distinct_outcomes(outcomes, self.n_states)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name}: a FiniteMDP is immutable; construct a new one")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without the cached properties, which are rebuilt on demand."""
        return {name: getattr(self, name) for name in ModelArrays.__annotations__}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "labels" not in fields:  # A pickle from release 0.1.0 has none.
            fields["labels"] = ModelLabels.from_shape(fields["n_states"], fields["n_actions"])
        for name, value in fields.items():
            vars(self)[name] = make_read_only(value) if isinstance(value, np.ndarray) else value
