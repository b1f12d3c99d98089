"""The CDF of a one-dimensional mixture, and its inverse. The parameters have shape (*batch, K)."""

import math

import torch
from torch import Tensor

from pyroem.core.e_step import compute_log_normal


def compute_cdf(x: Tensor, log_weights: Tensor, means: Tensor, scales: Tensor) -> Tensor:
    """Return P(X ≤ x). It uses `erfc`, since 1 + erf loses all precision in the lower tail."""
    return (log_weights.exp() * torch.special.erfc((means - x.unsqueeze(-1)) / (scales * math.sqrt(2)))).sum(-1) / 2


def compute_quantiles(
    probabilities: Tensor,
    log_weights: Tensor,
    means: Tensor,
    scales: Tensor,
    *,
    max_iterations: int = 200,
    tolerance: float = 1e-14,
) -> Tensor:
    """Invert the CDF by Newton's method on the log tail probability, with bisection as a fallback. Differentiable once.

    Args:
        max_iterations: in the worst case every second iteration bisects. Newton's method usually needs under ten.
        tolerance: on the residual, and on the step relative to |x| plus the smallest of `scales`.
    """
    # The upper tail of a mixture is the lower tail of its reflection.
    is_upper_tail = probabilities > 0.5
    sign = torch.where(is_upper_tail, -1, 1).to(probabilities)
    tail_probability = torch.where(is_upper_tail, 1 - probabilities, probabilities)
    means = sign.unsqueeze(-1) * means
    is_interior = tail_probability > 0
    log_tail_probability = tail_probability.where(is_interior, 0.5).log()

    def compute_residual_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
        z_scores = (x.unsqueeze(-1) - means) / scales
        log_cdf = (log_weights + torch.special.log_ndtr(z_scores)).logsumexp(-1)
        log_pdf = (log_weights + compute_log_normal((z_scores * scales).square(), scales.square(), 1)).logsumexp(-1)
        return log_cdf - log_tail_probability, (log_pdf - log_cdf).exp()

    with torch.no_grad():
        # The quantiles of the components bracket the quantile of the mixture.
        component_quantiles = means + scales * torch.special.ndtri(log_tail_probability.exp()).unsqueeze(-1)
        lower, upper = component_quantiles.aminmax(dim=-1)
        x, previous_step_size, min_scale = (lower + upper) / 2, upper - lower, scales.amin(-1)
        for _ in range(max_iterations):
            residual, slope = compute_residual_and_slope(x)
            lower, upper = torch.where(residual < 0, x, lower), torch.where(residual < 0, upper, x)
            step = residual / slope
            is_converged = (step.abs() <= tolerance * (x.abs() + min_scale)) | (residual.abs() <= tolerance)
            if (is_converged | (upper - lower <= tolerance * x.abs())).all():
                break
            newton_x = x - step
            is_accepted = (newton_x > lower) & (newton_x < upper) & (2 * step.abs() < previous_step_size)
            previous_step_size = torch.where(is_accepted, step.abs(), upper - lower)
            x = torch.where(is_converged, x, torch.where(is_accepted, newton_x, (lower + upper) / 2))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (probabilities, log_weights, means, scales)):
        # A Newton step of length 0 attaches the derivatives of the implicit function theorem.
        residual, slope = compute_residual_and_slope(x)
        x = x - (residual - residual.detach()) / slope.detach().clamp_min(torch.finfo(x.dtype).tiny)
    return sign * x.where(is_interior, torch.where(tail_probability == 0, -torch.inf, torch.nan))
