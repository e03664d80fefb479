import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drl_agents.planning.chain import NoFiniteReturn
from drl_agents.planning.models import resolve_mdp
from drl_agents.planning.values import compute_q_values, solve_mean
from drl_envs import FiniteMDP
from tests import brute_force
from tests.models import build_random_mdp, build_random_policy

seeds = st.integers(0, 10**6)


def back_up_values(mdp, values, gamma):
    returns = mdp.rewards + gamma * values[mdp.next_states] * ~mdp.terminated
    return np.add.reduceat(mdp.probabilities * returns, mdp.offsets[:-1]).reshape(mdp.n_states, -1)


def compute_termination_probabilities(mdp, policy):
    transitions = brute_force.build_transition_tensor(mdp)[np.arange(mdp.n_states), policy]
    return 1 - np.linalg.matrix_power(transitions, 2**20).sum(axis=1)


@pytest.mark.parametrize(
    ("env", "gamma", "value"),
    [
        ("CombinationLock-v0", 0.999, 5.18983811),
        ("NoisyGrid-v0", 0.9, 25 * 0.9**47),
        ("NoisyGrid-v0", 1, 25),
        ("Taxi-v4", 0.99, 6.3274643),
        ("Taxi-v4", 1, 7.93),
        ("CliffWalkingSlippery-v1", 0.99, -46.352672),
        ("CliffWalkingSlippery-v1", 1, -64.709176),
        ("FrozenLake8x8-v1", 1, 1),
        ("Inventory-v0", 1, 22.416667),
    ],
)
def test_optimal_value_matches_known_value(env, gamma, value):
    mdp = resolve_mdp(env)
    solution = solve_mean(mdp, gamma)
    assert solution.value == pytest.approx(value, rel=3e-8)
    assert np.array_equal(np.isfinite(solution.q_values), mdp.action_mask)
    if gamma == 1:
        assert compute_termination_probabilities(mdp, solution.policy) == pytest.approx(1)


@given(seeds, st.sampled_from([0, 0.5, 0.99, 0.9999]), st.sampled_from([0, 0.3]), st.booleans())
def test_solution_matches_best_deterministic_policy(
    seed, gamma, termination_probability, warm_start
):
    mdp = build_random_mdp(
        seed, 4, 3, 2, termination_probability=termination_probability, masked=True
    )
    policies = brute_force.iterate_deterministic_policies(mdp)
    optimum = np.max(
        [brute_force.compute_q_values(mdp, policy, gamma) for policy in policies], axis=0
    )
    solution = solve_mean(mdp, gamma, np.arange(4) % 3 if warm_start else None)
    assert solution.q_values == pytest.approx(np.where(mdp.action_mask, optimum, -np.inf), rel=1e-9)
    assert compute_q_values(mdp, solution.policy_probabilities, gamma) == pytest.approx(optimum)


@given(seeds, st.sampled_from([0, 0.9, 0.9999]))
def test_stochastic_policy_q_values_match_dense_solver(seed, gamma):
    mdp = build_random_mdp(seed, 6, 3)
    policy = build_random_policy(seed, mdp)
    assert compute_q_values(mdp, policy, gamma) == pytest.approx(
        brute_force.compute_q_values(mdp, policy, gamma)
    )


