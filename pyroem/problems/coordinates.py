"""Unconstrained coordinates: changes of log-weight, mean and log-variance, concatenated to shape (B, K, D + 2)."""

import math

import numpy as np

from pyroem.core import Constraints, Parameters
from pyroem.core.types import Array

MIN_WEIGHT = 1e-6  # added to each component's weight in the information, so that an empty one's step is bounded


def pack_fields(weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Concatenate arrays of shapes (B, K), (B, K, D) and (B, K) to (B, K, D + 2)."""
    return np.concatenate([weights[..., None], means, variances[..., None]], -1)


def to_coordinates(parameters: Parameters) -> np.ndarray:
    """The packed log-weights, means and log-variances."""
    return pack_fields(np.log(parameters.weights), parameters.means, np.log(parameters.variances))


def apply_change(constraints: Constraints[Array], origin: Parameters[Array], change: Array) -> Parameters[Array]:
    """Project `origin + change` onto the constraints. With tensors, it is differentiable."""
    weights = origin.weights * math.e ** change[..., 0]
    variances = origin.variances * math.e ** constraints.pool_variances(change[..., -1])
    return constraints.project(Parameters(weights, origin.means + change[..., 1:-1], variances))


def compute_gradient(constraints: Constraints, parameters: Parameters, derivatives: Parameters) -> np.ndarray:
    """The gradient with respect to `apply_change`'s `change`, from the partial `derivatives` of a function."""
    weights, means, variances = parameters
    log_weight_derivatives = derivatives.weights * weights
    weight_gradient = _chain_normalization(log_weight_derivatives, weights)
    if constraints.fixed_weights is not None:
        # The free clusters divide the weight that is not fixed. The background trades weight with all clusters.
        cluster_mask = constraints.cluster_mask
        free_mask = constraints.fixed_weights.free * cluster_mask
        background_term = _chain_normalization(weight_gradient * (1 - cluster_mask), weights * cluster_mask)
        cluster_term = _chain_normalization(log_weight_derivatives * free_mask, weights * free_mask)
        weight_gradient = cluster_term + background_term
    variance_gradient = constraints.pool_variances(derivatives.variances * variances)
    variance_gradient = variance_gradient * find_movable_variances(constraints, variances, variance_gradient)
    return pack_fields(weight_gradient, derivatives.means, variance_gradient) * get_free_mask(
        constraints, means.shape[-1]
    )


def find_movable_variances(constraints: Constraints, variances: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """(B, K) False for each variance that is at its floor and whose `gradient` is not positive."""
    return (variances > constraints.variance_floor) | (gradient > 0)


def _chain_normalization(log_weight_derivatives: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply the chain rule for renormalisation, in which `weights` offset each change in proportion to their size."""
    fractions = weights / np.maximum(weights.sum(-1, keepdims=True), np.finfo(float).tiny)
    return log_weight_derivatives - fractions * log_weight_derivatives.sum(-1, keepdims=True)


def compute_information(constraints: Constraints, parameters: Parameters, counts: np.ndarray) -> np.ndarray:
    """The diagonal complete-data Fisher information, for `counts` (B, K) rows per component.

    Dividing the gradient by it gives EM's step, to first order.
    """
    dims, counts = parameters.means.shape[-1], counts + MIN_WEIGHT * counts.sum(-1, keepdims=True)
    mean_information = (counts / parameters.variances)[..., None].repeat(dims, -1)
    return pack_fields(counts, mean_information, constraints.pool_variances(counts) * (dims / 2))


def get_free_mask(constraints: Constraints, dims: int) -> np.ndarray:
    """(K, D + 2) with 1 for each coordinate that the model leaves free, and 0 for the others."""
    mask = np.ones((len(constraints.cluster_mask), dims + 2))
    fixed_fields = constraints.fixed_weights, constraints.fixed_means, constraints.fixed_variances
    for fixed, columns in zip(fixed_fields, (np.s_[:1], np.s_[1:-1], np.s_[-1:]), strict=True):
        if fixed is not None:
            mask[:, columns] = fixed.free.reshape(len(mask), -1)
    return mask
