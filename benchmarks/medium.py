"""Complete fits of 10,000 rows, where fixed overhead dominates the run time.

python -m benchmarks.medium
"""

import numpy as np
import torch

import pyroem
from benchmarks.common import (
    format_speedup,
    make_blobs,
    make_sklearn_mixture,
    make_torch_mixture,
    measure_min_time,
    print_header,
    print_row,
)

SEEDS = range(4)
# D, K, and the standard deviation of the means.
CASES = [(1, 2, 8), (2, 3, 12), (4, 7, 5), (16, 8, 2), (40, 5, 1.3), (9, 20, 3), (2, 4, 3), (2, 8, 6), (6, 5, 1)]


def make_converging_baseline(x, component_count, seed):
    """Return a `GaussianMixture` with the smallest `max_iter` that ends within 1e-5 nats per row of its limit."""
    reference = make_sklearn_mixture(component_count, random_state=seed, tol=1e-10, max_iter=3000).fit(x)
    lower_bounds = np.array(reference.lower_bounds_)
    step_count = max(1, int((lower_bounds < lower_bounds[-1] - 1e-5).sum()))
    return make_sklearn_mixture(component_count, random_state=seed, tol=0, max_iter=step_count)


def run_torch_lbfgs(x, start):
    """Fit a `MixtureSameFamily` from `start` by L-BFGS, with torch's default tolerances."""
    parameters = [
        tensor.clone().requires_grad_() for tensor in (start.weights.log(), start.means, start.variances.log())
    ]
    logits, means, log_variances = parameters
    optimizer = torch.optim.LBFGS(parameters, max_iter=5000, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = -make_torch_mixture(logits.softmax(0), means, log_variances.exp()).log_prob(x).mean()
        loss.backward()
        return loss

    optimizer.step(compute_loss)


def measure_time_per_seed(run_fit):
    return measure_min_time(lambda: [run_fit(seed) for seed in SEEDS], 0.3) / len(SEEDS)


def benchmark_case(dimension_count, component_count, mean_scale, row_count=10_000):
    data_seed = dimension_count + component_count
    x = make_blobs(row_count, dimension_count, component_count, mean_scale, data_seed, np.float64)[0]
    default_baselines = [make_sklearn_mixture(component_count, random_state=seed) for seed in SEEDS]
    converging_baselines = [make_converging_baseline(x, component_count, seed) for seed in SEEDS]
    starts = [pyroem.fit(x, component_count, pyroem.EM(0, 0), start="kmeans++", seed=seed).mixture for seed in SEEDS]
    sklearn_seconds = measure_time_per_seed(lambda seed: default_baselines[seed].fit(x))
    converged_seconds = measure_time_per_seed(lambda seed: converging_baselines[seed].fit(x))
    lbfgs_seconds = measure_time_per_seed(lambda seed: run_torch_lbfgs(torch.tensor(x), starts[seed]))
    search_seconds, kmeans_seconds, gradient_seconds = (
        measure_time_per_seed(lambda seed: pyroem.fit(x, component_count, seed=seed, **options))
        for options in ({}, {"start": "kmeans++"}, {"optimizer": pyroem.GradientMAP()})
    )
    gains = [
        pyroem.fit(x, component_count, seed=seed).log_likelihood - row_count * default_baselines[seed].score(x)
        for seed in SEEDS
    ]
    print_row(
        f"{dimension_count}, {component_count}",
        f"{np.mean(gains):.1f}",
        1e3 * search_seconds,
        format_speedup(sklearn_seconds / search_seconds, 3),
        format_speedup(converged_seconds / search_seconds, 3),
        format_speedup(sklearn_seconds / kmeans_seconds, 3),
        format_speedup(lbfgs_seconds / gradient_seconds, 3),
    )


if __name__ == "__main__":
    print_header("D, K", "nats gained", "ms", "against default", "against converged", "k-means++", "gradient")
    for case in CASES:
        benchmark_case(*case)
