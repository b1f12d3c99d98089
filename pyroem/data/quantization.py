"""The step that each column was rounded to, which may vary along the column. See docs/real-data.md.

Steps are estimated from each column's distinct values and their total weights. Those add across blocks and processes,
so up to `_MAX_COUNTED_SIZE` the estimate does not depend on the order of the rows.
"""

from typing import NamedTuple, Self

import numpy as np

from pyroem.data.profile import ProfileSample
from pyroem.data.source import Source
from pyroem.utils.arrays import to_numpy

_SPACING_TOLERANCE = 0.02  # in steps; float32 holds four significant digits to about a hundredth of this
_MAX_STEP_RATIO = 1.26  # between equal steps, as for integer degrees Fahrenheit rounded again in Celsius
_MIN_ON_GRID_FRACTION = 0.6  # of the spacings, which must fit the grid; one imputed value breaks two
_POINT_MASS_FREQUENCY = 0.6  # of both extreme values, relative to uniform; a Gaussian with σ of half a step has less
_MIN_SPACING_COUNT = 4  # fewer can be the distances between point masses
_MAX_COUNTED_SIZE = 2**20  # values of one data set; beyond this, evenly spaced rows are counted
_MAX_VALUE_COUNT = 2**19  # over the columns of one data set, which keeps the histograms to the memory limit


