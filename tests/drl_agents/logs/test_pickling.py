import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest

from drl_agents import estimate_mdp, simulate_log
from tests.drl_agents.logs.helpers import summarise_fit
from tests.models import build_random_mdp, build_random_policy

MDP = build_random_mdp(0, 5, 2, integer=True, random_start=True)
LOG = simulate_log(MDP, build_random_policy(0, MDP), 300, max_steps=6, seed=0)


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


pytestmark = pytest.mark.parametrize("copy", [copy_by_pickle, deepcopy], ids=["pickle", "deepcopy"])


def assert_reports_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)
    assert str(actual) == str(expected)
    assert actual.optimism == expected.optimism
    for name, distribution in expected.distributions.items():
        assert actual.distributions[name].cvar(0.3) == distribution.cvar(0.3)


@pytest.mark.parametrize("cautious", [True, False])
@pytest.mark.parametrize("is_used", [False, True], ids=["before_use", "after_use"])
def test_copied_fit_gives_the_same_policy_and_report(copy, is_used, cautious):
    fit = estimate_mdp(LOG, gamma=0.9, cautious=cautious)
    if is_used:
        fit.recommend(0)
        fit.report(replicates=19)
    copied = copy(fit)

    assert not np.shares_memory(copied.logged_policy, fit.logged_policy)
    assert str(copied) == str(fit)
    assert summarise_fit(copied) == summarise_fit(fit)
    # Only a changed policy makes the report use the stored action selection.
    assert not fit.keeps_logged
    np.testing.assert_array_equal(copied.improved_policy, fit.improved_policy)
    pd.testing.assert_frame_equal(copied.policy_frame(), fit.policy_frame())
    assert_reports_equal(copied.report(replicates=19), fit.report(replicates=19))


def test_copied_report_has_the_same_table_and_distributions(copy):
    report = estimate_mdp(LOG, gamma=0.9).report(replicates=19)
    assert_reports_equal(copy(report), report)
