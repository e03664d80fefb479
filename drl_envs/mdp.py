"""The model of a finite Markov decision process, and its constructors."""

import copy
import math
import os
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypedDict, Unpack

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from drl_envs.archives import ArchiveFormat, Arrays
from drl_envs.arrays import Floats
from drl_envs.checks import (
    check_count,
    check_flags,
    check_gamma,
    check_model_size,
    check_probabilities,
)
from drl_envs.enumeration import ActionFunction, OutcomeFunction, parse_function, parse_table
from drl_envs.inspection import extract_model
from drl_envs.label_encoding import export_labels, restore_labels
from drl_envs.labels import Labels, ModelLabels, check_labels
from drl_envs.matrices import Layout, parse_matrices
from drl_envs.model_arrays import ModelArrays
from drl_envs.outcomes import ParsedModel, check_action_mask, check_outcome_list, group_by_pair

type InitialDistribution = ArrayLike | Mapping[Any, float] | None

MODEL_FORMAT = ArchiveFormat("drl-envs", "model", version=1)
OUTCOME_ARRAYS = ("probabilities", "next_states", "rewards", "terminated")
MODEL_ARRAYS = ("offsets", *OUTCOME_ARRAYS, "initial_distribution", "action_mask", "policy_mask")


class ModelKeywords(TypedDict, total=False):
    """The keywords that the alternative constructors forward to `FiniteMDP`."""

    initial_state: Hashable
    action_mask: ArrayLike | None
    policy_mask: ArrayLike | None
    gamma: float | None
    costs: bool
    state_labels: Iterable[Hashable] | None
    action_labels: Iterable[Hashable] | None


