"""One run of a program at given values, with its assignments enumerated. The store and modules are not modified."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pyro
from pyro.params import user_param_name
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.overrides import TorchFunctionMode

from pyroem.model.evaluation import Program, block_pyro_handlers
from pyroem.model.prior import unwrap_support
from pyroem.programs.latents import MARKOV_MESSAGE, LatentVariable, ProgramStructure, has_density, is_assignment
from pyroem.programs.sites import Site
from pyroem.utils.private import disable_distribution_validation, is_in_markov_context

type Resolver = Callable[[str, constraints.Constraint], Tensor]
"""Returns the value of a latent variable, from its name and its support in the run in progress."""


class Trace(NamedTuple):
    sites: list[Site]  # those that have a density
    values: dict[str, Tensor]  # of the latent variables
    supports: dict[str, constraints.Constraint]


def run_program(
    program: Program, x: Any, structure: ProgramStructure, resolve: Resolver, assignment: Tensor | None = None
) -> Trace:
    """Run `program` on x with the latent values that `resolve` returns.

    Args:
        assignment: the component index of each row, for a program that `is_sequential`. By default each assignment
            takes all its values at once, along a dimension to the left of the plates.
    """
    messenger = _RunMessenger(structure, resolve, assignment)
    with (
        isolate_runs(),
        pyro.get_param_store().scope(),
        substitute_module_parameters(structure.unknowns, messenger.trace.values),
        messenger,
    ):
        program(x)
    return messenger.trace


@contextlib.contextmanager
def isolate_runs() -> Iterator[None]:
    """Block the caller's handlers, and suspend validation: an invalid value shows as a density that is not finite."""
    with block_pyro_handlers(), disable_distribution_validation():
        yield


@contextlib.contextmanager
def substitute_module_parameters(
    unknowns: Mapping[str, LatentVariable], values: Mapping[str, Tensor]
) -> Iterator[None]:
    """Make each torch operation read `values[name]` in place of the module parameter that `unknowns[name]` is."""
    substitutes = {
        id(v.module_parameter): values[name] for name, v in unknowns.items() if v.module_parameter is not None
    }
    with _SubstitutionMode(substitutes) if substitutes else contextlib.nullcontext():
        yield


class _SubstitutionMode(TorchFunctionMode):
    def __init__(self, substitutes: dict[int, Tensor]) -> None:
        self.substitutes = substitutes

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return function(*arguments)  # `pyro.module` reads it to find the trainable parameters
        options = {name: self._substitute(option) for name, option in (options or {}).items()}
        return function(*self._substitute(arguments), **options)

    def _substitute(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(self._substitute, argument))
        return self.substitutes.get(id(argument), argument)


class _RunMessenger(Messenger):
    """Sets the latent variables and the assignments, and records the `trace`."""

    def __init__(self, structure: ProgramStructure, resolve: Resolver, assignment: Tensor | None) -> None:
        self.structure, self.resolve, self.assignment, self.dtype = structure, resolve, assignment, structure.dtype
        self.trace = Trace([], {}, {})
        self.enumerated_dims: dict[str, int] = {}
        for name, variable in structure.unknowns.items():
            if variable.module_parameter is not None:  # a module may read it before `pyro.module` is called
                self._resolve_variable(name, variable.support)

    def _pyro_sample(self, message: Any) -> None:
        if is_assignment(message):
            message["value"], message["done"] = self._enumerate_assignment(message), True
        elif not (message["is_observed"] or site_is_subsample(message)):
            support = unwrap_support(message["fn"].support)
            message["value"], message["done"] = self._resolve_variable(message["name"], support), True

    def _pyro_post_sample(self, message: Any) -> None:
        if has_density(message):
            site = Site.from_message(message, self.dtype)
            self.trace.sites.append(site._replace(enumerated_dim=self.enumerated_dims.get(site.name)))

    def _pyro_param(self, message: Any) -> None:
        variable = self._get_variable(name := message["name"])
        is_in_module = variable.module_parameter is not None
        if is_in_module and user_param_name(name) != name and message["args"][1] is not variable.module_parameter:
            raise TypeError(f"The parameter {name!r} belongs to a module that each run creates anew. Create it once.")
        # Given any tensor but its own, `pyro.module` may write it to the module.
        message["value"] = variable.module_parameter if is_in_module else self._resolve_variable(name, variable.support)
        message["done"] = True

    def _get_variable(self, name: str) -> LatentVariable:
        if name not in self.structure.unknowns:
            raise TypeError(
                f"The site {name!r} occurs in only some runs of the program. A fit needs a static set of sites."
            )
        return self.structure.unknowns[name]

    def _resolve_variable(self, name: str, support: constraints.Constraint) -> Tensor:
        if name not in self.trace.values:
            dtype = self._get_variable(name).initial_value.dtype
            self.trace.values[name], self.trace.supports[name] = self.resolve(name, support).to(dtype), support
        return self.trace.values[name]

    def _enumerate_assignment(self, message: Any) -> Tensor:
        name, prior, plate_dims = message["name"], message["fn"], self.structure.plate_dims
        if len(prior.batch_shape) > plate_dims and self.enumerated_dims:
            if is_in_markov_context(message):
                raise TypeError(f"{MARKOV_MESSAGE}, and the assignment {name!r} depends on the previous one")
            raise TypeError(
                f"The assignment {name!r} depends on an earlier one. {MARKOV_MESSAGE}; for a hierarchy of "
                "assignments, merge them into one Categorical."
            )
        if not any(frame.vectorized for frame in message["cond_indep_stack"]) and self.enumerated_dims:
            raise TypeError(
                f"The assignment {name!r} is drawn in a loop or a sequential plate. Draw all the assignments at one "
                "site, inside `with pyro.plate(name, row_count):`."
            )
        self.enumerated_dims[name] = dim = -1 - plate_dims - len(self.enumerated_dims)
        values = prior.enumerate_support(expand=False)
        if self.assignment is not None:
            return values.reshape(-1, *prior.event_shape)[self.assignment.expand(prior.batch_shape)]
        return values.reshape(-1, *[1] * (-1 - dim), *prior.event_shape)


def resolve_from(values: Mapping[str, Tensor], coordinates: Mapping[str, Tensor]) -> Resolver:
    """Return a resolver that takes a variable from `values`, or else transforms its unconstrained `coordinates`."""
    return lambda name, support: values[name] if name in values else transform_to(support)(coordinates[name])
