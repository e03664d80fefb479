"""Known models and behaviour policies, from which logs are simulated and scored."""

from dataclasses import dataclass, replace
from functools import cached_property

import gymnasium as gym
import numpy as np
import pandas as pd

from benchmarks.accuracy.intervals import build_random_model
from drl_agents import estimate_mdp, evaluate, simulate_log, solve
from drl_agents.planning.values import compute_q_values
from drl_envs import FiniteMDP


@dataclass(frozen=True)
class LoggingScenario:
    """An MDP and a behaviour policy: ε-greedy around `base_actions` (default: the optimal ones).

    The log shows a state modulo `observed_count`, and omits the next state, if that count is given.
    With `max_watch`, each episode is censored after a uniform number of steps up to it.
    """

    mdp: FiniteMDP
    gamma: float
    epsilon: float
    base_actions: np.ndarray | None = None
    observed_count: int | None = None
    max_watch: int | None = None

    @cached_property
    def behaviour_policy(self) -> np.ndarray:
        """The action probabilities, (S, A), that generate the log."""
        base_actions = self._optimum.policy if self.base_actions is None else self.base_actions
        uniform = self.mdp.action_mask / self.mdp.action_mask.sum(axis=1, keepdims=True)
        one_hot = np.eye(self.mdp.n_actions)[base_actions]
        return (1 - self.epsilon) * one_hot + self.epsilon * uniform

    @cached_property
    def candidate_policy(self) -> np.ndarray:
        """The optimal policy, (S, A); if part of the state is hidden, one that prefers action 1."""
        if self.observed_count:
            return np.tile([0.25, 0.75], (self.mdp.n_states, 1))
        return self._optimum.policy_probabilities

    def get_candidate_actions(self, state: int) -> dict[int, float]:
        """Return `candidate_policy` in the form that `report` takes."""
        return dict(enumerate(self.candidate_policy[state]))

    def simulate(self, episodes: int, seed: int) -> pd.DataFrame:
        """Return a log of `episodes` episodes, which are truncated after 100 steps."""
        log = simulate_log(self.mdp, self.behaviour_policy, episodes, seed=seed)
        if self.max_watch:
            last_steps = np.random.default_rng([seed, 1]).integers(self.max_watch, size=episodes)
            is_censored = (log.step == last_steps[log.episode]) & ~log.terminated
            log = log.assign(truncated=is_censored)[log.step <= last_steps[log.episode]]
        if self.observed_count:
            log = log.assign(state=log.state % self.observed_count)
        return log.drop(columns="next_state") if self.observed_count or self.max_watch else log

    def fit_simulated_log(self, episodes: int, seed: int):
        """Return the `estimate_mdp` of a simulated log."""
        return estimate_mdp(self.simulate(episodes, seed), gamma=self.gamma)

    def build_deployed_policy(self, fit) -> np.ndarray:
        """Return the improved policy, (S, A), with the behaviour policy in unvisited states.

        If `fit.keeps_logged`, this is the true behaviour policy.
        """
        policy, rows = self.behaviour_policy.copy(), fit.policy_frame()
        if not fit.keeps_logged:
            copies = policy.reshape(-1, self.observed_count or len(policy), self.mdp.n_actions)
            copies[:, rows["state"]] = 0
            copies[:, rows["state"], rows["action"]] = 1
        return policy

    def compute_value(self, policy: np.ndarray) -> float:
        """Return the true expected return of the action probabilities `policy`, (S, A)."""
        q_values = compute_q_values(self.mdp, policy, self.gamma)
        return self.mdp.initial_distribution @ (policy * np.where(policy > 0, q_values, 0)).sum(1)

    def compute_statistics(self, policy: np.ndarray, alpha: float) -> np.ndarray:
        """Return the true mean, VaR and CVaR of `policy`."""
        exact = evaluate(self.mdp, policy, self.gamma).start
        return np.array([exact.mean(), exact.value_at_risk(alpha), exact.cvar(alpha)])

    def compute_gain(self, fit) -> float:
        """Return the true gain over the behaviour policy, as a fraction of the maximum gain."""
        gain = self.compute_value(self.build_deployed_policy(fit)) - self._behaviour_value
        return gain / (self._optimum.value - self._behaviour_value)

    @cached_property
    def _optimum(self):
        return solve(self.mdp, self.gamma)

    @cached_property
    def _behaviour_value(self) -> float:
        return self.compute_value(self.behaviour_policy)


def build_machine_repair() -> FiniteMDP:
    """Return a continuing MDP: wear lowers rewards and raises failure risk; repair resets it."""
    table = [
        [
            [
                (0.7 - 0.06 * wear, wear, 5.0 - wear, False),
                (0.29, min(wear + 1, 5), 5.0 - wear, False),
                (0.01 + 0.06 * wear, 0, -30.0, False),
            ],
            [(0.5, 0, -4.0, False), (0.5, 0, -8.0, False)],
        ]
        for wear in range(6)
    ]
    return FiniteMDP.from_outcomes(table)


