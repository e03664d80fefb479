"""A training step of each discrete deep agent on CartPole-v1, against sb3-contrib's QR-DQN.

Compared agents have the same layers, batch and update rate, 51 atoms or quantiles, 1-step targets
and one thread. The times are those of `learn`, acting and stepping the env included: CPU time on
the CPU, and wall time on a GPU, whose rows need one.
"""

import time
from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import QRDQN

from benchmarks.harness import Comparison
from drl_agents.deep import C51, FQF, IQN, NCQRDQN, NDQFN, SPLDQN

REPEATS = 5
SHARED_SETTINGS = {
    "policy": "MlpPolicy",
    "env": "CartPole-v1",
    "learning_rate": 5e-5,
    "buffer_size": 10_000,
    "batch_size": 32,
    "n_steps": 1,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.005,
    "exploration_final_eps": 0.01,
    "seed": 0,
}
# (timed steps, hidden layer sizes, constructor keywords)
CONFIGURATIONS = {
    "64×64, batch 32, an update in 4 steps": (1024, [64, 64], {}),
    "64×64, batch 64, an update a step": (256, [64, 64], {"batch_size": 64, "train_freq": 1}),
    "256×256, batch 64, 128 updates in 256 steps": (
        512,
        [256, 256],
        {"batch_size": 64, "train_freq": 256, "gradient_steps": 128},
    ),
}
CPU_TARGETS, GPU_TARGET = {C51: 3, NCQRDQN: 2}, 3


class ScreenEnv(gym.Env):
    """Atari's spaces, with a constant screen, so that a step costs almost nothing."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)
    screen = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.screen, {}

    def step(self, action):
        return self.screen, float(action == 0), False, False, {}


def measure_times(jobs, device="cpu"):
    """Return each job's minimum time over interleaved repeats, and the time of its first call."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    seconds = np.empty((1 + REPEATS, len(jobs)))
    for repeat, index in np.ndindex(seconds.shape):
        # The compiler runs in other processes, so start-up is wall time.
        timer = clock if repeat else time.perf_counter
        start = timer()
        jobs[index]()
        seconds[repeat, index] = timer() - start
    return seconds[1:].min(axis=0), seconds[0]


def build_training_job(algorithm, steps, layers, settings):
    """Return a job that continues training for `steps` steps."""
    policy_kwargs = {"net_arch": layers, "n_atoms" if algorithm is C51 else "n_quantiles": 51}
    agent = algorithm(policy_kwargs=policy_kwargs, **SHARED_SETTINGS | settings)
    return partial(agent.learn, steps, reset_num_timesteps=False)


def compare_algorithms(variants, name, configuration, device):
    """Time each (algorithm, compile) of `variants` against QR-DQN."""
    steps, layers, settings = configuration
    settings = settings | {"device": device}
    own_settings = settings | {"replay_buffer_kwargs": {"store_on_device": device == "cuda"}}
    jobs = [build_training_job(QRDQN, steps, layers, settings)] + [
        build_training_job(algorithm, steps, layers, own_settings | {"compile": is_compiled})
        for algorithm, is_compiled in variants
    ]
    (peer, *ours), (_, *first) = measure_times(jobs, device)
    for (algorithm, is_compiled), seconds, total in zip(variants, ours, first, strict=True):
        note = f", compiled in {total - seconds:.0f} s" if is_compiled else ""
        target = (
            GPU_TARGET if device == "cuda" else CPU_TARGETS.get(algorithm) if is_compiled else None
        )
        job = f"{algorithm.__name__} on {device}{note}: {name}"
        yield Comparison(job, seconds / steps, "sb3-contrib QR-DQN", peer / steps, target)


def run_cpu_benchmarks() -> Iterator[Comparison]:
    """Time C51 and NCQRDQN in every configuration, and the other agents in the first."""
    others = [(algorithm, False) for algorithm in (IQN, FQF, NDQFN, SPLDQN)]
    for name, configuration in CONFIGURATIONS.items():
        variants = [(algorithm, flag) for algorithm in CPU_TARGETS for flag in (False, True)]
        yield from compare_algorithms(variants + others, name, configuration, "cpu")
        others = []


def run_gpu_benchmarks() -> Iterator[Comparison]:
    """Time every agent on vectors and on images."""
    variants = [(algorithm, True) for algorithm in (C51, IQN, FQF, NCQRDQN, NDQFN, SPLDQN)]
    images = 512, [], {"policy": "CnnPolicy", "env": ScreenEnv()}
    configurations = CONFIGURATIONS | {"NatureCNN, batch 32, an update in 4 steps": images}
    for name, configuration in configurations.items():
        yield from compare_algorithms(variants, name, configuration, "cuda")


def run_benchmarks() -> Iterator[Comparison]:
    """Time the agents on the CPU, and on the GPU if there is one."""
    torch.set_num_threads(1)
    yield from run_cpu_benchmarks()
    if torch.cuda.is_available():
        yield from run_gpu_benchmarks()
