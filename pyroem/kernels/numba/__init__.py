"""The fused CPU kernel. This module passes the rows to the compiled code in `tiles`, on torch's threads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.kernels.contract import PAIR_COST, Cotangents, GradientSums, Score, use_contiguous_buffers
from pyroem.kernels.numba import gradients, simd, threads, tiles
from pyroem.utils.arrays import to_numpy, to_torch

_MAX_TILE_BYTES = 400_000  # keeps a tile's scratch arrays in a core's private cache
_MAX_TILE_SIZE = 1024  # in rows; limits the rounding error of a float32 sum
_MIN_TASK_COST = 150_000  # in multiply-adds; a smaller task takes less time than starting a thread
_EMPTY_SUMS = np.empty((0, 0))
_EMPTY_INTEGERS = np.empty((0, 0), np.int64)


class NumbaKernel:
    """Reads each row once, and stores the responsibilities of only one tile per thread."""

    def __init__(self, parameters: Parameters[Any], device: torch.device) -> None:
        self.parameters = Parameters(*map(to_contiguous_array, parameters))

    def compute_statistics(self, rows: Rows, out: dict[Score, Tensor] | None = None) -> Statistics:
        """Run the E-step. The same pass fills the tensors of `out`, which must be contiguous."""
        batch_size, component_count, dims = self.parameters.means.shape
        task_count = self._compute_task_count(rows)
        task_sums = np.zeros((batch_size + task_count - 1, 2 + component_count * (dims + 2)))
        self._launch_pass(rows, task_count, task_sums, out or {})
        sums = _reduce_task_sums(task_sums, batch_size, task_count)
        squares_start, offsets_start = 2 + component_count, 2 + 2 * component_count
        return Statistics(
            log_likelihood=sums[:, 0],
            entropy=sums[:, 1],
            counts=sums[:, 2:squares_start],
            offsets=sums[:, offsets_start:].reshape(batch_size, component_count, dims),
            squares=sums[:, squares_start:offsets_start],
        )

    def score_rows(self, rows: Rows, out: dict[Score, Tensor]) -> None:
        with use_contiguous_buffers(out) as buffers:
            self._launch_pass(rows._replace(weights=None), self._compute_task_count(rows), _EMPTY_SUMS, buffers)

    def _compute_task_count(self, rows: Rows) -> int:
        batch_size, component_count, dims = self.parameters.means.shape
        cost = batch_size * rows.values.shape[1] * component_count * (dims + PAIR_COST)
        return max(1, min(torch.get_num_threads(), cost // _MIN_TASK_COST))

    def compute_gradient_sums(self, rows: Rows, cotangents: Cotangents, needs_rows: bool) -> GradientSums:
        """Run the backward pass of the E-step, for `rows` that have weights, and no labels or missing values."""
        batch_size, component_count, dims = self.parameters.means.shape
        task_count, values = self._compute_task_count(rows), get_values(rows)
        task_sums = np.zeros((batch_size + task_count - 1, component_count, gradients.SUM_COUNT + dims))
        row_gradients = rows.values.new_empty((batch_size, values.shape[1] * needs_rows, dims), dtype=rows.dtype)
        weight_gradients = row_gradients.new_empty(batch_size, values.shape[1])
        log_likelihood, entropy, counts, offsets, squares = to_numpy(cotangents)
        packed = np.empty((batch_size, 0, 0)) if counts is None else np.dstack([counts, squares, offsets])
        arguments = (
            self._compute_tile_size(values),
            values,
            get_weights(rows, values),
            *self.parameters,
            np.column_stack([log_likelihood, entropy]),
            np.ascontiguousarray(packed),
            task_sums,
            row_gradients.numpy(),
            weight_gradients.numpy(),
        )
        threads.run_tasks(gradients.run_backward_pass, task_count, arguments, signature_key=values.dtype)
        sums = _reduce_task_sums(task_sums, batch_size, task_count)
        offset_sums = sums[..., gradients.SUM_COUNT :]
        if offsets is not None:
            offset_sums = offset_sums + sums[..., gradients.COUNT, None] * offsets
        component_sums = sums[..., gradients.LOGIT_SUM], sums[..., gradients.SQUARE_SUM], offset_sums
        return GradientSums._make([*map(to_torch, component_sums), row_gradients, weight_gradients])

    def _compute_tile_size(self, values: np.ndarray) -> int:
        _, component_count, dims = self.parameters.means.shape
        lane_count = simd.VECTOR_BYTES // values.itemsize
        vector_count = min(
            _MAX_TILE_BYTES // (simd.VECTOR_BYTES * 2 * (dims + component_count)),
            min(_MAX_TILE_SIZE, values.shape[1]) // lane_count,
        )
        # An odd vector count keeps a tile's columns from mapping to the same cache sets.
        return (vector_count | 1) * lane_count

    def _launch_pass(self, rows: Rows, task_count: int, sums: np.ndarray, out: dict[Score, Tensor]) -> None:
        batch_size, values = len(self.parameters.means), get_values(rows)
        empty_floats = np.empty((0, 0), values.dtype)
        arguments = (
            self._compute_tile_size(values),
            values,
            get_weights(rows, values),
            to_contiguous_array(rows.labels, _EMPTY_INTEGERS),
            rows.missing or None,
            np.arange(batch_size) if rows.dataset_index is None else to_contiguous_array(rows.dataset_index),
            *self.parameters,
            sums,
            to_contiguous_array(out.get("log_prob"), empty_floats),
            to_contiguous_array(out.get("component"), _EMPTY_INTEGERS),
            to_contiguous_array(out.get("responsibilities"), empty_floats[None]),
        )
        threads.run_tasks(tiles.run_pass, task_count, arguments, signature_key=(values.dtype, rows.missing))


def get_values(rows: Rows) -> np.ndarray:
    return to_contiguous_array(rows.values if rows.values.itemsize >= 4 else rows.values.float())


def get_weights(rows: Rows, values: np.ndarray) -> np.ndarray:
    return np.empty((0, 0), values.dtype) if rows.weights is None else to_contiguous_array(rows.weights.to(rows.dtype))


def _reduce_task_sums(task_sums: np.ndarray, batch_size: int, task_count: int) -> np.ndarray:
    """Sum over tasks for each mixture b, which `tiles.run_pass` writes to `task_sums[b + task_index]`."""
    if batch_size == 1:
        return task_sums.sum(0, keepdims=True)
    sums = np.zeros_like(task_sums[:batch_size])
    for task_index in range(task_count):
        start, stop = batch_size * task_index // task_count, -(-batch_size * (task_index + 1) // task_count)
        sums[start:stop] += task_sums[start + task_index : stop + task_index]
    return sums


def to_contiguous_array(values: np.ndarray | Tensor | None, default: Any = None) -> Any:
    """Convert `values` to the C-contiguous array that compiled code requires. Returns `default` for None."""
    return default if values is None else np.ascontiguousarray(to_numpy(values))
