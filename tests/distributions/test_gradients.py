"""The methods of a mixture that a network's loss uses: `compute_kl_bound`, `detach` and `rsample`."""

import pytest
import torch
from torch.distributions import Independent, Laplace, Normal, kl_divergence

from pyroem import Background, SphericalMixture, SphericalNormal


def make_prior(device="cpu"):
    logits, means, variances = (
        t.to(device).requires_grad_() for t in (torch.randn(3), torch.randn(3, 4), torch.rand(3))
    )
    return SphericalMixture(None, means, variances + 0.5, Background(0.1, [0.0] * 4, 30.0), logits=logits), means


@pytest.mark.parametrize("wrap", [lambda normal: normal, lambda normal: Independent(normal, 1)])
def test_kl_bound_matches_its_formula_and_exceeds_a_monte_carlo_estimate(wrap, device):
    prior, means = make_prior(device)
    loc, scale = torch.randn(2, 5, 4).to(device).requires_grad_(), (0.2 + torch.rand(2, 5, 4)).to(device)
    actual = prior.compute_kl_bound(wrap(Normal(loc, scale)))
    weights, component_means, variances = prior.components
    components = Normal(component_means, variances.sqrt()[:, None])
    divergences = kl_divergence(Normal(loc[..., None, :], scale[..., None, :]), components).sum(-1)
    expected = -(weights.float().log() - divergences).logsumexp(-1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [loc, means], retain_graph=True) for y in (actual, expected))
    )
    samples = Normal(loc, scale).sample((2000,))
    estimate = (Normal(loc, scale).log_prob(samples).sum(-1) - prior.log_prob(samples)).mean(0)
    assert (actual - estimate).min() > 0, (actual, estimate)


def test_kl_bound_is_exact_for_a_batch_of_single_components():
    means, variances, posterior = torch.randn(6, 4), 0.5 + torch.rand(6), SphericalNormal(torch.randn(5, 1, 4), 0.3)
    actual = SphericalMixture([1.0], means[:, None], variances[:, None]).compute_kl_bound(posterior)
    torch.testing.assert_close(actual, kl_divergence(posterior, SphericalNormal(means, variances)))


@pytest.mark.parametrize(
    ("posterior", "message"),
    [
        (Laplace(torch.zeros(4), 1), "posterior must be a SphericalNormal"),
        (Normal(torch.zeros(3), 1), r"\(\*batch, 4\)"),
    ],
)
def test_kl_bound_rejects_other_posteriors(posterior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_prior()[0].compute_kl_bound(posterior)


def test_detach_keeps_the_density_and_drops_the_graph():
    prior, x = make_prior()[0].expand((7,)), torch.randn(7, 4)
    actual = prior.detach().log_prob(x)
    torch.testing.assert_close(actual, prior.log_prob(x))
    assert (actual.requires_grad, prior.log_prob(x).requires_grad) == (False, True)


def test_rsample_explains_the_alternatives():
    with pytest.raises(NotImplementedError, match=r"discrete.*compute_kl_bound"):
        make_prior()[0].rsample()
