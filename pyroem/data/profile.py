"""A deterministic subsample of up to about 1,000 rows, from which the resolution of the data is estimated."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from pyroem.core import Rows
from pyroem.utils.arrays import to_numpy, to_torch

# Relative positions of the rows sampled from a block. Multiples of the golden ratio have low discrepancy, and do not
# alias with periodic data. Their count is the maximum target sample size.
_SAMPLE_POSITIONS = np.arange(512) * (5**0.5 - 1) / 2 % 1


class ProfileSampler:
    """Collects the rows of a `ProfileSample` in one pass over data of unknown length, in bounded memory."""

    def __init__(self, dataset_count: int, dims: int) -> None:
        # The target is 64 to 512 rows within the budget of one data set. The total budget can lower it to 8.
        elements_per_dataset, total_elements = 2**15, 2**20
        dataset_limit = min(max(elements_per_dataset // dims, 64), len(_SAMPLE_POSITIONS))
        self.target_size = max(8, min(dataset_limit, total_elements // (dataset_count * dims)))
        self.sampling_rate = 1.0
        self.values = np.empty((dataset_count, 0, dims), np.float32)  # promoted by float64 rows

    def add_block(self, block: Rows) -> None:
        """Sample rows of `block`. Above twice `target_size`, halve the sample and the sampling rate."""
        row_count = block.values.shape[1]
        self.sampling_rate = min(self.sampling_rate, self.target_size / row_count)
        indices = _choose_indices(row_count, max(1, round(row_count * self.sampling_rate)))
        sample = block.map(lambda field: field.index_select(1, to_torch(indices, field.device)))
        values = to_numpy(sample.values)
        if sample.weights is not None:
            values = np.where(to_numpy(sample.weights)[..., None] > 0, values, np.nan)
        self.values = np.concatenate([self.values, values], 1)
        if self.values.shape[1] > 2 * self.target_size:
            self.values = self.values[:, ::2].copy()
            self.sampling_rate /= 2

    def sample_padded_block(self, block: Rows, row_counts: np.ndarray) -> np.ndarray:
        """Return the sample (S, M, D) that the first `row_counts` (S,) rows of each data set would give alone."""
        positions = np.arange(sample_size := min(self.target_size, block.values.shape[1]))
        indices = to_torch(_choose_indices(row_counts[:, None], sample_size), block.values.device)
        values = to_numpy(block.values.take_along_dim(indices[..., None], 1)).astype(np.float64)
        return np.where((positions < row_counts[:, None])[..., None], values, np.nan)


def _choose_indices(row_count: int | np.ndarray, sample_size: int) -> np.ndarray:
    """Return `sample_size` evenly spread indices below `row_count`, or the first indices if that is no larger."""
    spread_indices = (_SAMPLE_POSITIONS[:sample_size] * row_count).astype(np.intp)
    return np.where(sample_size >= row_count, np.arange(sample_size), spread_indices)


class DistinctRows(NamedTuple):
    """Estimates for the distinct rows of each data set. Both have shape (S,)."""

    row_count: np.ndarray
    variance: np.ndarray  # of a cluster with the same distance between neighbouring rows; NaN if all rows are equal


class ProfileSample:
    """A sample `values` (S, M, D) of the `row_count` rows of each data set, one number or (S,). Padding is NaN."""

    def __init__(self, values: np.ndarray, row_count: int | np.ndarray) -> None:
        self.values, self.row_counts = values, np.broadcast_to(row_count, len(values))
        self.row_count = int(np.max(row_count))  # of the longest data set

    @functools.cached_property
    def distinct_rows(self) -> DistinctRows:
        return DistinctRows(*np.array([*map(self._estimate_distinct_rows, self.values, self.row_counts)]).T)

    def _estimate_distinct_rows(
        self, values: np.ndarray, row_count: int, neighbor_fraction: float = 1 / 16
    ) -> tuple[float, float]:
        """Return the fields of `DistinctRows` for the sample `values` (M, D) of one data set.

        A row's neighbourhood is the nearest `neighbor_fraction` of the distinct rows.
        """
        values = values[~np.isnan(values).all(-1)]
        distinct, first_indices, multiplicities = np.unique(np.nan_to_num(values), True, return_counts=True, axis=0)
        # Good–Turing estimate: the rows that occur once in the sample predict the number of unsampled ones.
        distinct_count = len(distinct) + (multiplicities == 1).sum() * max(row_count / self.values.shape[1] - 1, 0)
        if len(distinct) < 2:
            return distinct_count, np.nan
        subsample = torch.from_numpy(distinct[first_indices.argsort()[:: 1 + len(distinct) // 128]])
        distances = torch.cdist(subsample, subsample, compute_mode="donot_use_mm_for_euclid_dist")
        radius = distances.kthvalue(2 + int(neighbor_fraction * len(subsample)), -1).values.median().item()
        return distinct_count, radius**2 / (2 * values.shape[-1])
