"""Sample weights, missing values, labels and fixed parameters, separately and combined."""

import numpy as np
import pytest
import torch
from scipy import optimize

import pyroem
from tests import helpers
from tests.helpers import assert_same_mixture, make_blobs

MEANS = np.array([[0, 0, 0], [5, 0, 5], [0, 5, 5]], float)
X, LABELS = make_blobs(450, MEANS)
X_MISSING = np.where(np.random.default_rng(1).random(X.shape) < 0.25, np.nan, X)
COUNTS = np.random.default_rng(2).integers(0, 4, len(X))


@pytest.mark.parametrize("prior", [None, pyroem.Prior(0, 1, 2, 3, 4)], ids=["flat", "prior"])
@pytest.mark.parametrize("row_count", [450, 30_000])
def test_integer_weights_equal_repeated_rows(optimizer, prior, row_count):
    x, counts = make_blobs(row_count, MEANS)[0], np.resize(COUNTS, row_count)
    model = pyroem.MixtureModel(3, prior=prior)
    actual = pyroem.fit(x, model, optimizer, sample_weight=counts, seed=0)
    expected = pyroem.fit(x.repeat(counts, 0), model, optimizer, seed=0)
    assert_same_mixture(actual.mixture, expected.mixture, 1e-5)
    for name in ("log_likelihood", "bic", "aic", "icl"):
        assert getattr(actual, name).item() == pytest.approx(getattr(expected, name).item())


def test_zero_weight_rows_are_ignored(optimizer):
    x, weights = np.r_[X, np.full((50, 3), 1e6)], np.r_[np.ones(len(X)), np.zeros(50)]
    assert_same_mixture(pyroem.fit(x, 3, optimizer, sample_weight=weights).mixture, pyroem.fit(X, 3).mixture, 1e-4)


def test_normalized_weights_fit_but_raise_where_row_counts_are_required(optimizer):
    normalized_weights = COUNTS / COUNTS.sum()
    fit = pyroem.fit(X, 3, optimizer, sample_weight=normalized_weights)
    assert_same_mixture(fit.mixture, pyroem.fit(X, 3, sample_weight=COUNTS).mixture, 1e-4)
    for action in (
        lambda: fit.bic,
        lambda: pyroem.select(X, [2, 3], sample_weight=normalized_weights),
        lambda: pyroem.fit(X, pyroem.MixtureModel(3, prior=pyroem.Prior(0, 1, 1, 1)), sample_weight=normalized_weights),
    ):
        with pytest.raises(ValueError, match="counts"):
            action()


def test_fit_with_missing_values_matches_the_scipy_optimum(optimizer):
    def compute_loss(vector):
        logits, means, log_variances = np.split(vector, [3, 12])
        weights = np.exp(logits) / np.exp(logits).sum()
        return -helpers.compute_log_prob(X_MISSING, weights, means.reshape(3, 3), np.exp(log_variances)).sum()

    fit = pyroem.fit(X_MISSING, 3, optimizer, missing="marginalize")
    expected = -optimize.minimize(compute_loss, np.r_[[0] * 3, MEANS.ravel(), [0] * 3]).fun
    assert fit.log_likelihood.item() == pytest.approx(expected, abs=1e-4)


def test_scores_and_imputation_with_missing_values_match_the_reference():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X_MISSING).convert_dtypes()
    fit = pyroem.fit(frame, 3, missing="marginalize")
    parameters = helpers.get_parameter_arrays(fit.mixture)
    _, means, variances = parameters
    responsibilities = helpers.compute_responsibilities(X_MISSING, *parameters)
    np.testing.assert_allclose(fit.log_prob(frame), helpers.compute_log_prob(X_MISSING, *parameters), atol=1e-12)
    np.testing.assert_allclose(fit.responsibilities(frame), responsibilities, atol=1e-12)
    np.testing.assert_allclose(fit.impute(frame), np.where(np.isnan(X_MISSING), responsibilities @ means, X_MISSING))
    actual = fit.mixture.responsibilities(frame, missing="marginalize")
    np.testing.assert_allclose(actual, responsibilities, atol=1e-12)
    assert fit.impute(pd.DataFrame([[0.0, None, pd.NA]])).isfinite().all()
    x = torch.tensor(X_MISSING, requires_grad=True)
    np.testing.assert_allclose(fit.responsibilities(x).detach(), responsibilities, atol=1e-12)
    fit.log_prob(x).sum().backward()
    expected_gradient = (responsibilities[..., None] * (means - X_MISSING[:, None]) / variances[:, None]).sum(1)
    np.testing.assert_allclose(x.grad, np.nan_to_num(expected_gradient), atol=1e-12)


