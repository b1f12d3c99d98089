"""The one definition of a collapsed component, and the penalty that makes fits comparable. See docs/search.md.

The likelihood cannot rank fits, because it is unbounded for a component on a few close rows. The penalty limits each
component to the narrowness that its distinct rows are evidence of.
"""

from typing import NamedTuple

import numpy as np

from pyroem.core import Constraints, Parameters, Statistics
from pyroem.data import Data
from pyroem.diagnostics.distinct_rows import (
    LIGHT_WEIGHT,
    MIN_ROW_COUNT,
    SIGNIFICANT_ROW_COUNT,
    DistinctRowCounts,
    count_distinct_rows,
    has_enough_rows,
    is_empty,
    to_row_counts,
)
from pyroem.diagnostics.location import RobustLocationScale
from pyroem.utils.arrays import zero_nonfinite

# Tuned on tests/real_data.py, so that each check passes in 19 of 20 seeds or more.
_PSEUDO_ROW_COUNT = 0.25  # at the typical variance, which a component with few rows is shrunk with
_UNSHRUNK_ROW_COUNT = 2 * SIGNIFICANT_ROW_COUNT  # from this many distinct rows, a variance is not shrunk
_NARROW_RATIO = 1 / 50  # of the typical variance
_PAIR_GAIN = 8  # nats from which two rows count as narrow, which takes a small ratio in many dimensions
_REPEAT_RATIO = 0.9  # of the typical variance: repeats of ten distinct rows reach this
_MIN_DENSITY_RATIO = 10  # by which a few close rows must exceed the other components' density to be no chance
_SINGLE_CELL_RATIO = 1.5  # times the quantisation floor, up to which nearly all of a component's rows are in one cell
_LATTICE_EXCESS = 3.3  # 2 would cancel the gain of a component in one cell; this makes it lose Jensen's bound
_TIE_MARGIN = 0.1  # nats by which a point mass must be denser, so that two components on one point do not both count
_REMOTE_RATIO = 3  # times the median row's distance from the centre
_CHUNK_SIZE = 2**20  # numbers in a temporary, which keeps it to the memory limit


class Diagnosis(NamedTuple):
    """The degeneracy of B fits."""

    penalty: np.ndarray  # (B,) nats to subtract from the objective
    is_collapsed: np.ndarray  # (B, K)
    is_supported: np.ndarray  # (B, K) not collapsed, and with too many rows to be a few outliers
    is_outlier_component: np.ndarray  # (B, K) on a few rows that belong to the fit's background
    typical_variance: np.ndarray  # (B,)

    @property
    def is_misplaced(self) -> np.ndarray:
        """(B, K) the components that a search should move elsewhere."""
        return self.is_collapsed | self.is_outlier_component


