"""Measuring an agent at a checkpoint. Measures that are undefined for the agent are omitted."""

import inspect
import math
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np

from drl_agents.core.distances import cramer_distance
from drl_agents.core.distribution import ReturnDistribution, mix_distributions
from drl_agents.core.projection import project
from drl_agents.experiments.env_definition import EnvDefinition
from drl_agents.experiments.reference import (
    ReferenceSolution,
    average_over_start,
    get_cached_reference,
    get_cached_risk_reference,
)
from drl_agents.planning.chain import NoFiniteReturn
from drl_agents.planning.models import resolve_discount
from drl_agents.planning.policies import encode_one_hot, get_objective, tabulate_policy
from drl_agents.tabular.agent import TabularAgent
from drl_agents.tabular.convergence import ConvergenceWarning
from drl_envs import FiniteMDP, Index
from drl_envs.arrays import Floats, Ints
lazy from drl_agents.deep import return_distribution

# Column names and their axis labels.
MEASURE_LABELS = {
    "cramer_distance": "maximum Cramér distance",
    "mean_error": "maximum Q-value error",
    "start_distance": "Cramér distance at the start",
    "regret": "regret of the greedy policy",
    "episode_return": "mean training episode return",
    "greedy_mean": "mean evaluation episode return",
    "greedy_cvar": "CVaR 5% of the evaluation episode return",
    "greedy_objective": "objective of the evaluation episode return",
    "policy_changes": "number of greedy action changes",
    "negative_mass": "negative mass",
}
# Networks one-hot encode observations, so a batch takes PREDICT_BATCH_SIZE × S floats.
PREDICT_BATCH_SIZE = 512
# Negative mass decays no faster than 1 / sweeps, so a table above this limit cannot recover.
MAX_NEGATIVE_MASS = 1e6

type Measurements = dict[str, Any]


