"""Detects whether a `DataLoader` shuffles, drops or repeats rows, from its workers and its samplers' indices."""

import numbers
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate, default_convert


def detect_shuffling(loader: DataLoader[Any]) -> bool | None:
    """Return whether `loader` yields rows in an order unknown to the user, or None if only its batches can show that.

    Raises:
        ValueError: if `loader` would drop or repeat rows.
    """
    is_shuffled = _detect_sampler_shuffling(loader)
    if loader.num_workers > 1 and not loader.in_order:
        return True  # each batch is yielded as soon as its worker finishes
    # A custom `collate_fn` or `__getitems__` can reorder the rows within a batch.
    is_custom = loader.collate_fn not in (default_collate, default_convert) or hasattr(loader.dataset, "__getitems__")
    return is_shuffled or (None if is_custom else is_shuffled)


def count_dataset_copies(iterable: Any) -> int:
    """Return how many workers iterate their own copy of an `IterableDataset`, which must shard itself among them."""
    has_copies = isinstance(iterable, DataLoader) and isinstance(iterable.dataset, IterableDataset)
    return max(1, iterable.num_workers) if has_copies else 1


def _detect_sampler_shuffling(loader: DataLoader[Any]) -> bool | None:
    if isinstance(loader.dataset, IterableDataset):
        if loader.drop_last:
            raise ValueError("The DataLoader has drop_last=True, which would drop rows. Set drop_last=False.")
        return None
    batch_sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler: Any = getattr(batch_sampler, "sampler", batch_sampler)
    if isinstance(sampler, DistributedSampler) and sampler.total_size != len(sampler.dataset):  # type: ignore[arg-type]
        raise ValueError(
            "DistributedSampler repeats or drops rows to make the shard sizes equal, which a fit does not require. "
            "Pass sampler=range(rank, len(dataset), world_size)."
        )
    if isinstance(batch_sampler, Iterator) or isinstance(sampler, Iterator):
        return None  # inspecting an iterator would exhaust it
    index_count, batch_sizes, is_sorted = _scan_indices(batch_sampler)

    # The last batch was dropped if all batches have one size, and fewer rows than that are unaccounted for.
    population = sampler if sampler is not batch_sampler else loader.dataset
    dropped_count = len(population) - index_count if isinstance(population, Sized) else 0
    if len(batch_sizes) < 2 and 0 < dropped_count < max(batch_sizes, default=dropped_count + 1):
        raise ValueError(
            f"The DataLoader drops its last {dropped_count} rows. "
            "Set drop_last=False, or use a batch sampler that yields every row."
        )
    if isinstance(sampler, Sequence) or hasattr(sampler, "shape"):
        return False  # the user passed the order explicitly
    return None if is_sorted is None else not is_sorted


def _scan_indices(batch_sampler: Iterable[Any]) -> tuple[int, set[int], bool | None]:
    """Return the index count, the batch sizes, and whether the indices are sorted (None if they are not integers)."""
    index_count, batch_sizes, previous_index = 0, set(), -1
    is_sorted: bool | None = True
    for batch in batch_sampler:
        indices = batch.tolist() if hasattr(batch, "tolist") else batch
        indices = list(indices) if isinstance(indices, list | tuple | range) else [indices]
        index_count += len(indices)
        batch_sizes.add(len(indices))
        if indices and is_sorted:
            is_integer = isinstance(indices[0], numbers.Integral | torch.Tensor)
            is_sorted = (indices[0] >= previous_index and indices == sorted(indices)) if is_integer else None
            previous_index = indices[-1]
    return index_count, batch_sizes, None if is_sorted is None else bool(is_sorted)
