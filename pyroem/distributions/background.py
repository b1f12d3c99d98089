"""The background: an additional component of a mixture, which models the rows that belong to no cluster."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyroem.core import Parameters


class Background(NamedTuple):
    """The ε, c and v of the density (1 − ε)·clusters + ε·N(c, v·I).

    Attributes:
        weight: shape (*batch,), the mixing weight ε.
        mean: shape (*batch, D).
        variance: shape (*batch,), the variance of each coordinate.
    """

    weight: Tensor
    mean: Tensor
    variance: Tensor


def append_background(
    weights: Tensor, means: Tensor, variances: Tensor, background: Background | None, *, log_space: bool = False
) -> Parameters[Tensor]:
    """Return K clusters and their `background` as K + 1 components, with the background last.

    With `log_space`, `weights` and the returned weights are logarithms, but `background.weight` is not.
    """
    if background is None:
        return Parameters(weights, means, variances)
    background_weight = background.weight.unsqueeze(-1)
    if log_space:
        weights = weights + compute_log_weights(1 - background_weight)
        background_weight = compute_log_weights(background_weight)
    else:
        weights = weights * (1 - background_weight)
    return Parameters(
        _broadcast_and_concatenate(weights, background_weight, -1),
        _broadcast_and_concatenate(means, background.mean.unsqueeze(-2), -2),
        _broadcast_and_concatenate(variances, background.variance.unsqueeze(-1), -1),
    )


def _broadcast_and_concatenate(clusters: Tensor, background: Tensor, dim: int) -> Tensor:
    batch_shape = torch.broadcast_shapes(clusters.shape[:dim], background.shape[:dim])
    return torch.cat([tensor.expand(*batch_shape, *tensor.shape[dim:]) for tensor in (clusters, background)], dim)


def compute_log_weights(weights: Tensor) -> Tensor:
    """Return log(weights), with a gradient of 0 rather than NaN where a weight is 0."""
    return torch.threshold(weights, 0, 0).log() if weights.requires_grad else weights.log()


def split_background(weights: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor, Background]:
    """Invert `append_background`: return the clusters' weights, means and variances, and the background."""
    background = Background(weights[..., -1], means[..., -1, :], variances[..., -1])
    weights = weights[..., :-1]
    return weights / weights.sum(-1, keepdim=True), means[..., :-1, :], variances[..., :-1], background
