"""One sample site of a run, and its log-density, which is −∞ with a finite gradient where the density is 0."""

import copy
import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pyro.distributions import MaskedMixture
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from torch import Tensor
from torch.distributions import Categorical, Independent, constraints, transform_to

from pyroem.model.prior import unwrap_support
from pyroem.utils.private import get_distribution_mask, is_all_true

_CLOSED_CONSTRAINTS = constraints.greater_than_eq, constraints.half_open_interval


class Site(NamedTuple):
    """A site with its `to_event` and `mask` wrappers removed. An element is one event of `distribution`."""

    name: str
    distribution: Any
    value: Tensor
    is_observed: bool
    plates: frozenset[str]  # the names of the enclosing vectorised plates
    scale: Tensor | float  # broadcasts to the batch shape
    mask: Tensor | None  # broadcasts to the elements
    element_dims: int  # the number of dimensions that `to_event` moved out of the batch shape
    enumerated_dim: int | None = None  # of an assignment

    @classmethod
    def from_message(cls, message: Any, dtype: torch.dtype) -> Self:
        """Convert Pyro's `message`. An observed value is promoted to `dtype`, unless it is a category's index."""
        distribution, value, element_dims = message["fn"], torch.as_tensor(message["value"]), 0
        mask = message["mask"] if isinstance(message["mask"], Tensor) else None
        while isinstance(distribution, Independent | MaskedDistribution):
            if isinstance(distribution, Independent):
                element_dims += distribution.reinterpreted_batch_ndims
                mask = None if mask is None else append_dims(mask, distribution.reinterpreted_batch_ndims)
            else:
                own_mask = torch.as_tensor(get_distribution_mask(distribution), device=value.device)
                mask = own_mask if mask is None else mask & own_mask
            distribution = distribution.base_dist
        if message["is_observed"] and not isinstance(distribution, Categorical):
            value = value.to(torch.promote_types(value.dtype, dtype))
        plates = frozenset(frame.name for frame in message["cond_indep_stack"] if frame.vectorized)
        return cls(
            message["name"], distribution, value, message["is_observed"], plates, message["scale"], mask, element_dims
        )

    @property
    def element_shape(self) -> tuple[int, ...]:
        """The shape of `compute_element_log_probs`: the batch shape, followed by `element_dims` dimensions."""
        value_shape = self.value.shape[: self.value.dim() - len(self.distribution.event_shape)]
        return np.broadcast_shapes(self.distribution.batch_shape, value_shape)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shape = self.element_shape
        return shape[: len(shape) - self.element_dims]

    def compute_element_log_probs(self) -> Tensor:
        """Return the log-density of each element, which is 0 where it is masked."""
        distribution = self.distribution
        log_probs = (
            compute_log_prob(distribution, self.value) if self.is_observed else distribution.log_prob(self.value)
        )
        return log_probs if self.mask is None else log_probs.where(self.mask, 0)

    def sum_elements(self, log_probs: Tensor) -> Tensor:
        """Sum the last `element_dims` dimensions of `log_probs`."""
        return log_probs.sum(tuple(range(-self.element_dims, 0))) if self.element_dims else log_probs


def append_dims(tensor: Tensor, count: int) -> Tensor:
    """Return `tensor` with `count` trailing dimensions of size 1."""
    return tensor[(..., *[None] * count)] if count else tensor


def get_base_support(support: constraints.Constraint) -> constraints.Constraint:
    """Return the constraint on one element of `support`."""
    support = unwrap_support(support)
    return get_base_support(support.base_constraint) if isinstance(support, constraints.independent) else support


def compute_log_prob(distribution: Any, value: Tensor) -> Tensor:
    """Return `distribution.log_prob(value)`, or −∞ where `value` is NaN or outside a continuous support.

    A discrete support is not enforced, because programs evaluate a Poisson at non-integers on purpose.
    """
    if isinstance(distribution, ExpandedDistribution):
        log_probs = compute_log_prob(distribution.base_dist, value)
        return log_probs.expand(np.broadcast_shapes(log_probs.shape, distribution.batch_shape))
    if isinstance(distribution, MaskedMixture):
        mask: Any = distribution.mask
        return compute_log_prob(distribution.component1, value).where(
            mask, compute_log_prob(distribution.component0, value)
        )
    support = get_base_support(distribution.support)
    is_interval = not support.is_discrete and (hasattr(support, "lower_bound") or hasattr(support, "upper_bound"))
    is_valid = support.check(value) if is_interval else ~value.isnan()
    if is_all_true(is_valid):
        return _compute_log_prob_at_bounds(distribution, value)
    # A derivative at an invalid value can be NaN, which multiplying by 0 does not remove.
    substitute = transform_to(support)(value.new_zeros(())).detach() if is_interval else 0
    log_probs = _compute_log_prob_at_bounds(distribution, value.where(is_valid, substitute))
    if event_dims := len(distribution.event_shape):
        is_valid = is_valid.flatten(-event_dims).all(-1)
    return log_probs.where(is_valid, -math.inf)


def _compute_log_prob_at_bounds(distribution: Any, value: Tensor) -> Tensor:
    """Treat a parameter that equals its lower bound, such as a rate of 0, as a constant. Its derivative is infinite."""
    for name, constraint in distribution.arg_constraints.items():
        if not isinstance(constraint, _CLOSED_CONSTRAINTS) or (parameter := vars(distribution).get(name)) is None:
            continue
        if not is_all_true(is_interior := parameter != constraint.lower_bound):
            distribution = copy.copy(distribution)
            setattr(distribution, name, parameter.where(is_interior, parameter.detach()))
            log_probs = distribution.log_prob(value)
            return log_probs.where(is_interior, log_probs.detach())
    return distribution.log_prob(value)
