"""Four ways to act on risk from samples of Inventory, against the exact optimum.

python examples/learn_risk.py --output learn_risk.png
"""

import argparse

import gymnasium as gym
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from drl_agents import CategoricalQLearning, CVaR, evaluate, plot_distributions, solve

RISK = CVaR(0.25)


def iterate_policies(env, seed, sweep_counts):
    """Yield each number of sweeps with the four policies, by name, that it gives."""
    neutral = CategoricalQLearning(env, seed=seed)
    averse = CategoricalQLearning(env, objective=RISK, seed=seed)
    states = np.arange(env.observation_space.n)
    for sweep_count, new_sweeps in zip(sweep_counts, np.diff(sweep_counts, prepend=0), strict=True):
        for agent in neutral, averse:
            agent.learn(new_sweeps * agent.samples_per_sweep)
        policies = {
            "learned for the objective": averse.risk_policy(),
            "learned for the mean, with a budget": neutral.risk_policy(RISK),
            # Without the state of an episode, `predict` ranks each state's actions by their risk.
            "ranked by risk at each step": neutral.predict(states, objective=RISK)[0],
            "learned for the mean": neutral.predict(states)[0],
        }
        yield sweep_count, policies


def main(output="learn_risk.png", sweeps=10_000, seeds=5):
    """Plot the policies' true CVaR to `output`, and return it as a table."""
    env = gym.make("drl_envs:Inventory-v0")
    sweep_counts = np.geomspace(sweeps / 30, sweeps, 4).round().astype(int)
    rows, returns = [], {}
    for seed in range(seeds):
        for sweep_count, policies in iterate_policies(env, seed, sweep_counts):
            returns = {name: evaluate(env, policy).start for name, policy in policies.items()}
            rows += [(name, sweep_count, RISK(profit)) for name, profit in returns.items()]
    table = pd.DataFrame(rows, columns=["policy", "sweeps", "CVaR 25%"])
    print(table.pivot_table("CVaR 25%", "policy", "sweeps", "median").round(2))

    optimum = solve(env, objective=RISK)
    colours = dict(zip(returns, sns.color_palette("colorblind"), strict=False))
    with sns.axes_style("whitegrid"):
        figure = Figure(figsize=(12, 4), layout="constrained")
        curve_axes, cdf_axes = figure.subplots(1, 2)
    style = {"hue": "policy", "palette": colours, "estimator": "median", "errorbar": ("pi", 100)}
    sns.lineplot(table, x="sweeps", y="CVaR 25%", marker="o", legend=False, ax=curve_axes, **style)
    curve_axes.axhline(optimum.value, color="0.35", linestyle="--")
    curve_axes.set(xscale="log", title=f"True CVaR; the optimum is {optimum.value:.2f}")
    reference = evaluate(env, optimum).start
    plot_distributions(returns, reference, cumulative=True, colours=colours, ax=cdf_axes)
    cdf_axes.set(title="Profit after training", xlabel="profit", xlim=(-10, 65))
    cdf_axes.get_legend().set_loc("lower right")
    cdf_axes.get_legend().get_texts()[0].set_text("optimum")
    figure.savefig(output, dpi=100)
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="learn_risk.png", help="the path of the plot")
    parser.add_argument("--sweeps", type=int, default=10_000, help="the sweeps of each agent")
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds")
    main(**vars(parser.parse_args()))
