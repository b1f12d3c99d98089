"""Moves for clusters that are too rare for the search to notice. All the rows rank their proposals.

The other moves ignore gains that are so small beside the total. On a subsample, a spare component also gains more by
fitting noise than a rare cluster could.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pyroem.optimizers import Solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals, run_short_em
from pyroem.search.merging import estimate_removal_costs, merge_components
from pyroem.search.moves.insertion import Insertion
from pyroem.search.splitting import find_splits, split_components

_RARE_WEIGHT_RATIO = 0.1  # of the average weight


@dataclass
class RareInsertion(Insertion):
    min_gain: float

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        for proposals in super().propose(problem, current, context):
            yield Proposals(proposals.parameters, self.min_gain, refines_current=True)


@dataclass
class RareSplit(Move):
    """Splits a component of very low weight, which may hold two rare clusters."""

    min_gain: float

    def select_datasets(self, problem: MixtureProblem, current: Solution, config: SearchConfig) -> np.ndarray:
        return _is_rare(current).any(-1)

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        config, rng = context.config, context.rng
        splits = find_splits(problem, current.parameters, ~_is_rare(current), rng)
        min_gain = self.min_gain / 2  # the first split of many clusters gains less than those that it makes possible
        if (splits.gains > min_gain).any():
            # Heavy sampled rows inflate a gain from noise, so the broadest component is split.
            gains = np.where(splits.gains > min_gain, current.parameters.variances, 0)
            grown = split_components(problem, current.parameters, splits._replace(gains=gains), 1)
            solution = run_short_em(problem, grown, config, config.step_count // 2)
            # The subsample would prefer a component that fits its noise to a rare one, so the estimate chooses.
            costs = estimate_removal_costs(problem, solution.parameters, solution.diagnosis.is_misplaced)
            reduced = merge_components(problem, solution.parameters, 1, costs == costs.min(-1, keepdims=True))
            yield Proposals(reduced, min_gain, refines_current=True)


def _is_rare(solution: Solution) -> np.ndarray:
    weights = solution.parameters.weights
    return solution.diagnosis.is_supported & (weights < _RARE_WEIGHT_RATIO / weights.shape[1])
