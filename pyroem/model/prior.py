"""The conjugate prior, and the improper flat prior that is the default."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from pyroem.core.m_step import PriorPseudoCounts
from pyroem.data import open_source
from pyroem.data.moments import compute_column_moments
from pyroem.data.summary import validate_and_summarize
from pyroem.data.tables import Table
from pyroem.utils import checks
from pyroem.utils.arrays import get_supported_dtype


@dataclass(frozen=True, eq=False)
class Prior:
    """The conjugate prior, identical for every component.

        weights ~ Dirichlet(concentration)
        σ²      ~ InverseGamma(variance_shape, variance_scale)
        μ | σ²  ~ N(mean, σ²/mean_strength)

    Args:
        mean: shape (D,), or a scalar that applies to every dimension.
        mean_strength: the pseudo-count of the prior on each mean, in rows.
        variance_scale: in the data's units, squared.
        concentration: a MAP fit needs at least 1, since below that the posterior has no mode.
    """

    mean: Any
    mean_strength: float
    variance_shape: float
    variance_scale: float
    concentration: float = 1.0
    device: torch.device | None = field(default=None, init=False, repr=False)  # of the `mean` argument

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", self.mean.device if isinstance(self.mean, Tensor) else None)
        mean = parse_finite_tensor("The prior's mean", self.mean)
        if mean.dim() > 1:
            raise ValueError(f"The prior's mean must be a scalar or have shape (D,), not {tuple(mean.shape)}")
        object.__setattr__(self, "mean", mean)
        for name in ("mean_strength", "variance_shape", "variance_scale", "concentration"):
            object.__setattr__(self, name, checks.validate_positive(name, getattr(self, name)))

    def require_mode(self) -> None:
        """Raise ValueError unless the posterior has a mode."""
        if self.concentration < 1:
            raise ValueError(
                f"With concentration={self.concentration} the posterior has no mode, so a MAP fit needs at least 1. "
                "VariationalEM, SVI and NUTS accept any positive concentration."
            )

    @classmethod
    def from_data(cls, x: Any, components: int, *, sample_weight: Any = None, missing: str = "raise") -> Self:
        """Return a weak prior at the scale of x: mclust's default for spherical components.

        It bounds the variances away from 0, and inflates those of narrow, well-separated clusters.
        """
        components = checks.validate_integer("components", components, 1)
        source = open_source(x, sample_weight, missing=missing)
        validate_and_summarize(source, 1)
        total_weight, mean, variance = (moment[0] for moment in compute_column_moments(source))
        if not (total_weight > 1).all() or not variance.any():
            raise ValueError(
                "Prior.from_data needs at least two distinct rows in x, and sample_weight as counts that sum to more "
                f"than 1. The smallest total weight of a column is {float(total_weight.min()):.4g}, and the largest "
                f"variance is {float(variance.max()):.4g}."
            )
        unbiased_variance = float((variance * total_weight / (total_weight - 1)).mean())
        return cls(
            mean=mean.to(source.output_device, get_supported_dtype(source.output_device, mean.dtype)),
            mean_strength=0.01,  # mclust's default shrinkage
            variance_shape=(source.dims + 2) / 2,
            variance_scale=unbiased_variance / components ** (2 / source.dims) / 2,
        )

    def mean_for(self, dims: int, like: Tensor) -> Tensor:
        """Return the mean with shape (`dims`,), and the dtype and device of `like`."""
        if self.mean.shape not in ((), (dims,)):
            raise ValueError(f"The prior's mean has {len(self.mean)} dimensions, but x has {dims}")
        return self.mean.to(like).expand(dims)

    def for_a_background(self) -> tuple[float, float]:
        """Return the shape and scale of a heavy-tailed inverse gamma prior on the background's variance."""
        return 1.0, self.variance_scale / self.variance_shape

    def imaginary_rows(self, clusters: int, dims: int, tied: bool, background: bool) -> PriorPseudoCounts[Tensor]:
        """Return the pseudo-counts that the prior adds to the statistics of each cluster, then of a background."""
        fraction = 1 / clusters if tied else 1  # the one prior of a tied variance is divided among the clusters
        squares = 2 * self.variance_scale * fraction
        degrees = dims + 2 * (self.variance_shape + 1) * fraction
        background_shape, background_scale = self.for_a_background()
        pseudo_counts = [(self.concentration - 1, self.mean_strength, squares, degrees)] * clusters
        pseudo_counts += [(0, 0, 2 * background_scale, 2 * (background_shape + 1))] * background
        return PriorPseudoCounts(self.mean, *self.mean.new_tensor(pseudo_counts).unbind(1))


def parse_finite_tensor(name: str, value: Any) -> Tensor:
    """Copy `value` to a float64 CPU tensor. Raise ValueError, naming `name`, unless it is finite."""
    tensor = Table(name, [value]).read(0, slice(None), torch.float64, torch.device("cpu"))[0].clone()
    if not (is_finite := tensor.isfinite()).all():
        raise ValueError(f"{name} must be finite, but contains {float(tensor[~is_finite][0])}")
    return tensor


class Flat(TorchDistribution):
    """The improper prior of density 1 on `support`, under which the MAP objective is the log-likelihood.

    A model cannot sample from it and has no posterior. A guide that samples an initial value gets
    `get_initial_value()`, broadcast to `shape`.
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(
        self, support: constraints.Constraint, shape: tuple[int, ...], get_initial_value: Callable[[], Tensor]
    ) -> None:
        self._support = _ImproperSupport(support)
        self._get_initial_value = get_initial_value
        batch_dims = len(shape) - support.event_dim
        super().__init__(torch.Size(shape[:batch_dims]), torch.Size(shape[batch_dims:]), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self._support

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        _raise_flat_prior_error()

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Flat":  # type: ignore[override]
        return Flat(self._support.base, (*batch_shape, *self.event_shape), self._get_initial_value)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # Under `to_event`, a model calls this too, with an empty `sample_shape`. A guide samples several values.
        if not sample_shape and not self.event_shape:
            _raise_flat_prior_error()
        # Copy, because the guide takes a median, and torch's median of an expanded tensor is uninitialised memory.
        samples = self._get_initial_value().expand(self.shape(torch.Size(sample_shape)))
        return samples.clone(memory_format=torch.contiguous_format)

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(value.shape[: value.dim() - self.event_dim])


class _ImproperSupport(constraints.Constraint):
    """The support of a `Flat` prior: valid for optimisation, but not for integration."""

    def __init__(self, base: constraints.Constraint) -> None:
        self.base, self.event_dim = base, base.event_dim

    def check(self, value: Tensor) -> Tensor:
        return self.base.check(value)


def unwrap_support(support: constraints.Constraint) -> constraints.Constraint:
    """Return `support` without the `_ImproperSupport` wrapper that a flat prior adds."""
    if isinstance(support, constraints.independent):
        return constraints.independent(unwrap_support(support.base_constraint), support.reinterpreted_batch_ndims)
    return support.base if isinstance(support, _ImproperSupport) else support


def _raise_flat_prior_error(*_: Any) -> NoReturn:
    raise ValueError(
        "A MixtureModel with prior=None has an improper flat prior, so it cannot be sampled and has no posterior. "
        "For NUTS or prior prediction, pass prior=pyroem.Prior(...) or Prior.from_data(x, components)."
    )


# Optimisers call `transform_to`. Samplers need a Jacobian, and call `biject_to`.
transform_to.register(_ImproperSupport, lambda support: transform_to(support.base))
biject_to.register(_ImproperSupport, _raise_flat_prior_error)
