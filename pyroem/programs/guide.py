"""A Pyro guide at the fitted values."""

import contextlib
import uuid
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyroem.programs.latents import LatentVariable


class Guide:
    """A point mass at the fitted values, like `AutoDelta`, for `Predictive`, `SVI` and `poutine.replay`.

    The first call writes the program's fitted `pyro.param`s to Pyro's parameter store, and registers one parameter
    per latent site, which SVI can train. A call accepts any arguments, and returns the latent sites' values.
    """

    def __init__(self, latent_variables: dict[str, LatentVariable], values: dict[str, Tensor]) -> None:
        self.unknowns = latent_variables
        self.values = {name: values[name].detach() for name in latent_variables}
        self.prefix = f"fit_{uuid.uuid4().hex[:8]}"  # unique per guide, because the parameter store is global
        self.is_stored = False

    def __call__(self, *_: Any, **__: Any) -> dict[str, Tensor]:
        store = pyro.get_param_store()
        plates: dict[str, Any] = {}
        samples = {}
        for name, variable in self.unknowns.items():
            if variable.event_dims is None:
                if not self.is_stored and name in store:
                    del store[name]
                pyro.param(name, self.values[name].clone, constraint=variable.support)
                continue
            value = pyro.param(f"{self.prefix}.{name}", self.values[name].clone, constraint=variable.support)
            with contextlib.ExitStack() as stack:
                for plate_name, size, dim in variable.plates:
                    if plate_name not in plates:
                        plates[plate_name] = pyro.plate(plate_name, size, dim=dim, device=str(value.device))
                    stack.enter_context(plates[plate_name])
                samples[name] = pyro.sample(name, dist.Delta(value, event_dim=variable.event_dims))
        self.is_stored = True
        return samples
