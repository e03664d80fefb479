"""Deep agents that learn an objective or a horizon, and that improve on the mean's policy."""

import copy

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("sb3_contrib")

import torch
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.accuracy.deep_objectives import build_two_step_model
from drl_agents import (
    CVaR,
    Entropic,
    MeanCVaR,
    MeanVariance,
    ProbabilityAbove,
    UnknownReward,
    VaR,
    evaluate,
    monte_carlo,
    solve,
)
from drl_agents.deep import C51, NCQRDQN, RiskRanked, return_distribution
from drl_agents.deep.losses import Particles
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.drl_agents.deep.helpers import (
    CustomBuffer,
    RandomObservationEnv,
    build_env,
    build_small_agent,
    parametrize_algorithms,
    train_on_vector_env,
)

TWO_STEPS = build_two_step_model()
SAFE, RISKY = 0, 1
INVENTORY = "drl_envs:Inventory-v0"


def train_two_step_agent(algorithm, objective):
    name = algorithm.__name__.lower()
    return train_on_vector_env(name, lambda: FiniteMDPEnv(TWO_STEPS), 4000, objective=objective)


@pytest.fixture(scope="module")
def cvar_agent():
    torch.set_num_threads(1)
    return train_two_step_agent(C51, CVaR(0.25))


def predict_second_action(agent, reward, **kwargs):
    _, state = agent.predict(0, deterministic=True, **kwargs)
    return agent.predict(1, state, deterministic=True, reward=reward, **kwargs)[0]


def test_cvar_policy_depends_on_first_reward(cvar_agent):
    assert [predict_second_action(cvar_agent, reward) for reward in (0, 4)] == [RISKY, SAFE]
    assert evaluate(TWO_STEPS, cvar_agent).start.cvar(0.25) == pytest.approx(4.5)
    assert monte_carlo(TWO_STEPS, cvar_agent, 10_000, seed=0).cvar(0.25) == pytest.approx(
        4.5, abs=0.3
    )
    assert cvar_agent.start_distribution().cvar(0.25) == pytest.approx(4.5, abs=0.6)


@pytest.mark.parametrize(
    ("algorithm", "objective"),
    [
        (C51, MeanCVaR(0.25, 0.8)),
        (NCQRDQN, VaR(0.25)),
        (C51, ProbabilityAbove(6)),
        (NCQRDQN, MeanVariance(0.2)),
    ],
)
def test_other_objectives_reach_the_optimum(algorithm, objective):
    agent = train_two_step_agent(algorithm, objective)
    expected = solve(TWO_STEPS, objective=objective).value
    assert objective(evaluate(TWO_STEPS, agent).start) == pytest.approx(expected, abs=0.01)


def test_wrapped_vector_env_gives_same_actions_and_budgets(cvar_agent):
    envs = make_vec_env(lambda: FiniteMDPEnv(TWO_STEPS), 40, seed=0, wrapper_class=cvar_agent.wrap)
    observations, rewards, _, infos = envs.step(cvar_agent.predict(envs.reset())[0])
    assert set(rewards) == {0, 4}
    actions, _ = cvar_agent.predict(observations, deterministic=True)
    np.testing.assert_array_equal(actions, np.where(rewards == 0, RISKY, SAFE))
    np.testing.assert_allclose(
        [info["budget"] for info in infos], cvar_agent.budget - rewards, rtol=1e-6
    )
    for index in (rewards.argmin(), rewards.argmax()):
        returns = return_distribution(
            cvar_agent, {key: each[index] for key, each in observations.items()}
        )
        assert returns.std() == pytest.approx(3 * actions[index], abs=0.7)


def test_episode_start_resets_one_env_of_a_batch(cvar_agent):
    _, state = cvar_agent.predict([0, 0])
    actions, _ = cvar_agent.predict([1, 1], state, [False, True], deterministic=True, reward=4)
    assert actions.tolist() == [SAFE, RISKY]


def test_unknown_reward_raises(cvar_agent):
    with pytest.raises(UnknownReward, match=r"agent\.wrap"):
        predict_second_action(cvar_agent, None)
    agent = build_small_agent(C51, objective=CVaR(0.5))
    with pytest.raises(UnknownReward, match=r"agent\.wrap"):
        agent.predict(np.zeros(4), agent.predict(np.zeros(4))[1])
    with pytest.warns(UserWarning, match="not initial"):
        cvar_agent.predict(1)


def test_saved_and_copied_agents_keep_objective_and_resume(cvar_agent, tmp_path):
    cvar_agent.save(tmp_path / "agent")
    loaded = C51.load(tmp_path / "agent", FiniteMDPEnv(TWO_STEPS), device="cpu")
    for agent in (loaded, copy.deepcopy(cvar_agent)):
        assert (agent.objective, agent.budget) == (CVaR(0.25), cvar_agent.budget)
        agent.learn(32, reset_num_timesteps=False)
        assert [predict_second_action(agent, reward) for reward in (0, 4)] == [RISKY, SAFE]
    with pytest.raises(ValueError, match="cannot load with objective=CVaR"):
        C51.load(tmp_path / "agent", objective=CVaR(0.5))


@pytest.mark.parametrize("options", [{}, {"gamma": 0.8, "horizon": 5, "n_steps": 2}])
def test_inferred_rewards_wrapper_and_table_give_same_actions(options, tmp_path):
    agent = build_small_agent(
        NCQRDQN, INVENTORY, objective=MeanVariance(1), n_quantiles=4, **options
    )
    agent.learn(100).save(tmp_path / "agent")
    agent = NCQRDQN.load(tmp_path / "agent", device="cpu")
    table, env = agent.to_risk_policy(INVENTORY), agent.wrap(gym.make(INVENTORY))
    for seed in range(5):
        (observation, _), state = env.reset(seed=seed), None
        for step in range(agent.horizon or 8):
            action, state = agent.predict(observation["state"], state, deterministic=True)
            assert action == agent.predict(observation, deterministic=True)[0]
            assert action == table.get_action(observation["state"], step, observation["memory"][2])
            observation, *_ = env.step(action)


