"""Refits of a program under random row weights, as one batch, with their components in the fit's order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyroem.initialization.matching import solve_assignments
from pyroem.optimizers import EM, Optimizer, loop, newton
from pyroem.optimizers.solution import CONVERGED
from pyroem.problems import Position, ProgramProblem
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy

_Q_STEP_COUNT = 100
_MAX_PERMUTATION_LOSS = 0.1  # nats; a larger loss shows that the program distinguishes its components


@torch.inference_mode(False)
@torch.no_grad()
@np.errstate(all="ignore")
def fit_replicates(
    problem: ProgramProblem, count: int, optimizer: Optimizer, draw_weights: Callable[[np.ndarray], np.ndarray]
) -> tuple[dict[str, Tensor], np.ndarray]:
    """Refit `count` replicates from the initial position. Returns their values by name, and whether each converged.

    Args:
        draw_weights: maps the row weights (count, N) to the replicates' own.
    """
    density = problem.compute_density(problem.initial_position)
    multipliers = {}
    for key, term in {term.row_key: term for term in density.terms}.items():  # terms share the draws of shared rows
        weights = np.max([to_numpy(each.row_weights).ravel() for each in density.terms if each.row_key == key], 0)
        ratios = np.nan_to_num(draw_weights(np.tile(weights, (count, 1))) / weights)
        multipliers[key] = torch.from_numpy(ratios).to(term.log_joint).view(count, *term.shape)
    row_multipliers = [[multipliers[term.row_key][index] for term in density.terms] for index in range(count)]
    replicates = replace(problem.with_copies(count), row_multipliers=row_multipliers)
    positions, objectives, is_converged = _optimize(replicates, replicates.initial_position, optimizer)

    # No site is known to hold the components, so they are permuted by maximising Q under permuted responsibilities.
    (reference,) = problem.compute_responsibilities(problem.initial_position)
    responsibilities = replicates.compute_responsibilities(positions)
    orders = [
        _match_components(expected, actual) for expected, *actual in zip(reference, *responsibilities, strict=True)
    ]
    if len(index := np.flatnonzero(np.any([(np.diff(order) < 0).any(-1) for order in orders], 0))):
        permuted = [[each[order[i]] for each, order in zip(responsibilities[i], orders, strict=True)] for i in index]
        switched = replicates.select_mixtures(index)
        min_gain = switched.get_tolerance(optimizer.tol) * problem.data.total_weight.item()
        q = newton.ascend(
            switched.with_responsibilities(density, permuted), switched.initial_position, _Q_STEP_COUNT, min_gain
        )
        new_positions, new_objectives, has_converged = _optimize(switched, q.parameters, optimizer)
        is_equivalent = has_converged & (new_objectives > objectives[index] - _MAX_PERMUTATION_LOSS)
        positions = batches.put(positions, index[is_equivalent], batches.take(new_positions, is_equivalent))
    return replicates.compute_values(positions), is_converged


def _optimize(
    problem: ProgramProblem, start: Position, optimizer: Optimizer
) -> tuple[Position, np.ndarray, np.ndarray]:
    """Return the positions, their objectives, and whether each converged."""
    if isinstance(optimizer, EM) and optimizer.accelerate:  # the loop's diagnosis would cost one run per replicate
        min_gain = problem.get_tolerance(optimizer.tol) * problem.data.total_weight.max()
        state = newton.ascend(problem, start, optimizer.max_iter, min_gain)
        return state.parameters, state.objective, (state.expected_gain == 0) & np.isfinite(state.objective)
    solution = loop.solve(optimizer, problem, start)
    return solution.parameters, solution.history[:, -1], solution.status == CONVERGED


def _match_components(reference: Tensor, responsibilities: list[Tensor]) -> np.ndarray:
    """Return (B, K) each replicate's component whose rows overlap most with each of `reference` (K, *rows)."""
    expected, actual = reference.flatten(1), torch.stack(responsibilities).flatten(2)
    # The Bhattacharyya coefficient of two components' distributions over the rows is greatest if they are equal.
    expected, actual = ((each / each.sum(-1, keepdim=True)).sqrt() for each in (expected, actual))
    return solve_assignments(-to_numpy(expected @ actual.mT))
