"""The Stable-Baselines3 interface of every deep agent."""

import inspect
import io
import pydoc
import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("sb3_contrib")

import torch
from sb3_contrib import QRDQN
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from drl_agents import CVaR
from drl_agents.deep import C51, FQF, IQN, NCQRDQN, NDQFN, SPLDQN, factories, return_distribution
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.drl_agents.deep.helpers import (
    CustomBuffer,
    RandomObservationEnv,
    build_env,
    build_small_agent,
    has_equal_weights,
    parametrize_algorithms,
)

IMAGE_SPACE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 4))


@parametrize_algorithms
def test_seed_determines_trained_weights(algorithm):
    first, repeated, other = (
        build_small_agent(algorithm, seed=seed).learn(100) for seed in (1, 1, 2)
    )
    assert has_equal_weights(first.policy, repeated.policy)
    assert not has_equal_weights(first.policy, other.policy)


@parametrize_algorithms
def test_loaded_agent_matches_saved_agent_and_resumes_training(algorithm, tmp_path):
    options = {"n_atoms" if algorithm is C51 else "n_quantiles": 5}
    agent = build_small_agent(algorithm, n_steps=2, **options).learn(100)
    agent.save(tmp_path / "new" / "agent")
    loaded = algorithm.load(tmp_path / "new" / "agent.zip", gym.make("CartPole-v1"), device="cpu")

    assert has_equal_weights(agent.policy, loaded.policy)
    torch.testing.assert_close(*(m.policy.optimizer.state_dict()["state"] for m in (agent, loaded)))
    before, after = (return_distribution(model, OBSERVATIONS[0]) for model in (agent, loaded))
    assert before.wasserstein_distance(after) == 0
    assert loaded.learn(40, reset_num_timesteps=False).num_timesteps == 140
    assert not has_equal_weights(agent.policy, loaded.policy)

    agent.policy.save(tmp_path / "policy")
    policy = type(agent.policy).load(tmp_path / "policy", device="cpu")
    expected, _ = agent.predict(OBSERVATIONS, deterministic=True)
    np.testing.assert_array_equal(policy.predict(OBSERVATIONS)[0], expected)


def test_failed_save_keeps_existing_file(tmp_path, monkeypatch):
    agent = build_small_agent(C51)
    agent.save(tmp_path / "agent")

    def raise_disk_full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        agent.save(tmp_path / "agent")
    assert has_equal_weights(agent.policy, C51.load(tmp_path / "agent", device="cpu").policy)


@pytest.mark.parametrize("saving_algorithm", [FQF, C51, QRDQN])
def test_load_rejects_file_of_another_algorithm(saving_algorithm):
    file = io.BytesIO()
    build_small_agent(saving_algorithm).save(file)
    with pytest.raises(
        ValueError, match=r"not saved by IQN: its head_class is .*, not ImplicitHead"
    ):
        IQN.load(file)


@parametrize_algorithms
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("CnnPolicy", IMAGE_SPACE),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE_SPACE, index=spaces.Discrete(4))),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
    ],
)
def test_training_updates_all_parameters_of_each_policy(algorithm, policy, space):
    sizes = {"CnnPolicy": {"features_dim": 32}, "MultiInputPolicy": {"cnn_output_dim": 16}}
    options = {"features_extractor_kwargs": sizes.get(policy)}
    agent = build_small_agent(
        algorithm, RandomObservationEnv(space), policy, policy_kwargs=options, learning_rate=1e-2
    )
    before = [weights.clone() for weights in agent.quantile_net.parameters()]
    agent.learn(36)
    assert not any(map(torch.equal, before, agent.quantile_net.parameters(), strict=False))

    obs = space.sample()
    means = [return_distribution(agent, obs, action).mean() for action in range(3)]
    action, _ = agent.predict(obs, deterministic=True)
    assert return_distribution(agent, obs).mean() == means[action]


@parametrize_algorithms
def test_training_supports_vector_envs_and_callbacks(algorithm, tmp_path):
    envs, evaluation_env = (VecNormalize(make_vec_env("CartPole-v1", n)) for n in (4, 1))
    evaluation = EvalCallback(evaluation_env, n_eval_episodes=1, eval_freq=10, verbose=0)
    agent = build_small_agent(algorithm, envs, n_steps=3, gradient_steps=2, max_grad_norm=1)
    agent.learn(96, [evaluation, CheckpointCallback(20, str(tmp_path))])
    assert evaluation.last_mean_reward >= 8
    assert algorithm.load(tmp_path / "rl_model_80_steps").num_timesteps == 80


@pytest.mark.parametrize("algorithm", [C51, NCQRDQN])
def test_n_step_target_is_discounted_by_its_step_count(algorithm):
    # 1 + 0.5 · 2 from two rewards, and 0.25 · 8 from the network.
    options = {} if algorithm is C51 else {"n_quantiles": 4}
    chain = build_env([[[(1, 1, 1, False)]], [[(1, 2, 2, False)]], [[(1, 0, 8, True)]]])
    agent = build_small_agent(
        algorithm, chain, gamma=0.5, n_steps=2, train_freq=1, learning_rate=3e-2, **options
    )
    assert return_distribution(agent.learn(250), 0).mean() == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("double_q", [False, True])
