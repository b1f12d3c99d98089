"""Numba code that excludes components for a tile of rows by a lower bound, without computing full distances.

For orthonormal directions, ‖x − μ‖² is at least the squared distance between the projections of x and μ, plus the
squared difference of their residual norms. The directions are the means' principal axes, so a few exclude most means.
A vector holds a block of neighboring means, and the block is skipped at the first level that excludes all of them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray

from pyroem.kernels.numba.simd import (
    NARROW_LANE_COUNT,
    VECTOR_BYTES,
    as_narrow,
    count_trailing_zeros,
    get_lane_count,
    load,
    maximum,
    minimum,
    reduce_sum,
    splat,
    square,
    store,
    to_bitmask,
)
from pyroem.kernels.numba.tiles import BIAS, SLOPE, allocate_scratch, jit_inline
from pyroem.utils.arrays import matmul, vecdot

LEVEL_DIRECTION_COUNTS = 16, 32, 64, 96, 128  # the direction counts at which the bound is evaluated
BOX_DIRECTION_COUNT = 8  # directions used to compare a block with the tile's bounding box
# Rounding raises a bound by less than ERROR_FACTOR·relative_error·(‖x − c‖² + ‖μ − c‖²), for the center c.
ERROR_FACTOR = 4
# Column indices of `row_bounds`. RESIDUAL_NORM is the first of one column per level.
SQUARED_NORM, LOGIT_THRESHOLD, RESIDUAL_NORM = range(3)


class ProjectedMeans(NamedTuple):
    """The means projected onto M directions, in B blocks of W means, where W is the lane count."""

    center: ndarray  # (D,)
    basis: ndarray  # (S·D, W) the M directions, in S strips
    levels: ndarray  # (L,) `LEVEL_DIRECTION_COUNTS`, clipped to M
    component_indices: ndarray  # (B·W,) in block order. The last index is repeated to fill its block.
    table: ndarray  # (B·(M + L + 1), W) per block: −2·coordinates, −2·residual norms, and ‖μ − c‖²
    relative_error: float  # a conservative bound on the relative rounding error of a projection's squared norm

    @staticmethod
    def from_means(means: ndarray, center: ndarray, directions: ndarray) -> "ProjectedMeans":
        """Project `means` (K, D), in the rows' dtype, onto orthonormal `directions` (M, D) about `center` (D,)."""
        (direction_count, dims), dtype, lane_count = directions.shape, means.dtype, VECTOR_BYTES // means.itemsize
        center, directions = center.astype(dtype), directions.astype(dtype)
        levels = np.unique(np.minimum(LEVEL_DIRECTION_COUNTS, direction_count))
        relative_error = 4 * float(np.finfo(dtype).eps) * math.sqrt(dims)
        coordinates, squared_norms = matmul(centered := means - center, directions.T), vecdot(centered, centered)
        squared_residuals = squared_norms[:, None] - np.square(coordinates).cumsum(-1)[:, levels - 1]
        residual_norms = np.sqrt(squared_residuals.clip(0) + relative_error * squared_norms[:, None])
        min_squared_norms = squared_norms * (1 - ERROR_FACTOR * relative_error)
        order = _order_by_kd_tree(coordinates, np.arange(len(means)), lane_count)
        order = np.pad(order, (0, -len(means) % lane_count), "edge")
        table = np.column_stack([-2 * coordinates, -2 * residual_norms, min_squared_norms])[order]
        basis = np.pad(directions, ((0, -direction_count % lane_count), (0, 0)))
        basis, table = _transpose_blocks(basis, lane_count), _transpose_blocks(table, lane_count)
        return ProjectedMeans(center, basis, levels, order, table, relative_error)

    @staticmethod
    def without_bound(means: ndarray) -> "ProjectedMeans":
        """An instance with no directions, which excludes no component."""
        return ProjectedMeans(means[0], means[:0], np.empty(0, int), np.arange(len(means)), means[:0], 0.0)


