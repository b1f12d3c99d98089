"""Gathering, comparing and merging the components of a batch of mixtures."""

import math
from typing import Any

import numpy as np
import torch

from pyroem.core.types import Parameters
from pyroem.utils.arrays import to_numpy, to_torch
from pyroem.utils.batches import map_leaves

MAX_LOSS = 1e30  # finite, above every real merge loss, and with an inverse below every real weight


def make_batch_index(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The subscript that selects entries `index` (B, M) from each row of a (B, K, ...) array."""
    return np.arange(len(index))[:, None], index


def gather_components[Tree](components: Tree, index: np.ndarray) -> Tree:
    """The components at `index` (B, M), from an array or a named tuple of arrays of shape (B, K, ...)."""
    subscript = make_batch_index(index)
    return map_leaves(lambda field: field[subscript], components)


def concatenate_components[Tree](first: Tree, second: Tree) -> Tree:
    return map_leaves(lambda *pair: np.concatenate(pair, 1), first, second)


def compute_lower_median(values: np.ndarray) -> np.ndarray:
    """(B, 1) from (B, K)."""
    return np.sort(values)[:, (values.shape[1] - 1) // 2, None]


def compute_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(B, K, M) between means (B, K, D) and (B, M, D), by direct differences."""
    return to_numpy(torch.cdist(to_torch(a), to_torch(b), compute_mode="donot_use_mm_for_euclid_dist").square_())


def compute_component_penalty(dims: int | np.ndarray, row_count: float | np.ndarray) -> Any:
    """The nats that BIC charges for one component: its weight, mean and variance."""
    return (dims + 2) / 2 * np.log(row_count)


def compute_overall_moments(parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
    """The mean (B, 1, D) of each whole mixture, and its variance (B, 1) averaged over the columns."""
    weights, means, variances = parameters
    center = (weights[..., None] * means).sum(1, keepdims=True)
    return center, (weights * (variances + np.square(means - center).mean(-1))).sum(-1, keepdims=True)


def merge_moments(a: Parameters, b: Parameters) -> Parameters:
    """The components that have the weight, mean and variance of each pair."""
    weights = a.weights + b.weights
    shares, offsets = a.weights / weights, a.means - b.means
    variances = shares * a.variances + (1 - shares) * (b.variances + shares * np.square(offsets).mean(-1))
    return Parameters(weights, b.means + shares[..., None] * offsets, variances)


def estimate_merge_losses(a: Parameters, b: Parameters, squared_distances: np.ndarray) -> np.ndarray:
    """The nats per row that `merge_moments` loses on pairs whose means are `squared_distances` apart. They broadcast.

    It is Runnalls' bound (2007) less the mutual information of a row and its component, which is estimated from the
    Bhattacharyya coefficient.
    """
    # torch's logarithms are vectorised and parallel, which matters from a few hundred components.
    distances, dims = to_torch(squared_distances), a.means.shape[-1]
    weight_a, variance_a, weight_b, variance_b = map(to_torch, (a.weights, a.variances, b.weights, b.variances))
    share_a, share_b = weight_a / (weight_a + weight_b), weight_b / (weight_a + weight_b)
    log_variance = (share_a * variance_a + share_b * variance_b + share_a * share_b * distances / dims).log()
    total = variance_a + variance_b
    log_overlap = dims / 2 * (4 * (variance_a / total) * (variance_b / total)).log() - distances / (2 * total)
    overlap = log_overlap.clip(-math.log(MAX_LOSS)).exp()  # an exp that underflows is slow
    losses = weight_a * (dims / 2 * (log_variance - variance_a.log()) + (share_a + share_b * overlap).log())
    losses += weight_b * (dims / 2 * (log_variance - variance_b.log()) + (share_b + share_a * overlap).log())
    return np.fmin(to_numpy(losses), MAX_LOSS)
