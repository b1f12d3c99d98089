"""Changing the number of components, for the callers that compare several."""

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import gather_components, make_batch_index
from pyroem.data.sampling import assign_rows, gather_rows
from pyroem.initialization import initialize_kmeans_plus_plus
from pyroem.optimizers import Solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.driver import run_short_em
from pyroem.search.merging import merge_components
from pyroem.search.moves.insertion import insert_component
from pyroem.search.splitting import find_splits, split_components
from pyroem.search.subsampling import draw_sample
from pyroem.utils.arrays import to_numpy

_NEW_WEIGHT = 0.03  # of a component that starts on one row


def resize(problem: MixtureProblem, solution: Solution, cluster_count: int, context: SearchContext) -> Solution:
    """A fit of `cluster_count` clusters, by merging or splitting those of `solution`."""
    while surplus := problem.count_clusters(solution.parameters) - cluster_count:
        start = _step_towards(problem, solution.parameters, solution.diagnosis.is_misplaced, surplus, context)
        solution = run_short_em(problem, start, context.config)
    return solution


def duplicate_clusters(problem: MixtureProblem, parameters: Parameters) -> Parameters:
    """The same density with the problem's larger number of clusters: copies share the heaviest one's weight."""
    weights, cluster_count = parameters.weights.copy(), problem.count_clusters(parameters)
    heaviest = weights[:, :cluster_count].argmax(-1)[:, None]
    copy_count = problem.model.components - cluster_count
    weights[make_batch_index(heaviest)] /= copy_count + 1
    shared = parameters._replace(weights=weights)
    return problem.append_clusters(shared, gather_components(shared, heaviest.repeat(copy_count, 1)))


def propose_extra_component(problem: MixtureProblem, solution: Solution, context: SearchContext) -> list[Parameters]:
    """Starts with one more cluster: by a split, by an insertion, on the least likely row, and from k-means++."""
    parameters, rng = solution.parameters, context.rng
    log_prob, component = assign_rows(problem.data, parameters)
    index = log_prob.argmin(-1)[:, None]
    means = to_numpy(gather_rows(problem.data.block, index).values).astype(float)
    variances = gather_components(parameters.variances, gather_components(component, index))
    starts = [
        _step_towards(problem, parameters, solution.diagnosis.is_misplaced, -1, context),
        insert_component(problem.resize_for(parameters), parameters, 0, context)[0],
        problem.project(
            problem.append_clusters(parameters, Parameters(np.full(index.shape, _NEW_WEIGHT), means, variances))
        ),
    ]
    # Few rows have many optima, and their starts cost little.
    seeded_count = 0 if problem.has_background else np.clip(400 // problem.data.row_count, 1, 4)
    sample = draw_sample(problem.resize_for(starts[0]), context, 1 / 8)
    return starts + [initialize_kmeans_plus_plus(sample, rng) for _ in range(seeded_count)]


def _step_towards(
    problem: MixtureProblem, parameters: Parameters, is_misplaced: np.ndarray, surplus: int, context: SearchContext
) -> Parameters:
    if surplus > 0:
        return merge_components(problem, parameters, surplus, is_misplaced)
    splits = find_splits(problem, parameters, is_misplaced, context.rng)
    return split_components(problem, parameters, splits, min(problem.count_clusters(parameters), -surplus))
