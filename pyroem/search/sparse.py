"""The search in the sparse regime: an annealed tree, and then rounds of local moves."""

import numpy as np
import torch

from pyroem.core import Parameters
from pyroem.data.sampling import draw_subsample, impute_column_means
from pyroem.initialization.annealing import anneal
from pyroem.initialization.spectral import initialize_in_subspace
from pyroem.initialization.tree import initialize_tree
from pyroem.optimizers import Solution
from pyroem.problems import MixtureProblem
from pyroem.search import dense
from pyroem.search.config import SearchContext
from pyroem.search.driver import run_search, run_short_em
from pyroem.search.moves import LocalSplitMerge
from pyroem.search.subsampling import choose_new_kernel, draw_sample, draw_sample_with_rare_rows, move_to_host
from pyroem.utils.arrays import to_numpy

_MAX_IN_PLACE_ROW_COUNT = 2**20  # the search holds tens of bytes per row, which must keep to the memory limit


def leave_if_separated(problem: MixtureProblem, context: SearchContext) -> MixtureProblem:
    """The problem outside the sparse regime, if seeding is affordable and its rows form well-separated clusters.

    EM then converges in a few passes, which candidate lists cannot repay. About 1/K of the pairs of rows share a
    cluster, so their distances jump at that quantile. On a continuum they grow as a power of the quantile.
    """
    if not problem.is_sparse or (count := problem.model.components) >= context.config.max_seeded_count:
        return problem

    def has_jump() -> bool:
        low, middle, high = _compute_log_distances(problem, np.array([1 / 16, 1 / 2, 4]) / count, context)
        return bool(high - middle > 2 * (middle - low))

    return choose_new_kernel(problem, allows_sparse=False) if problem.data.run_on_rank_zero(has_jump) else problem


def draw_tree_sample(problem: MixtureProblem, context: SearchContext) -> MixtureProblem:
    """The problem on rows in the host's memory. Rows that lie there in one block are used in place."""
    data, source = problem.data, problem.data.source
    is_on_host = source.is_one_block() and source.device.type == "cpu" and not source.missing
    if is_on_host and data.row_count <= _MAX_IN_PLACE_ROW_COUNT:
        return problem.with_data(data.replace_rows(data.block))

    def fit_pilot(sample: MixtureProblem) -> Parameters:
        return initialize_tree(move_to_host(sample), context.rng)

    return move_to_host(draw_sample_with_rare_rows(problem, context, fit_pilot, scale=2)[0])


def grow_tree(problem: MixtureProblem, context: SearchContext, annealing_factor: int = 1) -> Parameters:
    """A tree, annealed for `annealing_factor` times the configured number of passes."""
    tree = initialize_tree(problem, context.rng)
    return anneal(problem, tree, annealing_factor * context.config.annealing_pass_count)


def initialize_search(problem: MixtureProblem, context: SearchContext) -> Parameters:
    """An annealed tree, or the result of a search in the top K principal directions.

    The second is for rows that vary in far more than K directions, where a bisection would follow the noise.
    """
    # In d dimensions the log-distance has a standard deviation of 1/√(2d), and these quantiles are two of those apart.
    lower, upper = _compute_log_distances(problem, np.array([0.16, 0.84]), context)
    if not min(2 / (upper - lower) ** 2, problem.data.dims) >= 3 / 2 * problem.model.components:
        return grow_tree(problem, context, 2)

    def solve(projected: MixtureProblem) -> Parameters:
        if not (projected := choose_new_kernel(projected)).is_sparse:
            return dense.search_projection(projected, context)
        return improve_locally(projected, initialize_tree(projected, context.rng), context).parameters

    return initialize_in_subspace(draw_sample(problem, context, 2), solve, context.rng)


def search_rows(problem: MixtureProblem, context: SearchContext) -> Parameters:
    """The sparse search on an unconstrained problem whose rows are in memory."""
    return improve_locally(problem, initialize_search(problem, context), context).parameters


def improve_locally(problem: MixtureProblem, start: Parameters, context: SearchContext) -> Solution:
    current = run_short_em(problem, start, context.config)
    return run_search(problem, current, [LocalSplitMerge()], context, context.config.local_round_count)


def _compute_log_distances(problem: MixtureProblem, quantiles: np.ndarray, context: SearchContext) -> np.ndarray:
    """Those `quantiles` of the log-distances between the pairs of a small subsample."""
    rows = impute_column_means(draw_subsample(problem.data, 2 * context.config.max_seeded_count, context.rng).block)
    return np.log(np.quantile(to_numpy(torch.pdist(rows.values[0].cpu())), quantiles.clip(0, 1)))
