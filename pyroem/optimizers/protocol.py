"""What the loop needs of an optimiser."""

from typing import Any, Protocol

from pyroem.optimizers.em import EM
from pyroem.problems import Problem, State


class Optimizer(Protocol):
    """What `fit`, `compare` and the validation suite need of an optimiser. It works on NumPy arrays.

    A step that lowers the objective is undone and fails the fit, unless the optimiser has `may_dip = True`.
    """

    @property
    def max_iter(self) -> int:
        """The maximum number of steps."""

    @property
    def tol(self) -> float | None:
        """The gain that may be left, in nats per row, or None for the default."""

    def init(self, problem: Problem[Any, Any], start: Any) -> State[Any, Any]:
        """The state at `start`, such as `problem.evaluate(start)`."""

    def step(self, problem: Problem[Any, Any], state: State[Any, Any]) -> State[Any, Any]:
        """The next state. Its objective should be no lower."""


def is_hard(optimizer: Any) -> bool:
    """Whether the optimiser's objective is the classification likelihood."""
    return getattr(optimizer, "is_hard", False)


def is_variational(optimizer: Any) -> bool:
    """Whether the optimiser's objective is the ELBO."""
    return getattr(optimizer, "is_variational", False)


def as_optimizer(optimizer: Any) -> Optimizer:
    """Validate the user's argument. None is `EM()`."""
    if optimizer is None:
        return EM()
    if isinstance(optimizer, type) or not all(hasattr(optimizer, name) for name in ("init", "step", "max_iter", "tol")):
        raise TypeError(f"optimizer must be pyroem.EM() or pyroem.GradientMAP(a torch optimiser), not {optimizer!r}")
    return optimizer
