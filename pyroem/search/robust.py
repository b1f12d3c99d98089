"""Starts for a problem with a background: the clusters are found without the rows that belong to it."""

import functools
from collections.abc import Callable

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import gather_components, make_batch_index
from pyroem.data import Data
from pyroem.data.sampling import assign_rows, get_row_weights, mask_rows
from pyroem.diagnostics.outliers import MAX_SHARE, RARE_SHARE, detect_outliers, drop_small_clusters
from pyroem.initialization import append_background
from pyroem.optimizers.solution import Solution, replace_solutions, select_best_solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.contamination import prefers_background
from pyroem.search.driver import run_short_em
from pyroem.utils import batches


def find_beside_background(
    problem: MixtureProblem,
    find_clusters: Callable[[MixtureProblem, SearchContext], Parameters],
    context: SearchContext,
) -> Parameters:
    """`find_clusters` on the inliers, with the problem's background on the other rows. The rows are in memory."""
    if not problem.has_background:
        return find_clusters(problem, context)
    data, config, starts = problem.data, context.config, []

    # Many rows beyond a gap may be remote clusters, so the first start leaves out only a few.
    is_outlier = None
    for max_share in (RARE_SHARE, MAX_SHARE):
        is_remote = detect_outliers(data, None, max_share)
        if is_outlier is None or (is_remote & ~is_outlier).any():
            is_outlier, clusters = is_remote, find_clusters(inliers := exclude_rows(problem, is_remote), context)
            starts.append(append_background(problem, clusters, is_outlier))
        if (is_between := detect_outliers(inliers.data, clusters, max_share)).any():
            is_outlier = is_outlier | is_between
            clusters = find_clusters(inliers := exclude_rows(problem, is_outlier), context)
            starts[-1] = append_background(problem, clusters, is_outlier)
    if context.has_dense_background:
        # With no gap to find it by, the background is the outermost of K + 1 components, or the rows of lowest density.
        larger = find_clusters(inliers.with_component_count(problem.model.components + 1), context)
        moments = larger.variances + np.square(larger.means - problem.background_mean).mean(-1)
        larger.variances[make_batch_index(moments.argmax(-1)[:, None])] = moments.max(-1, keepdims=True)
        starts.append(problem.constraints.project(gather_components(larger, moments.argsort())))
        is_outlier = is_outlier | _find_sparsest_rows(data, clusters, config.trimmed_weight)
        starts.append(append_background(problem, find_clusters(exclude_rows(problem, is_outlier), context), is_outlier))
    solutions = [run_short_em(problem, start, config, 3 * config.step_count) for start in starts]
    return choose_solution(problem, solutions).parameters


def choose_solution(problem: MixtureProblem, solutions: list[Solution]) -> Solution:
    """The best of some fits with a background, unless it has lost a cluster to spend a component on contamination."""
    best = functools.reduce(select_best_solution, solutions)
    for solution in solutions:
        if solution is not best and len(index := np.flatnonzero(prefers_background(problem, best, solution))):
            best = replace_solutions(best, index, batches.take(solution, index))
    return best


def exclude_rows(problem: MixtureProblem, row_mask: np.ndarray) -> MixtureProblem:
    """The problem with no background, and without the rows in memory where `row_mask` (S, N) is set."""
    return problem.with_background(None).with_data(mask_rows(problem.data, row_mask))


def _find_sparsest_rows(data: Data, clusters: Parameters, share: float) -> np.ndarray:
    """(S, N) the rows in memory with the lowest density under the large `clusters`, up to `share` of the weight."""
    order = make_batch_index(assign_rows(data, drop_small_clusters(data, clusters)).log_prob.argsort())
    weights = get_row_weights(data.block, data.batch_size)
    row_mask = np.empty(weights.shape, bool)
    row_mask[order] = weights[order].cumsum(-1) < (share * data.total_weight)[:, None]
    return row_mask
