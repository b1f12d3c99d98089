"""The rule that decides on a background, through each interface that applies it."""

import numpy as np
import pytest

import pyroem
from tests.families import CONTAMINATIONS, compute_mean_error, draw_contaminated_clusters, draw_three_clusters

INTERFACES = {
    "select": lambda x: pyroem.select(x, range(1, 6), seed=0).best,
    "gradient": lambda x: pyroem.fit(x, 3, pyroem.GradientMAP(), seed=0),
    "stream": lambda x: pyroem.fit(np.array_split(x, 5), 3, seed=0),
    "online": lambda x: pyroem.fit(iter(np.array_split(x, 5)), 3, pyroem.OnlineEM(warm_up=800), seed=0),
    "restarts": lambda x: pyroem.fit(x, 3, restarts=2, seed=0),
}
SAMPLES = [("uniform", 2, 200, 1000), ("sentinel rows", 10, 25, 1000)]


@pytest.mark.parametrize("kind", CONTAMINATIONS)
@pytest.mark.parametrize(
    ("dims", "outlier_count", "distance"), [(1, 10, 1e6), (2, 200, 100), (10, 500, 1e3), (128, 50, 30)]
)
def test_the_clusters_are_found_at_any_share_and_distance(kind, dims, outlier_count, distance):
    x, means = draw_contaminated_clusters(np.random.default_rng(0), kind, dims, outlier_count, distance)
    assert compute_mean_error(pyroem.fit(x, 3, seed=0), means) < 1


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_each_interface_leaves_the_contamination_to_a_background(interface, sample):
    x, means = draw_contaminated_clusters(np.random.default_rng(1), *sample)
    fit = INTERFACES[interface](x)
    assert fit.model.components == 3
    assert compute_mean_error(fit, means) < 0.3
    assert fit.outliers(x).sum().item() == pytest.approx(sample[2], abs=1)


@pytest.mark.parametrize("component_count", [3, 8])
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_variational_fit_keeps_every_cluster(sample, component_count):
    x, means = draw_contaminated_clusters(np.random.default_rng(2), *sample)
    assert compute_mean_error(pyroem.fit(x, component_count, pyroem.VariationalEM(), seed=0), means) < 0.3


def test_each_dataset_of_a_batch_decides_for_itself():
    rng = np.random.default_rng(3)
    contaminated = [draw_contaminated_clusters(rng, kind, 2, 60, 30)[0] for kind in ("uniform", "sentinel rows")]
    fit = pyroem.fit(
        np.stack([draw_three_clusters(rng)[0], *contaminated, rng.lognormal(size=(2000, 2))]), 3, batched=True, seed=0
    )
    assert (fit.mixture.background.weight > 0).tolist() == [False, True, True, False]


@pytest.mark.parametrize("component_count", [1, 2])
def test_overlapping_clusters_get_a_background_for_wide_clutter(component_count):
    rng = np.random.default_rng(4)
    x = np.r_[rng.normal(size=(900, 2)), rng.normal((3, 0), 1, (900, 2)), rng.uniform(-1e3, 1e3, (200, 2))]
    assert pyroem.fit(x, component_count, seed=0).outliers(x).nonzero()[:, 0].tolist() == list(range(1800, 2000))


@pytest.mark.parametrize(("weights", "component_count"), [([8, 1, 1], 1), ([4.5, 4.5, 1], 2)])
def test_remote_clusters_stay_plain_when_there_are_too_few_components(weights, component_count):
    rng, means = np.random.default_rng(5), np.array([[0, 0], [8 if component_count > 1 else -300, 0], [300, 0]])
    x = means[rng.choice(3, 2000, p=np.divide(weights, 10))] + rng.normal(size=(2000, 2))
    assert pyroem.fit(x, component_count, seed=0).mixture.background is None


@pytest.mark.parametrize("component_count", [2, 3])
def test_an_elongated_skewed_cloud_stays_plain(component_count):
    rng = np.random.default_rng(6)
    x = rng.lognormal(size=(2000, 1)) * rng.lognormal(0, 0.2, (2000, 10))
    assert pyroem.fit(x, component_count, seed=0).mixture.background is None


def test_the_likelihood_ratio_test_finds_no_component_in_contamination():
    x, _ = draw_contaminated_clusters(np.random.default_rng(7), "sentinel rows", 2, 25, 1000)
    test = pyroem.likelihood_ratio_test(x, 3, replicates=19, seed=0)
    assert test.null.outliers(x).sum() == 25
    assert test.p_value > 0.05


def test_sentinels_cost_no_cluster_among_many_components():
    rng = np.random.default_rng(0)
    means = rng.normal(0, 30, (200, 8))
    x = np.r_[means[rng.integers(200, size=8000)] + rng.normal(size=(8000, 8)), np.full((30, 8), -999)]
    assert compute_mean_error(pyroem.fit(x, 200, seed=0), means) < 1.5
