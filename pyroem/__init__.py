"""Spherical Gaussian mixtures for PyTorch and Pyro.

To read the code, begin with `core/e_step.py`, `core/m_step.py`, `model/mixture.py` and `optimizers/loop.py`.
"""

import importlib
from types import ModuleType

from pyroem.core import Statistics
from pyroem.core.m_step import m_step
from pyroem.distributions import Background, SphericalMixture, SphericalNormal
from pyroem.fitting import Fit, Interrupted, Step, fit
from pyroem.fitting.kmeans import fit_kmeans
from pyroem.kernels.e_step import e_step
from pyroem.model import MixtureModel, Prior
from pyroem.optimizers import EM, GradientMAP, HardEM, MinibatchSVI, OnlineEM, VariationalEM
from pyroem.tools.comparison import Comparison, compare
from pyroem.tools.likelihood_ratio import LikelihoodRatioTest, likelihood_ratio_test
from pyroem.tools.selection import Selection, select
from pyroem.tools.standard_errors import compute_standard_errors
from pyroem.tools.storage import load, save
from pyroem.tools.uncertainty import Uncertainty, bootstrap
from pyroem.utils.checks import CollapseWarning, ConvergenceWarning, EdgeWarning

__version__ = "0.3.0"
__all__ = [
    "EM",
    "Background",
    "CollapseWarning",
    "Comparison",
    "ConvergenceWarning",
    "EdgeWarning",
    "Fit",
    "GradientMAP",
    "HardEM",
    "Interrupted",
    "LikelihoodRatioTest",
    "MinibatchSVI",
    "MixtureModel",
    "OnlineEM",
    "Prior",
    "Selection",
    "SphericalMixture",
    "SphericalNormal",
    "Statistics",
    "Step",
    "Uncertainty",
    "VariationalEM",
    "bootstrap",
    "compare",
    "compute_standard_errors",
    "e_step",
    "fit",
    "fit_kmeans",
    "likelihood_ratio_test",
    "load",
    "m_step",
    "save",
    "select",
]


def __getattr__(name: str) -> ModuleType:
    """These load on first use, because some need matplotlib or scikit-learn."""
    if name in ("analysis", "nn", "plot", "sklearn", "validation"):
        return importlib.import_module(f"pyroem.{name}")
    raise AttributeError(f"module 'pyroem' has no attribute {name!r}")
