"""Subsamples of large data, which preserve the total weight, and operations on in-memory rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.data.passes import Data, run_on_all_ranks
from pyroem.data.source import InMemorySource, concatenate_blocks
from pyroem.kernels import SparseKernelFactory
from pyroem.utils.arrays import search_cumulative_weights, to_numpy, to_torch

MAX_UNSAMPLED_RATIO = 1.5  # up to this ratio of row count to sample size, sampling saves too little to be used


@run_on_all_ranks
def draw_subsample(data: Data, sample_size: int, rng: np.random.Generator) -> Data:
    """Return `sample_size` rows in memory, or all rows if there are at most `MAX_UNSAMPLED_RATIO` times as many.

    One row is drawn from each of `sample_size` equal strata of the cumulative weight. So sorted data are covered
    uniformly, and arrays, streams and shards of the same rows give the same sample.
    """
    source, summary = data.source, data.summary
    if data.row_count <= MAX_UNSAMPLED_RATIO * sample_size:
        local_blocks = [block._replace(weights=block.get_informative_weights()) for block in source.iterate_blocks()]
        return data.replace_rows(concatenate_blocks(source.gather_blocks(local_blocks), source.device))
    # Weights of the user's rows are summed in chunks below, since there may be too many for a float64 copy.
    if (isinstance(source, InMemorySource) and not source.missing) or (
        source.is_one_block() and not summary.is_weighted
    ):
        indices = draw_stratified_indices(data.block, summary.total_weight, sample_size, rng)
        return data.replace_rows(take_equal_weight_rows(data.block, summary.total_weight, indices))

    # Positions are relative to the start of the current block. Slots that other ranks fill stay zero.
    positions = _draw_stratified_positions(summary.total_weight, sample_size, rng) - summary.preceding_weight[:, None]
    values = torch.zeros(*positions.shape, data.dims, dtype=source.dtype, device=source.device)
    labels_plus_one = values.new_zeros(positions.shape, dtype=torch.int64)
    hit_counts = np.zeros(positions.shape)
    for block in source.iterate_chunks() if summary.is_weighted else source.iterate_blocks():
        row_count, weights = block.values.shape[1], None
        if summary.is_weighted:
            weights = get_row_weights(block._replace(weights=block.get_informative_weights()), len(positions))
        block_weight = row_count if weights is None else weights.cumsum(-1)[:, -1:]
        is_in_block = (positions >= 0) & (positions < block_weight)
        if len(hit_slots := np.flatnonzero(is_in_block.any(0))):
            slots = np.s_[:, hit_slots[0] : hit_slots[-1] + 1]
            indices = find_rows_at_positions(row_count, weights, positions[slots] * is_in_block[slots])
            sample = gather_rows(block._replace(weights=None), indices)
            mask = to_torch(is_in_block[slots], source.device)
            values[slots] = sample.values.where(mask.unsqueeze(-1), values[slots])
            if sample.labels is not None:
                labels_plus_one[slots] += (sample.labels + 1) * mask
        hit_counts = hit_counts + is_in_block
        positions = positions - block_weight

    def sum_over_ranks(local_tensor: Tensor) -> Tensor:
        return to_torch(source.all_reduce_sum(to_numpy(local_tensor)), source.device)

    stratum_weight = summary.total_weight[:, None] / sample_size
    sample_weights = to_torch(source.all_reduce_sum(hit_counts) * stratum_weight).to(values)
    values = sum_over_ranks(values)
    labels = sum_over_ranks(labels_plus_one) - 1 if summary.has_labels else None
    return data.replace_rows(Rows(values, sample_weights, labels, source.missing))


def add_low_likelihood_rows(data: Data, subsample: Data, parameters: Parameters, row_count: int) -> Data:
    """Return `subsample` with the `row_count` rows of `data` that have the lowest likelihood under `parameters`.

    They keep their weights, and replace the sampled rows below the same likelihood threshold. So a cluster that is
    too rare for `subsample` is included in full, and the result still estimates the same objective.
    """
    tail_log_prob, tail = find_low_likelihood_rows(data, parameters, row_count)
    # `tail` may hold only some of the rows that tie with the threshold, so `subsample` represents those.
    threshold = tail_log_prob.amax(-1, keepdim=True)
    tail = _scale_weights(tail, tail_log_prob < threshold)
    sample = subsample.block
    (sample_log_prob,) = subsample.score_rows(sample._replace(labels=None), parameters, "log_prob")
    sample = _scale_weights(sample, sample_log_prob >= threshold)
    remaining_weight = to_torch(data.total_weight[:, None], data.source.device) - _sum_weights(tail)
    sample = _scale_weights(sample, (remaining_weight / _sum_weights(sample)).nan_to_num(0, 0, 0).clamp_min(0))
    return data.replace_rows(concatenate_blocks([sample, tail], data.source.device))


@run_on_all_ranks
def find_low_likelihood_rows(data: Data, parameters: Parameters, row_count: int) -> tuple[Tensor, Rows]:
    """Return the lowest values (S, row_count) of log p(x) among the rows with nonzero weight, and those rows."""

    def compute_log_prob(block: Rows) -> Tensor:
        (log_prob,) = data.score_rows(block._replace(labels=None), parameters, "log_prob")
        return log_prob if block.weights is None else log_prob.masked_fill_(block.weights == 0, torch.inf)

    def select_lowest(log_prob: Tensor, block: Rows) -> tuple[Tensor, Rows]:
        lowest = log_prob.topk(min(row_count, log_prob.shape[1]), largest=False, sorted=False)
        return lowest.values, gather_rows(block, lowest.indices)

    device, is_indexed, row_offset = data.source.device, data.source.is_one_block(), 0
    local_lowest: list[tuple[Tensor, Rows]] = []  # empty, or one entry
    for chunk in data.source.iterate_chunks():
        chunk = chunk._replace(weights=chunk.get_informative_weights())
        log_prob = compute_log_prob(chunk)
        if is_indexed:  # indices stand in for the rows, which may be wide, until the end
            indices = torch.arange(row_offset, row_offset := row_offset + log_prob.shape[1], device=device)
            chunk = Rows(indices.view(1, -1, 1))
        log_probs, blocks = zip(*local_lowest, select_lowest(log_prob, chunk), strict=True)
        local_lowest = [select_lowest(torch.cat(log_probs, 1), concatenate_blocks(list(blocks), device))]
    if is_indexed:
        ((log_prob, index_block),) = local_lowest
        rows = gather_rows(data.block, index_block.values[..., 0])
        return log_prob, rows._replace(weights=rows.get_informative_weights())
    # Only the rows are gathered from the ranks, so they are scored again.
    candidates = concatenate_blocks(data.source.gather_blocks([block for _, block in local_lowest]), device)
    return select_lowest(compute_log_prob(candidates), candidates)


def mask_rows(data: Data, is_masked: np.ndarray) -> Data:
    """Zero the weights of the in-memory rows where `is_masked` (S, N) is set, and rescale to the same total weight.

    Masked rows are also overwritten with an unmasked row, so that outliers cause no loss of precision. The sparse
    kernel skips this: it loses no precision, and its data may be too large to copy.
    """
    if not is_masked.any():
        return data
    block = data.block._replace(weights=None)
    if not isinstance(data.kernel, SparseKernelFactory):
        first_unmasked_index = is_masked.argmin(-1)[:, None]
        block = gather_rows(block, np.where(is_masked, first_unmasked_index, np.arange(is_masked.shape[1])))
    weights = get_row_weights(data.block, len(is_masked)) * ~is_masked
    weights *= data.total_weight[:, None] / weights.sum(-1, keepdims=True)
    return data.replace_rows(block._replace(weights=to_torch(weights).to(block.values)))


class Assignment(NamedTuple):
    """The log-density and the most probable component of each in-memory row. Both have shape (B, N)."""

    log_prob: np.ndarray
    component: np.ndarray


def assign_rows(data: Data, parameters: Parameters) -> Assignment:
    """Score `data.block` under `parameters`."""
    return Assignment(*map(to_numpy, data.score_rows(data.block, parameters, "log_prob", "component")))


def get_row_weights(block: Rows, dataset_count: int) -> np.ndarray:
    """Return the weights (S, N) of `block` as a new array, with 1 as the default."""
    ones = np.ones((dataset_count, block.values.shape[1]))
    return ones if block.weights is None else ones * to_numpy(block.weights)


def find_rows_at_positions(row_count: int, weights: np.ndarray | None, positions: np.ndarray) -> np.ndarray:
    """Return the row index at each of `positions` (S, M) in the cumulative sum of `weights`, which default to 1."""
    if weights is None:
        return np.minimum(positions, row_count - 1).astype(np.intp)
    return search_cumulative_weights(weights, positions)


def draw_stratified_indices(
    block: Rows, total_weight: np.ndarray, sample_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return row indices (S, sample_size) into `block`, stratified as in `draw_subsample`."""
    weights = None if block.weights is None else get_row_weights(block, len(total_weight))
    positions = _draw_stratified_positions(total_weight, sample_size, rng)
    return find_rows_at_positions(block.values.shape[1], weights, positions)


