"""The frontier of mean and CVaR, and the best mean under a limit on CVaR."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from benchmarks.risk_models import build_machine
from drl_agents import CVaR, VaR, compute_frontier, evaluate, plot_frontier, plot_policy, solve
from tests.histories import (
    build_two_step_mdp,
    compute_policy_distribution,
    enumerate_policy_distributions,
)
from tests.models import build_random_mdp


@pytest.mark.parametrize("seed", range(6))
def test_frontier_and_constraint_match_brute_force(seed):
    mdp, gamma = build_random_mdp(seed, 3, 2, 2, integer=seed % 2 == 0), (1, 1, 0.9)[seed % 3]
    candidates = enumerate_policy_distributions(mdp, gamma, 3)
    means, risks = np.array([(each.mean(), each.cvar(0.3)) for each in candidates]).T
    frontier = compute_frontier(mdp, CVaR(0.3), 3, gamma=gamma)
    for weight in np.linspace(0, 1, 11):
        best = ((1 - weight) * frontier["mean"] + weight * frontier["risk"]).max()
        assert best == pytest.approx(((1 - weight) * means + weight * risks).max(), abs=0.01)
    for mean, risk, policy in frontier.itertuples(index=False):
        returns = compute_policy_distribution(policy, mdp, gamma, 3)
        assert (returns.mean(), returns.cvar(0.3)) == pytest.approx((mean, risk), abs=1e-9)
        assert not ((means > mean + 1e-7) & (risks > risk - 1e-9)).any()

    minimum = frontier["risk"].mean()
    policy = solve(mdp, gamma, constraint=(CVaR(0.3), minimum), horizon=3)
    returns = compute_policy_distribution(policy, mdp, gamma, 3)
    assert returns.cvar(0.3) >= minimum - 1e-9
    assert policy.value == pytest.approx(returns.mean(), abs=1e-9)
    assert policy.value >= frontier["mean"][frontier["risk"] >= minimum - 1e-9].max() - 1e-9
    assert means[risks >= minimum - 1e-9].max() <= policy.value + policy.gap + 1e-9


def test_machine_constraint_costs_less_than_a_sweep_of_alpha():
    policy = solve(build_machine(), constraint=(CVaR(0.05), -4405), horizon=24)
    returns = evaluate(build_machine(), policy).start
    assert returns.cvar(0.05) >= -4405
    assert returns.mean() == pytest.approx(policy.value)
    assert policy.value >= -2001


def test_frontier_needs_cvar():
    with pytest.raises(TypeError, match="objective must be CVaR"):
        compute_frontier(build_two_step_mdp(), VaR(0.5))


def test_plots_draw_every_point_and_row():
    frontier = compute_frontier(build_two_step_mdp(), CVaR(0.25))
    line = plot_frontier(frontier, Figure().subplots()).lines[0]
    assert line.get_xydata().tolist() == frontier[["risk", "mean"]].values.tolist()
    timed = solve(build_machine(), objective=CVaR(0.05), horizon=6)
    for policy, state, rows, label in (
        (timed, 2, timed.to_frame().query("state == 2"), "return so far"),
        (
            frontier["policy"].iloc[-1],
            None,
            frontier["policy"].iloc[-1].to_frame(),
            "return so far",
        ),
        (solve(build_machine(), horizon=6), None, range(24), "state"),
        (solve(build_two_step_mdp()), None, range(2), ""),
    ):
        ax = plot_policy(policy, state, Figure().subplots())
        assert (len(ax.collections[0].get_paths()), ax.get_ylabel()) == (len(rows), label)
    with pytest.raises(ValueError, match="state must be one of"):
        plot_policy(timed, 9, Figure().subplots())
