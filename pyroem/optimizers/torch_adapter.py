"""Maximises a `DifferentiableObjective` with a `torch.optim` optimiser, with preconditioning and backtracking."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.optimizers import rounding
from pyroem.problems import DifferentiableObjective
from pyroem.utils.arrays import to_numpy

OptimizerFactory = Callable[[list[Tensor]], torch.optim.Optimizer]

_RESET_EVALUATION_COUNT = 8  # a step that needs more evaluations shows that the optimiser's state is stale


class _Evaluation(NamedTuple):
    """The objective at one point."""

    change: np.ndarray  # from the origin, in preconditioned coordinates
    parameters: Any
    value: float
    gradient: np.ndarray  # per row, in the objective's coordinates
    scaled_gradient: np.ndarray  # per row, with respect to `change`


class TorchOptimizerAdapter:
    """Runs a torch optimiser on one mixture, since such an optimiser has mutable state and no batch dimension.

    Args:
        initial_evaluation: the value and gradient at `start`, if they are already computed.
        factory: creates the optimiser. The default is L-BFGS with a line search.
        use_backtracking: halve each step until the objective increases.
        warm_up_step_count: the number of initial steps that each use a new optimiser.
        use_preconditioner: scale the coordinates by `objective.compute_preconditioner`.
    """

    def __init__(
        self,
        objective: DifferentiableObjective[Any, Any],
        start: Any,
        initial_evaluation: tuple[float, np.ndarray] | None = None,
        factory: OptimizerFactory | None = None,
        use_backtracking: bool = True,
        warm_up_step_count: int = 0,
        use_preconditioner: bool = True,
    ) -> None:
        self.objective = objective
        self.data = objective.problem.data
        self.total_weight = self.data.total_weight.item()
        self.factory = factory or _create_lbfgs
        self.use_backtracking = use_backtracking
        self.use_preconditioner = use_preconditioner
        self.warm_up_countdown = warm_up_step_count
        self.step_scale = 1.0
        self.is_stalled = False
        self._create_optimizer(start, *initial_evaluation or objective.evaluate(start))

    @torch.inference_mode(False)
    def _create_optimizer(self, origin: Any, value: float, gradient: np.ndarray) -> None:
        """Create a new optimiser, whose coordinates are centred and preconditioned at `origin`."""
        self.origin, self.is_optimizer_new = origin, True
        self.scale = (
            self.objective.compute_preconditioner(origin) if self.use_preconditioner else np.ones_like(gradient)
        )
        self.current = _Evaluation(np.zeros_like(self.scale), origin, value, gradient, gradient * self.scale)
        self.change = torch.from_numpy(np.zeros(self.scale.shape)).requires_grad_()
        self.optimizer = self.factory([self.change])

    def _reset_optimizer(self) -> None:
        self._create_optimizer(self.current.parameters, self.current.value, self.current.gradient)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def step(self) -> None:
        """Take one step, or set `is_stalled` if no step increases the objective."""
        self.is_stalled |= bool(self._estimate_gain_per_row() < self.objective.resolution)
        while not self.is_stalled:
            is_first_step, self.is_optimizer_new = self.is_optimizer_new, False
            self.evaluations = [self.current]
            self.optimizer.step(self._compute_loss)  # type: ignore[arg-type]
            accepted = self._backtrack_step() if self.use_backtracking else self._evaluate_change()
            if accepted is not None and accepted.value == -math.inf:
                self.current = accepted  # without backtracking, the step has left the domain, which fails the fit
                return
            if accepted is not None:
                self.current = accepted
                self.warm_up_countdown -= 1
                if self._needs_reset():
                    self._reset_optimizer()
                return
            # Momentum or stale curvature may be the cause, so retry once with a new optimiser.
            self.is_stalled = is_first_step
            if not is_first_step:
                self._reset_optimizer()

    def _needs_reset(self) -> bool:
        """Whether warm-up is in progress, or the optimiser's state or coordinates are stale."""
        if self.warm_up_countdown > 0 or len(self.evaluations) > _RESET_EVALUATION_COUNT:
            return True
        # A variance whose coordinate is below its floor has no scaled gradient, even when it should increase.
        if ((self.current.gradient > 0) & (self.current.scaled_gradient == 0)).any():
            return True
        if not self.use_preconditioner:
            return False
        return abs(np.log(self.objective.compute_preconditioner(self.current.parameters) / self.scale)).max() > 1

    def _backtrack_step(self) -> _Evaluation | None:
        """Halve the optimiser's step until the objective increases. Returns None if it never does."""
        step = to_numpy(self.change) - self.current.change
        linear_gain = (self.current.scaled_gradient * step).sum()
        min_gain = self.data.eps / 1024  # nats per row: no pass can resolve a smaller gain
        step_scale = min(1.0, 2 * self.step_scale)
        while step_scale * linear_gain > min_gain and math.isfinite(linear_gain):
            if step_scale < 1:
                self.change.data = torch.from_numpy(self.current.change + step_scale * step).contiguous()
            if (evaluation := self._evaluate_change()).value > self.current.value:
                self.step_scale = step_scale
                return evaluation
            step_scale /= 2
        self.step_scale = 1.0
        return None

    def _compute_loss(self) -> Tensor:
        """The optimiser's closure: set the gradient, and return the loss per row relative to `self.current`."""
        evaluation = self._evaluate_change()
        self.change.grad = torch.from_numpy(-evaluation.scaled_gradient).contiguous()
        loss = (self.current.value - evaluation.value) / self.total_weight
        max_loss = 1e10  # a line search backtracks from this, whereas NaN would corrupt its state
        return self.change.new_tensor(loss if loss < max_loss else max_loss)

    def _evaluate_change(self) -> _Evaluation:
        """Evaluate the objective at `self.change`. Results are cached within a step."""
        change = to_numpy(self.change).copy()
        for evaluation in self.evaluations:
            if (evaluation.change == change).all():
                return evaluation
        parameters = self.objective.apply_change(self.origin, change * self.scale)
        value, gradient = self.objective.evaluate(parameters)
        scaled_gradient = gradient * self.scale * self.objective.find_active_coordinates(self.origin, parameters)
        self.evaluations.append(_Evaluation(change, parameters, value, gradient, scaled_gradient))
        return self.evaluations[-1]

    def _estimate_gain_per_row(self) -> float:
        """The gain of a step of EM's length."""
        return np.square(self.current.scaled_gradient).sum() / 2

    def get_progress(self, tolerance: float) -> tuple[float, float]:
        """The objective's value, and the expected gain of a step of EM's length, in nats.

        The value is NaN if the optimiser has stalled though that gain exceeds `tolerance` nats per row.
        """
        gain_per_row = self._estimate_gain_per_row()
        if not self.is_stalled:
            return self.current.value, gain_per_row * self.total_weight
        is_converged = gain_per_row <= max(rounding.compute_error_bound(self.data), tolerance)
        return self.current.value if is_converged else math.nan, 0.0


def _create_lbfgs(parameters: list[Tensor]) -> torch.optim.Optimizer:
    # The loop decides when to stop. `max_eval` defaults to 1 when `max_iter` is 1, which prevents any step.
    # A larger `max_eval` or `history_size` saved no passes.
    return torch.optim.LBFGS(
        parameters,
        max_iter=1,
        max_eval=20,
        history_size=30,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )
