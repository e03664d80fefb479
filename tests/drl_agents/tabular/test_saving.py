import errno
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from drl_agents import SCPE, QLearning, SpeedyCategoricalControl, TabularAgent
from tests.drl_agents.tabular.envs import AGENTS, build_agent
from tests.models import build_random_mdp, build_random_policy

MDP = build_random_mdp(0, n_states=5, n_actions=3, integer=True, masked=True, gamma=0.95)
VERSION_1 = Path(__file__).with_name("saved") / "version_1.zip"


def get_table(agent):
    return agent.probabilities if agent.is_categorical else agent.q_values


def save_to_bytes(agent):
    agent.save(file := io.BytesIO())
    return file.getvalue()


def rewrite_archive(data, modify_members):
    """Return the archive after `modify_members` has modified the dict of its members."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    modify_members(members)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def replace_header(**entries):
    def modify_members(members):
        members["header.json"] = json.dumps(json.loads(members["header.json"]) | entries)

    return modify_members


def replace_array(name, array):
    np.save(file := io.BytesIO(), array)
    return lambda members: members.update({f"{name}.npy": file.getvalue()})


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize("first_sweeps", [0, 7, 300])
def test_sweeps_with_a_save_between_equal_one_call_bit_for_bit(agent_class, first_sweeps, tmp_path):
    uninterrupted, part = (
        build_agent(agent_class, MDP, build_random_policy(0, MDP)) for _ in range(2)
    )
    width = uninterrupted.samples_per_sweep
    part.learn(first_sweeps * width).save(tmp_path / "new" / "agent")
    resumed = agent_class.load(tmp_path / "new" / "agent.zip", MDP)
    resumed.learn((400 - first_sweeps) * width, reset_num_timesteps=False)
    assert_array_equal(get_table(resumed), get_table(uninterrupted.learn(400 * width)))
    assert resumed.num_timesteps == uninterrupted.num_timesteps


@pytest.mark.parametrize("agent_class", AGENTS)
def test_trajectories_resume_as_if_never_saved(agent_class, tmp_path):
    agent = build_agent(agent_class, "FrozenLake-v1", np.full((16, 4), 0.25)).learn(3000)
    agent.save(tmp_path / "agent")
    loaded = TabularAgent.load(tmp_path / "agent")
    assert type(loaded) is agent_class
    assert loaded.exploration_rate == agent.exploration_rate
    assert_array_equal(loaded.predict(np.arange(16))[0], agent.predict(np.arange(16))[0])
    with pytest.raises(ValueError, match="no env to learn on"):
        loaded.learn(1)
    for each in (agent, loaded):
        each.set_env("FrozenLake-v1")
        each.learn(2000, reset_num_timesteps=False)
    assert_array_equal(get_table(loaded), get_table(agent))


def test_saving_and_pickling_preserve_settings():
    initial = np.random.default_rng(0).dirichlet(np.ones(9))
    agent = SpeedyCategoricalControl(
        MDP, rule="unadjusted", initial=initial, v_min=-60, v_max=60, burn_in=4, seed=1
    )
    copies = [
        TabularAgent.load(io.BytesIO(save_to_bytes(agent)), MDP),
        pickle.loads(pickle.dumps(agent)),
    ]
    with pytest.warns(UserWarning, match="negative mass"):
        first, *others = [each.learn(600).probabilities for each in (agent, *copies)]
    assert_array_equal(others, [first, first])


def test_format_version_1_loads_completely():
    # Saved from SpeedyCategoricalControl("FrozenLake-v1", n_atoms=11, seed=0).learn(20_000).
    agent = SpeedyCategoricalControl.load(VERSION_1, "FrozenLake-v1")
    with np.load(VERSION_1) as stored:
        expected = stored["rule/total"] / stored["rule/weight"][:, None]
        assert_array_equal(agent.probabilities, expected.reshape(16, 4, 11))
    assert agent.num_timesteps == agent.visits.sum() == 20_000
    assert agent.learn(100).predict(np.array([4, 8, 9, 13]))[0].tolist() == [0, 3, 1, 2]


@pytest.mark.parametrize(
    ("modify_members", "message"),
    [
        (replace_header(version=4), "format version 4, newer than"),
        (replace_header(format="other"), "not a saved tabular agent"),
        (replace_header(agent="QLearning"), "holds a QLearning agent"),
        (replace_header(settings={"gamma": 7}), "gamma must be in"),
        (lambda members: members.pop("rule/total.npy"), "lacks 'rule/total'"),
        (replace_array("rule/weight", np.zeros(3)), r"rule/weight is float64\[3\]"),
        (replace_array("rule/weight", np.full(64, np.nan)), "not finite"),
        (replace_array("rule/weight", np.array([print])), "damaged"),
    ],
)
def test_invalid_file_raises_an_error_that_names_the_cause(modify_members, message):
    with pytest.raises(ValueError, match=message):
        SpeedyCategoricalControl.load(rewrite_archive(VERSION_1.read_bytes(), modify_members))


@settings(max_examples=200)
@given(st.data())
def test_corrupted_file_raises_or_loads_unchanged(data):
    intact = VERSION_1.read_bytes()
    damaged = bytearray(intact[: data.draw(st.just(None) | st.integers(1, len(intact)))])
    for _ in range(data.draw(st.integers(0, 3))):
        damaged[data.draw(st.integers(-len(damaged), len(damaged) - 1))] ^= data.draw(
            st.integers(1, 255)
        )
    try:
        outcome = TabularAgent.load(io.BytesIO(damaged)).probabilities.tolist()
    except ValueError as error:
        outcome = str(error)[:11]
    assert outcome in ("cannot load", TabularAgent.load(VERSION_1).probabilities.tolist())


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        SCPE.load(tmp_path / "nothing")


def test_full_disk_preserves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    agent, path = QLearning(MDP).learn(100), tmp_path / "agent.zip"
    agent.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left on device: .*agent\.zip"):
        agent.learn(100).save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_killed_save_preserves_the_old_file(tmp_path):
    script = (
        "import os, sys, numpy, drl_agents\n"
        "agent = drl_agents.QLearning('FrozenLake-v1').learn(10)\n"
        "agent.save(sys.argv[1])\n"
        "numpy.save = lambda *arguments, **keywords: os._exit(9)\n"
        "agent.learn(20).save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "agent"]).returncode == 9
    assert QLearning.load(tmp_path / "agent").num_timesteps == 10


def test_save_from_a_callback_keeps_pending_transitions():
    def save_and_stop(local_variables, global_variables):
        if (agent := local_variables["self"]).num_timesteps == 77:
            agent.save(file)
        return agent.num_timesteps < 77

    file = io.BytesIO()
    agent = QLearning("FrozenLake-v1", train_freq=50, seed=0).learn(500, save_and_stop)
    loaded = QLearning.load(file, "FrozenLake-v1")
    assert (loaded.num_timesteps, loaded.visits.sum()) == (77, 50)
    assert_array_equal(loaded.learn(0).visits, agent.visits)
