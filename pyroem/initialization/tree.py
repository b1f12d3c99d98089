"""The tree initialiser: bisect the rows, and then the groups that gain most, at a cost of about log K per row."""

import importlib
from typing import NamedTuple

import numpy as np
import torch

from pyroem.core import Parameters
from pyroem.core.components import compute_lower_median, estimate_merge_losses
from pyroem.data.sampling import impute_column_means
from pyroem.diagnostics.distinct_rows import MIN_ROW_COUNT
from pyroem.initialization.seeding import MIN_VARIANCE_RATIO
from pyroem.kernels import SparseKernelFactory
from pyroem.problems import MixtureProblem
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy

_SAMPLE_ROW_COUNT = 128  # of a group, on which its hyperplane is fitted; tuned on benchmarks/codebooks.py


class Bisection(NamedTuple):
    """How each of G groups of rows is split in two."""

    boundaries: np.ndarray  # (G,) the index in the row order at which the second half starts
    components: Parameters  # (G, 2) the halves, whose weights are shares of the data's
    row_counts: np.ndarray  # (G, 2)
    sample_variances: np.ndarray  # (G, 2) of each half's rows alone
    gains: np.ndarray  # (G,) the estimated nats per row of the whole data, or −∞ if a half is empty


def bisect_groups(
    problem: MixtureProblem,
    order: np.ndarray,
    spans: np.ndarray,
    sample_size: int,
    starts_at_farthest_row: bool,
    rng: np.random.Generator,
) -> Bisection:
    """Partition each group of rows in memory, `order[spans[g, 0] : spans[g, 1]]`, in place by 2-means."""
    data, rows = problem.data, problem.data.block
    values = np.ascontiguousarray(to_numpy(impute_column_means(rows).values[0]))
    row_weights = None if rows.weights is None else np.ascontiguousarray(to_numpy(rows.weights[0]))
    if importlib.import_module("numba").config.DISABLE_JIT:
        raise RuntimeError('start="tree" needs Numba\'s compiler, which NUMBA_DISABLE_JIT has turned off')
    boundaries, counts, means, scatters = importlib.import_module("pyroem.kernels.numba.bisection").bisect(
        values, row_weights, order, spans, sample_size, starts_at_farthest_row, rng, torch.get_num_threads()
    )
    data.counter.row_count += int(np.diff(spans).sum())

    # Each half gets one pseudo-row of the whole group's variance, so that a few close rows gain little.
    row_counts, means = np.diff(np.column_stack([spans[:, 0], boundaries, spans[:, 1]])), means.astype(float)
    distances, scatters = np.square(means[:, 0] - means[:, 1]).sum(-1), scatters.clip(0)
    between_scatter = counts.prod(-1) / counts.sum(-1) * distances
    group_variances = np.nan_to_num((scatters.sum(-1) + between_scatter) / counts.sum(-1))[:, None] / data.dims
    sample_variances = np.nan_to_num(scatters / counts) / data.dims
    variances = (sample_variances * row_counts + group_variances) / np.maximum(row_counts, 1)
    halves = Parameters(counts / data.total_weight, means, np.maximum(variances, problem.variance_floor))
    if problem.model.tied_variance:
        gains = between_scatter / data.total_weight
    else:
        gains = estimate_merge_losses(batches.take(halves, np.s_[:, 0]), batches.take(halves, np.s_[:, 1]), distances)
    return Bisection(boundaries, halves, row_counts, sample_variances, np.where(counts.all(-1), gains, -np.inf))


def initialize_tree(problem: MixtureProblem, rng: np.random.Generator) -> Parameters:
    """A component for each leaf. The problem's rows are in the host's memory, and it has no background."""
    if (batch_size := problem.data.batch_size) > 1:
        datasets = map(problem.extract_datasets, np.arange(batch_size)[:, None])
        return batches.concatenate([initialize_tree(dataset, rng) for dataset in datasets])
    rows, target_count = problem.data.block, problem.model.components
    imputed = problem.with_data(problem.data.replace_rows(impute_column_means(rows)._replace(weights=rows.weights)))
    order = np.arange(rows.values.shape[1], dtype=np.int32)
    order = order if rows.weights is None else order[to_numpy(rows.weights[0]) > 0]

    spans, row_counts = np.array([[0, len(order)]]).repeat(target_count, 0), np.zeros(target_count, int)
    root = bisect_groups(imputed, order, spans[:1], _SAMPLE_ROW_COUNT, False, rng)
    splits = batches.take(root, np.zeros(target_count, int))
    # A leaf holds the heavier half of the root until it is assigned, and for good if there are too few rows.
    leaves = Parameters(*(field[:, root.components.weights.argmax()].copy() for field in splits.components))
    count = 1
    while count < target_count and (splittable_count := int((splits.gains[:count] > -np.inf).sum())):
        split_count = min(splittable_count, max(1, min(count, target_count - count + 1) // 2))
        old, new = (-splits.gains[:count]).argsort()[:split_count], np.arange(count, count := count + split_count)
        children = np.column_stack([old, new])
        spans[new, 0], spans[new, 1], spans[old, 1] = splits.boundaries[old], spans[old, 1], splits.boundaries[old]
        row_counts[children] = splits.row_counts[old]
        batches.put(leaves, children, batches.take(splits.components, old), in_place=True)
        if count < target_count:
            next_splits = bisect_groups(imputed, order, spans[children.ravel()], _SAMPLE_ROW_COUNT, False, rng)
            batches.put(splits, children.ravel(), next_splits, in_place=True)

    # With the leaves in row order, neighbours in the tree are also neighbours in a tile of rows.
    leaf_order = np.r_[spans[:count, 0].argsort(), count:target_count]
    if isinstance(kernel := problem.data.kernel, SparseKernelFactory):
        assignments = np.zeros(rows.values.shape[1], np.int32)
        assignments[order] = np.arange(count, dtype=np.int32).repeat(np.diff(spans[leaf_order[:count]]).ravel())
        kernel.cache_assignments(rows, assignments)
    weights, means, variances = batches.take(leaves, leaf_order[None])
    floors = MIN_VARIANCE_RATIO * compute_lower_median(variances) * (row_counts[leaf_order] < MIN_ROW_COUNT)
    return problem.project(Parameters(weights, means, np.maximum(variances, floors)))
