"""The search outside the sparse regime: guided moves and random swaps on a subsample, and then rare clusters."""

import functools

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import compute_component_penalty
from pyroem.initialization import initialize_kmeans_plus_plus
from pyroem.initialization.spectral import initialize_in_subspace
from pyroem.optimizers import Solution
from pyroem.optimizers.solution import replace_solutions
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.driver import converge, run_search, run_short_em
from pyroem.search.grid_scan import can_scan
from pyroem.search.merging import estimate_removal_costs, merge_components
from pyroem.search.moves import Exchange, Insertion, RandomSwap, SplitMerge
from pyroem.search.moves.rare import RareInsertion, RareSplit
from pyroem.search.subsampling import choose_new_kernel, draw_sample, draw_sample_with_rare_rows
from pyroem.utils import batches


def draw_search_sample(problem: MixtureProblem, context: SearchContext) -> tuple[MixtureProblem, Parameters | None]:
    """The problem on the rows to search, and the pilot fit that chose them, if one did."""

    def fit_pilot(sample: MixtureProblem) -> Parameters:
        return run_short_em(sample, seed_search(sample, context), context.config, 2).parameters

    sample, pilot = draw_sample_with_rare_rows(problem, context, fit_pilot)
    # These moves change too many components for candidate lists to pay.
    return choose_new_kernel(sample, allows_sparse=False) if problem.is_sparse else sample, pilot


def seed_search(problem: MixtureProblem, context: SearchContext) -> Parameters:
    """k-means++ on few rows, since the search will find the rare clusters that those lack."""
    return initialize_kmeans_plus_plus(draw_sample(problem, context, 1 / 8), context.rng)


def initialize_search(problem: MixtureProblem, context: SearchContext) -> Parameters:
    return search_in_subspace(problem, context) if needs_projection(problem, context) else seed_search(problem, context)


def improve(problem: MixtureProblem, start: Parameters, context: SearchContext) -> Solution:
    """Run every move from `start`. The problem's rows are in memory, and it has no constraints."""
    return compare_close_optima(problem, improve_by_guided_moves(problem, start, context), context)


def improve_by_guided_moves(problem: MixtureProblem, start: Parameters, context: SearchContext) -> Solution:
    """`improve` without the exchanges and random swaps."""
    # After a projection, only clusters that differ in variance alone are left to split.
    current, uses_axes = run_short_em(problem, start, context.config), not needs_projection(problem, context)
    return run_guided_moves(problem, current, context, uses_axes)


def run_guided_moves(
    problem: MixtureProblem, current: Solution, context: SearchContext, uses_axes: bool = True
) -> Solution:
    return run_search(problem, current, (SplitMerge(uses_axes), Insertion()), context)


def compare_close_optima(problem: MixtureProblem, current: Solution, context: SearchContext) -> Solution:
    """Where clusters overlap, search on by exchanges and swaps. The optima are close, so each is ranked converged."""
    if needs_projection(problem, context):  # in the full space, a component that is inserted on a row collapses onto it
        return current
    if not len(index := np.flatnonzero(RandomSwap().select_datasets(problem, current, context.config))):
        return current
    subset = problem.extract_datasets(index)
    converged = converge(subset, batches.take(current.parameters, index), context.config)
    best = run_search(subset, converged, (Exchange(), RandomSwap()), context, converges=True)
    return replace_solutions(current, index, best)


def needs_projection(problem: MixtureProblem, context: SearchContext) -> bool:
    """Whether D is far above K, and is large itself or beside N."""
    component_count, min_dims = problem.model.components, context.config.min_projected_dims
    threshold = max(min_dims, 4 * component_count, min(4 * min_dims, problem.data.row_count / 50))
    return component_count > 1 and problem.data.dims >= threshold


def search_in_subspace(problem: MixtureProblem, context: SearchContext) -> Parameters:
    """The search in the top K principal directions alone."""
    return initialize_in_subspace(problem, functools.partial(search_projection, context=context), context.rng)


def search_projection(problem: MixtureProblem, context: SearchContext) -> Parameters:
    start = run_short_em(problem, seed_search(problem, context), context.config)
    return compare_close_optima(problem, run_guided_moves(problem, start, context), context).parameters


def add_rare_clusters(
    problem: MixtureProblem, sample: MixtureProblem, current: Solution, context: SearchContext
) -> Solution:
    """Try the insertions and splits that the `sample` suggests, and keep those that all the problem's rows favour."""
    data = problem.data
    # Less than this can be gained from noise, again and again.
    min_gain = compute_component_penalty(data.dims, data.row_count) * data.total_weight.max() / data.row_count
    search = functools.partial(run_search, context=context, full_problem=problem)
    if sample.data.row_count == data.row_count:
        return search(sample, current, [RareSplit(min_gain)])
    has_spare = can_scan(data) and _has_spare_component(
        sample, current, min_gain * data.row_count / sample.data.row_count, context
    )
    current = search(sample, current, [RareInsertion(min_gain), RareSplit(min_gain)])
    if has_spare:  # a cluster with 0.5% of the rows may stand out only in a larger sample
        current = search(draw_sample(problem, context, 8 / data.batch_size), current, [RareInsertion(min_gain)])
    return current


def _has_spare_component(sample: MixtureProblem, current: Solution, noise: float, context: SearchContext) -> bool:
    """Whether the sample would fit within `noise` nats as well with one component fewer."""
    costs = estimate_removal_costs(sample, current.parameters, np.zeros_like(current.diagnosis.is_collapsed))
    if sample.model.components < 2 or not (costs <= 0).any():
        return False
    reduced = run_short_em(sample, merge_components(sample, current.parameters, 1), context.config)
    return bool((current.score - reduced.score < noise).any())
