"""Lloyd's steps with momentum, on lists of each row's nearest means. They refine the starts of k-means.

A pass reads only the listed means of each row, so it costs the same for any K. The lists are rebuilt every few passes.
"""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyroem.core import Parameters, Statistics
from pyroem.core.m_step import compute_q
from pyroem.kernels import SparseKernelFactory
from pyroem.optimizers import loop
from pyroem.optimizers.solution import CONVERGED, Solution
from pyroem.problems import MixtureProblem, State

# Tuned on seed 0 of benchmarks/kmeans.py.
_LIST_MARGIN = 0.5  # nats for each √D
_PASSES_PER_LIST = 16
_MAX_LIST_COUNT = 40
_RELAXATION, _MOMENTUM = 1.8, 0.85


@dataclass
class ListedLloyd:
    """For one data set whose rows are in the host's memory, with the sparse kernel and a tied variance."""

    _nearest: Any = None  # the `NearestMeans` of the last pass
    _centroids: np.ndarray | None = None  # of its assignments

    @np.errstate(all="ignore")
    def refine(self, problem: MixtureProblem, start: Parameters, tolerance: float) -> Solution:
        """Step until the passes on one set of lists lower the squared error by less than `tolerance`/√D of it.

        The result's statistics are those of the listed assignments, so its score is a lower bound.
        """
        data, current = problem.data, problem.constraints.project(start)
        means, velocity = current.means, np.zeros_like(current.means)
        for _ in range(_MAX_LIST_COUNT):
            self._rebuild_lists(problem, current._replace(means=means))
            errors = [np.inf]
            for _ in range(_PASSES_PER_LIST):
                statistics, current = self._reassign(problem, means), current._replace(means=means)
                step = np.nan_to_num(statistics.offsets / statistics.counts[..., None], posinf=0, neginf=0)
                errors.append(statistics.squares.sum())
                if (statistics.offsets * step).sum() <= data.eps * errors[-1]:  # no row has changed its mean
                    break
                velocity = _RELAXATION * step + _MOMENTUM * velocity if errors[-1] < errors[-2] else step
                means = means + velocity
            previous, current = current, problem.m_step(statistics, current)
            statistics = statistics.about(current.means - previous.means)
            if statistics.squares.sum() >= (1 - tolerance / data.dims**0.5) * errors[1]:
                break
        self._centroids, objective = current.means, compute_q(statistics, current)
        state = State(current, objective, statistics._replace(log_likelihood=objective))
        return loop.build_solution(problem, state, objective[:, None], np.zeros(1, int), np.full(1, CONVERGED))

    def rank_means(self, problem: MixtureProblem, parameters: Parameters) -> np.ndarray:
        """Indices (2, N) of each row's nearest mean, and of another near one."""
        if parameters.means is not self._centroids:
            self._rebuild_lists(problem, parameters)
        return self._nearest.lists[:, :2].T

    def _reassign(self, problem: MixtureProblem, means: np.ndarray) -> Statistics:
        problem.data.counter.row_count += problem.data.row_count
        return self._nearest.reassign(means)

    def _rebuild_lists(self, problem: MixtureProblem, parameters: Parameters) -> None:
        data, kernel = problem.data, problem.data.kernel
        assert isinstance(kernel, SparseKernelFactory)
        lists = kernel.list_nearest_means(data.block, parameters, _LIST_MARGIN * data.dims**0.5)
        nearest = importlib.import_module("pyroem.kernels.numba.nearest")
        self._nearest, self._centroids = nearest.NearestMeans(data.block, parameters.means, lists), None
