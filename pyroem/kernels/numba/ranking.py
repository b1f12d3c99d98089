"""The top-k kernel: the logits of `tiles`, and an insertion sort with one row in each SIMD lane."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.kernels.numba import get_values, threads, to_contiguous_array
from pyroem.kernels.numba.compiling import jit_cached
from pyroem.kernels.numba.simd import (
    count_trailing_zeros,
    get_lane_count,
    load,
    maximum,
    minimum,
    splat,
    store,
    to_bitmask,
)
from pyroem.kernels.numba.tiles import (
    LN2,
    allocate_scratch,
    compute_logit_constants,
    compute_logits,
    compute_squared_distances,
    jit_inline,
    normalize_logits,
    pad_tile,
    transpose_tile,
)


def rank_rows(parameters: Parameters[Tensor], rows: Rows, log_responsibilities: Tensor, indices: Tensor) -> None:
    """Fill both outputs (B, N, k), for `rows` without missing values."""
    values = get_values(rows)
    arguments = values, *map(to_contiguous_array, parameters), log_responsibilities.numpy(), indices.numpy()
    threads.run_tasks(_run_pass, torch.get_num_threads(), arguments, signature_key=values.dtype)


@jit_inline
def _sort_top_logits(logits: ndarray, top_logits: ndarray) -> None:
    """An insertion sort of the values alone, which needs no branch for each rank."""
    threshold = splat(logits, -np.inf)
    for rank in range(len(top_logits)):
        store(top_logits, rank, 0, threshold)
    for k in range(len(logits)):
        displaced = load(logits, k, 0)
        if to_bitmask(displaced > threshold):
            for rank in range(len(top_logits)):
                ranked = load(top_logits, rank, 0)
                threshold, displaced = maximum(displaced, ranked), minimum(displaced, ranked)
                store(top_logits, rank, 0, threshold)


@jit_inline
def _find_top_indices(logits: ndarray, top_logits: ndarray, top_indices: ndarray) -> None:
    """Of equal logits, the one with the lower index ranks first."""
    count = len(top_logits)
    for rank in range(count):
        store(top_indices, rank, 0, splat(logits, -1))
    threshold, all_lanes = load(top_logits, count - 1, 0), to_bitmask(splat(logits, 0) == 0)
    for k in range(len(logits)):
        lanes = all_lanes ^ to_bitmask(load(logits, k, 0) < threshold)
        while lanes:
            lane, rank = np.uintp(count_trailing_zeros(lanes)), 0
            lanes &= lanes - np.uint64(1)
            for other in range(count):
                rank += top_logits[other, lane] > logits[k, lane]
            while rank < count and top_indices[rank, lane] >= 0:
                rank += 1
            if rank < count:
                top_indices[rank, lane] = k


@jit_cached(error_model="numpy")
def _run_pass(
    task_index: int,
    task_count: int,
    values: ndarray,
    weights: ndarray,
    means: ndarray,
    variances: ndarray,
    log_responsibilities: ndarray,
    indices: ndarray,
) -> None:
    """Process share `task_index` of each mixture's rows, one vector of rows at a time."""
    (batch_size, row_count, count), (_, component_count, dims) = indices.shape, means.shape
    lane_count, padded_count = get_lane_count(values), (component_count + 3) // 4 * 4
    columns, row_buffer = allocate_scratch(dims, lane_count, values), allocate_scratch(6, lane_count, values)
    distances = allocate_scratch(padded_count, lane_count, values)
    logits = allocate_scratch(component_count, lane_count, values)
    top_logits, top_indices = allocate_scratch(count, lane_count, values), allocate_scratch(count, lane_count, values)
    typed_means, constants = allocate_scratch(padded_count, dims, values), allocate_scratch(4, component_count, values)
    constants64, stop = allocate_scratch(5, component_count, weights), row_count * (task_index + 1) // task_count
    for b in range(batch_size):
        compute_logit_constants(weights[b], variances[b], dims, constants, constants64)
        for k in range(component_count):
            for d in range(dims):
                typed_means[k, d] = means[b, k, d]
        for start in range(row_count * task_index // task_count, stop, lane_count):
            valid_count = min(lane_count, stop - start)
            transpose_tile(values[b % len(values)], start, valid_count, columns)
            pad_tile(valid_count, columns, row_buffer)
            compute_squared_distances(columns, 0, typed_means, None, 0, component_count, distances, None)
            max_logit = compute_logits(distances, 0, constants, None, component_count, row_buffer, logits, False, None)
            _sort_top_logits(logits, top_logits)
            _find_top_indices(logits, top_logits, top_indices)
            entropy = normalize_logits(logits, component_count, 0, max_logit, row_buffer)
            for rank in range(count):
                store(top_logits, rank, 0, load(top_logits, rank, 0) - max_logit - entropy)
            for i in range(valid_count):
                for rank in range(count):
                    log_responsibilities[b, start + i, rank] = top_logits[rank, i] * LN2
                    indices[b, start + i, rank] = top_indices[rank, i]
