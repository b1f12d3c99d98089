"""The sums of the hard E-step, over rows whose components are known."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pyroem.core import Rows
from pyroem.kernels.numba import get_values, get_weights, threads, to_contiguous_array
from pyroem.kernels.numba.compiling import jit_cached


def sum_rows(rows: Rows, assignments: Tensor, means: ndarray) -> ndarray:
    """(B, K, 3 + D) as `classification._sum_rows` gives them, for `rows` without missing values."""
    (batch_size, component_count, dims), values = means.shape, get_values(rows)
    task_count = min(torch.get_num_threads(), 1 + values.shape[1] // (8 * component_count))
    sums = np.zeros((task_count, batch_size, component_count, 3 + dims))
    dataset_index = np.arange(batch_size) if rows.dataset_index is None else rows.dataset_index
    arguments = values, get_weights(rows, values), *map(to_contiguous_array, (dataset_index, assignments, means)), sums
    threads.run_tasks(_add_rows, task_count, arguments, signature_key=values.dtype)
    return sums.sum(0)


@jit_cached(error_model="numpy", fastmath={"reassoc", "contract"})
def _add_rows(
    task_index: int,
    task_count: int,
    values: ndarray,
    row_weights: ndarray,
    dataset_index: ndarray,
    assignments: ndarray,
    means: ndarray,
    sums: ndarray,
) -> None:
    _, row_count, dims = values.shape
    for b in range(len(means)):
        x, task_sums = values[dataset_index[b] % len(values)], sums[task_index, b]
        for i in range(row_count * task_index // task_count, row_count * (task_index + 1) // task_count):
            k, square = np.uintp(assignments[b, i]), 0.0
            weight = row_weights[dataset_index[b] % len(row_weights), i] if row_weights.size else 1.0
            for d in range(np.uintp(dims)):
                offset = x[np.uintp(i), d] - means[b, k, d]
                square += offset * offset
                task_sums[k, np.uintp(3) + d] += weight * offset
            task_sums[k, 0] += weight
            task_sums[k, 1] += weight * square
