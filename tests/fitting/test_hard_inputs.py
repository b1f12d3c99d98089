"""Degenerate and ill-conditioned inputs, with both optimisers and default settings."""

import contextlib
import warnings

import numpy as np
import pytest
import torch

import pyroem
from tests import helpers
from tests.helpers import assert_same_mixture, fit_and_assert_monotone, make_blobs


def fit_ignoring_collapse(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=pyroem.CollapseWarning):
        return fit_and_assert_monotone(*arguments, **options)


def assert_finite(fit, x):
    for values in (*helpers.get_parameter_arrays(fit.mixture), fit.log_prob(x).numpy()):
        assert values[~np.isfinite(values)].tolist() == []
    assert fit.mixture.weights.min() > 0
    assert fit.mixture.variances.min() > 0
    np.testing.assert_allclose(fit.responsibilities(x).sum(-1), 1, rtol=1e-5)


def test_two_rows_collapse_both_components(optimizer):
    with pytest.warns(pyroem.CollapseWarning):
        fit = fit_and_assert_monotone(torch.tensor([9999.0, 0.0]), 2, optimizer)
    assert sorted(fit.mixture.means.flatten().tolist()) == [0, 9999]
    assert fit.collapsed.tolist() == [True, True]
    assert_finite(fit, [9999.0, 0.0])


@pytest.mark.parametrize("repeat_count", [500, 6000])
def test_two_distinct_rows_warn_once_and_give_a_finite_fit(optimizer, dtype, repeat_count):
    x = torch.tensor([[0, 1], [3.3, 2]], dtype=dtype).repeat(repeat_count, 1)
    with pytest.warns(pyroem.CollapseWarning, match="distinct rows") as records:
        pyroem.fit(x, 5, optimizer)
    assert len(records) == 1
    assert records[0].filename == __file__
    assert_finite(fit_ignoring_collapse(x, 5, optimizer), x)


@pytest.mark.parametrize("value", [0.0, 7.1])
@pytest.mark.parametrize("shape", [(50, 3), (9000, 40)])
def test_identical_rows_give_a_finite_fit(optimizer, dtype, value, shape):
    x = torch.full(shape, value, dtype=dtype)
    with pytest.warns(pyroem.CollapseWarning):
        assert_finite(fit_and_assert_monotone(x, 2, optimizer), x)


def test_constant_column_has_an_exact_mean(optimizer):
    x = np.c_[make_blobs()[0], np.full(600, 5.0)]
    fit = fit_and_assert_monotone(x, 3, optimizer)
    assert_finite(fit, x)
    assert fit.mixture.means[:, 2].tolist() == [5, 5, 5]


@pytest.mark.parametrize("distance", [1e3, 1e9])
def test_extreme_outlier_does_not_inflate_the_cluster_variances(optimizer, distance):
    x = np.r_[make_blobs()[0], [[distance, 0]]].astype(np.float32)
    fit = fit_ignoring_collapse(x, 4, optimizer)
    assert_finite(fit, x)
    if fit.collapsed.any():
        np.testing.assert_allclose(fit.mixture.variances[~fit.collapsed], 1, rtol=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_outlier_gets_no_component_if_a_nondegenerate_fit_exists(optimizer, seed):
    x = np.r_[make_blobs()[0], [[40, 40]]]
    assert not fit_and_assert_monotone(x, 3, optimizer, seed=seed).collapsed.any()


@pytest.mark.parametrize("seed", range(3))
def test_pixels_with_many_duplicates_do_not_collapse(optimizer, seed):
    x = make_blobs(4000, [[30, 30, 30], [120, 100, 90], [200, 60, 60], [245, 245, 245]], [3, 12, 10, 12])[0]
    x = x.clip(0, 255).round().astype(np.uint8)
    fit = fit_and_assert_monotone(x, 6, optimizer, seed=seed)
    assert_finite(fit, x)
    assert not fit.collapsed.any()


@pytest.mark.parametrize("row_count", [600, 20_000])
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e5)])
def test_fit_is_equivariant_to_scale_and_shift(optimizer, dtype, scale, shift, row_count):
    x = (torch.tensor(make_blobs(row_count, [[0, 0], [4, 0], [0, 4]])[0]) * scale + shift).to(dtype)
    expected = fit_and_assert_monotone((x.double() - shift) / scale, 3, optimizer, seed=0).mixture
    fit = fit_and_assert_monotone(x, 3, optimizer, seed=0)
    weights, means, variances = helpers.get_parameter_arrays(fit.mixture)
    actual = helpers.make_mixture((means - shift) / scale, variances / scale**2, weights / weights.sum())
    # The float32 spacing at 1e5 is 0.008, which limits the accuracy of the means.
    assert_same_mixture(actual, expected, 0.008 if shift and dtype == torch.float32 else 1e-3)


