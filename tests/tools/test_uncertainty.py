import numpy as np
import pytest
import torch

import pyroem
from tests import helpers
from tests.helpers import make_blobs


def test_intervals_have_nominal_coverage():
    true_mixture = helpers.make_mixture([[0, 0], [3.5, 0]], [1, 0.6], [0.6, 0.4])
    x = true_mixture.sample((300, 400)).float()
    result = pyroem.bootstrap(x, pyroem.fit(x, 2, start=true_mixture, batched=True), 200, seed=0)
    for name in ("weights", "means", "variances"):
        estimate, true_value = getattr(result, name), getattr(true_mixture, name)
        coverage = ((estimate.lower <= true_value) & (true_value <= estimate.upper)).double().mean()
        assert coverage.item() == pytest.approx(0.95, abs=0.03)
        torch.testing.assert_close(estimate.standard_error.mean(0), estimate.value.std(0), rtol=0.15, atol=0)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_separated_clusters_have_the_analytic_standard_errors(optimizer, is_weighted, device):
    x = torch.tensor(make_blobs(600, [[0], [30]], [1, 2])[0], device=device)
    options = {"sample_weight": np.full(600, 4)} if is_weighted else {}
    fit = pyroem.fit(x, 2, **options)
    result = pyroem.bootstrap(x, fit, 150, optimizer=optimizer, seed=0, **options)
    weights, _, variances = helpers.get_parameter_arrays(fit.mixture)
    counts = weights * 600 * (4 if is_weighted else 1)
    np.testing.assert_allclose(result.means.standard_error[:, 0].cpu(), np.sqrt(variances / counts), rtol=0.2)
    np.testing.assert_allclose(result.variances.standard_error.cpu(), variances * np.sqrt(2 / counts), rtol=0.25)
    assert "means[1, 0]" in repr(result)


def test_replicates_keep_labels_missing_values_and_fixed_parameters():
    x, labels = make_blobs(300)
    x[::9, 0], labels[20:] = np.nan, -1
    fit = pyroem.fit(x, pyroem.MixtureModel(3, fixed={"variances": {0: 1}}), labels=labels, missing="marginalize")
    result = pyroem.bootstrap(x, fit, 50, labels=labels, seed=0)
    assert result.variances.standard_error[0] == 0
    assert result.means.standard_error.max() < 0.2


def test_data_that_differ_from_the_fit_raise():
    x = make_blobs()[0]
    with pytest.raises(ValueError, match="not the data"):
        pyroem.bootstrap(x[:300], pyroem.fit(x, 3))


def test_cluster_of_three_rows_is_in_every_replicate():
    x = np.r_[make_blobs(100, [[0]])[0], [[30], [31], [32]]]
    result = pyroem.bootstrap(x, pyroem.fit(x, 2), 100, seed=0)
    assert result.used.all()
    assert result.replicates.means.amax((1, 2)).min() >= 30


def test_unconverged_replicates_warn():
    x = make_blobs(300, [[0], [2]])[0]
    with pytest.warns(pyroem.ConvergenceWarning, match="left out"):
        pyroem.bootstrap(x, pyroem.fit(x, 2), 20, optimizer=pyroem.EM(max_iter=2), seed=0)


def bootstrap_small_cluster(row_count, dims, model=2, dataset_count=200):
    """Bootstrap data sets that each have 30 unit rows around 0, and `row_count` around 30."""
    x = np.random.default_rng(0).normal(size=(dataset_count, 30 + row_count, dims))
    x[:, 30:] += 30
    fit = pyroem.fit(x, model, start=helpers.make_mixture([[0] * dims, [30] * dims]), batched=True)
    return pyroem.bootstrap(x, fit, 60, seed=0)


@pytest.mark.parametrize(
    ("row_count", "dims", "model"),
    [(5, 1, 2), (5, 8, 2), (12, 2, 2), (60, 1, 2), (1, 2, pyroem.MixtureModel(2, tied_variance=True))],
)
def test_intervals_cover_a_small_cluster(row_count, dims, model):
    result = bootstrap_small_cluster(row_count, dims, model)
    for estimate, true_value in ((result.means, 30), (result.variances, 1)):
        coverage = ((estimate.lower <= true_value) & (true_value <= estimate.upper))[:, 1].double().mean()
        assert 0.9 <= coverage.item() <= 0.99


@pytest.mark.parametrize("distribution", ["normal", "uniform", "laplace"])
def test_large_clusters_keep_the_width_of_percentile_intervals(distribution):
    x = getattr(np.random.default_rng(0), distribution)(size=(1000, 2))
    result = pyroem.bootstrap(x, pyroem.fit(x, pyroem.MixtureModel(1, background=False)), 2000, seed=0)
    for name in ("means", "variances"):
        lower, upper = np.quantile(getattr(result.replicates, name), [0.025, 0.975], 0)
        estimate = getattr(result, name)
        np.testing.assert_allclose(estimate.upper - estimate.lower, upper - lower, rtol=0.04)


def test_fixed_parameters_have_intervals_of_zero_width():
    model = pyroem.MixtureModel(2, fixed={"means": {0: [0.0]}, "variances": {1: 1.0}})
    result = bootstrap_small_cluster(5, 1, model, dataset_count=2)
    assert result.means.lower[:, 0].tolist() == result.means.upper[:, 0].tolist() == [[0], [0]]
    assert result.variances.lower[:, 1].tolist() == result.variances.upper[:, 1].tolist() == [1, 1]
    assert (result.means.upper - result.means.lower)[:, 1].tolist() == [[pytest.approx(2, abs=1)]] * 2


def test_cluster_of_one_row_has_unbounded_intervals():
    result = bootstrap_small_cluster(1, 1, pyroem.MixtureModel(2, min_variance=0.5), dataset_count=1)
    assert [result.variances.lower[0, 1], result.variances.upper[0, 1]] == [0.5, np.inf]
    assert [result.means.lower[0, 1, 0], result.means.upper[0, 1, 0]] == [-np.inf, np.inf]
