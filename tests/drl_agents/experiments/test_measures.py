"""Each column of `compare`, checked against an independent computation."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import drl_agents as drl
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.models import build_gamble, build_random_mdp, build_random_policy, list_outcomes

compare = partial(drl.compare, seeds=1, progress_bar=False)
REFERENCE_MEASURES = ["cramer_distance", "mean_error", "start_distance", "regret"]


def iterate_q_values(mdp, gamma, policy=None):
    q = np.zeros((mdp.n_states, mdp.n_actions))
    for _ in range(120):
        optimal_values = np.where(mdp.action_mask, q, -np.inf).max(axis=1)
        values = optimal_values if policy is None else (policy * q).sum(axis=1)
        for pair in np.ndindex(q.shape):
            outcomes = list_outcomes(mdp, *pair)
            q[pair] = sum(p * (r + gamma * values[s] * (not end)) for p, s, r, end in outcomes)
    return q


def test_evaluation_errors_match_a_separately_trained_agent():
    mdp = build_random_mdp(0, masked=True, random_start=True, gamma=0.8)
    policy = build_random_policy(0, mdp)
    factory = partial(drl.SCPE, policy=policy, n_atoms=31)
    runs = compare({"SCPE": factory}, mdp, 900, seeds=[7], checkpoints=[300])
    for row in runs.itertuples():
        agent = factory(mdp, seed=7).learn(row.timesteps)
        target = drl.categorical_fixed_point(mdp, policy, agent.atoms)
        cdf_differences = np.cumsum(agent.probabilities - target, axis=-1)
        distances = np.sqrt((cdf_differences**2).sum(axis=-1) * np.diff(agent.atoms)[0])
        errors = np.abs(agent.q_values - iterate_q_values(mdp, 0.8, policy))
        start = np.einsum("s,sa,san->n", mdp.initial_distribution, policy, target)
        start = drl.ReturnDistribution(agent.atoms, start)
        assert row.samples == agent.num_timesteps
        assert row.cramer_distance == pytest.approx(distances[mdp.action_mask].max())
        assert row.mean_error == pytest.approx(errors[mdp.action_mask].max())
        assert row.start_distance == pytest.approx(
            start.cramer_distance(agent.start_distribution())
        )
    assert runs["timesteps"].tolist() == [300, 900]
    assert runs[["regret", "policy_changes"]].isna().all(axis=None)


def test_regret_and_policy_changes_follow_the_greedy_policy():
    mdp = build_random_mdp(1, n_states=8, n_actions=3, gamma=0.8)
    runs = compare({"Q": drl.QLearning}, mdp, 24 * 6, checkpoints=6)
    agent, optimal_values = drl.QLearning(mdp, seed=0), iterate_q_values(mdp, 0.8)[0].max()
    actions = np.array([agent.learn(24).q_values.argmax(axis=1) for _ in range(6)])
    values = [iterate_q_values(mdp, 0.8, np.eye(3)[each])[0, each[0]] for each in actions]
    np.testing.assert_allclose(runs["regret"], optimal_values - np.array(values), atol=1e-9)
    assert runs["policy_changes"].tolist()[1:] == (np.diff(actions, axis=0) != 0).sum(1).tolist()
    assert runs["regret"].max() > 0 < runs["policy_changes"].max()
    assert runs[["cramer_distance", "negative_mass"]].isna().all(axis=None)


def test_unvisited_pairs_are_excluded_from_errors():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 1, True)]], [[(1, 1, 50, True)]]])
    runs = compare({"Q": partial(drl.CategoricalQLearning, sampling="trajectory")}, mdp, 500)
    assert runs[["mean_error", "cramer_distance"]].iloc[-1].max() < 1e-3


@pytest.mark.parametrize(("spread", "defined"), [(0, [True, True]), (1, [False, False])])
def test_tied_actions_have_a_fixed_point_only_if_distributions_are_equal(spread, defined):
    deterministic, stochastic = (
        [(1, 1, 1, True)],
        [(0.5, 1, 1 - spread, True), (0.5, 1, 1 + spread, True)],
    )
    mdp = FiniteMDP.from_outcomes([[[(1, 1, 0, False)]] * 2, [deterministic, stochastic]])
    final_row = compare({"C": drl.SpeedyCategoricalControl}, mdp, 400).iloc[-1]
    assert final_row[["cramer_distance", "start_distance"]].notna().tolist() == defined
    assert final_row["regret"] == 0
    assert final_row["mean_error"] < 0.5


def test_tie_at_the_start_makes_only_start_distance_undefined():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 1, True)], [(0.5, 0, 0, True), (0.5, 0, 2, True)]]])
    final_row = compare({"C": drl.SpeedyCategoricalControl}, mdp, 400).iloc[-1]
    assert np.isfinite(final_row["cramer_distance"])
    assert np.isnan(final_row["start_distance"])


def test_env_without_model_has_episode_returns_and_no_reference_measures():
    def make_constant_reward_env():
        return gym.wrappers.TransformReward(
            gym.make("drl_envs:Inventory-v0", periods=2), lambda _: 2
        )

    runs = compare({"C": drl.CategoricalQLearning}, make_constant_reward_env, 200, checkpoints=4)
    assert runs[REFERENCE_MEASURES].isna().all(axis=None)
    assert runs["episode_return"].tolist() == [4] * 4
    assert runs["policy_changes"][1:].notna().all()


def test_non_terminating_policy_has_infinite_regret():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, -1, False)], [(1, 0, -5, True)]]], gamma=1)
    runs = compare({"Q": drl.QLearning}, mdp, 200, checkpoints=[2])
    assert runs["regret"].tolist() == [np.inf, 0]


def test_agents_receive_the_same_samples():
    support = {"v_min": -40, "v_max": 40, "n_atoms": 81}
    agents = {"scalar": drl.QLearning, "categorical": partial(drl.CategoricalQLearning, **support)}
    errors = compare(agents, build_random_mdp(2, gamma=0.5), 800, seeds=2).groupby("agent")[
        "mean_error"
    ]
    np.testing.assert_allclose(errors.get_group("scalar"), errors.get_group("categorical"))


def test_diverged_agent_is_flagged_and_other_runs_continue():
    class DivergingRule(drl.Rule):
        def update(self, sweep):
            if self.sweeps == 30:
                self.table[:] = np.nan

    class DivergingAgent(drl.QLearning):
        @classmethod
        def make_rule(cls, initial, settings):
            return DivergingRule(initial)

    runs = compare(
        {"diverging": DivergingAgent, "stable": drl.QLearning},
        build_random_mdp(0),
        800,
        seeds=2,
        checkpoints=5,
    )
    summary = drl.summarise(runs)
    assert summary["diverged"].to_dict() == {"diverging": 2, "stable": 0}
    assert summary["mean_error"].notna().tolist() == [False, True]
    assert runs.groupby("agent")["samples"].max().to_dict() == {"diverging": 320, "stable": 800}


@pytest.mark.parametrize("checkpoints", [[2500 * 3], 5000])
def test_unadjusted_rule_divergence_is_detected_in_learn_or_at_a_checkpoint(checkpoints):
    agents = ["speedy-categorical:rule=unadjusted,burn_in=0,v_min=-25,v_max=25,n_atoms=11"]
    with pytest.warns(UserWarning, match="clip"):
        runs = compare(agents, "NoisyGrid-v0", 2500 * 5000, checkpoints=checkpoints)
    assert runs["diverged"].all()
    assert 0 < runs["negative_mass"].max() <= 1e6
    stopped_at_a_checkpoint = runs["samples"].max() == runs["timesteps"].max()
    assert stopped_at_a_checkpoint == (checkpoints == 5000)


def test_sb3_agents_are_measured_through_a_callback():
    sb3 = pytest.importorskip("stable_baselines3")
    agents = {"DQN": partial(sb3.DQN, "MlpPolicy"), "C51": "c51:learning_starts=100"}
    runs = compare(agents, "CombinationLock-v0", 200, env_kwargs={"n_states": 3}, checkpoints=4)
    assert runs["samples"].tolist() == [50, 100, 150, 200] * 2
    assert runs["regret"].between(0, 25).all()
    assert runs["start_distance"].notna().tolist() == [False] * 4 + [True] * 4


def test_nan_weights_are_flagged_as_diverged():
    sb3 = pytest.importorskip("stable_baselines3")

    def build_nan_model(env, seed):
        model = sb3.A2C("MlpPolicy", env, seed=seed, device="cpu")
        model.policy.load_from_vector(np.nan * model.policy.parameters_to_vector())
        return model

    assert compare({"A2C": build_nan_model}, "CartPole-v1", 50)["diverged"].tolist() == [True]


def test_regret_of_an_agent_with_an_objective_is_on_that_objective():
    mdp, objective = build_random_mdp(1, gamma=0.6), drl.CVaR(0.2)
    runs = compare(
        ["speedy-categorical:objective=cvar:0.2,n_atoms=51"], mdp, 20_000, checkpoints=[1]
    )
    agent = drl.SpeedyCategoricalControl(mdp, objective=objective, n_atoms=51, seed=0).learn(1)
    optimum = drl.solve(mdp, objective=objective)
    expected = optimum.value - objective(drl.evaluate(mdp, agent).start)
    assert runs["regret"][0] == pytest.approx(expected, abs=optimum.gap + 1e-3)
    assert runs["regret"][1] < 0.1 * runs["regret"][0]


def test_objective_is_measured_on_episodes_where_there_is_no_model():
    def make_env():
        return gym.wrappers.TransformReward(FiniteMDPEnv(build_gamble()), lambda r: 2 * r)

    factory = partial(drl.CategoricalQLearning, objective=drl.CVaR(0.25))
    runs = compare({"Q": factory}, make_env, 20_000, checkpoints=1)
    assert runs["greedy_objective"][0] == pytest.approx(9, abs=0.7)


def test_distances_are_measured_for_any_agent_with_a_distribution():
    class OwnAgent:
        num_timesteps = 1

        def __init__(self, env, seed): ...
        def learn(self, total_timesteps, callback): ...
        def predict(self, observation, deterministic):
            return np.zeros_like(observation), None

        def distribution(self, observation, action=0):
            return drl.ReturnDistribution([2 - 4 * action], [1])

    mdp = FiniteMDP.from_outcomes(
        [[[(0.5, 0, 0, True), (0.5, 0, 4, True)], [(1, 0, 1, True)]]], gamma=1
    )
    row = compare({"own": OwnAgent}, mdp, 1).iloc[0]
    assert row["start_distance"] == pytest.approx(np.sqrt(4 * 0.5**2))
    assert row["cramer_distance"] == pytest.approx(np.sqrt(3))
