"""Numba code that bisects groups of rows by 2-means, without copying the rows."""

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray

from pyroem.kernels.numba import threads
from pyroem.kernels.numba.compiling import jit_cached
from pyroem.kernels.numba.simd import prefetch
from pyroem.kernels.numba.tiles import allocate_scratch
from pyroem.utils.private import NO_REFERENCE_COUNTS

# More iterations of either kind did not lower a tree's quantization error on image patches or embeddings.
POWER_ITERATION_COUNT, TWO_MEANS_ITERATION_COUNT = 3, 3
PREFETCH_DISTANCE = 12  # in rows

jit_fastmath = register_jitable(**NO_REFERENCE_COUNTS, fastmath=True, error_model="numpy", no_cfunc_wrapper=True)


def bisect(
    values: ndarray,
    weights: ndarray | None,
    order: ndarray,
    groups: ndarray,
    max_sample_size: int,
    seed_from_farthest: bool,
    rng: np.random.Generator,
    task_count: int,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Bisect each group of rows, `order[groups[g, 0] : groups[g, 1]]`, by partitioning `order` in place.

    The separating hyperplane is fitted to at most `max_sample_size` rows. 2-means is initialized by a split along the
    principal axis or, with `seed_from_farthest`, at the farthest row and the group's mean.

    Returns:
        The index (G,) at which each second half starts, and the halves' total weights (G, 2), means (G, 2, D) and sums
        of squares (G, 2).
    """
    split_indices = np.empty(len(groups), np.int64)
    total_weights = np.zeros((len(groups), 2))
    scatters = np.zeros((len(groups), 2))
    means = np.zeros((len(groups), 2, values.shape[1]), values.dtype)
    weights = np.empty(0, values.dtype) if weights is None else weights
    largest_first = (groups[:, 0] - groups[:, 1]).argsort()
    inputs = (
        values,
        weights,
        order,
        np.ascontiguousarray(groups),
        largest_first,
        max_sample_size,
        seed_from_farthest,
        rng.random(len(groups)),
    )
    threads.run_tasks(
        _bisect_groups,
        min(task_count, len(groups)),
        (*inputs, split_indices, total_weights, means, scatters),
        signature_key=values.dtype,
    )
    return split_indices, total_weights, means, scatters


@jit_fastmath
def _center_row(values: ndarray, row: int, origin: ndarray, out: ndarray, out_row: int) -> float:
    """Write `values[row] − origin` to `out[out_row]`, and return its squared norm."""
    squared_norm = values.dtype.type(0)
    for d in range(np.uintp(values.shape[1])):
        out[np.uintp(out_row), d] = difference = values[np.uintp(row), d] - origin[d]
        squared_norm += difference * difference
    return squared_norm


@jit_fastmath
def _dot(a: ndarray, i: int, b: ndarray, j: int) -> float:
    product = a.dtype.type(0)
    for d in range(np.uintp(a.shape[1])):
        product += a[np.uintp(i), d] * b[np.uintp(j), d]
    return product


@jit_fastmath
def _scale_and_add(
    target: ndarray, i: int, target_factor: float, source: ndarray, j: int, source_factor: float
) -> None:
    """target[i] = target_factor·target[i] + source_factor·source[j]."""
    alpha, beta = target.dtype.type(target_factor), target.dtype.type(source_factor)
    for d in range(np.uintp(target.shape[1])):
        target[np.uintp(i), d] = alpha * target[np.uintp(i), d] + beta * source[np.uintp(j), d]


AXIS, MEAN, LEFT, RIGHT, ORIGIN, ROW = range(6)  # row indices of `scratch`
WEIGHT, SQUARES = range(2)  # column indices of `sums`, which has a row for each half


@jit_fastmath
def _find_split(
    sample: ndarray, weights: ndarray, sample_size: int, seed_index: int, power_iteration_count: int, scratch: ndarray
) -> float:
    """Write a unit vector to `scratch[AXIS]`, and return the threshold along it that bisects the centered `sample`."""
    _scale_and_add(scratch, AXIS, 0, sample, seed_index, 1)
    threshold, total_weight = 0.0, 0.0
    for i in range(sample_size):
        total_weight += weights[i]
    for step in range(power_iteration_count + TWO_MEANS_ITERATION_COUNT + 1):
        norm = np.sqrt(_dot(scratch, AXIS, scratch, AXIS))
        if not norm > 0:
            break
        _scale_and_add(scratch, AXIS, 1 / norm, scratch, ROW, 0)
        threshold = norm / 2 if step == power_iteration_count == 0 else threshold * norm
        if step == power_iteration_count + TWO_MEANS_ITERATION_COUNT:
            break
        _scale_and_add(scratch, RIGHT, 0, sample, 0, 0)
        right_fraction = 0.0
        for i in range(sample_size):
            projection = _dot(sample, i, scratch, AXIS)
            factor = (
                weights[i]
                / total_weight
                * (projection / norm if step < power_iteration_count else projection > threshold)
            )
            if factor:
                _scale_and_add(scratch, RIGHT, 1, sample, i, factor)
                right_fraction += factor
        if step < power_iteration_count:
            _scale_and_add(scratch, AXIS, 0, scratch, RIGHT, norm / np.sqrt(_dot(scratch, RIGHT, scratch, RIGHT)))
        elif 0 < right_fraction < 1:
            # The sample is centered, so the right mean determines the left one. `threshold` is their midpoint,
            # as a fraction of the axis's norm.
            _scale_and_add(scratch, AXIS, 0, scratch, RIGHT, 1 / (right_fraction * (1 - right_fraction)))
            threshold = 0.5 - right_fraction
        else:
            break
    return threshold


@jit_fastmath
def _partition_rows(
    values: ndarray,
    weights: ndarray,
    order: ndarray,
    start: int,
    stop: int,
    threshold: float,
    scratch: ndarray,
    sums: ndarray,
) -> int:
    """Move the rows above `threshold` to the end of `order[start:stop]`, and return the index at which they start.

    Each half's Σ u·(x − origin) goes to `scratch[LEFT]` or `scratch[RIGHT]`. The side is random, so no branch reads it.
    """
    dims, boundary = np.uintp(values.shape[1]), start
    for side in range(2):
        sums[side, WEIGHT] = sums[side, SQUARES] = 0
        for d in range(dims):
            scratch[LEFT + side, d] = 0
    for i in range(start, stop):
        for d in range(0, values.shape[1], 64 // values.itemsize):
            prefetch(values, order[np.uintp(min(i + PREFETCH_DISTANCE, stop - 1))], d)
        row = np.uintp(order[np.uintp(i)])
        squared_norm = projection = values.dtype.type(0)
        for d in range(dims):
            difference = values[row, d] - scratch[ORIGIN, d]
            squared_norm += difference * difference
            projection += difference * scratch[AXIS, d]
        # Ties alternate, so that identical rows are split too.
        side = int((projection > threshold) | ((projection == threshold) & (2 * boundary > start + i)))
        weight = weights[row] if weights.size else values.dtype.type(1)
        for d in range(dims):
            scratch[np.uintp(LEFT + side), d] += weight * (values[row, d] - scratch[ORIGIN, d])
        sums[np.uintp(side), WEIGHT] += weight
        sums[np.uintp(side), SQUARES] += weight * squared_norm
        order[np.uintp(i)], order[np.uintp(boundary)] = order[np.uintp(boundary)], row
        boundary += 1 - side
    return boundary


@jit_cached(error_model="numpy")
def _bisect_groups(
    task_index: int,
    task_count: int,
    values: ndarray,
    weights: ndarray,
    order: ndarray,
    groups: ndarray,
    schedule: ndarray,
    max_sample_size: int,
    seed_from_farthest: bool,
    uniforms: ndarray,
    split_indices: ndarray,
    total_weights: ndarray,
    means: ndarray,
    scatters: ndarray,
) -> None:
    """Run one task of `bisect`: every `task_count`-th group in `schedule`, starting at `task_index`."""
    dims = values.shape[1]
    sample = np.zeros((max_sample_size + 1, dims), values.dtype)
    sample_weights = np.zeros(max_sample_size + 1)
    # These are thread-local and padded, because false sharing would cost more than the arithmetic.
    scratch, sums = allocate_scratch(6, dims, values), allocate_scratch(2, 2, scatters)
    origin = scratch[ORIGIN]
    for position in range(task_index, len(schedule), task_count):
        group = schedule[position]
        start, stop = groups[group, 0], groups[group, 1]
        sample_size, split_indices[group] = min(max_sample_size, stop - start), start
        if not sample_size:
            continue
        for d in range(dims):
            scratch[AXIS, d], scratch[MEAN, d], scratch[RIGHT, d], scratch[ROW, d] = 0, 0, 0, 0
            origin[d] = values[order[start], d]
        total_weight = 0.0
        for i in range(sample_size):
            row = order[start + int((i + uniforms[group]) * (stop - start) / sample_size)]
            _center_row(values, row, origin, sample, i)
            sample_weights[i] = (weights[row] if weights.size else 1) * (stop - start) / sample_size
            total_weight += sample_weights[i]
        for i in range(sample_size if total_weight else 0):
            _scale_and_add(scratch, MEAN, 1, sample, i, sample_weights[i] / total_weight)
        for i in range(sample_size):
            _scale_and_add(sample, i, 1, scratch, MEAN, -1)
        _scale_and_add(scratch, ORIGIN, 1, scratch, MEAN, 1)

        seed_index, max_squared_norm = int(uniforms[group] * sample_size), -1.0
        for i in range(start, stop if seed_from_farthest else start):
            weight = weights[order[i]] if weights.size else 1
            squared_norm = _center_row(values, order[i], origin, scratch, ROW)
            if weight and squared_norm > max_squared_norm:
                seed_index = sample_size
                max_squared_norm = squared_norm
                sample_weights[sample_size] = weight * (sample_size < stop - start)
                _scale_and_add(sample, sample_size, 0, scratch, ROW, 1)
        threshold = _find_split(
            sample,
            sample_weights,
            max(sample_size, seed_index + 1),
            seed_index,
            0 if seed_from_farthest else POWER_ITERATION_COUNT,
            scratch,
        )

        split_indices[group] = _partition_rows(values, weights, order, start, stop, threshold, scratch, sums)
        for side in range(2):
            total_weights[group, side] = total_weight = sums[side, WEIGHT]
            scale = 1 / total_weight if total_weight else 0
            scatters[group, side] = sums[side, SQUARES] - scale * _dot(scratch, LEFT + side, scratch, LEFT + side)
            for d in range(dims):
                means[group, side, d] = origin[d] + scale * scratch[LEFT + side, d]
