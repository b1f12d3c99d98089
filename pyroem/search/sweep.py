"""Starts for many numbers of components, each made from its neighbours."""

import itertools
from collections.abc import Callable

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import gather_components
from pyroem.data.sampling import assign_rows
from pyroem.diagnostics import RobustLocationScale, estimate_location_scale
from pyroem.diagnostics.outliers import REMOTE_RATIO, detect_outliers, find_outlying_components
from pyroem.diagnostics.separation import MIN_SEPARATION, compute_separations
from pyroem.initialization import append_background
from pyroem.optimizers.solution import Solution, select_best_solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.contamination import classify_components, describe_rows, prefers_background
from pyroem.search.dense import compare_close_optima, needs_projection, run_guided_moves, seed_search
from pyroem.search.driver import run_short_em
from pyroem.search.moves.resize import resize
from pyroem.search.robust import exclude_rows
from pyroem.search.starts import search_rows


def sweep_component_counts(
    problem: MixtureProblem, counts: list[int], penalize: Callable[[int], float], context: SearchContext
) -> dict[int, Solution]:
    """Seed the largest of the ascending `counts`, merge down to the smallest, and then search those near the best.

    The problem is one data set in memory. The best count has the highest score less `penalize(count)`.
    """
    largest = problem.with_component_count(counts[-1])
    initialize = search_rows if needs_projection(largest, context) or problem.has_background else seed_search
    solutions = {counts[-1]: run_short_em(largest, initialize(largest, context), context.config)}

    def propagate(source: int, target: int) -> None:
        candidate = resize(problem, solutions[source], target, context)
        solutions[target] = select_best_solution(solutions.get(target, candidate), candidate)

    def compute_selection_score(count: int) -> float:
        return solutions[count].score.item() - penalize(count)

    for larger, smaller in itertools.pairwise(counts[::-1]):
        propagate(larger, smaller)
    # Merging keeps the boundaries that many components drew, so the small counts are also grown from below.
    for smaller, larger in itertools.pairwise(counts[: max(6, len(counts) // 3)]):
        propagate(smaller, larger)

    # The counts around the best are searched, and pass their gains to their neighbours. The costly move comes last.
    for search, offsets in ((run_guided_moves, (0, 1)), (compare_close_optima, (-1, 0, 1))):
        searched = set[int]()
        while True:
            best = counts.index(max(counts, key=compute_selection_score))
            if not (pending := {best + offset for offset in offsets if 0 <= best + offset < len(counts)} - searched):
                break
            searched.add(index := max(pending))
            count = counts[index]
            solutions[count] = search(problem.with_component_count(count), solutions[count], context)
            if index > 0:
                propagate(count, counts[index - 1])
            for smaller, larger in itertools.pairwise(counts[index:]):
                propagate(smaller, larger)
                if compute_selection_score(larger) < compute_selection_score(smaller):
                    break
    return solutions


def sweep_with_background(
    problem: MixtureProblem,
    sample: MixtureProblem,
    plain: dict[int, Solution],
    best: Solution,
    penalize: Callable[[int], float],
    context: SearchContext,
) -> tuple[RobustLocationScale | None, dict[int, Parameters]]:
    """The anchor of a background, and a start for each count whose `plain` fit to `sample` is better with one.

    The `best` of those fits has as many components as it needs, so it shows which rows are in no cluster.
    """
    data, is_outlier = sample.data, detect_outliers(sample.data, best.parameters)
    component = assign_rows(data, best.parameters).component
    is_suspect = is_outlier | gather_components(find_outlying_components(best.parameters), component)
    if not is_suspect.any():
        return None, {}
    is_outlier |= detect_outliers(data)
    sample = sample.with_background(anchor := estimate_location_scale(problem.data))
    is_group = classify_components(sample, best, is_suspect).is_group
    # Many components cut clutter into pieces, which overlap each other.
    is_broad = best.parameters.variances > REMOTE_RATIO * best.diagnosis.typical_variance
    overlaps_broad = compute_separations(best.parameters, is_broad).min(-1) < MIN_SEPARATION
    is_group &= ~(overlaps_broad & (is_broad | ~best.diagnosis.is_supported))
    for index in np.flatnonzero(is_group):
        rows = describe_rows(sample, component == index, best.parameters)
        is_group[:, index] = ~(rows.is_sentinel & rows.is_rare)
    is_contamination = is_suspect & ~gather_components(is_group, component)
    # Without contamination, only the counts that have no component to spare for a group can gain.
    row_mask = is_contamination if is_contamination.any() else is_suspect
    counts = sorted(count for count in plain if is_contamination.any() or count < best.parameters.weights.shape[1])
    rows = describe_rows(sample, row_mask, best.parameters)
    if not counts or (rows.is_one_group & ~rows.is_rare & ~rows.is_sentinel).item():
        return None, {}

    inliers = sweep_component_counts(exclude_rows(sample, row_mask), counts, penalize, context)
    starts: dict[int, Parameters] = {}
    for count in counts:
        resized = sample.with_component_count(count)
        candidate = run_short_em(
            resized, append_background(resized, inliers[count].parameters, row_mask), context.config
        )
        # Contamination belongs to the data, so once a count has shown it, no larger one spends a component on it.
        if (starts and is_contamination.any()) or prefers_background(resized, plain[count], candidate, is_outlier):
            starts[count] = candidate.parameters
    return anchor, starts