def test_double_q_takes_online_action_and_target_value(double_q):
    agent = build_small_agent(IQN, gamma=0.5, double_q=double_q, n_steps=1).learn(8)
    for network, values in (agent.quantile_net, [0, 1]), (agent.quantile_net_target, [8, 4]):
        network.head.output[-1].weight.data.zero_()
        network.head.output[-1].bias.data = torch.tensor(values).float()
    target = agent._compute_target(agent._sample_batch(4)[0])
    assert (target.values == (1 + 0.5 * 4 if double_q else 1 + 0.5 * 8)).all()


@pytest.mark.parametrize("algorithm", [IQN, FQF])
def test_cnn_policy_multiplies_embedding_into_convolutional_features(algorithm, tmp_path):
    env = RandomObservationEnv(spaces.Box(0, 255, (1, 44, 44), np.uint8))
    algorithm("CnnPolicy", env, buffer_size=1).save(tmp_path / "agent")
    network = algorithm.load(tmp_path / "agent").quantile_net
    layers = [each.weight.shape for each in network.modules() if isinstance(each, torch.nn.Linear)]
    # The convolutions give 64 channels of 2 × 2.
    assert layers[:3] == [(256, 64), (512, 256), (3, 512)]


@pytest.mark.parametrize(
    ("policy", "space"),
    [("CnnPolicy", IMAGE_SPACE), ("MultiInputPolicy", spaces.Dict(image=IMAGE_SPACE))],
)
def test_image_policies_keep_qrdqn_defaults(policy, space):
    ours, theirs = (
        each(policy, RandomObservationEnv(space), buffer_size=1) for each in (C51, QRDQN)
    )
    for name in inspect.signature(QRDQN).parameters.keys() - {"policy", "env", "_init_setup_model"}:
        if name not in ("policy_kwargs", "replay_buffer_class", "stats_window_size"):
            assert getattr(ours, name) == getattr(theirs, name), name


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"objective": CVaR(0.5)}])
def test_toy_text_env_accepts_predicted_action(options):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    agent = build_small_agent(C51, "FrozenLake-v1")
    agent.exploration_rate = 1
    assert env.step(agent.predict(env.reset(seed=0)[0], **options)[0])[0] in (0, 1, 4)


GRID_SPACE = spaces.Box(0, 255, (7, 7, 3), np.uint8)


@pytest.mark.parametrize(
    ("policy", "space", "message"),
    [
        (
            "MultiInputPolicy",
            spaces.Dict(image=GRID_SPACE, mission=spaces.Text(9)),
            r"FlattenObservation\(FilterObservation\(env, \['image'\]\)\).*ImgObsWrapper",
        ),
        ("CnnPolicy", GRID_SPACE, "7 × 7 pixels is too small.*FlattenObservation"),
        ("MlpPolicy", spaces.Tuple([spaces.Discrete(2)] * 2), r"FlattenObservation\(env\)"),
    ],
)
def test_unsupported_observations_error_names_wrapper(policy, space, message):
    with pytest.raises(ValueError, match=message):
        build_small_agent(C51, RandomObservationEnv(space), policy)


@pytest.mark.parametrize(
    "options",
    [
        {"replay_buffer_class": CustomBuffer},
        {
            "optimize_memory_usage": True,
            "replay_buffer_kwargs": {"handle_timeout_termination": False},
        },
    ],
)
def test_sb3_buffers_give_discounted_targets(options):
    agent = build_small_agent(C51, "MountainCar-v0", gamma=0.5, **options).learn(40)
    batch, _ = agent._sample_batch(2)
    assert (batch.rewards.tolist(), batch.discounts.tolist()) == ([[-1], [-1]], [[0.5], [0.5]])


def test_dropout_is_active_only_in_training():
    modes = set()

    class RecordingDropout(torch.nn.Dropout):
        def forward(self, inputs):
            modes.add((self.training, torch.is_grad_enabled()))
            return super().forward(inputs)

    build_small_agent(C51, policy_kwargs={"activation_fn": RecordingDropout}).learn(60)
    assert modes == {(True, True), (False, False)}


