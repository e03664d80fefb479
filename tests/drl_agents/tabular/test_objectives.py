"""Agents that learn a risk objective, scored against the planner on the true model."""

import copy
import io
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CVaR,
    Entropic,
    MeanCVaR,
    MeanVariance,
    ModelBasedCategorical,
    ProbabilityAbove,
    QLearning,
    SpeedyCategoricalControl,
    TabularAgent,
    UnknownReward,
    VaR,
    evaluate,
    load_policy,
    monte_carlo,
    solve,
)
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.models import RISKY, SAFE, build_gamble

LEARNERS = [SpeedyCategoricalControl, CategoricalQLearning]
AGENTS = [*LEARNERS, ModelBasedCategorical]
SAMPLINGS = ["generative", "trajectory"]
GAMBLE, TAIL = build_gamble(), CVaR(0.25)


def compute_score(mdp, policy, objective, **setting):
    return objective(evaluate(mdp, policy, **setting).start)


def build_noisy_mdp(seed, gamma, offset=0):
    """Higher actions have higher means and sds. No episode terminates."""
    rng = np.random.default_rng(seed)

    def list_outcomes(action):
        rewards = offset + 0.2 * action + (0.1 + action) * np.array([-1.5, 0.4, 1.1])
        return [(1 / 3, rng.integers(4), each + rng.normal(0, 0.1), False) for each in rewards]

    return FiniteMDP.from_outcomes(
        [[list_outcomes(action) for action in range(3)] for _ in range(4)], gamma=gamma
    )


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize(
    ("objective", "optimum"),
    [
        (TAIL, 4.5),
        (MeanCVaR(0.25, 0.5), 5.0625),
        (VaR(0.25), 6),
        (ProbabilityAbove(4), 0.9375),
        (MeanVariance(0.5), 4.625),
    ],
    ids=str,
)
def test_two_step_optimum_is_learned(agent_class, sampling, objective, optimum):
    agent = agent_class(GAMBLE, objective=objective, sampling=sampling, seed=0).learn(3000)
    assert compute_score(GAMBLE, agent, objective) == pytest.approx(optimum)


@pytest.mark.parametrize(
    ("objective", "utility"),
    [
        (TAIL, lambda x: np.minimum(x, 0) / 0.25),
        (MeanCVaR(0.2, 0.4), lambda x: 0.6 * x + 2 * np.minimum(x, 0)),
        (VaR(0.25), lambda x: -1.0 * (x < 0)),
        (MeanVariance(0.3), lambda x: -0.3 * x**2),
    ],
)
@pytest.mark.parametrize("agent_class", LEARNERS)
def test_table_holds_the_best_utility_of_all_action_sequences(agent_class, objective, utility):
    rewards = np.random.default_rng(0).integers(-4, 5, (3, 2))
    mdp = FiniteMDP.from_outcomes(
        [[[(1, min(s + 1, 2), r, s == 2)] for r in rewards[s]] for s in range(3)], gamma=1
    )
    parameters = agent_class(mdp, objective=objective, seed=0).learn(6 * 1500).get_parameters()
    budgets = parameters["budgets"]["centres"][0] + parameters["budgets"]["offsets"]
    returns = rewards[0][:, None] + np.add.outer(rewards[1], rewards[2]).ravel()
    expected = utility(returns[:, :, None] - budgets).max(axis=1)
    is_inner = np.abs(budgets - returns.mean()) < 30
    assert_allclose(
        parameters["rule"]["table"][:2, 1:][:, is_inner], expected[:, is_inner], atol=1e-4
    )


