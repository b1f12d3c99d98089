"""The exchange move: add the component that gains most, and then remove the one that loses least.

Among overlapping components the estimates of both are poor, so EM runs on every alternative, as one batch.
"""

from collections.abc import Iterator

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import compute_squared_distances, gather_components
from pyroem.optimizers import EM, Solution, loop
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals, get_min_gain, repeat_datasets
from pyroem.search.merging import find_merge_partners, merge_pairs
from pyroem.search.moves.insertion import find_insertions
from pyroem.search.splitting import find_splits, split_components
from pyroem.utils import batches


class Exchange(Move):
    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        config, min_gain = context.config, get_min_gain(problem, context.config)
        starts = _split_each(problem, current, context)
        if not problem.model.tied_variance:
            starts += _insert_each(problem, current.parameters, context)
        grown = _refine_finalists(problem, batches.concatenate(starts), config, config.step_count // 3)
        best = batches.take(grown, batches.find_best_per_dataset(grown.score, len(current.score)))
        if (best.score > current.score + min_gain).any():
            yield Proposals(
                _remove_each(problem, best.parameters),
                min_gain,
                lambda _, starts: _refine_finalists(problem, starts, config, 2 * config.step_count // 3),
            )


def _split_each(problem: MixtureProblem, current: Solution, context: SearchContext) -> list[Parameters]:
    """A mixture for each cluster, in which that one is split."""
    splits = find_splits(problem, current.parameters, current.diagnosis.is_misplaced, context.rng)
    all_gains = np.eye(problem.model.components, splits.gains.shape[1])[:, None].repeat(len(splits.gains), 1)
    return [split_components(problem, current.parameters, splits._replace(gains=gains), 1) for gains in all_gains]


def _insert_each(problem: MixtureProblem, parameters: Parameters, context: SearchContext) -> list[Parameters]:
    """A mixture for each of the best narrow components to insert. One within 2σ of a better one comes last."""
    clusters, gains, _ = find_insertions(problem, parameters, 0, context)
    _, means, variances = clusters = gather_components(clusters, (-gains).argsort())
    squared_radii = 4 * problem.data.dims * np.minimum(variances[:, None], variances[..., None])
    is_repeat = np.tril(compute_squared_distances(means, means) < squared_radii, -1).any(-1)
    indices = is_repeat.argsort(kind="stable")[:, : context.config.exchanged_insertion_count].T[..., None]
    return [problem.project(problem.append_clusters(parameters, gather_components(clusters, i))) for i in indices]


def _remove_each(problem: MixtureProblem, parameters: Parameters) -> Parameters:
    """A mixture for each cluster, in which that one is merged into its partner."""
    partners, size = find_merge_partners(problem, parameters)[0], len(parameters.weights)
    removed, dataset = np.divmod(np.arange(problem.count_clusters(parameters) * size), size)
    merged, _ = merge_pairs(batches.take(parameters, dataset), removed[:, None], partners[dataset, removed, None])
    return repeat_datasets(problem, merged).project(merged)


def _refine_finalists(problem: MixtureProblem, starts: Parameters, config: SearchConfig, step_count: int) -> Solution:
    """One step of EM from all `starts`, and `step_count` from the best few of each data set."""
    problem, size = problem.resize_for(starts), problem.data.batch_size
    screened = loop.run_optimizer(EM(1, 0, accelerate=False), repeat_datasets(problem, starts), starts)
    ranks = (-screened.score).reshape(-1, size).argsort(0)[: config.finalist_count]
    finalists = batches.take(screened.parameters, (ranks * size + np.arange(size)).ravel())
    return loop.run_optimizer(EM(step_count, 0), repeat_datasets(problem, finalists), finalists)