@pytest.mark.parametrize("row_count", [900, 12_000])
@pytest.mark.parametrize("dimension_count", [2, 256])
def test_variances_of_narrow_distant_clusters_are_accurate(optimizer, dimension_count, row_count):
    means = 1e4 * np.eye(3, dimension_count)
    x, labels = make_blobs(row_count, means, 0.01, dtype=np.float32)
    fit = fit_and_assert_monotone(x, 3, optimizer)
    expected = [x[labels == k].astype(float).var(0).mean() for k in range(3)]
    np.testing.assert_allclose(helpers.match_components(fit.mixture, means)[2], expected, rtol=0.01)


@pytest.mark.parametrize(("shape", "component_count"), [((2000, 6), 200), ((100, 99), 5)])
def test_few_rows_per_parameter_give_a_finite_fit(optimizer, shape, component_count):
    x = torch.randn(shape)
    assert_finite(fit_ignoring_collapse(x, component_count, optimizer), x)


def test_unequal_overlapping_clusters_converge(optimizer):
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(0, 1, (300, 1)), rng.normal(2.5, 1, (100, 1))]
    fit = fit_and_assert_monotone(x, 2, optimizer)
    expected = helpers.get_parameter_arrays(fit.mixture)
    for _ in range(2000):
        expected = helpers.take_em_step(x, *expected)
    np.testing.assert_allclose(fit.mixture.weights, expected[0], atol=1e-3)


def test_separated_means_are_recovered(optimizer):
    fit = fit_and_assert_monotone(make_blobs(1000, [[-2], [4]], dtype=np.float32)[0], 2, optimizer)
    np.testing.assert_allclose(fit.mixture.means.flatten().sort().values, [-2, 4], atol=0.15)


@pytest.mark.parametrize("row_count", [600, 20_000])
def test_initial_mean_far_from_all_rows_gives_an_empty_component(optimizer, dtype, row_count):
    x = torch.tensor(make_blobs(row_count)[0], dtype=dtype)
    with pytest.warns(pyroem.CollapseWarning, match="empty"):
        fit = fit_and_assert_monotone(x, 3, optimizer, start=helpers.make_mixture([[0, 0], [7, 0], [1e3, 1e3]]))
    assert fit.collapsed.tolist() == [False, False, True]
    assert_finite(fit, x)


@pytest.mark.parametrize("row_count", [500, 20_000])
def test_variance_is_accurate_after_a_large_mean_update(row_count):
    x = make_blobs(row_count, [[1e3, -1e3]], 0.05, dtype=np.float32)[0]
    fit = fit_and_assert_monotone(x, 1, pyroem.EM(1, 0), start=helpers.make_mixture([[0, 0]], 1e6))
    assert fit.mixture.variances.item() == pytest.approx(x.astype(float).var(0).mean(), rel=1e-5)


