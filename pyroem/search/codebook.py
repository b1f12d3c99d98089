"""The search for k-means: a tree, and local moves that are each refined by Lloyd's steps with momentum.

The other searches raise the likelihood, which in few dimensions has little to do with the squared error.
"""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pyroem.core import Parameters
from pyroem.kernels import SparseKernelFactory, estimate_break_even_count, is_screening_faster
from pyroem.optimizers import Solution
from pyroem.optimizers.listed_lloyd import ListedLloyd
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.driver import Move, Proposals, run_search
from pyroem.search.moves.local import move_locally
from pyroem.search.sparse import draw_tree_sample, grow_tree
from pyroem.search.subsampling import draw_sample, remove_constraints
from pyroem.utils import batches

# See `ListedLloyd.refine`. They were tuned on seed 0 of benchmarks/kmeans.py.
_TREE_TOLERANCE, _MOVE_TOLERANCE, _FINAL_TOLERANCE = 1e-1, 1e-2, 8e-4
_SHARPNESS = 64  # the factor by which variances shrink, so that the estimates of a move are those of k-means


def is_codebook(problem: MixtureProblem) -> bool:
    """Whether the problem's classification likelihood is a function of the squared error alone."""
    model, weights = problem.model, problem.model.fixed.get("weights")
    is_plain = model.prior is None and model.fixed.keys() == {"weights"} and not problem.data.summary.has_labels
    return is_plain and model.tied_variance and weights is not None and bool((weights == weights[0]).all())


def find_codebook(problem: MixtureProblem, context: SearchContext, is_searched: bool) -> Parameters:
    """The start for a problem that `is_codebook`. Unless `is_searched`, codes move only if some have no rows."""
    if problem.data.batch_size > 1:
        datasets = map(problem.extract_datasets, np.arange(problem.data.batch_size)[:, None])
        return batches.concatenate([find_codebook(dataset, context, is_searched) for dataset in datasets])
    sample, lloyd = draw_tree_sample(problem, context), ListedLloyd()
    if not isinstance(sample.data.kernel, SparseKernelFactory):
        shortlists = importlib.import_module("pyroem.kernels.numba.shortlists")
        kernel = shortlists.Shortlists(sample.data.row_count, estimate_break_even_count(sample.data.dims))
        sample = sample.with_data(replace(sample.data, kernel=kernel))
    # Screening needs the tree's assignments of all the rows. Without it, a subsample takes the first steps.
    uses_screening = is_screening_faster(sample.data.dims, sample.model.components)
    subsample = sample if uses_screening else draw_sample(sample, context)
    tree = grow_tree(remove_constraints(subsample), context)
    if subsample.data.row_count < sample.data.row_count:
        tree = lloyd.refine(subsample, tree, np.inf).parameters
    current = lloyd.refine(sample, tree, _MOVE_TOLERANCE if is_searched else _TREE_TOLERANCE)
    move = CodeRelocation(lloyd, is_searched)
    current = run_search(sample, current, [move], context, context.config.local_round_count)
    return (lloyd.refine(sample, current.parameters, _FINAL_TOLERANCE) if is_searched else current).parameters


@dataclass
class CodeRelocation(Move):
    """It merges the pairs of codes that lose least, and splits those that gain most.

    The estimates leave out the neighbouring codes' response, so some moves are tried although they seem to lose.
    """

    lloyd: ListedLloyd
    is_searched: bool  # otherwise it moves only while a code has no rows

    def select_datasets(self, problem: MixtureProblem, current: Solution, config: object) -> bool:
        return problem.model.components > 2 and (self.is_searched or not current.statistics.counts.all())

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        (_, means, variances), counts, data = current.parameters, current.statistics.counts, problem.data
        sharpened = Parameters(counts.clip(np.finfo(float).tiny) / counts.sum(), means, variances / _SHARPNESS)
        min_gain = context.config.min_local_gain * data.dims / 2 * data.total_weight / counts.size
        max_count = int(context.config.max_moved_share * counts.size + 1)
        ranks = self.lloyd.rank_means(problem, current.parameters)
        for starts_at_farthest_row in (False, True):
            arguments = sharpened, counts == 0, max_count, starts_at_farthest_row, context.rng
            min_count = (max_count + 1) // 2 * self.is_searched
            moved, count = move_locally(remove_constraints(problem), *arguments, min_count=min_count, ranks=ranks)
            if count:
                start = moved._replace(variances=variances)
                yield Proposals(start, min_gain, functools.partial(self.lloyd.refine, tolerance=_MOVE_TOLERANCE))
                max_count = max(1, count // 4)
