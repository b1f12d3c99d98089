"""The initialisers that `start=` can name. Each finds one start for every data set, on a subsample.

A start is found without labels or fixed values, so that components can move freely, and is then permuted to suit them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pyroem.core import Parameters
from pyroem.data.sampling import mask_rows
from pyroem.initialization import append_background, initialize_at_random_rows, initialize_kmeans_plus_plus
from pyroem.initialization.matching import match_to_constraints
from pyroem.problems import MixtureProblem
from pyroem.search import dense, sparse
from pyroem.search.config import SearchContext
from pyroem.search.contamination import find_background_rows
from pyroem.search.driver import run_short_em, select_best_start
from pyroem.search.robust import choose_solution, find_beside_background
from pyroem.search.subsampling import draw_sample, remove_constraints, remove_overrides

type Seeder = Callable[[MixtureProblem, np.random.Generator], Parameters]


class Start(NamedTuple):
    parameters: Parameters
    sample: MixtureProblem  # the problem on the rows that they were found on


type Initializer = Callable[[MixtureProblem, SearchContext], Start]


def start_by_search(problem: MixtureProblem, context: SearchContext) -> Start:
    if problem.is_sparse:
        free = remove_constraints(sample := sparse.draw_tree_sample(problem, context))
        parameters = find_beside_background(free, sparse.search_rows, context)
        if problem.has_background:  # a rare cluster among its rows may still take a component
            parameters = sparse.improve_locally(free, parameters, context).parameters
        return Start(match_to_constraints(problem, parameters), sample)

    sample, pilot = dense.draw_search_sample(problem, context)
    free, has_labels = remove_constraints(sample), problem.data.summary.has_labels
    solution = dense.improve(free, initial := _initialize(free, context, pilot), context)
    if not has_labels:
        solution = dense.add_rare_clusters(problem.with_model(free.model), free, solution, context)
    if problem.has_background:
        solutions = [run_short_em(free, start, context.config, 0) for start in (solution.parameters, initial)]
        solution = choose_solution(free, solutions)
    parameters = solution.parameters
    if has_labels or problem.model.fixed:
        # The constraints may favour another optimum, so seeded starts compete under them.
        seeders = [initialize_kmeans_plus_plus, initialize_at_random_rows] * 3
        starts = [parameters, *(_seed_clusters(free, seeder, parameters, context) for seeder in seeders)]
        starts = [match_to_constraints(problem, start) for start in starts]
        parameters = select_best_start(
            remove_overrides(sample), starts, context.config, 3 * context.config.step_count
        ).parameters
    return Start(match_to_constraints(problem, parameters), sample)


def start_from_tree(problem: MixtureProblem, context: SearchContext) -> Start:
    sample = sparse.draw_tree_sample(problem, context)
    tree = find_beside_background(remove_constraints(sample), sparse.grow_tree, context)
    return Start(match_to_constraints(problem, tree), sample)


def start_in_subspace(problem: MixtureProblem, context: SearchContext) -> Start:
    sample, _ = dense.draw_search_sample(problem, context)
    free = remove_constraints(sample)
    parameters = find_beside_background(free, dense.search_in_subspace, context)
    if sample.data.row_count != problem.data.row_count and not problem.data.summary.has_labels:
        current = run_short_em(free, parameters, context.config, 0)
        parameters = dense.add_rare_clusters(problem.with_model(free.model), free, current, context).parameters
    return Start(match_to_constraints(problem, parameters), sample)


def start_from_seeds(seeder: Seeder, problem: MixtureProblem, context: SearchContext) -> Start:
    if not problem.has_background:
        sample = draw_sample(problem, context, 1 / 4)
        return Start(match_to_constraints(problem, seeder(remove_constraints(sample), context.rng)), sample)
    reference, sample = get_reference_initializer(problem)(problem, context)
    parameters = _seed_clusters(remove_constraints(sample), seeder, reference, context)
    return Start(match_to_constraints(problem, parameters), sample)


INITIALIZERS: dict[str, Initializer] = {
    "search": start_by_search,
    "tree": start_from_tree,
    "kmeans++": functools.partial(start_from_seeds, initialize_kmeans_plus_plus),
    "spectral": start_in_subspace,
    "random": functools.partial(start_from_seeds, initialize_at_random_rows),
}


def get_reference_initializer(problem: MixtureProblem) -> Initializer:
    """One that is good enough to tell outliers from the rows that a poor start has missed."""
    return start_from_tree if problem.is_sparse else start_by_search


def search_rows(problem: MixtureProblem, context: SearchContext) -> Parameters:
    """The dense search on an unconstrained problem whose rows are in memory."""
    return dense.improve(problem, _initialize(problem, context, None), context).parameters


def _initialize(problem: MixtureProblem, context: SearchContext, pilot: Parameters | None) -> Parameters:
    if problem.has_background:
        return find_beside_background(problem, _search_by_guided_moves, context)
    if pilot is None or dense.needs_projection(problem, context):
        return dense.initialize_search(problem, context)
    return pilot


def _search_by_guided_moves(problem: MixtureProblem, context: SearchContext) -> Parameters:
    """For the several starts beside a background. The costly random swaps run once, from the best of them."""
    return dense.improve_by_guided_moves(problem, dense.initialize_search(problem, context), context).parameters


def _seed_clusters(
    problem: MixtureProblem, seeder: Seeder, reference: Parameters, context: SearchContext
) -> Parameters:
    """Seeds on the rows in memory, except those that `reference` assigns to a background."""
    if not problem.has_background:
        return seeder(draw_sample(problem, context, 1 / 4), context.rng)
    is_outlier = find_background_rows(problem.data, reference)
    inliers = problem.with_background(None).with_data(mask_rows(problem.data, is_outlier))
    return append_background(problem, _seed_clusters(inliers, seeder, reference, context), is_outlier)
