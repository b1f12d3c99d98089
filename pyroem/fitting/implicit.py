"""Gradients of a fit with respect to its rows and row weights, from the implicit function theorem.

At an optimum ∇L(θ, x) = 0, so dθ/dx = −H⁻¹·∂∇L/∂x. Conjugate gradients apply H⁻¹ one block of rows at a time, so the
optimiser's iterates are not stored.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.core.components import compute_squared_distances
from pyroem.kernels import TorchKernel
from pyroem.model import MixtureModel
from pyroem.optimizers import rounding
from pyroem.optimizers.solution import CONVERGED, Solution, resize_history
from pyroem.problems import MixtureProblem, coordinates
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy, to_torch, upload_fields

# The remaining gain is half the squared norm of the preconditioned gradient: about an EM step's gain, in nats per row.
_MAX_REMAINING_GAIN = 1e-7  # above it, a fit is not at an optimum
_MAX_PLATEAU_GAIN = 1e-3  # the same for a converged fit on a plateau, where Newton's method finds no optimum nearby
_NEWTON_TOLERANCE = {torch.float64: 1e-24, torch.float32: _MAX_REMAINING_GAIN / 10}  # the gain lost to rounding
_CG_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1.2e-5}  # the relative residual of conjugate gradients
_MIN_CURVATURE = 1e-9  # below it, a maximum is not strict
# Relative to the complete-data information. In a training loop, 1 fit in 500 needed more than 0.3, and none over 3.
_DAMPING_FACTORS = 0.03, 0.3, 1, 3, 10, 100
_LAYER_HINT = "To differentiate a fixed number of EM steps, which need no optimum, use pyroem.nn.EMLayer."


def require_differentiable(model: MixtureModel, x: Any, sample_weight: Any) -> None:
    """Raise TypeError or ValueError if the arguments of `fit` do not support `differentiable=True`."""
    if not isinstance(x, Tensor) and not isinstance(sample_weight, Tensor):
        raise TypeError(
            "differentiable=True requires x or sample_weight to be a tensor in memory, but their types are "
            f"{type(x).__name__} and {type(sample_weight).__name__}"
        )
    if model.has_own_program():
        raise ValueError(
            f"differentiable=True does not combine with model {type(model).__name__}, which overrides __call__ or "
            "marginal. Remove the override, or pass differentiable=False."
        )


def with_gradients(problem: MixtureProblem, solution: Solution, x: Any, sample_weight: Any) -> Solution:
    """Refine `solution`, and attach its parameters and log-likelihood to the graphs of x and `sample_weight`."""
    problem = problem.with_data(problem.data.restore_weightless_rows())  # a weight of zero has a gradient too
    solution, is_optimal = _refine_solution(problem, solution)
    inputs = (argument if isinstance(argument, Tensor) else None for argument in (x, sample_weight))
    log_likelihood, *parameters = _ImplicitFunction.apply(problem, solution, is_optimal, *inputs)
    statistics = solution.statistics._replace(log_likelihood=log_likelihood)
    return solution._replace(parameters=Parameters(*parameters), statistics=statistics)


def _compute_preconditioner(
    problem: MixtureProblem, origin: Parameters, is_collapsed: np.ndarray, min_row_count: float = 1e-4
) -> np.ndarray:
    """Return (B, K, D + 2) each coordinate's standard error for one row, or 0 if it is held constant."""
    constraints, cluster_count = problem.constraints, problem.model.components
    scales = coordinates.compute_information(constraints, origin, origin.weights) ** -0.5
    scales *= coordinates.get_free_mask(constraints, problem.data.dims)
    # The objective is not stationary in a collapsed component's variance, or in any parameter of an empty component.
    scales[..., -1] *= (origin.variances > constraints.variance_floor) & (~is_collapsed | constraints.is_tied)
    scales *= (origin.weights * problem.data.row_count > min_row_count)[..., None]
    # Redundant coordinates would make H singular: one log-weight, and all but one copy of a tied variance.
    reference_index = (origin.weights * (scales[..., 0] > 0))[:, :cluster_count].argmax(-1)
    scales[np.arange(len(scales)), reference_index, 0] = 0
    if constraints.is_tied:
        scales[:, 0, -1] = scales[:, :cluster_count, -1].max(-1) * cluster_count**0.5
        scales[:, 1:cluster_count, -1] = 0
    return scales


