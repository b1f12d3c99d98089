"""Single-pass fitting: stepwise EM that keeps a reservoir sample, and refits on it when the data drift."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyroem.core import Parameters, Rows, Statistics
from pyroem.core.constraints import compute_rounding_floor
from pyroem.data import Data, Source
from pyroem.data.compaction import drop_weightless_rows
from pyroem.data.passes import RowCounter
from pyroem.data.profile import ProfileSample
from pyroem.data.reservoir import Reservoir
from pyroem.data.source import InMemorySource, concatenate_blocks
from pyroem.data.summary import DataSummary, validate_rows
from pyroem.diagnostics import RobustLocationScale
from pyroem.fitting.config import FitConfig
from pyroem.fitting.pipeline import solve, warn_if_collapsed
from pyroem.fitting.progress import ProgressMonitor, Step
from pyroem.fitting.results import Fit
from pyroem.initialization.matching import match_components
from pyroem.kernels import Kernel, TorchKernel, choose_kernel
from pyroem.model import MixtureModel
from pyroem.optimizers.online import OnlineEM, RunningAverage
from pyroem.optimizers.regularized import add_variance, create_em
from pyroem.problems import MixtureProblem, State
from pyroem.utils.arrays import disable_autograd_and_autocast, download_fields, get_supported_dtype, to_numpy, to_torch

_MIN_STEP_ROW_COUNT = 4096  # amortises the call overhead of a step
# Tuned on sorted and drifting streams, to refit rarely and still end near the fit of all the rows.
_DRIFT_Z_SCORE = 6  # the standard errors by which new rows must fit worse than expected
_NOISE_GAIN_PER_PARAMETER = 1.5  # the nats that an EM step on a sample can gain from sampling noise
_REFIT_TOLERANCE = 0.005  # the loss in nats per row above which the mixture is refitted
_STALENESS_CHECK_INTERVAL = 0.1  # the sum of the step sizes between two checks
_DRIFT_REFIT_GROWTH = 1.1  # the factor by which the row count grows between two refits of drifting data


def fit_online(
    config: FitConfig,
    model: MixtureModel,
    source: Source,
    options: OnlineEM,
    rngs: list[np.random.Generator],
    progress: bool | None,
    callback: Callable[[Step], Any] | None,
) -> Fit:
    """Fit the warm-up rows with the pipeline, and the rest with stepwise EM, which uses the last of `rngs`."""
    warm_up_source, remaining_chunks = _split_source(
        drop_weightless_rows(source), max(options.warm_up, model.components)
    )
    problem = MixtureProblem.from_source(model, warm_up_source)
    history = []  # the mean log-likelihood per row
    with ProgressMonitor(problem, progress, callback) as monitor:
        problem, solution = solve(problem, config, rngs[:-1])
        result = Fit.of(problem, solution)
        online_state = OnlineEMState(result, model, warm_up_source.iterate_chunks(), rngs[-1], options.decay)
        averages = itertools.chain([online_state.average], online_state.update_from_chunks(remaining_chunks, source))
        for index, average in enumerate(averages):
            history.append(average.statistics.log_likelihood.item())
            state = State(average.parameters, history[-1] * average.problem.data.total_weight)
            monitor.problem = average.problem
            monitor(index, lambda state=state: state)  # type: ignore[misc]
    if len(history) > 1:
        problem, solution, result = average.problem, average.to_solution(), online_state.build_fit()
        log_prior = result.model.log_prior(*to_torch(average.parameters, source.device))
        result = replace(result, history=result.observations * log_prior.new_tensor(history) + log_prior)
    warn_if_collapsed(problem, solution, config.is_warm)
    output_dtype = get_supported_dtype(source.output_device, source.dtype)
    return replace(result, mixture=result.mixture.to(source.output_device, output_dtype))


class OnlineEMState:
    """The running average of stepwise EM, a sample of all the rows seen, and the state of drift detection.

    Args:
        fit: the fit of the warm-up rows.
        model: the user's model, with `background` unresolved, so that a refit can add a background.
        warm_up_chunks: the warm-up rows. If None, rows are sampled from `fit` instead.
        added_variance: what each M-step adds to the variances, as scikit-learn's `reg_covar`.
    """

    def __init__(
        self,
        fit: Fit,
        model: MixtureModel,
        warm_up_chunks: Iterable[Rows] | None,
        rng: np.random.Generator,
        decay: float = OnlineEM.decay,
        added_variance: float = 0.0,
    ) -> None:
        self.model, self.rng, self.decay, self.added_variance = model, rng, decay, added_variance
        self.reservoir = Reservoir(_compute_reservoir_capacity(fit, model.components), rng)
        self.low_likelihood_blocks: list[Rows] = []
        self.threshold_multiplier, self.is_drifting = 1.0, False
        self._reset_average(fit, fit.rows)
        for chunk in warm_up_chunks or [self._sample_synthetic_rows(fit)]:
            self._store_rows(chunk)

    def build_fit(self) -> Fit:
        """Return the current fit. Its log-likelihood is an estimate, from rows scored before their update."""
        return replace(Fit.of(self.average.problem, self.average.to_solution()), passes=1)

    def update_from_chunks(self, chunks: Iterable[Rows], source: Source) -> Iterator[RunningAverage]:
        """Take stepwise EM steps on `chunks` of `source`, and yield the running average after each step."""
        for chunk in chunks:
            validate_rows(source, chunk, self.average.problem.data.row_count, self.model.components)
            step_row_count = self._compute_step_row_count()
            for offset in range(0, chunk.values.shape[1], step_row_count):
                block = chunk.take(slice(offset, offset + step_row_count))
                with disable_autograd_and_autocast(source.device):
                    kernel = _create_kernel(chunk, self.average.parameters)
                    self._update_from_block(block, download_fields(kernel.compute_statistics(block)))
                yield self.average

    def _reset_average(self, fit: Fit, row_count: int) -> None:
        self.average = _build_running_average(fit, row_count)
        self.step_size_sum = 0.0  # since the last refit or staleness check
        self.row_count_at_refit, self.refit_sample_size = row_count, fit.rows

    def _sample_synthetic_rows(self, fit: Fit) -> Rows:
        """Sample rows from `fit.mixture`, with weights that sum to `fit.observations`."""
        generator = torch.Generator(fit.mixture.means.device).manual_seed(int(self.rng.integers(2**62)))
        values = fit.mixture.sample_with_components((1, min(fit.rows, self.reservoir.capacity)), generator)[0]
        weights = torch.full_like(values[..., 0], fit.observations.item() / values.shape[1])
        return Rows(values, weights, missing=fit.missing != "raise")

    def _compute_step_row_count(self, min_rows_per_component: int = 32, row_fraction: float = 1 / 200) -> int:
        """Return `row_fraction` of the rows seen, capped at the reservoir's capacity, or the minimum if larger."""
        min_row_count = max(_MIN_STEP_ROW_COUNT, min_rows_per_component * self.model.components)
        proportional_row_count = int(self.average.problem.data.row_count * row_fraction)
        return max(min_row_count, min(proportional_row_count, self.reservoir.capacity))

    def _update_from_block(self, block: Rows, statistics: Statistics) -> None:
        """Take one step with the `statistics` of `block`, and refit if drift is detected or a refit is due."""
        _, row_count, dims = block.values.shape
        statistics = add_variance(statistics, self.added_variance)
        variances = self.average.parameters.variances
        block_weight, window_weight = float(statistics.counts.sum()), self._compute_window_weight()
        step_size = block_weight / (block_weight + window_weight)
        self.average = self.average.take_step(statistics, row_count, step_size)
        self.step_size_sum += step_size

        # The nats by which the block fits worse than rows sampled from the mixture would.
        excess_loss = (statistics.squares / variances).sum() / 2 - block_weight * dims / 2
        noise_bound = _DRIFT_Z_SCORE * block_weight * (dims / row_count) ** 0.5
        is_drift_detected = excess_loss > self.threshold_multiplier * (_REFIT_TOLERANCE * window_weight + noise_bound)
        if is_drift_detected or self._is_refit_due():
            self._refit_sample(block, is_drift_detected)
        elif self.step_size_sum >= _STALENESS_CHECK_INTERVAL and not self.is_drifting and self._check_staleness(block):
            self.is_drifting = True
            self._refit_sample(block)
        else:
            self.reservoir.add_block(block)

    def _is_refit_due(self) -> bool:
        """Refits follow a geometric schedule in the row count, while the data drift or the reservoir is not full."""
        if not self.is_drifting and self.row_count_at_refit >= self.reservoir.capacity:
            return False
        growth_factor = _DRIFT_REFIT_GROWTH if self.is_drifting else 2
        return self.average.problem.data.row_count >= growth_factor * self.row_count_at_refit

    def _compute_window_weight(self) -> float:
        """Return the row weight that the average represents. Its decay per row does not depend on the batching."""
        summary = self.average.problem.data.summary
        refit_fraction = min(1, max(self.refit_sample_size, _MIN_STEP_ROW_COUNT) / summary.row_count)
        return summary.total_weight.item() * (1 if self.is_drifting else refit_fraction ** (1 - self.decay))

    def _build_sample(self, latest_block: Rows) -> Rows:
        """Return a weighted sample of all the rows seen, with `latest_block` at its original weights."""
        blocks = [*self.reservoir.get_sample_blocks(), *self.low_likelihood_blocks, latest_block]
        return concatenate_blocks(blocks, latest_block.values.device)

    def _check_staleness(self, latest_block: Rows) -> bool:
        """Reset `step_size_sum`, and return whether an EM step on the sample gains more than noise explains."""
        self.step_size_sum = 0.0
        problem, parameters, _ = self.average
        sample, total_weight = self._build_sample(latest_block), problem.data.total_weight.item()
        old_statistics = add_variance(_compute_statistics(sample, parameters), self.added_variance)
        new_statistics = _compute_statistics(sample, problem.m_step(old_statistics, parameters))
        gain_per_row = (new_statistics.log_likelihood - old_statistics.log_likelihood).item() / total_weight
        window_row_count = self._compute_window_weight() * problem.data.row_count / total_weight
        noise_gain = _NOISE_GAIN_PER_PARAMETER * problem.model.free_parameters(problem.data.dims)
        return gain_per_row > _REFIT_TOLERANCE + noise_gain / min(sample.values.shape[1], window_row_count)

    def _refit_sample(self, latest_block: Rows, is_drift_detected: bool = False) -> None:
        """Run the pipeline on the sample, and restart the average there, keeping the order of the components."""
        old_problem, old_parameters, _ = self.average
        sample = self._build_sample(latest_block)
        source = InMemorySource(sample, columns=old_problem.data.source.columns)
        problem = MixtureProblem.from_source(self.model, source)
        problem, solution = solve(problem, FitConfig(create_em(self.added_variance), self.model.background), [self.rng])
        if is_drift_detected:
            # A false alarm, as heavy tails cause, doubles the drift threshold. A useful refit resets it.
            gain = solution.statistics.log_likelihood - _compute_statistics(sample, old_parameters).log_likelihood
            is_improved = gain.item() > _REFIT_TOLERANCE * problem.data.total_weight.item()
            self.threshold_multiplier = 1.0 if is_improved else 2 * self.threshold_multiplier
        parameters = match_components(problem, solution.parameters, old_parameters)
        self._reset_average(Fit.of(problem, solution._replace(parameters=parameters)), old_problem.data.row_count)
        self._store_rows(latest_block)

    def _store_rows(self, block: Rows, low_likelihood_count: int = 256) -> None:
        """Keep the `low_likelihood_count` rows of lowest likelihood, and pass the others to the reservoir.

        The reservoir alone would miss outliers and the first rows of a new cluster.
        """
        block = concatenate_blocks([*self.low_likelihood_blocks, block], block.values.device)
        log_prob = block.values.new_empty(block.values.shape[:2])
        _create_kernel(block, self.average.parameters).score_rows(block, {"log_prob": log_prob})
        order = to_torch(to_numpy(log_prob[0]).argsort(), log_prob.device)
        self.low_likelihood_blocks = [block.take(order[:low_likelihood_count])]
        self.reservoir.add_block(block.take(order[low_likelihood_count:]))


