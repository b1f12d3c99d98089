"""Evaluation of a `MixtureModel` conditioned on its site values, without modifying Pyro's parameter store."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import TraceEnum_ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyroem.core import Parameters
from pyroem.distributions import SphericalMixture
from pyroem.model.mixture import MixtureModel
from pyroem.utils.arrays import to_torch
from pyroem.utils.private import reset_dimension_allocators

Program = Callable[[Tensor], Any]

_handler_lock = threading.RLock()  # Pyro's handler stack is global


def compute_log_prior(model: MixtureModel, parameters: Parameters[Tensor]) -> Tensor:
    """Return log p(θ) of one mixture by tracing `model`: the sum over all sites outside the plate `rows`."""
    values = model.site_values(SphericalMixture.from_components(parameters, model.background is True))
    dummy_rows = parameters.means.detach()[:1].expand(2, -1)
    with block_pyro_handlers():
        program = poutine.enum(_condition_program(model.marginal, values), first_available_dim=-2)
        trace = poutine.trace(program).get_trace(dummy_rows)
    if "background_weight" in values.keys() - trace.nodes:
        raise TypeError("The model has background=True, but its program never calls sample_background")
    sites: list[Any] = [site for site in trace.nodes.values() if site["type"] == "sample"]
    log_probs = (
        scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"]).sum()
        for site in sites
        if not site_is_subsample(site) and not _is_in_row_plate(site)
    )
    return sum(log_probs, dummy_rows.new_zeros(()))


def is_gaussian_mixture(model: MixtureModel, dims: int, device: torch.device) -> bool:
    """Return whether `model` has the base class's latent variables and likelihood, so that only its prior differs.

    The test uses random rows and parameters. The result is False if `model` raises on those, or if its prior bounds
    a mean or a variance, because only a program's unconstrained coordinates enforce such bounds.
    """
    rng = np.random.default_rng(0)
    model = model.with_background(False).fixing({})
    shapes = (model.components,), (model.components, dims), (1 if model.tied_variance else model.components,), (5, dims)
    logits, means, log_variances, x = (to_torch(rng.normal(size=shape), device) for shape in shapes)
    mixture = SphericalMixture(logits.softmax(-1), means, log_variances.exp())
    try:
        values = model.site_values(mixture)
        log_likelihood = compute_enumerated_log_likelihood(model, values, x)
        with block_pyro_handlers():
            sites: Any = poutine.trace(poutine.enum(_condition_program(model, values), -2)).get_trace(x).nodes
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False

    extreme_values = {"means": (-1e100, 1e100), "variances": (1e-100, 1e100)}  # outside any realistic bound
    is_unbounded = all(
        sites[name]["fn"].support.check(torch.full_like(values[name], extreme_value)).all()
        for name in extreme_values.keys() & sites
        for extreme_value in extreme_values[name]
    )
    # `rtol` covers the float64 rounding difference between the two computations.
    return is_unbounded and torch.allclose(log_likelihood, mixture.log_prob(x).sum(), rtol=1e-9)


def compute_enumerated_log_likelihood(program: Program, values: dict[str, Tensor], x: Tensor) -> Tensor:
    """Return log p(x | θ) of x (N, D) under any likelihood, with the assignments marginalised by `TraceEnum_ELBO`."""
    with block_pyro_handlers(), torch.enable_grad():
        elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
        requires_grad = any(value.requires_grad for value in values.values())
        compute_loss = elbo.differentiable_loss if requires_grad else elbo.loss
        loss = compute_loss(_MaskPriorMessenger()(_condition_program(program, values)), lambda _: None, x)
    return -torch.as_tensor(loss, dtype=x.dtype, device=x.device)


@contextlib.contextmanager
def block_pyro_handlers() -> Iterator[None]:
    """Isolate the enclosed code from the Pyro handlers of the caller and of other threads."""
    with _handler_lock, poutine.block(), reset_dimension_allocators():
        yield


def _condition_program(program: Program, values: dict[str, Tensor]) -> Program:
    return _RejectLatentMessenger()(poutine.condition(program, values))


def _is_in_row_plate(site: Any) -> bool:
    return any(frame.name == "rows" for frame in site["cond_indep_stack"])


class _RejectLatentMessenger(Messenger):
    """Raises TypeError at any `pyro.param`, and at any sample site that is neither observed nor enumerated."""

    def _pyro_sample(self, site: Any) -> None:
        if not (site["is_observed"] or site["infer"].get("enumerate") or site_is_subsample(site)):
            self._pyro_param(site)

    def _pyro_param(self, site: Any) -> None:
        raise TypeError(
            f"A fit estimates only weights, means and variances, but the model also has the site {site['name']!r}"
        )


class _MaskPriorMessenger(Messenger):
    """Masks the sites outside the plate `rows`."""

    def _pyro_sample(self, site: Any) -> None:
        if not (_is_in_row_plate(site) or site_is_subsample(site)):
            site["mask"] = False
