"""The argument parser. Building it imports only the standard library."""

import argparse
import math
from pathlib import Path
from typing import Any, NoReturn

from drl_agents.cli.log_arguments import add_log_arguments
from drl_agents.cli.option_types import (
    JOBS_FLAGS,
    SETTINGS_OPTION,
    make_float_parser,
    make_integer_parser,
    parse_image_path,
)

PROGRAM_NAME = "drl-agents"
DEFAULT_AGENTS = ["categorical-q-learning", "speedy-categorical", "model-based"]
DEFAULT_TIMESTEPS, DEFAULT_SWEEPS = 50_000, 1000
DEFAULT_ALPHA = 0.05

MODEL_OPTIONS = (
    *("horizon", "terminal_values", "initial_state", "tol"),
    *("objective", "constraint", "frontier", "frontier_plot"),
    *("action_at", "policy_table", "policy_plot", "save_policy"),
)


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(
            2, f"{PROGRAM_NAME}: error: {' '.join(message.split())} (see {self.prog} --help)\n"
        )


def build_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(
        prog=PROGRAM_NAME, description="Learn, compute and compare return distributions."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        (
            "compare",
            "train agents over seeds, and write learning curves as CSV and PNG",
            _add_compare_arguments,
        ),
        (
            "risk",
            "report the mean, sd, VaR and CVaR of an env, a model or logged transitions",
            _add_risk_arguments,
        ),
        ("agents", "list the registered agents that compare accepts", None),
    ):
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if add_arguments:
            add_arguments(command)
        command.add_argument(
            "--traceback", action="store_true", help="show the traceback of an error"
        )
    return parser


def get_provided_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the options in `names` that are not None."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-args",
        "--env-kwargs",
        **SETTINGS_OPTION,
        help="arguments of gymnasium.make, as in map_name=8x8 is_slippery=False",
    )
    parser.add_argument(
        "--table-args",
        "--log-args",
        **SETTINGS_OPTION,
        help="arguments of read_mdp or estimate_mdp, as in reward=profit state=site,stock",
    )
    parser.add_argument(
        "--initial-state",
        metavar="STATE",
        help="start every episode in this state (default for a model's table: the first row's)",
    )


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "env", metavar="ENV|FILE", help="a Gymnasium id, such as FrozenLake-v1, or a model's file"
    )
    _add_source_arguments(parser)
    add_argument(
        "--agents",
        nargs="+",
        action="extend",
        metavar="AGENT",
        help="names, with settings as in q-learning:omega=0.8,train_freq=1 "
        f"(default: {' '.join(DEFAULT_AGENTS)})",
    )
    add_argument(
        "--timesteps",
        type=make_integer_parser(1),
        metavar="N",
        help=f"samples per run (default: {DEFAULT_TIMESTEPS:,}; "
        f"{DEFAULT_SWEEPS:,} sweeps if all agents sweep a model)",
    )
    add_argument(
        "--seeds",
        type=make_integer_parser(1),
        default=10,
        metavar="N",
        help="runs per agent (default: 10)",
    )
    add_argument(
        "--checkpoints",
        type=make_integer_parser(1),
        default=20,
        metavar="N",
        help="measurements per run (default: 20)",
    )
    add_argument(
        "--sampling",
        choices=("generative", "trajectory"),
        help="sweep the model, or step the env (default: generative for the envs of drl_envs)",
    )
    add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIRECTORY",
        help="for compare.csv, compare.png and finished runs, which the same command resumes from "
        "(default: results/ENV)",
    )
    add_argument(
        "--gamma",
        type=make_float_parser(0, 1),
        help="the discount (default: the env's, else 0.99)",
    )
    add_argument(
        *JOBS_FLAGS,
        type=int,
        default=-1,
        metavar="N",
        help="number of workers (default: one per core)",
    )
    add_argument("-q", "--quiet", action="store_true", help="disable the progress bar")


def _add_risk_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "source",
        metavar="ENV|FILE",
        help="a Gymnasium id; a model, as a table with a probability column or as a saved .npz "
        "file; or a table of logged transitions",
    )
    _add_source_arguments(parser)
    add_argument(
        "--alpha",
        type=make_float_parser(0, 1, "(]"),
        nargs="+",
        metavar="LEVEL",
        help="levels of VaR and CVaR (default: the objective's, else 0.05); only one for a log",
    )
    add_argument(
        "--gamma",
        type=make_float_parser(0, 1),
        help="the discount (default: the env's, else the saved agent's, else 1 with --horizon, "
        "else 0.99)",
    )
    add_argument(
        "--plot",
        type=parse_image_path,
        metavar="PATH",
        help="save the distributions as PNG, SVG or PDF",
    )

    add_argument = parser.add_argument_group("for an env or a model").add_argument
    add_argument(
        "--policy",
        "--agent",
        help="optimal (the default), uniform, a saved policy or tabular agent, or a table of "
        "states and actions, which a log also takes",
    )
    add_argument(
        "--horizon",
        type=_parse_horizon,
        metavar="N",
        help="count only the first N steps, or all with inf (default: the env's step limit)",
    )
    add_argument(
        "--terminal-values",
        nargs="+",
        metavar="[STATE=]VALUE",
        help="the value, or the cost, of each state at the horizon",
    )
    add_argument(
        "--tol",
        type=make_float_parser(0, math.inf, "()"),
        help="the certified error (default: 1%% of sd)",
    )

    group = parser.add_argument_group("to optimise risk in an env or a model")
    add_argument = group.add_mutually_exclusive_group().add_argument
    add_argument(
        "--objective",
        metavar="NAME:NUMBER",
        help="also find the optimal policy for cvar:ALPHA, mean-cvar:ALPHA,WEIGHT, var:ALPHA, "
        "evar:ALPHA, entropic:BETA, mean-variance:LAMBDA or probability-above:RETURN; with costs, "
        "probability-below:COST",
    )
    add_argument(
        "--constraint",
        metavar="cvar:ALPHA,LIMIT",
        help="also find the best mean with a CVaR of at least LIMIT; with costs, at most LIMIT",
    )
    group.add_argument(
        "--frontier",
        action="store_const",
        const=True,
        help="print the frontier of mean and CVaR, at the first level of --alpha",
    )
    group.add_argument(
        "--frontier-plot", type=parse_image_path, metavar="PATH", help="plot that frontier"
    )

    add_argument = parser.add_argument_group(
        "to use the policy of the report's last column"
    ).add_argument
    add_argument(
        "--action-at",
        nargs=3,
        metavar=("STATE", "STEP", "RETURN"),
        help="print its action, given the discounted return or cost so far",
    )
    add_argument("--policy-table", metavar="PATH", help="save its table as CSV, or print it with -")
    add_argument("--policy-plot", type=parse_image_path, metavar="PATH", help="plot its table")
    add_argument(
        "--save-policy", type=Path, metavar="PATH", help="save it for --policy and load_policy"
    )

    add_log_arguments(parser)


def _parse_horizon(text: str) -> float:
    if text.lower() == "inf":
        return math.inf
    try:
        return make_integer_parser(1)(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be an integer >= 1 or inf, not {text!r}") from None
