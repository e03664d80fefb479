"""The options of `drl-agents risk` that apply only to a log file."""

import argparse
from pathlib import Path

from drl_agents.cli.option_types import (
    JOBS_FLAGS,
    make_float_parser,
    make_integer_parser,
)

LOG_OPTIONS = ("policy_out", "html", "confidence", "replicates", "seed", "jobs")


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("for a log").add_argument
    add_argument("--policy-out", type=Path, metavar="PATH", help="save the improved policy as CSV")
    add_argument("--html", type=Path, metavar="PATH", help="save the report as one HTML page")
    add_argument(
        "--confidence",
        type=make_float_parser(0, 1, "()"),
        help="confidence level of the intervals (default: 0.9)",
    )
    add_argument(
        "--replicates",
        type=make_integer_parser(1),
        metavar="N",
        help="bootstrap replicates (default: 999)",
    )
    add_argument("--seed", type=make_integer_parser(0), help="bootstrap seed (default: 0)")
    add_argument(*JOBS_FLAGS, type=int, metavar="N", help="bootstrap workers (default: 1)")
