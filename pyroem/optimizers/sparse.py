"""Sparse EM (Neal and Hinton, 1998) for many components: one step is several sparse passes and then an exact one.

A sparse pass updates only the responsibilities of each tile's shortlist, and only in the tiles whose shortlist has an
active component. All other responsibilities are frozen. This increases a lower bound of the objective that is tight at
the start of the step, so the exact objective increases too, and the fixed points are EM's.
"""

from typing import NamedTuple

import numpy as np

from pyroem.core import Parameters, Statistics
from pyroem.core.m_step import compute_q
from pyroem.optimizers import acceleration
from pyroem.problems import MixtureProblem, State
from pyroem.utils.arrays import vecdot

# Tuned, like the keyword defaults below, on the data of benchmarks/codebooks.py.
_INITIAL_PASS_COUNT = 5  # sparse passes in the first step, whose large changes soon invalidate the shortlists
_MAX_PASS_COUNT = 40  # sparse passes in a later step
_MIN_RELATIVE_GAIN = 0.1  # a pass that gains less than this fraction of the first pass's gain ends the step
_ACTIVE_SET_SHRINK_FACTOR = 3  # the bound is rebuilt on fewer tiles when the active set has shrunk by this factor
# The fraction of rows that must have shortlists: for sparse passes to save time, and for L-BFGS's curvature estimates.
_MIN_COVERAGE, _MIN_LBFGS_COVERAGE = 0.5, 0.99
_MIN_VARIANCE_RATIO = 1e-3  # of new to old, in one pass; a larger decrease would lose precision to cancellation


class LowerBound(NamedTuple):
    """The objective with some responsibilities frozen."""

    problem: MixtureProblem
    is_active: np.ndarray  # (K,) the components whose tiles are still read
    origin: Parameters
    frozen_statistics: Statistics  # centred on the origin's means; `log_likelihood` excludes their term of Q

    def evaluate(self, parameters: Parameters) -> State:
        """As `MixtureProblem.evaluate`, in one sparse pass."""
        frozen = self.frozen_statistics.about(parameters.means - self.origin.means)
        frozen = frozen._replace(log_likelihood=frozen.log_likelihood + compute_q(frozen, parameters))
        statistics = frozen + self.problem.data.compute_sparse_statistics(parameters, self.is_active)
        return self.problem.build_state(parameters, statistics._replace(counts=statistics.counts.clip(0)))


def is_overlapping(problem: MixtureProblem, state: State, min_entropy: float = 0.7) -> bool:
    """Whether the assignment entropy exceeds `min_entropy` nats per row, above which L-BFGS outperforms momentum."""
    assert state.statistics is not None
    return bool(state.statistics.entropy > min_entropy * problem.data.total_weight)


def take_step(problem: MixtureProblem, state: State) -> State | None:
    """The exact state after some sparse passes, or None if too few rows have shortlists or the objective decreased."""
    bound, coverage = _build_lower_bound(problem, state, np.ones(state.parameters.weights.shape[1], bool))
    use_lbfgs = is_overlapping(problem, state)
    if coverage < (_MIN_LBFGS_COVERAGE if use_lbfgs else _MIN_COVERAGE):
        return None
    inner_state, first_gain = state, 0.0
    for _ in range(min(_INITIAL_PASS_COUNT + state.memory.sparse_pass_count.item(), _MAX_PASS_COUNT)):
        assert inner_state.statistics is not None
        current = inner_state.parameters
        proposal = problem.m_step(inner_state.statistics, current)
        proposal = proposal._replace(variances=np.maximum(proposal.variances, _MIN_VARIANCE_RATIO * current.variances))
        gains = _estimate_component_gains(inner_state.statistics, current, proposal)
        first_gain = first_gain or gains.sum()
        min_gain = _MIN_RELATIVE_GAIN * first_gain
        if gains.sum() < min_gain and inner_state.memory.gain < min_gain:
            break
        is_active = _find_active_components(gains)
        if _ACTIVE_SET_SHRINK_FACTOR * is_active.sum() <= bound.is_active.sum():
            bound, _ = _build_lower_bound(problem, inner_state, is_active)
        if use_lbfgs:
            inner_state = acceleration.take_step(problem, inner_state, proposal, bound.evaluate)
        else:
            inner_state = _take_momentum_step(bound, inner_state, proposal)
        memory = inner_state.memory
        inner_state = inner_state._replace(memory=memory._replace(sparse_pass_count=memory.sparse_pass_count + 1))
    new_state = problem.evaluate(inner_state.parameters)
    if not new_state.objective >= state.objective:
        return None
    return acceleration.attach_memory(problem, new_state, inner_state.memory)


def _build_lower_bound(
    problem: MixtureProblem, state: State, is_active: np.ndarray, relative_error: float = 1e-5
) -> tuple[LowerBound, float]:
    """The bound that is tight at `state`, and the fraction of the rows that it reads.

    Frozen statistics whose count is below `relative_error` of the component's are rounding error, and are zeroed.
    """
    assert state.statistics is not None
    origin, exact = state.parameters, state.statistics
    shortlisted = problem.data.compute_sparse_statistics(origin, is_active)
    frozen = exact + -1 * shortlisted
    mask = abs(frozen.counts) > relative_error * exact.counts
    frozen = frozen._replace(
        counts=frozen.counts * mask, offsets=frozen.offsets * mask[..., None], squares=frozen.squares * mask
    )
    frozen = frozen._replace(log_likelihood=frozen.log_likelihood - compute_q(frozen, origin))
    return LowerBound(problem, is_active, origin, frozen), shortlisted.counts.sum() / exact.counts.sum()


def _take_momentum_step(
    bound: LowerBound, state: State, proposal: Parameters, relaxation: float = 3.0, momentum: float = 0.9
) -> State:
    """Evaluate EM's `proposal` with over-relaxation and momentum on the means, or without if the bound decreases.

    With nearly hard assignments, EM converges slowly as rows change component one at a time, and L-BFGS has no
    curvature to estimate.
    """
    means, memory = state.parameters.means, state.memory
    velocity = relaxation * (proposal.means - means) + (0 if memory.velocity is None else momentum * memory.velocity)
    new_state = bound.evaluate(proposal._replace(means=bound.problem.constraints.project_means(means + velocity)))
    if not new_state.objective >= state.objective:
        new_state, velocity = bound.evaluate(proposal), None
    gain = new_state.objective - state.objective
    return new_state._replace(memory=memory._replace(gain=gain, velocity=velocity, history=None))


def _estimate_component_gains(statistics: Statistics, old: Parameters, new: Parameters) -> np.ndarray:
    """(K,) the approximate gain in nats from each component's update: its count times its KL divergence."""
    shift, dims = new.means - old.means, old.means.shape[-1]
    mean_terms = vecdot(shift, shift) / old.variances
    scale_terms = dims / 2 * np.log(new.variances / old.variances) ** 2 + np.log(new.weights / old.weights) ** 2
    return (statistics.counts * (mean_terms + scale_terms))[0] / 2


def _find_active_components(gains: np.ndarray, inactive_fraction: float = 0.02) -> np.ndarray:
    """(K,) False for the components with the smallest `gains`, which sum to `inactive_fraction` of the total."""
    sorted_gains = np.sort(gains)
    return gains >= sorted_gains[sorted_gains[:-1].cumsum().searchsorted(inactive_fraction * gains.sum())]
