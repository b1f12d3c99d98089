"""Removes the rows of weight zero, so that they change no count, sample or diagnosis of a fit."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyroem.core import Rows
from pyroem.data.shards import ShardSource
from pyroem.data.source import MAX_CACHED_BYTES, Source, concatenate_blocks


def drop_weightless_rows(source: Source, row_count: int | None = None) -> Source:
    """Return `source` without its rows of weight zero. `row_count`, if known, is the most that a data set retains."""
    if not isinstance(source, ShardSource):
        return CompactSource(source, row_count)
    compact = copy.copy(source)
    compact.local_source, compact.unfiltered = CompactSource(source.local_source, row_count), source
    return compact


class CompactSource(Source):
    """The rows of `unfiltered` that have a nonzero weight and an observed value or a label, in their order.

    A few rows are cached, and many are filtered in each pass. A batch is always cached, with its shorter data sets
    padded by `take_padded_rows`.
    """

    unfiltered: Source

    def __init__(self, unfiltered: Source, row_count: int | None) -> None:
        self.unfiltered, self.batch_shape, self.missing = unfiltered, unfiltered.batch_shape, unfiltered.missing
        self.dims, self.dtype, self.columns = unfiltered.dims, unfiltered.dtype, unfiltered.columns
        self.device, self.batch_indices = unfiltered.device, unfiltered.batch_indices
        self.input_device, self.output_device = unfiltered.input_device, unfiltered.output_device
        row_bytes = self.dims * self.dtype.itemsize + 16  # with a weight and a label
        self._is_cached = row_count is not None and (
            math.prod(self.batch_shape) > 1 or row_count * row_bytes <= MAX_CACHED_BYTES
        )
        self._cached_blocks: list[Rows] | None = None

    def iterate_blocks(self) -> Iterator[Rows]:
        if not self._is_cached:
            yield from self._filter_blocks()
            return
        if self._cached_blocks is None:
            blocks = list(
                self.unfiltered.iterate_blocks() if math.prod(self.batch_shape) > 1 else self._filter_blocks()
            )
            self._cached_blocks = [_compact_block(concatenate_blocks(blocks, self.device))] if blocks else []
        yield from self._cached_blocks

    def is_one_block(self) -> bool:
        return self._is_cached

    def _filter_blocks(self) -> Iterator[Rows]:
        return (block for block in map(_compact_block, self.unfiltered.iterate_chunks()) if block.values.numel())


def _compact_block(block: Rows) -> Rows:
    """Move each data set's rows of nonzero weight to the front, and cut the rest. Unit weights become None."""
    if (weights := block.get_informative_weights()) is None:
        return block
    is_kept = weights != 0
    if len(is_kept) == 1:
        block = block if is_kept.all() else block.take(is_kept[0].nonzero()[:, 0])
    else:
        flat_block = block.map(lambda field: field.expand(len(is_kept), *field.shape[1:])[is_kept][None])
        row_counts = is_kept.sum(-1)
        block = take_padded_rows(flat_block, row_counts.cumsum(0) - row_counts, row_counts)
    return block._replace(weights=None) if block.weights is not None and (block.weights == 1).all() else block


def take_padded_rows(flat_block: Rows, starts: Tensor, row_counts: Tensor) -> Rows:
    """Return S data sets of equal length, of which each is the `row_counts` (S,) rows of `flat_block` from `starts`.

    The padding has weight zero. It repeats the data set's rows, so it adds no value that the data set lacks.
    """
    positions = torch.arange(int(row_counts.max()), device=starts.device)
    indices = starts[:, None] + positions % row_counts[:, None]
    block = flat_block.map(lambda field: field[0, indices])
    if (is_original := positions < row_counts[:, None]).all():
        return block
    weights = is_original.to(block.dtype) if block.weights is None else block.weights.where(is_original, 0)
    return block._replace(weights=weights)
