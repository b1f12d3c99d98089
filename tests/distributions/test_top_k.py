"""`predict_top_k`, and a fit's `log_responsibilities`."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import pyroem
from tests import helpers


def make_problem(row_count, dims, component_count):
    """Rows, a mixture whose responsibilities mostly underflow, and their logarithms (N, K)."""
    rng = np.random.default_rng(0)
    x, means = rng.normal(size=(row_count, dims)), rng.normal(size=(component_count, dims))
    weights, variances = rng.dirichlet(np.ones(component_count)), rng.uniform(1e-3, 2e-3, component_count)
    expected = log_softmax(helpers.compute_log_joint(x, weights, means, variances), -1)
    return x, helpers.make_mixture(means, variances, weights), expected


@pytest.mark.parametrize(("shape", "k"), [((5, 2, 3), 3), ((3001, 3, 50), 8), ((3001, 20, 70), 1), ((1000, 9, 70), 70)])
def test_top_k_equals_a_full_sort(shape, k, device):
    x, mixture, expected = make_problem(*shape)
    values, indices = mixture.to(device).predict_top_k(torch.tensor(x, device=device), k)
    np.testing.assert_array_equal(indices.cpu(), (-expected).argsort()[:, :k])
    np.testing.assert_allclose(values.cpu(), -np.sort(-expected)[:, :k], rtol=1e-9, atol=1e-8)


def test_top_k_has_gradients():
    x, mixture, _ = make_problem(4, 2, 5)
    assert torch.autograd.gradcheck(lambda x: mixture.predict_top_k(x, 3)[0], torch.tensor(x, requires_grad=True))


def test_a_fit_ranks_arrays_streams_and_lists_of_datasets():
    x, mixture, expected = make_problem(3000, 3, 20)
    fit = pyroem.fit(x, 20, pyroem.EM(0, 0), start=mixture)
    np.testing.assert_allclose(fit.log_responsibilities(x), expected, rtol=1e-9, atol=1e-8)
    for rows in (x, np.array_split(x, 3)):
        values, indices = fit.predict_top_k(rows, 4)
        np.testing.assert_array_equal(indices, (-expected).argsort()[:, :4])
        np.testing.assert_allclose(values, np.take_along_axis(expected, indices.numpy(), -1), rtol=1e-9, atol=1e-8)
    datasets = [x, x[:2000]]
    _, indices = pyroem.fit(datasets, 20, pyroem.EM(0, 0), start=mixture, batched=True).predict_top_k(datasets, 4)
    np.testing.assert_array_equal(indices[1], (-expected).argsort()[:2000, :4])


@pytest.mark.parametrize("k", [0, 4])
def test_k_outside_the_components_raises(k):
    x, mixture, _ = make_problem(5, 2, 3)
    with pytest.raises(ValueError, match="k must be"):
        mixture.predict_top_k(x, k)
