"""Seeded models with independently known return distributions, and the check of their bounds."""

import math
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy import stats

from drl_agents import ReturnDistribution, evaluate
from drl_agents.planning.evaluation import enumeration, fourier
from drl_envs import FiniteMDP
from tests import brute_force
from tests.models import build_random_mdp, build_random_policy, build_single_state_mdp

LEVELS = (1e-6, 0.001, 0.01, 0.05, 0.25, 0.5, 0.9, 0.999, 1)


class Case(NamedTuple):
    """A computed distribution, and a reference whose returns are within `tolerance` of the true."""

    actual: ReturnDistribution
    expected: ReturnDistribution
    tolerance: float


@contextmanager
def force_fourier_method(step_count=0, use_sweep=False):
    """Enumerate only `step_count` steps, and select the sweep wherever it applies, or nowhere."""
    with (
        mock.patch.object(enumeration, "MAX_STEPS", step_count),
        mock.patch.object(fourier, "FORWARD_STEPS", 10**4 if use_sweep else -math.inf),
    ):
        yield


def assert_certified(actual, expected, tolerance=0):
    tolerance += 1e-13 * np.abs(expected.atoms).max()
    assert abs(actual.mean() - expected.mean()) <= tolerance + 1e-10 * expected.std()
    assert abs(actual.std() - expected.std()) <= tolerance + 1e-10 * expected.std()
    # Rounding a mass by 1e-16 changes the reference's distance by 1e-8 of its range.
    rounding = 1e-7 * np.ptp(expected.atoms)
    assert (
        brute_force.compute_wasserstein_2(actual, expected) <= actual.error + tolerance + rounding
    )
    for alpha in LEVELS:
        for (low, high), value in (
            (actual.cvar_bounds(alpha), expected.cvar(alpha)),
            (actual.cvar_bounds(alpha, "upper"), expected.cvar(alpha, "upper")),
            (actual.value_at_risk_bounds(alpha), expected.value_at_risk(alpha)),
        ):
            assert low - tolerance <= value <= high + tolerance, (alpha, low, value, high)


def build_enumerated_case(seed):
    """Return a random model's distribution from its start, a state or a pair, and brute force's.

    Models have rare losses, large offsets, integer rewards, early termination or policies that
    depend on the step, at random. Without a horizon the discount is small, or the model acyclic.
    """
    rng = np.random.default_rng(seed)
    gamma = rng.choice([0, 0.1, 0.3, 0.5, 0.9, 0.99, 1, 1])
    kind = rng.choice(["horizon", "acyclic", "steps", "endless" if gamma < 0.4 else "horizon"])
    mdp = build_random_mdp(
        seed,
        n_states=5,
        n_outcomes=2,
        termination_probability=rng.choice([0, 0.2]),
        integer=rng.random() < 0.3,
        acyclic=kind == "acyclic",
        random_start=True,
    )
    mdp = _perturb_rewards(mdp, rng)
    horizon, tolerance = 5, 0
    policy = build_random_policy(seed, mdp)
    if kind == "steps":
        policy = np.array([build_random_policy([seed, step], mdp) for step in range(horizon)])
        policy[1::2] = np.eye(2)[policy[1::2].argmax(axis=2)]
    if kind == "endless":
        horizon, policy = 9, np.eye(2)[policy.argmax(axis=1)]
        tolerance = gamma**horizon * np.abs(mdp.rewards).max() / (1 - gamma)
    states, pairs = brute_force.enumerate_returns(mdp, policy, gamma, horizon)
    start = brute_force.mix_distributions(zip(mdp.initial_distribution, states, strict=True))
    query, enumerated = [((), start), ((1,), states[1]), ((0, 1), pairs[0, 1])][rng.integers(3)]
    expected = ReturnDistribution(list(enumerated), list(enumerated.values()))
    start_std = ReturnDistribution(list(start), list(start.values())).std()
    tol = rng.choice([None, None, 0.05 * max(start_std, expected.std()) + 1e-3])
    with force_fourier_method(rng.choice([0, 0, 1, 2, 100]), seed % 2):
        result = evaluate(mdp, policy, gamma, horizon if kind == "horizon" else None, tol)
        actual = result.distribution(*query) if query else result.start
    return Case(actual, expected, tolerance)


def build_closed_form_case(seed):
    """Return the distribution of a long episode in one state, and its closed form.

    The episode has a geometric length and may end with a rare loss, or it has a binomial return.
    """
    rng = np.random.default_rng(seed)
    reward, horizon = rng.choice([1, -0.3, math.pi, 1e4 + math.e]), math.inf
    if rng.random() < 0.25:
        gamma, horizon, p = 1, int(rng.integers(20, 200)), rng.choice([0.5, 0.1, 1e-4])
        step = rng.choice([1, math.sqrt(2), -1e5])
        mdp = build_single_state_mdp((1 - p, reward, False), (p, reward + step, False))
        counts = np.arange(horizon + 1)
        atoms, masses = horizon * reward + step * counts, stats.binom.pmf(counts, horizon, p)
    else:
        gamma, q = rng.choice([0.5, 0.9, 0.99, 0.9999, 1, 1]), rng.choice([0.3, 0.1, 0.012])
        p, loss = rng.choice([0, 1e-9, 1e-6, 1e-3]), -rng.choice([1e3, 1e6])
        mdp = build_single_state_mdp((1 - p - q, reward, False), (q, 0, True), (p, loss, True))
        discounts = gamma ** np.arange(int(80 / q))
        totals = reward * (discounts.cumsum() - discounts)
        survival = (1 - p - q) ** np.arange(discounts.size)
        atoms, masses = np.append(totals, totals + loss * discounts), np.outer([q, p], survival)
    with force_fourier_method(rng.choice([0, 0, 3]), seed % 2):
        actual = evaluate(mdp, [0], gamma, horizon).start
    is_possible = masses.ravel() > 0
    return Case(actual, ReturnDistribution(atoms[is_possible], masses.ravel()[is_possible]), 0)


def _perturb_rewards(mdp, rng):
    rewards = rng.choice([1, 1, 1e-6, 1e6]) * (mdp.rewards + rng.choice([0, 0, 1e3, 1e6]))
    probabilities = mdp.probabilities.copy()
    if rng.random() < 0.4:
        first_outcomes = mdp.offsets[rng.choice(mdp.offsets.size - 1, 3, replace=False)]
        probabilities[first_outcomes] = p = 10.0 ** -rng.integers(2, 10)
        probabilities[first_outcomes + 1] = 1 - p
        rewards[first_outcomes] -= np.ptp(rewards).round(7) * rng.choice([1e2, 1e5])
    return FiniteMDP(
        mdp.n_states,
        mdp.n_actions,
        np.arange(mdp.offsets.size - 1).repeat(2),
        probabilities,
        mdp.next_states,
        rewards,
        mdp.terminated,
        initial_distribution=mdp.initial_distribution,
    )
