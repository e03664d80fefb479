"""The agents that learn by an update rule. Each selects a rule, a target and a representation.

Equation numbers are those of Böck and Heitzinger (2022).
"""

from typing import Any, Unpack

from drl_agents.core.rules.base import Rule
from drl_agents.core.rules.speedy import Speedy
from drl_agents.core.rules.td import TemporalDifference
from drl_agents.core.rules.two_table import TwoTableSpeedy
from drl_agents.planning.policies import PolicyLike
from drl_agents.tabular.agent import TabularAgent
from drl_agents.tabular.environment import EnvLike
from drl_agents.tabular.learners.base import LearnerClasses
from drl_agents.tabular.learners.budgets import BudgetTDLearner
from drl_agents.tabular.learners.quantile import QuantileLearner
from drl_agents.tabular.learners.sampled import SampledLearner
from drl_agents.tabular.learners.td import PairwiseTDLearner, TDLearner
from drl_agents.tabular.settings import Keywords, Settings, SpeedyVariant, document_keywords
from drl_envs.arrays import Floats

DEFAULT_OMEGA = 0.5
STEP_SIZE_KEYWORDS = ("omega", "learning_rate")
NON_QUANTILE_KEYWORDS = ("objective", "rule", "burn_in", "v_min", "v_max", "initial")
TD_LEARNERS: LearnerClasses = {
    "scalar": TDLearner,
    "shared": TDLearner,
    "pairwise": PairwiseTDLearner,
    "budgets": BudgetTDLearner,
}
SPEEDY_LEARNERS: LearnerClasses = {**TabularAgent._learner_classes, "pairwise": SampledLearner}
QUANTILE_LEARNERS: LearnerClasses = {"pairwise": QuantileLearner}


def _make_td_rule(initial: Floats, settings: Settings) -> Rule:
    """Return the TD rule with the step sizes of `settings`.

    Without `omega` and `learning_rate`, the agent applies `HorizonStepSizes` to its table instead.

    Parameters
    ----------
    initial : ndarray of shape (S*A, N)
    settings : Settings
    """
    if settings.learning_rate is not None:
        return TemporalDifference(initial, omega=0.0, scale=settings.learning_rate)
    return TemporalDifference(initial, DEFAULT_OMEGA if settings.omega is None else settings.omega)


def _require_policy(agent: TabularAgent, policy: PolicyLike | None) -> PolicyLike:
    if policy is None:
        raise TypeError(f"{type(agent).__name__} evaluates a policy, so policy cannot be None")
    return policy


@document_keywords
class CategoricalTD(TabularAgent):
    """Categorical temporal-difference evaluation of a policy, equation (2.3).

    Parameters
    ----------
    {env}
    {policy}
    {keywords}

    {raises}

    Examples
    --------
    >>> from drl_agents import CategoricalTD
    >>> from drl_envs import FiniteMDP
    >>> coin = FiniteMDP.from_outcomes([[[(0.5, 0, 0, True), (0.5, 0, 1, True)]]])
    >>> agent = CategoricalTD(coin, [0], seed=0).learn(10_000)
    >>> round(agent.start_distribution().std(), 2)
    0.5
    """

    unused_settings = ("objective", "rule", "burn_in")
    _learner_classes = TD_LEARNERS
    make_rule = staticmethod(_make_td_rule)

    def __init__(self, env: EnvLike, policy: PolicyLike, **keywords: Unpack[Keywords]) -> None:
        super().__init__(env, _require_policy(self, policy), **keywords)


@document_keywords
class CategoricalQLearning(TabularAgent):
    """Categorical Q-learning, equation (2.5): the optimal policy and its return distributions.

    Parameters
    ----------
    {env}
    {keywords}

    {raises}

    Examples
    --------
    >>> from drl_agents import CategoricalQLearning
    >>> agent = CategoricalQLearning("CliffWalking-v1", seed=0).learn(30_000)
    >>> int(agent.predict(36)[0])  # Up, away from the cliff.
    0
    """

    unused_settings = ("rule", "burn_in")
    _learner_classes = TD_LEARNERS
    make_rule = staticmethod(_make_td_rule)

    def __init__(self, env: EnvLike, **keywords: Unpack[Keywords]) -> None:
        super().__init__(env, None, **keywords)


@document_keywords
class QuantileTD(TabularAgent):
    """Quantile temporal-difference evaluation of a policy, with `n_atoms` quantiles (default 128).

    Parameters
    ----------
    {env}
    {policy}
    {keywords}

    {raises}

    References
    ----------
    Bellemare, Dabney and Rowland (2023), "Distributional Reinforcement Learning", section 6.4.

    Examples
    --------
    >>> from drl_agents import QuantileTD
    >>> from drl_envs import FiniteMDP
    >>> coin = FiniteMDP.from_outcomes([[[(0.5, 0, 0, True), (0.5, 0, 1000, True)]]])
    >>> agent = QuantileTD(coin, [0], seed=0).learn(10_000)
    >>> round(agent.start_distribution().value_at_risk(0.75), -1)
    1000.0
    """

    unused_settings = NON_QUANTILE_KEYWORDS
    _learner_classes = QUANTILE_LEARNERS
    make_rule = staticmethod(_make_td_rule)

    def __init__(self, env: EnvLike, policy: PolicyLike, **keywords: Unpack[Keywords]) -> None:
        super().__init__(env, _require_policy(self, policy), **keywords)


