import pickle

import numpy as np
import pyro
import pytest
import torch
from scipy import stats
from torch import distributions as td

from pyroem import SphericalMixture, SphericalNormal
from tests import helpers


def draw_parameters(batch_shape=(), component_count=3, dims=2, **options):
    """Return random weights, means and variances. `options` are the dtype and the device."""
    options.setdefault("dtype", torch.float64)
    logits = torch.randn(*batch_shape, component_count, **options)
    means = 2 * torch.randn(*batch_shape, component_count, dims, **options)
    return logits.softmax(-1), means, torch.rand(*batch_shape, component_count, **options) + 0.5


def make_reference_mixture(weights, means, variances):
    normal = td.Independent(td.Normal(means, variances.sqrt().unsqueeze(-1)), 1)
    return td.MixtureSameFamily(td.Categorical(weights), normal)


@pytest.mark.parametrize(
    ("batch_shape", "value_shape"),
    [
        ((), ()),
        ((), (7,)),
        ((), (0,)),
        ((), (4, 5)),
        ((3,), ()),
        ((3,), (7, 1)),
        ((3,), (7, 3)),
        ((3, 1), (2, 3, 5)),
        ((2, 3), (3,)),
    ],
)
def test_shapes_broadcast_as_in_torch(batch_shape, value_shape, device):
    parameters = draw_parameters(batch_shape, device=device)
    mixture, reference = SphericalMixture(*parameters), make_reference_mixture(*parameters)
    x = torch.randn(*value_shape, 2, dtype=torch.float64, device=device)
    if x.numel():
        log_joint = parameters[0].log() + reference.component_distribution.log_prob(x.unsqueeze(-2))
    else:
        log_joint = x.new_empty(0, 3)
    torch.testing.assert_close(mixture.log_prob(x), log_joint.logsumexp(-1))
    torch.testing.assert_close(mixture.responsibilities(x), log_joint.softmax(-1))
    torch.testing.assert_close(mixture.predict(x), log_joint.argmax(-1))
    torch.testing.assert_close((mixture.mean, mixture.variance), (reference.mean, reference.variance))
    assert mixture.sample((4,)).shape == (4, *batch_shape, 2)


@pytest.mark.parametrize(
    "make_distribution",
    [lambda: SphericalMixture(*draw_parameters((3,))), lambda: SphericalNormal(*draw_parameters()[1:])],
    ids=["mixture", "normal"],
)
def test_expanded_distribution_can_be_pickled(make_distribution):
    distribution, x = make_distribution(), torch.randn(2, dtype=torch.float64)
    expanded = pickle.loads(pickle.dumps(distribution.expand((5, 3))))
    assert expanded.batch_shape == (5, 3)
    assert expanded.sample().shape == expanded.mean.shape == (5, 3, 2)
    torch.testing.assert_close(expanded.log_prob(x), distribution.log_prob(x).expand(5, 3))
    with pytest.raises((ValueError, RuntimeError)):
        distribution.expand((4,))


