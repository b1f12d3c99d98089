"""The generalised M-step, for a prior that is not conjugate. L-BFGS increases Q, which keeps EM monotone."""

import numpy as np

from pyroem.core import Parameters
from pyroem.optimizers.torch_adapter import TorchOptimizerAdapter
from pyroem.problems import MixtureProblem, State
from pyroem.utils import batches

# The M-step ends when Q's remaining gain is this fraction of its gain so far. A smaller value saved no passes.
_RELATIVE_TOLERANCE = 0.05


def m_step(
    problem: MixtureProblem, state: State, tolerance: float, max_step_count: int = 10
) -> tuple[Parameters, np.ndarray]:
    """Parameters with a higher Q, and a mask (B,) of the mixtures that stalled at once despite a non-zero gradient."""
    parameters, is_stalled = [], []
    for index in np.arange(problem.data.batch_size)[:, None]:
        mixture_state = batches.take(state._replace(memory=None), index)
        objective, (initial_q, gradient) = problem.select_mixtures(index).build_objective().build_q(mixture_state)
        adapter = TorchOptimizerAdapter(objective, mixture_state.parameters, (initial_q, gradient))
        min_gain = _RELATIVE_TOLERANCE * tolerance * adapter.total_weight
        for _ in range(max_step_count):
            adapter.step()
            q, expected_gain = adapter.get_progress(tolerance)
            if not expected_gain > max(_RELATIVE_TOLERANCE * (q - initial_q), min_gain):
                break
        parameters.append(adapter.current.parameters)
        is_stalled.append(np.isnan(q) and adapter.current.value == initial_q)
    return batches.concatenate(parameters), np.array(is_stalled)
