"""Constraints on a mixture's parameters: tied variances, lower bounds and fixed values."""

import math
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pyroem.core.types import Array, Parameters


def compute_rounding_floor(mean_square: Array, float_info: torch.finfo) -> Array:
    """The variance of the rounding error of values with this `mean_square`. A smaller variance cannot be resolved."""
    min_invertible_variance = 16 * float_info.tiny  # 1/σ² must be finite
    return ((float_info.eps / 2) ** 2 * mean_square).clip(min_invertible_variance)


class ConstrainedModel(Protocol):
    """What `build_constraints` reads from a model, such as a `MixtureModel`."""

    @property
    def tied_variance(self) -> bool: ...

    @property
    def fixed(self) -> Mapping[str, Tensor]:
        """The fixed values of each parameter, by its name in `Parameters`. NaN marks a free entry."""


class Fixed(NamedTuple, Generic[Array]):
    """The fixed entries of one parameter. Both fields broadcast to the parameter's shape."""

    free: Array  # 1 for a free entry, and 0 for a fixed one
    values: Array  # 0 for a free entry


class Constraints(NamedTuple, Generic[Array]):
    """Projections onto the feasible parameters. They use arithmetic on 0/1 masks, so arrays and tensors both work."""

    cluster_mask: Array  # (K,) 1 for a cluster, and 0 for a background
    is_tied: bool  # whether the clusters share one variance
    variance_floor: Array  # (B, K) or (B, 1) the minimum variance
    min_weight: float
    fixed_weights: Fixed[Array] | None
    fixed_means: Fixed[Array] | None
    fixed_variances: Fixed[Array] | None
    mean_dtype: type | None = None  # NumPy means are rounded to this, so that a fit scores the mixture it returns

    def project(self, parameters: Parameters[Array]) -> Parameters[Array]:
        """Project all three parameters. Tied variances must already be equal."""
        weights, means, variances = parameters
        return Parameters(self.project_weights(weights), self.project_means(means), self.project_variances(variances))

    def project_weights(self, counts: Array) -> Array:
        """Positive weights proportional to `counts` (B, K). A fixed weight is a fraction of the clusters' total."""
        weights = (counts / counts.sum(-1)[..., None]).clip(self.min_weight)
        if (fixed := self.fixed_weights) is None:
            return weights
        free_weights = weights * fixed.free * self.cluster_mask
        background_weights = weights * (1 - self.cluster_mask)
        are_all_fixed = 1 - (fixed.free * self.cluster_mask).max()  # 1 if `free_total` would otherwise be 0
        free_total = free_weights.sum(-1)[..., None] + are_all_fixed
        cluster_weights = fixed.values + (1 - fixed.values.sum()) * free_weights / free_total
        return cluster_weights * (1 - background_weights.sum(-1)[..., None]) + background_weights

    def project_means(self, means: Array) -> Array:
        means = _apply_fixed_values(self.fixed_means, means)
        return means if self.mean_dtype is None else means.astype(self.mean_dtype).astype(float)  # type: ignore[attr-defined]

    def project_variances(self, variances: Array) -> Array:
        return _apply_fixed_values(self.fixed_variances, variances.clip(self.variance_floor))

    def pool_variances(self, values: Array) -> Array:
        """Return `values` (B, K). If the variance is tied, replace each cluster's entry by the clusters' average."""
        if not self.is_tied:
            return values
        average = (values * self.cluster_mask).sum(-1)[..., None] / self.cluster_mask.sum()
        return average * self.cluster_mask + values * (1 - self.cluster_mask)


def build_constraints(
    model: ConstrainedModel | None,
    cluster_count: int,
    variance_floor: Array,
    min_weight: float,
    background_mean: Array | None,
) -> Constraints[Array]:
    """The constraints of `model`, if any. A `background_mean` (B, 1, D) adds a background with that fixed mean.

    They have the array type and device of `variance_floor`.
    """
    library: Any = torch if isinstance(variance_floor, Tensor) else np
    options = {"dtype": library.float64, "device": variance_floor.device}
    component_count = cluster_count + (background_mean is not None)
    cluster_mask = (cluster_count - library.arange(component_count, **options)).clip(0, 1)
    fixed: dict[str, Fixed[Array]] = {}
    cluster_values: Tensor
    for name, cluster_values in model.fixed.items() if model else ():
        values = library.full((component_count, *cluster_values.shape[1:]), math.nan, **options)
        values[:cluster_count] = library.asarray(cluster_values, **options)
        fixed[name] = Fixed(library.asarray(library.isnan(values), **options), library.nan_to_num(values))
    if background_mean is not None:
        free, values = fixed.get("means", (1, 0))
        fixed["means"] = Fixed(free * cluster_mask[:, None], values + background_mean * (1 - cluster_mask[:, None]))
    return Constraints(
        cluster_mask=cluster_mask,
        is_tied=bool(model and model.tied_variance),
        variance_floor=variance_floor,
        min_weight=min_weight,
        fixed_weights=fixed.get("weights"),
        fixed_means=fixed.get("means"),
        fixed_variances=fixed.get("variances"),
    )


def _apply_fixed_values(fixed: Fixed[Array] | None, values: Array) -> Array:
    return values if fixed is None else fixed.free * values + fixed.values
