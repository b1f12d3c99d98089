"""The problem that a fit solved, rebuilt from the user's data, for the tools that measure its uncertainty."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters
from pyroem.data import Data, Source, open_source
from pyroem.fitting import Fit
from pyroem.fitting.base import BaseFit
from pyroem.fitting.program_arguments import attach_labels
from pyroem.fitting.programs import ProgramFit
from pyroem.fitting.results import HardFit
from pyroem.fitting.variational import VariationalFit
from pyroem.initialization import anchor_background, initialize_from_mixture
from pyroem.optimizers import rounding
from pyroem.problems import MixtureProblem, ProgramProblem
from pyroem.problems.mixture import require_counts
from pyroem.programs.binding import BoundProgram, map_items
from pyroem.utils.arrays import disable_autograd_and_autocast, to_numpy


def require_map_fit(subject: str, fit: Any) -> None:
    """Raise TypeError or ValueError unless `fit` is a point estimate with no collapsed component."""
    if not isinstance(fit, BaseFit):
        raise TypeError(f"fit must be the result of pyroem.fit, not {type(fit).__name__}. Call {subject}(x, fit).")
    if isinstance(fit, HardFit):
        raise TypeError(
            f"fit is from HardEM, whose estimates do not maximise the likelihood. For {subject}, fit by EM."
        )
    if isinstance(fit, VariationalFit):
        raise TypeError(f"fit is a VariationalFit, whose uncertainty is in fit.posterior. For {subject}, fit by EM.")
    if fit.collapsed.any():
        remedy = "put a prior on their scale" if isinstance(fit, ProgramFit) else "set min_variance"
        raise ValueError(
            f"{subject} requires a fit without collapsed components, but fit.collapsed is True at indices "
            f"{fit.collapsed.nonzero().squeeze(-1).tolist()}. Refit with fewer components, or {remedy}."
        )


def open_fitted_rows(x: Any, fit: Fit, sample_weight: Any, labels: Any) -> Source:
    """Open x as `fit` was given it."""
    is_batched, device = bool(fit.mixture.batch_shape), fit.mixture.means.device
    return open_source(
        x, sample_weight, labels, batched=is_batched, missing=fit.missing, device=device, columns=fit.columns
    )


def rebind_mixture(subject: str, source: Source, fit: Fit, copies: int = 1) -> tuple[MixtureProblem, Parameters]:
    """Return the problem and the fitted parameters. Raises ValueError if `fit` was not fitted to `source`."""
    problem = MixtureProblem.from_source(fit.model, source, copies)
    require_counts(subject, problem.data.total_weight, problem.data.row_count, fit.free_parameters)
    with disable_autograd_and_autocast(source.device):
        if fit.mixture.background is not None:
            problem = anchor_background(problem, fit.mixture)
        parameters = initialize_from_mixture(problem, fit.mixture)
        _require_same_data(problem.data, problem.data.compute_statistics(parameters).log_likelihood, fit)
    return problem, parameters


@torch.inference_mode(False)
def rebind_program(
    subject: str, x: Any, fit: ProgramFit, sample_weight: Any, labels: Any, needs_groups: bool = False
) -> ProgramProblem:
    """Return the problem, whose initial position is the fit. It is in float64 if the program can run so."""
    if sample_weight is not None:
        raise ValueError("A program does not combine with sample_weight. For row weights, use poutine.scale.")
    bound = attach_labels(fit.bind(x, needs_groups=needs_groups), labels)
    problem = ProgramProblem.from_program(bound)
    require_counts(subject, fit.observations, fit.rows, fit.free_parameters)
    log_likelihood = problem.compute_density(problem.initial_position).compute_log_likelihood()
    _require_same_data(problem.data, to_numpy(log_likelihood), fit)
    if bound.structure.dtype != torch.float64:
        with contextlib.suppress(RuntimeError):  # as on a product with a float32 matrix outside x
            return ProgramProblem.from_program(_promote_to_float64(bound))
    return problem


def _promote_to_float64(bound: BoundProgram) -> BoundProgram:
    def promote(item: Any) -> Any:
        return item.double() if isinstance(item, Tensor) and item.is_floating_point() else item

    unknowns = {
        name: v._replace(initial_value=v.initial_value.double()) for name, v in bound.structure.unknowns.items()
    }
    return replace(bound, x=map_items(promote, bound.x), structure=bound.structure._replace(unknowns=unknowns))


def _require_same_data(data: Data, actual: np.ndarray, fit: BaseFit, rtol: float = 1e-6) -> None:
    """Raise ValueError unless `actual` is `fit.log_likelihood`. `rtol` allows for the rounded parameters."""
    expected = to_numpy(fit.log_likelihood).ravel()
    if not (
        abs(actual - expected) <= rounding.compute_error_bound(data) * data.total_weight + rtol * abs(expected)
    ).all():
        raise ValueError(
            f"x is not the data that fit was fitted to: its log-likelihood is {actual}, but fit.log_likelihood is "
            f"{expected}. Pass the same x, sample_weight and labels."
        )
