"""Reproduce Figures 2, 3 and 5 of Böck and Heitzinger (2022), and measure the related claims."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from joblib import Parallel, delayed

from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    DivergenceError,
    SpeedyCategoricalControl,
    SpeedyQLearning,
    compare,
    plot_curves,
)

OMEGAS, RIGHT = (0.55, 0.8, 1), 1
ADJUSTED, UNADJUSTED, SCALAR = "adjusted (5.2)", "unadjusted (5.1)", "unadjusted, scalar (2.8)"
ERROR_LABELS = {"cramer_distance": "Cramér distance", "mean_error": "error of the mean"}


def build_evaluation_agents(policy, **table_kwargs):
    """Return the factories of the policy evaluation agents, by label."""
    return {
        "SCPE (3.1)": partial(SCPE, policy=policy, burn_in=0, **table_kwargs),
        **{
            f"TD, ω = {omega}": partial(CategoricalTD, policy=policy, omega=omega, **table_kwargs)
            for omega in OMEGAS
        },
    }


def build_control_agents(**table_kwargs):
    """Return the factories of the control agents, by label."""
    return {
        ADJUSTED: partial(SpeedyCategoricalControl, burn_in=0, **table_kwargs),
        **{
            f"Q-learning, ω = {omega}": partial(CategoricalQLearning, omega=omega, **table_kwargs)
            for omega in OMEGAS
        },
        UNADJUSTED: partial(SpeedyCategoricalControl, rule="unadjusted", burn_in=0, **table_kwargs),
    }


def run_experiment(agents, env, sweeps, seeds, jobs):
    """Return the runs of `compare`, with an added column of sweep counts."""
    n_pairs = env.observation_space.n * env.action_space.n
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*negative mass")
        runs = compare(agents, env, sweeps * n_pairs, seeds, checkpoints=50, n_jobs=jobs)
    return runs.assign(sweeps=runs["samples"] // n_pairs)


def detect_policy_changes(factory, env, sweeps, seed):
    """Return, for each sweep after the first, whether the greedy policy changes."""
    agent, changed, previous_policy = factory(env, seed=seed), [], None
    for _ in agent.learn_in_stages([agent.samples_per_sweep * (k + 1) for k in range(sweeps)]):
        policy = agent.q_values.argmax(axis=1)
        changed.append(not np.array_equal(policy, previous_policy))
        previous_policy = policy
    return np.array(changed[1:])


def describe_divergence(factory, env, sweeps):
    """Describe how an unstable agent's training ends. `compare` would stop it earlier."""
    try:
        with warnings.catch_warnings(action="ignore"):
            agent = factory(env, seed=0)
            agent.learn(sweeps * agent.samples_per_sweep)
    except DivergenceError as error:
        return str(error).partition(". ")[0]
    return f"the unadjusted rule ends with a negative mass of {agent.negative_mass:.2g}"


def stack_errors(runs, agent):
    """Return the two errors of `agent` in long format, so that each is plotted as one curve."""
    agent_runs = runs[runs["agent"] == agent]
    return pd.concat(
        agent_runs.assign(agent=label, error=agent_runs[name])
        for name, label in ERROR_LABELS.items()
    )


def plot_panels(path, *panels):
    """Save a figure of two `panels`, each (title, runs, measure), to `path`."""
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    for ax, (title, runs, measure) in zip(axes, panels, strict=True):
        plot_curves(runs, measure, x="sweeps", log=True, ax=ax).set_title(title)
        sns.move_legend(ax, "upper center", bbox_to_anchor=(0.5, -0.17), ncols=2)
    figure.savefig(path, dpi=100)
    plt.close(figure)


