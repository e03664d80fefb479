"""Distributional agents on Stable-Baselines3: the only package that needs torch."""

try:
    import sb3_contrib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"drl_agents.deep needs Stable-Baselines3, sb3-contrib and torch, but {error.name} is "
        'missing. In the project directory, run: pip install ".[sb3]"',
        name=error.name,
    ) from error

from drl_agents.deep.c51 import C51
from drl_agents.deep.continuous import D4PG, SDPG
from drl_agents.deep.distributions import RiskRanked, return_distribution
from drl_agents.deep.prioritized import PrioritizedReplayBuffer
from drl_agents.deep.quantile import FQF, IQN, NCQRDQN, NDQFN, SPLDQN
from drl_agents.deep.vdgl import VDGL

__all__ = [
    "C51",
    "D4PG",
    "FQF",
    "IQN",
    "NCQRDQN",
    "NDQFN",
    "SDPG",
    "SPLDQN",
    "VDGL",
    "PrioritizedReplayBuffer",
    "RiskRanked",
    "return_distribution",
]
