"""The arguments of `compare`, its parallel backends, and its output directory."""

import errno
import os
from functools import partial

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
import pytest

import drl_agents as drl
from drl_agents.experiments import comparison
from drl_envs import FiniteMDPEnv
from tests.models import build_random_mdp

compare = partial(drl.compare, checkpoints=4, progress_bar=False)


def assert_runs_equal(runs, expected):
    pd.testing.assert_frame_equal(runs.drop(columns="seconds"), expected.drop(columns="seconds"))


def build_closure_agents():
    policy = np.ones(16, dtype=int)
    return {"SCPE": lambda env, seed: drl.SCPE(env, policy, seed=seed), "Q": drl.QLearning}


def test_all_factory_forms_give_equal_results():
    agents = {
        "class": drl.QLearning,
        "partial": partial(drl.QLearning, verbose=0),
        "lambda": lambda env, seed: drl.QLearning(env, seed=seed),
        "positional": lambda e, s: drl.QLearning(e, seed=s),
        "name": "q-learning",
    }
    runs = compare(agents, build_random_mdp(0), 400, seeds=[5, 3])
    assert runs["agent"].unique().tolist() == list(agents)
    assert runs["seed"].unique().tolist() == [5, 3]
    assert (runs.groupby(["seed", "timesteps"])["mean_error"].nunique() == 1).all()
    assert runs["mean_error"].nunique() == 8


def test_all_env_forms_give_equal_results():
    arguments = {"map_name": "8x8"}
    make_env = partial(gym.make, "FrozenLake-v1")
    expected = compare(["q-learning"], "FrozenLake8x8-v1", 90, 2)
    for env, kwargs in (
        ("FrozenLake-v1", arguments),
        (make_env, arguments),
        (make_env(**arguments), None),
    ):
        assert_runs_equal(compare(["q-learning"], env, 90, 2, env_kwargs=kwargs), expected)


def test_all_runs_share_a_randomly_generated_map():
    maps = []

    def factory(env, seed):
        maps.append(env.unwrapped.desc.tobytes())
        return drl.QLearning(env, seed=seed)

    compare({"Q": factory}, "FrozenLake-v1", 10, 3, env_kwargs={"map_name": None})
    assert maps == maps[:1] * 3


def test_checkpoints_within_one_sweep_produce_one_row():
    runs = compare(["q-learning"], build_random_mdp(0), 20, 1, checkpoints=20)
    assert runs[["timesteps", "samples"]].to_numpy().tolist() == [[8, 8], [16, 16], [20, 24]]


def test_results_do_not_depend_on_worker_count():
    run_comparison = partial(compare, build_closure_agents(), "FrozenLake-v1", 1000, 3)
    assert_runs_equal(run_comparison(n_jobs=2), run_comparison(n_jobs=1))


def test_workers_support_an_id_registered_only_in_the_parent(monkeypatch):
    def make_env_without_model():
        return gym.wrappers.TransformReward(FiniteMDPEnv(mdp), abs)

    mdp = build_random_mdp(0)
    monkeypatch.setitem(
        gym.registry,
        "Custom-v0",
        gym.envs.registration.EnvSpec("Custom-v0", make_env_without_model),
    )
    run_comparison = partial(compare, ["q-learning"], "Custom-v0", 200, 2)
    assert_runs_equal(run_comparison(n_jobs=2), run_comparison())


def test_dask_backend_gives_equal_results(tmp_path):
    distributed = pytest.importorskip("distributed")
    run_comparison = partial(compare, build_closure_agents(), "FrozenLake-v1", 1000, 2)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
        distributed.get_task_stream(client) as stream,
        joblib.parallel_config(backend="dask"),
    ):
        remote = run_comparison(output=tmp_path)
    assert len(stream.data) >= 4
    assert_runs_equal(remote, run_comparison())


def test_agent_warning_is_issued_once_with_the_agent_name(tmp_path):
    agents = {"narrow": "speedy-categorical:v_min=-0.01,v_max=0.01"}
    for _ in ("trained", "resumed"):
        with pytest.warns(UserWarning, match="narrow: ") as caught:
            compare(agents, build_random_mdp(0), 80, 3, output=tmp_path)
        assert len(caught) == 1