@document_keywords
class QuantileQLearning(TabularAgent):
    """Quantile Q-learning: the optimal policy and its `n_atoms` quantiles (default 128).

    Parameters
    ----------
    {env}
    {keywords}

    {raises}
    """

    unused_settings = NON_QUANTILE_KEYWORDS
    _learner_classes = QUANTILE_LEARNERS
    make_rule = staticmethod(_make_td_rule)

    def __init__(self, env: EnvLike, **keywords: Unpack[Keywords]) -> None:
        super().__init__(env, None, **keywords)


@document_keywords
class QLearning(TabularAgent):
    """Q-learning, equation (2.6): the optimal policy and its mean returns.

    `v_min` and `v_max` only bound a random `initial` table.

    Parameters
    ----------
    {env}
    {keywords}

    {raises}
    """

    is_categorical = False
    unused_settings = ("objective", "rule", "burn_in", "n_atoms")
    _learner_classes = TD_LEARNERS
    make_rule = staticmethod(_make_td_rule)

    def __init__(self, env: EnvLike, **keywords: Unpack[Keywords]) -> None:
        super().__init__(env, None, **keywords)


@document_keywords
class SCPE(TabularAgent):
    """Speedy categorical policy evaluation, equation (3.1).

    Parameters
    ----------
    {env}
    {policy}
    {keywords}

    {raises}

    Examples
    --------
    >>> import gymnasium as gym
    >>> from drl_agents import SCPE
    >>> lock = gym.make("drl_envs:CombinationLock-v0", n_states=10)
    >>> agent = SCPE(lock, lambda state: 1, seed=0)
    >>> round(agent.learn(500 * agent.samples_per_sweep).start_distribution().mean(), 1)
    14.8
    """

    unused_settings = ("objective", "rule", *STEP_SIZE_KEYWORDS)
    _learner_classes = SPEEDY_LEARNERS

    def __init__(self, env: EnvLike, policy: PolicyLike, **keywords: Unpack[Keywords]) -> None:
        super().__init__(env, _require_policy(self, policy), **keywords)

    @classmethod
    def make_rule(cls, initial: Floats, settings: Settings) -> Rule:
        return Speedy(initial, settings.burn_in)


@document_keywords
class SpeedyCategoricalControl(TabularAgent):
    """Speedy categorical control: the optimal policy and its return distributions.

    Parameters
    ----------
    {env}
    rule : {"adjusted", "unadjusted"}, default "adjusted"
        Equation (5.2), or (5.1). The unadjusted rule exists to show its instability: it produces
        signed measures (see `negative_mass`), and `learn` raises `DivergenceError` before overflow.
    {keywords}

    {raises}

    Examples
    --------
    >>> from drl_agents import SpeedyCategoricalControl
    >>> agent = SpeedyCategoricalControl("CliffWalking-v1", gamma=1, seed=0).learn(20_000)
    >>> round(agent.distribution(36).mean())
    -13
    """

    unused_settings = STEP_SIZE_KEYWORDS
    _learner_classes = SPEEDY_LEARNERS

    def __init__(
        self, env: EnvLike, rule: SpeedyVariant = "adjusted", **keywords: Unpack[Keywords]
    ) -> None:
        all_keywords: dict[str, Any] = {**keywords, "rule": rule}
        super().__init__(env, None, **all_keywords)

    @classmethod
    def make_rule(cls, initial: Floats, settings: Settings) -> Rule:
        rule_class = TwoTableSpeedy if settings.rule == "unadjusted" else Speedy
        return rule_class(initial, settings.burn_in)

    def dump_logs(self) -> None:
        if self.settings.rule == "unadjusted":
            self.logger.record("train/negative_mass", self.negative_mass)
        super().dump_logs()

    def _get_warning(self) -> str | None:
        if self.settings.rule == "unadjusted" and (mass := self.negative_mass) > 1e-9:
            return f"the unadjusted rule has produced negative mass, up to {mass:.3g} for one pair"
        return super()._get_warning()


@document_keywords
class SpeedyQLearning(TabularAgent):
    """Speedy Q-learning, equation (2.8): the optimal policy and its mean returns.

    `v_min` and `v_max` only bound a random `initial` table.

    Parameters
    ----------
    {env}
    {keywords}

    {raises}
    """

    is_categorical = False
    unused_settings = ("objective", "rule", *STEP_SIZE_KEYWORDS, "n_atoms")

    def __init__(self, env: EnvLike, **keywords: Unpack[Keywords]) -> None:
        super().__init__(env, None, **keywords)

    @classmethod
    def make_rule(cls, initial: Floats, settings: Settings) -> Rule:
        return TwoTableSpeedy(initial, settings.burn_in)
