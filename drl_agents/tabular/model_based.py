"""The agent that estimates a model from its samples, and solves it."""

from typing import Any, ClassVar, Unpack

import numpy as np

from drl_agents.planning.policies import PolicyLike, restrict_policy
from drl_agents.tabular.agent import TabularAgent
from drl_agents.tabular.environment import EnvLike
from drl_agents.tabular.learners.base import LearnerClasses
from drl_agents.tabular.learners.model_based import ModelBasedLearner
from drl_agents.tabular.locking import hold_lock
from drl_agents.tabular.settings import Keywords, document_keywords
from drl_envs.arrays import Seed
lazy from drl_agents.estimation.bootstrap import BootstrapConfig, Interval, bootstrap_counts


@document_keywords
class ModelBasedCategorical(TabularAgent):
    """The categorical fixed point of the empirical model.

    Of all the agents it needs the fewest samples, plans for any objective without learning
    again, and reports its own sampling error.

    Parameters
    ----------
    {env}
    {optional_policy}
    {keywords}

    {raises}

    References
    ----------
    Rowland et al. (2024), arXiv:2402.07598.

    Examples
    --------
    >>> from drl_agents import CVaR, ModelBasedCategorical
    >>> from drl_envs import FiniteMDP
    >>> safe, risky = [(1, 0, 2, True)], [(0.5, 0, 0, True), (0.5, 0, 6, True)]
    >>> agent = ModelBasedCategorical(FiniteMDP.from_outcomes([[safe, risky]]), seed=0).learn(1000)
    >>> int(agent.predict(0)[0]), int(agent.predict(0, objective=CVaR(0.25))[0])
    (1, 0)
    """

    unused_settings = ("rule", "omega", "learning_rate", "burn_in", "initial")
    _learner_classes: ClassVar[LearnerClasses] = {"shared": ModelBasedLearner}
    _learner: ModelBasedLearner

    def __init__(
        self, env: EnvLike, policy: PolicyLike | None = None, **keywords: Unpack[Keywords]
    ) -> None:
        super().__init__(env, policy, **keywords)

    @hold_lock
    def intervals(
        self,
        observation: Any = None,
        action: Any = None,
        *,
        horizon: float | None = None,
        alpha: float = 0.05,
        confidence: float = 0.9,
        replicates: int | None = None,
        seed: Seed = 0,
        n_jobs: int | None = None,
    ) -> dict[str, Interval]:
        """Return bootstrap intervals for the return under the agent's policy.

        A control agent chose its policy on the same samples, which flatters it. The estimates and
        the intervals are corrected for that selection bias.

        Parameters
        ----------
        observation : element of `observation_space`, optional
            The initial observation. The default is the initial distribution.
        action : element of `action_space`, optional
            The first action after `observation`. The default is the policy's.
        horizon : int or math.inf, optional
            The step limit of an episode. The default is the env's, and ``math.inf`` ignores that.
        alpha : float, default 0.05
            The level of VaR and CVaR.
        confidence : float, default 0.9
            The confidence level.
        replicates : int, optional
            The number of bootstrap replicates. The default is 199, and fewer for a large model.
        seed : int or numpy.random.Generator, default 0
            The seed of the bootstrap.
        n_jobs : int, optional
            The number of joblib workers. It does not change the result.

        Returns
        -------
        dict
            An ``(estimate, low, high)`` tuple for each of "mean", "VaR" and "CVaR".

        Raises
        ------
        ValueError
            If the initial pair is unvisited, or a keyword is out of range.
        """
        self._check_no_objective(ValueError, "bootstrap intervals")
        # Weighing the initial pairs raises the error for an unvisited one.
        if observation is None:
            self._readout.weigh_start_pairs()
            state, action_index = None, action
        else:
            state, action_index = self._encode_pair(observation, action, step=0)
            self._readout.weigh_pairs(state, action_index)
        learner, limit = self._learner, self._resolve_limit(horizon)
        mdp = learner.statistics.build_empirical_mdp(learner.get_visited_model().unknown_return)
        policy = self._readout.get_policy_rows(np.arange(mdp.n_states))
        assert learner.statistics.counts is not None
        return bootstrap_counts(
            learner.statistics.counts,
            restrict_policy(policy, mdp.policy_mask),
            mdp=mdp,
            state=state,
            action=action_index,
            horizon=learner.task.drop_redundant_limit(limit),
            is_selected=self.is_control,
            config=BootstrapConfig(alpha, confidence, replicates, seed, n_jobs),
        )
