"""`drl-agents agents`: list the registered agents."""

from argparse import Namespace

from drl_agents.experiments.factories import list_registered_agents


def run_agents_command(options: Namespace) -> None:
    """Print each registered name and its entry point."""
    registered = list_registered_agents()
    width = max(map(len, registered), default=0)
    for name, entry in registered.items():
        print(f"{name:{width}}  {entry.value}")
