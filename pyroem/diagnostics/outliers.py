"""Detecting the few rows that a gap in distance separates from all the others."""

import math

import numpy as np
import torch

from pyroem.core import Parameters
from pyroem.core.components import gather_components, make_batch_index
from pyroem.data import Data
from pyroem.data.sampling import assign_rows, get_row_weights
from pyroem.diagnostics.distinct_rows import MIN_ROW_COUNT, has_enough_rows, to_row_counts
from pyroem.diagnostics.location import compute_location_scale, compute_median
from pyroem.utils.arrays import to_numpy, to_torch

# Tuned on tests/real_data.py, so that each check passes in 19 of 20 seeds or more.
MAX_SHARE = 0.3  # of the weight that may be contamination: a quarter, and the tails of the clusters
RARE_SHARE = 0.03  # of the weight, up to which a compact group may be contamination
REMOTE_RATIO = 5  # of the contamination's variance about the centre to that of all the other rows
COMPACT_RATIO = 2  # of a group's squared offset from the centre to its variance
_MAX_OUTLIER_COUNT = 4096  # of the rows in memory; a sample holds about half as many low-likelihood rows
_MIN_GAP_RATIO = 2.0  # of the nearest outlier's distance to the farthest inlier's
_SCATTERED_RATIO = 10.0  # the same for the median outlier, where there is no empty gap
_TAIL_ROW_COUNT = 30  # the farthest inliers, from which the tail index is estimated
_TAIL_GAP_RATIO = 8.0  # a gap this many times the tail index arises in one sample of a power law in a thousand
_POINT_MASS_DISTANCE = 1e-4  # squared and in σ², within which rows belong to a point mass
_CENTER_ROW_COUNT = 256  # for a centre that only measures distances


def detect_outliers(data: Data, clusters: Parameters | None = None, max_share: float = MAX_SHARE) -> np.ndarray:
    """(S, N) which rows in memory lie beyond a gap: from the data's centre, or from all the large `clusters`.

    With `clusters`, the rows of a large, compact one are flagged only if other rows are suspect too.
    """
    rows = data.block
    weights = get_row_weights(rows, data.batch_size)
    if rows.labels is not None:
        data, weights = data.replace_rows(rows._replace(labels=None)), weights * to_numpy(rows.labels < 0)
    if clusters is None:
        return _detect_from_center(data, weights, max_share)[0]

    all_clusters, variances, is_outlier = clusters, clusters.variances, np.zeros(weights.shape, bool)
    clusters = drop_small_clusters(data, clusters)
    distances = compute_mahalanobis(data, clusters, assign_rows(data, clusters).component) * (weights > 0)
    # The test is skipped unless a row is far beyond χ²'s 97th percentile, or a small or broad component may hide some.
    needs_test = distances.max(-1) >= 3 * (data.dims + math.sqrt(8 * data.dims) + 2)
    is_remote_cluster = (clusters.weights > 0) & find_compact_components(all_clusters)
    needs_test |= (find_outlying_components(all_clusters) & ~is_remote_cluster).any(-1)
    needs_test |= variances.max(-1) > 9 * variances.min(-1)
    if len(index := np.flatnonzero(needs_test)):
        subset = data if needs_test.all() else data.extract_datasets(index)
        is_remote, tail_index = _detect_from_center(subset, weights[index], max_share)
        rounding = subset.quantization_variance / variances[index].max(-1, keepdims=True)
        # The other clusters' rows would hide a long tail of the broadest, so the data's own tail index is a minimum.
        is_outlier[index] = (
            is_remote | _find_distance_gap(subset, distances[index], weights[index], rounding, tail_index, max_share)[0]
        )
    return is_outlier


def find_outlying_components(mixture: Parameters) -> np.ndarray:
    """(S, K) the outermost components, if they are light enough to be contamination, and remote or broad enough."""
    weights, means, variances = mixture
    offsets = means - _compute_median_center(mixture)
    moments = variances + np.square(offsets).mean(-1)
    order = moments.argsort()
    weights, offsets, moments = (gather_components(field, order) for field in (weights, offsets, moments))
    inner_weights = weights.cumsum(-1)
    inner_offsets = (weights[..., None] * offsets).cumsum(1) / inner_weights[..., None]
    inner_variances = (weights * moments).cumsum(-1) / inner_weights - np.square(inner_offsets).mean(-1)
    is_boundary = (inner_weights[:, :-1] >= 1 - MAX_SHARE) & (moments[:, 1:] >= REMOTE_RATIO * inner_variances[:, :-1])
    is_outlying = np.zeros(weights.shape, bool)
    is_outlying[make_batch_index(order[:, 1:])] = is_boundary.cumsum(-1) > 0
    return is_outlying


def find_compact_components(mixture: Parameters) -> np.ndarray:
    """(S, K) the components that are narrow beside their distance from the centre."""
    return np.square(mixture.means - _compute_median_center(mixture)).mean(-1) > COMPACT_RATIO * mixture.variances


