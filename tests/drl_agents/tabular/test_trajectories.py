"""Agents that act in envs."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_allclose, assert_array_equal

from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    ModelBasedCategorical,
    QLearning,
    SpeedyCategoricalControl,
    SpeedyQLearning,
    evaluate,
    solve,
)
from drl_envs import FiniteMDP, FiniteMDPVectorEnv
from tests.drl_agents.tabular.envs import (
    AGENTS,
    CATEGORICAL_AGENTS,
    CONTROL_AGENTS,
    SPACES,
    ContextualBanditEnv,
    TransitionRecorder,
    build_agent,
    build_chain_env,
    build_trajectory_env,
    build_walk_env,
    every_env_type,
)

every_agent = pytest.mark.parametrize("agent_class", AGENTS)
GREEDY = {"exploration_initial_eps": 0, "exploration_final_eps": 0}


def build_bandit_env(*rewards):
    return build_trajectory_env([[[(1, 0, reward, True)] for reward in rewards]])


@every_agent
def test_truncation_bootstraps(agent_class):
    env = build_trajectory_env([[[(1, 0, 1, False)]]], step_limit=1)
    assert build_agent(agent_class, env, gamma=0.5).learn(1500).q_values.item() == pytest.approx(
        2, 1e-3
    )


@every_env_type
@pytest.mark.parametrize("step_limit", [None, 1, 2])
def test_reset_is_not_learned_as_a_transition(vectorise, step_limit):
    agent = ModelBasedCategorical(vectorise(lambda: build_chain_env(step_limit)), gamma=0.5).learn(
        60
    )
    is_truncated = step_limit == 1
    assert agent.visits.ravel().tolist() == ([60, 0, 0] if is_truncated else [30, 30, 0])
    assert_allclose(agent.q_values.ravel(), [1, 0, 0] if is_truncated else [2, 2, 0])
    assert agent.num_timesteps == 60
    assert agent.start_distribution().mean() == pytest.approx(agent.q_values[0, 0])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_finite_mdp_vector_env_gives_true_values_in_every_autoreset_mode(mode):
    env = FiniteMDPVectorEnv(
        build_walk_env().unwrapped.mdp, 64, autoreset_mode=mode, max_episode_steps=7
    )
    values = ModelBasedCategorical(env, seed=0).learn(60_000).q_values.ravel()
    assert_allclose(values, [0.1017, 0.2142, 0.3491, 0.5209, 0.7474], atol=0.02)


@every_agent
def test_values_converge_on_the_five_state_walk(agent_class):
    values = build_agent(agent_class, build_walk_env()).learn(100_000).q_values.ravel()
    assert_allclose(values, [0.1017, 0.2142, 0.3491, 0.5209, 0.7474], atol=0.04)


def test_ties_are_split_while_training():
    env = TransitionRecorder(build_bandit_env(1, 0, 1))
    QLearning(env, initial=[[1, 0, 1]], seed=0, **GREEDY).learn(2000)
    assert_allclose(np.bincount([step[1] for step in env.steps]) / 2000, [0.5, 0, 0.5], atol=0.04)


@every_agent
def test_seed_determines_the_table_and_env_accepts_predicted_action(agent_class):
    first, second = (build_agent(agent_class, "FrozenLake-v1").learn(2000) for _ in range(2))
    assert_array_equal(first.q_values, second.q_values)
    assert not np.array_equal(
        first.visits, build_agent(agent_class, "FrozenLake-v1", seed=1).learn(2000).visits
    )
    env = gym.make("FrozenLake-v1")
    assert env.step(first.predict(env.reset()[0])[0])[0] in (0, 1, 4)


@pytest.mark.parametrize("agent_class", CONTROL_AGENTS)
def test_control_is_near_optimal_on_the_slippery_cliff(agent_class):
    agent = agent_class(
        FiniteMDPVectorEnv(FiniteMDP.from_env("CliffWalkingSlippery-v1"), 128), seed=0
    )
    agent.learn(300_000)
    value = evaluate("CliffWalkingSlippery-v1", agent, horizon=math.inf, tol=5).start.mean()
    assert value > 1.05 * -46.352672


@pytest.mark.parametrize("agent_class", [CategoricalTD, SCPE, ModelBasedCategorical])
def test_evaluation_visits_every_action_and_matches_the_true_distribution(agent_class):
    policy = solve("FrozenLake-v1").policy
    agent = agent_class("FrozenLake-v1", policy, seed=0).learn(150_000)
    visited = agent.visits.any(axis=1)
    assert agent.visits[visited].all()
    expected = evaluate("FrozenLake-v1", policy, horizon=math.inf).start
    assert agent.start_distribution(math.inf).wasserstein_distance(expected) < 0.15 * expected.std()


@pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS)
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1000)])
def test_support_adapts_to_any_reward_scale(agent_class, scale, offset):
    coin = [[[(0.5, 0, offset - scale, False), (0.5, 0, offset + scale, False)]]]
    Z = (
        build_agent(agent_class, build_trajectory_env(coin, 50), gamma=0.6)
        .learn(10_000)
        .distribution(0)
    )
    assert Z.mean() == pytest.approx(offset / 0.4, abs=0.3 * scale)
    assert Z.std() == pytest.approx(1.25 * scale, rel=0.1)


@pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS)
def test_support_adapts_to_an_unbounded_return_at_gamma_1(agent_class):
    geometric = build_trajectory_env([[[(0.9, 0, -1, False), (0.1, 0, -1, True)]]])
    Z = build_agent(agent_class, geometric, gamma=1).learn(60_000).distribution(0)
    assert (Z.mean(), Z.std()) == pytest.approx((-10, 90**0.5), rel=0.15)


def test_late_large_loss_is_not_clipped():
    steps = itertools.count()
    env = gym.wrappers.TransformReward(
        build_bandit_env(1), lambda r: -1e6 if next(steps) == 2990 else r
    )
    assert CategoricalTD(env, [0], omega=1).learn(3000).q_values.item() == pytest.approx(
        (2999 - 1e6) / 3000
    )


@pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS)
def test_clipping_support_warns(agent_class):
    agent = build_agent(
        agent_class, build_trajectory_env([[[(1, 0, -1, False)]]], 10), gamma=0.9, v_min=-1, v_max=0
    )
    with pytest.warns(UserWarning, match="use v_min=-11, v_max=-9 or omit"):
        agent.learn(500)


def test_infinite_return_warns_or_raises():
    env = build_trajectory_env([[[(1, 0, -1, False)]]], 10)
    with pytest.warns(UserWarning, match="infinite"):
        CategoricalTD(env, [0], gamma=1, n_atoms=11).learn(100)
    with pytest.raises(ValueError, match="state 0"):
        ModelBasedCategorical(env, [0], gamma=1).learn(100).distribution(0)


def test_infinite_q_values_raise_on_every_read():
    agent = ModelBasedCategorical(
        build_trajectory_env([[[(1, 0, -1, False)]]], 10), [0], gamma=1
    ).learn(100)
    for _ in range(2):
        with pytest.raises(ValueError, match="state 0"):
            print(agent.q_values)


@pytest.mark.parametrize("agent_class", CONTROL_AGENTS)
def test_unvisited_action_is_never_predicted(agent_class):
    env = TransitionRecorder(build_bandit_env(-5, -5, -5, -5))
    agent = agent_class(env, seed=0).learn(1)
    visited_action = env.steps[0][1]
    assert agent.predict(0)[0] == visited_action
    if agent.is_categorical:
        assert agent.distribution(0).mean() == pytest.approx(-5)
        with pytest.raises(ValueError, match="unvisited"):
            agent.distribution(0, (visited_action + 1) % 4)


class RandomMaskEnv(gym.Env):
    """Allows one random action of three at each step, and none after termination."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self._sample_mask(True)

    def step(self, action):
        assert self.mask[action]
        terminated = self.np_random.random() < 0.3
        return (
            int(self.np_random.integers(2)),
            1.0,
            terminated,
            False,
            self._sample_mask(not terminated),
        )

    def _sample_mask(self, is_active):
        self.mask = (np.arange(3) == self.np_random.integers(3)) & is_active
        return {"action_mask": self.mask.astype(np.int8)}