def test_policy_kwargs_are_applied_and_not_modified():
    policy_kwargs = {"n_atoms": 7, "optimizer_kwargs": {"eps": 0.5}}
    agent = build_small_agent(C51, policy_kwargs=policy_kwargs)
    assert (agent.atoms.size, agent.policy.optimizer.defaults["eps"]) == (7, 0.5)
    assert policy_kwargs == {"n_atoms": 7, "optimizer_kwargs": {"eps": 0.5}}
    agent = build_small_agent(IQN, policy_kwargs={"optimizer_class": torch.optim.RMSprop}).learn(40)
    assert isinstance(agent.policy.optimizer, torch.optim.RMSprop)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (C51, {"n_atoms": 51, "v_min": None, "v_max": None}),
        (IQN, {"n_quantiles": 32, "n_cosines": 64, "kappa": 0}),
        (FQF, {"n_quantiles": 32, "n_cosines": 64, "kappa": 0, "fraction_rate": 0.01}),
        (NCQRDQN, {"n_quantiles": 200, "kappa": 0}),
        (NDQFN, {"n_quantiles": 32, "n_cosines": 64, "kappa": 0}),
        (SPLDQN, {"n_quantiles": 32, "n_bins": 16, "kappa": 0}),
    ],
)
def test_signature_help_and_docstring_show_options_with_defaults(algorithm, expected):
    def get_defaults(function):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}

    defaults = get_defaults(algorithm)
    assert list(defaults) == [
        *get_defaults(QRDQN),
        "objective",
        "horizon",
        "double_q",
        "compile",
        *expected,
    ]
    assert defaults.items() >= expected.items()
    help_text = pydoc.plain(pydoc.render_doc(algorithm))
    for name, default in expected.items():
        assert re.search(rf"{name}: [\w |]+ = {default}\b", help_text)
        assert re.search(
            rf"^{name}\b.* default {default}$|, {name} : .* default {default}$",
            algorithm.__doc__,
            re.MULTILINE,
        )


def test_subclass_with_constructor_keeps_its_signature():
    class CartPoleC51(C51):
        def __init__(self, seed):
            super().__init__("MlpPolicy", "CartPole-v1", seed=seed)

    assert list(inspect.signature(CartPoleC51).parameters) == ["seed"]


def test_keyword_overrides_policy_kwargs_even_at_its_default():
    assert build_small_agent(C51, n_atoms=51, policy_kwargs={"n_atoms": 7}).atoms.size == 51


def test_tensorboard_run_name_defaults_to_class_name(tmp_path):
    pytest.importorskip("tensorboard")
    build_small_agent(C51, tensorboard_log=str(tmp_path)).learn(8).logger.close()
    assert [directory.name for directory in tmp_path.iterdir()] == ["C51_1"]


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "error", "message"),
    [
        (C51, {"n_atoms": 1}, ValueError, "n_atoms must be at least 2"),
        (C51, {"v_min": 1, "v_max": 1}, ValueError, "v_min must be below v_max"),
        (C51, {"v_max": np.inf}, ValueError, "v_max must be finite"),
        (C51, {"v_min": 1e9, "v_max": 1e9 + 1}, ValueError, "float32"),
        (C51, {"policy_kwargs": {"n_quantiles": 5}}, TypeError, "n_quantiles"),
        (C51, {"gamma": 1.5}, ValueError, "gamma"),
        (C51, {"double_q": "yes"}, TypeError, "double_q"),
        (C51, {"compile": 1}, TypeError, "compile"),
        (IQN, {"n_quantiles": 0}, ValueError, "n_quantiles"),
        (IQN, {"kappa": -1}, ValueError, "kappa"),
        (IQN, {"n_bins": 4}, TypeError, r"IQN\(\).* 'n_bins'"),
        (FQF, {"fraction_rate": 0}, ValueError, "fraction_rate"),
        (SPLDQN, {"n_bins": 2.5}, TypeError, "n_bins"),
        (
            IQN,
            {"env": RandomObservationEnv(spaces.Discrete(2), spaces.Discrete(2, start=1))},
            ValueError,
            "action_space must start at 0",
        ),
    ],
)
def test_invalid_argument_error_names_parameter(algorithm, kwargs, error, message):
    with pytest.raises(error, match=message):
        build_small_agent(algorithm, **kwargs)


@pytest.mark.parametrize("field", ["reward", "observation"])
def test_nan_from_env_raises_and_weights_stay_finite(field):
    nan_enabled = []

    def inject_nan(value):
        return value * np.nan if nan_enabled else value

    env = gym.make("CartPole-v1")
    if field == "reward":
        env = gym.wrappers.TransformReward(env, inject_nan)
    else:
        env = gym.wrappers.TransformObservation(env, inject_nan, env.observation_space)
    agent = build_small_agent(C51, env).learn(40)
    nan_enabled.append(True)
    with pytest.raises(ValueError, match=f"the env's {field}.* is nan"):
        agent.learn(40, reset_num_timesteps=False)
    nan_enabled.clear()
    agent.learn(200)
    assert all(weights.isfinite().all() for weights in agent.policy.parameters())


def test_factories_use_model_discount_and_keyword_overrides():
    env = FiniteMDPEnv(FiniteMDP.from_outcomes([[[(1, 0, 1, True)]]], gamma=0.5))
    assert factories.c51(env).gamma == factories.c51(env, gamma=None).gamma == 0.5
    assert factories.c51(env, gamma=0).gamma == 0
    agent = factories.iqn("FrozenLake-v1", n_quantiles=3, batch_size=5)
    assert (agent.gamma, agent.n_quantiles, agent.batch_size) == (0.99, 3, 5)
    dict_env = RandomObservationEnv(spaces.Dict(index=spaces.Discrete(2)))
    assert factories.qrdqn(dict_env).n_quantiles == 32
