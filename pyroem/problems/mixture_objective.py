"""A mixture's objective in `coordinates`: its log-weights, means and log-variances."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from pyroem.core import Parameters, Statistics
from pyroem.core.m_step import compute_q
from pyroem.problems import coordinates
from pyroem.problems.autodiff import compute_objective_and_gradient
from pyroem.problems.protocol import Iterate, State
from pyroem.utils.arrays import zero_nonfinite
from pyroem.utils.batches import take

if TYPE_CHECKING:
    from pyroem.problems.mixture import MixtureProblem


class MixtureObjective(NamedTuple):
    """A `DifferentiableObjective`. With a `frozen_state`, it is Q under that state's responsibilities."""

    problem: "MixtureProblem"
    enumerate_assignments: bool
    frozen_state: State | None = None
    resolution: float = 0.0

    def evaluate(self, parameters: Parameters) -> tuple[float, np.ndarray]:
        (weights, means, variances), problem = parameters, self.problem
        if not abs(packed := coordinates.pack_fields(*parameters)).max() <= torch.finfo(problem.data.source.dtype).max:
            return -math.inf, np.zeros_like(packed)
        e_step = problem.data.compute_statistics if self.frozen_state is None else self._shift_frozen_statistics
        value, derivatives = compute_objective_and_gradient(
            problem, parameters, None if self.enumerate_assignments else e_step
        )
        # Zero the gradient of a mean whose step would be lost to rounding.
        total_weight = problem.data.total_weight.item()
        steps = derivatives.means * (variances / (weights + coordinates.MIN_WEIGHT) / total_weight)[..., None]
        is_movable = problem.constraints.project_means(means + steps) != means
        derivatives = derivatives._replace(means=derivatives.means * is_movable)
        gradient = coordinates.compute_gradient(problem.constraints, parameters, derivatives)
        return value, zero_nonfinite(gradient) / total_weight

    def _shift_frozen_statistics(self, parameters: Parameters) -> Statistics:
        assert self.frozen_state is not None
        assert self.frozen_state.statistics is not None
        statistics = self.frozen_state.statistics.about(parameters.means - self.frozen_state.parameters.means)
        return statistics._replace(log_likelihood=compute_q(statistics, parameters))

    def compute_preconditioner(self, parameters: Parameters) -> np.ndarray:
        return coordinates.compute_information(self.problem.constraints, parameters, parameters.weights) ** -0.5

    def apply_change(self, origin: Parameters, change: np.ndarray) -> Parameters:
        return coordinates.apply_change(self.problem.constraints, origin, change.reshape(*origin.weights.shape, -1))

    def find_active_coordinates(self, origin: Parameters, parameters: Parameters) -> np.ndarray:
        floor = self.problem.constraints.variance_floor
        is_variance_active = (parameters.variances > floor) | (origin.variances <= floor)
        return coordinates.pack_fields(np.ones_like(origin.weights), np.ones_like(origin.means), is_variance_active)

    def build_iterate(self, state: State) -> Iterate:
        assert state.statistics is not None
        parameters, problem, constraints = state.parameters, self.problem, self.problem.constraints
        sums = problem.compute_posterior_sums(state.statistics, parameters)
        if problem.is_conjugate:
            gradient = coordinates.compute_gradient(constraints, parameters, sums.compute_gradient(parameters))
        else:
            gradients = [
                problem.select_mixtures(index).build_objective().build_q(take(state._replace(memory=None), index))[1][1]
                for index in np.arange(problem.data.batch_size)[:, None]
            ]
            gradient = np.concatenate(gradients) * problem.data.total_weight[:, None, None]
        information = coordinates.compute_information(constraints, parameters, sums.mean_counts)
        inverse = coordinates.get_free_mask(constraints, problem.data.dims) / information
        inverse[..., -1] *= coordinates.find_movable_variances(constraints, parameters.variances, gradient[..., -1])
        fields = coordinates.to_coordinates(parameters), gradient, inverse
        return Iterate(*(field.reshape(len(field), -1) for field in fields))

    def measure_change(self, parameters: Parameters, change: np.ndarray) -> np.ndarray:
        squares = np.square(change).reshape(*parameters.weights.shape, -1)
        mean_squares = squares[..., 1:-1].sum(-1) / (parameters.variances * self.problem.data.dims)
        return np.sqrt(np.maximum(mean_squares, np.maximum(squares[..., 0], squares[..., -1])).max(-1))

    def build_q(self, state: State) -> tuple["MixtureObjective", tuple[float, np.ndarray]]:
        q = MixtureObjective(self.problem, False, state)
        return q, q.evaluate(state.parameters)
