"""Quasi-Newton extrapolation of EM's steps, after Jamshidian and Jennrich (1997).

EM's step is the gradient divided by the complete-data information. L-BFGS, initialised with that matrix, estimates
the missing information, and adds the difference between Newton's step and EM's. The E-step's statistics give the
exact gradient, so an extrapolated step costs one pass, like a plain step.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from pyroem.core import Parameters
from pyroem.problems import MixtureProblem, State
from pyroem.problems.protocol import Iterate
from pyroem.utils import batches
from pyroem.utils.arrays import matmul, vecdot, zero_nonfinite

# Tuned, like the keyword defaults below, for the fewest passes on overlapping clusters and no more on separated ones.
_TRUST_RADIUS = 0.3  # the maximum extrapolation: in radii for a mean, and in nats for a weight or variance
_SLOW_STEP_FRACTION = 0.4  # a step is slow if EM covers less than this fraction of the distance to the optimum
_MIN_SLOW_STEP_COUNT = 3  # before the first extrapolation
_SLOW_STEP_COUNT_DECAY = 0.7  # applied at each step that is not slow
_MIN_STEP_SCALE = 0.25


class LBFGSHistory(NamedTuple):
    """The last m steps s and gradient decreases y, scaled so that s·y = 1."""

    latest: Iterate
    steps: np.ndarray  # (B, m, P) oldest first, each with its components along the later ones projected out
    gradient_changes: np.ndarray  # (B, m, P)


class Memory(NamedTuple):
    """The `State.memory` of accelerated EM."""

    gain: np.ndarray  # (B,) of the previous step
    slow_step_count: np.ndarray  # (B,) with exponential decay
    step_scale: np.ndarray  # (B,) the fraction of the extrapolation to apply; 0 for a plain step
    sparse_pass_count: np.ndarray  # (B,)
    velocity: np.ndarray | None = None  # (B, K, D) the previous change of the means, if it used momentum
    history: LBFGSHistory | None = None  # None until the first slow step

    @classmethod
    def from_batch_size(cls, batch_size: int) -> Self:
        """The memory before the first step."""
        return cls(np.full(batch_size, np.inf), np.zeros(batch_size), np.zeros(batch_size), np.zeros(batch_size, int))


def take_step(
    problem: MixtureProblem, state: State, proposal: Parameters, evaluate: Callable[[Parameters], State]
) -> State:
    """Extrapolate EM's `proposal` and evaluate it. An extrapolation that lowers the objective is rejected."""
    memory, history, expected_gain = state.memory, state.memory.history, None
    if history and memory.step_scale.any():
        proposal, expected_gain = _extrapolate_proposal(problem, proposal, history, memory.step_scale)
    new_state = evaluate(proposal)._replace(expected_gain=expected_gain)
    gain = new_state.objective - state.objective
    if not history:
        if not _is_gain_ratio_slow(memory, gain).any():
            return new_state._replace(memory=memory._replace(gain=gain))
        previous = problem.build_objective().build_iterate(state)
        empty = previous.position[:, None][:, :0]
        history = LBFGSHistory(previous, empty, empty)

    # A plain step is always accepted, so that the loop can report a decrease.
    is_accepted = (gain >= 0) | (memory.step_scale == 0)
    iterate = problem.build_objective().build_iterate(new_state)
    memory = _update_memory(memory, history, iterate, gain, is_accepted, problem.data.row_count)
    if not is_accepted.all():
        # The decrease measures the error of `expected_gain`, so it is added to delay convergence.
        old_state = state._replace(expected_gain=None if expected_gain is None else abs(expected_gain) - gain)
        new_state = batches.where(is_accepted, new_state, old_state)
    return new_state._replace(memory=memory)


def attach_memory(problem: MixtureProblem, state: State, memory: Memory) -> State:
    """Give `state` the `memory` of steps that ended at its parameters on a slightly different objective."""
    history = memory.history and memory.history._replace(latest=problem.build_objective().build_iterate(state))
    return state._replace(memory=memory._replace(history=history))


def _is_gain_ratio_slow(memory: Memory, gain: np.ndarray) -> np.ndarray:
    """(B,) whether the step was slow, estimated from the gains of two consecutive plain steps."""
    return gain > (1 - _SLOW_STEP_FRACTION) ** 2 * memory.gain


