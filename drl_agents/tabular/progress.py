"""Training logs, under Stable-Baselines3's keys."""

import time
from collections import deque
from typing import Any

import numpy as np
lazy from stable_baselines3.common.utils import configure_logger

from drl_agents.tabular.environment import is_sb3_imported
from drl_agents.tabular.rollouts.base import StepResult
from drl_agents.tabular.settings import Settings

EPISODE_WINDOW_SIZE = 100


class LineLogger:
    """The logger while Stable-Baselines3 is not imported. If verbose, it prints a line per dump."""

    def __init__(self, verbose: int) -> None:
        self._verbose = verbose
        self.name_to_value: dict[str, Any] = {}

    def record(self, key: str, value: Any, exclude: Any = None) -> None:
        self.name_to_value[key] = f"{value:.4g}" if isinstance(value, float) else value

    def dump(self, step: int = 0) -> None:
        if self._verbose:
            print(*(f"{key}={value}" for key, value in self.name_to_value.items()), sep="  ")
        self.name_to_value.clear()


def create_logger(settings: Settings, has_callbacks: bool, run_name: str, is_new_run: bool) -> Any:
    """Return Stable-Baselines3's logger for TensorBoard, or if it is needed and imported."""
    is_used = has_callbacks or settings.verbose
    if settings.tensorboard_log is None and not (is_used and is_sb3_imported()):
        return LineLogger(settings.verbose)
    try:
        return configure_logger(settings.verbose, settings.tensorboard_log, run_name, is_new_run)
    except ImportError as error:
        raise ImportError(
            'tensorboard_log needs the sb3 extra: run pip install ".[sb3]" in the project directory'
        ) from error


class TrainingProgress:
    """The elapsed time and the finished episodes of one call of `learn`."""

    def __init__(self, first_timestep: int) -> None:
        self.episode_count = 0
        self.recent_episodes: deque[dict[str, float]] = deque(maxlen=EPISODE_WINDOW_SIZE)
        self._first_timestep, self._start_time = first_timestep, time.perf_counter()

    def add_episodes(self, step: StepResult) -> None:
        for index in step.dones.nonzero()[0]:
            self.recent_episodes.append(step.infos[index]["episode"])
            self.episode_count += 1

    def write_metrics(self, logger: Any, timesteps: int) -> None:
        elapsed = time.perf_counter() - self._start_time
        if self.recent_episodes:
            for key, name in (("r", "rollout/ep_rew_mean"), ("l", "rollout/ep_len_mean")):
                logger.record(name, float(np.mean([each[key] for each in self.recent_episodes])))
            logger.record("time/episodes", self.episode_count, exclude="tensorboard")
        logger.record("time/fps", int((timesteps - self._first_timestep) / elapsed))
        logger.record("time/time_elapsed", int(elapsed), exclude="tensorboard")
        logger.record("time/total_timesteps", timesteps, exclude="tensorboard")
