import copy
import inspect

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy.stats import norm

pytest.importorskip("sb3_contrib")

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from drl_agents import CVaR, ProbabilityAbove, ReturnDistribution
from drl_agents.deep import D4PG, SDPG, return_distribution
from drl_agents.deep.scaling import PopArtLinear
from tests.drl_agents.deep.helpers import RandomObservationEnv, has_equal_weights

SMALL_HEADS = {D4PG: {"n_atoms": 31}, SDPG: {"n_samples": 8}}
parametrize_algorithms = pytest.mark.parametrize("algorithm", [D4PG, SDPG])


class SequenceEnv(gym.Env):
    """One step for each function (action, rng) -> reward. The observation is the step's index."""

    def __init__(self, *reward_functions):
        self.reward_functions = reward_functions
        self.observation_space = spaces.Discrete(len(reward_functions))
        self.action_space = spaces.Box(0, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = 0
        return 0, {}

    def step(self, action):
        reward = self.reward_functions[self.index](float(action[0]), self.np_random)
        self.index = (self.index + 1) % len(self.reward_functions)
        return self.index, reward, self.index == 0, False, {}


class RecordingEnv(RandomObservationEnv):
    """Records its actions, which must be in the action space. Episodes last five steps."""

    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.actions = []

    def step(self, action):
        assert action in self.action_space
        self.actions.append(action)
        is_done = len(self.actions) % 5 == 0
        return self.observation_space.sample(), float(action.sum()), is_done, False, {}


def build_small_agent(algorithm, env="Pendulum-v1", policy="MlpPolicy", **kwargs):
    defaults = {"policy_kwargs": {"net_arch": [8]}, "buffer_size": 100, "learning_starts": 10}
    return algorithm(policy, env, **defaults | {"batch_size": 8, "seed": 0} | kwargs)


def train_briefly(algorithm, env, **kwargs):
    """Return an agent after 300 updates on 1,500 transitions, most of them uniformly random."""
    return algorithm(
        "MlpPolicy",
        env,
        learning_rate=lambda progress_remaining: 0.02 * min(0.6, 3 * progress_remaining),
        policy_kwargs={"net_arch": {"pi": [], "qf": [32, 32]}} | SMALL_HEADS[algorithm],
        learning_starts=1200,
        train_freq=10,
        batch_size=64,
        tau=0.1,
        seed=0,
        **kwargs,
    ).learn(1500)


@pytest.mark.parametrize(("algorithm", "scale"), [(D4PG, 1e4), (SDPG, 1e-4)])
def test_agent_learns_the_best_action_and_its_distribution(algorithm, scale):
    env = SequenceEnv(
        lambda action, rng: scale * (1 - 8 * (action - 0.7) ** 2),
        lambda action, rng: scale * rng.normal(2, 2),
    )
    model = train_briefly(algorithm, env, gamma=0.5)
    assert model.predict(0)[0] == pytest.approx([0.7], abs=0.12)
    # The best return is N(2, 1), and that of the action 0.2 has the mean 0.
    quantiles = norm.ppf((np.arange(100) + 0.5) / 100, loc=2)
    exact = ReturnDistribution(scale * quantiles, np.full(100, 0.01))
    assert return_distribution(model, 0).wasserstein_distance(exact) < 0.25 * scale
    assert return_distribution(model, 0, [0.2]).mean() == pytest.approx(0, abs=0.3 * scale)


@pytest.mark.parametrize(
    ("algorithm", "objective"), [(D4PG, CVaR(0.25)), (SDPG, ProbabilityAbove(0))]
)
def test_objective_avoids_the_risk_that_maximises_the_mean(algorithm, objective):
    env = SequenceEnv(lambda stake, rng: 1 + stake * rng.normal(1, 4))
    model = train_briefly(algorithm, env, objective=objective)
    assert model.predict(0)[0] < 0.25


@parametrize_algorithms
def test_agent_with_an_objective_runs_in_a_wrapped_env_after_loading(algorithm, tmp_path):
    model = build_small_agent(algorithm, objective=CVaR(0.5), horizon=4).learn(14)
    model.save(tmp_path / "model")

    def run_episode(agent):
        envs = make_vec_env(lambda: agent.wrap(gym.make("Pendulum-v1", 4)), seed=0)
        return evaluate_policy(agent, envs, 1)

    assert run_episode(algorithm.load(tmp_path / "model")) == run_episode(model)


@parametrize_algorithms
@pytest.mark.parametrize(
    ("policy", "observation_space"),
    [
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
        ("CnnPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8)),
        ("MultiInputPolicy", spaces.Dict({"a": spaces.Box(0, 1), "b": spaces.Discrete(3)})),
    ],
)
def test_actions_lie_in_an_asymmetric_matrix_space(algorithm, policy, observation_space):
    low = np.array([[0.1, -7], [3, 0]], np.float32)
    action_space = spaces.Box(low, low + np.float32(0.3))
    envs = make_vec_env(lambda: RecordingEnv(observation_space, action_space), 2)
    model = build_small_agent(algorithm, envs, policy, n_steps=3, exploration_std=3).learn(14)
    observation = observation_space.sample()
    action, _ = model.predict(observation)
    assert action in action_space
    assert model.predict(envs.reset())[0].shape == (2, 2, 2)
    chosen = return_distribution(model, observation, action)
    assert chosen.mean() == pytest.approx(return_distribution(model, observation).mean(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "expected_std"),
    [({"exploration_std": 0.1}, 0.5), ({"action_noise": NormalActionNoise([0], [0.02])}, 0.1)],
)
def test_exploration_noise_is_in_half_widths_of_the_action_space(options, expected_std):
    env = RecordingEnv(spaces.Discrete(1), spaces.Box(10, 20))
    model = build_small_agent(D4PG, env, learning_starts=0, gradient_steps=0, **options).learn(300)
    assert np.std(env.actions) == pytest.approx(expected_std, rel=0.15)
    assert np.mean(env.actions) == pytest.approx(model.predict(0)[0][0], abs=0.1)


@parametrize_algorithms
def test_seeded_run_is_reproducible_and_survives_copying(algorithm, tmp_path):
    model = build_small_agent(algorithm).learn(14)
    assert has_equal_weights(model.policy, build_small_agent(algorithm).learn(14).policy)
    model.policy.save(tmp_path / "policy")
    assert has_equal_weights(model.policy, type(model.policy).load(tmp_path / "policy"))
    agents = model, copy.deepcopy(model)
    for agent in agents:
        agent.set_random_seed(1)
        agent.learn(14)
    assert has_equal_weights(*(agent.policy for agent in agents))


def test_saturated_actor_moves_back_towards_its_linear_range():
    model = build_small_agent(D4PG, learning_rate=0.1)
    bias = model.policy.actor.output.bias
    bias.data.fill_(30)  # The slope of tanh is exactly 0 there.
    model.learn(14)
    assert bias.item() < 29.8


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.norm = torch.nn.BatchNorm1d(3)

    def forward(self, observations):
        return self.norm(observations)


@parametrize_algorithms
def test_target_networks_equal_the_online_ones_at_tau_one(algorithm):
    policy_kwargs = {"net_arch": [8], "features_extractor_class": BatchNormExtractor}
    policy = build_small_agent(algorithm, tau=1, policy_kwargs=policy_kwargs).learn(14).policy
    for online, target in (
        (policy.actor, policy.actor_target),
        (policy.critic, policy.critic_target),
    ):
        for name, tensor in online.state_dict().items():
            if not name.endswith("batch_count"):
                assert_allclose(target.state_dict()[name], tensor, atol=1e-6, err_msg=name)
    # In training mode, batch normalisation refuses a single observation.
    assert policy.predict(np.ones(3))[0].shape == (1,)


def test_pop_art_layer_tracks_the_moments_and_keeps_its_outputs():
    torch.manual_seed(0)
    layer, features = PopArtLinear(3, 2), torch.randn(4, 3)
    batches = torch.randn(3, 50, 2) * torch.tensor([1e3, 1e-3]) + torch.arange(3.0)[:, None, None]
    with torch.no_grad():
        layer.update_moments(batches[0])
        outputs = layer(features)
        for batch in batches[1:]:
            layer.update_moments(batch)
        assert_allclose(layer(features), outputs, rtol=1e-4, atol=1e-6)
    assert_allclose(layer.shift, batches.mean(dim=(0, 1)), rtol=1e-4)
    assert_allclose(layer.scale, batches.std(dim=(0, 1), correction=0), rtol=1e-4)


@parametrize_algorithms
@pytest.mark.parametrize("reward", [0, 5])
def test_constant_returns_stay_finite(algorithm, reward):
    model = build_small_agent(algorithm, SequenceEnv(lambda action, rng: reward)).learn(14)
    assert all(each.isfinite().all() for each in model.policy.state_dict().values())


def test_load_applies_or_refuses_options_and_refuses_another_agent(tmp_path):
    build_small_agent(SDPG).save(path := tmp_path / "model")
    assert SDPG.load(path, kappa=2).policy.critic.head.kappa == 2
    with pytest.raises(ValueError, match="not saved by D4PG"):
        D4PG.load(path)
    build_small_agent(D4PG).save(path)
    with pytest.raises(ValueError, match="n_atoms=101"):
        D4PG.load(path, n_atoms=51)


def test_signature_lists_shared_keywords_and_head_options():
    assert {"objective", "n_steps", "n_atoms"} < inspect.signature(D4PG).parameters.keys()
    assert {"objective", "n_steps", "n_samples"} < inspect.signature(SDPG).parameters.keys()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env": "CartPole-v1"}, ValueError, "Box of floats"),
        (
            {"env": RecordingEnv(spaces.Box(0, 1), spaces.Box(0, 3, dtype=int))},
            ValueError,
            "floats",
        ),
        ({"env": RecordingEnv(spaces.Box(0, 1), spaces.Box(0, np.inf))}, ValueError, "finite"),
        ({"n_atoms": 5}, TypeError, "SDPG.*n_atoms"),
        ({"n_samples": 1}, ValueError, "n_samples"),
        ({"tau": 0}, ValueError, "tau"),
        ({"gamma": 2}, ValueError, "gamma"),
        ({"exploration_std": -1}, ValueError, "exploration_std"),
    ],
)
def test_invalid_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        build_small_agent(SDPG, **arguments)
