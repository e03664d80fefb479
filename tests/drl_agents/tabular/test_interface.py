"""Signatures, Stable-Baselines3's attributes, parameters and copies. None of this imports SB3."""

import copy
import dataclasses
import inspect
import io
import pickle
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from drl_agents import SCPE, CVaR, ModelBasedCategorical, QLearning, TabularAgent, evaluate
from drl_agents.tabular.settings import Keywords, Settings
from tests.drl_agents.tabular.envs import (
    AGENTS,
    SPACES,
    ContextualBanditEnv,
    build_agent,
    build_chain_env,
)
from tests.released_files import TABULAR_DIRECTORY

every_agent = pytest.mark.parametrize("agent_class", AGENTS)
every_sampling = pytest.mark.parametrize("sampling", ["generative", "trajectory"])
every_copy_function = pytest.mark.parametrize(
    "copy_agent",
    [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))],
    ids=["deepcopy", "pickle"],
)


@pytest.mark.parametrize("agent_class", [TabularAgent, *AGENTS])
def test_signature_and_docstring_list_the_same_explicit_keywords(agent_class):
    parameters = inspect.signature(agent_class).parameters
    section = agent_class.__doc__.split("----------\n")[1]
    assert re.findall(r"^(\w+) : ", section, re.MULTILINE) == list(parameters)
    assert {"env", "gamma", "seed"} <= parameters.keys()
    assert not parameters.keys() & set(agent_class.unused_settings)
    assert agent_class is TabularAgent or agent_class.__bases__ == (TabularAgent,)


def test_static_keywords_match_the_settings():
    names = {field.name for field in dataclasses.fields(Settings)}
    assert Keywords.__optional_keys__ == names - {"rule"}


@every_agent
def test_argument_errors_name_the_agent_class(agent_class):
    with pytest.raises(TypeError, match=rf"^{agent_class.__name__}\.__init__\(\) missing"):
        agent_class()
    with pytest.raises(TypeError, match=f"^{agent_class.__name__} has no keyword 'eps'"):
        build_agent(agent_class, build_chain_env(), eps=0.1)


@pytest.mark.parametrize("name", ["SCPE", "ModelBasedCategorical"])
def test_base_class_loads_any_agent_in_a_fresh_process(name):
    script = "import sys; from drl_agents import TabularAgent as T; print(T.load(sys.argv[1]))"
    path = TABULAR_DIRECTORY / "0.1.0" / f"{name}_trajectory.zip"
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.startswith(f"<{name}: 16 states")


@pytest.mark.parametrize("space", [*SPACES, gym.spaces.MultiBinary([2, 2])], ids=str)
def test_loaded_agent_has_the_spaces_of_its_env(space):
    agent = QLearning(ContextualBanditEnv(space, gym.spaces.MultiBinary(2)), seed=3, verbose=True)
    agent.save(file := io.BytesIO())
    loaded = QLearning.load(file)
    assert agent.observation_space is space
    assert (loaded.observation_space, loaded.action_space) == (space, agent.action_space)
    assert (loaded.env, loaded.n_envs, loaded.seed, loaded.verbose) == (None, 1, 3, 1)


def test_env_and_verbose_can_be_assigned(capsys):
    agent = QLearning("FrozenLake-v1")
    agent.env, agent.verbose = gym.make_vec("FrozenLake-v1", 3), 1
    assert agent.learn(30).n_envs == agent.env.num_envs == 3
    assert "total_timesteps" in capsys.readouterr().out


@every_agent
@every_sampling
def test_set_random_seed_equals_the_seed_keyword(agent_class, sampling):
    expected, agent = (
        build_agent(agent_class, "FrozenLake-v1", sampling=sampling, seed=seed) for seed in (1, 2)
    )
    agent.set_random_seed(1)
    agent.set_random_seed(None)
    assert agent.seed == 1
    assert_array_equal(agent.learn(2000).q_values, expected.learn(2000).q_values)


@every_agent
@every_sampling
@pytest.mark.parametrize("from_file", [False, True])
def test_set_parameters_transfers_the_learned_state(agent_class, sampling, from_file):
    source, target = (
        build_agent(agent_class, "FrozenLake-v1", lambda state: 1, sampling=sampling, seed=seed)
        for seed in (0, 1)
    )
    source.learn(3200).save(file := io.BytesIO())
    target.learn(64).set_parameters(file if from_file else source.get_parameters())
    assert target.num_timesteps == 64
    for agent in (source, target):
        agent.set_random_seed(5)
        agent.learn(640)
    assert_array_equal(target.q_values, source.q_values)
    assert target.visits.sum() == 3200 + 640


