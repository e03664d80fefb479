"""A training step of IQN and FQF on CartPole-v1, against Tianshou's, in CPU time.

Both sides have the same layers, 32 levels, batches of 32, and an update in 4 steps. Tianshou does
not install on Python 3.15, so set TIANSHOU_PYTHON to an interpreter that has it.
"""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import torch

from benchmarks.harness import Comparison
from benchmarks.peers import tianshou_agents
from benchmarks.speed.deep import SHARED_SETTINGS
from drl_agents.deep import FQF, IQN

STEPS, REPEATS, TARGET = 256, 4, 2


def measure_training(agent):
    """Return the CPU time of STEPS more steps."""
    start = time.process_time()
    agent.learn(STEPS, reset_num_timesteps=False)
    return time.process_time() - start


def run_benchmarks() -> Iterator[Comparison]:
    """Alternate between our agent and the peer's process."""
    if (interpreter := os.environ.get("TIANSHOU_PYTHON")) is None:
        print("skipped: TIANSHOU_PYTHON is not set", file=sys.stderr)
        return
    torch.set_num_threads(1)
    command = [interpreter, "-I", tianshou_agents.__file__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        for algorithm, is_compiled in itertools.product((IQN, FQF), (False, True)):
            agent, ours, theirs = (
                algorithm(device="cpu", compile=is_compiled, **SHARED_SETTINGS).learn(STEPS),
                [],
                [],
            )
            for _ in range(REPEATS):
                print(algorithm.__name__, STEPS, file=peer.stdin, flush=True)
                theirs.append(float(peer.stdout.readline()))
                ours.append(measure_training(agent))
            name = algorithm.__name__
            yield Comparison(
                name + ", compiled" * is_compiled,
                min(ours) / STEPS,
                f"Tianshou {name}",
                min(theirs) / STEPS,
                TARGET,
            )
