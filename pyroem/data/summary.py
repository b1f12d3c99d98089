"""The first pass over the data, which validates every value and computes the `DataSummary`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Rows
from pyroem.core.constraints import compute_rounding_floor
from pyroem.data.compaction import drop_weightless_rows
from pyroem.data.profile import ProfileSample, ProfileSampler
from pyroem.data.quantization import ColumnSteps, estimate_quantization
from pyroem.data.source import InMemorySource, Source
from pyroem.utils.arrays import to_numpy

# Weights are counts, so a few weighted rows may take more components than there are rows. The surplus is always empty.
_MAX_SURPLUS_COMPONENTS = 1000


class DataSummary(NamedTuple):
    """Properties of S data sets, over all ranks."""

    row_count: int  # in each data set, with any padding
    total_weight: np.ndarray  # (S,) the sum of the row weights
    variance_floor: np.ndarray  # (S,) the variance of the floating-point rounding error of a typical row
    quantization_step: np.ndarray  # (S,) the step of the grid that all values lie on, or 0
    preceding_weight: np.ndarray  # (S,) the total weight on lower ranks
    is_weighted: bool  # whether a row's weight can differ from 1
    has_labels: bool
    profile: ProfileSample
    column_steps: ColumnSteps | None = None  # None if `quantization_step` is the step of every value
    row_counts: np.ndarray | None = None  # (S,) the rows of nonzero weight, or None if that is `row_count` in each

    def take(self, indices: np.ndarray) -> "DataSummary":
        """Return the summary of the data sets at `indices`."""
        return self._replace(
            total_weight=self.total_weight[indices],
            variance_floor=self.variance_floor[indices],
            quantization_step=self.quantization_step[indices],
            preceding_weight=self.preceding_weight[indices],
            profile=ProfileSample(self.profile.values[indices], self.profile.row_counts[indices]),
            row_counts=None if self.row_counts is None else self.row_counts[indices],
            column_steps=self.column_steps and self.column_steps.take(indices),
        )


class _LocalSummary(NamedTuple):
    """The contribution of one rank to a `DataSummary`."""

    row_count: int
    sums: np.ndarray  # (5, S) for weights u: Σ u, the counts of u ≠ 0 and u ∉ {0, 1}, Σ u and Σ u·log ‖x‖ over x ≠ 0
    is_column_observed: np.ndarray  # (S, D)
    max_magnitude: float
    is_weighted: bool
    has_labels: bool
    profile_values: np.ndarray  # (S, M, D)


def validate_and_summarize(source: Source, component_count: int) -> tuple[Source, DataSummary]:
    """Return `source` without its rows of weight zero, and its summary. Dropping rows and rounding each add a pass.

    Raises ValueError if `component_count` components cannot be fitted to it.
    """
    if source.is_one_shot:
        raise ValueError(
            "x is a one-shot iterator, such as a generator, but several passes are required. Pass a re-iterable "
            "object, such as a list or DataLoader, or fit with optimizer=pyroem.OnlineEM()."
        )
    local_summaries = source.gather_results(lambda: _summarize_local_rows(source, component_count))
    row_count = sum(local.row_count for local in local_summaries)
    if row_count == 0:
        raise ValueError("x has no rows")
    sums_by_rank = np.array([local.sums for local in local_summaries])
    total_weight, weighted_row_count, non_unit_count, nonzero_row_weight, log_norm_sum = sums_by_rank.sum(0)
    is_column_observed = np.array([local.is_column_observed for local in local_summaries]).any(0)
    if not is_column_observed.all() and total_weight.all():
        dataset_index, column_index = np.argwhere(~is_column_observed)[0]
        location = _format_column(source, column_index) + _format_dataset(source, dataset_index)
        raise ValueError(f"x has no observed value in {location}")
    if not total_weight.all():
        message = "sample_weight is zero for every row" + (" with an observed value" if source.missing else "")
        raise ValueError(message + _format_dataset(source, int(total_weight.argmin())))
    effective_row_count = total_weight.clip(weighted_row_count, weighted_row_count + _MAX_SURPLUS_COMPONENTS)
    if effective_row_count.min() < component_count:
        location = _format_dataset(source, int(effective_row_count.argmin()))
        min_row_count = int(weighted_row_count[effective_row_count.argmin()])
        raise ValueError(f"Cannot fit {component_count} components to {min_row_count} rows{location}")

    row_counts = weighted_row_count.astype(int)
    is_padded = bool(row_counts.min() < row_count)
    # The rows of an `InMemorySource` come from pyroem itself, and may be aligned with other arrays.
    if is_padded and source.unfiltered is None and not isinstance(source, InMemorySource):
        return validate_and_summarize(drop_weightless_rows(source, int(row_counts.max())), component_count)

    finfo = torch.finfo(source.dtype)
    max_magnitude = max(local.max_magnitude for local in local_summaries)
    if 0 < max_magnitude < math.sqrt(finfo.tiny / finfo.eps):
        raise ValueError(
            f"The largest magnitude in x is {max_magnitude:.3g}: too small to square in {source.dtype}. Rescale x."
        )
    # A geometric mean, so that an outlier cannot raise the floor above the variance of a cluster.
    mean_log_norm = log_norm_sum / np.where(nonzero_row_weight, nonzero_row_weight, 1)
    typical_magnitude = np.exp(mean_log_norm) / math.sqrt(source.dims)
    is_weighted = any(local.is_weighted for local in local_summaries)
    if is_padded and source.unfiltered is not None:
        sampler = ProfileSampler(len(row_counts), source.dims)
        profile = ProfileSample(sampler.sample_padded_block(next(source.iterate_blocks()), row_counts), row_counts)
    else:
        values = np.concatenate([local.profile_values for local in local_summaries], 1, dtype=np.float64)
        profile = ProfileSample(values, row_count)
    quantization_step, column_steps = estimate_quantization(source, profile, bool(non_unit_count.any()))
    return source, DataSummary(
        row_count=row_count,
        total_weight=total_weight,
        variance_floor=compute_rounding_floor(typical_magnitude**2, finfo),
        quantization_step=quantization_step,
        preceding_weight=sums_by_rank[: source.rank, 0].sum(0),
        is_weighted=is_weighted,
        has_labels=any(local.has_labels for local in local_summaries),
        profile=profile,
        column_steps=column_steps,
        row_counts=row_counts if is_padded else None,
    )


@np.errstate(all="ignore")
def _summarize_local_rows(source: Source, component_count: int) -> _LocalSummary:
    dataset_count = math.prod(source.batch_shape)
    sums = np.zeros((5, dataset_count))
    is_column_observed = np.full((dataset_count, source.dims), not source.missing)
    row_count, max_magnitude = 0, 0.0
    is_weighted = has_labels = False
    sampler = ProfileSampler(dataset_count, source.dims)
    for chunk in map(_clear_weightless_rows, source.iterate_chunks()):
        max_magnitude = max(max_magnitude, validate_rows(source, chunk, row_count, component_count))
        row_count += chunk.values.shape[1]
        sampler.add_block(chunk)
        weights = chunk.get_informative_weights()
        is_weighted |= weights is not None
        has_labels |= chunk.labels is not None
        norms = torch.linalg.vector_norm(chunk.values.nan_to_num(0) if chunk.missing else chunk.values, dim=-1)
        nonzero_row_weights = norms.sign()
        log_norms = norms.log_().nan_to_num_(neginf=0)
        if weights is None:
            sums[:2] += norms.shape[1]
        else:
            nonzero_row_weights, log_norms = nonzero_row_weights * weights, log_norms * weights
            sums[0] += to_numpy(weights.sum(-1, dtype=torch.float64))
            sums[1:3] += to_numpy(torch.stack([weights, weights * (weights != 1)]).count_nonzero(-1))
            if chunk.missing:
                is_column_observed |= to_numpy((~chunk.values.isnan() & (weights > 0).unsqueeze(-1)).any(1))
        sums[3:] += to_numpy(torch.stack([nonzero_row_weights.sum(-1), log_norms.sum(-1)]))
    return _LocalSummary(row_count, sums, is_column_observed, max_magnitude, is_weighted, has_labels, sampler.values)


def _clear_weightless_rows(block: Rows) -> Rows:
    """Replace the values and labels of the rows of weight zero, which may be any placeholder, by valid ones."""
    if block.weights is None or not (is_weightless := block.weights == 0).any():
        return block
    labels = None if block.labels is None else torch.where(is_weightless, -1, block.labels)
    return block._replace(values=block.values.masked_fill(is_weightless[..., None], 0), labels=labels)


def iterate_validated_chunks(source: Source, component_count: int, elements_per_row: int) -> Iterator[Rows]:
    """Make one pass over rows without weights or labels, and raise ValueError for an invalid value.

    On a GPU the check is deferred to the end of the pass, so that no chunk synchronises with the host. A second pass
    then locates the value.
    """
    row_offset = 0
    extremes: list[Tensor] = []
    for chunk in source.iterate_chunks(elements_per_row):
        if source.device.type == "cpu" or source.is_one_shot:
            validate_rows(source, chunk, row_offset, component_count)
        else:
            extremes += _zero_missing_values(chunk).aminmax()
        row_offset += chunk.values.shape[1]
        yield chunk
    if extremes and not torch.stack(extremes).abs().max() < _compute_magnitude_limit(source.dims, source.dtype):
        _summarize_local_rows(source, component_count)


def validate_rows(source: Source, block: Rows, row_offset: int, component_count: int) -> float:
    """Return the largest |x| in `block`, or raise ValueError for its first invalid value, weight or label.

    `row_offset` is the index in `source` of the first row of `block`.
    """

    def locate_first(is_invalid: Tensor) -> tuple[tuple[int, ...], str]:
        index = tuple(is_invalid.nonzero()[0].tolist())
        column = f", {_format_column(source, index[2])}" if len(index) > 2 else ""
        return index, f"row {row_offset + index[1]}{column}{_format_dataset(source, index[0])}"

    values, limit = _zero_missing_values(block), _compute_magnitude_limit(source.dims, block.dtype)
    min_value, max_value = torch.stack(values.aminmax()).tolist()
    if not -limit < min_value <= max_value < limit:
        index, location = locate_first(~(values.double().abs() < limit))
        value = values[index].item()
        if math.isnan(value):
            raise ValueError(f'x has NaN at {location}. If it marks a missing value, pass missing="marginalize".')
        reason = "" if math.isinf(value) else f": too large to square in {block.dtype}. Rescale x."
        raise ValueError(f"x has {value:.3g} at {location}{reason}")
    if block.weights is not None:
        min_weight, max_weight = torch.stack(block.weights.aminmax()).tolist()
        if not 0 <= min_weight <= max_weight < math.inf:
            index, location = locate_first(~(block.weights.isfinite() & (block.weights >= 0)))
            raise ValueError(
                f"sample_weight must be finite and not negative, but is {block.weights[index]} at {location}"
            )
    if block.labels is not None and (is_invalid := (block.labels < -1) | (block.labels >= component_count)).any():
        index, location = locate_first(is_invalid)
        raise ValueError(
            f"labels must be -1 or a component index below {component_count}, "
            f"but has {block.labels[index]} at {location}"
        )
    return max(-min_value, max_value)


def _zero_missing_values(block: Rows) -> Tensor:
    """Return the values of `block`, with 0 for NaN if missing values are allowed. Infinities are preserved."""
    return block.values.nan_to_num(0, math.inf, -math.inf) if block.missing else block.values


def _compute_magnitude_limit(dims: int, dtype: torch.dtype, safety_factor: float = 64) -> float:
    """Return the bound on |x|, which is `safety_factor` times below the magnitude at which ‖x‖² overflows `dtype`."""
    return math.sqrt(torch.finfo(dtype).max / dims) / safety_factor


def _format_column(source: Source, column_index: int) -> str:
    return f"column {column_index}" + ("" if source.columns is None else f" ({source.columns[column_index]!r})")


def _format_dataset(source: Source, dataset_index: int) -> str:
    """Return a message suffix with the index in the user's batch, or "" if `source` is not batched."""
    if not source.batch_shape:
        return ""
    index = np.unravel_index(dataset_index, source.batch_shape)
    return f" in data set {', '.join(map(str, index if source.batch_indices is None else source.batch_indices[index]))}"
