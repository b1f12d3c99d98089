"""EM for a batch of programs, whose M-step is one damped Newton step on Q (Lange's EM gradient algorithm).

Q's Hessian is reused while the position stays near. As in `acceleration`, L-BFGS is initialised with it and estimates
the missing information. The E-step at the new position also gives Q's gradient there, so a step is one run.
"""

from typing import NamedTuple

import numpy as np

from pyroem.optimizers import rounding
from pyroem.problems import Position, ProgramProblem, State
from pyroem.problems.program import ProgramState
from pyroem.problems.program_objective import (
    BOUNDARY_COORDINATE,
    MAX_LOG_STEP,
    PROBE_COUNT,
    estimate_curvature,
    floor_curvature,
    measure_change,
)
from pyroem.utils import batches
from pyroem.utils.arrays import matmul, vecdot, zero_nonfinite

# Tuned for the fewest runs on the programs of benchmarks/programs.py.
_HISTORY_SIZE = 12
_MAX_HESSIAN_COST = 2**20  # elements in all the products of a dense Hessian, up to which it beats its diagonal
_MAX_DENSE_SIZE = 128  # coordinates
_MAX_STALE_DISTANCE = 1.0  # from where the Hessian was computed, as `measure_change` defines it
_MIN_HESSIAN_AGE = 4  # steps, so that a batch computes its Hessians together
_MIN_DIAGONAL_AGE = 8  # steps; a diagonal is used where a run is costly, and takes about as many runs
_MIN_LOGIT_GAIN = 1e-7  # nats
_MAX_STEP_SCALE = 8
_DIAGONAL_SCALE_RANGE = 0.5, 8
_MIN_DAMPING_AFTER_REJECTION = 0.01


class Information(NamedTuple):
    """Q's negative Hessian at `origin`, made positive definite: S·U·diag(eigenvalues)·Uᵀ·S with S = √`diagonal`."""

    origin: np.ndarray  # (B, P)
    diagonal: np.ndarray  # (B, P)
    eigenvalues: np.ndarray  # (B, P)
    eigenvectors: np.ndarray | None  # (B, P, P), or None for the identity

    def solve(self, vectors: np.ndarray, damping: np.ndarray) -> np.ndarray:
        """Divide `vectors` (B, P) by the matrix, with `damping` (B,) added to its eigenvalues."""
        scale, eigenvalues = self.diagonal**-0.5, self.eigenvalues + damping[:, None]
        if self.eigenvectors is None:
            return vectors * scale**2 / eigenvalues
        projections = matmul((vectors * scale)[:, None], self.eigenvectors) / eigenvalues[:, None]
        return matmul(projections, self.eigenvectors.mT)[:, 0] * scale


class Memory(NamedTuple):
    """The `State.memory` of this optimiser."""

    information: Information
    steps: np.ndarray  # (B, m, P) the newest last, scaled so that s·y = 1; unused entries are 0
    gradient_changes: np.ndarray  # (B, m, P) the decreases y
    damping: np.ndarray  # (B,)
    step_scale: np.ndarray  # (B,)
    age: np.ndarray  # (B,) steps since the batch last computed Hessians


