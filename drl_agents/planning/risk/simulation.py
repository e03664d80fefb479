"""Sampled episodes of a policy that acts on its return so far."""

import math

import numpy as np

from drl_agents.numerics.progress import track_progress
from drl_agents.numerics.tolerances import TRUNCATION_TOLERANCE
from drl_agents.planning.risk.forward import check_pairs
from drl_agents.planning.risk.rules import DecisionRules
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints


def simulate_budgets(
    mdp: FiniteMDP,
    rules: DecisionRules,
    origins: Ints,
    episodes: int,
    gamma: float,
    horizon: int | None,
    terminal_values: Floats,
    rng: np.random.Generator,
) -> Floats:
    """Return the returns of a policy that acts on its return so far, at its own discount."""
    step_count = horizon or math.inf
    if gamma < 1:
        step_count = min(
            step_count, math.ceil(math.log(TRUNCATION_TOLERANCE, gamma)) if gamma else 1
        )
    states, live = mdp.sample_starts(rng, episodes), np.arange(episodes)
    origins, (returns, memories) = origins[states], np.zeros((2, episodes))
    for step in track_progress(range(int(step_count)), "monte_carlo"):
        actions = rules.get_actions(origins[live], step, states, memories[live])
        outcomes = mdp.sampler.draw(rng, check_pairs(mdp, states, actions))
        returns[live] += gamma**step * mdp.rewards[outcomes]
        memories[live] += rules.gamma**step * mdp.rewards[outcomes]
        is_live = ~mdp.terminated[outcomes]
        states, live = mdp.next_states[outcomes[is_live]], live[is_live]
        if not live.size:
            break
    returns[live] += gamma ** (horizon or 0) * terminal_values[states]
    return returns
