"""`pyroem.e_step`: validates its arguments, and runs the kernels. `core/e_step.py` has the equations."""

import math

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Statistics
from pyroem.core.types import MixtureType
from pyroem.kernels.operators import STATISTICS
from pyroem.utils.arrays import get_compute_device, to_float64
from pyroem.utils.private import is_traced


def e_step(x: Tensor, mixture: MixtureType, sample_weight: Tensor | None = None) -> Statistics[Tensor, MixtureType]:
    """Compute the rows' responsibilities, and sum each component's sufficient statistics.

    It is differentiable to any order in all its arguments. The backward pass recomputes the responsibilities, so
    only the arguments are saved for it.

    Args:
        x: a tensor or array of shape (N,) or (*batch, N, D).
        mixture: a `SphericalMixture`. A background counts as one more component. Its batch shape broadcasts with x's.
        sample_weight: shape (*batch, N), the frequency weight of each row.

    Returns:
        The `Statistics` that `m_step` takes, in float64.

    Raises:
        TypeError, ValueError: if `x` or `sample_weight` has the wrong type or shape, or is not finite.
    """
    x, mixture, sample_weight = prepare_arguments(x, mixture, sample_weight)
    validate_values(x, sample_weight)
    return run_e_step(x, mixture, sample_weight)


def run_e_step(x: Tensor, mixture: MixtureType, sample_weight: Tensor) -> Statistics[Tensor, MixtureType]:
    """`e_step` for the result of `prepare_arguments`. It never synchronizes with a GPU."""
    weights, means, variances = (to_float64(parameter) for parameter in mixture.components)
    is_zero = weights == 0  # masked before the logarithm too, whose derivative would be NaN
    log_weights = weights.masked_fill(is_zero, 1).log().masked_fill(is_zero, -math.inf)
    batch_shape = _broadcast_batch_shapes(x.shape[:-2], sample_weight.shape[:-1], weights.shape[:-1])

    def flatten_batch(tensor: Tensor, event_ndim: int, can_share: bool) -> Tensor:
        event_shape = tensor.shape[-event_ndim:]
        if can_share and math.prod(tensor.shape[:-event_ndim]) == 1:
            return tensor.reshape(1, *event_shape)
        return tensor.expand(*batch_shape, *event_shape).reshape(math.prod(batch_shape), *event_shape)

    rows = flatten_batch(x, 2, True), flatten_batch(sample_weight, 1, True)
    parameters = (
        flatten_batch(log_weights, 1, False),
        flatten_batch(means, 2, False),
        flatten_batch(variances, 1, False),
    )
    sums = [total.reshape(batch_shape + total.shape[1:]) for total in STATISTICS(*rows, *parameters)]
    return Statistics(*sums)._replace(mixture=mixture)


def prepare_arguments(
    x: Tensor, mixture: MixtureType, sample_weight: Tensor | None
) -> tuple[Tensor, MixtureType, Tensor]:
    """Check types and shapes. Returns `x` (*batch, N, D), `mixture` and `sample_weight`, in a common precision."""
    if not isinstance(x, (Tensor, np.ndarray)) or not hasattr(type(mixture), "with_components"):
        raise TypeError(
            "x must be a tensor or an array, and mixture a SphericalMixture such as fit.mixture, "
            f"not {type(x).__name__} and {type(mixture).__name__}"
        )
    means = mixture.means
    x = x if isinstance(x, Tensor) else torch.tensor(np.ma.filled(x, np.nan).copy(), device=means.device)
    x = x[:, None] if x.dim() == 1 else x
    if x.shape[-1:] != means.shape[-1:] or x.is_complex():
        raise ValueError(f"x must be real and have shape (N, {means.shape[-1]}), but is {x.dtype} {tuple(x.shape)}")
    if x.device != means.device:
        raise ValueError(f"The mixture is on {means.device}, but x is on {x.device}. Move one with to().")
    row_count, dtype = x.shape[-2], torch.promote_types(x.dtype, means.dtype)
    x = x.to(get_compute_device(x.device))
    # The kernels compute in the precision of x, and convert half precision themselves.
    x = x.double() if dtype == torch.float64 or not x.is_floating_point() else x
    if sample_weight is None:
        row_weights = x.new_ones(()).expand(row_count)
    else:
        row_weights = to_float64(torch.as_tensor(sample_weight, device=means.device))
    if row_weights.shape[-1:] != (row_count,):
        raise ValueError(
            f"sample_weight must have one entry for each of {row_count} rows, but has shape {tuple(row_weights.shape)}"
        )
    return x, mixture if dtype == means.dtype else mixture.to(dtype), row_weights


def validate_values(x: Tensor, sample_weight: Tensor) -> None:
    """Raise ValueError for a value that is not finite, or a negative weight. Traced values cannot be checked."""
    if is_traced() or x.is_meta:
        return
    x, sample_weight = x.detach(), sample_weight.detach()
    # A sum allocates nothing, and both checks share one device synchronization.
    if (x.sum() + sample_weight.sqrt().sum()).isfinite():
        return
    for value in x[~x.isfinite()][:1].tolist():
        raise ValueError(
            f'x must be finite, but contains {value}. For missing values, use pyroem.fit with missing="marginalize".'
        )
    for value in sample_weight[~sample_weight.sqrt().isfinite()][:1].tolist():
        raise ValueError(f"sample_weight must be finite and not negative, but contains {value}")


def _broadcast_batch_shapes(*shapes: torch.Size) -> torch.Size:
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise ValueError(
            f"The batch shapes of x, sample_weight and the mixture must broadcast, but are {[*map(tuple, shapes)]}"
        ) from None
