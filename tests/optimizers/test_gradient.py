import functools
import gc
import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize

import pyroem
from pyroem.data import source
from tests import helpers
from tests.helpers import LaplaceMeans

X = helpers.make_blobs(60, [[0], [6]])[0]


class LaplaceFactor(pyroem.MixtureModel):
    """The prior of `LaplaceMeans`, added with `pyro.factor`."""

    def __call__(self, x):
        with pyro.poutine.trace() as tracer:
            super().__call__(x)
        pyro.factor("extra", dist.Laplace(x.new_tensor(-5), 0.2).log_prob(tracer.trace.nodes["means"]["value"]).sum())


@pytest.mark.parametrize("use_blocks", [False, True])
@pytest.mark.parametrize("use_enumeration", [False, True])
@pytest.mark.parametrize("model", [LaplaceMeans(2), LaplaceFactor(2)], ids=repr)
def test_subclass_fit_matches_the_scipy_optimum(model, use_enumeration, use_blocks, monkeypatch):
    def compute_loss(vector):
        weights, means, variances = np.array([vector[0], 1 - vector[0]]), vector[1:3, None], np.exp(vector[3:])
        log_prior = -(np.abs(means + 5) / 0.2 + np.log(0.4)).sum()
        return -helpers.compute_log_prob(X, weights, means, variances).sum() - log_prior

    if use_blocks:
        monkeypatch.setattr(source, "_CHUNK_ELEMENT_COUNT", 400)
    bounds = [(0.1, 0.9)] + [(None, None)] * 4
    expected = optimize.minimize(compute_loss, np.array([0.5, 0, 6, 0, 0]), bounds=bounds, tol=1e-13)
    fit = pyroem.fit(X, model, pyroem.GradientMAP(enumerate=use_enumeration))
    assert fit.history[-1].item() == pytest.approx(-expected.fun, abs=1e-5)
    assert fit.log_likelihood.item() == pytest.approx(
        helpers.compute_log_prob(X, *helpers.get_parameter_arrays(fit.mixture)).sum()
    )


@pytest.mark.parametrize("model", [LaplaceMeans(2), LaplaceFactor(2)], ids=repr)
def test_generalized_em_matches_gradient_map_and_passes_validation(model):
    options = {"sample_weight": 1 + np.arange(60) % 2, "restarts": 2}
    actual = helpers.fit_and_assert_monotone(X, model, **options)
    expected = pyroem.fit(X, model, pyroem.GradientMAP(), **options)
    assert actual.history[-1].item() == pytest.approx(expected.history[-1].item(), abs=1e-5)
    report = pyroem.validation.validate(problems=[pyroem.validation.Case("custom prior", X, model)])
    assert report.passed, report


def test_fit_uses_the_overridden_marginal_method():
    class PenalizedWeightModel(pyroem.MixtureModel):
        def marginal(self, x):
            weights, means, variances = self.sample_parameters(x)
            pyro.factor("weight_penalty", -1e4 * (weights[0] - 0.2) ** 2)
            with pyro.plate("rows", len(x)):
                pyro.sample("obs", pyroem.SphericalMixture(weights, means, variances), obs=x)

    fit = pyroem.fit(X, PenalizedWeightModel(2), pyroem.GradientMAP())
    assert fit.mixture.weights[0].item() == pytest.approx(0.2, abs=0.01)


def test_additional_latent_site_is_fitted():
    class HierarchicalModel(pyroem.MixtureModel):
        def means_prior(self, like, variances):
            return pyroem.SphericalNormal(like + pyro.sample("centre", dist.Normal(0.0, 1.0)), variances).to_event(1)

    values = pyroem.fit(X, HierarchicalModel(2), pyroem.GradientMAP()).values
    precisions = 1 / values["variances"]
    expected = precisions @ values["means"] / (1 + precisions.sum())
    assert values["centre"].item() == pytest.approx(expected.item(), abs=0.01)


def test_enumeration_rejects_sample_weights():
    with pytest.raises(ValueError, match="enumerate=True"):
        pyroem.fit(X, 2, pyroem.GradientMAP(enumerate=True), sample_weight=np.ones(60))


@pytest.mark.parametrize(
    ("name", "learning_rate"), [*itertools.product(["Adam", "RMSprop", "SGD"], [0.1, 100]), ("LBFGS", 1)]
)
def test_torch_optimizers_are_monotone_with_backtracking(name, learning_rate, device):
    x = torch.tensor(X, device=device)
    optimizer = pyroem.GradientMAP(functools.partial(getattr(torch.optim, name), lr=learning_rate))
    fit = pyroem.fit(x, 2, optimizer, start=helpers.make_mixture([[1], [4]], 2.0))
    assert fit.history.diff().min() >= 0
    helpers.assert_same_mixture(fit.mixture, pyroem.fit(x, 2).mixture, 1e-3)


def test_zero_learning_rate_is_reported_as_failure():
    with pytest.warns(pyroem.ConvergenceWarning, match="failed"):
        pyroem.fit(X, 2, pyroem.GradientMAP(functools.partial(torch.optim.SGD, lr=0)), start="random")


@pytest.mark.parametrize("argument", [pyro.optim.Adam({}), "adam", torch.optim.Adam([torch.zeros(1)])], ids=type)
def test_optimizer_argument_must_be_a_factory(argument):
    with pytest.raises(TypeError, match="torch optimiser"):
        pyroem.GradientMAP(argument)


def test_steps_do_not_leak_tensors():
    tensor_counts = []

    def count_live_tensors(step):
        if step.index in (20, 220):
            gc.collect()
            tensor_counts.append(sum(type(instance) is torch.Tensor for instance in gc.get_objects()))

    optimizer = pyroem.GradientMAP(functools.partial(torch.optim.SGD, lr=1e-3), 220, 0)
    pyroem.fit(X, 2, optimizer, start="random", callback=count_live_tensors)
    assert tensor_counts[1] == tensor_counts[0]
