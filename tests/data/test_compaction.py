"""Padding, and any other row of weight zero, changes nothing."""

import numpy as np
import pytest
import torch

import pyroem
from pyroem.data import compaction
from tests.helpers import assert_same_mixture, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore::pyroem.CollapseWarning")


def make_dataset(rng, row_count):
    """Two clusters of a random kind: plain, with an outlier, rounded, or with a remote group of four rows."""
    x = make_blobs(row_count, [[0, 0], [8, 0]], seed=rng.integers(2**32))[0]
    match rng.integers(4):
        case 1:
            x[rng.integers(row_count), 0] = -999
        case 2:
            x = x.round()
        case 3:
            x[:4] = 40 + 0.01 * rng.normal(size=(4, 2))
    return x


def insert_weightless_rows(rng, x, weights, row_count, placeholder):
    """Return `x` and `weights` with rows of weight zero at random indices, so that there are `row_count` rows."""
    indices = np.sort(rng.choice(row_count, len(x), replace=False))
    padded_x, padded_weights = placeholder * rng.normal(size=(row_count, 2)), np.zeros(row_count)
    padded_x[indices], padded_weights[indices] = x, 1 if weights is None else weights
    return padded_x, padded_weights


def assert_same_fit(actual, expected, x, tolerance):
    assert_same_mixture(actual.mixture, expected.mixture, tolerance)
    assert actual.outliers(x).tolist() == expected.outliers(x).tolist()
    assert (actual.rows, actual.collapsed.sum()) == (expected.rows, expected.collapsed.sum())
    for name in ("grid", "observations", "discount", "bic"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("seed", range(8))
def test_weightless_rows_leave_a_seeded_fit_identical(seed):
    rng = np.random.default_rng(seed)
    x = make_dataset(rng, rng.integers(30, 200))
    weights = rng.integers(1, 5, len(x)) if seed % 2 else None
    padded = insert_weightless_rows(rng, x, weights, rng.integers(201, 20_000), [0, 1e6, np.nan, np.inf][seed // 2])
    expected = pyroem.fit(x, 2, sample_weight=weights, seed=seed)
    assert_same_fit(pyroem.fit(padded[0], 2, sample_weight=padded[1], seed=seed), expected, x, 0)


@pytest.mark.parametrize("form", ["stream", "uncached", "unobserved", "online", "select"])
def test_weightless_rows_change_nothing_in_any_form(form, monkeypatch):
    x = np.r_[make_blobs(100, [[0, 0], [8, 0]])[0].round(), [[-999, 0]]]
    padded, weights = insert_weightless_rows(np.random.default_rng(0), x, None, 5000, np.nan)
    if form == "uncached":
        monkeypatch.setattr(compaction, "MAX_CACHED_BYTES", 0)
    batches = [{"x": padded[part], "sample_weight": weights[part]} for part in np.split(np.arange(5000), 50)]
    actual = {
        "stream": lambda: pyroem.fit(batches, 2, seed=0),
        "uncached": lambda: pyroem.fit(padded, 2, sample_weight=weights, seed=0),
        "unobserved": lambda: pyroem.fit(padded, 2, missing="marginalize", seed=0),
        "online": lambda: pyroem.fit(iter(batches), 2, pyroem.OnlineEM(warm_up=200), seed=0),
        "select": lambda: pyroem.select(padded, range(1, 4), sample_weight=weights, seed=0).best,
    }[form]()
    assert_same_fit(actual, pyroem.fit(x, 2, seed=0), x, 1e-4)


@pytest.mark.parametrize("form", ["list", "padded array", "callback"])
@pytest.mark.parametrize("seed", range(2))
def test_each_data_set_of_a_batch_gets_the_fit_that_it_gets_alone(seed, form):
    rng = np.random.default_rng(seed)
    datasets = [make_dataset(rng, row_count) for row_count in rng.permutation([24, 30, 35, 41, 50, 60, 100, 140, 1000])]
    if form == "padded array":
        pairs = [insert_weightless_rows(rng, x, None, 1200, np.nan) for x in datasets]
        x, weights = map(np.stack, zip(*pairs, strict=True))
        fit = pyroem.fit(x, 2, sample_weight=weights, batched=True, seed=0)
    else:
        fit = pyroem.fit(datasets, 2, batched=True, seed=0, callback=(lambda _: None) if form == "callback" else None)
    for index, x in enumerate(datasets):
        assert_same_fit(fit[index], pyroem.fit(x, 2, seed=0), x, 1e-3)


def test_short_data_sets_keep_their_outlier_and_grid_beside_a_long_one():
    means = [[0, 0], [8, 0]]
    with_outlier, rounded = np.r_[make_blobs(40, means)[0], [[-999, 0]]], make_blobs(100, means)[0].round()
    datasets = [with_outlier, rounded, make_blobs(20_000, means)[0]]
    fit = pyroem.fit(datasets, 2, batched=True, seed=0)
    assert fit.outliers(datasets)[0].nonzero().tolist() == [[40]]
    assert fit.grid.tolist() == [0, 1, 0]
    np.testing.assert_allclose(fit.mixture.means[..., 0].sort().values, [[0, 8]] * 3, atol=0.5)


def test_messages_keep_the_indices_of_the_rows_passed():
    x, weights = np.r_[make_blobs(50, [[0, 0]])[0], [[50, 50]]], np.r_[np.zeros(10), np.ones(41)]
    with pytest.warns(pyroem.CollapseWarning, match=r"\(row 50\)"):
        pyroem.fit(
            x,
            pyroem.MixtureModel(2, background=False),
            sample_weight=weights,
            start=pyroem.SphericalMixture([0.5, 0.5], [[0.0, 0], [50, 50]], 1.0),
        )
    x[20, 1] = np.nan
    with pytest.raises(ValueError, match="row 20, column 1 in data set 1"):
        pyroem.fit([x[:5], x], 2, sample_weight=[None, weights], batched=True)


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_a_weight_of_zero_has_its_gradient(batch_shape):
    x = torch.tensor(make_blobs(60, [[0, 0], [8, 0]])[0]).expand(*batch_shape, 60, 2)
    weights = (torch.arange(60) % torch.tensor([2, 20][: x.dim() - 1]).view(*batch_shape, 1) > 0).double()

    def compute_gradient(weights):
        options = {"sample_weight": weights.requires_grad_(), "batched": bool(batch_shape), "seed": 0}
        return torch.autograd.grad(pyroem.fit(x, 2, differentiable=True, **options).mixture.variances.sum(), weights)

    torch.testing.assert_close(compute_gradient(weights.clone()), compute_gradient(weights + 1e-9))
