"""The first two stages of the pipeline, initialising and searching, for each form of problem."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pyroem.core import Parameters
from pyroem.distributions import SphericalMixture
from pyroem.fitting.config import FitConfig
from pyroem.fitting.program_starts import find_program_starts
from pyroem.fitting.progress import ProgressMonitor
from pyroem.optimizers import EM, Solution, loop, sparse
from pyroem.problems import MixtureProblem, Problem, ProgramProblem, State, VariationalProblem
from pyroem.search import SearchContext
from pyroem.search.background import plan_from_mixture, plan_starts
from pyroem.search.codebook import find_codebook, is_codebook
from pyroem.search.moves.reinitialization import reinitialize_collapsed
from pyroem.search.saturation import find_saturated_start
from pyroem.search.sparse import leave_if_separated
from pyroem.search.starts import INITIALIZERS
from pyroem.search.variational import find_variational_start

type Solver = Callable[[MixtureProblem, FitConfig, list[np.random.Generator]], tuple[MixtureProblem, Solution]]


class Branch(NamedTuple):
    """The data sets that share a model, and their start for each restart."""

    problem: Problem[Any, Any]
    starts: list[Any]
    dataset_index: np.ndarray = np.zeros(0, int)  # of a branch other than the first, whose fits it replaces


def resolve_saturation(problem: Problem[Any, Any], config: FitConfig, context: SearchContext) -> FitConfig:
    """With a warm start in place of the search, if the data have a distinct row for each component and no more."""
    if type(problem) is not MixtureProblem or not config.is_searched or config.background is True:
        return config
    start = problem.data.run_on_rank_zero(lambda: find_saturated_start(problem, context))
    return config if start is None else replace(config, start=problem.build_mixture(start))


def find_starts(
    problem: Problem[Any, Any],
    config: FitConfig,
    contexts: list[SearchContext],
    monitor: ProgressMonitor | None,
    solve: Solver,
) -> tuple[Any, list[Branch]]:
    """The problem to solve and its branches. There are two only if some data sets of a batch get a background."""
    if isinstance(problem, ProgramProblem):
        return problem, [Branch(problem, find_program_starts(problem, config, contexts, solve))]
    assert isinstance(problem, MixtureProblem)
    start = config.start
    assert not isinstance(start, Mapping)
    if isinstance(problem, VariationalProblem):
        prior, kept = problem.data.run_on_rank_zero(functools.partial(find_variational_start, problem, start, contexts))
        pruned = problem.with_prior(problem.model.prior or prior).resize_for(kept)
        return pruned, [Branch(pruned, [kept])]

    is_kmeans = config.is_hard and config.background is False and is_codebook(problem)
    if is_kmeans and (config.is_searched or start == "tree"):
        find_start = functools.partial(find_codebook, problem, is_searched=config.is_searched)
        return problem, [Branch(problem, problem.data.run_on_rank_zero(lambda: [*map(find_start, contexts)]))]
    if config.is_searched:
        problem = leave_if_separated(problem, contexts[0])
    observed = replace(problem, on_progress=monitor.report_search) if monitor else problem
    if isinstance(start, SphericalMixture):
        plan = problem.data.run_on_rank_zero(lambda: plan_from_mixture(problem, config.background, start, contexts[0]))
    else:
        # Another optimiser starts from k-means++, since the search would do its work by EM.
        default = "search" if isinstance(config.optimizer, EM) or config.is_hard else "kmeans++"
        initializers = INITIALIZERS.get(start, INITIALIZERS[default]), INITIALIZERS.get(start, INITIALIZERS["search"])
        plan = problem.data.run_on_rank_zero(lambda: plan_starts(observed, config.background, initializers, contexts))

    def build_branch(branch_problem: MixtureProblem, starts: list[Parameters]) -> Branch:
        if config.is_searched and branch_problem.is_sparse:
            starts = [_run_coarse_fit(branch_problem, *pair, config) for pair in zip(starts, contexts, strict=True)]
        return Branch(replace(branch_problem, on_progress=None), starts, plan.background_index)

    branches = [build_branch(observed, plan.plain_starts)] if plan.plain_starts else []
    if plan.anchor is not None:
        subset = observed.with_background(plan.anchor).extract_datasets(plan.background_index)
        branches.append(build_branch(subset, plan.background_starts))
    return problem.with_background(plan.anchor), branches


def _run_coarse_fit(
    problem: MixtureProblem, start: Parameters, context: SearchContext, config: FitConfig
) -> Parameters:
    """In the sparse regime, overlapping components converge slowly and collapse late.

    So they are re-initialised after a coarse fit, unless the optimiser's own tolerance is as coarse.
    """
    tolerance = context.config.coarse_tolerance_factor * problem.get_tolerance(None)
    if not 0 < problem.get_tolerance(config.optimizer.tol) < tolerance:
        return start
    if not sparse.is_overlapping(problem, problem.evaluate(start)):
        return start

    def report_step(_: int, get_state: Callable[[], State]) -> None:
        problem.report_progress(*get_state()[:2])

    optimizer = EM(config.optimizer.max_iter, tolerance)
    solution = loop.solve(optimizer, problem, start, report_step)
    return reinitialize_collapsed(problem, solution, optimizer, context, report_step).parameters
