"""Stepwise EM (Cappé and Moulines, 2009): the M-step on a running average of the sufficient statistics."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pyroem.core import Parameters, Statistics
from pyroem.optimizers.solution import MAX_ITER, Solution
from pyroem.problems import MixtureProblem
from pyroem.utils import checks


@dataclass(frozen=True)
class OnlineEM:
    """One pass of stepwise EM, for data that are read once, in any order. It is not monotone.

    Args:
        warm_up: the number of initial rows that are buffered and fitted in full, for initialisation.
        decay: in (0.5, 1]. After n rows, the average's effective window is about n^decay rows, or n if they drift.
    """

    warm_up: int = 20_000
    decay: float = 0.7

    def __post_init__(self) -> None:
        checks.validate_integer("warm_up", self.warm_up, 1)
        if not 0.5 < self.decay <= 1:
            raise ValueError(f"decay must be above 0.5 and at most 1, not {self.decay}")


class RunningAverage(NamedTuple):
    """The averaged statistics of one mixture, and the parameters from their M-step."""

    problem: MixtureProblem  # its data summarise the rows read so far, and store none of them
    parameters: Parameters
    statistics: Statistics  # per unit of weight, centred on the current means

    def take_step(self, batch_statistics: Statistics, row_count: int, step_size: float) -> "RunningAverage":
        """Average in the `batch_statistics` of `row_count` new rows with weight `step_size`, and run the M-step."""
        data, batch_weight = self.problem.data, float(batch_statistics.counts.sum())
        summary = data.summary._replace(
            row_count=data.row_count + row_count, total_weight=data.total_weight + batch_weight
        )
        problem = self.problem.with_data(replace(data, summary=summary))
        if batch_weight == 0:
            return self._replace(problem=problem)
        average = (1 - step_size) * self.statistics + step_size / batch_weight * batch_statistics
        parameters = problem.m_step(average * summary.total_weight.item(), self.parameters)
        average = average.about(parameters.means - self.parameters.means)
        return RunningAverage(problem, parameters, average._replace(squares=average.squares.clip(0)))

    def to_solution(self) -> Solution:
        """The current state as a `Solution`. The rows are not stored, so they are assumed to be distinct."""
        totals = self.statistics * self.problem.data.total_weight.item()
        diagnosis = self.problem.diagnose(self.parameters, totals, has_rows=False)
        history = totals.log_likelihood[:, None]
        score = self.problem.compute_score(totals.log_likelihood, diagnosis)
        return Solution(self.parameters, totals, diagnosis, score, history, np.zeros(1, int), np.full(1, MAX_ITER))
