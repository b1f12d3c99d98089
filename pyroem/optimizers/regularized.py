"""EM with scikit-learn's `reg_covar`, which is added to each variance in the M-step."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pyroem.core import Statistics
from pyroem.optimizers.em import EM
from pyroem.problems import Problem, State


def add_variance(statistics: Statistics, added_variance: float) -> Statistics:
    """Return the statistics whose M-step gives variances that are larger by `added_variance`."""
    dims = statistics.offsets.shape[-1]
    return statistics._replace(squares=statistics.squares + added_variance * dims * statistics.counts)


@dataclass(frozen=True)
class RegularizedEM(EM):
    """Plain EM that adds `added_variance` to each variance.

    Its fixed point maximises no objective, so a step may lower the log-likelihood. As in scikit-learn, it has
    converged only when the absolute change is within `tol`.
    """

    accelerate: bool = False
    added_variance: float = 0.0
    may_dip: ClassVar[bool] = True

    def step(self, problem: Problem[Any, Any], state: State[Any, Any]) -> State[Any, Any]:
        assert state.statistics is not None
        new_state = super().step(
            problem, state._replace(statistics=add_variance(state.statistics, self.added_variance))
        )
        # The loop undoes a last step that dips, so the first is never the last: the start lacks the added variance.
        change = abs(new_state.objective - state.objective)
        return new_state._replace(expected_gain=change + (np.inf if state.expected_gain is None else 0))


def create_em(added_variance: float, **options: Any) -> EM:
    """Return `EM(**options)`, in its regularised form unless `added_variance` is 0."""
    return RegularizedEM(added_variance=added_variance, **options) if added_variance else EM(**options)
