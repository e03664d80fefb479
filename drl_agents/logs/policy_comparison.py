"""Computing a `RiskReport`: a paired bootstrap of the logged, improved and candidate policies."""

import numpy as np
import pandas as pd

from drl_agents.estimation.bootstrap import BootstrapConfig, Replicates
from drl_agents.estimation.statistics import STATISTICS
from drl_agents.logs.analysis import LogAnalysis
from drl_agents.logs.coverage import Coverage
from drl_agents.logs.policy_estimate import PolicyEstimate
from drl_agents.logs.report import GAIN_NAMES, RiskReport
from drl_agents.logs.resampling import MIN_UNITS, LogResampler
from drl_envs.arrays import Floats
from drl_envs.labels import format_labels


def compare_policies(
    analysis: LogAnalysis,
    candidate: Floats | None,
    coverage: Coverage,
    config: BootstrapConfig,
    notes: list[str],
) -> RiskReport:
    """Evaluate the policies, each (S, A), on the same bootstrap replicates of the log."""
    resampler = LogResampler.from_model(analysis.model, config)
    policies = {"logged": analysis.model.logged_policy, "improved": analysis.improved_policy}
    if candidate is not None:
        policies["candidate"] = candidate
    estimates = _estimate_policies(analysis, policies, resampler)

    def tabulate_intervals(replicates: Replicates) -> Floats:
        intervals = np.array(replicates.compute_intervals(config.confidence, resampler.unit_count))
        if resampler.unit_count < MIN_UNITS:
            intervals[:, 1:] = np.nan
        return intervals

    def tabulate_figures(replicates: Replicates, numerical_errors: Floats) -> Floats:
        bounds = replicates.estimates[:, None] + numerical_errors
        return np.hstack((tabulate_intervals(replicates), bounds))

    logged, rows, doubly_robust = estimates["logged"], {}, {}
    for name, estimate in estimates.items():
        rows[name] = tabulate_figures(estimate.replicates, estimate.numerical_errors)
        if name == "logged":
            continue
        if estimate is logged:
            rows[GAIN_NAMES[name]] = np.zeros_like(rows[name])
            continue
        # The gain's lower bound subtracts the logged policy's upper bound, and vice versa.
        errors = estimate.numerical_errors - logged.numerical_errors[:, ::-1]
        rows[GAIN_NAMES[name]] = tabulate_figures(estimate.compute_gain(logged), errors)
        if estimate.method != "none":
            mean = tabulate_intervals(analysis.estimate_doubly_robust(policies[name], resampler))[0]
            has_interval = 1 if np.isfinite(rows[name][0, 1]) else np.nan
            doubly_robust[name] = (mean - estimate.selection_bias) * [1, has_interval, has_interval]

    proposal = analysis.proposal.policy
    tested_policies = [proposal] if candidate is None else [proposal, candidate]
    notes = [*_describe_model(analysis, tested_policies, logged, coverage), *notes]
    if resampler.unit_count < MIN_UNITS:
        notes.append(f"There are no intervals, because they need {MIN_UNITS} episodes.")
    else:
        notes += _collect_notes(estimates)
    if estimates["improved"] is logged and not analysis.can_use_model(proposal):
        reasons = analysis.estimate_proposal(resampler).notes[:1]
        notes += [f"The policy that the model proposes: {reason}" for reason in reasons]
    distributions = {name: Z for name, each in estimates.items() if (Z := each.distribution)}
    if coverage.has_costs:
        # Negation swaps each pair of limits. A gain in return already is the saving in cost.
        rows |= {name: 0 - rows[name][:, [0, 2, 1, 4, 3]] for name in estimates}
        doubly_robust = {name: 0 - row[[0, 2, 1]] for name, row in doubly_robust.items()}
        distributions = {name: -Z for name, Z in distributions.items()}
    columns = ["estimate", "low", "high", "grid_low", "grid_high"]
    index = pd.MultiIndex.from_product([list(rows), STATISTICS], names=["policy", "figure"])
    return RiskReport(
        table=pd.DataFrame(np.vstack(list(rows.values())), index, columns),
        distributions=distributions,
        methods={name: each.method for name, each in estimates.items()},
        support={name: analysis.compute_support(policy) for name, policy in policies.items()},
        doubly_robust=pd.DataFrame.from_dict(doubly_robust, "index", float, columns[:3]),
        notes=notes,
        coverage=coverage,
        gamma=analysis.model.gamma,
        alpha=config.alpha,
        confidence=config.confidence,
        replicates=config.replicate_count,
        optimism=estimates["improved"].selection_bias,
        keeps_logged=estimates["improved"] is logged,
        is_model_valid=analysis.can_use_model(proposal),
    )


def _estimate_policies(
    analysis: LogAnalysis, policies: dict[str, Floats], resampler: LogResampler
) -> dict[str, PolicyEstimate]:
    """Evaluate each distinct policy once. The proposal has its selection bias under any name."""
    is_visited = analysis.model.visits.any(axis=1)
    estimates: dict[str, PolicyEstimate] = {}

    def are_equal(policy: Floats, other: Floats) -> bool:
        return np.allclose(policy[is_visited], other[is_visited], rtol=0, atol=1e-9)

    for name, policy in policies.items():
        if equal_names := [other for other in estimates if are_equal(policy, policies[other])]:
            estimates[name] = estimates[equal_names[0]]
        elif name == "logged":
            estimates[name] = analysis.estimate_logged(resampler)
        elif are_equal(policy, analysis.proposal.policy):
            estimates[name] = analysis.estimate_proposal(resampler)
        else:
            estimates[name] = analysis.estimate_policy(policy, resampler)
    return estimates


def _collect_notes(estimates: dict[str, PolicyEstimate]) -> list[str]:
    """Return each distinct note once, with the policies to which it applies."""
    names_by_note: dict[str, list[str]] = {}
    for name, estimate in estimates.items():
        for note in estimate.notes:
            names_by_note.setdefault(note, []).append(name)
    return [f"{', '.join(names).capitalize()}: {note}" for note, names in names_by_note.items()]


def _describe_model(
    analysis: LogAnalysis, policies: list[Floats], logged: PolicyEstimate, coverage: Coverage
) -> list[str]:
    """Return notes on the tests that a model failed."""
    unused = coverage.unused_columns
    advice = (
        f"These unused columns may explain it: {format_labels(unused)}. Add one to state=."
        if unused
        else "The log has no unused column that could explain it."
    )
    if analysis.valid_model is analysis.model:
        if all(map(analysis.can_use_model, policies)):
            return []
        return [
            "The model fits the logged returns, but not every other policy: subjects seem to "
            f"differ in the actions that they get, or in their responses. {advice}"
        ]
    model_std, observed = analysis.model.logged.variance**0.5, logged.distribution
    assert observed is not None
    summary = (
        "The model of the states alone, fit.mdp, does not fit the log: outcomes depend on the step "
        f"or on earlier rows. The logged return has an sd of {observed.std():.4g}, and in that "
        f"model of {model_std:.4g}."
    )
    if analysis.valid_model:
        return [f"{summary} The model that has the step in its state fits, and is used here."]
    return [f"{summary} Adding the step to the state does not help. {advice}"]
