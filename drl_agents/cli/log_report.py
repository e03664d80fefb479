"""`drl-agents risk LOG`: the risk of the behaviour policy, an improved policy and a candidate."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from drl_agents.cli.arguments import DEFAULT_ALPHA, get_provided_options
from drl_agents.cli.sources import call_with_table_arguments
from drl_agents.core.distribution import ReturnDistribution
from drl_agents.logs.estimate import estimate_mdp
from drl_agents.logs.reading import Table


def print_log_report(
    options: Namespace, cells: Table
) -> tuple[Mapping[str, ReturnDistribution], float]:
    """Print the report; return the distributions to plot and the VaR level to mark."""
    alpha, *other_levels = options.alpha or [DEFAULT_ALPHA]
    if other_levels:
        raise ValueError(f"--alpha takes one level for a log, not {options.alpha}")
    policy = Path(options.policy) if options.policy else None
    if policy and not policy.exists():
        raise ValueError(
            f"--policy must be the path of a table of states and actions, not {policy}"
        )
    fit = call_with_table_arguments(
        estimate_mdp, cells, options, **get_provided_options(options, "gamma")
    )
    bootstrap_options = get_provided_options(options, "confidence", "replicates", "seed")
    result = fit.report(alpha, policy=policy, n_jobs=options.jobs, **bootstrap_options)
    print(result)
    if options.policy_out:
        fit.write_policy(options.policy_out)
        print(f"Wrote {options.policy_out}")
    if options.html:
        result.save_html(options.html)
        print(f"Wrote {options.html}")
    return result.distributions, alpha