class FiniteMDP(ModelArrays):
    """An immutable finite Markov decision process with S states and A actions.

    Each state-action pair has a list of outcomes (probability, next state, reward, terminated).
    Outcomes are never merged: two with the same next state may have different rewards, which
    matters for the return distribution. The index of a pair is ``state * n_actions + action``.

    The constructor takes five flat arrays with one entry per outcome, in any order, and drops the
    outcomes of probability zero. `from_outcomes`, `from_function`, `from_arrays`, `from_env` and
    `drl_agents.read_mdp` read other formats.

    Parameters
    ----------
    n_states, n_actions : int
        S and A.
    pairs : array_like of int, shape (n_outcomes,)
        The pair index of each outcome.
    probabilities : array_like of float, shape (n_outcomes,)
        Those of each pair must sum to 1 within 1e-5, and are renormalised.
    next_states : array_like of int, shape (n_outcomes,)
        The state after each outcome.
    rewards : array_like of float, shape (n_outcomes,)
        The finite reward of each outcome.
    terminated : array_like of bool, shape (n_outcomes,)
        Whether each outcome terminates the episode.
    initial_distribution : array_like of float, shape (S,), or dict, optional
        The probability of each initial state, by index or by label. By default, episodes start in
        the state with index 0.
    initial_state : hashable, optional
        The label of the only initial state, in place of `initial_distribution`.
    action_mask : array_like of bool, shape (S, A), optional
        The actions that an optimiser may choose; by default, all. A masked pair without outcomes
        copies those of the first allowed action of its state.
    policy_mask : array_like of bool, shape (S, A), optional
        Additional actions that a fixed policy may take, although no optimiser chooses them.
    gamma : float, optional
        The discount in [0, 1] that agents and solvers use by default.
    costs : bool, default False
        Whether `rewards` are costs. The model then stores their negatives, and reports, tables and
        plots show costs.
    state_labels, action_labels : iterable of hashable, optional
        The distinct name of each state and action; by default, its index.

    Attributes
    ----------
    n_states, n_actions : int
    offsets : ndarray of int, shape (S * A + 1,)
        The outcomes of pair p are ``offsets[p]:offsets[p + 1]`` of the next four arrays.
    probabilities, next_states, rewards, terminated : ndarray, shape (n_outcomes,)
        Sorted by pair. Like all array attributes, they are read-only.
    initial_distribution : ndarray of float, shape (S,)
    action_mask : ndarray of bool, shape (S, A)
    policy_mask : ndarray of bool, shape (S, A)
        The union of the `action_mask` and `policy_mask` arguments.
    gamma : float or None
    state_labels, action_labels : sequence
        The labels in index order. Their `index` method returns the index of a label.
    has_costs : bool
        The argument `costs`.

    Raises
    ------
    TypeError
        If an argument does not hold real numbers.
    ValueError
        If a shape or value is invalid, or the model exceeds 2**27 outcomes. For an invalid
        outcome, the message names its state and action.

    Examples
    --------
    One state, with a deterministic action 0 and a stochastic action 1:

    >>> mdp = FiniteMDP(
    ...     n_states=1,
    ...     n_actions=2,
    ...     pairs=[0, 1, 1],
    ...     probabilities=[1.0, 0.5, 0.5],
    ...     next_states=[0, 0, 0],
    ...     rewards=[2.0, 0.0, 6.0],
    ...     terminated=[True, True, True],
    ... )
    >>> mdp
    <FiniteMDP: 1 states, 2 actions, 3 outcomes, gamma=None>
    >>> mdp.expected_rewards()
    array([[2., 3.]])
    """

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        pairs: ArrayLike,
        probabilities: ArrayLike,
        next_states: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        *,
        initial_distribution: InitialDistribution = None,
        initial_state: Hashable = None,
        action_mask: ArrayLike | None = None,
        policy_mask: ArrayLike | None = None,
        gamma: float | None = None,
        costs: bool = False,
        state_labels: Iterable[Hashable] | None = None,
        action_labels: Iterable[Hashable] | None = None,
    ) -> None:
        n_states, n_actions = check_count("n_states", n_states), check_count("n_actions", n_actions)
        check_model_size(f"a model of {n_states:,} × {n_actions:,} pairs", n_states * n_actions)
        if not isinstance(costs, bool | np.bool_):
            raise TypeError("costs must be True or False; pass the costs themselves as rewards")
        labels = ModelLabels(
            check_labels("state", state_labels, n_states),
            check_labels("action", action_labels, n_actions),
            bool(costs),
        )
        initial = _resolve_initial_distribution(initial_distribution, initial_state, labels.states)
        mask = check_action_mask(action_mask, labels)
        combined_mask = mask
        if policy_mask is not None:
            combined_mask = mask | check_flags("policy_mask", policy_mask, mask.shape)
        outcome_list = check_outcome_list(
            labels, pairs, probabilities, next_states, rewards, terminated
        )
        offsets, probabilities, outcomes = group_by_pair(outcome_list, mask, combined_mask, labels)
        if costs:
            outcomes = outcomes._replace(rewards=0 - outcomes.rewards)
        self.__setstate__(
            {
                "n_states": n_states,
                "n_actions": n_actions,
                "offsets": offsets,
                "probabilities": probabilities,
                **outcomes._asdict(),
                "initial_distribution": initial,
                "action_mask": mask,
                "policy_mask": combined_mask,
                "gamma": None if gamma is None else check_gamma(gamma),
                "labels": labels,
            }
        )

    @classmethod
    def from_outcomes(
        cls,
        P: Any,
        initial_distribution: InitialDistribution = None,
        **keywords: Unpack[ModelKeywords],
    ) -> FiniteMDP:
        """Build a model from a transition table in Gymnasium's toy-text format, with any labels.

        A state's missing actions are masked, and a state with no action is terminal. Integer
        labels are indexed in ascending order, and the others in order of appearance.

        Parameters
        ----------
        P : dict or list
            ``P[state][action] = [(probability, next state, reward, terminated), ...]``. Both
            levels are lists, or dicts whose keys are the labels. Unless the states are 0 to S - 1,
            the next state of a terminating outcome need not be a key.
        initial_distribution : array_like of float, shape (S,), or dict, optional
            By default, episodes start in the first key; in state 0 if the states are 0 to S - 1.
        **keywords
            `initial_state`, `gamma`, `costs`, masks and labels, as in `FiniteMDP`.

        Returns
        -------
        FiniteMDP

        Raises
        ------
        TypeError, ValueError
            If `P` is malformed. The message names the state and action.

        Examples
        --------
        >>> run = [(0.9, "new", 20, False), (0.1, "worn", 20, False)]
        >>> P = {"new": {"run": run}, "worn": {"replace": [(1.0, "new", 900, False)]}}
        >>> mdp = FiniteMDP.from_outcomes(P, costs=True)
        >>> mdp.state_labels, mdp.action_labels, mdp.action_mask.tolist()
        (['new', 'worn'], ['run', 'replace'], [[True, False], [False, True]])
        """
        model, first_index = parse_table(P, has_mask=keywords.get("action_mask") is not None)
        if initial_distribution is None and keywords.get("initial_state") is None:
            initial_distribution = np.arange(len(model.labels.states)) == first_index
        return build_model(cls, model, initial_distribution, keywords)

    @classmethod
    def from_function(
        cls,
        get_outcomes: OutcomeFunction,
        initial_state: Hashable | Mapping[Any, float],
        get_actions: ActionFunction | Iterable[Hashable],
        *,
        gamma: float | None = None,
        costs: bool = False,
        max_states: int = 1_000_000,
        max_outcomes: int = 20_000_000,
    ) -> FiniteMDP:
        """Build the model of the states that a transition function can reach.

        Each function is called once per argument, and never for a state that only terminating
        outcomes, or those of probability 0, lead to. Labels are indexed as in `from_outcomes`.

        Parameters
        ----------
        get_outcomes : callable
            ``get_outcomes(state, action)`` returns or yields the outcomes, each as (probability,
            next state, reward, terminated). States and actions are any hashable labels.
        initial_state : hashable or dict
            The state in which episodes start, or ``{state: probability}``.
        get_actions : callable or iterable
            ``get_actions(state)`` returns the available actions, and none for a terminal state.
            A list gives the same actions to every state.
        gamma : float, optional
            The discount in [0, 1] that agents and solvers use by default.
        costs : bool, default False
            Whether the rewards are costs, as in `FiniteMDP`.
        max_states, max_outcomes : int, default 1,000,000 and 20,000,000
            The size at which the search stops with an error, as it must if states are unbounded.

        Returns
        -------
        FiniteMDP

        Raises
        ------
        TypeError, ValueError
            If the model exceeds a limit, or an outcome is invalid. The message then names the state
            and action.

        Examples
        --------
        >>> def get_outcomes(stock, order):
        ...     return [(0.5, max(stock + order - demand, 0), demand, False) for demand in (0, 1)]
        >>> FiniteMDP.from_function(get_outcomes, 0, lambda stock: range(4 - stock))
        <FiniteMDP: 4 states, 4 actions, 32 outcomes, gamma=None>
        """
        if not isinstance(initial_state, Mapping):
            if not isinstance(initial_state, Hashable):
                raise TypeError(f"initial_state must be hashable or a dict, not {initial_state!r}")
            initial_state = {initial_state: 1.0}
        model = parse_function(get_outcomes, initial_state, get_actions, max_states, max_outcomes)
        return build_model(cls, model, initial_state, {"gamma": gamma, "costs": costs})

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        *,
        layout: Layout | None = None,
        state_indices: ArrayLike | None = None,
        action_indices: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        initial_distribution: InitialDistribution = None,
        **keywords: Unpack[ModelKeywords],
    ) -> FiniteMDP:
        """Build a model from transition probabilities and rewards, dense or sparse.

        Parameters
        ----------
        transitions : array_like, sparse array, or list of matrices
            The probability of each next state, in the shape that `layout` gives.
        rewards : array_like, sparse array, or list of matrices
            The reward of each state, (S,); of each pair, (S, A) in either layout; or of each
            transition, laid out as `transitions`. ``-inf`` masks an action, as ``inf`` does with
            ``costs=True``.
        layout : {"state-action", "action-state"}, optional
            "state-action" is (S, A, S), or (S * A, S) with the row ``s * A + a``. "action-state"
            is (A, S, S), or (A * S, S) with the row ``a * S + s``. The default is "action-state"
            for a list of square arrays or sparse matrices, and otherwise "state-action".
        state_indices, action_indices : array_like of int, shape (L,), optional
            The available pairs, as QuantEcon's `s_indices` and `a_indices`. `transitions` then has
            the shape (L, S), and `rewards` (L,) or (L, S).
        terminal : array_like of bool, shape (S,), optional
            Entering a marked state terminates the episode. Its rows of `transitions` may be zero.
        initial_distribution : array_like of float, shape (S,), or dict, optional
            By default, episodes start in the state with index 0.
        **keywords
            `initial_state`, `gamma`, `costs`, masks and labels, as in `FiniteMDP`.

        Returns
        -------
        FiniteMDP

        Raises
        ------
        TypeError, ValueError
            If an array has an invalid dtype, shape or value.

        Examples
        --------
        >>> transitions = [[[0.75, 0.25]], [[0, 0]]]
        >>> mdp = FiniteMDP.from_arrays(transitions, [[-1], [0]], terminal=[False, True])
        >>> mdp.next_states.tolist(), mdp.terminated.tolist()
        ([0, 1, 1], [False, True, True])
        """
        forbidden_value = math.inf if keywords.get("costs") is True else -math.inf
        indices = state_indices, action_indices
        model = parse_matrices(transitions, rewards, terminal, layout, indices, forbidden_value)
        return build_model(cls, model, initial_distribution, keywords)

    @staticmethod
    def from_env(env: gym.Env[Any, Any] | str) -> FiniteMDP:
        """Return the model of a Gymnasium env, without changing the env or its random state.

        Parameters
        ----------
        env : gymnasium.Env, FiniteMDPVectorEnv or str
            An env of this package, any env with a toy-text transition table `P`, or an env id.

        Returns
        -------
        FiniteMDP
            For an env of this package, its `mdp` attribute itself.

        Raises
        ------
        TypeError
            If `env` is neither an id, a single env nor a `FiniteMDPVectorEnv`.
        ValueError
            If the id cannot be made, the env has no `P`, or its dynamics may differ from `P`
            because of a wrapper, an overridden `step` or `reset`, or Taxi's `fickle_passenger`.

        Notes
        -----
        An env of an unknown class is deep-copied, and 4,000 to 40,000 steps of the copy are tested
        against `P`. The test can miss a rare or small difference. If the initial state is random,
        the env must have an `initial_state_distrib`. `from_outcomes` reads `P` without these tests.

        Examples
        --------
        >>> FiniteMDP.from_env("FrozenLake-v1")
        <FiniteMDP: 16 states, 4 actions, 152 outcomes, gamma=None>
        """
        return extract_model(env, FiniteMDP.from_outcomes)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> FiniteMDP:
        """Load a model that `save` wrote. No code in the file is run.

        Parameters
        ----------
        path : str or path-like
            The saved file.

        Returns
        -------
        FiniteMDP

        Raises
        ------
        ValueError
            If the file is damaged, is not a saved model, or is from a newer release.
        OSError
            If the file cannot be read.
        """
        return MODEL_FORMAT.read_file(path, restore_model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its labels atomically, without pickle.

        Parameters
        ----------
        path : str or path-like
            The file, which is a NumPy ``.npz`` archive.

        Raises
        ------
        TypeError
            If a label is not text, bytes, a number, None, a date or a `pandas.Interval`, or a tuple
            or frozenset of these. An existing file is then unchanged.
        """
        header = {"gamma": self.gamma, "labels": export_labels(self.labels)}
        MODEL_FORMAT.write_file(path, header, export_model(self))

    def with_initial_state(self, state: Hashable | Mapping[Any, float]) -> FiniteMDP:
        """Return a model that starts elsewhere, and shares this one's outcomes.

        Parameters
        ----------
        state : hashable or dict
            The label of the initial state, or ``{label: probability}``.
        """
        distribution = state if isinstance(state, Mapping) else None
        initial = _resolve_initial_distribution(
            distribution, state if distribution is None else None, self.state_labels
        )
        return replace_fields(self, initial_distribution=initial)

    @property
    def state_labels(self) -> Labels:
        """The label of each state, in index order."""
        return self.labels.states

    @property
    def action_labels(self) -> Labels:
        """The label of each action, in index order."""
        return self.labels.actions

    @property
    def has_costs(self) -> bool:
        """Whether the model was given as costs, of which `rewards` are the negatives."""
        return self.labels.has_costs

    def __repr__(self) -> str:
        return (
            f"<FiniteMDP: {self.n_states:,} states, {self.n_actions:,} actions, "
            f"{len(self.rewards):,} outcomes, gamma={self.gamma}{', costs' * self.has_costs}>"
        )


def build_model(
    cls: type[FiniteMDP],
    model: ParsedModel,
    initial_distribution: InitialDistribution,
    keywords: ModelKeywords,
) -> FiniteMDP:
    """Return a parser's `model`. The user's `keywords` replace its labels and narrow its mask."""
    labels, outcome_list, mask = model
    if (requested := keywords.get("action_mask")) is not None:
        mask = mask & check_flags("action_mask", requested, mask.shape)
    arguments: ModelKeywords = {**keywords, "action_mask": mask}
    if keywords.get("state_labels") is None:
        arguments["state_labels"] = labels.states
    if keywords.get("action_labels") is None:
        arguments["action_labels"] = labels.actions
    return cls(*labels.shape, *outcome_list, initial_distribution=initial_distribution, **arguments)


def replace_fields(mdp: FiniteMDP, **fields: Any) -> FiniteMDP:
    """Return a copy of `mdp` with other `fields`, which are not validated."""
    result = copy.copy(mdp)
    result.__setstate__(mdp.__getstate__() | fields)
    return result


def export_model(mdp: FiniteMDP) -> Arrays:
    """Return the arrays that a saved model, or a saved policy with memory, holds."""
    return {name: getattr(mdp, name) for name in MODEL_ARRAYS}


def restore_model(header: Mapping[str, Any], arrays: Arrays) -> FiniteMDP:
    """Validate the arrays of `export_model`; return their model, with the labels of `header`."""
    n_states, n_actions = arrays["action_mask"].shape
    counts = np.diff(arrays["offsets"])
    check_model_size("this model", int(np.abs(counts).sum()))
    mdp = FiniteMDP(
        n_states,
        n_actions,
        np.arange(n_states * n_actions).repeat(counts),
        *(arrays[name] for name in OUTCOME_ARRAYS),
        initial_distribution=arrays["initial_distribution"],
        action_mask=arrays["action_mask"],
        policy_mask=arrays.get("policy_mask"),
        gamma=header["gamma"],
    )
    return replace_fields(mdp, labels=restore_labels(header.get("labels"), n_states, n_actions))


def _resolve_initial_distribution(
    distribution: InitialDistribution, state: Hashable, states: Labels
) -> Floats:
    if distribution is None:
        index = 0 if state is None else states.encode("initial_state", state)
        return (np.arange(len(states)) == index).astype(np.float64)
    if state is not None:
        raise ValueError("pass initial_state or initial_distribution, not both")
    name = "initial_distribution"
    return check_probabilities(name, states.tabulate_values(name, distribution))
