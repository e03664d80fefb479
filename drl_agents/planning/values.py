"""Expected returns: the Q-values of a fixed policy, and the mean-optimal policy."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from drl_agents.numerics.graphs import find_ancestors, find_reachable
from drl_agents.numerics.sparse import build_csr
from drl_agents.numerics.tolerances import TIE_TOLERANCE
from drl_agents.planning.bellman import BellmanOperator
from drl_agents.planning.chain import Chain, NoFiniteReturn, restrict_to_finite_returns
from drl_agents.planning.policies import encode_one_hot
from drl_agents.planning.policy_files import POLICY_FORMAT
from drl_agents.planning.policy_iteration import (
    PositiveRewardCycle,
    run_policy_iteration,
    solve_discounted,
    try_undiscounted_value_iteration,
)
from drl_agents.planning.reachability import (
    find_almost_sure_policy,
    find_invariant_pairs,
    has_any_action,
)
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_indices
from drl_envs.label_encoding import export_labels
from drl_envs.labels import ModelLabels

# Up to this many outcomes, trying value iteration costs less than the graph analysis.
SMALL_MODEL_OUTCOMES = 2**11


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """A deterministic policy that maximises the expected return from every state.

    `solve` returns it when given neither an objective nor a horizon.

    Attributes
    ----------
    policy : ndarray of int, shape (S,)
        The index of the optimal action in each state.
    q_values : ndarray, shape (S, A)
        The optimal Q-values; ``-inf`` for masked pairs and, at ``gamma=1``, for pairs without a
        finite optimum.
    value : float
        The expected return from the initial distribution.
    gamma : float
        The discount for which the policy is optimal.
    policy_probabilities : ndarray, shape (S, A)
        `policy` as one-hot action probabilities.
    labels : ModelLabels
        The model's `states` and `actions`, which `get_action` and `to_frame` use, and `has_costs`.

    Examples
    --------
    >>> from drl_agents import solve
    >>> solution = solve("CliffWalking-v1", gamma=1)
    >>> solution
    Solution(value=-13, gamma=1)
    >>> solution.predict([36, 24])[0].tolist()
    [0, 1]
    """

    policy: Ints
    q_values: Floats
    value: float
    gamma: float
    labels: ModelLabels

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from release 0.1.0 has no labels.
        vars(self).update({"labels": ModelLabels.from_shape(*state["q_values"].shape)} | state)

    def __repr__(self) -> str:
        return f"Solution(value={self.value:.8g}, gamma={self.gamma:g})"

    @property
    def policy_probabilities(self) -> Floats:
        """The policy as one-hot action probabilities, (S, A)."""
        return encode_one_hot(self.policy, self.q_values.shape[1])

    def predict(
        self,
        observation: ArrayLike,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """Return the optimal action, with the signature of Stable-Baselines3's `predict`.

        Parameters
        ----------
        observation : int or array_like of int, shape (n,) or (n, 1)
            One state index, or a batch of them.
        state : object, optional
            Returned unchanged: the policy has no memory.
        episode_start : array_like of bool, optional
            Ignored.
        deterministic : bool, default False
            Ignored: the policy is deterministic.

        Returns
        -------
        action : int or ndarray of int, shape (n,)
            The action for each observation.
        state : object
            The `state` argument.

        Raises
        ------
        ValueError
            If `observation` is out of range or has another shape.
        TypeError
            If `observation` is not an integer or an integer array.
        """
        return self.policy[check_state_batch("observation", observation, self.policy.size)], state

    def get_action(
        self,
        state: Any,
        step: int = 0,
        accumulated_return: ArrayLike = 0.0,
        initial_state: Any = None,
    ) -> Any:
        """Return the optimal action's label, with the signature of `RiskPolicy.get_action`.

        Parameters
        ----------
        state : hashable, or list or array of shape (n,)
            The label of the current state, which is its index if the model has no labels.
        step, accumulated_return, initial_state : optional
            Ignored: the policy has no memory.
        """
        states, actions, _ = self.labels
        indices = state if states.is_default else states.encode_batch("state", state)
        return actions.decode(self.policy[check_state_batch("state", indices, len(states))])

    def to_frame(self) -> pd.DataFrame:
        """Return the policy as a table with the columns "state" and "action", in labels."""
        states = self.labels.states.decode(np.arange(self.policy.size))
        frame = pd.DataFrame({"state": states, "action": self.labels.actions.decode(self.policy)})
        frame.attrs = {"gamma": self.gamma}
        return frame

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the solution atomically, without pickle, for `load_policy`.

        Parameters
        ----------
        path : str or path-like
            The file, which is a NumPy ``.npz`` archive.

        Raises
        ------
        TypeError
            If a label cannot be saved, as in `FiniteMDP.save`.
        """
        header = {"class": "Solution", "value": self.value, "gamma": self.gamma}
        header["labels"] = export_labels(self.labels)
        POLICY_FORMAT.write_file(path, header, {"policy": self.policy, "q_values": self.q_values})


