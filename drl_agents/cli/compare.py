"""`drl-agents compare ENV|FILE`: learning curves as a CSV file and a PNG file."""

import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from drl_agents.cli.arguments import (
    DEFAULT_AGENTS,
    DEFAULT_SWEEPS,
    DEFAULT_TIMESTEPS,
    get_provided_options,
)
from drl_agents.cli.sources import apply_initial_state, is_file, read_file
from drl_agents.core.distribution import ReturnDistribution
from drl_agents.experiments import comparison
from drl_agents.experiments.env_definition import EnvDefinition
from drl_agents.experiments.factories import Factory, build_agent, load_factory, parse_settings
from drl_agents.experiments.measures import create_monitor
from drl_agents.spreadsheets import write_csv
from drl_envs import FiniteMDP

# Seaborn takes a second to import, which would delay the error for an invalid argument.
lazy from drl_agents.experiments.plots.overview import save_comparison_figure


def run_compare_command(options: Namespace) -> None:
    """Run the comparison, print its summary, and write its table and figure."""
    settings = get_provided_options(options, "gamma", "sampling")
    factories = {name: load_factory(name, **settings) for name in options.agents or DEFAULT_AGENTS}
    env_definition = _define_env(options)
    agents = [_check_factory(name, factory, env_definition) for name, factory in factories.items()]
    timesteps = options.timesteps or _compute_default_timesteps(agents)
    output_directory = options.output or Path("results", re.sub(r"[^\w.-]", "_", options.env))

    results = comparison.run_comparison(
        factories,
        env_definition,
        comparison.resolve_checkpoints(options.checkpoints, timesteps),
        range(options.seeds),
        n_jobs=options.jobs,
        output_directory=output_directory,
        progress_bar=not options.quiet,
    )
    table = comparison.tabulate_results(results)
    env_label = " ".join([options.env, *(options.env_args or ())])
    title = f"{env_label}: {timesteps:,} steps, {options.seeds} seed" + "s" * (options.seeds > 1)
    summary = comparison.summarise(table).rename_axis(None)
    print(title, summary.to_string(float_format="{:.3g}".format, na_rep="-"), sep="\n")
    csv_path = output_directory / comparison.CSV_FILE_NAME
    write_csv(table, csv_path)

    start_distributions = {
        name: start for name in factories if (start := results[name, 0].start_distribution)
    }
    reference = _compute_shared_reference(agents, env_definition) if start_distributions else None
    if env_definition.mdp is not None and env_definition.mdp.has_costs:
        start_distributions = {name: -start for name, start in start_distributions.items()}
    image_path = csv_path.with_suffix(".png")
    save_comparison_figure(image_path, title, table, start_distributions, reference)
    print(f"Wrote {csv_path} and {image_path}")


def _define_env(options: Namespace) -> EnvDefinition:
    """Return the env or the model that the command names."""
    if not is_file(options.env):
        for name in get_provided_options(options, "table_args", "initial_state"):
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} is for a model's file, but {options.env} is an env")
        return EnvDefinition.from_env(options.env, parse_settings(options.env_args))
    if options.env_args:
        raise ValueError(f"--env-args is for an env, but {options.env} is a file")
    if not isinstance(mdp := read_file(options.env, options), FiniteMDP):
        raise ValueError(f"compare needs a model, but {options.env} has no probability column")
    return EnvDefinition.from_env(apply_initial_state(mdp, options))


def _check_factory(name: str, factory: Factory, env_definition: EnvDefinition) -> Any:
    """Return an untrained agent, so that invalid settings are rejected before training."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return build_agent(factory, env_definition.make_env(), 0)
    # Stable-Baselines3 asserts that it supports the env's spaces.
    except (AssertionError, TypeError, ValueError) as error:
        hint = "'drl-agents agents' lists the values of --agents"
        raise ValueError(f"cannot build the agent {name}: {error} ({hint})") from error


def _compute_default_timesteps(agents: list[Any]) -> int:
    if all(getattr(agent, "sampling", None) == "generative" for agent in agents):
        return DEFAULT_SWEEPS * max(int(agent.samples_per_sweep) for agent in agents)
    return DEFAULT_TIMESTEPS


def _compute_shared_reference(
    agents: list[Any], env_definition: EnvDefinition
) -> ReturnDistribution | None:
    """Return the reference start distribution, if all agents have one policy and discount."""
    first, *others = (create_monitor(agent, env_definition).reference for agent in agents)
    if first is None or not all(other and other.target == first.target for other in others):
        return None
    return first.start_distribution