def test_interrupted_comparison_trains_only_missing_runs(tmp_path, monkeypatch):
    trained_seeds, interrupted_seeds, train_agent = [], {2}, comparison.train_agent

    def train_or_interrupt(factory, env_definition, seed, checkpoints):
        if seed in interrupted_seeds:
            raise KeyboardInterrupt
        trained_seeds.append(seed)
        return train_agent(factory, env_definition, seed, checkpoints)

    monkeypatch.setattr(comparison, "train_agent", train_or_interrupt)
    run_comparison = partial(compare, {"C": drl.CategoricalQLearning}, build_random_mdp(0), 400, 4)
    with pytest.raises(KeyboardInterrupt):
        run_comparison(output=tmp_path)
    interrupted_seeds.clear()
    resumed = run_comparison(output=tmp_path)
    assert trained_seeds == [0, 1, 2, 3]
    pd.testing.assert_frame_equal(run_comparison(output=tmp_path), resumed)
    assert_runs_equal(resumed, run_comparison())
    assert_runs_equal(pd.read_csv(tmp_path / "compare.csv"), resumed)


@pytest.mark.parametrize("corrupt_contents", [b"", b'{"rows": [', b"[1]", b"\xff\xfe\x00", b"{}"])
def test_corrupt_run_file_is_retrained(tmp_path, corrupt_contents):
    run_comparison = partial(compare, ["q-learning"], build_random_mdp(0), 80, 2, output=tmp_path)
    expected = run_comparison()
    next(tmp_path.glob("runs/*")).write_bytes(corrupt_contents)
    assert_runs_equal(run_comparison(), expected)


def test_changed_settings_never_reuse_a_run(tmp_path):
    def build_constant_policy_agents(action):
        policy = np.full(4, action)
        return {"A": lambda env, seed: drl.SCPE(env, policy, seed=seed)}

    base = {
        "agents": build_constant_policy_agents(0),
        "env": "CombinationLock-v0",
        "total_timesteps": 80,
        "seeds": 1,
    }
    base["env_kwargs"] = {"n_states": 4}
    changes = [
        {},
        {"agents": build_constant_policy_agents(1)},
        {"agents": {"A": "q-learning"}},
        {"agents": {"A": "q-learning:omega=0.9"}},
        {"env_kwargs": {"n_states": 4, "goal_reward": 1}},
        {"env": build_random_mdp(0), "env_kwargs": None},
        {"env": build_random_mdp(1), "env_kwargs": None},
        {"total_timesteps": 160},
        {"checkpoints": 2},
        {"seeds": [1]},
    ]
    for change in changes:
        assert_runs_equal(compare(**base | change, output=tmp_path), compare(**base | change))
    assert len(list(tmp_path.glob("runs/*"))) == len(changes)


def test_full_disk_preserves_saved_runs(tmp_path, monkeypatch):
    run_comparison = partial(compare, ["q-learning"], build_random_mdp(0), 80, output=tmp_path)
    first = run_comparison(seeds=2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OSError, match=r"No space left.*seed2"):
            run_comparison(seeds=5)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
    pd.testing.assert_frame_equal(run_comparison(seeds=5)[: len(first)], first)


@pytest.mark.parametrize("has_output", [False, True])
def test_error_note_names_the_agent_and_seed(has_output, tmp_path):
    output = tmp_path if has_output else None
    with pytest.raises(ValueError, match="omega") as caught:
        compare({"bad": "q-learning:omega=7"}, build_random_mdp(0), 80, [4], output=output)
    assert caught.value.__notes__ == ["in the run of 'bad' with seed 4"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agents": {}}, "agents is empty"),
        ({"agents": [drl.QLearning]}, "agents must map"),
        ({"agents": {"Q": 3}}, r"agents\['Q'\] must be a factory"),
        ({"agents": {"Q": lambda env, seed: None}}, "must return an agent"),
        ({"agents": ["sarsa"]}, "no agent named 'sarsa'; choose from .*q-learning"),
        ({"agents": ["q-learning:omega"]}, "name=value"),
        ({"env": "Nowhere-v0"}, "cannot make the env 'Nowhere-v0'"),
        ({"env": 3}, "env must be"),
        ({"env_kwargs": {"size": 3}}, "env_kwargs"),
        ({"total_timesteps": 0}, "total_timesteps"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "seeds"),
        ({"seeds": [-1]}, "seeds"),
        ({"checkpoints": [100]}, "checkpoints"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_invalid_argument_is_named_in_the_error(change, message):
    valid_arguments = {"agents": ["q-learning"], "env": build_random_mdp(0), "total_timesteps": 80}
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**valid_arguments | change)


def test_partial_with_a_keyword_of_another_agent_trains_with_a_warning():
    agents = {"A": partial(drl.QLearning, burn_in=0)}
    with pytest.warns(UserWarning, match="A: QLearning ignores burn_in"):
        runs = drl.compare(agents, "FrozenLake-v1", 10, seeds=1, progress_bar=False)
    assert runs["samples"].max() == 10
