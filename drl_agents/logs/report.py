"""The report that compares the policies of a log, and its printed form."""

import os
import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import describe_tail
from drl_agents.estimation.statistics import STATISTICS
from drl_agents.logs.coverage import Coverage
lazy from drl_agents.logs.report_page import write_page

# The row of each policy's gain over the logged policy.
GAIN_NAMES = {"improved": "gain", "candidate": "candidate_gain"}


@dataclass(frozen=True, eq=False, repr=False)
class RiskReport:
    """The mean, VaR and CVaR of the policies of a log, with confidence intervals.

    `EstimatedMDP.report` creates it. Print it for a summary. For a log of costs, all figures and
    distributions are of costs, VaR and CVaR are of the highest ones, and a gain is a saving.

    Attributes
    ----------
    table : DataFrame
        Indexed by policy and by figure ("mean", "VaR", "CVaR"). The policies are "logged",
        "improved" and their difference, "gain"; for a given policy, also "candidate" and
        "candidate_gain". `low` and `high` are the interval of the sampling error around `estimate`.
        `grid_low` and `grid_high` are certified bounds on its numerical error. What cannot be
        known is NaN.
    distributions : dict of str to ReturnDistribution
        The return of each policy that has figures. That of "logged" consists of the observed
        returns. That of "improved" still includes `optimism`.
    methods : dict of str to str
        The source of each policy's figures: "observed returns", "model", "model with the step",
        "importance sampling" or "none".
    support : dict of str to float
        For each policy, 1 minus the discounted probability that it takes an action which the log
        lacks in that state.
    doubly_robust : DataFrame
        The doubly robust `estimate`, `low` and `high` of the mean, for each policy that has figures
        and differs from the logged one.
    notes : list of str
        The tests that a model failed, and why any figure or interval is absent.
    coverage : Coverage
        The coverage of the log.
    gamma : float
        The discount.
    alpha : float
        The tail probability of VaR and CVaR.
    confidence : float
        The confidence level of the intervals.
    replicates : int
        The number of bootstrap replicates.
    optimism : float
        The selection bias that was subtracted from the improved policy's mean.
    keeps_logged : bool
        Whether the improved policy is the logged one, because no gain was significant.
    is_model_valid : bool
        Whether a model, with or without the step, passed the tests for the policy that it
        proposes.

    Examples
    --------
    >>> from drl_agents import estimate_mdp
    >>> log = pd.DataFrame({"state": 0, "action": [0, 1] * 20, "reward": [1, 3] * 20, "done": True})
    >>> report = estimate_mdp(log).report()
    >>> report.table["estimate"]["gain"].round(6).to_dict()
    {'mean': 1.0, 'VaR': 2.0, 'CVaR': 2.0}
    >>> report.is_improvement
    True
    """

    table: pd.DataFrame
    distributions: dict[str, ReturnDistribution]
    methods: dict[str, str]
    support: dict[str, float]
    doubly_robust: pd.DataFrame
    notes: list[str]
    coverage: Coverage
    gamma: float
    alpha: float
    confidence: float
    replicates: int
    optimism: float
    keeps_logged: bool
    is_model_valid: bool

    @property
    def is_improvement(self) -> bool:
        """Whether the confidence interval of the improved policy's gain in the mean is above 0."""
        return bool(self.table["low"]["gain", "mean"] > 0)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page with the conclusions, table, plots and assumptions.

        Parameters
        ----------
        path : str or path-like
            The output file. It is replaced atomically.
        """
        write_page(
            path,
            conclusions=self._list_conclusions(),
            heading=self._format_heading(),
            cells=self._format_cells(),
            assumptions=[
                describe_tail(self.alpha, self.coverage.has_costs),
                *self.notes,
                self._format_footnote(),
                *self.coverage.list_statements(),
            ],
            distributions=self.distributions,
            intervals=self.table.loc[list(self.methods)].rename(self._format_figure, level=1),
        )

    def __repr__(self) -> str:
        paragraphs = self._format_footnote(), *self.notes, *self._list_conclusions()
        sections = (
            str(self.coverage),
            f"{self._format_heading()}:\n{self._format_table()}",
            describe_tail(self.alpha, self.coverage.has_costs),
            *(textwrap.fill(paragraph, 100) for paragraph in paragraphs),
        )
        return "\n\n".join(sections)

    def _format_heading(self) -> str:
        quantity = "Cost" if self.coverage.has_costs else "Return"
        return f"{quantity} from the initial state distribution, at gamma = {self.gamma:g}"

    def _format_figure(self, name: str) -> str:
        return name if name == "mean" else f"{name} {100 * self.alpha:g}%"

    def _format_cells(self) -> pd.DataFrame:
        """Return the text of the table, with one column per policy or gain."""
        columns = {}
        for name in self.table.index.unique("policy"):
            cells = {
                self._format_figure(figure): _format_interval(self.table.loc[name].loc[figure])
                for figure in STATISTICS
            }
            if name in self.doubly_robust.index:
                cells["doubly robust"] = _format_interval(self.doubly_robust.loc[name])
            if name in self.methods:
                cells |= {"source": self.methods[name], "support": f"{self.support[name]:.1%}"}
            heading = name.replace("gain", "saving") if self.coverage.has_costs else name
            columns[heading.replace("_", " ")] = cells
        frame = pd.DataFrame(columns).fillna("")
        return frame.loc[sorted(frame.index, key=lambda row: row in ("source", "support"))]

    def _format_table(self) -> str:
        """Return the table, with a candidate in a second block so that it fits a terminal."""
        cells = self._format_cells()
        blocks = (cells.iloc[:, :3], cells.iloc[:, 3:])[: 1 + ("candidate" in self.methods)]
        lines = "\n\n".join(each[each.ne("").any(axis=1)].to_string() for each in blocks)
        return "\n".join(line.rstrip() for line in lines.splitlines())

    def _format_footnote(self) -> str:
        rows = self.table.loc[list(self.methods)]
        errors = (rows["grid_high"] - rows["estimate"]).clip(rows["estimate"] - rows["grid_low"])
        _, var_error, cvar_error = errors.groupby("figure", sort=False).max()
        sentences = [
            f"In brackets: {100 * self.confidence:g}% confidence intervals from "
            f"{self.replicates:,} bootstrap replicates of the episodes."
        ]
        if self.coverage.cut_offs and self.methods["logged"] != "model":
            sentences.append("The model completes the truncated episodes.")
        if self.optimism:
            change = "added to" if self.coverage.has_costs else "subtracted from"
            sentences.append(
                f"A selection bias of {self.optimism:.2g} was {change} the improved mean."
            )
        if var_error > 0 or cvar_error > 0:
            sentences.append(
                f"The model's numerical error is at most {var_error:.2g} in VaR and "
                f"{cvar_error:.2g} in CVaR."
            )
        return " ".join(sentences)

    def _list_conclusions(self) -> list[str]:
        lows, highs = self.table["low"], self.table["high"]
        mean, better, worse = "mean", "higher", "lower"
        if self.coverage.has_costs:
            mean, better, worse = "mean cost", "lower", "higher"
        if self.keeps_logged:
            finding = "shows no significant" if self.is_model_valid else "cannot establish an"
            conclusions = [f"The log {finding} improvement: keep the logged policy."]
        elif self.is_improvement:
            conclusions = [f"The log supports the improved policy: its {mean} is {better}."]
        elif np.isnan(lows["gain", "mean"]):
            conclusions = ["The log cannot establish whether the improved policy is better."]
        else:
            conclusions = [
                "The improved policy is probably better, but the interval of its gain includes 0."
            ]
        if "candidate" in self.methods:
            low, high = lows["candidate_gain", "mean"], highs["candidate_gain", "mean"]
            relation = better if low > 0 else worse if high < 0 else None
            conclusions.append(
                f"The candidate's {mean} is {relation} than the logged policy's."
                if relation
                else "The log cannot establish whether the candidate's mean is higher or lower."
            )
        return conclusions


def _format_interval(row: pd.Series | pd.DataFrame) -> str:
    estimate, low, high = row.to_numpy()[:3]
    if np.isnan(estimate):
        return "unknown"
    text = _format_number(estimate)
    return text if np.isnan(low) else f"{text} [{_format_number(low)}, {_format_number(high)}]"


def _format_number(number: float) -> str:
    """Format with four significant digits, but without an exponent from 1e3 to 1e15."""
    return f"{number:,.0f}" if 1e3 <= abs(number) < 1e15 else f"{number:.4g}"
