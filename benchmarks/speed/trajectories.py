"""One env step through `agent.learn`, with default settings, against table-rl's Q-learning."""

from collections.abc import Iterator
from functools import partial

import gymnasium as gym

import drl_agents
from benchmarks.harness import Comparison, measure_best_times
from benchmarks.peers.q_learning import train_table_rl
from drl_envs import FiniteMDP, FiniteMDPVectorEnv

STEPS, PEER_STEPS, VECTOR_STEPS, NUM_ENVS = 200_000, 50_000, 1_000_000, 1024
TARGETS = {
    "CategoricalTD": 2,
    "CategoricalQLearning": 2,
    "SCPE": 1,
    "SpeedyCategoricalControl": 1,
    "ModelBasedCategorical": 1,
}


def train_agent(name, env, policy, steps, callback=None):
    """Train the agent class `name` for `steps` steps, and return its table."""
    arguments = [policy] if name in ("CategoricalTD", "SCPE") else []
    agent = getattr(drl_agents, name)(env, *arguments, seed=0).learn(steps, callback)
    return agent.probabilities  # The model-based agent solves its model lazily.


def run_benchmarks() -> Iterator[Comparison]:
    """Time each agent per step, on a single env and on a vector env."""
    for env_id in ("FrozenLake8x8-v1", "Taxi-v4"):
        env, mdp = gym.make(env_id), FiniteMDP.from_env(env_id)
        vector_env = FiniteMDPVectorEnv(mdp, NUM_ENVS, max_episode_steps=env.spec.max_episode_steps)
        policy = drl_agents.solve(mdp).policy
        jobs = [(name, name, env, STEPS, None, target) for name, target in TARGETS.items()]
        callback_job = "CategoricalQLearning", env, STEPS // 2, lambda locals_, globals_: True
        jobs.append(("CategoricalQLearning with a callback", *callback_job, None))
        for name in TARGETS:
            jobs.append((f"{name}, {NUM_ENVS:,} copies", name, vector_env, VECTOR_STEPS, None, 10))
        peer, *ours = measure_best_times(
            partial(train_table_rl, env, PEER_STEPS, 0),
            *(
                partial(train_agent, name, job_env, policy, steps, callback)
                for _, name, job_env, steps, callback, _ in jobs
            ),
            repeats=2,
        )
        for (job, _, _, steps, _, target), seconds in zip(jobs, ours, strict=True):
            yield Comparison(
                f"{env_id}, {job}", seconds / steps, "table-rl", peer / PEER_STEPS, target
            )
