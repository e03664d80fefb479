import math

import numpy as np
import pytest

from drl_agents.planning.chain import NoFiniteReturn
from drl_agents.planning.evaluation.evaluate import evaluate
from drl_agents.planning.monte_carlo import monte_carlo
from drl_envs import FiniteMDP
from tests.models import build_random_mdp, build_random_policy


@pytest.mark.parametrize(
    ("gamma", "termination_probability", "horizon"),
    [(0, 0, None), (0.9, 0, None), (1, 0.2, None), (1, 0, 6)],
)
def test_simulation_matches_exact_distribution(gamma, termination_probability, horizon):
    mdp = build_random_mdp(3, 6, termination_probability=termination_probability, random_start=True)
    policy = build_random_policy(3, mdp)
    exact = evaluate(mdp, policy, gamma, horizon).start
    simulated = monte_carlo(mdp, policy, 40_000, gamma, seed=0, horizon=horizon)
    assert simulated.mean() == pytest.approx(exact.mean(), abs=4 * exact.std() / 200)
    assert simulated.wasserstein_distance(exact) < 0.02 * exact.std()


def test_seed_determines_result():
    first, repeated, other = (
        monte_carlo(build_random_mdp(0), [0] * 4, 50, seed=seed) for seed in (1, 1, 2)
    )
    assert first.atoms.tolist() == repeated.atoms.tolist() != other.atoms.tolist()


def test_distant_reward_is_not_truncated():
    outcomes = [[[(1, state + 1, 0, False)]] for state in range(200)] + [[[(1, 200, 1, False)]]]
    simulated = monte_carlo(FiniteMDP.from_outcomes(outcomes), np.zeros(201), 3, 0.5)
    assert simulated.mean() == pytest.approx(2 * 0.5**200, rel=1e-8, abs=0)


def test_non_terminating_episodes_are_truncated_or_raise():
    assert monte_carlo("CombinationLock-v0", np.zeros(500), 10, 1).atoms.tolist() == [0]
    always_south = np.zeros(500)
    assert monte_carlo("Taxi-v4", always_south, 10, 0.9, horizon=math.inf).mean() == pytest.approx(
        -10
    )
    with pytest.raises(NoFiniteReturn, match=r"reaches state \d+, .* never terminates"):
        monte_carlo("Taxi-v4", always_south, 10, 1, horizon=math.inf)
    for options in ({"gamma": 1 - 1e-12, "horizon": math.inf}, {"gamma": 1, "horizon": 10**12}):
        with pytest.raises(ValueError, match="limit on simulated steps"):
            monte_carlo("Taxi-v4", always_south, 10, **options)


@pytest.mark.parametrize("episodes", [0, 2.5, "many", 10**12])
def test_invalid_episode_count_raises(episodes):
    with pytest.raises((ValueError, TypeError), match="episodes"):
        monte_carlo(build_random_mdp(0), [0] * 4, episodes)
