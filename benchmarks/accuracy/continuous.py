"""D4PG and SDPG with default settings: `python -m benchmarks.accuracy.continuous TASK ...`.

| task | a run's score |
|---|---|
| a Gymnasium id | the mean return of the final policy over new episodes, without exploration |
| tracking | the 1-Wasserstein distance to the optimal return's distribution, in its sds |
| stake | the exact CVaR at 25% after training for it; the optimum is 4.5, and 4 without memory |

TD3 and TQC run on Gymnasium ids. MuJoCo's tasks need `pip install mujoco imageio`.
"""

import argparse

import gymnasium as gym
import numpy as np
from sb3_contrib import TQC
from stable_baselines3 import TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.continuous_problems import StakeEnv, TrackingEnv
from drl_agents import CVaR
from drl_agents.deep import D4PG, SDPG, return_distribution

AGENTS = {agent.__name__: agent for agent in (D4PG, SDPG, TD3, TQC)}


def score_tracking(algorithm, steps, **settings):
    """Return the distance from the learnt to the optimal distribution, in its sds."""
    env = TrackingEnv()
    agent = algorithm("MlpPolicy", env, gamma=env.GAMMA, **settings).learn(steps)
    exact = env.compute_optimal_distribution()
    return return_distribution(agent, env.START).wasserstein_distance(exact) / exact.std()


def score_stake(algorithm, steps, **settings):
    """Return the CVaR of an agent that was trained for it."""
    agent = algorithm("MlpPolicy", StakeEnv(), gamma=1, objective=CVaR(0.25), **settings)
    return StakeEnv.evaluate_agent(agent.learn(steps)).cvar(0.25)


def score_env(env_id, algorithm, steps, episode_count, **settings):
    """Return the mean return of the final policy."""
    env = gym.make(env_id)
    if algorithm is TD3:
        # SB3's default is no exploration; this is the noise of TD3's paper.
        zeros = np.zeros(env.action_space.shape)
        settings["action_noise"] = NormalActionNoise(zeros, zeros + 0.1)
    agent = algorithm("MlpPolicy", env, **settings).learn(steps)
    envs = make_vec_env(env_id, episode_count, seed=1000)
    return evaluate_policy(agent, envs, episode_count, deterministic=True)[0]


def score_task(task, algorithm, steps, episode_count, **settings):
    """Train one agent, and return its score."""
    if score := {"tracking": score_tracking, "stake": score_stake}.get(task):
        return score(algorithm, steps, **settings)
    return score_env(task, algorithm, steps, episode_count, **settings)


def main():
    """Print one Markdown row per task and agent."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", metavar="TASK", default=["Pendulum-v1"])
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=["D4PG", "SDPG"])
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--n-steps", type=int, default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true", help="for D4PG and SDPG")
    args = parser.parse_args()
    print("| task | agent | mean | by seed |\n|---|---|---|---|")
    for task in args.tasks:
        for name in args.agents:
            settings = {"n_steps": args.n_steps, "device": args.device}
            if name in ("D4PG", "SDPG"):
                settings["compile"] = args.compile
            scores = [
                score_task(task, AGENTS[name], args.steps, args.episodes, seed=seed, **settings)
                for seed in args.seeds
            ]
            by_seed = ", ".join(f"{score:.4g}" for score in scores)
            print(f"| {task} | {name} | {np.mean(scores):.4g} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
