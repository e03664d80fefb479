"""Each head against its equations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

pytest.importorskip("sb3_contrib")

import torch

from drl_agents.core.projection import project
from drl_agents.deep.heads.base import build_midpoint_levels
from drl_agents.deep.heads.categorical import CategoricalHead
from drl_agents.deep.heads.implicit import FractionHead, ImplicitHead
from drl_agents.deep.heads.monotone import (
    NonCrossingHead,
    PiecewiseLinearHead,
    SplineHead,
    evaluate_rational_quadratic_spline,
)
from drl_agents.deep.losses import Particles, compute_quantile_loss, project_batch
from drl_agents.deep.ranges import ValueRange

MONOTONE_HEADS = [NonCrossingHead, PiecewiseLinearHead, SplineHead]
QUANTILE_HEADS = [ImplicitHead, FractionHead, *MONOTONE_HEADS]
seeds = st.integers(0, 2**31)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def randomise_weights(head, std):
    for weights in head.parameters():
        torch.nn.init.normal_(weights, std=std)
    return head.requires_grad_(False)


@given(seeds, st.integers(2, 60), st.sampled_from([0, 0.5, 0.99, 1]), st.integers(-3, 4))
def test_torch_projection_matches_core_projection(seed, n_atoms, gamma, exponent):
    rng, scale = np.random.default_rng(seed), 10.0**exponent
    atoms = np.linspace(-scale, 2 * scale, n_atoms)
    # Targets beyond both bounds, and targets exactly on atoms.
    rewards = np.r_[rng.normal(0, 2 * scale, 5), 0, atoms[1] - atoms[0], atoms[-1]]
    values = rewards[:, None] + gamma * atoms
    probabilities = rng.dirichlet(np.ones(n_atoms), len(values))
    actual = project_batch(*(torch.tensor(a).float() for a in (values, probabilities, atoms)))
    np.testing.assert_allclose(actual, project(values, probabilities, atoms), atol=2e-5)
    assert actual.min() >= 0


def test_projection_keeps_mass_on_last_atom():
    projected = project_batch(torch.ones(1, 1), torch.ones(1, 1), torch.linspace(0, 1, 50))
    np.testing.assert_allclose(projected[0], np.eye(50)[49], atol=1e-5)


@pytest.mark.parametrize("head_class", [CategoricalHead, *QUANTILE_HEADS])
def test_loss_needs_no_host_transfer(head_class):
    # Meta tensors hold no data: reading one, or mixing it with the host's, is an error.
    head = head_class(4, 3).to("meta")
    features = torch.zeros(5, 4, device="meta")
    actions = features[:, :1].long()
    values, probabilities = head.sample_distributions(features).gather_actions(actions)
    target = Particles(features[:, :1] + values, probabilities)
    assert head.compute_losses(features, actions, target).is_meta


@pytest.mark.parametrize(
    "bounds", [ValueRange(-1, 1.3), ValueRange(-4, 3), ValueRange(-1.01, 0.99)]
)
@pytest.mark.parametrize("repeat_count", [1, 10])
def test_moving_support_preserves_distributions(bounds, repeat_count):
    head = randomise_weights(CategoricalHead(8, 2, n_atoms=21), std=2)
    features = torch.randn(6, 8).repeat(repeat_count, 1)
    atoms, before = (tensor.numpy().copy() for tensor in head.compute_distributions(features))
    head.move_support(bounds, features)
    new_atoms, after = head.compute_distributions(features)
    np.testing.assert_allclose(new_atoms[[0, -1]], bounds, rtol=1e-6)
    np.testing.assert_allclose(after, project(atoms, before, new_atoms), atol=5e-3)


@pytest.mark.parametrize("head_class", MONOTONE_HEADS)
@given(seed=seeds, std=st.sampled_from([0.1, 1, 30]), n_quantiles=st.sampled_from([1, 7, 32]))
def test_quantiles_are_non_decreasing(head_class, seed, std, n_quantiles):
    torch.manual_seed(seed)
    head = randomise_weights(head_class(6, 3, n_quantiles=n_quantiles), std)
    quantiles = head(torch.randn(4, 6), torch.linspace(0, 1, 301).unsqueeze(0))
    tolerance = 3e-7 * quantiles.abs().amax(dim=2, keepdim=True)
    assert (quantiles.diff() >= -tolerance).all()


def test_spline_interpolates_knot_values_and_slopes():
    x, y, slopes = torch.tensor(
        [[0, 0.2, 0.7, 1], [0, 0.6, 0.65, 1], [0.5, 3, 0.1, 2]], dtype=torch.float64
    )
    np.testing.assert_allclose(evaluate_rational_quadratic_spline(x, x, y, slopes), y, atol=1e-12)
    for step, knots in ((1e-7, slice(0, 3)), (-1e-7, slice(1, 4))):
        difference = evaluate_rational_quadratic_spline(x[knots] + step, x, y, slopes) - y[knots]
        np.testing.assert_allclose(difference / step, slopes[knots], rtol=1e-4)


def test_piecewise_linear_head_interpolates_between_knots():
    head = randomise_weights(PiecewiseLinearHead(4, 1, n_quantiles=4), std=0.3)
    features, knots, levels = torch.randn(1, 4), [0.001, 0.25, 0.5, 0.75, 0.999], torch.rand(1, 50)
    heights = head(features, torch.tensor([knots]))[0, 0]
    expected = np.interp(levels[0], knots, heights)
    np.testing.assert_allclose(head(features, levels)[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("kappa", [0, 0.3, 1])
@given(seed=seeds, is_weighted=st.booleans(), offset=st.sampled_from([0, 1e4]))
def test_quantile_loss_and_gradient_match_huber_formula(kappa, seed, is_weighted, offset):
    torch.manual_seed(seed)
    quantiles = (torch.randn(2, 3).double() + offset).requires_grad_()
    levels, targets = torch.rand(2, 3).double(), torch.randn(2, 5).round().double() + offset
    weights = (torch.randn(2, 5).double() * is_weighted).softmax(dim=1)
    expected, slopes = np.zeros(2), np.zeros((2, 3))
    for row, i, j in np.ndindex(2, 3, 5):
        error = (targets[row, j] - quantiles[row, i]).item()
        huber = abs(error) - kappa / 2 if abs(error) > kappa else error**2 / (2 * kappa)
        weight = abs(float(levels[row, i]) - (error < 0)) * float(weights[row, j])
        expected[row] += weight * huber
        slopes[row, i] -= weight * error / max(abs(error), kappa)
    losses = compute_quantile_loss(
        quantiles, levels, targets, kappa, weights if is_weighted else None
    )
    losses.sum().backward()
    np.testing.assert_allclose(losses.detach(), expected, rtol=1e-5)
    np.testing.assert_allclose(quantiles.grad, slopes, atol=1e-6)


@pytest.mark.parametrize("head_class", QUANTILE_HEADS)
def test_targets_are_unbiased_samples_of_distribution(head_class):
    head = randomise_weights(head_class(4, 3, n_quantiles=8), std=0.3)
    if head_class is FractionHead:
        head.proposal.bias.normal_(std=1 / head.fraction_rate)
    features = torch.randn(1, 4)
    expected = head.compute_distributions(features)
    means = torch.stack([head.sample_distributions(features).compute_mean() for _ in range(300)])
    errors = means.mean(dim=0) - expected.compute_mean()
    assert (errors.abs() <= 0.03 * expected.values.std(dim=2)).all()


def test_fraction_gradient_matches_wasserstein_gradient():
    class GaussianHead(FractionHead):
        def forward(self, features, levels):
            return torch.special.ndtri(levels).unsqueeze(1)

    def compute_distance(logits):
        edges = np.r_[0, np.cumsum(np.exp(logits))] / np.exp(logits).sum()
        midpoint_quantiles = norm.ppf((edges[:-1] + edges[1:]) / 2)
        # ∫ |F⁻¹(τ) - F⁻¹(τ̂)| dτ over each step, in closed form.
        density = norm.pdf(norm.ppf(edges.clip(0, 1)))
        return (2 * norm.pdf(midpoint_quantiles) - density[:-1] - density[1:]).sum()

    head, logits = GaussianHead(1, 1, n_quantiles=4, fraction_rate=1), np.array([0.3, -1, 0.5, 0])
    head.proposal.bias.data = torch.tensor(logits).float()
    actions, target = torch.zeros(1, 1).long(), Particles(build_midpoint_levels(4, "cpu"))
    head.compute_losses(torch.zeros(1, 1), actions, target).backward()
    slopes = [
        (compute_distance(logits + step) - compute_distance(logits - step)) / 2e-4
        for step in np.eye(4) / 1e4
    ]
    np.testing.assert_allclose(head.proposal.bias.grad, slopes, atol=1e-5)
