import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

from drl_envs import FiniteMDPEnv
from tests.drl_envs.models import (
    COPY_FUNCTIONS,
    SMALL_ENV_KWARGS,
    assert_sampled_from,
    build_random_mdp,
    build_random_table,
    make_small_env,
    merge_outcomes,
)

parametrize_env_id = pytest.mark.parametrize("env_id", SMALL_ENV_KWARGS)


def collect_trajectory(env, steps=300):
    trajectory = []
    for step in range(steps):
        trajectory.append(env.step(min(step % 3, 1))[:4])
        if any(trajectory[-1][2:]):
            trajectory.append(env.reset()[0])
    return trajectory


@parametrize_env_id
@pytest.mark.filterwarnings("error")
def test_gymnasium_env_checker_emits_no_warning(env_id):
    check_env(gym.make(env_id))
    check_env(make_small_env(env_id, render_mode="rgb_array").unwrapped)
    # An env made from a spec has a TimeLimit wrapper for the spec's limit.
    spec = gym.envs.registration.EnvSpec.from_json(make_small_env(env_id).spec.to_json())
    check_env(gym.make(spec).unwrapped)
    assert spec.max_episode_steps == make_small_env(env_id).step_limit


@parametrize_env_id
def test_sb3_env_checker_emits_no_warning(env_id, recwarn):
    checker = pytest.importorskip("stable_baselines3.common.env_checker")
    recwarn.clear()
    checker.check_env(gym.make(env_id))
    checker.check_env(make_small_env(env_id, render_mode="ansi").unwrapped, skip_render_check=False)
    assert not recwarn.list


@pytest.mark.parametrize("class_name", ["DummyVecEnv", "SubprocVecEnv"])
def test_sb3_vec_env_matches_single_env(class_name):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    make_vec_env = pytest.importorskip("stable_baselines3.common.env_util").make_vec_env
    envs = make_vec_env(
        "drl_envs:Inventory-v0", 1, seed=3, vec_env_cls=getattr(vec_env, class_name)
    )
    single_env = gym.make("Inventory-v0")
    try:
        assert envs.reset()[0] == single_env.reset(seed=3)[0]
        for _ in range(7):
            states, rewards, _, _ = envs.step(np.array([4]))
            assert (states[0], rewards[0]) == single_env.step(4)[:2]
        assert (envs.env_method("action_masks")[0] == single_env.action_masks()).all()
        assert envs.get_images()[0].shape[2] == 3
    finally:
        envs.close()


def test_step_and_reset_frequencies_match_the_model():
    env, table = FiniteMDPEnv(build_random_mdp(0)), build_random_table(0)
    env.reset(seed=0)
    assert_sampled_from([env.reset()[0] for _ in range(3000)], {0: 0.5, 2: 0.2, 3: 0.3})
    for state, action in np.ndindex(4, 3):
        steps = []
        for _ in range(3000):
            env.s = state
            steps.append(env.step(action)[:3])
        assert_sampled_from(steps, merge_outcomes(table[state][action]))
    assert list(map(type, env.step(0))) == [int, float, bool, bool, dict]


@parametrize_env_id
def test_seed_or_assigned_generator_determines_the_trajectory(env_id):
    env = make_small_env(env_id)
    env.reset(seed=1)
    expected = collect_trajectory(env)
    env.reset(seed=2)
    assert collect_trajectory(env) != expected
    env.reset(seed=1)
    assert collect_trajectory(env) == expected
    env.np_random = np.random.default_rng(1)
    env.reset()
    assert collect_trajectory(env) == expected


@pytest.mark.parametrize("clone", COPY_FUNCTIONS)
@pytest.mark.parametrize("env_id", [*SMALL_ENV_KWARGS, None])
def test_copy_continues_the_episode_independently(env_id, clone):
    env = (
        make_small_env(env_id, max_episode_steps=9) if env_id else FiniteMDPEnv(build_random_mdp(0))
    )
    env.reset(seed=0)
    collect_trajectory(env, 13)
    duplicate = clone(env)
    assert collect_trajectory(duplicate) == collect_trajectory(env)
    assert not duplicate.unwrapped.mdp.rewards.flags.writeable


def test_registered_envs_share_their_model_and_pickle_without_it():
    env = gym.make("CombinationLock-v0", n_states=321, render_mode="rgb_array")
    env.reset()
    collect_trajectory(env)
    env.render()
    assert gym.make("CombinationLock-v0", n_states=321).mdp is env.mdp
    serialised, rewards = pickle.dumps(env), env.mdp.rewards
    del env
    assert len(serialised) < 5000
    np.testing.assert_array_equal(pickle.loads(serialised).mdp.rewards, rewards)


@pytest.mark.parametrize("action", [1, np.int64(1), np.uint8(1), np.array(1)])
def test_step_accepts_python_and_numpy_integers(action):
    env = gym.make("CombinationLock-v0")
    env.reset()
    assert [env.step(action)[0] for _ in range(300)] == list(range(1, 301))


@pytest.mark.parametrize(
    "action",
    [-1, 2, np.array(2), 10**30, 1.0, 0.5, np.nan, np.array(1.0), np.array([1]), [1], "1", None],
)
def test_invalid_action_raises_and_leaves_state_unchanged(action):
    env = make_small_env("CombinationLock-v0")
    env.reset()
    with pytest.raises((ValueError, TypeError), match="action must be"):
        env.step(action)
    assert env.step(1)[0] == 1


@pytest.mark.parametrize(
    "call", [lambda env: env.step(0), lambda env: env.render(), lambda env: env.action_masks()]
)
def test_call_before_reset_raises(call):
    with pytest.raises(ResetNeeded):
        call(make_small_env("NoisyGrid-v0", render_mode="ansi"))


def test_invalid_model_or_render_mode_raises():
    with pytest.raises(TypeError, match="mdp must be a FiniteMDP"):
        FiniteMDPEnv(build_random_table(0))
    with pytest.raises(ValueError, match="render_mode"):
        FiniteMDPEnv(build_random_mdp(0), render_mode="svg")


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "expected_step"),
    [
        ("CombinationLock-v0", {"n_states": 2}, 100),
        ("CombinationLock-v0", {"n_states": 70}, 700),
        ("CombinationLock-v0", {"step_limit": 7}, 7),
        ("CombinationLock-v0", {"n_states": 2, "step_limit": None}, None),
        ("NoisyGrid-v0", {"size": 9}, 810),
        ("NoisyGrid-v0", {"max_episode_steps": 5}, 5),
    ],
)
def test_every_episode_is_truncated_at_the_step_limit(env_id, env_kwargs, expected_step):
    env = gym.make(env_id, **env_kwargs)
    for _ in range(2):
        env.reset()
        assert next((step for step in range(1, 1000) if env.step(0)[3]), None) == expected_step


def test_transition_table_view_implements_mapping():
    table = make_small_env("CombinationLock-v0").P
    assert list(table) == list(range(6))
    assert list(table[0].items()) == [(0, [(1, 0, 0, False)]), (1, [(1, 1, -0.01, False)])]
    assert table[np.int64(4)][np.int8(1)] == [(1, 5, 15, True)]
    assert not any(key in table for key in (-1, 6, "0"))
    assert 2 not in table[0]
