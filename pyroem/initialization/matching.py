"""Resolving label switching, for models and callers that depend on the order of the components."""

import numpy as np
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.core.components import compute_squared_distances, gather_components
from pyroem.data import Data
from pyroem.problems import MixtureProblem
from pyroem.utils.batches import take


def solve_assignments(costs: np.ndarray) -> np.ndarray:
    """(B, slots) the distinct columns of `costs` (B, slots, K) with the least total cost."""
    from scipy.optimize import linear_sum_assignment  # it takes a quarter of a second to import

    return np.stack([linear_sum_assignment(matrix)[1] for matrix in np.nan_to_num(costs, posinf=1e300)])


def match_to_constraints(problem: MixtureProblem, parameters: Parameters) -> Parameters:
    """Permute an unconstrained fit to suit the labels and fixed parameters, and then impose those."""
    if not problem.data.summary.has_labels and not problem.model.fixed:
        return parameters
    if not problem.data.summary.has_labels and all((fixed == fixed[0]).all() for fixed in problem.model.fixed.values()):
        return problem.constraints.project(parameters)  # every order is as good
    weights, means, variances = clusters = take(parameters, np.s_[:, : problem.model.components])
    costs = np.zeros((*weights.shape, weights.shape[1]))
    for name, fixed in problem.model.fixed.items():
        if name == "means":
            cost = compute_squared_distances(fixed.numpy()[None], means) / variances[:, None]
        else:
            cost = np.square(np.log(fixed.numpy())[:, None] - np.log(getattr(clusters, name))[:, None])
        costs += np.nan_to_num(cost)
    if problem.data.summary.has_labels:
        costs -= problem.data.dims * problem.data.sum_over_chunks(_count_labels, weights.size, clusters)
    return problem.constraints.project(_permute_clusters(parameters, solve_assignments(costs)))


def match_components(problem: MixtureProblem, parameters: Parameters, reference: Parameters) -> Parameters:
    """Give each cluster the index of the most similar one in `reference`, unless the model fixes the indices."""
    if problem.data.summary.has_labels or problem.model.fixed:
        return parameters
    new, old = (take(mixture, np.s_[:, : problem.model.components]) for mixture in (parameters, reference))
    # Symmetrised Kullback-Leibler divergences also tell apart components that share a mean.
    a, b = old.variances[..., None], new.variances[:, None]
    costs = compute_squared_distances(old.means, new.means) * (1 / a + 1 / b) + problem.data.dims * (a / b + b / a)
    # The logarithm keeps one component that has moved far from shifting all the others by one index.
    return _permute_clusters(parameters, solve_assignments(np.log(costs)))


def _permute_clusters(parameters: Parameters, order: np.ndarray) -> Parameters:
    """With the clusters in `order` (B, K). A background stays last."""
    index = np.broadcast_to(np.arange(parameters.weights.shape[1]), parameters.weights.shape).copy()
    index[:, : order.shape[1]] = order
    return gather_components(parameters, index)


def _count_labels(data: Data, rows: Rows, parameters: Parameters) -> Tensor:
    """(B, label, K) the weight of each label's rows in each component. A subsample could miss all of those rows."""
    batch_size, component_count = parameters.weights.shape
    counts = rows.values.new_zeros(batch_size, component_count, component_count).double()
    if rows.labels is None or not len(index := (rows.labels >= 0).any(0).nonzero()[:, 0]):
        return counts
    rows = rows.take(index)
    (responsibilities,) = data.score_rows(rows._replace(labels=None), parameters, "responsibilities")
    _, weights, labels, *_ = data.attach_dataset_index(rows).gather_per_mixture()
    assert labels is not None
    weighted = responsibilities * ((labels >= 0) * (1 if weights is None else weights)).unsqueeze(-1)
    return counts.scatter_add_(1, labels.clamp_min(0).unsqueeze(-1).expand_as(weighted), weighted.double())
