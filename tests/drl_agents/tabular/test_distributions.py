"""With no support given, distributions are limited by samples and not by atoms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.accuracy.hard_models import build_chain, build_cycle, build_rare_loss
from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    ConvergenceWarning,
    ModelBasedCategorical,
    QLearning,
    ReturnDistribution,
    TabularAgent,
    solve,
)
from drl_envs import CombinationLockEnv, FiniteMDP, FiniteMDPVectorEnv
from tests.drl_agents.tabular.envs import CATEGORICAL_AGENTS, build_agent, build_trajectory_env
from tests.models import build_random_mdp

every_agent = pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS)
every_evaluator = pytest.mark.parametrize(
    "agent_class", [CategoricalTD, SCPE, ModelBasedCategorical]
)
every_sampling = pytest.mark.parametrize("sampling", ["generative", "trajectory"])


def train_agent(agent_class, mdp, sweeps, **settings):
    agent = build_agent(agent_class, mdp, **settings)
    return agent.learn(sweeps * mdp.n_states * mdp.n_actions)


@every_agent
@every_sampling
def test_large_mean_does_not_blur_any_state(agent_class, sampling):
    agent = train_agent(agent_class, build_chain(12, [81.86, 84.74]), 2500, sampling=sampling)
    for state in (0, 8, 11):
        counts = np.arange(13 - state)
        expected = ReturnDistribution(
            81.86 * counts[-1] + 2.88 * counts, stats.binom.pmf(counts, counts[-1], 0.5)
        )
        actual, tolerance = agent.distribution(state), 0.15 * expected.std()
        assert actual.std() == pytest.approx(expected.std(), abs=tolerance / 2)
        assert actual.cvar(0.05) == pytest.approx(expected.cvar(0.05), abs=tolerance)


@every_evaluator
def test_large_discounted_mean_is_learned_to_within_its_sd(agent_class):
    Z = train_agent(agent_class, build_cycle(5, [999, 1001], 0.9), 3000).distribution(0)
    sd = 1 / math.sqrt(1 - 0.9**2)
    assert (Z.mean(), Z.std()) == pytest.approx((10_000, sd), abs=0.15 * sd)


@every_agent
@every_sampling
def test_certain_return_is_certain(agent_class, sampling):
    mdp = CombinationLockEnv(8, gamma=0.9).mdp
    agent = train_agent(agent_class, mdp, 400, policy=np.ones(8), sampling=sampling)
    Z = agent.start_distribution()
    assert Z.std() == 0
    assert Z.mean() == pytest.approx(15 * 0.9**6 - 0.01 * (1 - 0.9**6) / 0.1)


@every_evaluator
@pytest.mark.parametrize("loss_probability", [1e-9, 2e-3])
def test_rare_loss_does_not_blur_the_other_returns(agent_class, loss_probability):
    Z = train_agent(agent_class, build_rare_loss(loss_probability, 0.2, 0.99), 5000).distribution(0)
    # A fifth of the episodes have one step, and the median has four.
    assert Z.value_at_risk(0.1) == pytest.approx(1, abs=0.4)
    assert Z.value_at_risk(0.55) == pytest.approx(3.94, abs=1)
    assert (Z.cvar(0.05) > 0.6) == (loss_probability < 1e-6)


@every_agent
@every_sampling
def test_tables_and_distributions_have_the_same_means(agent_class, sampling):
    agent = train_agent(agent_class, build_random_mdp(3, gamma=0.7), 300, sampling=sampling)
    is_visited = agent.visits > 0
    assert_allclose(
        (agent.probabilities @ agent.atoms)[is_visited], agent.q_values[is_visited], atol=1e-4
    )
    assert agent.distribution(0, 1).mean() == pytest.approx(agent.q_values[0, 1], abs=1e-9)


def test_td_keeps_the_point_mass_of_failed_episodes():
    lake = FiniteMDP.from_env("FrozenLake-v1")
    policy = solve(lake).policy
    pairwise = train_agent(CategoricalTD, lake, 600, policy=policy).distribution(0)
    shared = train_agent(CategoricalTD, lake, 600, policy=policy, v_min=0, v_max=1, n_atoms=501)
    assert pairwise.cdf(0) == pytest.approx(shared.distribution(0).cdf(0), abs=1e-3)
    assert pairwise.wasserstein_distance(shared.distribution(0)) < 0.05 * pairwise.std()


def test_td_forgets_the_unknown_return_of_its_first_episode():
    env = FiniteMDPVectorEnv(build_chain(20, [-40, -47]), 64)
    Z = CategoricalTD(env, [0] * 20, seed=0).learn(50_000).distribution(0)
    assert (Z.mean(), Z.std()) == pytest.approx((-870, 3.5 * 20**0.5), abs=2)


def test_default_step_sizes_forget_the_initial_table_at_a_long_horizon():
    agent = QLearning(build_cycle(5, [0.8, 1.2], 0.995), seed=0).learn(5 * 5000)
    assert_allclose(agent.q_values, 200, rtol=0.005)


def test_default_step_sizes_average_a_late_first_loss_with_the_earlier_samples():
    mdp = FiniteMDP.from_outcomes([[[(0.999, 0, 1, True), (0.001, 0, -999, True)]]])
    mean = ModelBasedCategorical(mdp, seed=0).learn(3000).q_values.item()
    assert mean < 1
    # Up to 2% of the samples wait for the next batch.
    actual = CategoricalQLearning(mdp, seed=0).learn(3000).q_values.item()
    assert actual - 1 == pytest.approx(mean - 1, rel=0.02)


@pytest.mark.parametrize("agent_class", [CategoricalTD, SCPE])
@pytest.mark.parametrize("settings", [{}, {"v_min": -60, "v_max": 60, "n_atoms": 121}])
def test_table_that_the_initial_one_dominates_warns_also_after_loading(
    agent_class, settings, tmp_path
):
    # The mean is right from the start, so only the spread is unconverged.
    agent = train_agent(agent_class, build_chain(40, [-1, 1]), 10, **settings)
    agent.save(tmp_path / "agent")
    for each in (agent, TabularAgent.load(tmp_path / "agent")):
        with pytest.warns(ConvergenceWarning, match="initial table"):
            each.start_distribution()
    assert agent.learn(40 * 1000).start_distribution().std() == pytest.approx(40**0.5, rel=0.15)


def test_large_bellman_residual_warns():
    agent = train_agent(CategoricalTD, build_cycle(1, [99, 101], 0.9), 300, omega=0.6)
    with pytest.warns(ConvergenceWarning, match="Bellman residual"):
        assert agent.distribution(0).mean() < 950


@pytest.mark.parametrize("agent_class", [CategoricalTD, SCPE])
def test_infinite_return_warns(agent_class):
    agent = agent_class(build_trajectory_env([[[(1, 0, -1, False)]]], 10), [0], gamma=1)
    with pytest.warns(ConvergenceWarning, match="infinite"):
        agent.learn(100).distribution(0)
