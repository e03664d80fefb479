import random
import threading
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from drl_envs import FiniteMDP, FiniteMDPEnv, NoisyGridEnv, is_plain
from drl_envs.inspection import get_step_limit
from tests.drl_envs.models import build_random_mdp, make_small_env, merge_outcomes


class Corridor(gym.Env):
    """A third-party env whose `step` is implemented independently of its table P."""

    def __init__(self, length=30, slip_probability=0.25, goal_reward=1.0, random_start=False):
        self.observation_space, self.action_space = (
            gym.spaces.Discrete(length),
            gym.spaces.Discrete(2),
        )
        self.goal, self.slip_probability, self.goal_reward, self.random_start = (
            length - 1,
            slip_probability,
            goal_reward,
            random_start,
        )
        self.P = [
            [
                [
                    (0.75, next_state, float(next_state == self.goal), next_state == self.goal),
                    (0.25, state, 0.0, False),
                ]
                for next_state in (max(state - 1, 0), min(state + 1, self.goal))
            ]
            for state in range(length)
        ]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2)) if self.random_start else 2
        return self.state, {}

    def step(self, action):
        if random.random() < self.slip_probability:
            return self.state, 0.0, False, False, {}
        self.state = max(self.state + 2 * action - 1, 0)
        terminated = self.state == self.goal
        return self.state, self.goal_reward * terminated, terminated, False, {}


class RewardBonusWrapper(gym.Wrapper):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward + 1, *rest


class PassThroughWrapper(gym.Wrapper):
    label = "no effect on the dynamics"


def override_method(method, base_class):
    return type("Custom", (base_class,), {method: lambda self, *args, **kwargs: None})


def set_attributes(env, **attributes):
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    "env", [FrozenLakeEnv(map_name="8x8"), TaxiEnv(), CliffWalkingEnv(is_slippery=True)], ids=str
)
def test_from_env_reads_toy_text_table_without_side_effects(env):
    state, _ = env.reset(seed=0)
    initial_snapshot = env.np_random.bit_generator.state
    mdp = FiniteMDP.from_env(env)
    assert (env.s, env.np_random.bit_generator.state) == (state, initial_snapshot)
    np.testing.assert_allclose(mdp.initial_distribution, env.initial_state_distrib)
    assert mdp.action_mask.all()
    table = FiniteMDPEnv(mdp).P
    for state, action in np.ndindex(mdp.n_states, mdp.n_actions):
        assert merge_outcomes(table[state][action]) == merge_outcomes(env.P[state][action])


def test_duplicate_next_states_sum_and_keep_distinct_rewards():
    assert FiniteMDP.from_env("FrozenLake-v1").transition_tensor()[0, 0, 0] == pytest.approx(2 / 3)
    cliff = FiniteMDPEnv(FiniteMDP.from_env(CliffWalkingEnv(is_slippery=True)))
    assert {reward for _, next_state, reward, _ in cliff.P[36][0] if next_state == 36} == {-1, -100}


def test_from_env_returns_the_mdp_attribute_of_registered_envs():
    env = gym.make("Inventory-v0")
    for source in (env, "Inventory-v0", "drl_envs:Inventory-v0", gym.make_vec("Inventory-v0", 2)):
        assert FiniteMDP.from_env(source) is env.unwrapped.mdp


def test_model_preserving_wrappers_are_accepted():
    env = gym.make("FrozenLake-v1", render_mode="ansi_list", max_episode_steps=3)
    assert (
        FiniteMDP.from_env(PassThroughWrapper(wrappers.RecordEpisodeStatistics(env))).n_states == 16
    )


def test_sb3_monitor_is_accepted_but_not_plain():
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    env = monitor.Monitor(make_small_env("NoisyGrid-v0"))
    assert FiniteMDP.from_env(env) is env.unwrapped.mdp
    assert not is_plain(env)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "NoisyGrid-v0"])