def _compute_median_center(mixture: Parameters) -> np.ndarray:
    """(S, 1, D) the weighted median of the means in each column."""
    return compute_median(mixture.means.mT, mixture.weights[:, None])[:, None]


def drop_small_clusters(data: Data, clusters: Parameters) -> Parameters:
    """With weight 0 for the clusters that have only a few rows, unless all do."""
    weights = clusters.weights
    is_large = has_enough_rows(to_row_counts(data, weights * data.total_weight[:, None]), weights)
    return clusters._replace(weights=weights * (is_large | ~is_large.any(-1, keepdims=True)))


def _detect_from_center(data: Data, weights: np.ndarray, max_share: float) -> tuple[np.ndarray, np.ndarray | float]:
    values = data.block.values
    stride = 1 + data.row_counts.min() // _CENTER_ROW_COUNT
    center, spread = compute_location_scale(to_numpy(values[:, ::stride]), weights[:, ::stride])
    floor = np.maximum(data.summary.variance_floor[:, None], data.quantization_variance)
    variance = np.maximum(spread[:, None], floor)
    component = Parameters(np.ones_like(variance), center[:, None], variance)
    distances = compute_mahalanobis(data, component, np.zeros((len(variance), 1), int))
    return _find_distance_gap(
        data, distances * (weights > 0), weights, data.quantization_variance / variance, 0, max_share
    )


def _find_distance_gap(
    data: Data,
    distances: np.ndarray,
    weights: np.ndarray,
    rounding: np.ndarray,
    min_tail_index: np.ndarray | float,
    max_share: float,
) -> tuple[np.ndarray, np.ndarray | float]:
    """(S, N) the rows beyond the innermost gap in the squared `distances` that is too wide for their tail.

    It also returns Hill's estimate of the tail index inside each possible gap. `rounding` (S, 1) is the quantisation
    variance in the same units, so that steps of the grid are not gaps.
    """
    row_counts = data.row_counts[:, None]  # padding has distance 0, and comes last in the order
    tail_counts = np.minimum(_TAIL_ROW_COUNT, row_counts // 4)
    max_counts = np.minimum(_MAX_OUTLIER_COUNT, row_counts // 2)
    tail_count, max_count = tail_counts.max(), max_counts.max()
    if tail_count < 2:
        return np.zeros(weights.shape, bool), 0
    order = (-distances).argpartition(max_count + tail_count)[:, : max_count + tail_count + 1]
    order = gather_components(order, (-gather_components(distances, order)).argsort())
    descending = gather_components(distances, order)
    shares = gather_components(weights, order[:, :max_count]).cumsum(-1) / weights.sum(-1, keepdims=True)
    logs = np.log(np.sqrt(descending) + np.sqrt(12 * rounding))
    inlier_logs, sums = logs[:, 1 : max_count + 1], logs.cumsum(-1)
    ends = (ranks := np.arange(max_count)) + tail_counts
    tail_index = (gather_components(sums, ends) - sums[:, :max_count]) / tail_counts - gather_components(logs, ends + 1)
    tail_index = np.maximum(tail_index, min_tail_index)

    # The rows around a single point mass are the rest of the data, however far they lie.
    max_shares = np.maximum(max_share, np.minimum(MIN_ROW_COUNT / row_counts, 1 / 5))
    is_possible = (shares <= max_shares * 1.001) & (descending[:, 1 : max_count + 1] > _POINT_MASS_DISTANCE)
    is_possible &= (ranks < max_counts) & (tail_counts >= 2)

    def exceeds(outer_logs: np.ndarray, ratio: float) -> np.ndarray:
        return is_possible & (outer_logs - inlier_logs > np.maximum(math.log(ratio), _TAIL_GAP_RATIO * tail_index))

    is_gap = exceeds(logs[:, :max_count], _MIN_GAP_RATIO)
    # Many widely scattered rows leave no interval empty.
    is_scattered = exceeds(logs[:, ranks // 2], _SCATTERED_RATIO)
    is_gap = np.where(is_gap.any(-1, keepdims=True), is_gap, is_scattered)
    return distances >= np.where(is_gap, descending[:, :max_count], np.inf).min(-1, keepdims=True), tail_index


def compute_mahalanobis(data: Data, parameters: Parameters, component: np.ndarray) -> np.ndarray:
    """(S, N) ‖x − μ‖²/σ² of each row from its `component`. With missing values it is scaled up to all of D."""
    slots = component + parameters.weights.shape[1] * np.arange(len(component))[:, None]
    means, offset, squares = to_torch(parameters.means).to(data.block.values).flatten(0, 1), 0, []
    for rows in data.source.iterate_chunks():
        index = slots if slots.shape[1] == 1 else slots[:, offset : (offset := offset + rows.values.shape[1])]
        differences = rows.values - means.index_select(0, to_torch(index.ravel(), means.device)).view(*index.shape, -1)
        if rows.missing:
            squares.append(differences.square_().nanmean(-1).nan_to_num_(0) * data.dims)
        else:
            squares.append(torch.linalg.vector_norm(differences, dim=-1).square_())
    return to_numpy(torch.cat(squares, 1)) / parameters.variances.take(slots)