def _compute_reservoir_capacity(
    fit: Fit,
    component_count: int,
    base_row_count: int = 20_000,
    rows_per_parameter: int = 25,
    max_element_count: int = 2**22,
    min_rows_per_component: int = 16,
) -> int:
    """Return the row count of the sample. `min_rows_per_component` takes precedence over `max_element_count`.

    A fit to a sample loses 0.5 nats per parameter, so 25 `rows_per_parameter` limit the loss to 0.02 nats per row.
    """
    target_row_count = max(base_row_count, rows_per_parameter * fit.free_parameters)
    max_row_count = max_element_count // fit.mixture.event_shape[0]
    return max(min(target_row_count, max_row_count), min_rows_per_component * component_count)


def _create_kernel(block: Rows, parameters: Parameters) -> Kernel:
    (_, row_count, dims), device = block.values.shape, block.values.device
    return choose_kernel(device, row_count, dims, parameters.weights.shape[1])(parameters, device)


def _compute_statistics(block: Rows, parameters: Parameters) -> Statistics:
    return download_fields(_create_kernel(block, parameters).compute_statistics(block))


def _build_running_average(fit: Fit, row_count: int) -> RunningAverage:
    """Return the running average over `row_count` rows whose M-step is `fit.mixture`."""
    weights, means, variances = parameters = download_fields(fit.mixture.as_parameters())
    total_weight = np.array([fit.observations.item()])
    # The rows are unavailable, so their summary is derived from the mixture.
    mean_square = (weights * (variances + np.square(means).mean(-1))).sum(-1)
    rounding_floor = compute_rounding_floor(mean_square, torch.finfo(fit.mixture.means.dtype))
    summary = DataSummary(
        row_count=row_count,
        total_weight=total_weight,
        variance_floor=rounding_floor.clip(None, variances.min(-1)),
        quantization_step=np.array([fit.grid.item()]),
        preceding_weight=np.zeros(1),
        is_weighted=False,
        has_labels=False,
        profile=ProfileSample(means, row_count),
    )
    empty_block = Rows(fit.mixture.means[None, :0], missing=fit.missing != "raise")
    data = Data(InMemorySource(empty_block, columns=fit.columns), summary, TorchKernel, RowCounter())
    # The background's variance may grow for later rows, and shrink to no less than the median variance.
    location_scale = fit.mixture.background and RobustLocationScale(
        means[:, -1], 2 * np.minimum(np.median(variances, -1), variances[:, -1])
    )
    moments = weights, np.zeros_like(means), weights * variances * means.shape[-1]
    statistics = Statistics(fit.log_likelihood.item() / total_weight, fit.entropy.item() / total_weight, *moments)
    return RunningAverage(MixtureProblem(fit.model, data, location_scale), parameters, statistics)


def _split_source(source: Source, row_count: int) -> tuple[InMemorySource, Iterator[Rows]]:
    """Return the first `row_count` rows of `source` in memory, and an iterator over the remaining chunks."""
    chunks, leading_chunks = source.iterate_chunks(), []
    for chunk in chunks:
        leading_chunks.append(chunk.take(slice(row_count)))
        row_count -= chunk.values.shape[1]
        if row_count <= 0:
            chunks = itertools.chain([chunk.take(slice(row_count, None))] if row_count else [], chunks)
            break
    if not leading_chunks:
        raise ValueError("x has no rows")
    return InMemorySource(concatenate_blocks(leading_chunks, source.device), columns=source.columns), chunks
