"""A batch that is fitted in chunks, so that a data set's time and memory depend on no other data set."""

import copy
import math
from dataclasses import replace

import numpy as np

from pyroem.data import Source
from pyroem.data.passes import RowCounter
from pyroem.data.profile import ProfileSample
from pyroem.data.ragged import group_by_length
from pyroem.data.source import SliceableSource
from pyroem.diagnostics import RobustLocationScale
from pyroem.distributions import SphericalMixture
from pyroem.fitting.config import FitConfig
from pyroem.fitting.pipeline import pad_with_background, solve
from pyroem.fitting.progress import track_chunks
from pyroem.kernels import is_sparse_regime
from pyroem.model import MixtureModel
from pyroem.optimizers.solution import Solution, concatenate_solutions
from pyroem.problems import MixtureProblem
from pyroem.utils import batches

_MAX_CHUNK_SIZE = 1024  # data sets, which are enough to hide the cost of a step's calls
_MAX_COPIED_BYTES, _MAX_DEVICE_COPIED_BYTES = 2**24, 2**29  # of the rows of a chunk, on the CPU and on a GPU


def needs_chunking(source: Source, model: MixtureModel, config: FitConfig) -> bool:
    """A start of the wrong batch shape is left to raise its error."""
    is_start_valid = getattr(config.start, "batch_shape", ()) in ((), source.batch_shape)
    return is_start_valid and bool(source.batch_shape) and len(_plan_chunks(source, model)) > 1


def solve_in_chunks(
    source: Source,
    model: MixtureModel,
    config: FitConfig,
    rngs: list[np.random.Generator],
    progress: bool | None,
) -> tuple[MixtureProblem, Solution]:
    """What `solve` would return for the whole batch. Each chunk draws the random numbers that it would draw alone."""
    assert isinstance(source, SliceableSource)
    all_indices, chunks, start = _plan_chunks(source, model), [], config.start
    for indices in track_chunks(all_indices, progress):
        if isinstance(start, SphericalMixture) and start.batch_shape:
            config = replace(config, start=start[np.unravel_index(indices, source.batch_shape)])
        problem = MixtureProblem.from_source(model, source.take_datasets(indices))
        problem, solution = solve(problem, config, copy.deepcopy(rngs))
        # Release the chunk's rows and their profile.
        profile = ProfileSample(np.empty((0, 0, source.dims)), problem.data.row_count)
        summary = problem.data.summary._replace(profile=profile, row_counts=problem.data.row_counts)
        chunks.append((problem.with_data(replace(problem.data, source=source, summary=summary)), solution))
    return _concatenate_chunks(chunks, np.concatenate(all_indices).argsort())


def _plan_chunks(source: Source, model: MixtureModel) -> list[np.ndarray]:
    """Return the flat indices of each chunk's data sets, which have similar numbers of rows of nonzero weight."""
    assert isinstance(source, SliceableSource)
    row_counts, chunks = source.count_weighted_rows(), []
    # Rows are copied to pad them, to drop those of weight zero, or to flatten the batch.
    is_copied = row_counts.min() < source.row_count or (
        len(source.batch_shape) > 1 and len(row_counts) > _MAX_CHUNK_SIZE
    )
    max_bytes = _MAX_COPIED_BYTES if source.device.type == "cpu" else _MAX_DEVICE_COPIED_BYTES
    for group in group_by_length(row_counts):
        dataset_bytes = max(1, source.lengths[group].max()) * (source.dims + 1) * source.dtype.itemsize
        size = np.clip(max_bytes // dataset_bytes, 1, _MAX_CHUNK_SIZE) if is_copied else _MAX_CHUNK_SIZE
        if is_sparse_regime(int(row_counts[group].max()), source.dims, model.components):
            size = 1  # that regime serves one data set at a time
        chunks += np.array_split(group, math.ceil(len(group) / size))
    return chunks


def _concatenate_chunks(
    chunks: list[tuple[MixtureProblem, Solution]], order: np.ndarray
) -> tuple[MixtureProblem, Solution]:
    """Join the chunks, and permute their data sets by `order`."""
    if any(problem.has_background for problem, _ in chunks):
        chunks = [chunk if chunk[0].has_background else _add_weightless_background(*chunk) for chunk in chunks]
    problems, solutions = zip(*chunks, strict=True)
    fields = {
        name: np.concatenate([getattr(problem.data.summary, name) for problem in problems])[order]
        for name in ("total_weight", "variance_floor", "quantization_step", "preceding_weight", "row_counts")
    }
    longest = max(problems, key=lambda problem: problem.data.row_count)
    if (fields["row_counts"] == longest.data.source.get_row_count()).all():
        fields["row_counts"] = None
    summary = longest.data.summary._replace(**fields, column_steps=None)
    pass_count = sum(problem.data.counter.row_count / problem.data.row_count for problem in problems)
    joined = longest.with_data(
        replace(longest.data, summary=summary, counter=RowCounter(round(pass_count * summary.row_count)))
    )
    anchor = batches.take(batches.concatenate([problem.anchor for problem in problems]), order)
    solution = concatenate_solutions(list(solutions))
    return joined.with_background(anchor), solution if (np.diff(order) > 0).all() else batches.take(solution, order)


def _add_weightless_background(problem: MixtureProblem, solution: Solution) -> tuple[MixtureProblem, Solution]:
    _, means, variances = solution.parameters
    problem = problem.with_background(RobustLocationScale(means[:, 0], variances[:, 0]))
    return problem, pad_with_background(problem, solution)