def test_one_component_on_three_rows_equals_the_sample_moments(optimizer):
    fit = fit_and_assert_monotone([[0.0, 1.0], [1.0, 3.0], [2.0, 2.0]], 1, optimizer)
    assert_same_mixture(fit.mixture, helpers.make_mixture([[1, 2]], 2 / 3))
    assert fit.mixture.sample((10,)).shape == (10, 2)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), contextlib.nullcontext]
)
@pytest.mark.parametrize("optimizer", [pyroem.EM(), pyroem.GradientMAP(), pyroem.GradientMAP(enumerate=True)], ids=repr)
def test_fit_is_independent_of_the_autograd_mode(optimizer, context):
    x = torch.tensor(make_blobs(dtype=np.float32)[0], requires_grad=True)
    with context():
        fit = fit_and_assert_monotone(x * 1, 3, optimizer, seed=0)
    assert_same_mixture(fit.mixture, fit_and_assert_monotone(x.detach(), 3, optimizer, seed=0).mixture, 0)
    assert not fit.mixture.means.requires_grad
    assert not fit.history.requires_grad


def test_fitted_parameters_can_be_used_in_an_autograd_graph():
    x = torch.tensor(make_blobs()[0], requires_grad=True)
    fit = fit_and_assert_monotone(x, 3)
    (fit.mixture.means * x[:3]).sum().backward()
    torch.testing.assert_close(x.grad[:3], fit.mixture.means, rtol=0, atol=0)


def test_slow_float32_fit_at_a_large_offset_is_not_stalled_by_rounding(optimizer):
    x = (make_blobs(2000, [[0], [1.5], [3.5]])[0] + 1e5).astype(np.float32)
    fit = fit_and_assert_monotone(x, 3, optimizer, seed=0)
    float64_fit = fit_and_assert_monotone(x.astype(float), 3, start=fit.mixture.to(torch.float64))
    best_in_float32 = float64_fit.mixture.to(torch.float32).to(torch.float64)
    assert best_in_float32.log_prob(torch.tensor(x).double()).sum() - fit.log_likelihood < 1e-5 * len(x)
    assert fit.history[-1].item() == pytest.approx(fit.log_prob(x).double().sum().item())


@pytest.mark.parametrize("seed", range(10))
def test_sentinel_row_does_not_collapse_a_component(seed):
    x = np.r_[make_blobs(500, [[0, 0], [4, 4]], [1, 0.5])[0], [[-999, -999]]]
    assert not fit_and_assert_monotone(x, 2, seed=seed).collapsed.any()


def test_large_mean_update_with_weights_and_missing_values_matches_the_reference():
    x = make_blobs(400, [[0, 0], [1e3, 0]], 0.05, dtype=np.float32)[0]
    x[::50, 1] = np.nan
    counts = np.arange(400) % 3
    start = helpers.make_mixture([[0, 0], [900, 0]], 0.01)
    fit = fit_and_assert_monotone(x, 2, pyroem.EM(1, 0), start=start, sample_weight=counts, missing="marginalize")
    cluster_rows = x[x[:, 0] > 500].astype(float).repeat(counts[x[:, 0] > 500], 0)
    expected = (np.nan_to_num(cluster_rows).var(0).sum() + 0.01 * np.isnan(cluster_rows).sum(1).mean()) / 2
    assert fit.mixture.variances[1].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("distance", np.linspace(2.4, 2.7, 10))
def test_collapse_next_to_another_isolated_row_converges(distance):
    # Each single-row component's variance comes only from the other row, whose responsibility is about 1e-14.
    isolated_rows = np.array([[15.3, 9.1], [15.3 + distance, 9.1]])
    x = np.r_[make_blobs(30, [[0, 0]])[0], isolated_rows]
    start = helpers.make_mixture([[0, 0], *isolated_rows], [1, 0.1, 0.1])
    with pytest.warns(pyroem.CollapseWarning):
        fit = fit_and_assert_monotone(x, 3, start=start)
    assert (fit.status, fit.collapsed.tolist()) == ("converged", [False, True, True])
    np.testing.assert_allclose(fit.mixture.means[1:], isolated_rows, rtol=1e-15)
