"""The base class of the tabular agents: their public interface."""

import copy
import math
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, Unpack

import gymnasium as gym
import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike, NDArray
lazy from stable_baselines3.common.vec_env import unwrap_vec_normalize
lazy from tqdm.auto import tqdm

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.core.objective_names import format_objective, parse_objective
from drl_agents.core.objectives import Objective, check_objective
from drl_agents.core.rules.base import Rule
from drl_agents.planning.models import resolve_discount, resolve_horizon
from drl_agents.planning.policies import PolicyLike, sample_actions
from drl_agents.planning.risk.policy import RiskPolicy
from drl_agents.tabular import serialization
from drl_agents.tabular.callbacks import CallbackList
from drl_agents.tabular.configuration import build_task, choose_table_kind, parse_keywords
from drl_agents.tabular.environment import EnvAdapter, EnvLike, is_sb3_imported
from drl_agents.tabular.indexing import Indexing
from drl_agents.tabular.labelling import encode_env_policy, export_agent_labels, resolve_labels
from drl_agents.tabular.learners.base import Learner, LearnerClasses, TableKind
from drl_agents.tabular.learners.budgets import BudgetLearner
from drl_agents.tabular.learners.rule import RuleLearner
from drl_agents.tabular.learners.statistics import TransitionBatch
from drl_agents.tabular.locking import hold_lock
from drl_agents.tabular.parameters import (
    ParameterSource,
    fill_learner,
    nest_parameters,
    read_parameters,
    replace_learner,
    resize_task,
)
from drl_agents.tabular.progress import LineLogger, TrainingProgress, create_logger
from drl_agents.tabular.readout import PACKAGE_PREFIXES, Readout
from drl_agents.tabular.risk_readout import RiskReadout, wrap_env
from drl_agents.tabular.rollouts.base import Collector, defer_interrupts
from drl_agents.tabular.serialization import Arrays, FileOrPath
from drl_agents.tabular.settings import Keywords, Settings, document_keywords
from drl_agents.tabular.spaces import FiniteSpace, index_observations
from drl_agents.tabular.steps import advance_steps
from drl_agents.tabular.task import Task
from drl_agents.tabular.training import TrainingLoop
from drl_envs import FiniteMDP
from drl_envs.arrays import Bools, Floats, Ints
from drl_envs.checks import check_count, check_probabilities
from drl_envs.label_encoding import restore_labels
from drl_envs.labels import ModelLabels

# Separate random streams: all agents sweep the same samples for the same seed, and `predict` does
# not change what an agent learns.
STREAM_NAMES = ("samples", "learning", "predictions")


