"""The textbook E-step. Every kernel is tested against it, and `pyroem.e_step` takes its higher derivatives from it."""

import math

from torch import Tensor

from pyroem.core.types import Statistics


def compute_log_normal(squared_distances: Tensor, variances: Tensor, dims: int | Tensor) -> Tensor:
    """log N(x | μ, σ²·I), from ‖x − μ‖², σ² and D."""
    return squared_distances / (-2 * variances) - dims / 2 * (2 * math.pi * variances).log()


def compute_statistics(
    x: Tensor, sample_weight: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor
) -> Statistics[Tensor]:
    """The E-step for rows `x` (N, D) with weights u (N,), and K components. Batch dimensions broadcast."""
    # x − μ, shape (K, N, D)
    differences = x[..., None, :, :] - means[..., None, :]
    squared_distances = differences.square().sum(-1)
    # log p(x, k) = log w + log N(x | μ, σ²·I), shape (K, N)
    log_joint = log_weights[..., None] + compute_log_normal(squared_distances, variances[..., None], x.shape[-1])
    # log p(x) = log Σₖ p(x, k), shape (N,)
    log_marginal = log_joint.logsumexp(-2)
    # r = p(k | x) = p(x, k) / p(x), shape (K, N)
    responsibilities = log_joint.softmax(-2)

    weighted_responsibilities = sample_weight[..., None, :] * responsibilities
    return Statistics(
        log_likelihood=(sample_weight * log_marginal).sum(-1),  # Σ u·log p(x)
        entropy=(sample_weight * (log_marginal - log_joint.amax(-2))).sum(-1),  # −Σ u·log max r
        counts=weighted_responsibilities.sum(-1),  # Σ u·r
        offsets=(weighted_responsibilities[..., None] * differences).sum(-2),  # Σ u·r·(x − μ)
        squares=(weighted_responsibilities * squared_distances).sum(-1),  # Σ u·r·‖x − μ‖²
    )
