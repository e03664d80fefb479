"""Pickling and deep-copying of deep agents."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("sb3_contrib")

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecCheckNan, VecNormalize

from drl_agents import CVaR
from drl_agents.deep import C51, IQN, RiskRanked, factories, return_distribution
from tests.drl_agents.deep.helpers import (
    RandomObservationEnv,
    build_small_agent,
    has_equal_weights,
    parametrize_algorithms,
)

OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 4))


@pytest.fixture(
    params=[copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "pickle"],
)
def duplicate(request):
    return request.param


def resume_training(agent):
    # SB3 samples from the global generators, which are not part of an agent.
    set_random_seed(1)
    return agent.learn(40, reset_num_timesteps=False)


def assert_independent_and_equal_after_training(agent, copied):
    assert not has_equal_weights(resume_training(copied).policy, agent.policy)
    assert has_equal_weights(resume_training(agent).policy, copied.policy)


def build_batch_norm():
    return torch.nn.BatchNorm1d(16)


class EzPickleEnv(gym.Wrapper, gym.utils.EzPickle):
    """Like the Box2D envs, a copy loses its episode, and needs a reset."""

    def __init__(self):
        gym.Wrapper.__init__(self, gym.make("CartPole-v1"))
        gym.utils.EzPickle.__init__(self)

    @property
    def unwrapped(self):
        return self


@parametrize_algorithms
@pytest.mark.parametrize("timesteps", [0, 60], ids=["untrained", "trained"])
def test_copy_predicts_and_trains_like_original(algorithm, timesteps, duplicate):
    agent = build_small_agent(algorithm, verbose=1, n_steps=2)
    if timesteps:
        agent.learn(timesteps)
    copied = duplicate(agent)
    actions = (model.predict(OBSERVATIONS, deterministic=True)[0] for model in (agent, copied))
    np.testing.assert_array_equal(*actions)
    expected, actual = (return_distribution(model, OBSERVATIONS[0]) for model in (agent, copied))
    assert actual.wasserstein_distance(expected) == 0
    assert_independent_and_equal_after_training(agent, copied)


@pytest.mark.parametrize(
    "build_agent",
    [
        lambda: build_small_agent(C51, VecCheckNan(VecNormalize(make_vec_env("CartPole-v1", 2)))),
        lambda: build_small_agent(C51, learning_rate=lambda progress: 1e-3 * (1 + progress)),
        lambda: build_small_agent(
            C51, gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: -reward)
        ),
        lambda: build_small_agent(
            C51, policy_kwargs={"net_arch": [16], "activation_fn": build_batch_norm}
        ),
        lambda: build_small_agent(
            C51, RandomObservationEnv(gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)), "CnnPolicy"
        ),
        lambda: factories.iqn("drl_envs:Inventory-v0", learning_starts=20, seed=0),
    ],
    ids=["vec-normalize", "lambda-schedule", "lambda-wrapper", "batch-norm", "image", "factory"],
)
def test_copy_keeps_env_schedule_and_running_statistics(build_agent, duplicate):
    agent = build_agent().learn(60)
    assert_independent_and_equal_after_training(agent, duplicate(agent))


def test_custom_logger_stays_with_original(duplicate, tmp_path):
    agent = build_small_agent(IQN)
    agent.set_logger(logger := configure(str(tmp_path), ["csv"]))
    copied = duplicate(agent.learn(40))
    assert resume_training(copied).logger.get_dir() != str(tmp_path)
    assert resume_training(agent).logger is logger
    logger.close()


def test_unpicklable_env_is_omitted_with_warning(duplicate, tmp_path):
    with Monitor(gym.make("CartPole-v1"), str(tmp_path / "episodes")) as env:
        agent = build_small_agent(IQN, env).learn(40)
        with pytest.warns(UserWarning, match="env cannot be pickled .* call set_env"):
            copied = duplicate(agent)
    assert copied.get_env() is None
    assert has_equal_weights(agent.policy, copied.policy)
    copied.set_env(gym.make("CartPole-v1"))
    assert resume_training(copied).num_timesteps == 80


def test_ez_pickle_env_is_reset_before_training_resumes(duplicate):
    copied = duplicate(build_small_agent(IQN, EzPickleEnv()).learn(40))
    assert resume_training(copied).num_timesteps == 80


def test_risk_ranked_policy_of_agent_without_env_can_be_copied(duplicate, tmp_path):
    build_small_agent(C51).learn(40).save(tmp_path / "agent")
    policy = RiskRanked(C51.load(tmp_path / "agent", device="cpu"), CVaR(0.25))
    expected, _ = policy.predict(OBSERVATIONS)
    np.testing.assert_array_equal(duplicate(policy).predict(OBSERVATIONS)[0], expected)
