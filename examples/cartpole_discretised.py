"""Learn CartPole with a tabular agent, through a wrapper that discretises its observations."""

import math

import gymnasium as gym
import numpy as np

from drl_agents import ModelBasedCategorical

# Bin edges for cart position, cart velocity, pole angle and pole angular velocity.
BIN_EDGES = [[-1.2, 1.2], [-0.5, 0, 0.5], np.linspace(-0.12, 0.12, 7), np.linspace(-1, 1, 7)]


def make_env() -> gym.Env:
    """Return CartPole-v1 with bin indices as observations."""
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"),
        lambda values: np.array(
            [np.searchsorted(*pair) for pair in zip(BIN_EDGES, values, strict=True)]
        ),
        gym.spaces.MultiDiscrete([len(edges) + 1 for edges in BIN_EDGES]),
    )


def measure_episode_length(agent: ModelBasedCategorical, env: gym.Env, seed: int) -> int:
    """Return the length of one episode under the greedy policy of `agent`."""
    (observation, _), steps, done = env.reset(seed=seed), 0, False
    while not done:
        observation, _, terminated, truncated, _ = env.step(agent.predict(observation)[0])
        steps, done = steps + 1, terminated or truncated
    return steps


def main(timesteps: int = 200_000) -> float:
    """Train for `timesteps` steps, and return the mean length of ten episodes."""
    agent = ModelBasedCategorical(make_env(), seed=0).learn(timesteps, progress_bar=True)
    mean_length = float(
        np.mean([measure_episode_length(agent, make_env(), seed) for seed in range(10)])
    )
    print(f"Mean episode length: {mean_length:.0f} steps, of at most 500.")
    # Discretisation loses state information, so this only approximates the env's return.
    print(f"Discounted return: {agent.start_distribution(horizon=math.inf)}")
    return mean_length


if __name__ == "__main__":
    main()
