"""Policy improvement on an empirical model, by one lower confidence bound on Q."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from drl_agents.estimation.pair_variances import PairVariances, estimate_pair_variances
from drl_agents.estimation.sensitivity import MAX_DISCOUNT, PolicyModel
from drl_agents.numerics.graphs import find_closed_components
from drl_agents.numerics.linear import LinearSystem
from drl_agents.numerics.sparse import Sparse
from drl_agents.numerics.tolerances import TIE_TOLERANCE
from drl_agents.planning.chain import Chain
from drl_agents.planning.reachability import find_shortest_path_policy
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints

# With m alternative actions and k switches so far, each bound has the level RATE × (k + 1) / m, as
# in Benjamini and Hochberg's procedure. The rate is low because a few samples are far from normal.
FALSE_SWITCH_RATE = 0.003
# The standard errors by which a gain must exceed 0 to be significant: a one-sided test at 5%.
GAIN_Z_SCORE = 1.645
# An action with fewer than `min_visits` needs this fraction of its state's highest count.
MIN_VISIT_FRACTION = 0.075
MAX_ITERATIONS = 1000


class ActionSelection(NamedTuple):
    """The result of `select_actions`.

    Attributes
    ----------
    action_mask : ndarray of bool, shape (S, A)
        The actions that a planner may choose.
    lower_bounds : ndarray, shape (S, A)
        The bounds on Q under the selected policy; -inf for actions that were not candidates.
    """

    action_mask: Bools
    lower_bounds: Floats


def select_actions(
    mdp: FiniteMDP, gamma: float, visits: Floats, logged_policy: Floats, min_visits: int | None
) -> ActionSelection:
    """Improve `logged_policy` (S, A) by lower confidence bounds; greedily if `min_visits` is None.

    Policy iteration starts from the most frequently logged actions.
    An action with a higher Q than the selected one, but a smaller lower bound, is masked. A
    candidate with a lower Q is not, because a risk objective may prefer it.
    """
    pairs = Chain.from_pairs(mdp, min(gamma, MAX_DISCOUNT))
    candidates = logged_policy > 0
    if min_visits is not None:
        # Imputed fractional counts sum to integers only up to rounding error.
        counts = np.rint(visits)
        min_counts = np.minimum(min_visits, MIN_VISIT_FRACTION * counts.max(axis=1, keepdims=True))
        candidates &= counts >= min_counts
    if gamma == 1:
        candidates |= _find_terminating_actions(pairs, candidates, logged_policy > 0)

    transitions = csr_array(
        (pairs.probabilities * pairs.discounts, (pairs.sources, pairs.next_states)),
        shape=(visits.size, mdp.n_states),
    )
    squared_transitions: Sparse = transitions.power(2)

    def compute_lower_bounds(q_values: PairVariances, rows: Ints, z_score: float) -> Floats:
        # The error of Q is that of the pair's own transition, plus those of the policy's later
        # steps, which are taken to be independent.
        variances = (q_values.cautious_errors**2 * (visits > 0)).ravel()
        later_variances = LinearSystem(squared_transitions[rows]).solve(variances[rows])
        errors = np.sqrt(np.maximum(variances + squared_transitions @ later_variances, 0))
        bounds: Floats = q_values.means - z_score * errors.reshape(visits.shape)
        return np.where(candidates, bounds, -np.inf)

    # A loop that never terminates accumulates the errors of its rewards without bound. So where
    # episodes can terminate, the bound also replaces the rewards of a pair that was ever in one.
    can_terminate = pairs.terminated[visits.ravel()[pairs.sources] > 0].any()
    is_penalised, penalised_pairs = np.zeros(visits.size, np.bool_), pairs
    actions = modal_actions = np.where(candidates, logged_policy, -1).argmax(axis=1)
    alternative_count = max(int(candidates.sum()) - mdp.n_states, 1)
    for _ in range(MAX_ITERATIONS):
        level = FALSE_SWITCH_RATE * (np.count_nonzero(actions != modal_actions) + 1)
        z_score = 0.0 if min_visits is None else -float(ndtri(level / alternative_count))
        rows = _to_pairs(actions, mdp.n_actions)
        chain = penalised_pairs.select_rows(rows)
        if z_score and can_terminate and (is_new := _flag_loops(chain) & ~is_penalised[rows]).any():
            is_penalised[rows[is_new]] = True
            errors = estimate_pair_variances(pairs, pairs.rewards, visits).cautious_errors
            penalties = (z_score * errors.ravel() * is_penalised)[pairs.sources]
            penalised_pairs = replace(pairs, rewards=pairs.rewards - penalties)
            chain = penalised_pairs.select_rows(rows)
        q_values = _estimate_q_values(penalised_pairs, chain, visits)
        lower_bounds = compute_lower_bounds(q_values, rows, z_score)
        best_actions = lower_bounds.argmax(axis=1)
        # A switch must also increase Q itself, so that the iteration cannot cycle.
        is_better = _flag_better_actions(q_values.means, actions)
        should_switch = is_better.take(_to_pairs(best_actions, mdp.n_actions))
        if not should_switch.any():
            break
        actions = np.where(should_switch, best_actions, actions)
    if is_penalised.any():
        q_values = _estimate_q_values(pairs, pairs.select_rows(rows), visits)
    return ActionSelection(
        candidates & ~_flag_better_actions(q_values.means, actions), lower_bounds
    )


def is_gain_significant(logged: PolicyModel, policy: Floats, visits: Floats) -> bool:
    """Test whether `policy` (S, A) has a significantly higher mean than `logged.policy`.

    The gain is Σ d(s) (π - π_logged)(a | s) Q_logged(s, a), where d is the occupancy of `policy`
    (Kakade and Langford). Each pair's standard error is weighted by the change in its occupancy.
    """
    logged = logged.limit_discount()
    q_values = _estimate_q_values(logged.pairs, logged.chain, visits)
    occupancy = replace(logged, policy=policy).occupancy[:, None]
    gains = occupancy * (policy - logged.policy) * q_values.means
    occupancy_changes = occupancy * policy - logged.occupancy[:, None] * logged.policy
    gain_error = np.linalg.norm(occupancy_changes * q_values.standard_errors)
    return bool(gains.sum() > GAIN_Z_SCORE * gain_error + TIE_TOLERANCE * np.abs(gains).sum())


def _flag_loops(chain: Chain) -> Bools:
    """Flag the states of the closed classes that never terminate."""
    return find_closed_components(chain.graph, chain.has_any_outcome(chain.terminated))[1]


def _flag_better_actions(q_values: Floats, actions: Ints) -> Bools:
    """Flag the pairs, (S, A), whose Q exceeds that of the state's action by more than a tie."""
    selected_values = np.take_along_axis(q_values, actions[:, None], axis=1)
    return q_values > selected_values + TIE_TOLERANCE * np.abs(selected_values)


def _to_pairs(actions: Ints, n_actions: int) -> Ints:
    pairs: Ints = np.arange(actions.size) * n_actions + actions
    return pairs


def _estimate_q_values(pairs: Chain, policy_chain: Chain, visits: Floats) -> PairVariances:
    values = policy_chain.get_linear_system().solve(policy_chain.mean_rewards)
    return estimate_pair_variances(pairs, pairs.compute_returns(values), visits)


def _find_terminating_actions(pairs: Chain, candidates: Bools, is_logged: Bools) -> Bools:
    """Flag a logged action that leads to termination, in each state where no candidate does."""
    n_states = len(is_logged)
    _, terminates_by_candidates = find_shortest_path_policy(
        pairs, candidates, np.zeros(n_states, np.bool_), include_termination=True
    )
    actions, can_terminate = find_shortest_path_policy(
        pairs, is_logged, terminates_by_candidates, include_termination=True
    )
    mask = np.zeros_like(is_logged)
    mask[np.arange(n_states), actions] = can_terminate & ~terminates_by_candidates
    return mask
