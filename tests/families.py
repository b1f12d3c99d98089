"""Random families of mixtures whose parameters are known. The search's tests and its benchmark draw from them.

A family maps a generator to a `Truth`. `draw_dataset` samples it, and `compute_shortfall` compares the default fit with
EM started at the true parameters.
"""

import functools
from typing import NamedTuple

import numpy as np

import pyroem
from tests import helpers


class Truth(NamedTuple):
    row_count: int
    weights: np.ndarray  # (K,) in any scale
    means: np.ndarray  # (K,) or (K, D)
    scales: np.ndarray  # (K,) standard deviations
    outlier_fraction: float = 0.0
    outlier_distance: float = 0.0  # the half-width of the cube that outliers are uniform in


# (weight, mean, σ) of each component, from Marron and Wand, Annals of Statistics 20 (1992), table 1.
MARRON_WAND = {
    "Gaussian": [(1, 0, 1)],
    "skewed": [(1 / 5, 0, 1), (1 / 5, 1 / 2, 2 / 3), (3 / 5, 13 / 12, 5 / 9)],
    "strongly skewed": [(1 / 8, 3 * ((2 / 3) ** i - 1), (2 / 3) ** i) for i in range(8)],
    "kurtotic": [(2 / 3, 0, 1), (1 / 3, 0, 0.1)],
    "outlier": [(0.1, 0, 1), (0.9, 0, 0.1)],
    "bimodal": [(0.5, -1, 2 / 3), (0.5, 1, 2 / 3)],
    "separated bimodal": [(0.5, -1.5, 0.5), (0.5, 1.5, 0.5)],
    "skewed bimodal": [(0.75, 0, 1), (0.25, 1.5, 1 / 3)],
    "trimodal": [(0.45, -1.2, 0.6), (0.45, 1.2, 0.6), (0.1, 0, 0.25)],
    "claw": [(0.5, 0, 1), *((0.1, i / 2 - 1, 0.1) for i in range(5))],
    "double claw": [(0.49, -1, 2 / 3), (0.49, 1, 2 / 3), *((1 / 350, (i - 3) / 2, 0.01) for i in range(7))],
    "asymmetric claw": [(0.5, 0, 1), *((2.0 ** (1 - i) / 31, i + 0.5, 2.0**-i / 10) for i in range(-2, 3))],
    "asymmetric double claw": [
        *((0.46, 2 * i - 1, 2 / 3) for i in range(2)),
        *((1 / 300, -i / 2, 0.01) for i in (1, 2, 3)),
        *((7 / 300, i / 2, 0.07) for i in (1, 2, 3)),
    ],
    "smooth comb": [(2 ** (5 - i) / 63, (65 - 96 / 2**i) / 21, 32 / 63 / 2**i) for i in range(6)],
    "discrete comb": [
        *((2 / 7, (12 * i - 15) / 7, 2 / 7) for i in range(3)),
        *((1 / 21, 2 * i / 7, 1 / 21) for i in (8, 9, 10)),
    ],
}


def draw_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def draw_marron_wand(name, rng):
    return Truth(int(draw_log_uniform(rng, 1000, 20_000)), *np.transpose(MARRON_WAND[name]))


def draw_clusters(rng, separation, row_counts=(1000, 20_000), component_counts=(3, 16), imbalance=3.0):
    """Clusters whose median distance to the nearest neighbour is `separation` times the typical σ."""
    dims, component_count = int(draw_log_uniform(rng, 1, 40)), int(draw_log_uniform(rng, *component_counts))
    means = rng.uniform(size=(component_count, dims))
    distances = np.linalg.norm(means[:, None] - means, axis=-1) + np.diag(np.full(component_count, np.inf))
    # Well-separated families constrain the closest pair, so that no two clusters overlap.
    means *= rng.uniform(*separation) / (np.min if separation[0] >= 6 else np.median)(distances.min(-1))
    weights, scales = (draw_log_uniform(rng, 1, high, component_count) for high in (imbalance, 2))
    return Truth(int(draw_log_uniform(rng, *row_counts)), weights, means, scales / 2**0.5)


def draw_nested(rng, max_dims):
    """Narrow components inside one or two broad ones."""
    dims, broad_count, narrow_count = rng.integers(1, max_dims + 1), rng.integers(1, 3), rng.integers(2, 7)
    broad_means = rng.normal(0, 1.5, (broad_count, dims))
    narrow_means = broad_means[rng.integers(broad_count, size=narrow_count)] + rng.normal(size=(narrow_count, dims))
    weights = np.r_[np.ones(broad_count), draw_log_uniform(rng, 0.04, 0.4, narrow_count)]
    scales = np.r_[np.ones(broad_count), draw_log_uniform(rng, 0.02, 0.2, narrow_count) ** (1 / dims**0.5)]
    return Truth(int(draw_log_uniform(rng, 2000, 20_000)), weights, np.r_[broad_means, narrow_means], scales)


def draw_peak_train(rng):
    """Equally spaced peaks on one broad component."""
    count, spacing = rng.integers(3, 8), rng.uniform(0.3, 0.6)
    weights = np.r_[rng.uniform(0.5, 3), np.full(count, 1 / count)]
    scales = np.r_[1, np.full(count, spacing * rng.uniform(0.05, 0.22))]
    means = np.r_[0, spacing * (np.arange(count) - rng.uniform(0.3, 0.7) * (count - 1))]
    return Truth(int(draw_log_uniform(rng, 5000, 20_000)), weights, means, scales)


