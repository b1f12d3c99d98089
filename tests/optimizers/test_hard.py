"""`HardEM` and `fit_kmeans`."""

import numpy as np
import pytest
import torch

import pyroem
from pyroem import HardEM, MixtureModel
from tests import helpers
from tests.helpers import make_blobs

X, LABELS = make_blobs(600, [[0, 0], [3, 0], [0, 3]])


def compute_squared_error(fit, x):
    return np.square(x[:, None] - fit.mixture.means.numpy()).sum(-1).min(-1).sum()


@pytest.mark.parametrize(("row_count", "dims", "count"), [(500, 3, 7), (9000, 5, 12), (9000, 40, 70)])
def test_steps_equal_lloyds_in_scikit_learn(row_count, dims, count):
    cluster = pytest.importorskip("sklearn.cluster")
    x = np.random.default_rng(0).normal(size=(row_count, dims))
    expected = cluster.KMeans(count, init=x[:count], max_iter=6, tol=0).fit(x)
    fit = pyroem.fit_kmeans(x, count, start=torch.tensor(x[:count]), max_iter=6, tol=0)
    np.testing.assert_allclose(fit.mixture.means, expected.cluster_centers_, atol=1e-10)
    np.testing.assert_array_equal(fit.predict(x), expected.labels_)


@pytest.mark.parametrize("tied_variance", [False, True])
def test_history_is_the_classification_likelihood(tied_variance, device):
    fit = pyroem.fit(torch.tensor(X, device=device), MixtureModel(3, tied_variance), HardEM(), start="random", seed=0)
    parameters = helpers.get_parameter_arrays(fit.mixture)
    log_joint = helpers.compute_log_joint(X, *parameters)
    assert fit.history[-1].item() == pytest.approx(log_joint.max(-1).sum())
    assert fit.log_likelihood.item() == pytest.approx(helpers.compute_log_prob(X, *parameters).sum())
    assert fit.entropy.item() == pytest.approx((helpers.compute_log_prob(X, *parameters) - log_joint.max(-1)).sum())
    np.testing.assert_array_less(-1e-9, np.diff(fit.history.cpu()))
    np.testing.assert_allclose(parameters[1], [X[log_joint.argmax(-1) == k].mean(0) for k in range(3)])


@pytest.mark.parametrize("repeat_count", [1, 30])
def test_weights_streams_and_batches_give_the_fit_of_the_plain_rows(repeat_count, device):
    x, weights = (
        torch.tensor(X, device=device).repeat(repeat_count, 1),
        torch.arange(600 * repeat_count, device=device) % 3,
    )
    options = {"model": 3, "optimizer": HardEM(5, 0), "start": x[:3]}
    repeated = x.repeat_interleave(weights, 0)
    expected = pyroem.fit(repeated, **options)
    for actual in (
        pyroem.fit(x, sample_weight=weights, **options),
        pyroem.fit(list(repeated.chunk(4)), **options),
        pyroem.fit(torch.stack([x, repeated]), batched=True, **options)[1],
    ):
        torch.testing.assert_close(actual.mixture.means, expected.mixture.means)
        torch.testing.assert_close(actual.log_likelihood, expected.log_likelihood)


def test_restarts_on_weighted_rows_with_missing_values_report_the_mixtures_likelihood(device):
    x, weights = torch.tensor(X, device=device), torch.arange(600, device=device) % 3
    x[::7, 0] = x[::10, 1] = torch.nan
    fit = pyroem.fit_kmeans(x, 3, sample_weight=weights, missing="marginalize", restarts=2, seed=0)
    torch.testing.assert_close(fit.log_likelihood, (fit.log_prob(x) * weights).sum())
    means = np.array([[0, 0], [3, 0], [0, 3]])
    np.testing.assert_allclose(helpers.match_components(fit.mixture, means)[1], means, atol=0.5)


def test_a_tree_start_leaves_no_code_unused():
    x = make_blobs(20_000, np.random.default_rng(0).normal(0, 3, (256, 32)))[0]
    assert len(pyroem.fit_kmeans(x, 256, start="tree", max_iter=0, tol=0, seed=0).predict(x).unique()) == 256


@pytest.mark.parametrize("count", [1, 2, 3, 600])
def test_scaling_and_shifting_the_rows_scales_the_error(count):
    x = np.random.default_rng(0).normal(size=(12_000, 3))
    expected = compute_squared_error(pyroem.fit_kmeans(x, count, seed=0), x)
    moved = (1e-6 * (x + 1000)).astype(np.float32)
    assert 1e12 * compute_squared_error(pyroem.fit_kmeans(moved, count, seed=0), moved) == pytest.approx(expected, 0.02)


@pytest.mark.parametrize(
    ("draw_rows", "count"),
    [
        (lambda rng: rng.normal(size=(5000, 1)), 16),
        (lambda rng: rng.standard_t(3, (5000, 1)), 128),
        (lambda rng: rng.standard_t(3, (5000, 4)), 32),
        (lambda rng: make_blobs(4000, rng.normal(0, 3, (40, 16)))[0], 40),
    ],
)
def test_the_error_is_no_more_than_scikit_learns_and_every_code_is_used(draw_rows, count):
    cluster, x = pytest.importorskip("sklearn.cluster"), draw_rows(np.random.default_rng(1))
    fit = pyroem.fit_kmeans(x, count, seed=0)
    assert compute_squared_error(fit, x) <= cluster.KMeans(count, random_state=0).fit(x).inertia_
    assert len(fit.predict(x).unique()) == count
    assert fit.mixture.background is None


def test_codes_that_start_unused_move_to_rows(device):
    x = torch.tensor(np.repeat(X[:40], 5, 0), device=device)
    fit = pyroem.fit_kmeans(x, 12, start=torch.full((12, 2), 100.0, device=device))
    assert len(fit.predict(x).unique()) == 12
    np.testing.assert_array_less(-1e-9, np.diff(fit.history.cpu()))


def test_each_dataset_of_a_batch_gets_its_own_codebook(device):
    means = np.array([[0, 0], [9, 0], [0, 9]])
    x = make_blobs(300, means)[0]
    fit = pyroem.fit_kmeans(torch.tensor(np.stack([x, x + 50]), device=device), 3, batched=True, seed=0)
    for index in range(2):
        np.testing.assert_allclose(
            helpers.match_components(fit[index].mixture, means + 50 * index)[1], means + 50 * index, atol=0.3
        )


def test_compare_runs_it_beside_em():
    runs = pyroem.compare(X, 3, [pyroem.EM(), HardEM()], seed=0)
    assert runs["HardEM"].fit.history[-1] < runs["HardEM"].fit.log_likelihood < runs["EM"].fit.log_likelihood


@pytest.mark.parametrize("options", [{"differentiable": True}, {"model": lambda x: None}])
def test_gradients_and_programs_are_refused(options):
    with pytest.raises(ValueError, match="HardEM"):
        pyroem.fit(**{"x": torch.tensor(X), "model": 3, "optimizer": HardEM()} | options)


def test_codes_on_one_repeated_row_move_to_other_rows():
    x = np.r_[np.zeros((5000, 2)), X[:300]]
    assert len(pyroem.fit_kmeans(x, 256, start="tree", seed=0).predict(x).unique()) == 256


def test_a_hard_fit_has_no_intervals():
    with pytest.raises(TypeError, match="HardEM"):
        pyroem.bootstrap(X, pyroem.fit_kmeans(X, 3, seed=0), 5)
