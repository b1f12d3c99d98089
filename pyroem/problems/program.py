"""A Pyro program bound to its rows, evaluated at a batch of positions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyroem.data import Data
from pyroem.diagnostics import Diagnosis
from pyroem.distributions import SphericalMixture
from pyroem.problems.program_diagnosis import build_term_data, diagnose_terms, format_term_collapse
from pyroem.problems.program_objective import BOUNDARY_COORDINATE, Position, ProgramObjective
from pyroem.problems.protocol import MIN_TOLERANCE, Problem, State
from pyroem.programs.binding import BoundProgram
from pyroem.programs.density import Density
from pyroem.programs.terms import Expectation, SphericalTerm
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy, zero_nonfinite

_MAX_BATCH_ELEMENT_COUNT = 2**18  # in one temporary of a batched run; beyond it, the overhead of a run is negligible
_MAX_PRODUCT_ELEMENT_COUNT = 2**20  # the same for a batch of Hessian-vector products


class ProgramStatistics(NamedTuple):
    gradient: np.ndarray  # (B, P) of the objective, which is also Q's under the position's own responsibilities
    log_likelihood: np.ndarray  # (B,) of the mixture terms


type ProgramState = State[Position, ProgramStatistics]


@dataclass(frozen=True, eq=False)
class ProgramProblem(Problem[Position, ProgramStatistics]):
    """B copies of one program. The objective is log p(x, θ), with no Jacobian, or with `expectations` it is Q."""

    bound: BoundProgram
    data: Data  # the rows of the heaviest term
    term_data: list[Data]
    element_count: int  # the size of one run's largest temporaries
    max_batch_size: int  # of one run under `torch.vmap`; 1 if the program is large or cannot be batched
    expectations: list[list[Expectation]] | None = None  # for each copy and term
    row_multipliers: list[list[Tensor]] | None = None  # for each copy and term, a factor of the rows' weights

    @classmethod
    @torch.inference_mode(False)
    def from_program(cls, bound: BoundProgram) -> Self:
        """Return the problem of one copy."""
        terms = bound.compute_density(bound.initial_coordinates).terms
        term_data = [build_term_data(term, bound.structure.dtype) for term in terms]
        data = max(term_data, key=lambda data: data.total_weight.item())
        data = replace(data, counter=type(data.counter)())  # it counts runs, and not the passes of the diagnosis
        element_count = sum(term.element_count for term in terms)
        problem = cls(bound, data, term_data, element_count, max(1, _MAX_BATCH_ELEMENT_COUNT // element_count))
        try:
            if problem.max_batch_size > 1:
                with torch.no_grad():
                    pair = torch.from_numpy(bound.initial_coordinates).expand(2, -1)
                    problem._map_runs(_compute_q_and_objective, pair)
        except (RuntimeError, TypeError, ValueError):  # the program branches on a value, or calls `item`
            return replace(problem, max_batch_size=1)
        return problem

    @property
    def is_batchable(self) -> bool:
        return True

    @property
    def initial_position(self) -> Position:
        """The same for each copy."""
        return Position(np.tile(self.bound.initial_coordinates, (self.data.batch_size, 1)))

    def select_mixtures(self, index: np.ndarray) -> Self:
        expectations, multipliers = batches.take(self.expectations, index), batches.take(self.row_multipliers, index)
        return replace(
            self, data=self.data.select_mixtures(index), expectations=expectations, row_multipliers=multipliers
        )

    def with_copies(self, count: int) -> Self:
        """Return the problem of `count` copies of the first one."""
        return self.select_mixtures(np.zeros(count, int))

    @torch.inference_mode(False)
    def with_responsibilities(self, density: Density, responsibilities: list[list[Tensor]]) -> Self:
        """Return the problem of maximising Q. `responsibilities` has a weighted (K, *rows) for each copy and term."""
        problem = self if self.data.batch_size == len(responsibilities) else self.with_copies(len(responsibilities))
        # `clone` converts an inference tensor, which autograd refuses.
        expectations = [[Expectation(torch.zeros(()), each.clone()) for each in copy] for copy in responsibilities]
        if self.max_batch_size == 1:
            expectations = [[t.summarize(e) for t, e in zip(density.terms, copy, strict=True)] for copy in expectations]
        return replace(problem, expectations=expectations)

    def evaluate(self, parameters: Position) -> ProgramState:
        """Where the program is not defined, the objective is −∞."""

        def differentiate(problem: Self, coordinates: Tensor) -> tuple[Tensor, ...]:
            q, objective, log_likelihood = problem._map_runs(_compute_q_and_objective, coordinates.requires_grad_())
            return objective, log_likelihood, *torch.autograd.grad(q.sum() + 0 * coordinates.sum(), coordinates)

        objective, log_likelihood, gradient = self._map_chunks(differentiate, parameters, [(), (), None])
        objective = np.where(np.isfinite(objective) & np.isfinite(gradient).all(-1), objective, -np.inf)
        return State(parameters, objective, ProgramStatistics(zero_nonfinite(gradient), log_likelihood))

    def multiply_hessian(
        self, parameters: Position, directions: np.ndarray, is_marginal: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient (B, P), and the products (B, V, P) of Q's Hessian with `directions` (V, P).

        With `is_marginal`, the Hessian is the objective's.
        """

        def multiply(problem: Self, coordinates: Tensor) -> tuple[Tensor, ...]:
            function = _compute_marginal_objective if is_marginal else _compute_q_and_objective
            value = problem._map_runs(function, coordinates.requires_grad_())[0].sum() + 0 * coordinates.square().sum()
            (gradient,) = torch.autograd.grad(value, coordinates, create_graph=True)

            def multiply_direction(direction: Tensor) -> Tensor:
                return torch.autograd.grad(gradient, coordinates, direction.expand_as(gradient), retain_graph=True)[0]

            chunk_size = _MAX_PRODUCT_ELEMENT_COUNT // (len(coordinates) * self.element_count)
            if self.max_batch_size == 1:
                return gradient, torch.stack([*map(multiply_direction, torch.from_numpy(directions))], 1)
            return gradient, torch.vmap(multiply_direction, out_dims=1, chunk_size=chunk_size)(
                torch.from_numpy(directions)
            )

        gradient, products = self._map_chunks(multiply, parameters, [None, directions.shape])
        return gradient, products

    def compute_responsibilities(self, parameters: Position) -> list[list[Tensor]]:
        """Return the weighted responsibilities (K, *rows) of each copy and term."""

        def compute(density: Density, _: Any) -> tuple[Tensor, ...]:
            return tuple(term.log_joint.softmax(0) * term.weight for term in density.terms)

        with torch.inference_mode(False), torch.no_grad():
            chunks = [
                problem._map_runs(compute, chunk) for problem, chunk in self._split(parameters, self.max_batch_size)
            ]
        return [list(copy) for chunk in chunks for copy in zip(*chunk, strict=True)]

    def compute_values(self, parameters: Position) -> dict[str, Tensor]:
        """Return the value (B, ...) of each latent variable."""
        with torch.inference_mode(False), torch.no_grad():
            coordinates = torch.tensor(parameters.coordinates)
            if self.max_batch_size > 1:
                compute = torch.vmap(lambda row: self.bound.compute_trace(row).values, chunk_size=self.max_batch_size)
                return compute(coordinates)
            values = [self.bound.compute_trace(row).values for row in coordinates]
        return {name: torch.stack([each[name] for each in values]) for name in values[0]}

    def _split(self, parameters: Position, chunk_size: int) -> list[tuple[Self, Tensor]]:
        coordinates = torch.tensor(parameters.coordinates)
        if len(coordinates) <= chunk_size:
            return [(self, coordinates)]
        indices = np.array_split(np.arange(len(coordinates)), math.ceil(len(coordinates) / chunk_size))
        return [(self.select_mixtures(index), coordinates[index]) for index in indices]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _map_chunks(
        self,
        function: Callable[[Self, Tensor], tuple[Tensor, ...]],
        parameters: Position,
        result_shapes: list[tuple[int, ...] | None],
        chunk_size: int | None = None,
    ) -> list[np.ndarray]:
        """Concatenate the results of `function(problem, coordinates)`, which are NaN where the program raises.

        `result_shapes` are those for one position. None stands for (P,).
        """
        results = []
        for problem, coordinates in self._split(parameters, chunk_size or self.max_batch_size):
            try:
                results.append([*map(to_numpy, function(problem, coordinates))])
            except (ValueError, torch.linalg.LinAlgError):  # a distribution has refused a parameter that overflowed
                if len(coordinates) > 1:
                    results.append(problem._map_chunks(function, Position(to_numpy(coordinates)), result_shapes, 1))
                else:
                    shapes = [coordinates.shape[1:] if shape is None else shape for shape in result_shapes]
                    results.append([np.full((1, *shape), np.nan) for shape in shapes])
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _map_runs(
        self, function: Callable[[Density, list[Expectation] | None], tuple[Tensor, ...]], coordinates: Tensor
    ) -> tuple[Tensor, ...]:
        """Stack the results of `function(density, expectations)` for each of `coordinates` (B, P), in one run."""

        def run(row: Tensor, expectations: list[Expectation] | None, multipliers: list[Tensor] | None) -> Any:
            density = self.bound.run(row)[1]
            return function(density.reweight(multipliers) if multipliers else density, expectations)

        def run_batched(row: Tensor, responsibilities: list[Tensor], multipliers: list[Tensor]) -> Any:
            return run(row, [Expectation(torch.zeros(()), each) for each in responsibilities], multipliers)

        self.data.counter.row_count += self.data.row_count
        if len(coordinates) == 1:
            arguments: Any = (inputs and inputs[0] for inputs in (self.expectations, self.row_multipliers))
            return tuple(result[None] for result in run(coordinates[0], *arguments))
        responsibilities = [[each.responsibilities for each in copy] for copy in self.expectations or ()]
        stacked = (
            [*map(torch.stack, zip(*inputs, strict=True))] for inputs in (responsibilities, self.row_multipliers or ())
        )
        return torch.vmap(run_batched)(coordinates, *stacked)

    def build_objective(self, enumerate_assignments: bool = False) -> ProgramObjective:
        return ProgramObjective(self)

    def compute_density(self, position: Position) -> Density:
        """One run of the program at the first position, without gradients."""
        self.data.counter.row_count += self.data.row_count
        return self.bound.compute_density(position.coordinates[0])

    def diagnose(self, parameters: Position, statistics: ProgramStatistics | None = None) -> Diagnosis:
        densities = (self.compute_density(Position(row[None])) for row in parameters.coordinates)
        with np.errstate(all="ignore"):
            return batches.concatenate([diagnose_terms(density.terms, self.term_data) for density in densities])

    def format_collapse(
        self, parameters: Position, statistics: ProgramStatistics, diagnosis: Diagnosis, is_warm: bool
    ) -> str:
        return format_term_collapse(self.compute_density(parameters).terms, diagnosis)

    def get_tolerance(self, tol: float | None) -> float:
        """The default is larger in float32, since a program's rounding errors do not cancel."""
        return max(MIN_TOLERANCE, 2 * self.data.eps) if tol is None else tol

    def build_mixture(self, parameters: Position) -> SphericalMixture | None:
        term, *other_terms = self.compute_density(parameters).terms
        return term.mixture.unexpanded() if isinstance(term, SphericalTerm) and not other_terms else None

    def build_values(self, parameters: Position) -> dict[str, Tensor]:
        with torch.inference_mode(False), torch.no_grad():
            return self.bound.compute_trace(torch.tensor(parameters.coordinates[0])).values

    def require_maximum(self, position: Position) -> None:
        """Raise ValueError if a variable diverges at `position`, unless a collapsed component is the cause."""
        if (name := self.find_unbounded_variable(position)) and not self.diagnose(position).is_collapsed.any():
            raise ValueError(
                f"The program has no maximum: its density grows without bound as {name!r} approaches the boundary "
                f"of its support. Put a prior on {name!r} that vanishes there, or use fewer components."
            )

    def find_unbounded_variable(self, position: Position, probe_step: float = 2, min_change: float = 0.1) -> str | None:
        """Return the name of a variable if the objective keeps rising towards the boundary of its support.

        A logarithm or logit of magnitude above `BOUNDARY_COORDINATE` is moved by `probe_step` in each direction.
        Changes of the objective below `min_change` nats are ignored.
        """
        (coordinates,), names = position.coordinates, self.bound.coordinate_names
        directions = np.sign(coordinates) * (self.bound.is_bounded & (abs(coordinates) > BOUNDARY_COORDINATE))
        for name in dict.fromkeys(names[directions != 0].tolist()):
            probes = coordinates + probe_step * np.outer([-1, 0, 1], directions * (names == name))
            inner_objective, objective, outer_objective = self.with_copies(3).evaluate(Position(probes)).objective
            threshold = objective - min_change
            if inner_objective < threshold and not -math.inf < outer_objective < threshold:
                return name
        return None


def _compute_q_and_objective(density: Density, frozen: list[Expectation] | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return Q, the objective and the terms' log-likelihood. Under `frozen` expectations, the objective is Q."""
    expectations = frozen or [term.e_step() for term in density.terms]
    log_prior: Any = sum(density.sum_others().values())
    q = sum((term.compute_q(each) for term, each in zip(density.terms, expectations, strict=True)), log_prior)
    log_likelihood: Any = q.detach() if frozen else sum(each.log_likelihood for each in expectations)
    return q, log_likelihood if frozen else log_likelihood + log_prior, log_likelihood


def _compute_marginal_objective(density: Density, _: Any) -> tuple[Tensor]:
    parts = [*density.sum_others().values(), *(term.compute_log_likelihood() for term in density.terms)]
    return (sum(parts[1:], parts[0]),)
