"""Action masks in exploration, in the Bellman target and in `predict`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("sb3_contrib")

from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from drl_agents import CVaR, evaluate
from drl_agents.deep import C51, IQN, NCQRDQN, RiskRanked, return_distribution
from tests.drl_agents.deep.helpers import CustomBuffer, build_small_agent, parametrize_algorithms

INVENTORY = "drl_envs:Inventory-v0"


class AlternatingEnv(gym.Env):
    """Actions pay 1, 0 and 5. The observation alternates, and the last action needs a 0."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, gives_info=True):
        self.gives_info = gives_info

    def get_mask(self):
        return np.array([1, 1, self.state == 0], np.int8)

    def observe(self, state):
        self.state = state
        info = {"action_mask": self.get_mask()} if self.gives_info else {}
        return np.array([state], np.float32), info

    def reset(self, *, seed=None, options=None):
        return self.observe(0)

    def step(self, action):
        assert self.get_mask()[action]
        observation, info = self.observe(1 - self.state)
        return observation, [1.0, 0.0, 5.0][action], self.state == 0, False, info


class BanditEnv(gym.Env):
    """One state, in which actions pay 1, 0 and 5, and the last is masked."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def action_masks(self):
        return [True, True, False]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert action != 2
        return 0, [1.0, 0.0][action], False, True, {}


def prefer_last_action(agent):
    for network in (agent.quantile_net, agent.quantile_net_target):
        network.head.output.bias.data[-1] = 100
    return agent


@pytest.mark.parametrize(
    "build_env",
    [
        AlternatingEnv,
        lambda: gym.wrappers.TimeLimit(AlternatingEnv(), 1),
        lambda: ActionMasker(AlternatingEnv(gives_info=False), AlternatingEnv.get_mask),
        lambda: VecNormalize(make_vec_env(AlternatingEnv, 3)),
    ],
    ids=["info", "truncated", "method", "vector"],
)
def test_exploration_and_target_exclude_masked_action(build_env):
    agent = build_small_agent(NCQRDQN, build_env(), n_quantiles=2, n_steps=1, learning_rate=0)
    prefer_last_action(agent).learn(60)
    batch, _ = agent._sample_batch(64)
    targets = agent._compute_target(batch).values
    assert (batch.discounts > 0).any()
    assert targets.max() < 50


def test_predict_excludes_action_that_was_never_allowed(tmp_path):
    agent = build_small_agent(NCQRDQN, BanditEnv(), n_quantiles=4, gamma=0.5, learning_rate=0.02)
    prefer_last_action(agent).learn(500).save(tmp_path / "agent")
    agent = NCQRDQN.load(tmp_path / "agent", device="cpu")
    assert agent.predict(0, deterministic=True)[0] == 0
    assert (
        agent.predict(0, objective=CVaR(0.5))[0] == RiskRanked(agent, CVaR(0.5)).predict(0)[0] == 0
    )
    assert return_distribution(agent, 0).mean() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("options", [{"deterministic": True}, {}, {"objective": CVaR(0.5)}])
def test_predict_respects_given_masks(options):
    agent = build_small_agent(IQN, "FrozenLake-v1")
    agent.exploration_rate = 0.5
    states, masks = np.arange(16), np.tile(np.eye(4, dtype=np.int8), (4, 1))
    assert agent.predict(states, action_masks=masks, **options)[0].tolist() == [0, 1, 2, 3] * 4
    assert agent.predict(5, action_masks=masks[2], **options)[0] == 2


@pytest.mark.parametrize(
    ("masks", "message"),
    [([0, 0], "at least one action"), ([1, 1, 1], "shape"), ([1, 0.5], "True or False")],
)
def test_invalid_masks_error_names_parameter(masks, message):
    with pytest.raises(ValueError, match=f"action_masks.*{message}"):
        build_small_agent(C51).predict(np.zeros(4), action_masks=masks)


@parametrize_algorithms
def test_evaluate_accepts_agent_trained_on_inventory(algorithm):
    assert np.isfinite(
        evaluate(INVENTORY, build_small_agent(algorithm, INVENTORY).learn(32)).start.mean()
    )


def test_maskable_evaluate_policy_passes_masks():
    env = make_vec_env(lambda: ActionMasker(AlternatingEnv(), AlternatingEnv.get_mask))
    agent = prefer_last_action(build_small_agent(NCQRDQN, env))
    assert evaluate_policy(agent, env, 2)[0] in (5, 6)


def test_buffer_without_masks_warns():
    with pytest.warns(UserWarning, match="CustomBuffer stores no action masks") as caught:
        build_small_agent(C51, AlternatingEnv(), replay_buffer_class=CustomBuffer).learn(40)
    assert caught[0].filename == __file__
