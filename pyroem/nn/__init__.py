"""Mixtures as `torch.nn.Module`s: one that gradients train, and one that EM fits to each input."""

from pyroem.nn.layer import EMLayer
from pyroem.nn.mixture import Mixture

__all__ = ["EMLayer", "Mixture"]
