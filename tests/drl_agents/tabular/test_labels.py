"""Agents on a model with labels behave as on the same model with indices."""

from enum import Enum
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from drl_agents import (
    SCPE,
    CVaR,
    ModelBasedCategorical,
    SpeedyCategoricalControl,
    TabularAgent,
    compare,
    evaluate,
)
from drl_envs import FiniteMDP, FiniteMDPEnv
from tests.labelled_models import ACTION_INDICES, CHOICES, build_labelled_machine

MACHINE = build_labelled_machine(gamma=0.5)
# Action 10 pays the state's label, and action 20 pays 5.
NUMERIC_TABLE = {state: {10: [(1, 1, state, True)], 20: [(1, 1, 5, True)]} for state in (1, 2, 9)}
NUMERIC = FiniteMDP.from_outcomes(NUMERIC_TABLE)


@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
@pytest.mark.parametrize(
    "policy", [CHOICES, CHOICES.get, pd.DataFrame(CHOICES.items(), columns=["state", "action"])]
)
def test_policy_in_labels_is_tabulated(policy, sampling):
    agent = SCPE(gym.Wrapper(FiniteMDPEnv(MACHINE)), policy, sampling=sampling)
    assert agent.policy_probabilities.argmax(axis=1).tolist() == ACTION_INDICES


def test_dict_of_observations_needs_no_model():
    choices = {cards: int(cards[0] < 17) for cards in np.ndindex(32, 11, 2)}
    agent = SCPE("Blackjack-v1", choices)
    assert [agent.predict(cards)[0] for cards in ((16, 3, 0), (17, 3, 0))] == [1, 0]
    with pytest.raises(ValueError, match=r"no action for state \(0, 0, 1\)"):
        SCPE("Blackjack-v1", {(0, 0, 0): 1})


@pytest.mark.parametrize("objective", [None, CVaR(0.5)])
@pytest.mark.parametrize("agent_class", [SpeedyCategoricalControl, ModelBasedCategorical])
def test_saved_agent_takes_labels_but_predicts_indices(agent_class, objective, tmp_path):
    agent_class(NUMERIC, objective=objective, seed=0).learn(120).save(tmp_path / "agent")
    agent = TabularAgent.load(tmp_path / "agent", NUMERIC if objective else None)
    means = [agent.distribution(*pair).mean() for pair in ((2, 10), (2,), (9,))]
    assert means == pytest.approx([2, 5, 9])
    assert (agent.predict(2)[0], agent.risk_policy(CVaR(0.5)).get_action(2)) == (0, 20)


def test_agent_is_evaluated_but_not_trained_on_another_order():
    agent = ModelBasedCategorical(MACHINE, seed=0).learn(2400)
    reordered = build_labelled_machine(is_reversed=True, gamma=0.5)
    expected = evaluate(MACHINE, agent, horizon=3).start.mean()
    assert evaluate(reordered, agent, horizon=3).start.mean() == pytest.approx(expected)
    with pytest.raises(ValueError, match="labels, in the same order"):
        agent.set_env(reordered)


def test_agent_is_saved_without_labels_that_need_pickle(tmp_path):
    (state,) = Enum("State", "OPEN")
    mdp = FiniteMDP.from_outcomes({state: {"sell": [(1, state, 3, True)]}})
    with pytest.warns(UserWarning, match="saved without labels"):
        ModelBasedCategorical(mdp, seed=0).learn(20).save(tmp_path / "agent")
    assert TabularAgent.load(tmp_path / "agent", mdp).distribution(state).mean() == 3


def test_compare_measures_a_policy_in_numeric_labels():
    factory = partial(SCPE, policy={1: 10, 2: 20, 9: 10})
    runs = compare({"scpe": factory}, NUMERIC, 60, seeds=1, checkpoints=1, progress_bar=False)
    assert runs[["mean_error", "start_distance"]].max(axis=None, skipna=False) < 1e-9
