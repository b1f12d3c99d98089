"""`Solution`: a batch of fits as the loop leaves them, and the ways to choose among and join such batches."""

from typing import Generic, NamedTuple

import numpy as np

from pyroem.diagnostics import Diagnosis
from pyroem.problems.protocol import P, S
from pyroem.utils import batches

STATUSES = ("converged", "max_iter", "failed")
CONVERGED, MAX_ITER, FAILED = range(3)


class Solution(NamedTuple, Generic[P, S]):
    """B fits, whether of a few steps in the search or converged."""

    parameters: P
    statistics: S  # at the parameters
    diagnosis: Diagnosis
    score: np.ndarray  # (B,) the penalised objective
    history: np.ndarray  # (B, max(step_counts) + 1) the objective; a fit that has stopped repeats its last value
    step_counts: np.ndarray  # (B,)
    status: np.ndarray  # (B,) an index into STATUSES


def select_best_solution(current: Solution[P, S], candidate: Solution[P, S]) -> Solution[P, S]:
    """Of each pair of fits, the one with the higher score. It ranks proposals and restarts alike."""
    is_better = candidate.score > current.score
    if is_better.all() or not is_better.any():
        return candidate if is_better[0] else current
    return replace_solutions(current, np.flatnonzero(is_better), batches.take(candidate, is_better))


def replace_solutions(solution: Solution[P, S], index: np.ndarray, replacement: Solution[P, S]) -> Solution[P, S]:
    """With `replacement` in place of the fits at the ascending `index`."""
    if len(index) == len(solution.score):
        return replacement
    step_count = batches.put(solution.step_counts, index, replacement.step_counts).max()
    return batches.put(resize_history(solution, step_count), index, resize_history(replacement, step_count))


def concatenate_solutions(solutions: list[Solution]) -> Solution:
    """The fits of all the batches in one. Their histories, which can be large, are copied only once."""
    joined = batches.concatenate([resize_history(solution, 0) for solution in solutions])
    step_count, offset = joined.step_counts.max(), 0
    history = np.empty((len(joined.score), step_count + 1))
    for solution in solutions:
        history[offset : (offset := offset + len(solution.score))] = resize_history(solution, step_count).history
    return joined._replace(history=history)


def resize_history(solution: Solution[P, S], step_count: int) -> Solution[P, S]:
    """With a history of `step_count` steps, which is truncated or repeats its last value."""
    return solution._replace(history=solution.history.take(np.arange(step_count + 1), 1, mode="clip"))
