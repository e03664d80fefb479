"""Problems whose budgets can be enumerated, compared with all history-dependent policies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.peers.risk import solve_dense_cvar
from benchmarks.risk_models import build_weekly_inventory
from drl_agents import (
    CVaR,
    Entropic,
    EVaR,
    MeanCVaR,
    MeanVariance,
    ProbabilityAbove,
    VaR,
    evaluate,
    solve,
)
from drl_envs import FiniteMDP
from tests.histories import (
    build_two_step_mdp,
    compute_policy_distribution,
    enumerate_policy_distributions,
    replace_start,
)
from tests.models import build_random_mdp


def replace_rewards(mdp, rewards):
    pairs = np.arange(mdp.action_mask.size).repeat(np.diff(mdp.offsets))
    outcomes = mdp.probabilities, mdp.next_states, rewards, mdp.terminated
    start = mdp.initial_distribution
    return FiniteMDP(*mdp.action_mask.shape, pairs, *outcomes, initial_distribution=start, gamma=1)


@pytest.mark.parametrize("seed", range(60))
def test_solution_matches_best_history_dependent_policy(seed):
    rng = np.random.default_rng(seed)
    horizon = 3 if seed % 5 == 0 else None
    options = {"integer": seed % 2 == 0, "masked": seed % 3 == 0, "acyclic": not horizon}
    mdp = build_random_mdp(seed, 3, 2, 2, random_start=seed % 7 == 0 and not horizon, **options)
    gamma = rng.choice([1, 1, 0.9, 0.5, 0.1, 0])
    candidates = enumerate_policy_distributions(mdp, gamma, horizon)
    # An integer threshold can equal a return, which is exact only for a dyadic discount.
    threshold = rng.integers(-2, 4) + (0 if gamma in (0, 0.5, 1) else 0.00123)
    for objective in (
        CVaR(rng.choice([0.05, 0.25, 0.6, 1])),
        VaR(rng.choice([0.05, 0.25, 0.6, 1])),
        MeanVariance(rng.choice([0, 0.01, 0.3, 5])),
        ProbabilityAbove(threshold),
        MeanCVaR(rng.choice([0.05, 0.25, 0.6]), rng.choice([0.1, 0.5, 0.9])),
        Entropic(rng.choice([1e-9, 0.1, 1, 30])),
    ):
        scores = np.array([objective(candidate) for candidate in candidates])
        policy = solve(mdp, gamma, objective=objective, horizon=horizon)
        returns = compute_policy_distribution(policy, mdp, gamma, horizon)
        assert policy.gap == 0
        assert policy.value == pytest.approx(scores.max(), abs=1e-9)
        assert objective(returns) == pytest.approx(scores.max(), abs=1e-9)
        # The best mean at a given VaR is a knapsack problem, which solve does not guarantee.
        if not isinstance(objective, VaR | Entropic):
            tied = np.flatnonzero(scores > scores.max() - 1e-11)
            assert returns.mean() == pytest.approx(
                max(candidates[i].mean() for i in tied), abs=1e-8
            )


@pytest.mark.parametrize("seed", range(12))
def test_evar_matches_best_history_dependent_policy(seed):
    horizon, gamma = (3 if seed % 3 == 0 else None), (1, 0.9)[seed % 2]
    mdp = build_random_mdp(seed, 3, 2, 2, acyclic=not horizon)
    objective = EVaR((0.01, 0.3, 0.6, 0.9)[seed % 4])
    optimum = max(map(objective, enumerate_policy_distributions(mdp, gamma, horizon)))
    policy = solve(mdp, gamma, objective=objective, horizon=horizon)
    attained = objective(compute_policy_distribution(policy, mdp, gamma, horizon))
    assert (policy.value, attained) == pytest.approx((optimum, optimum), abs=1e-6)
    assert optimum <= policy.value + policy.gap + 1e-9


@pytest.mark.parametrize("seed", range(8))
def test_every_initial_state_gets_its_own_optimum(seed):
    gamma, options = (1, 0.9)[seed % 2], {"integer": seed % 4 == 0}
    mdp = build_random_mdp(seed, 3, 2, 2, **options)
    for objective in CVaR(0.3), VaR(0.3), MeanVariance(0.5), ProbabilityAbove(0.1), EVaR(0.5):
        policy = solve(mdp, gamma, objective=objective, horizon=2)
        for state in 1, 2:
            restarted = replace_start(mdp, np.arange(3) == state)
            optimum = max(map(objective, enumerate_policy_distributions(restarted, gamma, 2)))
            attained = objective(compute_policy_distribution(policy, restarted, gamma, 2))
            assert attained == pytest.approx(optimum, abs=1e-5)


@pytest.mark.parametrize("objective", [None, CVaR(0.3), VaR(0.3), MeanVariance(0.5), Entropic(1)])
@pytest.mark.parametrize("gamma", [1, 0.5])
def test_terminal_values_equal_one_more_deterministic_step(objective, gamma):
    outcomes = [
        [[(0.3, 1, 1, False), (0.7, 2, 0, False)], [(0.9, 1, -1, False), (0.1, 0, 3, True)]]
    ]
    values = [0, 5.5, -2]
    mdp = FiniteMDP.from_outcomes(outcomes + [[[(1, 0, value, True)]] * 2 for value in values[1:]])
    policy = solve(mdp, gamma, objective=objective, horizon=1, terminal_values=values)
    score = objective or (lambda returns: returns.mean())
    assert policy.value == pytest.approx(
        max(map(score, enumerate_policy_distributions(mdp, gamma)))
    )
    assert score(evaluate(mdp, policy).start) == pytest.approx(policy.value)


@pytest.mark.parametrize("seed", range(2))
def test_mixed_sign_cycles_match_long_horizon(seed):
    """Each step terminates with probability 1/2, so truncation at 45 steps is negligible."""
    rng = np.random.default_rng(seed)
    outcomes = [
        [
            [
                (0.25, rng.integers(3), rng.integers(-2, 3), terminated)
                for terminated in (False, False, True, True)
            ]
            for _ in range(2)
        ]
        for _ in range(3)
    ]
    mdp = FiniteMDP.from_outcomes(outcomes, gamma=1)
    for objective in CVaR(0.1), VaR(0.31), MeanVariance(0.5), ProbabilityAbove(2), Entropic(0.05):
        policy = solve(mdp, objective=objective)
        assert policy.gap == 0
        assert policy.value == pytest.approx(
            solve(mdp, objective=objective, horizon=45).value, abs=1e-9
        )
        assert policy.value == pytest.approx(objective(evaluate(mdp, policy).start), abs=1e-7)


@settings(max_examples=5)
@given(st.integers(0, 10**6), st.sampled_from([1e-30, 0.01, 1 / 3, 0.5, np.pi, 1e12]))
def test_value_scales_with_rewards(seed, scale):
    mdp = build_random_mdp(seed, 6, 2, 3, integer=True, acyclic=True, gamma=1)
    scaled = replace_rewards(mdp, mdp.rewards * scale)
    for objective, scaled_objective, unit in (
        (CVaR(0.2), CVaR(0.2), scale),
        (VaR(0.2), VaR(0.2), scale),
        (MeanVariance(0.5), MeanVariance(0.5 / scale), scale),
        (ProbabilityAbove(3), ProbabilityAbove(3 * scale), 1),
    ):
        policy = solve(scaled, objective=scaled_objective)
        assert policy.gap == 0
        assert policy.value / unit == pytest.approx(solve(mdp, objective=objective).value, abs=1e-8)


@pytest.mark.parametrize("objective", [CVaR(0.25), MeanVariance(0.2), VaR(0.1)])
def test_large_reward_offset_only_shifts_value(objective):
    mdp = build_two_step_mdp()
    shifted = solve(replace_rewards(mdp, mdp.rewards + 1e8), objective=objective)
    assert shifted.value - 2e8 == pytest.approx(solve(mdp, objective=objective).value, abs=1e-6)


def test_fine_lattice_with_cycles_is_exact():
    mdp = FiniteMDP.from_env("CliffWalkingSlippery-v1")
    decimal_mdp = replace_rewards(mdp, np.where(mdp.rewards == -1, -0.03, -2.99))
    integer_mdp = replace_rewards(mdp, np.where(mdp.rewards == -1, -3.0, -299))
    policy = solve(decimal_mdp, objective=ProbabilityAbove(-1.5))
    assert policy.gap == 0
    assert policy.value == pytest.approx(solve(integer_mdp, objective=ProbabilityAbove(-150)).value)


@pytest.mark.parametrize(
    ("z", "probability"), [(-1e300, 1), (-1, 1), (9.5, 7 / 16), (10, 0), (1e300, 0)]
)
def test_threshold_at_or_outside_return_range(z, probability):
    policy = solve(build_two_step_mdp(), objective=ProbabilityAbove(z))
    assert policy.value == probability
    assert evaluate(build_two_step_mdp(), policy).start.mean() == 6.5


@pytest.mark.parametrize("gamma", [1, 0.9])
def test_var_ties_are_broken_by_mean(gamma):
    constant = [(1, 0, 5, True)]
    low_risk = [(0.05, 0, 4, True), (0.45, 0, 5, True), (0.5, 0, 15, True)]
    high_risk = [(0.5, 0, 0, True), (0.5, 0, 22, True)]
    policy = solve(
        FiniteMDP.from_outcomes([[constant, low_risk, high_risk]]), gamma, objective=VaR(0.1)
    )
    assert (policy.value, policy.predict(0)[0]) == (5, 1)


def build_optimal_stopping_mdp(step_reward):
    """Action 0 continues with `step_reward`; action 1 terminates with -10 or 4, equally likely."""
    return FiniteMDP.from_outcomes(
        [[[(1, 0, step_reward, False)], [(0.5, 0, -10, True), (0.5, 0, 4, True)]]]
    )


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_risky_action_is_not_postponed_indefinitely(gamma):
    policy = solve(build_optimal_stopping_mdp(0), gamma, objective=ProbabilityAbove(0))
    assert (policy.value, policy.predict(0)[0]) == (0.5, 1)


def test_return_of_non_terminating_policy_is_considered():
    policy = solve(build_optimal_stopping_mdp(0.1), 0.5, objective=VaR(0.25))
    assert policy.value == pytest.approx(0.2)
    assert policy.predict(0)[0] == 0


def test_zero_reward_cycle_can_be_traversed_to_an_exit():
    zero_reward_step = [(1, 0, 0, False)]
    outcomes = [
        [[(1, 1, 0, False)]] * 2,
        [zero_reward_step, [(0.5, 0, -10, True), (0.5, 0, 4, True)]],
    ]
    mdp = FiniteMDP.from_outcomes(outcomes, gamma=1)
    assert solve(mdp, objective=CVaR(0.5)).value == 0
    policy = solve(mdp, objective=ProbabilityAbove(1))
    assert policy.value == 1 - evaluate(mdp, policy).start.cdf(1) == 0.5


def test_unbounded_return_raises_if_objective_needs_a_bound():
    with pytest.raises(ValueError, match="has no tail bound at gamma=1"):
        solve(FiniteMDP.from_env("NoisyGrid-v0"), 1, objective=CVaR(0.25))
    geometric_mdp = FiniteMDP.from_outcomes([[[(0.5, 0, 1, False), (0.5, 0, 0, True)]]], gamma=1)
    with pytest.raises(ValueError, match="maximum return, which is unbounded"):
        solve(geometric_mdp, objective=VaR(1))
    assert solve(geometric_mdp, objective=VaR(0.9)).value == 3


def test_infinite_entropic_risk_raises():
    mdp = FiniteMDP.from_outcomes([[[(0.5, 0, -1, False), (0.5, 0, 0, True)]]], gamma=1)
    expected = np.log(2 - np.exp(0.5)) / 0.5
    assert solve(mdp, objective=Entropic(0.5)).value == pytest.approx(expected)
    with pytest.raises(ValueError, match="no policy has a finite entropic risk"):
        solve(mdp, objective=Entropic(1))


def test_evar_of_a_long_geometric_loss_matches_its_closed_form():
    """The best β is close to that at which the risk becomes infinite."""
    mdp = FiniteMDP.from_outcomes([[[(0.95, 0, -1, False), (0.05, 0, 0, True)]]], gamma=1)
    betas = -np.log(0.95) * np.linspace(0, 1, 10**5)[1:-1]
    expected = (np.log(0.1 * (1 - 0.95 * np.exp(betas)) / 0.05) / betas).max()
    assert solve(mdp, objective=EVaR(0.1)).value == pytest.approx(expected, rel=1e-6)


def test_afterstates_give_the_dense_table_optimum():
    mdp = build_weekly_inventory()
    policy = solve(mdp, objective=CVaR(0.05), horizon=4)
    assert policy.gap == 0
    assert policy.value == pytest.approx(solve_dense_cvar(mdp, 0.05, np.arange(-800.0, 1), 4))
    assert evaluate(mdp, policy).start.cvar(0.05) == pytest.approx(policy.value)
