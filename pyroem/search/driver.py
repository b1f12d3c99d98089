"""The one search loop: moves propose, a short run of EM refines the proposals as one batch, and the score accepts."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pyroem.core import Parameters
from pyroem.kernels import SparseKernelFactory
from pyroem.optimizers import EM, Solution, loop
from pyroem.optimizers.solution import replace_solutions, select_best_solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.utils import batches


class Proposals(NamedTuple):
    """P mixtures for each of B data sets. Mixture i belongs to data set i modulo B."""

    parameters: Parameters
    min_gain: np.ndarray | float  # nats from which an accepted proposal is progress, so that the search goes on
    refine: Callable[[MixtureProblem, Parameters], Solution] | None = None  # by default, `run_short_em`
    refines_current: bool = False  # whether the current mixture takes the same steps, so that those alone gain nothing


class Move(Protocol):
    """A way to propose mixtures near the current one."""

    def select_datasets(self, problem: MixtureProblem, current: Solution, config: SearchConfig) -> np.ndarray | bool:
        """(B,) the data sets that the move applies to."""
        return True

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        """Batches of proposals, the most promising first. The next is asked for only if the last made no progress."""


def run_search(
    problem: MixtureProblem,
    current: Solution,
    moves: Sequence[Move],
    context: SearchContext,
    max_attempt_count: int | None = None,
    full_problem: MixtureProblem | None = None,
    converges: bool = False,
) -> Solution:
    """Repeat each move in turn while it makes progress, until none does. A finished data set leaves the batch.

    With a `full_problem`, moves propose on `problem`'s subsample, and all the rows refine and rank the proposals.
    If `converges`, `current` has converged, and so must a proposal before it is accepted.
    """
    attempts = iter(range(1, max_attempt_count or context.config.max_attempt_count))
    is_pending = np.ones((len(moves), len(current.score)), bool)
    for move_index, move in itertools.cycle(enumerate(moves)):
        while len(
            index := np.flatnonzero(is_pending[move_index] & move.select_datasets(problem, current, context.config))
        ):
            subset, best = problem.extract_datasets(index), _take(current, index)
            judge = subset if full_problem is None else full_problem.select_mixtures(index)
            has_progressed = np.zeros(len(index), bool)
            problem.report_progress(current.parameters, current.history[:, -1])
            for proposals in move.propose(subset, best, context):
                best, gains = _accept(judge, best, proposals, context.config, converges)
                has_progressed |= gains > proposals.min_gain
                if next(attempts, None) is None:
                    return replace_solutions(current, index, best)
                if has_progressed.all():
                    break
            current = replace_solutions(current, index, best)
            is_pending[move_index, index] = False
            is_pending[:, index[has_progressed]] = True
        is_pending[move_index] = False
        if not is_pending.any():
            break
    return current


def _accept(
    problem: MixtureProblem, current: Solution, proposals: Proposals, config: SearchConfig, converges: bool
) -> tuple[Solution, np.ndarray]:
    """The best of `current` and the refined proposals, and (B,) its gain."""
    starts, size = proposals.parameters, len(current.score)
    if proposals.refines_current:
        starts = batches.concatenate([current.parameters, starts])
    batch = repeat_datasets(problem.resize_for(starts), starts)
    refined = proposals.refine(batch, starts) if proposals.refine else run_short_em(batch, starts, config)
    if proposals.refines_current:
        current = _take(refined, np.arange(size))
    candidate = _take(refined, batches.find_best_per_dataset(refined.score, size))
    if converges and (candidate.score > current.score - get_min_gain(problem, config)).any():
        candidate = converge(problem, candidate.parameters, config)
    best = select_best_solution(current, candidate)
    return best, best.score - current.score


def select_best_start(
    problem: MixtureProblem, starts: Sequence[Parameters], config: SearchConfig, step_count: int
) -> Solution:
    """Refine `starts`, each of which has a mixture for every data set, and keep the best for each data set."""
    if not problem.is_batchable:
        return functools.reduce(select_best_solution, (run_short_em(problem, s, config, step_count) for s in starts))
    batch = batches.concatenate(starts)
    refined = run_short_em(repeat_datasets(problem, batch), batch, config, step_count)
    return _take(refined, batches.find_best_per_dataset(refined.score, problem.data.batch_size))


def run_short_em(
    problem: MixtureProblem, start: Parameters, config: SearchConfig, step_count: int | None = None
) -> Solution:
    """A few steps of EM from a mixture of any size, by default `config.step_count`."""
    problem, step_count = problem.resize_for(start), config.step_count if step_count is None else step_count
    if problem.is_sparse and isinstance(problem.data.kernel, SparseKernelFactory):
        # One step of sparse EM makes about as many passes.
        return loop.run_optimizer(EM(math.ceil(step_count / config.step_count), 0), problem, start)
    return loop.run_optimizer(EM(step_count, get_tolerance(start, config), accelerate=False), problem, start)


def converge(problem: MixtureProblem, start: Parameters, config: SearchConfig) -> Solution:
    """Accelerated EM, until the ranking of close optima is unlikely to change."""
    return loop.run_optimizer(EM(4 * config.step_count, config.tolerance / problem.data.row_count), problem, start)


def get_min_gain(problem: MixtureProblem, config: SearchConfig) -> np.ndarray:
    """(B,) the nats that tell two optima apart on the problem's rows."""
    return config.min_gain * problem.data.total_weight / problem.data.row_counts


def get_tolerance(parameters: Parameters, config: SearchConfig) -> float:
    """The nats per row that matter to a guided move."""
    return config.tolerance / parameters.weights.shape[1]


def repeat_datasets(problem: MixtureProblem, starts: Parameters) -> MixtureProblem:
    """The problem with one mixture for each of `starts`, where start i belongs to data set i modulo B."""
    count, size = len(starts.weights), problem.data.batch_size
    return problem if count == size else problem.select_mixtures(np.arange(count) % size)


def _take(solution: Solution, index: np.ndarray) -> Solution:
    return solution if len(index) == len(solution.score) else batches.take(solution, index)