def test_samples_follow_the_distribution():
    mixture = helpers.make_mixture([[-2], [1], [5]], [0.3, 1, 4], [0.2, 0.5, 0.3])
    weights, means, variances = helpers.get_parameter_arrays(mixture)

    def compute_expected_cdf(x):
        return (weights * stats.norm.cdf(x[:, None], means[:, 0], variances**0.5)).sum(1)

    assert stats.kstest(mixture.sample((20_000,))[:, 0], compute_expected_cdf).pvalue > 0.01
    batch = SphericalMixture(*draw_parameters((2,)))
    torch.testing.assert_close(batch.sample((100_000,)).mean(0), batch.mean, atol=0.03, rtol=0)
    assert stats.kstest(SphericalNormal([3.0], 4.0).sample((5000,))[:, 0], stats.norm(3, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize(("batch_shape", "value_shape"), [((), (6,)), ((2,), (5, 1)), ((2,), (3, 2))])
def test_first_and_second_derivatives_match_finite_differences(batch_shape, value_shape, device):
    def compute_log_prob(x, logits, means, variances):
        return SphericalMixture(logits.softmax(-1), means, variances).log_prob(x)

    x = torch.randn(*value_shape, 2, dtype=torch.float64, device=device)
    inputs = [tensor.requires_grad_() for tensor in (x, *draw_parameters(batch_shape, device=device))]
    torch.autograd.gradcheck(compute_log_prob, inputs, raise_exception=True)
    torch.autograd.gradgradcheck(compute_log_prob, inputs, raise_exception=True)


def test_gradients_for_many_rows_match_torch(dtype, device):
    x = torch.randn(20_000, 5, dtype=dtype, device=device)
    weights, means, variances = draw_parameters(dims=5, dtype=dtype, device=device)
    inputs = [tensor.requires_grad_() for tensor in (x, weights, means, variances)]
    grad_output = torch.randn(20_000, dtype=dtype, device=device)

    def compute_gradients(make_mixture):
        log_prob = make_mixture(weights / weights.sum(), means, variances).log_prob(x)
        return torch.autograd.grad(log_prob, inputs, grad_output)

    gradient_pairs = zip(compute_gradients(SphericalMixture), compute_gradients(make_reference_mixture), strict=True)
    for actual, expected in gradient_pairs:
        tolerance = 500 * torch.finfo(dtype).eps * float(expected.abs().max())
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_log_prob_supports_function_transforms():
    parameters, x = draw_parameters(), torch.randn(4, 2, dtype=torch.float64)
    reference = make_reference_mixture(*parameters)
    # torch's validation is data-dependent control flow, which vmap rejects.
    reference._validate_args = reference.component_distribution.base_dist._validate_args = False

    def compute_hessians(distribution):
        return torch.func.vmap(torch.func.jacrev(torch.func.grad(distribution.log_prob)))(x)

    torch.testing.assert_close(compute_hessians(SphericalMixture(*parameters)), compute_hessians(reference))


@pytest.mark.parametrize("offset", [0, 1e4])
def test_spherical_normal_is_accurate_for_many_means(dtype, offset):
    means = (offset * torch.randn(5, 1, 30) + torch.randn(5, 1, 30)).to(dtype)
    x = means[torch.arange(400) % 5, 0] + 0.01 * torch.randn(400, 30, dtype=dtype)
    expected = td.Normal(means.double(), 0.01).log_prob(x.double()).sum(-1)
    torch.testing.assert_close(SphericalNormal(means, 1e-4).log_prob(x).double(), expected, rtol=1e-6, atol=1e-4)


def test_mixture_can_be_observed_in_a_plate():
    mixture, x = SphericalMixture(*draw_parameters()), torch.randn(50, 2, dtype=torch.float64)

    def model():
        with pyro.plate("rows", 50):
            pyro.sample("x", mixture, obs=x)

    expected = helpers.compute_log_prob(x.numpy(), *helpers.get_parameter_arrays(mixture)).sum()
    np.testing.assert_allclose(pyro.poutine.trace(model).get_trace().log_prob_sum(), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.5, 0.6], [[0.0], [1.0]], [1, 1]), "weights"),
        (([0.5, 0.5], [[0.0], [1.0]], [1, 0]), "variances"),
        (([0.5, 0.5], [0.0, 1.0], [1, 1]), "shapes"),
        (([1.0], [[0.0], [1.0]], [1, 1]), "shapes"),
    ],
)
def test_invalid_parameters_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        SphericalMixture(*arguments)


def test_invalid_values_and_oversized_samples_raise():
    mixture = SphericalMixture(*draw_parameters())
    with pytest.raises(ValueError, match="2 dimensions"):
        mixture.predict(torch.zeros(4, 3))
    with pytest.raises(ValueError, match=r"nan at index \(1, 0\)"):
        mixture.predict(torch.tensor([[0, 0], [torch.nan, 0]]))
    with pytest.raises(MemoryError, match="GB"):
        mixture.sample((10**13,))