def gather_rows(block: Rows, indices: np.ndarray | Tensor) -> Rows:
    """Return the rows at `indices` (S, M) of each data set in `block`."""
    row_indices = to_torch(indices, block.values.device)

    def gather_field(field: Tensor) -> Tensor:
        if len(field) == 1:
            return field[0].index_select(0, row_indices.flatten()).view(row_indices.shape + field.shape[2:])
        return field[torch.arange(len(row_indices), device=row_indices.device).unsqueeze(-1), row_indices]

    return block.map(gather_field)


def take_equal_weight_rows(block: Rows, total_weight: np.ndarray, indices: np.ndarray) -> Rows:
    """Return the rows at `indices` (S, M), each with weight `total_weight` / M."""
    sample, sample_size = gather_rows(block._replace(weights=None), indices), indices.shape[1]
    weights = (total_weight[:, None] / sample_size).repeat(sample_size, 1)
    return sample._replace(weights=to_torch(weights).to(sample.values))


def impute_column_means(block: Rows) -> Rows:
    """Replace each NaN by its column's unweighted mean, which suffices for initialisation. Drops weights and labels."""
    if not block.missing:
        return Rows(block.values)
    return Rows(torch.where(block.values.isnan(), block.values.nanmean(1, keepdim=True).nan_to_num(0), block.values))


def _draw_stratified_positions(total_weight: np.ndarray, sample_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a uniform position (S, sample_size) in each of `sample_size` equal strata of [0, total_weight)."""
    return (np.arange(sample_size) + rng.random(sample_size)) * (total_weight[:, None] / sample_size)


def _scale_weights(block: Rows, factors: Tensor) -> Rows:
    return block._replace(weights=(factors if block.weights is None else block.weights * factors).to(block.dtype))


def _sum_weights(block: Rows) -> Tensor:
    assert block.weights is not None
    return block.weights.sum(-1, keepdim=True, dtype=torch.float64)
