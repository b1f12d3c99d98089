"""The M-step. Its formulas use only arithmetic operators, so they take tensors here and NumPy arrays inside a fit."""

from typing import Generic, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pyroem.core.constraints import ConstrainedModel, Constraints, build_constraints, compute_rounding_floor
from pyroem.core.types import Array, MixtureLike, MixtureType, Parameters, Statistics
from pyroem.utils.arrays import to_float64, upload_fields, vecdot

# A pseudo-count at each component's current parameters, so that an empty component is unchanged instead of 0/0.
_COUNT_EPSILON = 1e-200


def m_step(statistics: Statistics[Tensor, MixtureType], model: "ConjugateModel | None" = None) -> MixtureType:
    """Return the mixture that maximizes Q, the expected complete-data log-likelihood. Differentiable.

    Args:
        statistics: the result of `e_step`, or a sum of several results for one mixture.
        model: a `MixtureModel`, whose prior, tied variance, `min_variance` and fixed values apply. By default, none.

    Returns:
        A `SphericalMixture` with the shapes and dtype of the one passed to `e_step`. A background keeps its mean.

    Raises:
        TypeError, ValueError: if `model` does not match that mixture, or its prior is not conjugate.
    """
    mixture = _validate_arguments(statistics, model)
    current = Parameters(*map(to_float64, mixture.components))
    prior = _build_prior(statistics, mixture, model)
    constraints = _build_constraints(statistics, mixture, current.means, model)
    if prior is None:
        statistics = _detach_empty_components(statistics, constraints.min_weight)
    sums = compute_posterior_sums(statistics, current, prior)
    return mixture.with_components(maximize_q(sums, current, constraints))


def maximize_q(
    sums: "PosteriorSums[Array]", current: Parameters[Array], constraints: Constraints[Array]
) -> Parameters[Array]:
    """The parameters that maximize Q subject to `constraints`. The `sums` are centered on `current.means`."""
    # w ∝ Σ r
    weights = constraints.project_weights(sums.weight_counts + _COUNT_EPSILON)
    # μ = Σ r·x / Σ r
    means = constraints.project_means(current.means + sums.offsets / (sums.mean_counts + _COUNT_EPSILON)[..., None])
    # σ² = Σ r·‖x − μ‖² / (D·Σ r)
    scatter = sums.compute_scatter(means - current.means) + _COUNT_EPSILON * current.variances
    degrees_of_freedom = sums.degrees_of_freedom + _COUNT_EPSILON
    variances = constraints.pool_variances(scatter) / constraints.pool_variances(degrees_of_freedom)
    return Parameters(weights, means, constraints.project_variances(variances))


def compute_q(statistics: Statistics, parameters: Parameters) -> np.ndarray:
    """Q (B,) at `parameters`, without a prior and up to a constant. The `statistics` are centered on their means."""
    weights, means, variances = parameters
    log_coefficients = np.log(weights) - means.shape[-1] / 2 * np.log(variances)
    return (statistics.counts * log_coefficients - statistics.squares / (2 * variances)).sum(-1)


class PosteriorSums(NamedTuple, Generic[Array]):
    """The E-step's statistics plus a prior's pseudo-counts. If the means shift by δ, then up to a constant

    Q = Σₖ weight_counts·log w − degrees_of_freedom/2·log σ² − compute_scatter(δ)/2σ².
    """

    weight_counts: Array  # (B, K)
    mean_counts: Array  # (B, K)
    offsets: Array  # (B, K, D)
    squares: Array  # (B, K)
    degrees_of_freedom: Array  # (B, K)

    def compute_scatter(self, shift: Array) -> Array:
        """The sum of squares (B, K) about the means plus `shift` (B, K, D)."""
        return self.squares + self.mean_counts * vecdot(shift, shift) - 2 * vecdot(shift, self.offsets)

    def compute_gradient(self, parameters: Parameters[Array]) -> Parameters[Array]:
        """The gradient of Q at the `parameters` of the E-step. It equals the gradient of log p(x, θ) there."""
        weights, _, variances = parameters
        return Parameters(
            weights=self.weight_counts / weights.clip(np.finfo(float).tiny),
            means=self.offsets / variances[..., None],
            variances=(self.squares / variances - self.degrees_of_freedom) / (2 * variances),
        )


class PriorPseudoCounts(NamedTuple, Generic[Array]):
    """A conjugate prior, as the terms that it adds to each component's `PosteriorSums`. They are centered on `mean`."""

    mean: Array  # (D,)
    weight_counts: Array  # (K,)
    mean_counts: Array  # (K,)
    squares: Array  # (K,)
    degrees_of_freedom: Array  # (K,)


