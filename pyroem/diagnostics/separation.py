"""Whether one fit has found a distinct cluster that another has missed."""

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import compute_component_penalty, compute_squared_distances, gather_components
from pyroem.data import Data
from pyroem.data.sampling import assign_rows, get_row_weights
from pyroem.diagnostics.distinct_rows import to_row_counts
from pyroem.utils.arrays import to_numpy, to_torch

MIN_SEPARATION = 2  # times σ₁ + σ₂; the halves of a uniform distribution reach 1.73
_MIN_DIVERGENCE = 0.5  # nats per row; each of two equal clusters 4σ apart is at least 0.8 from their merger
_MAX_DIP_RATIO = 2 / 3  # of the density between two clusters to that at their means; at 4σ it is 1/3


def has_new_cluster(data: Data, mixture: Parameters, is_cluster: np.ndarray, reference: Parameters) -> np.ndarray:
    """(S,) whether `mixture` has a cluster that is separated from its others, and unlike any component of `reference`.

    Splitting a unimodal bulk gives no such cluster, however much likelihood it gains. Only the components where
    `is_cluster` (S, K) count, and the rows are in memory.
    """
    weights, means, variances = mixture
    ratios = variances[..., None] / reference.variances[:, None]
    offsets = compute_squared_distances(means, reference.means) / reference.variances[:, None]
    divergences = (data.dims * (ratios - 1 - np.log(ratios)) + offsets).min(-1) / 2  # Kullback–Leibler
    row_counts = to_row_counts(data, weights * data.total_weight[:, None])
    is_significant = row_counts * _MIN_DIVERGENCE > 2 * compute_component_penalty(1, data.row_counts[:, None])
    is_new = is_cluster & is_significant & (divergences > _MIN_DIVERGENCE)

    separations = compute_separations(mixture, is_cluster)
    nearest, separations = separations.argmin(-1), separations.min(-1)
    separations = np.where(is_new & np.isfinite(separations), separations, 0)
    if not (is_separated := separations.max(-1) > MIN_SEPARATION).any():
        return is_separated
    cluster = separations.argmax(-1)[:, None]
    return is_separated & _is_bimodal(data, mixture, np.concatenate([cluster, gather_components(nearest, cluster)], 1))


def compute_separations(mixture: Parameters, is_neighbor: np.ndarray) -> np.ndarray:
    """(S, K, K) ‖μ₁ − μ₂‖/(σ₁ + σ₂) from each component to the others where `is_neighbor` (S, K), and elsewhere ∞."""
    means, scales = mixture.means, np.sqrt(mixture.variances)
    separations = np.sqrt(compute_squared_distances(means, means)) / (scales[..., None] + scales[:, None])
    return np.where(is_neighbor[:, None] & ~np.eye(means.shape[1], dtype=bool), separations, np.inf)


def _is_bimodal(data: Data, mixture: Parameters, pair: np.ndarray) -> np.ndarray:
    """(S,) whether the rows of the components in `pair` (S, 2) have a dip in density between the two means.

    In many dimensions, the halves of an elongated cluster are far apart beside their spherical σ, but have no dip.
    """
    values, means = data.block.values, gather_components(mixture.means, pair)
    origin, axis = (to_torch(array).to(values) for array in (means[:, :1], means[:, 1:] - means[:, :1]))
    products = (values - origin) * axis
    positions = to_numpy(products.nansum(-1) / (axis.square() * ~products.isnan()).sum(-1))
    is_member = (assign_rows(data, mixture).component[:, None] == pair[..., None]).any(1)
    weights = get_row_weights(data.block, len(pair)) * is_member
    # Five bins, of which the first and the last are centred on the means.
    histogram = np.einsum("sn,sbn->sb", weights, (4 * positions[:, None]).round() == np.arange(5)[:, None])
    return histogram[:, 1:-1].min(-1) < _MAX_DIP_RATIO * histogram[:, ::4].min(-1)
