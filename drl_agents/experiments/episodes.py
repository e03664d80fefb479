"""Evaluation episodes, which measure an agent's greedy policy where there is no model."""

from typing import Any

import gymnasium as gym
import numpy as np

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.planning.policies import get_objective

CVAR_LEVEL = 0.05
MAX_EPISODES = 1000
# A greedy policy may never terminate, and the env may have no step limit.
MAX_EPISODE_STEPS = 10_000
# Distinct from the seed of any training episode, and the same at every checkpoint.
SEED_OFFSET = 2**32


def measure_episodes(
    agent: Any, env: gym.Env[Any, Any], seed: int, step_budget: int
) -> dict[str, float]:
    """Return the mean and CVaR of whole episodes' undiscounted return, and the agent's objective.

    No episode starts after `step_budget` steps, or after `MAX_EPISODES`.
    """
    returns, discounted_returns = list[float](), list[float]()
    objective = get_objective(agent)
    step_limit = getattr(agent, "horizon", None) or MAX_EPISODE_STEPS
    while not returns or (step_budget > 0 and len(returns) < MAX_EPISODES):
        observation, _ = env.reset(seed=None if returns else SEED_OFFSET + seed)
        returns.append(0.0)
        discounted_returns.append(0.0)
        state, feedback = None, dict[str, float]()
        for step in range(step_limit):
            action, state = agent.predict(observation, state, deterministic=True, **feedback)
            # Toy-text envs reject a 0-d array.
            action = action[()] if isinstance(action, np.ndarray) else action
            observation, reward, terminated, truncated, _ = env.step(action)
            returns[-1] += float(reward)
            if objective is not None:
                feedback["reward"] = float(reward)
                discounted_returns[-1] += agent.gamma**step * float(reward)
            step_budget -= 1
            if terminated or truncated:
                break
    masses = np.full(len(returns), 1 / len(returns))
    Z = ReturnDistribution(returns, masses)
    row = {"greedy_mean": Z.mean(), "greedy_cvar": Z.cvar(CVAR_LEVEL)}
    if objective is not None:
        row["greedy_objective"] = objective(ReturnDistribution(discounted_returns, masses))
    return row