def test_undiscounted_optimum_with_zero_negative_and_positive_cycles():
    """Sparse rewards of both signs give cycles of zero, negative and positive gain."""
    cases = set()
    for seed in range(150):
        base = build_random_mdp(seed, 4, 2, 1 + seed % 2, termination_probability=0.15)
        rewards = np.random.default_rng(seed).choice([0, 0, 0, -1, -2.1, 0.77], base.rewards.size)
        pairs = np.arange(8).repeat(np.diff(base.offsets))
        mdp = FiniteMDP(4, 2, pairs, base.probabilities, base.next_states, rewards, base.terminated)
        # Near γ = 1 a finite return stays small, and any other grows like 1 / (1 - γ).
        optimum = max(
            (policy * brute_force.compute_q_values(mdp, policy, 1 - 1e-10))[0].sum()
            for policy in brute_force.iterate_deterministic_policies(mdp)
        )
        try:
            solution = solve_mean(mdp, 1)
        except NoFiniteReturn:
            cases.add("positive" if optimum > 0 else "negative")
            assert abs(optimum) > 1e5
        else:
            q_values = brute_force.compute_q_values(mdp, solution.policy_probabilities, 1 - 1e-10)
            assert solution.value == pytest.approx(
                q_values[0, solution.policy[0]], rel=1e-4, abs=1e-4
            )
            assert solution.value == pytest.approx(optimum, rel=1e-4, abs=1e-4)
            cases.add("finite")
    assert cases == {"positive", "negative", "finite"}


@pytest.mark.parametrize(("exit_reward", "action", "value"), [(1, 1, 1), (0, 1, 0), (-1, 0, 0)])
def test_zero_reward_cycle_is_exited_unless_exit_reward_is_negative(exit_reward, action, value):
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 0, False)], [(1, 0, exit_reward, True)]]])
    solution = solve_mean(mdp, 1)
    assert (solution.policy[0], solution.value) == (action, value)


@pytest.mark.parametrize("cycle_reward", [-1, 1])
def test_nonzero_reward_cycle_raises_only_if_reachable_from_start(cycle_reward):
    outcomes = [[[(1, 0, 2, True)]], [[(1, 2, 0, False)]], [[(1, 2, cycle_reward, False)]]]
    mdp = FiniteMDP.from_outcomes(outcomes)
    assert solve_mean(mdp, 1).q_values.tolist() == [[2], [-np.inf], [-np.inf]]
    assert compute_q_values(mdp, np.ones((3, 1)), 1).tolist() == [[2], [-np.inf], [-np.inf]]
    starts_in_cycle = FiniteMDP.from_outcomes(outcomes, [0, 1, 0])
    with pytest.raises(NoFiniteReturn, match=r"state [12]"):
        solve_mean(starts_in_cycle, 1)
    with pytest.raises(
        NoFiniteReturn, match="reaches state 2, from which the episode never terminates"
    ):
        compute_q_values(starts_in_cycle, np.ones((3, 1)), 1)


def test_excessive_expected_episode_length_raises():
    with pytest.raises(
        NoFiniteReturn, match=r"episode length from state \d+ exceeds 1e11 at gamma=1"
    ):
        compute_q_values(resolve_mdp("CombinationLock-v0"), np.full((500, 2), 0.5), 1)


def test_tiny_values_keep_relative_precision():
    solution = solve_mean(resolve_mdp(gym.make("NoisyGrid-v0", size=120)), 0.8)
    assert solution.value == pytest.approx(120 * 0.8**237, rel=1e-10, abs=0)


@pytest.mark.parametrize("gamma", [0.99999, 1])
def test_reward_at_end_of_long_chain_is_found(gamma):
    n = 20_000
    states, is_last = np.arange(n), np.arange(n) == n - 1
    mdp = FiniteMDP(
        n,
        2,
        np.concatenate([2 * states, 2 * states + 1]),
        np.ones(2 * n),
        np.concatenate([states, np.minimum(states + 1, n - 1)]),
        np.concatenate([np.full(n, 0.5), np.where(is_last, 10, -1e-6)]),
        np.concatenate([np.ones(n, dtype=bool), is_last]),
    )
    assert solve_mean(mdp, gamma).policy.all()


def test_goal_with_negative_net_value_is_not_pursued():
    solution = solve_mean(resolve_mdp(gym.make("CombinationLock-v0", n_states=918)), 0.999)
    assert (solution.value, solution.policy[0], solution.policy[1]) == (0, 0, 1)


