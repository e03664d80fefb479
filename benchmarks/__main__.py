"""Time each public operation against a peer: `python -m benchmarks [SUBJECT ...]`."""

import argparse
import importlib
import pkgutil

from benchmarks import speed
from benchmarks.harness import Comparison


def main() -> None:
    """Print one Markdown table per requested module of `benchmarks.speed`."""
    subjects = [module.name for module in pkgutil.iter_modules(speed.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=f"of: {', '.join(subjects)}")
    requested_subjects = parser.parse_args().subjects or subjects
    if unknown := set(requested_subjects) - set(subjects):
        parser.error(f"unknown subject {unknown.pop()!r}: choose from {', '.join(subjects)}")

    for subject in requested_subjects:
        print(f"\n### {subject}\n\n{Comparison.HEADER}", flush=True)
        for comparison in importlib.import_module(f"benchmarks.speed.{subject}").run_benchmarks():
            print(comparison, flush=True)


if __name__ == "__main__":
    main()
