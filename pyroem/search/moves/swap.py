"""The random swap: remove a component, and add one by an insertion, a split or nesting.

Among overlapping components, optima lie a few nats apart, and no estimate of a move's gain tells them apart. So a round
screens many swaps on a small subsample, refines a few on a larger one, and proposes the best.
"""

import math
from collections.abc import Iterator

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import compute_squared_distances, gather_components, make_batch_index, merge_moments
from pyroem.kernels import PAIR_COST, is_compiled
from pyroem.optimizers import EM, Solution, loop
from pyroem.problems import MixtureProblem
from pyroem.search.candidates import draw_candidates, estimate_gains
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals, get_min_gain, repeat_datasets
from pyroem.search.merging import find_merge_partners
from pyroem.search.subsampling import make_importance_sampler
from pyroem.utils import batches


class RandomSwap(Move):
    def select_datasets(self, problem: MixtureProblem, current: Solution, config: SearchConfig) -> np.ndarray:
        """Those with two overlapping clusters, if enough swaps are affordable."""
        if _count_swaps(problem, config) <= 2 * (config.finalist_count + 1):
            return np.zeros(len(current.score), bool)
        weights, means, variances = batches.take(current.parameters, np.s_[:, : problem.model.components])
        scales, log_weights = np.sqrt(variances), np.log(weights)
        # With equal variances, this is the log-ratio of a pair's densities at the mean of the lighter one.
        log_ratios = 2 * compute_squared_distances(means, means) / (scales[:, None] + scales[..., None]) ** 2
        log_ratios -= abs(log_weights[:, None] - log_weights[..., None])
        return np.triu(log_ratios < config.max_overlap_log_ratio, 1).any((1, 2))

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        config, parameters, row_count = (
            context.config,
            current.parameters,
            _count_screening_rows(problem, context.config),
        )
        draw_sample = make_importance_sampler(problem, parameters, context.rng)
        swaps = swap_components(sample := draw_sample(row_count), parameters, _count_swaps(problem, config), context)
        swaps, _ = _screen(sample, parameters, swaps, EM(config.step_count - 2, 0, False), config.finalist_count)
        swaps, gains = _screen(draw_sample(3 * row_count), parameters, swaps, EM(config.step_count + 2, 0), 1)
        if (gains > 0).any():
            yield Proposals(swaps, get_min_gain(problem, config))


def _count_screening_rows(problem: MixtureProblem, config: SearchConfig) -> int:
    return config.screening_rows_per_component * max(4, problem.model.components)


def _count_swaps(problem: MixtureProblem, config: SearchConfig) -> int:
    """How many swaps must fail in a row to end the search. Over 8 data sets share the cost of 8."""
    data, component_count = problem.data, problem.model.components
    cost = min(data.row_count, _count_screening_rows(problem, config)) * component_count * (data.dims + PAIR_COST)
    cost *= 1 if is_compiled(data.row_count * data.batch_size, data.dims, component_count) else 2
    affordable_count = int(config.max_swap_cost / (cost * max(1, data.batch_size / 8)))
    return min(config.swaps_per_component * component_count, config.max_swap_count, affordable_count)


