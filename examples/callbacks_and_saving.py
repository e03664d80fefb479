"""Stop training from a callback, save the agent, and resume training from the file.

A callback is a function, or a callback object of Stable-Baselines3.
"""

import math
from pathlib import Path

from drl_agents import CategoricalQLearning


def main(timesteps=50_000, output_directory="results"):
    """Return the saved agent, and the loaded agent after `timesteps` further steps."""
    path, final_rewards = Path(output_directory) / "frozen_lake.zip", []

    def stop_after_100_goals(locals_, _):
        """Record each episode's last reward. Returning False stops training."""
        if locals_["dones"][0]:
            final_rewards.append(locals_["rewards"][0])
            return sum(final_rewards) < 100
        return True

    agent = CategoricalQLearning("FrozenLake-v1", seed=0).learn(timesteps, stop_after_100_goals)
    agent.save(path)
    print(f"Saved {path} after {agent.num_timesteps:,} steps and {len(final_rewards):,} episodes")

    resumed_agent = CategoricalQLearning.load(path, env="FrozenLake-v1")
    resumed_agent.learn(timesteps, reset_num_timesteps=False)
    returns = resumed_agent.start_distribution(horizon=math.inf)
    print(f"After {resumed_agent.num_timesteps:,} steps, the return is {returns}")
    return agent, resumed_agent


if __name__ == "__main__":
    main()
