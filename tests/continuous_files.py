"""D4PG, SDPG and VDGL as saved by each format, which later releases must load unchanged.

To add a format, run ``python -m tests.continuous_files DIRECTORY_NAME``.
"""

import sys

import gymnasium as gym
import numpy as np

from drl_agents import CVaR
from tests.released_files import DEEP_DIRECTORY
lazy from drl_agents import deep

SETTINGS = {"learning_starts": 20, "buffer_size": 100, "seed": 0, "device": "cpu"}
TRAINING_STEPS = 40
AGENT_OPTIONS = {
    "D4PG": {"n_atoms": 5},
    "SDPG": {"n_samples": 4, "objective": CVaR(0.5)},
    "VDGL": {},
}


def build_env(name):
    if name != "VDGL":
        return gym.make("Pendulum-v1")
    return gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: [reward, -1])


def compute_outputs(model):
    if isinstance(model, deep.VDGL):
        return {"samples": model.sample_returns(0, 8, rng=0)}
    observations = np.linspace(-1, 1, 12).reshape(4, 3)
    distributions = [deep.return_distribution(model, row) for row in observations]
    return {
        "actions": model.predict(observations)[0],
        "statistics": [(each.mean(), each.std(), each.cvar(0.25)) for each in distributions],
    }


def save_agents(output_directory):
    for name, options in AGENT_OPTIONS.items():
        env = build_env(name)
        arguments = (env, np.full((16, 4), 0.25)) if name == "VDGL" else ("MlpPolicy", env)
        policy_kwargs = {"net_arch": [4]}
        model = getattr(deep, name)(*arguments, policy_kwargs=policy_kwargs, **SETTINGS | options)
        model.learn(TRAINING_STEPS).save(path := output_directory / f"{name}.zip")
        np.savez_compressed(path.with_suffix(".npz"), **compute_outputs(model))


if __name__ == "__main__":
    save_agents(DEEP_DIRECTORY / sys.argv[1])
