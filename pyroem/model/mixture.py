"""The Pyro model, which defines what every optimiser maximises: log p(x, θ)."""

import contextvars
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.ops.indexing import Vindex
from torch import Tensor
from torch.distributions import constraints

from pyroem.core import Parameters
from pyroem.core.m_step import PriorPseudoCounts
from pyroem.distributions import Background, SphericalMixture, SphericalNormal
from pyroem.distributions.background import append_background, split_background
from pyroem.model.fixed import parse_fixed
from pyroem.model.prior import Flat, Prior
from pyroem.utils import checks

INITIAL_BACKGROUND_WEIGHT = 0.05  # used without a data-based estimate; too small to compete with a cluster
_is_override_running = contextvars.ContextVar("is_override_running", default=False)


class MixtureModel:
    """A spherical Gaussian mixture, callable as a Pyro model.

    Its sites are `weights` (K,), `variances` (K,) or (1,) if tied, `means` (K, D), and then, in the
    plate `rows`, `assignment` (enumerated in parallel) and `obs`. With a background, the sites
    `background_weight`, `background_variance` and `background_mean` come before the plate, and
    assignment K is the background.

    Args:
        components: the number of components, K.
        tied_variance: whether all components share one variance.
        prior: a `Prior`. The default is flat, so that a fit is maximum likelihood.
        min_variance: the lower bound on every free variance.
        fixed: values for "weights", "means" or "variances" that a fit holds constant: one per
            component, or a dict by component index, as in `{"means": {0: [0.0, 0.0]}}`.
        background: whether to add a broad component for the rows that belong to no cluster. With
            "auto", a fit adds it only if it detects a few outliers, and the Pyro model has none.

    For a non-conjugate prior, override `weights_prior`, `variances_prior` or `means_prior`.
    """

    def __init__(
        self,
        components: int,
        tied_variance: bool = False,
        prior: Prior | None = None,
        min_variance: float | None = None,
        fixed: Mapping[str, Any] | None = None,
        background: bool | Literal["auto"] = "auto",
    ) -> None:
        if prior is not None and not isinstance(prior, Prior):
            raise TypeError(f"prior must be a pyroem.Prior or None, not {prior!r}")
        if tied_variance not in (True, False):
            raise TypeError(f"tied_variance must be True or False, not {tied_variance!r}")
        if background not in (True, False, "auto"):
            raise ValueError(f'background must be True, False or "auto", not {background!r}')
        self.components = checks.validate_integer("The number of components", components, 1, checks.MAX_COMPONENTS)
        self.tied_variance = bool(tied_variance)
        self.prior = prior
        self.min_variance = (
            None if min_variance is None else checks.validate_positive("min_variance", min_variance, allow_zero=True)
        )
        self.fixed = parse_fixed(fixed, self.components, self.tied_variance)
        self.background = background if background == "auto" else bool(background)
        self._centre: Tensor | None = None  # (D,) the background's mean, set by a fit
        devices = [value.device for value in (fixed or {}).values() if isinstance(value, Tensor)]
        self._device = (prior and prior.device) or next(iter(devices), None)  # for sampling when x is None

    def __init_subclass__(cls) -> None:
        for name in ("__call__", "marginal"):
            if name in vars(cls):
                setattr(cls, name, _track_override(vars(cls)[name]))

    def _bind_override(
        self, method_name: str, alternative_name: str, *arguments: Any, **options: Any
    ) -> Callable[[], Tensor] | None:
        """Bind the arguments to method `alternative_name` if it is overridden and `method_name` is not."""
        if _is_override_running.get():
            return None
        overrides = self.overridden()
        if method_name in overrides or alternative_name not in overrides:
            return None
        # An override may accept only x, so options at their defaults are omitted.
        explicit_options = {name: value for name, value in options.items() if value != (1 if name == "rows" else None)}
        return functools.partial(getattr(self, alternative_name), *arguments, **explicit_options)

    def __call__(
        self, x: Tensor | None = None, *, rows: int = 1, dims: int | None = None, subsample_size: int | None = None
    ) -> Tensor:
        """Run the model on x, shape (N, D). If x is None, sample `rows` rows of `dims` (default: the prior's D)."""
        if override := self._bind_override(
            "__call__", "marginal", x, rows=rows, dims=dims, subsample_size=subsample_size
        ):
            return override()
        x = _validate_rows(x)
        weights, means, variances = append_background(*self._sample_plate_parameters(x, dims))
        row_count = rows if x is None else len(x)
        with pyro.plate("rows", row_count, subsample_size, dim=-1, device=str(means.device)) as index:
            # Logits, because `Categorical(probs=...)` clamps small weights.
            assignment = pyro.sample(
                "assignment", dist.Categorical(logits=weights.log()), infer={"enumerate": "parallel"}
            )
            component = SphericalNormal(Vindex(means)[..., assignment, :], Vindex(variances)[..., assignment])
            return pyro.sample("obs", component, obs=None if x is None else x[index])

    def marginal(
        self, x: Tensor | None = None, *, rows: int = 1, dims: int | None = None, subsample_size: int | None = None
    ) -> Tensor:
        """Run the model with the assignment marginalised inside the kernel, which is faster and has no discrete site.

        If a subclass overrides only one of `__call__` and `marginal`, both run that override.
        """
        if override := self._bind_override(
            "marginal", "__call__", x, rows=rows, dims=dims, subsample_size=subsample_size
        ):
            return override()
        x = _validate_rows(x)
        mixture = SphericalMixture(*self._sample_plate_parameters(x, dims))
        row_count = rows if x is None else len(x)
        with pyro.plate("rows", row_count, subsample_size, dim=-1, device=str(mixture.means.device)) as index:
            return pyro.sample("obs", mixture, obs=x if x is None or subsample_size is None else x[index])

    def sample_parameters(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the sites and return weights, means and variances. x determines D, the dtype and the device."""
        like, component_count = x.new_zeros(x.shape[-1]), self.components
        flat = Flat(constraints.simplex, (component_count,), functools.partial(like.new_full, (), 1 / component_count))
        weights = self._sample_site("weights", self.weights_prior(like) or flat, like)

        shape = (1 if self.tied_variance else component_count,)
        variances_prior = self.variances_prior(like)
        flat = Flat(constraints.positive, shape, functools.partial(_initialize_variance, x, component_count))
        variances = self._sample_site("variances", variances_prior or flat.to_event(1), like)
        if variances_prior and variances.shape[-1:] not in ((), shape):
            raise ValueError(
                f"The site 'variances' must have shape {shape}, not {tuple(variances.shape)}. "
                "MixtureModel.site_values returns values of the right shapes."
            )
        if variances.shape[-1:] != (component_count,):
            variances = variances.expand(*variances.shape[:-1], component_count)

        means_shape = (component_count, len(like))
        flat = Flat(constraints.real, means_shape, functools.partial(_initialize_means, x, component_count))
        means = self._sample_site("means", self.means_prior(like, variances) or flat.to_event(2), like)
        return weights, means, variances

    def sample_background(self, x: Tensor) -> Background | None:
        """Run the background's sites, if there is one. Its mean is not fitted: it is the column median of x."""
        if self.background is not True:
            return None
        like = x.new_zeros(x.shape[-1])
        center = x.detach().median(0).values if self._centre is None else self._centre.to(like)
        weight_prior, variance_prior = self.background_priors(like) or (
            Flat(constraints.unit_interval, (), lambda: like.new_full((), INITIAL_BACKGROUND_WEIGHT)),
            Flat(constraints.positive, (), lambda: (x.detach() - center).square().mean()),
        )
        weight = pyro.sample("background_weight", weight_prior)
        variance = pyro.sample("background_variance", variance_prior)
        return Background(weight, pyro.deterministic("background_mean", center, event_dim=1), variance)

    def weights_prior(self, like: Tensor) -> TorchDistributionMixin | None:
        """Return a prior of event shape (K,), or None if flat. `like` is D zeros with the data's dtype and device."""
        if self.prior is None:
            return None
        return dist.Dirichlet(like.new_full((self.components,), self.prior.concentration), validate_args=False)

    def variances_prior(self, like: Tensor) -> TorchDistributionMixin | None:
        """Return a prior of event shape (K,), or (1,) if tied, or None if flat."""
        if self.prior is None:
            return None
        ones = like.new_ones(1 if self.tied_variance else self.components)
        return dist.InverseGamma(
            self.prior.variance_shape * ones, self.prior.variance_scale * ones, validate_args=False
        ).to_event(1)

    def means_prior(self, like: Tensor, variances: Tensor) -> TorchDistributionMixin | None:
        """Return a prior of event shape (K, D), conditional on `variances` (..., K), or None if flat."""
        if self.prior is None:
            return None
        # Not `SphericalNormal`: autoguides initialise a multivariate site to 0, where all means would coincide.
        scales = (variances / self.prior.mean_strength).sqrt().unsqueeze(-1)
        return dist.Normal(self.prior.mean_for(len(like), like), scales, validate_args=False).to_event(2)

    def background_priors(self, like: Tensor) -> tuple[TorchDistributionMixin, TorchDistributionMixin] | None:
        """Return weak conjugate priors on the background's weight and variance, or None if flat."""
        if self.prior is None:
            return None
        one = like.new_ones(())
        cluster_pseudo_count = self.components * (self.prior.concentration - 1)
        shape, scale = self.prior.for_a_background()
        return (
            dist.Beta(one, one + cluster_pseudo_count, validate_args=False),
            dist.InverseGamma(shape * one, scale * one, validate_args=False),
        )

    def log_prior(self, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
        """Return log p(θ) of a batch of mixtures from the sites' priors. A background is the last component."""
        like = means.new_zeros(means.shape[-1])
        sites: list[tuple[TorchDistributionMixin | None, Tensor]] = []
        if self.background is True:
            weights, means, variances, background = split_background(weights, means, variances)
            sites += zip(self.background_priors(like) or (), (background.weight, background.variance), strict=False)
        sites += (
            (self.weights_prior(like), weights),
            (self.variances_prior(like), variances[..., :1] if self.tied_variance else variances),
            (self.means_prior(like, variances), means),
        )
        return sum((prior.log_prob(value) for prior, value in sites if prior), weights.new_zeros(weights.shape[:-1]))

    def imaginary_rows(self, dims: int) -> PriorPseudoCounts[Tensor] | None:
        """Return the prior as pseudo-counts for the M-step, or None if it is flat."""
        if self.prior is None:
            return None
        return self.prior.imaginary_rows(self.components, dims, self.tied_variance, self.background is True)

    def site_values(self, mixture: SphericalMixture) -> dict[str, Tensor]:
        """Return the parameters of `mixture` by site name, for `poutine.condition` or `init_to_value`."""
        variances = mixture.variances[..., :1] if self.tied_variance else mixture.variances
        values = {"weights": mixture.weights, "variances": variances, "means": mixture.means}
        if (background := mixture.background) is not None:
            values |= {f"background_{name}": value for name, value in background._asdict().items()}
        return {name: value.clone() for name, value in values.items()}

    def mixture_of(self, values: Mapping[str, Tensor]) -> SphericalMixture:
        """Build a mixture from `values` by site name: the inverse of `site_values`."""
        if missing_sites := [name for name in Parameters._fields if name not in values]:
            raise ValueError(f"values must contain the sites {missing_sites}, but its keys are {list(values)}")
        names = [f"background_{name}" for name in Background._fields]
        background = Background(*(values[name] for name in names)) if names[0] in values else None
        return SphericalMixture(values["weights"], values["means"], values["variances"], background)

    def free_parameters(self, dims: int) -> int:
        """Return the number of free parameters, counted as in mclust. A background adds its weight and variance."""
        free_counts = dict.fromkeys(Parameters._fields, self.components)
        for name, values in self.fixed.items():
            free_counts[name] = int(values.view(self.components, -1)[:, 0].isnan().sum())
        weight_count = max(free_counts["weights"] - 1, 0)
        variance_count = min(free_counts["variances"], 1) if self.tied_variance else free_counts["variances"]
        return weight_count + free_counts["means"] * dims + variance_count + 2 * (self.background is True)

    def resized(self, components: int) -> "MixtureModel":
        """Return a base-class model with the same options but K = `components` and no fixed values."""
        return MixtureModel(components, self.tied_variance, self.prior, self.min_variance, background=self.background)

    def with_background(self, background: bool, centre: Tensor | None = None) -> Self:
        """Return a copy with or without a background. `centre` (D,) sets the background's mean."""
        model = copy.copy(self)
        model.background, model._centre = background, centre
        return model

    def to(self, device: torch.device | str) -> Self:
        """Return a copy that samples on `device` if x is None. Otherwise the model runs on the device of x."""
        model = copy.copy(self)
        model._device = torch.device(device)
        return model

    def fixing(self, fixed: dict[str, Tensor]) -> "MixtureModel":
        """Return a copy whose fixed values are `fixed`, already parsed as in another model's attribute."""
        model = copy.copy(self)
        model.fixed = fixed
        return model

    def overridden(self) -> list[str]:
        """Return the names of the model's methods that a subclass or this instance overrides."""
        names = ("__call__", "marginal", "sample_parameters", "weights_prior", "variances_prior", "means_prior")
        return [
            name for name in names if getattr(type(self), name) is not getattr(MixtureModel, name) or name in vars(self)
        ]

    def has_own_program(self) -> bool:
        """Return whether `__call__` or `marginal` is overridden, and not only a prior."""
        return bool({"__call__", "marginal"} & set(self.overridden()))

    def require_dims(self, dims: int) -> None:
        """Raise ValueError unless the fixed means and the prior's mean have `dims` dimensions."""
        if (means := self.fixed.get("means")) is not None and means.shape[1] != dims:
            raise ValueError(f"fixed['means'] has {means.shape[1]} dimensions, but x has {dims}")
        if self.prior is not None:
            self.prior.mean_for(dims, self.prior.mean)

    def _sample_site(self, name: str, prior: TorchDistributionMixin, like: Tensor) -> Tensor:
        """Sample the site `name`, or observe it if all of its values are fixed."""
        if name not in self.fixed:
            return pyro.sample(name, prior)
        fixed = self.fixed[name].to(like)[: 1 if name == "variances" and self.tied_variance else None]
        is_free = fixed.isnan()
        if not is_free.any():
            return pyro.sample(name, prior, obs=fixed)
        value = pyro.sample(name, prior)
        if not torch.allclose(value, torch.where(is_free, value, fixed), rtol=1e-6, atol=0):
            raise ValueError(
                f"fixed[{name!r}] covers only some components, which Pyro's inference does not support. "
                "Use pyroem.fit, or fix all components."
            )
        return value

    def _sample_plate_parameters(
        self, x: Tensor | None, dims: int | None
    ) -> tuple[Tensor, Tensor, Tensor, Background | None]:
        """Run the parameter sites, and reserve batch dimension −1 for the plate `rows`."""
        if x is None:
            mean_vectors = ([self.prior.mean] if self.prior else []) + list(self.fixed.get("means", []))[:1]
            dims = dims or max((vector.numel() for vector in mean_vectors), default=1)
            x = torch.zeros(1, dims, device=self._device)
            x = x + self.prior.mean_for(x.shape[-1], x) if self.prior else x
        weights, means, variances = self.sample_parameters(x)
        background = self.sample_background(x)
        background = background and Background(*map(_insert_row_dim, background, (0, 1, 0)))
        return _insert_row_dim(weights, 1), _insert_row_dim(means, 2), _insert_row_dim(variances, 1), background

    def __repr__(self) -> str:
        options = {"tied_variance": self.tied_variance, "prior": self.prior, "min_variance": self.min_variance}
        arguments = [str(self.components), *(f"{name}={value}" for name, value in options.items() if value)]
        arguments += [f"fixed={list(self.fixed)}"] * bool(self.fixed)
        arguments += [f"background={self.background}"] * (self.background != "auto")
        return f"{type(self).__name__}({', '.join(arguments)})"


def as_model(model: MixtureModel | int) -> MixtureModel:
    """Convert the `model` argument, which may be a component count, to a `MixtureModel`."""
    return model if isinstance(model, MixtureModel) else MixtureModel(model)


def _track_override(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an override of `__call__` or `marginal`, so that it can call either base method without recursion."""

    @functools.wraps(method)
    def run_override(*arguments: Any, **options: Any) -> Any:
        token = _is_override_running.set(True)
        try:
            return method(*arguments, **options)
        finally:
            _is_override_running.reset(token)

    return run_override


def _insert_row_dim(parameter: Tensor, event_dims: int) -> Tensor:
    """Insert a singleton batch dimension −1 if that dimension is in use.

    `Predictive(parallel=True)` puts posterior samples there, so each row would otherwise get a different sample.
    """
    is_in_use = parameter.dim() > event_dims and parameter.shape[-1 - event_dims] != 1
    return parameter.unsqueeze(-1 - event_dims) if is_in_use else parameter


def _initialize_means(x: Tensor, component_count: int) -> Tensor:
    """Return `component_count` evenly spaced rows of x."""
    return x.detach()[torch.arange(component_count, device=x.device) * len(x) // component_count]


def _initialize_variance(x: Tensor, component_count: int) -> Tensor:
    variance = _initialize_means(x, component_count).var(0, correction=0).mean() / component_count
    return variance.masked_fill(variance == 0, 1)


def _validate_rows(x: Tensor | None) -> Tensor | None:
    """Return x with shape (N, D), or raise if the Pyro model cannot observe it."""
    if x is None:
        return None
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() not in (1, 2):
        description = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"To call a MixtureModel, x must be a floating-point tensor of shape (N,) or (N, D), not {description}"
        )
    if x.isnan().any():
        raise ValueError('x contains NaN, which the Pyro model cannot observe. Use pyroem.fit(missing="marginalize").')
    return x.unsqueeze(-1) if x.dim() == 1 else x