def check_state_batch(name: str, states: Any, n_states: int) -> Ints:
    """Return one state index, shape (), or a batch (n,) or (n, 1) of them as shape (n,)."""
    indices = check_indices(name, states, n_states)
    if indices.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must be one state or a batch (n,) of them, not shape {indices.shape}"
        )
    return indices.ravel() if indices.ndim else indices


def solve_mean(mdp: FiniteMDP, gamma: float, initial_policy: Ints | None = None) -> Solution:
    """Return the mean-optimal policy. For γ < 1, `initial_policy` (S,) is a warm start."""
    pairs, (starts,) = Chain.from_pairs(mdp, gamma), mdp.initial_distribution.nonzero()
    if gamma == 1:
        policy, q_values = _solve_undiscounted(pairs, mdp.action_mask, mdp.initial_distribution > 0)
    else:
        if initial_policy is not None:
            is_allowed = mdp.action_mask[np.arange(mdp.n_states), initial_policy]
            initial_policy = np.where(is_allowed, initial_policy, mdp.action_mask.argmax(axis=1))
        policy, q_values = solve_discounted(pairs, mdp.action_mask, initial_policy)
    value = mdp.initial_distribution[starts].dot(q_values[policy[starts], starts])
    return Solution(policy, np.ascontiguousarray(q_values.T), float(value), gamma, mdp.labels)


def compute_q_values(mdp: FiniteMDP, policy: Floats, gamma: float) -> Floats:
    """Return Q^π (S, A) for the action probabilities `policy` (S, A).

    At γ = 1 it is -∞ where the return is not finite; `NoFiniteReturn` is raised if that includes an
    initial state.
    """
    chain, is_divergent = restrict_to_finite_returns(
        Chain.from_policy(mdp, policy, gamma), mdp.initial_distribution > 0
    )
    values = chain.get_linear_system().solve(chain.mean_rewards)
    pairs = Chain.from_pairs(mdp, gamma)
    q_values = pairs.back_up_values(values)
    if is_divergent.any():
        q_values[pairs.can_enter_states(is_divergent)] = -np.inf
    return q_values.reshape(policy.shape)


