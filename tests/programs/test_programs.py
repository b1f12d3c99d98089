import functools
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, TraceEnum_ELBO, infer_discrete
from pyro.infer.autoguide import init_to_value
from scipy import stats
from scipy.special import logsumexp

import pyroem
from pyroem import MixtureModel, Prior, SphericalMixture
from pyroem.validation import Case, validate
from tests import helpers
from tests.programs import examples

X = torch.tensor(helpers.make_blobs(300, examples.MEANS)[0]).float()


@pytest.mark.parametrize("make_example", examples.FACTORIES, ids=lambda make_example: make_example.__name__)
def test_fit_recovers_true_values_and_preserves_global_state(make_example, optimizer):
    x, program, assert_values = make_example()
    pyro.param("means", torch.zeros(7))
    rng_state = torch.get_rng_state()
    fit = pyroem.fit(x, program, optimizer, seed=0)
    assert fit.converged, fit.status
    assert_values(fit.values)
    assert {name: value.tolist() for name, value in pyro.get_param_store().items()} == {"means": [0] * 7}
    torch.testing.assert_close(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    "make_example",
    [examples.make_tutorial, examples.make_group_weights, examples.make_covariates, examples.make_student_t],
)
def test_validate_accepts_a_program(make_example):
    x, program, _ = make_example()
    report = validate(problems=[Case(make_example.__name__, x, program)])
    assert report.passed, report


def test_mixture_model_fitted_as_a_program_matches_closed_form_em(optimizer, device):
    model, x = MixtureModel(3, prior=Prior([0, 0], 0.1, 2, 1, 2)), X.double().to(device)
    expected = pyroem.fit(x, model, pyroem.EM(tol=1e-12))
    for program in (lambda x: model(x), model.marginal):
        fit = pyroem.fit(x, program, optimizer)
        torch.testing.assert_close((fit.history[-1], fit.bic), (expected.history[-1], expected.bic), atol=1e-2, rtol=0)
        helpers.assert_same_mixture(model.mixture_of(fit.values), expected.mixture, 1e-3)
        torch.testing.assert_close(fit.log_prob(x), expected.log_prob(x), atol=1e-2, rtol=0)
    assert fit.mixture.batch_shape == ()


def test_scale_and_mask_are_equivalent_to_sample_weight():
    counts = torch.arange(300) % 3

    def program(x):
        mixture = SphericalMixture(torch.ones(3) / 3, pyro.param("means", torch.zeros(3, 2)), 1.0)
        with (
            pyro.plate("rows", len(x)),
            poutine.scale(scale=counts.clamp_min(1).float()),
            poutine.mask(mask=counts > 0),
        ):
            pyro.sample("obs", mixture, obs=x)

    expected = pyroem.fit(X, MixtureModel(3, fixed={"weights": 1 / 3, "variances": 1}), sample_weight=counts)
    assert pyroem.fit(X, program).log_likelihood.item() == pytest.approx(expected.log_likelihood.item(), abs=1e-2)


def test_program_supports_compare_callback_restarts_and_warm_start():
    x, program, assert_values = examples.make_group_weights()
    runs = pyroem.compare(x, program, seed=0)
    assert runs["EM"].fit.history[0] == runs["GradientMAP"].fit.history[0]
    assert runs["EM"].fit.history[-1].item() == pytest.approx(runs["GradientMAP"].fit.history[-1].item(), abs=0.02)
    runs.plot()
    steps = []
    fit = pyroem.fit(x.numpy(), program, restarts=2, callback=steps.append)
    assert_values(steps[-1].values)
    assert pyroem.fit(x, program, start=fit.values).history[0].item() == pytest.approx(fit.history[-1].item(), abs=0.01)
    assert "weights (3, 3)" in repr(fit)


