"""A program bound to its argument, as a function of one vector of unconstrained coordinates."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from pyroem.model.evaluation import Program
from pyroem.programs import groups
from pyroem.programs.density import Density, build_density
from pyroem.programs.latents import ProgramStructure, inspect_program, validate_value
from pyroem.programs.tracing import Resolver, Trace, isolate_runs, resolve_from, run_program
from pyroem.utils.arrays import fork_generators, to_numpy

_MAX_COORDINATE = 80  # stands for a value on the boundary of its support
_MAX_ATTEMPT_COUNT = 20  # draws of initial values, since a support that depends on them may exclude some rows


@dataclass(frozen=True, eq=False)
class BoundProgram:
    """`program`, its argument x, and what it was found to contain."""

    program: Program
    x: Any  # a tensor, or a tuple or dict of them
    structure: ProgramStructure
    labels: Tensor | None = None  # flat, for the one term
    row_counts: Tensor | None = None  # how many times each row of x occurs, for terms that all have those rows
    fixed_values: Mapping[str, Tensor] = field(default_factory=dict)  # their coordinates are ignored

    @functools.cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The shape of each variable's coordinates."""
        unknowns = self.structure.unknowns
        return {name: transform_to(v.support).inverse_shape(v.initial_value.shape) for name, v in unknowns.items()}

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @functools.cached_property
    def coordinate_names(self) -> np.ndarray:
        """(P,) the variable that each coordinate belongs to."""
        return np.repeat(list(self.shapes), self.sizes)

    @functools.cached_property
    def is_bounded(self) -> np.ndarray:
        """(P,) whether each coordinate is unitless, like a logarithm or logit."""
        return np.repeat([variable.is_bounded for variable in self.structure.unknowns.values()], self.sizes)

    @functools.cached_property
    def initial_coordinates(self) -> np.ndarray:
        """(P,)."""
        unknowns = self.structure.unknowns.values()
        return _flatten([transform_to(v.support).inv(v.initial_value.double()) for v in unknowns])

    @property
    def device(self) -> torch.device:
        return get_tensors(self.x)[0].device

    @functools.cached_property
    def dependence(self) -> groups.Dependence:
        """How a sequential program depends on its assignment. Noise in the coordinates makes the components differ."""
        noise = np.random.default_rng(0).normal(0, 0.1, sum(self.sizes))
        noise *= np.where(self.is_bounded, 1, 1 + abs(self.initial_coordinates))
        resolve = resolve_from({}, self._split(torch.from_numpy(self.initial_coordinates + noise)))
        return groups.find_dependence(lambda assignment: self._run(resolve, assignment).sites)

    @isolate_runs()
    def run(self, coordinates: Tensor) -> tuple[Trace, Density]:
        """Run the program at the float64 `coordinates` (P,). It can be differentiated, and usually batched by vmap."""
        resolve = resolve_from(self.fixed_values, self._split(coordinates))
        trace, factors = self._run(resolve), None
        if self.structure.is_sequential:
            factors = groups.enumerate_sequentially(lambda z: self._run(resolve, z).sites, trace.sites, self.dependence)
        density = build_density(trace.sites, self.structure.plate_dims, factors)
        if self.labels is not None:
            density.terms[0].labels = self.labels.view(density.terms[0].shape)
        if self.row_counts is not None:
            density = density.reweight([self.row_counts.view(term.shape) for term in density.terms])
        return trace, density

    @torch.inference_mode(False)
    @torch.no_grad()
    def compute_density(self, coordinates: np.ndarray) -> Density:
        """Run the program at `coordinates` (P,), without gradients."""
        return self.run(torch.tensor(coordinates))[1]

    def compute_trace(self, coordinates: Tensor) -> Trace:
        """Run the program for the values and supports of its variables, and evaluate no density."""
        return self._run(resolve_from(self.fixed_values, self._split(coordinates)))

    @torch.inference_mode(False)
    @torch.no_grad()
    def to_coordinates(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return the coordinates (P,) of `values`. Raises ValueError for a value outside its support."""

        def resolve(name: str, support: constraints.Constraint) -> Tensor:
            return validate_value(name, values[name], self.structure.unknowns[name]._replace(support=support))

        trace = self._run(resolve)
        return _flatten([transform_to(trace.supports[name]).inv(trace.values[name].double()) for name in self.shapes])

    def _run(self, resolve: Resolver, assignment: Tensor | None = None) -> Trace:
        if self.structure.is_sequential and assignment is None:
            assignment = torch.tensor(0)
        return run_program(self.program, self.x, self.structure, resolve, assignment)

    def _split(self, coordinates: Tensor) -> dict[str, Tensor]:
        parts = zip(self.structure.unknowns.items(), coordinates.split(self.sizes), strict=True)
        return {name: part.reshape(self.shapes[name]).to(v.initial_value.device) for (name, v), part in parts}

    def find_invalid_site(self, coordinates: np.ndarray) -> str | None:
        """Return an error message if a site's density at `coordinates` is not finite, or changes from run to run."""

        def compute_totals() -> dict[str, float]:
            density = self.compute_density(coordinates)
            totals = density.sum_others() | {term.name: term.compute_log_likelihood() for term in density.terms}
            return {name: total.item() for name, total in totals.items()}

        repeated = compute_totals()
        for name, total in compute_totals().items():
            if not math.isfinite(total):
                return f"The site {name!r} has log-density {total} at the start. Check its parameters and its value."
            if not math.isclose(total, repeated[name], rel_tol=torch.finfo(self.structure.dtype).eps ** 0.75):
                return f"The density of the site {name!r} changes from run to run. Draw only through pyro.sample."
        return None


@torch.inference_mode(False)
def bind(program: Program, x: Any, seed: int, known_values: Mapping[str, Any]) -> BoundProgram:
    """Inspect `program`, and choose initial values at which its density is finite. They include `known_values`.

    Raises:
        TypeError, ValueError: if the program cannot be fitted. The message names the site.
    """
    is_float32 = any(tensor.is_floating_point() and tensor.itemsize <= 4 for tensor in get_tensors(x))
    # Priors are usually written in float32, so the values are promoted, unless x is coarser or the program then raises.
    dtypes = [None] if is_float32 else [torch.float64, None]
    with fork_generators(seed, get_tensors(x)[0].device):
        for attempt in range(_MAX_ATTEMPT_COUNT):
            options = {"known_values": known_values} | ({"sample_count": 1} if attempt else {})
            bound = _try_in_order([functools.partial(_bind_once, program, x, dtype, options) for dtype in dtypes])
            if (message := bound.find_invalid_site(bound.initial_coordinates)) is None:
                return bound
    raise ValueError(message)


def _bind_once(program: Program, x: Any, dtype: torch.dtype | None, options: dict[str, Any]) -> BoundProgram:
    structure = inspect_program(program, x, dtype, **options)
    if not structure.unknowns:
        raise TypeError("The program has nothing to fit: it has no continuous latent site, and no pyro.param")

    def check_run(is_sequential: bool) -> BoundProgram:
        bound = BoundProgram(program, x, structure._replace(is_sequential=is_sequential))
        bound.compute_density(bound.initial_coordinates)
        return bound

    # A program that cannot broadcast its one assignment may still run with one value for each row.
    modes = (
        [False, True] if structure.assignment_count == 1 and not structure.is_sequential else [structure.is_sequential]
    )
    return _try_in_order([functools.partial(check_run, mode) for mode in modes])


def _try_in_order(attempts: Sequence[Callable[[], BoundProgram]]) -> BoundProgram:
    """Return the result of the first attempt that succeeds. If none does, raise the error of the last."""
    for attempt in attempts[:-1]:
        with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError):
            return attempt()
    return attempts[-1]()


def get_tensors(x: Any) -> list[Tensor]:
    """Return the tensors of a program's argument."""
    items = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple) else [x]
    return [item for item in items if isinstance(item, Tensor)]


def map_items(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply `function` to each item of a tuple or dict x, or to x itself."""
    if isinstance(x, Mapping):
        return {name: function(item) for name, item in x.items()}
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(map(function, x))
    return function(x)


def _flatten(parts: Sequence[Tensor]) -> np.ndarray:
    coordinates = np.concatenate([to_numpy(part).ravel() for part in parts])
    return np.nan_to_num(coordinates, neginf=-_MAX_COORDINATE, posinf=_MAX_COORDINATE)
