"""The learn loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from drl_agents.tabular.callbacks import CallbackList
from drl_agents.tabular.progress import TrainingProgress
from drl_agents.tabular.rollouts.base import Collector, defer_interrupts
from drl_agents.tabular.settings import Settings


class TrainedAgent(Protocol):
    """What the loop reads and updates of an agent."""

    settings: Settings
    num_timesteps: int
    exploration_rate: float

    @property
    def is_control(self) -> bool: ...

    def dump_logs(self) -> None: ...


class TrainingLoop:
    """Runs rollouts from the agent's current timestep up to `final_timestep`, in any stages.

    Without callbacks or logs, a whole rollout is one call of the collector. The loop holds
    `lock` while it changes the agent, but not during callbacks, which may wait for other threads.
    """

    def __init__(
        self,
        agent: TrainedAgent,
        collector: Collector,
        final_timestep: int,
        callbacks: CallbackList,
        log_interval: int | None,
        lock: AbstractContextManager[Any],
    ) -> None:
        self._lock = lock
        self._agent, self.collector, self.final_timestep = agent, collector, final_timestep
        self._callbacks, self._log_interval = callbacks, log_interval
        self._timestep_offset = agent.num_timesteps - collector.timesteps
        self._sweep_count = self._dump_count = 0
        self.progress = TrainingProgress(agent.num_timesteps)

    def run_until(self, timestep: int, report_steps: Callable[[int], object] | None = None) -> None:
        """Learn up to `timestep`, or until a callback returns False."""
        agent, collector = self._agent, self.collector
        should_continue = True
        while should_continue and agent.num_timesteps < timestep:
            start = agent.num_timesteps
            epsilon = agent.settings.compute_exploration_rate(
                start / self.final_timestep, agent.is_control
            )
            agent.exploration_rate = epsilon
            remaining_steps = -(-(timestep - start) // collector.n_envs)
            with self._lock:
                step_count = min(collector.begin_rollout(epsilon), remaining_steps)
            self._callbacks.dispatch_event("on_rollout_start")
            try:
                if self._callbacks or self._log_interval:
                    self._episodes_before_rollout = self.progress.episode_count
                    should_continue = all(map(self._run_observed_step, range(step_count)))
                else:
                    with self._lock:
                        collector.collect_steps(step_count)
                        agent.num_timesteps = self._timestep_offset + collector.timesteps
            finally:
                # The samples are kept also when the env raises or the user interrupts.
                with defer_interrupts(), self._lock:
                    agent.num_timesteps = self._timestep_offset + collector.timesteps
                    collector.end_rollout()
            self._callbacks.dispatch_event("on_rollout_end")
            if report_steps:
                report_steps(agent.num_timesteps - start)

    def _run_observed_step(self, step_index: int) -> bool:
        """Take one step with callbacks and logging, and return whether to continue."""
        agent, collector, progress = self._agent, self.collector, self.progress
        with self._lock:
            collector.collect_steps(1)
            agent.num_timesteps = self._timestep_offset + collector.timesteps
        step = collector.describe_last_step()
        local_variables = step._asdict() | {
            "buffer_actions": step.actions,
            "num_collected_steps": step_index + 1,
            "num_collected_episodes": progress.episode_count - self._episodes_before_rollout,
        }
        if agent.settings.sampling == "trajectory":
            progress.add_episodes(step)
        else:
            self._sweep_count += 1
        should_continue = self._callbacks.dispatch_step(local_variables)
        if self._log_interval:
            dumps_due = (self._sweep_count or progress.episode_count) // self._log_interval
            if dumps_due > self._dump_count:
                self._dump_count = dumps_due
                agent.dump_logs()
        return should_continue