class AgentMonitor:
    """Measures any agent that has Stable-Baselines3's `predict`.

    `query_seconds` is the time that the agent took to compute its estimates at the last checkpoint.
    """

    def __init__(self, agent: Any, env_definition: EnvDefinition) -> None:
        self.agent, self.query_seconds = agent, 0.0
        self.reference = self._find_reference(env_definition)
        self._greedy_actions: Ints | None = None
        self._regret, self._reachable = np.nan, np.zeros(0, dtype=np.bool_)

    def measure_agent(self) -> Measurements:
        """Return the measures by name. Raises ArithmeticError if the agent has diverged."""
        if not self.has_finite_weights():
            raise FloatingPointError("the network's weights are not finite")
        if (reference := self.reference) is None:
            return {}
        states = np.arange(reference.mdp.n_states)
        batches = np.split(states, states[PREDICT_BATCH_SIZE::PREDICT_BATCH_SIZE])
        actions = np.concatenate(
            [self.agent.predict(batch, deterministic=True)[0] for batch in batches]
        )
        policy = encode_one_hot(actions, reference.mdp.n_actions)
        row = self._measure_policy(policy) if reference.is_control else {}
        start = self.compute_start_distribution()
        if start is not None and reference.start_distribution is not None:
            row["start_distance"] = start.cramer_distance(reference.start_distribution)
        if _count_distribution_arguments(self.agent) > 1:
            row["cramer_distance"] = self._measure_pairs(reference)
        return row

    def has_finite_weights(self) -> bool:
        """Return False if the agent has a network with a NaN or infinite weight."""
        get_weights = getattr(getattr(self.agent, "policy", None), "parameters_to_vector", None)
        return get_weights is None or bool(np.isfinite(get_weights()).all())

    def compute_start_distribution(self) -> ReturnDistribution | None:
        """Return the agent's distribution of an episode's return, if it has one."""
        get_distribution = getattr(self.agent, "distribution", None)
        if (contrib := sys.modules.get("sb3_contrib")) and isinstance(self.agent, contrib.QRDQN):
            get_distribution = partial(return_distribution, self.agent)
        if self.reference is None or not callable(get_distribution):
            return None
        states = np.flatnonzero(initial := self.reference.mdp.initial_distribution).tolist()
        components = [_query_distribution(get_distribution, Index(state)) for state in states]
        if None in components:
            return None
        return mix_distributions(cast(list[ReturnDistribution], components), initial[states])

    def _find_reference(self, env_definition: EnvDefinition) -> ReferenceSolution | None:
        agent, mdp = self.agent, _find_matching_model(self.agent, env_definition)
        if mdp is None:
            return None
        gamma, policy_bytes = resolve_discount(getattr(agent, "gamma", None), mdp), None
        if not getattr(agent, "is_control", True):
            policy_bytes = tabulate_policy(agent, mdp.n_states, mdp.n_actions).tobytes()
        return get_cached_reference(env_definition, gamma, policy_bytes)

    def _measure_pairs(self, reference: ReferenceSolution) -> float:
        """Return the largest distance of ``agent.distribution(state, action)`` from the truth."""
        atoms, distances = reference.fine_atoms, list[float]()
        if (table := reference.get_fixed_point(atoms).pairs) is not None:
            for state, action in np.argwhere(np.isfinite(reference.q_values)).tolist():
                if Z := _query_distribution(self.agent.distribution, Index(state), Index(action)):
                    distances.append(
                        Z.cramer_distance(ReturnDistribution(atoms, table[state, action]))
                    )
        return _compute_maximum(np.array(distances))

    def _measure_policy(self, policy: Floats) -> Measurements:
        previous_actions, self._greedy_actions = self._greedy_actions, policy.argmax(axis=-1)
        changed = None
        if previous_actions is not None:
            # An agent that indexes observations as they occur may have more of them now.
            changed = previous_actions != self._greedy_actions[..., : previous_actions.shape[-1]]
        if self.reference is not None and (changed is None or changed[self._reachable].any()):
            self._regret, self._reachable = self.reference.compute_regret(policy)
        change_count = np.nan if changed is None else float(changed.sum())
        return {"regret": self._regret, "policy_changes": change_count}


class TabularMonitor(AgentMonitor):
    """Also measures the tables. Each error is the maximum over the visited state-action pairs."""

    agent: TabularAgent

    def measure_agent(self) -> Measurements:
        agent, start_time = self.agent, time.perf_counter()
        policy, q_values, table = agent.policy_probabilities, None, None
        # At gamma=1, a partly explored empirical model may have no path to termination.
        with suppress(NoFiniteReturn):
            q_values = agent.q_values
            if not np.isfinite(q_values).all():
                raise FloatingPointError("q_values is not finite")
            table = agent.probabilities if agent.is_categorical else None
        self.query_seconds = time.perf_counter() - start_time

        row = self._measure_policy(policy) if agent.is_control else {}
        if table is not None:
            row["negative_mass"] = agent.negative_mass if table.min() < 0 else 0.0
            if row["negative_mass"] > MAX_NEGATIVE_MASS:
                raise OverflowError(f"negative_mass exceeds {MAX_NEGATIVE_MASS:g}")
        if (reference := self.reference) is None or q_values is None:
            return row
        measured_pairs = (agent.visits > 0) & np.isfinite(reference.q_values)
        row["mean_error"] = _compute_maximum(np.abs(q_values - reference.q_values)[measured_pairs])
        if table is not None:
            atoms = fixed_point_atoms = agent.atoms
            if not agent.has_shared_support:
                # The limit of such a table is the true distribution. Merging supports is exact.
                fixed_point_atoms = reference.fine_atoms
                atoms = np.union1d(atoms, fixed_point_atoms)
                table = _embed_table(table, agent.atoms, atoms)
            fixed_point = reference.get_fixed_point(fixed_point_atoms)
            if fixed_point.pairs is not None:
                distances = cramer_distance(
                    table, _embed_table(fixed_point.pairs, fixed_point_atoms, atoms), atoms
                )
                row["cramer_distance"] = _compute_maximum(distances[measured_pairs])
            if fixed_point.start is not None:
                start = average_over_start(reference.mdp, policy, table)
                if agent.has_shared_support:
                    distance = cramer_distance(start, fixed_point.start, atoms)
                else:
                    exact = reference.start_distribution
                    assert exact is not None
                    projected = project(exact.atoms, exact.probabilities, atoms)
                    distance = cramer_distance(start, projected, atoms)
                row["start_distance"] = float(distance)
        return row

    def compute_start_distribution(self) -> ReturnDistribution | None:
        if not self.agent.is_categorical:
            return None
        return _query_distribution(self.agent.start_distribution, math.inf)

    def _find_reference(self, env_definition: EnvDefinition) -> ReferenceSolution | None:
        agent, mdp = self.agent, env_definition.mdp
        if mdp is None or agent.visits.shape != (mdp.n_states, mdp.n_actions):
            return None
        policy_bytes = None if agent.is_control else agent.policy_probabilities.tobytes()
        return get_cached_reference(env_definition, agent.gamma, policy_bytes)