class StepTable(NamedTuple):
    """The distinct values of the columns whose step varies, as one sorted array of length T."""

    keys: np.ndarray  # (T,) column + value·i, since complex numbers sort lexicographically
    log_steps: np.ndarray  # (T,) the logarithm of the width of each value's cell
    cumulative_sums: np.ndarray  # (2, T + 1) of each value's share of its column, and of that times `log_steps`

    def compute_mean_steps(self, columns: np.ndarray, centers: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """Return the geometric mean step of the rows within `radii` of `centers`, or else the nearest value's step."""
        start, stop = (self.keys.searchsorted(columns + 1j * bound) for bound in (centers - radii, centers + radii))
        neighbors = np.stack([start - 1, start]).clip(0, len(self.keys) - 1)
        distances = np.where(self.keys.real[neighbors] == columns, abs(self.keys.imag[neighbors] - centers), np.inf)
        nearest = np.where(distances[0] < distances[1], *neighbors)
        shares, log_sums = self.cumulative_sums[:, stop] - self.cumulative_sums[:, start]
        # A smaller share is lost to cancellation in the cumulative sums.
        has_rows = shares > np.finfo(float).eps ** 0.5
        return np.exp(np.divide(log_sums, shares, out=self.log_steps[nearest], where=has_rows))


class ColumnSteps(NamedTuple):
    """The quantisation of S data sets whose values do not all have the same step."""

    steps: np.ndarray  # (S, D) 0 for a continuous column, and infinite for one that is compatible with any step
    table_columns: np.ndarray  # (S, D) the column of `table` that replaces `steps`, or -1
    table: StepTable

    def take(self, indices: np.ndarray) -> Self:
        """Return the steps of the data sets at `indices`."""
        return self._replace(steps=self.steps[indices], table_columns=self.table_columns[indices])

    def compute_component_steps(self, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return (S, K, D) the step of the values within 2σ of each component's mean, in each column."""
        steps = self.steps[:, None].repeat(means.shape[1], 1)
        columns = np.broadcast_to(self.table_columns[:, None], means.shape)
        if (is_tabulated := columns >= 0).any():
            radii = np.broadcast_to(2 * np.sqrt(variances)[..., None], means.shape)
            steps[is_tabulated] = self.table.compute_mean_steps(*(x[is_tabulated] for x in (columns, means, radii)))
        return np.where(np.isinf(steps), np.nan_to_num(steps.min(-1, keepdims=True), posinf=0), steps)


class _Histogram(NamedTuple):
    """The distinct values of C columns."""

    keys: np.ndarray  # (T,) ascending, as in `StepTable`
    weights: np.ndarray  # (T,) the total weight of the rows with each value
    has_overflowed: np.ndarray  # (C,) whether the column had too many distinct values, and so has no keys


@np.errstate(all="ignore")
def estimate_quantization(
    source: Source, profile: ProfileSample, is_weighted: bool
) -> tuple[np.ndarray, ColumnSteps | None]:
    """Return the step (S,) of the grid that all values lie on or 0, and the columns' steps if they differ from it.

    The first is the minimum over columns, since a larger step would widen clusters that the data resolve. This makes
    one pass, and only if `profile` suggests that a column is rounded.
    """
    is_candidate = _screen_columns(profile, is_weighted)
    steps = np.zeros(is_candidate.shape)
    if not is_candidate.any():
        return np.zeros(len(steps)), None
    stride = max(1, profile.row_count // max(_MAX_COUNTED_SIZE // source.dims, 2 * profile.values.shape[1]))
    local_histograms = source.gather_results(lambda: _count_local_values(source, is_candidate, stride))
    histogram = _merge_histograms(local_histograms, source.dims)
    values, weights = _pad_histogram(histogram)
    uniform_steps = _estimate_uniform_steps(values, weights)
    local_steps, is_tabulated = _estimate_local_steps(values, weights, uniform_steps)
    # A finer grid or a continuous cluster within the column leaves no step that holds for all the rows.
    is_fine = np.diff(values) < uniform_steps[:, None] / _MAX_STEP_RATIO
    has_fine_run = np.lib.stride_tricks.sliding_window_view(is_fine, _MIN_SPACING_COUNT, -1).all(-1).any(-1)
    steps[is_candidate] = np.where(has_fine_run, 0, uniform_steps)
    is_tabulated |= has_fine_run

    # Nearly constant values, such as sparse counts, do not come from rounding a continuous distribution.
    shares = weights / weights.sum(-1, keepdims=True)
    variances = np.zeros_like(steps)
    variances[is_candidate] = np.nansum(shares * np.square(values - np.nansum(shares * values, -1, keepdims=True)), -1)
    if histogram.has_overflowed.any():
        index = tuple(np.argwhere(is_candidate)[histogram.has_overflowed].T)
        steps[index], variances[index] = _estimate_overflowed_steps(profile.values.mT[index], source.dims), np.inf
    min_steps = steps.min(-1)
    common_steps = np.where(variances.mean(-1) > min_steps**2 / 6, min_steps, 0)
    is_coarser = (steps > _MAX_STEP_RATIO * common_steps[:, None]) & (variances > steps**2 / 6)
    if not is_coarser.any() and not is_tabulated.any():
        return common_steps, None
    table_columns = np.full(steps.shape, -1)
    table_columns[is_candidate] = np.where(is_tabulated, np.arange(len(values)), -1)
    steps = np.where(is_coarser | np.isinf(steps), steps, common_steps[:, None])
    is_entry = is_tabulated[:, None] & (weights > 0)
    log_steps, shares = np.log(local_steps[is_entry]), shares[is_entry]
    cumulative_sums = np.pad(np.cumsum([shares, shares * log_steps], -1), ((0, 0), (1, 0)))
    table = StepTable(is_entry.nonzero()[0] + 1j * values[is_entry], log_steps, cumulative_sums)
    return common_steps, ColumnSteps(steps, table_columns, table)


def _screen_columns(profile: ProfileSample, is_weighted: bool) -> np.ndarray:
    """Return (S, D) whether each column of `profile` may be rounded."""
    columns = np.sort(profile.values.mT)
    # Without duplicate values, or weights that may count duplicates, any step is too small to matter.
    is_candidate = ((np.diff(columns) == 0).any(-1) | is_weighted) & (columns.shape[-1] >= 3)
    if not is_candidate.any():
        return is_candidate
    spacings = np.diff(samples := columns[is_candidate])
    spacing_counts, repeat_counts = (spacings > 0).sum(-1), ((spacings[:, 1:] == 0) & (spacings[:, :-1] > 0)).sum(-1)
    may_be_rounded = (spacing_counts < _MIN_SPACING_COUNT) | (repeat_counts >= _MIN_SPACING_COUNT)
    if is_weighted:
        may_be_rounded |= _is_regular(samples).sum(-1) >= _MIN_ON_GRID_FRACTION * spacing_counts
        may_be_rounded |= _is_underdispersed(samples)
    is_candidate[is_candidate.nonzero()] = may_be_rounded | (_find_common_spacing(samples) > 0)
    # Beside a rounded column, one without duplicates may still be on a finer grid.
    is_undecided = is_candidate.any(-1, keepdims=True) & ~is_candidate
    is_candidate[is_undecided] = _find_common_spacing(columns[is_undecided]) > 0
    return is_candidate


def _count_local_values(source: Source, is_candidate: np.ndarray, stride: int) -> _Histogram:
    """Return the histogram of one in `stride` of this rank's rows, in the columns where `is_candidate` (S, D)."""
    dataset_index, column_index = is_candidate.nonzero()
    histogram = _Histogram(np.zeros(0, complex), np.zeros(0), np.zeros(len(column_index), bool))
    for whole_chunk in source.iterate_chunks(4 * len(column_index) // stride):
        chunk = whole_chunk.take(slice(None, None, stride))
        if not len(active := np.flatnonzero(~histogram.has_overflowed)):
            continue
        values = to_numpy(chunk.values)[dataset_index[active] % len(chunk.values), :, column_index[active]]
        if chunk.weights is None:
            values.sort()
        else:
            order = values.argsort()
            values = np.take_along_axis(values, order, -1)
            row_weights = to_numpy(chunk.weights)[dataset_index[active, None] % len(chunk.weights), order]
        is_first = np.ones(values.shape, bool)
        is_first[:, 1:] = values[:, 1:] != values[:, :-1]
        starts = np.flatnonzero(is_first)
        if chunk.weights is None:
            weights = np.diff(starts, append=values.size)
        else:
            weights = np.add.reduceat(row_weights.ravel(), starts, dtype=float)
        keys = active[starts // values.shape[1]] + 1j * values.ravel()[starts].astype(float)
        is_observed = (weights > 0) & ~np.isnan(keys)
        counted = histogram._replace(keys=keys[is_observed], weights=weights[is_observed])
        histogram = _merge_histograms([histogram, counted], source.dims)
    return histogram


def _merge_histograms(histograms: list[_Histogram], dims: int) -> _Histogram:
    """Add `histograms`, and drop each column whose distinct values exceed the capacity."""
    all_keys, all_weights, overflow_flags = zip(*histograms, strict=True)
    keys = np.concatenate(all_keys)
    order = keys.argsort(kind="stable")  # linear in time for sorted runs
    is_first = np.diff(keys[order], prepend=np.nan) != 0
    keys, weights = keys[order[is_first]], np.bincount(is_first.cumsum() - 1, np.concatenate(all_weights)[order])
    columns, has_overflowed = keys.real.astype(np.intp), np.any(overflow_flags, 0)
    has_overflowed |= np.bincount(columns, minlength=len(has_overflowed)) > _compute_capacity(dims)
    return _Histogram(keys[~has_overflowed[columns]], weights[~has_overflowed[columns]], has_overflowed)


def _compute_capacity(dims: int) -> int:
    """Return the maximum number of distinct values in a column, which is enough for 8-bit values at any `dims`."""
    return max(_MAX_VALUE_COUNT // dims, 2**8)


def _estimate_overflowed_steps(samples: np.ndarray, dims: int) -> np.ndarray:
    """Return the step (C,) of columns with too many distinct values from their `samples` (C, M), or 0."""
    steps = _find_common_spacing(np.sort(samples))
    cell_counts = (np.fmax.reduce(samples, -1) - np.fmin.reduce(samples, -1)) / steps
    # A sample spans at least about half of the cells. If those are too few to overflow, values lie between them.
    return np.where(2 * cell_counts > _compute_capacity(dims), steps, 0)


def _pad_histogram(histogram: _Histogram) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's ascending values (C, M) padded with NaN, and their weights padded with 0."""
    value_counts = np.bincount(histogram.keys.real.astype(np.intp), minlength=len(histogram.has_overflowed))
    is_entry = np.arange(max(int(value_counts.max()), _MIN_SPACING_COUNT + 1)) < value_counts[:, None]
    values, weights = np.full(is_entry.shape, np.nan), np.zeros(is_entry.shape)
    values[is_entry], weights[is_entry] = histogram.keys.imag, histogram.weights
    return values, weights


def _find_common_spacing(values: np.ndarray) -> np.ndarray:
    """Return the smallest repeated spacing of the ascending `values` (..., M) if most are multiples of it, or 0."""
    spacings = np.diff(values)
    spacings = np.sort(np.where(spacings > 0, spacings, np.inf))
    is_repeated = spacings[..., 1:] < spacings[..., :-1] * (1 + _SPACING_TOLERANCE)
    step = np.where(is_repeated, spacings[..., :-1], np.inf).min(-1, keepdims=True)
    multiples = spacings / step
    is_on_grid = (abs(multiples - multiples.round()) < _SPACING_TOLERANCE) & (multiples > 0.5)
    is_on_grid |= (multiples >= 1) & (multiples < _MAX_STEP_RATIO)
    return np.where(is_on_grid.sum(-1) >= _MIN_ON_GRID_FRACTION * np.isfinite(spacings).sum(-1), step[..., 0], 0)


def _estimate_uniform_steps(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the step (C,) of each column of a padded histogram, or 0 if it has none.

    It is infinite for a column that is compatible with any step: one with at most two distinct values, or with three
    or four point masses.
    """
    value_counts = (weights > 0).sum(-1)
    min_extreme_weight = np.minimum(weights[:, 0], weights[np.arange(len(weights)), value_counts - 1])
    has_point_masses = min_extreme_weight / weights.sum(-1) * value_counts > _POINT_MASS_FREQUENCY
    is_compatible = (value_counts <= 2) | ((value_counts <= _MIN_SPACING_COUNT) & has_point_masses)
    return np.where(is_compatible, np.inf, _find_common_spacing(values))


def _estimate_local_steps(
    values: np.ndarray, weights: np.ndarray, uniform_steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the width (C, M) of each value's cell, and (C,) whether the column is on a grid with a varying step."""
    # Rounding repeats values. Single rows between them, which may be off the grid, do not narrow their cells.
    is_repeated = weights > 1.5 * np.where(weights > 0, weights, np.inf).min(-1, keepdims=True)
    is_repeated |= (weights > 0) & (is_repeated.sum(-1, keepdims=True) <= _MIN_SPACING_COUNT)
    is_entry = np.arange(values.shape[1]) < is_repeated.sum(-1, keepdims=True)
    repeated_values = np.full_like(values, np.nan)
    repeated_values[is_entry] = values[is_repeated]
    steps, is_regular = _compute_cell_widths(values), _is_regular(values)
    is_coarse = is_regular & is_repeated & (steps > _MAX_STEP_RATIO * uniform_steps[:, None])
    steps[is_repeated] = _compute_cell_widths(repeated_values)[is_entry]
    is_regular[is_repeated] = _is_regular(repeated_values)[is_entry]
    is_regular &= is_repeated

    regular_counts = is_regular.sum(-1)
    is_grid = regular_counts >= _MIN_ON_GRID_FRACTION * is_repeated.sum(-1)
    is_grid |= (weights * is_regular).sum(-1) >= _MIN_ON_GRID_FRACTION * (weights * is_repeated).sum(-1)
    is_grid = (is_grid & (regular_counts >= _MIN_SPACING_COUNT)) | _is_underdispersed(repeated_values)
    return steps, np.where(uniform_steps > 0, is_coarse.sum(-1) >= _MIN_SPACING_COUNT - 1, is_grid)


def _pad_spacings(values: np.ndarray) -> np.ndarray:
    """Return (C, M + 3) the spacings of the ascending `values` (C, M), with two NaN at each end."""
    return np.pad(np.diff(values), [(0, 0), (2, 2)], constant_values=np.nan)


def _is_regular(values: np.ndarray) -> np.ndarray:
    """Return whether the spacings around each of the ascending `values` are equal or in geometric progression."""
    log_ratios = np.diff(np.log(_pad_spacings(values)))
    below, middle, above = log_ratios[:, :-2], log_ratios[:, 1:-1], log_ratios[:, 2:]
    spread = np.maximum(np.maximum(below, middle), above) - np.minimum(np.minimum(below, middle), above)
    return (abs(middle) < np.log(_MAX_STEP_RATIO)) | (spread < _SPACING_TOLERANCE)


def _is_underdispersed(values: np.ndarray, min_z_score: float = 4) -> np.ndarray:
    """Return (C,) whether the ascending `values` (C, M) are more evenly spaced than a random sample, as bins are.

    For adjacent spacings a and b of a continuous sample, |a − b|/(a + b) is uniform on [0, 1].
    """
    spacings = np.diff(values)
    contrasts = abs(np.diff(spacings)) / (spacings[:, 1:] + spacings[:, :-1])
    return np.nansum(0.5 - contrasts, -1) > min_z_score * np.sqrt(np.isfinite(contrasts).sum(-1) / 12)


def _compute_cell_widths(values: np.ndarray) -> np.ndarray:
    """Return the width (C, M) of the cell of each of the ascending `values`.

    Within a grid, or between two, a cell extends halfway to each neighbour. Elsewhere a spacing may span empty cells
    or end at a value off the grid, so the width is the second smallest of the four adjacent spacings.
    """
    spacings, is_regular = _pad_spacings(values), _is_regular(values)
    is_regular[:, 1:-1] |= is_regular[:, :-2] & is_regular[:, 2:]
    # The second smallest of two pairs is the larger of their minima, or the smaller of their maxima. NaN ranks last.
    minima, maxima = np.fmin(spacings[:, :-1], spacings[:, 1:]), np.maximum(spacings[:, :-1], spacings[:, 1:])
    second_smallest = np.fmin(np.maximum(minima[:, :-2], minima[:, 2:]), np.fmin(maxima[:, :-2], maxima[:, 2:]))
    return np.where(is_regular, (spacings[:, 1:-2] + spacings[:, 2:-1]) / 2, second_smallest)
