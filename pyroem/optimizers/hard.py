"""Classification EM (Celeux and Govaert, 1992), of which Lloyd's algorithm for k-means is a special case."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pyroem.core import Parameters
from pyroem.data.sampling import find_low_likelihood_rows
from pyroem.problems import MixtureProblem, State
from pyroem.utils import checks
from pyroem.utils.arrays import to_numpy


@dataclass(frozen=True)
class HardEM:
    """EM in which each row goes wholly to its likeliest component. A step is one pass over the data.

    Its objective, and so a fit's `history`, is the classification likelihood Σ log maxₖ wₖ·N(x | μₖ, σₖ²) plus the
    log-prior. A component without rows moves to a row of the lowest likelihood.

    Args:
        max_iter, tol: as in `EM`.
    """

    max_iter: int = 5000
    tol: float | None = None
    is_hard: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.validate_integer("max_iter", self.max_iter, 0)
        if self.tol is not None:
            checks.validate_positive("tol", self.tol, allow_zero=True)

    def init(self, problem: Any, start: Parameters) -> State:
        """The first assignment."""
        return problem.build_state(start, problem.data.compute_hard_statistics(start))

    def step(self, problem: Any, state: State) -> State:
        """An M-step, and the assignment at its parameters."""
        assert state.statistics is not None
        proposal = problem.m_step(state.statistics, state.parameters)
        is_empty = (state.statistics.counts == 0) & (problem.constraints.cluster_mask > 0)
        if is_empty.any() and problem.model.prior is None:  # a prior would charge for the move
            proposal = _move_empty_components(problem, proposal, is_empty)
        new_state = self.init(problem, proposal)
        assert new_state.statistics is not None
        # The fit goes on while it still fills empty components, or has just emptied one.
        has_changed = (is_empty != (new_state.statistics.counts == 0)) & (problem.constraints.cluster_mask > 0)
        return new_state._replace(expected_gain=np.where(has_changed.any(-1), np.inf, 0))


def _move_empty_components(problem: MixtureProblem, parameters: Parameters, is_empty: np.ndarray) -> Parameters:
    """No row depends on the means where `is_empty` (B, K), so moving them cannot lower the objective."""
    rows = find_low_likelihood_rows(problem.data, parameters, int(is_empty.sum(-1).max()))[1]
    values = to_numpy(rows.values).astype(float)
    slots = np.minimum(is_empty.cumsum(-1) - 1, values.shape[1] - 1)
    targets = values[np.arange(len(slots))[:, None], slots]
    means = np.where(is_empty[..., None] & ~np.isnan(targets), targets, parameters.means)
    return problem.constraints.project(parameters._replace(means=means))
