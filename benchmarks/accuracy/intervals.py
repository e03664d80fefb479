"""Coverage and width of the 90% intervals for the policy that is optimal in an empirical model.

    python -m benchmarks.accuracy.intervals [SEED_COUNT]

The samples are sweeps, as `ModelBasedCategorical` draws them. An interval covers if it contains the
true statistic of the selected policy. Its width is divided by the calibrated one: the distance
between the 5% and 95% quantiles of the estimate's error.
"""

import sys
from collections.abc import Iterator
from functools import cache

import gymnasium as gym
import numpy as np

from drl_agents import evaluate, solve
from drl_agents.estimation.bootstrap import BootstrapConfig, bootstrap_counts
from drl_agents.estimation.empirical_model import CountedModel
from drl_agents.planning.backward_induction import solve_horizon
from drl_envs import FiniteMDP

SAMPLE_COUNTS = (20_000, 100_000, 1_000_000)
ALPHA = 0.05


def build_random_model(seed: int, n_states: int, n_actions: int, are_tied: bool) -> FiniteMDP:
    """Return a model with five outcomes per pair. If `are_tied`, a state's actions are equal."""
    rng = np.random.default_rng(seed)
    shape = n_states, 1 if are_tied else n_actions, 5
    outcomes = (
        rng.dirichlet(np.full(5, 2), shape[:2]),
        rng.integers(n_states, size=shape),
        rng.integers(-5, 6, shape),
        rng.random(shape) < 0.2,
    )
    columns = (np.broadcast_to(each, (n_states, n_actions, 5)).ravel() for each in outcomes)
    return FiniteMDP(n_states, n_actions, np.arange(n_states * n_actions).repeat(5), *columns)


def build_problems() -> dict[str, tuple[FiniteMDP, float, int | None]]:
    """Return each problem's model, discount and horizon."""
    grid = FiniteMDP.from_env(gym.make("drl_envs:NoisyGrid-v0", size=5))
    return {
        "inventory": (FiniteMDP.from_env("drl_envs:Inventory-v0"), 1, None),
        "random, 30 × 4": (build_random_model(0, 30, 4, False), 0.7, None),
        "random, 50 × 4, all actions tied": (build_random_model(1, 50, 4, True), 0.7, None),
        "random, 20 × 3, horizon 6": (build_random_model(2, 20, 3, False), 1, 6),
        "noisy grid": (grid, 0.9, None),
    }


def sample_empirical_model(mdp: FiniteMDP, sample_count: int, seed: int) -> CountedModel:
    """Return the counts of `sample_count` samples, shared equally among the allowed pairs."""
    rng, model = np.random.default_rng(seed), CountedModel(mdp.n_states, mdp.n_actions, exact=True)
    sweep_count = sample_count // np.count_nonzero(mdp.action_mask)
    counts = np.zeros(mdp.rewards.size)
    for pair in np.flatnonzero(mdp.action_mask):
        outcomes = slice(*mdp.offsets[pair : pair + 2])
        counts[outcomes] = rng.multinomial(sweep_count, mdp.probabilities[outcomes])
    pairs = np.arange(mdp.action_mask.size).repeat(np.diff(mdp.offsets))
    model.add(pairs, mdp.next_states, mdp.rewards, mdp.terminated, counts)
    model.starts += mdp.initial_distribution
    return model


def score_intervals(
    mdp: FiniteMDP, gamma: float, horizon: int | None, sample_count: int, seeds: range
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coverage and the relative width for the mean, VaR and CVaR."""

    @cache
    def compute_true_statistics(policy_bytes: bytes, shape: tuple[int, ...]) -> list[float]:
        exact = evaluate(mdp, np.frombuffer(policy_bytes).reshape(shape), gamma, horizon).start
        return [exact.mean(), exact.value_at_risk(ALPHA), exact.cvar(ALPHA)]

    rows = []
    for seed in seeds:
        model = sample_empirical_model(mdp, sample_count, seed)
        empirical = model.to_mdp(gamma=gamma)
        actions = (
            solve_horizon(empirical, gamma, horizon)[0] if horizon else solve(empirical).policy
        )
        policy = np.eye(mdp.n_actions)[actions]
        config = BootstrapConfig(ALPHA, replicates=199, seed=seed)
        intervals = bootstrap_counts(
            model, policy, horizon=horizon, is_selected=True, mdp=empirical, config=config
        )
        expected = compute_true_statistics(policy.tobytes(), policy.shape)
        rows.append(np.transpose(list(intervals.values())) - expected)
    errors, lows, highs = np.moveaxis(rows, 1, 0)
    calibrated_widths = np.ptp(np.quantile(errors, [0.05, 0.95], axis=0), axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        widths = (highs - lows).mean(axis=0) / calibrated_widths
    return ((lows <= 1e-9) & (highs >= -1e-9)).mean(axis=0), widths


def tabulate_intervals(seed_count: int) -> Iterator[str]:
    """Yield a Markdown table of the coverage, with the relative width in brackets."""
    yield "| model | samples | mean | VaR 5% | CVaR 5% |\n|---|---|---|---|---|"
    for name, problem in build_problems().items():
        for sample_count in SAMPLE_COUNTS:
            scores = score_intervals(*problem, sample_count, range(1000, 1000 + seed_count))
            cells = (
                f"{coverage:.0%}" + (f" ({width:.1f})" if np.isfinite(width) else "")
                for coverage, width in zip(*scores, strict=True)
            )
            yield f"| {name} | {sample_count:,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    for line in tabulate_intervals(int(sys.argv[1]) if sys.argv[1:] else 100):
        print(line, flush=True)
