"""`fit` and its result: the one pipeline, progress, online fits and implicit gradients."""

from pyroem.fitting.main import fit
from pyroem.fitting.progress import Interrupted, Step
from pyroem.fitting.results import Fit

__all__ = ["Fit", "Interrupted", "Step", "fit"]
