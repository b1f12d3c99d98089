"""The move of the sparse regime: many disjoint splits and merges at once, each estimated from its own rows alone.

A merge frees a component, which then takes half of another. Sparse EM reads only the tiles around the components that
moved, so nothing in a round costs K².
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import compute_squared_distances, estimate_merge_losses, merge_moments
from pyroem.diagnostics.distinct_rows import MIN_ROW_COUNT
from pyroem.initialization.tree import bisect_groups
from pyroem.kernels import SparseKernelFactory
from pyroem.optimizers import Solution
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.driver import Move, Proposals, run_short_em
from pyroem.utils.batches import put, take

_SAMPLE_ROW_COUNT = 512  # of a component, on which its hyperplane is fitted
_LIGHTEST_COUNT = 16  # components that are compared with all the others in each round


@dataclass
class LocalSplitMerge(Move):
    """The problem has the sparse kernel, and its rows are in memory."""

    max_count: float = np.inf  # it falls whenever a round lowers the score, and doubles otherwise
    round_count: int = 0

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        config, rng, data, cluster_count = (
            context.config,
            context.rng,
            problem.data,
            problem.count_clusters(current.parameters),
        )
        min_gain = config.min_local_gain * data.dims / 2 * data.total_weight / cluster_count
        problem, count = problem.resize_for(current.parameters), 0

        def refine(problem: MixtureProblem, start: Parameters) -> Solution:
            nonlocal current
            if (solution := run_short_em(problem, start, config)).score < current.score:
                self.max_count = max(1, count // 4)
            else:
                current, self.max_count = solution, 2 * self.max_count
            return solution

        for _ in range(config.idle_round_count):
            max_count = int(min(self.max_count, config.max_moved_share / 2 * cluster_count + 1))
            is_misplaced, self.round_count = current.diagnosis.is_misplaced, self.round_count + 1
            moved, count = move_locally(
                problem, current.parameters, is_misplaced, max_count, self.round_count % 2 == 0, rng
            )
            if count:
                yield Proposals(moved, min_gain, refine)


def move_locally(
    problem: MixtureProblem,
    parameters: Parameters,
    is_misplaced: np.ndarray,
    max_count: int,
    starts_at_farthest_row: bool,
    rng: np.random.Generator,
    min_count: int = 1,
    ranks: np.ndarray | None = None,
) -> tuple[Parameters, int]:
    """The mixture after up to `max_count` disjoint moves, and their number.

    The components where `is_misplaced` (1, K) are freed first, whatever that loses. The estimates are rough, so
    `min_count` moves are made even if they seem to lose. `ranks` (2, N) are each row's two most likely components.
    """
    kernel, rows, cluster_count = problem.data.kernel, problem.data.block, problem.model.components
    assert isinstance(kernel, SparseKernelFactory)
    likeliest, runner_up = kernel.rank_components(rows, parameters) if ranks is None else ranks
    mixture, is_misplaced = Parameters(*(field[0].copy() for field in parameters)), is_misplaced[0]

    row_counts = np.bincount(likeliest, minlength=len(is_misplaced))
    spans = np.column_stack([row_counts.cumsum() - row_counts, row_counts.cumsum()])
    order = likeliest.astype(np.min_scalar_type(len(spans))).argsort(kind="stable").astype(np.int32)  # a radix sort
    bisection = bisect_groups(problem, order, spans, _SAMPLE_ROW_COUNT, starts_at_farthest_row, rng)
    first, second = (take(bisection.components, np.s_[:, side]) for side in (0, 1))
    gains = np.where(
        (bisection.gains > -np.inf) & ~is_misplaced, _estimate_losses(problem, mixture, first, second), -np.inf
    )
    if problem.has_background:
        # It is not split, but the larger half of its rows may become a cluster.
        half = -1, bisection.row_counts[-1].argmax()
        variance = max(bisection.sample_variances[half], np.median(mixture.variances))
        cluster, background = take(bisection.components, half)._replace(variances=variance), take(mixture, -1)
        gains[-1] = _compute_gain(cluster, background) if bisection.row_counts[half] >= MIN_ROW_COUNT else -np.inf
        first, second = put(first, -1, background), put(second, -1, cluster)

    partners = _find_partners(likeliest, runner_up, cluster_count)
    # A component that overfits a few rows leaves no runner-up in their lists, so the lightest take the nearest mean.
    lightest = mixture.weights[:cluster_count].argsort()[:_LIGHTEST_COUNT]
    distances = compute_squared_distances(mixture.means[None, lightest], mixture.means[None, :cluster_count])[0]
    distances[np.arange(len(lightest)), lightest] = np.inf
    partners[lightest] = distances.argmin(-1)
    is_free = (is_misplaced | (row_counts == 0))[:cluster_count]
    losses = _estimate_losses(problem, mixture, take(mixture, np.s_[:cluster_count]), take(mixture, partners))
    losses = np.where(is_free, -np.inf, np.where(partners == np.arange(cluster_count), np.inf, losses))

    split, freed = _pair_moves(
        gains, losses, partners, np.lexsort([losses, ~is_misplaced[:cluster_count]]), min_count, max_count
    )
    merged = freed[~is_free[freed]]
    put(mixture, partners[merged], merge_moments(take(mixture, merged), take(mixture, partners[merged])), in_place=True)
    put(mixture, split, take(first, split), in_place=True)
    put(mixture, freed, take(second, split), in_place=True)
    kernel.cache_assignments(rows, np.choose(np.isin(likeliest, freed), [likeliest, runner_up]))
    return problem.project(take(mixture, np.s_[None])), len(freed)


def _estimate_losses(problem: MixtureProblem, mixture: Parameters, a: Parameters, b: Parameters) -> np.ndarray:
    """The nats per row that each pair would lose by merging, which are also what it gains by being apart."""
    distances = np.square(a.means - b.means).sum(-1)
    if problem.model.tied_variance:
        # A shared variance does not widen for one pair, and nor does a pair's own in the limit of many dimensions.
        variances, means = np.full(len(distances), mixture.variances[0]), np.empty((0, 2**20))
        a, b = Parameters(a.weights, means, variances), Parameters(b.weights, means, variances)
    return estimate_merge_losses(a, b, distances)


def _compute_gain(cluster: Parameters, background: Parameters) -> float:
    """The nats per row that one cluster gains by taking its rows from the background."""
    ratio = cluster.variances / background.variances
    distance = np.square(cluster.means - background.means).mean() / background.variances
    return float(cluster.weights * len(cluster.means) / 2 * (ratio - 1 - np.log(ratio) + distance))


def _find_partners(likeliest: np.ndarray, runner_up: np.ndarray, cluster_count: int) -> np.ndarray:
    """(K,) the cluster that is most often the runner-up for each one's rows, or the cluster itself if none is."""
    row_mask = (likeliest != runner_up) & (np.maximum(likeliest, runner_up) < cluster_count)
    codes = likeliest[row_mask].astype(np.uint32) * cluster_count + runner_up[row_mask]
    pairs, counts = np.unique(codes, return_counts=True)
    clusters, neighbors = np.divmod(pairs[counts.argsort()], cluster_count)
    partners = np.arange(cluster_count)
    partners[clusters] = neighbors  # the last assignment wins
    return partners


def _pair_moves(
    gains: np.ndarray, losses: np.ndarray, partners: np.ndarray, queue: np.ndarray, min_count: int, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The components to split, by descending gain, and those to free for them, in the order of `queue`."""
    pairs, locked = list[tuple[int, int]](), set[int]()
    by_gain = iter((-gains).argsort().tolist())
    for freed in queue.tolist():
        involved = {freed} if losses[freed] == -np.inf else {freed, partners[freed]}
        if involved & locked:
            continue
        locked |= involved
        split = next((component for component in by_gain if component not in locked), None)
        if (
            split is None
            or len(pairs) == max_count
            or not gains[split] * (4 if len(pairs) < min_count else 1) > losses[freed]
        ):
            break
        locked.add(split)
        pairs.append((split, freed))
    split_index, freed_index = np.array(pairs, int).reshape(-1, 2).T
    return split_index, freed_index
