"""Conversions between NumPy and torch. Rows are tensors on any device, and a fit's parameters are host arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.utils.batches import map_leaves

# OpenBLAS is single-threaded up to these multiply-add counts, for matrix-vector and matrix-matrix products.
_MAX_SERIAL_GEMV_COST, _MAX_SERIAL_GEMM_COST = 2**13, 2**18


@contextlib.contextmanager
def disable_autograd_and_autocast(device: torch.device) -> Iterator[None]:
    """Run in inference mode, with autocast on `device` and NumPy's floating-point warnings disabled."""
    is_autocast_enabled = torch.is_autocast_enabled(device.type)
    no_autocast = torch.autocast(device.type, enabled=False) if is_autocast_enabled else contextlib.nullcontext()
    with torch.inference_mode(), no_autocast, np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def fork_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device` with `seed`, and restore their states on exit."""
    gpu_indices = [device.index] if device.type == "cuda" and torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpu_indices):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpu_indices)):
            generator.manual_seed(seed)
        yield


def get_compute_device(device: torch.device) -> torch.device:
    """Return `device` if it supports float64, and otherwise the CPU. Apple's MPS does not support it."""
    try:
        return device if device.type == "cpu" else torch.empty(0, dtype=torch.float64, device=device).device
    except TypeError:
        return torch.device("cpu")


def get_supported_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or float32 if `dtype` is float64 and `device` does not support it."""
    return torch.float32 if dtype == torch.float64 and get_compute_device(device) != device else dtype


def to_float64(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float64, on the device that `get_compute_device` returns."""
    return tensor.to(get_compute_device(tensor.device)).double()


def to_numpy(tree: Any) -> Any:
    """Convert a tensor, or each tensor of a named tuple, to an array. A CPU tensor shares memory with its array."""
    return map_leaves(lambda leaf: leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf, tree)


def to_torch(tree: Any, device: torch.device | None = None) -> Any:
    """Convert an array, or each array of a named tuple, to a tensor on `device`, by default the CPU."""
    return map_leaves(lambda leaf: torch.from_numpy(leaf).to(device) if isinstance(leaf, np.ndarray) else leaf, tree)


def upload_fields(fields: Any, device: torch.device) -> Any:
    """`to_torch` for a named tuple whose `fields` share a dtype. It makes one transfer, because each one blocks."""
    return _transfer_fields(to_torch(fields), device)


def download_fields(fields: Any) -> Any:
    """`to_numpy` for a named tuple whose `fields` share a dtype, in one transfer."""
    return to_numpy(_transfer_fields(fields, torch.device("cpu"))) if isinstance(fields[0], Tensor) else fields


def _transfer_fields(fields: Any, device: torch.device) -> Any:
    if fields[0].device == device:
        return fields
    tensors = [field for field in fields if field is not None]
    buffer = torch.cat([tensor.flatten() for tensor in tensors]).to(device)
    segments = buffer.split([tensor.numel() for tensor in tensors])
    return type(fields)(*map(Tensor.view_as, segments, tensors))


def zero_nonfinite(values: np.ndarray) -> np.ndarray:
    """Return `values` with NaN and infinities replaced by 0."""
    return np.where(np.isfinite(values), values, 0.0)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b. Large products run in torch, because NumPy's BLAS threads would compete with torch's threads."""
    max_cost = _MAX_SERIAL_GEMV_COST if 1 in (a.shape[-2], b.shape[-1]) else _MAX_SERIAL_GEMM_COST
    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy() if a.size * b.shape[-1] > max_cost else a @ b


def vecdot(a: Any, b: Any) -> Any:
    """Σ a·b along the last axis, for arrays or tensors, without allocating the element-wise product."""
    return (a[..., None, :] @ b[..., None])[..., 0, 0]


def search_cumulative_weights(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The index (S, M) of the interval of the cumulative `weights` (S, N) that contains each of `positions` (S, M)."""
    edges = weights[:, :-1].cumsum(-1)
    if len(edges) == 1:
        return edges[0].searchsorted(positions, "right")
    return torch.searchsorted(torch.from_numpy(edges), torch.from_numpy(positions).contiguous(), right=True).numpy()
