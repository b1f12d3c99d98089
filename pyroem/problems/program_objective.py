"""A program's objective in unconstrained coordinates, and the curvature of its Q."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from pyroem.utils.arrays import zero_nonfinite

if TYPE_CHECKING:
    from pyroem.problems.program import ProgramProblem

MAX_LOG_STEP = 2  # of a logarithm or logit, where Q has too little curvature to limit it
BOUNDARY_COORDINATE = 9  # the magnitude from which a logarithm or logit may be diverging
PROBE_COUNT = 2  # random directions for each latent variable, from which its curvature is estimated


class Position(NamedTuple):
    """The values of all the latent variables, each transformed to the real line."""

    coordinates: np.ndarray  # (B, P)


def estimate_curvature(problem: "ProgramProblem", position: Position) -> np.ndarray:
    """Return (B, P) a positive estimate of the diagonal of Q's negative Hessian.

    A variable's curvature is the size of the Hessian times a random change of that variable alone.
    """
    names, rng = problem.bound.coordinate_names, np.random.default_rng(0)
    masks = np.array([names == name for name in problem.bound.shapes])
    probes = rng.uniform(0.5, 1.5, (PROBE_COUNT, len(names))) * rng.choice([-1, 1], (PROBE_COUNT, len(names)))
    gradient, products = problem.multiply_hessian(position, (probes[:, None] * masks).reshape(-1, len(names)))
    products = np.where(masks, products.reshape(len(products), PROBE_COUNT, *masks.shape), 0).sum(2)
    return floor_curvature(problem, position, gradient, np.sqrt((products**2).sum(1) / (probes**2).sum(0)))


def floor_curvature(
    problem: "ProgramProblem", position: Position, gradient: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """Raise `curvature` (B, P) where it is 0, and where it would let a logarithm move by more than `MAX_LOG_STEP`."""
    is_bounded, curvature = problem.bound.is_bounded, zero_nonfinite(curvature)
    max_step = np.where(is_bounded, MAX_LOG_STEP, 1 + abs(position.coordinates))
    floor = zero_nonfinite(abs(gradient)) / max_step
    curvature = np.where(is_bounded | (curvature == 0), np.maximum(curvature, floor), curvature)
    return np.where(curvature > 0, curvature, 1 / max_step**2)


def measure_change(problem: "ProgramProblem", change: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return (B,) the largest entry of `change`, in standard errors from one row, or in nats for a logarithm."""
    inverse_errors = np.sqrt(curvature / problem.data.total_weight[:, None])
    return abs(change * np.maximum(inverse_errors, problem.bound.is_bounded)).max(-1)


class ProgramObjective:
    """The `DifferentiableObjective` of one copy of a program."""

    def __init__(self, problem: "ProgramProblem") -> None:
        self.problem, self.resolution = problem, problem.data.eps / 8
        # A logarithm stops short of overflow, or a diverging one would approach it in ever smaller steps.
        max_log = 0.9 * np.log(torch.finfo(problem.bound.structure.dtype).max)
        self.limits = np.where(problem.bound.is_bounded, max_log, np.inf)
        self.cached_curvature: tuple[Position, np.ndarray] | None = None

    def evaluate(self, parameters: Position) -> tuple[float, np.ndarray]:
        state = self.problem.evaluate(parameters)
        assert state.statistics is not None
        return state.objective.item(), state.statistics.gradient / self.problem.data.total_weight

    def compute_preconditioner(self, parameters: Position) -> np.ndarray:
        """It is cached while the position stays within one standard error."""
        cached = self.cached_curvature
        if (
            cached is None
            or measure_change(self.problem, parameters.coordinates - cached[0].coordinates, cached[1]) > 1
        ):
            cached = self.cached_curvature = parameters, estimate_curvature(self.problem, parameters)
        return np.sqrt(self.problem.data.total_weight / cached[1])

    def apply_change(self, origin: Position, change: np.ndarray) -> Position:
        return Position((origin.coordinates + change).clip(-self.limits, self.limits))

    def find_active_coordinates(self, origin: Position, parameters: Position) -> np.ndarray:
        return abs(parameters.coordinates) < self.limits
