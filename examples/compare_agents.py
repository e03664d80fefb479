"""Speedy policy evaluation (SCPE) against categorical TD on the 500-state combination lock."""

import argparse
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns

from drl_agents import SCPE, CategoricalTD, compare, plot_curves, summarise

RIGHT = 1


def main(states=500, sweeps=5000, seeds=4, jobs=-1, output="compare_agents.png"):
    """Plot the learning curves to `output`, and return each agent's final errors."""
    # The support and the random initial tables are the paper's.
    support = {"n_atoms": 51, "v_min": -10, "v_max": 15}
    agent_kwargs = {"policy": np.full(states, RIGHT), "initial": "random", **support}
    agents = {
        "SCPE": partial(SCPE, **agent_kwargs),
        "SCPE, plain mean": partial(SCPE, burn_in=0, **agent_kwargs),
        **{
            f"TD, ω = {omega}": partial(CategoricalTD, omega=omega, **agent_kwargs)
            for omega in (0.55, 0.8, 1)
        },
    }
    runs = compare(
        agents,
        "drl_envs:CombinationLock-v0",
        total_timesteps=sweeps * 2 * states,
        seeds=seeds,
        env_kwargs={"n_states": states},
        n_jobs=jobs,
    )
    errors = summarise(runs)[["cramer_distance", "mean_error", "seconds"]]
    print(f"Maximum errors over all pairs after {sweeps:,} sweeps, as means of {seeds} seeds")
    print(errors.to_string(float_format="{:.3g}".format))

    sns.set_theme(style="whitegrid")
    figure, (distance_axes, mean_axes) = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
    plot_curves(runs, "cramer_distance", ax=distance_axes).get_legend().remove()
    plot_curves(runs, "mean_error", ax=mean_axes)
    sns.move_legend(mean_axes, "center left", bbox_to_anchor=(1, 0.5))
    figure.suptitle(f'The lock with {states} states, under the policy "right"')
    figure.savefig(output)
    plt.close(figure)
    print(f"Wrote {output}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for flag in ("--states", "--sweeps", "--seeds", "--jobs"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--output", help="the path of the plot")
    main(**vars(parser.parse_args()))
