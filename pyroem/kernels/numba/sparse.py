"""The sparse Numba kernel for large K: each tile of rows is evaluated against a shortlist of components.

The rows are read sorted by their most likely component. An exact pass builds each tile's shortlist, using the bound in
`screening`, and a sparse pass reuses the shortlists. Both use the arithmetic in `tiles`.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from pyroem.kernels.numba.compiling import jit_cached
from pyroem.kernels.numba.nearest import LIST_LENGTH, select_nearest_slots
from pyroem.kernels.numba.screening import LOGIT_THRESHOLD, ProjectedMeans, allocate_workspace, screen_components
from pyroem.kernels.numba.simd import (
    NARROW_LANE_COUNT,
    accumulate,
    as_narrow,
    count_trailing_zeros,
    get_lane_count,
    load,
    maximum,
    prefetch,
    reduce_sum,
    splat,
    store,
    to_bitmask,
    to_float64,
    where,
)
from pyroem.kernels.numba.tiles import (
    ARGMAX,
    BIAS,
    COUNT,
    LABEL,
    LN2,
    LOG_PROB,
    LOG_SCALE,
    SLOPE,
    SQUARES,
    WEIGHT,
    add_compensated,
    add_counts_and_squares,
    add_offsets_along_rows,
    allocate_scratch,
    compute_logit_constants,
    compute_logits,
    compute_rounding_correction,
    compute_squared_distances,
    count_missing,
    find_argmax,
    jit_inline,
    normalize_logits,
    subtract_mean,
    transpose_tile,
)

# Additional row indices of `row_buffer`.
MAX_LOGIT, SECOND_ARGMAX = range(6, 8)

# Tasks take chunks of tiles round-robin, because adjacent tiles share components and long shortlists are clustered.
TILES_PER_CHUNK = 8
MIN_COLUMN_SUM_DIMS = 12  # below this D, offsets are faster to sum along rows than along columns


@jit_inline
def gather_rows(values: ndarray, order: ndarray, start: int, row_count: int, rows: ndarray) -> None:
    """Copy `values[order[start : start + row_count]]` to `rows`. A partial tile is padded with its first row."""
    for i in range(len(rows)):
        row = np.uintp(order[start + (i if i < row_count else 0)])
        prefetch_row = order[min(start + i + NARROW_LANE_COUNT, len(order) - 1)]
        for d in range(0, values.shape[1], 64 // values.itemsize):
            prefetch(values, prefetch_row, d)
        for d in range(np.uintp(values.shape[1])):
            rows[i, d] = values[row, d]


@jit_inline
def append_unique(k: int, tile_id: int, last_tile_ids: ndarray, shortlist: ndarray, slot_count: int) -> int:
    """Append component `k` to `shortlist` unless `last_tile_ids[k]` is `tile_id`. Returns the new `slot_count`."""
    if last_tile_ids[k] == tile_id:
        return slot_count
    last_tile_ids[k], shortlist[slot_count] = tile_id, k
    return slot_count + 1


@jit_inline
def is_within_margin(margin: float, logits: ndarray, slot: int, row_buffer: ndarray) -> bool:
    """Whether any row's logit at `slot` is within `margin` (in base 2) of that row's maximum."""
    mask = np.uint64(0)
    for j in range(0, logits.shape[1], NARROW_LANE_COUNT):
        mask |= to_bitmask(load(logits, slot, j) - load(row_buffer, MAX_LOGIT, j) > -margin)
    return mask != 0


@jit_inline
def prune_shortlist(
    slot_count: int, shortlist: ndarray, distances: ndarray, logits: ndarray, row_buffer: ndarray, margin: float
) -> int:
    """Remove the components whose logits are not within `margin` of any row's maximum. Returns the new length."""
    kept_count = 0
    for slot in range(slot_count):
        is_kept, shortlist[kept_count] = is_within_margin(margin, logits, slot, row_buffer), shortlist[slot]
        for j in range(0, logits.shape[1], NARROW_LANE_COUNT):
            store(distances, kept_count, j, load(distances, slot, j))
            store(logits, kept_count, j, load(logits, slot, j))
        kept_count += is_kept
    return kept_count


@jit_inline
def find_second_argmax(logits: ndarray, slot_count: int, j: int, argmax: Any) -> Any:
    """The slot of each row's second most likely component, or `argmax` if the shortlist has no other."""
    second_argmax, second_logit = argmax, splat(logits, -np.inf)
    for slot in range(slot_count):
        logit = where(argmax == slot, -np.inf, load(logits, slot, j))
        second_argmax, second_logit = where(logit > second_logit, slot, second_argmax), maximum(logit, second_logit)
    return second_argmax


