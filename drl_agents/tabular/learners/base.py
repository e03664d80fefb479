"""The interface of a learner to the rollouts and to the agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from drl_agents.core.compression import AtomRows
from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.rules.base import Rule
from drl_agents.planning.policies import encode_one_hot, restrict_policy
from drl_agents.planning.support_selection import MAX_ATOMS
from drl_agents.tabular.learners.statistics import SampleStatistics, TransitionBatch, VisitedModel
from drl_agents.tabular.learners.support import SharedSupport
from drl_agents.tabular.settings import Settings
from drl_agents.tabular.task import Task
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import SUM_TOLERANCE

# A round of work on the whole empirical model is due when the samples have grown by this factor.
ROUND_GROWTH_FACTOR = 1.06
# A default batch, of transitions or of sweeps, is at most this fraction of all samples so far.
BATCH_FRACTION = 0.02

# What a pair's row holds: its mean, probabilities on a shared support, atoms of its own, or the
# expected utility at each budget.
type TableKind = Literal["scalar", "shared", "pairwise", "budgets"]
type LearnerClasses = Mapping[TableKind, type[Learner]]


class Learner(ABC):
    """Turns samples into tables.

    The behaviour policy is greedy in `behaviour_values` (S, A), and `is_learned` (S, A) marks the
    values that samples have updated. Both may lag behind `statistics`. Users read `compute_table`
    and `compute_q_values` instead.
    """

    state_names: tuple[str, ...] = ("behaviour_values", "is_learned", "samples_at_last_round")
    max_trajectory_atoms = MAX_ATOMS
    is_exact = False  # Whether distributions are those of the empirical model, with no table.

    def __init__(
        self,
        task: Task,
        settings: Settings,
        table_kind: TableKind,
        make_rule: Callable[[Floats, Settings], Rule],
        rng: np.random.Generator,
    ) -> None:
        self.task, self.settings, self.make_rule, self.rng = task, settings, make_rule, rng
        self.table_kind, self.is_generative = table_kind, settings.sampling == "generative"
        max_atoms = MAX_ATOMS if self.is_generative else self.max_trajectory_atoms
        self.support = SharedSupport(settings, task, max_atoms) if table_kind == "shared" else None
        self.statistics = SampleStatistics(task, self._needs_outcome_counts(), self.is_generative)
        self.behaviour_values = np.zeros(task.shape)
        self.is_learned = np.zeros(task.shape, dtype=np.bool_)
        self.samples_at_last_round = 0
        self.mdp: FiniteMDP | None = None  # The true model, in generative mode.
        self.n_envs = 1
        self._cache: dict[Any, Any] = {}

    @abstractmethod
    def initialise_tables(self) -> None:
        """Build the initial tables on the current support."""

    @abstractmethod
    def compute_table(self, pairs: Ints | None = None) -> Floats:
        """Return a copy of the estimates (S*A, N) on `get_atoms`, or only the rows of `pairs`."""

    @abstractmethod
    def compute_q_values(self) -> Floats:
        """Return the means of the estimates, (S, A)."""

    @abstractmethod
    def count_backups(self) -> Floats:
        """Return the number of whole Bellman backups that each estimate amounts to, (S, A)."""

    @abstractmethod
    def _update_from_sweeps(self, mdp: FiniteMDP, outcomes: Ints) -> None:
        """Learn from outcome indices (sweeps, S*A), and add them to `statistics`."""

    @abstractmethod
    def _update_from_batch(self, batch: TransitionBatch) -> Ints:
        """Learn from a batch that `statistics` already includes."""

    @abstractmethod
    def _compute_greedy_actions(self) -> Ints: ...

    def set_model(self, mdp: FiniteMDP) -> None:
        """Prepare to sweep a model: the first one, or another with the same spaces."""
        self.clear_cache()
        self.mdp = mdp
        self.statistics.set_model(mdp)
        if self.support is not None:
            self.support.fit_model(mdp, self.task.policy, self.task.gamma)

    def learn_sweeps(self, mdp: FiniteMDP, outcomes: Ints) -> None:
        """Learn from outcome indices (sweeps, S*A) of `mdp`."""
        self.clear_cache()
        try:
            self._update_from_sweeps(mdp, outcomes)
        finally:
            np.greater(self.statistics.visits, 0, out=self.is_learned)

    def learn_batch(self, batch: TransitionBatch) -> Ints:
        """Learn from transitions, and return the states whose `behaviour_values` changed."""
        self.clear_cache()
        self.statistics.add_batch(batch)
        return self._update_from_batch(batch)

    def flush_updates(self) -> None:
        """Do the deferred work, before `learn` returns."""
        self.clear_cache()

    def prepare_export(self) -> None:  # noqa: B027
        """Bring the attributes in `state_names` up to date."""

    def get_components(self) -> dict[str, Any]:
        """Return the objects whose `state_names` make up the learner's state."""
        components = {"learner": self, "statistics": self.statistics}
        return components if self.support is None else {**components, "support": self.support}

    def get_atoms(self) -> Floats:
        """Return the support of `compute_table`, (N,)."""
        assert self.support is not None
        return self.support.atoms

    def compute_rows(self, pairs: Ints) -> AtomRows:
        """Return the distributions of `pairs`."""
        masses = self.compute_table(pairs)
        return AtomRows(np.broadcast_to(self.get_atoms(), masses.shape), masses)

    def compute_checked_rows(self, pairs: Ints) -> AtomRows:
        """Return `compute_rows`, or raise a ValueError if one of them is a signed measure."""
        rows = self.compute_rows(pairs)
        if rows.masses.min() < -SUM_TOLERANCE:
            raise ValueError(
                f"the table has negative mass here ({rows.masses.min():.3g}), so it is not a "
                "distribution; the signed measure is in `probabilities`"
            )
        return rows

    def mix_pairs(self, pairs: Ints, weights: Floats) -> ReturnDistribution:
        """Return the mixture of the distributions of `pairs`, with `weights` that sum to 1."""
        atoms, masses = self.compute_checked_rows(pairs)
        if self.support is not None:
            return ReturnDistribution(atoms[0], weights @ masses)
        values, indices = np.unique(atoms[masses > 0], return_inverse=True)
        totals = np.bincount(indices, (weights[:, None] * masses)[masses > 0])
        # Normalising last gives a certain return a probability of exactly 1.
        return ReturnDistribution(values, totals / totals.sum())

    def get_estimated_mask(self) -> Bools:
        """Return the pairs whose rows of `compute_table` are based on samples, (S, A)."""
        return self.is_learned

    def get_greedy_actions(self) -> Ints:
        """Return each state's best visited action, or its first allowed one if it has none."""
        return self.get_cached("greedy_actions", self._compute_greedy_actions)

    def get_visited_model(self) -> VisitedModel:
        """Return the empirical model of the samples so far."""
        return self.get_cached(
            "model", lambda: self.statistics.build_visited_model(self.behaviour_values)
        )

    def get_sampled_model(self) -> VisitedModel:
        """Return the model whose samples the tables average, with the policy that they evaluate."""
        return self.get_cached("sampled_model", self._build_sampled_model)

    def _build_sampled_model(self) -> VisitedModel:
        if self.statistics.counts is not None:
            model = self.get_visited_model()
        else:
            assert self.mdp is not None
            model = VisitedModel(np.arange(self.task.n_states), self.mdp, self.task.policy)
        if model.policy is not None:
            return model
        actions = self.get_greedy_actions()[model.states]
        policy = encode_one_hot(actions, self.task.n_actions)
        return model._replace(policy=restrict_policy(policy, model.mdp.action_mask))

    @property
    def has_model(self) -> bool:
        """Whether `get_sampled_model` is available. It is not after loading an agent of sweeps."""
        return self.statistics.counts is not None or self.mdp is not None

    def compute_limited_return(self, limit: int | None) -> ReturnDistribution | None:
        """Return the distribution of an episode of at most `limit` steps, if it is known."""
        return None

    def get_cached[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        """Return ``compute()``, cached until the next samples arrive."""
        if key not in self._cache:
            self._cache[key] = compute()
        value: Value = self._cache[key]
        return value

    def clear_cache(self) -> None:
        """Discard what was derived from the state, which has changed."""
        self._cache.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def _needs_outcome_counts(self) -> bool:
        return not self.is_generative

    def _is_round_due(self) -> bool:
        return self.statistics.sample_count >= ROUND_GROWTH_FACTOR * self.samples_at_last_round
