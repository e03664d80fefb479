import math

import numpy as np
import pytest
from scipy import stats

from drl_agents import ReturnDistribution
from drl_agents.planning.chain import NoFiniteReturn
from drl_agents.planning.evaluation.evaluate import evaluate
from drl_agents.planning.models import resolve_mdp
from drl_agents.planning.monte_carlo import monte_carlo
from drl_agents.planning.values import solve_mean
from drl_envs import FiniteMDP
from tests import brute_force
from tests.models import build_random_policy, build_single_state_mdp

LEVELS = (0.001, 0.05, 0.25, 0.5, 0.9, 1)


def evaluate_optimal_policy(env, gamma, **options):
    mdp = resolve_mdp(env)
    return evaluate(mdp, solve_mean(mdp, gamma), gamma, **options)


def is_within_bounds(bounds, value, tolerance=0):
    return bounds[0] - tolerance <= value <= bounds[1] + tolerance


@pytest.mark.parametrize(
    ("env", "gamma", "mean", "sd", "cvar_5", "cvar_25", "digits"),
    [
        ("CliffWalkingSlippery-v1", 0.99, -46.352672, 11.732048, -72.498, -62.112, 3),
        ("CliffWalkingSlippery-v1", 1, -64.709176, 24.460200, -129.98062, -98.30430, 5),
        ("FrozenLake8x8-v1", 0.99, 0.414640, 0.216233, 0, 0.1085, 4),
        ("CombinationLock-v0", 0.999, 5.189838, 0, 5.189838, 5.189838, 6),
    ],
)
def test_risk_measures_match_known_values(env, gamma, mean, sd, cvar_5, cvar_25, digits):
    result = evaluate_optimal_policy(env, gamma)
    start = result.start
    assert (start.mean(), start.std()) == pytest.approx((mean, sd), abs=1e-6)
    for alpha, cvar in ((0.05, cvar_5), (0.25, cvar_25)):
        assert is_within_bounds(start.cvar_bounds(alpha), cvar, 0.5 * 10**-digits)
        assert np.ptp(start.cvar_bounds(alpha)) <= 0.01 * sd * np.sqrt(1 / alpha - 1) + 1e-9
        assert start.cvar(alpha) == pytest.approx(cvar, abs=0.001 * sd + 1e-6)
    for state, action in [(0, 0), (9, 1)]:
        pair = result.distribution(state, action)
        assert pair.error <= 0.01 * pair.std()


def test_undiscounted_integer_returns_are_exact():
    start = evaluate_optimal_policy("CliffWalkingSlippery-v1", 1, tol=1e-9).start
    assert start.error == 0
    assert start.value_at_risk_bounds(0.05) == (-111, -111)
    assert start.value_at_risk_bounds(0.25) == (-77, -77)
    assert np.ptp(start.cvar_bounds(0.05)) < 1e-8
    assert evaluate_optimal_policy("Inventory-v0", 1).start.cvar(0.25) == pytest.approx(
        9.064610, abs=1e-6
    )


def test_quantile_is_exact_where_cdf_equals_alpha():
    start = evaluate(build_single_state_mdp((0.5, -2, False), (0.5, 0, True)), [0], 1).start
    assert start.value_at_risk_bounds(0.25) == (-4, -4)
    assert start.cdf(-2 * np.arange(30)) == pytest.approx(0.5 ** np.arange(30), abs=1e-14)
    assert (start.atoms % 2 == 0).all()


def test_deterministic_return_has_one_atom():
    result = evaluate_optimal_policy("Taxi-v4", 0.99)
    assert all(result.distribution(state).atoms.size == 1 for state in range(500))
    assert result.start.error == 0
    non_terminating = evaluate(
        build_single_state_mdp((0.3, -1, False), (0.7, -1, False)), [0], 0.9
    ).start
    assert non_terminating.atoms == pytest.approx([-10])


@pytest.mark.parametrize("unit", [1, 0.3])
def test_bounds_hold_on_unbounded_returns(unit):
    """Each step terminates with probability 1/2, so 50 steps omit a mass of only 1e-15."""
    for seed in range(4):
        rng = np.random.default_rng(seed)
        pairs, terminated = np.arange(6).repeat(3), np.tile([False, False, True], 6)
        probabilities, next_states = np.tile([0.2, 0.3, 0.5], 6), rng.integers(3, size=18)
        rewards = rng.integers(-2, 3, 18)
        integer_mdp = FiniteMDP(3, 2, pairs, probabilities, next_states, rewards, terminated)
        scaled = FiniteMDP(3, 2, pairs, probabilities, next_states, unit * rewards, terminated)
        policy = build_random_policy(seed, integer_mdp)
        enumerated = brute_force.enumerate_returns(integer_mdp, policy, 1, 50)[0][0]
        expected = ReturnDistribution(unit * np.array(list(enumerated)), list(enumerated.values()))
        actual = evaluate(scaled, policy, 1).start
        assert actual.error <= (0 if unit == 1 else 0.01 * expected.std())
        for alpha in LEVELS[:-1]:
            assert is_within_bounds(actual.cvar_bounds(alpha), expected.cvar(alpha), 1e-9)
            assert is_within_bounds(
                actual.value_at_risk_bounds(alpha), expected.value_at_risk(alpha)
            )


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0, 1e-9), (0, 1e9), (1000, 1)])
def test_bernoulli_rewards_at_discount_one_half_give_uniform_return(offset, scale):
    mdp = build_single_state_mdp((0.5, offset, False), (0.5, offset + scale, False))
    start, expected = evaluate(mdp, [0], 0.5).start, stats.uniform(2 * offset, 2 * scale)
    assert 0 < start.error <= 0.01 * expected.std()
    for alpha in LEVELS:
        assert is_within_bounds(start.value_at_risk_bounds(alpha), expected.ppf(alpha))
        assert is_within_bounds(start.cvar_bounds(alpha), expected.ppf(alpha / 2))


