"""The dense Numba kernel: distances, responsibilities and statistics for one cache-sized tile of rows at a time.

A tile is transposed, so that each SIMD lane holds one row. Distances come from direct differences, so accuracy does
not depend on the data's offset or spread. Logits are in base 2.

`missing` is None or True. Numba compiles each case separately, so complete data incur no overhead.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray

from pyroem.kernels.numba.compiling import jit_cached
from pyroem.kernels.numba.simd import (
    TRANSPOSE_SIZE,
    VECTOR_BYTES,
    accumulate,
    count_bits,
    count_trailing_zeros,
    exp2,
    fabs,
    get_lane_count,
    load,
    log2,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    splat,
    square,
    store,
    to_bitmask,
    to_float64,
    transpose_block,
    where,
)
from pyroem.utils.private import NO_REFERENCE_COUNTS

# Row indices of `row_buffer`, which has one column per data row of the tile.
WEIGHT, LABEL, MISSING_COUNT, SCALE, LOG_PROB, ARGMAX = range(6)
# Row indices of `constants`, which has one column per component. LOG_SCALE is log₂(2πσ²)/2.
BIAS, SLOPE, LOG_SCALE, VARIANCE = range(4)
# Row indices of `constants64`, which holds BIAS and SLOPE in float64, followed by these accumulators.
COUNT, SQUARES, ABSOLUTE_COUNT = range(2, 5)

LN2 = math.log(2)
# Columns per partial sum. A block fits in the L1 cache, and short sums have less rounding error.
COLUMN_BLOCK_SIZE = 96

jit_inline = register_jitable(**NO_REFERENCE_COUNTS, error_model="numpy", forceinline=True, no_cfunc_wrapper=True)


@jit_inline
def subtract_mean(x: Any, mean: Any, missing: bool | None) -> Any:
    if missing is None:
        return x - mean
    return where(x == x, x - mean, 0)


@jit_inline
def add_compensated(running_sum: Any, compensation: Any, term: Any) -> tuple[Any, Any]:
    """One step of Kahan summation. Returns the new sum and `compensation`, the rounding error that it contains.

    The error stays within eps·Σ|term|. The error of a naive sum grows with the row count, and exceeds the gain of
    a step near the optimum.
    """
    corrected = term - compensation
    new_sum = running_sum + corrected
    return new_sum, (new_sum - running_sum) - corrected


@jit_inline
def get_component_index(shortlist: ndarray | None, slot: int) -> Any:
    """The component at index `slot` of a tile's `shortlist`. None stands for the list of all components."""
    if shortlist is None:
        return np.uintp(slot)
    return np.uintp(shortlist[np.uintp(slot)])


