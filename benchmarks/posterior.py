"""Variational EM compared with scikit-learn's, and the type I error rate and speed of the likelihood-ratio test.

python -m benchmarks.posterior [--seeds 20] [--sets 1000]
"""

import argparse
import math

import numpy as np
from sklearn.mixture import BayesianGaussianMixture

import pyroem
from benchmarks.common import (
    format_speedup,
    make_blobs,
    make_sklearn_mixture,
    measure_min_time,
    print_header,
    print_row,
    time_call,
)


def make_lattice_blobs(component_count, dimension_count, row_count, seed):
    """Return rows (N, D) of unit-variance clusters on a lattice with spacing 6 in the first min(D, 3) axes."""
    axis_count = min(dimension_count, 3)
    lattice_shape = (math.ceil(component_count ** (1 / axis_count)),) * axis_count
    lattice_points = np.array(np.unravel_index(np.arange(component_count), lattice_shape)).T
    means = 6 * (lattice_points @ np.eye(axis_count, dimension_count))
    rng = np.random.default_rng(seed)
    return means[rng.integers(component_count, size=row_count)] + rng.normal(size=(row_count, dimension_count))


def recovers_component_count(component_count, dimension_count, seed):
    """Return whether variational EM prunes 2K + 5 components to the true K."""
    x = make_lattice_blobs(component_count, dimension_count, 100 * component_count, seed)
    return pyroem.fit(x, 2 * component_count + 5, pyroem.VariationalEM(), seed=seed).model.components == component_count


def benchmark_variational_em(seed_count):
    component_counts = 1, 2, 5, 12, 25, 50
    title = "true K recovered from 2K + 5, with 100 rows per cluster (target 95%)"
    print_header(title, *(f"K = {k}" for k in component_counts))
    for dimension_count in (1, 2, 10):
        success_counts = [
            sum(recovers_component_count(k, dimension_count, seed) for seed in range(seed_count))
            for k in component_counts
        ]
        print_row(f"D = {dimension_count}", *(f"{count}/{seed_count}" for count in success_counts))

    print_header(
        "N, D, true K, maximum K", "fitted K", "ms", "against BayesianGaussianMixture, spherical", "baseline converged"
    )
    for row_count, dimension_count, true_count in ((10_000, 2, 3), (10_000, 2, 10), (10_000, 16, 8), (60_000, 5, 12)):
        x = make_lattice_blobs(true_count, dimension_count, row_count, 0)
        max_count = 2 * true_count + 5
        pyroem.fit(x, max_count, pyroem.VariationalEM())  # warm-up
        seconds, fit = time_call(lambda: pyroem.fit(x, max_count, pyroem.VariationalEM(), seed=0))
        baseline_seconds, baseline = time_call(
            lambda: BayesianGaussianMixture(n_components=max_count, covariance_type="spherical", random_state=0).fit(x)
        )
        print_row(
            f"{row_count:,}, {dimension_count}, {true_count}, {max_count}",
            fit.model.components,
            1e3 * seconds,
            format_speedup(baseline_seconds / seconds, 10),
            str(baseline.converged_),
        )


def benchmark_likelihood_ratio_test(dataset_count):
    print_header("999 replicates of 300 rows", "ms", "against a scikit-learn loop")
    for dimension_count, null_count in ((1, 1), (2, 2), (5, 3)):
        x = make_blobs(300, dimension_count, null_count, dtype=np.float64)[0]
        seconds = measure_min_time(lambda: pyroem.likelihood_ratio_test(x, null_count, seed=0), 0)
        null_baseline = make_sklearn_mixture(null_count).fit(x)
        baseline_seconds, _ = time_call(
            lambda: [
                make_sklearn_mixture(k).fit(replicate).score(replicate)
                for replicate in (null_baseline.sample(300)[0] for _ in range(999))
                for k in (null_count, null_count + 1)
            ]
        )
        label = f"D = {dimension_count}, K = {null_count} against {null_count + 1}"
        print_row(label, 1e3 * seconds, format_speedup(baseline_seconds / seconds, 20))

    title = f"type I error at the 5% level over {dataset_count:,} data sets of 100 rows, with 19 replicates each"
    print_header(title, "rejected (target 3% to 7%)")
    for dimension_count, null_count in ((1, 1), (2, 2)):
        rejection_count = 0
        for seed in range(dataset_count):
            x = make_lattice_blobs(null_count, dimension_count, 100, seed)
            rejection_count += pyroem.likelihood_ratio_test(x, null_count, replicates=19, seed=seed).p_value <= 0.05
        label = f"D = {dimension_count}, K = {null_count} against {null_count + 1}"
        print_row(label, f"{rejection_count / dataset_count:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--sets", type=int, default=1000)
    arguments = parser.parse_args()
    benchmark_variational_em(arguments.seeds)
    benchmark_likelihood_ratio_test(arguments.sets)
