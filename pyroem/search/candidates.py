"""Narrow components on rows, and what each would gain by joining a mixture."""

import math
from typing import NamedTuple

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import concatenate_components, gather_components
from pyroem.data import Data
from pyroem.data.sampling import (
    Assignment,
    assign_rows,
    draw_stratified_indices,
    gather_rows,
    get_row_weights,
    impute_column_means,
)
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchConfig
from pyroem.utils.arrays import to_numpy, zero_nonfinite

_VARIANCE_RATIOS = 0.012, 0.6  # of a candidate to its row's component, in up to three dimensions
_CANDIDATE_WEIGHT = 1 / 16  # of one row, with which a candidate hardly changes the mixture
_MAX_WEIGHT = 0.25  # of a new component


class Candidates(NamedTuple):
    """Each field has shape (B, M, ...)."""

    means: np.ndarray
    variances: np.ndarray
    log_prob: np.ndarray  # of the row, under the mixture
    component: np.ndarray  # the row's likeliest
    row_weights: np.ndarray


def draw_candidates(
    problem: MixtureProblem, parameters: Parameters, count: int, rng: np.random.Generator
) -> Candidates:
    """`count` candidates on random rows in memory."""
    index = draw_stratified_indices(problem.data.block, problem.data.total_weight, count, rng)
    return build_candidates(problem, parameters, assign_rows(problem.data, parameters), index, rng)


def build_candidates(
    problem: MixtureProblem,
    parameters: Parameters,
    assignment: Assignment,
    index: np.ndarray,
    rng: np.random.Generator,
    variance_ratios: np.ndarray | None = None,
) -> Candidates:
    """On the rows at `index` (B, M), with those `variance_ratios` to their components, or with random ones."""
    data, (low, high) = problem.data, _VARIANCE_RATIOS
    if variance_ratios is None:
        # In more dimensions a smaller difference of variance is detectable.
        variance_ratios = high * (low / high) ** (rng.random(index.shape) * min(1, (3 / data.dims) ** 0.5))
    log_prob, component = gather_components(assignment, index)
    variances = np.maximum(gather_components(parameters.variances, component) * variance_ratios, problem.variance_floor)
    means = to_numpy(gather_rows(impute_column_means(data.block), index).values).astype(float)
    row_weights = gather_components(get_row_weights(data.block, data.batch_size), index)
    return Candidates(means, variances, log_prob, component, row_weights)


def estimate_gains(
    data: Data, parameters: Parameters, candidates: Candidates, config: SearchConfig
) -> tuple[np.ndarray, np.ndarray]:
    """(B, M) the nats that each candidate would gain, and the weight that it would take.

    All the candidates join the mixture with a negligible weight, for one E-step. A candidate's count then gives the
    ratio of the rows around it to the expected ones.
    """
    means, variances, log_prob, _, row_weights = candidates
    total, dims = data.total_weight[:, None], means.shape[-1]
    row_share = np.maximum(row_weights, np.finfo(np.float32).tiny) / total
    weights = np.minimum(row_share, 1 / data.row_count) * _CANDIDATE_WEIGHT
    extended = concatenate_components(parameters, Parameters(weights, means, variances))
    counts = data.compute_statistics(extended).counts[:, -means.shape[1] :]

    # The row that a candidate is centred on is no evidence.
    log_peak = -dims / 2 * np.log(2 * math.pi * variances) - log_prob
    ratios = np.maximum((counts - row_weights / (1 + np.exp(-log_peak) / weights)) / (weights * total), 1)
    expected = np.minimum(np.maximum(np.exp(dims / 2 * math.log(2) - log_peak), row_share), _MAX_WEIGHT)
    # Where hardly any rows were expected, the count saturates, and the densities give the gain.
    excess = weights * (ratios - 1)
    poisson_gains = expected * (ratios * np.log(ratios) - ratios + 1)
    gains = zero_nonfinite(np.maximum(poisson_gains, excess * (log_peak - dims / 2 + np.log(excess) - 1))) * total
    return gains - config.selection_bias * row_weights, (expected * (ratios - 1)).clip(2 * row_share, _MAX_WEIGHT)
