"""The correspondence between an env's observations and the rows of a learner's tables."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from drl_agents.planning.policies import PolicyLike, call_policy, encode_one_hot, tabulate_policy
from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.observed_space import ObservedSpace
from drl_agents.tabular.parameters import resize_learner
from drl_agents.tabular.serialization import Arrays, name_component, select_component
from drl_agents.tabular.spaces import FiniteSpace, ObservationSpace
from drl_agents.tabular.task import Task
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints
from drl_envs.checks import check_index
from drl_envs.labels import ModelLabels


@dataclass
class Indexing:
    """The spaces of an agent. With an `ObservedSpace` it grows the tables as observations occur.

    Attributes
    ----------
    policy : callable or object with `predict`, optional
        The evaluated policy, which is queried for each new observation.
    tabulated_count : int
        The number of observations whose rows of the task's policy are filled.
    labels : ModelLabels, optional
        Those of the env's model, if it has labels or costs.
    """

    observations: ObservationSpace
    actions: FiniteSpace
    policy: Any = None
    tabulated_count: int = 0
    labels: ModelLabels | None = None

    def tabulate_policy(self, policy: PolicyLike, task: Task, mdp: FiniteMDP | None) -> Floats:
        """Return the action probabilities (S, A) in the states of `task`."""
        if isinstance(self.observations, ObservedSpace):
            if not (hasattr(policy, "predict") or callable(policy)):
                raise TypeError(
                    "policy must be a function of the observation or have predict, because the "
                    "observations of an integer Box are indexed only as they occur"
                )
            self.policy = policy
            return np.full(task.shape, 1 / task.n_actions)
        if (step_actions := getattr(policy, "step_actions", None)) is not None:
            policy = encode_one_hot(step_actions, task.n_actions)
        table = getattr(policy, "policy_probabilities", policy)
        if isinstance(table, np.ndarray) and table.ndim == 3:
            if len(table) != task.horizon:
                raise ValueError(
                    f"policy depends on the step, so it needs horizon={len(table)}, "
                    f"not {task.horizon}"
                )
            by_step = [
                self.tabulate_policy(each, replace(task, horizon=None), mdp) for each in table
            ]
            return np.stack(by_step, axis=1).reshape(task.shape)
        observations = self.observations
        return tabulate_policy(
            policy,
            observations.size,
            self.actions.size,
            action_mask=None if mdp is None else mdp.policy_mask,
            decode_state=int if observations.is_identity else observations.decode_indices,
            encode_action=None if self.actions.is_identity else self.actions.encode_element,
        ).repeat(task.n_steps, axis=0)

    def query_policy(self, observations: list[Any]) -> Floats:
        """Return the evaluated policy's action probabilities (n, A) for new `observations`."""
        if (policy := self.policy) is None:
            raise ValueError(
                "the policy is unknown at a new observation, because a saved agent holds it only "
                "for those that had occurred; use set_parameters on a new agent with the policy"
            )
        return tabulate_policy(
            partial(call_policy, policy),
            len(observations),
            self.actions.size,
            decode_state=observations.__getitem__,
            encode_action=None if self.actions.is_identity else self.actions.encode_element,
        )

    def reserve_states(self, learner: Learner, observation_count: int) -> None:
        """Grow the tables, if necessary, to leave room for this many new observations."""
        if isinstance(self.observations, ObservedSpace):
            self.observations.reserve_indices(observation_count)
            if self.observations.size > learner.task.n_observations:
                resize_learner(learner, self.observations.size)

    def extend_policy(self, task: Task) -> None:
        """Fill the rows of the task's policy for the observations that are new."""
        observations, first = self.observations, self.tabulated_count
        if not isinstance(observations, ObservedSpace) or first == observations.count:
            return
        if task.policy is not None:
            new = [observations.decode_indices(i) for i in range(first, observations.count)]
            rows = slice(first * task.n_steps, observations.count * task.n_steps)
            task.policy[rows] = self.query_policy(new).repeat(task.n_steps, axis=0)
        self.tabulated_count = observations.count

    def complete_policy(self, rows: Floats, indices: Ints, observations: Any) -> Floats:
        """Fill the policy's `rows` (n, A) for those `observations` that have not occurred."""
        if (is_new := indices.ravel() >= self.observations.count).any():
            assert isinstance(self.observations, ObservedSpace)
            elements = self.observations.split_batch(observations)
            rows[is_new] = self.query_policy(list(compress(elements, is_new)))
        return rows

    def find_state(self, task: Task, observation: Any, step: int) -> int:
        """Return the state of one observation at a step of the episode."""
        if self.labels is not None:
            observation = self.labels.states.encode("observation", observation)
        if (index := self.observations.find_batch(observation)).ndim:
            raise ValueError(f"observation must be a single one, not a batch of {index.size}")
        if task.horizon is None and step != 0:
            raise ValueError(f"step={step!r} needs an agent with a horizon")
        return int(index) * task.n_steps + check_index("step", step, task.n_steps)

    def find_action(self, action: Any) -> int:
        """Return the index of one action."""
        if self.labels is not None:
            return self.labels.actions.encode("action", action)
        return self.actions.encode_element(action)

    def export_observations(self) -> Arrays:
        """Return the observations that have occurred, if they determine the indices."""
        if not isinstance(self.observations, ObservedSpace):
            return {}
        return name_component(self.observations.export_arrays(), "observations")

    def restore_observations(self, arrays: Arrays) -> None:
        """Move the result of `export_observations` out of `arrays`, and into a new index."""
        if isinstance(self.observations, ObservedSpace):
            self.observations, self.tabulated_count = ObservedSpace(self.observations.layout), 0
            saved = select_component(arrays, "observations")
            self.observations.restore_arrays(saved)
            for name in saved:
                del arrays[f"observations/{name}"]

    def replace_observations(self, other: Indexing) -> None:
        """Take the index of `other`, in place, because a running collector refers to this one."""
        vars(self.observations).update(vars(other.observations))
        self.tabulated_count = other.tabulated_count

    def present_table[Array: NDArray[Any]](self, task: Task, table: Array) -> Array:
        """Return `table` (S, ...) as users index it: by step if any, then by `state_index`."""
        return task.split_steps(cast(Array, table[: self.observations.count * task.n_steps]))

    def format_state(self, task: Task, state: int | np.integer) -> str:
        """Return a state as text, for messages."""
        index, step = divmod(int(state), task.n_steps)
        suffix = "" if task.horizon is None else f" in step {step}"
        if self.labels is not None:
            return self.labels.states.format_label(index) + suffix
        return f"observation {self.observations.format_element(index)}{suffix}"

    def format_action(self, action: int | np.integer) -> str:
        """Return an action as text, for messages."""
        if self.labels is not None:
            return self.labels.actions.format_label(action)
        return f"action {self.actions.format_element(action)}"

    def decode_states(self, task: Task, states: int | Ints) -> Any:
        """Return the observation of a state, or those of a batch."""
        return self.observations.decode_indices(states // task.n_steps)
