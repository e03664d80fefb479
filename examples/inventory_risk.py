"""The trade-off between mean profit and risk on Inventory: its frontier, and one of its policies.

python examples/inventory_risk.py --output inventory_risk.png
"""

import argparse

import gymnasium as gym
import seaborn as sns
from matplotlib.figure import Figure

from drl_agents import CVaR, compute_frontier, evaluate, plot_frontier, plot_policy, solve

RISK = CVaR(0.25)
OTHER_ALPHAS = (0.75, 0.5, 0.35)


def main(output="inventory_risk.png", periods=8):
    """Plot the trade-off to `output`, and return the frontier."""
    env = gym.make("drl_envs:Inventory-v0", periods=periods)
    frontier = compute_frontier(env, RISK)
    print(frontier[["mean", "risk"]].round(3).to_string(index=False))
    with sns.axes_style("whitegrid"):
        figure = Figure(figsize=(13, 4), layout="constrained")
        frontier_axes, cdf_axes, policy_axes = figure.subplots(1, 3)

    plot_frontier(frontier, frontier_axes).set_title("The frontier, and policies for other tails")
    for alpha in OTHER_ALPHAS:
        profit = evaluate(env, solve(env, objective=CVaR(alpha))).start
        point = RISK(profit), profit.mean()
        frontier_axes.plot(*point, "x", color="C1")
        frontier_axes.annotate(f"CVaR {alpha:.0%}", point, (4, -12), textcoords="offset points")

    for index, colour in (0, "0.35"), (len(frontier) // 2, "C2"), (-1, "C0"):
        mean, risk, policy = frontier.iloc[index]
        profit, label = evaluate(env, policy).start, f"mean {mean:.1f}, CVaR {risk:.1f}"
        sns.ecdfplot(
            x=profit.atoms, weights=profit.probabilities, color=colour, label=label, ax=cdf_axes
        )
    cdf_axes.set(title="Risk aversion shortens both tails", xlim=(-20, 55))
    cdf_axes.set(xlabel="profit", ylabel="cumulative probability")
    cdf_axes.legend(loc="lower right", fontsize=8)

    # A state is a period and a stock level. Show those of the middle period.
    table, level_count = policy.to_frame(), env.observation_space.n // periods
    table = table[table["state"] // level_count == periods // 2]
    plot_policy(table.assign(state=table["state"] % level_count), ax=policy_axes)
    policy_axes.set(title=f"The best CVaR's order in period {periods // 2}", xlabel="stock")
    figure.savefig(output, dpi=100)
    return frontier


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="inventory_risk.png", help="the path of the plot")
    parser.add_argument("--periods", type=int, default=8, help="the episode length")
    main(**vars(parser.parse_args()))
