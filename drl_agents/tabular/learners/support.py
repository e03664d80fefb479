"""An agent's support: chosen from the true model for sweeps, else from the empirical model."""

from collections.abc import Callable

import numpy as np

from drl_agents.core.support import build_uniform_support
from drl_agents.planning.chain import NoFiniteReturn
from drl_agents.planning.support_selection import (
    MIN_ATOMS,
    describe_clipping,
    limit_atom_count,
    select_support,
)
from drl_agents.tabular.learners.statistics import VisitedModel
from drl_agents.tabular.settings import Settings
from drl_agents.tabular.task import Task
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats
from drl_envs.checks import check_array_size

# At γ = 1 a partial empirical model may have no finite return. It is then solved at this discount.
FALLBACK_GAMMA = 0.99


def call_with_finite_return[Result](
    function: Callable[[float], Result], gamma: float
) -> tuple[Result, bool]:
    """Return ``function(gamma)``, or else ``function(FALLBACK_GAMMA)``, and whether the latter."""
    try:
        return function(gamma), False
    except NoFiniteReturn:
        return function(FALLBACK_GAMMA), True


class SharedSupport:
    """The current `atoms`, and a `warning` if they cannot hold the returns."""

    state_names = ("samples_at_last_fit", "lowest_reward", "highest_reward")

    def __init__(self, settings: Settings, task: Task, max_atoms: int) -> None:
        self._settings, self._gamma = settings, task.gamma
        self._max_atoms = limit_atom_count(max_atoms, task.n_states * task.n_actions)
        n_atoms = settings.n_atoms or MIN_ATOMS
        check_array_size("this agent's table (states × actions × atoms)", *task.shape, n_atoms)
        low, high = settings.v_min, settings.v_max
        self.is_fixed = low is not None and high is not None
        self.has_user_bound = low is not None or high is not None
        if low is None:
            low = -1 if high is None else high - 1 - abs(high)
        if high is None:
            high = max(1, low + 1 + abs(low))
        self.atoms = build_uniform_support(low, high, n_atoms)
        self.warning: str | None = None
        self.samples_at_last_fit = 0
        self.lowest_reward = self.highest_reward = 0.0

    def fit_model(self, mdp: FiniteMDP, policy: Floats | None, gamma: float) -> None:
        """Choose the parameters that the user left unset, and check the others for clipping."""
        settings = self._settings
        if not self.is_fixed:
            self.atoms = select_support(
                mdp,
                policy,
                gamma,
                n_atoms=settings.n_atoms,
                v_min=settings.v_min,
                v_max=settings.v_max,
                max_atoms=self._max_atoms,
            )
        self.warning = (
            describe_clipping(mdp, policy, gamma, self.atoms) if self.has_user_bound else None
        )

    def fit_empirical_model(self, model: VisitedModel, sample_count: int) -> None:
        """Call `fit_model` on a model that was estimated from `sample_count` samples."""
        _, is_infinite = call_with_finite_return(
            lambda gamma: self.fit_model(model.mdp, model.policy, gamma), self._gamma
        )
        if is_infinite:
            self.warning = (
                "the return of the empirical model is infinite at gamma=1, so no support holds it"
            )
        self.samples_at_last_fit = sample_count
        rewards = model.mdp.rewards
        self.lowest_reward, self.highest_reward = float(rewards.min()), float(rewards.max())

    def is_stale(
        self, sample_count: int, rewards: Floats, estimate_returns: Callable[[], Floats]
    ) -> bool:
        """Return whether a batch's rewards or estimated returns call for a new fit."""
        margin = 0.1 * (self.highest_reward - self.lowest_reward)
        if (
            sample_count >= 2 * self.samples_at_last_fit
            or rewards.min() < self.lowest_reward - margin
            or rewards.max() > self.highest_reward + margin
        ):
            return True
        if self.is_fixed or sample_count < 1.4 * self.samples_at_last_fit:
            return False
        returns = estimate_returns()
        return bool(np.any((returns < self.atoms[0]) | (returns > self.atoms[-1])))
