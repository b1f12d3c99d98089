"""Each row's most likely components, with no matrix of all rows and components."""

import importlib

import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.kernels import TorchKernel, is_compiled

_MAX_COMPILED_COUNT = 64  # the compiled kernel's insertion sort costs more than `topk` beyond this


def find_top_components(parameters: Parameters[Tensor], rows: Rows, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest log-responsibilities (B, N, count) of each row in descending order, and their indices."""
    (batch_size, component_count, dims), row_count = parameters.means.shape, rows.values.shape[1]
    log_responsibilities = rows.values.new_empty((batch_size, row_count, count), dtype=rows.dtype)
    indices = torch.empty_like(log_responsibilities, dtype=torch.int64)
    is_supported = rows.values.is_cpu and not rows.missing and count <= _MAX_COMPILED_COUNT
    if is_supported and bool(parameters.weights.all()) and is_compiled(batch_size * row_count, dims, component_count):
        ranking = importlib.import_module("pyroem.kernels.numba.ranking")
        ranking.rank_rows(parameters, rows, log_responsibilities, indices)
        return log_responsibilities, indices
    kernel = TorchKernel(parameters, rows.values.device)
    for row_slice, block in kernel.iterate_blocks(rows):
        log_responsibilities[:, row_slice], indices[:, row_slice] = (
            kernel.compute_log_joint(block).mT.log_softmax(-1).topk(count)
        )
    return log_responsibilities, indices
