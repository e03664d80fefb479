"""Reading and saving from another thread while an agent learns."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

from drl_agents import TabularAgent
from tests.drl_agents.tabular.envs import CATEGORICAL_AGENTS, build_agent
from tests.models import build_random_mdp

MDP = build_random_mdp(0, n_outcomes=6, gamma=0.5)


@pytest.mark.parametrize("agent_class", CATEGORICAL_AGENTS)
@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
def test_concurrent_reads_are_consistent_and_lose_no_sample(agent_class, sampling):
    agent, snapshots = build_agent(agent_class, MDP, sampling=sampling).learn(80), []
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(
            agent.learn, 10**9, lambda *_: len(snapshots) < 10, reset_num_timesteps=False
        )
        try:
            for _ in range(5):
                assert_allclose(agent.probabilities.sum(axis=-1), 1)
                agent.save(file := io.BytesIO())
                snapshots += [TabularAgent.load(file), pickle.loads(pickle.dumps(agent))]
        finally:
            snapshots += [None] * (10 - len(snapshots))
        learning.result()
    assert agent.visits.sum() == agent.num_timesteps
    for snapshot in snapshots:
        snapshot.set_env(MDP)
        assert snapshot.learn(0, reset_num_timesteps=False).visits.sum() == snapshot.num_timesteps


def test_callback_may_wait_for_a_thread_that_reads():
    agent, totals = build_agent(CATEGORICAL_AGENTS[0], MDP), []
    with ThreadPoolExecutor(1) as pool:
        agent.learn(
            16, lambda *_: totals.append(pool.submit(lambda: agent.visits.sum()).result(30)) or True
        )
    assert totals == [8, 16]