@parametrize_algorithms
def test_objective_trains_with_dict_observations_and_eval_callback(algorithm):
    space = gym.spaces.Dict(index=gym.spaces.Discrete(3), vector=gym.spaces.Box(0, 1, (2,)))
    envs = make_vec_env(lambda: gym.wrappers.TimeLimit(RandomObservationEnv(space), 3), 2)
    agent = build_small_agent(algorithm, envs, "MultiInputPolicy", objective=CVaR(0.5), horizon=3)
    evaluation_env = make_vec_env(
        lambda: agent.wrap(gym.wrappers.TimeLimit(RandomObservationEnv(space), 3))
    )
    callback = EvalCallback(evaluation_env, n_eval_episodes=1, eval_freq=15, verbose=0)
    assert np.isfinite(agent.learn(40, callback).budget)
    assert 0 <= callback.last_mean_reward <= 6


def test_horizon_makes_policy_depend_on_step():
    # Action 1 terminates with 2; action 0 pays 1 and continues.
    env = build_env([[[(1, 0, 1, False)], [(1, 0, 2, True)]]])
    agent = NCQRDQN(
        "MlpPolicy",
        env,
        horizon=3,
        n_quantiles=4,
        seed=0,
        device="cpu",
        target_update_interval=20,
        train_freq=2,
        learning_rate=LinearSchedule(2e-2, 1e-4, 1),
    ).learn(600)
    state, actions = None, []
    for _ in range(3):
        action, state = agent.predict(0, state, deterministic=True)
        actions.append(action)
    assert actions == [0, 0, 1]
    assert evaluate(env, agent).start.mean() == 4
    assert agent.start_distribution().mean() == pytest.approx(4, abs=0.1)


def build_exact_agent(mdp, env=None):
    """Return an agent for the mean whose distributions are the exact ones of `mdp`."""
    agent = build_small_agent(C51, env or FiniteMDPEnv(mdp))
    exact, atoms = evaluate(mdp, solve(mdp)), np.arange(-20.0, 21)
    cdfs = [
        [exact.distribution(s, a).cdf(atoms + 0.5) for a in range(2)] for s in range(mdp.n_states)
    ]
    table = torch.tensor(np.diff(cdfs, prepend=0))
    agent._compute_distributions = agent._approximate_distributions = lambda states, _: Particles(
        torch.tensor(atoms), table[states]
    )
    return agent


# In the last step, the safe action pays 2, and the risky one 0 or 10.
LATE_RISK = FiniteMDP.from_outcomes(
    [
        [[(0.25, 1, -10.0, False), (0.75, 1, 10.0, False)]] * 2,
        [[(1.0, 1, 2.0, True)], [(0.5, 1, 0.0, True), (0.5, 1, 10.0, True)]],
    ],
    gamma=1,
)


def test_mean_agent_carries_budget_where_ranking_is_worse_than_ignoring_risk():
    agent, objective = build_exact_agent(LATE_RISK), CVaR(0.5)
    actions = [predict_second_action(agent, r, objective=objective) for r in (-10, 10)]
    assert actions == [RISKY, RISKY]
    assert RiskRanked(agent, objective).predict(1)[0] == SAFE
    assert predict_second_action(agent, 10, objective=ProbabilityAbove(10)) == SAFE
    assert predict_second_action(agent, 10, objective=ProbabilityAbove(12)) == RISKY
    assert predict_second_action(agent, 10, objective=Entropic(5)) == SAFE
    envs = make_vec_env(lambda: agent.wrap(FiniteMDPEnv(LATE_RISK), ProbabilityAbove(10)), seed=0)
    assert set(evaluate_policy(agent, envs, 30, return_episode_rewards=True)[0]) == {-10, 0, 12}


def test_mean_agent_without_rewards_takes_mean_action_or_ranks():
    objective = ProbabilityAbove(10)
    assert predict_second_action(build_exact_agent(LATE_RISK), None, objective=objective) == RISKY
    opaque_env = gym.wrappers.TransformReward(FiniteMDPEnv(LATE_RISK), float)
    agent = build_exact_agent(LATE_RISK, opaque_env)
    assert predict_second_action(agent, None, objective=CVaR(0.5)) == SAFE


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"objective": "cvar"}, TypeError, "objective must be"),
        ({"objective": Entropic(1)}, TypeError, "objective must be CVaR, MeanCVaR"),
        ({"horizon": 0}, ValueError, "horizon"),
        ({"horizon": 3, "replay_buffer_class": CustomBuffer}, ValueError, "default replay buffer"),
        ({"horizon": 3, "env": make_vec_env("CartPole-v1")}, ValueError, r"TimeLimit\(env, 3\)"),
        (
            {"objective": CVaR(0.5), "env": VecNormalize(make_vec_env("CartPole-v1"))},
            ValueError,
            "norm_reward=False",
        ),
    ],
)
def test_invalid_setting_error_names_cause(kwargs, error, message):
    with pytest.raises(error, match=message):
        build_small_agent(C51, **kwargs).learn(8)


def test_predict_rejects_another_objective(cvar_agent):
    with pytest.raises(ValueError, match=r"trained for CVaR\(.*cannot act on VaR"):
        cvar_agent.predict(0, objective=VaR(0.25))
