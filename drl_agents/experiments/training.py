"""One run: an agent trained from one seed and measured at each checkpoint."""

import time
import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.experiments.env_definition import EnvDefinition
from drl_agents.experiments.episodes import measure_episodes
from drl_agents.experiments.factories import Factory, build_agent
from drl_agents.experiments.measures import Measurements, create_monitor

# Evaluation episodes take this fraction of the timesteps at the last checkpoint, and as many over
# all the others.
EVALUATION_FRACTION = 0.1

# (agent name, seed)
type RunId = tuple[str, int]


@dataclass
class RunResult:
    """One row per checkpoint, the final start distribution, and the agent's warning messages."""

    rows: list[Measurements] = field(default_factory=list)
    diverged: bool = False
    start_distribution: ReturnDistribution | None = None
    warnings: list[str] = field(default_factory=list)


@contextmanager
def annotate_errors(run_id: RunId) -> Iterator[None]:
    """Add a note with the agent's name and the seed to any exception."""
    name, seed = run_id
    try:
        yield
    except Exception as error:
        error.add_note(f"in the run of {name!r} with seed {seed}")
        raise


def train_agent(
    factory: Factory, env_definition: EnvDefinition, seed: int, checkpoints: Sequence[int]
) -> RunResult:
    """Build an agent on a new env, train it, and measure it at each checkpoint."""
    with env_definition.open_env() as env, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        episode_returns = None
        if env_definition.mdp is None and isinstance(env, gym.Env):
            env = RecordEpisodeStatistics(env, buffer_length=checkpoints[-1], stats_key="compared")
            episode_returns = env.return_queue
        recorder = _RunRecorder(
            lambda: build_agent(factory, env, seed), env_definition, episode_returns, seed
        )
        result = recorder.record_run(checkpoints)
    result.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    return result


class _RunRecorder:
    """Fills a `RunResult`. Its timer is paused while the agent is being measured."""

    def __init__(
        self,
        make_agent: Callable[[], Any],
        env_definition: EnvDefinition,
        episode_returns: deque[float] | None,
        seed: int,
    ) -> None:
        self._env_definition, self._seed = env_definition, seed
        start_time = time.perf_counter()
        self._agent = make_agent()
        self._elapsed_seconds = time.perf_counter() - start_time
        self._monitor = create_monitor(self._agent, env_definition)
        self._episode_returns, self._result = episode_returns, RunResult()
        self._resume_time = time.perf_counter()

    def record_run(self, checkpoints: Sequence[int]) -> RunResult:
        agent, monitor, result = self._agent, self._monitor, self._result
        pending, step_budget = list(checkpoints), int(EVALUATION_FRACTION * checkpoints[-1])

        def record_due_checkpoint(*_: object) -> bool:
            if pending[0] <= agent.num_timesteps < pending[-1]:
                # One sweep may pass several checkpoints; only the last of them gets a row.
                del pending[: bisect_right(pending, agent.num_timesteps) - 1]
                self._append_row(
                    pending[0], partial(self._measure_agent, step_budget // len(checkpoints))
                )
                del pending[0]
            return True

        try:
            if hasattr(agent, "learn_in_stages"):
                for _ in agent.learn_in_stages(checkpoints):
                    record_due_checkpoint()
            else:
                agent.learn(checkpoints[-1], callback=record_due_checkpoint)
            self._append_row(checkpoints[-1], partial(self._measure_agent, step_budget))
            result.start_distribution = monitor.compute_start_distribution()
        except OverflowError, FloatingPointError:
            result.diverged = True
        except ValueError:
            # Torch's distributions raise ValueError when the weights are NaN.
            result.diverged = not monitor.has_finite_weights()
            if not result.diverged:
                raise
        if result.diverged:
            self._append_row(pending[0], dict)
        return result

    def _measure_agent(self, step_budget: int) -> Measurements:
        row = self._monitor.measure_agent()
        if self._monitor.reference is None and getattr(self._agent, "is_control", True):
            with self._env_definition.open_env() as env:
                if isinstance(env, gym.Env):
                    row |= measure_episodes(self._agent, env, self._seed, step_budget)
        return row

    def _append_row(self, timesteps: int, measure_agent: Callable[[], Measurements]) -> None:
        pause_time = time.perf_counter()
        row = measure_agent()
        self._elapsed_seconds += pause_time - self._resume_time
        if self._episode_returns:
            row["episode_return"] = float(np.mean(self._episode_returns))
            self._episode_returns.clear()
        seconds = self._elapsed_seconds + self._monitor.query_seconds
        samples = int(self._agent.num_timesteps)
        self._result.rows.append(
            {"timesteps": timesteps, "samples": samples, "seconds": seconds, **row}
        )
        self._resume_time = time.perf_counter()