@every_env_type
def test_masks_are_respected_at_every_step(vectorise):
    def make_env():
        env = RandomMaskEnv()
        env.mask = np.ones(3, dtype=bool)
        return env

    assert QLearning(vectorise(make_env), seed=0).learn(600).visits.all()


def test_taxi_masks_are_respected_in_learn_and_predict():
    env = TransitionRecorder(gym.make("Taxi-v4"))
    agent = SpeedyCategoricalControl(env, seed=0).learn(5000)
    for state, action, *_ in env.steps[::10]:
        assert env.unwrapped.action_mask(state)[[action, agent.predict(state)[0]]].all()


def test_policy_that_takes_a_masked_action_is_followed_with_a_warning():
    with pytest.warns(UserWarning, match="which the env masks"):
        agent = CategoricalTD("Taxi-v4", np.full(500, 4), seed=0, **GREEDY).learn(2000)
    assert agent.visits[:, 4].sum() > 1500


@every_env_type
@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_finite_space_is_learned_saved_and_predicted(vectorise, space, tmp_path):
    actions = (
        spaces.Discrete(2, start=3) if isinstance(space, spaces.Dict) else spaces.MultiBinary(2)
    )
    env = ContextualBanditEnv(space, actions)
    CategoricalQLearning(vectorise(lambda: ContextualBanditEnv(space, actions)), seed=0).learn(
        900
    ).save(tmp_path / "a")
    agent = CategoricalQLearning.load(tmp_path / "a")
    for _ in range(20):
        assert env.step(agent.predict(env.reset()[0])[0])[1] == 1
    batch = gym.vector.utils.batch_space(space, 5).sample()
    assert len(agent.predict(batch)[0]) == len(agent.state_index(batch)) == 5


