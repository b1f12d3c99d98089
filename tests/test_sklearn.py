import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from pyroem.sklearn import SphericalGaussianMixture
from tests.helpers import assert_same_mixture, make_blobs

X = make_blobs(900)[0]
OVERLAPPING_MEANS = [[0, 0], [3, 0], [0, 3]]
X_OVERLAP = make_blobs(500, OVERLAPPING_MEANS)[0]
INIT = {"weights_init": [0.2, 0.3, 0.5], "means_init": [[1, 1], [2, 0], [-1, 4]], "precisions_init": [1, 0.5, 2]}


@pytest.mark.filterwarnings("ignore::pyroem.CollapseWarning")
@parametrize_with_checks([SphericalGaussianMixture(), SphericalGaussianMixture(2)])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_attributes_and_methods_match_gaussian_mixture():
    actual = SphericalGaussianMixture(3, random_state=0).fit(X)
    expected = GaussianMixture(3, covariance_type="spherical", means_init=actual.means_, tol=1e-12, reg_covar=0).fit(X)
    for name in ("weights_", "means_", "covariances_", "precisions_", "lower_bound_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)
    for name in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        np.testing.assert_allclose(getattr(actual, name)(X), getattr(expected, name)(X), atol=1e-3)
    samples, labels = actual.sample(3000)
    assert (actual.predict(samples) == labels).mean() > 0.99


@pytest.mark.filterwarnings("ignore::pyroem.CollapseWarning")
def test_grid_search_over_a_pipeline_selects_the_true_component_count():
    pipeline = make_pipeline(StandardScaler(), SphericalGaussianMixture(random_state=0))
    search = GridSearchCV(pipeline, {"sphericalgaussianmixture__n_components": [1, 2, 3]}).fit(X)
    assert search.best_estimator_[-1].n_components == 3


def test_reordered_column_names_raise():
    frame = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match="feature names"):
        SphericalGaussianMixture(3).fit(frame).predict(frame[["b", "a"]])


@pytest.mark.parametrize("batch_size", [20, 3000])
def test_partial_fit_approximates_the_batch_fit(batch_size):
    x, estimator = make_blobs(30_000, [[0, 0], [4, 0], [0, 4]])[0], SphericalGaussianMixture(3, random_state=0)
    estimator = pickle.loads(pickle.dumps(estimator.partial_fit(x[:200])))
    for offset in range(200, len(x), batch_size):
        estimator.partial_fit(x[offset : offset + batch_size])
    assert_same_mixture(estimator.mixture_, SphericalGaussianMixture(3).fit(x).mixture_, 0.05)


