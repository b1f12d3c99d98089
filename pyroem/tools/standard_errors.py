"""`compute_standard_errors`: from the observed information, by the delta method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters
from pyroem.distributions import SphericalMixture
from pyroem.fitting import Fit
from pyroem.fitting.programs import ProgramFit
from pyroem.problems import MixtureProblem, Position, ProgramProblem, coordinates, information
from pyroem.problems.program_objective import estimate_curvature
from pyroem.tools import rebinding
from pyroem.utils import batches, checks
from pyroem.utils.arrays import to_numpy

# Eigenvalues are those of the observed information, in units of the complete-data information's diagonal.
_MIN_EIGENVALUE, _ROUNDING_ULP_COUNT = 1e-8, 64
_CLEAR_EIGENVALUE = 1e-3  # a smaller one may be 0 at the exact optimum, so Newton steps refine the position
_NEWTON_STEP_COUNT = 2
_MAX_REMAINING_GAIN = 0.125  # nats: the estimate is within half a standard error of the optimum
_MIN_SITE_SHARE = 0.01  # of a null vector's squared norm, from which a site is named
_BOUNDARY_RATIO = 1e-6  # of a value's usual derivative, below which it lies on the boundary of its support


class _Chart(NamedTuple):
    """A fit's objective and values, as functions of P unconstrained coordinates."""

    optimum: np.ndarray  # (P,)
    names: np.ndarray  # (P,) the site of each coordinate
    curvature: np.ndarray  # (P,) the diagonal of the complete-data information
    differentiate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # returns the gradient and the Hessian
    compute_values: Callable[[Tensor], dict[str, Tensor]]
    eps: float


@torch.inference_mode(False)
@torch.enable_grad()
def compute_standard_errors(
    x: Any, fit: Fit | ProgramFit, *, sample_weight: Any = None, labels: Any = None
) -> dict[str, Tensor]:
    """Return the standard error of each entry of `fit.values`, with the same keys, shapes, dtypes and device.

    The covariance is the inverse of the observed information, which is the negative Hessian of log p(x, θ), so it
    includes any prior. The delta method carries it to constrained sites. A fixed value has standard error 0.

    Args:
        x, sample_weight, labels: as they were passed to `fit`. Row weights are counts.

    Raises:
        ValueError: if the information is singular, naming the sites that the data do not determine; or if `fit` is
            collapsed, is not at a maximum, or was not fitted to these data.
    """
    subject = "compute_standard_errors"
    rebinding.require_map_fit(subject, fit)
    checks.require_memory("The information matrix", 64 * fit.free_parameters**2, torch.device("cpu"))
    if isinstance(fit, ProgramFit):
        errors = [_apply_delta_method(_chart_program(rebinding.rebind_program(subject, x, fit, sample_weight, labels)))]
    else:
        source = rebinding.open_fitted_rows(x, fit, sample_weight, labels)
        problem, parameters = rebinding.rebind_mixture(subject, source, fit)
        errors = [
            _apply_delta_method(_chart_mixture(problem.select_mixtures(index), batches.take(parameters, index)))
            for index in np.arange(problem.data.batch_size)[:, None]
        ]
    values = fit.values
    return {
        name: torch.stack([each[name] for each in errors]).view_as(values[name]).to(values[name]) for name in values
    }