def _update_memory(
    memory: Memory, history: LBFGSHistory, iterate: Iterate, gain: np.ndarray, is_accepted: np.ndarray, row_count: int
) -> Memory:
    """Record the step to `iterate`. A rejected step adds its curvature pair too."""
    step = iterate.position - history.latest.position
    gradient_change = history.latest.gradient - iterate.gradient
    curvature = (step * gradient_change).sum(-1)
    complete_data_curvature = zero_nonfinite(step * step / iterate.inverse_information).sum(-1)
    is_slow = np.where(
        memory.slow_step_count > 0,
        curvature < _SLOW_STEP_FRACTION * complete_data_curvature,
        _is_gain_ratio_slow(memory, gain),
    )
    slow_step_count = np.where(is_slow, memory.slow_step_count + 1, memory.slow_step_count * _SLOW_STEP_COUNT_DECAY)

    # A rejection divides the scale by 4. After a rejection at the minimum scale, the next step is plain.
    increased_scale = (memory.step_scale * 2).clip(_MIN_STEP_SCALE, 1)
    decreased_scale = memory.step_scale * (memory.step_scale > _MIN_STEP_SCALE) / 4
    step_scale = np.where(is_accepted, increased_scale, decreased_scale) * (slow_step_count >= _MIN_SLOW_STEP_COUNT)

    # A pair whose curvature is not positive is multiplied by 0, which excludes it.
    normalizer = zero_nonfinite(np.sign(slow_step_count) / np.sqrt(curvature))[:, None]
    retained_count = _choose_history_size(step.shape[1], row_count) - 1
    step, gradient_change = (step * normalizer)[:, None], (gradient_change * normalizer)[:, None]
    # Projecting once per step reduces each loop of the two-loop recursion to two matrix products.
    older_steps = history.steps[:, -retained_count:]
    history = LBFGSHistory(
        batches.where(is_accepted, iterate, history.latest),
        np.concatenate([older_steps - matmul(older_steps, gradient_change.mT) * step, step], 1),
        np.concatenate([history.gradient_changes[:, -retained_count:], gradient_change], 1),
    )
    return Memory(gain, slow_step_count, step_scale, memory.sparse_pass_count, None, history)


def _choose_history_size(coordinate_count: int, row_count: int, default_size: int = 6, max_size: int = 64) -> int:
    """The number of curvature pairs to retain, at least 2, such that their cost is small relative to a pass."""
    size_within_overhead = 2**16 // coordinate_count  # costs no more than a step's call overhead
    size_within_pass_cost = row_count // 500  # a pass over 500 rows costs far more than one pair
    size_within_memory = 2**20 // coordinate_count
    affordable_size = max(default_size, size_within_overhead, size_within_pass_cost)
    return max(2, min(max_size, coordinate_count, affordable_size, size_within_memory))


def _extrapolate_proposal(
    problem: MixtureProblem, proposal: Parameters, history: LBFGSHistory, step_scale: np.ndarray
) -> tuple[Parameters, np.ndarray]:
    """EM's `proposal` plus `step_scale` times the clipped L-BFGS correction, and the expected gain (B,)."""
    latest, steps, gradient_changes = history
    gradient, inverse_information = latest.gradient[:, None], latest.inverse_information[:, None]
    em_step = inverse_information * gradient
    inverse_hessian = inverse_information * _estimate_initial_scale(gradient_changes, inverse_information)
    first_loop = matmul(gradient, steps.mT)
    residual_step = inverse_hessian * (gradient - matmul(first_loop, gradient_changes))
    second_loop = first_loop - matmul(residual_step, gradient_changes.mT)
    newton_step = matmul(second_loop, steps) + residual_step
    correction = (zero_nonfinite(newton_step - em_step) * (inverse_hessian > 0))[:, 0]
    expected_gain = (correction * latest.gradient).sum(-1) * np.sign(step_scale) / 2

    objective = problem.build_objective()
    fraction = step_scale * _TRUST_RADIUS / np.maximum(objective.measure_change(proposal, correction), _TRUST_RADIUS)
    return objective.apply_change(proposal, correction * fraction[:, None]), expected_gain


def _estimate_initial_scale(
    gradient_changes: np.ndarray, inverse_information: np.ndarray, window: int = 4, max_scale: float = 30
) -> np.ndarray:
    """(B, 1, 1) the scale s·y / y·Hy of the initial inverse Hessian H, over the last `window` pairs."""
    recent_changes = gradient_changes[:, -window:]
    curvatures = vecdot(recent_changes, recent_changes * inverse_information)
    return zero_nonfinite((curvatures > 0).sum(-1) / curvatures.sum(-1)).clip(1, max_scale)[:, None, None]