def compute_posterior_sums(
    statistics: Statistics[Array], parameters: Parameters[Array], prior: PriorPseudoCounts[Array] | None = None
) -> PosteriorSums[Array]:
    """Add the `prior`'s pseudo-counts to the `statistics` of an E-step at `parameters`."""
    counts, dims = statistics.counts, parameters.means.shape[-1]
    if prior is None:
        return PosteriorSums(counts, counts, statistics.offsets, statistics.squares, dims * counts)
    prior_offset = prior.mean - parameters.means
    return PosteriorSums(
        weight_counts=counts + prior.weight_counts,
        mean_counts=counts + prior.mean_counts,
        offsets=statistics.offsets + prior.mean_counts[:, None] * prior_offset,
        squares=statistics.squares + prior.mean_counts * (prior_offset * prior_offset).sum(-1) + prior.squares,
        degrees_of_freedom=dims * counts + prior.degrees_of_freedom,
    )


class ConjugatePrior(Protocol):
    """What `m_step` uses of a `Prior`."""

    def require_mode(self) -> None: ...


class ConjugateModel(ConstrainedModel, Protocol):
    """What `m_step` uses of a `MixtureModel`."""

    @property
    def components(self) -> int: ...

    @property
    def background(self) -> bool | str: ...

    @property
    def min_variance(self) -> float | None: ...

    @property
    def prior(self) -> ConjugatePrior | None: ...

    def overridden(self) -> list[str]: ...

    def require_dims(self, dims: int) -> None: ...

    def with_background(self, background: bool) -> "ConjugateModel": ...

    def imaginary_rows(self, dims: int) -> PriorPseudoCounts[Tensor] | None: ...


def _validate_arguments(statistics: Statistics[Tensor, MixtureType], model: ConjugateModel | None) -> MixtureType:
    """Check that `model` has a closed-form M-step for `statistics.mixture`, and return that mixture."""
    if (mixture := getattr(statistics, "mixture", None)) is None:
        raise TypeError(f"statistics must be the result of e_step, but this {type(statistics).__name__} has no mixture")
    if model is None:
        return mixture
    if not hasattr(model, "prior"):
        raise TypeError(f"model must be a MixtureModel or None, not {type(model).__name__}")
    cluster_count, dims = mixture.means.shape[-2:]
    has_background = mixture.background is not None
    if model.components != cluster_count or model.background not in ("auto", has_background):
        raise ValueError(
            f"model={model} does not match the mixture passed to e_step. "
            f"Use components={cluster_count} and background={has_background}."
        )
    if overrides := model.overridden():
        raise TypeError(
            f"m_step has a closed form only for conjugate priors, but the model overrides {overrides[0]}. "
            "Use pyroem.fit for this model."
        )
    if model.prior is not None:
        model.prior.require_mode()
    model.require_dims(dims)
    return mixture


def _detach_empty_components(statistics: Statistics[Tensor], min_weight: float) -> Statistics[Tensor]:
    """Hold the sums of each component below `min_weight` constant, since their gradients grow as 1 / count."""
    counts, offsets, squares = statistics.counts, statistics.offsets, statistics.squares
    is_empty = counts <= min_weight * counts.sum(-1, keepdim=True)
    return statistics._replace(
        counts=torch.where(is_empty, counts.detach(), counts),
        offsets=torch.where(is_empty[..., None], offsets.detach(), offsets),
        squares=torch.where(is_empty, squares.detach(), squares),
    )


def _build_prior(
    statistics: Statistics[Tensor], mixture: MixtureLike, model: ConjugateModel | None
) -> PriorPseudoCounts[Tensor] | None:
    """The pseudo-counts of `model.prior` for `mixture`, on the device of `statistics`."""
    if model is None or model.prior is None:
        return None
    prior = model.with_background(mixture.background is not None).imaginary_rows(mixture.means.shape[-1])
    return upload_fields(prior, statistics.counts.device)


def _build_constraints(
    statistics: Statistics[Tensor], mixture: MixtureLike, means: Tensor, model: ConjugateModel | None
) -> Constraints[Tensor]:
    """The constraints of `model` for `mixture`, whose components have the float64 `means`."""
    cluster_count, dims = mixture.means.shape[-2:]
    means, counts, squares = means.detach(), statistics.counts.detach(), statistics.squares.detach()
    float_info = torch.finfo(mixture.means.dtype)
    # A component with a single row gets the variance of that row's rounding error instead of 0. The overall scatter
    # stands in for the magnitude of a row at the origin, so that 1/σ² leaves room for a gradient.
    overall_scatter = squares.sum(-1, keepdim=True) / (counts.sum(-1, keepdim=True) + _COUNT_EPSILON)
    mean_square = (means.square().sum(-1) + squares / (counts + _COUNT_EPSILON) + overall_scatter) / dims
    variance_floor = compute_rounding_floor(mean_square, float_info).clip((model and model.min_variance) or 0)
    background_mean = None if mixture.background is None else means[..., -1:, :]
    # A weight's gradient is that of its logarithm divided by the weight, and must not overflow.
    return build_constraints(model, cluster_count, variance_floor, float_info.tiny**0.5, background_mean)
