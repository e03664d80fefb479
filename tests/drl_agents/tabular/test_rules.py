"""Each rule against a literal loop over its equation, on the same samples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from drl_agents import (
    SCPE,
    CategoricalQLearning,
    CategoricalTD,
    DivergenceError,
    QLearning,
    SpeedyCategoricalControl,
    SpeedyQLearning,
)
from drl_envs import FiniteMDP, NoisyGridEnv
from tests.drl_agents.tabular.envs import TransitionRecorder, build_walk_env
from tests.literal import compute_literal_backup
from tests.models import build_random_mdp, build_random_policy

ATOMS, GAMMA, SWEEPS = np.linspace(-4, 5, 7), 0.9, 25
SUPPORT = {"v_min": -4, "v_max": 5}
pytestmark = pytest.mark.filterwarnings("ignore:.*(clips|negative mass)")

# The first uses compute_backup; the others use PreparedBackup, the last with tiles.
MODELS = {
    "distinct rewards": build_random_mdp(0, n_outcomes=6, gamma=GAMMA),
    "few outcomes": build_random_mdp(
        1, n_actions=3, n_outcomes=1, integer=True, masked=True, gamma=GAMMA
    ),
    "one reward": FiniteMDP.from_arrays(
        np.random.default_rng(2).dirichlet(np.ones(32), (32, 2)), np.full((32, 2), 0.3), gamma=GAMMA
    ),
}
every_model = pytest.mark.parametrize("mdp", MODELS.values(), ids=MODELS)


def build_initial_table(mdp):
    return np.random.default_rng(0).dirichlet(np.ones(ATOMS.size), mdp.action_mask.shape)


def spawn_streams():
    """The generators of an agent with seed 0: one for the samples, one for the next actions."""
    return np.random.default_rng(0).spawn(2)


def compute_greedy_actions(mdp, table):
    means = table @ ATOMS if table.ndim == 3 else table
    return np.where(mdp.action_mask, means, -np.inf).argmax(axis=1)


def iterate_operators(mdp):
    """T_k for each sweep, as a function of a table and of the next action of each state."""
    sample = mdp.sample(spawn_streams()[0], SWEEPS)
    for next_states, rewards, terminated in zip(*sample, strict=True):

        def T(table, policy, outcomes=(next_states, rewards, terminated)):
            result = np.empty_like(table)
            for pair in np.ndindex(mdp.action_mask.shape):
                state, reward, terminated = (column[pair] for column in outcomes)
                next_row, discount = table[state, policy[state]], 0 if terminated else GAMMA
                if table.ndim == 2:
                    result[pair] = reward + discount * next_row
                else:
                    result[pair] = compute_literal_backup(next_row, reward, discount, ATOMS)
            return result

        yield T


def run_literal_td(mdp, eta, policy, step_size):
    for k, T in enumerate(iterate_operators(mdp)):
        alpha = step_size(k)
        eta = (1 - alpha) * eta + alpha * T(
            eta, compute_greedy_actions(mdp, eta) if policy is None else policy
        )
    return eta


def run_literal_speedy(mdp, eta, policy, unadjusted=False):
    before = eta
    for k, T in enumerate(iterate_operators(mdp)):
        alpha, pi = 1 / (k + 1), compute_greedy_actions(mdp, eta) if policy is None else policy
        old = T(before, compute_greedy_actions(mdp, before) if unadjusted else pi)
        before, eta = eta, eta + alpha * (old - eta) + (1 - alpha) * (T(eta, pi) - old)
    return eta


def learn_table(agent):
    agent.learn(SWEEPS * agent.samples_per_sweep)
    return agent.probabilities if agent.is_categorical else agent.q_values


@every_model
def test_td_is_equations_2_3_2_5_and_2_6(mdp):
    eta, policy = build_initial_table(mdp), mdp.action_mask.argmax(axis=1)
    assert_allclose(
        learn_table(CategoricalTD(mdp, policy, initial=eta, omega=0.8, seed=0, **SUPPORT)),
        run_literal_td(mdp, eta, policy, lambda k: 1 / (k + 1) ** 0.8),
        rtol=0,
        atol=1e-10,
    )
    for agent_class, initial in [(CategoricalQLearning, eta), (QLearning, eta @ ATOMS)]:
        assert_allclose(
            learn_table(agent_class(mdp, initial=initial, learning_rate=0.3, seed=0, **SUPPORT)),
            run_literal_td(mdp, initial, None, lambda k: 0.3),
            rtol=0,
            atol=1e-10,
        )


@every_model
def test_speedy_rules_are_equations_3_1_5_2_5_1_and_2_8(mdp):
    eta, policy = build_initial_table(mdp), mdp.action_mask.argmax(axis=1)
    paper = {"burn_in": 0, "seed": 0, **SUPPORT}
    for agent, expected in [
        (SCPE(mdp, policy, initial=eta, **paper), run_literal_speedy(mdp, eta, policy)),
        (SpeedyCategoricalControl(mdp, initial=eta, **paper), run_literal_speedy(mdp, eta, None)),
        (
            SpeedyCategoricalControl(mdp, rule="unadjusted", initial=eta, **paper),
            run_literal_speedy(mdp, eta, None, unadjusted=True),
        ),
        (
            SpeedyQLearning(mdp, initial=eta @ ATOMS, **paper),
            run_literal_speedy(mdp, eta @ ATOMS, None, unadjusted=True),
        ),
    ]:
        assert_allclose(learn_table(agent), expected, rtol=0, atol=1e-10)


def test_a_stochastic_policys_next_action_is_sampled_for_each_pair():
    # From either action of state 0 the policy next receives 0 or 1.
    outcomes = [[[(1, 1, 0, False)]] * 2, [[(1, 1, 0, True)], [(1, 1, 1, True)]]]
    mdp, policy = FiniteMDP.from_outcomes(outcomes, gamma=1), [[0.5, 0.5], [0.3, 0.7]]
    agent = CategoricalTD(mdp, policy, learning_rate=1, seed=0).learn(4)
    means = np.array([agent.learn(4).q_values[0] for _ in range(400)]).round(9)
    assert set(means.ravel()) == {0, 1}
    assert_allclose(means.mean(axis=0), 0.7, atol=0.07)
    assert abs(np.corrcoef(means.T)[0, 1]) < 0.15


@pytest.mark.parametrize("burn_in", [0, None])
def test_categorical_means_equal_the_scalar_counterparts(burn_in):
    mdp, wide = MODELS["distinct rewards"], {"v_min": -60, "v_max": 60, "seed": 3}
    for categorical, scalar in [
        (CategoricalQLearning(mdp, **wide), QLearning(mdp, seed=3)),
        (
            SpeedyCategoricalControl(mdp, rule="unadjusted", burn_in=burn_in, **wide),
            SpeedyQLearning(mdp, burn_in=burn_in, seed=3),
        ),
    ]:
        assert_allclose(categorical.learn(800).q_values, scalar.learn(800).q_values, atol=1e-9)


def test_speedy_tables_stay_probability_vectors_over_50_000_sweeps():
    mdp = MODELS["distinct rewards"]
    for agent in (
        SCPE(mdp, build_random_policy(0, mdp), seed=0),
        SpeedyCategoricalControl(mdp, seed=0),
    ):
        table = agent.learn(50_000 * agent.samples_per_sweep).probabilities
        assert table.min() >= 0
        assert_allclose(table.sum(axis=-1), 1, rtol=0, atol=1e-10)


def test_burn_in_drops_that_many_sweeps():
    counter = FiniteMDP.from_outcomes([[[(1, 0, 1, False)]]], gamma=1)
    support = {"v_min": 0, "v_max": 10, "n_atoms": 11, "burn_in": 3, "sampling": "generative"}
    agent = SpeedyQLearning(counter, burn_in=3).learn(5)
    assert agent.q_values.item() == pytest.approx((4 + 5) / 2)
    terminating = FiniteMDP.from_outcomes(
        [[[(1, min(s + 1, 9), 1, s == 9)]] for s in range(10)], gamma=1
    )
    table = SCPE(terminating, [0] * 10, **support).learn(50).probabilities
    assert_allclose(table[0, 0], np.isin(np.arange(11), [4, 5]) / 2, atol=1e-12)


def test_the_unadjusted_rule_reports_negative_mass_and_stops_before_it_overflows():
    agent = SpeedyCategoricalControl(
        NoisyGridEnv(), rule="unadjusted", v_min=-250, v_max=250, burn_in=0, seed=0
    )
    with pytest.warns(UserWarning, match="negative mass"):
        agent.learn(50 * agent.samples_per_sweep)
    assert agent.negative_mass == pytest.approx(-agent.probabilities.clip(max=0).sum(-1).min())
    with pytest.raises(ValueError, match="negative mass"):
        agent.distribution(agent.probabilities.min(axis=2)[:, 0].argmin(), 0)
    with pytest.raises(DivergenceError, match="overflows in sweep"):
        agent.learn(20_000 * agent.samples_per_sweep, reset_num_timesteps=False)
    assert np.isfinite(agent.q_values).all()
    assert agent.num_timesteps == agent.visits.sum()


def test_td_with_train_freq_1_is_the_per_step_rule():
    env, atoms = TransitionRecorder(build_walk_env()), np.linspace(0, 1, 11)
    eta = np.random.default_rng(0).dirichlet(np.ones(11), (5, 1))
    agent = CategoricalTD(env, [0] * 5, v_min=0, v_max=1, initial=eta, omega=0.7, train_freq=1)
    agent.learn(300)
    visits = np.zeros(5)
    for state, _, reward, next_state, terminated in env.steps:
        visits[state] += 1
        target = compute_literal_backup(
            eta[next_state, 0], reward, 0 if terminated else 0.95, atoms
        )
        eta[state, 0] += (target - eta[state, 0]) / visits[state] ** 0.7
    assert len(env.steps) == 300
    assert_allclose(agent.probabilities, eta, rtol=0, atol=1e-10)
