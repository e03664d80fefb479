"""Any finite MDP as a Gymnasium environment."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded

from drl_envs.arrays import Bools, Floats
from drl_envs.checks import check_count, check_index
from drl_envs.mdp import FiniteMDP
from drl_envs.rendering import CellLayout, Frame
from drl_envs.toy_text import TransitionTableView
from drl_envs.wrappers import find_overridden_method, is_make_stack, iterate_layers

UNIFORM_BUFFER_SIZE = 128
_model_cache: WeakValueDictionary[ModelSpec, FiniteMDP] = WeakValueDictionary()


class ModelSpec(NamedTuple):
    """A model's builder and arguments. Envs with equal specs share a model and pickle the spec."""

    build: Callable[..., FiniteMDP]
    arguments: tuple[float, ...]

    def get_model(self) -> FiniteMDP:
        """Return the cached model, or build it if nothing references one."""
        if (mdp := _model_cache.get(self)) is None:
            mdp = _model_cache[self] = self.build(*self.arguments)
        return mdp


class FiniteMDPEnv(gym.Env[Any, Any]):
    """A Gymnasium env that samples its transitions from a `FiniteMDP`.

    Observation space
        ``Discrete(mdp.n_states)``: the state index.
    Action space
        ``Discrete(mdp.n_actions)``. `step` also accepts a masked action, and samples the outcomes
        that the model has for it.
    Rewards
        The reward of the sampled outcome.
    Initial state
        Sampled from ``mdp.initial_distribution``.
    Episode end
        Termination as the model specifies; truncation after `step_limit` steps.
    Info
        ``info["action_mask"]``, int8 of shape (A,), marks the allowed actions of the new state.

    Parameters
    ----------
    mdp : FiniteMDP
        The model.
    step_limit : int, optional
        The number of steps after which an episode is truncated. By default there is no limit.
    render_mode : {None, "ansi", "rgb_array"}, default None
        The format that `render` returns.

    Attributes
    ----------
    s : int or None
        The current state, under its toy-text name; None before the first `reset`.
    step_limit : int or None

    Raises
    ------
    TypeError, ValueError
        If `mdp` is not a `FiniteMDP`, or `step_limit` or `render_mode` is invalid.

    Notes
    -----
    A pickled or deep-copied env continues with the same trajectory as the original. The env
    buffers its random variates, so reseed it with ``reset(seed=...)`` or by assigning `np_random`,
    not by changing the state of that generator.

    Examples
    --------
    >>> mdp = FiniteMDP.from_outcomes([[[(1.0, 1, 5.0, False)]], [[(1.0, 1, 0.0, True)]]])
    >>> env = FiniteMDPEnv(mdp)
    >>> env.reset(seed=0)
    (0, {'action_mask': array([1], dtype=int8)})
    >>> env.step(0)[:4]
    (1, 5.0, False, False)
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        mdp: FiniteMDP | ModelSpec,
        *,
        step_limit: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(mdp, FiniteMDP | ModelSpec):
            raise TypeError(f"mdp must be a FiniteMDP, not {type(mdp).__name__}")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(
                f"render_mode must be 'ansi', 'rgb_array' or None, not {render_mode!r}"
            )
        self.render_mode = render_mode
        self.step_limit = None if step_limit is None else check_count("step_limit", step_limit)
        self._source = mdp
        self._mdp = mdp.get_model() if isinstance(mdp, ModelSpec) else mdp
        self.observation_space = gym.spaces.Discrete(self._mdp.n_states)
        self.action_space = gym.spaces.Discrete(self._mdp.n_actions)
        self.s: int | None = None
        self._steps = 0
        self._uniforms: list[float] = []

    @property
    def spec(self) -> EnvSpec | None:
        """The spec from `gym.make`, with `step_limit` as its ``max_episode_steps``.

        Wrappers such as `TimeAwareObservation` read the limit there.
        """
        spec: EnvSpec | None = vars(self).get("_spec")
        if spec is None or spec.max_episode_steps is not None:
            return spec
        return replace(spec, max_episode_steps=self.step_limit)

    @spec.setter
    def spec(self, value: EnvSpec | None) -> None:
        self._spec = value

    @property
    def mdp(self) -> FiniteMDP:
        """The model that `step` and `reset` sample from."""
        return self._mdp

    @property
    def P(self) -> TransitionTableView:
        """The toy-text view: ``P[s][a] = [(probability, next state, reward, terminated), ...]``."""
        return TransitionTableView(self._mdp)

    @property
    def initial_state_distrib(self) -> Floats:
        """The initial distribution, (S,), under its toy-text name."""
        return self._mdp.initial_distribution

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each action."""
        return tuple(map(str, self._mdp.action_labels))

    @property
    def np_random(self) -> np.random.Generator:
        """The random generator. Assigning one discards the buffered variates."""
        return super().np_random

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        self._np_random, self._np_random_seed, self._uniforms = value, -1, []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        """Start a new episode.

        Parameters
        ----------
        seed : int, optional
            A non-negative seed for the generator. By default the generator continues.
        options : dict, optional
            Ignored.

        Returns
        -------
        state : int
        info : dict
        """
        if seed is not None:
            super().reset(seed=check_count("seed", seed, minimum=0))
            self._uniforms = []
        states, sampler = self._mdp.initial_state_sampler
        self.s = state = int(states[sampler.draw_one(0, self._draw_uniform)])
        self._steps = 0
        return state, {"action_mask": self._int8_action_mask[state].copy()}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        """Sample one transition from the current state.

        Parameters
        ----------
        action : int
            A Python integer, NumPy integer or 0-d integer array in [0, A).

        Returns
        -------
        state : int
        reward : float
        terminated, truncated : bool
        info : dict

        Raises
        ------
        TypeError, ValueError
            If `action` is not an integer in range. The env is unchanged.
        gymnasium.error.ResetNeeded
            Before the first `reset`.
        """
        n_actions, draw_one, next_states, rewards, terminated = self._dynamics
        try:
            action_index = operator.index(action)
        except TypeError:
            action_index = -1
        if not 0 <= action_index < n_actions:
            action_index = check_index("action", action, n_actions)
        if self.s is None:
            raise ResetNeeded("call reset() before step()")
        outcome = draw_one(self.s * n_actions + action_index, self._draw_uniform)
        self.s = state = next_states[outcome]
        self._steps += 1
        truncated = self.step_limit is not None and self._steps >= self.step_limit
        info = {"action_mask": self._int8_action_mask[state].copy()}
        return state, rewards[outcome], terminated[outcome], truncated, info

    def action_masks(self) -> Bools:
        """Return the allowed actions, bools of shape (A,). sb3-contrib's MaskablePPO calls this."""
        allowed: Bools = self._mdp.action_mask[self._get_state("action_masks")].copy()
        return allowed

    def render(self) -> Any:
        """Return the frame of the current state, or None without a `render_mode`."""
        return None if self.render_mode is None else self.render_state(self._get_state("render"))

    def render_state(self, state: int) -> Frame:
        """Return the frame of any state.

        Parameters
        ----------
        state : int
            The state index.

        Returns
        -------
        str or ndarray of uint8, shape (height, width, 3)
            Text if `render_mode` is "ansi", and otherwise an RGB image.
        """
        state = check_index("state", state, self._mdp.n_states)
        if self.render_mode == "ansi":
            return f"{self.describe_state(state)}\n{self._layout.render_text(state)}"
        return self._layout.render_image(state)

    def describe_state(self, state: int) -> str:
        """Return the caption of a state in a text frame.

        Parameters
        ----------
        state : int
            The state index.
        """
        return f"{self._mdp.state_labels.format_label(state)} of {self._mdp.n_states}"

    def build_layout(self) -> CellLayout:
        """Return the arrangement of the states in a frame; by default, a square."""
        return CellLayout(self._mdp.n_states, n_columns=math.isqrt(self._mdp.n_states - 1) + 1)

    def _get_state(self, method: str) -> int:
        if self.s is None:
            raise ResetNeeded(f"call reset() before {method}()")
        return self.s

    def _draw_uniform(self) -> float:
        if not self._uniforms:
            self._uniforms = self.np_random.random(UNIFORM_BUFFER_SIZE)[::-1].tolist()
        return self._uniforms.pop()

    @cached_property
    def _dynamics(self) -> tuple[Any, ...]:
        # Indexing a memoryview yields Python scalars several times faster than indexing an array.
        mdp = self._mdp
        views = (mdp.next_states.data, mdp.rewards.data, mdp.terminated.data)
        return mdp.n_actions, mdp.sampler.draw_one, *views

    @cached_property
    def _int8_action_mask(self) -> Any:
        # Discrete.sample(mask=...) takes int8 only.
        return self._mdp.action_mask.view(np.int8)

    @cached_property
    def _layout(self) -> CellLayout:
        return self.build_layout()

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_mdp", "_dynamics", "_int8_action_mask", "_layout")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _uniforms=list(state["_uniforms"]))
        self._mdp = (
            self._source.get_model() if isinstance(self._source, ModelSpec) else self._source
        )


