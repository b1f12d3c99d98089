"""`bootstrap`: standard errors and intervals."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.data import Data
from pyroem.data.sampling import get_row_weights
from pyroem.data.source import InMemorySource, SliceableSource, concatenate_blocks
from pyroem.distributions import SphericalMixture
from pyroem.fitting import Fit
from pyroem.fitting.config import spawn_generators
from pyroem.fitting.programs import ProgramFit
from pyroem.initialization.matching import match_components
from pyroem.optimizers import EM, GradientMAP, Optimizer, as_optimizer, loop
from pyroem.optimizers.solution import CONVERGED
from pyroem.problems import MixtureProblem, ProgramProblem
from pyroem.tools import program_replicates, rebinding
from pyroem.tools.calibration import ClusterSizes
from pyroem.utils import batches, checks
from pyroem.utils.arrays import disable_autograd_and_autocast, to_float64, to_numpy, to_torch
from pyroem.utils.formatting import format_table

_MAX_BATCH_WEIGHT_COUNT = 2**21  # row weights in one batch of replicates, which bounds the memory
# In nats per row and in total: far below the half nat per parameter by which a replicate differs from the fit.
_MAX_ROW_TOLERANCE, _MAX_TOTAL_TOLERANCE = 1e-5, 1e-3


class Estimate(NamedTuple):
    """One parameter's value, standard error and interval. Each has the shape of the parameter."""

    value: Tensor
    standard_error: Tensor
    lower: Tensor
    upper: Tensor


@dataclass(frozen=True, repr=False)
class Uncertainty:
    """What `bootstrap` returns. It prints as a table.

    Attributes:
        weights, means, variances: an `Estimate` each, of shapes (*batch, K), (*batch, K, D) and (*batch, K).
        level: the nominal coverage of the intervals.
        replicates: the refits, a mixture with batch shape (R, *batch), with components in the fit's order.
        used: (R, *batch), True for the replicates that converged. The estimates use only those.
    """

    weights: Estimate
    means: Estimate
    variances: Estimate
    level: float
    replicates: SphericalMixture
    used: Tensor

    def __getitem__(self, name: str) -> Estimate:
        """The estimate of "weights", "means" or "variances", as for a program's site."""
        return self._get_estimates()[name]

    def _get_estimates(self) -> dict[str, Estimate]:
        return {name: getattr(self, name) for name in Parameters._fields}

    def __repr__(self) -> str:
        return _format_estimates(self._get_estimates(), self.level)


@dataclass(frozen=True, repr=False, eq=False)
class ProgramUncertainty(Mapping[str, Estimate]):
    """What `bootstrap` returns for a program: a mapping from each name in `fit.values` to its `Estimate`.

    Attributes:
        level: the nominal coverage of the intervals.
        replicates: the refitted values (R, ...) by name, with components in the fit's order.
        used: (R,) True for the replicates that converged. The estimates use only those.
    """

    estimates: dict[str, Estimate]
    level: float
    replicates: dict[str, Tensor]
    used: Tensor

    def __getitem__(self, name: str) -> Estimate:
        return self.estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    def __repr__(self) -> str:
        return _format_estimates(self, self.level)


def _format_estimates(estimates: Mapping[str, Estimate], level: float, max_entry_count: int = 20) -> str:
    lines = [
        (f"{name}{list(index) or ''}", *(f"{column[index]:.5g}" for column in estimate))
        for name, estimate in estimates.items()
        for index in itertools.islice(np.ndindex(estimate.value.shape), max_entry_count)
    ]
    return format_table(("", "value", "standard error", f"{level:.0%} from", "to"), lines)