def plot_figures(output_directory, evaluation_runs, control_runs, grid_runs):
    """Save Figures 2, 3 and 5 in `output_directory`."""
    sns.set_theme(context="paper", style="whitegrid", font_scale=1.1)
    plot_panels(
        output_directory / "figure2.png",
        ("(a) SCPE on the lock", stack_errors(evaluation_runs, "SCPE (3.1)"), "error"),
        ("(b) SCPE against TD", evaluation_runs, "cramer_distance"),
    )
    stable_runs = control_runs[control_runs["agent"] != UNADJUSTED]
    plot_panels(
        output_directory / "figure3.png",
        ("(a) The unadjusted rule on the lock", stack_errors(control_runs, UNADJUSTED), "error"),
        ("(b) The adjusted rule against Q-learning", stable_runs, "cramer_distance"),
    )
    plot_panels(
        output_directory / "figure5.png",
        ("(a) Lock", control_runs, "mean_error"),
        ("(b) Grid", grid_runs, "mean_error"),
    )


def summarise_final_errors(experiments):
    """Return the mean and sd over seeds of each agent's errors at the last checkpoint."""
    final_rows = {
        name: runs.groupby(["agent", "seed"]).tail(1) for name, runs in experiments.items()
    }
    groups = pd.concat(final_rows, names=["experiment", None]).groupby(
        ["experiment", "agent"], sort=False
    )
    return groups[[*ERROR_LABELS, "negative_mass"]].agg(["mean", "std"])


def main(sweeps=5000, seeds=10, states=500, size=25, jobs=-1, output="results/paper"):
    """Run the experiments, write figures and curves to `output`, and return the final errors."""
    lock = gym.make("drl_envs:CombinationLock-v0", n_states=states)
    grid = gym.make("drl_envs:NoisyGrid-v0", size=size)
    lock_kwargs = {"n_atoms": 51, "v_min": -10, "v_max": 15, "initial": "random"}
    grid_kwargs = lock_kwargs | {"v_min": -10 * size, "v_max": 10 * size}
    evaluators = build_evaluation_agents(np.full(states, RIGHT), **lock_kwargs)
    lock_agents, grid_agents = (
        build_control_agents(**lock_kwargs),
        build_control_agents(**grid_kwargs),
    )
    # The unadjusted rule diverges on the grid, where the paper uses its scalar form instead.
    del grid_agents[UNADJUSTED]
    grid_agents[SCALAR] = partial(SpeedyQLearning, burn_in=0, initial="random")

    evaluation_runs = run_experiment(evaluators, lock, sweeps, seeds, jobs)
    control_runs = run_experiment(lock_agents, lock, sweeps, seeds, jobs)
    grid_runs = run_experiment(grid_agents, grid, sweeps, seeds, jobs)
    experiments = {"lock, evaluation": evaluation_runs, "lock": control_runs, "grid": grid_runs}
    errors = summarise_final_errors(experiments)
    print(errors.to_string(float_format="{:.3g}".format, na_rep="-"))

    for table_kwargs in (grid_kwargs, lock_kwargs):
        description = describe_divergence(
            build_control_agents(**table_kwargs)[UNADJUSTED], grid, sweeps
        )
        print(f"grid, atoms from {table_kwargs['v_min']} to {table_kwargs['v_max']}: {description}")
    for name, env, agents in (("lock", lock, lock_agents), ("grid", grid, grid_agents)):
        make_task = partial(delayed(detect_policy_changes), agents[ADJUSTED], env, sweeps)
        for seed, changed in enumerate(Parallel(jobs)(map(make_task, range(2)))):
            print(
                f"{name}, seed {seed}: the adjusted rule's policy changes in {changed.mean():.0%} "
                f"of the sweeps, last in sweep {np.flatnonzero(changed).max(initial=-1) + 2:,}"
            )

    (output_directory := Path(output)).mkdir(parents=True, exist_ok=True)
    pd.concat(experiments, names=["experiment"]).droplevel(1).to_csv(
        output_directory / "curves.csv"
    )
    plot_figures(output_directory, evaluation_runs, control_runs, grid_runs)
    print(f"Wrote curves.csv, figure2.png, figure3.png and figure5.png in {output_directory}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for flag in ("--sweeps", "--seeds", "--states", "--size", "--jobs"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--output", help="the output directory (default: results/paper)")
    main(**vars(parser.parse_args()))