class ObjectiveMonitor(AgentMonitor):
    """Measures the regret of an agent that learns an objective, on that objective."""

    reference: Any  # A `RiskReference`, or None.

    def measure_agent(self) -> Measurements:
        if not self.has_finite_weights():
            raise FloatingPointError("the network's weights are not finite")
        if self.reference is None:
            return {}
        start_time = time.perf_counter()
        policy = self.agent.to_risk_policy(self.reference.mdp)
        self.query_seconds = time.perf_counter() - start_time
        return {"regret": self.reference.compute_regret(policy)}

    def compute_start_distribution(self) -> ReturnDistribution | None:
        return _query_distribution(self.agent.start_distribution)

    def _find_reference(self, env_definition: EnvDefinition) -> Any:
        if (mdp := _find_matching_model(self.agent, env_definition)) is None:
            return None
        policy = self.agent.to_risk_policy(mdp)
        setting = self.agent.objective, policy.gamma, policy.horizon
        return get_cached_risk_reference(env_definition, *setting)


def create_monitor(agent: Any, env_definition: EnvDefinition) -> AgentMonitor:
    """Return the monitor for the agent's type."""
    if get_objective(agent) is not None:
        return ObjectiveMonitor(agent, env_definition)
    monitor_class = TabularMonitor if isinstance(agent, TabularAgent) else AgentMonitor
    return monitor_class(agent, env_definition)


def _find_matching_model(agent: Any, env_definition: EnvDefinition) -> FiniteMDP | None:
    """Return the env's model, unless the agent observes something other than its states."""
    mdp, space = env_definition.mdp, getattr(agent, "observation_space", None)
    return mdp if mdp and (space is None or getattr(space, "n", None) == mdp.n_states) else None


def _count_distribution_arguments(agent: Any) -> int:
    method = getattr(agent, "distribution", None)
    return len(inspect.signature(method).parameters) if callable(method) else 0


def _query_distribution(method: Callable[..., Any], *arguments: Any) -> ReturnDistribution | None:
    """Return an agent's estimate, or None where it has none, as for an unvisited state."""
    try:
        # Showing how far an agent has converged is the purpose of a comparison.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            Z = method(*arguments)
    except ValueError:
        return None
    return ReturnDistribution(Z.atoms, Z.probabilities)


def _embed_table(table: Floats, atoms: Floats, superset: Floats) -> Floats:
    """Return probabilities (..., N) on `atoms` as probabilities on a `superset` of them."""
    if atoms.size == superset.size:
        return table
    embedded = np.zeros((*table.shape[:-1], superset.size))
    embedded[..., superset.searchsorted(atoms)] = table
    return embedded


def _compute_maximum(errors: Floats) -> float:
    return float(errors.max()) if errors.size else np.nan
