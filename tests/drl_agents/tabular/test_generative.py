"""Agents on sweeps, against the exact answers, and against the paper's experiments."""

import math
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    ModelBasedCategorical,
    QLearning,
    SpeedyCategoricalControl,
    SpeedyQLearning,
    categorical_fixed_point,
    cramer_distance,
    evaluate,
    solve,
)
from drl_envs import CombinationLockEnv, FiniteMDP, NoisyGridEnv
from tests.drl_agents.tabular.envs import AGENTS, CATEGORICAL_AGENTS, CONTROL_AGENTS, build_agent
from tests.models import build_random_mdp, build_random_policy

LOCK, RIGHT = CombinationLockEnv().mdp, np.ones(500, dtype=int)
PAPER_SETTINGS = {"v_min": -10, "v_max": 15, "n_atoms": 51, "seed": 0}
NON_TERMINATING_MDP = FiniteMDP.from_outcomes([[[(1, 0, -1, False)]]], gamma=0.9)


def run_sweeps(agent, sweeps):
    return agent.learn(sweeps * agent.samples_per_sweep)


@pytest.fixture(scope="module")
def compute_lock_errors():
    atoms = np.linspace(-10, 15, 51)
    expected = categorical_fixed_point(LOCK, RIGHT, atoms)
    return lambda agent: (
        cramer_distance(agent.probabilities, expected, atoms).max(),
        np.abs(agent.q_values - expected @ atoms).max(),
    )


@pytest.mark.parametrize(
    ("agent_class", "settings", "cramer", "mean", "tolerance"),
    [
        (SCPE, {"burn_in": 0}, 0.156, 0.541, 0.03),
        (CategoricalTD, {"omega": 0.55}, 2.51, 10.7, 0.05),
        (CategoricalTD, {"omega": 1}, 2.78, 12.2, 0.05),
        (SpeedyCategoricalControl, {"burn_in": 0}, 0.125, 0.372, 0.12),
        (CategoricalQLearning, {"omega": 0.8}, 2.54, 10.8, 0.05),
    ],
)
def test_errors_on_the_lock_after_5000_sweeps(
    compute_lock_errors, agent_class, settings, cramer, mean, tolerance
):
    # Means of ten seeds from a separate implementation; the tolerance is about three of its sds.
    agent = build_agent(agent_class, LOCK, RIGHT, initial="random", **PAPER_SETTINGS, **settings)
    assert_allclose(compute_lock_errors(run_sweeps(agent, 5000)), (cramer, mean), rtol=tolerance)


def test_errors_on_the_grid_after_5000_sweeps():
    mdp, paper = NoisyGridEnv().mdp, {"initial": "random", "burn_in": 0, "seed": 0}
    adjusted = SpeedyCategoricalControl(mdp, v_min=-250, v_max=250, n_atoms=51, **paper)
    for agent, expected in [(adjusted, 10.9), (SpeedyQLearning(mdp, **paper), 5.5)]:
        error = np.abs(run_sweeps(agent, 5000).q_values - solve(mdp).q_values).max()
        assert error == pytest.approx(expected, abs=3 * 0.9)


def test_model_based_agent_needs_a_twentieth_of_the_sweeps(compute_lock_errors):
    agent = ModelBasedCategorical(LOCK, RIGHT, **PAPER_SETTINGS)
    assert compute_lock_errors(run_sweeps(agent, 250))[0] < 0.156
    assert compute_lock_errors(run_sweeps(agent, 4750))[0] < 0.156 / 5


def test_default_scpe_matches_the_true_cvar_on_the_lock():
    agent = SCPE("CombinationLock-v0", RIGHT, seed=0).learn(5_000_000)
    assert agent.distribution(0).cvar(0.05) == pytest.approx(5.189838, rel=0.1)


@pytest.mark.parametrize("agent_class", [SCPE, CategoricalTD, ModelBasedCategorical])
@pytest.mark.parametrize("n_outcomes", [1, 8])
@pytest.mark.parametrize("gamma", [0, 0.8, 1])
def test_evaluation_of_a_stochastic_policy_converges(agent_class, n_outcomes, gamma):
    mdp = build_random_mdp(5, n_outcomes=n_outcomes, acyclic=True, masked=True, gamma=gamma)
    policy = build_random_policy(0, mdp)
    agent = run_sweeps(agent_class(mdp, policy, seed=0), 3000)
    expected = categorical_fixed_point(mdp, policy, agent.atoms)
    errors = cramer_distance(agent.probabilities, expected, agent.atoms)[mdp.action_mask]
    assert errors.max() < (0.2 if agent_class is CategoricalTD else 0.05)


@pytest.mark.parametrize("agent_class", CONTROL_AGENTS)
def test_control_finds_the_best_allowed_actions(agent_class):
    # The masked action has the highest value, followed by the one with the delayed reward.
    outcomes = [
        [[(1, 1, 100, True)], [(1, 1, 1, True)], [(1, 1, 0, False)]],
        [[(1, 1, 100, True)], [(0.5, 1, 2, True), (0.5, 1, 4, True)], [(1, 1, 0, True)]],
    ]
    mdp = FiniteMDP.from_outcomes(outcomes, action_mask=[[0, 1, 1]] * 2, gamma=0.5)
    agent = agent_class(mdp, seed=0).learn(4001)
    assert (agent.samples_per_sweep, agent.num_timesteps) == (4, 4004)
    assert agent.predict([0, 1])[0].tolist() == [2, 1]
    assert agent.q_values[0, 2] == pytest.approx(1.5, abs=0.15)


@pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS)
def test_clipping_support_warns_and_default_support_does_not_clip(agent_class):
    with pytest.warns(UserWarning, match="use v_min=-11, v_max=-9 or omit"):
        build_agent(agent_class, NON_TERMINATING_MDP, v_min=-1, v_max=0)
    assert build_agent(agent_class, NON_TERMINATING_MDP).learn(3000).distribution(
        0
    ).mean() == pytest.approx(-10, 1e-3)


def test_default_sampling_is_generative_only_for_unwrapped_models():
    lock = "drl_envs:CombinationLock-v0"
    for env in (LOCK, lock, gym.make(lock)):
        assert QLearning(env).sampling == "generative"
    wrapped = gym.wrappers.TransformReward(gym.make(lock), abs)
    copies = [gym.make_vec(lock, 2, mode, n_states=5) for mode in ("vector_entry_point", "sync")]
    for env in (wrapped, *copies):
        assert (QLearning(env).sampling, QLearning(env).gamma) == ("trajectory", 0.999)
    assert (QLearning("FrozenLake-v1").sampling, QLearning("FrozenLake-v1").gamma) == (
        "trajectory",
        0.99,
    )
    assert QLearning("FrozenLake-v1", sampling="generative").learn(1).num_timesteps == 64
    with pytest.raises(ValueError, match="generative sampling needs the env's model"):
        QLearning(wrapped, sampling="generative")


@pytest.mark.parametrize("agent_class", AGENTS)
def test_stages_and_callbacks_do_not_change_the_result(agent_class):
    mdp = build_random_mdp(0, gamma=0.9)
    uninterrupted, staged, with_callback = (build_agent(agent_class, mdp) for _ in range(3))
    assert list(staged.learn_in_stages([8, 100, 4000])) == [8, 104, 4000]
    with_callback.learn(
        4000, lambda local_variables, _: local_variables["self"].predict(0) is not None
    )
    assert_array_equal(staged.q_values, uninterrupted.learn(4000).q_values)
    assert_array_equal(with_callback.q_values, uninterrupted.q_values)


def test_returned_tables_are_copies():
    agent = CategoricalQLearning(build_random_mdp(0), seed=0).learn(80)
    tables = agent.probabilities, agent.q_values
    copies = [table.copy() for table in tables]
    agent.learn(80)
    for table, copy in zip(tables, copies, strict=True):
        assert_array_equal(table, copy)


@pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS[:4])
@pytest.mark.parametrize("env", [CombinationLockEnv(n_states=900), NoisyGridEnv(size=40)])
def test_learning_takes_at_most_six_tables_of_memory(agent_class, env):
    settings = {"policy": np.ones(env.mdp.n_states), "v_min": -400, "v_max": 400, "n_atoms": 201}
    build_agent(agent_class, env.mdp, **settings).learn(1)  # Builds the model's own sampler.
    tracemalloc.start()
    agent = run_sweeps(build_agent(agent_class, env.mdp, **settings), 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * agent.probabilities.nbytes


@pytest.mark.parametrize("agent_class", [CategoricalQLearning, SpeedyCategoricalControl])
def test_set_env_adopts_the_support_and_masks_of_the_new_model(agent_class):
    def build_bandit(rewards, mask):
        return FiniteMDP.from_outcomes([[[(1, 0, r, True)] for r in rewards]], action_mask=[mask])

    agent = agent_class(build_bandit([1, 2], [True, True])).learn(2)
    agent.set_env(build_bandit([100, 200], [True, False]))
    assert agent.learn(5000).distribution(0).mean() == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize("agent_class", CONTROL_AGENTS)
@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
@pytest.mark.parametrize(("is_slippery", "optimum"), [(False, 1), (True, 14 / 17)])
def test_undiscounted_control_exits_zero_reward_end_components(
    agent_class, sampling, is_slippery, optimum, tmp_path
):
    lake = gym.make("FrozenLake-v1", is_slippery=is_slippery)
    agent = agent_class(lake, gamma=1, sampling=sampling, seed=0)
    agent.learn(100_000 if sampling == "trajectory" else 200_000).save(tmp_path / "agent")
    value = evaluate(lake, agent_class.load(tmp_path / "agent"), 1, math.inf).start.mean()
    assert value > 0.85 * optimum
    assert agent.q_values[0].max() < optimum + 0.12


@pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS)
@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
def test_large_off_policy_penalty_does_not_inflate_the_standard_deviation(agent_class, sampling):
    coins = [[(0.5, min(s + 1, 4), reward, s == 4) for reward in (0, 1)] for s in range(5)]
    mdp = FiniteMDP.from_outcomes([[toss, [(1, 0, -1e6, True)]] for toss in coins])
    agent = build_agent(agent_class, mdp, sampling=sampling).learn(30_000)
    assert agent.distribution(0).std() == pytest.approx(1.096, rel=0.06)
    assert agent.q_values[0, 1] == pytest.approx(-1e6)


def test_non_terminating_state_does_not_block_the_burn_in_of_others():
    chain = [[[(1, min(s + 1, 49), 10 * (s == 49), s == 49)]] for s in range(50)]
    mdp = FiniteMDP.from_outcomes([*chain, [[(1, 50, 0, False)]]], gamma=1)
    assert run_sweeps(SCPE(mdp, [0] * 51), 500).distribution(0).cvar(0.05) == pytest.approx(
        10, 0.01
    )
