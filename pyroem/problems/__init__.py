"""A model bound to data. `Problem` is what the pipeline and the optimisers need, and it has three forms."""

from pyroem.problems.mixture import MixtureProblem
from pyroem.problems.program import Position, ProgramProblem
from pyroem.problems.protocol import DifferentiableObjective, Problem, State
from pyroem.problems.variational import VariationalProblem

__all__ = [
    "DifferentiableObjective",
    "MixtureProblem",
    "Position",
    "Problem",
    "ProgramProblem",
    "State",
    "VariationalProblem",
]
