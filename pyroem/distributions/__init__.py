"""Pyro distributions."""

from pyroem.distributions.background import Background
from pyroem.distributions.mixture import SphericalMixture
from pyroem.distributions.normal import SphericalNormal

__all__ = ["Background", "SphericalMixture", "SphericalNormal"]
