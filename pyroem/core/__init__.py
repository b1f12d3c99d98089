"""Textbook EM, in `e_step.py` and `m_step.py`. The other packages add fast kernels, initialization and diagnostics.

Shapes throughout: B mixtures of K components in D dimensions, and S data sets of N rows.
"""

from pyroem.core.constraints import Constraints
from pyroem.core.types import Parameters, Rows, Statistics

__all__ = ["Constraints", "Parameters", "Rows", "Statistics"]
