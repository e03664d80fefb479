"""The locals of callbacks, against those of Stable-Baselines3's DQN."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from drl_agents import QLearning
from drl_envs import FiniteMDPVectorEnv
from tests.drl_agents.tabular.envs import (
    SPACES,
    ContextualBanditEnv,
    build_chain_env,
    every_env_type,
)

STEP_KEYS = ("actions", "buffer_actions", "new_obs", "rewards", "dones", "infos")


def record_steps(agent, timesteps, **keywords):
    steps = []

    def record_step(local_variables, global_variables):
        steps.append(copy.deepcopy({key: local_variables[key] for key in STEP_KEYS}))
        return True

    agent.learn(timesteps, record_step, **keywords)
    return steps


def summarise_step(step):
    arrays = [(step[key].dtype.kind, step[key].tolist()) for key in STEP_KEYS[:-1]]
    infos = [
        (
            info["TimeLimit.truncated"],
            info.get("terminal_observation"),
            [info["episode"][key] for key in "rl"] if "episode" in info else None,
            info["action_mask"].tolist(),
        )
        for info in step["infos"]
    ]
    return arrays, type(step["infos"]), infos


@pytest.mark.parametrize("step_limit", [None, 1, 2])
@pytest.mark.parametrize("mode", ["single", "SB3", "SameStep", "Disabled"])
def test_locals_equal_those_of_dqn(mode, step_limit):
    sb3 = pytest.importorskip("stable_baselines3")

    def make_env():
        return build_chain_env(step_limit)

    n_envs = 1 if mode == "single" else 2
    if mode == "single":
        env = make_env()
    elif mode == "SB3":
        env = sb3.common.vec_env.DummyVecEnv([make_env] * 2)
    else:
        env = gym.vector.SyncVectorEnv([make_env] * 2, autoreset_mode=mode)
    vec_env = sb3.common.vec_env.DummyVecEnv(
        [lambda: sb3.common.monitor.Monitor(make_env())] * n_envs
    )
    dqn = sb3.DQN("MlpPolicy", vec_env, buffer_size=10, device="cpu")
    actual, expected = (record_steps(agent, 8 * n_envs) for agent in (QLearning(env), dqn))
    assert list(map(summarise_step, actual)) == list(map(summarise_step, expected))


@every_env_type
@pytest.mark.parametrize("step_limit", [None, 1])
def test_every_episode_is_reported_once(vectorise, step_limit):
    agent = QLearning(vectorise(lambda: build_chain_env(step_limit)))
    infos = [info for step in record_steps(agent, 60) for info in step["infos"]]
    episodes = [
        (i["episode"]["r"], i["episode"]["l"], i["TimeLimit.truncated"], i["terminal_observation"])
        for i in infos
        if "episode" in i
    ]
    assert episodes == ([(1, 1, True, 1)] * 60 if step_limit else [(3, 2, False, 2)] * 30)
    assert sum("autoreset" not in info for info in infos) == 60


@every_env_type
def test_episode_includes_the_steps_of_an_earlier_call(vectorise):
    agent = QLearning(vectorise(build_chain_env)).learn(1)
    (step,) = record_steps(agent, 1, reset_num_timesteps=False)
    assert {(info["episode"]["r"], info["episode"]["l"]) for info in step["infos"]} == {(3, 2)}


def test_episode_of_a_vector_wrapper_has_priority():
    env = FiniteMDPVectorEnv(build_chain_env().unwrapped.mdp, 2)
    env = gym.wrappers.vector.RecordEpisodeStatistics(env)
    _, last = record_steps(QLearning(gym.wrappers.vector.TransformReward(env, np.negative)), 4)
    assert last["rewards"].tolist() == [-2, -2]
    assert [info["episode"]["r"] for info in last["infos"]] == [3, 3]


def test_sweep_is_reported_as_one_env_per_pair():
    (step,) = record_steps(QLearning(build_chain_env().unwrapped.mdp), 1)
    assert_array_equal(
        [step[key] for key in ("actions", "new_obs", "rewards", "dones")],
        [[0, 0, 0], [1, 2, 2], [1, 2, 0], [False, True, True]],
    )
    terminal_info = {"TimeLimit.truncated": False, "terminal_observation": 2}
    assert step["infos"] == [{"TimeLimit.truncated": False}, terminal_info, terminal_info]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_observations_of_one_env_are_a_batch(space):
    (step,) = record_steps(QLearning(ContextualBanditEnv(space, gym.spaces.Discrete(2))), 1)
    assert gym.vector.utils.batch_space(space, 1).contains(step["new_obs"])
    assert space.contains(step["infos"][0]["terminal_observation"])
