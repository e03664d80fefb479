"""Models for the risk benchmarks and tests: inventories, a machine, and a reader of public ones."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import poisson

from drl_agents import ReturnDistribution, RiskPolicy
from drl_envs import FiniteMDP

WEEKS, MONTHS = 52, 24


def build_weekly_inventory(is_delayed: bool = False) -> FiniteMDP:
    """Return an inventory of 0 to 100 units, with orders of 0, 10, ..., 60 and Poisson(20) demand.

    An order costs 50 and 2 a unit, a unit left 1, and a unit short 10. A delayed order arrives a
    week later, and is part of the state.
    """
    pending, stock, order, demand = np.indices((7 if is_delayed else 1, 101, 7, 46)).reshape(4, -1)
    available = np.minimum(stock + 10 * (pending if is_delayed else order), 100)
    left, short = (available - demand).clip(0), (demand - available).clip(0)
    return FiniteMDP(
        pending.max() * 101 + 101,
        7,
        (pending * 101 + stock) * 7 + order,
        poisson.pmf(demand, 20) / poisson.cdf(45, 20),
        is_delayed * order * 101 + left,
        -(50 * (order > 0) + 20 * order + left + 10 * short),
        np.zeros(left.size, dtype=bool),
        gamma=1,
    )


def build_machine() -> FiniteMDP:
    """Return a machine that is new, good, worn or bad, and can be run, repaired or replaced."""
    outcomes = []
    for state, (failure, cost) in enumerate([(0.002, 20), (0.01, 40), (0.04, 90), (0.15, 160)]):
        run = [
            (failure, 0, -3000, False),
            (0.75 * (1 - failure), state, -cost, False),
            (0.25 * (1 - failure), min(state + 1, 3), -cost, False),
        ]
        repair = [(0.8, max(state - 1, 0), -250, False), (0.2, state, -400, False)]
        outcomes.append([run, repair, [(1, 0, -900, False)]])
    return FiniteMDP.from_outcomes(outcomes, gamma=1)


def build_safe_or_risky(n_states: int, gamma: float = 0.99) -> FiniteMDP:
    """Return a random graph on which action 0 pays 1, and action 1 pays 1.02 ± 3."""
    rng = np.random.default_rng(0)
    states, kinds, successors = np.indices((n_states, 3, 10)).reshape(3, -1)
    actions = np.minimum(kinds, 1)
    return FiniteMDP(
        n_states,
        2,
        2 * states + actions,
        0.1 / (1 + actions),
        rng.integers(n_states, size=(n_states, 2, 10))[states, actions, successors],
        np.array([1, -1.98, 4.02])[kinds],
        np.zeros(states.size, dtype=bool),
        gamma=gamma,
    )


def read_public_models(directory: Path) -> Iterator[tuple[str, FiniteMDP]]:
    """Yield the models of github.com/MonkieDein/DRA-Q-LA, from its ``experiment/domain``."""
    for name, start, gamma in pd.read_csv(directory / "domains_info.csv").itertuples(index=False):
        table = pd.read_csv(directory / name)
        states, actions = table["idstatefrom"] - 1, table["idaction"] - 1
        mask = np.zeros((states.max() + 1, actions.max() + 1), dtype=bool)
        mask[states, actions] = True
        mdp = FiniteMDP(
            *mask.shape,
            states * mask.shape[1] + actions,
            table["probability"],
            table["idstateto"] - 1,
            table["reward"],
            np.zeros(len(table), dtype=bool),
            initial_distribution=np.arange(len(mask)) == start - 1,
            action_mask=mask,
            gamma=gamma,
        )
        yield Path(name).stem, mdp


def simulate_returns(
    mdp: FiniteMDP, policy: RiskPolicy, episode_count: int, step_count: int
) -> ReturnDistribution:
    """Run a policy through `predict` alone, as a check that shares no code with its planner."""
    rng, memory, rewards = np.random.default_rng(0), None, None
    states = mdp.sample_starts(rng, episode_count)
    totals, weights = np.zeros(episode_count), np.ones(episode_count)
    for _ in range(step_count):
        actions, memory = policy.predict(states, memory, reward=rewards)
        outcomes = mdp.sample_outcomes(rng, states * mdp.n_actions + actions)[0]
        states, rewards = mdp.next_states[outcomes], mdp.rewards[outcomes]
        totals += weights * rewards
        if not (weights := weights * policy.gamma * ~mdp.terminated[outcomes]).any():
            break
    return ReturnDistribution(totals, np.full(episode_count, 1 / episode_count))
