"""The two differentiable operators that run on the kernels: the E-step's statistics, and log p(x).

Their inputs end with `log_weights` (B, K), `means` (B, K, D) and `variances` (B, K), in float64. Their state tells
the backward pass whether the forward pass used the Numba kernel.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.core.e_step import compute_statistics
from pyroem.kernels import allocate_scores, choose_kernel, is_compiled
from pyroem.kernels.autograd import Operator
from pyroem.kernels.contract import Cotangents, GradientSums
from pyroem.kernels.torch import AsynchronousKernel, TorchKernel
from pyroem.utils.arrays import to_torch

MIN_LOG_WEIGHT = -600  # the compiled kernels take weights in float64, where much smaller ones underflow
# Sums about an old mean give the new variance by a subtraction. Below this ratio, float32 sums lose over 8 bits in it.
_MIN_SCATTER_RATIO = 2**-8
_CHUNK_ELEMENT_COUNT = 2**19  # elements of x − μ per chunk of the reference, sized to fit in the CPU cache


def _create_torch_kernel(log_weights: Tensor, means: Tensor, variances: Tensor) -> TorchKernel:
    kernel_type = TorchKernel if means.is_cpu else AsynchronousKernel
    return kernel_type(Parameters(log_weights.exp(), means, variances), means.device, log_weights)


def _create_numba_kernel(log_weights: Tensor, means: Tensor, variances: Tensor) -> Any:
    kernel_type = importlib.import_module("pyroem.kernels.numba").NumbaKernel
    return kernel_type(Parameters(log_weights.exp(), means, variances), means.device)


def _create_scoring_kernel(x: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor) -> Any:
    kernel_type = choose_kernel(x.device, len(means) * x.shape[1], x.shape[2], means.shape[1])
    if kernel_type is TorchKernel or log_weights.nan_to_num(neginf=0).min() < MIN_LOG_WEIGHT:
        return _create_torch_kernel(log_weights, means, variances)
    return kernel_type(Parameters(log_weights.exp(), means, variances), x.device)


def _make_state(kernel: Any, means: Tensor) -> Tensor:
    return means.new_full(means.shape[:1], not isinstance(kernel, TorchKernel), dtype=torch.bool)


def _compute_gradient_sums(
    rows: Rows, parameters: Sequence[Tensor], state: Tensor, cotangents: Cotangents, needs_rows: bool
) -> GradientSums:
    uses_numba = state.is_cpu and state.all() and not rows.missing
    create_kernel = _create_numba_kernel if uses_numba else _create_torch_kernel
    return create_kernel(*parameters).compute_gradient_sums(rows, cotangents, needs_rows)


def _chain_parameters(sums: GradientSums, variances: Tensor) -> list[Tensor]:
    """The gradients with respect to the log-weights, means and variances."""
    variance_gradient = (sums.squares / variances - sums.offsets.shape[-1] * sums.logits) / (2 * variances)
    return [sums.logits.contiguous(), (-sums.offsets).contiguous(), variance_gradient.contiguous()]


def _run_reference_statistics(x: Tensor, row_weights: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # a loop would fix the number of rows
        return compute_statistics(x, row_weights, *parameters)[:-1]
    min_chunk_size = 16  # amortizes the cost of adding a chunk's statistics to the total
    chunk_size = max(min_chunk_size, _CHUNK_ELEMENT_COUNT // max(parameters[1].numel(), 1))
    chunks = zip(x.split(chunk_size, 1), row_weights.split(chunk_size, 1), strict=True)
    return sum(compute_statistics(*chunk, *parameters) for chunk in chunks)[:-1]  # type: ignore[index]


def _run_statistics(inputs: Sequence[Tensor]) -> list[Tensor]:
    x, row_weights, *parameters = inputs
    rows, means = Rows(x, row_weights), parameters[1]
    statistics = None
    if x.is_cpu and is_compiled(len(means) * x.shape[1], x.shape[2], means.shape[1]):
        kernel = _create_numba_kernel(*parameters)
        statistics = to_torch(kernel.compute_statistics(rows))
    if statistics is None or (rows.dtype == torch.float32 and _has_cancellation(statistics, row_weights)):
        kernel = _create_torch_kernel(*parameters)
        statistics = kernel.compute_statistics(rows)
    sums = [total.clone(memory_format=torch.contiguous_format) for total in statistics[:-1]]
    return [*sums, _make_state(kernel, means)]


def _has_cancellation(statistics: Statistics[Tensor], row_weights: Tensor) -> bool:
    """Whether a component with several rows is so far from them that their variance needs sums in float64."""
    counts, offsets, squares = statistics[2:5]
    has_several_rows = counts > 1.5 * row_weights.mean(-1, keepdim=True)
    return bool((has_several_rows & (offsets.square().sum(-1) > (1 - _MIN_SCATTER_RATIO) * counts * squares)).any())


def _differentiate_statistics(
    inputs: Sequence[Tensor], state: Tensor, cotangents: Sequence[Tensor], needs_rows: bool
) -> list[Tensor]:
    x, row_weights, *parameters = inputs
    sums = _compute_gradient_sums(Rows(x, row_weights), parameters, state, Cotangents(*cotangents), needs_rows)
    return [sums.rows.to(x.dtype), sums.row_weights.to(row_weights.dtype), *_chain_parameters(sums, parameters[2])]


def _run_reference_log_prob(
    missing: bool, x: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor
) -> list[Tensor]:
    kernel = TorchKernel(Parameters(log_weights.exp(), means, variances), x.device, log_weights)
    return [kernel.compute_log_joint(Rows(x, missing=missing)).logsumexp(1).to(x.dtype)]


def _run_log_prob(missing: bool, inputs: Sequence[Tensor]) -> list[Tensor]:
    x, *parameters = inputs
    rows, kernel = Rows(x, missing=missing), _create_scoring_kernel(*inputs)
    scores = allocate_scores(("log_prob",), rows, Parameters(*parameters))
    kernel.score_rows(rows, scores)
    return [scores["log_prob"], _make_state(kernel, parameters[1])]


def _differentiate_log_prob(
    missing: bool, inputs: Sequence[Tensor], state: Tensor, cotangents: Sequence[Tensor], needs_rows: bool
) -> list[Tensor]:
    """Differentiate the log-likelihood of an E-step whose row weights are the cotangents (B, N)."""
    x, *parameters = inputs
    rows, variances = Rows(x, cotangents[0], missing=missing), parameters[2]
    if needs_rows:
        ones = variances.new_ones(len(variances))
        sums = _compute_gradient_sums(rows, parameters, state, Cotangents(ones, 0 * ones), True)
    else:  # the E-step's own sums suffice
        counts, offsets, squares = to_torch(_create_scoring_kernel(*inputs).compute_statistics(rows))[2:5]
        empty = x.new_empty(len(variances), 0, x.shape[2])
        sums = GradientSums(counts, squares, offsets / -variances[..., None], empty, empty)
    return [sums.rows, *_chain_parameters(sums, variances)]


def _create_log_prob_operator(name: str, missing: bool) -> Operator:
    functions = _run_reference_log_prob, _run_log_prob, _differentiate_log_prob
    return Operator(name, *(functools.partial(function, missing) for function in functions))


STATISTICS = Operator("statistics", _run_reference_statistics, _run_statistics, _differentiate_statistics)
"""`(x, row_weights, *parameters)` to the five sums of `Statistics`."""
LOG_PROB = _create_log_prob_operator("log_prob", missing=False)
"""`(x, *parameters)` to log p(x), shape (B, N), for x in float32 or float64."""
MARGINAL_LOG_PROB = _create_log_prob_operator("marginal_log_prob", missing=True)
"""`LOG_PROB` for rows in which NaN marks a missing value."""
