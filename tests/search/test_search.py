import numpy as np
import pytest
import torch

import pyroem
from pyroem.initialization.spectral import compute_principal_scores
from tests import helpers
from tests.helpers import make_blobs


def generate_layouts():
    rng = np.random.default_rng(0)
    angles = np.arange(24) * np.pi / 12
    yield "grid", 5 * np.mgrid[:7, :7].reshape(2, -1).T, 1.0
    yield "ring", 22 * np.c_[np.cos(angles), np.sin(angles)], 1.0
    yield "line", 6 * np.arange(12)[:, None], 1.0
    yield "cube", 6 * np.mgrid[:2, :2, :2, :2].reshape(4, -1).T, 1.0
    yield "mixed widths", 40 * np.mgrid[:4, :4].reshape(2, -1).T, rng.uniform(0.3, 7, 16)
    yield "tight group", np.r_[np.mgrid[:2, :3].reshape(2, -1).T, [[300, 0], [0, 300]]], [0.1] * 6 + [30] * 2
    yield "20 dimensions", rng.normal(0, 2, (30, 20)), rng.uniform(0.7, 1.4, 30)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("means", "scales"), [pytest.param(*rest, id=name) for name, *rest in generate_layouts()])
def test_it_does_as_well_as_a_start_at_the_truth(means, scales, seed):
    x = make_blobs(100 * len(means), means, scales, seed)[0]
    expected = pyroem.fit(x, len(means), start=helpers.make_mixture(means, np.square(scales)))
    assert pyroem.fit(x, len(means), seed=seed).log_likelihood >= expected.log_likelihood - 1e-3


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dims", [1, 2, 10, 50])
def test_a_small_dense_cluster_inside_a_broad_one(dims, seed, device):
    rng = np.random.default_rng(seed)
    center = np.ones(dims) * (2 / max(dims, 2)) ** 0.5
    x = np.r_[rng.normal(size=(5000, dims)), rng.normal(center, 0.1, (200, dims))]
    fit = pyroem.fit(torch.tensor(x, device=device), 2, seed=seed)
    weights, means, variances = helpers.match_components(fit.mixture, [0 * center, center])
    np.testing.assert_allclose(means[1], center, atol=0.06)
    np.testing.assert_allclose([weights[1], variances[1] ** 0.5], [200 / 5200, 0.1], rtol=0.4)


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_cluster_survives_the_sample(seed):
    means = [[0, 0], [8, 0], [0, 8], [8, 8]]
    x = np.r_[
        make_blobs(500_000, means, seed=seed, dtype=np.float32)[0], make_blobs(30, [[4, 20]], 0.5, dtype=np.float32)[0]
    ]
    fit = pyroem.fit(x, 5, seed=seed)
    np.testing.assert_allclose(helpers.match_components(fit.mixture, [*means, [4, 20]])[1][4], [4, 20], atol=0.3)


@pytest.mark.parametrize("start", ["spectral", "auto"])
def test_high_dimensions(start):
    adjusted_rand_score = pytest.importorskip("sklearn.metrics").adjusted_rand_score
    x, labels = make_blobs(5000, 6 / 2**0.5 * np.eye(10, 1000), dtype=np.float32)
    assert adjusted_rand_score(labels, pyroem.fit(x + 1e3, 10, start=start, seed=0).predict(x + 1e3)) > 0.95


@pytest.mark.parametrize("dims", [10, 300])
def test_principal_scores_are_the_svds(dims):
    x = torch.tensor(make_blobs(1000, 9 * np.eye(4, dims))[0]) + 5
    center = x.mean(0, keepdim=True)
    found = compute_principal_scores(
        (x - center)[None], torch.full((1, 1000, 1), 1e-3).double(), 3, np.random.default_rng(0)
    )
    cosines = torch.linalg.svdvals(torch.linalg.svd(x - center).U[:, :3].T @ (found[0] / found[0].norm(dim=0)))
    assert cosines.min() > 0.9999


def test_seeding_reaches_a_few_distant_rows():
    x = np.random.default_rng(0).permutation(np.r_[make_blobs(3000)[0], make_blobs(3, [[300, 300]])[0]])
    starts = [pyroem.fit(x, 4, pyroem.EM(0, 0), start="kmeans++", seed=seed).mixture for seed in range(20)]
    assert all(start.means.max() > 290 for start in starts)


def test_random_starts_are_distinct_rows():
    x = np.r_[np.zeros((500, 2)), np.eye(2), [[1, 1]]]
    means = pyroem.fit(x, pyroem.MixtureModel(4, min_variance=1), pyroem.EM(0, 0), start="random").mixture.means
    assert sorted(means.tolist()) == [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "kmeans"}, "kmeans\\+\\+"),
        ({"start": helpers.make_mixture([[0, 0]])}, "1 components"),
        ({"start": helpers.make_mixture(np.eye(3, 2)), "restarts": 2}, "given mixture"),
        ({"restarts": 0}, "restarts"),
        ({"optimizer": pyroem.EM}, "optimizer must be"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pyroem.fit(make_blobs()[0], 3, **options)
