from unittest import mock

import numpy as np
import pytest
import torch

import pyroem
from pyroem.fitting.config import FitConfig
from pyroem.kernels import torch as torch_kernel
from tests import helpers
from tests.helpers import LaplaceMeans

X = helpers.make_blobs(24, [[0, 0], [3.5, 1]], seed=3)[0]
INITIAL_MIXTURE = helpers.make_mixture([[0, 0], [3.5, 1]])
X_MISSING = np.where(np.arange(48).reshape(24, 2) % 11 == 0, np.nan, X)
CASES = {
    "default": {},
    "gradient": {"optimizer": pyroem.GradientMAP()},
    "search": {"start": "auto", "seed": 0},
    "tied, prior": {"model": pyroem.MixtureModel(2, True, pyroem.Prior(0, 0.5, 2, 1, 3))},
    "floor": {"model": pyroem.MixtureModel(2, min_variance=2.5)},
    "fixed": {"model": pyroem.MixtureModel(2, fixed={"means": {0: [0, 0]}, "weights": [0.4, 0.6]})},
    "labels": {"labels": np.r_[0, 1, 1, [-1] * 21]},
    "missing": {"x": X_MISSING, "missing": "marginalize"},
    "batch": {"x": np.stack([X, X[::-1] * 1.1]), "batched": True},
    "custom prior": {
        "model": LaplaceMeans(2),
        "optimizer": pyroem.GradientMAP(),
        "x": X / 5,
        "start": helpers.make_mixture([[0, 0], [0.7, 0.2]], 0.04),
    },
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name, device):
    options = {"x": X, "model": 2, "start": INITIAL_MIXTURE} | CASES[name]
    x = torch.tensor(options.pop("x"), device=device)
    is_missing = x.isnan()

    def compute_fit_outputs(x, weights):
        fit = pyroem.fit(x.masked_fill(is_missing, torch.nan), sample_weight=weights, differentiable=True, **options)
        return fit.mixture.weights, fit.mixture.means, fit.mixture.variances, fit.log_likelihood

    weights = torch.linspace(0.5, 2, 24, dtype=torch.float64, device=device)
    inputs = x.nan_to_num().requires_grad_(), weights.requires_grad_()
    assert torch.autograd.gradcheck(compute_fit_outputs, inputs, fast_mode=name != "default")


def test_blockwise_float32_gradient_matches_unrolled_em(monkeypatch):
    monkeypatch.setitem(torch_kernel.BLOCK_ELEMENT_COUNTS, "cpu", 2**14)
    x = torch.tensor(helpers.make_blobs(10_000, [[0, 0], [3.5, 1]])[0], requires_grad=True)
    weights, means, variances = INITIAL_MIXTURE.weights, INITIAL_MIXTURE.means, INITIAL_MIXTURE.variances
    for _ in range(150):
        log_joint = weights.log() - (x[:, None] - means).square().sum(-1) / (2 * variances) - variances.log()
        responsibilities = log_joint.softmax(1)
        weights = responsibilities.mean(0)
        means = responsibilities.T @ x / responsibilities.sum(0)[:, None]
        variances = (responsibilities * (x[:, None] - means).square().mean(-1)).sum(0) / responsibilities.sum(0)
    (expected,) = torch.autograd.grad(means[0, 0] + variances[1], x)
    mixture = pyroem.fit(x.float(), 2, start=INITIAL_MIXTURE, differentiable=True).mixture
    (actual,) = torch.autograd.grad(mixture.means[0, 0] + mixture.variances[1], x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 * float(expected.abs().max()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"optimizer": pyroem.EM(max_iter=1), "start": "random"}, "not at an optimum.*EMLayer"),
        (X, {"start": helpers.make_mixture([[1, 1], [1, 1]])}, "not strict"),
    ],
)
def test_backward_raises_without_a_strict_optimum(x, options, message):
    fit = pyroem.fit(torch.tensor(x, requires_grad=True), 2, differentiable=True, **options)
    with pytest.raises(RuntimeError, match=message):
        fit.mixture.means[0].sum().backward()


@pytest.mark.filterwarnings("ignore::pyroem.CollapseWarning")
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_fit_that_converged_on_a_plateau_has_a_bounded_gradient(has_duplicates):
    # Two means straddle the center of two clusters, where the objective is convex. Two more may share a remote row.
    means = list(X.mean(0) + np.array([[-0.005, 0], [0.005, 0]])) + [[90, 90]] * 2 * has_duplicates
    start = helpers.make_mixture(means, X.var(0).mean())
    x = torch.tensor(np.r_[X, [[90, 90]]] if has_duplicates else X, requires_grad=True)
    model = pyroem.MixtureModel(len(means), background=False)
    with mock.patch.object(FitConfig, "reinitializes", False):
        fit = pyroem.fit(x, model, pyroem.EM(tol=0.1, accelerate=False), start=start, differentiable=True)
    assert fit.converged
    assert (fit.mixture.means[0] - fit.mixture.means[1]).norm() < 0.5, "the fit has left the plateau"
    fit.mixture.means[0, 0].backward()
    assert 0 < x.grad.norm() < 5, x.grad


def test_collapsed_mean_has_unit_gradient_with_respect_to_its_row():
    x = torch.tensor(np.r_[X, [[1e3, 1e3]]], requires_grad=True)
    with pytest.warns(pyroem.CollapseWarning):
        fit = pyroem.fit(x, pyroem.MixtureModel(2, background=False), differentiable=True)
    (fit.mixture.means[:, 0].sum() + fit.mixture.variances[fit.collapsed].log().sum()).backward()
    np.testing.assert_allclose(x.grad, np.c_[np.r_[np.full(24, 1 / 24), 1], np.zeros(25)], atol=1e-8)


def test_empty_component_is_reinitialized_at_the_same_index():
    means = [[0, 0], [7, 0], [0, 7]]
    start = helpers.make_mixture([[0, 0], [1e3, 1e3], [0, 7]])
    fit = pyroem.fit(torch.tensor(helpers.make_blobs(300, means)[0]), 3, start=start, differentiable=True)
    np.testing.assert_allclose(fit.mixture.means[2], means[2], atol=0.3)
    np.testing.assert_allclose(helpers.match_components(fit.mixture, means)[1], means, atol=0.3)


def test_differentiable_fit_requires_a_tensor():
    with pytest.raises(TypeError, match="tensor"):
        pyroem.fit(X, 2, differentiable=True)
    with pytest.raises(ValueError, match="stream"):
        pyroem.fit([torch.tensor(X)], 2, differentiable=True)
