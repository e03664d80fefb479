"""A sweep with a risk objective, against the same agent's sweep for the mean on as many atoms."""

import time
from collections.abc import Iterator
from functools import partial

import drl_agents as drl
from benchmarks.harness import Comparison, measure_best_times
from benchmarks.problems import build_sparse_mdp

MODELS = {
    "Inventory": "Inventory-v0",
    "NoisyGrid": "NoisyGrid-v0",
    "the lock": "CombinationLock-v0",
    "300 random states": build_sparse_mdp(300, 4, n_successors=5, n_rewards=3, gamma=0.95),
}
SWEEP_COUNT = 200


def run_benchmarks() -> Iterator[Comparison]:
    """Time sweeps 200 to 800, by CPU time. With an objective they may take three times as long."""
    for name, env in MODELS.items():
        for agent_class in (drl.SpeedyCategoricalControl, drl.CategoricalQLearning):
            for n_atoms in (51, 201):
                jobs = []
                for objective in (drl.CVaR(0.25), None):
                    agent = agent_class(env, objective=objective, n_atoms=n_atoms, seed=0)
                    jobs.append(partial(agent.learn, SWEEP_COUNT * agent.samples_per_sweep))
                    jobs[-1]()
                times = measure_best_times(*jobs, clock=time.process_time)
                ours, peer = (seconds / SWEEP_COUNT for seconds in times)
                job = f"{agent_class.__name__}, {name}, {n_atoms} atoms"
                yield Comparison(job, ours, "the mean", peer, 0.333)
