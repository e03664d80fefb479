"""`drl-agents risk ENV|MODEL`: exact moments, and VaR and CVaR with certified bounds."""

import math
from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing, suppress
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np

from drl_agents.cli.arguments import DEFAULT_ALPHA, get_provided_options
from drl_agents.cli.goals import parse_goal
from drl_agents.cli.sources import apply_initial_state
from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import CVaR, ProbabilityAbove, describe_tail
from drl_agents.experiments.env_definition import make_registered_env
from drl_agents.experiments.evaluators import resolve_policy
from drl_agents.experiments.factories import parse_settings
from drl_agents.planning.evaluation.certificate import CertifiedDistribution
from drl_agents.planning.evaluation.evaluate import evaluate
from drl_agents.planning.frontier import compute_frontier
from drl_agents.planning.loading import load_policy
from drl_agents.planning.models import Model, resolve_mdp, resolve_setting
from drl_agents.planning.solve import solve
from drl_agents.spreadsheets import write_csv
from drl_envs import FiniteMDP
from drl_envs.archives import WrongFormatError
from drl_envs.checks import check_count
lazy from drl_agents.experiments.plots.policies import save_frontier_figure, save_policy_figure
lazy from drl_agents.logs.policy_tables import read_policy_table

POLICY_OPTIONS = ("action_at", "policy_table", "policy_plot", "save_policy")
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl"}
SIGNIFICANT_DIGITS = 6


def print_env_report(options: Namespace) -> tuple[Mapping[str, ReturnDistribution], float]:
    """Print the report of the env that `options` names; return as `print_model_report` does."""
    with closing(make_registered_env(options.source, parse_settings(options.env_args))) as env:
        return print_model_report(options, env)


def print_model_report(
    options: Namespace, model: Model
) -> tuple[Mapping[str, ReturnDistribution], float]:
    """Print the report; return the distributions to plot and the VaR level to mark."""
    name = options.policy or "optimal"
    policy = None if name == "optimal" else _load_policy(name, model)
    mdp, gamma, horizon = resolve_setting(model, options.gamma, options.horizon, policy)
    mdp = apply_initial_state(mdp, options)
    goal, goal_text = parse_goal(options, mdp.has_costs)
    measure = goal["constraint"][0] if "constraint" in goal else goal.get("objective")
    alphas = options.alpha or [getattr(measure, "alpha", DEFAULT_ALPHA)]
    setting = {
        "gamma": gamma,
        "horizon": horizon or math.inf,
        "terminal_values": _parse_terminal_values(options.terminal_values, mdp),
    }
    policies = {"optimal for the mean": solve(mdp, **setting)} if policy is None else {name: policy}
    notes = [
        *(describe_tail(alpha, mdp.has_costs) for alpha in alphas),
        "The mean and sd are exact. The true VaR and CVaR lie within the bracketed bounds.",
    ]
    if goal:
        best = policies[f"optimal for {goal_text}"] = _solve_goal(mdp, goal | setting, options.tol)
        notes.append(f"The policy optimised for {goal_text} attains {_describe_value(best)}.")
    starts = {
        label: evaluate(mdp, each, tol=options.tol, **setting).start
        for label, each in policies.items()
    }
    if mdp.has_costs:
        starts = {label: -start for label, start in starts.items()}
    if options.frontier or options.frontier_plot:
        frontier = compute_frontier(mdp, CVaR(alphas[0]), **setting, tol=options.tol)
        notes += _report_frontier(options, frontier, mdp.has_costs)
    notes += _report_policy(options, *list(policies.items())[-1])

    limit = "no step limit" if horizon is None else f"at most {horizon:,} steps"
    (state, *other_states), origin = np.flatnonzero(mdp.initial_distribution), "the start"
    if options.initial_state is not None or (isinstance(model, FiniteMDP) and not other_states):
        origin = mdp.state_labels.format_label(state)
    quantity = "cost" if mdp.has_costs else "return"
    print(f"{options.source}: {quantity} from {origin}, at gamma = {gamma:g}, with {limit}\n")
    _print_columns({label: _format_statistics(start, alphas) for label, start in starts.items()})
    print("", *notes, sep="\n")
    return starts, alphas[0]


def _load_policy(name: str, model: Model) -> Any:
    if name != "uniform" and Path(name).is_file():
        if TABLE_SUFFIXES.intersection(map(str.lower, Path(name).suffixes)):
            return read_policy_table(name, resolve_mdp(model).labels)
        if is_zipfile(name):
            with suppress(WrongFormatError):
                return load_policy(name)
    return resolve_policy(name, model)


def _parse_terminal_values(texts: list[str] | None, mdp: FiniteMDP) -> Any:
    """Return the values as returns: a list of all, or a dict if they are given as STATE=VALUE."""
    if texts is None:
        return None
    states, _, numbers = zip(*(text.rpartition("=") for text in texts), strict=True)
    sign = -1 if mdp.has_costs else 1
    values = [sign * _parse_number("--terminal-values", text) for text in numbers]
    return dict(zip(states, values, strict=True)) if any(states) else values


