"""Cheap tests of whether a plain fit could lose to one with a background, so that most data are searched only once."""

from typing import NamedTuple

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import MAX_LOSS, gather_components
from pyroem.data.sampling import assign_rows
from pyroem.diagnostics.outliers import REMOTE_RATIO, compute_mahalanobis, detect_outliers, find_outlying_components
from pyroem.diagnostics.separation import has_new_cluster
from pyroem.optimizers import Solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.contamination import classify_components
from pyroem.search.driver import run_short_em
from pyroem.search.merging import merge_components
from pyroem.search.moves.resize import resize
from pyroem.search.robust import exclude_rows
from pyroem.search.splitting import count_axis_rows, find_splits
from pyroem.search.subsampling import remove_constraints, remove_overrides
from pyroem.utils import batches

_TAIL_RATIO = 2  # times a component's variance, in each dimension
_MIN_SPLIT_GAIN = 0.06  # nats per row, which is half of what three merged clusters in a line gain


class Screening(NamedTuple):
    """The M data sets that need a candidate with a background."""

    dataset_index: np.ndarray  # (M,) ascending
    plain: Solution  # their plain fits
    is_outlier: np.ndarray  # (M, N) the rows beyond a gap


def screen_fits(sample: MixtureProblem, parameters: Parameters, context: SearchContext) -> Screening | None:
    """The plain fits to rows in memory that have outliers with no cluster, or may hide a cluster. None if none does."""
    is_outlier = detect_outliers(sample.data, parameters)
    is_suspect = np.zeros(len(is_outlier), bool)
    if not sample.is_sparse:  # two fits of very many components always differ in some clusters
        is_suspect = _has_enclosing_component(parameters) | _may_have_merged_clusters(sample, parameters, context)
    if not len(index := np.flatnonzero(is_outlier.any(-1) | is_suspect)):
        return None
    sample, is_outlier = remove_overrides(sample.extract_datasets(index)), is_outlier[index]
    plain = run_short_em(sample, batches.take(parameters, index), context.config)
    is_kept = np.zeros(len(index), bool)
    if is_outlier.any():
        is_kept = classify_components(sample, plain, is_outlier).has_unclustered_outliers
    if len(pending := np.flatnonzero(is_suspect[index] & ~is_kept)):
        subset = remove_constraints(sample.extract_datasets(pending))
        is_kept[pending] = _finds_cluster_in_core(subset, batches.take(plain.parameters, pending), context)
    if not is_kept.any():
        return None
    return batches.take(Screening(index, plain, is_outlier | detect_outliers(sample.data)), is_kept)


def _may_have_merged_clusters(problem: MixtureProblem, mixture: Parameters, context: SearchContext) -> np.ndarray:
    """(S,) whether some components are outlying, and the rows of another have more than a Gaussian's to split."""
    if not (is_outlying := find_outlying_components(mixture)).any():
        return is_outlying[:, 0]
    data = problem.data
    gains = find_splits(remove_constraints(problem), mixture, is_outlying, context.rng).gains
    # The leading axis of n Gaussian rows has (1 + √(D/n))² times their variance.
    chance_gain = ((1 + (data.dims / count_axis_rows(data.dims)) ** 0.5) ** 2 - 1) / np.pi
    is_split = gains > (_MIN_SPLIT_GAIN + chance_gain) * mixture.weights * data.total_weight[:, None]
    return is_outlying.any(-1) & is_split.any(-1)


def _has_enclosing_component(mixture: Parameters) -> np.ndarray:
    _, means, variances = mixture
    broadest = gather_components(mixture, variances.argmax(-1)[:, None])
    is_within = np.square(means - broadest.means).mean(-1) < REMOTE_RATIO * broadest.variances
    return (is_within & (REMOTE_RATIO * variances < broadest.variances)).any(-1)


def _finds_cluster_in_core(problem: MixtureProblem, parameters: Parameters, context: SearchContext) -> np.ndarray:
    """(S,) whether a new cluster appears without the outlying components and the tails of the others."""
    data, is_outlying = problem.data, find_outlying_components(parameters)
    component = assign_rows(data, parameters).component
    is_tail = compute_mahalanobis(data, parameters, component) > _TAIL_RATIO * data.dims
    core = exclude_rows(problem, is_tail | gather_components(is_outlying, component))
    start = parameters._replace(weights=parameters.weights / np.where(is_outlying, MAX_LOSS, 1))
    start = merge_components(core, start, int(is_outlying.sum(-1).max()), is_outlying)
    current = resize(core, run_short_em(core, start, context.config), problem.model.components, context)
    has_new = has_new_cluster(core.data, current.parameters, current.diagnosis.is_supported, parameters)
    if (~has_new & _has_enclosing_component(parameters)).any():
        # With one more component, the broadest stands in for a background among the clusters.
        current = resize(core, current, problem.model.components + 1, context)
        variances = current.parameters.variances
        is_cluster = current.diagnosis.is_supported & (variances < variances.max(-1, keepdims=True))
        has_new |= has_new_cluster(core.data, current.parameters, is_cluster, parameters)
    return has_new