def take_step(problem: ProgramProblem, state: ProgramState, tolerance: float) -> ProgramState:
    """Take one step for each copy, unless it would lower the objective. `tolerance` is in nats per row.

    The objective is NaN for a copy that no step improves although its gradient promises more than `tolerance`.
    """
    assert state.statistics is not None
    coordinates, gradient, total_weight = (
        state.parameters.coordinates,
        state.statistics.gradient,
        problem.data.total_weight,
    )
    memory = _refresh_information(problem, state)
    direction = _compute_direction(memory, gradient)
    # A logit that has diverged would limit the length of every step, and could not return if it later should.
    has_diverged = (
        problem.bound.is_bounded & (abs(gradient) < _MIN_LOGIT_GAIN) & (abs(coordinates) > BOUNDARY_COORDINATE)
    )
    direction = np.where(has_diverged & (direction * coordinates > 0), 0, direction)
    expected_gain = vecdot(direction, gradient) / 2
    max_log_change = abs(direction * problem.bound.is_bounded).max(-1)
    step = direction * np.minimum(memory.step_scale, 2 * MAX_LOG_STEP / max_log_change)[:, None]
    linear_gain = vecdot(step, gradient)

    is_stalled = ~(linear_gain > problem.data.eps / 8 * total_weight)  # no run could resolve a smaller gain
    old = new = State(state.parameters, state.objective, state.statistics)
    if len(index := np.flatnonzero(~is_stalled)):
        new = batches.put(old, index, problem.select_mixtures(index).evaluate(Position((coordinates + step)[index])))
    assert new.statistics is not None
    gain = new.objective - old.objective
    memory = _update_memory(memory, step, gradient - new.statistics.gradient, gain / linear_gain)
    new = batches.where(gain > 0, new, old)

    diagonal_gain = vecdot(gradient, gradient / memory.information.diagonal) / 2 / total_weight
    has_failed = is_stalled & (diagonal_gain > max(rounding.compute_error_bound(problem.data), tolerance))
    objective = np.where(has_failed, np.nan, new.objective)
    return State(new.parameters, objective, new.statistics, np.where(is_stalled, 0, expected_gain), memory)


@np.errstate(all="ignore")
def ascend(problem: ProgramProblem, start: Position, max_step_count: int, min_gain: float) -> ProgramState:
    """Step each copy until two steps in a row gain, and expect to gain, less than `min_gain` nats.

    Unlike the loop, it keeps no history and makes no diagnosis. `expected_gain` is 0 for the copies that converged.
    """
    state = problem.evaluate(start)
    result = state._replace(expected_gain=np.full(len(state.objective), np.inf))
    active, was_small = np.arange(len(state.objective)), np.zeros(len(state.objective), bool)
    for _ in range(max_step_count):
        previous, state = state, take_step(problem.select_mixtures(active), state, np.inf)
        assert state.expected_gain is not None
        is_small = ~(np.fmax(state.objective - previous.objective, state.expected_gain) >= min_gain)
        is_done = is_small & was_small
        result = batches.put(result, active, state._replace(expected_gain=np.where(is_done, 0, np.inf)))
        if is_done.all():
            break
        active, state, was_small = active[~is_done], batches.take(state, ~is_done), is_small[~is_done]
    return result


def maximize_q(
    problem: ProgramProblem, state: ProgramState, tolerance: float, max_step_count: int = 20
) -> ProgramState:
    """One step of EM without acceleration: a whole M-step, and the E-step at its result."""
    responsibilities = problem.compute_responsibilities(state.parameters)
    q = problem.with_responsibilities(problem.compute_density(state.parameters), responsibilities)
    min_gain = tolerance * problem.data.total_weight.min()
    return problem.evaluate(ascend(q, state.parameters, max_step_count, min_gain).parameters)


def _refresh_information(problem: ProgramProblem, state: ProgramState) -> Memory:
    """Return the state's memory, with a new Hessian for each copy that has moved far from its own."""
    memory, coordinates = state.memory, state.parameters.coordinates
    if memory is None:
        batch_size, size = coordinates.shape
        is_cheap = size <= _MAX_DENSE_SIZE and coordinates.size * problem.element_count <= _MAX_HESSIAN_COST
        is_dense = is_cheap or size <= 3 * PROBE_COUNT * len(problem.bound.sizes)
        history = np.zeros((batch_size, _HISTORY_SIZE, size))
        information = _compute_information(problem, state.parameters, is_dense)
        return Memory(information, history, history, np.zeros(batch_size), np.ones(batch_size), np.zeros(batch_size))
    information = memory.information
    is_dense = information.eigenvectors is not None
    is_exact = is_dense and bool(problem.expectations)  # Q has no missing information for the history to estimate
    distance = measure_change(problem, coordinates - information.origin, information.diagonal)
    is_due = is_exact or memory.age.max() >= (_MIN_HESSIAN_AGE if is_dense else _MIN_DIAGONAL_AGE)
    was_rejected_twice = memory.step_scale < 1 / 8
    if not len(
        index := np.flatnonzero(np.where(was_rejected_twice, distance > 0, is_due & (distance > _MAX_STALE_DISTANCE)))
    ):
        return memory
    refreshed = _compute_information(problem.select_mixtures(index), Position(coordinates[index]), is_dense)
    memory = memory._replace(information=batches.put(information, index, refreshed), age=0 * memory.age)
    if not is_exact:
        return memory
    steps, gradient_changes = (
        batches.put(pairs, index, np.zeros(1)) for pairs in (memory.steps, memory.gradient_changes)
    )
    return memory._replace(steps=steps, gradient_changes=gradient_changes)


