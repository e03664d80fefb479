"""Short public operations, each against the usual alternative."""

import io
import pickle
from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np
from scipy import stats
lazy import jax
lazy import rlax

import drl_agents as drl
from benchmarks.harness import Comparison, measure_best_times


def compare_calls(job, ours, peer_name, peer, target=None, calls=1) -> Comparison:
    """Compare the time per call of `ours` and `peer`, in batches of `calls` calls."""

    def repeat_call(call):
        for _ in range(calls):
            call()

    times = measure_best_times(partial(repeat_call, ours), partial(repeat_call, peer), repeats=4)
    return Comparison(job, times[0] / calls, peer_name, times[1] / calls, target)


def compare_projections(rng) -> Iterator[Comparison]:
    """Time `project` against rlax."""
    jax.config.update("jax_enable_x64", True)
    batched = jax.jit(jax.vmap(rlax.categorical_l2_project, in_axes=(0, 0, None)))
    for n_rows, n_atoms in [(32, 51), (10_000, 51), (200, 501)]:
        atoms = np.linspace(-10, 10, n_atoms)
        values = rng.normal(size=(n_rows, 1)) + 0.9 * atoms
        arrays = values, rng.dirichlet(np.ones(n_atoms), n_rows), atoms
        yield compare_calls(
            f"`project`, {n_rows:,} × {n_atoms}",
            partial(drl.project, *arrays),
            "rlax",
            lambda arrays=arrays: batched(*arrays).block_until_ready(),
            target=2,
            calls=10_000 // n_rows // 10 + 1,
        )


def compare_distances(rng) -> Iterator[Comparison]:
    """Time the distances against SciPy's."""
    atoms, (p, q) = np.linspace(-10, 10, 51), rng.dirichlet(np.ones(51), (2, 1000))
    for ours, peer in [
        (drl.wasserstein_distance, stats.wasserstein_distance),
        (drl.cramer_distance, stats.energy_distance),
    ]:
        yield compare_calls(
            f"`{ours.__name__}`, 1,000 × 51",
            partial(ours, p, q, atoms),
            f"SciPy's `{peer.__name__}`",
            lambda peer=peer: [peer(atoms, atoms, *pair) for pair in zip(p, q, strict=True)],
            target=2,
        )


def run_episodes(env, policy, episodes):
    """Run `episodes` episodes of `policy` with `env.step`."""
    for _ in range(episodes):
        (state, _), terminated = env.reset(), False
        while not terminated:
            state, _, terminated, _, _ = env.step(policy[state])


def run_benchmarks() -> Iterator[Comparison]:
    """Time projection, distances, Monte Carlo, `predict`, and saving and loading."""
    rng, cliff = np.random.default_rng(0), gym.make("CliffWalkingSlippery-v1")
    yield from compare_projections(rng)
    yield from compare_distances(rng)
    policy = drl.solve(cliff).policy
    yield compare_calls(
        "`monte_carlo`, 1,000 episodes of the cliff",
        partial(drl.monte_carlo, cliff, policy, 1000),
        "a loop over `env.step`",
        partial(run_episodes, cliff, policy.tolist(), 1000),
        target=2,
    )

    agent = drl.SpeedyCategoricalControl("NoisyGrid-v0", seed=0).learn(100_000)
    q_values = agent.q_values
    for job, states in [("one state", 7), ("10,000 states", rng.integers(625, size=10_000))]:
        yield compare_calls(
            f"`predict`, {job}",
            partial(agent.predict, states),
            "a bare `argmax`",
            lambda states=states: q_values[states].argmax(axis=-1),
            calls=200,
        )

    def save_and_load():
        agent.save(file := io.BytesIO())
        drl.TabularAgent.load(file)

    yield compare_calls(
        "`save` and `load`", save_and_load, "pickle", lambda: pickle.loads(pickle.dumps(agent))
    )
