"""The paper's setting: each step is a sweep, with one sample of every pair."""

from typing import Any

import numpy as np

from drl_agents.tabular.learners.base import Learner
from drl_agents.tabular.learners.sweeps import compute_block_size
from drl_agents.tabular.rollouts.base import Collector, StepResult, defer_interrupts
from drl_envs import FiniteMDP


class GenerativeCollector(Collector):
    """Samples sweeps of a model. Callbacks see it as a vector env with one copy per pair."""

    def __init__(self, mdp: FiniteMDP, learner: Learner, rng: np.random.Generator) -> None:
        self._mdp, self._learner, self._rng = mdp, learner, rng
        self._pairs = np.flatnonzero(learner.statistics.compute_sweep_mask())
        self._actions = self._pairs % mdp.n_actions
        self.n_envs = self._pairs.size

    def begin_rollout(self, epsilon: float) -> int:
        return compute_block_size(self._mdp)

    def collect_steps(self, step_count: int) -> None:
        with defer_interrupts():
            statistics = self._learner.statistics
            samples_before = statistics.sample_count
            self._outcomes = self._mdp.sample_outcomes(self._rng, sweeps=step_count)
            try:
                self._learner.learn_sweeps(self._mdp, self._outcomes)
            finally:
                self.timesteps += statistics.sample_count - samples_before

    def describe_last_step(self) -> StepResult:
        mdp, outcomes = self._mdp, self._outcomes[-1].take(self._pairs)
        next_states, dones = mdp.next_states.take(outcomes), mdp.terminated.take(outcomes)
        next_states //= self._learner.task.n_steps
        # The continuing pairs share one dict: a dict each would cost more than the sweep.
        info: dict[str, Any] = {"TimeLimit.truncated": False}
        infos = [info] * self.n_envs
        for index in np.flatnonzero(dones).tolist():
            infos[index] = info | {"terminal_observation": next_states[index]}
        return StepResult(self._actions, next_states, mdp.rewards.take(outcomes), dones, infos)
