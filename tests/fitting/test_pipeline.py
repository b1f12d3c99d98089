"""A mixture has the same criteria and the same diagnosis as the plain model and as a program."""

import contextlib
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

import pyroem
from tests.helpers import make_blobs

X = torch.tensor(make_blobs(300, [[0, 0], [9, 0]])[0])


def make_program(means, is_enumerated, scale=1.0):
    def program(x):
        weights = pyro.param("weights", torch.full((2,), 0.5, dtype=x.dtype), constraints.simplex)
        locations = pyro.param("means", torch.tensor(means, dtype=x.dtype))
        variances = pyro.param("variances", torch.ones(2, dtype=x.dtype), constraints.greater_than(1e-6))
        with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=scale):
            if is_enumerated:
                z = pyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
                pyro.sample("obs", dist.Normal(locations[z], variances[z, None].sqrt()).to_event(1), obs=x)
            else:
                pyro.sample("obs", pyroem.SphericalMixture(weights, locations, variances), obs=x)

    return program


@pytest.mark.parametrize("scale", [1.0, 3.0])
@pytest.mark.parametrize("is_enumerated", [False, True])
def test_the_bic_of_a_program_is_the_textbook_bic_of_the_plain_model(is_enumerated, scale):
    plain = pyroem.fit(X, 2, sample_weight=np.full(len(X), scale), seed=0)
    expected = -2 * plain.log_likelihood.item() + 7 * math.log(scale * len(X))
    fit = pyroem.fit(X, make_program([[0, 0], [9, 0]], is_enumerated, scale), seed=0)
    np.testing.assert_allclose([plain.bic, fit.bic], expected, atol=0.01)


@pytest.mark.parametrize("is_enumerated", [False, True])
@pytest.mark.parametrize(("far_row_count", "is_collapsed"), [(1, True), (40, False)])
def test_a_program_and_the_plain_model_agree_on_collapse(is_enumerated, far_row_count, is_collapsed):
    means = [[0, 0], [30, 0]]
    x = torch.tensor(np.r_[make_blobs(200, means[:1])[0], make_blobs(far_row_count, means[1:])[0]])
    values = {
        "weights": torch.full((2,), 0.5, dtype=x.dtype),
        "means": torch.tensor(means, dtype=x.dtype),
        "variances": torch.ones(2, dtype=x.dtype),
    }
    for model in (pyroem.MixtureModel(2, background=False), make_program(means, is_enumerated)):
        with pytest.warns(pyroem.CollapseWarning) if is_collapsed else contextlib.nullcontext():
            fit = pyroem.fit(x, model, start=values)
        assert fit.collapsed.tolist() == [False, is_collapsed]