def resolve_step_limit(step_limit: int | str | None, n_states: int) -> Any:
    """Resolve ``"auto"`` to ten steps per state, and at least 100. Return other values as given."""
    return max(100, 10 * n_states) if step_limit == "auto" else step_limit


def has_model_dynamics(env: object) -> bool:
    """Return whether `env` is an unwrapped `FiniteMDPEnv` with the inherited `step` and `reset`."""
    return isinstance(env, FiniteMDPEnv) and find_overridden_method(env, FiniteMDPEnv) is None


def is_plain(env: object) -> bool:
    """Return whether `env` is an unmodified env of this package.

    Agents sample the model of such an env directly, without calling `step`.

    Parameters
    ----------
    env : object
        Any object.

    Returns
    -------
    bool
        True for a `FiniteMDPEnv` that does not override `step` or `reset`, either unwrapped or as
        `gym.make` returns it. False with any further wrapper, and for vector envs. One `TimeLimit`
        around a made env counts as plain, because ``gym.make(..., max_episode_steps=n)`` returns
        the same stack.

    Examples
    --------
    >>> env = gym.make("drl_envs:Inventory-v0")
    >>> is_plain(env)
    True
    >>> is_plain(gym.wrappers.TransformReward(env, abs))
    False
    """
    *wrappers, unwrapped = iterate_layers(env)
    if not has_model_dynamics(unwrapped):
        return False
    # Only `gym.make` sets the spec, so without one the wrappers are the caller's.
    return not wrappers or (unwrapped.spec is not None and is_make_stack(wrappers))
