"""The Pyro model: its definition in `mixture.py`, its priors and its fixed values."""

from pyroem.model.mixture import MixtureModel, as_model
from pyroem.model.prior import Prior

__all__ = ["MixtureModel", "Prior", "as_model"]
