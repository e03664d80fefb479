import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("sb3_contrib")

from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed

from drl_agents.deep import C51, D4PG, IQN, SDPG, VDGL, PrioritizedReplayBuffer, return_distribution
from drl_agents.deep.prioritized import SumTree
from tests.drl_agents.deep.helpers import RandomObservationEnv, build_env


def add_steps(buffer, step_count):
    zeros = np.zeros(buffer.n_envs)
    for _ in range(step_count):
        buffer.add(zeros, zeros, zeros, zeros, zeros, [{}] * buffer.n_envs)


def build_buffer(step_count, capacity=40, **options):
    """Return a buffer of two envs."""
    set_random_seed(0)
    space = spaces.Discrete(2)
    buffer = PrioritizedReplayBuffer(capacity, space, space, "cpu", n_envs=2, **options)
    add_steps(buffer, step_count)
    return buffer


def measure_frequencies(buffer, sample_count=40_000):
    indices, _ = buffer.sample_indices(sample_count)
    return np.bincount(indices, minlength=2 * buffer.size()) / sample_count


@settings(max_examples=25, deadline=None, derandomize=True)
@given(leaf_count=st.integers(1, 5000), seed=st.integers(0, 1000))
def test_sum_tree_agrees_with_a_search_of_the_cumulative_sum(leaf_count, seed):
    rng = np.random.default_rng(seed)
    tree, leaves = SumTree(leaf_count), np.zeros(leaf_count)
    for _ in range(3):
        indices = np.unique(rng.integers(leaf_count, size=50))
        leaves[indices] = rng.lognormal(sigma=8, size=indices.size)
        tree.set_leaves(indices, leaves[indices])
    fractions = rng.random(100)
    expected = leaves.cumsum().searchsorted(fractions * leaves.sum(), side="right")
    assert_array_equal(tree.find_leaves(fractions), expected)
    assert tree.total == pytest.approx(leaves.sum())
    assert leaves[tree.find_leaves(np.array([0.0, 1.0]))].all()


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_probabilities_and_weights_follow_the_formula_at_any_scale(scale):
    buffer = build_buffer(15, alpha=0.5, beta=0.7, uniform_fraction=0.2)
    losses = np.arange(30.0) ** 2
    buffer.update_priorities(np.arange(30), scale * losses)
    expected = 0.8 * losses**0.5 / np.sum(losses**0.5) + 0.2 / 30
    assert_allclose(measure_frequencies(buffer), expected, atol=0.002)
    indices, weights = buffer.sample_indices(64)
    assert_allclose(weights, (30 * expected[indices]) ** -0.7, rtol=1e-5)


def test_default_weights_make_batches_of_any_size_unbiased():
    buffer = build_buffer(3)
    buffer.update_priorities(np.arange(6), [0, 0, 1, 5, 30, 100])
    indices, weights = np.hstack([buffer.sample_indices(3) for _ in range(3000)])
    assert_allclose(np.bincount(indices.astype(int), weights) / weights.size, 1 / 6, atol=0.03)


def test_new_and_unseen_transitions_get_the_highest_loss_of_the_latest_batch():
    buffer = build_buffer(2, capacity=6, alpha=1, uniform_fraction=1e-9)
    buffer.update_priorities([0, 1], [100, 300])
    assert_allclose(measure_frequencies(buffer), [0.1, 0.3, 0.3, 0.3], atol=1e-3)
    buffer.update_priorities([2, 3], [1, 3])
    add_steps(buffer, 2)  # The second step overwrites the oldest.
    assert_allclose(measure_frequencies(buffer), np.array([3, 3, 1, 3, 3, 3]) / 16, atol=1e-3)


def test_sampling_is_uniform_without_positive_losses_and_after_reset():
    buffer = build_buffer(2)
    buffer.update_priorities([0, 1], [0, 0])
    assert_allclose(measure_frequencies(buffer), 0.25, atol=0.01)
    buffer.update_priorities([3], [1])
    buffer.reset()
    add_steps(buffer, 1)
    assert_allclose(measure_frequencies(buffer), 0.5, atol=0.01)


def test_pickled_buffer_keeps_its_priorities():
    buffer = build_buffer(2)
    buffer.update_priorities([0, 1, 2, 3], [1, 2, 3, 40])
    copy = pickle.loads(pickle.dumps(buffer))
    assert_allclose(measure_frequencies(copy), measure_frequencies(buffer), atol=0.005)


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"beta": 1.5}, {"beta": lambda _: -1}, {"uniform_fraction": 0}]
)
def test_invalid_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build_buffer(0, **options)


@pytest.mark.parametrize(
    ("indices", "losses", "message"),
    [([4], [1], "from 0 to 3"), ([0], [np.nan], "finite"), ([0, 1], [1], "shape")],
)
def test_invalid_priorities_are_rejected(indices, losses, message):
    with pytest.raises(ValueError, match=message):
        build_buffer(2).update_priorities(indices, losses)


class MaskedEnv(RandomObservationEnv):
    """Dict observations. With discrete actions the last is masked, and taking it is an error."""

    def __init__(self, action_space):
        components = {"position": spaces.Box(0, 1, (2,)), "item": spaces.Discrete(3)}
        super().__init__(spaces.Dict(components), action_space)

    def action_masks(self):
        return np.array([True, True, False])

    def step(self, action):
        assert np.all(action != 2)
        return super().step(np.ravel(action)[0])


@pytest.mark.parametrize("algorithm", [C51, IQN, D4PG, SDPG, VDGL])
def test_agent_sets_priorities_and_follows_the_schedule_of_beta(algorithm):
    action_space = spaces.Box(-1, 1) if algorithm in (D4PG, SDPG) else spaces.Discrete(3)
    envs = make_vec_env(lambda: MaskedEnv(action_space), 2)
    arguments = (envs, lambda _: 1) if algorithm is VDGL else ("MultiInputPolicy", envs)
    model = algorithm(
        *arguments,
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs={"beta": lambda progress_remaining: 1 - progress_remaining},
        n_steps=3,
        learning_starts=20,
        train_freq=2,
        gradient_steps=1,
        batch_size=16,
        seed=0,
    ).learn(40)
    _, weights = model.replay_buffer.sample_indices(4000)
    assert np.ptp(weights) > 0.01
    assert weights.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("beta", "low", "high"), [(1, 0.07, 0.13), (0, 0.17, 0.5)])
def test_only_complete_weights_give_the_probability_of_a_rare_reward(beta, low, high):
    model = C51(
        "MlpPolicy",
        build_env([[[(0.9, 0, 0, True), (0.1, 0, 1, True)]]]),
        replay_buffer_class=PrioritizedReplayBuffer,
        replay_buffer_kwargs={"beta": beta},
        policy_kwargs={"net_arch": [], "n_atoms": 2, "v_min": 0, "v_max": 1},
        learning_rate=lambda progress_remaining: 0.1 * progress_remaining,
        learning_starts=100,
        train_freq=8,
        gradient_steps=1,
        batch_size=128,
        seed=0,
    ).learn(1200)
    assert low < return_distribution(model, 0).mean() < high


def test_algorithm_that_sets_no_priorities_gets_a_warning():
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=PrioritizedReplayBuffer)
    with pytest.warns(UserWarning, match="samples uniformly"):
        model.learn(104)
