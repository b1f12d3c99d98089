import numpy as np
import pytest

import pyroem
from tests import helpers
from tests.helpers import make_blobs

X = make_blobs()[0]
MEANS = [[0, 0], [7, 0], [0, 7]]
pytestmark = pytest.mark.filterwarnings("ignore::pyroem.CollapseWarning")


def compute_score(fit):
    """Return the log-likelihood minus the degeneracy penalty."""
    return (fit.log_likelihood - fit.discount).item()


def fit_with_narrow_component(x, variance, weight=1 / 600, **options):
    """Fit from the three true components plus a fourth on `x[0]` with `variance` and `weight`."""
    start = helpers.make_mixture([*MEANS, x[0]], [1, 1, 1, variance], [*[(1 - weight) / 3] * 3, weight])
    return pyroem.fit(x, 4, start=start, **options)


def test_nondegenerate_fit_has_no_penalty():
    assert pyroem.fit(X, 3).discount == 0
    assert pyroem.fit((10 * X).round(), 3).discount == 0


@pytest.mark.parametrize("seed", range(10))
def test_distinct_rows_of_a_narrow_component_do_not_count_as_repeats(seed):
    x = np.r_[20 + 0.01 * np.random.default_rng(seed).normal(size=(23, 2)), X]
    assert fit_with_narrow_component(x, 1e-3).discount.item() == pytest.approx(0, abs=0.5)


def test_score_is_constant_as_a_collapsed_variance_shrinks():
    fits = [fit_with_narrow_component(X, variance, optimizer=pyroem.EM(0, 0)) for variance in (1e-8, 1e-14, 1e-20)]
    assert np.diff([fit.log_likelihood for fit in fits]) == pytest.approx(np.log(1e6), abs=1e-3)
    assert np.diff([compute_score(fit) for fit in fits]) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("copy_count", [1, 4])
def test_no_criterion_rewards_a_collapse(copy_count):
    x = np.r_[X, X[[0] * (copy_count - 1)]]
    regular_fit, collapsed_fit = pyroem.fit(x, 3), fit_with_narrow_component(x, 1e-6)
    assert collapsed_fit.collapsed.tolist() == [False, False, False, True]
    assert collapsed_fit.log_likelihood > regular_fit.log_likelihood + 50
    for name in ("bic", "aic", "icl"):
        assert getattr(collapsed_fit, name) > getattr(regular_fit, name), name
    estimator = pyroem.sklearn.SphericalGaussianMixture(4, init_params=collapsed_fit.mixture).fit(x)
    assert (estimator.bic(x), estimator.aic(x)) == pytest.approx((collapsed_fit.bic.item(), collapsed_fit.aic.item()))


def test_point_mass_is_not_collapsed_and_has_the_standard_bic(optimizer):
    x = np.r_[X[[0] * 60], X]
    fit = fit_with_narrow_component(x, 1e-3, 0.1, optimizer=optimizer)
    assert not fit.collapsed.any()
    assert fit.mixture.weights[3].item() == pytest.approx(61 / 660, rel=1e-3)
    assert fit.bic.item() == pytest.approx(15 * np.log(660) - 2 * fit.log_prob(x).sum().item())
    assert compute_score(fit) > compute_score(pyroem.fit(x, 3)) + 100


def test_weights_are_scored_as_repeated_rows():
    counts = np.r_[4, np.ones(599, int)]
    actual = fit_with_narrow_component(X, 1e-6, sample_weight=counts)
    expected = fit_with_narrow_component(X.repeat(counts, 0), 1e-6)
    assert actual.collapsed.tolist() == expected.collapsed.tolist()
    assert compute_score(actual) == pytest.approx(compute_score(expected), abs=0.05)


def test_large_uniform_weights_do_not_create_point_masses():
    x = make_blobs(40)[0]
    assert fit_with_narrow_component(x, 1e-6, sample_weight=np.full(40, 50)).collapsed[3]


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_penalty_is_scale_invariant(scale):
    x = np.r_[X, 20 + 0.01 * make_blobs(7, [[0, 0]])[0]]
    original_fit, scaled_fit = (pyroem.fit(x * factor, 4, seed=0) for factor in (1, scale))
    assert original_fit.discount > 1
    assert scaled_fit.discount.item() == pytest.approx(original_fit.discount.item(), rel=1e-6)


def test_collapsed_fit_of_quantized_data_scores_below_the_multinomial_likelihood():
    x = np.random.default_rng(0).normal(size=2000).round()
    values, counts = np.unique(x, return_counts=True)
    fit = pyroem.fit(x, len(values), start=helpers.make_mixture(values[:, None], 0.01, counts / 2000))
    assert fit.collapsed.any()
    assert compute_score(fit) < counts @ np.log(counts / 2000) < fit.log_likelihood


def test_narrow_clusters_with_many_rows_have_no_penalty():
    fit = pyroem.fit(make_blobs(400, [[0], [0.01], [50], [500]], [1e-3, 1e-3, 3, 30])[0], 4, seed=0)
    assert (fit.mixture.variances < 2e-6).sum() == 2
    assert fit.discount == 0
