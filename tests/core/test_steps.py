"""The public E-step and M-step, compared with NumPy formulas and with gradient-based fits."""

import numpy as np
import pytest
import torch

import pyroem
from pyroem import MixtureModel, Prior, e_step, m_step
from tests import helpers

X = torch.tensor(helpers.make_blobs(300, [[0, 0], [3, 0], [0, 3]])[0])
MIXTURE = helpers.make_mixture([[1, 1], [2, 0], [-1, 4]], [1, 2, 3], [0.2, 0.3, 0.5])
PRIOR = Prior([1, 1], 0.5, 3, 2, concentration=2)


def test_steps_match_the_numpy_formulas(device, dtype):
    x, mixture = X.to(device, dtype), MIXTURE.to(device, dtype)
    statistics, old_parameters = e_step(x, mixture), helpers.get_parameter_arrays(mixture)
    expected_log_likelihood = helpers.compute_log_prob(x.cpu(), *old_parameters).sum()
    assert statistics.log_likelihood.item() == pytest.approx(expected_log_likelihood, rel=1e-12)
    new_mixture = m_step(statistics)
    assert (new_mixture.means.dtype, new_mixture.means.device) == (dtype, device)
    expected_parameters = helpers.take_em_step(x.cpu(), *old_parameters)
    for actual, expected in zip(helpers.get_parameter_arrays(new_mixture), expected_parameters, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=50 * torch.finfo(dtype).eps)


def test_statistics_add_and_sample_weights_equal_repeated_rows():
    expected, sample_weight = e_step(torch.cat([X, X[:100]]), MIXTURE), 1.0 + (torch.arange(300) < 100)
    for actual in (sum(e_step(chunk, MIXTURE) for chunk in (X, X[:100])), e_step(X, MIXTURE, sample_weight)):
        torch.testing.assert_close(actual[:-1], expected[:-1])
    torch.testing.assert_close((2 * expected)[:-1], (expected + expected)[:-1])
    with pytest.raises(ValueError, match="different mixtures"):
        expected + e_step(X, m_step(expected))


@pytest.mark.parametrize(
    "model",
    [
        MixtureModel(3),
        MixtureModel(3, tied_variance=True, prior=PRIOR),
        MixtureModel(3, prior=PRIOR, min_variance=1.1),
        MixtureModel(3, fixed={"means": {0: [0, 0]}, "weights": {1: 0.3}, "variances": {2: 1}}),
        MixtureModel(3, prior=PRIOR, background=True),
    ],
    ids=repr,
)
def test_iterated_steps_converge_to_the_gradient_map_optimum(model):
    x = torch.cat([X, 30 * torch.rand(30, 2) - 15]) if model.background is True else X
    mixture = pyroem.fit(x, model, pyroem.EM(0, 0), start=MIXTURE).mixture
    for _ in range(300):
        mixture = m_step(e_step(x, mixture), model)
    refined = pyroem.fit(x, model, pyroem.GradientMAP(tol=1e-12), start=mixture)
    assert refined.history[-1] - refined.history[0] < 1e-7
    helpers.assert_same_mixture(mixture, refined.mixture, 1e-4)


def test_a_step_is_differentiable():
    def run_em_step(x, logits, means, variances, sample_weight):
        mixture = pyroem.SphericalMixture(logits.softmax(-1), means, variances)
        return tuple(m_step(e_step(x, mixture, sample_weight), MixtureModel(3, prior=PRIOR)).components)

    inputs = X[:12], MIXTURE.weights.log(), MIXTURE.means, MIXTURE.variances, 0.5 + torch.rand(12).double()
    assert torch.autograd.gradcheck(run_em_step, [tensor.clone().requires_grad_() for tensor in inputs])


def test_a_batched_step_matches_individual_steps():
    batched_mixture = m_step(e_step(X.view(2, 150, 2), MIXTURE))
    for index, x in enumerate(X.view(2, 150, 2)):
        torch.testing.assert_close(batched_mixture.means[index], m_step(e_step(x, MIXTURE)).means)


def test_step_is_accurate_with_a_large_offset_and_empty_and_singleton_components():
    x = torch.cat([X, X.new_full((1, 2), 500)]) + 1e7
    means = np.array([[1, 1], [500, 500], [-1e5, 0]]) + 1e7
    new_mixture = m_step(e_step(x, helpers.make_mixture(means)))
    assert new_mixture.variances[0].item() == pytest.approx(X.var(0, correction=0).mean().item(), rel=1e-7)
    assert 0 < new_mixture.variances[1] < 1e-12
    np.testing.assert_array_equal(new_mixture.means[1:], means[1:])
    assert -np.inf < e_step(x, new_mixture).log_likelihood.item() < np.inf


def test_empty_input_has_zero_statistics():
    expected = e_step(X, MIXTURE)
    actual = expected + e_step(X[:0], MIXTURE)
    torch.testing.assert_close(actual[:-1], expected[:-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: e_step(MIXTURE, X), "x must be a tensor or an array.*not SphericalMixture and Tensor"),
        (lambda: e_step(X[:, :1], MIXTURE), r"shape \(N, 2\)"),
        (lambda: e_step(X * torch.nan, MIXTURE), "x must be finite, but contains nan"),
        (
            lambda: e_step(X, MIXTURE, -torch.ones(300)),
            "sample_weight must be finite and not negative, but contains -1",
        ),
        (lambda: e_step(X, MIXTURE, torch.ones(3)), "each of 300 rows"),
        (lambda: m_step(MIXTURE), "statistics must be the result of e_step"),
        (lambda: m_step(e_step(X, MIXTURE), 3), "model must be a MixtureModel or None, not int"),
        (lambda: m_step(e_step(X, MIXTURE), MixtureModel(4)), "does not match.*components=3"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
