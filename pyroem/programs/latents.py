"""Discovery of a program's latent variables and structure. Pyro's parameter store is not modified."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions.hmm import HiddenMarkovModel
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from pyroem.model import MixtureModel
from pyroem.model.evaluation import Program, block_pyro_handlers
from pyroem.model.prior import unwrap_support
from pyroem.programs.sites import Site, get_base_support
from pyroem.utils.arrays import fork_generators
from pyroem.utils.private import get_stored_constraint, is_deterministic, is_validated

MARKOV_MESSAGE = "Hidden Markov models are out of scope"


class LatentVariable(NamedTuple):
    """A continuous latent site, or a `pyro.param`."""

    initial_value: Tensor  # also determines the shape, dtype and device
    support: constraints.Constraint  # in one run, since it may depend on other sites
    event_dims: int | None  # None for a `pyro.param`
    plates: tuple[tuple[str, int, int], ...] = ()  # the name, size and dimension of each enclosing plate
    module_parameter: Tensor | None = None  # the `nn.Parameter` that a module reads, if this variable is one

    @property
    def is_bounded(self) -> bool:
        """Whether `support` is constrained, so that the unconstrained coordinates (such as logits) are unitless."""
        return get_base_support(self.support) is not constraints.real

    @property
    def degrees_of_freedom(self) -> int:
        """The number of free scalar parameters."""
        shape = self.initial_value.shape
        with contextlib.suppress(NotImplementedError):
            return math.prod(biject_to(self.support).inverse_shape(shape))
        return math.prod(shape[:-1]) * (shape[-1] + 1) // 2  # the other supports are symmetric or triangular matrices


class ProgramStructure(NamedTuple):
    """What one run shows of a program."""

    unknowns: dict[str, LatentVariable]
    plate_dims: int  # the number of batch dimensions used by plates and rows; enumeration uses those to their left
    assignment_count: int  # the number of discrete latent sites
    is_sequential: bool  # whether the program runs once for each value of its one assignment, instead of broadcasting

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the program, which is that of its coarsest variable."""
        is_float64 = all(variable.initial_value.dtype == torch.float64 for variable in self.unknowns.values())
        return torch.float64 if is_float64 else torch.float32


def inspect_program(
    program: Program,
    x: Any,
    dtype: torch.dtype | None = None,
    known_values: Mapping[str, Any] | None = None,
    sample_count: int = 15,
) -> ProgramStructure:
    """Run `program` once on x, with sampled assignments. It draws from torch's global generator.

    Args:
        dtype: of the initial values. By default each has that of its prior or `pyro.param`.
        known_values: initial values by name. Any other site's is the median of `sample_count` samples of its prior.

    Raises:
        TypeError, ValueError: if a site cannot be fitted, or a known value is invalid.
    """
    inspector = _InspectMessenger(dtype, known_values or {}, sample_count)
    with block_pyro_handlers(), pyro.get_param_store().scope(), inspector:
        program(x)
    sites = inspector.sites
    assignments = [site for site in sites if not site.is_observed and site.name not in inspector.variables]
    # An observed site outside the assignment's plates may index it, as in z[group], which broadcasting cannot follow.
    is_indexed = len(assignments) == 1 and any(
        site.is_observed and site.plates and not assignments[0].plates <= site.plates for site in sites
    )
    plate_dims = max((len(site.batch_shape) for site in sites), default=0)
    return ProgramStructure(inspector.variables, plate_dims, len(assignments), is_indexed)


def find_latent_sites(model: MixtureModel, example_rows: Tensor) -> dict[str, LatentVariable]:
    """Return the latent variables of `model` for data like `example_rows` (N, D), except fully fixed sites."""
    with fork_generators(0, example_rows.device):
        variables = inspect_program(model.fixing({}).marginal, example_rows.detach()).unknowns
    fixed_names = {name for name, values in model.fixed.items() if not values.isnan().any()}
    return {name: variable for name, variable in variables.items() if name not in fixed_names}


def has_density(message: Any) -> bool:
    """Whether the sample site of `message` contributes to the log-density."""
    return not (site_is_subsample(message) or message["mask"] is False or is_deterministic(message))


def is_assignment(message: Any) -> bool:
    """Whether the sample site of `message` is latent and can be enumerated."""
    return not message["is_observed"] and getattr(message["fn"], "has_enumerate_support", False)


def validate_value(name: str, value: Any, variable: LatentVariable) -> Tensor:
    """Return the user's `value` of `variable` as a tensor like its initial value, or raise ValueError."""
    like = variable.initial_value
    value = torch.as_tensor(value, dtype=like.dtype, device=like.device).detach()
    if value.shape != like.shape:
        raise ValueError(f"start[{name!r}] must have shape {tuple(like.shape)}, not {tuple(value.shape)}")
    if not (value.isfinite().all() and variable.support.check(value).all()):
        raise ValueError(f"start[{name!r}] must be finite and lie in {variable.support}, but is {value}")
    return value