@jit_inline
def add_offsets_along_columns(
    rows: ndarray,
    means: ndarray,
    responsibilities: ndarray,
    k: int,
    slot: int,
    min_responsibility: Any,
    offsets: ndarray,
    missing: bool | None,
) -> None:
    """Add Σ u·r·(x − μ) to `offsets[k]`, over the rows whose u·r exceeds `min_responsibility`."""
    row_mask = np.uint64(0)
    for j in range(0, len(rows), NARROW_LANE_COUNT):
        row_mask |= to_bitmask(load(responsibilities, slot, j) > min_responsibility) << np.uint64(j)
    for d in range(0, rows.shape[1] if row_mask else 0, get_lane_count(rows)):
        offset, mean, bits = splat(rows, 0), load(means, k, d), row_mask
        while bits:
            i = count_trailing_zeros(bits)
            bits &= bits - np.uint64(1)
            offset += subtract_mean(load(rows, i, d), mean, missing) * responsibilities[slot, np.uintp(i)]
        accumulate(offsets, k, d, to_float64(offset))


@jit_cached(error_model="numpy")
def run_pass(
    task_index: int,
    task_count: int,
    tile_size: int,
    values: ndarray,
    row_weights: ndarray,
    labels: ndarray,
    missing: bool | None,
    weights: ndarray,
    typed_means: ndarray,
    variances: ndarray,
    order: ndarray,
    tile_indices: ndarray,
    spans: ndarray,
    stored_lists: ndarray,
    rebuild: bool,
    projected_means: ProjectedMeans,
    temperature: float,
    negligible_margin: float,
    shortlist_margin: float,
    min_responsibility: float,
    ranks: ndarray,
    log_prob: ndarray,
    nearest: ndarray,
    sums: ndarray,
    offsets: ndarray,
) -> None:
    """Accumulate one task's share of `tile_indices` into `sums[task_index]` and `offsets[task_index]`.

    The shortlist of tile t is `stored_lists[spans[t, 0] : spans[t, 1]]`. With `rebuild`, a tile is evaluated against
    every component within `negligible_margin` of a row's maximum logit. Those within `shortlist_margin` become its
    shortlist, unless the task's segment of `stored_lists` is full, and `ranks` (2, N) receives each row's two most
    likely components. Both margins are in base 2. If `nearest` (N, `LIST_LENGTH`) has rows, it receives the nearest of
    the evaluated means, and nothing is accumulated.

    A row adds to a component's offsets only if u·r > `min_responsibility`. All logits are divided by `temperature`.
    """
    dims, component_count, has_labels = values.shape[1], len(weights), labels.size > 0
    rows, columns = allocate_scratch(tile_size, dims, values), as_narrow(allocate_scratch(dims, tile_size, values))
    distances = as_narrow(allocate_scratch(component_count + 4, tile_size, values))
    logits = as_narrow(allocate_scratch(component_count, tile_size, values))
    row_buffer = as_narrow(allocate_scratch(8, tile_size, values))
    nearest_slots = as_narrow(allocate_scratch(LIST_LENGTH, tile_size, values))
    constants, constants64 = allocate_scratch(4, component_count, values), allocate_scratch(5, component_count, weights)
    shortlist, last_tile_ids = np.zeros(component_count + 4, np.intp), np.zeros(component_count, np.intp)

    base_logit = compute_logit_constants(weights, variances, dims, constants, constants64)
    for row in (BIAS, SLOPE, LOG_SCALE):
        for k in range(component_count):
            constants[row, k] /= temperature
    workspace, local_offsets = allocate_workspace(rows, projected_means, constants), offsets[task_index]
    write_index = len(stored_lists) * task_index // task_count
    write_stop = len(stored_lists) * (task_index + 1) // task_count
    log_likelihood = compensation = local_entropy = to_float64(splat(columns, 0))

    for position in range(len(tile_indices)):
        if position // TILES_PER_CHUNK % task_count != task_index:
            continue
        tile_index = tile_indices[position]
        start = tile_index * tile_size
        valid_count = min(tile_size, len(order) - start)
        gather_rows(values, order, start, valid_count, rows)
        transpose_tile(rows, 0, tile_size, columns)
        for i in range(tile_size):
            row_buffer[WEIGHT, i] = i < valid_count
        for i in range(valid_count if row_weights.size else 0):
            row_buffer[WEIGHT, i] = row_weights[order[start + i]]
        for i in range(tile_size if has_labels else 0):
            row_buffer[LABEL, i] = labels[order[start + (i if i < valid_count else 0)]]
        if missing is not None:
            for j in range(0, tile_size, NARROW_LANE_COUNT):
                count_missing(columns, j, row_buffer, has_labels, True)

        # Use the stored shortlist, or rebuild it: phase 0 evaluates the rows' previous most likely components, and
        # phase 1 adds every component that screening cannot exclude.
        slot_count = computed_count = 0
        if rebuild:
            for i in range(valid_count):
                slot_count = append_unique(
                    min(ranks[0, order[start + i]], component_count - 1),
                    position + 1,
                    last_tile_ids,
                    shortlist,
                    slot_count,
                )
        else:
            for entry in range(spans[tile_index, 0], spans[tile_index, 1]):
                shortlist[slot_count], slot_count = stored_lists[entry], slot_count + 1
        for phase in range(1 + rebuild):
            if phase:
                for i in range(tile_size):
                    workspace.row_bounds[i, LOGIT_THRESHOLD] = row_buffer[MAX_LOGIT, i] - negligible_margin
                for i in range(screen_components(rows, typed_means, constants, projected_means, workspace)):
                    slot_count = append_unique(
                        workspace.candidates[i], position + 1, last_tile_ids, shortlist, slot_count
                    )
            for j in range(0, tile_size, NARROW_LANE_COUNT):
                compute_squared_distances(
                    columns, j, typed_means, shortlist, computed_count, slot_count, distances, missing
                )
                max_logit = compute_logits(
                    distances, j, constants, shortlist, slot_count, row_buffer, logits, has_labels, missing
                )
                store(row_buffer, MAX_LOGIT, j, max_logit)
            computed_count = slot_count

        if nearest.size:
            for j in range(0, tile_size, NARROW_LANE_COUNT):
                select_nearest_slots(distances, j, slot_count, nearest_slots)
            for i in range(valid_count):
                for rank in range(LIST_LENGTH):
                    nearest[order[start + i], rank] = shortlist[int(nearest_slots[rank, i])]
            continue
        if rebuild:
            slot_count = prune_shortlist(slot_count, shortlist, distances, logits, row_buffer, negligible_margin)
            spans[tile_index, 0] = write_index
            for slot in range(slot_count):
                if is_within_margin(shortlist_margin, logits, slot, row_buffer) and write_index < write_stop:
                    stored_lists[write_index], write_index = shortlist[slot], write_index + 1
            if write_index == write_stop:
                write_index = spans[tile_index, 0]
            spans[tile_index, 1] = write_index

        for j in range(0, tile_size, NARROW_LANE_COUNT):
            max_logit, row_weight = load(row_buffer, MAX_LOGIT, j), load(row_buffer, WEIGHT, j)
            if rebuild:
                argmax = find_argmax(logits, slot_count, j, max_logit)
                store(row_buffer, ARGMAX, j, argmax)
                store(row_buffer, SECOND_ARGMAX, j, find_second_argmax(logits, slot_count, j, argmax))
            entropy = normalize_logits(logits, slot_count, j, max_logit, row_buffer)
            store(row_buffer, LOG_PROB, j, max_logit + entropy)
            term = (to_float64(max_logit) + to_float64(entropy) + base_logit) * to_float64(row_weight)
            log_likelihood, compensation = add_compensated(log_likelihood, compensation, term)
            local_entropy += to_float64(entropy * row_weight)
        for i in range(valid_count if rebuild else 0):
            row = order[start + i]
            ranks[0, row] = shortlist[int(row_buffer[ARGMAX, i])]
            ranks[1, row] = shortlist[int(row_buffer[SECOND_ARGMAX, i])]
            if log_prob.size:
                log_prob[row] = (row_buffer[LOG_PROB, i] + base_logit) * LN2

        for slot in range(slot_count):
            k = shortlist[slot]
            add_counts_and_squares(tile_size, k, slot, distances, logits, row_buffer, constants, constants64, missing)
            if dims < MIN_COLUMN_SUM_DIMS:
                add_offsets_along_rows(columns, tile_size, typed_means, logits, k, slot, local_offsets, missing)
            else:
                add_offsets_along_columns(
                    rows, typed_means, logits, k, slot, min_responsibility, local_offsets, missing
                )

    sums[task_index, 0] = (
        reduce_sum(log_likelihood) + compute_rounding_correction(weights, constants, constants64)
    ) * LN2
    sums[task_index, 1] = reduce_sum(local_entropy) * LN2
    for k in range(component_count):
        sums[task_index, 2 + k] = constants64[COUNT, k]
        sums[task_index, 2 + component_count + k] = constants64[SQUARES, k]


@jit_cached()
def sort_by_key(keys: ndarray, order: ndarray) -> ndarray:
    """A stable counting sort of the indices `order` by their 16-bit `keys`. Unlike NumPy's, it needs no int64 index."""
    bucket_starts, result = np.zeros(2**16 + 1, np.intp), np.empty_like(order)
    for row in order:
        bucket_starts[keys[row] + 1] += 1
    for key in range(2**16):
        bucket_starts[key + 1] += bucket_starts[key]
    for row in order:
        result[bucket_starts[keys[row]]] = row
        bucket_starts[keys[row]] += 1
    return result


@jit_cached()
def find_active_tiles(active_mask: ndarray, spans: ndarray, stored_lists: ndarray) -> ndarray:
    """The indices of the tiles whose shortlist contains a component in `active_mask` (K,)."""
    tile_indices, count = np.empty(len(spans), np.int64), 0
    for tile_index in range(len(spans)):
        for entry in range(spans[tile_index, 0], spans[tile_index, 1]):
            if active_mask[stored_lists[entry]]:
                tile_indices[count], count = tile_index, count + 1
                break
    return tile_indices[:count]
