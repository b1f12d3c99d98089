"""A `Source` for data that support slicing: in memory, or backed by a file."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Rows
from pyroem.data.frames import Columns
from pyroem.data.source import MAX_CACHED_BYTES, SliceableSource
from pyroem.data.tables import Table
from pyroem.utils.arrays import get_compute_device, to_numpy

# Size of a block that needs a dtype conversion or a device transfer, on the CPU and on a GPU.
_BLOCK_BYTES, _DEVICE_BLOCK_BYTES = 2**23, 2**27


class ArraySource(SliceableSource):
    """Rows with their weights and labels. Shapes are validated here, and values by `validate_and_summarize`.

    Args:
        precision: the minimum dtype to read the rows in.
        columns: the order in which to read a data frame's columns.
    """

    def __init__(
        self,
        x: Any,
        weights: Any = None,
        labels: Any = None,
        *,
        batched: bool = False,
        missing: bool = False,
        device: torch.device | str | None = None,
        precision: torch.dtype = torch.float32,
        columns: Columns | None = None,
    ) -> None:
        self.values = Table("x", x, columns)
        shape = _validate_shape(self.values.shape, batched)
        self.batch_shape = shape[:-2]
        self.row_count, self.dims = shape[-2:]
        self.lengths = np.full(math.prod(self.batch_shape), self.row_count)
        self.dtype = torch.promote_types(self.values.dtype, precision)
        self.input_device = self.values.device
        self.output_device = self.input_device if device is None else torch.empty(0, device=device).device
        self.device = get_compute_device(self.output_device)
        self.missing, self.columns = missing, self.values.columns
        self.weights = self._open_per_row_table("sample_weight", weights)
        self.labels = self._open_per_row_table("labels", labels)
        self._rows_per_block = self._choose_rows_per_block()
        self._cached_block: Rows | None = None

    def iterate_blocks(self) -> Iterator[Rows]:
        if self.is_one_block():
            self._cached_block = self._cached_block or self._read_block(slice(None))
            yield self._cached_block
            return
        for start in range(0, self.row_count, self._rows_per_block):
            yield self._read_block(slice(start, start + self._rows_per_block))

    def is_one_block(self) -> bool:
        return self._rows_per_block >= self.row_count

    def take_datasets(self, indices: np.ndarray) -> "ArraySource":
        batch_indices = self._locate_datasets(indices)

        def take_from_table(table: Table) -> Any:
            is_shared = len(table.shape) == 1
            return table.read(0, slice(None), table.dtype, self.device) if is_shared else table.take(batch_indices)

        x, weights, labels = (table and take_from_table(table) for table in (self.values, self.weights, self.labels))
        part = ArraySource(x, weights, labels, batched=True, missing=self.missing, device=self.output_device)
        part.columns, part.batch_indices = self.columns, batch_indices
        return part

    def count_weighted_rows(self) -> np.ndarray:
        if self.weights is None and not self.missing:
            return self.lengths
        all_weights = (chunk.get_informative_weights() for chunk in self.iterate_chunks())
        counts = (to_numpy(weights.count_nonzero(-1)) for weights in all_weights if weights is not None)
        return sum(counts, np.zeros_like(self.lengths))

    def _choose_rows_per_block(self) -> int:
        """Use one block if reading it makes no copy, or if the copy is small enough to cache."""
        label_bytes = 0 if self.labels is None else 16
        row_bytes = math.prod(self.batch_shape) * (self.dims * self.dtype.itemsize + label_bytes)
        table_dtypes = (self.values, self.dtype), (self.weights, self.dtype), (self.labels, torch.int64)
        is_zero_copy = all(
            table.is_zero_copy(dtype) and table.device == self.device for table, dtype in table_dtypes if table
        )
        if is_zero_copy or self.row_count * row_bytes <= MAX_CACHED_BYTES:
            return self.row_count
        block_bytes = _BLOCK_BYTES if self.device.type == "cpu" else _DEVICE_BLOCK_BYTES
        return max(1, block_bytes // row_bytes)

    def _read_block(self, row_slice: slice) -> Rows:
        dataset_count = math.prod(self.batch_shape)
        values = self.values.read(len(self.batch_shape), row_slice, self.dtype, self.device)
        row_count = values.numel() // (dataset_count * self.dims)

        def read_per_row_table(table: Table, dtype: torch.dtype) -> Tensor:
            entries = table.read(len(table.shape) - 1, row_slice, dtype, self.device)
            return entries.view(math.prod(table.shape[:-1]), row_count)

        weights = None if self.weights is None else read_per_row_table(self.weights, self.dtype)
        labels = None
        if self.labels is not None:
            labels = read_per_row_table(self.labels, torch.int64 if self.labels.is_integer() else torch.float64)
            if labels.is_floating_point():
                labels = _to_integer_labels(labels, row_offset=row_slice.start or 0)
        return Rows(values.view(dataset_count, row_count, self.dims), weights, labels, self.missing)

    def _open_per_row_table(self, name: str, argument: Any) -> Table | None:
        if argument is None:
            return None
        table = Table(name, argument)
        expected_shape = (*self.batch_shape, self.row_count)
        if table.shape not in ((self.row_count,), expected_shape):
            raise ValueError(f"{name} must have one entry per row, shape {expected_shape}, but has shape {table.shape}")
        if table.index is not None and self.values.index is not None and _is_permuted(table.index, self.values.index):
            raise ValueError(f"{name} and x have the same index in different orders. Reindex {name} by x.index.")
        return table


def _is_permuted(index: Any, other_index: Any) -> bool:
    """Whether two pandas indexes have the same labels in different orders."""
    return not index.equals(other_index) and index.isin(other_index).all() and other_index.isin(index).all()


def _validate_shape(shape: tuple[int, ...], batched: bool) -> tuple[int, ...]:
    """Return the shape of `x` as (*batch, N, D), or raise ValueError."""
    if batched and len(shape) < 3:
        raise ValueError(f"With batched=True, x must have shape (*batch, N, D), but has shape {shape}")
    if not batched and len(shape) > 2:
        raise ValueError(
            f"x must have shape (N,) or (N, D), but has shape {shape}. Reshape it to (-1, {shape[-1]}) for the pixels "
            f"of one image or to ({shape[0]}, -1) for a stack, or pass batched=True to fit each data set separately."
        )
    if not shape:
        raise ValueError("x must have shape (N,) or (N, D), but is a scalar")
    if len(shape) == 1:
        return (*shape, 1)
    if shape[-1] == 0 or 0 in shape[:-2]:
        raise ValueError(f"x has no {'columns' if shape[-1] == 0 else 'data sets'}: its shape is {shape}")
    return shape


def _to_integer_labels(labels: Tensor, row_offset: int) -> Tensor:
    integer_labels = labels.long()
    if len(invalid_indices := (integer_labels != labels).nonzero()):
        raise ValueError(
            f"labels must be integers, with -1 for unknown, but row {row_offset + int(invalid_indices[0, 1])} "
            f"has {labels[tuple(invalid_indices[0])].item()}"
        )
    return integer_labels