@pytest.mark.parametrize(
    ("shape", "gamma"),
    [((3000, 3, 3), 0.9999), ((2000, 2, 1), 0.99), ((40, 100, 2), 0.9), ((200, 2, 300), 0.999)],
)
def test_large_random_models_satisfy_bellman_optimality_equation(shape, gamma):
    mdp = build_random_mdp(0, *shape, termination_probability=0)
    solution = solve_mean(mdp, gamma)
    values = solution.q_values.max(axis=1)
    assert (
        np.abs(back_up_values(mdp, values, gamma) - solution.q_values).max()
        < 1e-12 * np.abs(values).max()
    )
    assert solution.q_values[np.arange(mdp.n_states), solution.policy] == pytest.approx(
        values, rel=1e-12
    )


@pytest.mark.parametrize("has_absorbing_state", [False, True])
def test_dense_model_satisfies_bellman_optimality_equation(has_absorbing_state):
    """An absorbing state with zero reward must have a value of exactly 0."""
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(250), (250, 3)), rng.random((250, 3))
    if has_absorbing_state:
        transitions[0], rewards[0] = np.eye(250)[0], 0
    mdp = FiniteMDP.from_arrays(transitions, rewards)
    solution = solve_mean(mdp, 0.99)
    expected = rewards + 0.99 * transitions @ solution.q_values.max(axis=1)
    assert solution.q_values == pytest.approx(expected, rel=1e-12, abs=0)


def test_predict_accepts_one_state_or_a_batch():
    env = gym.make("FrozenLake-v1")
    solution = solve_mean(resolve_mdp(env), 0.99)
    action, memory = solution.predict(env.reset(seed=0)[0])
    assert (action, memory) == (solution.policy[0], None)
    env.step(action)
    assert solution.predict(np.array([3, 9]))[0].tolist() == solution.policy[[3, 9]].tolist()
    for invalid_value in (-1, 16, 0.5, np.nan, np.zeros((2, 2), dtype=int)):
        with pytest.raises((ValueError, TypeError), match="observation"):
            solution.predict(invalid_value)


def test_solution_works_with_sb3_evaluate_policy():
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    solution = solve_mean(resolve_mdp("CliffWalking-v1"), 1)
    assert evaluation.evaluate_policy(solution, gym.make("CliffWalking-v1"), 2, warn=False) == (
        -13,
        0,
    )


@pytest.mark.parametrize(
    ("n_states", "n_actions", "n_outcomes"),
    [(250, 3, 1), (250, 40, 1), (250, 3, 4), (200, 40, 2), (200, 2, 150)],
)
@pytest.mark.parametrize("termination_probability", [0, 0.1])
def test_large_model_solution_satisfies_the_bellman_equation(
    n_states, n_actions, n_outcomes, termination_probability
):
    mdp = build_random_mdp(
        0,
        n_states,
        n_actions,
        n_outcomes,
        termination_probability=termination_probability,
        masked=True,
    )
    assert_bellman_optimal(mdp, solve_mean(mdp, 0.95))


def test_model_whose_action_is_the_next_state_satisfies_the_bellman_equation():
    capital = np.linspace(0.01, 2, 60)
    consumption = capital[:, None] ** 0.65 - capital
    pairs, mask = np.flatnonzero(consumption > 0), consumption > 0
    outcomes = np.ones(pairs.size), pairs % 60, np.log(consumption[mask]), 0 * pairs
    mdp = FiniteMDP(60, 60, pairs, *outcomes, action_mask=mask)
    assert_bellman_optimal(mdp, solve_mean(mdp, 0.95))


def assert_bellman_optimal(mdp, solution):
    values = solution.q_values[np.arange(mdp.n_states), solution.policy]
    returns = mdp.rewards + solution.gamma * ~mdp.terminated * values[mdp.next_states]
    expected = np.add.reduceat(mdp.probabilities * returns, mdp.offsets[:-1])
    expected = np.where(mdp.action_mask, expected.reshape(mdp.action_mask.shape), -np.inf)
    np.testing.assert_allclose(solution.q_values, expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(values, expected.max(axis=1), rtol=0, atol=1e-12)