def test_fully_missing_rows_do_not_change_the_criteria(optimizer):
    padded_fit = pyroem.fit(np.r_[X, np.full((300, 3), np.nan)], 3, optimizer, missing="marginalize")
    assert padded_fit.bic.item() == pytest.approx(pyroem.fit(X, 3).bic.item())
    assert padded_fit.icl.item() == pytest.approx(pyroem.fit(X, 3).icl.item())


@pytest.mark.parametrize("start", ["search", "kmeans++", "random"])
def test_fully_labelled_fit_equals_the_class_statistics(optimizer, start):
    labels = (LABELS + (np.arange(len(X)) % 10 == 0)) % 3
    fit = pyroem.fit(X, 3, optimizer, labels=labels, start=start)
    weights, means, variances = helpers.get_parameter_arrays(fit.mixture)
    for k in range(3):
        rows = X[labels == k]
        expected = [len(rows) / len(X), *rows.mean(0), rows.var(0).mean()]
        np.testing.assert_allclose([weights[k], *means[k], variances[k]], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("row_count", [450, 40_000])
def test_partial_labels_set_the_component_order(optimizer, seed, row_count):
    x, true_labels = make_blobs(row_count, MEANS)
    labels = np.full(row_count, -1)
    for k in (0, 2):
        labels[np.flatnonzero(true_labels == k)[:2]] = k
    np.testing.assert_allclose(pyroem.fit(x, 3, optimizer, labels=labels, seed=seed).mixture.means, MEANS, atol=0.25)


def test_fixed_means_are_returned_exactly(optimizer, dtype):
    fixed_means = torch.tensor(MEANS + 0.3, dtype=dtype)
    fit = pyroem.fit(torch.tensor(X, dtype=dtype), pyroem.MixtureModel(3, fixed={"means": fixed_means}), optimizer)
    torch.testing.assert_close(fit.mixture.means, fixed_means, rtol=0, atol=0)
    responsibilities = helpers.compute_responsibilities(X, *helpers.get_parameter_arrays(fit.mixture))
    squared_errors = ((X[:, None] - fixed_means.numpy()) ** 2).mean(-1)
    expected_variances = (responsibilities * squared_errors).sum(0) / responsibilities.sum(0)
    np.testing.assert_allclose(fit.mixture.variances, expected_variances, rtol=1e-3)
    assert fit.free_parameters == 5


@pytest.mark.parametrize("seed", range(3))
def test_fixing_one_component_leaves_the_others_at_an_em_fixed_point(optimizer, seed):
    model = pyroem.MixtureModel(3, fixed={"means": {1: MEANS[1]}, "weights": {1: 0.25}, "variances": {1: 1.5}})
    fit = pyroem.fit(X, model, optimizer, seed=seed)
    weights, means, variances = helpers.get_parameter_arrays(fit.mixture)
    assert (weights[1], means[1].tolist(), variances[1]) == (0.25, MEANS[1].tolist(), 1.5)
    next_parameters = helpers.take_em_step(X, weights, means, variances)
    free_weights, free_means, free_variances = (parameter[[0, 2]] for parameter in next_parameters)
    np.testing.assert_allclose(weights[[0, 2]], 0.75 * free_weights / free_weights.sum(), atol=1e-4)
    np.testing.assert_allclose(np.c_[means, variances][[0, 2]], np.c_[free_means, free_variances], atol=1e-4)
    np.testing.assert_allclose(helpers.match_components(fit.mixture, MEANS)[1], MEANS, atol=0.25)


@pytest.mark.parametrize("start", ["search", "kmeans++"])
def test_batch_with_all_features_matches_separate_fits(optimizer, start, device):
    labels = np.where(np.arange(len(X)) < 30, LABELS, -1)
    model = pyroem.MixtureModel(3, prior=pyroem.Prior(0, 0.1, 2, 1), fixed={"variances": {0: 1.0}})
    x, weights = torch.tensor(np.stack([X_MISSING, X]), device=device), np.stack([COUNTS, COUNTS[::-1]])
    fit = pyroem.fit(
        x, model, optimizer, start=start, batched=True, sample_weight=weights, labels=labels, missing="marginalize"
    )
    for index in range(2):
        rows = x[index].cpu().numpy().repeat(weights[index], 0)
        expected = pyroem.fit(rows, model, labels=labels.repeat(weights[index]), missing="marginalize")
        torch.testing.assert_close(fit.mixture.means[index].cpu(), expected.mixture.means, atol=1e-3, rtol=0)
