"""Deterministic annealing (Ueda and Nakano, 1998), which moves the boundaries that a tree has drawn.

In many dimensions responsibilities are nearly hard, so EM is slow, and stops wherever no single row would change
component. With the logits divided by a temperature, neighbours share their rows, and the means converge quickly.
"""

import numpy as np

from pyroem.core import Parameters
from pyroem.kernels import SparseKernelFactory
from pyroem.problems import MixtureProblem

# Tuned on the data of benchmarks/codebooks.py.
_RELIST_INTERVAL = 5  # passes
_TARGET_ENTROPY = 0.6  # nats per row
_MAX_TEMPERATURE = 16  # and at most D over this. Above either limit, neighbours start to fuse.
_RELAXATION, _MOMENTUM = 1.5, 0.5


def anneal(problem: MixtureProblem, start: Parameters, pass_count: int) -> Parameters:
    """A tree's mixture after `pass_count` tempered passes. With few components or dimensions, it needs none."""
    data, kernel = problem.data, problem.data.kernel
    max_temperature = min(data.dims / _MAX_TEMPERATURE, _MAX_TEMPERATURE)
    if max_temperature < 2 or not problem.is_sparse or not isinstance(kernel, SparseKernelFactory):
        return start
    current, velocity, temperature = start, np.zeros_like(start.means), 3 / 4 * max_temperature
    for index in range(pass_count):
        statistics = kernel.compute_tempered_statistics(data.block, current, temperature, index % _RELIST_INTERVAL == 0)
        data.counter.row_count += data.row_count
        if statistics.counts.sum() < 0.99 * data.total_weight:
            break  # the candidate lists have run out of capacity
        weights, means, variances = problem.m_step(statistics, current)
        if 0 < index < pass_count - 1:
            velocity = _RELAXATION * (means - current.means) + _MOMENTUM * velocity
            means = problem.constraints.project_means(current.means + velocity)
        # Rows that are shared with broader neighbours would widen a tight component.
        current = Parameters(weights, means, variances if problem.model.tied_variance else current.variances)
        factor = np.clip(np.sqrt(_TARGET_ENTROPY * data.total_weight / statistics.entropy), 1 / 2, np.sqrt(2))
        temperature = np.clip(temperature * factor, 1, max_temperature).item()
    return current
