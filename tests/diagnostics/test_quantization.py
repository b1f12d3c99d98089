"""Steps that differ between columns or along a column, and the fits and scores that depend on them."""

import numpy as np
import pytest

import pyroem
from tests import helpers
from tests.real_data import make_off_grid_cluster, make_rounded_column, round_to_significant_digits


def compute_discount(x, mixture, **options):
    return pyroem.fit(x, len(mixture.weights), pyroem.EM(0, 0), start=mixture, **options).discount.item()


def test_fit_does_not_depend_on_row_order_or_blocks():
    rng = np.random.default_rng(0)
    x = make_off_grid_cluster(rng)
    expected = pyroem.fit(x, 2, seed=0)
    for rows in (np.sort(x, 0), x[::-1].copy(), rng.permutation(x), np.array_split(rng.permutation(x), 7)):
        actual = pyroem.fit(rows, 2, seed=0)
        assert actual.grid == expected.grid == 0
        assert actual.log_likelihood.item() == pytest.approx(expected.log_likelihood.item(), abs=1e-3)
        assert actual.discount.item() == pytest.approx(expected.discount.item(), abs=1e-3)


def test_each_data_set_of_a_batch_has_its_own_steps():
    rng = np.random.default_rng(0)
    rounded, continuous = rng.normal(0, 0.6, (10_000, 1)).round(), rng.normal(size=(10_000, 1))
    datasets = np.stack([rounded, round_to_significant_digits(100 + rounded + continuous / 2), continuous])
    actual = pyroem.fit(datasets, 1, batched=True)
    expected = [pyroem.fit(x, 1) for x in datasets]
    assert actual.grid.tolist() == [fit.grid.item() for fit in expected]
    assert actual.discount.tolist() == pytest.approx([fit.discount.item() for fit in expected])


def test_only_the_rounded_column_is_penalized():
    x = make_rounded_column(np.random.default_rng(0), step=2)
    mixture = helpers.make_mixture([[0, 0], [8, 0], [0, 8]], 0.5, [1 / 3] * 3)
    expected = len(x) * np.log1p(3.3 * np.exp(-2 * np.pi**2 * 0.5 / 2**2))
    assert compute_discount(x, mixture) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::pyroem.CollapseWarning")
@pytest.mark.parametrize("bin_count", [12, 60])
def test_component_on_each_uneven_bin_scores_below_the_multinomial_likelihood(bin_count):
    edges = np.geomspace(1, 200, bin_count + 1)
    centers, counts = np.sqrt(edges[1:] * edges[:-1]), np.full(bin_count, 1000)
    start = helpers.make_mixture(centers[:, None], 1e-8, counts / counts.sum())
    fit = pyroem.fit(centers, bin_count, pyroem.EM(0, 0), start=start, sample_weight=counts)
    upper_bound = counts @ np.log(counts / counts.sum() / np.diff(edges))
    assert fit.log_likelihood - fit.discount < upper_bound < fit.log_likelihood


def test_weighted_continuous_rows_have_no_step():
    rng = np.random.default_rng(0)
    fit = pyroem.fit(rng.normal(size=(60, 3)), 1, sample_weight=rng.integers(1, 100, 60))
    assert (fit.grid, fit.discount) == (0, 0)


def test_grid_with_more_values_than_the_histogram_capacity_is_detected(monkeypatch):
    monkeypatch.setattr("pyroem.data.quantization._MAX_VALUE_COUNT", 256)
    rng = np.random.default_rng(0)
    assert pyroem.fit(rng.normal(0, 200, 10_000).round(), 1).grid == 1
    assert pyroem.fit(np.r_[rng.normal(0, 10, 10_000).round(), rng.normal(200.3, 0.01, 300)], 2).grid == 0