@pytest.mark.parametrize("reg_covar", [0, 0.3])
def test_explicit_initialization_matches_scikit_learn_steps_and_warning(reg_covar):
    options = {"covariance_type": "spherical", "reg_covar": reg_covar, "max_iter": 2, "n_init": 2} | INIT
    with pytest.warns(ConvergenceWarning):
        expected = GaussianMixture(3, **options).fit(X_OVERLAP)
    with pytest.warns(ConvergenceWarning):
        actual = SphericalGaussianMixture(3, **options).fit(X_OVERLAP)
    for name in ("weights_", "means_", "covariances_", "precisions_cholesky_", "n_iter_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9)
    assert len(actual.lower_bounds_) == len(expected.lower_bounds_)


@pytest.mark.parametrize("name", INIT)
def test_partial_initialization_reaches_the_optimum(name):
    estimator = SphericalGaussianMixture(3, random_state=0, **{name: INIT[name]}).fit(X_OVERLAP)
    assert estimator.score(X_OVERLAP) == pytest.approx(SphericalGaussianMixture(3).fit(X_OVERLAP).score(X_OVERLAP))


def test_means_init_sets_the_component_order():
    estimator = SphericalGaussianMixture(3, random_state=0, means_init=INIT["means_init"]).fit(X_OVERLAP)
    np.testing.assert_array_less(np.abs(estimator.means_ - OVERLAPPING_MEANS), 0.4)


def test_warm_start_resumes_and_min_variance_is_a_variance_floor(capsys):
    estimator = SphericalGaussianMixture(
        3, max_iter=1, tol=0, warm_start=True, min_variance=1.5, verbose=2, verbose_interval=1, **INIT
    )
    lower_bounds = [estimator.fit(X_OVERLAP).lower_bound_ for _ in range(3)]
    assert lower_bounds[0] < lower_bounds[1] < lower_bounds[2]
    assert estimator.covariances_.min() == 1.5
    assert capsys.readouterr().out.count("Iteration 1") == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("reg_covar", [1e-6, 5e-4, 2e-2])
def test_reg_covar_gives_the_fit_of_scikit_learn(reg_covar, dtype):
    rng = np.random.default_rng(0)
    losses = np.r_[rng.exponential(0.015, 1400), rng.beta(2, 4, 600)][:, None]
    actual = SphericalGaussianMixture(2, reg_covar=reg_covar, random_state=0).fit(losses.astype(dtype))
    options = {"covariance_type": "spherical", "tol": 1e-12, "max_iter": 5000, "random_state": 0}
    expected = GaussianMixture(2, reg_covar=reg_covar, **options).fit(losses)
    assert actual.converged_
    for name in ("weights_", "means_", "covariances_"):
        values = [getattr(fitted, name)[fitted.means_[:, 0].argsort()] for fitted in (actual, expected)]
        np.testing.assert_allclose(*values, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize(("min_variance", "tol"), [(None, None), (None, 0.1), (3, None)])
def test_reg_covar_is_added_before_the_floor(min_variance, tol):
    x = np.random.default_rng(0).normal(size=(200, 2))
    estimator = SphericalGaussianMixture(reg_covar=0.25, min_variance=min_variance, tol=tol).fit(x)
    assert estimator.covariances_.item() == pytest.approx(min_variance or x.var(0).mean() + 0.25)


def test_partial_fit_adds_reg_covar():
    x, estimator = np.random.default_rng(0).normal(size=(12, 5000, 2)), SphericalGaussianMixture(reg_covar=0.5)
    variances = [estimator.partial_fit(batch).covariances_.item() for batch in x]
    np.testing.assert_allclose(variances, 1.5, atol=0.04)


def test_partial_fit_ignores_rows_of_weight_zero():
    estimator = SphericalGaussianMixture(3, random_state=0).partial_fit(X)
    expected = estimator.means_
    np.testing.assert_array_equal(estimator.partial_fit(1e6 * X, sample_weight=np.zeros(len(X))).means_, expected)


def test_assigned_attributes_take_effect():
    fitted, unfitted = SphericalGaussianMixture(3).fit(X_OVERLAP), SphericalGaussianMixture(3)
    expected_labels, expected_bic = fitted.predict(X_OVERLAP), fitted.bic(X_OVERLAP)
    order = np.array([2, 0, 1])
    for name in ("weights_", "means_", "precisions_cholesky_"):
        setattr(unfitted, name, getattr(fitted, name)[order])
        setattr(fitted, name, getattr(fitted, name)[order])
    for estimator in (fitted, unfitted):
        np.testing.assert_array_equal(order[estimator.predict(X_OVERLAP)], expected_labels)
        assert estimator.bic(X_OVERLAP) == pytest.approx(expected_bic)
        # partial_fit preserves the component order.
        actual_labels = order[estimator.partial_fit(X_OVERLAP).predict(X_OVERLAP)]
        assert (actual_labels == expected_labels).mean() > 0.95
    fitted.means_[0] += 100
    assert 0 not in fitted.predict(X_OVERLAP)


def test_impute_matches_the_mixture():
    estimator, incomplete_row = SphericalGaussianMixture(3).fit(X_OVERLAP), np.array([[np.nan, 5.0]])
    np.testing.assert_allclose(estimator.impute(incomplete_row), estimator.mixture_.impute(incomplete_row))
    assert abs(estimator.impute(incomplete_row)[0, 0]) < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance_type": "full"}, "spherical"),
        ({"reg_covar": -1}, "reg_covar"),
        ({"n_init": 10**9}, "n_init must be at most"),
        ({"weights_init": [1, 1, 1]}, "sum to 1"),
        ({"means_init": [[0, 0]]}, "shape"),
        ({"precisions_init": [1, 0, 1]}, "positive"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        SphericalGaussianMixture(3, **options).fit(X_OVERLAP)


@pytest.mark.filterwarnings("ignore::pyroem.ConvergenceWarning")
def test_repeated_single_step_warm_starts_converge():
    estimator = SphericalGaussianMixture(3, max_iter=1, tol=1e-5, warm_start=True, **INIT)
    assert any(estimator.fit(X_OVERLAP).converged_ for _ in range(60))
    assert estimator._n_parameters() == 11
