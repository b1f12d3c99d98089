"""Removing components, by merging the pairs that lose least."""

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import (
    MAX_LOSS,
    compute_squared_distances,
    estimate_merge_losses,
    gather_components,
    make_batch_index,
    merge_moments,
)
from pyroem.problems import MixtureProblem
from pyroem.search.driver import repeat_datasets
from pyroem.utils import batches

LOSS_ERROR = 0.2  # two halves of one cluster merge for nothing, but the estimate errs by this share of a weight
_CHUNK_SIZE = 2**17  # pairs, which take a megabyte in each temporary
_MAX_TRIAL_COUNT = 4  # merges of about equal loss, among which the rows choose


def merge_components(
    problem: MixtureProblem, parameters: Parameters, count: int, priorities: np.ndarray | None = None
) -> Parameters:
    """Remove `count` components. Those with `priorities` (B, K) of 1 go before all others, and those with −1 last."""
    priorities = np.zeros(parameters.weights.shape) if priorities is None else priorities.astype(float)
    if problem.has_background:
        # The rows of a component that must go belong to the background, and would widen a cluster.
        parameters = parameters._replace(weights=parameters.weights * np.where(priorities > 0, 1 / MAX_LOSS, 1))
    while count:
        index, is_urgent = np.arange(priorities.shape[1]), (priorities > 0).any()
        partners, losses = find_merge_partners(problem, parameters, priorities if priorities.any() else None)
        # Pairs of mutual partners are disjoint. The later component of each is removed.
        is_mutual = gather_components(partners, partners) == index
        if count == 1 and not is_urgent:
            return _merge_best(problem, parameters, partners, np.where(is_mutual & (partners > index), np.inf, losses))
        is_mutual &= partners < index
        is_mutual[make_batch_index(losses.argmin(-1)[:, None])] |= ~is_mutual.any(-1, keepdims=True)  # after rounding
        merge_count = 1 if is_urgent else max(1, min(count, int(is_mutual.sum(-1).min()) // 2))
        removed = np.where(is_mutual, losses, np.inf).argsort()[:, :merge_count]
        targets = make_batch_index(gather_components(partners, removed))
        priorities[targets] = np.minimum(priorities[targets], 0)
        parameters, remaining = merge_pairs(parameters, removed, targets[1])
        priorities, count = gather_components(priorities, remaining), count - merge_count
    return problem.project(parameters)


def _merge_best(
    problem: MixtureProblem, parameters: Parameters, partners: np.ndarray, losses: np.ndarray
) -> Parameters:
    """Merge one component into its partner. A pass over the rows chooses among those of about the least loss."""
    size, order = len(losses), losses.argsort()[:, : min(_MAX_TRIAL_COUNT, np.isfinite(losses).sum(-1).min())]
    lower_bounds = gather_components(losses - LOSS_ERROR * parameters.weights, order)
    removed = order[:, (lower_bounds <= gather_components(losses, order[:, :1])).any(0)].T.reshape(-1, 1)
    dataset = np.arange(len(removed)) % size
    trials = merge_pairs(batches.take(parameters, dataset), removed, gather_components(partners[dataset], removed))[0]
    batch = repeat_datasets(problem.resize_for(trials), trials)
    trials = batch.project(trials)
    if len(removed) == size:
        return trials
    return batches.take(trials, batches.find_best_per_dataset(batch.evaluate(trials).objective, size))


def merge_pairs(parameters: Parameters, removed: np.ndarray, targets: np.ndarray) -> tuple[Parameters, np.ndarray]:
    """With components `removed` (B, M) merged into `targets`, and the indices of the components that remain."""
    merged = merge_moments(gather_components(parameters, removed), gather_components(parameters, targets))
    is_kept = np.ones(parameters.weights.shape, bool)
    is_kept[make_batch_index(removed)] = False
    remaining = is_kept.nonzero()[1].reshape(len(is_kept), -1)
    return gather_components(batches.put(parameters, make_batch_index(targets), merged), remaining), remaining


def find_merge_partners(
    problem: MixtureProblem, parameters: Parameters, priorities: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """(B, K) the component that each would best merge with, and the loss in nats per row. A background's is infinite.

    With `priorities`, as `merge_components` takes them, the losses give only the order.
    """
    (batch_size, count), means = parameters.weights.shape, parameters.means
    partners, min_losses = np.empty((batch_size, count), np.intp), np.empty((batch_size, count))
    size = max(1, _CHUNK_SIZE // (batch_size * count))
    for start in range(0, count, size):
        span = np.s_[:, start : start + size]
        a, b = batches.take(parameters, (*span, None)), batches.take(parameters, np.s_[:, None])
        losses = estimate_merge_losses(a, b, compute_squared_distances(means[span], means))
        if priorities is not None:
            left, right = priorities[span][..., None], priorities[:, None]
            # Both offsets exceed the asinh of any loss.
            losses = np.asinh(losses) + 1e3 * (np.minimum(left, right) < 0) - 1e4 * ((left > 0) ^ (right > 0))
        diagonal = np.arange(losses.shape[1])
        losses[:, diagonal, start + diagonal] = losses[..., problem.count_clusters(parameters) :] = np.inf
        partners[span], min_losses[span] = losses.argmin(-1), losses.min(-1)
    min_losses[:, problem.count_clusters(parameters) :] = np.inf
    return partners, min_losses


def estimate_removal_costs(problem: MixtureProblem, parameters: Parameters, is_misplaced: np.ndarray) -> np.ndarray:
    """(B, K) a lower estimate of the nats that merging each component away loses. It is −∞ where `is_misplaced`."""
    losses = find_merge_partners(problem, parameters)[1] - LOSS_ERROR * parameters.weights
    return np.where(is_misplaced, -np.inf, losses) * problem.data.total_weight[:, None]