def _solve_undiscounted(pairs: Chain, action_mask: Bools, starts: Bools) -> tuple[Ints, Floats]:
    """Optimise over the policies with a finite return; return the policy and Q-values (A, S).

    Those policies terminate or stay in a zero-reward end component. Ties go to termination.
    """
    if pairs.rewards.size <= SMALL_MODEL_OUTCOMES and (
        solution := try_undiscounted_value_iteration(BellmanOperator(pairs, action_mask))
    ):
        return solution
    has_zero_reward = ~pairs.has_any_outcome(pairs.rewards != 0).reshape(action_mask.shape)
    stopping_mask = find_invariant_pairs(pairs, action_mask & has_zero_reward)
    can_stop = has_any_action(stopping_mask)
    actions, safe_mask = find_almost_sure_policy(pairs, action_mask, can_stop)
    is_finite = has_any_action(safe_mask)
    if not is_finite.all():
        # A positive-reward cycle without an exit is not reachable through safe pairs.
        is_finite &= ~_find_unbounded_states(pairs, action_mask, starts)
        safe_mask = safe_mask & is_finite[:, None]
    if (divergent_starts := starts & ~is_finite).any():
        state = pairs.format_state(divergent_starts.argmax())
        raise NoFiniteReturn(
            f"no policy has a finite return at gamma=1: from {state}, "
            "every policy can enter a non-terminating cycle with nonzero rewards; set gamma < 1"
        )
    actions = np.where(can_stop, stopping_mask.argmax(axis=1), actions)
    while True:
        # States without a finite optimum are stopped, and no safe pair enters them.
        is_stopped = can_stop | ~is_finite
        try:
            policy, q_values = run_policy_iteration(
                BellmanOperator(pairs, safe_mask), actions, is_stopped, np.zeros(starts.size)
            )
            break
        except PositiveRewardCycle as cycle:
            is_finite &= ~_find_cycle_ancestors(pairs, action_mask, cycle.states, starts)
            safe_mask = safe_mask & is_finite[:, None]
    if (is_stopped & is_finite).any():
        policy = _prefer_termination(pairs, policy, q_values, is_stopped)
    return np.where(is_finite, policy, action_mask.argmax(axis=1)), q_values


def _find_unbounded_states(pairs: Chain, action_mask: Bools, starts: Bools) -> Bools:
    """Return the states that can reach a positive-reward cycle.

    These are the states whose value is unbounded when every state may stop.
    """
    is_unbounded = np.zeros_like(starts)
    while (pairs.rewards[~pairs.terminated] > 0).any():
        bellman = BellmanOperator(pairs, action_mask & ~is_unbounded[:, None])
        try:
            run_policy_iteration(
                bellman, action_mask.argmax(axis=1), np.ones_like(starts), np.zeros(starts.size)
            )
            break
        except PositiveRewardCycle as cycle:
            is_unbounded |= _find_cycle_ancestors(pairs, action_mask, cycle.states, starts)
    return is_unbounded


def _find_cycle_ancestors(
    pairs: Chain, action_mask: Bools, cycle_states: Bools, starts: Bools
) -> Bools:
    """Return the states that can reach `cycle_states`; raise `NoFiniteReturn` if a start can."""
    n_states, n_actions = action_mask.shape
    weights = pairs.probabilities * (action_mask.ravel()[pairs.sources] & ~pairs.terminated)
    graph = build_csr(pairs.offsets[::n_actions], pairs.next_states, weights, n_states)
    ancestors = find_ancestors(graph, cycle_states)
    if (ancestors & starts).any():
        state = (cycle_states & find_reachable(graph, starts)).argmax()
        raise NoFiniteReturn(
            "the optimal policy has no finite return at gamma=1: a cycle through "
            f"{pairs.format_state(state)} has a positive mean reward; set gamma < 1"
        )
    return ancestors


def _prefer_termination(pairs: Chain, policy: Ints, q_values: Floats, is_stopped: Bools) -> Ints:
    """Switch the ancestors of stopped states to tied actions that terminate almost surely."""
    values = q_values.max(axis=0)
    scale = np.abs(values[np.isfinite(values)]).max() + np.abs(pairs.rewards).max()
    is_tied = ((q_values >= values - TIE_TOLERANCE * scale) & np.isfinite(q_values)).T
    actions, terminating_mask = find_almost_sure_policy(pairs, is_tied, np.zeros_like(is_stopped))
    chain = pairs.select_rows(np.arange(policy.size) * len(q_values) + policy)
    should_switch = has_any_action(terminating_mask) & find_ancestors(chain.graph, is_stopped)
    return np.where(should_switch, actions, policy)
