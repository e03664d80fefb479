"""Finite MDPs, and Gymnasium environments that expose their exact model."""

from drl_envs.env import FiniteMDPEnv, is_plain
from drl_envs.envs.combination_lock import CombinationLockEnv
from drl_envs.envs.inventory import InventoryEnv
from drl_envs.envs.noisy_grid import NoisyGridEnv
from drl_envs.labels import Index
from drl_envs.mdp import FiniteMDP
from drl_envs.outcomes import Outcomes
from drl_envs.registration import register_envs
from drl_envs.vector import FiniteMDPVectorEnv

__version__ = "0.1.0"

__all__ = [
    "CombinationLockEnv",
    "FiniteMDP",
    "FiniteMDPEnv",
    "FiniteMDPVectorEnv",
    "Index",
    "InventoryEnv",
    "NoisyGridEnv",
    "Outcomes",
    "is_plain",
]

register_envs()
