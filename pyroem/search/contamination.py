"""The one rule for whether a fit with a background replaces another fit. See docs/search.md.

It judges the outcome: the background's rows must be no cluster, and leaving them to it must pay. Every problem here
has its rows in memory.
"""

from typing import NamedTuple

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import (
    compute_component_penalty,
    compute_overall_moments,
    compute_squared_distances,
    gather_components,
)
from pyroem.data import Data
from pyroem.data.sampling import assign_rows, gather_rows, get_row_weights, impute_column_means
from pyroem.diagnostics.degeneracy import compute_gain_over_background
from pyroem.diagnostics.distinct_rows import MIN_ROW_COUNT, to_row_counts
from pyroem.diagnostics.outliers import (
    COMPACT_RATIO,
    MAX_SHARE,
    RARE_SHARE,
    REMOTE_RATIO,
    find_compact_components,
    find_outlying_components,
)
from pyroem.diagnostics.separation import has_new_cluster
from pyroem.optimizers import Solution
from pyroem.problems import MixtureProblem
from pyroem.utils import batches
from pyroem.utils.arrays import search_cumulative_weights, to_numpy

_MIN_GROUP_SIZE = 3  # outliers that may keep a component of their own
_MAX_RELATIVE_DENSITY = 0.15  # of clutter to the lightest cluster; the sweeps in tests/families.py stay below it


class RowPattern(NamedTuple):
    """How some rows of each data set lie. All fields have shape (S,)."""

    is_rare: np.ndarray  # too few to claim a component that other rows need
    is_one_group: np.ndarray  # close together, beside their distance from the centre
    is_sentinel: np.ndarray  # at one value, in the column where they lie farthest out
    is_clutter: np.ndarray  # not one group, and far sparser than any cluster


class OutlierComponents(NamedTuple):
    """How the components of a plain fit hold its outliers. All fields have shape (S, K)."""

    has_outliers: np.ndarray
    is_occupied: np.ndarray  # mostly by outliers
    is_group: np.ndarray  # occupied, compact and not collapsed
    is_cluster: np.ndarray  # a group with enough rows to be supported

    @property
    def has_unclustered_outliers(self) -> np.ndarray:
        return (self.has_outliers & ~self.is_cluster).any(-1)


def prefers_background(
    problem: MixtureProblem, incumbent: Solution, candidate: Solution, is_outlier: np.ndarray | None = None
) -> np.ndarray:
    """(S,) whether `candidate`, which has the problem's background, should replace `incumbent`.

    It should if it recovers a cluster that `incumbent` has merged with another or with the contamination. Without that
    evidence, skewed data must stay plain. So the background must then hold rows of `is_outlier` (S, N), which a gap
    separates from the others, and `incumbent` must be a plain fit that has no cluster for them.
    """
    data, (weights, _, variances) = problem.data, candidate.parameters
    is_background = find_background_rows(data, candidate.parameters)
    clusters = get_clusters(candidate.parameters)
    rows = describe_rows(problem, is_background, clusters)
    is_remote = variances[:, -1] >= REMOTE_RATIO * compute_overall_moments(clusters)[1][:, 0]

    is_preferred = rows.is_clutter | (is_remote & (rows.is_rare | rows.is_sentinel | ~rows.is_one_group))
    if is_preferred.any():
        is_preferred &= has_new_cluster(
            data, candidate.parameters, candidate.diagnosis.is_supported, incumbent.parameters
        )
    if is_outlier is not None:
        is_detached = (is_outlier & is_background).any(-1) & (rows.is_clutter | rows.is_rare | rows.is_sentinel)
        is_preferred |= is_detached & _gains_on_outliers(problem, incumbent, candidate, is_outlier)
    return is_preferred & is_background.any(-1) & (weights[:, -1] <= MAX_SHARE)


def find_background_rows(data: Data, parameters: Parameters) -> np.ndarray:
    """(S, N) the rows in memory whose likeliest component is the background."""
    return assign_rows(data, parameters).component == parameters.weights.shape[1] - 1


def get_clusters(parameters: Parameters) -> Parameters:
    """Without the last component, which is the background."""
    weights, means, variances = batches.take(parameters, np.s_[:, :-1])
    return Parameters(weights / weights.sum(-1, keepdims=True), means, variances)