@jit_inline
def transpose_tile(values: ndarray, start: int, row_count: int, columns: ndarray) -> None:
    """`columns[:, :row_count] = values[start : start + row_count].T`."""
    dims, aligned_count = values.shape[1], row_count - row_count % TRANSPOSE_SIZE
    if dims >= TRANSPOSE_SIZE:
        for i in range(0, aligned_count, TRANSPOSE_SIZE):
            for d in range(0, dims, TRANSPOSE_SIZE):
                transpose_block(values, start + i, min(d, dims - TRANSPOSE_SIZE), columns, i)
                # Strided reads defeat the hardware prefetcher, so prefetch the next rows sequentially.
                for prefetch_offset in range(0, TRANSPOSE_SIZE * TRANSPOSE_SIZE, 64 // values.itemsize):
                    prefetch(values, start + i + TRANSPOSE_SIZE, d * TRANSPOSE_SIZE + prefetch_offset)
    else:
        for d in range(dims):
            for i in range(aligned_count):
                columns[d, i] = values[np.uintp(start + i), d]
    for i in range(aligned_count, row_count):
        for d in range(dims):
            columns[d, i] = values[start + i, d]


@jit_inline
def compute_logit_constants(
    weights: ndarray, variances: ndarray, dims: int, constants: ndarray, constants64: ndarray
) -> float:
    """Fill `constants` and `constants64` for one mixture, and reset the accumulators. Returns `base_logit`.

    A logit is `base_logit + bias + slope·‖x − μ‖²`. Keeping `base_logit` separate, in float64, makes the rounding
    error independent of the data's scale.
    """
    component_count, base_logit = len(weights), 0.0
    for k in range(component_count):
        log_scale = 0.5 * math.log2(2 * math.pi * variances[k])
        constants64[BIAS, k] = math.log2(weights[k]) - dims * log_scale
        constants64[SLOPE, k] = -0.5 / LN2 / variances[k]
        constants[LOG_SCALE, k], constants[VARIANCE, k] = log_scale, variances[k]
        base_logit -= weights[k] * dims * log_scale
    for k in range(component_count):
        constants64[BIAS, k] -= base_logit
        constants[BIAS, k], constants[SLOPE, k] = constants64[BIAS, k], constants64[SLOPE, k]
        constants64[COUNT, k] = constants64[SQUARES, k] = constants64[ABSOLUTE_COUNT, k] = 0
    return base_logit


@jit_inline
def read_field(
    field: ndarray, dataset_index: int, start: int, row_count: int, row_buffer: ndarray, buffer_index: int
) -> None:
    """Copy a tile's weights or labels from `field` (S, N) to `row_buffer[buffer_index]`."""
    field_index = dataset_index % len(field)
    for i in range(row_count):
        row_buffer[buffer_index, i] = field[field_index, np.uintp(start + i)]


@jit_inline
def pad_tile(row_count: int, columns: ndarray, row_buffer: ndarray) -> None:
    """Pad the last vector with zero-weight copies of the first row."""
    for i in range(
        row_count, (row_count + get_lane_count(columns) - 1) // get_lane_count(columns) * get_lane_count(columns)
    ):
        row_buffer[WEIGHT, i], row_buffer[LABEL, i] = 0, -1
        for d in range(len(columns)):
            columns[d, i] = columns[d, 0]


@jit_inline
def count_missing(columns: ndarray, j: int, row_buffer: ndarray, has_labels: bool, mask_weights: bool) -> None:
    """Count each row's missing values. `mask_weights` zeroes the weight of a row with no observed value or label."""
    missing_count = splat(columns, 0)
    for d in range(len(columns)):
        column = load(columns, d, j)
        missing_count = where(column == column, missing_count, missing_count + 1)
    store(row_buffer, MISSING_COUNT, j, missing_count)
    if mask_weights:
        weight = load(row_buffer, WEIGHT, j)
        empty_row_weight = where(load(row_buffer, LABEL, j) < 0, 0, weight) if has_labels else weight * 0
        store(row_buffer, WEIGHT, j, where(missing_count == len(columns), empty_row_weight, weight))


@jit_inline
def compute_squared_distances(
    columns: ndarray,
    j: int,
    means: ndarray,
    shortlist: ndarray | None,
    start_slot: int,
    stop_slot: int,
    distances: ndarray,
    missing: bool | None,
) -> None:
    """‖x − μ‖² for the vector of rows at `j`. It handles four components per iteration, to reuse each load of x."""
    for block_start in range(0, len(columns), COLUMN_BLOCK_SIZE):
        for slot in range(start_slot, stop_slot, 4):
            k0 = get_component_index(shortlist, slot)
            k1 = get_component_index(shortlist, slot + 1)
            k2 = get_component_index(shortlist, slot + 2)
            k3 = get_component_index(shortlist, slot + 3)
            sum0 = sum1 = sum2 = sum3 = splat(columns, 0)
            for d in range(np.uintp(block_start), np.uintp(min(block_start + COLUMN_BLOCK_SIZE, len(columns)))):
                x = load(columns, d, j)
                # Keep this order: computing all four differences first spills registers and halves the speed.
                sum0 += square(subtract_mean(x, means[k0, d], missing))
                sum1 += square(subtract_mean(x, means[k1, d], missing))
                sum2 += square(subtract_mean(x, means[k2, d], missing))
                sum3 += square(subtract_mean(x, means[k3, d], missing))
            if block_start:
                sum0, sum1 = sum0 + load(distances, slot, j), sum1 + load(distances, slot + 1, j)
                sum2, sum3 = sum2 + load(distances, slot + 2, j), sum3 + load(distances, slot + 3, j)
            store(distances, slot, j, sum0)
            store(distances, slot + 1, j, sum1)
            store(distances, slot + 2, j, sum2)
            store(distances, slot + 3, j, sum3)


@jit_inline
def compute_logits(
    distances: ndarray,
    j: int,
    constants: ndarray,
    shortlist: ndarray | None,
    slot_count: int,
    row_buffer: ndarray,
    logits: ndarray,
    has_labels: bool,
    missing: bool | None,
) -> Any:
    """Write log w + log N(x | μ, σ²) to `logits` for the vector of rows at `j`, and return each row's maximum."""
    min_logit = np.finfo(logits.dtype).min / 2
    max_logit = splat(logits, min_logit)
    for slot in range(slot_count):
        k = get_component_index(shortlist, slot)
        # A fused multiply-add rounds once. Adding the bias to a rounded product would give all rows the same error.
        logit = maximum(load(distances, slot, j) * constants[SLOPE, k] + constants[BIAS, k], min_logit)
        if missing is not None:
            logit += load(row_buffer, MISSING_COUNT, j) * constants[LOG_SCALE, k]
        if has_labels:
            label = load(row_buffer, LABEL, j)
            logit = where(label < 0, logit, where(label == k, logit, -np.inf))
        store(logits, slot, j, logit)
        max_logit = maximum(max_logit, logit)
    return max_logit


@jit_inline
def find_argmax(logits: ndarray, slot_count: int, j: int, max_logit: Any) -> Any:
    """The first slot whose logit equals `max_logit`, for the vector of rows at `j`."""
    argmax = splat(logits, 0)
    for slot in range(slot_count - 1, -1, -1):
        argmax = where(load(logits, slot, j) == max_logit, slot, argmax)
    return argmax


@jit_inline
def normalize_logits(logits: ndarray, slot_count: int, j: int, max_logit: Any, row_buffer: ndarray) -> Any:
    """Overwrite `logits` with u·r / `row_buffer[SCALE]`, for the vector of rows at `j`. Returns −log₂ max r."""
    normalizer = splat(logits, 0)
    for slot in range(slot_count):
        unnormalized = exp2(load(logits, slot, j) - max_logit)
        store(logits, slot, j, unnormalized)
        normalizer += unnormalized
    store(row_buffer, SCALE, j, load(row_buffer, WEIGHT, j) / normalizer)
    return log2(normalizer)


@jit_inline
def add_counts_and_squares(
    row_count: int,
    k: int,
    slot: int,
    distances: ndarray,
    responsibilities: ndarray,
    row_buffer: ndarray,
    constants: ndarray,
    constants64: ndarray,
    missing: bool | None,
) -> Any:
    """Scale component k's responsibilities to u·r, and add to its COUNT and SQUARES. Returns Σ|u·r| per lane."""
    count = scatter = absolute_count = splat(responsibilities, 0)
    for j in range(0, row_count, get_lane_count(responsibilities)):
        weighted, distance = load(responsibilities, slot, j) * load(row_buffer, SCALE, j), load(distances, slot, j)
        store(responsibilities, slot, j, weighted)
        if missing is not None:
            distance += load(row_buffer, MISSING_COUNT, j) * constants[VARIANCE, k]
        count += weighted
        scatter += weighted * minimum(distance, np.finfo(responsibilities.dtype).max)
        absolute_count += fabs(weighted)
    constants64[COUNT, k] += reduce_sum(count)
    constants64[SQUARES, k] += reduce_sum(scatter)
    return absolute_count


@jit_inline
def mark_significant_rows(
    word_count: int, k: int, mean_responsibility: float, responsibilities: ndarray, row_masks: ndarray
) -> int:
    """Set a bit in `row_masks[k]` for each row whose u·r is not below rounding error. Returns the number of bits."""
    threshold, count = mean_responsibility * np.finfo(responsibilities.dtype).eps / 16, 0
    for word in range(word_count):
        row_masks[k, word] = to_bitmask(
            fabs(load(responsibilities, k, word * get_lane_count(responsibilities))) > threshold
        )
        count += count_bits(row_masks[k, word])
    return count


@jit_inline
def add_offsets_along_rows(
    columns: ndarray,
    row_count: int,
    means: ndarray,
    responsibilities: ndarray,
    k: int,
    slot: int,
    offsets: ndarray,
    missing: bool | None,
) -> None:
    """Add Σ u·r·(x − μ) to `offsets[k]`, vectorized over rows. It needs a reduction per column, so it suits small D."""
    for d in range(len(columns)):
        offset = splat(columns, 0)
        for j in range(0, row_count, get_lane_count(columns)):
            offset += load(responsibilities, slot, j) * subtract_mean(load(columns, d, j), means[k, d], missing)
        offsets[k, d] += reduce_sum(offset)


@jit_inline
def add_or_defer_offsets(
    columns: ndarray,
    row_count: int,
    means: ndarray,
    responsibilities: ndarray,
    k: int,
    mean_responsibility: float,
    row_masks: ndarray,
    offsets: ndarray,
    missing: bool | None,
) -> int:
    """Add component k's offsets along rows and return 0, or return its row count for `add_offsets_along_columns`."""
    dims, lane_count, significant_count = len(columns), get_lane_count(columns), row_count
    word_count, strip_count = (row_count + lane_count - 1) // lane_count, (dims + lane_count - 1) // lane_count
    # Below this many significant rows, summing along columns is faster.
    sparse_threshold = dims * (word_count + 3) // strip_count // 2 - 8
    if sparse_threshold * len(responsibilities) > 2 * row_count:
        significant_count = mark_significant_rows(word_count, k, mean_responsibility, responsibilities, row_masks)
    if significant_count < sparse_threshold or dims >= lane_count:
        return significant_count
    add_offsets_along_rows(columns, row_count, means, responsibilities, k, k, offsets, missing)
    return 0


@jit_inline
def pack_strip(values: ndarray, start: int, row_count: int, d: int, strip: ndarray) -> None:
    """Copy one vector per row, starting at column `d`, to `strip`. Lanes past the end of a row are never used."""
    dims = values.shape[1]
    for i in range(row_count):
        if (start + i) * dims + d + get_lane_count(strip) <= values.size:
            store(strip, i, 0, load(values, start + i, d))
        else:
            for lane in range(dims - d):
                strip[i, lane] = values[start + i, d + lane]


@jit_inline
def sum_all_offsets(
    rows: ndarray,
    start: int,
    d: int,
    row_count: int,
    mean: Any,
    responsibilities: ndarray,
    k: int,
    missing: bool | None,
) -> Any:
    """Σ u·r·(x − μ) of component `k` over all rows, for the vector of columns that starts at `d`."""
    even_sum = odd_sum = splat(rows, 0)
    if row_count % 2:
        even_sum = (
            subtract_mean(load(rows, start + row_count - 1, d), mean, missing) * responsibilities[k, row_count - 1]
        )
    for i in range(0, row_count - 1, 2):
        even_sum += subtract_mean(load(rows, start + i, d), mean, missing) * responsibilities[k, np.uintp(i)]
        odd_sum += subtract_mean(load(rows, start + i + 1, d), mean, missing) * responsibilities[k, np.uintp(i + 1)]
    return even_sum + odd_sum


@jit_inline
def add_offsets_of_two(
    strip: ndarray,
    d: int,
    row_count: int,
    means: ndarray,
    responsibilities: ndarray,
    k: int,
    offsets: ndarray,
    missing: bool | None,
) -> None:
    """Add `sum_all_offsets` of components k and k + 1 to `offsets`. Four sums hide a multiply-add's latency."""
    mean0, mean1 = load(means, k, d), load(means, k + 1, d)
    even0 = even1 = odd0 = odd1 = splat(strip, 0)
    if row_count % 2:
        x = load(strip, row_count - 1, 0)
        even0 = subtract_mean(x, mean0, missing) * responsibilities[k, row_count - 1]
        even1 = subtract_mean(x, mean1, missing) * responsibilities[k + 1, row_count - 1]
    k0, k1 = np.uintp(k), np.uintp(k + 1)
    for i in range(0, row_count - 1, 2):
        x = load(strip, i, 0)
        even0 += subtract_mean(x, mean0, missing) * responsibilities[k0, np.uintp(i)]
        even1 += subtract_mean(x, mean1, missing) * responsibilities[k1, np.uintp(i)]
        x = load(strip, i + 1, 0)
        odd0 += subtract_mean(x, mean0, missing) * responsibilities[k0, np.uintp(i + 1)]
        odd1 += subtract_mean(x, mean1, missing) * responsibilities[k1, np.uintp(i + 1)]
    accumulate(offsets, k, d, to_float64(even0 + odd0))
    accumulate(offsets, k + 1, d, to_float64(even1 + odd1))


@jit_inline
def sum_marked_offsets(
    rows: ndarray,
    start: int,
    d: int,
    row_count: int,
    mean: Any,
    responsibilities: ndarray,
    k: int,
    row_masks: ndarray,
    missing: bool | None,
) -> Any:
    """`sum_all_offsets` over only the rows whose bits are set in `row_masks[k]`."""
    offset = splat(rows, 0)
    for word in range((row_count + get_lane_count(rows) - 1) // get_lane_count(rows)):
        bits = row_masks[k, word]
        while bits:
            i = word * get_lane_count(rows) + count_trailing_zeros(bits)
            bits &= bits - np.uint64(1)
            offset += subtract_mean(load(rows, start + i, d), mean, missing) * responsibilities[k, np.uintp(i)]
    return offset


@jit_inline
def add_offsets_along_columns(
    values: ndarray,
    start: int,
    row_count: int,
    means: ndarray,
    responsibilities: ndarray,
    significant_counts: ndarray,
    row_masks: ndarray,
    strip: ndarray,
    offsets: ndarray,
    missing: bool | None,
) -> None:
    """Add Σ u·r·(x − μ) over each component's significant rows to `offsets`, vectorized over columns, for large D."""
    lane_count, dims, read_count = get_lane_count(values), values.shape[1], 0
    for k in range(len(significant_counts)):
        read_count += significant_counts[k]
    # Packing a strip is faster if each row is read often, and it prevents vector loads past the end of `values`.
    is_packed = read_count > 3 * row_count or (start + row_count) * dims + lane_count > values.size
    rows, first_row, strip_width = (strip, 0, lane_count) if is_packed else (values, start, dims)
    for strip_start in range(0, dims if read_count else 0, strip_width):
        if is_packed:
            pack_strip(values, start, row_count, strip_start, strip)
        for k in range(len(significant_counts)):
            partner = k ^ 1
            if (
                is_packed
                and partner < len(significant_counts)
                and 2 * min(significant_counts[k], significant_counts[partner]) > row_count
            ):
                if k < partner:
                    add_offsets_of_two(strip, strip_start, row_count, means, responsibilities, k, offsets, missing)
                continue
            for d in range(
                strip_start, min(strip_start + strip_width, dims) if significant_counts[k] else 0, lane_count
            ):
                if 2 * significant_counts[k] > row_count:
                    offset = sum_all_offsets(
                        rows, first_row, d - strip_start, row_count, load(means, k, d), responsibilities, k, missing
                    )
                else:
                    offset = sum_marked_offsets(
                        rows,
                        first_row,
                        d - strip_start,
                        row_count,
                        load(means, k, d),
                        responsibilities,
                        k,
                        row_masks,
                        missing,
                    )
                accumulate(offsets, k, d, to_float64(offset))


@jit_inline
def compute_rounding_correction(weights: ndarray, constants: ndarray, constants64: ndarray) -> float:
    """The first-order correction to the log₂-likelihood for rounding BIAS and SLOPE to the rows' dtype."""
    correction = 0.0
    for k in range(len(weights)):
        if weights[k]:
            correction += constants64[COUNT, k] * (constants64[BIAS, k] - constants[BIAS, k])
            correction += constants64[SQUARES, k] * (constants64[SLOPE, k] - constants[SLOPE, k])
    return correction


@register_jitable
def allocate_scratch(row_count: int, column_count: int, template: ndarray) -> ndarray:
    """A zeroed matrix in the dtype of `template`, aligned to a cache line and followed by a vector of padding."""
    buffer = np.zeros(row_count * column_count + 2 * VECTOR_BYTES, template.dtype)
    start = (-np.intp(buffer.ctypes.data) % 64) // buffer.itemsize
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)


@jit_cached(error_model="numpy")
def run_pass(
    task_index: int,
    task_count: int,
    tile_size: int,
    values: ndarray,
    row_weights: ndarray,
    labels: ndarray,
    missing: bool | None,
    dataset_index: ndarray,
    weights: ndarray,
    means: ndarray,
    variances: ndarray,
    sums: ndarray,
    log_prob: ndarray,
    assignments: ndarray,
    responsibilities_out: ndarray,
) -> None:
    """Process share `task_index` of `task_count` equal shares of all (mixture, tile) pairs. Empty outputs are skipped.

    A row of `sums` holds the log-likelihood, the entropy, the counts, the squares and the offsets. `sums` has
    B + `task_count` − 1 rows, and mixture b writes row `b + task_index`, so no two tasks write the same row.
    """
    _, row_count, dims = values.shape
    batch_size, component_count = weights.shape
    lane_count, padded_count = get_lane_count(values), (component_count + 3) // 4 * 4
    tile_count, strip_count = (row_count + tile_size - 1) // tile_size, (dims + lane_count - 1) // lane_count
    columns, row_buffer = allocate_scratch(dims, tile_size, values), allocate_scratch(6, tile_size, values)
    distances = allocate_scratch(padded_count, tile_size, values)
    responsibilities = allocate_scratch(component_count, tile_size, values)
    typed_means, constants = allocate_scratch(padded_count, dims, values), allocate_scratch(4, component_count, values)
    strip = allocate_scratch(tile_size, lane_count, values)
    row_masks = np.zeros((component_count, tile_size // lane_count), np.uint64)
    significant_counts = np.zeros(component_count, np.intp)
    # The accumulators are thread-local, because false sharing would halve the speed.
    constants64 = allocate_scratch(5, component_count, weights)
    local_offsets = allocate_scratch(component_count, strip_count * lane_count, weights)

    start_tile = batch_size * tile_count * task_index // task_count
    stop_tile = batch_size * tile_count * (task_index + 1) // task_count
    for b in range(start_tile // tile_count, (stop_tile + tile_count - 1) // tile_count):
        x = values[dataset_index[b] % len(values)]
        base_logit = compute_logit_constants(weights[b], variances[b], dims, constants, constants64)
        for k in range(component_count):
            for d in range(dims):
                typed_means[k, d] = means[b, k, d]
        visited_row_count, local_entropy = 0, 0.0
        log_likelihood = compensation = to_float64(splat(values, 0))
        for start in range(
            max(start_tile - b * tile_count, 0) * tile_size,
            min((stop_tile - b * tile_count) * tile_size, row_count),
            tile_size,
        ):
            valid_count = min(tile_size, row_count - start)
            visited_row_count += valid_count
            transpose_tile(x, start, valid_count, columns)
            if row_weights.size:
                read_field(row_weights, dataset_index[b], start, valid_count, row_buffer, WEIGHT)
            else:
                for i in range(valid_count):
                    row_buffer[WEIGHT, i] = 1
            if labels.size:
                read_field(labels, dataset_index[b], start, valid_count, row_buffer, LABEL)
            pad_tile(valid_count, columns, row_buffer)

            # Compute the responsibilities, one vector of rows at a time.
            tile_entropy = splat(values, 0)
            for j in range(0, valid_count, lane_count):
                if missing is not None:
                    count_missing(columns, j, row_buffer, labels.size > 0, sums.size > 0)
                compute_squared_distances(columns, j, typed_means, None, 0, component_count, distances, missing)
                max_logit = compute_logits(
                    distances,
                    j,
                    constants,
                    None,
                    component_count,
                    row_buffer,
                    responsibilities,
                    labels.size > 0,
                    missing,
                )
                if assignments.size:
                    store(row_buffer, ARGMAX, j, find_argmax(responsibilities, component_count, j, max_logit))
                if sums.size or log_prob.size or responsibilities_out.size:
                    entropy = normalize_logits(responsibilities, component_count, j, max_logit, row_buffer)
                    row_weight = load(row_buffer, WEIGHT, j)
                    store(row_buffer, LOG_PROB, j, max_logit + entropy)
                    term = (to_float64(max_logit) + to_float64(entropy) + base_logit) * to_float64(row_weight)
                    log_likelihood, compensation = add_compensated(log_likelihood, compensation, term)
                    tile_entropy += entropy * row_weight

            for i in range(valid_count if log_prob.size else 0):
                log_prob[b, np.uintp(start + i)] = (row_buffer[LOG_PROB, i] + base_logit) * LN2
            for i in range(valid_count if assignments.size else 0):
                assignments[b, np.uintp(start + i)] = row_buffer[ARGMAX, i]
            for i in range(valid_count if responsibilities_out.size else 0):
                for k in range(component_count):
                    responsibilities_out[b, np.uintp(start + i), k] = responsibilities[k, i] * row_buffer[SCALE, i]
            if not sums.size:
                continue

            # Accumulate the statistics.
            local_entropy += reduce_sum(tile_entropy)
            for k in range(component_count):
                absolute_count = add_counts_and_squares(
                    valid_count, k, k, distances, responsibilities, row_buffer, constants, constants64, missing
                )
                constants64[ABSOLUTE_COUNT, k] += reduce_sum(absolute_count)
                significant_counts[k] = add_or_defer_offsets(
                    columns,
                    valid_count,
                    typed_means,
                    responsibilities,
                    k,
                    constants64[ABSOLUTE_COUNT, k] / visited_row_count,
                    row_masks,
                    local_offsets,
                    missing,
                )
            add_offsets_along_columns(
                x,
                start,
                valid_count,
                typed_means,
                responsibilities,
                significant_counts,
                row_masks,
                strip,
                local_offsets,
                missing,
            )

        if sums.size:
            log2_likelihood = reduce_sum(log_likelihood) + compute_rounding_correction(
                weights[b], constants, constants64
            )
            task_sums = sums[b + task_index]
            for k in range(component_count):
                task_sums[2 + k], task_sums[2 + component_count + k] = constants64[COUNT, k], constants64[SQUARES, k]
                for d in range(dims):
                    task_sums[2 + 2 * component_count + k * dims + d], local_offsets[k, d] = local_offsets[k, d], 0
            task_sums[0], task_sums[1] = log2_likelihood * LN2, local_entropy * LN2