def _chart_program(problem: ProgramProblem) -> _Chart:
    bound = problem.bound

    def differentiate(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, hessian = problem.multiply_hessian(Position(point[None]), np.eye(len(point)), is_marginal=True)
        return gradient[0], hessian[0]

    def compute_values(point: Tensor) -> dict[str, Tensor]:
        return bound.compute_trace(point).values

    (curvature,), optimum = estimate_curvature(problem, problem.initial_position), bound.initial_coordinates
    return _Chart(optimum, bound.coordinate_names, curvature, differentiate, compute_values, problem.data.eps)


def _chart_mixture(problem: MixtureProblem, parameters: Parameters) -> _Chart:
    constraints, dims, total_weight = problem.constraints, problem.data.dims, problem.data.total_weight
    is_free = coordinates.get_free_mask(constraints, dims)[:, -1] * (
        parameters.weights * total_weight > _BOUNDARY_RATIO
    )
    if (is_free * np.isclose(parameters.variances, constraints.variance_floor, rtol=1e-6, atol=0)).any():
        raise ValueError(
            f"The site 'variances' is at its lower bound, {constraints.variance_floor.min():.4g}, where the observed "
            "information gives no standard error. Use bootstrap."
        )

    def differentiate(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved = information.move_parameters(problem, parameters, torch.from_numpy(point))
        return information.compute_derivatives(problem, Parameters(*(to_numpy(field)[None] for field in moved)))

    def compute_values(point: Tensor) -> dict[str, Tensor]:
        components = information.move_parameters(problem, parameters, point)
        return problem.model.site_values(SphericalMixture.from_components(components, problem.has_background))

    names = np.array([["weights", *["means"] * dims, "variances"]] * problem.model.components, object)
    names = np.r_[names, [["background_weight", *["background_mean"] * dims, "background_variance"]]]
    curvature = coordinates.compute_information(constraints, parameters, parameters.weights * total_weight).ravel()
    names, eps = names.ravel()[: len(curvature)], np.finfo(float).eps
    return _Chart(np.zeros_like(curvature), names, curvature, differentiate, compute_values, eps)


def _apply_delta_method(chart: _Chart) -> dict[str, Tensor]:
    from scipy.linalg import null_space, orth  # it takes a quarter of a second to import

    scale = chart.curvature**-0.5
    jacobian, usual_jacobian = (_compute_jacobian(chart, point) for point in (chart.optimum, 0 * chart.optimum))
    # Directions that change no value, such as a shift of all logits, get information 1, which the Jacobian ignores.
    row_norms = abs(usual_jacobian).max(1, keepdims=True)
    redundant = null_space(usual_jacobian / np.where(row_norms > 0, row_norms, 1), rcond=chart.eps**0.75)
    # So does a logit that has diverged, whose value has standard error 0.
    is_interior = (abs(jacobian).max(0) >= _BOUNDARY_RATIO * abs(usual_jacobian).max(0)) | (scale < 1)
    redundant = orth(redundant * (is_interior / scale)[:, None]) if redundant.size else redundant
    scale, padding = scale * is_interior, redundant @ redundant.T + np.diag(~is_interior)

    point = chart.optimum
    for step_index in range(1 + _NEWTON_STEP_COUNT):
        gradient, hessian = chart.differentiate(point)
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(padding - hessian * scale * scale[:, None]))
        is_regular = eigenvalues > max(_MIN_EIGENVALUE, _ROUNDING_ULP_COUNT * chart.eps)
        factor = scale[:, None] * eigenvectors[:, is_regular] / np.sqrt(eigenvalues[is_regular])  # of the covariance
        clear_factor = factor[:, eigenvalues[is_regular] > _CLEAR_EIGENVALUE]
        if not step_index and (gain := np.square(gradient @ clear_factor).sum() / 2) > _MAX_REMAINING_GAIN:
            raise ValueError(
                f"fit is {gain:.3g} nats below a maximum. Refit by EM or GradientMAP, with start=fit.values."
            )
        if eigenvalues[0] > _CLEAR_EIGENVALUE:
            break
        point = point + clear_factor @ (gradient @ clear_factor)
    if not is_regular.all():
        shares = np.square(eigenvectors[:, ~is_regular]).sum(1)
        names = [
            str(name) for name in dict.fromkeys(chart.names) if shares[chart.names == name].sum() > _MIN_SITE_SHARE
        ]
        raise ValueError(
            f"The observed information is singular: the data do not determine the sites {names}. Remove redundant "
            "parameters, for example by fixing one class's logits at 0; use fewer components; or add a prior."
        )
    values = chart.compute_values(torch.from_numpy(chart.optimum))
    errors = torch.from_numpy(np.linalg.norm(jacobian @ factor, axis=1)).split([v.numel() for v in values.values()])
    return {name: error.view(value.shape) for (name, value), error in zip(values.items(), errors, strict=True)}


def _compute_jacobian(chart: _Chart, point: np.ndarray) -> np.ndarray:
    """(V, P) the derivatives of all the values' entries."""

    def flatten_values(point: Tensor) -> Tensor:
        return torch.cat([value.flatten().double() for value in chart.compute_values(point).values()])

    return to_numpy(torch.autograd.functional.jacobian(flatten_values, torch.from_numpy(point)))