@pytest.mark.parametrize(
    ("mdp", "objective", "horizon"),
    [
        (build_noisy_mdp(0, 0.7), CVaR(0.1), None),
        (build_noisy_mdp(1, 0.7, offset=1e4), CVaR(0.1), None),
        (build_noisy_mdp(2, 0.7), MeanVariance(0.3), None),
        (build_noisy_mdp(3, 1), CVaR(0.1), 4),
    ],
    ids=["discounted", "large mean", "mean-variance", "horizon"],
)
def test_most_of_the_gain_over_the_mean_optimal_policy_is_learned(mdp, objective, horizon):
    def simulate_score(policy):
        return objective(monte_carlo(mdp, policy, 4000, seed=0, horizon=horizon))

    neutral = simulate_score(solve(mdp, horizon=horizon))
    optimal = simulate_score(solve(mdp, objective=objective, horizon=horizon, tol=0.05))
    for agent_class in LEARNERS:
        agent = agent_class(mdp, objective=objective, horizon=horizon, seed=0)
        learned = simulate_score(agent.learn(1000 * agent.samples_per_sweep))
        assert optimal - learned < 0.1 * (optimal - neutral)


@pytest.mark.parametrize("agent_class", LEARNERS)
def test_policy_exits_a_cycle_of_zero_rewards(agent_class):
    moves = [[(1, 0, 0, False)], [(1, 1, 0, False)]]
    exits = [[(0.5, 0, low, True), (0.5, 0, high, True)] for low, high in ((0, 6), (1.9, 2.1))]
    mdp = FiniteMDP.from_outcomes([[*moves, each] for each in exits], gamma=1)
    agent = agent_class(mdp, objective=CVaR(0.1), n_atoms=61, seed=0).learn(6 * 200)
    assert compute_score(mdp, agent, CVaR(0.1)) == pytest.approx(1.9)


def test_reported_risk_is_that_of_the_policy_and_not_of_the_table():
    agent = CategoricalQLearning("Inventory-v0", objective=TAIL, seed=0)
    agent.learn(3000 * agent.samples_per_sweep)
    score = compute_score("Inventory-v0", agent, TAIL)
    assert score > 11
    assert TAIL(agent.start_distribution()) == pytest.approx(score, abs=0.3)
    assert TAIL(agent.distribution(0)) == pytest.approx(TAIL(agent.start_distribution()))


@pytest.mark.parametrize("agent_class", AGENTS)
def test_predict_carries_the_budget_in_its_state(agent_class):
    agent = agent_class(GAMBLE, objective=TAIL, seed=0).learn(3000)
    _, state = agent.predict([0, 0])
    assert agent.budget == 6
    assert agent.predict([1, 1], state, reward=[0, 4])[0].tolist() == [RISKY, SAFE]
    with pytest.raises(UnknownReward, match="wrap"):
        agent.predict([1, 1], state)


@pytest.mark.parametrize("agent_class", AGENTS)
def test_env_wrapped_before_learning_serves_the_learned_policy(agent_class):
    agent = agent_class(GAMBLE, objective=TAIL, sampling="trajectory", seed=0)
    env, choices = pickle.loads(pickle.dumps(agent.wrap(FiniteMDPEnv(GAMBLE)))), set()
    own_env = agent.wrap(FiniteMDPEnv(GAMBLE))
    agent.learn(3000)
    for seed in range(40):
        observation, reward, *_ = env.step(agent.predict(env.reset(seed=seed)[0])[0])
        choices.add((reward, agent.predict(observation)[0]))
    assert choices == {(0, RISKY), (4, SAFE)}
    assert own_env.reset()[1]["budget"] == 6


def test_eval_callback_runs_on_a_wrapped_env():
    callbacks = pytest.importorskip("stable_baselines3.common.callbacks")
    agent = CategoricalQLearning(GAMBLE, objective=TAIL, sampling="trajectory", seed=0)
    env = agent.wrap(FiniteMDPEnv(GAMBLE))
    env.reset(seed=0)
    callback = callbacks.EvalCallback(
        env, eval_freq=1000, n_eval_episodes=200, verbose=0, warn=False
    )
    agent.learn(2000, callback)
    assert callback.last_mean_reward == pytest.approx(5.625, abs=0.3)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("agent_class", LEARNERS)
