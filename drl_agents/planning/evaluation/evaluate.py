"""The distribution of a policy's return in a known model, with a certificate of its accuracy."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drl_agents.planning.chain import Chain, NoFiniteReturn
from drl_agents.planning.evaluation.budgets import BudgetReturns, get_budget_rules
from drl_agents.planning.evaluation.certificate import Certificate, CertifiedDistribution
from drl_agents.planning.evaluation.distributions import (
    DEFAULT_PRECISION,
    ToleranceTooSmall,
    compute_certificate,
)
from drl_agents.planning.evaluation.process import Entry, ReturnProcess
from drl_agents.planning.models import (
    Model,
    encode_terminal_values,
    format_setting,
    resolve_setting,
    resolve_terminal_values,
)
from drl_agents.planning.policy_chains import PolicyChains
from drl_agents.planning.policy_labels import encode_policy
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_number


def evaluate(
    mdp: Model,
    policy: Any,
    gamma: float | None = None,
    horizon: float | None = None,
    tol: float | None = None,
    *,
    terminal_values: ArrayLike | None = None,
) -> Evaluation:
    """Compute a policy's return distribution in a known model, with certified error bounds.

    Means and variances are exact up to rounding. Each distribution is computed on request.

    Parameters
    ----------
    mdp : FiniteMDP, gymnasium.Env or str
        The model, an env that exposes one, or that env's id.
    policy : dict, callable, DataFrame, array_like or object
        In labels: a dict, a function of the state, or a DataFrame as `to_frame` returns it. By
        index: actions (S,), probabilities (S, A) or by step (H, S, A), or an object with
        `policy_probabilities` or `predict`. Or a result of `solve`.
    gamma : float, optional
        The discount, in [0, 1]. Defaults to the model's, else the policy's, else 1 if `horizon` is
        given and finite, else 0.99. A `RiskPolicy`'s discount takes precedence over the model's.
    horizon : int or math.inf, optional
        The maximum number of steps per episode. Defaults to the env's step limit, which
        ``math.inf`` ignores; a `FiniteMDP` has none. It is at most the policy's own `horizon`.
    tol : float, optional
        The maximum 2-Wasserstein distance of each distribution from the true one, in units of
        return. Defaults to 1% of that distribution's standard deviation, and to 1% of the
        bulk's where a rare loss inflates it.
    terminal_values : array_like of shape (S,), or dict by label, optional
        The value of each state for an episode that reaches the horizon. Defaults to the policy's,
        else 0.

    Returns
    -------
    Evaluation
        The distributions from the initial distribution, each state and each state-action pair.

    Raises
    ------
    NoFiniteReturn
        If ``gamma=1``, there is no `horizon`, and the return from the initial distribution is not
        finite.
    ValueError
        If an argument is invalid, or `tol` or `horizon` exceeds the size limit. The message names a
        value within the limit.
    TypeError
        If an argument has an unsupported type.

    Warns
    -----
    UserWarning
        If the default `tol` exceeds the size limit, so that a distribution has wider bounds.

    Examples
    --------
    >>> from drl_envs import FiniteMDP
    >>> coin = FiniteMDP.from_outcomes([[[(0.5, 0, 0.0, False), (0.5, 0, 1.0, False)]]])
    >>> returns = evaluate(coin, [0], gamma=1, horizon=2).start
    >>> returns.atoms.tolist(), returns.probabilities.tolist()
    ([0.0, 1.0, 2.0], [0.25, 0.5, 0.25])
    >>> returns.mean(), returns.cvar(0.5), returns.error
    (1.0, 0.5, 0.0)
    """
    tol = None if tol is None else check_number("tol", tol, 0, brackets="(]")
    model, gamma, horizon = resolve_setting(mdp, gamma, horizon, policy)
    policy = encode_policy(policy, model, gamma)
    terminal_values = encode_terminal_values(terminal_values, model)
    evaluation: Evaluation | None = None
    if (rules := get_budget_rules(policy, model)) and rules[0].gamma == gamma:
        values = resolve_terminal_values(terminal_values, model.n_states, horizon, policy)
        returns, starts = (
            BudgetReturns(model, *rules, horizon, values, tol),
            np.flatnonzero(model.initial_distribution),
        )
        if start := returns.certify(starts, model.initial_distribution[starts]):
            evaluation = BudgetEvaluation(returns, start)
    if evaluation is None:
        chains = PolicyChains(model, policy, gamma, horizon)
        values = resolve_terminal_values(
            terminal_values, chains.mdp.n_states, chains.horizon, policy
        )
        evaluation = Evaluation(chains, model, values, tol)
    if tol is not None:
        _ = evaluation.start  # An infeasible tol raises here.
    return evaluation


class Evaluation:
    """The return distributions of one policy, as `evaluate` returns them.

    Attributes
    ----------
    start : CertifiedDistribution
        The return from the initial distribution.
    gamma : float
        The discount that was used.
    horizon : int or None
        The maximum number of steps per episode that was used; None if there is no maximum.
    labels : ModelLabels
        The model's `states` and `actions`, which `distribution` takes, and `has_costs`.

    Examples
    --------
    >>> from drl_envs import FiniteMDP
    >>> mdp = FiniteMDP.from_outcomes([[[(1.0, 0, 1.0, True)], [(1.0, 0, 3.0, False)]]])
    >>> evaluation = evaluate(mdp, [0], gamma=0.5)
    >>> evaluation.start.mean(), evaluation.distribution(0, action=1).mean()
    (1.0, 3.5)
    """

    def __init__(
        self,
        chains: PolicyChains,
        mdp: FiniteMDP,
        terminal_values: Floats,
        tol: float | None,
    ) -> None:
        self.gamma, self.horizon, self._tol = chains.gamma, chains.horizon, tol
        self._mdp, self._entry_states = chains.mdp, chains.entry_states
        self.labels = mdp.labels
        weights = np.bincount(self._entry_states, mdp.initial_distribution, self._mdp.n_states)
        self._start_entry = _build_draw(np.flatnonzero(weights), weights[weights > 0])
        self._start: CertifiedDistribution | None = None
        self._process = ReturnProcess(chains, weights > 0, terminal_values)

    def __repr__(self) -> str:
        return (
            f"Evaluation(mean={self.start.mean():.6g}, std={self.start.std():.6g}, "
            f"{format_setting(self.gamma, self.horizon)})"
        )

    @property
    def start(self) -> CertifiedDistribution:
        """The return from the initial distribution."""
        self._start = self._start or self._compute_distribution(self._start_entry)
        return self._start

    def distribution(self, state: Any, action: Any = None) -> CertifiedDistribution:
        """Return the distribution of the return from a state or a state-action pair.

        Parameters
        ----------
        state : hashable
            The label of the initial state, which is its index if the model has no labels.
        action : hashable, optional
            The first action, after which the policy acts. By default the policy chooses it.

        Returns
        -------
        CertifiedDistribution
            The distribution, within the `tol` that `evaluate` was given.

        Raises
        ------
        NoFiniteReturn
            If ``gamma=1`` and this return is not finite.
        ValueError
            If `state` or `action` is not the model's, or `action` is masked in `state`.
        """
        states, actions, _ = self.labels
        state = states.encode("state", state)
        description = states.format_label(state)
        if action is not None:
            action = actions.encode("action", action)
            if not self._mdp.policy_mask[self._entry_states[state], action]:
                raise ValueError(f"{actions.format_label(action)} is masked in {description}")
            description = f"{actions.format_label(action)} in {description}"
        return self._compute_return(state, action, description)

    def _compute_return(
        self, state: int, action: int | None, description: str
    ) -> CertifiedDistribution:
        row = self._entry_states[state : state + 1]
        entry = _build_draw(row, np.ones(1))
        if action is not None:
            pairs = Chain.from_pairs(self._mdp, self.gamma)
            entry = Entry(pairs.select_rows(row * self._mdp.n_actions + action), 1)
        if entry.chain.can_enter_states(self._process.is_divergent)[0]:
            raise NoFiniteReturn(
                f"{description} has no finite return at gamma=1: the policy may not terminate from "
                "there; set gamma < 1 or horizon"
            )
        return self._compute_distribution(entry)

    def _compute_distribution(self, entry: Entry) -> CertifiedDistribution:
        return self._check_tolerance(compute_certificate(self._process, entry, self._tol))

    def _check_tolerance(self, certificate: Certificate) -> CertifiedDistribution:
        result = CertifiedDistribution(certificate, self.gamma, self.horizon)
        if self._tol is not None and result.error > self._tol:
            raise ToleranceTooSmall(self._tol, result.error)
        # Rounding limits the certificate where the mean exceeds the sd some 1e8 times.
        rounding_error = 2e-6 * abs(result.mean()) ** 0.5 * result.std() ** 0.5
        if self._tol is None and result.error > DEFAULT_PRECISION * result.std() + rounding_error:
            warnings.warn(
                f"the default tol ({DEFAULT_PRECISION:.0%} of the standard deviation) exceeds the "
                f"size limit; using tol={result.error:.2g}, with wider bounds",
                skip_file_prefixes=(str(Path(__file__).parent),),
            )
        return result


class BudgetEvaluation(Evaluation):
    """The distributions of a policy that acts on its return so far, which no chain describes."""

    def __init__(self, returns: BudgetReturns, start: Certificate) -> None:
        self.gamma, self.horizon, self._tol = returns.rules.gamma, returns.horizon, returns.tol
        self._returns, self._start = returns, self._check_tolerance(start)
        self._mdp, self.labels = returns.mdp, returns.mdp.labels
        self._entry_states = np.arange(returns.mdp.n_states)

    def _compute_return(
        self, state: int, action: int | None, description: str
    ) -> CertifiedDistribution:
        if (certificate := self._returns.certify(np.array([state]), np.ones(1), action)) is None:
            raise NoFiniteReturn(
                f"episodes from {description} are too long at gamma=1; set gamma < 1 or horizon"
            )
        return self._check_tolerance(certificate)


def _build_draw(states: Ints, probabilities: Floats) -> Entry:
    """Return the entry that draws one of `states`, which takes no step and pays no reward."""
    rewards, terminated = np.zeros(states.size), np.zeros(states.size, dtype=bool)
    return Entry(
        Chain(np.array([0, states.size]), probabilities, states, rewards, terminated, 1), 0
    )
