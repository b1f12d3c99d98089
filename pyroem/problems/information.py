"""The derivatives of the plain model's objective up to second order, from one pass and Louis's (1982) identity."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.data import Data
from pyroem.kernels import TorchKernel
from pyroem.model.evaluation import compute_log_prior
from pyroem.problems import coordinates
from pyroem.problems.mixture import MixtureProblem
from pyroem.utils.arrays import to_numpy, to_torch
from pyroem.utils.batches import map_leaves


class _Sums(NamedTuple):
    """Sums over the rows. The coordinates are each component's log-weight, mean and log-variance, taken as free."""

    gradient: Tensor  # (K, D + 2)
    hessian: Tensor  # (K·(D + 2), K·(D + 2))

    def __add__(self, other: "_Sums") -> "_Sums":  # type: ignore[override]
        return _Sums(self.gradient + other.gradient, self.hessian + other.hessian)

    def __radd__(self, _: int) -> "_Sums":
        return self


def move_parameters(problem: MixtureProblem, origin: Parameters, change: Tensor) -> Parameters[Tensor]:
    """Return one mixture at a flat `change` of `coordinates` from `origin`, differentiably, without its batch axis."""
    constraints = to_torch(problem.constraints._replace(mean_dtype=None))
    moved = coordinates.apply_change(constraints, to_torch(origin), change.view(*origin.weights.shape, -1))
    return map_leaves(lambda field: field[0], moved)


@torch.inference_mode(False)
def compute_derivatives(problem: MixtureProblem, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient (P,) and the Hessian (P, P) of one mixture's objective in `move_parameters`'s change."""
    size = parameters.weights.size * (problem.data.dims + 2)
    gradient, hessian = to_torch(problem.data.sum_over_chunks(_differentiate_rows, 4 * size, parameters))
    origin = torch.from_numpy(coordinates.to_coordinates(parameters)).flatten()

    def compute_surrogate(change: Tensor) -> Tensor:
        """The log-prior, plus the linear term of the likelihood, which the constraints curve."""
        weights, means, variances = moved = move_parameters(problem, parameters, change)
        log_prior = compute_log_prior(problem.model, map_leaves(lambda field: field.to(problem.model_device), moved))
        return log_prior.cpu() + gradient.flatten() @ (pack(weights, means, variances) - origin)

    def pack(weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
        return torch.cat([weights.log()[:, None], means, variances.log()[:, None]], 1).flatten()

    zero, functional = torch.zeros_like(origin), torch.autograd.functional
    jacobian = functional.jacobian(
        lambda change: pack(*move_parameters(problem, parameters, change)), zero, vectorize=True
    )
    total_hessian = jacobian.T @ hessian @ jacobian + functional.hessian(compute_surrogate, zero, vectorize=True)
    return to_numpy(functional.jacobian(compute_surrogate, zero)), to_numpy(total_hessian)


def _differentiate_rows(data: Data, rows: Rows, parameters: Parameters) -> _Sums:
    """The Hessian of log p(row) is the expected Hessian of log p(row, assignment), plus its gradient's covariance."""
    rows = data.attach_dataset_index(rows).gather_per_mixture()
    rows = rows._replace(values=rows.values.double())
    _, means, variances = (field[0] for field in to_torch(parameters, rows.values.device))
    responsibilities = TorchKernel(parameters, means.device).compute_log_joint(rows)[0].softmax(0)  # (K, N)
    weights = torch.ones_like(responsibilities[0]) if rows.weights is None else rows.weights[0].double()
    weighted, is_observed = responsibilities * weights, (~rows.values[0].isnan()).double()

    mean_scores = (rows.values[0] - means[:, None]).nan_to_num(0) / variances[:, None, None]  # (K, N, D)
    half_squares = mean_scores.square().sum(-1, keepdim=True) * variances[:, None, None] / 2
    variance_scores = half_squares - is_observed.sum(-1, keepdim=True) / 2
    scores = torch.cat([torch.ones_like(half_squares), mean_scores, variance_scores], -1)
    weighted_scores = weighted[..., None] * scores
    gradient, blocks = weighted_scores.sum(1), weighted_scores.mT @ scores

    blocks[:, 1:-1, 1:-1] -= torch.diag_embed(weighted @ is_observed / variances[:, None])
    blocks[:, 1:-1, -1] -= gradient[:, 1:-1]
    blocks[:, -1, 1:-1] -= gradient[:, 1:-1]
    blocks[:, -1, -1] -= (weighted * half_squares[..., 0]).sum(1)
    row_scores = (responsibilities[..., None] * scores).movedim(0, 1).flatten(1)
    return _Sums(gradient, torch.block_diag(*blocks) - (weights[:, None] * row_scores).T @ row_scores)
