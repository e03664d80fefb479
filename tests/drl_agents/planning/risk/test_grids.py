"""Problems with too many budgets to enumerate: the gap is a valid bound, and it is narrow."""

import numpy as np
import pytest

from benchmarks.risk_models import build_safe_or_risky, simulate_returns
from drl_agents import CVaR, MeanCVaR, MeanVariance, ProbabilityAbove, VaR, evaluate, solve
from drl_agents.planning.risk import budgets, scoring, search
from drl_agents.planning.risk.problem import RiskProblem
from drl_agents.planning.risk.table import Table
from drl_envs import FiniteMDP
from tests.histories import compute_policy_distribution, enumerate_policy_distributions
from tests.models import build_random_mdp

OBJECTIVES = CVaR(0.25), VaR(0.25), MeanVariance(0.5), ProbabilityAbove(1), MeanCVaR(0.1, 0.5)


@pytest.fixture
def coarse_grids(monkeypatch):
    """Disable the exact solvers, and limit the grids enough that the gaps are wide."""
    monkeypatch.setattr(search, "solve_exactly", lambda *_, **__: None)
    monkeypatch.setattr(budgets, "MAX_SIZE", 200)


@pytest.mark.usefixtures("coarse_grids")
@pytest.mark.filterwarnings("ignore:the policy for")
@pytest.mark.parametrize("seed", range(16))
def test_gap_bounds_distance_to_brute_force_optimum(seed):
    horizon, gamma = (3 if seed % 3 == 0 else None), (1, 0.9, 0.5, 1)[seed % 4]
    options = {"acyclic": not horizon, "masked": seed % 5 == 0, "random_start": seed % 6 == 1}
    mdp = build_random_mdp(seed, 3, 2, 2, **options)
    candidates = enumerate_policy_distributions(mdp, gamma, horizon)
    for objective in OBJECTIVES:
        policy = solve(mdp, gamma, objective=objective, horizon=horizon)
        attained = objective(compute_policy_distribution(policy, mdp, gamma, horizon))
        assert max(map(objective, candidates)) <= attained + policy.gap + 1e-9
        assert policy.value == pytest.approx(attained, abs=1e-9)


@pytest.mark.filterwarnings("ignore:the policy for")
@pytest.mark.parametrize("max_size", [100, 2**23], ids=["wide_gap", "narrow_gap"])
@pytest.mark.parametrize("objective", [CVaR(0.25), VaR(0.25), ProbabilityAbove(1)], ids=str)
def test_value_from_merged_particles_is_the_policy_score(objective, max_size, monkeypatch):
    monkeypatch.setattr(search, "solve_exactly", lambda *_, **__: None)
    monkeypatch.setattr(budgets, "MAX_SIZE", max_size)
    monkeypatch.setattr(scoring, "SCORE_WORK", 2**13)
    mdp = build_random_mdp(6, 3, 2, 3, gamma=0.9)
    policy = solve(mdp, objective=objective, horizon=7)
    returns = compute_policy_distribution(policy, mdp, 0.9, 7)
    tolerance = min(policy.gap, 0.005 * (1 if objective == ProbabilityAbove(1) else returns.std()))
    assert policy.value == pytest.approx(objective(returns), abs=tolerance)


