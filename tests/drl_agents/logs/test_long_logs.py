"""Logs long enough to be read in blocks and counted in chunks."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.speed.logs import build_random_log
from drl_agents import estimate_mdp
from drl_agents.numerics.sparse import expand_row_indices
from tests.drl_agents.logs.helpers import summarise_fit

ROW_COUNT = 1_100_000


def test_every_row_is_counted():
    log = build_random_log(ROW_COUNT, 7, 50, continuous=False)
    probabilities, *_ = summarise_fit(estimate_mdp(log))
    log = log.assign(next_state=log.next_state.mask(log.terminated, -1))
    expected = log.groupby(["state", "action"])[["next_state", "reward"]].value_counts()
    expected = expected / expected.groupby(["state", "action"]).transform("sum")
    for (state, action, next_state, reward), frequency in expected.items():
        outcome = None if next_state < 0 else next_state, reward
        actual = probabilities[state, action][outcome]
        assert actual == pytest.approx(frequency, abs=1e-9)


@pytest.mark.parametrize("n_states", [1, 60])
def test_binning_continuous_rewards_preserves_mean_variance_and_outliers(n_states):
    log = build_random_log(ROW_COUNT, n_states, 50, continuous=True)
    log.loc[[13_000, 13_001], "reward"] = -1e4, 500
    mdp = estimate_mdp(log).mdp
    rewards, pairs = log.groupby(["state", "action"]).reward, expand_row_indices(mdp.offsets)
    means = np.bincount(pairs, mdp.probabilities * mdp.rewards)
    variances = np.bincount(pairs, mdp.probabilities * (mdp.rewards - means[pairs]) ** 2)
    assert means == pytest.approx(rewards.mean().to_numpy(), abs=1e-9)
    assert variances == pytest.approx(rewards.var(ddof=0).to_numpy(), rel=0.005)
    assert (mdp.rewards.min(), mdp.rewards.max()) == (-1e4, 500)
    assert mdp.rewards.size < ROW_COUNT / 10


@pytest.mark.parametrize("last_label", ["plain", "with\na line break"])
def test_labels_have_the_same_encoding_in_every_block(tmp_path, last_label):
    log = build_random_log(300_000, 20, 50, continuous=False)
    log["action"] = pd.Series(["1", "01", "NA", last_label])[log.action].to_numpy()
    log.to_csv(tmp_path / "log.csv", index=False)
    assert summarise_fit(estimate_mdp(tmp_path / "log.csv")) == summarise_fit(estimate_mdp(log))
