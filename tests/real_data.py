"""Checks of the default fit on irregular data: outliers, point masses, rounding, duplicates and small clusters.

Each entry of `CHECKS` takes a seed, and raises AssertionError with the actual and expected values if the result is
wrong. Callers treat any warning as a failure. The tests and benchmarks/real_data.py both run these checks.
"""

import functools
import warnings

import numpy as np
import torch

import pyroem
from tests import helpers
from tests.families import draw_contaminated_clusters, draw_three_clusters

CHECKS = {}
OUTLIER_COUNTS = {"one far row": 1, "five scattered far rows": 5, "four rows of -999": 4, "six cells of -999": 6}


def register_check(name, **options):
    """Return a decorator that stores a function in `CHECKS[name]`, with `options` bound as keyword arguments."""

    def register_function(function):
        CHECKS[name] = functools.partial(function, **options)
        return function

    return register_function


def assert_equal(actual, expected, description):
    assert actual == expected, f"{description}: actual {actual}, expected {expected}"


def assert_means_close(fit, expected_means, tolerance=0.3):
    """Assert that each fitted mean's RMS error over the coordinates is below `tolerance`."""
    expected_means = np.reshape(expected_means, (len(expected_means), -1))
    actual_means = helpers.match_components(fit.mixture, expected_means)[1]
    errors = np.sqrt(np.square(actual_means - expected_means).mean(-1))
    assert errors.max() < tolerance, (
        f"RMS errors of the means: actual {errors}, expected below {tolerance}\n"
        f"actual means:\n{actual_means}\nexpected means:\n{expected_means}"
    )


def select_component_count(x, seed, max_count=8):
    return pyroem.select(x, range(1, max_count + 1), seed=seed).best.model.components


def assert_selected_count(x, seed, expected_count, max_count=8):
    assert_equal(select_component_count(x, seed, max_count), expected_count, "selected component count")


def make_five_clusters(rng, dimension_count, row_count=2000):
    """Return rows (N, D) and means (5, D) of unit-variance clusters. The closest two means are 6σ to 9σ apart."""
    means = rng.normal(size=(5, dimension_count))
    distances = np.linalg.norm(means[:, None] - means, axis=-1)[np.triu_indices(5, 1)]
    means *= rng.uniform(6, 9) / distances.min()
    return means[rng.integers(5, size=row_count)] + rng.normal(size=(row_count, dimension_count)), means


def inject_outliers(rng, x, kind):
    """Overwrite the first `OUTLIER_COUNTS[kind]` rows of `x` with outliers."""
    count = OUTLIER_COUNTS[kind]
    if kind == "five scattered far rows":
        directions = rng.normal(size=x[:count].shape)
        x[:count] = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(1e3, 5e3, (count, 1))
    elif kind == "six cells of -999":
        x[:count, 0] = -999
    else:
        x[:count] = 1000 if count == 1 else -999


def check_outliers(seed, dimension_count, kind):
    rng = np.random.default_rng(seed)
    x, means = make_five_clusters(rng, dimension_count)
    inject_outliers(rng, x, kind)
    fit = pyroem.fit(x, 5, seed=seed)
    assert_means_close(fit, means)
    assert_equal(fit.outliers(x).nonzero()[:, 0].tolist(), list(range(OUTLIER_COUNTS[kind])), "outlier indices")


def check_uniform_noise(seed, dimension_count, noise_fraction):
    rng = np.random.default_rng(seed)
    x, means = make_five_clusters(rng, dimension_count)
    noise_count = int(noise_fraction * len(x))
    x[:noise_count] = rng.uniform(x.min() - 5, x.max() + 5, (noise_count, dimension_count))
    assert_means_close(pyroem.fit(x, pyroem.MixtureModel(5, background=True), seed=seed), means, 0.4)


def check_heavy_tails(seed, dimension_count):
    rng = np.random.default_rng(seed)
    x, means = make_five_clusters(rng, dimension_count)
    x = 2 * means[rng.integers(5, size=len(x))] + rng.standard_t(3, x.shape)
    assert_means_close(pyroem.fit(x, pyroem.MixtureModel(5, background=True), seed=seed), 2 * means, 0.4)