def build_customers(sizes, effects, end_probability=0.4, length=None) -> FiniteMDP:
    """Return customers with three observed states, in layers that the log does not show.

    A layer is a kind of customer, whose size scales the rewards and for whom action 1 has its own
    effect. With a `length`, it is instead the step of an episode of exactly that length.
    """
    rng, layer_count = np.random.default_rng(0), length or len(sizes)
    transitions, table = rng.dirichlet([3, 3, 3], (3, 2)), []
    for layer, state in np.ndindex(layer_count, 3):
        kind, next_layer = (0, min(layer + 1, length - 1)) if length else (layer, layer)
        ends = (
            [(1, layer == length - 1)]
            if length
            else [(end_probability, True), (1 - end_probability, False)]
        )
        table.append(
            [
                [
                    (
                        share * probability / 3,
                        3 * next_layer + next_state,
                        sizes[kind] * (state + noise + action * effects[kind]),
                        terminated,
                    )
                    for next_state, probability in enumerate(transitions[state, action])
                    for noise in (-4, -2, 0)
                    for share, terminated in ends
                ]
                for action in (0, 1)
            ]
        )
    starts = np.zeros((layer_count, 3))
    starts[: 1 if length else None, 0] = 1
    return FiniteMDP.from_outcomes(table, initial_distribution=(starts / starts.sum()).ravel())


def build_problems() -> dict[str, LoggingScenario]:
    """Return the scenarios whose logs are Markov, by name."""
    cliff, lake, inventory, taxi = map(
        FiniteMDP.from_env,
        ("CliffWalkingSlippery-v1", "FrozenLake-v1", "drl_envs:Inventory-v0", "Taxi-v4"),
    )
    grid = FiniteMDP.from_env(gym.make("drl_envs:NoisyGrid-v0", size=5))
    return {
        "slippery cliff, ε = 0.1": LoggingScenario(cliff, 0.99, 0.1),
        "frozen lake, ε = 0.3": LoggingScenario(lake, 0.99, 0.3),
        "inventory, ε = 0.3": LoggingScenario(inventory, 1, 0.3),
        "machine repair, late repairs, ε = 0.2": LoggingScenario(
            build_machine_repair(), 0.95, 0.2, np.array([0, 0, 0, 0, 1, 1])
        ),
        "taxi, ε = 0.3": LoggingScenario(taxi, 0.99, 0.3),
        "inventory, at random": LoggingScenario(inventory, 1, 1),
        "inventory, orders of 1, ε = 0.3": LoggingScenario(
            inventory, 1, 0.3, inventory.action_mask[:, 1] * 1
        ),
        "frozen lake, at random": LoggingScenario(lake, 0.99, 1),
        "noisy grid, ε = 0.5": LoggingScenario(grid, 0.9, 0.5),
    }


def build_held_out_problems() -> dict[str, LoggingScenario]:
    """Return Markov scenarios that played no part in choosing the rule of improvement."""
    lake = FiniteMDP.from_env("FrozenLake8x8-v1")
    inventory = FiniteMDP.from_env(gym.make("drl_envs:Inventory-v0", periods=5, capacity=8))
    return {
        "random 15 × 3, ε = 0.4": LoggingScenario(build_random_model(7, 15, 3, False), 0.8, 0.4),
        "random 40 × 4, action 0, ε = 0.5": LoggingScenario(
            build_random_model(8, 40, 4, False), 0.8, 0.5, np.zeros(40, int)
        ),
        "random 20 × 4, all actions tied": LoggingScenario(
            build_random_model(9, 20, 4, True), 0.8, 1
        ),
        "8 × 8 lake, ε = 0.2": LoggingScenario(lake, 0.99, 0.2),
        "larger inventory, ε = 0.6": LoggingScenario(inventory, 1, 0.6),
    }


def build_irregular_problems() -> dict[str, LoggingScenario]:
    """Return scenarios with fixed lengths, hidden differences between subjects, or censoring."""

    def hide_layers(*arguments, **options) -> LoggingScenario:
        return LoggingScenario(build_customers(*arguments, **options), 1, 1, observed_count=3)

    sizes = hide_layers([1, 1, 1, 2, 2, 4, 12], [0.5] * 7)
    machine = LoggingScenario(build_machine_repair(), 0.95, 0.4, np.array([0, 0, 0, 0, 1, 1]))
    # The second kind has lower costs, and mostly gets action 1, which lowers every reward.
    confounded = replace(
        hide_layers([3, 1], [-0.25, -0.25]), epsilon=0.4, base_actions=np.arange(6) // 3
    )
    return {
        "12 steps each": hide_layers([1], [0.5], length=12),
        "hidden sizes": sizes,
        "hidden sizes, slight": hide_layers([1, 1.5], [0.5] * 2),
        "hidden responses": hide_layers([1, 1], [2, -2]),
        "confounded actions": confounded,
        "censored machines": replace(machine, max_watch=40),
        "censored, with terminations": replace(
            hide_layers([1], [0.5], 0.1), gamma=0.8, max_watch=8
        ),
        "censored, hidden sizes": replace(sizes, max_watch=6),
    }
