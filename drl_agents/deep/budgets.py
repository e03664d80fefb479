"""The budget and the step as inputs of a network, for an agent with an objective or a horizon.

The network learns Z(s, b, a): the return of the policy that maximises E u(Z - b) from budget b
(Pires et al. 2025). Saved models store a `BudgetTracker` by its import path and attributes.
"""

import copy
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from drl_agents.core.objectives import Objective
from drl_agents.deep.buffers import Context, Observation, TransitionBuffer, convert_to_tensor
from drl_agents.deep.losses import Particles
from drl_agents.deep.observations import select_rows, stack_observations
from drl_agents.planning.expected_utility import Utility, get_utility
from drl_agents.planning.risk.rules import MIN_DISCOUNT
from drl_agents.planning.risk.utilities import update_budgets
from drl_envs.arrays import Bools, Floats, Ints

# The next three are in units of `scale`. Beyond the first, a budget no longer changes the action.
BUDGET_LIMIT = 100
# The mean distance of a replayed budget from the one that the episode would have had.
RELABELLING_SPREAD = 0.5
# `centre` and `scale` follow their estimates only beyond this error, so that inputs are stable.
RESCALING_THRESHOLD = 0.25
# The weight of the mean in an action's score. It decides between actions of equal utility.
TIE_WEIGHT = 0.01
MAX_START_OBSERVATIONS, MAX_EPISODE_RETURNS, FIRST_BUDGET_CANDIDATES = 128, 1024, 48
# Episode returns that differ by this fraction of `scale` are equal but for rounding.
RETURN_TOLERANCE = 1e-4


