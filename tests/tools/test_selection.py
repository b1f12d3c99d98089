import numpy as np
import pytest

import pyroem
from tests.helpers import make_blobs


@pytest.mark.parametrize("dimension_count", [1, 2])
def test_selects_one_component_for_a_single_gaussian(dimension_count):
    selected_counts = []
    for seed in range(40):
        x = make_blobs(200, np.zeros((1, dimension_count)), seed=seed)[0]
        selected_counts.append(pyroem.select(x, range(1, 6), seed=seed).best.model.components)
    assert selected_counts.count(1) >= 38


@pytest.mark.parametrize("row_count", [1200, 40_000])
@pytest.mark.parametrize("criterion", ["bic", "icl"])
def test_selects_the_true_component_count(row_count, criterion):
    x = make_blobs(row_count, 7 * np.mgrid[:2, :3].reshape(2, -1).T, [1, 1, 0.5, 1, 1.3, 1])[0]
    result = pyroem.select(x, range(1, 13), criterion=criterion, seed=0)
    assert result.best.converged
    assert result.best.log_likelihood.item() == pytest.approx(pyroem.fit(x, 6).log_likelihood.item())
    assert [entry["components"] for entry in result.table] == list(range(1, 13))
    for fit, entry in zip(result.fits, result.table, strict=True):
        assert entry["log_likelihood"] == pytest.approx(fit.log_prob(x).sum().item())
    assert repr(result).splitlines()[6].endswith("best")


@pytest.mark.parametrize(("scales", "expected_tied"), [(1, True), ([0.5, 1, 1.5], False)])
def test_selects_between_tied_and_separate_variances(scales, expected_tied):
    best = pyroem.select(make_blobs(scales=scales)[0], [1, 3, 6], tied_variance="both", seed=0).best
    assert (best.model.components, best.model.tied_variance) == (3, expected_tied)


@pytest.mark.parametrize("component_counts", [range(1, 3), range(3, 6)])
def test_selection_at_the_range_boundary_warns(component_counts):
    with pytest.warns(pyroem.EdgeWarning):
        result = pyroem.select(make_blobs()[0], component_counts, seed=0)
    assert "edge" in repr(result)


def test_table_shows_the_score_that_selects_a_point_mass():
    result = pyroem.select(np.r_[make_blobs()[0], np.full((40, 2), 20.0)], range(1, 7), seed=0)
    assert result.best.model.components == min(result.table, key=lambda entry: entry["score"])["components"] == 4
    assert f"{result.table[3]['score']:,.1f}" in repr(result).splitlines()[4]
    assert result.table[0]["score"] == result.table[0]["bic"]


def test_identical_rows_raise():
    with pytest.raises(ValueError, match="Every fit"):
        pyroem.select(np.ones((20, 2)), [1, 2])
