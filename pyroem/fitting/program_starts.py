"""The first two stages of the pipeline for a program."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.data import open_source
from pyroem.data.hashing import hash_rows
from pyroem.distributions import SphericalMixture
from pyroem.fitting.config import FitConfig
from pyroem.initialization.programs import iterate_plain_starts
from pyroem.model import MixtureModel
from pyroem.optimizers import EM
from pyroem.problems import MixtureProblem, Position, ProgramProblem
from pyroem.programs.binding import get_tensors, map_items
from pyroem.search import SearchContext
from pyroem.search import programs as search
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy

_SAMPLE_ROWS_PER_COORDINATE, _MIN_SAMPLE_ROW_COUNT = 50, 2000


@torch.inference_mode(False)
@torch.no_grad()
def find_program_starts(
    problem: ProgramProblem, config: FitConfig, contexts: list[SearchContext], solve: Callable[..., Any]
) -> list[Position]:
    """Return the starts to optimise. `solve` is the pipeline, which fits plain mixtures to the program's rows.

    A search takes all the restarts into one batch, and returns only the best start.
    """
    bound, rngs = problem.bound, [context.rng for context in contexts]
    if not isinstance(config.start, Mapping):
        starts = _find_starts(problem, "auto" if config.is_searched else config.start, rngs, solve)
        problem.require_maximum(starts[0])  # before an optimiser spends `max_iter` steps on the divergence
        return starts
    unknowns = bound.structure.unknowns
    known_values = {name: variable.initial_value for name, variable in unknowns.items() if name in config.start}
    if len(known_values) == len(unknowns):
        return [problem.initial_position]
    conditioned = replace(problem, bound=replace(bound, fixed_values=known_values))
    (start,) = _find_starts(conditioned, "auto", rngs, solve)
    return [Position(bound.to_coordinates(conditioned.build_values(start))[None])]


def _find_starts(
    problem: ProgramProblem, start: Any, rngs: list[np.random.Generator], solve: Callable[..., Any]
) -> list[Position]:
    density = problem.compute_density(problem.initial_position)

    def fit_mixture(
        rows: Tensor,
        weights: Tensor,
        cluster_count: int,
        has_background: bool,
        initializer: Any = "auto",
        rng: Any = rngs[0],
    ) -> SphericalMixture:
        model = MixtureModel(cluster_count, background=has_background or "auto")
        plain = MixtureProblem.from_source(model, open_source(rows, None if (weights == 1).all() else weights))
        optimizer = EM(tol=1e-4) if isinstance(initializer, str) else EM(0, 0)  # it only has to find the clusters
        plain, solution = solve(plain, FitConfig(optimizer, model.background, initializer), [rng])
        return plain.build_mixture(solution.parameters)

    def start_from_plain_fit(initializer: Any, rng: np.random.Generator) -> Position:
        starts = iterate_plain_starts(
            density.terms, functools.partial(fit_mixture, initializer=initializer, rng=rng), rng
        )
        return search.start_from_plain_fits(problem, density, starts)

    if start != "auto":
        return [start_from_plain_fit(start, rng) for rng in rngs]
    if not search.needs_random_starts(problem, density.terms):
        # The plain search would find the same fit each time, so the other restarts are random.
        return [start_from_plain_fit("random" if index else "auto", rng) for index, rng in enumerate(rngs)]
    merged = _merge_equal_rows(problem, max(term.component_count for term in density.terms))
    if (sample := _draw_sample(merged, rngs[0])) is None:
        return [search.search_program(merged, fit_mixture, rngs)]
    # The plain search sees all the rows, so it finds rare clusters that the sample lacks.
    starts = [start_from_plain_fit("auto", rngs[0]), search.search_program(sample, fit_mixture, rngs)]
    return [search.select_best_candidate(merged, batches.concatenate(starts)).position]


def _merge_equal_rows(problem: ProgramProblem, component_count: int) -> ProgramProblem:
    """Return an equivalent problem on the distinct rows of x, if that halves their number, and otherwise `problem`."""
    row_count, labels = problem.data.row_count, problem.bound.labels
    tensors = [*_list_row_tensors(problem), *([] if labels is None else [labels])]
    if not tensors or any(term_data.row_count != row_count for term_data in problem.term_data):
        return problem
    rows = torch.cat([tensor.double().reshape(row_count, -1) for tensor in tensors], 1)
    _, index, counts = np.unique(to_numpy(hash_rows(rows)), return_index=True, return_counts=True)
    is_useful = component_count <= len(index) <= row_count / 2  # the plain fit needs K rows
    if not is_useful or (merged := _select_rows(problem, index, counts)) is None:
        return problem
    # Equal rows of x may still differ in a weight or covariate from outside x.
    actual, expected = (each.evaluate(each.initial_position).objective for each in (merged, problem))
    return merged if np.isclose(actual, expected, rtol=problem.data.eps**0.5) else problem


def _draw_sample(problem: ProgramProblem, rng: np.random.Generator) -> ProgramProblem | None:
    """Return the problem on a random subset of x, or None if it is small or takes rows from outside x too."""
    sample_size = max(_MIN_SAMPLE_ROW_COUNT, _SAMPLE_ROWS_PER_COORDINATE * len(problem.bound.is_bounded))
    if problem.data.row_count < 2 * sample_size:
        return None
    index, counts = rng.choice(problem.data.row_count, sample_size, replace=False), problem.bound.row_counts
    return _select_rows(problem, index, None if counts is None else to_numpy(counts)[index])


def _select_rows(problem: ProgramProblem, index: np.ndarray, counts: np.ndarray | None) -> ProgramProblem | None:
    """Return the problem on the rows of x at `index`, or None if the program cannot run on those alone."""
    bound, row_ids = problem.bound, set(map(id, _list_row_tensors(problem)))
    if not row_ids or bound.structure.is_sequential:
        return None
    x = map_items(lambda item: item[torch.from_numpy(index)] if id(item) in row_ids else item, bound.x)
    labels = None if bound.labels is None else bound.labels[torch.from_numpy(index)]
    row_counts = None if counts is None else torch.tensor(counts, dtype=bound.structure.dtype, device=bound.device)
    try:
        subset = ProgramProblem.from_program(replace(bound, x=x, labels=labels, row_counts=row_counts))
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None
    return subset if all(data.row_count == len(index) for data in subset.term_data) else None


def _list_row_tensors(problem: ProgramProblem) -> list[Tensor]:
    return [tensor for tensor in get_tensors(problem.bound.x) if tensor.shape[:1] == (problem.data.row_count,)]
