"""`estimate_mdp` and its result: the empirical model of a log, with the user's labels."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from drl_agents.estimation.bootstrap import BootstrapConfig
from drl_agents.logs.analysis import LogAnalysis
from drl_agents.logs.bins import Bins
from drl_agents.logs.columns import ColumnSelector
from drl_agents.logs.coverage import Coverage, estimate_novelty
from drl_agents.logs.improvement import select_actions
from drl_agents.logs.model import LogModel
from drl_agents.logs.policy_comparison import compare_policies
from drl_agents.logs.policy_tables import build_policy_frame, read_candidate
from drl_agents.logs.reading import TableSource
from drl_agents.logs.report import RiskReport
from drl_agents.logs.table import LogTable, read_log_table
from drl_agents.logs.termination import LastRow
from drl_agents.logs.transitions import read_transitions
from drl_agents.planning.models import resolve_discount
from drl_agents.spreadsheets import write_csv
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Seed
from drl_envs.checks import check_count, check_number
from drl_envs.labels import Index, Labels, ModelLabels
from drl_envs.mdp import replace_fields


def estimate_mdp(
    table: TableSource,
    *,
    gamma: float | None = None,
    state: ColumnSelector = None,
    action: ColumnSelector = None,
    reward: ColumnSelector = None,
    cost: ColumnSelector = None,
    next_state: ColumnSelector = None,
    episode: ColumnSelector = None,
    step: ColumnSelector = None,
    terminated: ColumnSelector = None,
    truncated: ColumnSelector = None,
    probability: Literal[False] | None = None,
    last_row: LastRow = None,
    bins: Bins = None,
    min_visits: int = 10,
    cautious: bool = True,
    assume_markov: bool = False,
    unknown_return: float | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
) -> EstimatedMDP:
    """Estimate a finite MDP from logged transitions.

    The model's action mask excludes the actions that the log does not support, so that planners
    and agents do not exploit estimation errors.

    Parameters
    ----------
    table : DataFrame or path
        One transition per row. A path names a CSV or JSON Lines file, which may be compressed, a
        workbook, or a Parquet file or directory.
    gamma : float, optional
        The discount, in [0, 1]; 0.99 by default.
    state, action, reward : column name, optional
        The required columns. By default they are detected by name. For `state` and `action`, a
        list of names gives labels that are tuples.
    cost : column name, optional
        A column of costs, in place of `reward`. The rewards are its negatives, and the report is
        in costs.
    next_state, episode, step, terminated, truncated : column name or False, optional
        The optional columns. By default they are detected by name; False disables one.
        `next_state` and `episode` accept a list of names.
    probability : False, optional
        A table with a probability column is a model, for `read_mdp`, and is rejected. False ignores
        that column, as in a log that records the probability of each action.
    last_row : {"ending", "cut-off", "time-limit"}, optional
        "ending" makes the last row of every episode a termination. "cut-off" makes it a
        truncation, and "time-limit" does so only for the longest episodes, unless the log's flags
        distinguish the two. It is required if no column does, and the return depends on it.
    bins : dict or int, optional
        For each continuous state or action column, a number of quantile bins or a list of edges, as
        in ``{"lactate": 4}``. One number applies to all such columns. The labels are then
        `pandas.Interval` objects.
    min_visits : int, default 10
        The number of rows that an action needs to be recommended, unless it has 7.5% of the rows of
        its state's most frequently logged action.
    cautious : bool, default True
        If False, every logged action is allowed and the improved policy is not tested for a
        significant gain.
    assume_markov : bool, default False
        If True, the model is not tested against the log. Use it only if the state is known to hold
        all that outcomes depend on, as when a simulator was logged under several policies.
    unknown_return : float, optional
        The return of a continuation that the log does not contain. By default the minimum of 0
        and the logged policy's lowest state value.
    decimal : {".", ","}, optional
        The decimal mark of numbers stored as text; detected by default.
    dayfirst : bool, optional
        Whether 03/04/2024 is in April. It is required only if no date decides it.
    encoding : str, default "utf-8"
        The encoding of a text file.
    skip_rows : int, default 0
        The number of rows to skip before searching for the header.

    Returns
    -------
    EstimatedMDP
        The model with its labels, the logged and the improved policy, and the coverage.

    Raises
    ------
    ValueError
        If an argument is out of range, a column is missing or ambiguous, a cell is invalid, or the
        rows do not form episodes. The message names an invalid cell, or the deciding keyword.
    TypeError
        If `table` is neither a DataFrame nor a path.
    FileNotFoundError
        If the path does not exist.
    NoFiniteReturn
        If `gamma` is 1, no episode terminates and the default `unknown_return` is unbounded.

    Examples
    --------
    >>> log = pd.DataFrame(
    ...     {"state": "low", "action": ["wait", "order"] * 20, "reward": [1, 3] * 20, "done": True}
    ... )
    >>> fit = estimate_mdp(log)
    >>> fit.actions, fit.logged_policy.tolist()
    (['order', 'wait'], [[0.5, 0.5]])
    >>> fit.recommend("low")
    {'order': 1.0}
    """
    gamma, min_visits = resolve_discount(gamma), check_count("min_visits", min_visits)
    if unknown_return is not None:
        unknown_return = check_number("unknown_return", unknown_return)
    selectors = {
        "state": state,
        "action": action,
        "reward": reward,
        "cost": cost,
        "probability": probability,
        "next_state": next_state,
        "episode": episode,
        "step": step,
        "terminated": terminated,
        "truncated": truncated,
    }
    log_table = read_log_table(
        table, selectors, decimal=decimal, dayfirst=dayfirst, encoding=encoding, skip_rows=skip_rows
    )
    _check_roles(log_table, selectors)
    log = read_transitions(log_table, last_row, gamma, bins)
    model = LogModel.fit(log, gamma, unknown_return)
    required_visits = min_visits if cautious else None
    selection = select_actions(model.mdp, gamma, model.visits, model.logged_policy, required_visits)
    _, is_unknown, unknown_return, unknown_weight = model.counts
    coverage = Coverage(
        rows=log.pairs.size,
        episodes=int(np.count_nonzero(log.is_last)),
        cut_offs=int(np.count_nonzero(log.truncated)),
        visits=model.visits,
        min_visits=min_visits,
        novelty=estimate_novelty(log, model.visits),
        unknown_states=[log.state_labels[index] for index in np.flatnonzero(is_unknown)],
        unknown_return=unknown_return,
        unknown_weight=unknown_weight,
        columns={role: log_table.get_column_names(role) for role in log_table.columns},
        unused_columns=[cells.name for cells in log_table.get_unused_columns()],
        notes=log.notes,
    )
    labels = ModelLabels(
        Labels("state", log.state_labels, coverage.columns["state"]),
        Labels("action", log.action_labels, coverage.columns["action"]),
        coverage.has_costs,
    )
    mdp = model.build_mdp(selection.action_mask) if cautious else model.mdp
    return EstimatedMDP(
        mdp=replace_fields(mdp, labels=labels),
        states=log.state_labels,
        actions=log.action_labels,
        logged_policy=model.logged_policy,
        coverage=coverage,
        gamma=gamma,
        cautious=cautious,
        _analysis=LogAnalysis(model, selection, required_visits, assume_markov),
    )


def _check_roles(table: LogTable, selectors: Mapping[str, ColumnSelector]) -> None:
    """Reject a model's table. Of a reward and a cost column, leave the second unused."""
    if "probability" in table:
        raise ValueError(
            f"the column {table.get_column_names('probability')[0]!r} makes this table a model, "
            "with one outcome per row: read it with read_mdp. If it is a log, pass "
            "probability=False"
        )
    if "reward" in table and "cost" in table:
        if selectors["cost"] is not None:
            raise ValueError("pass reward or cost, not both")
        del table.columns["cost"]


