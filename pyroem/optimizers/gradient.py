"""MAP by autograd through the Pyro model, with any `torch.optim` optimiser."""

from dataclasses import dataclass

import numpy as np

from pyroem.optimizers.torch_adapter import OptimizerFactory, TorchOptimizerAdapter
from pyroem.problems import Problem, State
from pyroem.utils import batches, checks

# Curvature estimated from the first, long steps would send L-BFGS into other basins of attraction.
_WARM_UP_STEP_COUNT = 6


@dataclass(frozen=True)
class GradientMAP:
    """Gradient ascent on log p(x, θ).

    The optimiser minimises the loss per row, in coordinates scaled by each parameter's standard error from one row.
    The learning rate is therefore independent of the data's size and units: about 0.05 for Adam.

    Args:
        optimizer: a `torch.optim` class, or a function from a list of tensors to an optimiser, such
            as `functools.partial(torch.optim.Adam, lr=0.05)`. By default, L-BFGS with a line search.
        max_iter: the maximum number of steps.
        tol: as for `EM`.
        enumerate: marginalise the assignments with `TraceEnum_ELBO` instead of the kernel. Much slower.
        guard: backtrack if a step would lower the objective. If False, the decrease is recorded and the fit continues.
        scaled: if False, optimise the unscaled logits, means and log-variances, as in a hand-written Pyro model.
    """

    optimizer: OptimizerFactory | None = None
    max_iter: int = 5000
    tol: float | None = None
    enumerate: bool = False
    guard: bool = True
    scaled: bool = True

    def __post_init__(self) -> None:
        if self.optimizer is not None and (
            not callable(self.optimizer) or type(self.optimizer).__module__.startswith("pyro.")
        ):
            raise TypeError(
                "optimizer must create a torch optimiser from a list of tensors, as torch.optim.Adam or "
                f"lambda p: torch.optim.Adam(p, lr=0.05) does, but is {self.optimizer!r}"
            )
        checks.validate_integer("max_iter", self.max_iter, 0)
        if self.tol is not None:
            checks.validate_positive("tol", self.tol, allow_zero=True)

    @property
    def may_dip(self) -> bool:
        """Whether the loop accepts a step that lowers the objective."""
        return not self.guard

    def init[P, S](self, problem: Problem[P, S], start: P) -> State[P, S]:
        """Create a torch optimiser for each mixture, and compute the first gradient."""
        adapters = [
            TorchOptimizerAdapter(
                problem.select_mixtures(index).build_objective(self.enumerate),
                batches.take(start, index),
                factory=self.optimizer,
                use_backtracking=self.guard,
                warm_up_step_count=_WARM_UP_STEP_COUNT if self.optimizer is None else 0,
                use_preconditioner=self.scaled,
            )
            for index in np.arange(problem.data.batch_size)[:, None]
        ]
        return self._build_state(problem, adapters)

    def step[P, S](self, problem: Problem[P, S], state: State[P, S]) -> State[P, S]:
        """One step of each mixture's torch optimiser."""
        for adapter in state.memory:
            adapter.step()
        return self._build_state(problem, state.memory)

    def _build_state[P, S](self, problem: Problem[P, S], adapters: list[TorchOptimizerAdapter]) -> State[P, S]:
        parameters = batches.concatenate([adapter.current.parameters for adapter in adapters])
        tolerance = problem.get_tolerance(self.tol)
        objective, expected_gain = np.array([adapter.get_progress(tolerance) for adapter in adapters]).T
        return State(parameters, objective, expected_gain=expected_gain, memory=adapters)
