"""`drl-agents risk`: select the report for an env, a model or a log, and plot its result."""

from argparse import Namespace
from pathlib import Path

from drl_agents.cli.arguments import MODEL_OPTIONS, get_provided_options
from drl_agents.cli.log_arguments import LOG_OPTIONS
from drl_agents.cli.sources import is_file, read_file
from drl_envs import FiniteMDP
lazy from drl_agents.cli.env_report import print_env_report, print_model_report
lazy from drl_agents.cli.log_report import print_log_report
lazy from drl_agents.experiments.plots.overview import save_risk_figure

# The options that only some kinds of source take.
OPTION_KINDS = (
    (("env_args",), ("an env",)),
    (MODEL_OPTIONS, ("an env", "a model")),
    (("table_args",), ("a model", "a log")),
    (LOG_OPTIONS, ("a log",)),
)
OUTPUT_OPTIONS = (
    *("plot", "html", "policy_out", "frontier_plot"),
    *("policy_table", "policy_plot", "save_policy"),
)


def run_risk_command(options: Namespace) -> None:
    """Print the report, and save the figure if --plot is set."""
    if not is_file(options.source):
        _check_options(options, "an env")
        distributions, alpha = print_env_report(options)
    elif isinstance(contents := read_file(options.source, options), FiniteMDP):
        _check_options(options, "a model")
        distributions, alpha = print_model_report(options, contents)
    else:
        _check_options(options, "a log")
        distributions, alpha = print_log_report(options, contents)
    if options.plot:
        title = Path(options.source).name if is_file(options.source) else options.source
        save_risk_figure(options.plot, title, distributions, alpha)
        print(f"Wrote {options.plot}")


def _check_options(options: Namespace, kind: str) -> None:
    """Reject an option that this `kind` of source lacks, and an output that is also an input."""
    for names, kinds in OPTION_KINDS:
        for name in () if kind in kinds else get_provided_options(options, *names):
            reason = ", as it has no probability column" * (kind == "a log" and "a model" in kinds)
            raise ValueError(
                f"--{name.replace('_', '-')} is for {' or '.join(kinds)}, "
                f"but {options.source} is {kind}{reason}"
            )
    inputs = [each for each in (options.source, options.policy) if each and Path(each).exists()]
    for path in map(Path, get_provided_options(options, *OUTPUT_OPTIONS).values()):
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is the input file, and would be overwritten")
