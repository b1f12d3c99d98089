"""The one pipeline, for the plain model, variational Bayes and programs: initialise, search, optimise and diagnose."""

import functools
from typing import Any

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import concatenate_components
from pyroem.diagnostics.messages import format_fits
from pyroem.fitting.config import FitConfig
from pyroem.fitting.progress import ProgressMonitor
from pyroem.fitting.starts import find_starts, resolve_saturation
from pyroem.optimizers import Solution, loop
from pyroem.optimizers.solution import FAILED, MAX_ITER, replace_solutions, resize_history, select_best_solution
from pyroem.problems import MixtureProblem, Problem, ProgramProblem
from pyroem.search import SearchContext
from pyroem.search.moves.reinitialization import reinitialize_collapsed
from pyroem.utils import batches, checks
from pyroem.utils.arrays import disable_autograd_and_autocast


def solve[T: Problem[Any, Any]](
    problem: T, config: FitConfig, rngs: list[np.random.Generator], monitor: ProgressMonitor | None = None
) -> tuple[T, Solution[Any, Any]]:
    """The best of one restart for each of `rngs`, and the problem that it solves.

    That problem has a background if any fit has one, and for variational Bayes the components that were kept.
    """
    contexts = [SearchContext(config.search, rng) for rng in rngs]
    with disable_autograd_and_autocast(problem.data.source.device):
        config = resolve_saturation(problem, config, contexts[0])
        solved, (first, *others) = find_starts(problem, config, contexts, monitor, solve)
        if monitor is not None:
            monitor.problem = solved
        solution = optimize(first.problem, first.starts, config, contexts, monitor)
        for branch in others:  # in a batch, the data sets that get a background
            replacement = optimize(branch.problem, branch.starts, config, contexts)
            solution = replace_solutions(pad_with_background(solved, solution), branch.dataset_index, replacement)
    return solved, problem.data.run_on_rank_zero(lambda: solution)


def optimize(
    problem: Problem[Any, Any],
    starts: list[Any],
    config: FitConfig,
    contexts: list[SearchContext],
    observer: loop.StepObserver | None = None,
) -> Solution[Any, Any]:
    """Run the optimiser from each start, re-initialise what collapses, and keep the highest score."""
    if problem.is_batchable and len(starts) > 1:
        index = np.arange(len(starts) * problem.data.batch_size)
        batch = problem.select_mixtures(index % problem.data.batch_size)
        joined = loop.solve(config.optimizer, batch, batches.concatenate(starts), observer)
        solutions = [batches.take(joined, part) for part in np.split(index, len(starts))]
    else:
        solutions = [loop.solve(config.optimizer, problem, start, observer) for start in starts]
    if config.reinitializes and type(problem) is MixtureProblem:
        pairs = zip(solutions, contexts, strict=True)
        solutions = [
            reinitialize_collapsed(problem, solution, config.optimizer, context, observer, config.is_warm)
            for solution, context in pairs
        ]
    best = functools.reduce(select_best_solution, solutions)
    if config.is_hard:  # a fit reports the likelihood of its mixture, whatever the optimiser's objective
        log_likelihood = problem.data.compute_log_likelihood(best.parameters)
        entropy = np.maximum(log_likelihood - best.statistics.log_likelihood, 0)
        best = best._replace(statistics=best.statistics._replace(log_likelihood=log_likelihood, entropy=entropy))
    return resize_history(best, best.step_counts.max())


def emit_warnings(problem: Problem[Any, Any], solution: Solution[Any, Any], config: FitConfig) -> None:
    """Warn of collapsed components, of fits that failed, and of those that reached `max_iter`."""
    warn_if_collapsed(problem, solution, config.is_warm)
    optimizer, attribute = config.optimizer, "values" if isinstance(problem, ProgramProblem) else "mixture"
    if (has_failed := solution.status == FAILED).any():
        checks.warn(
            f"{format_fits(problem.data, has_failed)} failed: the optimiser found no step that raises the objective. "
            "The result is the last good step.",
            checks.ConvergenceWarning,
        )
    if optimizer.tol != 0 and (is_unfinished := solution.status == MAX_ITER).any():
        checks.warn(
            f"{format_fits(problem.data, is_unfinished)} did not converge to "
            f"tol={problem.get_tolerance(optimizer.tol):.2g} in max_iter={optimizer.max_iter} steps. "
            f"Raise max_iter, or go on with start=fit.{attribute}.",
            checks.ConvergenceWarning,
        )


def warn_if_collapsed[P, S](problem: Problem[P, S], solution: Solution[P, S], is_warm: bool = False) -> None:
    if solution.diagnosis.is_collapsed.any():
        message = problem.format_collapse(solution.parameters, solution.statistics, solution.diagnosis, is_warm)
        checks.warn(message, checks.CollapseWarning)


def pad_with_background(problem: MixtureProblem, plain: Solution) -> Solution:
    """Plain fits as those of a problem with a background, which has weight 0 in each."""

    def pad(field: np.ndarray) -> np.ndarray:
        return field if field.ndim == 1 else np.concatenate([field, np.zeros_like(field[:, :1])], 1)

    floor = problem.constraints.variance_floor[:, -1:]
    parameters = concatenate_components(plain.parameters, Parameters(0 * floor, problem.background_mean, floor))
    statistics, diagnosis = (batches.map_leaves(pad, tree) for tree in (plain.statistics, plain.diagnosis))
    return plain._replace(parameters=parameters, statistics=statistics, diagnosis=diagnosis)
