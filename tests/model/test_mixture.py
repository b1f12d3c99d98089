import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, TraceEnum_ELBO, infer_discrete
from pyro.infer.autoguide import AutoDelta, init_to_value
from scipy import stats

import pyroem
from pyroem import MixtureModel, Prior
from tests import helpers

PRIOR = Prior([1.0, 2.0], 0.1, 3.0, 2.0, concentration=2.0)
MODELS = [MixtureModel(3, tied_variance, prior) for tied_variance in (False, True) for prior in (None, PRIOR)]
X, LABELS = map(torch.tensor, helpers.make_blobs(150))
X = X[LABELS.argsort()]


def compute_log_joint(program, sites):
    elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
    return -elbo.differentiable_loss(poutine.condition(program, sites), lambda _: None, X)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_call_and_marginal_match_scipy_and_have_equal_gradients(model):
    mixture = helpers.make_mixture([[0, 1], [6, 0], [1, 5]], 1.5 if model.tied_variance else [1, 2, 3], [0.2, 0.3, 0.5])
    weights, means, variances = helpers.get_parameter_arrays(mixture)
    expected = helpers.compute_log_prob(X, weights, means, variances).sum()
    if model.prior:
        expected += stats.dirichlet.logpdf(weights, [2, 2, 2])
        expected += stats.invgamma.logpdf(variances[: 1 if model.tied_variance else 3], 3, scale=2).sum()
        expected += stats.norm.logpdf(means, [1, 2], np.sqrt(variances / 0.1)[:, None]).sum()
    gradients = []
    for program in (model, model.marginal):
        sites = {name: value.requires_grad_() for name, value in model.site_values(mixture).items()}
        actual = compute_log_joint(program, sites | {"weights": sites["weights"] / sites["weights"].sum()})
        assert actual.item() == pytest.approx(expected, rel=1e-12)
        gradients.append(torch.autograd.grad(actual, list(sites.values())))
    torch.testing.assert_close(*gradients)
    for optimizer in (pyroem.EM(0, 0), pyroem.GradientMAP(None, 0, 0), pyroem.GradientMAP(None, 0, 0, True)):
        assert pyroem.fit(X, model, optimizer, start=mixture).history.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("model", [*MODELS, MixtureModel(3, fixed={"variances": 1.0})], ids=repr)
def test_svi_with_auto_delta_converges_to_the_em_objective(model):
    initial_values = model.site_values(helpers.make_mixture([[1, 1], [6, 1], [1, 6]]))
    guide = AutoDelta(
        poutine.block(model, hide=["assignment", "obs"]), init_loc_fn=init_to_value(values=initial_values)
    )
    svi = SVI(
        model,
        guide,
        pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99, "clip_norm": 1e9}),
        TraceEnum_ELBO(max_plate_nesting=1),
    )
    losses = [svi.step(X) for _ in range(200)]
    assert -losses[-1] == pytest.approx(pyroem.fit(X, model).history[-1].item(), abs=1e-3)


def test_flat_prior_supports_default_auto_delta_initialization_and_subsampling():
    model = MixtureModel(3)
    guide = AutoDelta(poutine.block(model, expose=["weights", "means", "variances"]))
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), TraceEnum_ELBO(max_plate_nesting=1))
    for _ in range(300):
        svi.step(X, subsample_size=50)
    assert -svi.evaluate_loss(X) == pytest.approx(pyroem.fit(X, 3).log_likelihood.item(), rel=0.03)


def test_infer_discrete_matches_predict():
    model = MixtureModel(3)
    fit = pyroem.fit(X, model)
    inferred = infer_discrete(poutine.condition(model, model.site_values(fit.mixture)), -2, temperature=0)
    actual = poutine.trace(inferred).get_trace(X).nodes["assignment"]["value"]
    torch.testing.assert_close(actual, fit.predict(X))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("tied_variance", [False, True])
@pytest.mark.parametrize("method_name", ["__call__", "marginal"])
def test_prior_predictive_has_the_expected_shape_and_variance(parallel, tied_variance, method_name):
    program = getattr(MixtureModel(3, tied_variance, PRIOR), method_name)
    samples = Predictive(program, num_samples=300, parallel=parallel)(rows=7)
    assert samples["obs"].shape == (300, 7, 2)
    # E σ² = scale/(shape − 1) = 1, so a row has variance 1 + 1/mean_strength about the prior's mean.
    assert (samples["obs"] - torch.tensor([1.0, 2.0])).square().mean().item() == pytest.approx(11, rel=0.2)


@pytest.mark.parametrize("row_count", [3, 4])
@pytest.mark.parametrize("method_name", ["__call__", "marginal"])
def test_parallel_posterior_predictive_uses_one_sample_for_all_rows(method_name, row_count):
    centers = 100 * torch.arange(4.0).view(4, 1, 1)
    samples = {"weights": torch.full((4, 2), 0.5), "variances": torch.ones(4, 2), "means": centers.expand(4, 2, 5)}
    program = getattr(MixtureModel(2, prior=Prior(0, 1, 2, 1)), method_name)
    actual = Predictive(program, samples, parallel=True)(rows=row_count, dims=5)["obs"]
    torch.testing.assert_close(actual, centers.expand(4, row_count, 5), atol=6, rtol=0)


@pytest.mark.parametrize("method_name", ["__call__", "marginal"])
def test_nuts_posterior_is_centered_on_the_map_fit(method_name):
    model = MixtureModel(3, prior=PRIOR)
    fit = pyroem.fit(X, model)
    kernel = NUTS(
        getattr(model, method_name),
        init_strategy=init_to_value(values=model.site_values(fit.mixture)),
        max_tree_depth=3,
    )
    mcmc = MCMC(kernel, 60, 40, disable_progbar=True)
    mcmc.run(X)
    means = mcmc.get_samples()["means"]
    torch.testing.assert_close(means.mean(0), fit.mixture.means, atol=0.15, rtol=0)
    assert means.std(0).mean().item() == pytest.approx(50**-0.5, rel=0.4)


def test_flat_prior_raises_in_nuts_and_predictive():
    model = MixtureModel(3)
    init_strategy = init_to_value(values=model.site_values(pyroem.fit(X, 3).mixture))
    for kernel in (NUTS(model), NUTS(model.marginal, init_strategy=init_strategy)):
        with pytest.raises(ValueError, match="Prior"):
            MCMC(kernel, 1, 1, disable_progbar=True).run(X)
    with pytest.raises(ValueError, match="Prior"):
        Predictive(model, num_samples=1)(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": 0}, "at least 1"),
        ({"components": 2.5}, "integer"),
        ({"min_variance": -1}, "min_variance"),
        ({"prior": 1}, "Prior"),
        ({"fixed": {"mean": [0, 1]}}, "key of fixed"),
        ({"fixed": {"means": [0, 1, 2]}}, "shape"),
        ({"fixed": {"means": [0, np.nan]}}, "dict by component"),
        ({"fixed": {"weights": [0.5, 0.6]}}, "sum to 1"),
        ({"fixed": {"variances": {2: 1.0}}}, "only 2"),
        ({"fixed": {"variances": {0: 1.0}}, "tied_variance": True}, "tied_variance=True"),
    ],
)
def test_invalid_model_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MixtureModel(**{"components": 2} | options)


def test_concentration_below_one_raises_only_in_a_map_fit():
    model = MixtureModel(3, prior=Prior(0, 1, 1, 1, concentration=0.5))
    log_joint = poutine.trace(model).get_trace(X).log_prob_sum().item()
    assert -np.inf < log_joint < np.inf
    with pytest.raises(ValueError, match="no mode"):
        pyroem.fit(X, model)
