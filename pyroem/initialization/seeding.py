"""Initialisers that put the means on rows. The problem's rows are in memory, and few."""

import math
from collections.abc import Callable

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import compute_lower_median
from pyroem.data.sampling import get_row_weights, impute_column_means
from pyroem.problems import MixtureProblem
from pyroem.utils.arrays import matmul, search_cumulative_weights, to_numpy

MIN_VARIANCE_RATIO = 1 / 4  # of the median, so that a component on one or two rows does not start collapsed
_CACHE_SIZE = 2**18  # numbers in the data sets that are seeded together
_MAX_TRIAL_FACTOR, _MAX_DISTANCE_COUNT = 6, 2**22  # times the usual trials, within this many distances in all
_WIDE_RATIO = 8  # of columns to rows, above which the rows' Gram matrix is far smaller than a copy of them

type _Distances = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps data set indices (S, 1) and row indices (S, T) to those rows' squared distances (S, T, N) from all rows."""


def initialize_kmeans_plus_plus(problem: MixtureProblem, rng: np.random.Generator) -> Parameters:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007), then one M-step on the rows nearest each seed."""
    seeds = _draw_seeds(problem, rng, is_distance_weighted=True)
    # Variances this much narrower make the responsibilities hard.
    seeds = seeds._replace(variances=problem.constraints.project_variances(seeds.variances / 1000))
    weights, means, variances = problem.m_step(problem.data.compute_statistics(seeds), seeds)
    return Parameters(weights, means, np.maximum(variances, MIN_VARIANCE_RATIO * compute_lower_median(variances)))


def initialize_at_random_rows(problem: MixtureProblem, rng: np.random.Generator) -> Parameters:
    """Distinct rows drawn at random, with equal weights and one variance."""
    return _draw_seeds(problem, rng, is_distance_weighted=False)


def _draw_seeds(problem: MixtureProblem, rng: np.random.Generator, is_distance_weighted: bool) -> Parameters:
    data, seed_count = problem.data, problem.model.components
    values = to_numpy(impute_column_means(data.block).values.expand(data.batch_size, -1, -1))
    # Each seed gets the usual 2 + log K trials, and more while they cost little, since a missed cluster costs more.
    usual_count = 2 + int(math.log(seed_count))
    affordable_count = _MAX_DISTANCE_COUNT // (data.batch_size * data.row_count * seed_count)
    trial_count = np.clip(affordable_count, usual_count, _MAX_TRIAL_FACTOR * usual_count) if is_distance_weighted else 1
    weights = get_row_weights(data.block, data.batch_size)
    uniforms = rng.random((data.batch_size, seed_count, trial_count))
    size = max(1, _CACHE_SIZE // (data.row_count * (data.dims + trial_count)))
    spans = (slice(start, start + size) for start in range(0, data.batch_size, size))
    chunks = (_choose_rows(values[s], weights[s], uniforms[s], is_distance_weighted) for s in spans)
    means, scatter = map(np.concatenate, zip(*chunks, strict=True))
    data.counter.row_count += data.batch_size * data.row_count
    variances = (scatter / (data.total_weight * data.dims))[:, None].repeat(seed_count, 1)
    return problem.constraints.project(Parameters(np.ones_like(variances), means, variances))


def _choose_rows(
    values: np.ndarray, weights: np.ndarray, uniforms: np.ndarray, is_distance_weighted: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Seeds (S, K, D), each the best of its trials, and the sum of squared distances to the nearest seed."""

    def draw_rows(masses: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        return search_cumulative_weights(masses, quantiles * masses.sum(-1, keepdims=True))

    dataset, seed_index = np.arange(len(values))[:, None], np.empty(uniforms.shape[:2], np.intp)
    seed_index[:, :1] = draw_rows(weights, uniforms[:, 0, :1])
    prepare_distances = (
        _prepare_gram_distances if values.shape[2] > _WIDE_RATIO * values.shape[1] else _prepare_distances
    )
    nearest, compute_distances = prepare_distances(values, values[dataset, seed_index[:, :1]])
    error_bound = 512 * np.finfo(float).eps * nearest
    for seed in range(1, uniforms.shape[1]):
        trials = draw_rows(weights * (nearest if is_distance_weighted else nearest > error_bound), uniforms[:, seed])
        distances = compute_distances(dataset, trials)
        np.minimum(distances, nearest[:, None], out=distances)
        best = matmul(distances, weights[..., None]).argmin(1)
        nearest, seed_index[:, seed] = np.maximum(distances[dataset, best][:, 0], 0), trials[dataset, best][:, 0]
    return values[dataset, seed_index].astype(float), (weights * nearest * (nearest > error_bound)).sum(-1)


def _prepare_distances(values: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, _Distances]:
    """The squared distances (S, N) from `origin`, and a function for those between rows. It copies the rows once."""
    # ‖a − b‖² is the product of [−2a, 1, ‖a‖²] and [b, ‖b‖², 1].
    features = np.ones((*values.shape[:2], values.shape[2] + 2))
    centered = np.subtract(values, origin, out=features[..., :-2], dtype=float)
    features[..., -2] = norms = np.einsum("snd,snd->sn", centered, centered)

    def compute_distances(dataset: np.ndarray, rows: np.ndarray) -> np.ndarray:
        selected = features[dataset, rows]
        return matmul(np.concatenate([-2 * selected[..., :-2], selected[..., :-3:-1]], -1), features.mT)

    return norms, compute_distances


def _prepare_gram_distances(values: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, _Distances]:
    """As `_prepare_distances`, from a Gram matrix that is summed over blocks of columns."""
    gram, width = np.zeros((*values.shape[:2], values.shape[1])), max(1, _CACHE_SIZE // values[..., 0].size)
    for start in range(0, values.shape[2], width):
        block = np.subtract(values[..., start : start + width], origin[..., start : start + width], dtype=float)
        gram += matmul(block, block.mT)
    norms = gram.diagonal(0, 1, 2)
    return norms, lambda dataset, rows: norms[dataset, rows, None] + norms[:, None] - 2 * gram[dataset, rows]
