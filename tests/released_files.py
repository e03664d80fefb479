"""Agents saved by each release, which every later release must load with the same predictions.

To add a release, install it, and run ``python tests/released_files.py VERSION``. This script uses
documented names only, so that it runs on that release.
"""

import io
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import drl_agents
lazy from drl_agents import deep

TABULAR_DIRECTORY = Path(__file__).parent / "drl_agents" / "tabular" / "saved"
DEEP_DIRECTORY = Path(__file__).parent / "drl_agents" / "deep" / "saved"
TABULAR_ENV_ID = "FrozenLake-v1"
DEEP_ENV_ID = "CartPole-v1"
UNIFORM_POLICY = np.full((16, 4), 0.25)
# Each file's class and keywords.
TABULAR_AGENTS = {
    "CategoricalTD": ("CategoricalTD", {"policy": UNIFORM_POLICY, "n_atoms": 11}),
    "SCPE": ("SCPE", {"policy": UNIFORM_POLICY, "n_atoms": 11}),
    "CategoricalQLearning": ("CategoricalQLearning", {"n_atoms": 11, "gamma": 1}),
    "SpeedyCategoricalControl": ("SpeedyCategoricalControl", {}),
    "unadjusted": ("SpeedyCategoricalControl", {"rule": "unadjusted", "n_atoms": 11}),
    "ModelBasedCategorical": ("ModelBasedCategorical", {}),
    "ModelBasedEvaluation": ("ModelBasedCategorical", {"policy": UNIFORM_POLICY, "n_atoms": 11}),
    "PairwiseTD": ("CategoricalTD", {"policy": UNIFORM_POLICY}),
    "QuantileQLearning": ("QuantileQLearning", {"n_atoms": 8}),
    "SpeedyObjective": (
        "SpeedyCategoricalControl",
        {"objective": drl_agents.CVaR(0.9), "n_atoms": 11},
    ),
    "TDObjective": ("CategoricalQLearning", {"objective": drl_agents.CVaR(0.9), "n_atoms": 11}),
    "QLearning": ("QLearning", {"learning_rate": 0.1}),
    "SpeedyQLearning": ("SpeedyQLearning", {"gamma": 0.999}),
}
DEEP_AGENTS = {
    "C51": {"n_atoms": 11},
    "IQN": {"n_quantiles": 4, "n_cosines": 4},
    "FQF": {"n_quantiles": 4, "n_cosines": 4},
    "NCQRDQN": {"n_quantiles": 4},
    "NDQFN": {"n_quantiles": 4, "n_cosines": 4},
    "SPLDQN": {"n_quantiles": 4, "n_bins": 3},
}
# The agents whose network for images has changed since 0.1.0.
CNN_AGENTS = ["IQN", "FQF"]


class ImageEnv(gym.Env):
    """Uniform images, of the smallest size that NatureCNN accepts. The reward is the action."""

    observation_space = gym.spaces.Box(0, 255, (1, 36, 36), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.full((1, 36, 36), self.np_random.integers(256), np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), bool(action == 0), False, {}


def compute_tabular_outputs(agent):
    outputs = {
        "actions": agent.predict(np.arange(16), None, np.ones(16, bool), deterministic=True)[0],
        "q_values": agent.q_values,
        "visits": agent.visits,
        "num_timesteps": agent.num_timesteps,
        "gamma": agent.gamma,
    }
    if getattr(agent, "objective", None):
        outputs |= {"budget": agent.budget, "policy": agent.risk_policy().to_frame().to_numpy()}
    else:
        outputs["policy_probabilities"] = agent.policy_probabilities
    if hasattr(agent, "atoms"):
        outputs |= {"atoms": agent.atoms, "probabilities": agent.probabilities}
    return outputs


def compute_deep_outputs(model):
    observations = np.linspace(-1, 1, 32).reshape(8, 4) * [1, -2, 0.2, 2]
    if model.observation_space == ImageEnv.observation_space:
        observations = np.random.default_rng(0).integers(256, size=(8, 1, 36, 36), dtype=np.uint8)
    distributions = [
        deep.return_distribution(model, row, action) for row in observations for action in (0, 1)
    ]
    return {
        "actions": model.predict(observations, deterministic=True)[0],
        "statistics": [(each.mean(), each.std(), each.cvar(0.25)) for each in distributions],
        "num_timesteps": model.num_timesteps,
    }


def save_tabular_agents(output_directory):
    for name, (class_name, keywords) in TABULAR_AGENTS.items():
        for sampling in ("generative", "trajectory"):
            agent_class = getattr(drl_agents, class_name)
            agent = agent_class(TABULAR_ENV_ID, sampling=sampling, seed=0, **keywords).learn(6400)
            agent.save(path := output_directory / f"{name}_{sampling}.zip")
            np.savez_compressed(path.with_suffix(".npz"), **compute_tabular_outputs(agent))


def save_deep_agents(output_directory):
    for name, options in DEEP_AGENTS.items():
        model = getattr(deep, name)(
            "MlpPolicy",
            gym.make(DEEP_ENV_ID),
            policy_kwargs={"net_arch": [8]},
            learning_rate=1e-2,
            buffer_size=1000,
            target_update_interval=50,
            seed=0,
            device="cpu",
            **options,
        )
        model.learn(1000).save(path := output_directory / f"{name}.zip")
        np.savez_compressed(path.with_suffix(".npz"), **compute_deep_outputs(model))


def save_cnn_agents(output_directory):
    for name in CNN_AGENTS:
        model = getattr(deep, name)(
            "CnnPolicy",
            ImageEnv(),
            policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}},
            buffer_size=100,
            seed=0,
            device="cpu",
            **DEEP_AGENTS[name],
        )
        # Untrained, with 5 distinct weights a layer, the archive compresses to 83 kB.
        for weights in model.policy.parameters():
            step = weights.data.abs().max().item() / 2 or 1
            weights.data.div_(step).round_().mul_(step)
        model.save(archive := io.BytesIO())
        path = output_directory / f"{name}_cnn.zip"
        with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w") as destination:
            for member in source.namelist():
                destination.writestr(member, source.read(member), zipfile.ZIP_DEFLATED, 9)
        np.savez_compressed(path.with_suffix(".npz"), **compute_deep_outputs(model))


if __name__ == "__main__":
    save_tabular_agents(TABULAR_DIRECTORY / sys.argv[1])
    save_deep_agents(DEEP_DIRECTORY / sys.argv[1])
    save_cnn_agents(DEEP_DIRECTORY / sys.argv[1])
