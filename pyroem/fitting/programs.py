"""`ProgramFit`: the result of fitting a Pyro program."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyroem.data.frames import Columns, get_column_indices
from pyroem.distributions import SphericalMixture
from pyroem.fitting.base import BaseFit
from pyroem.fitting.program_arguments import get_argument_columns, to_program_argument
from pyroem.fitting.summary import format_vector
from pyroem.model.evaluation import Program
from pyroem.optimizers.solution import STATUSES, Solution
from pyroem.problems import Position, ProgramProblem
from pyroem.programs.binding import BoundProgram
from pyroem.programs.density import Density
from pyroem.programs.latents import LatentVariable, ProgramStructure
from pyroem.programs.terms import Term
from pyroem.utils import checks


@dataclass(frozen=True, eq=False, repr=False)
class ProgramFit(BaseFit):
    """The result of `pyroem.fit` for a program. It has the attributes of `BaseFit` too.

    A row is what has one assignment, so it may be a group of observations. `collapsed` concatenates the components of
    all the program's mixtures, and `passes` counts its runs. The methods that score rows run the program on them.

    Attributes:
        model: the program.
        mixture: the `SphericalMixture` that the program observes, or None unless there is exactly one.
        structure: the latent variables, with their fitted values as initial values.
        row_shape: the shape of one row, if x was one tensor with a row at each first index.
        argument_columns: the column names of x, or of each data frame in it.
    """

    model: Program
    mixture: SphericalMixture | None
    structure: ProgramStructure
    row_shape: tuple[int, ...] | None
    argument_columns: Any

    @property
    def values(self) -> dict[str, Tensor]:
        """Each latent site and `pyro.param` by name, for `poutine.condition` or `init_to_value`."""
        return {name: variable.initial_value.clone() for name, variable in self.unknowns.items()}

    @property
    def unknowns(self) -> dict[str, LatentVariable]:
        """The latent sites, with their supports at the fitted values."""
        return self.structure.unknowns

    @property
    def columns(self) -> Columns | None:
        """The names of the fitted columns, if x was a data frame."""
        return None if isinstance(self.argument_columns, dict) else self.argument_columns

    @property
    def free_parameters(self) -> int:
        """The number of scalars in all the latent variables, less those that their supports determine."""
        return sum(variable.degrees_of_freedom for variable in self.unknowns.values())

    def log_prob(self, x: Any, *, program: Program | None = None) -> Tensor:
        """log p(row | θ) of each row, summed over the sites that observe it.

        `program` replaces `model`, for example with the same program bound to the covariates of x.
        """
        density = self._compute_density(x, program, needs_groups=True)
        log_probs = {term.name: term.log_prob() for term in density.terms}
        for site, values, term in density.list_row_sites():
            log_probs[site.name] = term.sum_to_rows(site, values[None])[0]
        row_counts = [values.numel() for values in log_probs.values()]
        if len(set(row_counts)) > 1:
            raise ValueError(f"log_prob requires equal row counts, but sites {[*log_probs]} observe {row_counts} rows")
        return torch.stack([_to_row_shape(values, density.terms[0]) for values in log_probs.values()]).sum(0)

    def responsibilities(self, x: Any, site: str | None = None, *, program: Program | None = None) -> Tensor:
        """p(component | row), shape (N, K). With several mixtures, `site` names an assignment or observed site."""
        term = self._compute_term(x, site, program)
        responsibilities = term.log_joint[: term.component_count - term.has_background].softmax(0)
        return torch.stack([_to_row_shape(values, term) for values in responsibilities], -1)

    def predict(self, x: Any, site: str | None = None, *, program: Program | None = None) -> Tensor:
        """The index of the most probable cluster of each row, shape (N,)."""
        return self.responsibilities(x, site, program=program).argmax(-1)

    def outliers(self, x: Any, site: str | None = None, *, program: Program | None = None) -> Tensor:
        """Whether each row's most probable component is a `SphericalMixture`'s background, shape (N,)."""
        term = self._compute_term(x, site, program)
        return _to_row_shape(term.log_joint.argmax(0) == term.component_count - term.has_background, term)

    def impute(self, x: Any) -> Tensor:
        """As `Fit.impute`, for a program that observes one `SphericalMixture`."""
        if self.mixture is None:
            raise TypeError("impute requires a program that observes one SphericalMixture, but fit.mixture is None")
        rows = self.mixture.impute(to_program_argument(x, self.log_likelihood.device, self.argument_columns))
        if self.columns is None or not (columns := get_argument_columns(x)):
            return rows
        return rows[:, get_column_indices(self.columns, tuple(columns))]  # back in the frame's order

    @torch.inference_mode(False)
    def bind(self, x: Any, program: Program | None = None, needs_groups: bool = False) -> BoundProgram:
        """Bind the fitted program, or `program`, to x. Its initial values are the fitted ones.

        With `needs_groups`, raise ValueError if the observations of each row are not known.
        """
        argument = to_program_argument(x, self.log_likelihood.device, self.argument_columns)
        shape = tuple(argument.shape) if isinstance(argument, Tensor) else ()
        if self.row_shape is not None and (not shape or shape[1:] != self.row_shape or not shape[0]):
            raise ValueError(f"The program was fitted to rows of shape {self.row_shape}, but x has shape {shape}")
        bound = BoundProgram(program or self.model, argument, self.structure)
        if needs_groups and self.structure.is_sequential and not bound.dependence.is_known:
            raise ValueError(
                "With one component, no run of the program shows which group an observation belongs to. "
                "Nest the plate of the observations in that of the groups."
            )
        return bound

    def _compute_density(self, x: Any, program: Program | None, needs_groups: bool = False) -> Density:
        bound = replace(self.bind(x, program, needs_groups), fixed_values=self.values)
        return bound.compute_density(bound.initial_coordinates)

    def _compute_term(self, x: Any, site: str | None, program: Program | None) -> Term:
        terms = {term.name: term for term in self._compute_density(x, program).terms}
        if site is None and len(terms) == 1:
            return next(iter(terms.values()))
        checks.validate_choice("site", site, tuple(terms))
        return terms[str(site)]

    def __repr__(self) -> str:
        lines = [
            f"Fit of a program on {self.rows:,} rows: {self.status} after {self.steps} steps ({self.passes} runs)",
            f"log-likelihood {self.log_likelihood:,.2f}, log p(x, θ) {self.history[-1]:,.2f}",
        ]
        for name, value in self.values.items():
            lines.append(f"  {name} {tuple(value.shape)}: {format_vector(value.flatten(), max_count=6)}")
        return "\n".join(lines)


def _to_row_shape(values: Tensor, term: Term) -> Tensor:
    """Reshape one value per row of `term`, without the dimensions that other plates use."""
    return values.reshape([size for size in term.shape if size > 1] or [1])


@torch.inference_mode(False)
@torch.no_grad()
def build_program_fit(problem: ProgramProblem, solution: Solution[Position, Any], x: Any) -> ProgramFit:
    """Raises ValueError if the objective has no maximum, unless a collapsed component is the cause."""
    position, bound = solution.parameters, problem.bound
    problem.require_maximum(position)
    trace, density = bound.run(torch.tensor(position.coordinates[0]))
    unknowns = {
        name: variable._replace(initial_value=trace.values[name], support=trace.supports[name])
        for name, variable in bound.structure.unknowns.items()
    }
    entropies = [-(term.log_joint.log_softmax(0).amax(0) * term.row_weights).sum().item() for term in density.terms]
    has_rows = isinstance(bound.x, Tensor) and len(bound.x) == problem.data.row_count
    to_tensor = functools.partial(torch.tensor, dtype=torch.float64, device=bound.device)
    return ProgramFit(
        log_likelihood=to_tensor(density.compute_log_likelihood().item()),
        history=to_tensor(solution.history[0]),
        status=STATUSES[solution.status.item()],
        collapsed=to_tensor(solution.diagnosis.is_collapsed[0], dtype=torch.bool),
        discount=to_tensor(solution.diagnosis.penalty.item()),
        grid=to_tensor(problem.data.summary.quantization_step.item()),
        passes=problem.data.count_passes(),
        observations=to_tensor(density.compute_sample_size()),
        entropy=to_tensor(sum(entropies)),
        rows=sum({term.row_key: term.row_weights.numel() for term in density.terms}.values()),
        model=bound.program,
        mixture=problem.build_mixture(position),
        structure=bound.structure._replace(unknowns=unknowns),
        row_shape=tuple(bound.x.shape[1:]) if has_rows else None,
        argument_columns=get_argument_columns(x),
    )
