"""Small envs for the agents' tests."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    ModelBasedCategorical,
    QLearning,
    SpeedyCategoricalControl,
    SpeedyQLearning,
)
from drl_envs import FiniteMDP, FiniteMDPEnv

CATEGORICAL_AGENTS = [
    CategoricalTD,
    SCPE,
    CategoricalQLearning,
    SpeedyCategoricalControl,
    ModelBasedCategorical,
]
AGENTS = [*CATEGORICAL_AGENTS, QLearning, SpeedyQLearning]
CONTROL_AGENTS = AGENTS[2:]


def build_agent(agent_class, env, policy=lambda observation: 0, **settings):
    """Any agent from the same arguments: only evaluation agents get the policy."""
    arguments = [policy] if agent_class in (CategoricalTD, SCPE) else []
    return agent_class(env, *arguments, **{"seed": 0, **settings})


def build_trajectory_env(outcomes, step_limit=None, **model):
    """An env for a table of outcomes, wrapped so that agents act in it."""
    return gym.Wrapper(
        FiniteMDPEnv(FiniteMDP.from_outcomes(outcomes, **model), step_limit=step_limit)
    )


def build_chain_env(step_limit=None):
    """0 → 1 → 2, with rewards 1 and 2, then termination."""
    outcomes = [[[(1, 1, 1, False)]], [[(1, 2, 2, True)]], [[(1, 2, 0, True)]]]
    return build_trajectory_env(outcomes, step_limit)


def build_walk_env():
    """Five states; terminating on the right has reward 1."""
    outcomes = [
        [[(0.5, max(s - 1, 0), 0, s == 0), (0.5, min(s + 1, 4), int(s == 4), s == 4)]]
        for s in range(5)
    ]
    return build_trajectory_env(outcomes, initial_distribution=np.eye(5)[2], gamma=0.95)


class TransitionRecorder(gym.Wrapper):
    """Records every (observation, action, reward, next observation, terminated)."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **arguments):
        self.observation, info = super().reset(**arguments)
        return self.observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.steps.append((self.observation, action, reward, observation, terminated))
        self.observation = observation
        return observation, reward, terminated, truncated, info


def build_sb3_vec_env(make_env):
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv([make_env] * 3)


def build_vector_env_factory(mode):
    return lambda make_env: SyncVectorEnv([make_env] * 3, autoreset_mode=mode)


ENV_FACTORIES = {
    "single": lambda make_env: make_env(),
    **{mode.value: build_vector_env_factory(mode) for mode in AutoresetMode},
    **{
        f"{mode.value}, infos in a list": lambda make_env, mode=mode: DictInfoToList(
            build_vector_env_factory(mode)(make_env)
        )
        for mode in AutoresetMode
    },
    "SB3": build_sb3_vec_env,
}
every_env_type = pytest.mark.parametrize("vectorise", ENV_FACTORIES.values(), ids=ENV_FACTORIES)


class ContextualBanditEnv(gym.Env):
    """Observes a random element of a space, and rewards the action that matches it."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def get_best_action(self, observation):
        flat = spaces.flatten(self.observation_space, observation)
        return int(flat @ np.arange(flat.size)) % 2

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(np.sum(action) % 2 == self.get_best_action(self.observation))
        return self.reset()[0], reward, True, False, {}


SPACES = [
    spaces.Discrete(4, start=-7),
    spaces.MultiDiscrete([[2, 3], [1, 2]], start=[[0, 5], [1, -1]]),
    spaces.MultiBinary(3),
    spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
    spaces.Dict(a=spaces.Discrete(2, start=1), b=spaces.MultiDiscrete([2, 2])),
]