class _LocalObjective:
    """The objective per row around `origin`, as a function of `change` (B, K, D + 2) in preconditioned coordinates."""

    def __init__(self, problem: MixtureProblem, origin: Parameters, is_collapsed: np.ndarray) -> None:
        self.problem, self.origin, self.device = problem, origin, problem.data.source.device
        self.is_collapsed = is_collapsed
        self.preconditioner = to_torch(_compute_preconditioner(problem, origin, is_collapsed), self.device)
        self.total_weight = to_torch(problem.data.total_weight, self.device)
        self.origin_tensors = upload_fields(origin, self.device)
        self.constraints = to_torch(problem.constraints._replace(mean_dtype=None), self.device)
        self.change = torch.zeros_like(self.preconditioner, requires_grad=True)

    def build_parameters(self) -> Parameters[Tensor]:
        return coordinates.apply_change(self.constraints, self.origin_tensors, self.change * self.preconditioner)

    def iterate_blocks(self) -> Iterator[tuple[slice, Rows]]:
        """Yield the kernel's blocks of rows, each with its slice of the data set."""
        row_offset, kernel = 0, TorchKernel(self.origin, self.device)
        for source_block in self.problem.data.source.iterate_blocks():
            for row_slice, block in kernel.iterate_blocks(source_block):
                yield slice(row_offset + row_slice.start, row_offset + row_slice.stop), block
            row_offset += source_block.values.shape[1]

    def compute_log_likelihood(self, block: Rows) -> Tensor:
        log_prob = TorchKernel(self.build_parameters(), self.device).compute_log_joint(block).logsumexp(1)
        return (log_prob if block.weights is None else log_prob * block.weights).sum(-1) / self.total_weight

    def compute_log_prior(self) -> Tensor:
        return self.problem.model.log_prior(*self.build_parameters()) / self.total_weight

    def differentiate_term(self, term: Tensor, *, create_graph: bool = False) -> Tensor:
        """Return the gradient of `term.sum()` with respect to `change`."""
        if not term.requires_grad:
            return torch.zeros_like(self.preconditioner)
        return torch.autograd.grad(term.sum(), self.change, create_graph=create_graph, materialize_grads=True)[0]

    def iterate_terms(self) -> Iterator[Tensor]:
        """Yield the summands (B,) of the objective: the log-prior, and each block's log-likelihood."""
        yield self.compute_log_prior()
        yield from (self.compute_log_likelihood(block) for _, block in self.iterate_blocks())

    def compute_gradient(self) -> Tensor:
        gradient = sum(map(self.differentiate_term, self.iterate_terms()), torch.zeros_like(self.preconditioner))
        # Zero the gradient of a mean whose step would be lost to rounding.
        proposed_means = self.origin.means + to_numpy(gradient * self.preconditioner)[..., 1:-1]
        is_changed = self.problem.constraints.project_means(proposed_means) != self.origin.means
        gradient[..., 1:-1] *= to_torch(is_changed, self.device)
        return gradient

    def solve_linear_system(
        self, target: Tensor, damping: float = 0.0, max_iteration_count: int = 2000
    ) -> tuple[Tensor, Tensor]:
        """Solve (damping − H)·solution = target by conjugate gradients.

        Returns:
            The solution, and (B,) whether the solver converged with positive curvature in every search direction.
        """

        def dot(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum((1, 2), keepdim=True)

        solution, residual, direction = torch.zeros_like(target), target, target
        squared_norm = dot(residual, residual)
        threshold = squared_norm * _CG_TOLERANCE[self.problem.data.source.dtype] ** 2
        is_definite = squared_norm >= 0
        # Exact arithmetic would need one iteration per coordinate.
        for _ in range(min(3 * target[0].numel() + 10, max_iteration_count)):
            if not (is_active := is_definite & (squared_norm > threshold)).any():
                break
            hessian_product = sum(
                self.differentiate_term(self.differentiate_term(term, create_graph=True) * direction)
                for term in self.iterate_terms()
            )
            product = damping * direction - hessian_product
            curvature = dot(direction, product)
            is_definite = is_definite & (~is_active | (curvature > _MIN_CURVATURE * dot(direction, direction)))
            step_size = torch.where(is_active & is_definite, squared_norm / curvature, 0)
            solution, residual = solution + step_size * direction, residual - step_size * product
            previous_squared_norm, squared_norm = squared_norm, dot(residual, residual)
            direction = residual + torch.where(is_active, squared_norm / previous_squared_norm, 0) * direction
        # The mean of a point mass has so small a scale that its residual is below `threshold` from the start.
        # Its curvature is 1, so adding the residual solves for it.
        return solution + residual, (is_definite & (squared_norm <= threshold)).flatten()


@torch.inference_mode(False)
@torch.enable_grad()
@np.errstate(all="ignore")
def _refine_solution(
    problem: MixtureProblem, solution: Solution, max_step_count: int = 6
) -> tuple[Solution, np.ndarray]:
    """Refine converged fits by Newton's method, which reaches float64's precision within `max_step_count` steps.

    Returns:
        The solution, with the refinement as one more entry of its history, and (B,) whether each fit is at an optimum.
    """
    data, iterate = problem.data, solution.parameters
    parameters, min_gain = iterate, np.full(data.batch_size, np.inf)
    for step in range(max_step_count + 1):
        objective = _LocalObjective(problem, iterate, solution.diagnosis.is_collapsed)
        gradient = objective.compute_gradient()
        remaining_gain = to_numpy(gradient.square().sum((1, 2))) / 2
        # On a plateau a Newton step can overshoot, so the result is the iterate with the smallest gradient.
        parameters = batches.where(remaining_gain < min_gain, iterate, parameters)
        min_gain = np.fmin(remaining_gain, min_gain)
        if step == 0:
            was_optimal = _is_optimal(solution, min_gain)
            is_moving = (solution.status == CONVERGED) | was_optimal
        is_moving &= remaining_gain > _NEWTON_TOLERANCE[data.source.dtype]
        if step == max_step_count or not is_moving.any():
            break
        change, is_solved = objective.solve_linear_system(
            gradient * to_torch(is_moving[:, None, None], gradient.device)
        )
        is_moving &= to_numpy(is_solved)
        proposal = coordinates.apply_change(problem.constraints, iterate, to_numpy(change * objective.preconditioner))
        iterate = batches.where(is_moving, proposal, iterate)
    if parameters is solution.parameters:
        return solution, was_optimal

    statistics = data.compute_statistics(parameters)
    old_log_prior = problem.model.log_prior(*upload_fields(solution.parameters, gradient.device))
    new_log_prior = problem.model.log_prior(*upload_fields(parameters, gradient.device))
    gain = statistics.log_likelihood - solution.statistics.log_likelihood + to_numpy(new_log_prior - old_log_prior)
    history = np.column_stack([solution.history, solution.history[:, -1] + gain])
    is_accepted = gain >= -rounding.compute_error_bound(data) * data.total_weight
    refined_solution = solution._replace(parameters=parameters, statistics=statistics, history=history)
    padded_solution = resize_history(solution, solution.history.shape[1])
    is_optimal = np.where(is_accepted, _is_optimal(solution, min_gain), was_optimal)
    return batches.where(is_accepted, refined_solution, padded_solution), is_optimal


def _is_optimal(solution: Solution, remaining_gain: np.ndarray) -> np.ndarray:
    return remaining_gain < np.where(solution.status == CONVERGED, _MAX_PLATEAU_GAIN, _MAX_REMAINING_GAIN)


def _has_coincident_components(parameters: Parameters, is_collapsed: np.ndarray, tolerance: float = 1e-6) -> np.ndarray:
    """Return (B,) whether two components are within a squared distance `tolerance`, in mean/σ and log-variance.

    Collapsed components are ignored: several of them often share one row, on which alone they depend.
    """
    _, means, variances = parameters
    squared_distances = (
        compute_squared_distances(means, means) / variances[..., None]
        + np.log(variances[..., None] / variances[:, None]) ** 2
    )
    return (((squared_distances < tolerance).sum(-1) > 1) & ~is_collapsed).any(-1)


def _solve_adjoint(objective: _LocalObjective, target: Tensor) -> Tensor:
    """Return −H⁻¹·target. For a fit that stopped on a plateau, H is damped until it is negative definite."""
    adjoint, is_solved = objective.solve_linear_system(target)
    if is_solved.all():
        return adjoint
    if (~to_numpy(is_solved) & _has_coincident_components(objective.origin, objective.is_collapsed)).any():
        raise RuntimeError(
            "This fit has no gradient, because its optimum is not strict: components coincide. "
            f"Use fewer components, or another start. {_LAYER_HINT}"
        )
    for damping in _DAMPING_FACTORS:
        solved_mask = is_solved.view(-1, 1, 1)
        damped_adjoint, is_damped_solved = objective.solve_linear_system(target * ~solved_mask, damping)
        adjoint = torch.where(solved_mask, adjoint, damped_adjoint)
        is_solved = is_solved | is_damped_solved
        if is_solved.all():
            return adjoint
    raise RuntimeError(
        "This fit has no gradient, because it is at a saddle point and not at an optimum. "
        f"Lower tol, or use another start. {_LAYER_HINT}"
    )


class _ImplicitFunction(torch.autograd.Function):
    """Maps x and the row weights to the log-likelihood and parameters of a precomputed `solution`."""

    @staticmethod
    def forward(
        ctx: Any, problem: MixtureProblem, solution: Solution, is_optimal: np.ndarray, x: Any, weights: Any
    ) -> tuple[Tensor, ...]:
        ctx.problem, ctx.solution, ctx.is_optimal = problem, solution, is_optimal
        ctx.save_for_backward(x, weights)  # so that autograd detects in-place modification
        outputs = solution.statistics.log_likelihood, *solution.parameters
        return tuple(to_torch(output.copy(), problem.data.source.device) for output in outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @torch.enable_grad()
    def backward(ctx: Any, grad_log_likelihood: Tensor, *grad_parameters: Tensor) -> tuple[Tensor | None, ...]:
        objective = _LocalObjective(ctx.problem, ctx.solution.parameters, ctx.solution.diagnosis.is_collapsed)
        total_weight = objective.total_weight
        grad_norm = grad_log_likelihood.abs() + sum(grad.flatten(1).abs().sum(1) for grad in grad_parameters)
        if to_numpy(grad_norm)[~ctx.is_optimal].any():
            raise RuntimeError(
                f"This fit has no gradient, because it is not at an optimum. Raise max_iter or lower tol. {_LAYER_HINT}"
            )
        (target,) = torch.autograd.grad(objective.build_parameters(), objective.change, grad_parameters)
        # At an optimum, the log-likelihood's gradient in the parameters is the negative of the log-prior's.
        target = target - objective.differentiate_term(
            objective.compute_log_prior() * grad_log_likelihood * total_weight
        )
        adjoint = _solve_adjoint(objective, target)

        x, weights = ctx.saved_tensors
        batch_size, row_count, dims = len(total_weight), ctx.problem.data.row_count, ctx.problem.data.dims
        grad_x = x.new_empty(batch_size, row_count, dims) if ctx.needs_input_grad[3] else None
        grad_weights = weights.new_empty(weights.numel() // row_count, row_count) if ctx.needs_input_grad[4] else None
        for row_slice, block in objective.iterate_blocks():
            block = block._replace(
                values=block.values.detach().requires_grad_(),
                weights=None if block.weights is None else block.weights.detach().requires_grad_(),
            )
            log_likelihood = objective.compute_log_likelihood(block)
            implicit_term = (objective.differentiate_term(log_likelihood, create_graph=True) * adjoint).sum()
            explicit_term = log_likelihood @ (grad_log_likelihood * total_weight)
            (implicit_term + explicit_term).backward()
            for grad, leaf in ((grad_x, block.values), (grad_weights, block.weights)):
                if grad is not None and leaf is not None:
                    grad[:, row_slice] = leaf.grad
        grad_x = None if grad_x is None else grad_x.view(x.shape)
        grad_weights = None if grad_weights is None else grad_weights.view(weights.shape)
        return None, None, None, grad_x, grad_weights