def test_parameters_are_copies_and_can_be_set_in_part():
    agent = QLearning("FrozenLake-v1", seed=0).learn(100)
    parameters = agent.get_parameters()
    parameters["rule"]["table"] += 7
    assert agent.q_values.max() < 7
    agent.set_parameters({"rule": {"table": parameters["rule"]["table"]}}, exact_match=False)
    parameters["rule"]["table"] -= 7
    assert (agent.q_values.min(), agent.visits.sum()) == (7, 100)
    assert_array_equal(agent.get_parameters()["learner"]["behaviour_values"], agent.q_values)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gamma": 0.5}, "gamma=0.99, not 0.5"),
        ({"policy": np.ones(16)}, "a different policy"),
        ({"n_atoms": 11}, "n_atoms=21, but this agent's is 11"),
        ({"v_max": 5}, "v_max=2, but this agent's is 5"),
        ({"sampling": "generative"}, "'counts/counts' is unknown"),
    ],
)
def test_set_parameters_rejects_a_file_of_another_task(keywords, message):
    shared = {"policy": np.zeros(16), "n_atoms": 21, "v_min": 0, "v_max": 2}
    SCPE("FrozenLake-v1", **shared).learn(100).save(file := io.BytesIO())
    with pytest.raises(ValueError, match=message):
        SCPE("FrozenLake-v1", **shared | keywords).set_parameters(file)


def test_seed_keyword_seeds_the_action_space():
    spaces = [QLearning("Taxi-v4", seed=0).action_space for _ in range(2)]
    first, second = ([space.sample() for _ in range(20)] for space in spaces)
    assert first == second


def test_episode_buffer_continues_unless_timesteps_are_reset():
    agent = QLearning(build_chain_env()).learn(10, lambda *_: True)
    assert len(agent.learn(4, lambda *_: True, reset_num_timesteps=False).ep_info_buffer) == 7
    assert len(agent.learn(4, lambda *_: True).ep_info_buffer) == 2


@pytest.mark.parametrize(
    ("parameters", "exact_match", "message"),
    [
        ({"rule": {"table": np.ones((64, 1))}}, True, "'learner/behaviour_values' is missing"),
        ({"rule": {"table": np.ones(3)}}, False, r"rule/table is float64\[3\]"),
        ({"rule": {"table": np.full((64, 1), np.nan)}}, False, "not finite"),
        ({"policy": {"weight": 1}}, False, "'policy/weight' is unknown"),
    ],
)
def test_invalid_parameters_raise_and_change_nothing(parameters, exact_match, message):
    agent = QLearning("FrozenLake-v1", seed=0).learn(2000)
    expected = agent.q_values, agent.visits
    with pytest.raises(ValueError, match=message):
        agent.set_parameters(parameters, exact_match)
    assert_array_equal((agent.q_values, agent.visits), expected)


@every_sampling
def test_set_parameters_in_a_callback_takes_effect(sampling):
    agent = QLearning("FrozenLake-v1", sampling=sampling, train_freq=1, seed=0)
    initial_parameters = agent.get_parameters()

    def reset_at_640(local_variables, global_variables):
        if agent.num_timesteps == 640:
            agent.set_parameters(initial_parameters)

    assert agent.learn(1280, reset_at_640).num_timesteps == 1280
    # Along trajectories, the 640th transition is learned after its callback.
    assert agent.visits.sum() == 640 + (sampling == "trajectory")


@every_agent
@every_copy_function
@pytest.mark.parametrize(
    "make_env",
    [
        lambda: "Inventory-v0",
        lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: 2 * reward),
        lambda: gym.make_vec("FrozenLake-v1", 2),
    ],
    ids=["model", "wrapper with a lambda", "vector"],
)
def test_copy_learns_like_the_original(agent_class, copy_agent, make_env):
    agent = build_agent(agent_class, make_env()).learn(1000, lambda *_: True)
    agent.predict(0)
    duplicate = copy_agent(agent)
    assert_array_equal(duplicate.learn(500).q_values, agent.learn(500).q_values)
    assert duplicate.visits.sum() == agent.visits.sum() >= 1500


@every_copy_function
def test_risk_policies_can_be_copied(copy_agent):
    for agent in (SCPE("Inventory-v0", np.zeros(54)), ModelBasedCategorical("Inventory-v0")):
        policy = agent.learn(2000).risk_policy(CVaR(0.25))
        values = [
            evaluate("Inventory-v0", each).start.mean()
            for each in (policy, copy_agent(policy), copy_agent(agent).risk_policy(CVaR(0.25)))
        ]
        assert values[0] == values[1] == values[2]


@every_copy_function
def test_copy_of_an_agent_on_subprocess_envs_predicts_and_needs_set_env(copy_agent):
    env = gym.make_vec("CliffWalking-v1", 2, "async")
    agent = QLearning(env, seed=0).learn(200)
    with pytest.warns(UserWarning, match="env cannot be pickled"):
        duplicate = copy_agent(agent)
    env.close()
    assert_array_equal(duplicate.q_values, agent.q_values)
    with pytest.raises(ValueError, match="call set_env"):
        duplicate.learn(1)
