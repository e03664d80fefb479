import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from drl_envs import FiniteMDP, FiniteMDPEnv, FiniteMDPVectorEnv
from tests.drl_envs.models import (
    COPY_FUNCTIONS,
    SMALL_ENV_KWARGS,
    assert_sampled_from,
    build_random_mdp,
    build_random_table,
    make_small_env,
    merge_outcomes,
)


def build_deterministic_mdp():
    """Return a model without randomness, on which any two vector envs must agree exactly."""
    table = [[[(1, t, s + 0.5 * t, t == 3)] for t in (s // 2, min(s + 1, 3))] for s in range(4)]
    return FiniteMDP.from_outcomes(table, action_mask=[[1, 1], [0, 1], [1, 0], [1, 1]])


def select_info_entries(info):
    """Return, for each key of a vector `info`, its mask and the entries that it selects."""
    return {
        key: (
            info[f"_{key}"].tolist(),
            select_info_entries(value)
            if isinstance(value, dict)
            else value[info[f"_{key}"]].tolist(),
        )
        for key, value in info.items()
        if not key.startswith("_")
    }


def assert_results_equal(actual, expected):
    for actual_array, expected_array in zip(actual[:-1], expected[:-1], strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
    assert select_info_entries(actual[-1]) == select_info_entries(expected[-1])


@pytest.mark.parametrize("step_limit", [None, 1, 5])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_results_match_sync_vector_env(mode, step_limit):
    mdp, rng = build_deterministic_mdp(), np.random.default_rng(0)
    native_envs = FiniteMDPVectorEnv(mdp, 6, max_episode_steps=step_limit, autoreset_mode=mode)
    sync_envs = SyncVectorEnv(
        [lambda: FiniteMDPEnv(mdp, step_limit=step_limit)] * 6, autoreset_mode=mode
    )
    assert native_envs.metadata == sync_envs.metadata
    assert (native_envs.observation_space, native_envs.action_space) == (
        sync_envs.observation_space,
        sync_envs.action_space,
    )
    assert_results_equal(native_envs.reset(seed=0), sync_envs.reset(seed=0))
    for actions in rng.integers(2, size=(150, 6)):
        step = native_envs.step(actions)
        assert_results_equal(step, sync_envs.step(actions))
        np.testing.assert_array_equal(native_envs.action_masks(), step[4]["action_mask"])
        reset_mask = (rng.random(6) < 0.03) | (
            (step[2] | step[3]) & (mode is AutoresetMode.DISABLED)
        )
        for array in step[:4]:
            array[:] = 1  # The returned arrays must not alias the env's state.
        if reset_mask.any():
            assert_results_equal(
                *(env.reset(options={"reset_mask": reset_mask}) for env in (native_envs, sync_envs))
            )


def test_step_and_reset_frequencies_match_the_model():
    envs, table = FiniteMDPVectorEnv(build_random_mdp(0), 30_000), build_random_table(0)
    states, _ = envs.reset(seed=0)
    assert_sampled_from(states.tolist(), {0: 0.5, 2: 0.2, 3: 0.3})
    actions = np.arange(30_000) % 3
    steps = np.stack(envs.step(actions)[:3], axis=1)
    for state, action in set(zip(states.tolist(), actions.tolist(), strict=True)):
        samples = map(tuple, steps[(states == state) & (actions == action)].tolist())
        assert_sampled_from(samples, merge_outcomes(table[state][action]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", SMALL_ENV_KWARGS)
def test_make_vec_returns_native_env_that_seeds_pickles_and_renders(env_id):
    envs = gym.make_vec(env_id, 8, render_mode="ansi", **SMALL_ENV_KWARGS[env_id])
    assert isinstance(envs, FiniteMDPVectorEnv)
    actions = np.random.default_rng(0).integers(2, size=(40, 8))

    def collect_trajectory(envs):
        return np.array([envs.step(row)[:4] for row in actions]).tolist()

    for seed in (1, list(range(8))):
        envs.reset(seed=seed)
        expected = collect_trajectory(envs)
        assert collect_trajectory(pickle.loads(pickle.dumps(envs))) == collect_trajectory(envs)
        envs.reset(seed=seed)
        assert collect_trajectory(envs) == expected
    assert envs.reset(seed=2)[0] in envs.observation_space
    assert envs.render() == 8 * (make_small_env(env_id, render_mode="ansi").render_state(0),)
    assert collect_trajectory(envs) != expected


@pytest.mark.parametrize("clone", COPY_FUNCTIONS)
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_copy_continues_the_episodes_independently(mode, clone):
    envs = FiniteMDPVectorEnv(build_random_mdp(0), 8, max_episode_steps=4, autoreset_mode=mode)
    actions = np.random.default_rng(0).integers(3, size=(30, 8))
    envs.reset(seed=0)
    for row in actions[:7]:
        envs.step(row)
    duplicate = clone(envs)
    expected_results = [envs.step(row) for row in actions[7:]]
    for row, expected in zip(actions[7:], expected_results, strict=True):
        assert_results_equal(duplicate.step(row), expected)


@pytest.mark.parametrize(
    ("step_limit", "expected_step"), [(None, 100), (3, 3), (150, 150), (-1, None)]
)
def test_max_episode_steps_replaces_the_step_limit(step_limit, expected_step):
    envs = gym.make_vec("CombinationLock-v0", 2, n_states=5, max_episode_steps=step_limit)
    envs.reset()
    assert (
        next((step for step in range(1, 200) if envs.step([0, 0])[3].all()), None) == expected_step
    )


def test_gymnasium_vector_wrapper_records_episode_returns():
    envs = gym.make_vec("CombinationLock-v0", 2, n_states=3)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset()
    for _ in range(6):
        envs.step(np.array([1, 0]))
    assert list(envs.return_queue) == pytest.approx([14.99, 14.99])


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([0, -1], r"actions\[1\] must be from 0 to 1, not -1"),
        ([2, 0], r"actions\[0\] must be from 0 to 1, not 2"),
        ([0, np.nan], "actions must be integers"),
        (1, r"actions must have shape \(2,\)"),
        ([[0], [1]], r"actions must have shape \(2,\)"),
    ],
)
def test_invalid_actions_raise_and_leave_states_unchanged(actions, message):
    envs = FiniteMDPVectorEnv(build_deterministic_mdp(), 2)
    envs.reset()
    with pytest.raises((ValueError, TypeError), match=message):
        envs.step(actions)
    assert envs.step(np.array([1, 0], np.uint64))[0].tolist() == [1, 0]


def test_step_raises_until_every_sub_environment_is_reset():
    envs = FiniteMDPVectorEnv(
        build_deterministic_mdp(), 2, max_episode_steps=1, autoreset_mode="Disabled"
    )
    with pytest.raises(ResetNeeded):
        envs.step([0, 0])
    with pytest.raises(ResetNeeded):
        envs.reset(options={"reset_mask": [True, False]})
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": [True, False]})
    with pytest.raises(ResetNeeded, match="sub-environment 1 has ended"):
        envs.step([0, 0])


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [
        ({"num_envs": 0}, "num_envs must be at least 1"),
        ({"num_envs": 10**10}, r"num_envs needs 10,000,000,000 .* GiB"),
        ({"max_episode_steps": 0}, "max_episode_steps must be at least 1"),
        ({"autoreset_mode": "never"}, "autoreset_mode must be one of"),
        ({"model": gym.make("FrozenLake-v1")}, "model must be a FiniteMDP"),
    ],
)
def test_invalid_argument_error_names_the_parameter(env_kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FiniteMDPVectorEnv(**{"model": build_deterministic_mdp()} | env_kwargs)


def test_rendering_above_size_limit_raises():
    envs = gym.make_vec("NoisyGrid-v0", 10_000, render_mode="rgb_array")
    envs.reset()
    with pytest.raises(ValueError, match="10,000 × 600 × 600 × 3"):
        envs.render()
