"""A statistical test that an env of an unknown class samples from its transition table `P`."""

import copy
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from drl_envs.model_arrays import ModelArrays
from drl_envs.toy_text import StateView, TableReader

RESET_COUNT = 200
STEPS_PER_PAIR, MIN_STEPS, MAX_STEPS = 20, 4_000, 40_000
MIN_EPISODE_STEPS = 200
# An env that matches P fails one frequency test with probability below exp(-threshold).
LOG_LIKELIHOOD_RATIO_THRESHOLD = 25

# (next state, reward, terminated)
type StepResult = tuple[int, float, bool]


def probe_model[ModelT: ModelArrays](env: Any, read_table: TableReader[ModelT]) -> ModelT:
    """Return the model in `env.P`, after testing resets and steps of a copy of `env` against it."""
    env_name = type(env).__name__
    for space in (env.observation_space, env.action_space):
        if not isinstance(space, gym.spaces.Discrete) or space.start != 0:
            raise ValueError(f"{env_name} must have Discrete spaces that start at 0, not {space}")
    try:
        env_copy = copy.deepcopy(env, {id(env.P): env.P})
    except Exception as error:
        raise ValueError(
            f"{env_name} cannot be copied to test its steps against its transition table P "
            f"({error}); FiniteMDP.from_outcomes reads P without this check"
        ) from error
    env_copy.render_mode = None

    with _seed_global_generators():
        env_copy.reset(seed=0)
        reset_counts = Counter(int(env_copy.reset()[0]) for _ in range(RESET_COUNT))
        mdp = read_table(env.P, _resolve_initial_distribution(env, reset_counts))
        if (mdp.n_states, mdp.n_actions) != (env.observation_space.n, env.action_space.n):
            raise ValueError(
                f"the transition table P of {env_name} has {mdp.n_states} states and "
                f"{mdp.n_actions} actions, but its spaces are {env.observation_space} and "
                f"{env.action_space}"
            )
        _check_reset_counts(env_name, mdp, reset_counts)
        for (state, action), counts in _count_step_results(env_copy, mdp).items():
            _check_step_counts(env_name, mdp, state, action, counts)
    return mdp


def _resolve_initial_distribution(env: Any, reset_counts: Counter[int]) -> Any:
    """Return `env.initial_state_distrib`, or else a point mass on the only observed state."""
    if hasattr(env, "initial_state_distrib"):
        return env.initial_state_distrib
    if len(reset_counts) > 1:
        raise ValueError(
            f"{type(env).__name__} has a random initial state but no initial_state_distrib; "
            "set that attribute, or call FiniteMDP.from_outcomes(P, initial_distribution)"
        )
    return np.arange(len(env.P)) == next(iter(reset_counts))


def _check_reset_counts(env_name: str, mdp: ModelArrays, reset_counts: Counter[int]) -> None:
    for state in reset_counts.keys() | set(np.flatnonzero(mdp.initial_distribution).tolist()):
        probability = mdp.initial_distribution[state] if 0 <= state < mdp.n_states else 0
        if _is_implausible(reset_counts[state], RESET_COUNT, probability):
            raise ValueError(
                f"{env_name} started in state {state} in {reset_counts[state]} of {RESET_COUNT} "
                f"resets, but its initial_state_distrib gives that probability {probability:g}"
            )


def _count_step_results(env: Any, mdp: ModelArrays) -> dict[tuple[int, int], Counter[StepResult]]:
    """Count the results of each (state, action), on a trajectory that prefers unvisited pairs."""
    counts: defaultdict[tuple[int, int], Counter[StepResult]] = defaultdict(Counter)
    # A pair's cost increases with each visit and with its successor's cost, so that the greedy
    # trajectory reaches distant states.
    costs = np.zeros((mdp.n_states, mdp.n_actions))
    rng = np.random.default_rng(0)
    state, episode_steps = int(env.reset()[0]), 0
    # Truncation lets the trajectory leave absorbing sets of states.
    step_limit = max(MIN_EPISODE_STEPS, 10 * mdp.n_states)
    for _ in range(min(max(STEPS_PER_PAIR * costs.size, MIN_STEPS), MAX_STEPS)):
        action = int((costs[state] + rng.random(mdp.n_actions)).argmin())
        next_state, reward, terminated, truncated, _ = env.step(action)
        counts[state, action][_to_step_result(next_state, reward, terminated)] += 1
        if not 0 <= next_state < mdp.n_states:
            break
        episode_steps += 1
        if terminated or truncated or episode_steps >= step_limit:
            next_state, episode_steps = env.reset()[0], 0
        costs[state, action] = 1 + max(costs[state, action], costs[next_state].min())
        state = int(next_state)
    return counts


def _check_step_counts(
    env_name: str, mdp: ModelArrays, state: int, action: int, counts: Counter[StepResult]
) -> None:
    probabilities: defaultdict[StepResult, float] = defaultdict(float)
    for probability, *outcome in StateView(mdp, state)[action]:
        probabilities[_to_step_result(*outcome)] += probability
    trial_count = counts.total()
    for result in [*counts, *probabilities]:
        if _is_implausible(counts[result], trial_count, probabilities[result]):
            next_state, reward, terminated = result
            raise ValueError(
                f"the steps of {env_name} differ from its transition table P: state {state}, "
                f"action {action} gave next state {next_state}, reward {reward:g} and "
                f"terminated={terminated} in {counts[result]} of {trial_count} trials, but P gives "
                f"that probability {probabilities[result]:g}"
            )


def _to_step_result(next_state: Any, reward: Any, terminated: Any) -> StepResult:
    """Convert to Python scalars. The reward is rounded to float32, which some envs return."""
    return int(next_state), float(np.float32(reward)), bool(terminated)


def _is_implausible(count: int, trial_count: int, probability: float) -> bool:
    """Apply Chernoff's bound: this deviation has probability at most exp(-trial_count * KL)."""
    if probability == 0:
        return count > 0
    terms = ((count, probability), (trial_count - count, max(1 - probability, 1e-12)))
    log_likelihood_ratio = sum(n * math.log(n / (trial_count * p)) for n, p in terms if n)
    return log_likelihood_ratio > LOG_LIKELIHOOD_RATIO_THRESHOLD


@contextmanager
def _seed_global_generators() -> Iterator[None]:
    """Seed the global generators, which some envs use, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