class _InspectMessenger(Messenger):
    """Records the `sites` and the latent `variables`, and sets each variable to an initial value."""

    def __init__(self, dtype: torch.dtype | None, known_values: Mapping[str, Any], sample_count: int) -> None:
        self.dtype, self.known_values, self.sample_count = dtype, known_values, sample_count
        self.sites: list[Site] = []
        self.variables: dict[str, LatentVariable] = {}
        self.stored_parameters = {
            name: (value, get_stored_constraint(name)) for name, value in pyro.get_param_store().items()
        }

    def _pyro_sample(self, message: Any) -> None:
        name, prior = message["name"], message["fn"]
        if site_is_subsample(message) and prior.subsample_size not in (None, prior.size):
            raise TypeError(
                f"The plate {name!r} subsamples {prior.subsample_size} of {prior.size} rows, but a fit needs all rows. "
                "Remove subsample_size."
            )
        if message["is_observed"] or site_is_subsample(message) or is_assignment(message):
            return
        if (support := unwrap_support(prior.support)).is_discrete:
            raise TypeError(
                f"The site {name!r} is discrete, and {type(prior).__name__} does not support enumeration. "
                "A latent site must be continuous, or enumerable like a Categorical."
            )
        plates = tuple((frame.name, frame.size, frame.dim) for frame in message["cond_indep_stack"] if frame.vectorized)
        try:
            initial_value = _sample_initial_value(prior, support, self.sample_count)
        except NotImplementedError:
            raise TypeError(
                f"The site {name!r} has the support {support}, for which torch has no transform to unconstrained space"
            ) from None
        self._record_variable(message, LatentVariable(initial_value, support, prior.event_dim, plates))

    def _pyro_post_sample(self, message: Any) -> None:
        if not has_density(message):
            return
        self.sites.append(site := Site.from_message(message, torch.float32))
        if isinstance(site.distribution, HiddenMarkovModel):
            raise TypeError(f"{MARKOV_MESSAGE}, and the site {site.name!r} is a {type(site.distribution).__name__}")
        if site.is_observed:
            _validate_observation(site)

    def _pyro_param(self, message: Any) -> None:
        name, arguments = message["name"], message["args"][1:]
        if name in self.variables:
            return self._record_variable(message, self.variables[name])
        # The argument of `pyro.param` takes precedence, because the store may hold another program's stale value.
        value, support = None, message["kwargs"]["constraint"]
        if arguments:
            value = arguments[0]() if callable(arguments[0]) else arguments[0]
        elif name in pyro.get_param_store():  # a `PyroParam` has just stored itself
            value, support = pyro.get_param_store()[name], get_stored_constraint(name)
        elif name in self.stored_parameters:
            value, support = self.stored_parameters[name]
        else:
            with contextlib.suppress(KeyError):
                value = message["fn"](name)  # a `PyroParam` under the setting `module_local_params`
        if value is None:
            raise TypeError(f"The parameter {name!r} has no initial value. Pass one to pyro.param.")
        is_in_module = bool(arguments) and isinstance(value, torch.nn.Parameter) and support is constraints.real
        variable = LatentVariable(value.detach().clone(), support, None, (), value if is_in_module else None)
        return self._record_variable(message, variable)

    def _record_variable(self, message: Any, variable: LatentVariable) -> None:
        name, value = message["name"], variable.initial_value
        if not value.is_floating_point():
            raise TypeError(f"The parameter {name!r} must be a floating-point tensor, not {value.dtype}")
        variable = variable._replace(initial_value=value.to(self.dtype or value.dtype))
        if name in self.known_values:
            variable = variable._replace(initial_value=validate_value(name, self.known_values[name], variable))
        self.variables[name] = variable
        message["value"] = variable.initial_value if variable.module_parameter is None else variable.module_parameter
        message["done"] = True


def _validate_observation(site: Site) -> None:
    """Raise ValueError for an unmasked element that is NaN, or outside a discrete support that Pyro would check."""
    distribution, event_dims = site.distribution, len(site.distribution.event_shape)
    is_nan = site.value.isnan().flatten(-event_dims).any(-1) if event_dims else site.value.isnan()
    is_included = True if site.mask is None else site.mask
    if (is_nan & is_included).any():
        raise ValueError(
            f"The site {site.name!r} observes NaN. Exclude the missing values with poutine.mask(mask=~value.isnan())."
        )
    is_checked = is_validated(distribution) and distribution.support.is_discrete
    if is_checked and (~distribution.support.check(site.value) & is_included).any():
        raise ValueError(f"The site {site.name!r} observes a value outside its support, {distribution.support}")


@torch.no_grad()
def _sample_initial_value(
    prior: Any, support: constraints.Constraint, sample_count: int, max_magnitude: float = 8
) -> Tensor:
    """Return the median of `sample_count` samples, as Pyro's `init_to_median` does.

    The sampling noise breaks the symmetry between components, which would be a saddle point. For a bounded `support`,
    the unconstrained value is clamped to ±`max_magnitude`, since a vague prior gives extreme logarithms and logits.
    """
    transform = transform_to(support)
    try:
        unconstrained = transform.inv(prior.sample((sample_count,))).nan_to_num(0).median(0).values
    except NotImplementedError:  # an improper prior
        unconstrained = torch.randn(transform.inverse_shape(prior.shape())) / 10
    if LatentVariable(unconstrained, support, 0).is_bounded:
        unconstrained = unconstrained.clamp(-max_magnitude, max_magnitude)
    return transform(unconstrained)
