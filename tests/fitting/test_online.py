import numpy as np
import pytest
import torch

import pyroem
from pyroem.core import Rows
from pyroem.data.reservoir import Reservoir
from tests.helpers import assert_same_mixture, make_blobs

MEANS = np.random.default_rng(0).normal(0, 2.5, (6, 3))


@pytest.mark.parametrize(
    "model",
    [
        pyroem.MixtureModel(6),
        pyroem.MixtureModel(6, True, pyroem.Prior(0, 1, 2, 1)),
        pyroem.MixtureModel(6, fixed={"means": MEANS}),
    ],
    ids=repr,
)
@pytest.mark.parametrize("offset", [0, 1e4])
def test_one_pass_approximates_the_batch_fit(model, offset):
    x = make_blobs(500_000, MEANS + offset * (not model.fixed), dtype=np.float32)[0]
    model = pyroem.MixtureModel(6, True) if offset and model.prior else model
    fit = pyroem.fit((chunk for chunk in np.array_split(x, 77)), model, pyroem.OnlineEM(), seed=0)
    exact_log_likelihood = fit.log_prob(x).double().sum()
    assert (fit.rows, fit.passes) == (len(x), 1)
    assert pyroem.fit(x, model, seed=0).log_likelihood - exact_log_likelihood < 3e-4 * len(x)
    assert fit.log_likelihood.item() == pytest.approx(exact_log_likelihood.item(), rel=2e-3)


def test_weights_and_missing_values_match_the_batch_fit():
    x = make_blobs(100_000)[0]
    x[::5, 0] = np.nan
    weights = 1 + 2 * (x[:, 1] > 3.5)
    options = {"sample_weight": weights, "missing": "marginalize", "seed": 0}
    actual = pyroem.fit(x, 3, pyroem.OnlineEM(), **options)
    expected = pyroem.fit(x, 3, **options)
    assert_same_mixture(actual.mixture, expected.mixture, 0.03)


def test_stream_shorter_than_the_warm_up_is_fitted_exactly():
    x = make_blobs()[0]
    actual = pyroem.fit(iter([x]), 3, pyroem.OnlineEM(), seed=0)
    expected = pyroem.fit(x, 3, seed=0)
    assert_same_mixture(actual.mixture, expected.mixture, 0)


def fit_with_online_em(x, component_count, chunk_size):
    chunks = iter(np.array_split(x, len(x) // chunk_size))
    return pyroem.fit(chunks, component_count, pyroem.OnlineEM(), seed=0).mixture


def fit_with_partial_fit(x, component_count, chunk_size):
    estimator = pyroem.sklearn.SphericalGaussianMixture(component_count, random_state=0)
    for chunk in np.array_split(x, len(x) // chunk_size):
        estimator.partial_fit(chunk)
    return estimator.mixture_


def make_blobs_sorted_by_label(means):
    x, labels = make_blobs(90_000, means)
    return x[labels.argsort()]


NONSTATIONARY_STREAMS = {
    "sorted by cluster": lambda: (make_blobs_sorted_by_label([[0, 0], [7, 0], [0, 7]]), 3),
    "sorted by overlapping cluster": lambda: (make_blobs_sorted_by_label(MEANS), 6),
    "too few components": lambda: (make_blobs_sorted_by_label(MEANS), 1),
    "sorted by a column": lambda: (np.sort(make_blobs(90_000, [[0], [5], [12]])[0], 0), 3),
    "slow drift": lambda: (make_blobs(400_000)[0] + np.linspace(0, 5, 400_000)[:, None], 3),
    "a late, small cluster": lambda: (np.r_[make_blobs(90_000)[0], make_blobs(300, [[30, 30]])[0]], 4),
    "a sentinel in mid-stream": lambda: (np.insert(make_blobs_sorted_by_label(MEANS), 40_000, -999, 0), 6),
}


@pytest.mark.parametrize("chunk_size", [250, 9000])
@pytest.mark.parametrize("fit_stream", [fit_with_online_em, fit_with_partial_fit])
@pytest.mark.parametrize("name", NONSTATIONARY_STREAMS)
def test_nonstationary_stream_approximates_the_batch_fit(name, fit_stream, chunk_size):
    x, component_count = NONSTATIONARY_STREAMS[name]()
    expected = pyroem.fit(x, component_count, seed=0).log_likelihood / len(x)
    actual = fit_stream(x, component_count, chunk_size).log_prob(x).mean()
    assert expected - actual < 0.02


@pytest.mark.parametrize("fit_stream", [fit_with_online_em, fit_with_partial_fit])
def test_late_outlier_is_assigned_to_the_background(fit_stream):
    x = np.insert(make_blobs(100_000)[0], 60_000, -999, 0)
    mixture = fit_stream(x, 3, 1000)
    assert mixture.outliers(x).nonzero().tolist() == [[60_000]]
    np.testing.assert_allclose(mixture.variances, 1, atol=0.05)


def test_partial_fit_resumes_from_a_batch_fit():
    x = make_blobs_sorted_by_label([[0, 0], [7, 0], [0, 7]])
    estimator = pyroem.sklearn.SphericalGaussianMixture(3, random_state=0).fit(x[:50_000]).partial_fit(x[50_000:])
    np.testing.assert_allclose(estimator.weights_, 1 / 3, atol=0.02)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_reservoir_sample_is_bounded_and_unbiased(is_weighted):
    x, reservoir = torch.arange(200_000.0).view(1, -1, 1), Reservoir(4000, np.random.default_rng(0))
    weights = 1 + 9 * (x[..., 0] < 20_000) if is_weighted else torch.ones_like(x[..., 0])
    for offset in range(0, 200_000, 500):
        reservoir.add_block(Rows(x, weights.float() if is_weighted else None).take(slice(offset, offset + 500)))
    (block,) = reservoir.get_sample_blocks()
    assert block.values.shape[1] == 4000
    actual, expected = (
        np.histogram(values.ravel(), 4, (0, 2e5), weights=row_weights.ravel())[0]
        for values, row_weights in (block[:2], (x, weights))
    )
    np.testing.assert_allclose(actual, expected, rtol=0.12)


def test_error_reports_the_stream_index_of_an_infinite_value():
    x = make_blobs(50_000)[0]
    x[45_678, 1] = np.inf
    with pytest.raises(ValueError, match="row 45678, column 1"):
        pyroem.fit(iter(np.array_split(x, 9)), 3, pyroem.OnlineEM())
