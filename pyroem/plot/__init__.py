"""Plots. Each takes an optional `ax` and never calls `show`. All but `animate_fit` return the axes."""

from pyroem.plot.animation import animate_fit
from pyroem.plot.fits import curves, mixture, restarts, selection
from pyroem.plot.theory import convergence_map, lower_bound, trend

__all__ = ["animate_fit", "convergence_map", "curves", "lower_bound", "mixture", "restarts", "selection", "trend"]
