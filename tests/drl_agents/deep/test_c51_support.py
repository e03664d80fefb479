"""C51's adaptive support: initialisation, widening, narrowing, saving and the clipping warning."""

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("sb3_contrib")

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.accuracy.two_peaks import build_problem, score_model
from drl_agents.deep import C51, factories, return_distribution
from drl_agents.deep.ranges import ReplayRewards
from tests.drl_agents.deep.helpers import (
    build_constant_reward_env,
    build_env,
    build_small_agent,
    train_on_vector_env,
)


def build_fast_c51(env, **kwargs):
    defaults = {"seed": 0, "train_freq": 3, "target_update_interval": 21, "learning_starts": 50}
    defaults |= {"batch_size": 192, "learning_rate": LinearSchedule(1e-2, 1e-4, end_fraction=1)}
    return factories.c51(env, **defaults | kwargs)


@pytest.mark.parametrize(("scale", "gamma"), [(1e-4, 0.9), (1e6, 0.9), (1, 1)])
def test_adaptive_support_is_accurate_at_any_reward_scale(scale, gamma):
    agent = train_on_vector_env("c51", lambda: build_problem(scale, gamma)[0], 6000)
    optimal, distance = score_model(agent, build_problem(scale, gamma)[1])
    assert optimal
    assert distance < 0.15


@pytest.mark.parametrize("bounds", [{}, {"v_max": 0}, {"v_min": -10, "v_max": 0}])
def test_constant_cost_converges_to_discounted_sum(bounds):
    agent = build_fast_c51(build_constant_reward_env(-1), gamma=0.9, batch_size=64, **bounds).learn(
        1500
    )
    assert return_distribution(agent, 0).mean() == pytest.approx(-10, rel=0.03)
    assert agent.atoms[-1] == bounds.get("v_max", agent.atoms[-1])


def test_truncated_episode_is_bootstrapped():
    agent = build_fast_c51(build_constant_reward_env(1, step_limit=1), gamma=0.5).learn(500)
    assert return_distribution(agent, 0).mean() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(("early_reward", "late_reward"), [(1, 50), (0, 1e-3), (1, -20)])
def test_support_adapts_to_changed_rewards(early_reward, late_reward):
    rewards = [early_reward]
    env = gym.wrappers.TransformReward(build_env([[[(1, 0, 0, True)]]]), lambda _: rewards[-1])
    agent = build_fast_c51(env, buffer_size=100, learning_rate=1e-2).learn(100)
    rewards.append(late_reward)
    assert return_distribution(agent.learn(600), 0).mean() == pytest.approx(late_reward, rel=0.03)


def test_support_narrows_to_returns_far_from_zero_and_is_saved(tmp_path):
    env = build_env([[[(0.5, 0, 990, True), (0.5, 0, 1010, True)]]])
    agent = build_fast_c51(env).learn(800)
    assert 900 < agent.atoms[0] < 990 < 1010 < agent.atoms[-1] < 1100
    assert return_distribution(agent, 0).std() == pytest.approx(10, rel=0.05)

    agent.save(tmp_path / "agent")
    loaded = C51.load(tmp_path / "agent", env).learn(100)
    np.testing.assert_array_equal(loaded.atoms, agent.atoms)


def test_clipping_warns_once_and_suggests_bounds():
    with pytest.warns(UserWarning, match=r"\[-1, 0\] clips .* Use v_min=-10, v_max=0") as caught:
        build_fast_c51(build_constant_reward_env(-1), gamma=0.9, v_min=-1, v_max=0).learn(400)
    assert len(caught) == 1


def test_clipping_below_atom_spacing_per_step_warns():
    with pytest.warns(UserWarning, match="v_max=1000,"):
        build_fast_c51(build_constant_reward_env(1), gamma=0.999, v_min=0, v_max=900).learn(60)


def test_clipping_at_single_fixed_bound_warns():
    with pytest.warns(UserWarning, match="v_max=100,"):
        build_small_agent(C51, v_max=5).learn(200)


def test_clipped_tail_warns_at_gamma_one():
    env, _ = build_problem(gamma=1)
    with pytest.warns(UserWarning, match="v_min=-2, v_max=9,"):
        build_fast_c51(env, v_min=-2, v_max=8).learn(300)


@pytest.mark.filterwarnings("error")
def test_support_equal_to_return_range_does_not_warn():
    env, _ = build_problem(gamma=1)
    assert build_fast_c51(env, v_min=-2, v_max=9).learn(300).atoms[[0, -1]].tolist() == [-2, 9]


def test_returns_are_summed_across_buffer_wraparound():
    space = gym.spaces.Discrete(1)
    buffer, zero = ReplayBuffer(4, space, space), np.zeros(1)
    # The first two are overwritten, and the last belongs to an unfinished episode.
    for reward, done in [(99, 0), (99, 1), (4, 0), (2, 0), (-8, 1), (50, 0)]:
        buffer.add(zero, zero, zero, np.array([reward]), np.array([done]), [{}])
    assert ReplayRewards.from_buffer(buffer, None).compute_observed_range(0.5) == (-8, 4 + 1 - 2)
