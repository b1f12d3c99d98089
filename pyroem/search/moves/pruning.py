"""The move of a variational fit: remove the components that the ELBO does not pay for."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pyroem.core.components import compute_component_penalty, gather_components
from pyroem.optimizers import EM, Solution, loop
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals
from pyroem.search.merging import estimate_removal_costs, merge_components

# Tuned on clusters 6σ apart, from 2K + 5 components for K up to 50, so that the true K is kept.
run_coarse_em = functools.partial(loop.run_optimizer, EM(4, 0, accelerate=False))
_run_fine_em = functools.partial(loop.run_optimizer, EM(30, 1e-5))
_DELETION_COUNT = 3  # of the lightest components are deleted on trial, when no merge gains


@dataclass
class Pruning(Move):
    """It merges many pairs at a time, then fewer, and last tries single merges and deletions. There is one data set."""

    max_count: float = np.inf  # it halves whenever a merge of that many pairs fails

    def select_datasets(self, problem: MixtureProblem, current: Solution, config: SearchConfig) -> bool:
        return problem.count_clusters(current.parameters) > 1

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        parameters, is_collapsed = current.parameters, current.diagnosis.is_collapsed
        threshold = context.config.estimate_error * estimate_elbo_penalty(problem, is_collapsed.size)
        is_removable = estimate_removal_costs(problem, parameters, is_collapsed)[0] < threshold
        count = int(min(self.max_count, is_collapsed.size // 2, (is_removable.sum() + 1) // 2))
        while count > 1:
            yield Proposals(merge_components(problem, parameters, count, is_collapsed), 0, run_coarse_em)
            self.max_count = count = count // 2
        if not count:
            return
        # The last choices are close, so both sides are run nearly to their optimum.
        parameters = _run_fine_em(problem.resize_for(parameters), parameters).parameters
        yield Proposals(parameters, np.inf, functools.partial(loop.run_optimizer, EM(0, 0)))
        yield Proposals(merge_components(problem, parameters, 1, is_collapsed), 0, _run_fine_em)
        by_weight = parameters.weights[0].argsort()
        for deleted in by_weight[is_removable[by_weight]][:_DELETION_COUNT]:
            remaining = gather_components(parameters, by_weight[by_weight != deleted][None])
            yield Proposals(problem.project(remaining), 0, _run_fine_em)


def estimate_elbo_penalty(problem: MixtureProblem, component_count: int) -> float:
    """The nats that the ELBO charges for one of `component_count` components."""
    return compute_component_penalty(problem.data.dims, 1 + problem.data.total_weight.item()) + math.log(
        component_count
    )
