"""Validating the arguments of `fit`, and the ways in which they combine."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroem.data import Source, open_source
from pyroem.data.streams import is_stream
from pyroem.distributions import SphericalMixture
from pyroem.fitting.base import BaseFit
from pyroem.fitting.config import FitConfig
from pyroem.fitting.implicit import require_differentiable
from pyroem.initialization.user_supplied import convert_start
from pyroem.model import MixtureModel, as_model
from pyroem.model.evaluation import Program, is_gaussian_mixture
from pyroem.optimizers import EM, OnlineEM, as_optimizer
from pyroem.search.starts import INITIALIZERS
from pyroem.utils import checks
from pyroem.utils.arrays import get_compute_device


class FitOptions(NamedTuple):
    """The keyword arguments of `fit` that say how to read and fit the rows."""

    restarts: int
    batched: bool
    sample_weight: Any
    labels: Any
    missing: str
    differentiable: bool
    group: Any
    device: torch.device | str | None


def validate_arguments(
    x: Any, model: Any, optimizer: Any, start: Any, options: FitOptions
) -> tuple[MixtureModel | Program, FitConfig, bool]:
    """The model, the configuration, and whether the model is fitted as a program.

    Raises:
        TypeError, ValueError: for a bad argument, or for arguments that do not combine.
    """
    checks.validate_integer("restarts", options.restarts, 1, checks.MAX_RESTARTS)
    if isinstance(start, BaseFit):
        raise TypeError("To start from a fit, pass its mixture: start=fit.mixture, or for a program start=fit.values")
    start = convert_start(start)
    if not isinstance(start, SphericalMixture | Mapping):
        checks.validate_choice("Unless it is a mixture or a tensor of means, start", start, ("auto", *INITIALIZERS))
    else:
        checks.require_single_start(options.restarts)
    is_online = isinstance(optimizer, OnlineEM)
    config = FitConfig(EM() if is_online else as_optimizer(optimizer), start=start)
    is_used = {
        "batched": options.batched,
        "differentiable": options.differentiable,
        "missing": options.missing != "raise",
        **{name: getattr(options, name) is not None for name in ("sample_weight", "labels", "group")},
        "OnlineEM": is_online,
        "min_variance": bool(getattr(model, "min_variance", 0)),
        "VariationalEM": config.is_variational,
        "HardEM": config.is_hard,
    }

    def refuse(subject: str, names: Any, hint: str = "") -> None:
        if conflicts := [name for name in names if is_used[name]]:
            raise ValueError(f"{subject} does not combine with {', '.join(conflicts)}.{hint}")

    if _is_program(model, x):
        hint = " For row weights, use poutine.scale; for missing values, poutine.mask."
        refuse("A program", [name for name in is_used if name != "labels"], hint)
        return model, config, True

    model = as_model(model)
    is_used |= {"fixed values": bool(model.fixed), "a background": model.background is True}
    is_used |= {"a subclass": bool(model.overridden()), "a stream": not options.batched and is_stream(x)}
    if is_online:
        refuse("OnlineEM", ("batched", "differentiable", "group"))
    if options.differentiable:
        refuse("differentiable=True", ("a stream", "group"))
        require_differentiable(model, x, options.sample_weight)
    if config.is_hard:
        refuse("HardEM", ("differentiable", "a subclass"))
    if config.is_variational:
        refuse("VariationalEM", ("batched", "differentiable", "fixed values", "a background", "a subclass"))
    start = model.mixture_of(start) if isinstance(start, Mapping) else start
    return model, FitConfig(config.optimizer, model.background, start, options.differentiable), False


def open_rows(x: Any, model: MixtureModel, config: FitConfig, options: FitOptions) -> Source:
    restarts, batched, sample_weight, labels, missing, _, group, device = options
    optimizer, start = config.optimizer, config.is_warm or config.start
    settings = repr(model), type(optimizer), optimizer.max_iter, optimizer.tol, restarts, start  # equal on every rank
    return open_source(
        x, sample_weight, labels, batched=batched, missing=missing, device=device, group=group, settings=settings
    )


def _is_program(model: Any, x: Any) -> bool:
    """Whether it is fitted by running it: any callable but a `MixtureModel` with at most a prior of its own."""
    if not isinstance(model, MixtureModel):
        return callable(model)
    if not model.overridden():
        return False
    shapes = [
        getattr(x, "shape", ())[1:],
        model.fixed.get("means", torch.empty(0)).shape[1:],
        model.prior.mean.shape if model.prior else (),
    ]
    dims = next((shape[-1] for shape in shapes if shape), None)
    if dims is None:
        dims = 1 if isinstance(x, Iterator) else open_source(x, missing="marginalize").dims
    device = get_compute_device(x.device) if isinstance(x, Tensor) else torch.device("cpu")
    return not is_gaussian_mixture(model, dims, device)
