"""Time `evaluate` of release 0.1.0, which is read from the Git history into a subprocess."""

import io
import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from drl_envs import FiniteMDP
from drl_envs.arrays import Floats

RELEASE_COMMIT = "176bd4c"
SCRIPT = """
import pickle, sys, time
from drl_agents import evaluate
from drl_envs import FiniteMDP

arguments, initial_distribution, policy, gamma, horizon = pickle.load(sys.stdin.buffer)
mdp, seconds = FiniteMDP(*arguments, initial_distribution=initial_distribution), []
while len(seconds) < 5 and sum(seconds) < 2:
    start = time.perf_counter()
    evaluate(mdp, policy, gamma, horizon).start
    seconds.append(time.perf_counter() - start)
print(min(seconds))
"""


def time_released_evaluate(
    mdp: FiniteMDP, policy: Floats, gamma: float, horizon: int | None
) -> float:
    """Return the best time, in seconds, for the distribution from the initial distribution."""
    archive = subprocess.check_output(
        ["git", "archive", RELEASE_COMMIT, "drl_envs", "drl_agents"], cwd=Path(__file__).parents[2]
    )
    pairs = np.arange(mdp.action_mask.size).repeat(np.diff(mdp.offsets))
    outcomes = mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminated
    arguments = mdp.n_states, mdp.n_actions, pairs, *outcomes
    job = pickle.dumps((arguments, mdp.initial_distribution, policy, gamma, horizon))
    with (
        tempfile.TemporaryDirectory() as directory,
        tarfile.open(fileobj=io.BytesIO(archive)) as tar,
    ):
        tar.extractall(directory)
        return float(
            subprocess.check_output([sys.executable, "-c", SCRIPT], input=job, cwd=directory)
        )
