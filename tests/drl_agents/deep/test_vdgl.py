import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm, wasserstein_distance

pytest.importorskip("sb3_contrib")

from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from drl_agents import CVaR, solve
from drl_agents.deep import C51, VDGL
from tests.drl_agents.deep.helpers import RandomObservationEnv, build_env, has_equal_weights

SMALL = {"policy_kwargs": {"net_arch": [8]}, "learning_starts": 10, "buffer_size": 100, "seed": 0}


class GaussianRewardEnv(gym.Env):
    """One state, and two rewards with correlation -0.8. Action 1 adds 2 to the first."""

    SCALES = np.array([1e3, 1e-3])
    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        first, second = self.np_random.normal(size=2)
        reward = np.array([first + 2 * action, 5 - 0.8 * first + 0.6 * second])
        return 0, self.SCALES * reward, False, False, {}


class ActionEchoEnv(RandomObservationEnv):
    """Reports the action as ``info["vector_reward"]``. Episodes are truncated at random."""

    def step(self, action):
        assert action in self.action_space
        info = {"vector_reward": [*action.ravel(), 1]}
        return self.observation_space.sample(), 0.0, False, self.np_random.random() < 0.2, info


def build_lake():
    return TransformReward(gym.make("FrozenLake-v1"), lambda reward: [reward, 1])


def test_joint_distribution_is_learnt_by_bootstrapping_through_truncation():
    # With one step an episode, all but the first reward of the return come from the generator.
    env, gamma = TimeLimit(GaussianRewardEnv(), 1), 0.5
    settings = {"policy_kwargs": {"net_arch": [32]}, "learning_starts": 400, "seed": 0}
    model = VDGL(
        env,
        [[0.5, 0.5]],
        gamma=gamma,
        learning_rate=lambda progress_remaining: 0.01 * progress_remaining,
        **settings,
    ).learn(2000)
    first, second = (model.sample_returns(0, 5000, rng=0) / GaussianRewardEnv.SCALES).T
    # Each step adds the covariance [[2, -0.8], [-0.8, 1]] and the mean [1, 5].
    quantiles = norm.ppf((np.arange(1000) + 0.5) / 1000) / np.sqrt(1 - gamma**2)
    assert wasserstein_distance(first, 2 + np.sqrt(2) * quantiles) < 0.2 * first.std()
    assert wasserstein_distance(second, 10 + quantiles) < 0.2 * second.std()
    assert np.corrcoef(first, second)[0, 1] == pytest.approx(-0.8 / np.sqrt(2), abs=0.15)
    means = [model.distribution(0, action, weights=[1e-3, 0]).mean() for action in (0, 1)]
    assert_allclose(means, [1, 3], atol=0.3)


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Box(0, 1, (3,)), spaces.Box(2, 5, (2,))),
        (spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.MultiDiscrete([2, 3])),
        (spaces.Dict({"a": spaces.Box(0, 1), "b": spaces.Discrete(3)}), spaces.MultiBinary(2)),
    ],
)
def test_vector_envs_pass_vector_rewards_in_info(observation_space, action_space):
    envs = make_vec_env(lambda: ActionEchoEnv(observation_space, action_space), 2)
    model = VDGL(envs, lambda _: action_space.sample(), batch_size=4, **SMALL).learn(16)
    buffer = model.replay_buffer
    assert_allclose(buffer.rewards[:8, :, :2], buffer.actions[:8])
    assert model.sample_returns(observation_space.sample(), 5).shape == (5, 3)
    assert model.predict(observation_space.sample())[0] in action_space
    assert model.predict(envs.reset())[0].shape == (2, 2)


def test_next_action_is_the_policy_at_the_next_observation_even_after_truncation():
    env = ActionEchoEnv(spaces.Discrete(5), spaces.Discrete(5))
    buffer = VDGL(env, np.arange(5), gradient_steps=0, **SMALL).learn(100).replay_buffer
    assert buffer.timeouts.any()
    assert_array_equal(buffer.actions, buffer.observations)
    assert_array_equal(buffer.columns["next_actions"], buffer.next_observations[..., 0])


