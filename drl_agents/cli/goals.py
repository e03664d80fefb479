"""The options --objective and --constraint. Their figures are costs if the model has costs."""

import re
from argparse import Namespace
from typing import Any

from drl_agents.core.objective_names import parse_objective, split_objective
from drl_agents.core.objectives import CVaR, ProbabilityAbove, TailObjective

CONFIDENCE_PATTERN = re.compile(r"confidence[=:](\d*\.?\d+)", re.IGNORECASE)


def parse_goal(options: Namespace, has_costs: bool) -> tuple[dict[str, Any], str]:
    """Return `solve`'s objective or constraint, and its label."""
    if (label := options.objective or options.constraint) is None:
        return {}, ""
    text = CONFIDENCE_PATTERN.sub(
        lambda match: repr(TailObjective(confidence=float(match[1])).alpha), label
    )
    name, numbers = split_objective(text)
    if options.constraint:
        if name != "cvar" or len(numbers) != 2:
            limit, example = ("MAXIMUM", 100) if has_costs else ("MINIMUM", -100)
            raise ValueError(
                f"--constraint must be cvar:ALPHA,{limit}, as in cvar:0.05,{example}, not {label!r}"
            )
        alpha, limit_value = numbers
        label = f"the mean with cvar:{alpha:g} {'<=' if has_costs else '>='} {limit_value:g}"
        return {"constraint": (CVaR(alpha), -limit_value if has_costs else limit_value)}, label
    if has_costs and name.startswith("probability"):
        if name != "probability-below" or len(numbers) != 1:
            raise ValueError(f"with costs, --objective takes probability-below:COST, not {label!r}")
        return {"objective": ProbabilityAbove(-numbers[0])}, label
    return {"objective": parse_objective(text, "--objective")}, label
