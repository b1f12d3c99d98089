"""Logits, quantiles, conditioning, indexing and export, against SciPy and torch.distributions."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.infer.inspect import get_model_relations
from scipy import stats
from torch.distributions import MixtureSameFamily, kl_divergence

import pyroem
from pyroem import Background, SphericalMixture, SphericalNormal
from tests import helpers

UNIVARIATE_MIXTURE = helpers.make_mixture([[-3], [0], [40]], [0.5, 4, 1e-4], [0.3, 0.6, 0.1])
TRIVARIATE_MIXTURE = SphericalMixture(
    [0.2, 0.8], np.array([[0.0, 1, 2], [3, 1, 0]]), [1, 2], Background(0.1, [1, 1, 1], 30), columns="abc"
)


def make_reference_mixture(logits, means, variances):
    normal = torch.distributions.Independent(torch.distributions.Normal(means, variances.sqrt()[..., None]), 1)
    shape = torch.broadcast_shapes(logits.shape, normal.batch_shape)
    return MixtureSameFamily(torch.distributions.Categorical(logits=logits.expand(shape)), normal.expand(shape))


def assert_gradients_close(actual, expected, inputs, tolerance):
    """Compare the gradients of `actual.mean()` and `expected.mean()` with respect to `inputs`."""
    actual_gradients = torch.autograd.grad(actual.mean(), inputs)
    expected_gradients = torch.autograd.grad(expected.mean(), inputs)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("logit_difference", [90, 110, 2000])
@pytest.mark.parametrize("row_count", [2, 20_000])
def test_underflowing_weights_preserve_density_and_gradients(logit_difference, row_count, device):
    logits = torch.tensor([0.0, -logit_difference], device=device)
    means = torch.tensor([[0.0], [100.0]], device=device)
    inputs = [tensor.clone().requires_grad_() for tensor in (logits, means, torch.ones_like(logits))]
    x = means.repeat(row_count // 2, 1) + 0.5
    actual = SphericalMixture(None, *inputs[1:], logits=inputs[0]).log_prob(x)
    expected = make_reference_mixture(*inputs).log_prob(x)
    torch.testing.assert_close(actual, expected)
    assert_gradients_close(actual, expected, inputs, 1e-3)
    module = pyroem.nn.Mixture(2, 1).to(device)
    module.load_state_dict({"logits": logits, "means": means, "log_variances": 0 * logits})
    torch.testing.assert_close(module(x), expected)


@pytest.mark.parametrize("per_row_names", ["weights", "variances", "weights means variances"])
@pytest.mark.parametrize("offset", [0, 1e3])
def test_per_row_parameters_match_torch(per_row_names, offset, dtype):
    shapes = {"weights": (5,), "means": (5, 9), "variances": (5,)}
    logits, means, log_variances = (
        torch.randn((900, *shape) if name in per_row_names else shape, dtype=dtype) for name, shape in shapes.items()
    )
    means = means + offset * torch.arange(5)[:, None]
    inputs = [tensor.requires_grad_() for tensor in (logits, means, log_variances.exp())]
    x = make_reference_mixture(*inputs).expand((900,)).sample()
    actual = SphericalMixture(logits.softmax(-1), *inputs[1:]).log_prob(x)
    expected = make_reference_mixture(*inputs).log_prob(x)
    torch.testing.assert_close(actual, expected, atol=1e3 * torch.finfo(dtype).eps + 1e-11, rtol=0)
    assert_gradients_close(actual, expected, inputs, 1e-4)


def test_kl_term_of_a_vae_has_finite_gradients():
    latents = torch.tensor([[0.0, 0], [60, 0]], requires_grad=True)
    mixture = SphericalMixture([0.5, 0.5], latents.detach(), 1.0)
    log_responsibilities = mixture.log_responsibilities(latents)
    torch.testing.assert_close(log_responsibilities, torch.tensor([[0.0, -1800], [-1800, 0]]))
    loss = (log_responsibilities.exp() * (log_responsibilities - mixture.logits)).sum()
    (gradient,) = torch.autograd.grad(loss, latents)
    np.testing.assert_array_less(gradient.abs(), np.inf)


def test_cdf_and_icdf_are_accurate_in_the_tails():
    weights, means, variances = helpers.get_parameter_arrays(UNIVARIATE_MIXTURE)
    components = stats.norm(means[:, 0], np.sqrt(variances))
    x = np.array([-60, -20, -3, 0, 5, 40])
    expected_cdf = components.cdf(x[:, None]) @ weights
    for value in (x, x[:, None]):
        np.testing.assert_allclose(UNIVARIATE_MIXTURE.cdf(value), expected_cdf, rtol=1e-11)
    np.testing.assert_allclose(UNIVARIATE_MIXTURE.icdf(expected_cdf), x, atol=1e-9)
    tail_probabilities = 2.0 ** -np.arange(2, 50)
    upper_quantiles = UNIVARIATE_MIXTURE.icdf(1 - tail_probabilities).numpy()
    np.testing.assert_allclose(components.sf(upper_quantiles[:, None]) @ weights, tail_probabilities, rtol=1e-8)
    np.testing.assert_array_equal(UNIVARIATE_MIXTURE.icdf([0, 1, 2]), [-np.inf, np.inf, np.nan])
    with pytest.raises(ValueError, match="marginal"):
        TRIVARIATE_MIXTURE.cdf(0.0)


def test_batched_quantiles_are_differentiable():
    def compute_quantiles(probabilities, means):
        return SphericalMixture([0.4, 0.6], means, [1, 2]).icdf(probabilities)

    inputs = [tensor.double().requires_grad_() for tensor in (torch.tensor([[0.01], [0.7]]), torch.randn(3, 2, 1))]
    torch.autograd.gradcheck(compute_quantiles, inputs, raise_exception=True)


def test_joint_density_is_marginal_times_conditional():
    x = TRIVARIATE_MIXTURE.sample((7,))
    weights, means, variances = (tensor.numpy() for tensor in TRIVARIATE_MIXTURE.components)
    observed = x[:, [2, 0]]
    log_marginal = TRIVARIATE_MIXTURE.marginal(["c", "a"]).log_prob(observed)
    np.testing.assert_allclose(log_marginal, helpers.compute_log_prob(observed, weights, means[:, [2, 0]], variances))
    conditional = TRIVARIATE_MIXTURE.condition([2, 0], observed)
    assert (conditional.batch_shape, conditional.columns) == ((7,), ("b",))
    torch.testing.assert_close(log_marginal + conditional.log_prob(x[:, 1:2]), TRIVARIATE_MIXTURE.log_prob(x))
    imputed = TRIVARIATE_MIXTURE.impute(x.index_fill(1, torch.tensor(1), torch.nan))
    torch.testing.assert_close(imputed, torch.cat([x[:, :1], conditional.mean, x[:, 2:]], 1))


@pytest.mark.parametrize("dims", [[], [0, 0], [3], ["d"], 1])
def test_marginal_rejects_invalid_dims(dims):
    with pytest.raises((TypeError, ValueError), match="dims must"):
        TRIVARIATE_MIXTURE.marginal(dims)


def test_series_with_a_string_index_is_one_row():
    row = pytest.importorskip("pandas").Series({"c": 2.0, "a": 0.0, "b": 1.0})
    torch.testing.assert_close(
        TRIVARIATE_MIXTURE.log_prob(row), TRIVARIATE_MIXTURE.log_prob(TRIVARIATE_MIXTURE.means[0])
    )


def test_batch_indexing_matches_tensor_indexing():
    batch = SphericalMixture(logits=torch.randn(4, 1, 2), means=torch.randn(3, 2, 5), variances=1.0)
    x = torch.randn(5)
    for index in (1, (1, -1), (..., 0), slice(1, 3), torch.tensor([True, False, False, True]), [2, 0]):
        torch.testing.assert_close(batch[index].log_prob(x), batch.log_prob(x)[index])
    with pytest.raises(IndexError, match="no batch"):
        UNIVARIATE_MIXTURE[0]


def test_ragged_batch_matches_separate_fits(optimizer):
    datasets = [helpers.make_blobs(row_count, seed=row_count)[0] for row_count in (90, 400, 37)]
    datasets[1][5] = -999
    fits = pyroem.fit(datasets, 3, optimizer, batched=True, start="search", seed=0)
    for x, actual, labels in zip(datasets, fits, fits.predict(datasets), strict=True):
        expected = pyroem.fit(x, 3, seed=0)
        helpers.assert_same_mixture(actual.mixture, expected.mixture, 1e-3)
        assert (actual.converged, actual.model.background, actual.rows) == (True, expected.model.background, len(x))
        assert actual.bic.item() == pytest.approx(expected.bic.item(), abs=0.05)
        torch.testing.assert_close(labels, actual.predict(x), rtol=0, atol=0)
    with pytest.raises(ValueError, match="Data set 1"):
        pyroem.fit([datasets[0], datasets[1][:, :1]], 3, batched=True)


def test_kl_divergence_and_reconstruction_match_multivariate_normal():
    p, q = SphericalNormal(torch.randn(4, 3), torch.rand(4) + 0.5), SphericalNormal(torch.randn(3), 2.0)
    reference_p, reference_q = (
        torch.distributions.MultivariateNormal(normal.mean, normal.variance.diag_embed()) for normal in (p, q)
    )
    torch.testing.assert_close(kl_divergence(p, q), kl_divergence(reference_p, reference_q))
    for module in (dist, torch.distributions):
        independent_q = module.Independent(module.Normal(q.mean, q.stddev), 1)
        torch.testing.assert_close(kl_divergence(p, independent_q), kl_divergence(reference_p, reference_q))
        torch.testing.assert_close(kl_divergence(independent_q, p), kl_divergence(reference_q, reference_p))
    reconstructed = type(p)(**{name: getattr(p, name) for name in p.arg_constraints})
    torch.testing.assert_close(reconstructed.log_prob(q.mean), reference_p.log_prob(q.mean))


def run_custom_model(x):
    means = pyro.sample("means", dist.Normal(0.0, 5.0).expand([3, 2]).to_event(2))
    logits = pyro.sample("logits", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    scale = pyro.sample("scale", dist.Exponential(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", SphericalMixture(logits=logits, means=means, variances=scale**2), obs=x)
        pyro.sample("normal_obs", SphericalNormal(means[0], scale), obs=x)


def make_program_and_data(program_name):
    x = torch.tensor(helpers.make_blobs(50)[0]).float()
    model = pyroem.MixtureModel(3, prior=pyroem.Prior.from_data(x, 3), background=program_name == "background")
    return {"custom": run_custom_model, "enumerated": model}.get(program_name, model.marginal), x


@pytest.mark.parametrize("program_name", ["custom", "marginal", "background", "enumerated"])
def test_pyro_tracks_site_dependencies(program_name):
    program, x = make_program_and_data(program_name)
    assert "means" in get_model_relations(program, (x,))["sample_sample"]["obs"]


@pytest.mark.parametrize("guide_type", [autoguide.AutoGaussian, autoguide.AutoStructured])
@pytest.mark.parametrize("program_name", ["custom", "marginal", "background"])
def test_structured_autoguides_give_a_finite_loss(program_name, guide_type):
    program, x = make_program_and_data(program_name)
    loss = SVI(program, guide_type(program), pyro.optim.Adam({}), Trace_ELBO()).step(x)
    assert -np.inf < loss < np.inf


class ScoringModule(torch.nn.Module):
    def __init__(self, background):
        super().__init__()
        self.mixture = pyroem.nn.Mixture(3, 4, background=background)

    def forward(self, x):
        mixture = self.mixture.distribution()
        return self.mixture(x), mixture.responsibilities(x), mixture.predict(x)


@pytest.mark.parametrize("background", [False, True])
def test_export_supports_a_dynamic_row_count(background):
    module = ScoringModule(background)
    exported = torch.export.export(
        module, (torch.randn(8, 4),), dynamic_shapes=({0: torch.export.Dim("rows")},)
    ).module()
    for x in (torch.randn(3, 4), torch.randn(9000, 4)):
        torch.testing.assert_close(exported(x), module(x))