def test_fitted_guide_and_values_work_with_pyro_inference():
    x, program, _ = examples.make_student_t()
    fit = pyroem.fit(x, program)
    elbo = TraceEnum_ELBO(max_plate_nesting=1)
    assert -elbo.loss(program, fit.guide, x) == pytest.approx(fit.history[-1].item(), abs=0.05)
    replayed = poutine.replay(program, poutine.trace(fit.guide).get_trace(x))
    assignments = poutine.trace(infer_discrete(replayed, -2, 0)).get_trace(x).nodes["z"]["value"]
    torch.testing.assert_close(assignments, fit.predict(x))
    predictive = Predictive(poutine.uncondition(program), guide=fit.guide, num_samples=2, return_sites=["obs", "means"])
    torch.testing.assert_close(predictive(x)["means"][1].squeeze(), fit.values["means"], rtol=0, atol=0)
    SVI(program, fit.guide, pyro.optim.Adam({"lr": 0.1}), elbo).step(x)
    assert fit.guide(x)["means"].tolist() != fit.values["means"].tolist()
    mcmc = MCMC(
        NUTS(program, init_strategy=init_to_value(values=fit.values), max_tree_depth=2), 3, 3, disable_progbar=True
    )
    mcmc.run(x)
    torch.testing.assert_close(mcmc.get_samples()["means"][-1], fit.values["means"], atol=0.5, rtol=0)


@pytest.mark.parametrize("make_example", [examples.make_covariates, examples.make_group_weights])
def test_guide_restores_parameters_and_plates(make_example):
    x, program, _ = make_example()
    pyro.param("slopes", torch.ones(2, 3))
    fit, elbo = pyroem.fit(x, program), pyro.infer.Trace_ELBO(max_plate_nesting=1)
    assert -elbo.loss(program, fit.guide, x) == pytest.approx(fit.history[-1].item(), abs=0.05)


@pytest.mark.parametrize(
    "model",
    [
        MixtureModel(3),
        MixtureModel(3, True, Prior(0, 1, 2, 1), background=True),
        MixtureModel(3, fixed={"variances": 1}),
    ],
    ids=repr,
)
def test_every_fit_has_values_and_a_guide(model):
    fit = pyroem.fit(X, model)
    elbo = TraceEnum_ELBO(max_plate_nesting=1)
    assert -elbo.loss(fit.model, fit.guide, X) == pytest.approx(fit.history[-1].item(), abs=0.01)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fit)).values["means"], fit.mixture.means, rtol=0, atol=0)
    assert pyroem.fit(X, model, start=fit.values).steps <= 3


class StudentTMixture(MixtureModel):
    def __call__(self, x):
        weights, means, variances = self.sample_parameters(x)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("assignment", dist.Categorical(weights), infer={"enumerate": "parallel"})
            pyro.sample("obs", dist.StudentT(3.0, means[z], variances[z].sqrt()[..., None]).to_event(1), obs=x)


def test_bic_and_predict_use_the_overridden_likelihood(optimizer):
    x = examples.make_student_t()[0][:500].double()
    fit = pyroem.fit(x, StudentTMixture(3), optimizer)
    weights, means, variances = (fit.values[name].numpy() for name in ("weights", "means", "variances"))
    log_joint = np.log(weights) + stats.t.logpdf(x.numpy()[:, None], 3, means, np.sqrt(variances)[:, None]).sum(-1)
    assert fit.bic.item() == pytest.approx(11 * np.log(500) - 2 * logsumexp(log_joint, 1).sum())
    np.testing.assert_array_equal(fit.predict(x), log_joint.argmax(1))


@pytest.mark.parametrize("overridden_method", ["__call__", "marginal"])
@pytest.mark.parametrize("base_method", ["__call__", "marginal"])
def test_overriding_call_or_marginal_affects_both(overridden_method, base_method):
    def run_with_factor(self, x):
        getattr(MixtureModel, base_method)(self, x)
        pyro.factor("extra", torch.tensor(-100.0))

    model = type("FactorMixture", (MixtureModel,), {overridden_method: run_with_factor})(3)
    base_fit = pyroem.fit(X, 3)
    elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
    for program in (model, model.marginal):
        assert -elbo.loss(program, base_fit.guide, X) == pytest.approx(base_fit.log_likelihood.item() - 100, abs=0.01)


def observe_mixture(x, means):
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", SphericalMixture(torch.ones(3) / 3, means, 1.0), obs=x)


def create_means_parameter():
    return pyro.param("means", torch.zeros(3, 2))


def poisson_latent_model(x):
    observe_mixture(x, create_means_parameter() + pyro.sample("count", dist.Poisson(3.0)))


def subsampled_model(x):
    with pyro.plate("rows", len(x), subsample_size=10) as index:
        pyro.sample("obs", SphericalMixture(torch.ones(3) / 3, create_means_parameter(), 1.0), obs=x[index])