@pytest.mark.parametrize("seed", range(4))
def test_narrow_windows_bound_policy_and_optimum(seed):
    """Most budgets leave the windows, so the bounds rest on the padding."""
    horizon, gamma = [(4, 1), (4, 0.5), (None, 1), (3, 0.9)][seed % 4]
    options = {
        "integer": not horizon,
        "random_start": seed % 3 == 0,
        "termination_probability": 0.5,
    }
    mdp = build_random_mdp(seed + 4, 3, 2, 3, **options)
    problem = RiskProblem(mdp, gamma, horizon, None)
    for objective in OBJECTIVES:
        optimum = solve(mdp, gamma, objective=objective, horizon=horizon, tol=0).value
        criterion = search.build_criterion(problem, objective)
        plan = Table(problem, criterion, problem.spread / 7, 0.7, 1e9).find_plan()
        score = objective(scoring.compute_returns(problem, plan.rules).distribution)
        assert plan.lower - 1e-9 <= score <= optimum + 1e-9 <= plan.upper + 2e-9


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_discounted_policy_attains_its_value_with_small_gap(objective, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_EPISODES", 2**14)
    mdp = build_random_mdp(1, 8, 3, gamma=0.9)
    policy, mean_optimal = solve(mdp, objective=objective), evaluate(mdp, solve(mdp)).start
    unit = 1 if isinstance(objective, ProbabilityAbove) else mean_optimal.std()
    assert 0 < policy.gap <= (0.04 if isinstance(objective, VaR) else 0.01) * unit
    assert policy.value > objective(mean_optimal)
    assert objective(simulate_returns(mdp, policy, 30_000, 45)) == pytest.approx(
        policy.value, abs=0.04 * unit
    )


def test_tol_bounds_the_gap_and_evaluate_agrees():
    mdp = build_random_mdp(1, 8, 3, gamma=0.9)
    default, finer = (solve(mdp, objective=CVaR(0.25), tol=tol) for tol in (None, 5e-3))
    assert finer.gap <= 5e-3
    assert abs(finer.value - default.value) <= default.gap + finer.gap
    returns = evaluate(mdp, finer).start
    assert returns.cvar_bounds(0.25)[0] <= finer.value <= returns.cvar_bounds(0.25)[1]
    assert returns.cvar(0.25) == pytest.approx(finer.value, abs=2e-3)


@pytest.mark.usefixtures("coarse_grids")
@pytest.mark.parametrize("objective", [CVaR(0.05), VaR(0.05)])
def test_open_gap_warns_and_keeps_the_guaranteed_return(objective, monkeypatch):
    monkeypatch.setattr(budgets, "MIN_BUDGET_COUNT", 12)
    monkeypatch.setattr(scoring, "MAX_EPISODES", 1000)
    mdp = build_safe_or_risky(10, gamma=0.9)
    with pytest.warns(UserWarning, match="best found within the size limit"):
        policy = solve(mdp, objective=objective)
    assert policy.value == pytest.approx(10, abs=1e-9)
    assert objective(simulate_returns(mdp, policy, 200, 250)) >= 10 - 1e-9


@pytest.mark.parametrize("objective", [CVaR(0.05), VaR(0.05)])
def test_guaranteed_return_is_proven_near_optimal_from_every_state(objective):
    mdp = build_safe_or_risky(10, gamma=0.9)
    policy = solve(mdp, objective=objective)
    assert policy.value == pytest.approx(10, abs=1e-9)
    assert not policy.get_action(np.arange(10)).any()


@pytest.mark.usefixtures("coarse_grids")
def test_tol_over_size_limit_raises():
    mdp = build_random_mdp(1, 8, 3, gamma=0.9)
    with pytest.raises(ValueError, match=r"tol=1e-12 exceeds the size limit; use tol >= \d"):
        solve(mdp, objective=CVaR(0.25), tol=1e-12)
    with pytest.raises(ValueError, match="tol=0 requires an exact solution"):
        solve(mdp, objective=MeanVariance(0.5), tol=0)


def test_undiscounted_cycles_with_irrational_rewards_match_long_horizon():
    rewards = np.random.default_rng(0).normal(size=(2, 2, 3))
    mdp = FiniteMDP.from_outcomes(
        [
            [[(0.3, 0, a, False), (0.3, 1, b, False), (0.4, 0, c, True)] for a, b, c in row]
            for row in rewards
        ],
        gamma=1,
    )
    policy, timed = (solve(mdp, objective=CVaR(0.25), horizon=each) for each in (None, 30))
    assert 0 < policy.gap < 0.02
    assert abs(policy.value - timed.value) <= policy.gap + timed.gap
    assert "step" not in policy.to_frame()


@pytest.mark.filterwarnings("ignore:the policy for")
def test_unbounded_returns_over_the_size_limit_get_a_policy(monkeypatch):
    """No spacing brings a VaR table under the limit, since its margins count nodes."""
    monkeypatch.setattr(budgets, "MAX_SIZE", 1)
    monkeypatch.setattr(scoring, "MAX_EPISODES", 2**12)
    outcomes = [(0.3, 0, np.pi, False), (0.3, 0, -np.e, False), (0.4, 0, 0, True)]
    policy = solve(FiniteMDP.from_outcomes([[outcomes]], gamma=1), objective=VaR(0.5))
    assert abs(policy.value) <= policy.gap
