import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import drl_agents as drl
from tests.labelled_models import build_labelled_machine

SPECIAL_LABELS = ["_hidden", r"$\nonsense{$", "a $5 b $6"]
DISTRIBUTION = drl.ReturnDistribution([0, 1, 10], [0.1, 0.4, 0.5])


@pytest.fixture
def ax():
    return Figure().subplots()


def get_legend_labels(ax):
    ax.figure.draw_without_rendering()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def build_runs(curves, **columns):
    """Build a `compare` build_runs from {agent: [one error curve per seed]}."""
    rows = [
        {"agent": agent, "seed": seed, "timesteps": step + 1, "mean_error": error, **columns}
        for agent, seeds in curves.items()
        for seed, curve in enumerate(seeds)
        for step, error in enumerate(curve)
    ]
    return pd.DataFrame(rows)


def test_curves_are_arithmetic_means_within_bands(ax):
    ax.set_yscale("log")
    assert drl.plot_curves(build_runs({"A": [[1, 2], [100, 4], [1, 3]]}), ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [34, 3])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert 1 <= band.min() < 3
    assert 34 < band.max() <= 100
    assert ax.get_yscale() == "log"


def test_legend_labels_are_verbatim(ax):
    drl.plot_curves(build_runs({name: [[2, 1]] for name in SPECIAL_LABELS}), ax=ax)
    assert get_legend_labels(ax) == SPECIAL_LABELS
    drl.plot_distributions(dict.fromkeys(SPECIAL_LABELS, DISTRIBUTION), DISTRIBUTION, ax=ax)
    assert get_legend_labels(ax) == ["truth", *SPECIAL_LABELS]


def test_log_axis_is_limited_for_diverged_and_near_zero_curves(ax):
    diverged_runs = build_runs({"unstable": [[1e90, 1e130]]}, diverged=True, negative_mass=1e50)
    stable_runs = build_runs(
        {"exact": [[0, 1e-16]], "usual": [[2, 1]]}, diverged=False, negative_mass=0
    )
    drl.plot_curves(pd.concat([diverged_runs, stable_runs]), "mean_error", ax=ax)
    assert get_legend_labels(ax) == ["unstable (1 of 1 diverged)", "exact", "usual"]
    assert ax.get_ylim() == (0, 2000)


def test_point_with_an_infinite_value_is_omitted(ax):
    drl.plot_curves(build_runs({"A": [[np.inf, 2], [1, 4]]}), ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[2, 3]]


@pytest.mark.parametrize(("measure", "message"), [("loss", "no column"), ("regret", "not defined")])
def test_missing_or_undefined_measure_raises(ax, measure, message):
    with pytest.raises(ValueError, match=message):
        drl.plot_curves(build_runs({"A": [[1]]}, regret=np.nan), measure, ax=ax)


def test_cdf_and_risk_markers_match_the_distribution(ax):
    assert drl.plot_distributions(DISTRIBUTION, alpha=0.2, ax=ax) is ax
    cdf, var, cvar = ax.lines
    np.testing.assert_allclose(cdf.get_ydata(), DISTRIBUTION.cdf(cdf.get_xdata()))
    assert (var.get_xdata()[0], cvar.get_xdata()[0]) == (1, 0.5)


def test_histogram_heights_equal_the_probabilities(ax):
    drl.plot_distributions(DISTRIBUTION, cumulative=False, ax=ax)
    outline = ax.collections[0].get_paths()[0]
    for value, mass in zip(DISTRIBUTION.atoms, DISTRIBUTION.probabilities, strict=True):
        points = [(value, mass - 0.01), (value, mass + 0.01)]
        assert outline.contains_points(points).tolist() == [True, False]


def test_maps_show_cell_values_and_mask_terminal_cells(ax):
    solution = drl.solve("FrozenLake-v1")
    result, non_terminal = (
        drl.evaluate("FrozenLake-v1", solution, horizon=np.inf),
        np.ones(16, dtype=bool),
    )
    non_terminal[[5, 7, 11, 12, 15]] = False
    risks = [result.distribution(state).cvar(0.5) for state in range(16)]
    for draw, expected in (
        (
            lambda ax: drl.plot_value_map(solution, "FrozenLake-v1", ax=ax),
            solution.q_values.max(axis=1),
        ),
        (
            lambda ax: drl.plot_value_map(result, "FrozenLake-v1", ax=ax),
            solution.q_values.max(axis=1),
        ),
        (lambda ax: drl.plot_risk_map(result, "FrozenLake-v1", drl.CVaR(0.5), ax=ax), risks),
    ):
        cells = draw(Figure().subplots()).collections[0].get_array().filled(np.nan).ravel()
        np.testing.assert_allclose(cells, np.where(non_terminal, expected, np.nan))


def test_maps_mask_unvisited_cells(ax):
    agent = drl.CategoricalQLearning("FrozenLake8x8-v1", seed=0).learn(100)
    with pytest.warns(drl.ConvergenceWarning):
        cells = drl.plot_risk_map(agent, "FrozenLake8x8-v1", ax=ax).collections[0].get_array()
    np.testing.assert_array_equal(~cells.mask.ravel(), agent.visits.any(axis=1))


@pytest.mark.parametrize(
    ("env_id", "right", "down"),
    [("FrozenLake-v1", 2, 1), ("CliffWalkingSlippery-v1", 1, 2), ("NoisyGrid-v0", 3, 1)],
)
def test_arrows_match_the_transition_directions(env_id, right, down):
    env = gym.make(env_id)
    for action, direction in ((right, (1, 0)), (down, (0, 1))):
        policy = np.full(env.observation_space.n, action)
        ax = drl.plot_policy_map(policy, env, ax=Figure().subplots())
        arrows = ax.collections[-1]
        assert set(zip(np.sign(arrows.U), np.sign(arrows.V), strict=True)) == {direction}
        assert ax.yaxis_inverted()


def test_maps_reject_an_env_that_is_not_a_grid_world(ax):
    with pytest.raises(ValueError, match="grid world"):
        drl.plot_value_map(drl.solve("Inventory-v0"), "Inventory-v0", ax=ax)


def test_value_map_rejects_a_policy_with_memory(ax):
    with pytest.raises(TypeError, match="a result of evaluate"):
        drl.plot_value_map(drl.solve("FrozenLake-v1", horizon=5), "FrozenLake-v1", ax=ax)


def test_cost_model_is_plotted_in_costs_and_labels():
    mdp = build_labelled_machine()
    evaluation = drl.evaluate(mdp, policy := drl.solve(mdp, horizon=8))
    ax = drl.plot_distributions({"best": evaluation}, alpha=0.05, ax=Figure().subplots())
    markers = [line.get_xdata()[0] for line in ax.lines[1:]]
    expected = [-evaluation.start.value_at_risk(0.05), -evaluation.start.cvar(0.05)]
    assert (ax.get_xlabel(), markers) == ("cost", pytest.approx(expected))
    ax = drl.plot_policy(policy, ax=Figure().subplots())
    assert [text for each in ax.get_yticklabels() if (text := each.get_text())] == mdp.state_labels
    assert [each.get_text() for each in ax.get_legend().get_texts()] == ["run", "repair"]
    frontier = drl.compute_frontier(mdp, drl.CVaR(0.05), horizon=2)
    assert drl.plot_frontier(frontier, Figure().subplots()).lines[0].get_xydata().min() > 0
    ax = drl.plot_policy(
        drl.solve(mdp, objective=drl.CVaR(0.05), horizon=8), "good", Figure().subplots()
    )
    assert (ax.get_title(), ax.get_ylabel()) == ("state good", "cost so far")
