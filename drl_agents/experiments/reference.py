"""The exact values and categorical fixed points that agents are measured against."""

import warnings
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from drl_agents.core.distances import cramer_distance
from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objectives import Objective
from drl_agents.experiments.env_definition import EnvDefinition
from drl_agents.numerics.graphs import find_reachable
from drl_agents.numerics.tolerances import TIE_TOLERANCE
from drl_agents.planning.chain import Chain, NoFiniteReturn, restrict_to_finite_returns
from drl_agents.planning.evaluation.evaluate import evaluate
from drl_agents.planning.fixed_point import compute_fixed_point
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.planning.solve import solve
from drl_agents.planning.support_selection import select_support
from drl_agents.planning.values import compute_q_values, solve_mean
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats

DISTRIBUTION_TOLERANCE = 1e-7
MAX_CACHE_BYTES = 2**26


class FixedPoint(NamedTuple):
    """η_C of the pairs (S, A, N) and of the start (N,); None if optimal policies differ in it."""

    pairs: Floats | None
    start: Floats | None


class ReferenceSolution:
    """The exact solution for evaluating `policy` (S, A), or for control if `policy` is None."""

    def __init__(self, mdp: FiniteMDP, gamma: float, policy: Floats | None) -> None:
        self.mdp, self.gamma, self.is_control = mdp, gamma, policy is None
        if policy is None:
            solution = solve_mean(mdp, gamma)
            self.policy, self.q_values = solution.policy_probabilities, solution.q_values
        else:
            self.policy, self.q_values = policy, compute_q_values(mdp, policy, gamma)
        self._start_value = float(average_over_start(mdp, self.policy, self.q_values))
        self._fixed_points: dict[bytes, FixedPoint] = {}

    def compute_regret(self, policy: Floats) -> tuple[float, Bools]:
        """Return the regret of `policy` (S, A) at the start, and its reachable states (S,).

        The regret is infinite if the policy has no finite return. It does not depend on the
        actions in unreachable states.
        """
        initial = self.mdp.initial_distribution
        chain = Chain.from_policy(self.mdp, policy, self.gamma)
        reachable = find_reachable(chain.graph, initial > 0)
        try:
            chain, _ = restrict_to_finite_returns(chain.terminate_states(~reachable), initial > 0)
        except NoFiniteReturn:
            return np.inf, reachable
        values = chain.get_linear_system().solve(chain.compute_expectations(chain.rewards))
        regret = self._start_value - float(initial @ values)
        return regret if regret > TIE_TOLERANCE * abs(self._start_value) else 0.0, reachable

    def get_fixed_point(self, atoms: Floats) -> FixedPoint:
        """Return the cached limit of a categorical agent with the support `atoms` (N,)."""
        key, cache = atoms.tobytes(), self._fixed_points
        if (fixed_point := cache.get(key)) is None:
            if len(cache) * self.q_values.size * atoms.nbytes > MAX_CACHE_BYTES:
                cache.clear()
            fixed_point = cache[key] = self._compute_fixed_point(atoms)
        return fixed_point

    @cached_property
    def fine_atoms(self) -> Floats:
        """A support whose fixed point is within the error budget of the true distributions."""
        return select_support(self.mdp, self.policy, self.gamma)

    @cached_property
    def start_distribution(self) -> ReturnDistribution | None:
        """The true start distribution, or None if optimal policies differ in it."""
        if self.is_control and self.get_fixed_point(self.fine_atoms).start is None:
            return None
        with warnings.catch_warnings(action="ignore"):
            return evaluate(self.mdp, self.policy, self.gamma).start

    @property
    def target(self) -> object:
        """Equal for two solutions with the same policy and discount."""
        return self.gamma, self.policy.tobytes()

    def _compute_fixed_point(self, atoms: Floats) -> FixedPoint:
        mdp = self.mdp
        table = compute_fixed_point(mdp, self.policy, atoms, self.gamma)
        start = average_over_start(mdp, self.policy, table)
        if not self.is_control:
            return FixedPoint(table, start)
        # Tied actions with equal distributions under one optimal policy have them under all.
        values = self.q_values.max(axis=1, keepdims=True)
        tied = np.isfinite(self.q_values) & (
            self.q_values >= values - TIE_TOLERANCE * np.abs(values)
        )
        states, actions = np.nonzero(tied & (self.policy == 0))
        greedy_actions = self.policy.argmax(axis=1)[states]
        distances = cramer_distance(table[states, actions], table[states, greedy_actions], atoms)
        ambiguous = states[distances > DISTRIBUTION_TOLERANCE * np.sqrt(np.ptp(atoms))]
        if ambiguous.size and np.isin(ambiguous, mdp.next_states[~mdp.terminated]).any():
            return FixedPoint(None, None)
        return FixedPoint(table, None if mdp.initial_distribution[ambiguous].any() else start)


class RiskReference:
    """The optimal policy for an objective, and the exact score of other policies."""

    def __init__(
        self, mdp: FiniteMDP, objective: Objective, gamma: float, horizon: int | None
    ) -> None:
        self.mdp, self.target = mdp, (objective, gamma, horizon)
        self.start_distribution = self._evaluate(
            solve(mdp, gamma, objective=objective, horizon=horizon)
        )

    def compute_regret(self, policy: RiskPolicy) -> float:
        """Return the optimal objective less that of `policy`; ∞ if its return is not finite."""
        objective = self.target[0]
        try:
            return max(0, objective(self.start_distribution) - objective(self._evaluate(policy)))
        except NoFiniteReturn:
            return np.inf

    def _evaluate(self, policy: RiskPolicy) -> ReturnDistribution:
        with warnings.catch_warnings(action="ignore"):
            return evaluate(self.mdp, policy).start


def average_over_start(mdp: FiniteMDP, policy: Floats, table: Floats) -> Floats:
    """Average `table` (S, A, ...) over the distribution of an episode's first state and action."""
    weights = mdp.initial_distribution[:, None] * policy
    initial_pairs = weights > 0
    average: Floats = weights[initial_pairs] @ table[initial_pairs]
    return average


@lru_cache(maxsize=4)
def get_cached_reference(
    env_definition: EnvDefinition, gamma: float, policy_bytes: bytes | None
) -> ReferenceSolution | None:
    """Return the solution that a process's runs share, or None if the return is not finite."""
    mdp = env_definition.mdp
    assert mdp is not None
    policy = None if policy_bytes is None else np.frombuffer(policy_bytes).reshape(mdp.n_states, -1)
    try:
        return ReferenceSolution(mdp, gamma, policy)
    except NoFiniteReturn:
        return None


@lru_cache(maxsize=4)
def get_cached_risk_reference(
    env_definition: EnvDefinition, objective: Objective, gamma: float, horizon: int | None
) -> RiskReference:
    """Return the solution for an objective that a process's runs share."""
    assert env_definition.mdp is not None
    return RiskReference(env_definition.mdp, objective, gamma, horizon)