@dataclass(frozen=True, eq=False, repr=False)
class EstimatedMDP:
    """The empirical model of a log, with its labels and policies. `estimate_mdp` creates it.

    Attributes
    ----------
    mdp : FiniteMDP
        The model, with the log's labels, for any solver or agent. Its `action_mask` allows only
        supported actions.
    states, actions : list
        The sorted labels: state i of `mdp` is ``states[i]``, and action j is ``actions[j]``.
    logged_policy : ndarray, shape (S, A)
        The empirical behaviour policy: the frequency of each action in each state.
    coverage : Coverage
        The visit counts, and the assumptions made in reading the log.
    gamma : float
        The discount.
    cautious : bool
        The argument of `estimate_mdp`.
    """

    mdp: FiniteMDP
    states: list[Any]
    actions: list[Any]
    logged_policy: Floats
    coverage: Coverage
    gamma: float
    cautious: bool
    _analysis: LogAnalysis

    def __repr__(self) -> str:
        return f"EstimatedMDP(gamma={self.gamma:g})\n{self.coverage}"

    @property
    def improved_policy(self) -> Floats:
        """The recommended policy, (S, A), or `logged_policy` if no gain is significant.

        It is the policy of ``solve(mdp)``, unless only the model with the step fits the log.
        """
        return self._analysis.improved_policy

    @property
    def keeps_logged(self) -> bool:
        """Whether `improved_policy` equals `logged_policy`."""
        return np.array_equal(self.improved_policy, self.logged_policy)

    def state_index(self, label: Hashable) -> Index:
        """Return the index in `mdp` of a state.

        Parameters
        ----------
        label : hashable
            An element of `states`. A number stands for its bin.

        Returns
        -------
        Index
            The index of `label` in `states`: an int that is never taken for a label.

        Raises
        ------
        ValueError
            If the log has no such state.
        """
        if (index := self.mdp.state_labels.find(label)) is None:
            raise ValueError(
                f"the log has no state {label!r}; an example of its labels is {self.states[0]!r}"
            )
        return Index(index)

    def recommend(self, label: Hashable) -> dict[Any, float]:
        """Return the improved policy's action probabilities in a state.

        Parameters
        ----------
        label : hashable
            An element of `states`. A number stands for its bin.

        Returns
        -------
        dict
            The probability of each action label, for those that are not 0.

        Raises
        ------
        ValueError
            If the log has no such state, or no action in it.
        """
        state = self.state_index(label)
        if not self.coverage.visits[state].any():
            raise ValueError(f"the log has no action in the state {label!r}")
        probabilities = self.improved_policy[state]
        return {
            self.actions[action]: float(probabilities[action])
            for action in np.flatnonzero(probabilities)
        }

    def policy_frame(self, policy: Any = None) -> pd.DataFrame:
        """Return a policy as a table with the log's labels and visit counts.

        Parameters
        ----------
        policy : optional
            Any form that `report` accepts; `improved_policy` by default.

        Returns
        -------
        DataFrame
            One row for each action that the policy takes in a state with a logged action. The
            columns are the log's state and action columns, ``most_logged_<action column>``,
            `probability` (only for a stochastic policy), `action_visits` and `state_visits`.

        Raises
        ------
        ValueError
            If `policy` has the wrong shape, or an unknown action or invalid probabilities.
        """
        table = self.improved_policy if policy is None else self._read_policy(policy)[0]
        return build_policy_frame(table, self.mdp.labels, self.coverage.visits)

    def write_policy(self, path: str | os.PathLike[str], policy: Any = None) -> None:
        """Write `policy_frame` as CSV, escaping text that a spreadsheet would run as a formula.

        Parameters
        ----------
        path : str or path-like
            The output file.
        policy : optional
            As for `policy_frame`.
        """
        write_csv(self.policy_frame(policy), path)

    def report(
        self,
        alpha: float = 0.05,
        *,
        policy: Any = None,
        confidence: float = 0.9,
        replicates: int | None = None,
        seed: Seed = 0,
        n_jobs: int | None = None,
    ) -> RiskReport:
        """Compare the logged policy, the improved one and a candidate by mean, VaR and CVaR.

        The logged policy's figures are those of the observed returns. Another policy's come from
        the model if that fits the log, and otherwise from importance sampling, if at all. The
        confidence intervals come from a Bayesian bootstrap of the episodes.

        Parameters
        ----------
        alpha : float, default 0.05
            The tail probability of VaR and CVaR, in (0, 1].
        policy : dict, function, DataFrame or path, optional
            The candidate, in the log's labels. A dict or a function maps a state to an action or to
            ``{action: probability}``. A table has the columns of `policy_frame`: the state, the
            action and optionally `probability`. In a state that it omits, the logged policy
            applies. An array (S,) or (S, A), solution or agent refers to the indices of `mdp`.
        confidence : float, default 0.9
            The confidence level of the intervals, in (0, 1).
        replicates : int, optional
            By default 999; more at a `confidence` above 0.996.
        seed : int, numpy.random.Generator or None, default 0
            The seed of the bootstrap.
        n_jobs : int, optional
            The number of joblib workers. It does not affect the result.

        Returns
        -------
        RiskReport
            The estimates and their intervals. Its docstring has an example.

        Raises
        ------
        ValueError
            If `alpha` or `confidence` is out of range, `replicates` is too small for `confidence`,
            or `policy` has an unknown action or invalid probabilities.
        NoFiniteReturn
            If `gamma` is 1 and a policy has no finite return.
        """
        config = BootstrapConfig(alpha, confidence, replicates, seed, n_jobs)
        candidate, notes = (None, []) if policy is None else self._read_policy(policy)
        return compare_policies(self._analysis, candidate, self.coverage, config, notes)

    def _read_policy(self, policy: Any) -> tuple[Floats, list[str]]:
        return read_candidate(policy, self.mdp, self.coverage.visits, self.logged_policy)
