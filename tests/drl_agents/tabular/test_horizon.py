"""Step limits: `horizon`, and what `start_distribution` says about the env's limit."""

import math

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.accuracy.hard_models import make_trajectory_env
from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    CVaR,
    ModelBasedCategorical,
    QLearning,
    SpeedyCategoricalControl,
    TabularAgent,
    evaluate,
    solve,
)
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.drl_agents.tabular.envs import CONTROL_AGENTS, build_trajectory_env, every_env_type

# Take 4, or commit to waiting for 10, which comes with probability 0.03 a step.
WAITING = FiniteMDP.from_outcomes(
    [
        [[(1, 0, 4, True)], [(1, 1, 0, False)]],
        [[(0.03, 1, 10, True), (0.97, 1, 0, False)], [(1, 1, 0, True)]],
    ],
    gamma=0.99,
)
# Collect 1 a step, or 2.5 and terminate: only the last step should do the latter.
DEADLINE = [[[(1, 0, 1, False)], [(1, 0, 2.5, True)]]]


@pytest.mark.parametrize("agent_class", CONTROL_AGENTS)
@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
def test_horizon_optimises_the_limited_episode(agent_class, sampling):
    env = FiniteMDPEnv(WAITING, step_limit=10)
    agent = agent_class(env, horizon=10, sampling=sampling, seed=0).learn(10_000)
    assert agent.predict(0)[0] == 0
    assert agent.q_values.shape == (10, 2, 2)
    assert agent.q_values[0, 0] == pytest.approx([4, 2.28], abs=1.3)
    assert not agent.is_categorical or agent.start_distribution().mean() == 4


@every_env_type
@pytest.mark.parametrize("step_limit", [4, None])
def test_policy_depends_on_the_step_in_every_env_type(vectorise, step_limit):
    env = vectorise(lambda: build_trajectory_env(DEADLINE, step_limit))
    agent = CategoricalQLearning(env, horizon=4, seed=0).learn(400)
    assert agent.gamma == 1
    assert agent.q_values[:, 0].tolist() == [[5.5, 2.5], [4.5, 2.5], [3.5, 2.5], [1, 2.5]]


def test_predict_carries_the_step_and_a_loaded_agent_evaluates_exactly(tmp_path):
    mdp = FiniteMDP.from_outcomes(DEADLINE)
    SpeedyCategoricalControl(mdp, horizon=3).learn(600).save(tmp_path / "agent")
    agent, state, actions = TabularAgent.load(tmp_path / "agent"), None, []
    for episode_start in ([1, 1], [0, 0], [0, 1], [1, 0]):
        action, state = agent.predict([0, 0], state, np.array(episode_start, bool))
        actions.append(action.tolist())
    assert actions == [[0, 0], [0, 0], [1, 0], [0, 0]]
    assert agent.distribution(0, step=1).mean() == 3.5
    for policy in (agent, agent.risk_policy(CVaR(0.5))):
        assert evaluate(mdp, policy).start.mean() == 4.5
    with pytest.raises(ValueError, match="step must be"):
        agent.distribution(0, step=3)


def test_step_dependent_policy_is_evaluated_with_its_horizon():
    mdp = FiniteMDP.from_outcomes(DEADLINE)
    for policy in (QLearning(mdp, horizon=3).learn(60), solve(mdp, horizon=3)):
        assert SCPE(mdp, policy, horizon=3).learn(600).start_distribution().mean() == 4.5
        with pytest.raises(ValueError, match="needs horizon=3"):
            SCPE(mdp, policy)


@pytest.mark.parametrize("agent_class", [CategoricalTD, SCPE])
@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
def test_table_raises_where_the_step_limit_changes_the_return(agent_class, sampling, tmp_path):
    agent = agent_class(FiniteMDPEnv(WAITING, step_limit=10), [1, 0], sampling=sampling, seed=0)
    agent.learn(20_000).save(tmp_path / "agent")
    for each in (agent, TabularAgent.load(tmp_path / "agent")):
        with pytest.raises(ValueError, match="horizon=10"):
            each.start_distribution()
        assert each.start_distribution(horizon=math.inf).mean() == pytest.approx(7.48, abs=0.5)


def test_harmless_step_limit_does_not_raise_after_loading(tmp_path):
    agent = SCPE(FiniteMDPEnv(WAITING, step_limit=1000), [1, 0], seed=0).learn(20_000)
    agent.save(tmp_path / "agent")
    loaded = TabularAgent.load(tmp_path / "agent")
    assert loaded.start_distribution().mean() == agent.start_distribution(math.inf).mean()


class UndeclaredLimit(gym.Wrapper):
    def reset(self, **arguments):
        self.step_count = 0
        return super().reset(**arguments)

    def step(self, action):
        self.step_count += 1
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, self.step_count == 10, info


@pytest.mark.parametrize(
    "env", [make_trajectory_env(WAITING, 10), UndeclaredLimit(FiniteMDPEnv(WAITING))]
)
def test_model_based_agent_includes_the_step_limit(env):
    agent = ModelBasedCategorical(env, seed=2).learn(20_000)
    limited = evaluate(WAITING, agent, horizon=10).start.mean()
    assert agent.start_distribution().mean() == pytest.approx(limited, abs=0.3)
    assert agent.start_distribution(math.inf).mean() == pytest.approx(solve(WAITING).value, abs=0.3)
    _, low, high = agent.intervals(confidence=0.99)["mean"]
    assert low < limited < high < 3
    assert agent.risk_policy(CVaR(1)).predict(0)[0] == 0
    assert agent.risk_policy(CVaR(1), horizon=math.inf).predict(0)[0] == 1


def test_risk_policy_of_an_agent_with_a_horizon_takes_observations():
    agent = ModelBasedCategorical(build_trajectory_env(DEADLINE, 3), horizon=3, seed=0).learn(200)
    assert agent.risk_policy(CVaR(0.5)).value == 4.5