@np.errstate(all="ignore")
def diagnose(
    data: Data,
    parameters: Parameters,
    statistics: Statistics,
    constraints: Constraints,
    anchor: RobustLocationScale | None,
    has_min_variance: bool,
    has_rows: bool = True,
) -> Diagnosis:
    """Diagnose fits from their E-step. If repeated rows could matter and `has_rows`, it reads the data once."""
    _, means, variances = parameters
    counts, dims = statistics.counts, means.shape[-1]
    row_counts, shares = to_row_counts(data, counts), counts / data.total_weight[:, None]
    is_cluster, fixed = constraints.cluster_mask > 0, constraints.fixed_variances
    is_free = is_cluster if fixed is None else is_cluster & (fixed.free > 0)

    column_quantization = data.compute_quantization_variances(parameters)
    # One variance serves all the columns, so the finest column limits it.
    quantization = np.broadcast_to(column_quantization.min(-1), variances.shape)

    # Only components that may be fitted to repeats are worth a pass.
    floor = data.gather_per_mixture(data.summary.variance_floor)[:, None]
    floor = np.maximum(floor, _SINGLE_CELL_RATIO * quantization)
    is_at_floor = is_free & (variances <= np.maximum((means * means).sum(-1) * (data.eps**2 / 4 / dims), floor))
    weights = counts * (is_cluster & ~is_at_floor)
    typical = np.exp(_average(np.log(variances), weights))
    is_narrow = is_at_floor | (variances < _NARROW_RATIO * _average(variances, weights))
    is_suspect = is_free & (is_narrow | ((shares < LIGHT_WEIGHT) & (variances < _REPEAT_RATIO * typical))) & has_rows
    if is_suspect.any():
        is_suspect &= ~is_empty(data, counts) & (counts < _UNSHRUNK_ROW_COUNT * data.source.get_max_duplicate_weight())
    distinct = count_distinct_rows(data, parameters, counts, is_suspect, is_at_floor, quantization)
    no_flags = np.zeros_like(is_at_floor)
    if not is_at_floor.any() and (distinct.counts > _UNSHRUNK_ROW_COUNT).all() and not distinct.is_point_mass.any():
        penalty = (counts * _compute_lattice_penalty(column_quantization, variances, dims)).sum(-1)
        return Diagnosis(penalty, no_flags, ~no_flags & is_cluster, no_flags, typical[:, 0])

    typical = np.exp(_average(np.log(variances), weights * (distinct.counts > 2) * ~distinct.is_point_mass))
    if np.isnan(typical).any():
        typical = np.where(np.isnan(typical), _get_local_variance(data), typical)
    shrunk = _shrink_variances(data, variances, row_counts, distinct, typical, quantization)
    shrunk = np.where(is_free, shrunk, variances)
    # Any two rows have about half the typical variance, so the ratio for a pair stays below that.
    is_pair = (distinct.counts < 2.5) & (not has_min_variance)
    ratios = np.where(is_pair, np.clip(np.exp(-_PAIR_GAIN / dims), _NARROW_RATIO, 1 / 3), _NARROW_RATIO)
    is_narrow = is_at_floor | (is_free & (variances < ratios * typical))
    is_collapsed = is_cluster & is_empty(data, counts)
    if is_narrow.any():
        is_collapsed |= is_narrow & ~_is_significant(parameters, quantization, distinct, is_at_floor, shrunk, is_narrow)
        is_collapsed |= is_at_floor & np.isnan(typical)
    is_supported = is_cluster & ~is_collapsed & (has_enough_rows(distinct.counts, shares) | distinct.is_point_mass)

    # The rows are scored as if noise had widened them to the shrunk variance.
    scatter = zero_nonfinite(statistics.squares / (dims * counts))
    widened_scatter = scatter + (shrunk - variances)
    penalties = counts * dims / 2 * (np.log(shrunk / variances) + widened_scatter / shrunk - scatter / variances)
    penalties += counts * _compute_lattice_penalty(column_quantization, shrunk, dims)
    is_outlier = no_flags
    if anchor is not None:
        center, spread = (data.gather_per_mixture(field)[:, None] for field in anchor)
        is_remote = np.square(means - center).mean(-1) > _REMOTE_RATIO**2 * spread
        is_outlier = is_cluster & ~is_supported & ((is_collapsed & (row_counts < SIGNIFICANT_ROW_COUNT)) | is_remote)
        penalties = np.maximum(penalties, compute_gain_over_background(parameters, statistics, parameters) * is_outlier)
    # log N for each collapsed component settles a near tie in favour of the fit without one.
    tie_penalty = is_collapsed.sum(-1) * np.log(data.row_counts) * np.minimum(data.total_weight / data.row_counts, 1)
    return Diagnosis(penalties.sum(-1) + tie_penalty, is_collapsed, is_supported, is_outlier, typical[:, 0])


def compute_gain_over_background(parameters: Parameters, statistics: Statistics, reference: Parameters) -> np.ndarray:
    """(B, K) the nats that each component's rows would lose under the background of `reference`."""
    (_, means, variances), counts = parameters, statistics.counts
    center, background_variance = reference.means[:, -1:], reference.variances[:, -1:]
    squares_about_center = statistics.squares + counts * np.square(means - center).sum(-1)
    normalizers = counts * means.shape[-1] * np.log(background_variance / variances)
    return (normalizers + squares_about_center / background_variance - statistics.squares / variances) / 2


