"""The start for data that have exactly as many distinct rows as the model has components."""

import numpy as np

from pyroem.core import Parameters
from pyroem.data.sampling import get_row_weights
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.dense import draw_search_sample
from pyroem.utils.arrays import to_numpy


def find_saturated_start(problem: MixtureProblem, context: SearchContext) -> Parameters | None:
    """One component on each distinct row, or None unless every data set has K of them.

    That mixture is the maximum of the likelihood. The penalised score cannot find it, since it distrusts rare rows.
    """
    data, count = problem.data, problem.model.components
    if problem.model.fixed or data.summary.has_labels or data.source.missing:
        return None
    if ((np.diff(np.sort(data.summary.profile.values.sum(-1))) > 0).sum(-1) >= count).any():
        return None  # the usual case, which a few hundred rows show
    block = draw_search_sample(problem, context._replace(rng=context.rng.spawn(1)[0]))[0].data.block
    means = []
    for values, weights in zip(to_numpy(block.values), get_row_weights(block, data.batch_size), strict=True):
        means.append(np.unique(values[weights > 0], axis=0).astype(float))
        if len(means[-1]) != count:
            return None
    ones = np.ones((len(means), count))
    return problem.constraints.project(Parameters(ones, np.stack(means), 0 * ones))
