"""Certificates for a policy that acts on its return so far, from the propagation of particles."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from drl_agents.numerics.lattice import find_dyadic_lattice_unit
from drl_agents.planning.evaluation.certificate import Certificate, Component, ExactFacts
from drl_agents.planning.evaluation.distributions import DEFAULT_PRECISION
from drl_agents.planning.risk.forward import Start, propagate_returns
from drl_agents.planning.risk.problem import get_binding_horizon
from drl_agents.planning.risk.rules import DecisionRules
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints

# The outcomes to propagate: at first, by default at most, and at most with a `tol`.
FIRST_WORK, DEFAULT_WORK, MAX_WORK = 2**22, 2**27, 2**30


def get_budget_rules(policy: Any, mdp: FiniteMDP) -> tuple[DecisionRules, Ints] | None:
    """Return a policy's rules and origins, unless a table by state and step describes it."""
    if not hasattr(policy, "get_rules") or policy.step_actions is not None:
        return None
    rules, origins = policy.get_rules(mdp)
    return (rules, origins) if rules.has_budget or rules.layer_count > 1 else None


@dataclass(frozen=True)
class BudgetReturns:
    """Merged particles act on their merged return, so the bounds are those of the policy whose
    budget is perturbed by as much. They are the exact policy's wherever the error is 0."""

    mdp: FiniteMDP
    rules: DecisionRules
    origins: Ints
    horizon: int | None
    terminal_values: Floats
    tol: float | None

    def certify(
        self, states: Ints, masses: Floats, action: int | None = None
    ) -> Certificate | None:
        """Return the certificate of a start, or None if its episodes are too long."""
        start, gamma = Start(states, masses, self.origins[states], action), self.rules.gamma
        horizon = get_binding_horizon(gamma, self.horizon)
        values = self.terminal_values * (horizon is not None)
        work, max_work = float(FIRST_WORK), MAX_WORK if self.tol else DEFAULT_WORK
        while returns := propagate_returns(self.mdp, self.rules, start, horizon, values, work):
            distribution, lost, restored = returns
            target = self.tol or DEFAULT_PRECISION * distribution.std()
            if returns.error <= target or work == max_work:
                break
            work = min(max_work, work * min(max(2, returns.error / (target or math.ulp(0))), 8))
        else:
            return None
        atoms, unit = distribution.atoms, None
        if gamma == 1 and not lost:
            unit = find_dyadic_lattice_unit(np.append(self.mdp.rewards, values))
        facts = ExactFacts(
            distribution.mean(),
            distribution.variance() + lost - restored,
            -math.inf,
            math.inf,
            unit or 0.0,
        )
        deficits = np.full(atoms.size, math.sqrt(restored) / 2)
        component = Component(
            atoms, distribution.probabilities, deficits, math.sqrt(lost) / 2, returns.error**2
        )
        return Certificate.combine(facts, [component])
