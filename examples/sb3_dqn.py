"""Use the envs in another project: Stable-Baselines3's DQN solves a short combination lock.

It needs only the package `drl_envs`, which Gymnasium imports because of the id's prefix.
"""

import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor


def main(states=5, timesteps=3000):
    """Train DQN on a lock of `states` states, and return its mean episode return."""
    env = Monitor(gym.make("drl_envs:CombinationLock-v0", n_states=states))
    model = DQN(
        "MlpPolicy",
        env,
        gamma=0.9,
        learning_rate=3e-3,
        target_update_interval=100,
        exploration_fraction=0.5,
        seed=0,
    ).learn(timesteps)
    mean_return, _ = evaluate_policy(model, env, n_eval_episodes=5)
    print(f"DQN's mean return is {mean_return:.2f}; the maximum is {15 - 0.01 * (states - 2):.2f}")
    return mean_return


if __name__ == "__main__":
    main()