def bootstrap(
    x: Any,
    fit: Fit | ProgramFit,
    replicates: int = 500,
    *,
    level: float = 0.95,
    optimizer: Optimizer | None = None,
    sample_weight: Any = None,
    labels: Any = None,
    seed: int | None = None,
) -> Uncertainty | ProgramUncertainty:
    """Draw random row weights, refit from `fit` in batches, and return standard errors and intervals.

    The weights get percentile intervals. Those of the means and variances are calibrated to each cluster's size.
    A program's sites get percentile intervals, and its groups are resampled whole.

    Args:
        x, sample_weight, labels: as they were passed to `fit`. Row weights are counts.
        replicates: R, the number of resamples, at most 1,000,000.
        level: the nominal coverage of the intervals.
        optimizer: by default EM, or `GradientMAP` for a custom prior.

    Raises:
        ValueError: if `fit` is collapsed, or was not fitted to these data.

    Warns:
        ConvergenceWarning: if more than 1% of the replicates are excluded because they did not converge.
    """
    rebinding.require_map_fit("bootstrap", fit)
    checks.validate_integer("replicates", replicates, 2, checks.MAX_REPLICATES)
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}")
    if isinstance(fit, ProgramFit):
        program_problem = rebinding.rebind_program("bootstrap", x, fit, sample_weight, labels, needs_groups=True)
        return _bootstrap_program(program_problem, fit, replicates, level, optimizer, seed)
    batch_shape, device = fit.mixture.batch_shape, fit.mixture.means.device
    source = rebinding.open_fitted_rows(x, fit, sample_weight, labels)
    if not isinstance(source, SliceableSource):
        raise TypeError(f"x must be rows in memory, not a stream ({type(x).__name__}). Load it into an array.")
    problem, start = rebinding.rebind_mixture("bootstrap", source, fit, copies=replicates)
    tol = _choose_tolerance(problem.data)
    optimizer = as_optimizer(optimizer or (GradientMAP(tol=tol) if fit.model.overridden() else EM(tol=tol)))
    rng = spawn_generators(seed, 1)[0]

    with disable_autograd_and_autocast(source.device):
        rows = concatenate_blocks(list(problem.data.source.iterate_blocks()), source.device)
        chunk_size = max(1, _MAX_BATCH_WEIGHT_COUNT // (problem.data.batch_size * problem.data.row_count))
        chunks = [
            _fit_replicates(problem, rows, start, min(chunk_size, replicates - offset), optimizer, rng)
            for offset in range(0, replicates, chunk_size)
        ]

    parameters, converged_masks = zip(*chunks, strict=True)
    shape = (replicates, *batch_shape)
    refits = SphericalMixture.from_parameters(
        batches.concatenate(parameters), shape, source.dtype, device, problem.has_background, fit.columns
    )
    is_converged = to_torch(np.concatenate(converged_masks), source.device).view(shape)
    _warn_if_excluded(is_converged)

    weights, means, variances = (
        _estimate_by_percentiles(getattr(fit.mixture, name), getattr(refits, name), is_converged, level)
        for name in Parameters._fields
    )
    log_errors = _estimate_by_percentiles(variances.value.log(), refits.variances.log(), is_converged, level)[1]
    with disable_autograd_and_autocast(source.device):
        sizes = ClusterSizes.from_parameters(problem, start)
        margins = sizes.compute_mean_margins(_to_array(means.standard_error, sizes.is_mean_free.shape), level)
        bounds = sizes.compute_variance_bounds(_to_array(log_errors, sizes.row_counts.shape), level)
    margins = to_torch(margins).to(means.value).view_as(means.value)
    bounds = np.where(sizes.is_variance_free, bounds.clip(problem.variance_floor), bounds)
    lower, upper = to_torch(bounds).to(variances.value).view(2, *variances.value.shape)
    means = means._replace(lower=means.lower - margins, upper=means.upper + margins)
    return Uncertainty(weights, means, variances._replace(lower=lower, upper=upper), level, refits, is_converged)


def _bootstrap_program(
    problem: ProgramProblem, fit: ProgramFit, count: int, level: float, optimizer: Optimizer | None, seed: int | None
) -> ProgramUncertainty:
    optimizer = as_optimizer(optimizer or EM(tol=_choose_tolerance(problem.data)))
    draw_weights = functools.partial(_draw_row_weights, rng=spawn_generators(seed, 1)[0])
    # Each replicate holds its row weights, and a Hessian or a history of steps.
    chunk_size = max(1, _MAX_BATCH_WEIGHT_COUNT // (fit.rows + 32 * fit.free_parameters))
    chunks = [
        program_replicates.fit_replicates(problem, min(chunk_size, count - offset), optimizer, draw_weights)
        for offset in range(0, count, chunk_size)
    ]
    is_converged = to_torch(np.concatenate([mask for _, mask in chunks]), fit.log_likelihood.device)
    _warn_if_excluded(is_converged)
    values = fit.values
    refits = {name: torch.cat([chunk[name] for chunk, _ in chunks]).to(values[name]) for name in values}
    estimates = {
        name: _estimate_by_percentiles(value, refits[name], is_converged.to(value.device), level)
        for name, value in values.items()
    }
    return ProgramUncertainty(estimates, level, refits, is_converged)


def _choose_tolerance(data: Data) -> float:
    return min(_MAX_ROW_TOLERANCE, _MAX_TOTAL_TOLERANCE / float(data.total_weight.max()))


def _warn_if_excluded(is_converged: Tensor) -> None:
    if (excluded_fraction := 1 - is_converged.double().mean(0).min()) > 0.01:
        checks.warn(
            f"{excluded_fraction:.0%} of the replicates did not converge, and were left out, so the intervals are too "
            "narrow. Some component is weakly identified: use fewer components, or raise the optimizer's max_iter.",
            checks.ConvergenceWarning,
        )


def _draw_row_weights(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return Dirichlet row weights (Rubin, 1981) with the totals of the counts `weights` (B, N), so no row is copied.

    Unlike multinomial counts, these are never 0, so every replicate includes a small cluster.
    """
    draws = rng.standard_exponential(weights.shape) if (weights == 1).all() else rng.standard_gamma(weights)
    return draws * (weights.sum(-1, keepdims=True) / draws.sum(-1, keepdims=True))


def _estimate_by_percentiles(value: Tensor, replicates: Tensor, is_used: Tensor, level: float) -> Estimate:
    """Summarise the `replicates` (R, *value.shape) of `value` where `is_used` (R, *batch). Without any, it is NaN."""
    draws = to_float64(replicates)
    draws = draws.masked_fill(~is_used.view(*is_used.shape, *[1] * (draws.dim() - is_used.dim())), torch.nan)
    counts = (~draws.isnan()).sum(0)
    variance = (draws - draws.nanmean(0)).square().nansum(0) / (counts - 1)
    # NumPy would warn about a parameter without replicates, which `bootstrap` reports itself.
    bounds = np.nanquantile(
        to_numpy(draws.where(counts > 0, 0)), [(1 - level) / 2, (1 + level) / 2], 0, method="weibull"
    )
    columns = torch.cat([variance.sqrt()[None], to_torch(bounds, draws.device)]).where(counts > 0, torch.nan)
    return Estimate(value.detach(), *columns.to(value))


def _to_array(tensor: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    return to_numpy(to_float64(tensor)).reshape(shape)


def _fit_replicates(
    problem: MixtureProblem,
    rows: Rows,
    start: Parameters,
    replicate_count: int,
    optimizer: Optimizer,
    rng: np.random.Generator,
) -> tuple[Parameters, np.ndarray]:
    """Fit `replicate_count` replicates of every data set. Returns their parameters, and whether each converged."""
    data = problem.data
    batch_index = np.arange(replicate_count * data.batch_size)
    dataset_index = batch_index % data.batch_size
    weights = get_row_weights(rows._replace(weights=rows.get_informative_weights()), data.batch_size)[dataset_index]
    draws = _draw_row_weights(weights, rng)
    source = InMemorySource(rows._replace(weights=torch.from_numpy(draws).to(rows.values)), batch_index.shape)
    summary = data.summary._replace(
        total_weight=data.summary.total_weight[dataset_index],
        preceding_weight=data.summary.preceding_weight[dataset_index],
        is_weighted=True,
    )
    replicate_problem = problem.with_data(replace(data, source=source, summary=summary, dataset_index=batch_index))
    start = batches.take(start, dataset_index)
    solution = loop.solve(optimizer, replicate_problem, start)
    return match_components(problem, solution.parameters, start), solution.status == CONVERGED