@document_keywords
class TabularAgent:
    """The base class of the tabular agents, with Stable-Baselines3's interface.

    A subclass chooses its update rule in `make_rule`. Arrays are indexed by `state_index` and by
    the action's index, and are copies. With a `horizon` H they have a leading axis for the step.
    Other threads may read or save an agent while it learns.

    Parameters
    ----------
    {env}
    {optional_policy}
    {keywords}

    Attributes
    ----------
    observation_space, action_space : gymnasium.Space
        The spaces of one env.
    num_timesteps : int
        The transitions sampled since `learn` last reset the counter.
    exploration_rate : float
        The current ε.
    settings : Settings
        The validated keywords.
    logger : object
        The logger of the last `learn`, or the one from `set_logger`.

    {raises}
    """

    is_categorical: ClassVar[bool] = True
    unused_settings: ClassVar[tuple[str, ...]] = ("rule",)
    _learner_classes: ClassVar[LearnerClasses] = {
        "scalar": RuleLearner,
        "shared": RuleLearner,
        "budgets": BudgetLearner,
    }

    observation_space: Space[Any]
    action_space: Space[Any]
    logger: Any
    _collector: Collector | None
    _pending_batch: TransitionBatch | None  # From a save or a copy during `learn`.
    _has_custom_logger: bool
    _is_learning: bool
    _last_dump_timestep: int

    def __init_subclass__(cls) -> None:
        # A pairwise learner implements only the rule of the class that names it.
        if "make_rule" in vars(cls) and "_learner_classes" not in vars(cls):
            cls._learner_classes = classes = {
                **TabularAgent._learner_classes,
                **cls._learner_classes,
            }
            classes.pop("pairwise", None)

    def __init__(
        self, env: EnvLike, policy: PolicyLike | None = None, **keywords: Unpack[Keywords]
    ) -> None:
        settings = parse_keywords(
            type(self).__name__, dict(keywords), self.unused_settings, self.is_categorical
        )
        adapter = EnvAdapter(env)
        settings.sampling = settings.sampling or adapter.default_sampling
        mdp = adapter.mdp if settings.sampling == "generative" else None
        if settings.gamma is None:
            base_model = mdp or adapter.find_base_model()
            settings.gamma = resolve_discount(None, base_model, horizon=settings.horizon)
        indexing = Indexing(adapter.observations, adapter.actions)
        task = build_task(indexing, settings)
        if policy is not None:
            if settings.objective is not None:
                raise ValueError("give a policy to evaluate or an objective to learn, not both")
            policy = encode_env_policy(policy, adapter)
            task = replace(task, policy=indexing.tabulate_policy(policy, task, mdp))
        self._initialise_state(indexing, task, settings, self._choose_table_kind(settings))
        self._attach_env(adapter)
        if settings.seed is not None:
            self.action_space.seed(settings.seed)
        if mdp is not None:
            self._learner.set_model(adapter.get_swept_model(task))
        self._learner.initialise_tables()
        self._emit_new_warning()

    @classmethod
    def make_rule(cls, initial: Floats, settings: Settings) -> Rule:
        """Return the update rule. Every subclass that learns by a rule overrides this.

        Parameters
        ----------
        initial : ndarray of shape (S*A, N)
            The initial table.
        settings : Settings
            The agent's keywords, as attributes.
        """
        raise NotImplementedError(f"{cls.__name__} must define make_rule")

    def __repr__(self) -> str:
        n_states, n_actions = self._indexing.observations.count, self._indexing.actions.size
        horizon = "" if self.horizon is None else f"horizon={self.horizon}, "
        horizon += "" if self.objective is None else f"objective={self.objective}, "
        sample_count = self._learner.statistics.sample_count
        return (
            f"<{type(self).__name__}: {n_states:,} states, {n_actions:,} actions, "
            f"gamma={self.gamma:g}, {horizon}{sample_count:,} {self.sampling} samples>"
        )

    @hold_lock
    def __getstate__(self) -> dict[str, Any]:
        """A copy has no open log files, and starts its own episodes."""
        state = vars(self) | {
            "logger": LineLogger(self.verbose),
            "_has_custom_logger": False,
            "_is_learning": False,
            "_collector": None,
            "_pending_batch": self._get_pending_batch(),
        }
        del state["_lock"]
        # Pickle reads the state after the lock is released, when `learn` may be changing it.
        return copy.deepcopy(state) if self._is_learning else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    # Learning

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Learn from more transitions. Tables and step sizes continue from earlier calls.

        Parameters
        ----------
        total_timesteps : int
            The number of transitions, rounded up to whole sweeps or vector steps.
        callback : callback, callable or list, optional
            Stable-Baselines3 callbacks, or functions of ``(locals, globals)``. They are called
            after every env step or sweep, and stop the learning by returning False.
        log_interval : int or None, default 100
            The episodes between logs, or the sweeps in generative mode.
        tb_log_name : str, optional
            The name of the TensorBoard run. The default is the class name.
        reset_num_timesteps : bool, default True
            Whether to restart `num_timesteps`, the exploration schedule and the episodes.
        progress_bar : bool, default False
            Whether to show a progress bar.

        Returns
        -------
        TabularAgent
            The agent itself.

        Raises
        ------
        ValueError
            If the agent has no env, or the env returns a reward that is not finite. After any
            error, or Ctrl-C, the agent has learned from every earlier step.
        """
        timesteps = check_count("total_timesteps", total_timesteps, minimum=0)
        if log_interval is not None:
            check_count("log_interval", log_interval)
        callbacks, run_name = CallbackList(callback), tb_log_name or type(self).__name__
        if not self._has_custom_logger:
            self.logger = create_logger(
                self.settings, bool(callbacks), run_name, reset_num_timesteps
            )
        is_logging = self._has_custom_logger or self.verbose or self.settings.tensorboard_log
        dump_interval = log_interval if is_logging else None
        with (
            self._open_training(timesteps, reset_num_timesteps, callbacks, dump_interval) as loop,
            tqdm(total=timesteps, unit="step", unit_scale=True, disable=not progress_bar) as bar,
        ):
            if callbacks:
                callbacks.start_training(
                    {
                        "self": self,
                        "env": self.get_env(),
                        "total_timesteps": loop.final_timestep,
                        "callback": callback,
                        "log_interval": log_interval,
                        "tb_log_name": run_name,
                        "reset_num_timesteps": reset_num_timesteps,
                        "progress_bar": progress_bar,
                    }
                )
            loop.run_until(loop.final_timestep, bar.update)
        if is_logging and self._last_dump_timestep != self.num_timesteps:
            self.dump_logs()
        callbacks.dispatch_event("on_training_end")
        self._emit_new_warning()
        return self

    def learn_in_stages(self, checkpoints: Sequence[int]) -> Iterator[int]:
        """Learn on one exploration schedule, and pause at each checkpoint.

        This is the fastest way to record a learning curve, because no callback runs per step.

        Parameters
        ----------
        checkpoints : sequence of int
            Timesteps in ascending order. The last one is the total.

        Yields
        ------
        int
            `num_timesteps` at each checkpoint.
        """
        timesteps = [check_count("checkpoints", each, minimum=0) for each in checkpoints]
        if not timesteps or timesteps != sorted(timesteps):
            raise ValueError(f"checkpoints must list timesteps in ascending order, not {timesteps}")
        *intermediate_timesteps, total = timesteps
        with self._open_training(total, True, CallbackList(None), None) as loop:
            for timestep in intermediate_timesteps:
                loop.run_until(timestep)
                yield self.num_timesteps
            loop.run_until(total)
        self._emit_new_warning()
        yield self.num_timesteps

    def set_logger(self, logger: Any) -> None:
        """Use a logger of your own in `learn`.

        Parameters
        ----------
        logger : stable_baselines3.common.logger.Logger
            A logger, as ``stable_baselines3.common.logger.configure`` returns it.
        """
        self.logger, self._has_custom_logger = logger, True

    def dump_logs(self) -> None:
        """Write the current training metrics to `logger`."""
        if self._progress is not None:
            self._progress.write_metrics(self.logger, self.num_timesteps)
        if self.sampling == "trajectory":
            self.logger.record("rollout/exploration_rate", self.exploration_rate)
        self.logger.dump(self.num_timesteps)
        self._last_dump_timestep = self.num_timesteps

    @hold_lock
    def set_random_seed(self, seed: int | None = None) -> None:
        """Reseed the agent's generators and `action_space`. The next `learn` resets the env.

        Parameters
        ----------
        seed : int, optional
            The new `seed`. None changes nothing.
        """
        if seed is None:
            return
        self.settings.seed = check_count("seed", seed, minimum=0)
        for name, rng in _spawn_streams(self.seed).items():
            self._streams[name].bit_generator.state = rng.bit_generator.state
        self.action_space.seed(self.seed)
        if not self._is_learning:
            self._collector = None

    @property
    def seed(self) -> int | None:
        """The seed given to the constructor or to `set_random_seed`."""
        return self.settings.seed

    @property
    def verbose(self) -> int:
        """The verbosity of `learn`. It can be assigned."""
        return self.settings.verbose

    @verbose.setter
    def verbose(self, value: int) -> None:
        self.settings.verbose = Settings(verbose=value).verbose

    @property
    def gamma(self) -> float:
        """The discount."""
        return self._learner.task.gamma

    @property
    def labels(self) -> ModelLabels | None:
        """The labels of the env's model, which `distribution` takes; None if it has none."""
        return self._indexing.labels

    @property
    def horizon(self) -> int | None:
        """The number of steps after which the learned return ends, or None."""
        return self._learner.task.horizon

    @property
    def objective(self) -> Objective | None:
        """The objective that the agent learns to maximise; None for the mean."""
        return self.settings.objective

    @property
    def budget(self) -> float:
        """With an `objective`, the first budget of an episode; NaN if the policy needs none."""
        return math.nan if self.objective is None else self._get_risk_policy(None).budget

    @property
    def sampling(self) -> str:
        """The sampling mode, "generative" or "trajectory"."""
        return str(self.settings.sampling)

    @property
    def is_control(self) -> bool:
        """Whether the agent learns the optimal policy, rather than evaluating a given one."""
        return self._learner.task.policy is None

    @property
    def has_shared_support(self) -> bool:
        """Whether `probabilities` is the table itself, rather than its projection."""
        return self._learner.table_kind == "shared"

    @property
    def samples_per_sweep(self) -> int:
        """The timesteps of one generative sweep: one per allowed pair."""
        return int(np.count_nonzero(self._learner.statistics.compute_sweep_mask()))

    @property
    def ep_info_buffer(self) -> list[dict[str, float]]:
        """The return "r" and length "l" of recent episodes, if `learn` had callbacks or logs."""
        return [] if self._progress is None else list(self._progress.recent_episodes)

    # The env

    def get_env(self) -> Any:
        """Return the env as a vector env with `n_envs` copies, or None if the agent has none.

        It is a Stable-Baselines3 `VecEnv` once that library has been imported. Until then a vector
        env is returned as it was given, and a single env as ``get_env().envs[0]``.
        """
        return None if self._adapter is None else self._adapter.get_vec_env(self.n_envs)

    def set_env(self, env: EnvLike, force_reset: bool = True) -> None:
        """Continue in another env.

        Parameters
        ----------
        env : str, FiniteMDP, gymnasium.Env, gymnasium.vector.VectorEnv or VecEnv
            An env with the agent's spaces.
        force_reset : bool, default True
            Ignored: the next `learn` always resets the env.

        Raises
        ------
        ValueError
            If the spaces or the labels differ.
        """
        adapter = EnvAdapter(env)
        self._indexing.observations.check_compatible(adapter.observations)
        self._indexing.actions.check_compatible(adapter.actions)
        self._attach_env(adapter)

    def get_vec_normalize_env(self) -> Any:
        """Return the env's `VecNormalize` wrapper, or None."""
        return unwrap_vec_normalize(self.get_env()) if is_sb3_imported() else None

    @property
    def env(self) -> Any:
        """The result of `get_env`. Assigning to it calls `set_env`."""
        return self.get_env()

    @env.setter
    def env(self, env: EnvLike) -> None:
        self.set_env(env)

    @property
    def n_envs(self) -> int:
        """The number of env copies. While generative sweeps run, each pair counts as one."""
        if self._is_learning and self._collector is not None:
            return self._collector.n_envs
        return 1 if self._adapter is None else self._adapter.n_envs

    # Actions and distributions

    @hold_lock
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        objective: Objective | None = None,
        *,
        reward: ArrayLike | None = None,
    ) -> tuple[Any, Any]:
        """Return the action for an observation, or for each of a batch.

        Control agents take their best visited action, and never explore here.

        Parameters
        ----------
        observation : element of `observation_space`, a batch of them, or an observation of `wrap`
        state : tuple, optional
            With an objective or a `horizon`, the state that the previous call returned, which holds
            the step and the return so far. None starts an episode.
        episode_start : array_like of bool, optional
            With an objective or a `horizon`, which envs have just been reset.
        deterministic : bool, default False
            Whether an evaluation agent takes its policy's most probable action, or samples one.
        objective : Objective, optional
            Follow ``risk_policy(objective)``. The default is the agent's own `objective`.
        reward : array_like, optional
            With an objective, the last reward. By default it is inferred from the observations.

        Returns
        -------
        action : element of `action_space`, or a batch of them
        state : tuple, or None with neither an objective nor a `horizon`

        Raises
        ------
        UnknownReward
            If the action depends on a reward that was neither given nor determined.
        ValueError
            If `observation` is not in the space.
        TypeError
            If `objective` is given to an agent that learns only means.
        """
        if objective is not None or self.objective is not None:
            policy = self._get_risk_policy(objective)
            if reward is None:
                state = self._get_risk_readout().check_memory(state)
            return policy.predict(observation, state, episode_start, reward=reward)
        readout, indexing = self._readout, self._indexing
        indices = indexing.observations.find_batch(observation)
        states, next_state = indices.ravel(), None
        if self.horizon is not None:
            steps, next_state = advance_steps(state, episode_start, states.size, self.horizon)
            states = states * self.horizon + steps
        if self.is_control:
            actions = self._learner.get_greedy_actions()[states]
        else:
            rows = indexing.complete_policy(readout.get_policy_rows(states), indices, observation)
            rng = self._streams["predictions"]
            actions = rows.argmax(axis=1) if deterministic else sample_actions(rows, rng)
        return indexing.actions.decode_indices(actions.reshape(indices.shape)), next_state

    @hold_lock
    def risk_policy(
        self, objective: Objective | None = None, horizon: float | None = None
    ) -> RiskPolicy:
        """Return the agent's present policy for an objective of the whole episode's return.

        The model-based agent plans it in the empirical model. Another agent has learned it, if it
        has that `objective`; one that was trained for the mean improves its own policy by one step.

        Parameters
        ----------
        objective : Objective, optional
            The default is the agent's own.
        horizon : int or math.inf, optional
            The step limit that the model-based agent plans for. The default is the env's, and
            ``math.inf`` ignores that.

        Returns
        -------
        RiskPolicy
            It takes the env's observations, and returns its actions. Unless it was planned, its
            `value` and `gap` are NaN.

        Raises
        ------
        TypeError
            If the agent learns only means, or there is no objective.
        ValueError
            If the agent has no samples yet, or has learned another objective or horizon.
        """
        if not self._learner.statistics.sample_count:
            self._check_categorical(TypeError)
            raise ValueError("the agent has no samples to plan with: call learn first")
        return self._get_risk_policy(objective, horizon)

    def to_risk_policy(self, mdp: FiniteMDP) -> RiskPolicy:
        """Return what `evaluate` and `monte_carlo` run for an agent with an `objective`.

        Parameters
        ----------
        mdp : FiniteMDP
            Ignored: the tables cover every state.
        """
        return self._get_risk_policy(None)

    def wrap(self, env: gym.Env[Any, Any], objective: Objective | None = None) -> gym.Env[Any, Any]:
        """Add the return so far to an env's observations, for tools that pass no rewards.

        Parameters
        ----------
        env : gymnasium.Env
            One env with the agent's spaces. It stays valid while the agent learns.
        objective : Objective, optional
            The objective that `predict` will be called with. The default is the agent's own.

        Returns
        -------
        gymnasium.Wrapper
            As `RiskPolicy.wrap` returns it.
        """
        return wrap_env(env, partial(self._get_risk_policy, objective))

    @hold_lock
    def distribution(
        self, observation: Any, action: Any = None, *, step: int = 0
    ) -> ReturnDistribution:
        """Return the learned distribution of the return from an observation.

        Parameters
        ----------
        observation : element of `observation_space`, or its label in the env's model
        action : element of `action_space`, or its label, optional
            The first action. The default is the policy's.
        step : int, default 0
            With a `horizon`, the number of steps that the episode has taken so far.

        Returns
        -------
        ReturnDistribution

        Warns
        -----
        ConvergenceWarning
            If the distribution needs more samples.

        Raises
        ------
        ValueError
            If the pair is unvisited, or its row has negative mass.
        TypeError
            If the agent learns only means.
        """
        state, action_index = self._encode_pair(observation, action, step)
        self._check_categorical(TypeError)
        if self.objective is None:
            return self._readout.compute_distribution(state, action_index)
        if step:
            raise ValueError("with an objective, a distribution starts an episode: step must be 0")
        pairs = self._readout.weigh_pairs(state, action_index)
        index = state // self._learner.task.n_steps
        Z = self._get_risk_readout().compute_distribution(self.objective, index, action_index)
        return self._readout.diagnose_distribution(*pairs, Z)

    @hold_lock
    def start_distribution(self, horizon: float | None = None) -> ReturnDistribution:
        """Return the learned distribution of a whole episode's return.

        The initial states are the model's in generative mode, and otherwise the observed ones.

        Parameters
        ----------
        horizon : int or math.inf, optional
            The step limit of the episode. The default is the env's, and ``math.inf`` gives the
            table's own distribution.

        Returns
        -------
        ReturnDistribution

        Warns
        -----
        ConvergenceWarning
            If the distribution needs more samples.

        Raises
        ------
        ValueError
            If over 1% of the episodes start with an unvisited pair. Fewer are omitted. Also if the
            step limit moves the mean or the tail by over a tenth of the sd, unless the agent is
            model-based or was trained with that `horizon`.
        TypeError
            If the agent learns only means.
        """
        self._check_categorical(TypeError)
        if self.objective is None:
            return self._readout.compute_start_distribution(self._resolve_limit(horizon))
        pairs = self._readout.weigh_start_pairs()
        Z = self._get_risk_readout(horizon).compute_distribution(self.objective, None, None)
        return self._readout.diagnose_distribution(*pairs, Z)

    @hold_lock
    def state_index(self, observation: Any) -> Any:
        """Return the row of the tables for an observation.

        Parameters
        ----------
        observation : element of `observation_space`, or a batch of them

        Returns
        -------
        int, or ndarray of shape (n,) for a batch

        Raises
        ------
        ValueError
            If `observation` is not in the space, or is of an integer `Box` and has not occurred.
        """
        states = self._indexing.observations.find_batch(observation)
        if (states >= self._indexing.observations.count).any():
            raise ValueError("observation has not occurred during learn, so it has no index")
        return states if states.ndim else int(states)

    @property
    @hold_lock
    def atoms(self) -> Floats:
        """The support of `probabilities`, (N,)."""
        self._check_categorical(AttributeError)
        self._check_no_objective(AttributeError, "one table of distributions; use distribution")
        return self._learner.get_atoms().copy()

    @property
    @hold_lock
    def probabilities(self) -> Floats:
        """The distributions on `atoms`, (S, A, N). Only those of visited pairs are valid."""
        self._check_categorical(AttributeError)
        self._check_no_objective(AttributeError, "one table of distributions; use distribution")
        return self._present_table(
            self._learner.compute_table().reshape(*self._learner.task.shape, -1)
        )

    @property
    @hold_lock
    def q_values(self) -> Floats:
        """The learned means, (S, A), of the visited pairs. An `objective` does not change them."""
        return self._present_table(self._learner.compute_q_values().copy())

    @property
    @hold_lock
    def policy_probabilities(self) -> Floats:
        """The policy that `predict` follows, (S, A)."""
        self._check_no_objective(AttributeError, "one action per state; use risk_policy")
        states = np.arange(self._learner.task.n_states)
        return self._present_table(self._readout.get_policy_rows(states))

    @property
    @hold_lock
    def visits(self) -> Ints:
        """The number of samples of each pair, (S, A)."""
        return self._present_table(self._learner.statistics.visits.copy())

    @property
    @hold_lock
    def action_mask(self) -> Bools:
        """The allowed actions of each state, as last observed, (S, A)."""
        return self._present_table(self._learner.statistics.action_mask.copy())

    @property
    def negative_mass(self) -> float:
        """The largest negative mass of any pair. Only the unadjusted rule has any."""
        return abs(float(np.minimum(self.probabilities, 0).sum(axis=-1).min()))

    # Saving and loading

    @hold_lock
    def save(self, path: FileOrPath) -> None:
        """Save everything but the env, atomically.

        Parameters
        ----------
        path : str, path or binary file
            The destination. A path with no suffix gets ``.zip``, and its directories are created.

        Raises
        ------
        OSError
            If the file cannot be written. An existing file is then unchanged.
        """
        settings = dict(vars(self.settings))
        settings["objective"] = self.objective and format_objective(self.objective)
        arrays = self._export_arrays() | serialization.export_batch(self._get_pending_batch())
        arrays |= (
            self._readout.export_diagnosis(self._resolve_limit(None)) if self.is_categorical else {}
        )
        if isinstance(settings["initial"], np.ndarray):
            arrays["initial"] = settings.pop("initial")
        if (policy := self._learner.task.policy) is not None:
            arrays["policy"] = policy
        header = {
            "agent": type(self).__name__,
            "observations": self._indexing.observations.layout,
            "actions": self._indexing.actions.layout,
            "labels": export_agent_labels(self.labels),
            "settings": settings,
            "step_limit": self._step_limit,
            "num_timesteps": self.num_timesteps,
            "exploration_rate": self.exploration_rate,
            "random": {name: rng.bit_generator.state for name, rng in self._streams.items()},
        }
        serialization.write_archive(path, header, arrays)

    @classmethod
    def load(cls, path: FileOrPath, env: EnvLike | None = None, device: object = "cpu") -> Self:
        """Load an agent of this class or of a subclass.

        Parameters
        ----------
        path : str, path or binary file
            A file from `save`. The suffix ``.zip`` may be omitted.
        env : str, FiniteMDP, gymnasium.Env, gymnasium.vector.VectorEnv or VecEnv, optional
            The env for further learning. Prediction needs none.
        device : optional
            Ignored: it is Stable-Baselines3's argument.

        Returns
        -------
        TabularAgent

        Raises
        ------
        ValueError
            If the file is damaged, has a newer format, or holds another class.
        """
        with serialization.translate_load_errors(path):
            agent = cls._restore_agent(*serialization.read_archive(path))
        if env is not None:
            agent.set_env(env)
        return agent

    @hold_lock
    def get_parameters(self) -> dict[str, Arrays]:
        """Return a copy of the learned state: tables, support, counts and step-size counters.

        Returns
        -------
        dict of dict of ndarray
            The arrays by component and name, such as ``parameters["rule"]["table"]``.
        """
        return nest_parameters(self._export_arrays())

    @hold_lock
    def set_parameters(
        self,
        load_path_or_dict: ParameterSource,
        exact_match: bool = True,
        device: object = "cpu",
    ) -> None:
        """Replace the learned state. The settings, the env and `num_timesteps` are unchanged.

        Parameters
        ----------
        load_path_or_dict : dict, str, path or binary file
            The result of `get_parameters`, or a file from `save`.
        exact_match : bool, default True
            Whether every array must be given. If False, the missing ones keep their values.
        device : optional
            Ignored: it is Stable-Baselines3's argument.

        Raises
        ------
        ValueError
            If an array is unknown, missing or of the wrong shape, if the support contradicts the
            agent's keywords, or if a file is for another discount, horizon or policy. Nothing then
            changes.
        """
        source, learner, indexing = load_path_or_dict, self._learner, copy.copy(self._indexing)
        with serialization.translate_load_errors(
            "the parameters" if isinstance(source, Mapping) else source
        ):
            arrays = read_parameters(source, learner, checks_policy=not learner.task.can_grow)
            indexing.restore_observations(arrays)
            task = resize_task(learner.task, indexing.observations.size)
            indexing.extend_policy(task)
            has_support = "support/atoms" in arrays or learner.table_kind == "shared"
            kind = self._choose_table_kind(self.settings, has_support)
            fill_learner(restored := self._create_learner(task, kind), learner, arrays, exact_match)
        replace_learner(learner, restored)
        self._indexing.replace_observations(indexing)
        self._readout.diagnosis = None
        self._pending_batch = None
        if self._collector is not None:
            self._collector.reload_learner()

    # Internals

    def _choose_table_kind(self, settings: Settings, has_support: bool = False) -> TableKind:
        """A saved shared support, which `has_support` stands for, is kept."""
        settings = settings.clear_keywords(self.unused_settings)
        if has_support:
            settings.n_atoms = settings.n_atoms or 2
        return choose_table_kind(settings, self._learner_classes, self.is_categorical)

    def _create_learner(self, task: Task, table_kind: TableKind) -> Learner:
        return self._learner_classes[table_kind](
            task, self.settings, table_kind, self.make_rule, self._streams["learning"]
        )

    def _initialise_state(
        self, indexing: Indexing, task: Task, settings: Settings, table_kind: TableKind
    ) -> None:
        """Set every attribute, as for an agent that has no env and no tables yet."""
        self.settings, self._streams = settings, _spawn_streams(settings.seed)
        self._indexing, self._lock = indexing, threading.RLock()
        self.observation_space = indexing.observations.to_space()
        self.action_space = indexing.actions.to_space()
        self._learner = self._create_learner(task, table_kind)
        self._readout = Readout(self._learner, indexing)
        # The env's declared limit. None defers to the observed truncations, and 0 ignores them.
        self._step_limit: int | None = None
        self.num_timesteps, self.exploration_rate = (
            0,
            settings.compute_exploration_rate(0, self.is_control),
        )
        self.logger = LineLogger(settings.verbose)
        self._adapter: EnvAdapter | None = None
        self._collector = None
        self._progress: TrainingProgress | None = None
        self._pending_batch = None
        self._has_custom_logger = self._is_learning = False
        self._last_dump_timestep = -1
        self._last_warning: str | None = None

    def _attach_env(self, adapter: EnvAdapter) -> None:
        self._indexing.labels = resolve_labels(adapter, self._indexing.labels)
        self._adapter, self._collector, self._step_limit = adapter, None, adapter.step_limit
        self.observation_space, self.action_space = adapter.observation_space, adapter.action_space

    @classmethod
    def _restore_agent(cls, header: dict[str, Any], arrays: Arrays) -> Self:
        classes = [cls]
        for each in classes:
            classes += reversed(each.__subclasses__())  # A redefined class replaces the old one.
        agent_class = next((each for each in classes if each.__name__ == header["agent"]), None)
        if agent_class is None:
            raise ValueError(
                f"it holds a {header['agent']} agent, which is not {cls.__name__} or an imported "
                "subclass of it"
            )
        agent = agent_class.__new__(agent_class)
        observations = index_observations(header["observations"])
        indexing = Indexing(observations, FiniteSpace(header["actions"], "action"))
        if labels := header.get("labels"):
            indexing.labels = restore_labels(labels, observations.size, indexing.actions.size)
        indexing.restore_observations(arrays)
        indexing.tabulated_count = indexing.observations.count
        keywords = {"initial": arrays.get("initial"), **header["settings"]}
        if objective := keywords.get("objective"):
            keywords["objective"] = parse_objective(str(objective))
        settings = Settings(**keywords)
        task = build_task(indexing, settings)
        if (policy := arrays.get("policy")) is not None:
            check_probabilities("policy", policy.reshape(task.shape))
        kind = agent._choose_table_kind(settings, "support/atoms" in arrays)
        agent._initialise_state(indexing, replace(task, policy=policy), settings, kind)
        serialization.restore_learner(agent._learner, arrays)
        agent._readout.restore_diagnosis(arrays)
        if (step_limit := header.get("step_limit")) is not None:
            agent._step_limit = check_count("step_limit", step_limit, minimum=0)
        agent._pending_batch = serialization.restore_batch(arrays, agent._learner.task)
        agent.num_timesteps = check_count("num_timesteps", header["num_timesteps"], minimum=0)
        agent.exploration_rate = float(header["exploration_rate"])
        for name, rng in agent._streams.items():
            rng.bit_generator.state = header["random"][name]
        return agent

    @contextmanager
    def _open_training(
        self, timesteps: int, restart: bool, callbacks: CallbackList, log_interval: int | None
    ) -> Iterator[TrainingLoop]:
        """Yield a loop for `timesteps` more samples, and flush the learner afterwards."""
        loop = self._create_loop(timesteps, restart, callbacks, log_interval)
        try:
            yield loop
            loop.collector.pause_episodes()
            assert self._adapter is not None
            self._adapter.record_resets()
        except BaseException:
            self._collector = None  # The env's state is unknown.
            raise
        finally:
            with defer_interrupts(), self._lock:
                self._is_learning = False
                self._learner.flush_updates()

    @hold_lock
    def _create_loop(
        self, timesteps: int, restart: bool, callbacks: CallbackList, log_interval: int | None
    ) -> TrainingLoop:
        if (adapter := self._adapter) is None:
            raise ValueError("this agent has no env to learn on: pass env to load, or call set_env")
        learner, collector = self._learner, self._collector
        if learner.is_generative and adapter.get_swept_model(learner.task) is not learner.mdp:
            learner.set_model(adapter.get_swept_model(learner.task))
        if self._pending_batch is not None:
            learner.learn_batch(self._pending_batch)
            self._pending_batch = None
        if (
            restart
            or collector is None
            or adapter.was_reset()
            or not collector.can_resume_episodes()
        ):
            collector = adapter.create_collector(learner, self._indexing, self._streams["samples"])
        if restart:
            self.num_timesteps = 0
        loop = TrainingLoop(
            self, collector, self.num_timesteps + timesteps, callbacks, log_interval, self._lock
        )
        if self._progress is not None and not restart:
            loop.progress.recent_episodes.extend(self._progress.recent_episodes)
        self._collector, self._progress, self._is_learning = collector, loop.progress, True
        self._last_dump_timestep = -1
        return loop

    def _get_pending_batch(self) -> TransitionBatch | None:
        """Return the transitions that await their update, as they do during a callback."""
        return self._collector.get_pending_batch() if self._collector else self._pending_batch

    def _export_arrays(self) -> Arrays:
        return serialization.export_learner(self._learner) | self._indexing.export_observations()

    def _present_table[Array: NDArray[Any]](self, table: Array) -> Array:
        return self._indexing.present_table(self._learner.task, table)

    def _resolve_limit(self, horizon: float | None) -> int | None:
        """Return the step limit that `horizon` stands for: by default the env's."""
        if horizon is not None:
            return resolve_horizon(horizon)
        declared_limit = self._step_limit
        limit = (
            self._learner.statistics.truncation_step if declared_limit is None else declared_limit
        )
        return limit or None

    def _encode_pair(self, observation: Any, action: Any, step: int) -> tuple[int, int | None]:
        state = self._indexing.find_state(self._learner.task, observation, step)
        return state, None if action is None else self._indexing.find_action(action)

    def _get_risk_readout(self, horizon: float | None = None) -> RiskReadout:
        is_swept = self._adapter is not None and self.sampling == "generative"
        model = self._adapter.mdp if self._adapter and is_swept else None
        return RiskReadout(self._learner, model, self._resolve_limit(horizon))

    @hold_lock
    def _get_risk_policy(
        self, objective: Objective | None, horizon: float | None = None
    ) -> RiskPolicy:
        self._check_categorical(TypeError)
        objective = check_objective(self.objective if objective is None else objective)
        if horizon is not None and isinstance(self._learner, RuleLearner):
            raise ValueError(f"pass horizon to {type(self).__name__}(), which does not plan")
        policy, indexing = self._get_risk_readout(horizon).get_policy(objective), self._indexing
        policy = policy.with_spaces(
            indexing.observations.find_batch, indexing.actions.decode_indices
        )
        policy.labels = self.labels or policy.labels
        return policy

    def _check_no_objective(self, error_class: type[Exception], missing: str) -> None:
        if self.objective is not None:
            raise error_class(
                f"with objective={self.objective} the actions depend on the return so far, so the "
                f"agent has no {missing}"
            )

    def _check_categorical(self, error_class: type[Exception]) -> None:
        if not self.is_categorical:
            raise error_class(
                f"{type(self).__name__} learns only the means, `q_values`: "
                "use a categorical agent for distributions"
            )

    def _get_warning(self) -> str | None:
        """Return what is wrong with the tables, if anything."""
        return None if self._learner.support is None else self._learner.support.warning

    @hold_lock
    def _emit_new_warning(self) -> None:
        if (message := self._get_warning()) and message != self._last_warning:
            self._last_warning = message
            warnings.warn(message, skip_file_prefixes=PACKAGE_PREFIXES)


def _spawn_streams(seed: int | None) -> dict[str, np.random.Generator]:
    generators = np.random.default_rng(seed).spawn(len(STREAM_NAMES))
    return dict(zip(STREAM_NAMES, generators, strict=True))
