"""Bounds on floating-point rounding error, and corrections for it. Exact arithmetic would need none of them."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.data import Data
from pyroem.kernels import TorchKernel
from pyroem.kernels.torch import MAX_PRODUCT_ERROR
from pyroem.optimizers.solution import CONVERGED, Solution
from pyroem.problems import MixtureProblem
from pyroem.utils import batches
from pyroem.utils.arrays import to_torch, zero_nonfinite

_MIN_DIGIT_FRACTION = 0.6  # of the dtype's significant digits, which an updated variance must retain
_MATMUL_VARIANCE_ERROR = 1e-6  # of an updated variance relative to the old one, if matrix products computed the sums


def compute_error_bound(data: Data) -> float:
    """A bound on the rounding error of the objective, in nats per row."""
    return 8 * data.eps * (data.dims + 4) + MAX_PRODUCT_ERROR * data.dims


def estimate_noise(data: Data, max_noise: float = 2e-6) -> float:
    """The typical rounding error in nats per row, and so the smallest detectable gain.

    The formula and `max_noise` are empirical: the errors of different rows mostly cancel.
    """
    return max(data.eps * (8 + data.dims) / 512, min(data.eps * data.dims / data.row_count**0.5, max_noise))


def refine_variances(problem: MixtureProblem, statistics: Statistics, old: Parameters, new: Parameters) -> Parameters:
    """Repeat the M-step from `old` to `new` if a variance has lost precision to cancellation.

    That happens when a mean moves by many times its new σ. That component's sums are recomputed about its new mean.
    """
    element_counts = problem.data.dims * statistics.counts
    cancellation_error = statistics.squares * problem.data.eps ** (1 - _MIN_DIGIT_FRACTION)
    error = cancellation_error + _MATMUL_VARIANCE_ERROR * old.variances * element_counts
    if not np.count_nonzero(is_imprecise := new.variances * element_counts < error):
        return new
    index = np.flatnonzero(is_imprecise.any(-1))
    recentered = old._replace(means=np.where(is_imprecise[..., None], new.means, old.means))
    # Each imprecise component becomes a one-component mixture, whose row weights are its responsibilities.
    components = Parameters(
        np.ones((is_imprecise.sum(), 1)), new.means[is_imprecise][:, None], old.variances[is_imprecise][:, None]
    )
    elements_per_row = max(old.weights[index].size, components.means.size // 4)
    recomputed = problem.data.select_mixtures(index).sum_over_chunks(
        _compute_component_statistics, elements_per_row, batches.take(old, index), is_imprecise[index], components
    )
    # Rescale to the original counts, which determine the weights and differ from the recomputed ones by rounding.
    scale = zero_nonfinite(statistics.counts[is_imprecise] / recomputed.counts[:, 0])
    offsets, squares = np.copy(statistics.offsets), np.copy(statistics.squares)
    offsets[is_imprecise] = scale[:, None] * recomputed.offsets[:, 0]
    squares[is_imprecise] = scale * recomputed.squares[:, 0]
    return problem.m_step(statistics._replace(offsets=offsets, squares=squares), recentered)


def _compute_component_statistics(
    data: Data, rows: Rows, old: Parameters, mask: np.ndarray, components: Parameters
) -> Statistics[Tensor]:
    """The statistics of the components in `mask` (B, K) under `old`'s responsibilities, centred on `components`."""
    mixture_index, component_index = (to_torch(index, rows.values.device) for index in mask.nonzero())
    responsibilities = data.score_rows(rows, old, "responsibilities")[0][mixture_index, :, component_index]
    rows = data.attach_dataset_index(rows).gather_per_mixture()
    if (weights := rows.get_informative_weights()) is not None:
        responsibilities *= weights[mixture_index % len(weights)]
    # A narrow component has few non-zero responsibilities, so gather only the rows that have one, with padding.
    max_row_count = max(1, int(responsibilities.count_nonzero(-1).max()))
    responsibilities, row_index = responsibilities.topk(max_row_count, sorted=False)
    values = rows.values[(mixture_index % len(rows.values))[:, None], row_index]
    weighted_rows = Rows(values, responsibilities, missing=rows.missing)
    return TorchKernel(components, values.device).compute_statistics(weighted_rows)


def find_stalled_fits(
    problem: MixtureProblem,
    solution: Solution,
    min_spacing: float = 3e-4,
    min_step_count: int = 8,
    min_entropy: float = 0.1,
) -> np.ndarray:
    """The indices of the converged fits whose steps may have been smaller than the float spacing at their means.

    A fit can stall if that spacing exceeds `min_spacing` times σ, and EM is slow: it took `min_step_count` steps, or
    its components overlap by `min_entropy` nats per row, so that the search may have stalled before it. The defaults
    come from comparing slow float32 fits at large offsets with the same fits in float64.
    """
    _, means, variances = solution.parameters
    spacings = abs(means).max(-1) * problem.data.eps / np.sqrt(variances)
    # A spacing of σ or more indicates a collapse, not a stall.
    can_stall = ((spacings > min_spacing) & (spacings < 1)).any(-1) & (problem.constraints.mean_dtype is not None)
    is_overlapping = solution.statistics.entropy > min_entropy * problem.data.total_weight
    is_slow = is_overlapping | (solution.step_counts >= min_step_count)
    return np.flatnonzero(can_stall & is_slow & (solution.status == CONVERGED))


def with_unrounded_means(problem: MixtureProblem) -> MixtureProblem:
    """The problem with float64 means, and a kernel that preserves their precision."""
    return replace(problem, data=replace(problem.data, kernel=TorchKernel), has_float64_means=True)