@pytest.mark.parametrize("probability", [1e-4, 1e-9])
def test_rare_large_loss_keeps_its_probability(probability):
    start = evaluate(
        build_single_state_mdp((1 - probability, 1, False), (probability, -1000, True)), [0], 0.9
    ).start
    assert start.error <= 0.01 * start.std()
    assert start.cdf(-950) == pytest.approx(probability, rel=0.01, abs=0)


def test_horizon_limits_step_count():
    coin = build_single_state_mdp((0.5, 0, False), (0.5, 1, False))
    result = evaluate(coin, [0], 1, horizon=40)
    for actual in (result.start, result.distribution(0, 0)):
        assert actual.cdf(np.arange(41)) == pytest.approx(stats.binom.cdf(np.arange(41), 40, 0.5))
    assert evaluate(coin, [0], 0.9, horizon=1).start.atoms.tolist() == [0, 1]
    always_south = evaluate("Taxi-v4", np.zeros(500), 1, horizon=200).start
    assert (always_south.atoms.tolist(), always_south.mean()) == ([-200], -200)


@pytest.mark.parametrize("gamma", [0.8, 1])
def test_non_binding_horizon_matches_no_horizon(gamma):
    mdp = build_single_state_mdp((0.4, 1, False), (0.3, -2, False), (0.3, 0, True))
    limited, unlimited = evaluate(mdp, [0], gamma, 10**12).start, evaluate(mdp, [0], gamma).start
    assert limited.variance() == pytest.approx(unlimited.variance(), rel=1e-12)
    assert (
        brute_force.compute_wasserstein_2(limited, unlimited)
        <= limited.error + unlimited.error + 1e-5
    )


def test_binding_horizon_over_size_limit_raises():
    with pytest.raises(ValueError, match=r"exceeds the size limit .* use horizon <= \d+"):
        evaluate("Taxi-v4", np.zeros(500), 1, horizon=10**9)


def test_policy_without_finite_return_raises():
    with pytest.raises(NoFiniteReturn, match=r"reaches state \d+, .* never terminates"):
        evaluate("Taxi-v4", np.zeros(500), 1, math.inf)
    mdp = FiniteMDP.from_outcomes(
        [[[(1, 0, 0, False)], [(1, 1, 0, False)]], [[(1, 1, 1, False)]] * 2]
    )
    result = evaluate(mdp, [0, 0], 1)
    assert result.start.atoms.tolist() == [0]
    with pytest.raises(NoFiniteReturn, match="state 1"):
        result.distribution(1)
    with pytest.raises(NoFiniteReturn, match="action 1 in state 0"):
        result.distribution(0, 1)


class RepeatFirstRewardPolicy:
    """Takes the action whose reward equals the random first reward."""

    gamma = 1

    def memory_model(self, mdp, gamma):
        first_step, second_step = (
            [(0.5, 1, 0, False), (0.5, 2, 1, False)],
            [[(1, 0, 0, True)], [(1, 0, 1, True)]],
        )
        return (
            FiniteMDP.from_outcomes([[first_step, first_step], second_step, second_step]),
            np.array([0, 0, 1]),
            np.arange(2),
        )


def test_policy_with_memory_is_evaluated_on_its_memory_model():
    first_step, second_step = (
        [(0.5, 1, 0, False), (0.5, 1, 1, False)],
        [[(1, 0, 0, True)], [(1, 0, 1, True)]],
    )
    mdp = FiniteMDP.from_outcomes([[first_step, first_step], second_step], gamma=0.5)
    result = evaluate(mdp, RepeatFirstRewardPolicy())
    assert result.start.atoms.tolist() == [0, 2]
    assert result.distribution(1, 1).atoms.tolist() == [1]
    assert monte_carlo(mdp, RepeatFirstRewardPolicy(), 100, seed=0).atoms.tolist() == [0, 2]


def test_invalid_argument_is_named_in_error():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 1, True)], []]], action_mask=[[True, False]])
    for name, invalid_value in (
        ("tol", 0),
        ("tol", np.nan),
        ("horizon", 0),
        ("horizon", 1.5),
        ("gamma", 2),
    ):
        with pytest.raises((ValueError, TypeError), match=name):
            evaluate(mdp, [0], **{name: invalid_value})
    result = evaluate(mdp, [0])
    for arguments, message in (((-1,), "state"), ((0, 2), "action"), ((0, 1), "masked")):
        with pytest.raises(ValueError, match=message):
            result.distribution(*arguments)
    for bounds in (result.start.cvar_bounds, result.start.value_at_risk_bounds):
        with pytest.raises(ValueError, match="alpha"):
            bounds(0)


def test_rare_loss_leaves_the_bulk_exact():
    p, q = 1e-6, 0.01
    mdp = build_single_state_mdp((p, -1e6, True), (q, 1, True), (1 - p - q, 1, False))
    start = evaluate(mdp, [0], 0.9999).start
    assert start.value_at_risk_bounds(0.05) == pytest.approx((5.9985, 5.9985), abs=1e-4)
    assert start.value_at_risk_bounds(0.001) == pytest.approx((1, 1))
    assert start.cdf(0) == pytest.approx(p / (p + q))
