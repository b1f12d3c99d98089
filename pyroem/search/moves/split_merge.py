"""The split-merge move, after Fritzke's breathing k-means (2020): split components, run EM, and merge as many away."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pyroem.core import Parameters
from pyroem.optimizers import Solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals, get_tolerance, run_short_em
from pyroem.search.merging import estimate_removal_costs, merge_components
from pyroem.search.splitting import find_splits, split_components


@dataclass
class SplitMerge(Move):
    """It first moves all the components whose split may pay for a merge, and then half as many, down to one."""

    uses_axes: bool = True  # see `find_splits`
    max_count: float = np.inf  # it halves whenever a move of that many components fails

    def select_datasets(self, problem: MixtureProblem, current: Solution, config: SearchConfig) -> bool:
        return problem.count_clusters(current.parameters) > 1

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        config, rng, parameters, is_misplaced = (
            context.config,
            context.rng,
            current.parameters,
            current.diagnosis.is_misplaced,
        )
        cluster_count = problem.count_clusters(parameters)
        min_gain = get_tolerance(parameters, config) * problem.data.total_weight
        splits = find_splits(problem, parameters, is_misplaced, rng, self.uses_axes)
        costs = np.sort(estimate_removal_costs(problem, parameters, is_misplaced)) / config.estimate_error
        promising_count = int((-np.sort(-splits.gains) > costs.clip(0)).sum(-1).max())
        # The estimates are weakest among many overlapping components, where a few attempts cost little.
        min_count = cluster_count // 25 * self.uses_axes
        max_count = min(self.max_count, max(1 / config.max_moved_share, config.max_moved_share * cluster_count))
        count = int(min(max(promising_count, min_count), max_count))
        attempts = [(splits, count >> shift) for shift in range(count.bit_length())]
        for chosen_splits, count in attempts + [(splits.perturb(rng), 1)] * (promising_count > 1):
            grown = split_components(problem, parameters, chosen_splits, count)
            solution = run_short_em(problem, grown, config, config.step_count // 2)
            # If more components gain next to nothing, the original number will not gain either.
            if is_misplaced.any() or (solution.score - current.score > min_gain / config.estimate_error).any():
                yield Proposals(remove_surplus(problem, solution, count), min_gain)
            self.max_count = min(self.max_count, max(1, count // 2, min_count))


def remove_surplus(problem: MixtureProblem, grown: Solution, count: int) -> Parameters:
    """Merge away `count` components of a mixture whose last `count` clusters are new."""
    priorities, newest = grown.diagnosis.is_misplaced.astype(int), problem.count_clusters(grown.parameters) - 1
    if count == 1:  # removing the one new cluster would only undo the move
        priorities[:, newest] = 2 * priorities[:, newest] - 1
    return merge_components(problem, grown.parameters, count, priorities)
