"""Numerical experiments on the theory of EM. docs/theory.md reports their results."""

from pyroem.analysis.ascent import Bound, lower_bound
from pyroem.analysis.convergence import OUTCOMES, ConvergenceMap, convergence_map, random_starts
from pyroem.analysis.decomposition import Decomposition, decompose
from pyroem.analysis.experiments import Findings, Setting, separation_for, vary
from pyroem.analysis.projection import concentration, first_step, subspace

__all__ = [
    "OUTCOMES",
    "Bound",
    "ConvergenceMap",
    "Decomposition",
    "Findings",
    "Setting",
    "concentration",
    "convergence_map",
    "decompose",
    "first_step",
    "lower_bound",
    "random_starts",
    "separation_for",
    "subspace",
    "vary",
]