@pytest.mark.parametrize(
    "policy",
    [
        np.tile([0.25, 0, 0.75, 0], (16, 1)),
        lambda _: [0.25, 0, 0.75, 0],
        lambda _, rng=np.random.default_rng(0): 2 * (rng.random() < 0.75),  # noqa: B008
    ],
)
def test_stochastic_policy_is_sampled_at_every_step(policy):
    model = VDGL(build_lake(), policy, gradient_steps=0, seed=0).learn(400)
    frequencies = np.bincount(model.replay_buffer.actions[:400].ravel(), minlength=4) / 400
    assert_allclose(frequencies, [0.25, 0, 0.75, 0], atol=0.06)


def test_solution_gives_its_actions_and_its_discount():
    solution = solve("FrozenLake-v1", gamma=0.8, horizon=np.inf)
    model = VDGL("FrozenLake-v1", solution)
    assert (model.gamma, model.reward_size) == (0.8, 1)
    assert_array_equal(model.predict(np.arange(16))[0], solution.predict(np.arange(16))[0])


def test_sb3_agent_acts_on_normalised_observations_and_is_saved_without_its_buffer(tmp_path):
    envs = VecNormalize(make_vec_env("CartPole-v1"), norm_reward=False)
    agent = DQN("MlpPolicy", envs, seed=0)
    model = VDGL(envs, agent, **SMALL).learn(16)
    observations, actions = model.replay_buffer.observations[:16, 0], model.replay_buffer.actions
    assert_array_equal(agent.predict(observations, deterministic=True)[0], actions[:16].ravel())
    model.save(tmp_path / "model")
    assert (tmp_path / "model.zip").stat().st_size < 500_000


def test_saved_and_copied_models_draw_the_same_samples_and_resume(tmp_path):
    model = VDGL(build_lake(), lambda _: [0.25] * 4, **SMALL).learn(16)
    model.save(tmp_path / "model")
    loaded = VDGL.load(tmp_path / "model", build_lake())
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_array_equal(other.sample_returns(0, 20, rng=1), model.sample_returns(0, 20, rng=1))
        assert other.learn(8, reset_num_timesteps=False).num_timesteps == 24
    with pytest.raises(ValueError, match="another policy"):
        VDGL.load(tmp_path / "model", policy=[0] * 16)


def test_sampling_does_not_change_a_seeded_run():
    def train(callback):
        return VDGL(build_lake(), np.full((16, 4), 0.25), **SMALL).learn(16, callback).policy

    def sample(local_variables, _):
        model = local_variables["self"]
        return model.sample_returns(0, 2).size and model.predict(0)

    assert has_equal_weights(train(sample), train(None))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"obs": 16}, ValueError, "obs must be in"),
        ({"obs": [0, 1]}, ValueError, "one observation"),
        ({"obs": 0, "action": 4}, ValueError, "action must be from 0 to 3"),
        ({"obs": 0, "weights": [1]}, ValueError, r"weights must have shape \(2,\)"),
    ],
)
def test_invalid_query_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        VDGL(build_lake(), [0] * 16, **SMALL).distribution(**arguments)


def test_invalid_policy_is_named():
    env = build_env([[[(1, 0, 1, True)]]])
    for policy in solve(env, horizon=3), solve(env, objective=CVaR(0.5)):
        with pytest.raises(TypeError, match="depends on the step or on earlier rewards"):
            VDGL(env, policy)
    with pytest.raises(TypeError, match="function or an object with predict"):
        VDGL("CartPole-v1", [0, 1])
    with pytest.raises(ValueError, match="policy's action must be in Box"):
        VDGL("Pendulum-v1", lambda _: [3.0])


@pytest.mark.parametrize(("reward", "message"), [([1], "2 entries"), ([1, np.nan], "finite")])
def test_invalid_reward_stops_learning(reward, message):
    rewards = iter([[1, 1], reward])
    model = VDGL(TransformReward(build_lake(), lambda _: next(rewards)), [0] * 16, **SMALL)
    with pytest.raises(ValueError, match=message):
        model.learn(1)


def test_foreign_buffer_and_archive_are_refused(tmp_path):
    with pytest.raises(TypeError, match="replay_buffer_class"):
        VDGL(build_lake(), [0] * 16, replay_buffer_class=ReplayBuffer)
    C51("MlpPolicy", "CartPole-v1").save(tmp_path / "model")
    with pytest.raises(ValueError, match="not saved by VDGL"):
        VDGL.load(tmp_path / "model")
