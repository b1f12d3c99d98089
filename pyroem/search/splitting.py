"""Splitting the components whose rows form two groups: side by side, or one around the other."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.linalg import vector_norm

from pyroem.core import Parameters
from pyroem.core.components import compute_lower_median, gather_components, make_batch_index
from pyroem.data import Data
from pyroem.data.sampling import MAX_UNSAMPLED_RATIO, assign_rows, find_rows_at_positions, gather_rows, get_row_weights
from pyroem.problems import MixtureProblem
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy, to_torch, zero_nonfinite

_POWER_STEP_COUNT = 5
_RADIAL_ROW_COUNT = 48  # of a component, to compare their distances from its mean
_MIN_VARIANCE_RATIO = 1 / 8  # of a half to its component, side by side; the square of this for an inner half
_BREADTH_GAIN = 0.01  # nats per row for each multiple of the median variance, which ranks splits without structure


class Splits(NamedTuple):
    """The best split of each component."""

    offsets: np.ndarray  # (B, K, D) from its mean to the mean of one half of its rows
    variance_ratios: np.ndarray  # (B, K) of the inner half's variance to the component's, or 1 if side by side
    gains: np.ndarray  # (B, K) estimated, in nats

    def perturb(self, rng: np.random.Generator) -> "Splits":
        """With noise on the gains, so that another attempt splits other components."""
        return self._replace(gains=self.gains * rng.lognormal(size=self.gains.shape))


def split_components(problem: MixtureProblem, parameters: Parameters, splits: Splits, count: int) -> Parameters:
    """Split the `count` components that gain most. One half keeps its index, and the other becomes a last cluster."""
    index = (-splits.gains).argsort()[:, :count]
    (weights, means, variances), (offsets, ratios, _) = (gather_components(t, index) for t in (parameters, splits))
    variances = np.maximum(variances - np.square(offsets).mean(-1), variances * _MIN_VARIANCE_RATIO)
    grown = problem.append_clusters(parameters, Parameters(weights / 2, means - offsets, variances * (2 - ratios)))
    halves = Parameters(weights / 2, means + offsets, variances * ratios)
    return problem.project(batches.put(grown, make_batch_index(index), halves, in_place=True))


def find_splits(
    problem: MixtureProblem,
    parameters: Parameters,
    is_excluded: np.ndarray,
    rng: np.random.Generator,
    uses_axes: bool = True,
) -> Splits:
    """Split each cluster's rows along their leading axis or, if that gains more, into the inner and the outer ones.

    Components where `is_excluded` (B, K) gain nothing. Without `uses_axes`, only the second kind is tried.
    """
    _, means, variances = parameters
    dims, scales = means.shape[-1], np.sqrt(variances)
    row_count = count_axis_rows(dims) if uses_axes else _RADIAL_ROW_COUNT
    values, counts = _draw_component_rows(problem.data, parameters, row_count, rng)
    centers, units, initial_axes = (
        to_torch(array.reshape(len(values), 1, -1)).to(values)
        for array in (means, scales, rng.random(means.shape) - 0.5)
    )
    residuals, observed_dims = values.sub_(centers).div_(units), dims
    if problem.data.source.missing:
        observed_dims, residuals = to_numpy(residuals.isfinite().sum(-1)).clip(1), residuals.nan_to_num_(0, 0, 0)
    squares = to_numpy(vector_norm(residuals, dim=-1)) ** 2

    offsets, gains, ratios = np.zeros_like(means), np.zeros_like(counts), np.ones_like(counts)
    if uses_axes:
        offsets = zero_nonfinite(to_numpy(_find_half_means(residuals, initial_axes)).reshape(means.shape).astype(float))
        explained = zero_nonfinite(np.square(offsets).sum(-1) / squares.mean(-1).reshape(counts.shape)).clip(0, 0.999)
        # The halves of a Gaussian explain 2/π of the variance along the axis. Only the excess is structure.
        gains = (dims / 2 * (math.log1p(-2 / math.pi / dims) - np.log1p(-explained))).clip(0)
        gains += (variances / compute_lower_median(variances)).clip(0, 10) * _BREADTH_GAIN
    if not problem.model.tied_variance:
        squares = np.sort(squares / observed_dims)
        inner = squares[:, : (squares.shape[1] + 1) // 2].mean(-1) / squares.mean(-1)
        inner = inner.reshape(counts.shape).clip(_MIN_VARIANCE_RATIO**2, 1)
        # Telling the halves apart costs one bit per row, which is more than the halves of a Gaussian gain.
        radial_gains = -dims / 4 * np.log(inner * (2 - inner)) - math.log(2)
        is_radial = radial_gains > gains
        offsets, ratios = offsets * ~is_radial[..., None], np.where(is_radial, inner, 1)
        gains = np.where(is_radial, radial_gains, gains)
    gains = counts * gains * ~is_excluded
    gains[:, problem.count_clusters(parameters) :] = -1
    return Splits(offsets * scales[..., None], ratios, gains)


def count_axis_rows(dims: int) -> int:
    """The rows of a component from which its leading axis is estimated."""
    return 8 * max(_RADIAL_ROW_COUNT, dims)


def _draw_component_rows(
    data: Data, parameters: Parameters, max_count: int, rng: np.random.Generator
) -> tuple[Tensor, np.ndarray]:
    """(B·K, M, D) up to `max_count` draws from the rows of each component, and (B, K) the weight of all those rows."""
    (batch_size, component_count, dims), component = parameters.means.shape, assign_rows(data, parameters).component
    rows = data.attach_dataset_index(data.block).gather_per_mixture()
    weights, row_count = get_row_weights(rows, batch_size), component.shape[1]
    slots = component + component_count * np.arange(batch_size)[:, None]
    counts = np.bincount(slots.ravel(), weights.ravel(), parameters.weights.size).reshape(batch_size, -1)
    order = component.astype(np.min_scalar_type(component_count)).argsort(kind="stable")  # a radix sort
    size = min(max_count, math.ceil(MAX_UNSAMPLED_RATIO * row_count / component_count))
    positions = counts.cumsum(-1)[..., None] - counts[..., None] * ((np.arange(size) + rng.random(size)) / size)[::-1]
    sorted_weights = None if rows.weights is None else gather_components(weights, order)
    index = gather_components(
        order, find_rows_at_positions(row_count, sorted_weights, positions.reshape(batch_size, -1))
    )
    return gather_rows(rows._replace(weights=None), index).values.view(-1, size, dims), counts


def _find_half_means(residuals: Tensor, axes: Tensor) -> Tensor:
    """Power iteration from `axes` (S, 1, D). Its last step uses signs alone, which makes it a step of 2-means."""
    columns, row_count = residuals.mT, residuals.shape[1]
    for _ in range(_POWER_STEP_COUNT):
        axes = axes.bmm(columns).bmm(residuals).div_(row_count)
    return axes.bmm(columns).sign_().bmm(residuals).div_(row_count)
