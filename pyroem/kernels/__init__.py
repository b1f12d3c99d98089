"""Fast forms of the E-step, and the choice among them. They are the only code that reads every row at every step."""

import importlib
import importlib.util
import math
import os

from torch import device as Device
from torch import version

from pyroem.kernels.contract import (
    PAIR_COST,
    Kernel,
    KernelType,
    Score,
    SparseKernelFactory,
    allocate_scores,
)
from pyroem.kernels.numpy import NumPyKernel
from pyroem.kernels.torch import TorchKernel

__all__ = [
    "PAIR_COST",
    "Kernel",
    "KernelType",
    "Score",
    "SparseKernelFactory",
    "TorchKernel",
    "allocate_scores",
    "choose_kernel",
]

# Within all three limits, many fits end before Numba would have compiled its kernel.
_SMALL_ROW_COUNT = 8_192
_SMALL_PAIR_COUNT = 50_000  # rows · components
_SMALL_VALUE_COUNT = 400_000  # rows · dimensions
# The cost of a row in the sparse regime: this many candidate components, and multiply-adds to maintain their list.
_CANDIDATE_COUNT, _LIST_COST = 16, 1120
_REBUILD_COST_RATIO = 4  # of a pass that rebuilds the lists, to the mean pass of a fit


def choose_kernel(device: Device, rows: int, dims: int, components: int, *, repeated: bool = False) -> KernelType:
    """The fastest kernel for a job of this shape.

    `rows` counts those of all data sets. `repeated` says that the same rows will be read many times.
    """
    is_nvidia = device.type == "cuda" and version.hip is None
    if is_nvidia and os.environ.get("PYROEM_TRITON") == "1" and importlib.util.find_spec("triton"):
        # It is used on request only, until it has passed its tests on a real GPU. Its accuracy is not known on ROCm.
        return importlib.import_module("pyroem.kernels.triton").TritonKernel
    if device.type != "cpu":
        return TorchKernel
    if repeated and is_sparse_regime(rows, dims, components):
        shortlists = importlib.import_module("pyroem.kernels.numba.shortlists")
        return shortlists.Shortlists(rows, estimate_break_even_count(dims))
    if is_compiled(rows, dims, components):
        return importlib.import_module("pyroem.kernels.numba").NumbaKernel
    return NumPyKernel.with_feature_cache() if repeated and _is_small(rows, dims, components) else TorchKernel


def is_compiled(row_count: int, dims: int, component_count: int) -> bool:
    """Whether a job of this shape runs on a Numba kernel, on the CPU."""
    return not _is_small(row_count, dims, component_count) and not importlib.import_module("numba").config.DISABLE_JIT


def is_sparse_regime(row_count: int, dims: int, component_count: int) -> bool:
    """Whether a fit of one data set costs less with a list of candidate components for each row than without."""
    return component_count >= estimate_break_even_count(dims) and is_compiled(row_count, dims, component_count)


def is_screening_faster(dims: int, component_count: int) -> bool:
    """Whether a pass that rebuilds every list finds each row's most likely component sooner than a dense pass."""
    return component_count >= _REBUILD_COST_RATIO * estimate_break_even_count(dims)


def estimate_break_even_count(dims: int) -> int:
    """The K at which a dense row, K·(D + PAIR_COST) multiply-adds, costs as much as a sparse one."""
    return _CANDIDATE_COUNT + math.ceil(_LIST_COST / (dims + PAIR_COST))


def _is_small(row_count: int, dims: int, component_count: int) -> bool:
    max_row_count = min(_SMALL_ROW_COUNT, _SMALL_PAIR_COUNT / component_count, _SMALL_VALUE_COUNT / dims)
    return row_count <= max_row_count
