"""Steps of our envs against FrozenLake and SyncVectorEnv, and samples against a binary search."""

from collections.abc import Callable, Iterator
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.harness import Comparison, measure_best_times
from benchmarks.problems import build_gaussian_mdp
from drl_envs import FiniteMDP

ENV_IDS = ("CombinationLock-v0", "NoisyGrid-v0", "Inventory-v0")
STEPS = 50_000
NUM_ENVS, VECTOR_STEPS = 1024, 100
SAMPLES_PER_CALL, SAMPLE_REPEATS = 2**16, 10


def build_step_job(env_id: str) -> Callable[[], None]:
    """Return a job that takes STEPS random steps in one env."""
    env = gym.make(env_id)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=STEPS).tolist()

    def run_steps() -> None:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return run_steps


def build_vector_step_job(env_id: str, mode: str) -> Callable[[], None]:
    """Return a job that takes VECTOR_STEPS random steps in a vector env."""
    envs = gym.make_vec(env_id, NUM_ENVS, vectorization_mode=mode)
    envs.reset(seed=0)
    action_batches = np.random.default_rng(0).integers(
        envs.single_action_space.n, size=(VECTOR_STEPS, NUM_ENVS)
    )

    def run_steps() -> None:
        for actions in action_batches:
            envs.step(actions)

    return run_steps


def build_search_sampler(
    mdp: FiniteMDP, rng: np.random.Generator, sweeps: int
) -> Callable[[], object]:
    """Return a vectorised inverse-transform sampler; pair p has the interval [p, p + 1)."""
    cumulative, pairs = np.cumsum(mdp.probabilities)[:-1], np.arange(mdp.n_states * mdp.n_actions)

    def draw_samples() -> object:
        indices = cumulative.searchsorted(pairs + rng.random((sweeps, len(pairs))), side="right")
        return (
            mdp.next_states.take(indices),
            mdp.rewards.take(indices),
            mdp.terminated.take(indices),
        )

    return draw_samples


def compare_samples(label: str, mdp: FiniteMDP) -> Comparison:
    """Time `mdp.sample` against binary search, per sampled outcome."""
    rng, n_pairs = np.random.default_rng(0), mdp.n_states * mdp.n_actions
    sweeps = max(1, SAMPLES_PER_CALL // n_pairs)
    jobs = partial(mdp.sample, rng, sweeps), build_search_sampler(mdp, rng, sweeps)
    ours, peer = (
        seconds / (sweeps * n_pairs)
        for seconds in measure_best_times(*jobs, repeats=SAMPLE_REPEATS)
    )
    return Comparison(f"one sample, {label}", ours, "NumPy `searchsorted`", peer, 2)


def run_benchmarks() -> Iterator[Comparison]:
    """Time single steps, vector steps and sampling."""
    lake_seconds, *times = measure_best_times(*map(build_step_job, ("FrozenLake-v1", *ENV_IDS)))
    for env_id, seconds in zip(ENV_IDS, times, strict=True):
        yield Comparison(
            f"`step`, {env_id}", seconds / STEPS, "FrozenLake-v1", lake_seconds / STEPS, 2
        )

    for env_id in ENV_IDS:
        jobs = (
            build_vector_step_job(env_id, "vector_entry_point"),
            build_vector_step_job(env_id, "sync"),
        )
        ours, peer = (seconds / VECTOR_STEPS for seconds in measure_best_times(*jobs))
        yield Comparison(
            f"`step`, {NUM_ENVS:,} copies of {env_id}", ours, "`SyncVectorEnv` of it", peer, 50
        )

    for env_id in ENV_IDS:
        yield compare_samples(env_id, FiniteMDP.from_env(env_id))
    yield compare_samples("lock of 5,000", FiniteMDP.from_env(gym.make(ENV_IDS[0], n_states=5000)))
    for shape in ((5, 2, 3), (200, 100, 20), (250_000, 4, 4)):
        label = "{:,} states, {} actions, {} successors".format(*shape)
        yield compare_samples(label, build_gaussian_mdp(*shape, termination_threshold=3))
