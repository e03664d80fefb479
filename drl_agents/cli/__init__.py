"""The `drl-agents` command. Subcommands are imported lazily, so --help loads no library."""

import re
import signal
import sys
import warnings
from collections.abc import Sequence

from drl_agents.cli.arguments import PROGRAM_NAME, build_parser
lazy from drl_agents.cli.agents import run_agents_command
lazy from drl_agents.cli.compare import run_compare_command
lazy from drl_agents.cli.risk import run_risk_command

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 128 + signal.SIGINT
# Gymnasium adds colour codes to its messages even when the stream is not a terminal.
ANSI_COLOUR_PATTERN = re.compile(r"\x1b\[[\d;]*m")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and print each error or warning as one line on standard error.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program name; by default ``sys.argv[1:]``.

    Returns
    -------
    int
        The exit status: 0 on success, 1 after an error, 130 after SIGINT or SIGTERM.

    Raises
    ------
    SystemExit
        With status 2 if `argv` is malformed, or 0 after ``--help``.
    """
    options = build_parser().parse_args(argv)
    # The default SIGTERM handler would exit without stopping the workers.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            # Deprecations inside dependencies are not actionable from the command line.
            warnings.simplefilter("ignore", DeprecationWarning)
            match options.command:
                case "agents":
                    run_agents_command(options)
                case "compare":
                    run_compare_command(options)
                case "risk":
                    run_risk_command(options)
    except KeyboardInterrupt:
        _print_diagnostic("interrupted")
        return EXIT_INTERRUPTED
    except Exception as error:
        if options.traceback:
            raise
        _print_diagnostic(f"error: {_format_error(error)}")
        return EXIT_FAILURE
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        _print_diagnostic(f"warning: {message}")
    return 0


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        cause = f"{error.filename}: {error.strerror}"
    elif isinstance(error, ValueError | TypeError | ImportError | OSError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
    return cause + "".join(f" ({note})" for note in getattr(error, "__notes__", ()))


def _print_diagnostic(text: str) -> None:
    print(f"{PROGRAM_NAME}:", *ANSI_COLOUR_PATTERN.sub("", text).split(), file=sys.stderr)
