"""Densities in PyTorch operations, without the kernels: for per-row parameters, higher derivatives and tracing."""

import math
from typing import Any

import torch
from torch import Tensor

from pyroem.core.e_step import compute_log_normal
from pyroem.kernels.torch import MAX_DIRECT_ELEMENT_COUNT, are_products_accurate
from pyroem.utils.arrays import get_compute_device
from pyroem.utils.private import is_traced

# Below this squared Mahalanobis distance per dimension of a mean from the centre, the error of float32 matrix products
# is under 2e-6·D nats.
_MAX_FLOAT32_SQUARED_MAHALANOBIS = 16


def compute_log_joint(
    value: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor, missing: bool = False
) -> Tensor:
    """Return log w + log N(value | μ, σ²), shape (K, *sample, *batch). The batch shapes of the arguments broadcast.

    The component dimension is first because torch reduces slowly along a short last dimension.
    """
    log_weights, means, variances = _align_parameters(value, log_weights, means, variances)
    if not missing:
        squared_distances = compute_squared_distances(value, means, variances)
        return compute_log_normal(squared_distances, variances, value.shape[-1]) + log_weights
    squared_distances = torch.where(value.isnan(), 0, value.nan_to_num(0) - means).square().sum(-1)
    observed_counts = (~value.isnan()).sum(-1).to(value)
    return compute_log_normal(squared_distances, variances, observed_counts) + log_weights


def compute_log_prob(
    value: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor, missing: bool = False
) -> Tensor:
    """Return `compute_log_joint(...).logsumexp(0)`, with a custom backward pass that halves the work."""
    if missing or is_traced(value, log_weights, means, variances):
        return compute_log_joint(value, log_weights, means, variances, missing).logsumexp(0)
    log_weights, means, variances = _align_parameters(value, log_weights, means, variances)
    return _LogProb.apply(compute_squared_distances(value, means, variances), log_weights, variances, value.shape[-1])


def compute_kl_bound(mean: Tensor, variance: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """Return −log Σₖ w·exp(−KL(q ‖ component k)), for the normal q with `mean` and `variance` (*batch, D)."""
    log_joint = compute_log_joint(mean, log_weights, means, variances)
    # E log p(z, k) under q, and the entropy of q.
    expected_log_joint = log_joint - variance.sum(-1) / (2 * move_components_first(variances, log_joint.dim() - 1))
    entropy = (2 * math.pi * math.e * variance).log().sum(-1) / 2
    return -expected_log_joint.logsumexp(0) - entropy


def _align_parameters(
    value: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Cast the parameters to the dtype of `value`, and reshape them to (K, ...) so that they broadcast with it."""
    batch_ndim = max(value.dim() - 1, log_weights.dim() - 1, means.dim() - 2, variances.dim() - 1)
    return (
        move_components_first(log_weights.to(value.dtype), batch_ndim),
        move_components_first(means.to(value.dtype), batch_ndim, event_ndim=1),
        move_components_first(variances.to(value.dtype), batch_ndim),
    )


class _LogProb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, squared_distances: Tensor, log_weights: Tensor, variances: Tensor, dims: int) -> Tensor:
        log_joint = (compute_log_normal(squared_distances, variances, dims) + log_weights).contiguous()
        responsibilities = log_joint.softmax(0)
        ctx.dims = dims
        ctx.save_for_backward(squared_distances, log_weights, variances, responsibilities)
        max_log_joint = log_joint.amax(0)
        return (max_log_joint - responsibilities.amax(0).log()).where(max_log_joint > -math.inf, max_log_joint)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        squared_distances, log_weights, variances, responsibilities = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the graph of the responsibilities
            responsibilities = (compute_log_normal(squared_distances, variances, ctx.dims) + log_weights).softmax(0)
        grad_log_weights = responsibilities * grad_output
        distance_coefficients = -0.5 / variances
        grad_distances = grad_log_weights * distance_coefficients
        grad_variances = None
        if ctx.needs_input_grad[2]:
            distance_sums = (grad_distances * squared_distances).sum_to_size(variances.shape)
            counts = grad_log_weights.sum_to_size(variances.shape)
            grad_variances = torch.add(2 * distance_sums, counts, alpha=ctx.dims) * distance_coefficients
        return grad_distances, grad_log_weights, grad_variances, None


class _SquaredNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(vectors)
        return torch.linalg.vector_norm(vectors, dim=-1).square_()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * grad_output).unsqueeze(-1)


def move_components_first(parameter: Tensor, batch_ndim: int, event_ndim: int = 0) -> Tensor:
    """Reshape `parameter` (*batch, K, *event) to (K, *batch, *event), padded to `batch_ndim` batch dimensions."""
    return parameter[(None,) * (batch_ndim + 1 + event_ndim - parameter.dim())].movedim(batch_ndim, 0)


def compute_squared_distances(value: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """Return ‖value − means‖², with broadcasting. Uses a matrix product for many pairs, if that is accurate."""
    if is_traced(value, means, variances) or get_compute_device(value.device) != value.device:
        return (value - means).square().sum(-1)
    dtype, dims = torch.promote_types(value.dtype, means.dtype), value.shape[-1]
    difference_count = math.prod(torch.broadcast_shapes(value.shape, means.shape))
    if difference_count > max(value.numel(), means.numel(), MAX_DIRECT_ELEMENT_COUNT):
        center = means.detach().flatten(0, -2).mean(0)
        max_squared_offset = (means.detach() - center).double().square().sum(-1).max()
        max_squared_mahalanobis = (max_squared_offset / variances.detach().min()).item()
        if are_products_accurate(max_squared_mahalanobis, dims, dtype):
            is_float32_accurate = (
                value.is_cpu
                and torch.get_float32_matmul_precision() == "highest"
                and max_squared_mahalanobis < _MAX_FLOAT32_SQUARED_MAHALANOBIS * dims
                and not torch.is_autocast_enabled("cpu")
            )
            center = center.to(torch.promote_types(dtype, torch.float32) if is_float32_accurate else torch.float64)
            centered_value, centered_means = value - center, means - center
            cross_terms = torch.einsum("...d,...d->...", -2 * centered_means, centered_value)
            return (cross_terms + centered_means.square().sum(-1) + _SquaredNorm.apply(centered_value)).to(dtype)
    return _SquaredNorm.apply(means - value)
