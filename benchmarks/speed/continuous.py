"""A training step of D4PG and SDPG on Pendulum-v1, against sb3-contrib's TQC.

Compared agents have the same layers in the actor and in each critic, the same batch, one update a
step, and one thread. TQC has its default two critics of 25 quantiles. The times are the CPU times
of `learn`, acting and stepping the env included.
"""

from collections.abc import Iterator
from functools import partial

import torch
from sb3_contrib import TQC

from benchmarks.harness import Comparison
from benchmarks.speed.deep import measure_times
from drl_agents.deep import D4PG, SDPG

STEPS = 48
LEARNING_STARTS = 500
TARGETS = {D4PG: 2, SDPG: None}
# (hidden layer sizes, batch size)
CONFIGURATIONS = {
    "128×128, batch 128": ([128, 128], 128),
    "256×256, batch 256": ([256, 256], 256),
}


def build_training_job(algorithm, layers, batch_size):
    """Return a job that continues training for STEPS steps."""
    agent = algorithm(
        "MlpPolicy",
        "Pendulum-v1",
        policy_kwargs={"net_arch": layers},
        batch_size=batch_size,
        learning_starts=LEARNING_STARTS,
        seed=0,
        device="cpu",
    )
    return partial(agent.learn(LEARNING_STARTS).learn, STEPS, reset_num_timesteps=False)


def run_benchmarks() -> Iterator[Comparison]:
    """Time both agents in every configuration."""
    torch.set_num_threads(1)
    for name, configuration in CONFIGURATIONS.items():
        jobs = [build_training_job(algorithm, *configuration) for algorithm in (TQC, *TARGETS)]
        (peer, *ours), _ = measure_times(jobs)
        for (algorithm, target), seconds in zip(TARGETS.items(), ours, strict=True):
            job = f"{algorithm.__name__}: {name}"
            yield Comparison(job, seconds / STEPS, "sb3-contrib TQC", peer / STEPS, target)
