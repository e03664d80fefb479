"""Bootstrap confidence intervals for the mean, VaR and CVaR of an empirical model's return.

This is the Bayesian bootstrap (Rubin 1981): each resampling unit gets an exponential weight, where
the classical bootstrap draws it an integer number of times. A replicate does not solve the model
again. It multiplies the weights by derivatives that are computed once, as in the delta method.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.estimation.pair_variances import estimate_pair_variances
from drl_agents.estimation.selection_bias import (
    RELATIVE_ERROR,
    estimate_selection_bias,
)
from drl_agents.estimation.sensitivity import PolicyModel, Sensitivities
from drl_agents.estimation.statistics import STATISTICS, RiskStatistics
from drl_agents.estimation.tail_sensitivity import differentiate_statistics
from drl_agents.estimation.unrolling import UnrolledModel, can_reach_horizon, unroll_model
from drl_agents.planning.chain import Chain
from drl_agents.planning.evaluation.evaluate import evaluate
from drl_agents.planning.models import resolve_discount
from drl_agents.planning.policies import encode_one_hot, tabulate_policy
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Seed
from drl_envs.checks import check_count, check_index, check_number

DEFAULT_REPLICATES = 999
# At most this many resampling units have a weight of their own.
MAX_UNITS = 1000
# A policy with more outcomes is certified only to this fraction of its sd, which takes less time.
LARGE_MODEL_OUTCOMES, LARGE_MODEL_TOLERANCE = 4000, 0.05
# A model that `evaluate` refuses is simulated for this many episodes.
MONTE_CARLO_EPISODES = 50_000


class Interval(NamedTuple):
    """A point estimate and its confidence interval.

    Attributes
    ----------
    estimate : float
        The statistic of the empirical model, less any selection bias.
    low, high : float
        The limits of the interval, with ``low <= estimate <= high``.
    """

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class BootstrapConfig:
    """The settings of a bootstrap.

    Parameters
    ----------
    alpha : float, default 0.05
        The tail probability of VaR and CVaR, in (0, 1].
    confidence : float, default 0.9
        The confidence level of the intervals, in (0, 1).
    replicates : int, optional
        By default 999; more at a `confidence` above 0.996.
    seed : int, numpy.random.Generator or None, default 0
        The seed of the weights.
    n_jobs : int, optional
        The number of joblib workers. It does not affect the result.

    Raises
    ------
    ValueError
        If `alpha` or `confidence` is out of range, or `replicates` is below `min_replicates`.
    """

    alpha: float = 0.05
    confidence: float = 0.9
    replicates: int | None = None
    seed: Seed = 0
    n_jobs: int | None = None

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, 0, 1, "(]")
        check_number("confidence", self.confidence, 0, 1, "()")
        if self.replicates is not None:
            name = f"replicates at {self.confidence:.4g} confidence"
            check_count(name, self.replicates, self.min_replicates)

    @property
    def min_replicates(self) -> int:
        """The smallest number of replicates whose range attains `confidence`."""
        return int(np.ceil(2 / (1 - self.confidence) - 1 - 1e-9))

    @property
    def replicate_count(self) -> int:
        """`replicates`, or its default."""
        return int(self.replicates or max(DEFAULT_REPLICATES, 2 * self.min_replicates + 1))


class Replicates(NamedTuple):
    """The `estimates` (k,) of some statistics, and their bootstrap samples (n, k).

    An interval's lower limit comes from `lower`, and its upper limit from `upper`. The two differ
    where the data leave something to be assumed. NaN samples give no interval.
    """

    estimates: Floats
    lower: Floats
    upper: Floats

    def subtract(self, other: Replicates) -> Replicates:
        """Return the replicates of a difference. Both must come from the same weights."""
        return Replicates(
            self.estimates - other.estimates, self.lower - other.upper, self.upper - other.lower
        )

    def compute_intervals(self, confidence: float, n_units: float = np.inf) -> list[Interval]:
        """Return the percentile interval of each statistic.

        With few resampling units the bootstrap is too narrow: it treats their variance as known,
        and underestimates it. The levels are therefore widened to match Student's t (Hesterberg's
        expanded percentile interval).
        """
        tail = (1 - confidence) / 2
        if np.isfinite(n_units):
            dof = max(n_units - 1, 1)
            tail = ndtr(stdtrit(dof, tail) * np.sqrt((dof + 1) / dof))
        rank = max(1, round(tail * (len(self.lower) + 1)))
        lows, highs = np.sort(self.lower, axis=0)[rank - 1], np.sort(self.upper, axis=0)[-rank]
        estimates = self.estimates
        columns = estimates, np.minimum(lows, estimates), np.maximum(highs, estimates)
        return [Interval(*row) for row in np.column_stack(columns).tolist()]


def bootstrap_counts(
    model: CountedModel,
    policy: Any,
    *,
    gamma: float | None = None,
    state: int | None = None,
    action: int | None = None,
    horizon: int | None = None,
    is_selected: bool = False,
    mdp: FiniteMDP | None = None,
    config: BootstrapConfig | None = None,
) -> dict[str, Interval]:
    """Compute confidence intervals for a policy's return in an empirical model.

    The outcomes of each pair are resampled, and so are the initial states unless `state` is given.

    Parameters
    ----------
    model : CountedModel
        The outcome counts. If its `starts` sum to 1, they are known probabilities.
    policy : policy
        Any form that `tabulate_policy` accepts; with a `horizon`, also an array (H, S, A).
    gamma : float, optional
        The discount. By default that of `mdp`, or else 0.99.
    state, action : int, optional
        The initial state and first action. `action` requires `state`.
    horizon : int, optional
        The maximum number of steps per episode.
    is_selected : bool, default False
        Whether `policy` is the mean-optimal policy of the empirical model: for the `horizon` if it
        depends on the step, and otherwise for none. Its selection bias is then subtracted.
    mdp : FiniteMDP, optional
        The result of ``model.to_mdp(...)``, if that call needs arguments.
    config : BootstrapConfig, optional
        The settings; ``BootstrapConfig()`` by default.

    Returns
    -------
    dict of str to Interval
        The intervals of "mean", "VaR" and "CVaR".

    Raises
    ------
    ValueError
        If `state`, `action` or `horizon` is out of range, or `action` was not observed in `state`.
    """
    mdp, config = mdp or model.to_mdp(), config or BootstrapConfig()
    gamma, rng = resolve_discount(gamma, mdp), np.random.default_rng(config.seed)
    horizon = None if horizon is None else check_count("horizon", horizon)
    initial, start_count = mdp.initial_distribution, model.starts.sum()
    if state is not None:
        initial = np.eye(1, mdp.n_states, check_index("state", state, mdp.n_states))[0]
    if action is not None:
        action = check_index("action", action, mdp.n_actions)
        if state is None or not mdp.policy_mask[state, action]:
            raise ValueError(
                f"action={action} requires a state in which it was observed, got state={state}"
            )
    table = _tabulate_steps(policy, mdp, horizon)
    unrolled = _unroll_policy(mdp, table, gamma, initial, horizon, state, action)
    layers, layer_count = unrolled.model, unrolled.layer_count
    distribution = compute_distribution(layers, mdp, table, horizon, state, action)
    statistics = RiskStatistics(distribution, config.alpha, layers.mean)
    candidates = np.tile(mdp.action_mask, (layer_count, 1)) if is_selected else None
    derivatives = differentiate_statistics(layers, statistics, candidates)

    # All layers share the samples of an outcome, so their derivatives add up.
    outcomes = layers.centre_by_pair(derivatives.outcomes) * layers.outcome_weights
    influences = unrolled.sum_layers(derivatives._replace(outcomes=outcomes))
    counts = mdp.probabilities * model.visits.ravel().repeat(np.diff(mdp.offsets))
    changes = resample_counts(influences.outcomes, counts, config.replicate_count, rng)
    if state is None and start_count > 1 + 1e-9:
        changes += resample_counts(influences.starts * initial, model.starts, len(changes), rng)
    visits = np.tile(model.visits, (layer_count, 1))
    changes += sample_residuals(layers, visits, derivatives, len(changes), rng, layer_count)

    biases = np.zeros((len(STATISTICS), 0))
    if is_selected:
        # A fixed first action was not selected.
        first_layer = int(action is not None)
        if table.ndim == 3:
            scores = np.where(np.asarray(candidates), layers.q_values, -np.inf)
            scores[: first_layer * mdp.n_states] = -np.inf
        else:
            layers = PolicyModel(Chain.from_pairs(mdp, gamma), table, initial).limit_discount()
            scores = np.where(mdp.action_mask, layers.q_values, -np.inf)
            derivatives = unrolled.sum_layers(derivatives, first_layer)
            visits, layer_count = model.visits, 1
        biases = estimate_selection_bias(
            layers, scores, visits, derivatives, rng, layer_count=layer_count, n_jobs=config.n_jobs
        )
    replicates = compute_replicates(statistics, changes, biases, rng)
    return dict(zip(STATISTICS, replicates.compute_intervals(config.confidence), strict=True))


def compute_distribution(
    model: PolicyModel,
    mdp: FiniteMDP,
    policy: Floats,
    horizon: int | None = None,
    state: int | None = None,
    action: int | None = None,
) -> ReturnDistribution:
    """Return the certified distribution of `policy`; simulate `model` if `evaluate` refuses."""
    with suppress(ValueError):
        is_large = model.chain.rewards.size > LARGE_MODEL_OUTCOMES and model.variance > 0
        tol = LARGE_MODEL_TOLERANCE * model.variance**0.5 if is_large else None
        evaluation = evaluate(mdp, policy, model.pairs.gamma, horizon or math.inf, tol)
        return evaluation.start if state is None else evaluation.distribution(state, action)
    rng = np.random.default_rng(0)
    starts = rng.choice(len(model.policy), MONTE_CARLO_EPISODES, p=model.initial_distribution)
    returns = model.sample_returns(starts, np.ones(starts.size), rng)
    return ReturnDistribution(returns, np.full(returns.size, 1 / returns.size))


def resample_counts(
    influences: Floats, counts: Floats, replicate_count: int, rng: np.random.Generator
) -> Floats:
    """Return changes (replicates, k) of expectations, when independent samples are reweighted.

    `influences` (k, n) are the derivatives with respect to the logarithms of the `counts` (n,).
    """
    is_sampled = counts > 0
    influences, counts = influences[:, is_sampled], np.maximum(counts[is_sampled], 1)
    # Only the largest terms are resampled one by one. The sum of the others is nearly normal.
    scaled = influences / np.sqrt(counts)
    variances = np.square(scaled)
    shares = (variances / np.maximum(variances.sum(axis=1, keepdims=True), 1e-300)).sum(axis=0)
    order = np.argsort(-shares)[: np.count_nonzero(shares)]
    largest, others = order[:MAX_UNITS], order[MAX_UNITS:]
    # The mean of n exponential weights is Gamma(n) / n.
    weights = rng.standard_gamma(counts[largest], (replicate_count, largest.size)) / counts[largest]
    changes = (weights - 1) @ influences[:, largest].T
    return np.asarray(changes + _sample_normal_sums(scaled[:, others], replicate_count, rng))


def sample_residuals(
    model: PolicyModel,
    visits: Floats,
    derivatives: Sensitivities,
    replicate_count: int,
    rng: np.random.Generator,
    layer_count: int = 1,
) -> Floats:
    """Return changes (replicates, k) for the sampling error that resampling does not reproduce."""
    pairs, weights = model.pairs, derivatives.rewards[..., None] * model.policy
    variances = estimate_pair_variances(pairs, model.td_errors, visits)
    effects = weights * variances.residual_errors
    # An outcome moves a tail by more than a shift of its rewards would. The ratio of the two is
    # measured on the resampled errors, up to 3.
    counts = np.maximum(visits, 1)
    shift_variances = (weights**2 * variances.sums_of_squares / counts**2).sum(axis=(1, 2))
    outcome_factors = model.outcome_weights * (model.policy / counts).ravel()[pairs.sources]
    full_variances = model.centre_by_pair(derivatives.outcomes) ** 2 @ outcome_factors
    ratios = np.sqrt(full_variances / np.maximum(shift_variances, 1e-300 + full_variances / 9))
    effects *= np.maximum(ratios, 1)[:, None, None]
    effects = effects.reshape(len(effects), layer_count, -1).sum(axis=1)
    return _sample_normal_sums(effects, replicate_count, rng)


def compute_replicates(
    statistics: RiskStatistics, changes: Floats, biases: Floats, rng: np.random.Generator
) -> Replicates:
    """Apply `changes` (replicates, 3) to the expectations of `statistics`, less their bias.

    `biases` (3, states) are estimates too. Each state's has a sampling error of about its own
    size, and their sum also has a systematic error. An upper limit subtracts at most one standard
    deviation of the return.
    """
    bias = biases.sum(axis=1)
    errors = _sample_normal_sums(
        np.column_stack((biases, RELATIVE_ERROR * bias)), len(changes), rng
    )
    # The correction is of first order, and overshoots if it is large beside the return's spread.
    fraction = min(1, statistics.distribution.std() / abs(bias[0])) if bias[0] else 1
    estimates = statistics.apply_changes(-bias[None] * (1 + fraction) / 2)[0]
    lower, upper = (statistics.apply_changes(changes + errors - bias * k) for k in (1, fraction))
    return Replicates(estimates if bias.any() else statistics.estimates, lower, upper)


def _sample_normal_sums(terms: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` samples of ``terms @ ε``, (count, k), for standard normal ε."""
    factor = np.linalg.qr(terms.T, mode="r")
    return np.asarray(rng.standard_normal((count, len(factor))) @ factor)


