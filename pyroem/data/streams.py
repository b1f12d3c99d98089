"""A `Source` for data that arrive in batches: a `DataLoader`, or any other iterable."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pyroem.core import Rows
from pyroem.data.arrays import ArraySource
from pyroem.data.hashing import hash_rows, hash_rows_for_checksum
from pyroem.data.loaders import count_dataset_copies, detect_shuffling
from pyroem.data.source import MAX_CACHED_BYTES, Source, concatenate_blocks
from pyroem.data.tables import is_sliceable

# Batches are concatenated until a block has this many elements, on the CPU and on a GPU.
_MIN_BLOCK_ELEMENTS, _MIN_DEVICE_BLOCK_ELEMENTS = 2**19, 2**24
_BATCH_KEYS = ("x", "sample_weight", "labels")
_BATCH_FORMAT_HINT = (
    f"A batch must be rows of shape (n, D), a one-element tuple of them, or a dict with keys among {_BATCH_KEYS}."
)


def is_stream(x: Any) -> bool:
    """Whether `x` is an iterable of batches of rows, rather than of rows."""
    if isinstance(x, Dataset) and not isinstance(x, IterableDataset):
        raise TypeError("x is a map-style Dataset. Wrap it in a DataLoader, or pass its tensor of rows.")
    if isinstance(x, list | tuple):
        first_item = x[0] if x else None
        first_item = first_item[0] if isinstance(first_item, list | tuple) and first_item else first_item
        return isinstance(first_item, Mapping) or len(getattr(first_item, "shape", ())) == 2
    is_array_like = any(hasattr(x, name) for name in ("__array__", "toarray")) or is_sliceable(x)
    return isinstance(x, Iterable) and not is_array_like and not isinstance(x, str | bytes | range | Mapping | set)


class _Fingerprint(NamedTuple):
    """Identifies the rows of one pass, regardless of their order."""

    row_count: int
    checksum: int


class StreamSource(Source):
    """An iterable that must yield the same rows in every pass, in any order and in batches of any size.

    A stream of at most `MAX_CACHED_BYTES` is cached after two equal passes, and is not read again.
    """

    def __init__(
        self, iterable: Iterable[Any], *, missing: bool, device: torch.device | str | None, precision: torch.dtype
    ) -> None:
        is_shuffled = detect_shuffling(iterable) if isinstance(iterable, DataLoader) else None
        self.iterable, self.missing = iterable, missing
        self.is_shuffled, self.is_one_shot = bool(is_shuffled), isinstance(iterable, Iterator)
        self._requested_device, self._min_dtype = device, precision
        self._is_order_known = is_shuffled is not None or isinstance(iterable, list | tuple | Iterator)
        self._leading_batch_hashes: list[list[int]] = []
        self._fingerprint: _Fingerprint | None = None
        self._cached_blocks: list[Rows] = []

        batches = iter(iterable)
        peeked = list(itertools.islice(batches, 1))
        self._first_pass: Iterator[Any] | None = itertools.chain(peeked, batches)
        first_batch = self._open_batch(peeked[0] if peeked else torch.empty(0, 1, device="cpu"))
        self.dims, self.columns = first_batch.dims, first_batch.columns
        self.dtype = self._min_dtype = first_batch.dtype
        self.device = first_batch.device
        self.input_device, self.output_device = first_batch.input_device, first_batch.output_device

    def iterate_blocks(self) -> Iterator[Rows]:
        if self._cached_blocks:
            yield from self._cached_blocks
            return
        row_bytes = self.dims * self.dtype.itemsize + 16  # with a weight and a label
        should_cache = self._fingerprint is not None and self._fingerprint.row_count * row_bytes <= MAX_CACHED_BYTES
        blocks_to_cache: list[Rows] = []
        batches, self._first_pass = self._first_pass or iter(self.iterable), None
        row_count, checksum = 0, torch.zeros((), dtype=torch.int64, device=self.device)
        for block in self._coalesce_batches(batches):
            row_count += block.values.shape[1]
            checksum = checksum + _compute_checksum(block)
            if should_cache:
                blocks_to_cache.append(block)
            yield block
        fingerprint = _Fingerprint(row_count, int(checksum))
        if self._fingerprint is not None and self._fingerprint != fingerprint:
            previous_count = self._fingerprint.row_count
            change = (
                "different values" if previous_count == row_count else f"{previous_count} rows and then {row_count}"
            )
            raise ValueError(
                f"The stream changed between passes: x yielded {change}. A fit requires the same rows in every pass, "
                "with no random sampling or augmentation. For a single pass, use optimizer=pyroem.OnlineEM()."
            )
        self._fingerprint, self._cached_blocks = fingerprint, blocks_to_cache

    def is_reordered(self) -> bool:
        """If no sampler shows the order, read the leading batches again and compare their hashes."""
        if self._is_order_known:
            return self.is_shuffled
        new_hashes = (_hash_leading_rows(self._open_batch(batch)) for batch in self.iterable)
        return any(old != new for old, new in zip(self._leading_batch_hashes, new_hashes, strict=False))

    def _coalesce_batches(self, batches: Iterator[Any], hashed_batch_count: int = 8) -> Iterator[Rows]:
        """Concatenate `batches` into blocks. The first `hashed_batch_count` are hashed for `is_reordered`."""
        min_elements = _MIN_BLOCK_ELEMENTS if self.device.type == "cpu" else _MIN_DEVICE_BLOCK_ELEMENTS
        pending_blocks: list[Rows] = []
        element_count, copy_count = 0, count_dataset_copies(self.iterable)
        block_counts = Counter[int]()  # by checksum
        for index, batch in enumerate(map(self._open_batch, batches)):
            if (batch.dims, batch.dtype, batch.columns) != (self.dims, self.dtype, self.columns) and batch.row_count:
                raise ValueError(f"Batch {index} has {_format_schema(batch)}, but batch 0 has {_format_schema(self)}")
            if not self._is_order_known and index == len(self._leading_batch_hashes) < hashed_batch_count:
                self._leading_batch_hashes.append(_hash_leading_rows(batch))
            for block in batch.iterate_blocks() if batch.row_count else ():
                if copy_count > 1:
                    block_counts[int(_compute_checksum(block))] += 1
                # An iterable other than a list or tuple may reuse its buffer for the next batch.
                pending_blocks.append(block if isinstance(self.iterable, list | tuple) else block.map(torch.clone))
                element_count += block.values.numel()
                if element_count >= min_elements:
                    yield concatenate_blocks(pending_blocks, self.device)
                    pending_blocks, element_count = [], 0
        if block_counts and not any(count % copy_count for count in block_counts.values()):
            raise ValueError(
                f"The DataLoader yields every batch {copy_count} times, since each worker iterates the whole "
                "IterableDataset. Shard it with torch.utils.data.get_worker_info(), or set num_workers=0."
            )
        if pending_blocks:
            yield concatenate_blocks(pending_blocks, self.device)

    def _open_batch(self, batch: Any) -> ArraySource:
        if isinstance(batch, list | tuple) and batch and all(hasattr(item, "shape") for item in batch):
            if len(batch) > 1:
                raise ValueError(f"A batch of x has {len(batch)} arrays, which is ambiguous. {_BATCH_FORMAT_HINT}")
            (batch,) = batch
        fields = batch if isinstance(batch, Mapping) else {"x": batch}
        if "x" not in fields or fields.keys() - set(_BATCH_KEYS):
            raise ValueError(f"A batch of x has the keys {list(fields)}. {_BATCH_FORMAT_HINT}")
        source = ArraySource(
            *map(fields.get, _BATCH_KEYS),
            missing=self.missing,
            device=self._requested_device,
            precision=self._min_dtype,
            columns=self.columns,
        )
        is_collated = isinstance(self.iterable, DataLoader) and self.iterable.batch_sampler is not None
        if len(source.values.shape) == 1 and not is_collated:
            raise ValueError(
                f"A batch of x has shape {source.values.shape}, which could be one row or one column. "
                + _BATCH_FORMAT_HINT
            )
        return source


def _format_schema(source: Source) -> str:
    return f"{list(source.columns) if source.columns else source.dims} columns of {source.dtype}"


def _hash_leading_rows(batch: ArraySource, row_count: int = 16) -> list[int]:
    return hash_rows(next(batch.iterate_blocks()).values[0, :row_count]).tolist()


def _compute_checksum(block: Rows) -> torch.Tensor:
    """Return the integer sum of the row hashes, which does not depend on the row order.

    Each hash is multiplied by odd factors from the row's weight and label. The default weight and label give 1.
    """
    hashes = hash_rows_for_checksum(block.values)
    if block.weights is not None:
        hashes = hashes * (2 * (block.weights - 1).float().view(torch.int32).long() + 1)
    if block.labels is not None:
        hashes = hashes * (2 * block.labels + 3)
    return hashes.sum()
