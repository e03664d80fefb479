"""The selection bias of a policy that was chosen and evaluated on the same counts."""

import numpy as np
from scipy.sparse import csr_array
lazy from joblib import Parallel, delayed

from drl_agents.estimation.pair_variances import estimate_pair_variances
from drl_agents.estimation.sensitivity import PolicyModel, Sensitivities
from drl_envs.arrays import Floats, Ints

# The size of a perturbation, in standard errors. A smaller one has less bias and more variance.
PERTURBATION_SCALE = 0.5
# Where actions are exactly tied, the estimate is too small by this fraction of itself.
RELATIVE_ERROR = (1 + PERTURBATION_SCALE**2) ** 0.5 - 1
# There are fewer perturbations on a large model, where each one averages over many states.
MIN_PERTURBATIONS, MAX_PERTURBATIONS, MAX_OPERATIONS = 8, 128, 2**20
BATCH_SIZE = 8


def estimate_selection_bias(
    model: PolicyModel,
    scores: Floats,
    visits: Floats,
    sensitivities: Sensitivities,
    rng: np.random.Generator,
    *,
    layer_count: int = 1,
    n_jobs: int | None = None,
) -> Floats:
    """Estimate by how much selecting `model.policy` has raised each of k expectations.

    The selected actions tend to be those with favourable sampling errors. By Stein's lemma, the
    mean of such an error follows from the rate at which further noise τε, where ε is distributed as
    the errors are, replaces the action. Only one side of each tie is observed, so it counts twice:

        bias = -2 Σ_s E[replaced(s) · ε(s)] / τ.

    Parameters
    ----------
    model : PolicyModel
        The empirical model, with the selected deterministic policy.
    scores : ndarray, shape (S, A)
        The values by which actions were selected; -inf for an action that was not a candidate.
    visits : ndarray, shape (S, A)
        The number of samples of each pair.
    sensitivities : Sensitivities
        The derivatives of the k expectations.
    rng : numpy.random.Generator
        The source of the noise.
    layer_count : int, default 1
        The number of copies of the states in an unrolled `model`. They share their samples.
    n_jobs : int, optional
        The number of joblib workers. It does not affect the result.

    Returns
    -------
    ndarray, shape (k, S / layer_count)
        The bias that the selection in each state causes.
    """
    pairs, actions = model.pairs, model.policy.argmax(axis=1)[:, None]
    # The selected action has the highest score, even where a tie was broken against it.
    gaps = np.minimum(scores - np.take_along_axis(np.nan_to_num(scores), actions, axis=1), 0)
    np.put_along_axis(gaps, actions, 0, axis=1)
    if (np.isfinite(gaps).sum(axis=1) <= 1).all():
        return np.zeros((len(sensitivities.outcomes), 0))

    # Standard normal noise on the outcomes becomes the error of Q, and of each expectation.
    effects = model.centre_by_pair(np.vstack((model.td_errors, sensitivities.outcomes)))
    effects *= np.sqrt(pairs.probabilities / np.maximum(visits, 1).ravel()[pairs.sources])
    origins = np.arange(effects.shape[1]) % (effects.shape[1] // layer_count)
    matrices = [csr_array((each, origins, pairs.offsets)) for each in effects]
    count = np.clip(MAX_OPERATIONS // origins.size, MIN_PERTURBATIONS, MAX_PERTURBATIONS)
    residual_errors = estimate_pair_variances(pairs, model.td_errors, visits).residual_errors

    def perturb_batch(seed: int) -> Floats:
        batch_rng, shape = np.random.default_rng(seed), (*gaps.shape, BATCH_SIZE)
        noise = batch_rng.standard_normal((matrices[0].shape[1], BATCH_SIZE))
        own_errors, *errors = (np.asarray(matrix @ noise).reshape(shape) for matrix in matrices)
        residual_noise = batch_rng.standard_normal((len(gaps) // layer_count, *shape[1:]))
        residuals = residual_errors[..., None] * np.tile(residual_noise, (layer_count, 1, 1))
        other_errors = residuals + _propagate_errors(model, actions, own_errors + residuals)
        selected_errors = np.take_along_axis(np.array(errors), actions[None, ..., None], 2)[:, :, 0]
        rewards = sensitivities.rewards[..., None]
        selected_errors += rewards * np.take_along_axis(other_errors, actions[..., None], 1)[:, 0]
        terms = np.zeros_like(selected_errors)
        # An antithetic pair cancels exactly where both signs keep the action, or both replace it.
        for step in (PERTURBATION_SCALE, -PERTURBATION_SCALE):
            new_actions = (gaps[..., None] + step * (own_errors + other_errors)).argmax(axis=1)
            terms -= (new_actions != actions) * selected_errors / step
        return np.asarray(terms.reshape(len(terms), layer_count, -1, BATCH_SIZE).sum(1).mean(2))

    seeds = rng.integers(2**63, size=count // BATCH_SIZE)
    biases = Parallel(n_jobs, prefer="threads")(map(delayed(perturb_batch), seeds))
    return np.asarray(np.mean(biases, axis=0))


def _propagate_errors(model: PolicyModel, actions: Ints, errors: Floats) -> Floats:
    """Return the errors of Q, (S, A, n), that the `errors` of all later steps cause."""
    system = model.chain.get_linear_system()
    policy_errors = np.take_along_axis(errors, actions[..., None], axis=1)[:, 0]
    value_errors = np.column_stack([system.solve(column.copy()) for column in policy_errors.T])
    pairs = model.pairs
    transitions = csr_array(
        (pairs.probabilities * pairs.discounts, pairs.next_states, pairs.offsets),
        shape=(pairs.n_rows, len(errors)),
    )
    return np.asarray(transitions @ value_errors).reshape(errors.shape)
