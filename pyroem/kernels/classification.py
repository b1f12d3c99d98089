"""The hard E-step: any kernel assigns each row to its likeliest component, and the sums then cost D per row."""

import importlib
import math
from typing import Any

import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.kernels import KernelType, SparseKernelFactory, allocate_scores, is_compiled
from pyroem.kernels.torch import BLOCK_ELEMENT_COUNTS
from pyroem.utils.arrays import to_torch, upload_fields


def compute_hard_statistics(kernel_type: KernelType, parameters: Parameters, rows: Rows) -> Statistics[Any]:
    """The sums with responsibilities of 0 and 1. Their `log_likelihood` is the classification likelihood."""
    device, (batch_size, component_count, dims) = rows.values.device, parameters.means.shape
    if isinstance(kernel_type, SparseKernelFactory):
        assignments = to_torch(kernel_type.find_assignments(rows, parameters))
    else:
        scores = allocate_scores(("component",), rows, parameters)
        kernel_type(parameters, device).score_rows(rows, scores)
        assignments = scores["component"]

    weights, means, variances = upload_fields(parameters, device)
    if device.type == "cpu" and not rows.missing and is_compiled(assignments.numel(), dims, component_count):
        compiled = importlib.import_module("pyroem.kernels.numba.assigned")
        sums = to_torch(compiled.sum_rows(rows, assignments, parameters.means))
    else:
        sums = _sum_rows(rows, assignments, means)
    counts, squares, missing_counts, offsets = sums[..., 0], sums[..., 1], sums[..., 2], sums[..., 3:]
    log_normalizers = (counts * dims - missing_counts) / 2 * (2 * math.pi * variances).log()
    log_likelihood = (counts.xlogy(weights) - log_normalizers - squares / (2 * variances)).sum(-1)
    return Statistics(log_likelihood, sums.new_zeros(batch_size), counts, offsets, squares + missing_counts * variances)


def _sum_rows(rows: Rows, assignments: Tensor, means: Tensor) -> Tensor:
    """(B, K, 3 + D) each component's weighted count of rows, Σ ‖x − μ‖², count of missing values, and Σ (x − μ)."""
    batch_size, component_count, dims = means.shape
    sums = means.new_zeros(batch_size, component_count, 3 + dims)
    block_size = max(1, BLOCK_ELEMENT_COUNTS["cpu" if means.is_cpu else "cuda"] // (batch_size * (3 + dims)))
    for start in range(0, assignments.shape[1], block_size):
        block = rows.take(row_slice := slice(start, start + block_size)).gather_per_mixture()
        index = assignments[:, row_slice, None]
        offsets = block.values - means.gather(1, index.expand(-1, -1, dims))
        missing_counts = offsets.isnan().sum(-1, keepdim=True).to(offsets)
        squares = offsets.nan_to_num_(0).square().sum(-1, keepdim=True)
        terms = torch.cat([torch.ones_like(squares), squares, missing_counts, offsets], -1)
        if (row_weights := block.get_informative_weights()) is not None:
            terms *= row_weights[..., None]
        # This is deterministic on CUDA, where `scatter_add_` is not.
        sums.index_put_((torch.arange(batch_size, device=means.device)[:, None], index[..., 0]), terms, accumulate=True)
    return sums
