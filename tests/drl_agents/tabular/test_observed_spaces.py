"""Integer `Box` observations, which are indexed as they occur."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

from drl_agents import SCPE, CVaR, ModelBasedCategorical, QLearning, TabularAgent
from tests.drl_agents.tabular.envs import AGENTS, ENV_FACTORIES, build_agent

LENGTH = 12


class ImageCorridor(gym.Env):
    """Action 1 moves towards a reward of 1, and action 0 back to the start."""

    image_space = spaces.Box(0, 255, (4, 5, 3), np.uint8)
    observation_space = spaces.Dict(image=image_space, mission=spaces.Text(9))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.observe_position(0), {}

    def step(self, action):
        self.position = (self.position + 1) * int(action)
        is_goal = self.position == LENGTH
        return self.observe_position(self.position), float(is_goal), is_goal, False, {}

    @staticmethod
    def observe_position(position):
        return {"image": np.full((4, 5, 3), position, np.uint8), "mission": "go"}


class ImageOnly(gym.ObservationWrapper):
    observation_space = ImageCorridor.image_space

    def observation(self, observation):
        return observation["image"]


START, UNSEEN = ImageCorridor.observe_position(0), ImageCorridor.observe_position(99)


@pytest.mark.parametrize("agent_class", AGENTS)
def test_tables_grow_and_a_loaded_agent_continues(agent_class, tmp_path):
    agent = build_agent(agent_class, ImageCorridor(), lambda _: 1, gamma=0.9).learn(2500)
    assert agent.q_values.shape == (LENGTH + 1, 2)
    assert agent.q_values[agent.state_index(START), 1] == pytest.approx(0.9**11, rel=0.05)
    agent.save(tmp_path / "agent")
    loaded = TabularAgent.load(tmp_path / "agent", ImageCorridor())
    assert_array_equal(loaded.q_values, agent.q_values)
    assert loaded.predict(START)[0] == 1
    assert loaded.learn(100).visits.sum() == 2600


@pytest.mark.parametrize("env_type", ["NextStep", "SameStep", "SB3"])
def test_vector_envs_and_horizons_index_observations(env_type):
    env = ENV_FACTORIES[env_type](lambda: ImageOnly(ImageCorridor()))
    agent = ModelBasedCategorical(env, gamma=0.9, seed=0).learn(1000)
    assert agent.start_distribution().mean() == pytest.approx(0.9**11)
    assert QLearning(env, horizon=3).learn(100).visits.shape[::2] == (3, 2)


def test_observation_that_has_not_occurred_gets_no_index():
    agent = SCPE(ImageCorridor(), lambda observation: 1, seed=0).learn(100)
    shape = agent.visits.shape
    assert agent.predict(UNSEEN, deterministic=True)[0] == 1
    for read in (agent.distribution, agent.state_index):
        with pytest.raises(ValueError, match="has not occurred"):
            read(UNSEEN)
    with pytest.raises(ValueError, match=r"observation\['image'\] must hold integers"):
        agent.predict(START | {"image": START["image"] + 0.5})
    assert agent.visits.shape == shape


def test_parameters_carry_the_observations():
    trained = QLearning(ImageCorridor(), gamma=0.9, seed=0).learn(2500)
    agent = QLearning(ImageCorridor(), gamma=0.9)
    agent.set_parameters(trained.get_parameters())
    assert_array_equal(copy.deepcopy(agent).q_values, trained.q_values)
    assert agent.predict(START)[0] == 1


def test_policy_array_and_continuous_space_raise():
    with pytest.raises(TypeError, match="must be a function"):
        SCPE(ImageCorridor(), [1] * LENGTH)
    with pytest.raises(TypeError, match="DiscretizeObservation"):
        QLearning("CartPole-v1")


def test_risk_policy_takes_the_observations_of_the_env():
    agent = ModelBasedCategorical("Blackjack-v1", seed=0).learn(5000)
    action, _ = agent.risk_policy(CVaR(0.6)).predict((20, 10, 0))
    assert (np.shape(action), action) == ((), 0)