@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda env: wrappers.TransformReward(env, abs), "TransformReward changes the rewards"),
        (wrappers.FlattenObservation, "FlattenObservation changes the observations"),
        (lambda env: wrappers.StickyAction(env, 0.1), "StickyAction changes the actions"),
        (
            lambda env: wrappers.TimeLimit(RewardBonusWrapper(env), 9),
            "RewardBonusWrapper overrides step",
        ),
        (wrappers.Autoreset, "Autoreset overrides step"),
        (override_method("reset", gym.Wrapper), "Custom overrides reset"),
        (lambda env: override_method("step", wrappers.TimeLimit)(env, 9), "Custom overrides step"),
        (
            lambda env: set_attributes(
                PassThroughWrapper(env), _action_space=gym.spaces.Discrete(2)
            ),
            "action space",
        ),
    ],
)
def test_model_changing_wrapper_raises(env_id, wrap, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_env(wrap(gym.make(env_id)))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (set_attributes(TaxiEnv(), fickle_passenger=True), "fickle_passenger"),
        (override_method("step", FrozenLakeEnv)(), "Custom overrides step"),
        (override_method("reset", NoisyGridEnv)(), "Custom overrides reset"),
        (set_attributes(FrozenLakeEnv(), step=print), "FrozenLakeEnv overrides step"),
        ("CartPole-v1", "CartPoleEnv has no transition table P"),
        ("Nowhere-v0", "cannot make the env 'Nowhere-v0'"),
        (gym.make_vec("FrozenLake-v1", 2), "not SyncVectorEnv"),
        (Corridor(goal_reward=2), "state 28, action 1 gave next state 29, reward 2"),
        (
            Corridor(length=5, slip_probability=0.5),
            "steps of Corridor differ from its transition table",
        ),
        (Corridor(random_start=True), "no initial_state_distrib"),
        # The attribute `isd` of old Gym is not read.
        (
            set_attributes(Corridor(random_start=True), isd=[0.5, 0.5] + 28 * [0]),
            "no initial_state_distrib",
        ),
        (
            set_attributes(Corridor(), initial_state_distrib=np.eye(30)[0]),
            "Corridor started in state",
        ),
        (
            set_attributes(Corridor(), action_space=gym.spaces.Discrete(3)),
            "30 states and 2 actions",
        ),
        (set_attributes(Corridor(), action_space=gym.spaces.Discrete(2, start=1)), "start at 0"),
        (set_attributes(Corridor(), lock=threading.Lock()), "cannot be copied"),
    ],
)
def test_env_without_a_matching_table_raises(env, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FiniteMDP.from_env(env)


def test_from_env_probes_third_party_env_without_side_effects():
    env = Corridor()
    env.reset(seed=0)
    env.step(1)
    initial_snapshot = env.state, env.np_random.bit_generator.state, random.getstate()
    mdp = FiniteMDP.from_env(env)
    assert (env.state, env.np_random.bit_generator.state, random.getstate()) == initial_snapshot
    assert mdp.initial_distribution[2] == 1
    assert mdp.transition_tensor()[4, 1, 5] == 0.75
    random_start_env = set_attributes(
        Corridor(3, random_start=True), initial_state_distrib=[0.5, 0.5, 0]
    )
    assert FiniteMDP.from_env(random_start_env).initial_distribution.tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(
    "env_kwargs",
    [{}, {"max_episode_steps": 5}, {"disable_env_checker": False, "render_mode": "ansi_list"}],
)
def test_result_of_make_is_plain_until_wrapped_further(env_kwargs):
    env = make_small_env("NoisyGrid-v0", **env_kwargs)
    assert is_plain(env)
    assert is_plain(env.unwrapped)
    assert not is_plain(PassThroughWrapper(env))
    assert not is_plain(wrappers.RecordEpisodeStatistics(env))
    assert not is_plain(wrappers.TimeLimit(wrappers.TimeLimit(env, 5), 5))


def test_is_plain_requires_an_unmodified_finite_mdp_env():
    env = FiniteMDPEnv(build_random_mdp(0))
    assert is_plain(env)
    non_plain_objects = [
        wrappers.TimeLimit(env, 1),
        override_method("step", NoisyGridEnv)(),
        gym.make("FrozenLake-v1"),
        gym.make_vec("NoisyGrid-v0", 2),
        env.mdp,
    ]
    assert not any(map(is_plain, non_plain_objects))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: gym.make("Taxi-v4"), 200),
        (lambda: gym.make("Taxi-v4").unwrapped, None),
        (lambda: gym.wrappers.TimeLimit(gym.make("FrozenLake-v1"), 500), 100),
        (lambda: gym.make("drl_envs:CombinationLock-v0", n_states=20), 200),
        (lambda: gym.make("drl_envs:CombinationLock-v0", n_states=20, max_episode_steps=9), 9),
        (lambda: gym.make("drl_envs:Inventory-v0"), None),
        (lambda: gym.make_vec("drl_envs:CombinationLock-v0", 2, n_states=20), 200),
        (lambda: gym.make_vec("FrozenLake-v1", 2, max_episode_steps=9), 9),
        (lambda: gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2)), 500),
        (lambda: gym.make_vec("FrozenLake-v1", 1, "async"), 100),
    ],
)
def test_step_limit_is_the_least_of_all_layers(make, expected):
    with closing(make()) as env:
        assert get_step_limit(env) == expected