for dimension_count in (2, 10, 128):
    for kind in OUTLIER_COUNTS:
        register_check(f"{kind}, D={dimension_count}", dimension_count=dimension_count, kind=kind)(check_outliers)
    for fraction in (0.05, 0.2):
        name = f"{fraction:.0%} clutter, D={dimension_count}"
        register_check(name, dimension_count=dimension_count, noise_fraction=fraction)(check_uniform_noise)
    register_check(f"t₃ tails, D={dimension_count}", dimension_count=dimension_count)(check_heavy_tails)


@register_check("select with one cell of -999", sentinel_count=1)
@register_check("select with four cells of -999", sentinel_count=4)
def check_sentinel_values(seed, sentinel_count):
    rng = np.random.default_rng(seed)
    x, _ = make_five_clusters(rng, 50)
    x[rng.choice(len(x), sentinel_count, replace=False), 7] = -999
    assert_selected_count(x, seed, 5)


@register_check("clipped at 255")
def check_clipped_values(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(60, 10, 3000), rng.normal(150, 12, 3000), np.full(1000, 255)].round()
    assert_means_close(pyroem.fit(x, 3, seed=seed), [60, 150, 255], 1)


@register_check("a pile of zeros")
def check_point_mass(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[np.zeros(3000), rng.normal(2, 0.5, 6000), rng.normal(8, 3, 2000)]
    assert_means_close(pyroem.fit(x, 3, seed=seed), [0, 2, 8])


@register_check("eight close rows beside 100")
def check_small_cluster(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(size=100), 4 + 0.1 * rng.normal(size=8)]
    assert_means_close(pyroem.fit(x, 2, seed=seed), [0, 4], 0.35)


@register_check("select on 29 counts")
def check_count_data(seed):
    assert_selected_count(np.repeat([20, 34, 35, 36, 37], [15, 2, 8, 3, 1]), seed, 2, max_count=5)


@register_check("select on zeros and a rounded log-normal")
def check_zero_inflated_log_normal(seed):
    x = np.r_[np.zeros(4000), np.random.default_rng(seed).lognormal(8, 1, 1000).round()]
    with warnings.catch_warnings(action="ignore", category=pyroem.EdgeWarning):
        actual = select_component_count(x, seed)
    assert actual >= 2, f"selected component count: actual {actual}, expected at least 2"


@register_check("select on zeros and one Gaussian")
def check_zero_inflated_gaussian(seed):
    assert_selected_count(np.r_[np.zeros(4000), np.random.default_rng(seed).normal(5, 1, 1000)], seed, 2)


@register_check("select on 1,000 rounded rows", row_count=1000)
@register_check("select on 100,000 rounded rows", row_count=100_000)
def check_rounded_gaussian(seed, row_count):
    assert_selected_count(np.random.default_rng(seed).normal(size=row_count).round(), seed, 1)


@register_check("select on one Gaussian, D=1", dimension_count=1)
@register_check("select on one Gaussian, D=2", dimension_count=2)
def check_single_gaussian(seed, dimension_count):
    assert_selected_count(np.random.default_rng(seed).normal(size=(200, dimension_count)), seed, 1, max_count=5)


@register_check("select with 5% of the rows twice", source_row_count=100)
@register_check("select with ten rows repeated to 5%", source_row_count=10)
def check_duplicate_rows(seed, source_row_count):
    rng = np.random.default_rng(seed)
    x, _ = make_five_clusters(rng, 64)
    assert_selected_count(np.r_[x, x[rng.integers(source_row_count, size=100)]], seed, 5, max_count=10)


@register_check("two scales about one mean")
def check_scale_mixture(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(0, 0.028, 175), rng.normal(0, 0.012, 75)]
    variances = pyroem.fit(x, 2, seed=seed).mixture.variances
    assert variances.min() > variances.max() / 400, f"variances: actual {variances}, expected a ratio below 400"


@register_check("the estimator's bic on 30 rows")
def check_estimator_bic(seed):
    rng = np.random.default_rng(seed)
    x = np.repeat(rng.normal(0, 3, (3, 10)), 10, 0) + 0.1 * rng.normal(size=(30, 10))
    with warnings.catch_warnings(action="ignore", category=pyroem.CollapseWarning):
        estimators = (pyroem.sklearn.SphericalGaussianMixture(k, random_state=seed) for k in range(1, 11))
        bic_values = [estimator.fit(x).bic(x) for estimator in estimators]
    assert_equal(1 + np.argmin(bic_values), 3, "component count with the lowest BIC")


@register_check("four variances about one mean, D=200")
def check_concentric_clusters(seed):
    x = np.repeat([1, 2, 4, 8], 500)[:, None] * np.random.default_rng(seed).normal(size=(2000, 200))
    assert_equal(pyroem.fit(x, 4, seed=seed).predict(x).bincount().tolist(), [500] * 4, "cluster sizes")


@register_check("three groups of 20 beside 200,000 rows")
def check_three_rare_clusters(seed):
    rng = np.random.default_rng(seed)
    means = np.r_[np.zeros((1, 5)), 12 * np.eye(3, 5)]
    x = rng.permutation(np.repeat(means, [200_000, 20, 20, 20], 0)) + rng.normal(size=(200_060, 5))
    fit = pyroem.fit(x, 4, seed=seed)
    assert_means_close(fit, means, 0.6)
    assert_equal(fit.mixture.background, None, "background")


@register_check("a dense 0.5% inside a broad cluster, D=1", shape=(20_000, 1), scale=0.02)
@register_check("a dense 0.5% inside a broad cluster, D=2", shape=(20_000, 2))
@register_check("a dense 0.5% inside a broad cluster, D=2, 5,000 rows", shape=(5000, 2), scale=0.05)
@register_check("a dense 0.5% inside a broad cluster, D=2, 200,000 rows", shape=(200_000, 2))
@register_check("a dense 0.5% inside a broad cluster, D=3", shape=(10_000, 3))
@register_check("a dense 0.5% inside a broad cluster, D=4", shape=(10_000, 4))
@register_check("a dense 0.5% inside a broad cluster, D=10", shape=(20_000, 10))
@register_check("a dense 0.5% inside a broad cluster, D=50", shape=(10_000, 50))
def check_nested_dense_cluster(seed, shape, scale=0.1):
    rng = np.random.default_rng(seed)
    row_count, dimension_count = shape
    dense_count = row_count // 200
    dense_mean = np.ones(dimension_count) * (2 / max(dimension_count, 2)) ** 0.5
    broad_rows = rng.normal(size=(row_count - dense_count, dimension_count))
    dense_rows = rng.normal(dense_mean, scale, (dense_count, dimension_count))
    x = np.r_[broad_rows, dense_rows]
    true_mixture = helpers.make_mixture([0 * dense_mean, dense_mean], [1, dense_rows.var(0).mean()], [0.995, 0.005])
    reference_fit = pyroem.fit(x, 2, start=true_mixture)
    fit = pyroem.fit(rng.permutation(x), 2, seed=seed)
    # At low D a spurious optimum can score above the true cluster, so this compares scores and not means.
    actual = fit.log_likelihood - fit.discount
    lower_bound = reference_fit.log_likelihood - reference_fit.discount - 0.1
    assert actual > lower_bound, f"penalised log-likelihood: actual {actual}, expected above {lower_bound}"


@register_check("two overlapping clusters")
def check_overlapping_clusters(seed):
    rng = np.random.default_rng(0)
    actual = pyroem.fit(np.r_[rng.normal(0, 1, 1400), rng.normal(1.5, 2, 600)], 2, seed=seed).log_likelihood
    lower_bound = -3573.62
    assert actual > lower_bound, f"log-likelihood: actual {actual}, expected above {lower_bound}"


@register_check("a log-normal sample has no background")
def check_skewed_data(seed):
    x = np.random.default_rng(seed).lognormal(0, 1 + seed % 2 / 2, 300 * 3 ** (seed % 4))
    for component_count in (1, 3):
        background = pyroem.fit(x, component_count, seed=seed).mixture.background
        assert_equal(background, None, f"background with K={component_count}")


@functools.cache
def load_projected_digits():
    """Return the first 10 principal components of scikit-learn's digits."""
    from sklearn.datasets import load_digits  # `make gpu` imports this module without scikit-learn
    from sklearn.decomposition import PCA

    return torch.tensor(PCA(10).fit_transform(load_digits().data), dtype=torch.float32)


@register_check("100 warm starts on minibatches")
def check_training_loop(seed, step_count=100):
    x, generator = load_projected_digits(), torch.Generator().manual_seed(seed)
    fit = pyroem.fit(x, 10, seed=seed)
    for step_index in range(step_count):
        minibatch = x[torch.randperm(len(x), generator=generator)[:128]].requires_grad_()
        with warnings.catch_warnings(action="ignore", category=pyroem.CollapseWarning):
            fit = pyroem.fit(minibatch, 10, start=fit.mixture, differentiable=True)
        (fit.mixture.weights @ fit.mixture.variances.log()).backward()
        assert_equal(int((~minibatch.grad.isfinite()).sum()), 0, f"non-finite gradient entries at step {step_index}")
    assert_equal(fit.collapsed.nonzero()[:, 0].tolist(), [], "indices of collapsed components")


@register_check("a small pile of zeros and a sentinel, rounded")
def check_point_mass_and_sentinel(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[np.zeros(40), rng.normal(20, 2, 600), rng.normal(50, 5, 400), -999].round()
    fit = pyroem.fit(x, 3, seed=seed)
    assert_means_close(fit, [0, 20, 50], 1)
    assert_equal(int(fit.outliers(x).sum()), 1, "outlier count")


@register_check("five groups of 15 beside 300,000 rows, D=20")
def check_five_rare_clusters(seed):
    rng, means = np.random.default_rng(seed), np.r_[np.zeros((1, 20)), 15 * np.eye(5, 20)]
    x = rng.permutation(np.repeat(means, [300_000, *[15] * 5], 0)) + rng.normal(size=(300_075, 20))
    assert_means_close(pyroem.fit(x.astype(np.float32), 6, seed=seed), means, 0.5)


@register_check("t₂ tails with one scale a row, tied, D=100")
def check_multivariate_t(seed):
    rng, means = np.random.default_rng(seed), 13 * np.eye(5, 100)
    labels = rng.integers(5, size=2000)
    x = means[labels] + rng.normal(size=(2000, 100)) / np.sqrt(rng.chisquare(2, (2000, 1)) / 2)
    model = pyroem.MixtureModel(5, tied_variance=True, background=True)
    assert_means_close(pyroem.fit(x, model, seed=seed), means, 0.2)


@register_check("select with repeats among whole numbers, D=64")
def check_duplicate_integer_rows(seed):
    rng = np.random.default_rng(seed)
    x = (39 * np.eye(5, 64)[rng.integers(5, size=2000)] + 3 * rng.normal(size=(2000, 64))).round()
    assert_selected_count(np.r_[x, x[rng.integers(10, size=100)]], seed, 5, max_count=10)


@register_check("select on whole inches in centimetres")
def check_unit_conversion(seed):
    assert_selected_count((np.random.default_rng(seed).normal(68, 2, 5000).round() * 2.54).round(1), seed, 1)


def assert_tight_cluster_scale(x, cluster_rows, seed):
    """Assert that the narrower of two components has the standard deviation of `cluster_rows`."""
    actual = pyroem.fit(x, 2, seed=seed).mixture.variances.min().sqrt().item()
    expected = np.sqrt(cluster_rows.var(0).mean())
    assert abs(actual / expected - 1) < 0.05, f"smallest σ: actual {actual}, expected {expected}"


def make_off_grid_cluster(rng, mean=(200.3,), cluster_row_count=100):
    """Return 10,000 rows: integers around 0, and then `cluster_row_count` unrounded rows with σ=0.01 at `mean`."""
    rounded_rows = rng.normal(0, 20, (10_000 - cluster_row_count, len(mean))).round()
    return np.r_[rounded_rows, rng.normal(mean, 0.01, (cluster_row_count, len(mean)))]


@register_check("a tight cluster off the grid", mean=(200.3,), cluster_row_count=100)
@register_check("a tight, unrounded cluster on a grid point, D=2", mean=(200, 0), cluster_row_count=30)
def check_off_grid_cluster(seed, mean, cluster_row_count):
    rng = np.random.default_rng(seed)
    x = make_off_grid_cluster(rng, mean, cluster_row_count)
    assert_tight_cluster_scale(rng.permutation(x), x[-cluster_row_count:], seed)


def round_to_bfloat16(x):
    return torch.tensor(x).bfloat16().float().numpy()


def round_to_significant_digits(x):
    return np.vectorize(lambda value: float(f"{value:.3g}"))(x)


@register_check("a tight cluster in bfloat16", round_values=round_to_bfloat16)
@register_check("a tight cluster with three significant digits", round_values=round_to_significant_digits)
def check_relative_precision(seed, round_values):
    rng = np.random.default_rng(seed)
    x = round_values(np.r_[rng.normal(100, 3, (5000, 1)), rng.normal(0, 0.002, (100, 1))])
    assert_tight_cluster_scale(rng.permutation(x), x[-100:], seed)
    assert_selected_count(x, seed, 2)


def make_rounded_column(rng, step):
    """Return 2,000 rows of three unit-variance clusters, with the first column rounded to multiples of `step`."""
    x = np.array([[0, 0], [8, 0], [0, 8]])[rng.integers(3, size=2000)] + rng.normal(size=(2000, 2))
    return np.c_[(x[:, 0] / step).round() * step, x[:, 1]]


@register_check("select with one column in steps of 2")
def check_rounded_column(seed):
    assert_selected_count(make_rounded_column(np.random.default_rng(seed), step=2), seed, 3)


@register_check("select on 60 log-spaced bins")
def check_uneven_histogram(seed):
    rng, edges = np.random.default_rng(seed), np.geomspace(1, 200, 61)
    counts = np.histogram(rng.normal([10, 30, 80], [1.5, 4, 10], (10_000, 3)), edges)[0]
    selection = pyroem.select(np.sqrt(edges[1:] * edges[:-1]), range(1, 9), sample_weight=counts, seed=seed)
    assert_equal(selection.best.model.components, 3, "selected component count")


@register_check("ten cells of -999", row_count=2000, sentinel_count=10, column_count=1)
@register_check("ten cells of -999 among 100,000 rows", row_count=100_000, sentinel_count=10, column_count=1)
@register_check("25 rows of -999", row_count=2000, sentinel_count=25, column_count=2)
def check_many_sentinels(seed, row_count, sentinel_count, column_count):
    x, means = draw_three_clusters(np.random.default_rng(seed), row_count=row_count)
    x[:sentinel_count, :column_count] = -999
    fit = pyroem.fit(x, 3, seed=seed)
    assert_means_close(fit, means)
    assert_equal(fit.outliers(x).nonzero()[:, 0].tolist(), list(range(sentinel_count)), "outlier indices")


@register_check("5% clutter within ±1,000, by default", kind="uniform", outlier_count=100, distance=1000)
@register_check("15% clutter within ±100, by default", kind="uniform", outlier_count=300, distance=100)
@register_check("2% Cauchy rows, by default", kind="Cauchy", outlier_count=40, distance=10)
def check_default_on_clutter(seed, **options):
    x, means = draw_contaminated_clusters(np.random.default_rng(seed), dims=2, **options)
    assert_means_close(pyroem.fit(x, 3, seed=seed), means)


@register_check("t₂ noise, by default")
def check_default_on_heavy_tails(seed):
    rng, means = np.random.default_rng(seed), np.array([[0, 0], [8, 0], [0, 8]])
    x = means[rng.integers(3, size=2000)] + rng.standard_t(2, (2000, 2))
    assert_means_close(pyroem.fit(x, 3, seed=seed), means)


@register_check("a compact group of four rows, in fit, select and the test")
def check_group_of_four(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(size=96), rng.normal(30, 1, 4)]
    assert_means_close(pyroem.fit(x, 2, seed=seed), [x[:96].mean(), x[96:].mean()])
    assert_selected_count(x, seed, 2, max_count=5)
    assert_equal(pyroem.likelihood_ratio_test(x, 1, replicates=39, seed=seed).p_value, 1 / 40, "p-value")


@register_check("three distinct rows with counts of 99,000, 1,000 and 10")
def check_distinct_rows(seed):
    rows = np.random.default_rng(seed).normal(size=(3, 1 + seed % 3))
    with warnings.catch_warnings(action="ignore", category=pyroem.CollapseWarning):
        fit = pyroem.fit(np.repeat(rows, [99_000, 1000, 10], 0), pyroem.MixtureModel(3, tied_variance=True), seed=seed)
    assert_means_close(fit, rows, 1e-9)
