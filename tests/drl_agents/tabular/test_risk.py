"""Agents that were trained for the mean, and act on a risk objective."""

import io

import numpy as np
import pytest

from drl_agents import (
    CategoricalQLearning,
    CVaR,
    Entropic,
    MeanCVaR,
    MeanVariance,
    ModelBasedCategorical,
    ProbabilityAbove,
    SpeedyCategoricalControl,
    TabularAgent,
    VaR,
    evaluate,
)
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.models import RISKY, SAFE, build_gamble

GAMBLE = build_gamble()


@pytest.fixture(scope="module")
def inventory_agent():
    agent = CategoricalQLearning("Inventory-v0", seed=0)
    return agent.learn(2000 * agent.samples_per_sweep)


@pytest.mark.parametrize(
    "objective",
    [CVaR(0.25), MeanCVaR(0.1, 0.5), VaR(0.1), ProbabilityAbove(10), MeanVariance(0.1)],
    ids=str,
)
def test_budget_improves_on_the_agents_own_policy(inventory_agent, objective):
    policies = inventory_agent.risk_policy(objective), inventory_agent
    improved, neutral = (objective(evaluate("Inventory-v0", each).start) for each in policies)
    assert improved > neutral


@pytest.mark.parametrize("objective", [CVaR(0.25), Entropic(1)], ids=str)
def test_call_without_a_state_ranks_the_actions(objective):
    agent = SpeedyCategoricalControl(GAMBLE, seed=0).learn(2000)
    assert agent.predict(1)[0] == RISKY
    assert agent.predict([1, 1], objective=objective)[0].tolist() == [SAFE, SAFE]


def test_risk_policy_takes_the_observations_of_an_env_with_many_initial_states():
    agent = CategoricalQLearning("Blackjack-v1", seed=0).learn(10_000)
    assert agent.risk_policy(CVaR(0.6)).predict((20, 10, 0))[0] == 0


def test_unknown_reward_gives_the_mean_optimal_action():
    agent, objective = SpeedyCategoricalControl(GAMBLE, seed=0).learn(2000), ProbabilityAbove(5)
    _, state = agent.predict(0, objective=objective)
    assert agent.predict(1, state, objective=objective, reward=4)[0] == SAFE
    assert agent.predict(1, state, objective=objective)[0] == RISKY


def test_agent_loaded_without_a_model_uses_the_rewards_that_it_is_given():
    SpeedyCategoricalControl(GAMBLE, seed=0).learn(2000).save(file := io.BytesIO())
    agent, objective = TabularAgent.load(file), ProbabilityAbove(3)
    _, state = agent.predict(0, objective=objective)
    actions = [agent.predict(1, state, objective=objective, reward=r)[0] for r in (0, 2, None)]
    assert actions == [RISKY, SAFE, RISKY]


@pytest.mark.parametrize("seed", range(4))
def test_noise_does_not_keep_the_policy_in_a_cycle_of_zero_rewards(seed):
    leave = [(0.1, 0, reward, True) for reward in range(1, 11)]
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 0, False)], leave]], gamma=1)
    agent = CategoricalQLearning(mdp, seed=seed).learn(400)
    assert evaluate(mdp, agent.risk_policy(CVaR(0.3))).start.cvar(0.3) == pytest.approx(2)


def test_the_model_based_agent_acts_optimally():
    agent, objective = ModelBasedCategorical(GAMBLE, seed=0).learn(20_000), CVaR(0.25)
    assert evaluate(GAMBLE, agent.risk_policy(objective)).start.cvar(0.25) == pytest.approx(4.5)
    _, state = agent.predict(0, objective=objective)
    after = [agent.predict(1, state, objective=objective, reward=reward)[0] for reward in (0, 4)]
    assert after == [RISKY, SAFE]

    env, chosen = agent.wrap(FiniteMDPEnv(GAMBLE), objective), set()
    for seed in range(40):
        observation, reward, *_ = env.step(
            agent.predict(env.reset(seed=seed)[0], objective=objective)[0]
        )
        chosen.add((reward, agent.predict(observation, objective=objective)[0]))
    assert chosen == {(0, RISKY), (4, SAFE)}


def test_bootstrap_intervals_have_the_width_of_the_sampling_error():
    agent = ModelBasedCategorical(GAMBLE, [0, RISKY], seed=0).learn(4 * 900)
    estimate, low, high = agent.intervals(1, RISKY, replicates=999)["mean"]
    assert estimate == pytest.approx(agent.q_values[1, RISKY])
    assert high - low == pytest.approx(2 * 1.645 * 3 / np.sqrt(900), rel=0.12)
    _, low, high = agent.intervals(alpha=0.25, confidence=0.99)["CVaR"]
    assert low < 3 < high
