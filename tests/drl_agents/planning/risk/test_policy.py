"""Running a policy with memory: by `predict`, in wrapped envs, under SB3 and on other models."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
lazy from stable_baselines3.common.env_util import make_vec_env
lazy from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.risk_models import build_machine
from drl_agents import (
    CVaR,
    MeanVariance,
    ProbabilityAbove,
    UnknownReward,
    VaR,
    evaluate,
    monte_carlo,
    solve,
)
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.histories import build_two_step_mdp, compute_policy_distribution
from tests.models import build_random_mdp


@pytest.fixture(scope="module")
def two_step_policy():
    return solve(build_two_step_mdp(), objective=CVaR(0.25))


@pytest.fixture(scope="module")
def inventory_policy():
    return solve("Inventory-v0", objective=CVaR(0.25))


@pytest.mark.parametrize(
    ("env_id", "objective"),
    [("Inventory-v0", CVaR(0.25)), ("CliffWalkingSlippery-v1", ProbabilityAbove(-50))],
)
def test_inferred_rewards_give_same_actions_as_wrapper(env_id, objective):
    policy, mean_optimal = solve(env_id, 1, objective=objective), solve(env_id, 1)
    env, state, deviation_count = policy.wrap(gym.make(env_id)), None, 0
    for seed in range(20):
        observation, episode_start, terminated = env.reset(seed=seed)[0], True, False
        while not terminated:
            action = policy.predict(observation)[0]
            inferred_action, state = policy.predict(observation["state"], state, episode_start)
            assert inferred_action == action
            deviation_count += action != mean_optimal.policy[observation["state"]]
            observation, _, terminated, _, _ = env.step(action)
            episode_start = False
    assert deviation_count


def test_unobserved_reward_that_changes_action_raises(two_step_policy):
    _, state = two_step_policy.predict(0)
    with pytest.raises(UnknownReward, match=r"state 1 .* policy\.wrap\(env\).* reward="):
        two_step_policy.predict(1, state)


def test_unobserved_reward_that_changes_no_action_is_accepted():
    policy = solve(build_two_step_mdp(), objective=CVaR(0.9))
    assert policy.predict(1, policy.predict(0)[1])[0] == 1


def test_batch_has_one_memory_per_env(two_step_policy):
    _, state = two_step_policy.predict([0, 0, 0])
    actions, _ = two_step_policy.predict([1, 1, 0], state, [False, False, True], reward=[0, 4, 99])
    assert actions.tolist() == [1, 0, 0]


@pytest.mark.parametrize(("reward", "action"), [(-100, 1), (0.3, 1), (4.2, 0), (100, 1)])
def test_reward_outside_model_updates_budget(two_step_policy, reward, action):
    """A budget far outside the return range is inactive, so the action is mean-optimal."""
    assert two_step_policy.predict(1, two_step_policy.predict(0)[1], reward=reward)[0] == action


def test_float32_reward_is_matched_to_model_reward():
    policy = solve(build_two_step_mdp(0.7), objective=ProbabilityAbove(4.2 - 1e-8))
    assert np.float32(2.8) < np.float64(2.8)
    assert policy.predict(1, policy.predict(0)[1], reward=np.float32(2.8))[0] == 0


def test_transition_outside_model_warns(inventory_policy):
    _, state = inventory_policy.predict(0)
    with pytest.warns(
        UserWarning, match="no non-terminal transition from state 0 to state 0.*episode_start"
    ):
        inventory_policy.predict(0, state)


def test_missing_state_argument_warns(two_step_policy):
    with pytest.warns(UserWarning, match="Pass the state that predict returned"):
        two_step_policy.predict(1)
    assert two_step_policy.predict(1, episode_start=True)[0] == 0


def test_start_outside_initial_distribution_is_optimised():
    policy = solve(build_machine(), objective=CVaR(0.05), horizon=24)
    evaluation = evaluate(build_machine(), policy)
    assert evaluation.distribution(1).cvar(0.05) == pytest.approx(-4393.61, abs=0.005)
    assert evaluation.start.cvar(0.05) == pytest.approx(policy.value)


def test_initial_state_selects_its_own_budget():
    safe_or_risky = [[(1, 0, 2, True)], [(0.5, 0, 0, True), (0.5, 0, 6, True)]]
    mdp = FiniteMDP.from_outcomes([safe_or_risky, [[(1, 0, 100, True)]] * 2], [0.1, 0.9])
    policy = solve(mdp, objective=CVaR(0.25))
    assert (policy.predict(0)[0], policy.get_action(0), policy.get_action(0, initial_state=0)) == (
        1,
        1,
        0,
    )


@pytest.mark.parametrize(
    ("gamma", "horizon", "objective"),
    [(1, 6, CVaR(0.2)), (0.9, None, CVaR(0.2)), (0.9, 6, MeanVariance(1)), (1, None, VaR(0.2))],
)
def test_get_action_and_table_agree_with_predict(gamma, horizon, objective):
    mdp, rng = build_random_mdp(1, 4, 2, termination_probability=0.4), np.random.default_rng(0)
    policy = solve(mdp, gamma, objective=objective, horizon=horizon)
    frame, states, totals = policy.to_frame(), np.zeros(40, int), np.zeros(40)
    memory = rewards = None
    for step in range(6):
        actions, memory = policy.predict(states, memory, reward=rewards)
        assert np.array_equal(actions, policy.get_action(states, step, totals))
        rows = frame[frame["step"] == step] if "step" in frame else frame
        for state, total, action in zip(states, totals, actions, strict=True):
            is_match = (
                (rows["state"] == state)
                & (rows["min_return"] <= total)
                & (total < rows["max_return"])
            )
            assert rows["action"][is_match].tolist() == [action]
        outcomes = mdp.sample_outcomes(rng, states * 2 + actions)[0]
        states, rewards = mdp.next_states[outcomes], mdp.rewards[outcomes]
        totals += gamma**step * rewards


def test_table_has_only_the_columns_that_matter(two_step_policy):
    assert solve("FrozenLake-v1").to_frame().columns.tolist() == ["state", "action"]
    assert solve("FrozenLake-v1", horizon=3).to_frame().shape == (48, 3)
    rows = two_step_policy.to_frame().query("state == 1")
    assert rows.values.tolist() == [[1, -np.inf, 4, 1], [1, 4, 6, 0], [1, 6, np.inf, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": 2}, "state must be from 0 to 1"),
        ({"step": -1}, "step must be at least 0"),
        ({"step": 2}, "step must be below horizon=2"),
        ({"accumulated_return": np.inf}, "accumulated_return is inf"),
        ({"state": [0, 1], "accumulated_return": [1, 2, 3]}, "one for each state"),
        ({"initial_state": 7}, "initial_state must be from 0 to 1"),
    ],
)
def test_invalid_query_is_named_in_error(arguments, message):
    policy = solve(build_two_step_mdp(), objective=CVaR(0.25), horizon=2)
    with pytest.raises(ValueError, match=message):
        policy.get_action(**{"state": 1, **arguments})


def test_with_spaces_translates_observations_and_actions(two_step_policy):
    policy = two_step_policy.with_spaces(
        {"A": 0, "B": 1}.get, lambda index: ("safe", "risky")[index]
    )
    assert policy.predict("B", policy.predict("A")[1], reward=0)[0] == "risky"
    assert policy.get_action("B", 1, 4.0, initial_state="A") == "safe"


def test_other_discount_keeps_the_policy_own_budget(inventory_policy):
    returns = evaluate("Inventory-v0", inventory_policy, gamma=0.9).start
    sampled = monte_carlo("Inventory-v0", inventory_policy, 50_000, 0.9, seed=0, horizon=8)
    assert sampled.mean() == pytest.approx(returns.mean(), abs=4 * returns.std() / 50_000**0.5)
    model, actions, _ = inventory_policy.memory_model("Inventory-v0")
    assert evaluate(model, actions).start.cvar(0.25) == pytest.approx(inventory_policy.value)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"observation": 2}, ValueError, "observation"),
        ({"observation": 0.5}, TypeError, "observation must be integers"),
        ({"observation": [[1, 1]]}, ValueError, "one state or a batch"),
        ({"observation": [1, 1]}, ValueError, "state that predict returned for 2"),
        ({"state": 3}, ValueError, "state must be None"),
        ({"reward": np.nan}, ValueError, "reward is nan"),
        ({"reward": [0, 4]}, ValueError, "reward must have 1"),
        ({"episode_start": [True, True]}, ValueError, "episode_start"),
    ],
)
def test_invalid_argument_is_named_in_error(two_step_policy, arguments, error, message):
    with pytest.raises(error, match=message):
        two_step_policy.predict(
            **{"observation": 1, "state": two_step_policy.predict(0)[1], **arguments}
        )


def test_wrapper_passes_env_checker_and_reports_budget(two_step_policy):
    env = two_step_policy.wrap(FiniteMDPEnv(build_two_step_mdp()))
    with pytest.warns(UserWarning, match="different from the unwrapped"):
        check_env(env, skip_render_check=True)
    assert env.reset(seed=0)[1]["budget"] == two_step_policy.budget == 6
    _, reward, _, _, info = env.step(0)
    assert info["budget"] == 6 - reward


def test_wrapper_maps_observations_with_state_index(two_step_policy):
    env = FiniteMDPEnv(build_two_step_mdp())
    one_hot = gym.wrappers.FlattenObservation(env)
    with pytest.raises(ValueError, match="pass state_index"):
        two_step_policy.wrap(one_hot)
    with pytest.raises(TypeError, match="Wrap each copy"):
        two_step_policy.wrap(gym.make_vec("Inventory-v0", 2))
    wrapped = two_step_policy.wrap(one_hot, state_index=np.argmax)
    for seed in range(30):
        wrapped.reset(seed=seed)
        observation, reward, *_ = wrapped.step(0)
        assert two_step_policy.predict(observation)[0] == (reward == 0)


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("wrapped", [False, True])
def test_sb3_evaluate_policy_matches_exact_mean(inventory_policy, n_envs, wrapped):
    pytest.importorskip("stable_baselines3")

    def sample_returns(policy, wrapper):
        envs = make_vec_env(lambda: gym.make("Inventory-v0"), n_envs, 0, wrapper_class=wrapper)
        return evaluate_policy(policy, envs, 200, return_episode_rewards=True)[0]

    returns = sample_returns(inventory_policy, inventory_policy.wrap if wrapped else None)
    expected = evaluate("Inventory-v0", inventory_policy).start
    assert np.mean(returns) == pytest.approx(expected.mean(), abs=4 * expected.std() / 200**0.5)
    assert returns != sample_returns(solve("Inventory-v0"), None)


def test_sb3_evaluate_policy_needs_wrapper_for_unobserved_rewards(two_step_policy):
    pytest.importorskip("stable_baselines3")

    env = FiniteMDPEnv(build_two_step_mdp())
    env.reset(seed=0)
    with pytest.raises(UnknownReward):
        evaluate_policy(two_step_policy, env, warn=False)
    returns, _ = evaluate_policy(
        two_step_policy, two_step_policy.wrap(env), 200, warn=False, return_episode_rewards=True
    )
    assert set(returns) == {0, 6}


@pytest.mark.parametrize("seed", range(10))
def test_evaluate_matches_predict_on_different_model(seed):
    options = {"integer": True, "acyclic": True, "random_start": seed % 2, "gamma": 1}
    estimated_mdp, true_mdp = (build_random_mdp(s, 5, 2, 3, **options) for s in (seed, seed + 100))
    policy = solve(estimated_mdp, objective=CVaR(0.3))
    distance = evaluate(true_mdp, policy).start.wasserstein_distance(
        compute_policy_distribution(policy, true_mdp, 1)
    )
    assert distance < 1e-9


def test_every_first_action_can_be_evaluated(inventory_policy):
    result = evaluate("Inventory-v0", inventory_policy)
    scores = [result.distribution(0, action).cvar(0.25) for action in range(6)]
    assert np.argmax(scores) == inventory_policy.predict(0)[0]
    assert max(scores) == pytest.approx(inventory_policy.value)


def test_incompatible_model_raises(two_step_policy):
    with pytest.raises(ValueError, match="for 2 states and 2 actions, but the model has 16 and 4"):
        evaluate("FrozenLake-v1", two_step_policy)
    outcomes = [[[(1, 1, 0, False)]] * 2, [[(1, 1, 0, True)]] * 2]
    masked = FiniteMDP.from_outcomes(outcomes, action_mask=[[True, True], [True, False]])
    with pytest.raises(ValueError, match="action 1 in state 1, where it is masked"):
        evaluate(masked, two_step_policy)
