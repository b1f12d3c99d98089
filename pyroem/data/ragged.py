"""A batch of data sets of different lengths."""

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch

from pyroem.core import Rows
from pyroem.data.arrays import ArraySource
from pyroem.data.compaction import take_padded_rows
from pyroem.data.frames import Columns
from pyroem.data.source import SliceableSource, concatenate_blocks
from pyroem.utils import checks
from pyroem.utils.arrays import get_compute_device, to_numpy, to_torch

_MAX_LENGTH_RATIO = 1.5  # within a group, which bounds the cost of padding and leaves six groups per factor of ten


def is_ragged(x: Any) -> bool:
    """Whether `x` is a list or tuple of data sets that differ in length, or that are all one-dimensional."""
    if not isinstance(x, list | tuple):
        return False
    if not all(hasattr(dataset, "__len__") and len(getattr(dataset, "shape", (None,))) for dataset in x):
        return False
    return len(set(map(len, x))) > 1 or (bool(x) and all(len(getattr(dataset, "shape", ())) == 1 for dataset in x))


def group_by_length(lengths: np.ndarray) -> list[np.ndarray]:
    """Partition the indices of `lengths` (S,) into ascending groups whose lengths are similar."""
    groups, remaining = [], np.arange(len(lengths))
    while len(remaining):
        is_similar = lengths[remaining] <= _MAX_LENGTH_RATIO * lengths[remaining].min()
        groups.append(remaining[is_similar])
        remaining = remaining[~is_similar]
    return groups


class RaggedSource(SliceableSource):
    """A list of data sets, stored end to end. They are padded to one length only when they are read together.

    Data frames are read in the order of `columns`, or else of the first data frame.
    """

    def __init__(
        self,
        datasets: list[Any],
        weights: Any,
        labels: Any,
        *,
        missing: bool,
        device: torch.device | str | None,
        precision: torch.dtype,
        columns: Columns | None,
    ) -> None:
        dataset_count, defaults = len(datasets), [None] * len(datasets)
        for name, argument in (("sample_weight", weights), ("labels", labels)):
            if argument is not None and not (isinstance(argument, list | tuple) and len(argument) == dataset_count):
                raise ValueError(
                    f"x is a list of {dataset_count} data sets, so {name} must be a list of the same length"
                )
        sources: list[ArraySource] = []
        for index, arguments in enumerate(zip(datasets, weights or defaults, labels or defaults, strict=True)):
            sources.append(
                source := ArraySource(*arguments, missing=missing, precision=precision, columns=self.columns or columns)
            )
            self.columns = self.columns or source.columns
            if source.dims != sources[0].dims or not source.row_count:
                raise ValueError(
                    f"Data set {index} of x must have at least one row and the {sources[0].dims} columns of data set "
                    f"0, but has {source.row_count} rows and {source.dims} columns"
                )
        first = sources[0]
        self._rows = concatenate_blocks(
            [block for source in sources for block in source.iterate_blocks()], first.device
        )
        self.dims, self.dtype, self.missing, self.input_device = (
            first.dims,
            self._rows.dtype,
            missing,
            first.input_device,
        )
        self.output_device = self.input_device if device is None else torch.empty(0, device=device).device
        self.device = get_compute_device(self.output_device)
        lengths = np.array([source.row_count for source in sources])
        self._select_spans(lengths.cumsum() - lengths, lengths)

    def iterate_blocks(self) -> Iterator[Rows]:
        return self._pad_datasets().iterate_blocks()

    def is_one_block(self) -> bool:
        return self._pad_datasets().is_one_block()

    def take_datasets(self, indices: np.ndarray) -> Self:
        part = copy.copy(self)
        part.batch_indices = self._locate_datasets(indices)
        part._select_spans(self._starts[indices], self.lengths[indices])
        return part

    def count_weighted_rows(self) -> np.ndarray:
        if (weights := self._rows.get_informative_weights()) is None:
            return self.lengths
        cumulative_counts = np.r_[0, to_numpy(weights[0] != 0).cumsum()]
        return cumulative_counts[self._starts + self.lengths] - cumulative_counts[self._starts]

    def _select_spans(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        self._starts, self.lengths, self.row_count, self.batch_shape = (
            starts,
            lengths,
            int(lengths.max()),
            lengths.shape,
        )
        self._padded: ArraySource | None = None

    def _pad_datasets(self) -> ArraySource:
        if self._padded is None:
            device, shape = self._rows.values.device, (len(self.lengths), self.row_count, self.dims)
            checks.require_memory("The padded data sets", math.prod(shape) * self.dtype.itemsize, device)
            block = take_padded_rows(self._rows, to_torch(self._starts, device), to_torch(self.lengths, device))
            self._padded = ArraySource(*block[:3], batched=True, missing=self.missing, device=self.output_device)
        return self._padded
