"""The one loop. An optimiser proposes; history, stopping, rollback and status are decided here."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyroem.optimizers import rounding
from pyroem.optimizers.protocol import Optimizer
from pyroem.optimizers.solution import CONVERGED, FAILED, MAX_ITER, Solution, replace_solutions, resize_history
from pyroem.problems import MixtureProblem, Problem, State
from pyroem.utils import batches

# On slow fits, these left no more than `tol` to gain.
_WINDOW_COUNT = 8  # the run so far is this many of the windows over which gains are compared
_NEGLIGIBLE_GAIN = 1e-3  # of the tolerance: a window that gains less has converged, whatever the rate

type StepObserver = Callable[[int, Callable[[], State[Any, Any]]], None]
"""Called with the index of each step, 0 for the start, and a getter of the state of all the mixtures."""


def solve[P, S](
    optimizer: Optimizer, problem: Problem[P, S], start: P, observer: StepObserver | None = None
) -> Solution[P, S]:
    """`run_optimizer`, and then one more step for the fits that stalled because their means were rounded."""
    solution = run_optimizer(optimizer, problem, start, observer)
    return _resume_stalled(optimizer, problem, solution) if isinstance(problem, MixtureProblem) else solution  # type: ignore[arg-type, return-value]


@np.errstate(all="ignore")
def run_optimizer[P, S](
    optimizer: Optimizer, problem: Problem[P, S], start: P, observer: StepObserver | None = None
) -> Solution[P, S]:
    """Step every mixture until it converges, fails or reaches `max_iter`. Those that stop leave the batch."""
    data, state, active_problem = problem.data, optimizer.init(problem, start), problem
    history = state.objective[None].repeat(2, 0)  # a row for each step, doubled whenever it is full
    max_drop = rounding.compute_error_bound(data) * data.total_weight + 8 * data.eps * abs(state.objective)
    noise = rounding.estimate_noise(data) * data.total_weight
    tolerance = np.maximum(problem.get_tolerance(optimizer.tol) * data.total_weight, noise)
    step_counts, status = np.full(data.batch_size, optimizer.max_iter), np.full(data.batch_size, MAX_ITER)
    is_monotone = not getattr(optimizer, "may_dip", False)
    active: Any = slice(None)
    stopped: list[tuple[np.ndarray, State[P, S]]] = []

    def get_batch_state() -> State[P, S]:
        if not stopped:
            return _drop_memory(state)
        indices, states = zip(*stopped, (active, _drop_memory(state)), strict=True)
        return batches.take(batches.concatenate(states), np.concatenate(indices).argsort())

    if observer:
        observer(0, get_batch_state)
    for step in range(1, optimizer.max_iter + 1):
        previous, state = state, optimizer.step(active_problem, state)
        if step == len(history):
            history = np.concatenate([history, np.empty_like(history)])
        history[step], before = history[step - 1], history[step - 1, active]
        history[step, active] = state.objective

        has_dropped = (state.objective < before - max_drop[active]) & is_monotone
        is_done = has_failed = ~np.isfinite(state.objective) | has_dropped
        if optimizer.tol != 0:
            is_done = has_failed | _has_converged(history[: step + 1], active, state, tolerance[active], noise[active])
        if done_count := np.count_nonzero(is_done):
            # Rounding may lower a step on the way, but no fit ends on one that it lowered beyond the last digits.
            is_undone = has_failed | (is_done & (state.objective < before - 3 * data.eps * abs(before)))
            if is_undone.any():
                restored = batches.where(is_undone, _drop_memory(previous), _drop_memory(state))
                state = restored._replace(expected_gain=state.expected_gain, memory=state.memory)
                history[step, active] = state.objective
        if observer:
            observer(step, get_batch_state)
        if done_count:
            index = np.arange(data.batch_size)[active]
            step_counts[index[is_done]], status[index[is_done]] = step, np.where(has_failed[is_done], FAILED, CONVERGED)
            if is_done.all():
                break
            stopped.append((index[is_done], batches.take(_drop_memory(state), is_done)))
            active, state = index[~is_done], batches.take(state, np.flatnonzero(~is_done))
            active_problem = problem.select_mixtures(active)
    return build_solution(problem, get_batch_state(), history[: step_counts.max() + 1].T, step_counts, status)


def _has_converged(
    history: np.ndarray, active: Any, state: State[Any, Any], tolerance: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Whether the remaining gain, estimated from the rate at which gains shrink, is within `tolerance`.

    The window grows with the run, so a fit that has been slow must gain little for longer.
    """
    window = 1 + len(history) // _WINDOW_COUNT
    recent_gain = history[-1, active] - history[-1 - window, active]
    is_small = recent_gain <= tolerance
    if not np.count_nonzero(is_small):
        return is_small
    if state.expected_gain is not None:
        is_small &= state.expected_gain <= tolerance
    if (is_negligible := recent_gain <= _NEGLIGIBLE_GAIN * tolerance).all():
        return is_small

    def get_gains(end: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        first, middle, last = (history[max(end - back * length, 0), active] for back in (2, 1, 0))
        return middle - first, last - middle

    def is_remainder_small(end: int) -> np.ndarray:
        # With ρ = later/earlier, the remaining geometric series sums to later·ρ/(1 − ρ).
        earlier, later = get_gains(end, window)
        return (later <= tolerance) & (later * later <= tolerance * (earlier - later))

    # A gain that grows, however small, is a step away from a saddle.
    earlier, later = get_gains(end := len(history) - 1, 1)
    is_shrinking = later <= np.maximum(earlier, noise)
    # It must hold at two consecutive steps, because when a fast mode dies out, one ratio hides a slow mode.
    return is_small & (is_negligible | (is_shrinking & is_remainder_small(end) & is_remainder_small(end - 1)))


def _drop_memory[P, S](state: State[P, S]) -> State[P, S]:
    return State(state.parameters, state.objective, state.statistics)


@np.errstate(all="ignore")
def build_solution[P, S](
    problem: Problem[P, S], state: State[P, S], history: np.ndarray, step_counts: np.ndarray, status: np.ndarray
) -> Solution[P, S]:
    statistics = state.statistics or problem.evaluate(state.parameters).statistics
    assert statistics is not None
    diagnosis = problem.diagnose(state.parameters, statistics)
    score = problem.compute_score(history[:, -1], diagnosis)
    return Solution(state.parameters, statistics, diagnosis, score, history, step_counts, status)


def _resume_stalled(optimizer: Optimizer, problem: MixtureProblem, solution: Solution) -> Solution:
    if not len(index := rounding.find_stalled_fits(problem, solution)):
        return solution
    subset, stalled = problem.select_mixtures(index), batches.take(solution, index)
    unrounded = run_optimizer(optimizer, rounding.with_unrounded_means(subset), stalled.parameters)
    state = optimizer.init(subset, subset.constraints.project(unrounded.parameters))
    history = resize_history(stalled, stalled.step_counts.max() + 1).history
    history = np.where(np.arange(history.shape[1]) > stalled.step_counts[:, None], state.objective[:, None], history)
    resumed = build_solution(subset, state, history, stalled.step_counts + 1, stalled.status)
    has_gained = state.objective > stalled.history[:, -1]
    return replace_solutions(solution, index[has_gained], batches.take(resumed, has_gained))
