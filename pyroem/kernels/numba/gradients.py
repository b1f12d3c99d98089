"""The backward pass of the E-step, one tile of rows at a time. `GradientSums` has the equations.

It recomputes the responsibilities with the functions of `tiles`. For each vector of rows, only a shortlist of the
components with a responsibility above rounding error takes part in the rest.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from pyroem.kernels.numba import tiles
from pyroem.kernels.numba.compiling import jit_cached
from pyroem.kernels.numba.simd import (
    TRANSPOSE_SIZE,
    accumulate,
    fabs,
    get_lane_count,
    load,
    maximum,
    minimum,
    reduce_sum,
    splat,
    store,
    to_bitmask,
    transpose_block,
    where,
)
from pyroem.kernels.numba.tiles import (
    ARGMAX,
    LN2,
    LOG_PROB,
    SCALE,
    WEIGHT,
    allocate_scratch,
    jit_inline,
)

# Row indices of `factors`, which has one column per component. The cotangents a and c are divided by MAGNITUDE.
MAGNITUDE, COUNT_FACTOR, SQUARE_FACTOR, PRECISION, THRESHOLD = range(5)
# Indices of each component's sums: Σ u·r, Σ |u·r|, Σ t, Σ t·‖x − μ‖² and Σ |p|.
COUNT, ABSOLUTE_COUNT, LOGIT_SUM, SQUARE_SUM, ABSOLUTE_SLOPE = range(5)
SUM_COUNT = 5
# Indices of the vectors in a row of `pairs`, which has one row per slot of the shortlist.
RESPONSIBILITY, TERM, SLOPE, SCALED_WEIGHT = range(4)


@jit_inline
def prepare_factors(
    variances: ndarray,
    cotangents: ndarray,
    factors: ndarray,
    typed_means: ndarray,
    directions: ndarray,
    panels: ndarray,
) -> None:
    """Fill `factors`, `directions` (K, D) with b, and `panels` with blocks of four columns of μ and b.

    A row of `cotangents` holds a, c and b. Those of a nearly empty component are as large as its responsibilities
    are small, so they are divided by their magnitude to keep g in the range of float32.
    """
    dims = typed_means.shape[1]
    for k in range(len(variances)):
        magnitude = 1.0
        if cotangents.size:
            magnitude = max(abs(cotangents[k, 0]), abs(cotangents[k, 1]) * variances[k], 1e-300)
            for d in range(dims):
                magnitude = max(magnitude, abs(cotangents[k, 2 + d]) * math.sqrt(variances[k]))
            for d in range(dims):
                directions[k, d] = cotangents[k, 2 + d] / magnitude
            factors[COUNT_FACTOR, k], factors[SQUARE_FACTOR, k] = (
                cotangents[k, 0] / magnitude,
                cotangents[k, 1] / magnitude,
            )
        factors[MAGNITUDE, k] = min(magnitude, np.finfo(factors.dtype).max / 4)
        factors[PRECISION, k], factors[THRESHOLD, k] = 1 / variances[k], 0
        for d in range(dims):
            panels[d // 4, 8 * k + d % 4], panels[d // 4, 8 * k + 4 + d % 4] = typed_means[k, d], directions[k, d]


@jit_inline
def list_components(
    j: int,
    weight: Any,
    responsibilities: ndarray,
    row_buffer: ndarray,
    factors: ndarray,
    shortlist: ndarray,
    pairs: ndarray,
) -> int:
    """Fill `shortlist` and its responsibilities for the vector of rows at `j`, and return its length.

    A responsibility counts if it is above the rounding error of its row's sum or of its component's. `responsibilities`
    is zeroed, and later receives the slopes p.
    """
    slot_count, scale, zero = 0, load(row_buffer, SCALE, j), splat(pairs, 0)
    for k in range(len(responsibilities)):
        responsibility = load(responsibilities, k, j) * scale
        if_small = where(fabs(responsibility * weight) > factors[THRESHOLD, k], responsibility, 0)
        responsibility = where(responsibility > np.finfo(pairs.dtype).eps / 16, responsibility, if_small)
        store(responsibilities, k, j, zero)
        store(pairs, slot_count, RESPONSIBILITY * get_lane_count(pairs), responsibility)
        shortlist[np.uintp(slot_count)] = k
        slot_count += to_bitmask(responsibility > 0) > 0
    return slot_count


@jit_inline
def compute_projections(
    columns: ndarray,
    j: int,
    means: ndarray,
    directions: ndarray,
    shortlist: ndarray,
    slot_count: int,
    pairs: ndarray,
) -> None:
    """Write b·(x − μ) to the TERM of `pairs`, for four components per iteration."""
    for slot in range(0, slot_count, 4):
        k0, k1 = tiles.get_component_index(shortlist, slot), tiles.get_component_index(shortlist, slot + 1)
        k2, k3 = tiles.get_component_index(shortlist, slot + 2), tiles.get_component_index(shortlist, slot + 3)
        sum0 = sum1 = sum2 = sum3 = splat(columns, 0)
        for d in range(np.uintp(len(columns))):
            x = load(columns, d, j)
            sum0 += (x - means[k0, d]) * directions[k0, d]
            sum1 += (x - means[k1, d]) * directions[k1, d]
            sum2 += (x - means[k2, d]) * directions[k2, d]
            sum3 += (x - means[k3, d]) * directions[k3, d]
        column = TERM * get_lane_count(pairs)
        store(pairs, slot, column, sum0)
        store(pairs, slot + 1, column, sum1)
        store(pairs, slot + 2, column, sum2)
        store(pairs, slot + 3, column, sum3)


@jit_inline
def compute_terms(
    j: int, distances: ndarray, factors: ndarray, shortlist: ndarray, slot_count: int, pairs: ndarray
) -> Any:
    """Replace the TERM of `pairs`, b·(x − μ), by r·g. Returns Σₖ r·g."""
    total, lane_count = splat(pairs, 0), get_lane_count(pairs)
    for slot in range(slot_count):
        k = tiles.get_component_index(shortlist, slot)
        responsibility = load(pairs, slot, RESPONSIBILITY * lane_count)
        value = load(distances, k, j) * factors[SQUARE_FACTOR, k] + load(pairs, slot, TERM * lane_count)
        term = where(responsibility > 0, responsibility * factors[MAGNITUDE, k] * (value + factors[COUNT_FACTOR, k]), 0)
        store(pairs, slot, TERM * lane_count, term)
        total += term
    return total


@jit_inline
def compute_row_gradients(
    columns: ndarray,
    j: int,
    panels: ndarray,
    shortlist: ndarray,
    slot_count: int,
    pairs: ndarray,
    has_directions: bool,
    out: ndarray,
) -> None:
    """Write Σₖ p·(x − μ) + u·r·b to `out` (D, lanes), four columns per iteration. `columns` is padded to match."""
    lane_count = get_lane_count(pairs)
    for block in range(len(panels)):
        d = 4 * block
        sum0 = sum1 = sum2 = sum3 = splat(columns, 0)
        x0, x1, x2, x3 = load(columns, d, j), load(columns, d + 1, j), load(columns, d + 2, j), load(columns, d + 3, j)
        for slot in range(slot_count):
            index = np.uintp(8) * tiles.get_component_index(shortlist, slot)
            slope = load(pairs, slot, SLOPE * lane_count)
            sum0 += (x0 - panels[block, index]) * slope
            sum1 += (x1 - panels[block, index + np.uintp(1)]) * slope
            sum2 += (x2 - panels[block, index + np.uintp(2)]) * slope
            sum3 += (x3 - panels[block, index + np.uintp(3)]) * slope
        for slot in range(slot_count if has_directions else 0):
            index = np.uintp(8) * tiles.get_component_index(shortlist, slot)
            weight = load(pairs, slot, SCALED_WEIGHT * lane_count)
            sum0 += weight * panels[block, index + np.uintp(4)]
            sum1 += weight * panels[block, index + np.uintp(5)]
            sum2 += weight * panels[block, index + np.uintp(6)]
            sum3 += weight * panels[block, index + np.uintp(7)]
        store(out, d, 0, sum0)
        store(out, d + 1, 0, sum1)
        store(out, d + 2, 0, sum2)
        store(out, d + 3, 0, sum3)


@jit_inline
def write_rows(columns: ndarray, row_count: int, out: ndarray, start: int) -> None:
    """`out[start : start + row_count] = columns[:D, :row_count].T`."""
    dims = out.shape[1]
    aligned_count = row_count - row_count % TRANSPOSE_SIZE if dims >= TRANSPOSE_SIZE else 0
    rows = out[start:]
    for i in range(0, aligned_count, TRANSPOSE_SIZE):
        for d in range(0, dims, TRANSPOSE_SIZE):
            column = min(d, dims - TRANSPOSE_SIZE)
            transpose_block(columns, column, i, rows, column)
    for i in range(aligned_count, row_count):
        for d in range(dims):
            rows[np.uintp(i), np.uintp(d)] = columns[np.uintp(d), np.uintp(i)]


@jit_cached(error_model="numpy")
def run_backward_pass(
    task_index: int,
    task_count: int,
    tile_size: int,
    values: ndarray,
    row_weights: ndarray,
    weights: ndarray,
    means: ndarray,
    variances: ndarray,
    scalar_cotangents: ndarray,
    cotangents: ndarray,
    sums: ndarray,
    row_gradients: ndarray,
    weight_gradients: ndarray,
) -> None:
    """Process one task's share of all (mixture, tile) pairs, as `tiles.run_pass` does. Empty arguments are skipped.

    `scalar_cotangents` (B, 2) are those of the log-likelihood and the entropy, and `cotangents` (B, K, 2 + D) those
    of the counts, squares and offsets. `sums[b + task_index, k]` receives the SUM_COUNT sums, and then Σ p·(x − μ).
    """
    _, row_count, dims = values.shape
    batch_size, component_count = weights.shape
    lane_count, padded_count, block_count = get_lane_count(values), (component_count + 3) // 4 * 4, (dims + 3) // 4
    tile_count, strip_count = (row_count + tile_size - 1) // tile_size, (dims + lane_count - 1) // lane_count
    padded_columns = allocate_scratch(4 * block_count, tile_size, values)
    columns, row_buffer = padded_columns[:dims], allocate_scratch(6, tile_size, values)
    distances = allocate_scratch(padded_count, tile_size, values)
    slopes = allocate_scratch(component_count, tile_size, values)
    typed_means, directions = allocate_scratch(padded_count, dims, values), allocate_scratch(padded_count, dims, values)
    constants, factors = allocate_scratch(4, component_count, values), allocate_scratch(5, component_count, values)
    panels = allocate_scratch(block_count, 8 * component_count, values)
    pairs = allocate_scratch(padded_count, 4 * lane_count, values)
    lane_sums = allocate_scratch(component_count, SUM_COUNT * lane_count, values)
    gradient_columns = allocate_scratch(4 * block_count, lane_count, values)
    strip = allocate_scratch(tile_size, lane_count, values)
    row_masks = np.zeros((component_count, tile_size // lane_count), np.uint64)
    significant_counts, shortlist = np.zeros(component_count, np.intp), np.zeros(padded_count, np.intp)
    constants64, totals = allocate_scratch(5, component_count, weights), allocate_scratch(component_count, 5, weights)
    local_offsets = allocate_scratch(component_count, strip_count * lane_count, weights)
    max_value, zero = np.finfo(values.dtype).max, splat(values, 0)

    start_tile = batch_size * tile_count * task_index // task_count
    stop_tile = batch_size * tile_count * (task_index + 1) // task_count
    for b in range(start_tile // tile_count, (stop_tile + tile_count - 1) // tile_count):
        x, visited_row_count = values[b % len(values)], 0
        base_logit = tiles.compute_logit_constants(weights[b], variances[b], dims, constants, constants64)
        for k in range(component_count):
            for d in range(dims):
                typed_means[k, d] = means[b, k, d]
        prepare_factors(variances[b], cotangents[b], factors, typed_means, directions, panels)
        likelihood_cotangent, entropy_cotangent = scalar_cotangents[b, 0], scalar_cotangents[b, 1]
        for start in range(
            max(start_tile - b * tile_count, 0) * tile_size,
            min((stop_tile - b * tile_count) * tile_size, row_count),
            tile_size,
        ):
            valid_count = min(tile_size, row_count - start)
            visited_row_count += valid_count
            tiles.transpose_tile(x, start, valid_count, columns)
            tiles.read_field(row_weights, b, start, valid_count, row_buffer, WEIGHT)
            tiles.pad_tile(valid_count, columns, row_buffer)

            for j in range(0, valid_count, lane_count):
                # The responsibilities, without the row weights.
                tiles.compute_squared_distances(columns, j, typed_means, None, 0, component_count, distances, None)
                max_logit = tiles.compute_logits(
                    distances, j, constants, None, component_count, row_buffer, slopes, False, None
                )
                if entropy_cotangent:
                    store(row_buffer, ARGMAX, j, tiles.find_argmax(slopes, component_count, j, max_logit))
                weight = load(row_buffer, WEIGHT, j)
                store(row_buffer, WEIGHT, j, splat(values, 1))
                entropy = tiles.normalize_logits(slopes, component_count, j, max_logit, row_buffer)
                slot_count = list_components(j, weight, slopes, row_buffer, factors, shortlist, pairs)

                mean_term = zero
                if cotangents.size:
                    compute_projections(columns, j, typed_means, directions, shortlist, slot_count, pairs)
                    mean_term = compute_terms(j, distances, factors, shortlist, slot_count, pairs)
                log_terms = (max_logit + entropy + base_logit) * likelihood_cotangent + entropy * entropy_cotangent
                store(row_buffer, LOG_PROB, j, log_terms * LN2 + mean_term)

                # The logits' gradients t, and the slopes p.
                for slot in range(slot_count):
                    k = tiles.get_component_index(shortlist, slot)
                    responsibility = load(pairs, slot, RESPONSIBILITY * lane_count)
                    logit_gradient = load(pairs, slot, TERM * lane_count) - responsibility * mean_term
                    logit_gradient += responsibility * likelihood_cotangent
                    if entropy_cotangent:
                        is_argmax = load(row_buffer, ARGMAX, j) == k
                        logit_gradient += where(is_argmax, responsibility - 1, responsibility) * entropy_cotangent
                    logit_gradient, weighted = where(weight == 0, 0, logit_gradient * weight), responsibility * weight
                    scaled_weight = weighted * factors[MAGNITUDE, k]
                    slope = (scaled_weight + scaled_weight) * factors[SQUARE_FACTOR, k]
                    # An infinite slope would give NaN on a row that is exactly at a collapsed component's mean.
                    slope = maximum(minimum(slope - logit_gradient * factors[PRECISION, k], max_value), -max_value)
                    distance = minimum(load(distances, k, j), max_value)
                    store(slopes, k, j, slope)
                    store(pairs, slot, SLOPE * lane_count, slope)
                    store(pairs, slot, SCALED_WEIGHT * lane_count, scaled_weight)
                    accumulate(lane_sums, k, COUNT * lane_count, weighted)
                    accumulate(lane_sums, k, ABSOLUTE_COUNT * lane_count, fabs(weighted))
                    accumulate(lane_sums, k, LOGIT_SUM * lane_count, logit_gradient)
                    accumulate(lane_sums, k, SQUARE_SUM * lane_count, logit_gradient * distance)
                    accumulate(lane_sums, k, ABSOLUTE_SLOPE * lane_count, fabs(slope))

                if row_gradients.size:
                    compute_row_gradients(
                        padded_columns,
                        j,
                        panels,
                        shortlist,
                        slot_count,
                        pairs,
                        cotangents.size > 0,
                        gradient_columns,
                    )
                    write_rows(gradient_columns, min(lane_count, valid_count - j), row_gradients[b], start + j)

            for i in range(valid_count):
                weight_gradients[b, np.uintp(start + i)] = row_buffer[LOG_PROB, i]
            for k in range(component_count):
                for index in range(SUM_COUNT):
                    totals[k, index] += reduce_sum(load(lane_sums, k, index * lane_count))
                    store(lane_sums, k, index * lane_count, zero)
                factors[THRESHOLD, k] = totals[k, ABSOLUTE_COUNT] / visited_row_count * np.finfo(values.dtype).eps / 16
                significant_counts[k] = tiles.add_or_defer_offsets(
                    columns,
                    valid_count,
                    typed_means,
                    slopes,
                    k,
                    totals[k, ABSOLUTE_SLOPE] / visited_row_count,
                    row_masks,
                    local_offsets,
                    None,
                )
            tiles.add_offsets_along_columns(
                x, start, valid_count, typed_means, slopes, significant_counts, row_masks, strip, local_offsets, None
            )

        for k in range(component_count):
            for index in range(SUM_COUNT):
                sums[b + task_index, k, index], totals[k, index] = totals[k, index], 0
            for d in range(dims):
                sums[b + task_index, k, SUM_COUNT + d], local_offsets[k, d] = local_offsets[k, d], 0