def _tabulate_steps(policy: Any, mdp: FiniteMDP, horizon: int | None) -> Floats:
    """Return the action probabilities: (H, S, A) if they depend on the step, or else (S, A)."""

    def tabulate(each: Any) -> Floats:
        return tabulate_policy(each, mdp.n_states, mdp.n_actions, action_mask=mdp.policy_mask)

    if getattr(policy, "ndim", None) != 3:
        return tabulate(policy)
    if len(policy) != horizon:
        raise ValueError(f"policy has {len(policy)} steps, but horizon is {horizon}")
    return np.array([tabulate(each) for each in policy])


def _unroll_policy(
    mdp: FiniteMDP,
    table: Floats,
    gamma: float,
    initial: Floats,
    horizon: int | None,
    state: int | None,
    action: int | None,
) -> UnrolledModel:
    """Return the model in which the policy, with its first `action`, is stationary."""
    pairs = Chain.from_pairs(mdp, gamma)
    if horizon is not None and table.ndim == 2:
        # After a fixed first action, the policy continues from any of its next states.
        reached = initial
        if state is not None and action is not None:
            first_step = pairs.select_rows(np.array([state * mdp.n_actions + action]))
            reached = np.bincount(first_step.next_states, first_step.probabilities, mdp.n_states)
        if not can_reach_horizon(Chain.from_policy(mdp, table, gamma), reached, horizon - 1):
            horizon = None
    layer_count = horizon or 1 + (action is not None)
    policies = np.broadcast_to(table, (layer_count, *table.shape[-2:])).copy()
    if action is not None:
        policies[0, state] = encode_one_hot(np.array(action), mdp.n_actions)
    return unroll_model(pairs, policies, initial, terminates=horizon is not None)
