"""The insertion move: add a narrow component where the rows are denser than expected, and merge another away."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import concatenate_components, gather_components
from pyroem.data.sampling import (
    MAX_UNSAMPLED_RATIO,
    assign_rows,
    draw_stratified_indices,
    get_row_weights,
    take_equal_weight_rows,
)
from pyroem.optimizers import EM, Solution, loop
from pyroem.problems import MixtureProblem
from pyroem.search.candidates import build_candidates, estimate_gains
from pyroem.search.config import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals, get_min_gain, run_short_em
from pyroem.search.grid_scan import can_scan, find_overdense_cells
from pyroem.search.merging import estimate_removal_costs, merge_components
from pyroem.search.moves.split_merge import remove_surplus

_HIT_COUNT = 4  # candidates that should fall in a cluster ten times as narrow, which gains D·log 10 nats per row


class Insertion(Move):
    def select_datasets(self, problem: MixtureProblem, current: Solution, config: SearchConfig) -> bool:
        return problem.count_clusters(current.parameters) > 1 and not problem.model.tied_variance

    def propose(self, problem: MixtureProblem, current: Solution, context: SearchContext) -> Iterator[Proposals]:
        config, parameters, is_misplaced = context.config, current.parameters, current.diagnosis.is_misplaced
        min_gain = 2 * config.selection_bias * get_min_gain(problem, config)
        costs = estimate_removal_costs(problem, parameters, is_misplaced).min(-1)
        if (costs > 0).all():
            grown, gains = insert_component(problem, parameters, (costs / problem.data.total_weight).min(), context)
            if (gains > costs / config.estimate_error).any():
                solution = run_short_em(problem, grown, config, config.step_count // 2)
                yield Proposals(remove_surplus(problem, solution, 1), min_gain)
            return
        # A redundant component would mask the excess density, so it is merged away first.
        reduced = run_short_em(problem, merge_components(problem, parameters, 1, is_misplaced), config, 2)
        grown, gains = insert_component(problem, reduced.parameters, 0, context)
        if (gains > 0).any():
            # A faint cluster needs some steps, though each gains less than the tolerance.
            optimizer = EM(config.step_count, 0, accelerate=False)
            yield Proposals(loop.run_optimizer(optimizer, problem.resize_for(grown), grown).parameters, min_gain)


def insert_component(
    problem: MixtureProblem, parameters: Parameters, min_gain: float, context: SearchContext
) -> tuple[Parameters, np.ndarray]:
    """The mixture with the best candidate as its last cluster, and (B,) that one's estimated gain in nats."""
    finalists, gains, row_weights = find_insertions(problem, parameters, min_gain, context)
    # Of those that gain enough, the one with the most rows wins, since two heavy sampled rows can be close by chance.
    evidence = np.where(gains > min_gain * problem.data.total_weight[:, None], gains / row_weights, -np.inf)
    best = np.where(np.isfinite(evidence).any(-1), evidence.argmax(-1), gains.argmax(-1))[:, None]
    cluster = gather_components(finalists, best)
    return problem.project(problem.append_clusters(parameters, cluster)), gather_components(gains, best)[:, 0]


def find_insertions(
    problem: MixtureProblem, parameters: Parameters, min_gain: float, context: SearchContext
) -> tuple[Parameters, np.ndarray, np.ndarray]:
    """(B, M) components to insert, their estimated gains in nats, and the weights of the rows that they lie on.

    Candidates are screened on a subsample, or by a grid scan in few dimensions. All rows then rank the best of them,
    together with candidates on the rows of lowest likelihood. Only a large cluster can gain more than a high
    `min_gain`, in nats per row, and fewer candidates will hit that.
    """
    config, rng, data, (batch_size, component_count, dims) = (
        context.config,
        context.rng,
        problem.data,
        parameters.means.shape,
    )
    assignment, weights = assign_rows(data, parameters), get_row_weights(data.block, batch_size)
    max_count = config.max_insertion_count
    needed_count = np.clip(
        _HIT_COUNT * math.log(10) * dims / max(min_gain, np.finfo(float).eps), max_count / 8, max_count
    )
    count = max(8, min(int(needed_count), data.row_count // 8, 32 * max_count // dims))

    build = functools.partial(build_candidates, problem, parameters, assignment, rng=rng)

    sample_size = max(3 * count, 48 * component_count, max_count // 2)
    if needed_count == max_count and can_scan(data):
        index, ratios = find_overdense_cells(data, parameters, assignment, rng)
        shortlist = build(index, variance_ratios=ratios)
    elif data.row_count <= MAX_UNSAMPLED_RATIO * sample_size:
        shortlist = build(draw_stratified_indices(data.block, data.total_weight, count, rng))
    else:
        index = draw_stratified_indices(data.block, data.total_weight, sample_size, rng)
        candidates = build(index[:, :: sample_size // count])
        row_weights = np.maximum(candidates.row_weights, data.total_weight[:, None] / sample_size)
        sample = data.replace_rows(take_equal_weight_rows(data.block, data.total_weight, index))
        gains, _ = estimate_gains(sample, parameters, candidates._replace(row_weights=row_weights), config)
        shortlist = gather_components(candidates, (-gains).argsort()[:, : np.clip(count // 32, 4, 16)])

    unlikely_rows = _find_unlikely_rows(np.where(weights > 0, assignment.log_prob, np.inf), max_count // 2)
    finalists = concatenate_components(shortlist, build(unlikely_rows))
    gains, new_weights = estimate_gains(data, parameters, finalists, config)
    return Parameters(new_weights, finalists.means, finalists.variances), gains, finalists.row_weights


def _find_unlikely_rows(log_prob: np.ndarray, max_rank: int) -> np.ndarray:
    """The rows of rank 1, 2, 4 and so on from the lowest `log_prob`. Several in one small cluster would share it."""
    count = min(max_rank, log_prob.shape[1])
    index = log_prob.argpartition(count - 1)[:, :count]
    return gather_components(
        index, gather_components(log_prob, index).argsort()[:, 2 ** np.arange(count.bit_length()) - 1]
    )
