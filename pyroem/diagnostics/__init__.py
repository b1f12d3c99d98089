"""Degenerate components and their penalty, outlying rows, and the texts of the warnings."""

from pyroem.diagnostics.degeneracy import Diagnosis, diagnose
from pyroem.diagnostics.location import RobustLocationScale, estimate_location_scale

__all__ = ["Diagnosis", "RobustLocationScale", "diagnose", "estimate_location_scale"]