def _parse_number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{name} needs a number, not {text!r}") from None


def _solve_goal(mdp: FiniteMDP, arguments: dict[str, Any], tol: float | None) -> Any:
    try:
        return solve(mdp, **arguments, tol=tol)
    except ValueError as error:
        if mdp.has_costs and "constraint" in arguments:
            error.add_note("these figures are returns, the negatives of the costs")
        raise


def _describe_value(policy: Any) -> str:
    is_cost = policy.labels.has_costs and not isinstance(policy.objective, ProbabilityAbove)
    value, side = (0 - policy.value, "above") if is_cost else (policy.value, "below")
    return f"{value:.6g}, {f'at most {policy.gap:.2g} {side} ' * bool(policy.gap)}the optimum"


def _report_frontier(options: Namespace, frontier: Any, has_costs: bool) -> list[str]:
    level = f"CVaR {100 * frontier.attrs['objective'].alpha:g}%"
    table = frontier[["mean", "risk"]].rename(columns={"risk": level})
    table = 0 - table if has_costs else table
    lines = ["", "The frontier:", table.to_string(index=False)] if options.frontier else []
    if options.frontier_plot:
        save_frontier_figure(options.frontier_plot, options.source, frontier)
        lines.append(f"Wrote {options.frontier_plot}")
    return lines


def _report_policy(options: Namespace, label: str, policy: Any) -> list[str]:
    """Write the requested files; return the lines to print."""
    requested = get_provided_options(options, *POLICY_OPTIONS)
    if requested and not hasattr(policy, "to_frame"):
        flag = next(iter(requested)).replace("_", "-")
        raise ValueError(f"--{flag} needs an optimal or saved policy, not --policy {label}")
    lines = [_describe_action(options, policy)] if options.action_at else []
    if options.policy_table == "-":
        lines += ["", policy.to_frame().to_string(index=False)]
    elif options.policy_table:
        write_csv(policy.to_frame(), options.policy_table)
    if options.policy_plot:
        save_policy_figure(options.policy_plot, f"{options.source}: {label}", policy)
    if options.save_policy:
        policy.save(options.save_policy)
    return lines + [
        f"Wrote {path}" for name, path in requested.items() if name != "action_at" and path != "-"
    ]


def _describe_action(options: Namespace, policy: Any) -> str:
    (states, _, has_costs), (state_text, step_text, total_text) = policy.labels, options.action_at
    state = states[states.encode("STATE", state_text)]
    step = check_count("STEP", _parse_number("STEP", step_text), 0)
    total, origin = _parse_number("RETURN", total_text), options.initial_state
    if origin is not None:
        origin = states[states.encode("--initial-state", origin)]
    action = policy.get_action(state, step, -total if has_costs else total, origin)
    quantity = "cost" if has_costs else "return"
    return f"In state {state} at step {step}, with a {quantity} of {total:g}: action {action}."


def _format_statistics(start: CertifiedDistribution, alphas: list[float]) -> dict[str, str]:
    statistics = {
        "mean": f"{start.mean():.{SIGNIFICANT_DIGITS}g}",
        "sd": f"{start.std():.{SIGNIFICANT_DIGITS}g}",
    }
    rounding_error = 1e-11 * (abs(start.mean()) + start.std())
    returns = -start if start.is_cost else start
    for alpha in alphas:
        for name, estimate, (low, high) in (
            ("VaR", returns.value_at_risk(alpha), returns.value_at_risk_bounds(alpha)),
            ("CVaR", returns.cvar(alpha), returns.cvar_bounds(alpha)),
        ):
            if start.is_cost:
                estimate, low, high = 0 - estimate, -high, -low
            low, high = (bound if abs(bound) > rounding_error else 0.0 for bound in (low, high))
            bounds = (
                _round_outwards(low, high) if high - low > rounding_error else (estimate, estimate)
            )
            statistics[f"{name} {100 * alpha:g}%"] = "{1:.{0}g} [{2:.{0}g}, {3:.{0}g}]".format(
                SIGNIFICANT_DIGITS, estimate, *bounds
            )
    return statistics


def _round_outwards(low: float, high: float) -> tuple[float, float]:
    """Round to the printed precision so that the bounds remain valid."""
    down, up = Context(SIGNIFICANT_DIGITS, ROUND_FLOOR), Context(SIGNIFICANT_DIGITS, ROUND_CEILING)
    return float(down.create_decimal(low)), float(up.create_decimal(high))


def _print_columns(columns: dict[str, dict[str, str]]) -> None:
    """Print aligned columns. Importing pandas would take longer than computing most reports."""
    names = list(next(iter(columns.values())))
    cells = [["", *names], *([label, *column.values()] for label, column in columns.items())]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
    for row in zip(*padded, strict=True):
        print("   ".join(row).rstrip())