def draw_concentric(rng):
    """A null component and a lighter, broader one about nearly the same mean, as in a set of z-scores."""
    dims, weight = int(draw_log_uniform(rng, 1, 5)), rng.uniform(0.03, 0.3)
    means, scales = rng.normal(0, 0.1, (2, dims)), np.array([1, rng.uniform(1.5, 3)])
    return Truth(int(draw_log_uniform(rng, 2000, 20_000)), np.array([1 - weight, weight]), means, scales)


def draw_contaminated(rng):
    truth = draw_clusters(rng, (8, 12), (1000, 5000), (2, 7))
    fraction, distance = draw_log_uniform(rng, 1 / truth.row_count, 0.2), draw_log_uniform(rng, 10, 1e5)
    return truth._replace(outlier_fraction=fraction, outlier_distance=distance * (1 + truth.means.max()))


FAMILIES = {
    "separated": functools.partial(draw_clusters, separation=(7, 12), row_counts=(10_000, 100_000)),
    "touching": functools.partial(draw_clusters, separation=(4, 6)),
    "overlapping": functools.partial(draw_clusters, separation=(2, 4)),
    "few rows": functools.partial(draw_clusters, separation=(2, 6), row_counts=(150, 1000), component_counts=(2, 7)),
    "imbalanced": functools.partial(draw_clusters, separation=(4, 10), row_counts=(10_000, 100_000), imbalance=300),
    "many": functools.partial(draw_clusters, separation=(4, 8), row_counts=(8000, 30_000), component_counts=(16, 160)),
    "nested, D = 1": functools.partial(draw_nested, max_dims=1),
    "nested, D ≤ 6": functools.partial(draw_nested, max_dims=6),
    "peak train": draw_peak_train,
    "concentric": draw_concentric,
    "contaminated": draw_contaminated,
    **{f"Marron–Wand {name}": functools.partial(draw_marron_wand, name) for name in MARRON_WAND},
}


def draw_dataset(truth, rng):
    """Rows (N, D), and the true mixture, which has a background if there are outliers."""
    weights, means = truth.weights / truth.weights.sum(), truth.means.reshape(len(truth.weights), -1)
    labels = rng.choice(len(weights), truth.row_count, p=weights)
    x = means[labels] + truth.scales[labels, None] * rng.normal(size=(truth.row_count, means.shape[1]))
    mixture = helpers.make_mixture(means, truth.scales**2, weights)
    if outlier_count := round(truth.outlier_fraction * truth.row_count):
        x[:outlier_count] = truth.outlier_distance * rng.uniform(-1, 1, (outlier_count, x.shape[1]))
        background = pyroem.Background(outlier_count / len(x), np.median(x, 0), truth.outlier_distance**2 / 3)
        mixture = pyroem.SphericalMixture(mixture.weights, mixture.means, mixture.variances, background)
    return rng.permutation(x), mixture


def compute_score(fit):
    """The penalised log-likelihood."""
    return (fit.log_likelihood - fit.discount).item()


def compute_shortfall(fit, x, true_mixture):
    """The nats by which `fit` is below the optimum that EM reaches from the true mixture."""
    return compute_score(pyroem.fit(x, len(true_mixture.weights), start=true_mixture)) - compute_score(fit)


def draw_three_clusters(rng, dims=2, row_count=2000):
    """Rows (N, D) and means (3, D) of unit clusters that are 8σ apart."""
    means = np.array([[0.0], [8], [16]]) if dims == 1 else np.r_[np.zeros((1, dims)), 8 * np.eye(2, dims)]
    return means[rng.integers(3, size=row_count)] + rng.normal(size=(row_count, dims)), means


def draw_shell(rng, rows, distance):
    directions = rng.normal(size=rows.shape)
    directions /= np.sqrt(np.square(directions).mean(-1, keepdims=True))
    return directions * distance * rng.uniform(1, 2, (len(rows), 1))


# Each maps rows about the origin to the contamination that replaces them. The distance is in σ, in each column.
CONTAMINATIONS = {
    "uniform": lambda rng, rows, distance: rng.uniform(-distance, distance, rows.shape),
    "shell": draw_shell,
    "Cauchy": lambda rng, rows, distance: distance * rng.normal(size=rows.shape) / rng.normal(size=(len(rows), 1)),
    "sentinel rows": lambda rng, rows, distance: np.full(rows.shape, -distance),
    "sentinel cells": lambda rng, rows, distance: np.c_[np.full(len(rows), -distance), rows[:, 1:]],
}


def draw_contaminated_clusters(rng, kind, dims, outlier_count, distance):
    """`draw_three_clusters`, with `outlier_count` of its 2,000 rows replaced."""
    x, means = draw_three_clusters(rng, dims)
    center = means.mean(0)
    x[:outlier_count] = center + CONTAMINATIONS[kind](rng, x[:outlier_count] - center, distance)
    return rng.permutation(x), means


def compute_mean_error(fit, means):
    """The largest distance from one of the true `means` to the nearest fitted mean."""
    return np.linalg.norm(means[:, None] - fit.mixture.means.numpy(force=True), axis=-1).min(-1).max()
