"""Validation of values, and conversion between torch's broadcast shapes and the kernels' (B, N, D) layout."""

import math
from typing import Any

import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.data.frames import Columns, match_column_order, to_columns
from pyroem.data.tables import Table
from pyroem.utils import checks
from pyroem.utils.arrays import get_compute_device, get_supported_dtype, to_float64
from pyroem.utils.private import is_traced


class KernelLayout:
    """A validated `value` and `parameters`, whose batch shape broadcasts to `batch_shape`, as the kernels take them.

    Attributes:
        block: the values, shape (B, N, D), or (1, N, D) if all mixtures share them.
        parameters: a flat float64 batch of B mixtures.
        device: the device of `block`.
    """

    def __init__(self, value: Tensor, parameters: Parameters[Tensor], batch_shape: torch.Size, missing: str) -> None:
        self._score_shape, self._input_device = compute_score_shape(value, batch_shape), value.device
        self.device = get_compute_device(value.device)
        parameter_shape = parameters.weights.shape[:-1]
        padded_shape = (1,) * (len(self._score_shape) - len(parameter_shape)) + parameter_shape
        mixture_dims = [dim for dim, size in enumerate(padded_shape) if size != 1]
        row_dims = [dim for dim, size in enumerate(padded_shape) if size == 1]
        self._permutation = mixture_dims + row_dims
        row_count, dims = math.prod([self._score_shape[dim] for dim in row_dims]), value.shape[-1]

        values = value.to(self.device).expand(*self._score_shape, dims).permute(*self._permutation, -1)
        values = values.reshape(parameter_shape.numel(), row_count, dims)
        values = values[:1] if values.stride(0) == 0 and not values.requires_grad else values
        self.block = Rows(values, missing=missing != "raise")
        self.parameters = flatten_parameters(*parameters)

    def restore_shape(self, scores: Tensor) -> Tensor:
        """Convert a kernel's `scores` (B, N, ...) to shape (*sample, *batch, ...), on the value's device."""
        scores = scores.reshape([self._score_shape[dim] for dim in self._permutation] + list(scores.shape[2:]))
        return scores.movedim(tuple(range(len(self._permutation))), self._permutation).to(self._input_device)


def compute_score_shape(value: Tensor, batch_shape: torch.Size) -> torch.Size:
    """Return the broadcast of `value.shape[:-1]` and `batch_shape`, or raise ValueError."""
    size_pairs = zip(value.shape[-2::-1], batch_shape[::-1], strict=False)
    if any(1 != value_size != batch_size != 1 for value_size, batch_size in size_pairs):
        raise ValueError(
            f"For batch_shape {tuple(batch_shape)}, value must have shape (*sample, *batch, D), not "
            f"{tuple(value.shape)}. For shape (*batch, N, D), use the methods of Fit."
        )
    return torch.broadcast_shapes(value.shape[:-1], batch_shape) if batch_shape else value.shape[:-1]


def get_columns(value: Any) -> Columns | None:
    """Return the column names of `value`, or None if it has none."""
    return None if isinstance(value, Tensor) else _get_table_columns(Table("value", value))


def _get_table_columns(table: Table) -> Columns | None:
    """A series whose index holds only strings counts as one row of a data frame."""
    is_row = table.columns is None and table.index is not None and all(isinstance(name, str) for name in table.index)
    return to_columns(table.index) if is_row else table.columns


def prepare_value(value: Tensor, means: Tensor, columns: Columns | None, missing: str, check_finite: bool) -> Tensor:
    """Validate `value` against `means`, and return it as a tensor of the scoring dtype, in the order of `columns`."""
    checks.validate_choice("missing", missing, ("raise", "marginalize"))
    if not isinstance(value, Tensor) or value.is_complex():
        table = Table("value", value)
        dtype = get_supported_dtype(means.device, table.dtype)
        value = table.read(0, slice(None), dtype, means.device) if table.shape else means.new_tensor(value)
        if columns is not None and (value_columns := _get_table_columns(table)) not in (None, columns):
            value = value[..., match_column_order(columns, value_columns or ())]
    if value.shape[-1:] != means.shape[-1:]:
        raise ValueError(f"The mixture has {means.shape[-1]} dimensions, but value has shape {tuple(value.shape)}")
    if value.is_floating_point() or value.itemsize <= 2:
        value = value.to(torch.promote_types(value.dtype, torch.promote_types(means.dtype, torch.float32)))
    else:
        value = value.to(get_supported_dtype(value.device, torch.float64))
    if is_traced(value, means):
        return value
    if value.device != means.device:
        raise ValueError(f"The mixture is on {means.device}, but value is on {value.device}. Move one with to().")
    if check_finite and not value.detach().sum().isfinite():
        is_invalid = ~value.isfinite() if missing == "raise" else value.isinf()
        for index in map(tuple, is_invalid.nonzero()[:1].tolist()):
            raise ValueError(
                f"value has {value[index].item()} at index {index}. "
                "If NaN marks missing values, pass missing='marginalize'."
            )
    return value


def flatten_parameters(weights: Tensor, means: Tensor, variances: Tensor) -> Parameters[Tensor]:
    """Convert parameters of any batch shape to the flat float64 batch that the kernels take."""
    component_count, dims = means.shape[-2:]
    return Parameters(
        to_float64(weights).reshape(-1, component_count),
        to_float64(means).reshape(-1, component_count, dims),
        to_float64(variances).reshape(-1, component_count),
    )
