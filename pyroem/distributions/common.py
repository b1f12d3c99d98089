"""Argument conversion and batch expansion, shared by `SphericalMixture` and `SphericalNormal`."""

import functools
from typing import Any

import torch
from torch import Tensor

from pyroem.utils.arrays import get_supported_dtype
from pyroem.utils.private import with_batch_shape


def to_tensors(*values: Any) -> list[Tensor]:
    """Convert `values` to tensors of their promoted floating-point dtype, on the device of the first tensor."""
    typed_values = [
        value if isinstance(value, Tensor) else torch.as_tensor(value) for value in values if hasattr(value, "dtype")
    ]
    dtypes = [tensor.dtype for tensor in typed_values if tensor.is_floating_point()] or [torch.get_default_dtype()]
    device = next((value.device for value in (*values, *typed_values) if isinstance(value, Tensor)), None)
    dtype = functools.reduce(torch.promote_types, dtypes)
    dtype = dtype if device is None else get_supported_dtype(device, dtype)
    return [
        value.to(device, dtype) if isinstance(value, Tensor) else torch.as_tensor(value, dtype=dtype, device=device)
        for value in values
    ]


def expand_distribution(distribution: Any, batch_shape: Any) -> Any:
    """Return `distribution` with a larger `batch_shape`. Parameters are not expanded, so a plate's rows share them."""
    shape = torch.Size(batch_shape)
    if torch.broadcast_shapes(distribution.batch_shape, shape) != shape:
        raise ValueError(f"Cannot expand batch shape {tuple(distribution.batch_shape)} to {tuple(shape)}")
    return with_batch_shape(distribution, shape)
