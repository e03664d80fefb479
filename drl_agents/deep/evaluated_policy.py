"""The fixed policy that VDGL evaluates, in any of the forms that `evaluate` accepts."""

import pickle
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from drl_agents.pickling import serialize_object
from drl_agents.planning.policies import (
    PolicyLike,
    get_policy_horizon,
    has_memory,
    sample_actions,
    tabulate_policy,
)
from drl_envs.arrays import Floats
from drl_envs.checks import check_finite, check_index


class EvaluatedPolicy:
    """Draws the actions of a stationary policy, which may be stochastic."""

    def __init__(
        self,
        policy: PolicyLike,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
    ) -> None:
        is_risk_policy = has_memory(policy) or getattr(policy, "objective", None) is not None
        if is_risk_policy or get_policy_horizon(policy) is not None:
            raise TypeError(
                "policy depends on the step or on earlier rewards, but VDGL evaluates policies "
                "that depend on the observation only; use monte_carlo or evaluate"
            )
        if np.any(getattr(action_space, "start", 0)):
            raise ValueError(f"action_space must start at 0, but it is {action_space}")
        self._action_space = action_space
        self._policy: Any = policy
        has_predict = hasattr(policy, "predict")
        # A function is called at every step, because it may draw random actions.
        if has_predict or not callable(policy):
            match observation_space, action_space:
                case spaces.Discrete(n=n_states), spaces.Discrete(n=n_actions):
                    self._policy = tabulate_policy(policy, int(n_states), int(n_actions))
                case _ if isinstance(policy, BaseAlgorithm):
                    # The algorithm's env and replay buffer would be saved with it.
                    self._policy = policy.policy
                case _ if not has_predict:
                    raise TypeError(
                        "policy must be a function or an object with predict unless observations "
                        f"and actions are Discrete, not {type(policy).__name__}"
                    )

    def sample_action(self, observation: Any, rng: np.random.Generator) -> np.ndarray:
        """Return an action for one observation."""
        return self.sample_actions(observation, 1, rng)[0, ...]

    def sample_actions(self, observation: Any, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` independent actions for one observation."""
        if isinstance(self._policy, np.ndarray):
            return sample_actions(self._policy[np.full(count, observation)], rng)
        call_count = 1 if hasattr(self._policy, "predict") else count
        outputs = np.array([self._query_policy(observation) for _ in range(call_count)])
        outputs = outputs.repeat(count // call_count, axis=0)
        is_discrete = isinstance(self._action_space, spaces.Discrete)
        return sample_actions(outputs, rng) if is_discrete else outputs

    def _query_policy(self, observation: Any) -> Floats:
        """Return the probabilities (A,) of discrete actions, or else the action."""
        policy, space = self._policy, self._action_space
        if isinstance(space, spaces.Discrete):
            table = tabulate_policy(policy, 1, int(space.n), decode_state=lambda _: observation)
            return table[0, ...]
        if hasattr(policy, "predict"):
            action, _ = policy.predict(observation, deterministic=True)
        else:
            action = policy(observation)
        return check_action("the policy's action", action, space)

    def __getstate__(self) -> bytes:
        # A policy is often a lambda.
        return serialize_object(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def check_action(name: str, action: Any, space: spaces.Space[Any]) -> np.ndarray:
    """Return one action of `space` as an array with its shape and dtype."""
    if isinstance(space, spaces.Discrete):
        return np.array(check_index(name, action, int(space.n)))
    array = check_finite(name, action)
    assert space.shape is not None
    if array.size == np.prod(space.shape):
        converted = array.reshape(space.shape).astype(space.dtype)
        if np.allclose(converted.ravel(), array.ravel()) and space.contains(converted):
            return converted
    raise ValueError(f"{name} must be in {space}, not {action}")
