"""Small agents and envs. Import this after `pytest.importorskip("sb3_contrib")`."""

import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from drl_agents.deep import C51, FQF, IQN, NCQRDQN, NDQFN, SPLDQN, factories
from drl_envs import FiniteMDP, FiniteMDPEnv

ALGORITHMS = [C51, IQN, FQF, NCQRDQN, NDQFN, SPLDQN]
parametrize_algorithms = pytest.mark.parametrize("algorithm", ALGORITHMS)


def build_small_agent(algorithm, env="CartPole-v1", policy="MlpPolicy", **kwargs):
    defaults = {
        "policy_kwargs": {"net_arch": [16]},
        "learning_rate": 1e-3,
        "buffer_size": 500,
        "learning_starts": 20,
        "batch_size": 8,
        "target_update_interval": 20,
        "device": "cpu",
        "seed": 0,
    }
    return algorithm(policy, env, **defaults | kwargs)


def train_on_vector_env(name, build_env, steps, env_count=16, **kwargs):
    """Train the factory `name` with one update per vector step, at a learning rate to match."""
    settings = {
        "gamma": build_env().mdp.gamma,
        "learning_rate": LinearSchedule(1e-2, 1e-4, end_fraction=1),
        "train_freq": 1,
        "batch_size": 128,
        "target_update_interval": 160,
        "seed": 0,
    }
    return getattr(factories, name)(make_vec_env(build_env, env_count), **settings | kwargs).learn(
        steps
    )


def build_env(outcomes, step_limit=None):
    return FiniteMDPEnv(FiniteMDP.from_outcomes(outcomes), step_limit=step_limit)


def build_constant_reward_env(reward, step_limit=None):
    """Return a non-terminating env with one state and one action, whose reward is `reward`."""
    return build_env([[[(1, 0, reward, False)]]], step_limit)


def has_equal_weights(first_module, second_module):
    first, second = first_module.state_dict(), second_module.state_dict()
    return all(torch.equal(first[name], second[name]) for name in first | second)


class CustomBuffer(ReplayBuffer):
    """A user's replay buffer, which the agents do not replace by their own."""


class RandomObservationEnv(gym.Env):
    """Random observations from any space. The reward is the action."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), bool(action == 0), False, {}