def describe_rows(
    problem: MixtureProblem, row_mask: np.ndarray, clusters: Parameters, draw_count: int = 64
) -> RowPattern:
    """The pattern of the rows in `row_mask` (S, N), from `draw_count` of them at even steps of their weight."""
    data = problem.data
    weights = get_row_weights(data.block, len(row_mask)) * row_mask
    totals = weights.sum(-1, keepdims=True)
    index = search_cumulative_weights(weights, (np.arange(draw_count) + 0.5) / draw_count * totals)
    values = to_numpy(impute_column_means(gather_rows(data.block, index)).values).astype(float)
    shares, offsets = totals[:, 0] / data.total_weight, values - problem.background_mean
    is_rare = (shares <= RARE_SHARE) | (to_row_counts(data, totals)[:, 0].round() <= MIN_ROW_COUNT)
    is_one_group = np.square(offsets.mean(1)).sum(-1) > COMPACT_RATIO * offsets.var(1).sum(-1)
    column = gather_components(values.mT, np.square(offsets).sum(1).argmax(-1)[:, None])[:, 0]
    is_sentinel = (column == np.median(column, -1, keepdims=True)).mean(-1) > 0.9

    # Over half of a cluster lies within this distance of one of its rows.
    squared_radius = 2 * data.dims * (clusters.weights * clusters.variances).sum(-1)[:, None, None]
    is_neighbor = (compute_squared_distances(values, values) < squared_radius) & ~np.eye(draw_count, dtype=bool)
    relative_density = np.median(is_neighbor.mean(-1), -1) * shares / (clusters.weights.min(-1) / 2)
    return RowPattern(is_rare, is_one_group, is_sentinel, ~is_one_group & (relative_density < _MAX_RELATIVE_DENSITY))


def classify_components(problem: MixtureProblem, plain: Solution, is_outlier: np.ndarray) -> OutlierComponents:
    """For the rows in `is_outlier` (S, N)."""
    data, (dataset, row) = problem.data, is_outlier.nonzero()
    counts, outlier_weights = plain.statistics.counts, np.zeros_like(plain.statistics.counts)
    component = assign_rows(data, plain.parameters).component[dataset, row]
    np.add.at(outlier_weights, (dataset, component), get_row_weights(data.block, len(is_outlier))[dataset, row])
    is_occupied = outlier_weights > counts / 2
    is_group = is_occupied & find_compact_components(plain.parameters) & ~plain.diagnosis.is_collapsed
    is_group &= to_row_counts(data, counts).round() >= _MIN_GROUP_SIZE
    is_cluster = is_group & plain.diagnosis.is_supported
    # A fixed mean or a fixed, broad variance is the user's own provision for such rows.
    if (fixed := problem.model.fixed.get("means")) is not None:
        is_cluster |= is_occupied & ~np.isnan(fixed.numpy()[:, 0])
    if (fixed := problem.model.fixed.get("variances")) is not None:
        is_cluster |= is_occupied & find_outlying_components(plain.parameters) & ~np.isnan(fixed.numpy())
    return OutlierComponents(outlier_weights > 0, is_occupied, is_group, is_cluster)


def _gains_on_outliers(
    problem: MixtureProblem, plain: Solution, candidate: Solution, is_outlier: np.ndarray
) -> np.ndarray:
    """(S,) whether `plain` has no cluster for some outliers, and `candidate` gains what BIC charges for its parameters.

    An unsupported component earns nothing for its outliers. Unless it is a group, any candidate is better.
    """
    data, components = problem.data, classify_components(problem, plain, is_outlier)
    is_small = components.has_outliers & ~plain.diagnosis.is_supported
    excess = compute_gain_over_background(plain.parameters, plain.statistics, candidate.parameters)
    gain = candidate.score - plain.score + (excess * is_small).sum(-1)
    # The background has two parameters, and a component that it frees has D + 2.
    penalty = compute_component_penalty(data.dims * components.is_occupied.any(-1), data.row_counts)
    is_significant = gain > penalty * np.minimum(data.total_weight / data.row_counts, 1)
    return components.has_unclustered_outliers & (is_significant | (is_small & ~components.is_group).any(-1))
