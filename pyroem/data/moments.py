"""The mean and variance of each column."""

import math

import torch
from torch import Tensor

from pyroem.data.source import Source


def compute_column_moments(source: Source) -> tuple[Tensor, Tensor, Tensor]:
    """Return each column's observed weight, mean and variance, each (S, D) in float64. Makes two passes."""

    def sum_powers(center: Tensor, power: int) -> Tensor:
        """(2, S, D): Σ u and Σ u·(x − center)^power over the observed values x with row weights u."""
        sums = center.new_zeros(2, math.prod(source.batch_shape), source.dims)
        for chunk in source.iterate_chunks():
            weights = (~chunk.values.isnan()).double()
            if chunk.weights is not None:
                weights = weights * chunk.weights.unsqueeze(-1)
            sums[0] += weights.sum(1)
            sums[1] += (weights * (chunk.values - center.unsqueeze(1)).where(weights > 0, 0).pow_(power)).sum(1)
        return sums

    origin = torch.zeros(1, source.dims, dtype=torch.float64, device=source.device)
    observed_weight, weighted_sums = sum_powers(origin, 1)
    means = weighted_sums / observed_weight
    return observed_weight, means, sum_powers(means, 2)[1] / observed_weight
