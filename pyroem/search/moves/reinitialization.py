"""The move that re-initialises the collapsed components of a finished fit. Each proposal is refined by a whole fit."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import compute_overall_moments
from pyroem.initialization.matching import match_components, match_to_constraints
from pyroem.optimizers import Optimizer, Solution, loop
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals, run_search
from pyroem.search.merging import merge_components
from pyroem.search.moves.local import move_locally
from pyroem.search.sparse import draw_tree_sample
from pyroem.search.splitting import find_splits, split_components
from pyroem.search.subsampling import draw_sample, remove_constraints

_BROAD_WEIGHT = 0.1  # that a component gains when it is spread over all the rows


def reinitialize_collapsed(
    problem: MixtureProblem,
    solution: Solution,
    optimizer: Optimizer,
    context: SearchContext,
    observer: loop.StepObserver | None = None,
    is_warm: bool = False,
) -> Solution:
    """Move collapsed components and fit again, while some others have not collapsed. The score never falls."""

    def optimize(subset: MixtureProblem, start: Parameters) -> Solution:
        is_whole_batch = subset.data.batch_size == problem.data.batch_size
        return loop.solve(optimizer, subset, start, observer if is_whole_batch else None)

    moves = [Reinitialization(optimize, is_warm)]
    return run_search(problem, solution, moves, context, context.config.reinitialization_count)


@dataclass
class Reinitialization(Move):
    """With `is_warm`, components that are down to a few rows are moved too, and all keep their indices."""

    optimize: Callable[[MixtureProblem, Parameters], Solution]
    is_warm: bool = False
    attempts: Iterator[int] = field(default_factory=itertools.count)

    def select_datasets(self, problem: MixtureProblem, current: Solution, config: SearchConfig) -> np.ndarray:
        counts = self._find_components(problem, current).sum(-1)
        return (counts > 0) & (counts < problem.model.components)

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        for attempt in self.attempts:
            flags = self._find_components(problem, current)
            initialize = functools.partial(_reinitialize, problem, current.parameters, flags, attempt == 1, context)
            start = problem.data.run_on_rank_zero(initialize)
            yield Proposals(
                match_components(problem, start, current.parameters) if self.is_warm else start, 0, self.optimize
            )
            if problem.is_sparse:
                return  # local moves would make the same choices again

    def _find_components(self, problem: MixtureProblem, current: Solution) -> np.ndarray:
        flags = ~current.diagnosis.is_supported if self.is_warm else current.diagnosis.is_collapsed
        return flags & (problem.constraints.cluster_mask > 0)


def _reinitialize(
    problem: MixtureProblem, parameters: Parameters, flags: np.ndarray, broadens: bool, context: SearchContext
) -> Parameters:
    """Merge away the components in `flags` (B, K), and split as many others.

    If `broadens`, one of them is spread over all the rows instead, where it can absorb an outlier.
    """
    if problem.is_sparse:
        sample = remove_constraints(draw_tree_sample(problem, context))
        moved, _ = move_locally(sample, parameters, flags, int(flags.sum()), broadens, context.rng)
        return match_to_constraints(problem, moved)
    if broadens:
        (weights, means, variances), flags = parameters, flags & (flags.cumsum(-1) == 1)  # two would stay equal
        center, spread = compute_overall_moments(parameters)
        means, variances = np.where(flags[..., None], center, means), np.where(flags, spread, variances)
        return problem.project(Parameters(weights + flags * _BROAD_WEIGHT, means, variances))
    sample, cluster_count = remove_constraints(draw_sample(problem, context)), problem.model.components
    count = max(1, min(int(flags.sum(-1).max()), cluster_count // 2))
    splits = find_splits(sample, parameters, flags, context.rng).perturb(context.rng)
    priorities = np.insert(flags.astype(int), [cluster_count] * count, -1, 1)
    grown = split_components(sample, parameters, splits, count)
    return match_to_constraints(problem, merge_components(sample, grown, count, priorities))