def _compute_information(problem: ProgramProblem, position: Position, is_dense: bool) -> Information:
    coordinates = position.coordinates
    if not is_dense:
        return Information(coordinates, estimate_curvature(problem, position), np.ones_like(coordinates), None)
    gradient, hessian = problem.multiply_hessian(position, np.eye(coordinates.shape[1]))
    curvature = abs(zero_nonfinite(hessian.diagonal(0, 1, 2)))
    diagonal = floor_curvature(problem, position, gradient, curvature)
    matrix = (diagonal - curvature)[:, None] * np.eye(coordinates.shape[1]) - hessian
    eigenvalues, eigenvectors = np.linalg.eigh(
        zero_nonfinite(matrix / np.sqrt(diagonal[:, None] * diagonal[..., None]))
    )
    # A negative eigenvalue would lead to a saddle, and one near 0, as a softmax has, would amplify rounding errors.
    return Information(coordinates, diagonal, np.maximum(abs(eigenvalues), problem.data.eps**0.6), eigenvectors)


def _compute_direction(memory: Memory, gradient: np.ndarray) -> np.ndarray:
    """L-BFGS's two-loop recursion."""
    is_used = memory.steps.any((0, 2))
    pairs = list(
        zip(memory.steps.swapaxes(0, 1)[is_used], memory.gradient_changes.swapaxes(0, 1)[is_used], strict=True)
    )
    coefficients = []
    for step, gradient_change in reversed(pairs):
        coefficients.append(vecdot(step, gradient)[:, None])
        gradient = gradient - coefficients[-1] * gradient_change
    direction = memory.information.solve(gradient, memory.damping)
    if pairs and memory.information.eigenvectors is None:  # the newest pair corrects the scale of a diagonal
        curvature = vecdot(pairs[-1][1], memory.information.solve(pairs[-1][1], memory.damping))
        direction = direction * np.where(curvature > 0, 1 / curvature, 1).clip(*_DIAGONAL_SCALE_RANGE)[:, None]
    for step, gradient_change in pairs:
        direction = direction + (coefficients.pop() - vecdot(gradient_change, direction)[:, None]) * step
    return zero_nonfinite(direction)


def _update_memory(memory: Memory, step: np.ndarray, gradient_change: np.ndarray, gain_ratio: np.ndarray) -> Memory:
    """`gain_ratio` (B,) is the step's gain over its linear prediction, which is 1/2 for an exact Newton step."""
    is_accepted, curvature = gain_ratio > 0, vecdot(step, gradient_change)
    normalizer = zero_nonfinite(is_accepted / np.sqrt(curvature))[:, None]
    # After a second rejection in a row, the history is the likeliest cause.
    is_kept = (is_accepted | (memory.step_scale >= 1))[:, None, None]
    steps, gradient_changes = (
        is_kept * np.concatenate([old[:, 1:], zero_nonfinite(new * normalizer)[:, None]], 1)
        for old, new in ((memory.steps, step), (memory.gradient_changes, gradient_change))
    )
    # Without positive curvature, as near a saddle, only a longer step gains more.
    max_scale = np.where(curvature > 0, 1, _MAX_STEP_SCALE)
    increased_scale = np.minimum(2 * memory.step_scale, max_scale)
    step_scale = np.where(is_accepted, increased_scale, np.minimum(memory.step_scale, 1) / 4)
    damping = np.where(is_accepted, memory.damping / 10, np.clip(10 * memory.damping, _MIN_DAMPING_AFTER_REJECTION, 1))
    return Memory(memory.information, steps, gradient_changes, damping, step_scale, memory.age + 1)