def _order_by_kd_tree(coordinates: ndarray, order: ndarray, block_size: int) -> ndarray:
    """Sort `order` into the leaves of a k-d tree on `coordinates`. Each leaf but the last has `block_size` entries."""
    if len(order) <= block_size:
        return order
    points = coordinates[order, : LEVEL_DIRECTION_COUNTS[0]]
    split_index = block_size * math.ceil(len(order) / block_size / 2)
    order = order[points[:, abs(points - points.mean(0)).sum(0).argmax()].argsort()]
    halves = order[:split_index], order[split_index:]
    return np.concatenate([_order_by_kd_tree(coordinates, half, block_size) for half in halves])


def _transpose_blocks(matrix: ndarray, block_size: int) -> ndarray:
    """Transpose each block of `block_size` rows, and stack the results in an array aligned to a cache line."""
    result = allocate_scratch(matrix.size // block_size, block_size, matrix)
    result[:] = matrix.reshape(-1, block_size, matrix.shape[1]).mT.reshape(-1, block_size)
    return result


@jit_inline
def multiply_accumulate(
    rows: ndarray, i: int, start: int, stop: int, table: ndarray, table_start: int, sums: Any
) -> Any:
    """Return the four vectors `sums + rows[i : i + 4, start:stop] @ table[table_start:][start:stop]`."""
    (sum0, sum1, sum2, sum3), i0, i1, i2, i3 = sums, np.uintp(i), np.uintp(i + 1), np.uintp(i + 2), np.uintp(i + 3)
    for d in range(np.uintp(start), np.uintp(stop)):
        vector = load(table, np.uintp(table_start) + d, 0)
        sum0 = sum0 + vector * rows[i0, d]
        sum1 = sum1 + vector * rows[i1, d]
        sum2 = sum2 + vector * rows[i2, d]
        sum3 = sum3 + vector * rows[i3, d]
    return sum0, sum1, sum2, sum3


@jit_inline
def compute_squared_norm(rows: ndarray, i: int, start: int, stop: int) -> float:
    """The squared norm of `rows[i, start:stop]`, which must be zero-padded to a multiple of `NARROW_LANE_COUNT`."""
    squares = splat(as_narrow(rows), 0)
    for d in range(start, stop, NARROW_LANE_COUNT):
        squares += square(load(as_narrow(rows), i, d))
    return reduce_sum(squares)


@jit_inline
def compute_truncated_distance(rows: ndarray, i: int, means: ndarray, k: int) -> float:
    """A lower bound on ‖rows[i] − means[k]‖², which omits the last D % `NARROW_LANE_COUNT` columns."""
    dims, wide_sum, narrow_sum = rows.shape[1], splat(rows, 0), splat(as_narrow(rows), 0)
    for d in range(0, dims - get_lane_count(rows) + 1, get_lane_count(rows)):
        wide_sum += square(load(rows, i, d) - load(means, k, d))
    for d in range(dims - dims % get_lane_count(rows), dims - NARROW_LANE_COUNT + 1, NARROW_LANE_COUNT):
        narrow_sum += square(load(as_narrow(rows), i, d) - load(as_narrow(means), k, d))
    return reduce_sum(wide_sum) + reduce_sum(narrow_sum)


@jit_inline
def project_rows(
    rows: ndarray, projected_means: ProjectedMeans, centered: ndarray, coordinates: ndarray, row_bounds: ndarray
) -> None:
    """Write the rows' `coordinates`, and their SQUARED_NORM and each level's RESIDUAL_NORM to `row_bounds`."""
    dims, zero, center = rows.shape[1], splat(rows, 0), projected_means.center
    for i in range(np.uintp(len(rows))):
        for d in range(np.uintp(dims)):
            centered[i, d] = rows[i, d] - center[d]
    for strip in range(len(projected_means.basis) // dims):
        for i in range(0, len(rows), 4):
            sums = multiply_accumulate(
                centered, i, 0, dims, projected_means.basis, strip * dims, (zero, zero, zero, zero)
            )
            for offset, vector in enumerate(sums):
                store(coordinates, i + offset, strip * get_lane_count(rows), vector)
    for i in range(len(rows)):
        squared_residual = squared_norm = compute_squared_norm(centered, i, 0, dims)
        row_bounds[i, SQUARED_NORM], start = squared_norm * (1 - ERROR_FACTOR * projected_means.relative_error), 0
        for level in range(len(projected_means.levels)):
            squared_residual = squared_residual - compute_squared_norm(
                coordinates, i, start, projected_means.levels[level]
            )
            start = projected_means.levels[level]
            row_bounds[i, RESIDUAL_NORM + level] = math.sqrt(
                max(squared_residual, 0) + squared_norm * projected_means.relative_error
            )


@jit_inline
def compute_bounding_box(coordinates: ndarray, row_bounds: ndarray, box: ndarray) -> None:
    """Write the column minima and maxima of the first `coordinates` to `box[:2]`, and of `row_bounds` to `box[2:]`."""
    for row, values in ((0, as_narrow(coordinates)), (2, as_narrow(row_bounds))):
        low = high = load(values, 0, 0)
        for i in range(1, len(values)):
            low, high = minimum(low, load(values, i, 0)), maximum(high, load(values, i, 0))
        store(as_narrow(box), row, 0, low)
        store(as_narrow(box), row + 1, 0, high)


@jit_inline
def compute_interval_distance(entry: Any, low: float, high: float) -> Any:
    """The squared distance from the coordinates in a table `entry`, which are scaled by −2, to [`low`, `high`]."""
    return square(maximum(maximum(entry * 0.5 + low, entry * -0.5 - high), 0))


@jit_inline
def compute_box_distance(projected_means: ProjectedMeans, table_start: int, box: ndarray) -> Any:
    """A lower bound on the squared distance from each mean of the block at `table_start` to every row in `box`."""
    table = projected_means.table
    direction_count = projected_means.levels[-1]
    margin = 2 * ERROR_FACTOR * projected_means.relative_error
    distance = (
        load(table, table_start + direction_count + len(projected_means.levels), 0) + box[3, SQUARED_NORM]
    ) * -margin
    for d in range(min(BOX_DIRECTION_COUNT, direction_count)):
        distance += compute_interval_distance(load(table, table_start + d, 0), box[0, d], box[1, d])
    return distance + compute_interval_distance(
        load(table, table_start + direction_count, 0), box[2, RESIDUAL_NORM], box[3, RESIDUAL_NORM]
    )


@jit_inline
def apply_lower_bound(
    partial_sums: Any, residual_norms: Any, slope: Any, bias: Any, row_bounds: ndarray, i: int, level: int
) -> np.uint64:
    """A bitmask of the block's components whose logit may exceed row i's LOGIT_THRESHOLD, by the bound at `level`."""
    min_distance = partial_sums + residual_norms * row_bounds[np.uintp(i), np.uintp(RESIDUAL_NORM + level)]
    return to_bitmask(min_distance * slope + bias > row_bounds[np.uintp(i), LOGIT_THRESHOLD])


@jit_inline
def mark_candidates(
    projected_means: ProjectedMeans,
    table_start: int,
    slope: Any,
    bias: Any,
    coordinates: ndarray,
    row_bounds: ndarray,
    i: int,
    masks: ndarray,
) -> np.uint64:
    """Write to `masks[i : i + 4]` the block's components that no level excludes. Returns the union of the masks."""
    table, levels, start = projected_means.table, projected_means.levels, 0
    squared_norms = load(table, table_start + levels[-1] + len(levels), 0)
    sum0, sum1 = squared_norms + row_bounds[i, SQUARED_NORM], squared_norms + row_bounds[i + 1, SQUARED_NORM]
    sum2, sum3 = squared_norms + row_bounds[i + 2, SQUARED_NORM], squared_norms + row_bounds[i + 3, SQUARED_NORM]
    for level in range(len(levels)):
        sum0, sum1, sum2, sum3 = multiply_accumulate(
            coordinates, i, start, levels[level], table, table_start, (sum0, sum1, sum2, sum3)
        )
        start = levels[level]
        residual_norms = load(table, table_start + levels[-1] + level, 0)
        masks[i] = mask0 = apply_lower_bound(sum0, residual_norms, slope, bias, row_bounds, i, level)
        masks[i + 1] = mask1 = apply_lower_bound(sum1, residual_norms, slope, bias, row_bounds, i + 1, level)
        masks[i + 2] = mask2 = apply_lower_bound(sum2, residual_norms, slope, bias, row_bounds, i + 2, level)
        masks[i + 3] = mask3 = apply_lower_bound(sum3, residual_norms, slope, bias, row_bounds, i + 3, level)
        union = mask0 | mask1 | mask2 | mask3
        if not union:
            break
    return union


@jit_inline
def exceeds_threshold(
    k: int, bit: Any, masks: ndarray, rows: ndarray, means: ndarray, constants: ndarray, row_bounds: ndarray
) -> bool:
    """Whether component k's logit may exceed the LOGIT_THRESHOLD of any row that has `bit` set in `masks`."""
    for i in range(len(rows)):
        if (
            masks[i] & bit
            and compute_truncated_distance(rows, i, means, k) * constants[SLOPE, k] + constants[BIAS, k]
            > row_bounds[i, LOGIT_THRESHOLD]
        ):
            return True
    return False


class Workspace(NamedTuple):
    """One thread's scratch arrays, for a tile of T rows."""

    centered: ndarray  # (T, D)
    coordinates: ndarray  # (T, M)
    row_bounds: ndarray  # (T, NARROW_LANE_COUNT)
    box: ndarray  # (4, NARROW_LANE_COUNT)
    masks: ndarray  # (T,)
    constants: ndarray  # (2, B·W) BIAS and SLOPE, in block order
    candidates: ndarray  # (B·W,) the indices of the components that are not excluded


@register_jitable
def allocate_workspace(rows: ndarray, projected_means: ProjectedMeans, constants: ndarray) -> Workspace:
    """Allocate a `Workspace` for tiles shaped like `rows`. Initially, every component is a candidate."""
    (tile_size, dims), order = rows.shape, projected_means.component_indices
    ordered_constants = allocate_scratch(2, len(order), rows)
    for slot, k in enumerate(order):
        ordered_constants[BIAS, slot], ordered_constants[SLOPE, slot] = constants[BIAS, k], constants[SLOPE, k]
    centered = allocate_scratch(tile_size, dims - dims % -NARROW_LANE_COUNT, rows)
    coordinates = allocate_scratch(tile_size, LEVEL_DIRECTION_COUNTS[-1] + NARROW_LANE_COUNT, rows)
    row_bounds, box = allocate_scratch(tile_size, NARROW_LANE_COUNT, rows), allocate_scratch(4, NARROW_LANE_COUNT, rows)
    return Workspace(
        centered, coordinates, row_bounds, box, np.zeros(tile_size, np.uint64), ordered_constants, order.copy()
    )


@jit_inline
def screen_components(
    rows: ndarray, means: ndarray, constants: ndarray, projected_means: ProjectedMeans, workspace: Workspace
) -> int:
    """Write the components that may exceed a row's LOGIT_THRESHOLD to `workspace.candidates`. Returns their count."""
    centered, coordinates, row_bounds, box, masks, ordered_constants, candidates = workspace
    if not len(projected_means.levels):
        return len(candidates)
    project_rows(rows, projected_means, centered, coordinates, row_bounds)
    compute_bounding_box(coordinates, row_bounds, box)
    candidate_count, direction_count, lane_count = 0, projected_means.levels[-1], get_lane_count(rows)
    for start in range(0, len(candidates), lane_count):
        table_start, union = start // lane_count * (direction_count + len(projected_means.levels) + 1), np.uint64(0)
        slope, bias = load(ordered_constants, SLOPE, start), load(ordered_constants, BIAS, start)
        if to_bitmask(compute_box_distance(projected_means, table_start, box) * slope + bias > box[2, LOGIT_THRESHOLD]):
            for i in range(0, len(rows), 4):
                union |= mark_candidates(projected_means, table_start, slope, bias, coordinates, row_bounds, i, masks)
        while union:
            candidates[candidate_count] = k = projected_means.component_indices[start + count_trailing_zeros(union)]
            remaining = union & (union - np.uint64(1))
            candidate_count += direction_count == rows.shape[1] or exceeds_threshold(
                k, union ^ remaining, masks, rows, means, constants, row_bounds
            )
            union = remaining
    return candidate_count