def test_policy_function_takes_observations_and_returns_env_actions():
    env = ContextualBanditEnv(SPACES[3], spaces.Discrete(2, start=4))
    agent = SCPE(env, lambda observation: 4 + env.get_best_action(observation), seed=0).learn(900)
    assert agent.start_distribution().mean() == pytest.approx(1)


def test_blackjack_sticks_on_20_and_hits_on_8():
    agent = ModelBasedCategorical("Blackjack-v1", seed=0).learn(10_000)
    assert (agent.predict((20, 10, 0))[0], agent.predict((8, 10, 0))[0]) == (0, 1)


def test_saved_size_stays_bounded_with_continuous_rewards(tmp_path):
    rng = np.random.default_rng(0)
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 0, True)]]])
    env = gym.wrappers.vector.TransformReward(
        FiniteMDPVectorEnv(mdp, 1000), lambda rewards: rng.normal(size=rewards.size)
    )
    agent = SCPE(env, [0], seed=0).learn(300_000)
    agent.save(tmp_path / "agent.zip")
    assert (tmp_path / "agent.zip").stat().st_size < 100_000
    assert agent.distribution(0).cvar(0.25) == pytest.approx(-1.2711, abs=0.08)


@every_env_type
def test_short_learn_calls_continue_the_episode(vectorise):
    corridor = [[[(1, min(s + 1, 14), 1, s == 14)]] for s in range(15)]
    agent = ModelBasedCategorical(vectorise(lambda: build_trajectory_env(corridor)), gamma=1)
    for _ in range(8):
        agent.learn(9, reset_num_timesteps=False)
    assert (agent.num_timesteps, agent.start_distribution().mean()) == (72, pytest.approx(15))


def test_an_env_that_was_used_between_calls_is_reset():
    env = gym.make("CliffWalking-v1")
    agent = ModelBasedCategorical(env, np.zeros(48), seed=0, **GREEDY)
    for _ in range(20):
        agent.learn(30, reset_num_timesteps=False)
        env.reset()
    assert agent.distribution(0, 0).mean() == pytest.approx(-100)
    assert agent.distribution(36).std() < 0.01 * abs(agent.distribution(36).mean())
    assert agent.visits[36].sum() >= 20


def test_start_distribution_omits_a_rare_unvisited_initial_pair():
    agent = CategoricalTD("Blackjack-v1", lambda hand: int(hand[0] < 17), seed=0).learn(20_000)
    assert agent.start_distribution().mean() == pytest.approx(-0.076, abs=0.08)


@pytest.mark.parametrize("seed", range(4))
def test_speedy_q_learning_is_stable_as_pairs_are_discovered(seed):
    agent = SpeedyQLearning("CliffWalkingSlippery-v1", seed=seed).learn(30_000)
    assert agent.q_values[36].max() == pytest.approx(-46.35, rel=0.15)
