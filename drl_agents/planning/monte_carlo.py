"""Monte Carlo simulation of returns: an independent check of the exact methods."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.numerics.graphs import find_ancestors
from drl_agents.numerics.progress import ProgressCallback, show_progress
from drl_agents.numerics.tolerances import TRUNCATION_TOLERANCE
from drl_agents.planning.chain import Chain, restrict_to_finite_returns
from drl_agents.planning.evaluation.budgets import get_budget_rules
from drl_agents.planning.models import (
    Model,
    encode_terminal_values,
    format_setting,
    resolve_setting,
    resolve_terminal_values,
)
from drl_agents.planning.policy_chains import PolicyChains
from drl_agents.planning.policy_labels import encode_policy
from drl_agents.planning.risk.simulation import simulate_budgets
from drl_envs.arrays import Bools, Floats, Ints, Seed
from drl_envs.checks import check_array_size, check_count
from drl_envs.sampling import AliasTable

BATCH_SIZE = 2**15
MAX_TOTAL_STEPS = 2**35
# NumPy's overhead per vectorised step costs as much as this many additional episodes.
OVERHEAD_EPISODES = 2**10


class SimulatedDistribution(ReturnDistribution):
    """The empirical distribution of simulated returns, with their `gamma` and `horizon`."""

    def __init__(
        self, atoms: ArrayLike, probabilities: ArrayLike, gamma: float, horizon: int | None
    ) -> None:
        super().__init__(atoms, probabilities)
        self.gamma, self.horizon = gamma, horizon

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, {format_setting(self.gamma, self.horizon)})"


def monte_carlo(
    mdp: Model,
    policy: Any,
    episodes: int,
    gamma: float | None = None,
    seed: Seed = None,
    *,
    horizon: float | None = None,
    terminal_values: ArrayLike | None = None,
) -> SimulatedDistribution:
    """Estimate a policy's return distribution by simulating episodes.

    With ``gamma < 1``, episodes are truncated once the remaining rewards can add at most 1e-9 of
    the largest return.

    Parameters
    ----------
    mdp : FiniteMDP, gymnasium.Env or str
        The model, an env that exposes one, or that env's id.
    policy : dict, callable, DataFrame, array_like or object
        In labels: a dict, a function of the state, or a DataFrame as `to_frame` returns it. By
        index: actions (S,), probabilities (S, A) or by step (H, S, A), or an object with
        `policy_probabilities` or `predict`. Or a result of `solve`.
    episodes : int
        The number of episodes, each from the initial distribution.
    gamma : float, optional
        The discount, in [0, 1]. Defaults to the model's, else the policy's, else 1 if `horizon` is
        given and finite, else 0.99. A `RiskPolicy`'s discount takes precedence over the model's.
    seed : int or numpy.random.Generator, optional
        The source of randomness. By default, results differ between calls.
    horizon : int or math.inf, optional
        The maximum number of steps per episode. Defaults to the env's step limit, which
        ``math.inf`` ignores; a `FiniteMDP` has none. It is at most the policy's own `horizon`.
    terminal_values : array_like of shape (S,), or dict by label, optional
        The value of each state for an episode that reaches the horizon. Defaults to the policy's,
        else 0.

    Returns
    -------
    ReturnDistribution
        The empirical distribution of the simulated returns, with the attributes `gamma` and
        `horizon`.

    Raises
    ------
    NoFiniteReturn
        If ``gamma=1``, there is no `horizon`, and the return is not finite.
    ValueError
        If an argument is invalid, or the expected total number of steps exceeds 2³⁵.
    TypeError
        If an argument has an unsupported type.

    Examples
    --------
    >>> from drl_envs import FiniteMDP
    >>> coin = FiniteMDP.from_outcomes([[[(0.5, 0, 0.0, True), (0.5, 0, 1.0, True)]]])
    >>> returns = monte_carlo(coin, [0], episodes=10_000, seed=0)
    >>> returns.atoms.tolist(), round(returns.mean(), 1)
    ([0.0, 1.0], 0.5)
    """
    model, gamma, horizon = resolve_setting(mdp, gamma, horizon, policy)
    policy = encode_policy(policy, model, gamma)
    terminal_values = encode_terminal_values(terminal_values, model)
    episodes, rng = check_count("episodes", episodes), np.random.default_rng(seed)
    check_array_size("episodes", episodes)
    if (rules := get_budget_rules(policy, model)) and (horizon or gamma < 1):
        final_values = resolve_terminal_values(terminal_values, model.n_states, horizon, policy)
        samples = simulate_budgets(model, *rules, episodes, gamma, horizon, final_values, rng)
        values, counts = np.unique(samples, return_counts=True)
        return SimulatedDistribution(values, counts / episodes, gamma, horizon)
    chains = PolicyChains(model, policy, gamma, horizon)
    horizon, n_states = chains.horizon, chains.mdp.n_states
    final_values = resolve_terminal_values(terminal_values, n_states, horizon, policy)
    starts = np.isin(np.arange(n_states), chains.entry_states[model.initial_distribution > 0])
    chain = chains.union_chain
    if horizon is None:
        chain, _ = restrict_to_finite_returns(chain, starts)
    has_reward = chain.has_any_outcome(chain.rewards != 0) | (final_values != 0)
    chain = chain.terminate_states(~find_ancestors(chain.graph, has_reward))
    _check_step_count(chain, starts, episodes, horizon)

    if chains.is_stationary:
        sampler = AliasTable(chain.offsets, chain.probabilities)
    else:
        chain, sampler = Chain.from_pairs(chains.mdp, gamma), chains.mdp.sampler

    def draw_outcomes(states: Ints, step: int) -> Ints:
        if not chains.is_stationary:
            states = states * chains.mdp.n_actions + chains.sample_actions(states, step, rng)
        return sampler.draw(rng, states)

    returns = []
    with show_progress("monte_carlo", episodes, "episode") as advance:
        for remaining in range(episodes, 0, -BATCH_SIZE):
            states = chains.entry_states[model.sample_starts(rng, min(BATCH_SIZE, remaining))]
            returns.append(
                _simulate_returns(chain, draw_outcomes, states, horizon, final_values, advance)
            )
    values, counts = np.unique(np.concatenate(returns), return_counts=True)
    return SimulatedDistribution(values, counts / episodes, gamma, horizon)


def _check_step_count(chain: Chain, starts: Bools, episodes: int, horizon: int | None) -> None:
    effective_horizon = (
        -math.log(TRUNCATION_TOLERANCE) / (1 - chain.gamma) if chain.gamma < 1 else math.inf
    )
    max_length = min(horizon or math.inf, effective_horizon)
    if max_length * (episodes + OVERHEAD_EPISODES) > MAX_TOTAL_STEPS:
        mean_length = chain.compute_mean_lengths(1 - 1 / max_length)[starts].max()
        step_count = mean_length * (episodes + OVERHEAD_EPISODES)
        if not step_count <= MAX_TOTAL_STEPS:
            raise ValueError(
                f"episodes={episodes} with a mean length of {mean_length:,.0f} steps needs "
                f"{step_count / MAX_TOTAL_STEPS:,.1f} times the limit on simulated steps; "
                "reduce episodes, gamma or horizon"
            )


def _simulate_returns(
    chain: Chain,
    draw_outcomes: Callable[[Ints, int], Ints],
    states: Ints,
    horizon: int | None,
    terminal_values: Floats,
    advance: ProgressCallback,
) -> Floats:
    """Return the return of one episode from each of `states`, in order of termination."""
    return_bound = np.abs(chain.rewards).max() / (1 - chain.gamma) if chain.gamma < 1 else math.inf
    return_bound += np.abs(terminal_values).max()
    next_states = np.where(chain.terminated, -1, chain.next_states).astype(np.intp)
    final_returns, partial_returns, step = [], np.zeros(states.size), 0
    while states.size and step != horizon:
        outcomes, live_count = draw_outcomes(states, step), states.size
        partial_returns += chain.gamma**step * chain.rewards.take(outcomes)
        states, step = next_states.take(outcomes), step + 1
        if (terminated := states < 0).any():
            final_returns.append(partial_returns[terminated])
            states, partial_returns = states[~terminated], partial_returns[~terminated]
        advance(live_count - states.size)
        if step % 64 == 0:
            tolerance = TRUNCATION_TOLERANCE * np.abs(partial_returns).max(initial=0)
            if chain.gamma**step * return_bound <= tolerance:
                break
    if step == horizon:
        partial_returns += chain.gamma**step * terminal_values[states]
    advance(states.size)
    return np.concatenate([*final_returns, partial_returns])
