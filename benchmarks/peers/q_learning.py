"""table-rl's scalar Q-learning, with the default ε-greedy schedule of our agents."""

import gymnasium as gym
import numpy as np
lazy from table_rl import explorers, learners, step_size_schedulers


def train_table_rl(env: gym.Env, steps: int, seed: int, step_size: float = 0.1) -> np.ndarray:
    """Learn for `steps` steps at γ = 0.99, and return the greedy actions."""
    np.random.seed(seed)  # noqa: NPY002 (table-rl draws from the global generator)
    n_states, n_actions = env.observation_space.n, env.action_space.n
    agent = learners.QLearning(
        n_states,
        n_actions,
        step_size_schedulers.ConstantStepSize(step_size),
        explorers.LinearDecayEpsilonGreedy(1.0, 0.2, steps // 2, n_actions),
    )
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation, True))
        agent.observe(observation, reward, terminated, truncated, True)
        if terminated or truncated:
            observation, _ = env.reset()
    return agent.q.argmax(axis=1)
