"""The lists of nearest means, against distances in NumPy."""

import numpy as np
import pytest
import torch

from pyroem.core import Parameters, Rows
from pyroem.kernels.numba import nearest, shortlists


def compute_distances(x, means):
    return np.nansum(np.square(x[:, None].astype(float) - means), -1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("dims", "count"), [(1, 5), (9, 33), (100, 130)])
def test_lists_hold_the_nearest_means_in_order(dims, count, dtype):
    x, means = np.split(np.random.default_rng(0).normal(50, 1, (1001 + count, dims)).astype(dtype), [1001])
    lists, distances = nearest.list_nearest_means(Rows(torch.tensor(x[None])), means), compute_distances(x, means)
    np.testing.assert_allclose(np.take_along_axis(distances, lists, 1), np.sort(distances)[:, :4], rtol=1e-4)


def test_screened_lists_begin_with_the_nearest_mean():
    x, means = np.split(np.random.default_rng(0).normal(size=(3600, 3)), [3000])
    rows, factory = Rows(torch.tensor(x[None])), shortlists.Shortlists(3000, 1)
    factory.cache_assignments(rows, np.arange(3000) % 600)
    lists = factory.list_nearest_means(
        rows, Parameters(np.full((1, 600), 1 / 600), means[None], np.ones((1, 600))), 0.1
    )
    np.testing.assert_array_equal(lists[:, 0], compute_distances(x, means).argmin(-1))


@pytest.mark.parametrize("missing", [False, True])
def test_sums_follow_the_rows_that_change_their_mean(missing):
    rng = np.random.default_rng(0)
    x, origins, weights = rng.normal(size=(500, 3)), rng.normal(size=(4, 3)), rng.random(500)
    x[::5, 1] = np.nan if missing else 0
    rows = Rows(torch.tensor(x[None]), torch.tensor(weights[None]), missing=missing)
    state = nearest.NearestMeans(rows, origins[None], nearest.list_nearest_means(rows, origins))
    for means in (origins, origins[::-1], np.r_[origins[:3], [[99, 99, 99]]]):
        actual, assignments = state.reassign(means[None]), compute_distances(x, means).argmin(-1)
        responsibilities = weights[:, None] * np.eye(4)[assignments]
        offsets = np.where(np.isnan(x), origins[assignments], x) - means[assignments]
        np.testing.assert_allclose(actual.counts[0], responsibilities.sum(0))
        np.testing.assert_allclose(actual.offsets[0], responsibilities.T @ offsets)
        np.testing.assert_allclose(actual.squares[0], responsibilities.T @ np.square(offsets).sum(-1))
