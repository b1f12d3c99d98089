"""The fused CUDA kernel, which launches `tiles`. With tensor parameters, it never synchronizes with the device."""

from typing import Any

import torch
import triton
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.kernels.contract import Score, use_contiguous_buffers
from pyroem.kernels.triton import tiles
from pyroem.utils.arrays import upload_fields

# The side of a tensor core fragment: a warp handles 16 components, and a product needs at least 16 columns.
_FRAGMENT_SIZE = 16
# With twice _MIN_BLOCK_N rows in a tile that uses products, ptxas spills registers on sm_80 and sm_90.
_MAX_BLOCK_K, _MAX_BLOCK_D, _MIN_BLOCK_N = 128, 32, 32
# Without products, a tile with few components has more rows, so that each thread has 16 pairs between reductions.
_PAIRS_PER_TILE, _MAX_BLOCK_N = 2048, 256
_MAX_PROGRAM_COUNT = 1024  # several per multiprocessor; a constant, so that the order of additions is deterministic
_MAX_PARTIAL_SUM_COUNT = 2**24  # 128 MiB, which allows one program per multiprocessor at K·D = 100,000
_MAX_NORMALIZER_ROW_COUNT = 2**22  # 32 MiB of float32 normalizers


class TritonKernel:
    """Computes in the rows' dtype, and accumulates in float64."""

    def __init__(self, parameters: Parameters[Any], device: torch.device) -> None:
        self.parameters = upload_fields(parameters, device)

    def compute_statistics(self, rows: Rows) -> Statistics[Tensor]:
        with torch.cuda.device_of(rows.values):
            arguments = _prepare_mixture_arguments(rows, self.parameters)
            block_size = row_count = rows.values.shape[1]
            if arguments["K"] > arguments["BLOCK_K"]:
                block_size = max(_MAX_BLOCK_N, _MAX_NORMALIZER_ROW_COUNT // len(arguments["means"]))
            blocks = (rows.take(slice(start, start + block_size)) for start in range(0, row_count, block_size))
            return sum(_compute_block_statistics(block, arguments) for block in blocks)  # type: ignore[return-value]

    def score_rows(self, rows: Rows, out: dict[Score, Tensor]) -> None:
        with use_contiguous_buffers(out) as buffers, torch.cuda.device_of(rows.values):
            _launch_scoring(_prepare_mixture_arguments(rows, self.parameters) | _build_row_arguments(rows), buffers)


def _prepare_mixture_arguments(rows: Rows, parameters: Parameters[Tensor]) -> dict[str, Any]:
    """Launch `tiles.prepare_mixtures`, and return the arguments that describe the mixtures to the other kernels."""
    weights, means, variances = (parameter.contiguous() for parameter in parameters)
    means = means.to(rows.dtype)
    batch_size, component_count, dims = means.shape
    use_products = dims >= _FRAGMENT_SIZE and rows.dtype == torch.float32 and not rows.missing
    block_k = min(max(triton.next_power_of_2(component_count), _FRAGMENT_SIZE if use_products else 1), _MAX_BLOCK_K)
    block_d = min(triton.next_power_of_2(dims), _MAX_BLOCK_D)
    block_n = _MIN_BLOCK_N if use_products else min(max(_PAIRS_PER_TILE // block_k, _MIN_BLOCK_N), _MAX_BLOCK_N)
    k_block_count, d_block_count = triton.cdiv(component_count, block_k), triton.cdiv(dims, block_d)
    mean_terms_shape = (batch_size, k_block_count, d_block_count, 3, block_k, block_d) if use_products else 1
    arguments = {
        "means": means,
        "base_logits": weights.new_empty(batch_size),
        "constants": means.new_empty(batch_size, k_block_count, tiles.NORMS.value + 2 * d_block_count, block_k),
        "mean_terms": means.new_empty(mean_terms_shape, dtype=torch.float16),
        "grids": means.new_empty(batch_size, dims + 1) if use_products else None,
        "K": component_count,
        "D": dims,
        "BLOCK_K": block_k,
        "BLOCK_D": block_d,
        "num_warps": max(block_k // _FRAGMENT_SIZE, 2 if use_products and block_k == _FRAGMENT_SIZE else 4),
        "num_stages": 1,  # Software pipelining would need more registers.
        "enable_fp_fusion": True,  # The default depends on Triton's version.
        "maxnreg": 255,  # Without this, ptxas spills a few registers to increase occupancy.
    }
    tiles.prepare_mixtures[(batch_size,)](weights=weights, variances=variances, **arguments)
    return arguments | {"BLOCK_N": block_n}


def _build_row_arguments(rows: Rows) -> dict[str, Any]:
    values = rows.values if rows.values[0].is_contiguous() else rows.values.contiguous()
    return {
        "values": values,
        "labels": None if rows.labels is None else rows.labels.contiguous(),
        "dataset_index": None if rows.dataset_index is None else rows.dataset_index.contiguous(),
        "N": values.shape[1],
        "value_set_count": len(values),
        "label_set_count": 1 if rows.labels is None else len(rows.labels),
        "value_stride": values.stride(0),
        "HAS_MISSING": rows.missing,
    }


def _launch_scoring(arguments: dict[str, Any], out: dict[Any, Tensor]) -> None:
    outputs = dict.fromkeys(("normalizers", "log_prob", "component", "responsibilities")) | out
    if program_count := len(arguments["means"]) * triton.cdiv(arguments["N"], arguments["BLOCK_N"]):
        tiles.compute_scores[(program_count,)](**arguments, **outputs)


def _compute_block_statistics(rows: Rows, mixture_arguments: dict[str, Any]) -> Statistics[Tensor]:
    arguments = mixture_arguments | _build_row_arguments(rows)
    batch_size, component_count, dims = arguments["means"].shape
    row_count, column_count = arguments["N"], dims + tiles.EXTRA_COLUMN_COUNT.value
    k_block_count = triton.cdiv(component_count, arguments["BLOCK_K"])
    normalizers = None
    if k_block_count > 1:
        normalizers = arguments["means"].new_empty(batch_size, row_count, 2)
        _launch_scoring(arguments, {"normalizers": normalizers})
    max_chunk_count = min(
        triton.cdiv(row_count, arguments["BLOCK_N"]),
        _MAX_PROGRAM_COUNT // (batch_size * k_block_count),
        _MAX_PARTIAL_SUM_COUNT // (batch_size * component_count * column_count),
    )
    chunk_count = max(1, max_chunk_count)
    partial_sums = arguments["base_logits"].new_zeros(batch_size, chunk_count, component_count, column_count)
    tiles.accumulate_statistics[(batch_size * chunk_count * k_block_count,)](
        **arguments,
        row_weights=None if rows.weights is None else rows.weights.to(rows.dtype).contiguous(),
        weight_set_count=1 if rows.weights is None else len(rows.weights),
        normalizers=normalizers,
        partial_sums=partial_sums,
        chunk_count=chunk_count,
    )
    offsets, component_sums, mixture_sums = partial_sums.sum(1).split((dims, 2, 2), -1)
    counts, squares = component_sums.unbind(-1)
    log_likelihood, entropy = mixture_sums.sum(1).unbind(-1)
    return Statistics(log_likelihood, entropy, counts, offsets, squares)
