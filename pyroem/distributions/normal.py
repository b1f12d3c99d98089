"""A Gaussian with isotropic covariance."""

import math
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Independent, Normal, constraints, kl_divergence, register_kl

from pyroem.core.e_step import compute_log_normal
from pyroem.distributions.common import expand_distribution, to_tensors
from pyroem.distributions.densities import compute_squared_distances
from pyroem.utils.private import is_traced


class SphericalNormal(TorchDistribution):
    """N(mean, variance·I).

    Args:
        mean: shape (*batch, D).
        variance: shape (*batch,), the variance of each coordinate.
        loc, scale: alternatives to `mean` and `variance`, with torch's names. `scale` is the square root of `variance`.

    Scoring N rows against K means allocates K·N elements, whereas `Normal(...).to_event(1)` allocates K·N·D.
    """

    arg_constraints: ClassVar = {"loc": constraints.real_vector, "scale": constraints.positive}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        mean: Any = None,
        variance: Any = None,
        validate_args: bool | None = None,
        *,
        loc: Any = None,
        scale: Any = None,
    ) -> None:
        if (mean is None) == (loc is None) or (variance is None) == (scale is None):
            raise TypeError(
                "SphericalNormal requires exactly one of mean and loc, and exactly one of variance and scale"
            )
        self.loc, dispersion = to_tensors(loc if mean is None else mean, scale if variance is None else variance)
        # The variance, in its original batch shape. The sign of a negative scale is kept, so that validation fails.
        self.spread = dispersion * dispersion.abs() if variance is None else dispersion
        if self.loc.dim() < 1:
            raise ValueError("mean must have shape (*batch, D), but is a scalar")
        batch_shape = torch.broadcast_shapes(self.loc.shape[:-1], self.spread.shape)
        super().__init__(batch_shape, self.loc.shape[-1:], validate_args)

    @property
    def scale(self) -> Tensor:
        """The standard deviation of each coordinate, shape (*batch,)."""
        return self.spread.sqrt().expand(self.batch_shape)

    @property
    def mean(self) -> Tensor:
        """The mean, shape (*batch, D)."""
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate, shape (*batch, D), as in every torch distribution."""
        return self.spread.unsqueeze(-1).expand(self.shape())

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:  # type: ignore[override]
        """Return this distribution with a larger `batch_shape`."""
        return expand_distribution(self, batch_shape)

    def entropy(self) -> Tensor:
        """Return the entropy in nats, shape (*batch,)."""
        return 0.5 * (2 * math.pi * math.e * self.variance).log().sum(-1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draw reparameterised samples, shape (*sample_shape, *batch, D)."""
        noise = self.loc.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        return self.loc + noise * self.spread.sqrt().unsqueeze(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density of `value` (*sample, *batch, D), shape (*sample, *batch)."""
        if self._validate_args and not is_traced():
            self._validate_sample(value)
        squared_distances = compute_squared_distances(value, self.loc, self.spread)
        log_density = compute_log_normal(squared_distances, self.spread, self.event_shape[0])
        return log_density.expand(torch.broadcast_shapes(log_density.shape, self.batch_shape))


def get_normal_moments(name: str, distribution: Any, dims: int) -> tuple[Tensor, Tensor]:
    """Return the mean and variance (*batch, `dims`) of the argument `name`, a normal with independent coordinates."""
    is_independent = isinstance(distribution, Independent) and distribution.reinterpreted_batch_ndims <= 1
    if not isinstance(distribution.base_dist if is_independent else distribution, (Normal, SphericalNormal)):
        raise TypeError(
            f"{name} must be a SphericalNormal, a Normal or an Independent(Normal(...), 1), not {distribution!r}"
        )
    if distribution.mean.shape[-1:] != (dims,):
        raise ValueError(f"{name} must have a mean of shape (*batch, {dims}), not {tuple(distribution.mean.shape)}")
    return distribution.mean, distribution.variance


@register_kl(SphericalNormal, SphericalNormal)
@register_kl(SphericalNormal, Independent)
@register_kl(Independent, SphericalNormal)
def _compute_kl_divergence(p: Any, q: Any) -> Tensor:
    """Delegate to torch's rule for `Independent(Normal)`, which raises for an unsupported base distribution."""
    if p.event_shape != q.event_shape:
        raise ValueError(f"p and q must have equal event shapes, not {tuple(p.event_shape)} and {tuple(q.event_shape)}")
    return kl_divergence(_to_independent(p), _to_independent(q))


def _to_independent(distribution: SphericalNormal | Independent) -> Independent:
    if not isinstance(distribution, SphericalNormal):
        return distribution
    return Independent(Normal(distribution.mean, distribution.scale.unsqueeze(-1), validate_args=False), 1)