class BudgetTracker:
    """Follows the training episodes, and converts steps and budgets to a network's `Context`."""

    def __init__(self, objective: Objective | None, horizon: int | None, gamma: float) -> None:
        self.objective, self.horizon, self.gamma = objective, horizon, gamma
        self.first_budget = math.nan if self.utility is None else self.utility.threshold or 0.0
        # The mean and the standard deviation of the returns from all states.
        self.centre, self.scale = 0.0, 1.0
        # The step and the discounted return so far in each training env.
        self.steps: Ints = np.zeros(0, np.intp)
        self.returns: Floats = np.zeros(0)
        self._episode_returns = deque[float](maxlen=MAX_EPISODE_RETURNS)
        self._starts: dict[bytes, tuple[Any, int]] = {}

    @property
    def utility(self) -> Utility | None:
        return None if self.objective is None else get_utility(self.objective)

    @property
    def input_count(self) -> int:
        """The number of network inputs: one for a budget, and two for a step."""
        return (self.objective is not None) + 2 * (self.horizon is not None)

    @property
    def has_starts(self) -> bool:
        return bool(self._starts)

    def reset_episodes(self, observations: Observation, env_count: int) -> None:
        """Start an episode in every env."""
        self.steps, self.returns = np.zeros(env_count, np.intp), np.zeros(env_count)
        self.record_starts(observations, np.ones(env_count, np.bool_))

    def record_starts(self, observations: Observation, is_start: Bools) -> None:
        """Count the initial observations, until `MAX_START_OBSERVATIONS` of them are distinct."""
        for index in np.flatnonzero(is_start):
            if len(self._starts) < MAX_START_OBSERVATIONS:
                start = select_rows(observations, index)
                components = start.values() if isinstance(start, dict) else [start]
                key = b"".join(each.tobytes() for each in components)
                first, count = self._starts.get(key) or (copy.deepcopy(start), 0)
                self._starts[key] = first, count + 1

    def get_starts(self) -> tuple[Observation, Floats]:
        """Return the distinct initial observations, and their frequencies."""
        if not self._starts:
            raise ValueError("the agent has recorded no initial observation; call learn first")
        observations, counts = zip(*self._starts.values(), strict=True)
        return stack_observations(observations), np.array(counts) / sum(counts)

    def advance_episodes(self, buffer: TransitionBuffer) -> None:
        """Account for the newest transitions in `buffer`. The horizon terminates an episode."""
        row = buffer.pos - 1
        self.returns = self.returns + self.gamma**self.steps * buffer.rewards[row]
        self.steps = self.steps + 1
        is_done = buffer.dones[row] > 0
        if self.horizon is not None and (is_last := self.steps >= self.horizon).any():
            if not is_done[is_last].all():
                raise ValueError(
                    f"an episode of the vector env exceeds horizon={self.horizon}; wrap each env "
                    f"in gymnasium.wrappers.TimeLimit(env, {self.horizon})"
                )
            buffer.timeouts[row, is_last] = 0
        if is_done.any():
            self._episode_returns.extend(self.returns[is_done & (buffer.timeouts[row] == 0)])
            self.steps[is_done], self.returns[is_done] = 0, 0

    def compute_budgets(self, first_budgets: Any, steps: Any, returns: Any) -> Any:
        """Return (b₀ - return so far)/γᵗ."""
        return update_budgets(first_budgets, returns, np.maximum(self.gamma**steps, MIN_DISCOUNT))

    def build_context(self, steps: Ints, budgets: Floats, device: torch.device) -> Context:
        """Return the context of n observations. `budgets` are ignored without an objective."""
        columns, context = [], Context()
        if self.horizon is not None:
            remaining = np.maximum(self.horizon - steps, 1)
            columns += [2 * remaining / self.horizon - 1, 2 / remaining - 1]
        if self.objective is not None:
            deviations = self._compute_deviations(budgets)
            columns.append(3 * np.tanh(deviations / 3))
            # A probability has no unit, whereas the other utilities have that of the return.
            weight = TIE_WEIGHT / (1 if self.utility.degree else self.scale)  # type: ignore[union-attr]
            context = Context(
                budgets=_stack_columns([self.locate_budgets(deviations)], device),
                tie_weights=_stack_columns([np.full(steps.size, weight)], device),
            )
        return context._replace(inputs=_stack_columns(columns, device)) if columns else context

    def locate_budgets(self, deviations: Any) -> Any:
        """Return the budgets that are `deviations` times `scale` above a typical one."""
        return self.centre + get_utility(self.objective).budget_offset + self.scale * deviations

    def sample_contexts(
        self, buffer: TransitionBuffer, indices: Ints, last_indices: Ints
    ) -> tuple[Context, Context]:
        """Return the contexts before and after replayed transitions, which hold for any budget."""
        all_steps = buffer.columns["steps"]
        steps, next_steps = all_steps.take(indices), all_steps.take(last_indices) + 1
        budgets = next_budgets = np.zeros(indices.size)
        if self.objective is not None:
            returns = buffer.columns["returns"].take(indices)
            deviations = self._compute_deviations(
                self.compute_budgets(self.first_budget, steps, returns)
            )
            noise = np.random.laplace(0, RELABELLING_SPREAD, indices.size)  # noqa: NPY002
            budgets = self.locate_budgets(deviations + noise)
            _, rewards, _ = buffer.sum_rewards(indices)
            next_budgets = self.compute_budgets(budgets, next_steps - steps, rewards)
        return (
            self.build_context(steps, budgets, buffer.device),
            self.build_context(next_steps, next_budgets, buffer.device),
        )

    def update_scale(self, targets: Particles) -> None:
        """Follow the mean and the standard deviation of a batch of Bellman targets."""
        centre = targets.compute_mean().mean().item()
        squares = Particles((targets.values - centre).square(), targets.probabilities)
        scale = squares.compute_mean().mean().sqrt().item() or self.scale
        if abs(centre - self.centre) + abs(scale - self.scale) > RESCALING_THRESHOLD * scale:
            self.centre, self.scale = centre, scale

    def update_first_budget(
        self, low: float, high: float, compute_utilities: Callable[[Floats], Floats]
    ) -> None:
        """Select the first budget for returns in [low, high], given E u as a function of it."""
        utility = get_utility(self.objective)
        budgets = np.linspace(low, high, FIRST_BUDGET_CANDIDATES) + utility.budget_offset
        if utility.threshold is not None:
            self.first_budget = self._separate_thresholds(np.array([utility.threshold])).item()
            return
        if utility.degree == 0:
            budgets = np.unique(self._separate_thresholds(budgets))
        self.first_budget = float(utility.select_budgets(budgets, compute_utilities(budgets)))

    def _separate_thresholds(self, thresholds: Floats) -> Floats:
        """Move strict thresholds midway between the observed returns below and above each.

        A network's estimate of an atom is spread on both sides of it, so a threshold on the atom
        would count an arbitrary part of its mass.
        """
        returns = np.unique(self._episode_returns)
        thresholds = thresholds + RETURN_TOLERANCE * self.scale
        above = returns.searchsorted(thresholds)
        is_inside = (above > 0) & (above < returns.size)
        thresholds[is_inside] = (returns[above[is_inside] - 1] + returns[above[is_inside]]) / 2
        return thresholds

    def _compute_deviations(self, budgets: Floats) -> Floats:
        deviations: Floats = (budgets - self.locate_budgets(0)) / self.scale
        return deviations.clip(-BUDGET_LIMIT, BUDGET_LIMIT)


def _stack_columns(columns: list[Any], device: torch.device) -> torch.Tensor:
    return convert_to_tensor(np.array(columns, np.float32).T.copy(), device)