def two_assignment_model(x):
    means = create_means_parameter()
    with pyro.plate("rows", len(x)):
        a, b = (pyro.sample(name, dist.Categorical(torch.ones(3))) for name in "ab")
        pyro.sample("obs", dist.Normal(means[a] + means[b], 1.0).to_event(1), obs=x)


def unbounded_density_model(x):
    pyro.sample("unused", dist.Gamma(0.5, 1.0))
    observe_mixture(x, create_means_parameter())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (poisson_latent_model, "'count' is discrete"),
        (subsampled_model, "'rows' subsamples"),
        (two_assignment_model, r"'obs' .* assignments \['b', 'a'\]"),
        (unbounded_density_model, "without bound as 'unused'"),
        (
            lambda x: pyro.sample("obs", dist.Normal(create_means_parameter()[0], 1.0).to_event(1), obs=x),
            "contains no mixture",
        ),
        (lambda x: observe_mixture(x, examples.MEANS), "nothing to fit"),
        (lambda x: observe_mixture(x, create_means_parameter() + torch.randn(3, 2)), "'obs' changes from run to run"),
        (
            lambda x: observe_mixture(x, pyro.module("net", torch.nn.Linear(2, 2))(examples.MEANS)),
            "creates anew",
        ),
        (
            lambda x: (
                pyro.factor("impossible", torch.tensor(-torch.inf)),
                observe_mixture(x, create_means_parameter()),
            ),
            "'impossible' has log-density",
        ),
        (lambda x: observe_mixture(x[:, :1], create_means_parameter()), "'obs' has 2 dimensions"),
    ],
)
def test_unsupported_program_raises(program, message, optimizer):
    with pytest.raises((TypeError, ValueError), match=message):
        pyroem.fit(X, program, optimizer)


@pytest.mark.parametrize("options", [{"sample_weight": np.ones(300)}, {"batched": True}, {"x": [X]}, {"start": {}}])
def test_options_unsupported_for_programs_raise(options):
    program = functools.partial(lambda x, scale: observe_mixture(x, scale * create_means_parameter()), scale=2)
    with pytest.raises((TypeError, ValueError), match=r"does not combine|stream|no value"):
        pyroem.fit(**{"x": X, "model": program} | options)


def enumerated_model(x, component_count=3, one_hot=False, scale=10.0):
    means = pyro.sample("means", dist.Normal(0.0, scale).expand([component_count, 2]).to_event(2))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", (dist.OneHotCategorical if one_hot else dist.Categorical)(torch.ones(component_count)))
        row_means = pyro.deterministic("row_means", z @ means if one_hot else means[z], event_dim=1)
        pyro.sample("obs", dist.Normal(row_means, 1.0).to_event(1), obs=x)


def test_one_hot_assignments_deterministic_sites_and_a_single_component():
    examples.assert_means_match(pyroem.fit(X, functools.partial(enumerated_model, one_hot=True)).values["means"])
    with torch.inference_mode():
        fit = pyroem.fit(X + 0, functools.partial(enumerated_model, component_count=1))
    examples.assert_close(fit.values["means"][0], X.mean(0), 1e-3)


def test_float64_data_keep_full_precision_under_float32_priors():
    fit = pyroem.fit(X.double() + 1.7e9, functools.partial(enumerated_model, scale=1e10))
    examples.assert_means_match(fit.values["means"] - 1.7e9, examples.MEANS.double())


def test_log_prob_reorders_columns_and_validates_shape():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X.numpy() * [1, 2], columns=["a", "b"])
    fit = pyroem.fit(frame, enumerated_model)
    torch.testing.assert_close(fit.log_prob(frame[["b", "a"]]), fit.log_prob(frame))
    with pytest.raises(ValueError, match="rows of shape"):
        fit.log_prob(X[:, :1])


@pytest.mark.parametrize("min_variance", [0.01, 1.5])
def test_variances_stay_within_a_bounded_prior(min_variance, optimizer):
    class BoundedVarianceMixture(MixtureModel):
        def variances_prior(self, like):
            return dist.Uniform(like.new_full((3,), min_variance), 3.0).to_event(1)

    variances = pyroem.fit(2 * X.double(), BoundedVarianceMixture(3), optimizer).mixture.variances
    assert 2.9 < variances.min().item() <= variances.max().item() <= 3
