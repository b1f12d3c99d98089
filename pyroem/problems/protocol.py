"""What the optimisers and the fitting pipeline need of a problem.

`P` is the type of a batch of parameters, and `S` that of the E-step's result. Both are named tuples or lists with one
entry per mixture, so that `utils.batches` can index them.
"""

from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor
from typing_extensions import TypeVar

from pyroem.core import Parameters, Statistics
from pyroem.data import Data
from pyroem.diagnostics import Diagnosis
from pyroem.distributions import SphericalMixture

P = TypeVar("P", default=Parameters)
S = TypeVar("S", default=Statistics)

MIN_TOLERANCE = 1e-8  # nats per row


class State(NamedTuple, Generic[P, S]):
    """An optimiser's iterate, for each of B mixtures. Every array is NumPy's."""

    parameters: P
    objective: np.ndarray  # (B,) log p(x, θ) at the parameters
    statistics: S | None = None  # at the parameters, if the optimiser has them
    expected_gain: np.ndarray | None = None  # (B,) the optimiser's estimate of the nats that are left
    memory: Any = None  # the optimiser's own: arrays and lists with one entry per mixture, in named tuples


class Problem(Protocol[P, S]):
    """An objective to maximise for each of B mixtures."""

    if TYPE_CHECKING:  # at run time, a property here would block a field of this name in a subclass

        @property
        def data(self) -> Data:
            """The rows. Their total weight scales the tolerances."""

    @property
    def is_batchable(self) -> bool:
        """Whether several starts are best optimised as one batch."""

    def evaluate(self, parameters: P) -> State[P, S]:
        """The E-step and the objective."""

    def build_objective(self, enumerate_assignments: bool = False) -> "DifferentiableObjective[P, S]":
        """The objective in unconstrained coordinates, for the optimisers that follow gradients."""

    def diagnose(self, parameters: P, statistics: S) -> Diagnosis:
        """The collapsed components, and the penalty."""

    def compute_score(self, objective: np.ndarray, diagnosis: Diagnosis) -> np.ndarray:
        """(B,) the penalised objective, which ranks proposals and restarts."""
        return objective - diagnosis.penalty

    def format_collapse(self, parameters: P, statistics: S, diagnosis: Diagnosis, is_warm: bool) -> str:
        """The text of a `CollapseWarning`. `is_warm` says that the user passed the start."""

    def get_tolerance(self, tol: float | None) -> float:
        """The nats per row that a converged fit may have left to gain: `tol`, or the default."""

    def select_mixtures(self, index: np.ndarray) -> Self:
        """The problem of the mixtures at `index`, which may repeat."""

    def build_mixture(self, parameters: P) -> SphericalMixture | None:
        """The distribution of the rows as the user receives it, if that is one `SphericalMixture`."""

    def build_values(self, parameters: P) -> dict[str, Tensor]:
        """The value of each latent site and `pyro.param`."""


class Iterate(NamedTuple):
    """What is known at one point. Each field has shape (B, coordinates)."""

    position: np.ndarray
    gradient: np.ndarray
    inverse_information: np.ndarray


class DifferentiableObjective(Protocol[P, S]):
    """The objective, or Q, over unconstrained coordinates, as the optimisers that follow gradients need it."""

    @property
    def problem(self) -> Problem[P, S]: ...

    @property
    def resolution(self) -> float:
        """The gain per row from a step of EM's length, below which a step is not worth evaluating."""

    def evaluate(self, parameters: P) -> tuple[float, np.ndarray]:
        """The value for one mixture, and its gradient per row."""

    def compute_preconditioner(self, parameters: P) -> np.ndarray:
        """Each coordinate's standard error from one row."""

    def apply_change(self, origin: P, change: np.ndarray) -> P:
        """The projection of `origin + change` onto the constraints."""

    def find_active_coordinates(self, origin: P, parameters: P) -> np.ndarray | float:
        """1 for each coordinate that still changes the parameters after a move, and 0 for those below a floor."""
