"""Each warning names its cause, and its remedy works. Any unexpected warning fails the test."""

import re

import numpy as np
import pytest

import pyroem
from pyroem import MixtureModel
from tests import helpers
from tests.helpers import make_blobs

MEANS = [[0, 0], [7, 0], [0, 7]]
X_OUTLIERS = np.insert(make_blobs()[0], [17, 400], -999, 0)
GRID_MIXTURE = helpers.make_mixture([[-1], [0], [1]], 0.01)


def capture_collapse_warning(*arguments, **options):
    with pytest.warns(pyroem.CollapseWarning) as records:
        pyroem.fit(*arguments, seed=0, **options)
    (warning,) = records
    return str(warning.message)


def parse_min_variance(message):
    return float(re.search(r"min_variance=(\S+)\.$", message)[1])


@pytest.mark.parametrize("x", [X_OUTLIERS, np.array_split(X_OUTLIERS, 5)], ids=["array", "stream"])
def test_each_remedy_for_outliers_works(x, optimizer):
    message = capture_collapse_warning(x, MixtureModel(4, background=False), optimizer)
    assert "(rows 17, 401)" in message
    assert "remove them, pass background=True" in message
    pyroem.fit(np.delete(X_OUTLIERS, [17, 401], 0), MixtureModel(4, background=False), optimizer, seed=0)
    assert pyroem.fit(x, MixtureModel(4, background=True), optimizer, seed=0).outliers(x).sum() == 2
    model = MixtureModel(4, min_variance=parse_min_variance(message), background=False)
    fit = pyroem.fit(x, model, optimizer, seed=0)
    np.testing.assert_allclose(helpers.match_components(fit.mixture, MEANS)[2], 1, rtol=0.2)


@pytest.mark.parametrize(
    ("x", "component_count", "start"),
    [
        pytest.param([9999.0, 0.0], 2, "auto", id="two rows"),
        pytest.param(np.random.default_rng(0).normal(size=500).round(), 3, GRID_MIXTURE, id="quantised values"),
        pytest.param(make_blobs(30, np.eye(1, 10))[0], 20, "kmeans++", id="too many components"),
    ],
)
def test_suggested_min_variance_prevents_the_warning(x, component_count, start):
    min_variance = parse_min_variance(capture_collapse_warning(x, component_count, start=start))
    fit = pyroem.fit(x, MixtureModel(component_count, min_variance=min_variance), start=start, seed=0)
    assert not fit.collapsed.any()


def test_suggested_min_variance_preserves_the_selected_component_count():
    with pytest.warns(pyroem.CollapseWarning, match="rows 17, 401") as records:
        pyroem.select(X_OUTLIERS, range(1, 7), background=False, seed=0)
    min_variance = parse_min_variance(str(records[0].message))
    selection = pyroem.select(X_OUTLIERS, range(1, 7), background=False, min_variance=min_variance, seed=0)
    assert selection.best.model.components == 4


def test_empty_component_warning_names_the_start_argument():
    message = capture_collapse_warning(make_blobs()[0], 3, start=helpers.make_mixture([[0, 0], [7, 0], [1e3, 1e3]]))
    assert "Component 2 is empty. Leave out start" in message


def test_warning_for_too_few_distinct_rows_suggests_fewer_components():
    x = np.repeat([[0, 1], [3.3, 2]], 50, 0)
    assert "use fewer components" in capture_collapse_warning(x, 3).lower()
    assert not pyroem.fit(x, 2, seed=0).collapsed.any()


def test_batch_warning_lists_the_dataset_indices():
    x = np.stack([make_blobs(602)[0], X_OUTLIERS])
    message = capture_collapse_warning(x, MixtureModel(4, background=False), batched=True)
    assert "1 of 2 fits (data sets 1)" in message
    pyroem.fit(x, MixtureModel(4, min_variance=parse_min_variance(message), background=False), batched=True, seed=0)


def test_resuming_an_unconverged_fit_converges():
    x = make_blobs(500, [[0], [2]])[0]
    with pytest.warns(pyroem.ConvergenceWarning, match="start=fit.mixture"):
        fit = pyroem.fit(x, 2, pyroem.EM(max_iter=2))
    assert pyroem.fit(x, 2, start=fit.mixture).converged
