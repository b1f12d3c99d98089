"""The optimisers, and the one loop that runs them."""

from pyroem.optimizers.em import EM, VariationalEM
from pyroem.optimizers.gradient import GradientMAP
from pyroem.optimizers.hard import HardEM
from pyroem.optimizers.minibatch import MinibatchSVI
from pyroem.optimizers.online import OnlineEM
from pyroem.optimizers.protocol import Optimizer, as_optimizer
from pyroem.optimizers.solution import Solution
from pyroem.problems import State

__all__ = [
    "EM",
    "GradientMAP",
    "HardEM",
    "MinibatchSVI",
    "OnlineEM",
    "Optimizer",
    "Solution",
    "State",
    "VariationalEM",
    "as_optimizer",
]