def swap_components(problem: MixtureProblem, parameters: Parameters, count: int, context: SearchContext) -> Parameters:
    """`count` mixtures for each data set, in each of which one cluster has moved, or in a third of them two."""
    data, rng, cluster_count = problem.data, context.rng, problem.model.components
    dataset = np.arange(size := count * data.batch_size) % data.batch_size
    mixtures, (partners, losses) = batches.take(parameters, dataset), find_merge_partners(problem, parameters)
    candidates = draw_candidates(problem, parameters, 4 * count, rng)
    gains, candidate_weights = estimate_gains(data, parameters, candidates, context.config)

    def draw_by_rank(keys: np.ndarray, exponent: np.ndarray | float) -> np.ndarray:
        """For each mixture, an index with probability proportional to (1 + its rank in `keys`) ** −exponent."""
        log_ranks = np.log1p(keys.argsort().argsort())[dataset]
        return (rng.gumbel(size=log_ranks.shape) - exponent * log_ranks).argmax(-1)[:, None]

    for is_swapped in (np.ones(size, bool), rng.random(size) < 1 / 3):
        # A cluster that costs little to lose is either merged into its partner or deleted.
        removed = draw_by_rank(losses[:, :cluster_count], 1)
        targets = gather_components(partners[dataset], removed)
        partner = gather_components(mixtures, targets)
        partner = batches.where(
            rng.random(size) < 1 / 2, partner, merge_moments(gather_components(mixtures, removed), partner)
        )
        swapped = batches.put(mixtures, make_batch_index(targets), partner)

        # A new one takes its weight from the parent, which is the component of a candidate's row.
        kinds = rng.choice(4, (size, 1), p=context.config.swap_probabilities)
        is_guided, is_split, is_nested = kinds == 0, kinds == 1, kinds == 2
        index = dataset[:, None], draw_by_rank(-gains, 4 / 3 * is_guided)
        candidate = batches.take(candidates, index)
        is_orphan = (candidate.component == removed) | (candidate.component >= cluster_count)
        parents = np.where(is_orphan, targets, candidate.component)
        parent = gather_components(swapped, parents)
        added = _draw_insertion(parent, np.where(is_nested[..., None], parent.means, candidate.means), rng)
        guided = Parameters(
            np.minimum(candidate_weights[index], parent.weights / 2), candidate.means, candidate.variances
        )
        added = batches.where(is_guided[:, 0], guided, added)
        rest = parent._replace(weights=parent.weights - added.weights)
        halves = _draw_split(parent, candidate.means, rng)
        for slots, inserted, half in zip((removed, parents), (added, rest), halves, strict=True):
            batches.put(swapped, make_batch_index(slots), batches.where(is_split[:, 0], half, inserted), in_place=True)
        mixtures = batches.where(is_swapped, swapped, mixtures)
    return repeat_datasets(problem, mixtures).project(mixtures)


def _draw_insertion(parent: Parameters, means: np.ndarray, rng: np.random.Generator) -> Parameters:
    """A component at `means` with 3% to 50% of the parent's weight, and a random multiple of its variance."""
    shares = np.exp(rng.uniform(np.log(0.03), np.log(0.5), parent.weights.shape))
    ratios = np.exp(rng.uniform(-4, 1.5, shares.shape) * min(1, (2 / means.shape[-1]) ** 0.5))
    return Parameters(parent.weights * shares, means, parent.variances * ratios)


def _draw_split(parent: Parameters, rows: np.ndarray, rng: np.random.Generator) -> tuple[Parameters, Parameters]:
    """The halves of the parent along the direction to `rows`. They may be narrower, in case it covers two peaks."""
    (weights, means, variances), dims = parent, rows.shape[-1]
    directions = (rows - means) / np.linalg.norm(rows - means, axis=-1, keepdims=True).clip(np.finfo(float).tiny)
    offsets = directions * np.sqrt(2 / math.pi * variances)[..., None]  # to the mean of half a Gaussian
    variances = variances * (1 - 2 / math.pi / dims) * np.exp(-3 * rng.random(weights.shape) / dims)
    return Parameters(weights / 2, means + offsets, variances), Parameters(weights / 2, means - offsets, variances)


def _screen(
    problem: MixtureProblem, current: Parameters, swaps: Parameters, optimizer: EM, count: int
) -> tuple[Parameters, np.ndarray]:
    """Refine `swaps` beside `current`, and return the best `count` for each data set, and (B,) the first one's gain.

    Those that resemble the current mixture or a better swap come last, and gain −∞.
    """
    starts, size = batches.concatenate([current, swaps]), problem.data.batch_size
    solutions = loop.run_optimizer(optimizer, repeat_datasets(problem, starts), starts)
    gains = solutions.score.reshape(-1, size).T - solutions.score[:size, None]
    gains[:, 0] = np.inf
    order = (-gains).argsort()
    gains, order = gather_components(gains, order), order * size + np.arange(size)[:, None]
    # Sorted, the weights and variances tell optima apart whatever the order of their components.
    weights, _, variances = solutions.parameters
    features = np.log(np.concatenate([np.sort(variances), np.sort(weights)], -1))[order]
    is_repeat = np.tril(abs(features[:, None] - features[:, :, None]).max(-1) < math.log(2) / 2, -1).any(-1)
    is_repeat[:, 1] &= gains[:, 1] < 1  # the best swap may differ from the current mixture only in its means
    ranks = is_repeat.argsort(kind="stable")[:, 1 : count + 1]
    best = batches.take(solutions.parameters, gather_components(order, ranks).T.ravel())
    return best, gather_components(np.where(is_repeat, -np.inf, gains), ranks)[:, 0]