def _compute_lattice_penalty(quantization: np.ndarray, variances: np.ndarray, dims: int) -> np.ndarray:
    """(B, K) the nats per row that a component gains only by being narrower than the quantisation step h.

    Over the lattice, a density sums to at most about 1 + 2·exp(−2π²σ²/h²) in each dimension, not to 1. Below
    σ² = h²/12 one cell holds all of the sum, which then grows as 1/σ. `quantization` is h²/12 for each column.
    """
    ratios = variances[..., None] / quantization
    penalties = np.log1p(_LATTICE_EXCESS * np.exp(-(np.pi**2) / 6 * np.maximum(ratios, 1)))
    return dims * (penalties - np.log(np.minimum(ratios, 1)) / 2).mean(-1)


def _average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (weights * values).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)


def _get_local_variance(data: Data) -> np.ndarray:
    return data.gather_per_mixture(data.summary.profile.distinct_rows.variance)[:, None]


def _shrink_variances(
    data: Data,
    variances: np.ndarray,
    row_counts: np.ndarray,
    distinct: DistinctRowCounts,
    typical: np.ndarray,
    quantization: np.ndarray,
) -> np.ndarray:
    """Each variance, shrunk up towards the `typical` one by a weight that falls with its distinct rows."""
    degrees = np.maximum(distinct.counts - 1, 0)  # the mean takes one degree of freedom
    shrinkage = np.maximum(1 - distinct.counts / _UNSHRUNK_ROW_COUNT, 0)
    pseudo_rows = shrinkage * _PSEUDO_ROW_COUNT
    shrunk = ((degrees + shrinkage) * variances + pseudo_rows * typical) / (degrees + pseudo_rows)
    # Any share of a pseudo-row would widen a very narrow component many times, so the exponent also falls to 0.
    shrunk = np.where(shrinkage < 1 / 2, variances * (shrunk / variances) ** (2 * shrinkage), shrunk)
    # However many repeats there are, the mean is fitted only to the distinct rows.
    shrunk = np.minimum(np.fmax(shrunk, variances * (1 + (1 - distinct.counts / row_counts) / degrees)), typical)
    if distinct.is_point_mass.any():
        # This scale is the data's. With the fit's, a heavy mass would gain from every split of the other clusters.
        width = _PSEUDO_ROW_COUNT * _get_local_variance(data) / row_counts * (quantization == 0)
        shrunk = np.where(distinct.is_point_mass, width, shrunk)
    return np.fmax(shrunk, np.maximum(variances, quantization))


def _is_significant(
    parameters: Parameters,
    quantization: np.ndarray,
    distinct: DistinctRowCounts,
    is_at_floor: np.ndarray,
    shrunk: np.ndarray,
    is_narrow: np.ndarray,
) -> np.ndarray:
    """(B, K) for the components where `is_narrow`, whether they are neither chance nor an ordinary cell of the grid."""
    weights, means, variances = parameters
    is_significant = distinct.is_point_mass | (distinct.counts.round() >= MIN_ROW_COUNT)
    needs_test = is_narrow & is_significant & (is_at_floor | (distinct.counts < SIGNIFICANT_ROW_COUNT))
    mixture, component = np.nonzero(needs_test)
    # Each peak is compared with the other components' density at its mean, or in the adjacent cells of the grid.
    step, dims = np.sqrt(12 * quantization[mixture, component, None]), means.shape[-1]
    variances = variances + quantization
    log_peaks = np.log(weights) - dims / 2 * np.log(variances)
    shrunk_log_peaks = np.log(weights / _MIN_DENSITY_RATIO) - dims / 2 * np.log(shrunk)
    thresholds = np.where(is_at_floor | distinct.is_point_mass, log_peaks - _TIE_MARGIN, shrunk_log_peaks)
    for chunk in np.array_split(np.arange(len(mixture)), 1 + len(mixture) * means[0].size // _CHUNK_SIZE):
        b, k = mixture[chunk], component[chunk]
        distances = np.maximum(np.sqrt(np.square(means[b] - means[b, k, None]).sum(-1)) - step[chunk], 0)
        log_densities = log_peaks[b] - distances**2 / (2 * variances[b])
        log_densities[np.arange(len(k)), k] = -np.inf
        is_significant[b, k] = thresholds[b, k] > np.logaddexp.reduce(log_densities, -1)
    return is_significant
