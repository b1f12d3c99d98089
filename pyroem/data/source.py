"""`Source`: the common interface of arrays, streams and shards."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Rows
from pyroem.data.frames import Columns
from pyroem.data.hashing import hash_rows
from pyroem.utils.arrays import to_numpy

MAX_CACHED_BYTES = 2**25  # data up to this size are converted once and cached
_CHUNK_ELEMENT_COUNT = (
    2**20
)  # elements per temporary of a chunk, so that a dozen temporaries stay within the memory limit
_DEVICE_CHUNK_ELEMENT_COUNT = 2**25  # the same on a GPU, where this many saturate the device


class Source(ABC):
    """One or more data sets that can be read repeatedly, one block at a time."""

    dims: int
    dtype: torch.dtype
    device: torch.device  # of the computation: `output_device`, or the CPU if that does not support float64
    output_device: torch.device  # of a fitted mixture
    input_device: torch.device  # of the user's rows
    missing: bool  # whether NaN marks a missing value
    is_shuffled: bool = False  # whether each pass is known to yield the rows in a new order
    is_one_shot: bool = False  # whether only one pass is possible
    batch_shape: tuple[int, ...] = ()
    batch_indices: np.ndarray | None = None  # (S, ndim) each data set's index in the user's batch, if this is a part
    unfiltered: "Source | None" = None  # the source from which this one drops the rows of weight zero
    columns: Columns | None = None
    rank: int = 0  # of this process

    @abstractmethod
    def iterate_blocks(self) -> Iterator[Rows]:
        """Make one pass over this rank's rows, on `device` and in `dtype`."""

    def get_row_count(self) -> int | None:
        """Return the number of rows, or None if counting them needs a pass."""
        return None

    def is_one_block(self) -> bool:
        """Whether all rows are in one block in this process's memory."""
        return False

    def is_reordered(self) -> bool:
        """Whether the last pass yielded the rows in an order unknown to the user."""
        return self.is_shuffled

    def iterate_chunks(self, elements_per_row: int = 0) -> Iterator[Rows]:
        """Make one pass, in chunks small enough for temporaries of the chunk's size or with `elements_per_row`."""
        max_elements = _CHUNK_ELEMENT_COUNT if self.device.type == "cpu" else _DEVICE_CHUNK_ELEMENT_COUNT
        for block in self.iterate_blocks():
            dataset_count, row_count = block.values.shape[:2]
            chunk_size = max(1, max_elements // max(dataset_count * (self.dims + 4), elements_per_row))
            for start in range(0, row_count, chunk_size):
                yield block if row_count <= chunk_size else block.take(slice(start, start + chunk_size))

    def get_max_duplicate_weight(self) -> float:
        """Return an upper bound on the total weight of equal rows. It is finite only if all are known to differ."""
        return math.inf

    # `ShardSource` overrides the methods below. These are their single-process forms.

    def all_reduce_sum(self, arrays: Any) -> Any:
        """Return the sum over ranks of an array, or of a named tuple of arrays."""
        return arrays

    def gather_results(self, function: Callable[[], Any]) -> list[Any]:
        """Return the result of `function` on each rank, in rank order. An error on one rank is raised on all."""
        return [function()]

    def gather_blocks(self, blocks: list[Rows]) -> list[Rows]:
        """Return the `blocks` of all ranks, in rank order."""
        return blocks

    def run_on_rank_zero(self, function: Callable[[], Any], handle_request: Callable[..., Any]) -> Any:
        """Return the result of `function` on rank 0. The other ranks call `handle_request` for each of its requests."""
        return function()

    def broadcast_request(self, request: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
        """Return the context of a collective pass. Within `run_on_rank_zero`, send `request` to the other ranks."""
        return contextlib.nullcontext()


class SliceableSource(Source):
    """Data sets in this process whose lengths are known, and which can be read apart from each other."""

    row_count: int  # of the longest data set
    lengths: np.ndarray  # (S,) the number of rows of each

    @abstractmethod
    def take_datasets(self, indices: np.ndarray) -> "SliceableSource":
        """Return a batch (len(indices),) of the data sets at the ascending flat `indices`."""

    @abstractmethod
    def count_weighted_rows(self) -> np.ndarray:
        """Return the number (S,) of each data set's rows whose informative weight is not zero."""

    def get_row_count(self) -> int:
        return self.row_count

    def _locate_datasets(self, indices: np.ndarray) -> np.ndarray:
        """Return the `batch_indices` of the data sets at the flat `indices`."""
        return np.stack(np.unravel_index(indices, self.batch_shape), -1)


class InMemorySource(Source):
    """One block that already has the dtype and device of the computation, such as a subsample."""

    def __init__(self, block: Rows, batch_shape: tuple[int, ...] = (), columns: Columns | None = None) -> None:
        self.block, self.batch_shape, self.columns = block, batch_shape, columns
        self.dims, self.dtype, self.missing = block.values.shape[-1], block.dtype, block.missing
        self.device = self.input_device = self.output_device = block.values.device
        self._max_duplicate_weight: float | None = None

    def iterate_blocks(self) -> Iterator[Rows]:
        yield self.block

    def is_one_block(self) -> bool:
        return True

    def get_max_duplicate_weight(self) -> float:
        if self._max_duplicate_weight is None:
            hashes = np.concatenate([to_numpy(hash_rows(chunk.values)) for chunk in self.iterate_chunks()], -1)
            max_row_weight = 1.0 if self.block.weights is None else self.block.weights.max().item()
            self._max_duplicate_weight = max_row_weight if np.diff(np.sort(hashes)).all() else math.inf
        return self._max_duplicate_weight


def concatenate_blocks(blocks: list[Rows], device: torch.device) -> Rows:
    """Concatenate `blocks` along the rows. If only some have weights or labels, the others get 1 or -1."""
    blocks = [block.map(lambda field: field.to(device)) for block in blocks]
    if len(blocks) == 1:
        return blocks[0]
    dataset_count = max(len(field) for block in blocks for field in block[:3] if isinstance(field, Tensor))

    def concatenate_optional_field(fields: list[Tensor | None], default: int) -> Tensor | None:
        if (template := next((field for field in fields if field is not None), None)) is None:
            return None
        filled_fields = [
            template.new_full((1, block.values.shape[1]), default) if field is None else field
            for field, block in zip(fields, blocks, strict=True)
        ]
        return torch.cat([field.expand(dataset_count, -1) for field in filled_fields], 1)

    return Rows(
        torch.cat([block.values.expand(dataset_count, -1, -1) for block in blocks], 1),
        concatenate_optional_field([block.weights for block in blocks], default=1),
        concatenate_optional_field([block.labels for block in blocks], default=-1),
        blocks[0].missing,
    )
