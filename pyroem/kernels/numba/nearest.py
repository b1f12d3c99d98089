"""Lloyd's step for k-means on a list of the few nearest means of each row, which costs the same for any K.

The lists go stale as the means move, so the step's squared error is an upper bound until they are rebuilt.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray

from pyroem.core import Rows, Statistics
from pyroem.kernels.numba import get_values, get_weights, threads
from pyroem.kernels.numba.compiling import jit_cached
from pyroem.kernels.numba.simd import (
    get_lane_count,
    get_low_bits,
    load,
    maximum,
    minimum,
    replace_low_bits,
    splat,
    store,
)
from pyroem.kernels.numba.tiles import allocate_scratch, compute_squared_distances, jit_inline, transpose_tile

LIST_LENGTH = 4
ROW_COUNT, COUNT, SQUARES, OFFSETS = range(4)  # column indices of the sums; the offsets take D columns


class NearestMeans:
    """Each row's assignment, and the other means that it may move to.

    Attributes:
        lists: (N, `LIST_LENGTH`) indices of means. The first is the row's assignment.
    """

    def __init__(self, rows: Rows, origins: ndarray, lists: ndarray) -> None:
        """`origins` (1, K, D) are the means that the `lists` were made for."""
        self.lists, self._origins = lists, origins
        self._values, self._missing = get_values(rows)[0], rows.missing or None
        self._row_weights = get_weights(rows, self._values).ravel()
        self._sums = np.zeros((torch.get_num_threads(), origins.shape[1], OFFSETS + origins.shape[2]))
        self._is_first_pass = True

    def reassign(self, means: ndarray) -> Statistics:
        """Move each row to the nearest listed one of `means` (1, K, D). Returns the sums about `means`."""
        arguments = (
            *(self._values, self._row_weights, self._missing, means[0].astype(self._values.dtype), self._origins[0]),
            *(self.lists, self._is_first_pass, self._sums),
        )
        threads.run_tasks(_reassign_rows, len(self._sums), arguments, (self._values.dtype, self._missing))
        self._is_first_pass, sums, zeros = False, self._sums.sum(0, keepdims=True), np.zeros(1)
        sums[sums[..., ROW_COUNT] == 0] = 0  # rows that have all left leave rounding error behind
        statistics = Statistics(zeros, zeros, sums[..., COUNT], sums[..., OFFSETS:], sums[..., SQUARES])
        return statistics.about(means - self._origins)


def list_nearest_means(rows: Rows, means: ndarray) -> ndarray:
    """Indices (N, `LIST_LENGTH`) of each row's nearest `means` (K, D). Near ties may be in any order."""
    values = get_values(rows)[0]
    lists = np.empty((len(values), LIST_LENGTH), np.int32)
    padded = np.pad(means.astype(values.dtype), ((0, -len(means) % 4), (0, 0)))
    arguments = values, rows.missing or None, padded, len(means), lists
    threads.run_tasks(_list_rows, torch.get_num_threads(), arguments, (values.dtype, rows.missing))
    return lists


@jit_inline
def select_nearest_slots(distances: ndarray, j: int, slot_count: int, slots: ndarray) -> None:
    """Write the slots of the `LIST_LENGTH` least `distances` to `slots`, for the vector of rows at `j`.

    Each slot is stored in the last bits of its distance, so that a sorting network needs no branch and no index.
    """
    mask = 1
    while mask < slot_count - 1:
        mask = 2 * mask + 1
    first = second = third = fourth = replace_low_bits(splat(distances, np.finfo(distances.dtype).max), mask, 0)
    for slot in range(slot_count):
        key = replace_low_bits(load(distances, slot, j), mask, slot)
        first, key = minimum(key, first), maximum(first, key)
        second, key = minimum(key, second), maximum(second, key)
        third, key = minimum(key, third), maximum(third, key)
        fourth = minimum(key, fourth)
    for rank, key in enumerate((first, second, third, fourth)):
        store(slots, rank, j, get_low_bits(key, mask))


@jit_cached(error_model="numpy")
def _list_rows(
    task_index: int, task_count: int, values: ndarray, missing: bool | None, means: ndarray, count: int, lists: ndarray
) -> None:
    (row_count, dims), lane_count = values.shape, get_lane_count(values)
    columns, slots = allocate_scratch(dims, lane_count, values), allocate_scratch(LIST_LENGTH, lane_count, values)
    distances, stop = allocate_scratch(len(means), lane_count, values), row_count * (task_index + 1) // task_count
    for start in range(row_count * task_index // task_count, stop, lane_count):
        transpose_tile(values, start, min(lane_count, stop - start), columns)
        compute_squared_distances(columns, 0, means, None, 0, count, distances, missing)
        select_nearest_slots(distances, 0, count, slots)
        for i in range(np.uintp(min(lane_count, stop - start))):
            for rank in range(LIST_LENGTH):
                lists[np.uintp(start) + i, rank] = np.int32(slots[rank, i])


@jit_cached(error_model="numpy", fastmath={"reassoc", "contract"})
def _reassign_rows(
    task_index: int,
    task_count: int,
    values: ndarray,
    row_weights: ndarray,
    missing: bool | None,
    means: ndarray,
    origins: ndarray,
    lists: ndarray,
    is_first: bool,
    sums: ndarray,
) -> None:
    """Swap the nearest of each row's `means` to the front of its list, and update `sums[task_index]` if that changes.

    The sums are about `origins` (K, D). With `is_first`, they do not yet hold any row.
    """
    (row_count, dims), task_sums = values.shape, sums[task_index]
    for i in range(
        np.uintp(row_count * task_index // task_count), np.uintp(row_count * (task_index + 1) // task_count)
    ):
        k0, k1, k2, k3 = np.uint32(lists[i, 0]), np.uint32(lists[i, 1]), np.uint32(lists[i, 2]), np.uint32(lists[i, 3])
        sum0 = sum1 = sum2 = sum3 = values.dtype.type(0)
        for d in range(np.uintp(dims)):
            sum0 += _square_difference(values[i, d], means[k0, d], missing)
            sum1 += _square_difference(values[i, d], means[k1, d], missing)
            sum2 += _square_difference(values[i, d], means[k2, d], missing)
            sum3 += _square_difference(values[i, d], means[k3, d], missing)
        least = min(sum1, min(sum2, sum3))
        weight = row_weights[i] if row_weights.size else 1.0
        if is_first:
            _add_row(values, i, weight, origins, k0, task_sums)
        if least < sum0:
            rank = 1 if sum1 == least else 2 if sum2 == least else 3
            lists[i, 0], lists[i, rank] = lists[i, rank], k0
            _add_row(values, i, -weight, origins, k0, task_sums)
            _add_row(values, i, weight, origins, lists[i, 0], task_sums)


@jit_inline
def _square_difference(x: Any, mean: Any, missing: bool | None) -> Any:
    difference = x - mean if missing is None or x == x else mean - mean
    return difference * difference


@jit_inline
def _add_row(values: ndarray, i: int, weight: float, origins: ndarray, k: int, sums: ndarray) -> None:
    square = 0.0
    for d in range(np.uintp(values.shape[1])):
        offset = values[i, d] - origins[k, d] if values[i, d] == values[i, d] else 0.0
        square += offset * offset
        sums[k, np.uintp(OFFSETS) + d] += weight * offset
    sums[k, ROW_COUNT] += np.sign(weight)
    sums[k, COUNT] += weight
    sums[k, SQUARES] += weight * square
