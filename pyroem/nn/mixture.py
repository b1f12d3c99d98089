"""A mixture as a trainable `torch.nn.Module`."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from pyroem.distributions import Background, SphericalMixture
from pyroem.fitting import Fit, fit
from pyroem.fitting.programs import ProgramFit
from pyroem.model import MixtureModel
from pyroem.utils import checks

# The `background_logit` of a mixture without a background. Its sigmoid is 0, and unlike −∞ it survives weight decay.
_ABSENT_LOGIT = -1e4


class Mixture(nn.Module):
    """A spherical mixture with unconstrained parameters `logits`, `means` and `log_variances`.

    A call returns log p(x) for x of shape (..., D), in at least float32 even under autocast.
    A model's `prior`, `min_variance` and `fixed` do not apply.

    Args:
        components: the number of components, K.
        dims: the number of coordinates, D.
        tied_variance: whether the components share one variance.
        background: whether to train a background. `background_logit` and `background_log_variance` are then
            parameters. Otherwise they are buffers, like `background_mean`, that a checkpoint or
            `initialize_parameters` may fill. So the keys of `state_dict` never depend on the data.
    """

    background_logit: Tensor
    background_log_variance: Tensor

    def __init__(
        self,
        components: int,
        dims: int,
        tied_variance: bool = False,
        *,
        background: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = checks.validate_integer("components", components, 1), checks.validate_integer("dims", dims, 1)
        template = torch.empty(0, device=device, dtype=dtype)
        self.logits = nn.Parameter(template.new_empty(components))
        self.means = nn.Parameter(template.new_empty(shape))
        self.log_variances = nn.Parameter(template.new_empty(1 if tied_variance else components))
        wrap = nn.Parameter if background else nn.Buffer
        self.background_logit = wrap(template.new_empty(()))
        self.background_log_variance = wrap(template.new_empty(()))
        self.background_mean = nn.Buffer(template.new_empty(dims))
        self.tied_variance, self.trains_background = tied_variance, background
        self.register_load_state_dict_pre_hook(_prepare_background)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set equal weights and unit variances, and draw the means from a standard normal."""
        self.logits.zero_()
        self.means.normal_()
        self.log_variances.zero_()
        self.background_logit.fill_(-4 if self.trains_background else _ABSENT_LOGIT)
        self.background_log_variance.fill_(2)
        self.background_mean.zero_()
        self.background = self.trains_background  # on the host, so that a call never reads `background_logit`
        self.columns: tuple[str | int, ...] | None = None  # the column names of a fit

    def initialize_parameters(self, x: Any, **options: Any) -> Fit:
        """Fit a mixture to the rows `x` (N, D), copy it into the existing parameters, and return the `Fit`.

        `options` are passed to `pyroem.fit`. An optimiser that holds the parameters remains valid.
        """
        component_count, dims = self.means.shape
        model = MixtureModel(component_count, self.tied_variance, background=self.trains_background or "auto")
        fitted = fit(x, model, **options)
        if fitted.mixture.means.shape != self.means.shape:
            raise ValueError(
                f"x must give means of shape ({component_count}, {dims}), not {tuple(fitted.mixture.means.shape)}. "
                f"Pass rows of shape (N, {dims})."
            )
        self._load_mixture(fitted.mixture)
        return fitted

    @classmethod
    def from_fit(cls, fitted: Fit | ProgramFit | SphericalMixture) -> Self:
        """Return a module initialised with a copy of the parameters of `fitted`. Its background is trainable."""
        mixture = fitted if isinstance(fitted, SphericalMixture) else fitted.mixture
        if mixture is None:
            raise ValueError("fitted.mixture is None. A program must observe exactly one SphericalMixture.")
        if mixture.batch_shape:
            raise ValueError(f"fitted must be a single mixture, but has batch shape {tuple(mixture.batch_shape)}")
        tied_variance, means = isinstance(fitted, Fit) and fitted.model.tied_variance, mixture.means
        component_count, dims = means.shape
        has_background = mixture.background is not None
        # The meta device keeps the constructor from drawing random numbers.
        module = cls(component_count, dims, tied_variance, background=has_background, device="meta", dtype=means.dtype)
        module.to_empty(device=means.device)._load_mixture(mixture)
        return module

    def _load_mixture(self, mixture: SphericalMixture) -> None:
        state = {
            "logits": mixture.logits,
            "means": mixture.means,
            "log_variances": mixture.variances[: len(self.log_variances)].log(),
        }
        if (background := mixture.background) is not None:
            state["background_logit"] = background.weight.logit().clamp_min(_ABSENT_LOGIT)
            state["background_mean"] = background.mean
            state["background_log_variance"] = background.variance.log()
        self.load_state_dict(state)
        self.columns = mixture.columns

    def distribution(self) -> SphericalMixture:
        """Return the mixture at the current parameters, differentiable with respect to them."""
        dtype = torch.promote_types(self.means.dtype, torch.float32)
        logits, variances = self.logits.to(dtype), self.log_variances.to(dtype).exp()
        background = None
        if self.background:
            weight = self.background_logit.to(dtype).sigmoid()
            variance = self.background_log_variance.to(dtype).exp()
            background = Background(weight, self.background_mean.to(dtype), variance)
        means = self.means.to(dtype)
        return SphericalMixture(
            None, means, variances, background, logits=logits, columns=self.columns, validate_args=False
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return log p(x), shape (...), for x of shape (..., D)."""
        return self.distribution().log_prob(x)

    def predict(self, x: Tensor) -> Tensor:
        """Return the index of the most probable cluster, shape (...), for x of shape (..., D)."""
        return self.distribution().predict(x)

    def extra_repr(self) -> str:
        options = ", tied_variance=True" * self.tied_variance + ", background=True" * self.trains_background
        return "components={}, dims={}".format(*self.means.shape) + options


def _prepare_background(module: Mixture, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Before loading `state`, add an absent background if it has none, and record whether the module will have one."""
    logit_key = f"{prefix}background_logit"
    if logit_key not in state and (means := state.get(f"{prefix}means")) is not None:
        state[logit_key] = means.new_full((), _ABSENT_LOGIT)
        state[f"{prefix}background_log_variance"] = means.new_zeros(())
        state[f"{prefix}background_mean"] = means.new_zeros(means.shape[-1:])
    if logit_key in state and not state[logit_key].is_meta:
        module.background = module.trains_background or bool(state[logit_key] > _ABSENT_LOGIT / 2)
