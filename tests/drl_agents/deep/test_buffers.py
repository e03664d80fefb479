"""The replay buffer's n-step transitions against a loop over the stored steps."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("sb3_contrib")

import torch

from drl_agents.deep import C51
from drl_agents.deep.buffers import TransitionBuffer
from drl_agents.deep.device_storage import DeviceArray
from tests.drl_agents.deep.helpers import (
    build_constant_reward_env,
    build_small_agent,
    has_equal_weights,
)

CAPACITY, GAMMA = 6, 0.5


@given(st.integers(0, 2**31), st.integers(1, 20), st.integers(1, 3), st.integers(1, 8))
def test_n_step_transitions_match_loop(seed, step_count, n_envs, n_steps):
    rng, shape = np.random.default_rng(seed), (step_count, n_envs)
    rewards = rng.normal(size=shape)
    dones, truncated, is_random = rng.random((3, *shape)) < [[[0.25]], [[0.5]], [[0.2]]]
    truncated &= dones
    space = spaces.Dict(step=spaces.Discrete(21))
    buffer = TransitionBuffer(
        CAPACITY * n_envs, space, spaces.Discrete(2), "cpu", n_envs, n_steps=n_steps, gamma=GAMMA
    )
    for step in range(step_count):
        steps, infos = (
            np.full(n_envs, step),
            [{"TimeLimit.truncated": each} for each in truncated[step]],
        )
        buffer.annotate("is_random", is_random[step])
        buffer.add(
            {"step": steps}, {"step": steps + 1}, 0 * steps, rewards[step], dones[step], infos
        )

    indices = np.arange(buffer.size() * n_envs)
    batch, _ = buffer.gather_batch(indices)
    for index in indices:
        first = last = int(batch.observations["step"][index])
        env = index % n_envs
        while last + 1 < min(first + n_steps, step_count) and not (
            dones[last, env] or is_random[last + 1, env]
        ):
            last += 1
        expected = sum(GAMMA ** (t - first) * rewards[t, env] for t in range(first, last + 1))
        is_terminal = dones[last, env] and not truncated[last, env]
        assert batch.next_observations["step"][index] == last + 1
        assert float(batch.rewards[index]) == pytest.approx(expected, abs=1e-5)
        assert batch.discounts[index] == (0 if is_terminal else GAMMA ** (last + 1 - first))


@given(st.lists(st.integers(1, 15), max_size=6))
def test_device_array_follows_ring_buffer(batch_sizes):
    array, count = np.zeros((CAPACITY, 2, 1)), 0
    mirror = DeviceArray(array, torch.device("cpu"))
    for batch_size in batch_sizes:
        for _ in range(batch_size):
            array[count % CAPACITY], count = [[count], [-count]], count + 1
        stored = 2 * min(count, CAPACITY)
        np.testing.assert_array_equal(
            mirror.take_rows(torch.arange(stored), count), array.reshape(-1, 1)[:stored]
        )


def test_n_step_transition_ends_at_reset_between_learn_calls():
    agent = build_small_agent(
        C51,
        build_constant_reward_env(1),
        gamma=1,
        n_steps=3,
        learning_starts=0,
        gradient_steps=0,
        exploration_initial_eps=0,
        exploration_final_eps=0,
    )
    batch, _ = agent.learn(4).learn(4).replay_buffer.gather_batch(np.arange(8))
    assert batch.rewards.ravel().tolist() == [3, 3, 2, 1] * 2
    assert batch.discounts.all()


def test_storing_on_device_does_not_change_training():
    agents = (
        build_small_agent(C51, buffer_size=30, replay_buffer_kwargs={"store_on_device": flag})
        for flag in (False, True)
    )
    assert has_equal_weights(*(agent.learn(60).policy for agent in agents))


def test_saved_buffer_restores_transitions(tmp_path):
    agent = build_small_agent(C51).learn(40)
    agent.save_replay_buffer(tmp_path / "buffer")
    other = build_small_agent(C51)
    other.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(
        other.replay_buffer.observations, agent.replay_buffer.observations
    )
    assert other.learn(40).replay_buffer.size() == 80
