"""The smaller and simpler problems that starts are found on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from pyroem.core import Parameters
from pyroem.core.components import gather_components, make_batch_index
from pyroem.data.sampling import (
    MAX_UNSAMPLED_RATIO,
    add_low_likelihood_rows,
    draw_subsample,
    gather_rows,
    get_row_weights,
)
from pyroem.diagnostics.distinct_rows import SIGNIFICANT_ROW_COUNT
from pyroem.kernels import PAIR_COST, choose_kernel
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.utils.arrays import search_cumulative_weights, to_numpy, to_torch


def draw_sample(problem: MixtureProblem, context: SearchContext, scale: float = 1.0) -> MixtureProblem:
    """The problem on rows in memory: `scale` times the configured number, or all if there are not many more."""
    config, rng, data, component_count = context.config, context.rng, problem.data, problem.model.components
    affordable = config.max_sample_size / (data.dims * len(data.summary.total_weight))
    size = scale * min(max(config.sample_row_count, config.sample_rows_per_component * component_count), affordable)
    # Whatever memory it takes, each component needs some rows.
    return problem.with_data(draw_subsample(data, max(int(size), 16 * max(component_count, 32)), rng))


def draw_sample_with_rare_rows(
    problem: MixtureProblem, context: SearchContext, fit_pilot: Callable[[MixtureProblem], Parameters], scale: float = 1
) -> tuple[MixtureProblem, Parameters | None]:
    """The problem on all its rows in memory, or on a subsample with the rows of lowest likelihood under a pilot fit.

    It also returns that pilot, which `fit_pilot` makes from the subsample, or None if all the rows are used.
    """
    data = problem.data
    cost = data.row_count * data.batch_size * (problem.model.components + PAIR_COST) * (data.dims + PAIR_COST)
    if cost <= context.config.max_unsampled_cost:
        return problem.with_data(draw_subsample(data, data.row_count, context.rng)), None
    sample = draw_sample(problem, context, scale)
    if (row_count := sample.data.row_count) == data.row_count:
        return sample, None
    weights = (pilot := fit_pilot(remove_constraints(sample.with_background(None)))).weights
    # A component on a few sampled rows would hide the rare cluster that they stand for.
    min_weight = np.minimum(SIGNIFICANT_ROW_COUNT / row_count, np.median(weights, -1, keepdims=True) / 2)
    common_clusters = pilot._replace(weights=weights * (weights >= min_weight))
    return problem.with_data(add_low_likelihood_rows(data, sample.data, common_clusters, row_count // 4)), pilot


def make_importance_sampler(
    problem: MixtureProblem, parameters: Parameters, rng: np.random.Generator
) -> Callable[[int], MixtureProblem]:
    """A function from a row count to a weighted subsample of the rows in memory, for comparing similar mixtures.

    Half of the draws are shared equally among the components of `parameters`, so that light ones keep their rows. The
    others favour the tails, with probability 1/√q for a row at quantile q of the likelihood. The draws are stratified
    along the first column, which in one dimension loses little.
    """
    data = problem.data
    weights = get_row_weights(data.block, data.batch_size)
    log_prob, responsibilities = map(to_numpy, data.score_rows(data.block, parameters, "log_prob", "responsibilities"))
    by_likelihood, quantiles = make_batch_index(log_prob.argsort()), np.empty_like(weights)
    quantiles[by_likelihood] = weights[by_likelihood].cumsum(-1) / data.total_weight[:, None]
    row_share = 1 / data.row_count
    rates = 0.5 / np.sqrt(quantiles + row_share)
    rates += (
        np.einsum("bnk,bk->bn", responsibilities, 1 / (parameters.weights + row_share)) / responsibilities.shape[-1]
    )
    order = np.broadcast_to(to_numpy(data.block.values[..., 0]).argsort(), weights.shape)
    masses = gather_components(weights * rates, order)

    def draw(row_count: int) -> MixtureProblem:
        if data.row_count <= MAX_UNSAMPLED_RATIO * row_count:
            return problem
        positions = (np.arange(row_count) + rng.random(row_count)) / row_count * masses.sum(-1, keepdims=True)
        index = gather_components(order, search_cumulative_weights(masses, positions))
        inverse_rates = 1 / gather_components(rates, index)
        new_weights = inverse_rates * (data.total_weight / inverse_rates.sum(-1))[:, None]
        rows = gather_rows(data.block._replace(weights=None), index)
        return problem.with_data(data.replace_rows(rows._replace(weights=to_torch(new_weights).to(rows.values))))

    return draw


def move_to_host(problem: MixtureProblem) -> MixtureProblem:
    """For a problem on rows in memory. The tree and the sparse kernel are compiled for the CPU."""
    if (data := problem.data).source.device.type == "cpu":
        return problem
    return choose_new_kernel(problem.with_data(data.replace_rows(data.block.map(Tensor.cpu))))


def choose_new_kernel(problem: MixtureProblem, allows_sparse: bool = True) -> MixtureProblem:
    """With the kernel that suits the problem's own rows. A subsample otherwise keeps that of its data."""
    data = problem.data
    kernel = choose_kernel(
        data.source.device, data.row_count, data.dims, problem.model.components, repeated=allows_sparse
    )
    return replace(problem, data=replace(data, kernel=kernel), allows_sparse=allows_sparse)


def remove_constraints(problem: MixtureProblem) -> MixtureProblem:
    """A problem on rows in memory, without labels, fixed values or a subclass's overrides."""
    data = problem.data.replace_rows(problem.data.block._replace(labels=None))
    return problem.with_component_count(problem.model.components).with_data(data)


def remove_overrides(problem: MixtureProblem) -> MixtureProblem:
    """With the model's fixed values and without a subclass's overrides, so that the M-step has a closed form."""
    return problem.with_model(problem.model.resized(problem.model.components).fixing(problem.model.fixed))
