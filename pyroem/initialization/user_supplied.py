"""Initial parameters from the user's mixture or means, and the initial background."""

from typing import Any

import numpy as np
import torch

from pyroem.core import Parameters
from pyroem.core.components import concatenate_components
from pyroem.data.sampling import get_row_weights
from pyroem.diagnostics import estimate_location_scale
from pyroem.distributions import SphericalMixture
from pyroem.model.mixture import INITIAL_BACKGROUND_WEIGHT
from pyroem.problems import MixtureProblem
from pyroem.utils.arrays import download_fields, to_numpy


class _InitialMeans(SphericalMixture):
    """A start of which the user gave only the means. Its weights and variances are placeholders."""


def convert_start(start: Any) -> Any:
    """Convert a `start` that is a `pyroem.nn.Mixture`, or means (*batch, K, D), to a mixture. Others pass through."""
    if isinstance(start, torch.nn.Module) and callable(get_mixture := getattr(start, "distribution", None)):
        return get_mixture().detach()
    if not isinstance(start, torch.Tensor | np.ndarray):
        return start
    means = start.detach() if isinstance(start, torch.Tensor) else torch.tensor(start.copy())
    means = means[:, None] if means.dim() == 1 else means
    if means.dim() < 2 or not means.numel() or means.is_complex():
        raise ValueError(f"start must hold real means of shape (K, D), but is {start.dtype} {tuple(start.shape)}")
    return _InitialMeans(None, means, 1.0, logits=[0.0] * means.shape[-2], validate_args=False)


def initialize_from_mixture(problem: MixtureProblem, mixture: SphericalMixture) -> Parameters:
    """The mixture, projected onto the problem's constraints. If the problem has a background, so must the mixture."""
    start = _to_parameters(problem, mixture if problem.has_background else mixture.clusters)
    if isinstance(mixture, _InitialMeans):
        start = _estimate_from_nearest_rows(problem, start)
    variances = start.variances[:, : problem.model.components]
    # Pooling variances that are already equal would change their last digit.
    return problem.constraints.project(start) if (variances == variances[:, :1]).all() else problem.project(start)


def anchor_background(problem: MixtureProblem, mixture: SphericalMixture) -> MixtureProblem:
    """The problem with a background, whose mean is that of the mixture's background if it has one."""
    anchor = estimate_location_scale(problem.data)
    if mixture.background is not None:
        anchor = anchor._replace(center=_to_parameters(problem, mixture).means[:, -1])
    return problem.with_background(anchor)


def append_background(problem: MixtureProblem, clusters: Parameters, row_mask: np.ndarray) -> Parameters:
    """The clusters, and a background with the weight and variance of the rows in `row_mask` (S, N), or a light one."""
    data, center, has_rows = problem.data, problem.background_mean, row_mask.any(-1, keepdims=True)
    weights = get_row_weights(data.block, data.batch_size) * np.where(has_rows, row_mask, INITIAL_BACKGROUND_WEIGHT)
    index, count = np.flatnonzero(weights.any(0)), weights.sum(-1, keepdims=True)
    squares = np.nansum(np.square(to_numpy(data.block.values)[:, index] - center), -1) / data.dims
    share, variance = count / data.total_weight[:, None], (weights[:, index] * squares).sum(-1, keepdims=True) / count
    # A light one starts twice as broad as the data, so that it does not become one of the clusters.
    background = Parameters(share / (1 - share), center, variance * np.where(has_rows, 1, 2))
    return problem.constraints.project(concatenate_components(clusters, background))


def _estimate_from_nearest_rows(problem: MixtureProblem, start: Parameters) -> Parameters:
    """Keep the means of `start`, and take each weight and variance from the rows that are nearest to that mean."""
    # The smallest variance that the data resolve makes the responsibilities hard.
    variances = start.variances * problem.constraints.variance_floor.max(-1, keepdims=True)
    means = problem.constraints.project_means(start.means)
    _, _, counts, _, squares, _ = problem.data.compute_statistics(Parameters(start.weights, means, variances))
    # One pseudo-row of the average scatter keeps a component with few rows from starting empty or collapsed.
    average_square = squares.sum(-1, keepdims=True) / counts.sum(-1, keepdims=True)
    return Parameters(counts + 1, means, (squares + average_square) / (problem.data.dims * (counts + 1)))


def _to_parameters(problem: MixtureProblem, mixture: SphericalMixture) -> Parameters:
    source = problem.data.source
    mixture, expected = mixture.matching(source.columns), (problem.model.components, source.dims)
    if mixture.means.shape[-2:] != expected:
        raise ValueError(
            f"The start has {mixture.means.shape[-2]} components in {mixture.means.shape[-1]} dimensions, "
            f"but the model has {expected[0]} and the rows have {expected[1]}"
        )
    if mixture.batch_shape not in ((), source.batch_shape):
        raise ValueError(
            f"The start has batch shape {tuple(mixture.batch_shape)}, but the data have {source.batch_shape}"
        )
    weights, _, variances = start = download_fields(mixture.expand(source.batch_shape).as_parameters())
    is_finite = all((abs(field) <= torch.finfo(source.dtype).max).all() for field in start)
    if not is_finite or (variances <= 0).any() or (weights < 0).any():
        raise ValueError("The start must have finite parameters, positive variances and no negative weight")
    return start
