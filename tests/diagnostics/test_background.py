"""Tests of the background component in each public interface."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, Predictive, TraceEnum_ELBO, infer_discrete
from pyro.infer.autoguide import init_to_value

import pyroem
from pyroem import Background, MixtureModel, SphericalMixture
from tests import helpers
from tests.helpers import assert_same_mixture, make_blobs

MEANS = np.array([[0, 0], [7, 0], [0, 7]])
X_CLEAN = make_blobs()[0]
OUTLIER_INDICES = [5, 300, 599]
X_OUTLIERS = X_CLEAN.copy()
X_OUTLIERS[OUTLIER_INDICES] = [[1e3, 0], [-999, -999], [-999, -999]]
X_NOISY = np.r_[X_CLEAN, np.random.default_rng(1).uniform(-15, 22, (90, 2))]
PRIOR = pyroem.Prior(0, 0.01, 2, 2, concentration=3)
MIXTURE = SphericalMixture([0.25, 0.75], np.array([[0.0, 1], [4, 5]]), [0.5, 2], Background(0.1, [2, 2], 400))
JOINT_PARAMETERS = np.array([0.225, 0.675, 0.1]), np.array([[0.0, 1], [4, 5], [2, 2]]), np.array([0.5, 2, 400])


def get_joint_parameters(mixture):
    """Return the weights, means and variances of K + 1 components, of which the last is the background."""
    weights, means, variances = helpers.get_parameter_arrays(mixture)
    weight, mean, variance = (tensor.detach().cpu().numpy() for tensor in mixture.background)
    return np.r_[weights * (1 - weight), weight], np.r_[means, mean[None]], np.r_[variances, variance]


def assert_means_and_outliers(fit, x=X_OUTLIERS):
    np.testing.assert_allclose(helpers.match_components(fit.mixture, MEANS)[1], MEANS, atol=0.3)
    assert fit.outliers(x).nonzero()[:, 0].tolist() == OUTLIER_INDICES


def test_log_prob_includes_the_background_and_labels_exclude_it(device):
    mixture, x = MIXTURE.to(device), torch.tensor(np.r_[X_NOISY, X_OUTLIERS[OUTLIER_INDICES]], device=device)
    rows = x.cpu().numpy()
    expected_log_prob = helpers.compute_log_prob(rows, *JOINT_PARAMETERS)
    np.testing.assert_allclose(mixture.log_prob(x).cpu(), expected_log_prob)
    np.testing.assert_allclose(torch.func.vmap(mixture.log_prob)(x).cpu(), expected_log_prob)
    assert mixture.outliers(x).tolist() == (helpers.compute_log_joint(rows, *JOINT_PARAMETERS).argmax(1) == 2).tolist()
    expected = helpers.compute_responsibilities(rows, *helpers.get_parameter_arrays(mixture))
    np.testing.assert_allclose(mixture.responsibilities(x).cpu(), expected, atol=1e-9)
    assert mixture.predict(x).tolist() == expected.argmax(1).tolist()
    assert mixture.clusters.background is None
    assert not mixture.clusters.outliers(x).any()


def test_samples_and_moments_include_the_background():
    rows, labels = MIXTURE.expand((2,)).sample_with_components((100_000,))
    np.testing.assert_allclose((labels == -1).double().mean(0), 0.1, atol=0.004)
    np.testing.assert_allclose(rows[labels == -1].var(0), 400, rtol=0.04)
    np.testing.assert_allclose(MIXTURE.mean, JOINT_PARAMETERS[0] @ JOINT_PARAMETERS[1])
    np.testing.assert_allclose(MIXTURE.variance, rows.flatten(0, 1).var(0), rtol=0.04)


@pytest.mark.parametrize("fields", [(1.5, [0, 0], 1), (0.1, [0, 0], 0), (0.1, [0, 0, 0], 1)])
def test_invalid_background_raises(fields):
    with pytest.raises(ValueError, match="background"):
        SphericalMixture([1.0], [[0.0, 0.0]], [1.0], Background(*fields))
    with pytest.raises(ValueError, match="background must be"):
        MixtureModel(2, background="yes")


def test_fit_is_a_fixed_point_of_the_reference_em_step(optimizer, device):
    fit = helpers.fit_and_assert_monotone(
        torch.tensor(X_NOISY, device=device), MixtureModel(3, background=True), optimizer, seed=0
    )
    weights, means, variances = get_joint_parameters(fit.mixture)
    np.testing.assert_array_equal(means[3], np.quantile(X_NOISY, 0.5, 0, method="lower"))
    responsibilities = helpers.compute_responsibilities(X_NOISY, weights, means, variances)
    counts = responsibilities.sum(0)
    squared_errors = np.square(X_NOISY[:, None] - means).mean(-1)
    np.testing.assert_allclose(responsibilities.mean(0), weights, rtol=2e-3)
    np.testing.assert_allclose((responsibilities.T @ X_NOISY / counts[:, None])[:3], means[:3], atol=1e-3)
    np.testing.assert_allclose((responsibilities * squared_errors).sum(0) / counts, variances, rtol=2e-3)
    log_likelihood = helpers.compute_log_prob(X_NOISY, weights, means, variances).sum()
    assert fit.bic.item() == pytest.approx((11 + 2) * np.log(690) - 2 * log_likelihood)


@pytest.mark.parametrize(
    "options",
    [
        {"start": "search"},
        {"start": "kmeans++"},
        {"start": "spectral"},
        {"start": "random", "restarts": 5},
        {"model": MixtureModel(3, tied_variance=True)},
        {"model": MixtureModel(3, prior=PRIOR)},
        {"model": MixtureModel(3, fixed={"means": MEANS, "variances": 1})},
        {"model": MixtureModel(3, fixed={"variances": [1, 1, 1]})},
        {"model": MixtureModel(3, fixed={"weights": [0.3, 0.3, 0.4]})},
        {"model": MixtureModel(3, background=True), "start": helpers.make_mixture(MEANS)},
        {"sample_weight": 1 + np.arange(600) % 3},
        {"sample_weight": np.full(600, 1 / 600)},
        {"labels": np.where(np.arange(600) % 50 == 1, make_blobs()[1], -1)},
        {"x": np.where(np.arange(1200).reshape(600, 2) % 7 == 1, np.nan, X_OUTLIERS), "missing": "marginalize"},
        {"x": X_OUTLIERS.astype(np.float32)},
        {"x": np.array_split(X_OUTLIERS, 7)},
    ],
    ids=lambda options: "+".join(options),
)
def test_outliers_are_detected_with_each_option(options, optimizer):
    options = {"x": X_OUTLIERS, "model": 3, "seed": 0} | options
    assert_means_and_outliers(pyroem.fit(optimizer=optimizer, **options), options["x"])


@pytest.mark.parametrize("outlier_count", [1, 200])
def test_outliers_are_detected_in_a_large_dataset(outlier_count, optimizer, device):
    x = make_blobs(300_000, dtype=np.float32)[0]
    x[1000 : 1000 + outlier_count, 0] = np.random.default_rng(0).uniform(-1e5, 1e5, outlier_count)
    fit = pyroem.fit(torch.tensor(x, device=device), 3, optimizer, seed=0)
    np.testing.assert_allclose(helpers.match_components(fit.mixture, MEANS)[2], 1, rtol=0.02)
    assert fit.outliers(x).sum() == outlier_count


def test_outlier_between_distant_clusters_is_detected():
    x = np.r_[make_blobs(600, 300 * MEANS)[0], [[700, 700]]]
    assert pyroem.fit(x, 3, seed=0).outliers(x).nonzero().tolist() == [[600]]


@pytest.mark.parametrize(("group_size", "component_count", "expected_count"), [(30, 4, 0), (7, 4, 0), (7, 3, 7)])
def test_distant_group_is_background_only_if_small_and_no_component_is_free(
    group_size, component_count, expected_count
):
    x = np.r_[make_blobs(2000)[0], make_blobs(group_size, [[300, 300]])[0]]
    assert pyroem.fit(x, component_count, seed=0).outliers(x).sum() == expected_count


MCLUST_DATASETS = json.loads((Path(__file__).parents[1] / "fixtures" / "mclust.json").read_text(encoding="utf-8"))[
    "data"
]
RNG = np.random.default_rng(0)
OUTLIER_FREE_DATASETS = MCLUST_DATASETS | {
    "clean": X_CLEAN,
    "log-normal": RNG.lognormal(0, 1.5, 5000),
    "mostly zeros": np.r_[np.zeros(2000), RNG.lognormal(8, 1, 60).round()],
}


@pytest.mark.parametrize("component_count", [2, 3])
@pytest.mark.parametrize("name", OUTLIER_FREE_DATASETS)
def test_auto_background_does_not_change_a_fit_without_outliers(name, component_count):
    x = OUTLIER_FREE_DATASETS[name]
    actual = pyroem.fit(x, MixtureModel(component_count, background="auto"), seed=0)
    expected = pyroem.fit(x, MixtureModel(component_count, background=False), seed=0)
    assert actual.mixture.background is None
    assert actual.model.background is False
    torch.testing.assert_close(actual.history, expected.history, rtol=0, atol=0)


def test_initial_mixture_determines_the_auto_background():
    fit = pyroem.fit(X_OUTLIERS, 3, seed=0)
    assert pyroem.fit(X_OUTLIERS, 3, start=fit.mixture).history[0].item() == pytest.approx(fit.history[-1].item())
    assert pyroem.fit(X_CLEAN, MixtureModel(3, background=False), start=fit.mixture).mixture.background is None
    assert pyroem.fit(X_OUTLIERS, 3, pyroem.EM(0, 0), start=fit.mixture.clusters).mixture.background is None


def test_background_is_enabled_per_dataset_in_a_batch(optimizer, device):
    x = torch.tensor(np.stack([X_OUTLIERS, X_CLEAN, 10 * X_OUTLIERS]), device=device)
    fit = pyroem.fit(x, 3, optimizer, batched=True, seed=0)
    assert fit.outliers(x).sum(1).tolist() == [3, 0, 3]
    assert "2 with a background" in repr(fit)
    for result in (fit, pyroem.fit(x, 3, optimizer, batched=True, start=fit.mixture)):
        assert result.mixture.background.weight[1] == 0
        torch.testing.assert_close(result.bic, torch.stack([pyroem.fit(dataset, 3).bic for dataset in x]))
        torch.testing.assert_close(result.log_prob(x).sum(1), result.log_likelihood)


@pytest.mark.parametrize("prior", [None, PRIOR], ids=["flat", "prior"])
def test_pyro_model_includes_the_background(prior):
    x = torch.tensor(X_OUTLIERS)
    fit = pyroem.fit(x, MixtureModel(3, prior=prior), seed=0)
    for program in (fit.model, fit.model.marginal):
        conditioned = poutine.condition(program, fit.model.site_values(fit.mixture))
        elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
        assert -elbo.loss(conditioned, lambda x: None, x) == pytest.approx(fit.history[-1].item())
    inferred = infer_discrete(poutine.condition(fit.model, fit.model.site_values(fit.mixture)), -2, temperature=0)
    assignments = poutine.trace(inferred).get_trace(x).nodes["assignment"]["value"]
    assert (assignments == 3).nonzero()[:, 0].tolist() == OUTLIER_INDICES
    enumerated = pyroem.fit(x, MixtureModel(3, prior=prior), pyroem.GradientMAP(enumerate=True), start="kmeans++")
    assert_same_mixture(enumerated.mixture, fit.mixture, 1e-3)


def test_nuts_and_predictive_sample_the_background():
    x = torch.tensor(X_OUTLIERS)
    fit = pyroem.fit(x, MixtureModel(3, prior=PRIOR), seed=0)
    init_strategy = init_to_value(values=fit.model.site_values(fit.mixture))
    mcmc = MCMC(NUTS(fit.model.marginal, init_strategy=init_strategy, max_tree_depth=3), 10, 10, disable_progbar=True)
    mcmc.run(x)
    assert 0 < mcmc.get_samples()["background_weight"].max() < 0.05
    assert Predictive(fit.model, mcmc.get_samples(), parallel=True)(rows=4, dims=2)["obs"].shape == (10, 4, 2)
    assert "background_weight" not in poutine.trace(MixtureModel(3, prior=PRIOR)).get_trace(x)


def test_overridden_marginal_without_a_background_raises():
    class ModelWithoutBackground(MixtureModel):
        def marginal(self, x):
            mixture = SphericalMixture(*self.sample_parameters(x))
            with pyro.plate("rows", len(x)):
                pyro.sample("obs", mixture, obs=x)

    with pytest.raises(TypeError, match="sample_background"):
        pyroem.fit(X_NOISY, ModelWithoutBackground(3, background=True), pyroem.GradientMAP())


@pytest.mark.parametrize("model", [MixtureModel(3), MixtureModel(3, True, PRIOR, fixed={"weights": [0.3, 0.3, 0.4]})])
def test_gradients_match_finite_differences(model):
    x = torch.tensor(X_NOISY[::8], requires_grad=True)
    start = pyroem.fit(x, model.with_background(True), seed=0).mixture

    def compute_fit_outputs(x):
        mixture = pyroem.fit(x, model, start=start, differentiable=True).mixture
        return mixture.means, mixture.variances, mixture.background.weight, mixture.background.variance

    assert torch.autograd.gradcheck(compute_fit_outputs, (x,), fast_mode=True)


def test_tools_and_wrappers_preserve_the_background():
    fit = pyroem.fit(X_OUTLIERS, 3, seed=0)
    assert "background, with 3.0 of the rows" in repr(fit)
    for run in pyroem.compare(X_OUTLIERS, 3, seed=0).values():
        assert_means_and_outliers(run.fit)
    assert_means_and_outliers(pyroem.select(X_OUTLIERS, range(1, 7), seed=0).best)
    assert pyroem.select(X_NOISY, range(1, 7), background=True, seed=0).best.model.components == 3
    chunks = iter(np.array_split(X_OUTLIERS, 6))
    assert_means_and_outliers(pyroem.fit(chunks, 3, pyroem.OnlineEM(warm_up=400), seed=0))
    assert pyroem.bootstrap(X_OUTLIERS, fit, 100, seed=0).means.standard_error.max() < 0.1
    torch.testing.assert_close(pyroem.nn.Mixture.from_fit(fit)(torch.tensor(X_OUTLIERS)), fit.log_prob(X_OUTLIERS))

    estimator = pyroem.sklearn.SphericalGaussianMixture(3, random_state=0).fit(X_OUTLIERS)
    assert estimator.bic(X_OUTLIERS) == pytest.approx(fit.bic.item())
    assert np.flatnonzero(estimator.partial_fit(X_OUTLIERS).outliers(X_OUTLIERS)).tolist() == OUTLIER_INDICES


@pytest.mark.parametrize("dimension_count", [1, 2])
def test_plot_marks_the_background_rows(dimension_count):
    x = np.r_[make_blobs(50_000)[0], X_OUTLIERS[OUTLIER_INDICES]][:, :dimension_count]
    ax = pyroem.plot.mixture(pyroem.fit(x, 1 + dimension_count, seed=0), x)
    (markers,) = (collection for collection in ax.collections if collection.get_label() == "background")
    np.testing.assert_array_equal(markers.get_offsets()[:, :dimension_count], x[-3:])
    plt.close("all")
