"""How many distinct rows each component is fitted to."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.data import Data
from pyroem.data.hashing import hash_rows
from pyroem.utils.arrays import to_torch, zero_nonfinite
from pyroem.utils.batches import take

# Tuned on tests/real_data.py, so that each check passes in 19 of 20 seeds or more.
MIN_ROW_COUNT = 5  # a narrow component on fewer distinct rows has collapsed, wherever it lies
SIGNIFICANT_ROW_COUNT = 2 * MIN_ROW_COUNT  # fewer rows than this can be close together by chance
LIGHT_WEIGHT = 0.1  # equal rows with more weight than this are a point mass, however heavy the other rows are
_NEGLIGIBLE_SHARE = 0.01  # of one row, for an empty component; of the total weight, for a small group
_MAX_POINT_MASS_ROWS = 1.2  # the effective number of distinct rows when nine in ten are equal
# For each suspect component. A collision makes two rows look equal, and at the maximum, 5% of sets of 20 have one.
_MIN_BUCKET_COUNT, _MAX_BUCKET_COUNT = 2**8, 2**12
_MAX_TOTAL_BUCKET_COUNT = 2**21  # which keeps them to the memory limit


class DistinctRowCounts(NamedTuple):
    """Both fields have shape (B, K)."""

    counts: np.ndarray  # Kish's effective number of distinct rows
    is_point_mass: np.ndarray  # whether most of the rows are one value that has a real share of the data


def to_row_counts(data: Data, counts: np.ndarray) -> np.ndarray:
    """The E-step's `counts` (B, K) in rows, also where the row weights were normalised."""
    return counts / np.minimum(data.total_weight / data.row_counts, 1)[:, None]


def is_empty(data: Data, counts: np.ndarray) -> np.ndarray:
    """(B, K) whether each component has a negligible responsibility for every row."""
    return to_row_counts(data, counts) < _NEGLIGIBLE_SHARE


def has_enough_rows(row_counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Whether components with these distinct `row_counts` and mixture `weights` are more than a few outliers."""
    return row_counts.round() >= np.where(weights >= _NEGLIGIBLE_SHARE, MIN_ROW_COUNT, SIGNIFICANT_ROW_COUNT)


def count_distinct_rows(
    data: Data,
    parameters: Parameters,
    counts: np.ndarray,
    is_suspect: np.ndarray,
    is_at_floor: np.ndarray,
    quantization: np.ndarray,
) -> DistinctRowCounts:
    """One pass counts the rows of the components where `is_suspect` (B, K). Other rows are assumed to be distinct.

    `quantization` (B, K) is the variance of the rounding of each component's rows in their finest column.
    """
    row_counts = to_row_counts(data, counts)
    if not is_suspect.any() or (data.source.get_max_duplicate_weight() == 1 and not data.summary.is_weighted):
        return DistinctRowCounts(row_counts, np.zeros_like(is_suspect))
    multiplicity = np.zeros_like(counts)
    multiplicity[is_suspect] = _compute_multiplicity(data, parameters, is_suspect)
    # A component at its floor that is the likeliest of no row duplicates a heavier one.
    is_duplicate = is_at_floor & is_suspect & (multiplicity == 0)
    distinct = np.where(is_duplicate, 1, np.minimum(row_counts, counts / multiplicity))

    is_point_mass = to_row_counts(data, multiplicity) >= SIGNIFICANT_ROW_COUNT
    is_point_mass &= multiplicity >= _NEGLIGIBLE_SHARE * data.total_weight[:, None]
    if is_point_mass.any():
        # It must outweigh MIN_ROW_COUNT average values. On a grid every value is heavy, and its neighbours decide.
        value_count = data.gather_per_mixture(data.summary.profile.distinct_rows.row_count)
        min_weight = data.total_weight * np.minimum(MIN_ROW_COUNT / value_count, LIGHT_WEIGHT)
        is_point_mass &= (multiplicity >= min_weight[:, None]) | (quantization > 0)
    # Rounding explains the repeats of a component that covers several cells, unless cells far outnumber its rows.
    cell_count = (np.pi / 3 * parameters.variances / quantization) ** (data.dims / 2)
    is_rounded = (distinct > _MAX_POINT_MASS_ROWS) & (cell_count < SIGNIFICANT_ROW_COUNT * row_counts)
    return DistinctRowCounts(np.where(is_rounded, row_counts, distinct), is_point_mass & ~is_rounded)


def _compute_multiplicity(data: Data, parameters: Parameters, is_suspect: np.ndarray) -> np.ndarray:
    """For each suspect component, the weight of a typical row together with its duplicates.

    Rows are hashed into buckets, because bucket weights add across blocks and processes.
    """
    index = np.flatnonzero(is_suspect.any(-1))
    slots = np.where(is_suspect, is_suspect.cumsum().reshape(is_suspect.shape) - 1, -1)[index]
    weights = data.select_mixtures(index).sum_over_chunks(_fill_buckets, 4 * len(index), take(parameters, index), slots)
    return zero_nonfinite(np.square(weights).sum(-1) / weights.sum(-1))


def _fill_buckets(data: Data, rows: Rows, parameters: Parameters, slots: np.ndarray) -> Tensor:
    """(suspects, buckets) the weight of each suspect's rows by their hash. `slots` (B, K) numbers the suspects."""
    slot = to_torch(slots, rows.values.device).gather(1, data.score_rows(rows, parameters, "component")[0])
    mixture, row = (slot >= 0).nonzero().T
    rows = data.attach_dataset_index(rows).gather_per_mixture()
    hashes, weights = hash_rows(rows.values.expand(len(slots), -1, -1)[mixture, row]), rows.get_informative_weights()
    suspect_count = int(slots.max()) + 1
    bucket_count = min(max(_MAX_TOTAL_BUCKET_COUNT // suspect_count, _MIN_BUCKET_COUNT), _MAX_BUCKET_COUNT)
    buckets = slot.new_zeros(suspect_count, bucket_count, dtype=torch.float64)
    terms = buckets.new_ones(len(row)) if weights is None else weights.expand_as(slot)[mixture, row].double()
    buckets.view(-1).index_add_(0, slot[mixture, row] * bucket_count + (hashes >> 48) % bucket_count, terms)
    return buckets