def test_loaded_agent_acts_and_resumes_like_the_original(agent_class, sampling, tmp_path):
    mdp, objective = build_noisy_mdp(0, 0.7), MeanCVaR(0.1, 1 / 3)
    agent = agent_class(mdp, objective=objective, sampling=sampling, n_atoms=31, seed=0)
    agent.learn(12 * 101).save(file := io.BytesIO())
    loaded = TabularAgent.load(file)
    assert loaded.objective == objective
    assert loaded.risk_policy().to_frame().equals(agent.risk_policy().to_frame())
    loaded.risk_policy().save(tmp_path / "policy.npz")
    assert load_policy(tmp_path / "policy.npz").budget == agent.budget
    loaded.set_env(mdp)
    tables = [each.learn(12 * 60).get_parameters()["rule"]["table"] for each in (loaded, agent)]
    assert_array_equal(*tables)


@pytest.mark.parametrize("agent_class", LEARNERS)
def test_sweeps_do_not_depend_on_the_calls_of_learn(agent_class):
    whole = agent_class(build_noisy_mdp(0, 0.7), objective=TAIL, n_atoms=31, seed=0)
    split = copy.deepcopy(whole)
    for sweep_count in (1, 2, 40, 77):
        split.learn(12 * sweep_count)
    tables = [each.get_parameters()["rule"]["table"] for each in (whole.learn(12 * 120), split)]
    assert_array_equal(*tables)


@pytest.mark.parametrize("agent_class", LEARNERS)
def test_objective_is_learned_on_observations_that_are_indexed_as_they_occur(agent_class):
    space = gym.spaces.Box(0, 10**6, (1,), np.int64)
    env = gym.wrappers.TransformObservation(
        FiniteMDPEnv(GAMBLE), lambda state: np.array([1000 * state]), space
    )
    agent = agent_class(env, objective=TAIL, gamma=1, seed=0).learn(3000)
    _, state = agent.predict(np.array([0]))
    assert [agent.predict(np.array([1000]), state, reward=r)[0] for r in (0, 4)] == [RISKY, SAFE]


def test_zero_discount_optimises_the_first_reward():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 2, False)], [(0.5, 0, 0, False), (0.5, 0, 6, False)]]])
    agent = SpeedyCategoricalControl(mdp, gamma=0, objective=TAIL, seed=0).learn(400)
    assert agent.predict(0)[0] == SAFE


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: QLearning(GAMBLE, objective=TAIL), TypeError, "cannot learn an objective"),
        (lambda: SCPE(GAMBLE, [0, 0], objective=TAIL), TypeError, "cannot learn an objective"),
        (lambda: CategoricalQLearning(GAMBLE, objective="cvar"), TypeError, "objective must be"),
        (lambda: CategoricalQLearning(GAMBLE, objective=Entropic(1)), TypeError, "solve and"),
        (lambda: ModelBasedCategorical(GAMBLE, [0, 0], objective=TAIL), ValueError, "not both"),
        (
            lambda: SpeedyCategoricalControl(GAMBLE, "unadjusted", objective=TAIL),
            ValueError,
            "cannot be combined",
        ),
    ],
)
def test_invalid_objective_is_refused(create, error, message):
    with pytest.raises(error, match=message):
        create()


def test_agent_refuses_what_would_describe_another_policy():
    agent = SpeedyCategoricalControl(GAMBLE, objective=TAIL, seed=0).learn(400)
    with pytest.raises(ValueError, match=r"has learned CVaR\(alpha=0.25\), not VaR"):
        agent.predict(0, objective=VaR(0.1))
    for name in ("probabilities", "policy_probabilities"):
        with pytest.raises(AttributeError, match="depend on the return so far"):
            getattr(agent, name)
    with pytest.raises(TypeError, match="has memory"):
        SCPE(GAMBLE, agent)
    with pytest.raises(ValueError, match="no bootstrap intervals"):
        ModelBasedCategorical(GAMBLE, objective=TAIL).learn(400).intervals()
    agent.save(file := io.BytesIO())
    with pytest.raises(ValueError, match=r"objective=cvar:0\.25, not var:0\.1"):
        SpeedyCategoricalControl(GAMBLE, objective=VaR(0.1)).set_parameters(file)
    assert math.isnan(SpeedyCategoricalControl(GAMBLE).budget)
